"""A label-only search along the decision boundary: Chen, Jordan and Wainwright, "HopSkipJumpAttack" (2020).

It starts from a successful perturbation that exceeds the budget. It bisects to the boundary, estimates the boundary's
normal from the predictions on small probes, steps along the normal, and repeats until the perturbation is in budget.

Departures: starting points are tried at increasing multiples of the budget, among transferred perturbations, real
signals of a target class, and noise. Probes come from ``ProbeSampler`` and are orthogonalised against the current
normal, which is averaged over rounds. Steps are projected, so one search serves every threat. On a few features the
perturbation is also pruned and mutated, since the corners of a tree's leaves have no normal.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from shaketable.attacks.black_box.evolution import OFFSPRING_COUNT, draw_mutations, draw_random_starts
from shaketable.attacks.black_box.perturbations import normalize_rms
from shaketable.attacks.black_box.query_session import QuerySession
from shaketable.attacks.black_box.surrogate_attacks import SurrogateEnsemble
from shaketable.threats.ball import broadcast_per_example

INITIAL_BUDGET_RATIOS, NEIGHBOR_COUNT = (1, 1.4, 2, 3, 5, 10, 30, 100, 1000), 4
"""The multiples of the budget at which starting points are tried, and how many of those are real signals."""
PROBE_COUNT, PROBE_SIZE, MOMENTUM = 40, 0.05, 0.9
"""The probes per estimate of the normal, their size relative to the current perturbation, and the estimate's decay."""
BISECTION_STEPS = 8
STEP_SIZES = (1, 0.3, 0.1, 0.03)
"""Steps along the normal, relative to the current perturbation. The longest successful one is taken."""
MAX_STALL_COUNT = 2
"""The number of consecutive iterations with too little progress, after which an update method is abandoned."""


