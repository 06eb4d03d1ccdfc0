"""Projected gradient descent on the margin of (example, target class) candidates, with an adaptive radius.

The radius grows until the attack succeeds and shrinks while it keeps succeeding, as in DDN (Rony et al., 2019) and FMN
(Pintor et al., 2021). This crosses a plateau of the margin on which a descent with a fixed radius stalls. It also
estimates the minimum perturbation, from which ``CandidateSearch`` decides where further steps are useful.

Every radius and scale is a ratio to the example's budget.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from shaketable.attacks.white_box.optimizers import Optimizer, create_optimizer
from shaketable.core.examples import ExampleSelector
from shaketable.core.reading import Reading
from shaketable.core.target import Target
from shaketable.models.acceleration.layers import SMOOTHING_WIDTH
from shaketable.models.translation import DEFAULT_WIDTH, set_relaxation_width, set_variable
from shaketable.threats.ball import Ball, broadcast_per_example, compute_peaks

ANY_TARGET_CLASS = -1
"""The target class of an untargeted candidate, which raises all target classes together, as the cross-entropy does."""
RELATIVE_CLEARANCE = 1e-4
"""A success needs a margin below zero by this fraction of its clean value, so that it survives rounding errors."""
MAX_CLEARANCE = 1e-6
"""The limit of the clearance on the original of a translated model, whose scores have an unknown scale."""
MAX_RADIUS_CHANGE = 0.25
"""The relative change of the radius per step after a success, at a step size of 2. It decays with the step size."""
MAX_RADIUS_GROWTH = 1.5
"""The factor by which the radius may grow per step before the first success."""
MISPREDICTION_FACTOR = 1.03
"""The factor by which the radius changes where a translation and its original disagree on a success."""
SYNC_INTERVAL = 4
"""The number of steps between checks for fixed points and, on a GPU, for finished candidates, which synchronise it."""
MIDDLE_STEP_FRACTION, FINAL_STEP_FRACTION = 0.5, 0.1
"""The fractions of the initial step size at which the middle and the final phase of a descent begin."""
STALLED_GAIN, REMAINING_GAIN_RATE = 1.03, 2.0
"""An estimate has stalled if it has fallen by less than this factor since the middle phase began. At a fraction f in
the final phase, it then rarely falls by more than STALLED_GAIN * exp(REMAINING_GAIN_RATE * f)."""
SMOOTHED_FRACTION = 0.75
"""The fraction of a descent over which its smoothing falls to zero."""
MAX_RELATIVE_NORM = 0.17
"""Smoothing does not widen for a larger perturbation, since it would make every ReLU nearly linear."""
STATIONARY_TOLERANCE = 3e-4
"""An update is stationary if it changes no sample by this fraction of the step size times the perturbation's peak."""

Evaluation = tuple[Reading, Tensor, list[Tensor]]
"""A reading, its constraint margins and, if requested, one gradient per constraint."""


