"""The entry point of every proof method, the search for proofs by bounds, and the check that a proof is not vacuous.

The search decides which methods run on a batch, in what order a test set's examples are tried, and when to stop. Cost
is counted in multiplications, so where it stops never depends on elapsed time.
"""

import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from shaketable.core.goal import Goal
from shaketable.core.reading import ModelFunction
from shaketable.core.torch_internals import get_registries, has_custom_call
from shaketable.models.adapter import Adapter, Classifier
from shaketable.models.pipeline import Pipeline
from shaketable.models.smoothed import Smoothed
from shaketable.proofs.bound_propagation import MAX_CHUNK_ELEMENTS, EllipsoidPropagator, IntermediateBounds
from shaketable.proofs.input_region import InputRegion, SphericalCap, widen_for_rounding
from shaketable.proofs.lipschitz import certify_by_lipschitz
from shaketable.proofs.network import lower_model
from shaketable.proofs.row_space import RowSpace
from shaketable.proofs.smoothing import certify_examples
from shaketable.proofs.specification import ConstraintTracker, MarginConstraints, compute_ratios, optimize_ratios
from shaketable.proofs.traced_model import RoundingEstimator, TracedModel
from shaketable.proofs.tracing import UnsupportedModelError
from shaketable.records.messages import Message
from shaketable.records.outcome import Proof
from shaketable.records.terms import GoalName, ProofMethod
from shaketable.threats.ball import Ball, L2Ball, LinfBall

DESCENT_STEP_COUNT = 100
OVERSHOOT = 1.5
"""The step as a multiple of the distance to the linearised boundary. Below 2, it converges on a convex region."""
NEAR_PROOF_RATIO = 0.7
"""The ratio from which tighter bounds often give a proof."""
OPTIMIZATION_STEP_COST = 6
"""In backward passes."""
PROBE_COUNT = 4
PROBE_COST_LIMIT, COST_LIMIT = 1e10, 3e11
"""For the first ``PROBE_COUNT`` examples, and for the rest. A thorough search renews the second after every proof, and
never interrupts an example."""
CLAIM_TOLERANCE = 1.04
"""The factor by which a stored radius may exceed the one that is confirmed. A proof at the budget has none."""
MAX_SEARCH_STEPS = 12
RADIUS_TOLERANCE, LINEAR_RADIUS_TOLERANCE = 1.02, 1.0002
"""The search for a radius ends when it is known to within this factor. The second is for a linear model."""


@torch.no_grad()
def prove_goals(
    model: Adapter,
    ball: Ball,
    y: Tensor,
    goals: Sequence[Goal],
    generator: torch.Generator,
    *,
    broken_masks: Mapping[GoalName, Tensor] | None = None,
    radii: Tensor | None = None,
    radius_goals: Collection[GoalName] | None = None,
    thorough: bool = False,
    batch_size: int = sys.maxsize,
    is_legacy: bool = False,
    values: Tensor | None = None,
    claims: Mapping[GoalName, Proof] | None = None,
) -> dict[GoalName, Proof]:
    """Return every goal's proof, from one pass: by sampling for a smoothed model, and for any other by bounds or by a
    Lipschitz constant, whichever proves more for each example.

    Args:
        broken_masks: Masks of the examples on which an attack succeeded. Only a few are bounded, as a soundness check.
        radii: The indices of the examples whose proved radius is searched for. Elsewhere bounds give 0 or 1.
        radius_goals: The goals for which bounds search for those radii. By default, all.
        thorough: Continue for as long as examples are being proved. After any early stop, the reason says so.
        batch_size: The maximum number of examples per model call, for bounds.
        is_legacy: Check a stored smoothing proof of version 0.2.0; see ``certify_examples``.
        values: The true values, for a regression model.
        claims: Stored proofs. If bounds confirm each of their scales, to within ``CLAIM_TOLERANCE``, nothing else is
            searched for, and the method and the reason are theirs.
    """
    method: ProofMethod | None
    try:
        if type(ball) not in (L2Ball, LinfBall):
            raise UnsupportedModelError(f"proofs support the L2 and Linf norms, and not {type(ball).__name__}")
        if type(inner := _unwrap_model(model)) is Smoothed and not has_custom_call(inner):
            return certify_examples(inner, ball, y, goals, generator, radii=radii, is_legacy=is_legacy)
        traced = TracedModel(model, ball.x, batch_size)
        offsets = torch.zeros_like(y[:, None]) if values is None else goals[0].compute_offsets(values)
        radius_mask = None
        if radii is not None:
            radius_mask = torch.zeros(len(y), len(goals), dtype=torch.bool, device=y.device)
            radius_mask[radii] = radius_mask.new_tensor([radius_goals is None or g.name in radius_goals for g in goals])
        scale, method, reason = _run_methods(
            traced, ball, y, offsets, goals, generator, broken_masks or {}, radius_mask, thorough, claims or {}
        )
    except UnsupportedModelError as error:
        scale, method = torch.zeros(len(y), len(goals)), None
        reason = Message("proof-unsupported-model", cause=Message.from_value(str(error)))
    proofs = {}
    for goal, goal_scale in zip(goals, scale.double().cpu().numpy().T, strict=True):
        applies = goal.is_applicable(y).cpu().numpy()
        proofs[goal.name] = Proof(goal=goal.name, applies=applies, scale=goal_scale, method=method, reason=reason)
    return proofs


