"""Proved lower and upper limits on a regression model's prediction, over every signal within the budget."""

from contextlib import suppress

import torch
from torch import Tensor

from shaketable.models.adapter import Adapter
from shaketable.proofs.lipschitz import certify_by_lipschitz
from shaketable.proofs.prover import COST_LIMIT, PROBE_COST_LIMIT, PROBE_COUNT, Verifier
from shaketable.proofs.traced_model import TracedModel
from shaketable.proofs.tracing import UnsupportedModelError
from shaketable.threats.ball import Ball

MARGIN_OVER_SLACK = 1e9
"""The bounds give a margin divided by the bound on its decrease. With this margin, the slack hardly affects that."""
LIPSCHITZ_STEP_COUNT, LIPSCHITZ_OVERSHOOT = 3, 1.01


@torch.no_grad()
def bound_predictions(
    model: Adapter, ball: Ball, generator: torch.Generator, batch_size: int, use_lipschitz: bool
) -> Tensor:
    """Return the limits, shaped (examples, 2). They are infinite where nothing is proved."""
    traced, probes = TracedModel(model, ball.x, batch_size), ball[:PROBE_COUNT]
    probe_x = torch.cat([probes.x, probes.apply_perturbation(probes.start(generator))])
    # The upper limits of the scores v and -v, each of which is the target class of one goal.
    target_masks = torch.eye(3, dtype=torch.bool, device=ball.x.device)[1:].expand(len(ball), -1, -1)
    limits = torch.full((len(ball), 2), torch.inf, dtype=torch.float64, device=ball.x.device)
    for method in [_bound_by_propagation, _bound_by_lipschitz][: 1 + use_lipschitz]:
        with suppress(UnsupportedModelError):
            limits = limits.fmin(method(traced, ball, target_masks, probe_x))
    return torch.stack([-limits[:, 1], limits[:, 0]], 1)


def _bound_by_propagation(traced: TracedModel, ball: Ball, target_masks: Tensor, probe_x: Tensor) -> Tensor:
    verifier, limits = Verifier(traced), []
    verifier.run_clean(probe_x)
    verifier.set_remaining_cost(COST_LIMIT if verifier.is_cheap else PROBE_COST_LIMIT)
    for indices in torch.arange(len(ball), device=ball.x.device).split(verifier.batch_size):
        _, logits, slack = verifier.run_clean(ball.x[indices])
        margin, scores = MARGIN_OVER_SLACK * slack[:, None], logits[:, 1:]
        optimize = bool(verifier.network.activations) and not verifier.is_exhausted
        offsets = _convert_to_offsets(scores + margin)
        ratios = verifier.verify_batch(ball[indices], target_masks[indices], torch.inf, optimize, offsets)
        limits.append((scores + margin / ratios + slack[:, None]).where(ratios > 0, torch.inf))
    return torch.cat(limits)


def _bound_by_lipschitz(traced: TracedModel, ball: Ball, target_masks: Tensor, probe_x: Tensor) -> Tensor:
    """Scale a trial margin by its certified multiple of the budget, and keep the limits that are certified."""
    scores = torch.cat([traced.model(batch).scores[:, 1:].double() for batch in ball.x.split(traced.batch_size)])
    margin, limits = torch.full_like(scores, traced.model.tolerance or 1), torch.full_like(scores, torch.inf)
    for _ in range(LIPSCHITZ_STEP_COUNT):
        offsets = _convert_to_offsets(scores + margin)
        scales = certify_by_lipschitz(traced, ball, target_masks, probe_x, offsets=offsets, may_skip=False)
        limits = limits.fmin((scores + margin).where(scales >= 1, torch.inf))
        margin = margin * LIPSCHITZ_OVERSHOOT / scales.clamp(min=1e-6)
    return limits


def _convert_to_offsets(limits: Tensor) -> Tensor:
    return torch.nn.functional.pad(-limits, (1, 0))
