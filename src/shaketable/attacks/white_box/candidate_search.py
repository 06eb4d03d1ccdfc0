"""Allocates gradient steps to the (example, target class) candidates that can still succeed.

The search runs stages with increasing step counts. A candidate enters a stage only if its budget ratio, which is its
estimated minimum perturbation divided by the budget, is below the stage's threshold. The threshold adapts: the
candidates with the lowest ratios run first, and their improvement raises it. A nearly linear model therefore takes a
few steps, and any other is searched for as long as its estimates improve.
"""

import torch
from torch import Tensor, inf
from torch.nn.functional import pad

from shaketable.attacks.white_box import stages
from shaketable.attacks.white_box.descent import (
    ANY_TARGET_CLASS,
    CandidateBatch,
    DescentResult,
    Stopping,
    compute_relative_norm,
    run_descent,
)
from shaketable.attacks.white_box.optimizers import compute_cosines, is_ill_conditioned
from shaketable.attacks.white_box.stages import SearchStage
from shaketable.core.reading import Reading
from shaketable.core.target import Target
from shaketable.models.acceleration.layers import SMOOTHING_WIDTH
from shaketable.models.translation import DEFAULT_WIDTH, set_relaxation_width, set_variable
from shaketable.threats.ball import Ball, select_rows

LOCAL_MINIMUM_RATIO = 1.5
"""An example whose smallest successful radius exceeds its estimate by this factor is restarted from a random point."""
NO_PROGRESS_RATIO = 1e5
"""A budget ratio above this means that the margin has not decreased at all."""
CONDITIONING_SAMPLE_SIZE = 32
"""The maximum number of candidates whose gradients are tested for ill-conditioning."""
SMOOTHING_SCALES = (1.0, 0.3, 0.1, 1e-2, 1e-3, 1e-5, 1e-12)
MIN_SMOOTHED_COSINE = 0.75
"""The first of those factors applies at which three in four smoothed gradients have this cosine with the exact one."""
MAX_REPEATS = 5
"""The maximum number of runs of a stage that keeps producing successes."""
EXAMPLES_PER_TOLERATED_SUCCESS = 40
"""A stage is repeated if it produces more than one success per this many examples."""
NEAR_RATIO = 1.15
"""With fewer examples than that, one below this budget ratio is enough for the long stages to run."""
DISTANT_SUCCESS_RATIO = 1.1
"""A late success from above this budget ratio shows that the margin has distant local minima."""
CPU_CHUNK_ELEMENTS = 2**18
"""The number of input values per descent on a CPU, which is fastest on batches that fit its cache."""