def _run_methods(
    traced: TracedModel,
    ball: Ball,
    y: Tensor,
    offsets: Tensor,
    goals: Sequence[Goal],
    generator: torch.Generator,
    broken_masks: Mapping[GoalName, Tensor],
    radius_mask: Tensor | None,
    is_thorough: bool,
    claims: Mapping[GoalName, Proof],
) -> tuple[Tensor, ProofMethod, Message | None]:
    """Return the proved multiples of the budget, shaped (examples, goals), their method, and why a search stopped.

    The method is "lipschitz" if bounds do not apply, or if the Lipschitz constant proves something that they do not.
    """
    probes = ball[:PROBE_COUNT]
    probe_x = torch.cat([probes.x, probes.apply_perturbation(probes.start(generator))])
    target_masks = torch.stack([goal.get_target_mask(y) for goal in goals], 1)
    is_broken = torch.stack([broken_masks.get(goal.name, torch.zeros_like(y)).to(y).bool() for goal in goals], 1)
    lipschitz_scale, lipschitz_cause = torch.zeros_like(is_broken, dtype=torch.float64), None
    try:
        needs_radii = is_thorough and radius_mask is not None
        lipschitz_scale = certify_by_lipschitz(
            traced, ball, target_masks, probe_x, offsets=offsets, may_skip=not needs_radii
        )
    except UnsupportedModelError as error:
        lipschitz_cause = str(error)

    try:
        verifier = Verifier(traced)
        verifier.run_clean(probe_x)
        if claim := next((proof for proof in claims.values() if proof.method in ("bounds", "lipschitz")), None):
            claimed = torch.stack([lipschitz_scale.new_tensor(claims[goal.name].scale.copy()) for goal in goals], 1)
            required = (claimed / CLAIM_TOLERANCE).maximum((claimed >= 1).double())
            if claim.method and _confirm_scales(verifier, ball, y, offsets, goals, required, lipschitz_scale):
                return required * target_masks.any(2), claim.method, claim.reason
        is_settled = (lipschitz_scale >= 1) & (not verifier.is_cheap)
        scale, reason = compute_proved_scales(
            verifier, ball, y, offsets, goals, is_broken, is_settled, radius_mask, is_thorough
        )
    except UnsupportedModelError as error:
        if lipschitz_cause is not None:
            causes = dict.fromkeys((str(error), lipschitz_cause))
            raise UnsupportedModelError("; for a Lipschitz bound, ".join(causes)) from error
        return _propagate_to_implied_goals(lipschitz_scale, y, goals), "lipschitz", None

    scale = _propagate_to_implied_goals(scale, y, goals)
    is_improved = (lipschitz_scale >= 1) & (scale < 1) & ~is_broken
    if radius_mask is not None:
        is_improved |= radius_mask & (lipschitz_scale > scale * RADIUS_TOLERANCE)
    if not is_improved.any():
        return scale, "bounds", reason
    scale = _propagate_to_implied_goals(scale.maximum(lipschitz_scale), y, goals)
    return scale, "lipschitz", reason if ((scale < 1) & ~is_broken & target_masks.any(2)).any() else None