@dataclass(frozen=True, eq=False)
class CandidateBatch:
    """Examples with one target class apiece. A target class equal to the label means triggering the detector."""

    target: Target
    ball: Ball
    target_class: Tensor
    clean_margins: Tensor
    """The magnitudes of the clean constraint margins, which make progress independent of the model's scale."""
    clearance: Tensor
    """How far below zero the margin must be for a success."""

    @classmethod
    def from_examples(
        cls, target: Target, ball: Ball, target_class: Tensor, clean: Reading, noise_margin: Tensor
    ) -> "CandidateBatch":
        """``noise_margin`` is the additional clearance that a random model needs, per candidate."""
        batch = cls(target, ball, target_class, noise_margin, noise_margin)
        margins = batch.compute_constraint_margins(clean).abs().clamp(1e-12, 1e12)
        return replace(batch, clean_margins=margins, clearance=RELATIVE_CLEARANCE * margins.amin(1) + noise_margin)

    def __len__(self) -> int:
        return len(self.target_class)

    def __getitem__(self, indices: ExampleSelector) -> "CandidateBatch":
        parts = self.target_class[indices], self.clean_margins[indices], self.clearance[indices]
        return CandidateBatch(self.target[indices], self.ball[indices], *parts)

    def compute_constraint_margins(self, reading: Reading) -> Tensor:
        """Return the values that must all be negative, shaped (candidates, 1 or 2). The second is the alarm."""
        return torch.stack(self._compute_margins(reading, slice(None))[0], 1)

    def evaluate_signal(self, signal: Tensor, with_gradients: bool) -> Evaluation:
        if not with_gradients:
            reading = self.target.query_model(signal)
            return reading, self.compute_constraint_margins(reading), []
        margins = []

        def compute_losses(reading: Reading, batch: slice) -> list[Tensor]:
            columns, losses = self._compute_margins(reading, batch)
            margins.append(torch.stack(columns, 1).detach())
            return losses

        reading, gradients = self.target.gradients(signal, compute_losses)
        return reading, torch.cat(margins), gradients

    def compute_clean_gradients(self, example_index: Tensor) -> Tensor:
        """Return the first constraint's gradient at the clean signals. The candidates of an example, which must be
        adjacent in ``example_index``, share one forward pass."""
        _, rows, counts = example_index.unique_consecutive(return_inverse=True, return_counts=True)
        starts = counts.cumsum(0) - counts
        # An example with fewer candidates than the others repeats its last one.
        table = starts[:, None] + torch.arange(int(counts.max()), device=rows.device).minimum(counts[:, None] - 1)

        def compute_losses(reading: Reading, batch: slice) -> list[Tensor]:
            return [self._compute_margins(reading, candidates)[1][0] for candidates in table[batch].unbind(1)]

        _, gradients = self.target[starts].gradients(self.ball.x[starts], compute_losses)
        return torch.stack(gradients)[torch.arange(len(rows), device=rows.device) - starts[rows], rows]

    def compute_progress(self, margins: Tensor) -> Tensor:
        """Return, per candidate, 0 at the clean signal and 1 where every constraint is just satisfied."""
        return ((self.clean_margins - margins) / (self.clean_margins + self.clearance[:, None])).amin(1)

    def is_successful(self, reading: Reading) -> Tensor:
        """Return whether the goal is achieved, by the candidate's target class or by another."""
        return self.target.goal.margin(reading, self.target.y) < -self.clearance

    def confirm_success(self, signal: Tensor) -> Tensor:
        """Return whether the goal is achieved on the original of a translated model. A tie of votes has no margin."""
        reading, goal, y = self.target.query_model(signal), self.target.goal, self.target.y
        margin = goal.margin(reading, y)
        return (margin < -self.clearance.clamp(max=MAX_CLEARANCE)) | ((margin == 0) & goal.is_achieved(reading, y))

    def _compute_margins(self, reading: Reading, batch: ExampleSelector) -> tuple[list[Tensor], list[Tensor]]:
        """Return the constraint margins, and a loss for each whose gradient the descent follows.

        The gradient of an untargeted candidate is that of its margin's log-sum-exp form, to which every high score
        contributes. The derivatives by the scores are computed directly, which takes fewer operators than autograd.
        """
        must_evade = reading.alarm is not None and not self.target.goal.is_false_alarm
        is_untargeted, raised_mask, non_target_mask = (mask[batch] for mask in self._class_masks)
        scores = reading.scores.detach()
        # The alarm depends on the prediction, so an evading class must also outscore the other target classes.
        competitors = scores.where(~raised_mask if must_evade else non_target_mask, -math.inf)
        raised, top = scores.where(raised_mask, -math.inf), competitors.amax(1, keepdim=True)
        margin = loss = top[:, 0] - raised.amax(1)
        if reading.scores.requires_grad:
            competitors = competitors.where(is_untargeted | (competitors == top), -math.inf)
            derivatives = competitors.softmax(1).nan_to_num_(0) - raised.softmax(1).nan_to_num_(0)
            loss = (reading.scores * derivatives).sum(1)
        if reading.alarm is None:
            return [margin], [loss]
        if must_evade:
            alarm = reading.get_class_alarm(self.target_class[batch])
            return [margin, alarm], [loss, alarm]
        attacks_classifier = self.target_class[batch] != self.target.y[batch]
        acceptance = -reading.get_class_alarm(reading.prediction)
        return [margin.where(attacks_classifier, acceptance)], [loss.where(attacks_classifier, acceptance)]

    @cached_property
    def _class_masks(self) -> tuple[Tensor, Tensor, Tensor]:
        """The untargeted candidates as a column, the classes that each candidate raises, and the non-target classes."""
        target_mask, column = self.target.goal.get_target_mask(self.target.y), self.target_class[:, None]
        is_untargeted = column == ANY_TARGET_CLASS
        is_selected = column == torch.arange(target_mask.shape[1], device=column.device)
        return is_untargeted, target_mask.where(is_untargeted, is_selected), ~target_mask


