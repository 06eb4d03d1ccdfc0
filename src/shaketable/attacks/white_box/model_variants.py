"""Variants of the target for searching: accelerated, with unmasked gradients, or averaged over random draws.

Unmasking follows Athalye et al., "Obfuscated gradients give a false sense of security" (2018). A variant is compared
with the original on a few examples. If it raises or changes a prediction, it is dropped and the failure is recorded.
The selection never depends on timing, so runs are reproducible.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shaketable.attacks.scenario import AttackLog
from shaketable.attacks.white_box.candidate_search import CandidateSearch, SmoothAdv
from shaketable.attacks.white_box.relaxation import AnnealedSearch, use_translation
from shaketable.core.reading import ModelFunction, Reading
from shaketable.core.seeding import is_random, seed_generators
from shaketable.core.target import Target
from shaketable.limits import compute_chunk_size
from shaketable.models.acceleration.accelerator import SAMPLE_SIZE, accelerate_model, is_gradient_close
from shaketable.models.gradients.taint import TaintTracer
from shaketable.models.gradients.unmasking import UnmaskingMode
from shaketable.models.smoothed import MeanLogitsMode
from shaketable.models.translation import DEFAULT_WIDTH, USE_RELAXED_FEATURES, set_relaxation_width, set_variable
from shaketable.records.messages import Message
from shaketable.threats import Ball

ModelWrapper = Callable[[ModelFunction], ModelFunction]

MAX_SAMPLE_SIZE = 8
"""The maximum number of examples on which two variants of a model are compared."""
DRAW_COUNT = 8
"""The number of draws of a random model that one step of the search averages."""
MAX_BATCHED_VALUES = 2**16
"""Above this many input values, the overhead of a call is too small to be worth batching draws for."""
MIN_WITHIN_CALL_VARIANCE = 0.9
"""The variance between copies in one call, relative to that between calls, above which draws count as independent."""
MASKING_TOLERANCE = 0.01
"""The relative L2 change of the gradient under unmasking above which the model counts as masking its gradients."""
HIDDEN_GRADIENT_TOLERANCE = 0.05
"""The relative L2 change of the gradient under taint tracing above which the traced model is searched too."""
FINITE_DIFFERENCE_SCALES = (0.1, 1e-2, 1e-3, 1e-4, 1, 30, 1e3)
"""The step sizes, in budgets and in the order of use, at which gradients are compared with finite differences."""
FINITE_DIFFERENCE_TOLERANCE = 0.2
"""The relative L2 error below which a gradient matches a finite difference."""
MIN_RELATIVE_DIFFERENCE = 3e-5
"""A finite difference below this fraction of the output is a rounding error."""


class GradientSample(NamedTuple):
    """The reading and the margin's gradient on the first few examples."""

    reading: Reading
    gradient: Tensor

    @classmethod
    def from_target(cls, target: Target, x: Tensor) -> "GradientSample":
        sample = slice(max(2, min(MAX_SAMPLE_SIZE, compute_chunk_size(x.shape))))
        target = target[sample]
        with seed_generators(0):  # a random model makes the same draws in every sample
            reading, (gradient,) = target.gradients(
                x[sample], lambda reading, batch: target.goal.margin(reading, target.y[batch])
            )
        return cls(reading, gradient)

    def is_gradient_close(self, expected: "GradientSample", tolerance: float) -> bool:
        return is_gradient_close(self.gradient, expected.gradient, tolerance)


def accelerate_target(target: Target, x: Tensor, is_known_random: bool = False) -> Target:
    """Return ``target`` with a faster model that has the same outputs and gradients on ``x``, if there is one."""
    if target.batch_size < SAMPLE_SIZE:  # the traces would exceed the user's limit
        return target
    with_gradients = target.access == "gradients"
    return target.optimize_model(
        lambda model, source: accelerate_model(model, source, x, with_gradients, is_known_random)
    )