def _propagate_to_implied_goals(scale: Tensor, y: Tensor, goals: Sequence[Goal]) -> Tensor:
    """The proof of a goal also proves every goal whose target predictions are a subset of its targets."""
    tables = torch.stack([goal.get_target_mask(torch.arange(goal.classes, device=y.device)) for goal in goals])
    is_implied = (tables[:, None] <= tables).flatten(2).all(2)
    return scale[:, None].where(is_implied, 0).amax(2) * tables.any(2).T[y]


def _unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside any wrappers that change neither the signal nor the prediction."""
    if type(model) in (Adapter, Classifier, Pipeline, nn.Sequential) and not has_custom_call(model):
        layers = [layer for layer in get_registries(model)["layers"].values() if not _is_identity(layer)]
        if len(layers) == 1:
            return _unwrap_model(layers[0])
    return model


def _is_identity(layer: nn.Module | None) -> bool:
    if layer is None:
        return True
    return type(layer) in (nn.Identity, nn.Sequential) and not (list(layer.children()) or has_custom_call(layer))


def can_reach_classes(model: ModelFunction, x: Tensor, class_mask: Tensor, batch_size: int) -> bool:
    """Return whether gradient descent with no budget, from any row of ``x``, reaches a class in ``class_mask``.

    A model that cannot predict the target class is trivially robust. That almost always means that it is misread, for
    example without its deployed threshold, so a proof about it says nothing about the deployed decision.
    """
    return any(_descend_to_classes(model, batch, class_mask) for batch in x.split(batch_size))


def _descend_to_classes(model: ModelFunction, x: Tensor, class_mask: Tensor) -> bool:
    """Each step crosses the linearised decision boundary, as in DeepFool (Moosavi-Dezfooli et al., 2016)."""
    for _ in range(DESCENT_STEP_COUNT):
        with torch.enable_grad():
            reading = model(x := x.detach().requires_grad_())
            margin = reading.scores[:, ~class_mask].amax(1) - reading.scores[:, class_mask].amax(1)
            if (class_mask[reading.prediction] & reading.is_finite).any():
                return True
            if not margin.requires_grad:
                return False
            gradient = torch.autograd.grad(margin.sum(), x, materialize_grads=True)[0].nan_to_num(0, 0, 0).double()
        if not gradient.any():
            return False
        step_size = OVERSHOOT * margin.detach() / gradient.flatten(1).square().sum(1)
        x = x - (step_size.view(-1, *[1] * (x.ndim - 1)) * gradient).nan_to_num(0, 0, 0).to(x)
    return False


class Verifier:
    """Bounds a batch of examples with cheap methods first, and with costlier ones only where they may give a proof."""

    def __init__(self, traced: TracedModel) -> None:
        self.traced, self.network, self.rounding = traced, lower_model(traced), RoundingEstimator(traced)
        self.ellipsoids = EllipsoidPropagator.from_network(self.network)
        # Interval arithmetic is looser in the new coordinates, which matters only without ellipsoids.
        self.row_space = RowSpace.from_network(self.network) if self.ellipsoids else None
        self.cost, self.cost_limit = 0.0, math.inf

    @property
    def is_cheap(self) -> bool:
        return bool(self.ellipsoids or not self.network.activations)

    def set_remaining_cost(self, cost: float) -> None:
        self.cost_limit = self.cost + cost

    @property
    def is_exhausted(self) -> bool:
        return self.cost >= self.cost_limit

    @property
    def batch_size(self) -> int:
        *widths, class_count = (len(affine.bias) for affine in self.network.affine_maps)
        ellipsoid_size = sum(width**2 for width in widths) if self.ellipsoids else 0
        example_size = class_count * (sum(widths) + self.network.max_width) + ellipsoid_size
        return max(1, min(64, 4 * MAX_CHUNK_ELEMENTS // example_size))

    def run_clean(self, x: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return the pre-activations, logits and slack for ``x``, and check the logits against the original model."""
        *preactivations, logits = self.network.compute_preactivations(x)
        return preactivations, logits, self.rounding.compute_slack(x, logits)

    def verify_batch(
        self,
        ball: Ball,
        target_masks: Tensor,
        stop_ratio: float = 1.0,
        optimize: bool = True,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """Return each goal's smallest ratio, shaped (examples, goals), for masks shaped (examples, goals, classes)."""
        (preactivations, logits, slack), network = self.run_clean(ball.x), self.network
        if offsets is not None and self.traced.model.is_regression:
            # Lowering a logit to that of "within tolerance" is sound, and makes that class the one to compare with.
            logits = (logits + offsets).clamp(max=0)
        ball = widen_for_rounding(ball, network.prototype.dtype)
        make_region = partial(SphericalCap.from_zscore, network.zscore) if network.zscore else InputRegion.from_ball
        region = make_region(ball, network.prototype)
        if self.row_space and (reduced_region := self.row_space.transform_region(region)):
            network, region = self.row_space.network, reduced_region
        bounds = IntermediateBounds.from_forward_pass(network, self.ellipsoids, region, preactivations)
        tracker = ConstraintTracker(target_masks, logits, slack.where(bounds.is_finite, torch.nan), stop_ratio)

        tracker.best_ratios = tracker.improve_ratios(self._run_crown, bounds)
        if self.ellipsoids:
            self.cost += len(ball) * self.ellipsoids.cost
            if optimize:
                tracker.best_ratios = tracker.improve_ratios(partial(self._run_alpha_crown, stop_ratio, True), bounds)
        if self._tighten_intermediate_bounds(bounds, tracker):
            tracker.best_ratios = tracker.improve_ratios(self._run_crown, bounds)
            for use_penalty in [True, False][not self.ellipsoids :] if optimize else []:
                method = partial(self._run_alpha_crown, stop_ratio, use_penalty)
                tracker.best_ratios = tracker.improve_ratios(method, bounds)
        return tracker.reduce_by_goal(tracker.best_ratios).where(target_masks.any(2), 0)

    def _tighten_intermediate_bounds(self, bounds: IntermediateBounds, tracker: ConstraintTracker) -> bool:
        """Apply CROWN layer by layer, while any goal may still be proved. Return False if the cost limit stops it."""
        tracker.restrict_to(tracker.reduce_by_goal(tracker.best_ratios) < tracker.stop_ratio)
        # Without a cost limit, stopping early pays only on a wide network, which takes seconds per example.
        min_ratio = 0 if self.cost_limit == math.inf and self.ellipsoids else NEAR_PROOF_RATIO
        for layer in range(len(bounds.intervals)):
            if not len(indices := tracker.example_index[tracker.is_active].unique()):
                break
            bounds.propagate_interval(layer)
            subset = bounds[indices]
            neurons = subset.find_unstable_neurons(layer)
            self.cost += 2 * len(indices) * len(neurons) * self.network.estimate_cost(layer)
            if self.is_exhausted:
                return False
            if len(neurons):
                subset.tighten_neurons(layer, neurons)
                _, lower, upper = bounds.intervals[layer]
                _, lower[indices], upper[indices] = subset.intervals[layer]
                optimistic_ratios = tracker.improve_ratios(self._run_crown, bounds.collapse_after(layer))
                tracker.restrict_to(tracker.reduce_by_goal(optimistic_ratios) >= min_ratio)
        return True

    def _run_crown(self, bounds: IntermediateBounds, constraints: MarginConstraints) -> Tensor:
        self.cost += len(constraints.slack) * self.network.estimate_cost()
        return compute_ratios(bounds, constraints)

    def _run_alpha_crown(
        self, stop_ratio: float, use_penalty: bool, bounds: IntermediateBounds, constraints: MarginConstraints
    ) -> Tensor:
        ratios, pass_count = optimize_ratios(bounds, constraints, stop_ratio, use_penalty)
        self.cost += pass_count * OPTIMIZATION_STEP_COST * self.network.estimate_cost()
        return ratios


def compute_proved_scales(
    verifier: Verifier,
    ball: Ball,
    y: Tensor,
    offsets: Tensor,
    goals: Sequence[Goal],
    is_broken: Tensor,
    is_settled: Tensor,
    radius_mask: Tensor | None,
    is_thorough: bool,
) -> tuple[Tensor, Message | None]:
    """Return the proved multiples of the budget, shaped (examples, goals), and the reason for any early stop.

    ``is_broken`` marks the successful attacks, and ``is_settled`` what another method has proved, in the same shape
    as ``radius_mask``, which requests radii. ``offsets`` is from ``Goal.compute_offsets`` for a regression model, and
    otherwise a column of zeros.
    """
    target_masks, is_open = torch.stack([goal.get_target_mask(y) for goal in goals], 1), ~is_broken & ~is_settled
    estimates = _estimate_radii(verifier, ball, y, offsets, goals)
    scale = torch.zeros_like(estimates)

    # Successful attacks test the soundness of the bounds, most strictly on the examples that look most robust.
    verifier.set_remaining_cost(PROBE_COST_LIMIT / 2)
    if len(indices := _rank_examples(estimates, is_broken)[:PROBE_COUNT]):
        ratios = verifier.verify_batch(
            ball[indices], (target_masks & is_broken[..., None])[indices], optimize=False, offsets=offsets[indices]
        )
        scale[indices] = (ratios >= 1).double()

    reasons, tried_count, cost_at_last_proof = [], 0, verifier.cost
    queue = _rank_examples(estimates, is_open)
    verifier.set_remaining_cost(math.inf if is_thorough else PROBE_COST_LIMIT)
    for indices in _iter_growing_batches(queue, verifier.batch_size):
        ratios = verifier.verify_batch(
            ball[indices], target_masks[indices] & is_open[indices, :, None], offsets=offsets[indices]
        )
        scale[indices] = scale[indices].maximum((ratios >= 1).double())
        is_near_proof, tried_count = bool((ratios >= NEAR_PROOF_RATIO).any()), tried_count + len(indices)
        cost_at_last_proof = verifier.cost if (ratios >= 1).any() else cost_at_last_proof
        if tried_count <= PROBE_COUNT and is_near_proof:
            verifier.cost_limit += COST_LIMIT
        is_stalled = verifier.cost - cost_at_last_proof > COST_LIMIT if is_thorough else not is_near_proof
        if verifier.is_exhausted or (is_stalled and tried_count < len(queue)):
            code = "bounds-cost-limit" if verifier.is_exhausted else "bounds-stalled"
            reasons.append(Message(code, tried_count=tried_count, example_count=len(queue)))
            break

    if radius_mask is not None and radius_mask.any():
        is_requested = radius_mask & (estimates > 0)
        if verifier.is_cheap:
            verifier.set_remaining_cost(math.inf if is_thorough else COST_LIMIT)
        elif is_thorough and not reasons:
            # Broken examples were not tried, so the absence of a stall does not show that bounds suit this budget.
            verifier.set_remaining_cost(COST_LIMIT + MAX_SEARCH_STEPS * verifier.cost if is_broken.any() else math.inf)
        else:
            verifier.set_remaining_cost(0)
        for pairs in is_requested.nonzero().split(verifier.batch_size) if is_requested.any() else ():
            if not verifier.is_exhausted:
                indices, goal_indices = pairs.unbind(1)
                radii = _search_radii(
                    verifier, ball[indices], target_masks[indices, goal_indices, None], offsets[indices]
                )
                scale[indices, goal_indices] = scale[indices, goal_indices].maximum(radii)
        if verifier.is_exhausted and is_requested.any():
            reasons.append(Message("bounds-radii-incomplete"))

    code = "bounds-incomplete-thorough" if is_thorough else "bounds-incomplete"
    return scale, Message(code, reasons=reasons) if reasons else None


def _confirm_scales(
    verifier: Verifier, ball: Ball, y: Tensor, offsets: Tensor, goals: Sequence[Goal], required: Tensor, proved: Tensor
) -> bool:
    """Return whether bounds prove the ``required`` multiples of the budget, wherever they exceed ``proved``."""
    for goal_index, goal in enumerate(goals):
        proved, scale = _propagate_to_implied_goals(proved, y, goals), required[:, goal_index]
        pending = (goal.is_applicable(y) & (scale > proved[:, goal_index])).nonzero()[:, 0]
        for indices in filter(len, pending.split(verifier.batch_size)):
            batch, target_masks = ball[indices].scaled(scale[indices]), goal.get_target_mask(y[indices])[:, None]
            if not (verifier.verify_batch(batch, target_masks, offsets=offsets[indices]) >= 1).all():
                return False
        proved[pending, goal_index] = scale[pending]
    return True


def _estimate_radii(verifier: Verifier, ball: Ball, y: Tensor, offsets: Tensor, goals: Sequence[Goal]) -> Tensor:
    """Return first-order radii (examples, goals), from the largest margin's gradient. Zero if nothing is provable."""
    estimates, batch_size = [], max(verifier.batch_size, MAX_CHUNK_ELEMENTS // 8 // ball.x[0].numel())
    for indices in torch.arange(len(y), device=y.device).split(min(batch_size, verifier.traced.batch_size)):
        batch = ball[indices]
        with torch.enable_grad():
            reading = verifier.traced.model(x := batch.x.detach().requires_grad_())
            reading = reading._replace(scores=reading.scores + offsets[indices])
            margins = torch.stack([goal.margin(reading, y[indices]).nan_to_num(0, 0, 0) for goal in goals], 1)
            objective = margins.amax(1).sum()
        gradient = torch.ones_like(x)
        with suppress(RuntimeError):  # in-place operators can invalidate the gradient; the margin alone will do
            (gradient,) = torch.autograd.grad(objective, x)
        decrease = (gradient * batch.step(gradient)).flatten(1).sum(1).nan_to_num(0).double()
        estimates.append(margins.detach().clamp(min=0) / decrease.clamp(min=1e-100)[:, None])
    return torch.cat(estimates)


def _rank_examples(estimates: Tensor, goal_mask: Tensor) -> Tensor:
    """Return the indices of the examples with a positive estimate in ``goal_mask``, largest estimate first."""
    priority = (estimates * goal_mask).amax(1)
    return priority.argsort(descending=True, stable=True)[: int((priority > 0).sum())]


def _iter_growing_batches(indices: Tensor, max_size: int) -> Iterator[Tensor]:
    start, size = 0, PROBE_COUNT
    while start < len(indices):
        yield indices[start : start + size]
        start, size = start + size, min(2 * size, max_size)


def _search_radii(verifier: Verifier, ball: Ball, target_masks: Tensor, offsets: Tensor) -> Tensor:
    """Return the largest multiple of each budget that was itself verified, by a bracketed log-log secant search."""
    tolerance = RADIUS_TOLERANCE if verifier.network.activations else LINEAR_RADIUS_TOLERANCE
    proved = torch.zeros(len(ball), dtype=torch.float64, device=target_masks.device)
    failed, scale, last_scale, last_ratio = (proved + initial for initial in (torch.inf, 1, torch.nan, torch.nan))
    is_active = torch.ones_like(proved, dtype=torch.bool)
    for _ in range(MAX_SEARCH_STEPS):
        ratio, scaled_ball = torch.zeros_like(proved), ball[is_active].scaled(scale[is_active])
        ratio[is_active] = verifier.verify_batch(scaled_ball, target_masks[is_active], 1.5, offsets=offsets[is_active])[
            :, 0
        ]
        proved, failed = scale.where(is_active & (ratio >= 1), proved), scale.where(is_active & (ratio < 1), failed)
        is_active &= (failed > proved * tolerance) & ((ratio < 1) | (ratio > tolerance))
        if not is_active.any():
            break
        exponent = ((last_ratio / ratio).log() / (scale / last_scale).log()).nan_to_num(1, 1, 1).clamp(1, 8)
        last_scale, last_ratio = scale, ratio
        scale = scale * ((ratio / tolerance**0.5) ** (1 / exponent)).clamp(1 / 16, 1000)
        scale = scale.where((proved < scale) & (scale < failed), (proved * failed).sqrt())
    return proved
