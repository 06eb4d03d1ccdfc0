"""Drives a model's gates across their thresholds, and descends the margin in every state that this reaches.

The search is breadth-first over sets of constraints. A candidate extends a feasible set by one gate element, which it
drives across its threshold. Feasible candidates are extended in turn, which covers conjunctions, narrow windows and
gates inside a branch that only a perturbed input takes.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from shaketable.core.examples import Examples
from shaketable.core.target import Target
from shaketable.limits import compute_chunk_size
from shaketable.models.decision import convert_to_logits
from shaketable.models.gradients.operators import MAX_NARROW_SIZE
from shaketable.models.gradients.taint import CallSite, Gate, TaintTracer
from shaketable.threats.ball import Ball, broadcast_per_example

MAX_CANDIDATES = 48
"""The maximum number of constraint sets that are tried per example and depth."""
MAX_DEPTH = 8
"""The maximum number of successive gate crossings."""
MAX_FEASIBLE = 40
"""The number of feasible constraint sets per example beyond which the remaining gates count as unexplored."""
WIDE_GATE_CANDIDATES = 2
"""The number of nearest thresholds that are crossed for a wide gate, unless it is an index."""
SOFTENED_OPERATORS = "tanh", "sigmoid"
"""The saturations that the search on softened gradients crosses too."""
MIN_LAYER_SIZE, MAX_CLEAN_EXAMPLES = 5, 128
"""The smallest saturation that may be an ordinary hidden layer, and the examples on which its units are observed."""
CROSSING_STEPS, DESCENT_STEPS = 32, 24
"""The maximum number of steps to satisfy a constraint set, and to descend the margin under it."""
MAX_QUANTIZATION_ERROR = 0.01
"""Of a probability with 8 bits, with some allowance for the approximate kernels of a runtime."""
UNTARGETED_STEPS = 6
"""These first steps of a descent raise every target class. The one behind a gate may not have the highest score."""


class Constraint(NamedTuple):
    """Satisfied where ``sign * (value - threshold) > 0``, for one element of a gate's value."""

    site: CallSite
    element: int
    sign: int
    threshold: float


class Candidate(NamedTuple):
    example_index: int
    constraints: tuple[Constraint, ...]
    delta: Tensor


def find_output_saturations(gates: Mapping[CallSite, Gate]) -> set[CallSite]:
    """Return the gates of ``convert_to_logits``, and the softmax or sigmoid whose quantised output it converts."""
    sites = {site for site in gates if site.function == convert_to_logits.__qualname__}
    activations = [site for site in gates if site.operator in ("softmax", "sigmoid")]
    outputs = [gates[site].cell.value for site in sites if site.operator == "clamp"]
    for site, probabilities in product(activations[-1:], outputs):
        logits = gates[site].cell.value
        expected = logits.softmax(-1) if site.operator == "softmax" else logits.sigmoid()
        actual = probabilities if site.operator == "softmax" else probabilities[:, -1:]
        if expected.shape == actual.shape and expected.allclose(actual.to(expected), 0, MAX_QUANTIZATION_ERROR):
            sites.add(site)
    return sites