class ModelVariants:
    def __init__(self, target: Target, x: Tensor, log: AttackLog, is_known_random: bool = False) -> None:
        self._smoothing = MeanLogitsMode()
        target = target.wrap_model(self._smoothing.wrap_model)  # a smoothed model's vote is too expensive to search
        self.unaccelerated, self._x = target, x
        self.exact_variants: dict[Target, Target] = {}
        """For each accelerated variant of a deterministic model, the same variant without acceleration."""
        self.unmasking_failure: Message | None = None
        """The diagnostic that states why gradient unmasking is unavailable, if it is."""
        self.is_random = is_known_random or is_random(lambda: target[:MAX_SAMPLE_SIZE].query_model(x[:MAX_SAMPLE_SIZE]))
        self.stationary_checks = 2 if self.is_random else 1
        """The number of consecutive checks that show a candidate to be at a fixed point."""
        self._can_batch_draws = self.is_random and not self.is_smoothed and _has_independent_draws(target, x)
        try:
            detaching: list[ModelWrapper] = []
            self._original = GradientSample.from_target(target, x)
        except RuntimeError:  # the model fails under autograd, for example because it passes its input to NumPy
            detaching = [lambda model: torch.no_grad()(lambda x: model(x.detach()))]
            self._original = GradientSample.from_target(target.wrap_model(*detaching), x)
        self.plain = self._create_variant(*detaching)
        """The accelerated model, with its original gradients."""

        is_finite = bool(self._original.gradient.isfinite().all())
        unmasking = UnmaskingMode(remove_nans=not is_finite)
        unmasked = self._sample_unmasked(unmasking)
        self.reads_logits = reads_logits = unmasked is not None and unmasking.reads_logits
        """Whether the search uses the input of the model's last softmax, sigmoid or tanh."""
        is_masked = unmasked is not None and not (
            is_finite and unmasked.is_gradient_close(self._original, MASKING_TOLERANCE)
        )
        softening = UnmaskingMode(soften=True, remove_nans=True)
        self._softening = detaching if unmasked is None else [softening.wrap_model]
        self._samples = [self._original] if unmasked is None else [self._original, unmasked]
        self._uses_surrogates = is_masked and bool(unmasking.masking_codes)
        self._has_unmatched_export = unmasking.has_unmatched_export
        self.has_translation, self._is_relaxable = unmasking.has_translation, unmasking.is_relaxable
        """Whether gradients come from a translation, whose scores may have another scale than the original's."""

        self.search_targets = [self._create_variant(unmasking.wrap_model)] if is_masked or reads_logits else []
        """The variants to search, in order. An ordinary model has only ``plain``."""
        if not self.search_targets or (is_finite and self._original.gradient.any() and not reads_logits):
            self.search_targets.append(self.plain)
        self.has_softened_variant = unmasked is not None and unmasking.has_flat_regions
        if self.has_softened_variant:
            self.search_targets.append(self._create_variant(*self._softening))
        if is_masked:
            other = "masked-by-other" if is_finite else "masked-by-nan"
            codes = sorted(unmasking.masking_codes) or ["masked-by-output-activation" if reads_logits else other]
            log.notes.append(Message("gradients-unmasked", causes=[Message(code) for code in codes]))

    @property
    def is_smoothed(self) -> bool:
        return self._smoothing.was_used

    def create_confirming_variant(self, target: Target) -> Target:
        """Return ``target`` with enough draws to tell a success from chance errors. A vote needs no extra ones."""
        if not self.is_random:
            return target.with_draw_count(1)
        return _average_draws(target, DRAW_COUNT if self.is_smoothed else 2 * DRAW_COUNT, self._can_batch_draws)

    def create_traced_variant(self, tracer: TaintTracer) -> Target:
        return self._average_if_random(self.unaccelerated.wrap_model(tracer.wrap_model))

    def create_blurred_variant(self, deviation: Tensor, generator: torch.Generator) -> Target:
        """Return a variant that smooths shattered gradients, by summing softened ones over antithetic input noise."""

        def call_blurred(model: ModelFunction, x: Tensor) -> Reading:
            scores, alarm = model(x.detach())
            noise = deviation * torch.randn(x.shape, generator=generator).to(x)
            for offset in (noise, -noise) * x.requires_grad:
                term = model(x + offset).map_tensors(lambda part: (part - part.detach()).nan_to_num(0))
                scores = scores + term.scores
                alarm = None if alarm is None or term.alarm is None else alarm + term.alarm
            return Reading(scores, alarm)

        return self._create_variant(*self._softening, lambda model: partial(call_blurred, model))

    def create_search(
        self, variant: Target, ball: Ball, generator: torch.Generator, minimize: bool = False, is_blurred: bool = False
    ) -> CandidateSearch:
        """Return the search for ``variant``. There are no fixed points if every step has a new draw or width."""
        max_stationary_checks = torch.inf if is_blurred or self._is_relaxable else self.stationary_checks
        search_class = AnnealedSearch if self._is_relaxable else CandidateSearch
        search_class = SmoothAdv if self.is_smoothed else search_class
        noise_margin, variant = self.estimate_noise_margin(variant, ball.x), self.use_translation(variant)
        options = minimize, max_stationary_checks, self.has_translation, self.has_softened_variant
        return search_class(variant, ball, noise_margin, generator, *options)

    def use_translation(self, variant: Target) -> Target:
        return variant.wrap_model(use_translation) if self.has_translation else variant

    def estimate_noise_margin(self, variant: Target, x: Tensor) -> Tensor:
        """Return how far below zero a mean margin must be, per example: a multiple of its standard deviation."""
        if not self.is_random:
            return x.new_zeros(len(x))
        margins = torch.stack([variant.with_draw_count(1).margin(x) for _ in range(DRAW_COUNT)])
        return margins.std(0).nan_to_num(0).to(x) * (4 if self.is_smoothed else 0.5)

    def has_hidden_gradient(self, tracer: TaintTracer) -> bool:
        """Trace a few examples, and return whether their gradient differs from the original and the unmasked one."""
        traced = GradientSample.from_target(self.unaccelerated.wrap_model(tracer.wrap_model), self._x)
        return not any(traced.is_gradient_close(sample, HIDDEN_GRADIENT_TOLERANCE) for sample in self._samples)

    def has_partial_gradient(self, ball: Ball, generator: torch.Generator) -> bool:
        """Return whether the gradients omit part of the model, such as NumPy features beside a network.

        Finite differences must match the gradients at some step size at which they exceed rounding errors. Surrogate
        or random gradients cannot match, so there the test is whether a tensor left torch and did not return.
        """
        if self._uses_surrogates or self.is_random:
            return self._has_unmatched_export
        indices = torch.arange(16, device=ball.x.device) * len(ball) // 16
        variant, x = self.use_translation(self.search_targets[0])[indices], ball.x[indices]
        target_class = variant.goal.find_nearest_target(variant.query_model(x), variant.y)
        step = ball[indices].start(generator)

        def compute_margins(reading: Reading, batch: slice = slice(None)) -> Tensor:
            scores = reading.scores.gather(1, torch.stack([variant.y[batch], target_class[batch]], 1))
            alarms = [] if reading.alarm is None else [reading.get_class_alarm(target_class[batch])]
            return torch.stack([scores[:, 0] - scores[:, 1], *alarms], 1)

        is_measured = is_matched = torch.zeros((), dtype=torch.bool, device=x.device)
        for scale in FINITE_DIFFERENCE_SCALES:
            start, end = x - scale * step, x + scale * step
            with set_relaxation_width(DEFAULT_WIDTH), set_variable(USE_RELAXED_FEATURES, True):
                sides = [variant.gradients(side, compute_margins) for side in (start, end)]
            readings, gradients = zip(*sides, strict=True)
            start_margins, end_margins = map(compute_margins, readings)
            actual = (end_margins - start_margins).nan_to_num(0, 0, 0)
            predicted = [(sum(pair) * (end - start)).flatten(1).sum(1) / 2 for pair in zip(*gradients, strict=True)]
            error, magnitude = (actual - torch.stack(predicted, 1)).nan_to_num(0).norm(dim=0), actual.norm(dim=0)
            is_significant = magnitude > MIN_RELATIVE_DIFFERENCE * end_margins.nan_to_num(0, 0, 0).norm(dim=0)
            is_measured = is_measured | is_significant
            is_matched = is_matched | is_significant & (error < FINITE_DIFFERENCE_TOLERANCE * magnitude)
            if is_matched.all():
                return False
        return bool((is_measured & ~is_matched).any())

    def _create_variant(self, *wrappers: ModelWrapper) -> Target:
        variant = self.unaccelerated.wrap_model(*wrappers)
        accelerated = self._average_if_random(accelerate_target(variant, self._x, self.is_random))
        if not self.is_random:
            self.exact_variants[accelerated] = self._average_if_random(variant)
        return accelerated

    def _average_if_random(self, variant: Target) -> Target:
        if self.is_random and not self.is_smoothed:  # a smoothed model's logits are a mean already
            return _average_draws(variant, DRAW_COUNT, self._can_batch_draws)
        return variant.with_draw_count(1)

    def _sample_unmasked(self, unmasking: UnmaskingMode) -> GradientSample | None:
        """Return None if ``unmasking`` raises or changes a decision. It may replace the scores by their logits."""
        try:
            variant = self.unaccelerated.wrap_model(unmasking.wrap_model)
            sample = GradientSample.from_target(variant, self._x)
        except Exception as error:
            self.unmasking_failure = describe_unmasking_error(error)
            return None
        actual, expected = sample.reading, self._original.reading
        if actual.prediction.equal(expected.prediction) and actual.rejected.equal(expected.rejected):
            return sample
        if not self.is_random:
            self.unmasking_failure = Message("unmasking-failed", cause=Message("unmasking-changed-predictions"))
        return None