class BoundarySearch:
    def __init__(self, session: QuerySession) -> None:
        self.session, self.ball, self.sampler = session, session.ball, session.probe_sampler
        self.delta, self.normal = torch.zeros_like(self.ball.x), torch.zeros_like(self.ball.x)
        self.ratio = torch.full_like(session.best.margin, torch.inf)
        """The budget ratio of ``delta``, the smallest successful perturbation so far."""

    def run_search(self, indices: Tensor) -> Tensor:
        """Return ``delta``, or zero where there is none, once every example is fooled, stalled or out of queries."""
        session = self.session
        self._find_starting_points(indices)
        indices = indices[self.ratio[indices].isfinite()]
        self._bisect_to_boundary(indices)
        methods = [self._prune_values, self._mutate_values] if session.is_low_dimensional else []
        methods.append(self._follow_normal)
        stall_counts = indices.new_zeros(len(methods), len(self.ratio))
        while len(indices := session.get_active_indices(indices[stall_counts[:, indices].amin(0) < MAX_STALL_COUNT])):
            for update, stall_count in zip(methods, stall_counts, strict=True):
                if len(active := session.get_active_indices(indices[stall_count[indices] < MAX_STALL_COUNT])):
                    excess = self.ratio[active] - 1
                    update(active)
                    is_improved = self.ratio[active] - 1 < (1 - (0.1 if session.is_low_dimensional else 0.005)) * excess
                    stall_count[active] = (stall_count[active] + 1) * ~is_improved
        return self.delta

    def _try_candidates(self, indices: Tensor, candidates: Tensor, ratio: Tensor) -> Tensor:
        """Project ``candidates`` (examples, count, ...) to ``ratio`` budgets, and store the smallest successful one.

        Return the mask of the examples that had one.
        """
        if not len(indices):
            return indices.bool()
        repeated = indices.repeat_interleave(count := candidates.shape[1])
        ball = self.ball[repeated]
        delta = ball.scaled(ratio.clamp(min=1).repeat_interleave(count)).project(candidates.flatten(0, 1))
        success = self.session.try_perturbations(repeated, delta) < 0
        if self.session.has_chance_successes:  # the search cannot recover from accepting a chance success
            success[success.clone()] = self.session.try_perturbations(repeated[success], delta[success]) < 0
        ratio, smallest = ball.compute_budget_ratio(delta).where(success, torch.inf).view(-1, count).min(1)
        success = ratio.isfinite()
        self.delta[indices[success]] = delta.view(candidates.shape)[success, smallest[success]]
        self.ratio[indices[success]] = ratio[success]
        return success

    def _find_starting_points(self, indices: Tensor) -> None:
        for ratio in INITIAL_BUDGET_RATIOS:
            if len(indices):
                candidates = torch.stack(list(self._draw_starting_points(indices, ratio)), 1)
                self._try_candidates(indices, candidates, self.ratio.new_full(indices.shape, ratio))
                indices = self.session.get_active_indices(indices[self.ratio[indices].isinf()])

    def _draw_starting_points(self, indices: Tensor, ratio: float) -> Iterator[Tensor]:
        scenario, generator = self.session.scenario[indices], self.session.generator
        ball, target_mask = scenario.ball.scaled(ratio), scenario.target.goal.get_target_mask(scenario.target.y)
        if self.sampler.has_surrogates and 1 < ratio <= 10:
            yield SurrogateEnsemble(replace(scenario, ball=ball)).run_attack(target_mask, steps=10)
        if known := scenario.knowledge.data:
            weights = self.sampler.amplitude.mean(0).flatten().reciprocal().nan_to_num(0, 0)
            distance = torch.cdist(ball.x.flatten(1) * weights, known.x.flatten(1) * weights)
            distance *= 1 + torch.rand(len(known), generator=generator).to(distance)  # so that restarts differ
            distance[~target_mask[:, known.y]] = torch.inf
            for _ in range(NEIGHBOR_COUNT):
                nearest = distance.argmin(1)
                distance[known.y[nearest, None] == known.y] *= 100  # so that the next is of another class
                yield known.x[nearest] - ball.x
        if self.session.is_low_dimensional:
            yield from draw_random_starts(ball, OFFSPRING_COUNT, generator).unbind(1)
        centered = ball.x - ball.x.mean(ball.time_axis, keepdim=True)
        # A constant signal has no finite normalised features, and many estimators raise an error on those.
        yield from (-0.99 * centered, ball.step(centered))
        for probe in self.sampler.draw_probes(indices, torch.zeros_like(ball.x), 2).unbind(1):
            yield from (step := ball.step(probe), -step)

    def _bisect_to_boundary(self, indices: Tensor) -> None:
        low = torch.ones_like(self.ratio[indices])
        for _ in range(BISECTION_STEPS):
            middle = (low * self.ratio[indices]).sqrt()
            low = low.where(self._try_candidates(indices, self.delta[indices, None], middle), middle)

    def _follow_normal(self, indices: Tensor) -> None:
        self._estimate_normal(pending := indices)
        for step_size in STEP_SIZES:
            if len(pending):
                step = self.ball[pending].scaled(step_size * self.ratio[pending]).step(self.normal[pending])
                candidates = (self.delta[pending] + step)[:, None]
                pending = pending[~self._try_candidates(pending, candidates, self.ratio[pending])]
        self._bisect_to_boundary(indices)

    def _estimate_normal(self, indices: Tensor) -> None:
        delta, previous = self.delta[indices], normalize_rms(self.normal[indices])[:, None]
        probes = self.sampler.draw_probes(indices, delta, PROBE_COUNT, level_exponent=1.5)
        probes -= previous * (probes * previous).mean(tuple(range(2, probes.ndim)), keepdim=True)
        scale = self.sampler.amplitude[indices] * broadcast_per_example(PROBE_SIZE * self.ratio[indices], delta)
        points = (delta[:, None] + probes * scale[:, None]).flatten(0, 1)
        is_successful = self.session.try_perturbations(indices.repeat_interleave(PROBE_COUNT), points) < 0
        weights = is_successful.view(-1, PROBE_COUNT).to(delta)
        weights = weights - weights.mean(1, keepdim=True).clamp(0.1, 0.9)
        normal = (weights[:, None] @ probes.flatten(2)).view(delta.shape)
        self.normal[indices] = MOMENTUM * self.normal[indices] + normalize_rms(normal)

    def _mutate_values(self, indices: Tensor) -> None:
        for exponent in (0.7, 0.95):
            ball = self.ball[indices].scaled(ratio := self.ratio[indices] ** exponent)
            offspring = draw_mutations(ball, self.delta[indices], OFFSPRING_COUNT, self.session.generator)
            self._try_candidates(indices, offspring, ratio)

    def _prune_values(self, indices: Tensor) -> None:
        """Shrink a few values at a time, most often the largest, since most values do not contribute to the success."""
        for _ in range(12):
            delta = self.delta[indices]
            weight = (delta / self.sampler.amplitude[indices]).nan_to_num(0, 0, 0).abs().flatten(1)[:, None]
            jitter = torch.rand(2, weight.shape[2], generator=self.session.generator).to(delta)
            rank = (weight.sqrt() * jitter).argsort(2, descending=True).argsort(2)
            exponent, scale = torch.rand(2, 2, 1, generator=self.session.generator).to(delta)
            is_pruned = rank < ((weight > 0).sum(2, keepdim=True) / 3) ** exponent
            candidates = delta.flatten(1)[:, None] * torch.where(is_pruned, (1.8 * scale - 0.9).relu(), 1)
            self._try_candidates(indices, candidates.view(len(indices), 2, *delta.shape[1:]), self.ratio[indices])
        self._bisect_to_boundary(indices)