class StepSchedule(NamedTuple):
    step_count: int
    """The number of gradient steps."""
    step_size: float = 2.0
    """The initial step size, in radii. Large steps cross a rough surface. Small ones follow a narrow valley, such as
    that of a log spectrum."""
    momentum: float | None = None
    """The decay of the momentum buffer. None means ``Ball.MOMENTUM``."""
    spectral: bool = False
    """Whether the update rule is ``SpectralAdam``."""
    widths: tuple[float, float] = (DEFAULT_WIDTH, DEFAULT_WIDTH)
    """The relaxation width at the first and the last step. It decays geometrically, and only translations read it."""
    smoothing: float = 0.0
    """The initial ``SMOOTHING_WIDTH``, per unit of the perturbation's norm over the signal's. The gradient then points
    across the small local minima of a ReLU network. Above 0, it also selects ``BoxAdam`` under L∞."""

    def compute_smoothing(self, step: int) -> float:
        """Return ``smoothing`` at ``step``. The last steps follow the exact gradient."""
        return self.smoothing * max(0.0, 1 - step / (SMOOTHED_FRACTION * self.step_count))

    def compute_width(self, step: int) -> float:
        first, last = self.widths
        return first * math.pow(last / first, step / self.step_count)


class DescentResult(NamedTuple):
    delta: Tensor
    """The smallest successful perturbation per candidate or, without a success, the one with the lowest estimate."""
    radius: Tensor
    """The radius of the smallest successful perturbation, or infinity."""
    estimate: Tensor
    """The smallest radius at which a linear extrapolation of the margin predicts a success."""
    has_gradient: Tensor
    """Whether the gradient was nonzero at any step."""
    initial_gradient: Tensor
    """The gradient of the first constraint margin at the starting point."""
    skipped_count: Tensor
    """The number of model evaluations that were skipped because their candidate stopped without a success."""


class Stopping(NamedTuple):
    """When a candidate leaves a descent, besides when it or another candidate of its example has succeeded."""

    max_stationary_checks: float = math.inf
    """The consecutive checks at a fixed point. One is enough unless the gradient is stochastic."""
    drops_distant: bool = False
    """Whether it leaves once it has stalled, and the remaining steps are too small to reach the budget."""
    is_translated: bool = False
    """Whether the margins are a translation's, so that only the original decides on a success. The original is queried
    at every check or, in a long descent, eight times, and whenever the translation predicts a success."""