class CandidateSearch:
    """Radii and estimates are ratios to the budget. ``noise_margin`` is the clearance that a random model needs.

    With ``minimize``, no example finishes, and a budget ratio is relative to the best estimate for the same example.
    ``is_translated`` is for a target under ``use_translation``, and ``has_flat_regions`` for a model that saturates.
    """

    MIN_CANDIDATES = 1
    """Candidates are copied until an example has about this many. Each copy has another random start."""

    def __init__(
        self,
        target: Target,
        ball: Ball,
        noise_margin: Tensor,
        generator: torch.Generator,
        minimize: bool = False,
        max_stationary_checks: float = 1,
        is_translated: bool = False,
        has_flat_regions: bool = False,
    ) -> None:
        self.target, self.ball, self.noise_margin, self.generator = target, ball, noise_margin, generator
        self.minimize, self.max_stationary_checks, self.skipped_count = minimize, max_stationary_checks, 0
        self.has_flat_regions, self.smoothing_scale = has_flat_regions, 1.0
        """``smoothing_scale`` is a factor on the smoothing of every stage."""
        self.is_translated, self.is_rough = is_translated, False
        """``is_rough`` is set once the longest stages have proved necessary."""
        with set_relaxation_width(DEFAULT_WIDTH):
            self.clean = target.query_model(ball.x)
        self.must_evade = self.clean.alarm is not None and not target.goal.is_false_alarm
        candidates = _list_candidates(target, self.clean)
        self.copy_count = max(1, self.MIN_CANDIDATES // int(candidates[0].bincount(minlength=1).max().clamp(min=1)))
        self.example_index, self.target_class = (part.repeat_interleave(self.copy_count) for part in candidates)
        self.delta = ball.x.new_zeros(len(self.target_class), *ball.x.shape[1:])
        self.linear_stage_gradient = torch.zeros_like(self.delta)
        """The gradient of every candidate at the start of its latest stage in ``LINEAR_STAGES``."""
        self.radius = ball.x.new_full((len(self.target_class),), inf)
        self.estimate, self.gain = self.radius.clone(), torch.ones_like(self.radius)
        """``gain`` is the factor by which the latest stage reduced ``estimate``."""
        self._max_initial_scale = ball.compute_budget_ratio(ball.x).clamp(min=4)
        self.has_gradient = torch.zeros_like(self.target_class, dtype=torch.bool)
        self.tolerated_count = len(ball) // EXAMPLES_PER_TOLERATED_SUCCESS
        self._is_healthy = target.goal.is_healthy(target.y)
        """The goal ``false-alarm`` reuses their results, so they have their own probes and tolerance."""
        cpu_chunk_size = min(target.batch_size, max(16, CPU_CHUNK_ELEMENTS // ball.x[0].numel()))
        self.chunk_size = target.batch_size if ball.x.is_cuda or is_translated else cpu_chunk_size

    @property
    def example_radii(self) -> Tensor:
        """The radius of the smallest successful perturbation per example, or infinity."""
        return self._reduce_minimum(self.radius)

    @property
    def example_estimates(self) -> Tensor:
        return self._reduce_minimum(self.estimate)

    @property
    def no_gradient_mask(self) -> Tensor:
        """The examples whose gradient was zero at every step."""
        return self._reduce_minimum((~self.has_gradient).to(self.radius)) > 0

    def get_best_delta(self) -> Tensor:
        """Return, per example, the smallest successful perturbation or else the one with the lowest estimate."""
        sort_key = self.radius.where(self.example_radii[self.example_index].isfinite(), self.estimate)
        return self.delta[self._compute_ranks(sort_key) == 0]

    def run_within_budget(self) -> bool:
        """Run the stages, and return whether the search converged: its last stages produced few new successes."""
        if needs_spectral_steps := self._run_short_stages():
            self.run_stage(stages.SPECTRAL_MEDIUM_STAGE)
            self._repeat_stages(stages.SPECTRAL_LONG_STAGE)
        is_distant, plateau_count = self.example_estimates > DISTANT_SUCCESS_RATIO, self._cross_plateaus()
        last_count = 0
        for _ in range(2):  # estimates that improve without new successes usually settle in a second run
            last_count += self.run_stage(stages.EXPANDING_STAGES[1])
            is_settled = last_count + self._count_improving(1) <= self.tolerated_count
            if is_settled or last_count > self.tolerated_count:
                break
        if plateau_count or last_count > self.tolerated_count or (is_distant & (self.example_radii <= 1)).any():
            last_count = self._run_long_stages(first_index=1)  # the first only tests for what these successes show
        elif needs_spectral_steps or not (is_settled and self._is_short_test_reliable):
            last_count = self._run_long_stages()
        last_count = max(last_count, self._repeat_stages(stages.RESTART_STAGE)[-1])
        self.run_stage(stages.POLISHING_STAGE)
        return last_count <= max(1, self.tolerated_count) or not (self.example_radii > 1).any()

    def minimize_radii(self) -> None:
        """Run the stages of a search with ``minimize``."""
        needs_spectral_steps = self._run_short_stages()
        last_stages = stages.MINIMIZING_STAGES[: 2 + (needs_spectral_steps or not self._is_ordinary)]
        for stage in (stages.SPECTRAL_MEDIUM_STAGE,) * needs_spectral_steps + last_stages:
            self.run_stage(stage)

    def run_stage(self, stage: SearchStage, example_mask: Tensor | None = None) -> int:
        """Return the number of examples on which the attack first succeeded within the budget in this stage.

        The best candidate of each example in ``example_mask`` runs, besides those that the stage selects.
        """
        # All examples use one draw, so that a result does not depend on the example's index in the batch.
        shape = self.copy_count, *self.ball.x.shape[1:]
        has_start = stage.random_start or stage.restart_count
        start = torch.randn(shape, generator=self.generator).to(self.ball.x) if has_start else None
        initial_radii, rank, ratio = self.example_radii, self._compute_ranks(self.estimate), self._budget_ratio
        pending = self._unfinished_mask & (rank < stage.max_per_example)
        needs_restart = (initial_radii > LOCAL_MINIMUM_RATIO * self.example_estimates)[self.example_index]
        needs_restart &= stage.local_minima and not self.must_evade
        is_required = stage.all_examples if example_mask is None else example_mask[self.example_index]
        selected = (rank == 0) & (needs_restart | is_required)
        selected |= (ratio < self.gain**stage.gain_exponent) | (ratio <= stage.max_budget_ratio)
        selected = pending & (selected | self._select_probes(ratio, pending, stage.probe_count))
        self.gain.fill_(1)
        self.is_rough |= stage.schedule.step_count >= stages.LONG_STEP_COUNT and bool(selected.any())
        while selected.any():
            old_estimate, old_ratio = self.estimate[selected], ratio[selected]
            self._descend_in_chunks(selected, rank, stage, start)
            if stage.restart_count:  # the restarts may be what raises the threshold, so all further candidates get one
                stage = stage._replace(restart_count=len(self.estimate))
            gain = (old_estimate / self.estimate[selected]).nan_to_num(1, 1)
            self.gain[selected] = gain * (2 / old_ratio).clamp(max=1)  # a gain at a high ratio predicts little
            # The stage can overcome a ratio that a candidate nearly overcame, and any gain observed near the budget.
            threshold = torch.where(gain**1.2 >= old_ratio, old_ratio, 1).maximum(gain.where(old_ratio < 1.3, 1)).max()
            ratio, pending = self._budget_ratio, pending & ~selected & self._unfinished_mask
            selected = pending & (ratio < threshold**1.3)
            # A descent of a few candidates takes as long as one of a full chunk, so more probes are added.
            selected |= self._select_probes(ratio, pending, 2 * stage.probe_count * bool(selected.any()))
        return self._count_examples(((initial_radii > 1) & (self.example_radii <= 1)).nonzero()[:, 0])

    def _select_probes(self, ratio: Tensor, mask: Tensor, count: int) -> Tensor:
        is_healthy = self._is_healthy[self.example_index]
        return _select_lowest(ratio, mask, count) | _select_lowest(ratio, mask & is_healthy, count)

    def _count_examples(self, examples: Tensor) -> int:
        """Return their number, raised above ``tolerated_count`` if the healthy ones exceed their own tolerance."""
        is_excess = self._is_healthy[examples].sum() > self._is_healthy.sum() // EXAMPLES_PER_TOLERATED_SUCCESS
        return max(len(examples), self.tolerated_count + 1) if is_excess else len(examples)

    def _run_short_stages(self) -> bool:
        """Return whether the margin needs spectral steps."""
        for stage in stages.SMALL_STEP_STAGES * self.must_evade:
            self.run_stage(stage)
        needs_spectral_steps = self._run_linear_stages() or self.must_evade
        for stage in (*stages.SMALL_STEP_STAGES * (needs_spectral_steps and not self.must_evade), *stages.SHORT_STAGES):
            self.run_stage(stage)
        return needs_spectral_steps

    def _run_linear_stages(self) -> bool:
        """Return whether the steps overshot on over a tenth of the examples, or the margin is ill-conditioned."""
        self.run_stage(stages.LINEAR_STAGES[0])
        # The second stage resumes these candidates from the result of the first, and so evaluates the gradient there.
        is_resumed = self._unfinished_mask & self.estimate.isfinite() & (self._compute_ranks(self.estimate) == 0)
        indices = is_resumed.nonzero()[:, 0]
        indices = indices[:: len(indices) // CONDITIONING_SAMPLE_SIZE + 1]
        delta, clean_gradient = self.delta[indices], self.linear_stage_gradient[indices]
        self.run_stage(stages.LINEAR_STAGES[1])
        self._limit_smoothing(indices, delta)
        if (self.example_estimates > NO_PROGRESS_RATIO)[~self.no_gradient_mask].sum() > len(self.ball) / 10:
            return True
        ball = self.ball[self.example_index[indices]]
        return is_ill_conditioned(ball, delta, clean_gradient, self.linear_stage_gradient[indices])

    def _limit_smoothing(self, indices: Tensor, delta: Tensor) -> None:
        """Lower ``smoothing_scale`` until smoothed gradients at ``delta`` resemble those in ``linear_stage_gradient``.

        One channel with far larger values than the others makes the ramp so wide that those others become linear.
        """
        has_gradient = self.linear_stage_gradient[indices].flatten(1).any(1)
        if not (self._is_ordinary and has_gradient.any()):
            return
        indices, delta = indices[has_gradient], delta[has_gradient]
        exact, (candidates, _) = self.linear_stage_gradient[indices], self._create_batch(indices)
        width = stages.SHORT_STAGES[0].schedule.smoothing * compute_relative_norm(candidates.ball, delta)
        for scale in SMOOTHING_SCALES:
            self.smoothing_scale = scale
            with set_relaxation_width(DEFAULT_WIDTH), set_variable(SMOOTHING_WIDTH, scale * width):
                smoothed = candidates.evaluate_signal(candidates.ball.x + delta, True)[2][0]
            if compute_cosines(exact, smoothed).quantile(0.25) >= MIN_SMOOTHED_COSINE:
                return

    def _cross_plateaus(self) -> int:
        """Run the first expanding stage, and continue where an estimate was far too high. Return the success count."""
        initial_estimates = self.example_estimates
        success_count = self.run_stage(stages.EXPANDING_STAGES[0])
        if (is_unsettled := initial_estimates > stages.PLATEAU_GAIN * self.example_estimates).any():
            success_count += self.run_stage(stages.PLATEAU_STAGE, is_unsettled)
        return success_count

    def _run_long_stages(self, first_index: int = 0) -> int:
        """Return the number of successes in the last of them."""
        long_counts, refinement_counts = self._repeat_stages(*stages.LONG_STAGES[first_index:]), [0]
        if first_index + len(long_counts) > 2:
            refinement_counts = self._repeat_stages(*stages.REFINEMENT_STAGES)
        self._repeat_stages(stages.LONG_EXPANDING_STAGE)
        return max(long_counts[-1], refinement_counts[-1])

    def _repeat_stages(self, *sequence: SearchStage) -> list[int]:
        """Run ``sequence``, repeating its last stage, while examples succeed or soon will. Return success counts."""
        success_counts = []
        for index in range(MAX_REPEATS):
            success_counts.append(self.run_stage(stage := sequence[min(index, len(sequence) - 1)]))
            improving_count = 0 if stage.can_expand else self._count_improving(2)
            if success_counts[-1] + improving_count <= self.tolerated_count:
                break
        return success_counts

    def _count_improving(self, run_count: int) -> int:
        """Return the number of examples that ``run_count`` more runs with the last gain would bring within budget."""
        is_improving = self._unfinished_mask & (self._budget_ratio < self.gain**run_count) & (self.gain > 1.02)
        return self._count_examples(self.example_index[is_improving].unique())

    def _descend_in_chunks(self, selected: Tensor, rank: Tensor, stage: SearchStage, start: Tensor | None) -> None:
        """The best candidate of every example runs first, since its success makes the others unnecessary."""
        is_clean = selected & self.estimate.isinf() & (stage is stages.LINEAR_STAGES[1] and not self.must_evade)
        for mask in (selected & ~is_clean, is_clean):
            has_gradients = mask is is_clean and self._try_clean_gradients(is_clean & self._unfinished_mask)
            queue = mask.nonzero()[:, 0]
            queue = queue[rank[queue].argsort(stable=True)]
            while len(queue := queue[self._unfinished_mask[queue]]):
                # A last chunk of a few candidates would take nearly as long as a full one.
                count = len(queue) if len(queue) < 1.5 * self.chunk_size else self.chunk_size
                indices, queue = queue.tensor_split([min(count, self.target.batch_size)])
                self._descend_candidates(indices, stage, start, is_clean=has_gradients)

    def _try_clean_gradients(self, mask: Tensor) -> bool:
        """Fill ``linear_stage_gradient`` at ``mask``. Return False if a second backward pass fails."""
        for examples in filter(len, self.example_index[mask].unique().split(self.chunk_size)):
            indices = (mask & torch.isin(self.example_index, examples)).nonzero()[:, 0]
            candidates, _ = self._create_batch(indices)
            try:
                gradients = candidates.compute_clean_gradients(self.example_index[indices])
            except Exception:  # as under torch.compile. The descent raises again any error of the model itself.
                return False
            self.linear_stage_gradient.index_copy_(0, indices, gradients)
            self.skipped_count += (len(indices) - len(examples)) * self.target.draw_count
        return True

    def _create_batch(self, indices: Tensor) -> tuple[CandidateBatch, Reading]:
        """Return the candidates at ``indices``, and their clean reading."""
        examples = self.example_index[indices]
        clean, target_class = self.clean.select_examples(examples), self.target_class[indices]
        parts = self.target[examples], self.ball[examples], target_class, clean, self.noise_margin[examples]
        return CandidateBatch.from_examples(*parts), clean

    def _descend_candidates(self, indices: Tensor, stage: SearchStage, start: Tensor | None, is_clean: bool) -> None:
        """With ``is_clean``, they start at the clean signal, where ``linear_stage_gradient`` is their gradient."""
        count, restarts = len(indices), indices[:0]
        if stage.restart_count:
            is_near = self.estimate[indices] <= stage.max_budget_ratio
            restarts = indices[
                is_near | _select_lowest(self.estimate[indices], torch.ones_like(is_near), stage.restart_count)
            ]
        indices = torch.cat([indices, restarts])
        is_restart = torch.arange(len(indices), device=indices.device) >= count
        is_random = is_restart | stage.random_start
        examples, radius, estimate = self.example_index[indices], self.radius[indices], self.estimate[indices]
        candidates, clean = self._create_batch(indices)
        ball, initial = candidates.ball, None
        if is_clean:
            initial = (
                clean,
                candidates.compute_constraint_margins(clean),
                [select_rows(self.linear_stage_gradient, indices)],
            )
        # The expansion is limited against a detector, which a larger perturbation only triggers.
        max_expansion = (2.0 if self.must_evade else inf) if stage.can_expand else 1.0
        scale_range = (0.0, inf) if self.minimize else (1.0, max_expansion)
        scale = estimate.nan_to_num(posinf=1).minimum(self._max_initial_scale[examples])
        scale = radius.minimum(scale).clamp(*scale_range)
        scale = scale if self.minimize else scale.clamp(max=1).where(is_random, scale)
        ball, delta = ball.scaled(scale), select_rows(self.delta, indices)
        if start is not None:
            delta[is_random] = ball[is_random].step(start[indices[is_random] % len(start)])
        delta = ball.project(delta)
        # Gains come late on a rough margin, in a spectral stage, and in a restart that looks for another boundary.
        is_predictable = not (self.is_rough or stage.schedule.spectral or (stage.random_start and stage.can_expand))
        is_predictable &= self._is_ordinary and not self.minimize
        stopping = Stopping(self.max_stationary_checks, is_predictable, self.is_translated)
        schedule = stage.schedule._replace(smoothing=self.smoothing_scale * stage.schedule.smoothing)
        fixed_mask = is_restart if len(restarts) else None
        result = run_descent(candidates, examples, delta, scale, schedule, scale_range, stopping, initial, fixed_mask)
        self.skipped_count += int(result.skipped_count)

        for rows in (slice(count), slice(count, None))[: 1 + bool(len(restarts))]:
            self._store_result(indices[rows], result, rows)
        if stage in stages.LINEAR_STAGES and not is_clean:
            self.linear_stage_gradient[indices] = result.initial_gradient.nan_to_num(0, 0, 0)

    def _store_result(self, indices: Tensor, result: DescentResult, rows: slice) -> None:
        """Keep those ``rows`` of ``result`` that improve on the candidates at ``indices``, which are distinct."""
        radius, estimate = self.radius[indices], self.estimate[indices]
        is_better = (result.radius[rows] < radius) | radius.isinf() & (result.estimate[rows] < estimate)
        better = is_better.nonzero()[:, 0]
        self.delta.index_copy_(0, indices[better], select_rows(result.delta[rows], better))
        self.radius[indices] = radius.minimum(result.radius[rows])
        self.estimate[indices] = estimate.minimum(result.estimate[rows])
        self.has_gradient[indices] |= result.has_gradient[rows]

    @property
    def _is_short_test_reliable(self) -> bool:
        """It is not with noisy gradients, a detector or saturation, nor with too few examples to sample from."""
        is_near = (self.example_radii > 1) & (self.example_estimates < NEAR_RATIO)
        return self._is_ordinary and not (self.has_flat_regions or (self.tolerated_count == 0 and is_near.any()))

    @property
    def _is_ordinary(self) -> bool:
        return self.max_stationary_checks == 1 and not self.must_evade

    @property
    def _unfinished_mask(self) -> Tensor:
        return self.example_radii[self.example_index] > (0 if self.minimize else 1)

    @property
    def _budget_ratio(self) -> Tensor:
        if self.minimize:
            return (self.estimate / self.example_estimates[self.example_index]).nan_to_num(inf, inf)
        return self.estimate

    def _reduce_minimum(self, values: Tensor) -> Tensor:
        """Return the minimum of ``values`` over the candidates of every example."""
        return values.new_full((len(self.ball),), inf).scatter_reduce(0, self.example_index, values, "amin")

    def _compute_ranks(self, values: Tensor) -> Tensor:
        """Return the rank of every candidate among those of its example, from 0 for the lowest value."""
        order = values.argsort(stable=True)
        order = order[self.example_index[order].argsort(stable=True)]
        return order.argsort() - torch.searchsorted(self.example_index, self.example_index)


class SmoothAdv(CandidateSearch):
    """After Salman et al., "Provably robust deep learning via adversarially trained smoothed classifiers" (2019).

    A gradient of a smoothed model comes from a few draws and is mostly noise, which small steps average. No stage has
    a ``gain_exponent``, because noise alone produces gains. Unlike the paper, it descends the margin of the mean logits
    and not the logarithm of the mean probability, which saturates.
    """

    def run_within_budget(self) -> bool:
        if self.clean.alarm is not None:  # a detector behind the vote needs all of the default stages
            return super().run_within_budget()
        for stage in stages.SMOOTH_ADV_INITIAL_STAGES:
            self.run_stage(stage)
        return any(self.run_stage(stages.SMOOTH_ADV_STAGE) <= max(1, self.tolerated_count) for _ in range(MAX_REPEATS))

    def minimize_radii(self) -> None:
        last_stage = stages.SMOOTH_ADV_STAGE._replace(schedule=stages.SMOOTH_ADV_STAGE.schedule._replace(step_size=0.3))
        for stage in (*stages.SMOOTH_ADV_INITIAL_STAGES, last_stage):
            self.run_stage(stage)


def _list_candidates(target: Target, clean: Reading) -> tuple[Tensor, Tensor]:
    """Return example indices and target classes: per example, the untargeted candidate, then by descending score."""
    goal, target_mask = target.goal, target.goal.get_target_mask(target.y)
    has_untargeted = goal.classes > 2 and (clean.alarm is None or goal.is_false_alarm)
    if clean.alarm is not None and goal.is_false_alarm:
        target_mask = target_mask.scatter(1, target.y[:, None], True)
    priority = clean.scores
    if clean.alarm is not None and clean.alarm.ndim >= 2 and not has_untargeted:
        priority = -clean.alarm.expand_as(target_mask)
    order = priority.nan_to_num(0).masked_fill(~target_mask, -inf).argsort(dim=1, descending=True, stable=True)
    order = order[:, : stages.MAX_TARGET_CLASSES]
    example_index, column = pad(target_mask.gather(1, order), (1, 0), value=has_untargeted).nonzero().unbind(1)
    return example_index.contiguous(), pad(order, (1, 0), value=ANY_TARGET_CLASS)[example_index, column]


def _select_lowest(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """Return the mask of the ``count`` lowest ``values`` within ``mask``."""
    return mask & (values.where(mask, inf).argsort(stable=True).argsort() < count)