class GateSearch:
    """``averaged_target`` ranks the perturbations, since one random draw or a translation may succeed by chance.

    A tanh or sigmoid unit of a hidden layer is not crossed if it is unsaturated on one of ``clean_examples``. They are
    given only if the search on softened gradients has run. ``ignored_sites`` are not crossed either.
    """

    def __init__(
        self,
        target: Target,
        ball: Ball,
        generator: torch.Generator,
        averaged_target: Target | None = None,
        clean_examples: Examples | None = None,
        ignored_sites: Collection[CallSite] = (),
    ) -> None:
        self.tracer, self._averaged_target = TaintTracer(), averaged_target
        self.target, self.ball, self.generator = target.wrap_model(self.tracer.wrap_model), ball, generator
        self.delta = torch.zeros_like(ball.x)
        self.margin = ball.x.new_full((len(ball),), torch.inf)
        self.has_reachable_gate = False
        self.unexplored: dict[int, set[str]] = {}
        """For each example, the gates with reachable states that the search did not visit."""
        self._batch_size = min(target.batch_size, max(1, compute_chunk_size(ball.x.shape)))
        self._visited: set[tuple[int, frozenset[Constraint]]] = set()
        self._ignored_sites = ignored_sites
        self._live_units = self._find_live_units(clean_examples) if clean_examples else set()

    def run_search(self) -> Tensor:
        """Return the perturbation with the lowest margin for each example."""
        frontier = [Candidate(index, (), delta) for index, delta in enumerate(self.delta.clone())]
        feasible: list[Candidate] = []
        feasible_counts: Counter[int] = Counter()
        for depth in range(MAX_DEPTH + 1):
            candidates = []
            for index, extensions in self._extend_candidates(frontier, depth).items():
                limit = MAX_CANDIDATES if depth < MAX_DEPTH and feasible_counts[index] < MAX_FEASIBLE else 0
                extensions.sort(key=lambda extension: not extension[1])
                candidates += [candidate for candidate, _ in extensions[:limit]]
                for candidate, is_required in extensions[limit:]:
                    if is_required:
                        self.unexplored.setdefault(index, set()).add(str(candidate.constraints[-1].site))
            frontier = self._cross_gates(candidates)
            self.has_reachable_gate |= bool(frontier)
            frontier = [candidate for candidate in frontier if self.margin[candidate.example_index] >= 0]
            feasible_counts.update(candidate.example_index for candidate in frontier)
            feasible += frontier
        # Crossing alone often succeeds, and the descents of all depths can share their batches.
        self._descend_margin(feasible)
        return self.delta

    def _find_live_units(self, examples: Examples) -> set[tuple[CallSite, int]]:
        """Return the site and the element of each unit of a narrow layer that is unsaturated on some example."""
        units = set()
        examples = examples[:: -(-len(examples) // MAX_CLEAN_EXAMPLES)]
        for start in range(0, len(examples), self._batch_size):
            batch = examples[start : start + self._batch_size]
            self.target.with_attacker_data(batch.y, batch.values).query_model(batch.x)
            for site, gate in self.tracer.gates.items():
                is_live = gate.cell.lower.isinf() & gate.cell.upper.isinf()
                is_layer = is_live.shape[:1] == batch.y.shape and is_live[0].numel() >= MIN_LAYER_SIZE
                if site.operator in SOFTENED_OPERATORS and is_layer and not gate.is_wide:
                    units |= {(site, element) for element in is_live.any(0).flatten().nonzero()[:, 0].tolist()}
        return units

    def _trace_batches(
        self, candidates: list[Candidate], delta: Tensor, is_untargeted: bool = False
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each batch's slice, input and margin, while ``tracer.gates`` holds its gates, one row per example."""
        start = 0
        while start < len(candidates):
            batch = slice(start, start + self._batch_size)
            indices = self._get_indices(candidates[batch])
            with torch.enable_grad():
                signal = (self.ball.x[indices] + delta[batch]).detach().requires_grad_()
                margin = _compute_margin(self.target[indices], signal, is_untargeted)
            is_batched = not self.tracer.has_control_flow and all(
                gate.cell.value.shape[:1] == signal.shape[:1] for gate in self.tracer.gates.values() if gate.is_active
            )
            if len(signal) > 1 and not is_batched:
                self._batch_size = 1
                continue
            values = margin if self._averaged_target is None else self._averaged_target[indices].margin(signal.detach())
            for index, value, perturbation in zip(indices.tolist(), values.tolist(), delta[batch], strict=True):
                if value < self.margin[index]:
                    self.margin[index], self.delta[index] = value, perturbation
            yield batch, signal, margin
            start = batch.stop

    def _extend_candidates(self, frontier: list[Candidate], depth: int) -> dict[int, list[tuple[Candidate, bool]]]:
        """Return each example's new candidates, and whether a pass requires each to be tried."""
        extensions: dict[int, list[tuple[Candidate, bool]]] = {}
        if not frontier:
            return extensions
        for batch, signal, _ in self._trace_batches(frontier, torch.stack([candidate.delta for candidate in frontier])):
            for site, gate in self.tracer.gates.items():
                is_required = gate.is_index or (gate.kind == "switch" and not gate.is_wide)
                is_enabled = gate.is_active and site not in self._ignored_sites
                if not is_enabled or not (is_required or depth < _get_optional_depth(gate)):
                    continue
                for parent, constraints in zip(frontier[batch], _list_crossings(site, gate, len(signal)), strict=True):
                    for constraint in constraints:
                        if constraint[:2] in self._live_units:
                            continue
                        same_element = [other for other in parent.constraints if other[:2] == constraint[:2]]
                        combined = (*(other for other in parent.constraints if other not in same_element), constraint)
                        key = parent.example_index, frozenset(combined)
                        if key not in self._visited and all(other.sign == constraint.sign for other in same_element):
                            self._visited.add(key)
                            child = parent._replace(constraints=combined)
                            extensions.setdefault(parent.example_index, []).append((child, is_required))
        return extensions

    def _linearize_constraints(
        self,
        candidates: list[Candidate],
        delta: Tensor,
        with_margin: bool,
        min_count: int = 0,
        is_untargeted: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Return the slack (candidates, constraints) and its gradient. ``with_margin`` appends the negated margin's.

        The constraint axis is padded to at least ``min_count`` with infinite slack.
        """
        count = max(min_count, *(len(candidate.constraints) for candidate in candidates))
        slack = delta.new_full((len(delta), count), torch.inf)
        gradients = delta.new_zeros(count + with_margin, *delta.shape)
        for batch, signal, margin in self._trace_batches(candidates, delta, is_untargeted):
            for slot in range(count):
                groups: dict[CallSite, list[tuple[int, int, int, float]]] = {}
                for index, candidate in enumerate(candidates[batch]):
                    for constraint in candidate.constraints[slot : slot + 1]:
                        groups.setdefault(constraint.site, []).append((index, *constraint[1:]))
                with torch.enable_grad():
                    column = signal.new_full((len(signal),), torch.inf)
                    for site, entries in groups.items():
                        indices, elements, signs, thresholds = map(list, zip(*entries, strict=True))
                        gate = self.tracer.gates.get(site)
                        if gate is None or gate.cell.value.numel() <= max(elements) * len(signal):
                            column[indices] = torch.nan  # the gate's branch was not taken
                            continue
                        value = gate.cell.value.reshape(len(signal), -1)[indices, elements]
                        column[indices] = (value.new_tensor(signs) * (value - value.new_tensor(thresholds))).to(column)
                slack[batch, slot], gradients[slot, batch] = column.detach(), _compute_gradient(column, signal)
            if with_margin:
                self.tracer.relax_narrow_gates = False
                gradients[-1, batch] = -_compute_gradient(margin, signal)
                self.tracer.relax_narrow_gates = True
        return slack, gradients

    def _cross_gates(self, candidates: list[Candidate]) -> list[Candidate]:
        """Return the candidates whose constraints can all be met, each at a point just across its thresholds."""
        feasible: list[Candidate] = []
        if not candidates:
            return feasible
        delta = torch.stack([candidate.delta for candidate in candidates])
        weights = delta.new_zeros(len(delta), max(len(candidate.constraints) for candidate in candidates))
        step_gain, previous_violation = delta.new_ones(len(delta)), delta.new_full((len(delta),), torch.inf)
        for step in range(CROSSING_STEPS):
            ball = self.ball[self._get_indices(candidates)]
            slack, gradients = self._linearize_constraints(candidates, delta, with_margin=False)
            is_feasible = (slack > 0).all(1)
            feasible += [candidates[i]._replace(delta=delta[i]) for i in is_feasible.nonzero()[:, 0].tolist()]
            violation, gradients = _normalize_constraints(ball, slack, gradients)
            max_violation = violation.amax(1).clamp(min=0)
            is_stalled = max_violation > 0.95 * previous_violation
            # Steps are Newton steps. They grow while a plateau or the ball's surface absorbs them.
            step_gain = torch.where(max_violation > 0.5 * previous_violation, 2 * step_gain, 1).clamp(max=1e6)
            weights = 0.8 * weights[:, : slack.shape[1]] + violation / max_violation[:, None].clamp(min=1e-12)
            weights = weights.clamp(min=0)
            direction = torch.einsum("nc,cn...->n...", weights, gradients)
            if step == 0:  # a stationary point has no gradient
                has_gradient = broadcast_per_example(direction.flatten(1).any(1), delta)
                direction = direction.where(has_gradient, ball.start(self.generator))
            step_size = (step_gain * (1.001 * max_violation + 1e-5)).clamp(max=2 * (1 - step / CROSSING_STEPS) ** 2)
            delta = ball.project(delta + broadcast_per_example(step_size, delta) * ball.step(direction))
            # A stalled candidate is dropped if it is over 0.5 budgets from feasible, or over 0.1 after 8 steps.
            is_unreachable = is_stalled & (max_violation > (0.5 if step < 8 else 0.1)) & (step >= 3)
            is_active = ~is_feasible & ~is_unreachable & (self.margin[self._get_indices(candidates)] >= 0)
            if not len(active := is_active.nonzero()[:, 0]):
                break
            candidates = [candidates[index] for index in active.tolist()]
            delta, weights, step_gain, previous_violation = (
                part[active] for part in (delta, weights, step_gain, max_violation)
            )
        return feasible

    def _descend_margin(self, candidates: list[Candidate]) -> None:
        """Descend the margin's Lagrangian, and restore the constraints with Newton steps in between."""
        candidates = [candidate for candidate in candidates if self.margin[candidate.example_index] >= 0]
        if not candidates:
            return
        delta = torch.stack([candidate.delta for candidate in candidates])
        multipliers = delta.new_zeros(len(delta), max(len(candidate.constraints) for candidate in candidates))
        slack, gradients = self._linearize_constraints(candidates, delta, with_margin=True, is_untargeted=True)
        linearized_delta = delta
        for step in range(DESCENT_STEPS):
            if len(active := (delta != linearized_delta).flatten(1).any(1).nonzero()[:, 0]):
                moved = [candidates[index] for index in active.tolist()]
                slack[active], gradients[:, active] = self._linearize_constraints(
                    moved, delta[active], True, slack.shape[1], is_untargeted=step < UNTARGETED_STEPS
                )
            if not len(active := (self.margin[self._get_indices(candidates)] >= 0).nonzero()[:, 0]):
                return
            candidates = [candidates[index] for index in active.tolist()]
            ball, multipliers = self.ball[self._get_indices(candidates)], multipliers[active]
            delta, slack, gradients = delta[active], slack[active], gradients[:, active]
            linearized_delta = delta
            violation, normals = _normalize_constraints(ball, slack, gradients[:-1])
            if step % 3 == 0:  # one descent step, then two restoration steps
                step_size = 0.01 + (1 + math.cos(math.pi * step / DESCENT_STEPS)) ** 2 / 4
                descent = gradients[-1] / broadcast_per_example(_compute_rate(ball, gradients[-1]), delta)
                direction = descent + torch.einsum("nc,cn...->n...", multipliers, normals)
                delta = ball.take_step(delta, direction, step_size)
                continue
            if step % 3 == 1:
                multipliers = (multipliers + (violation / step_size).clamp(-0.5, 1)).clamp(min=0)
            delta = _restore_constraints(ball, delta, violation, normals)

    def _get_indices(self, candidates: list[Candidate]) -> Tensor:
        return torch.tensor([candidate.example_index for candidate in candidates], device=self.ball.x.device)


def _get_optional_depth(gate: Gate) -> int:
    """Return the depth to which a gate is crossed if its surrogate gradient already predicts its effect."""
    if gate.is_wide:
        return 0 if gate.kind == "staircase" else 1
    return 2 if gate.kind == "staircase" else 4


def _list_crossings(site: CallSite, gate: Gate, batch_size: int) -> Iterator[list[Constraint]]:
    """Yield, for each example, the constraints that move one element out of its cell, nearest first."""
    value, lower, upper = (part.detach().reshape(batch_size, -1) for part in gate.cell)
    thresholds, size = torch.cat([lower, upper], 1), value.shape[1]
    count = WIDE_GATE_CANDIDATES if gate.is_wide and not gate.is_index else 2 * MAX_NARROW_SIZE
    distances, columns = (thresholds - value.repeat(1, 2)).abs().topk(min(count, 2 * size), largest=False)
    for row in zip(distances.tolist(), columns.tolist(), thresholds.gather(1, columns).tolist(), strict=True):
        yield [
            Constraint(site, column % size, 1 if column >= size else -1, threshold)
            for distance, column, threshold in zip(*row, strict=True)
            if math.isfinite(distance)
        ]


def _compute_margin(target: Target, signal: Tensor, is_untargeted: bool) -> Tensor:
    """With ``is_untargeted``, the gradient is that of the target classes' log-sum-exp instead of their maximum."""
    reading = target.query_model(signal)
    margin = target.goal.margin(reading, target.y)
    if not is_untargeted or reading.alarm is not None:
        return margin
    scores = reading.scores.masked_fill(~target.goal.get_target_mask(target.y), -torch.inf)
    excess = scores.logsumexp(1) - scores.amax(1)
    return margin - (excess - excess.detach()).nan_to_num(0)


def _compute_gradient(values: Tensor, signal: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(signal)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(values.sum(), signal, retain_graph=True, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0)


def _compute_rate(ball: Ball, gradient: Tensor) -> Tensor:
    """Return the first-order change that a step of one budget along ``gradient`` causes."""
    return (gradient * ball.step(gradient)).flatten(1).sum(1).clamp(min=1e-30)


def _normalize_constraints(ball: Ball, slack: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor]:
    """Return each constraint's violation in budgets, and its gradient scaled to a rate of 1."""
    rate = torch.stack([_compute_rate(ball, gradient) for gradient in gradients])
    violation = (-slack / rate.T).nan_to_num(0).clamp(-1e3, 1e3)
    return violation, gradients / rate.reshape(*rate.shape, *[1] * (gradients.ndim - 2))


def _restore_constraints(ball: Ball, delta: Tensor, violation: Tensor, normals: Tensor) -> Tensor:
    """Return the shortest of several steps that meets the linearised constraints after projection, or the best one."""
    step = ball.step(torch.einsum("nc,cn...->n...", violation.clamp(min=0), normals))
    best, best_violation = delta, violation.amax(1)
    step = step * broadcast_per_example(best_violation.clamp(min=0) + 1e-5, delta)
    for factor in (1.02, 1.3, 1.8, 2.6, 4, 8, 20):
        proposal = ball.project(delta + factor * step)
        remaining = (violation - (normals * (proposal - delta)).flatten(2).sum(2).T).amax(1)
        is_better = (best_violation >= 0) & (remaining < best_violation)
        best = proposal.where(broadcast_per_example(is_better, delta), best)
        best_violation = remaining.where(is_better, best_violation)
    return best