def run_descent(
    candidates: CandidateBatch,
    example_index: Tensor,
    delta: Tensor,
    scale: Tensor,
    schedule: StepSchedule,
    scale_range: tuple[float, float],
    stopping: Stopping,
    initial: Evaluation | None = None,
    fixed_mask: Tensor | None = None,
) -> DescentResult:
    """Descend from ``delta``, in a ball whose radius starts at ``scale`` and stays in ``scale_range``.

    All candidates with one ``example_index`` stop once one of them succeeds at the minimum scale. ``initial`` is the
    evaluation at ``delta``, if it is known. The candidates in ``fixed_mask`` keep their initial scale.
    """
    min_scale, max_scale = scale_range
    radius = estimate = delta.new_full((len(candidates),), torch.inf)
    best, has_gradient = delta.clone(), torch.zeros_like(radius, dtype=torch.bool)
    outputs = [torch.empty_like(part) for part in (best, radius, estimate, has_gradient)]
    active, is_stopped = torch.arange(len(candidates), device=delta.device), torch.zeros_like(has_gradient)
    bias, stationary_count, skipped_count = torch.zeros_like(radius), torch.zeros_like(active), active.new_zeros(())
    momentum, ball = schedule.momentum or candidates.ball.MOMENTUM, candidates.ball.scaled(scale)
    optimizer = create_optimizer(ball, delta, momentum, schedule.spectral, schedule.smoothing > 0)
    confirmation_interval = SYNC_INTERVAL * max(1, schedule.step_count // 32)
    relative_norm = compute_relative_norm(ball, delta) if schedule.smoothing else 0.0

    for step in range(schedule.step_count + 1):
        is_last, is_check = step == schedule.step_count, step % SYNC_INTERVAL == 1
        with (
            set_relaxation_width(width := schedule.compute_width(step)),
            set_variable(SMOOTHING_WIDTH, relative_norm * schedule.compute_smoothing(step)),
        ):
            reading, margins, gradients = initial or candidates.evaluate_signal(ball.x + delta, not is_last)
        if not step:
            initial, initial_gradient = None, gradients[0]
        is_success = candidates.is_successful(reading)
        required_factor = candidates.compute_progress(margins).to(delta).nan_to_num_(0).clamp_(min=1e-6).reciprocal_()
        if stopping.is_translated and (step % confirmation_interval == 1 or is_last or is_success.any()):
            is_success = candidates.confirm_success(ball.x + delta)
            corrected = torch.where(is_success, 1 / MISPREDICTION_FACTOR, MISPREDICTION_FACTOR)
            required_factor = required_factor.where(is_success == (required_factor < 1), corrected)
        new_estimate = scale * required_factor.clamp(min=min_scale)
        if width > 2 * schedule.widths[1]:  # a wide relaxation understates every margin
            new_estimate = scale.where(is_success, torch.inf)
        is_better = torch.where(is_success, scale < radius, (radius == torch.inf) & (new_estimate < estimate))
        best.lerp_(delta, broadcast_per_example(is_better.to(delta), delta))
        radius, estimate = scale.where(is_success & is_better, radius), estimate.minimum(new_estimate)

        if not is_last:
            fraction = optimizer.compute_step_fraction(step / schedule.step_count)
            if step and min_scale < max_scale:
                max_change = MAX_RADIUS_CHANGE * schedule.step_size / 2 * math.sqrt(fraction) + 0.002
                max_factor = torch.where(radius == torch.inf, MAX_RADIUS_GROWTH, 1 + max_change)
                factor = (1.001 * required_factor).clamp_(min=1 - max_change).minimum(max_factor)
                new_scale = factor.mul_(scale).minimum(0.999 * radius).clamp_(min_scale, max_scale)
                scale = new_scale if fixed_mask is None else scale.where(fixed_mask[active], new_scale)
                ball = candidates.ball.scaled(scale)
            step_size, gradient = schedule.step_size * (fraction + optimizer.MIN_STEP_FRACTION), gradients[0]
            if len(gradients) > 1:
                gradient, bias = _combine_gradients(ball, margins, gradients, bias, step_size, optimizer)
            peak = compute_peaks(gradient := gradient.nan_to_num(0, 0, 0))
            has_gradient = has_gradient | (peak > 0)
            direction = gradient.mul_(broadcast_per_example(-1 / peak.clamp(min=torch.finfo(peak.dtype).tiny), delta))
            # With a detector, `bias` can change while `delta` does not.
            tests_fixed_point = is_check and len(gradients) == 1 and stopping.max_stationary_checks < math.inf
            previous_delta, plain_direction = delta, direction.clone() if tests_fixed_point else direction
            delta = optimizer.update_delta(ball, delta, direction, step_size)
            if tests_fixed_point:
                is_fixed = ~is_success & _is_stationary(previous_delta, delta, step_size)
                if is_fixed.any():  # momentum alone can hold `delta` on the surface of the ball
                    plain_update = ball.take_step(previous_delta, plain_direction, step_size)
                    is_fixed &= _is_stationary(previous_delta, plain_update, step_size)
                stationary_count = (stationary_count + 1) * is_fixed
                is_stopped = stationary_count >= stopping.max_stationary_checks
            if fraction > MIDDLE_STEP_FRACTION:
                middle_estimate = estimate
            elif stopping.drops_distant and fraction <= FINAL_STEP_FRACTION and schedule.step_count > SYNC_INTERVAL:
                is_distant = estimate > STALLED_GAIN * math.exp(REMAINING_GAIN_RATE * fraction)
                is_distant &= middle_estimate < STALLED_GAIN * estimate
                is_stopped = is_stopped | (is_distant if min_scale == max_scale else is_distant & (radius < torch.inf))

        is_finished = radius <= min_scale
        is_synchronized = is_check or stopping.is_translated or delta.is_cpu
        if is_last or (is_synchronized and (is_finished | is_stopped).any()):
            for output, part in zip(outputs, (best, radius, estimate, has_gradient), strict=True):
                output.index_copy_(0, active, part)
            is_finished = torch.isin(example_index, example_index[is_finished])
            skipped_count += (is_stopped & ~is_finished).sum() * (schedule.step_count - step)
            if is_last or not len(remaining := (~is_finished & ~is_stopped).nonzero()[:, 0]):
                break
            state = active, example_index, delta, scale, best, radius, estimate, has_gradient, bias, stationary_count
            active, example_index, delta, scale, best, radius, estimate, has_gradient, bias, stationary_count = (
                part.index_select(0, remaining) for part in state
            )
            candidates, optimizer, is_stopped = candidates[remaining], optimizer[remaining], is_stopped[remaining]
            ball, middle_estimate = candidates.ball.scaled(scale), middle_estimate[remaining]
    return DescentResult._make([*outputs, initial_gradient, skipped_count * candidates.target.draw_count])


def compute_relative_norm(ball: Ball, delta: Tensor) -> float:
    """Return the median of the perturbation's L2 norm over the signal's, up to ``MAX_RELATIVE_NORM``."""
    ratios = delta.flatten(1).norm(dim=1) / ball.x.flatten(1).norm(dim=1)
    return min(MAX_RELATIVE_NORM, float(ratios.nan_to_num(0).median()))


def _is_stationary(delta: Tensor, updated_delta: Tensor, step_size: float) -> Tensor:
    return compute_peaks(updated_delta - delta) <= STATIONARY_TOLERANCE * step_size * compute_peaks(delta)


def _combine_gradients(
    ball: Ball, margins: Tensor, gradients: list[Tensor], bias: Tensor, step_size: float, optimizer: Optimizer
) -> tuple[Tensor, Tensor]:
    """Return a weighted sum of the classifier's and the detector's gradients, and the new ``bias`` towards the first.

    Dividing a margin by its first-order change per radius removes its units. The weights favour the constraint that is
    further from satisfied. ``bias`` integrates that difference, like a Lagrange multiplier, so that the descent
    converges where both are satisfied equally.
    """
    rates = [(part * optimizer.compute_step(ball, part)).flatten(1).sum(1).clamp(min=1e-30) for part in gradients]
    difference = (margins[:, 0] / rates[0] - margins[:, 1] / rates[1]).nan_to_num(0).to(bias)
    correction = (4 * difference / step_size).clamp(-2, 2)
    weight = (bias + correction).sigmoid()
    classifier_term = gradients[0] * broadcast_per_example(weight / rates[0], ball.x)
    detector_term = gradients[1] * broadcast_per_example((1 - weight) / rates[1], ball.x)
    return classifier_term + detector_term, (bias + correction / 4).clamp(-3, 3)