def describe_unmasking_error(error: Exception) -> Message:
    return Message("unmasking-failed", cause=Message.from_value(f"{type(error).__name__}: {error}".splitlines()[0]))


@dataclass(frozen=True, eq=False)
class AveragedTarget(Target):
    """Its reading is the mean of ``draw_count`` draws, but achieves the goal only if at least half of them do.

    Otherwise a rare, large error would end the search of an example that the model still gets right in most calls.
    """

    can_batch_draws: bool = False
    """Whether the draws may be copies of an example in one call."""

    def _query_batch(self, x: Tensor) -> Reading:
        if self.draw_count == 1:
            return super()._query_batch(x)
        indices = torch.arange(len(x), device=x.device).repeat(self.draw_count)
        batch_size = max(len(x), _compute_max_batch_size(self, x)) if self.can_batch_draws else len(x)
        reading = Reading.concatenate_batches(
            [self[batch]._query_once(x[batch]) for batch in indices.split(batch_size)]
        )
        draws = reading.map_tensors(lambda part: part.unflatten(0, (self.draw_count, -1)))
        mean = draws.map_tensors(lambda part: part.mean(0))

        margins = self.goal.margin(reading.map_tensors(Tensor.detach), self.y[indices]).view(self.draw_count, -1)
        median, median_draws = margins.median(0)
        is_outlier_success = (median > 0) & (self.goal.margin(mean, self.y) < 0)
        if not len(outliers := (is_outlier_success & mean.is_finite).nonzero()[:, 0]):
            return mean

        def replace_by_median(average: Tensor, samples: Tensor) -> Tensor:
            """Return ``average`` with the median draw's values at ``outliers``, and an unchanged gradient."""
            offset = (samples[median_draws[outliers], outliers] - average[outliers]).detach().nan_to_num(0, 0, 0)
            return average.index_add(0, outliers, offset)

        alarm = None if mean.alarm is None or draws.alarm is None else replace_by_median(mean.alarm, draws.alarm)
        return Reading(replace_by_median(mean.scores, draws.scores), alarm)


def _average_draws(target: Target, draw_count: int, can_batch_draws: bool) -> Target:
    return replace(AveragedTarget(**vars(target)), draw_count=draw_count, can_batch_draws=can_batch_draws)


def _has_independent_draws(target: Target, x: Tensor) -> bool:
    """Return whether copies of an example in one call vary about as much as separate calls do."""
    if not (example_count := min(len(x), _compute_max_batch_size(target, x) // DRAW_COUNT)):
        return False
    indices = torch.arange(example_count, device=x.device).repeat(DRAW_COUNT)
    with seed_generators(0):
        margins = torch.stack([target[indices].margin(x[indices]).view(DRAW_COUNT, -1) for _ in range(DRAW_COUNT)])
    return bool(margins.var(1).mean() > MIN_WITHIN_CALL_VARIANCE * margins.var(0).mean())


def _compute_max_batch_size(target: Target, x: Tensor) -> int:
    return min(target.batch_size, MAX_BATCHED_VALUES // x[0].numel())
