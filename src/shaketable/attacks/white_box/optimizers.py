"""Update rules of the gradient search, and the test for ill-conditioning that selects the spectral one."""

import math
from copy import copy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.core.examples import ExampleSelector
from shaketable.threats.ball import Ball, LinfBall, broadcast_per_example, compute_peaks

MIN_GRADIENT_COSINE = 0.15
"""A margin is ill-conditioned if the cosine between its gradients before and after a step is lower."""
MIN_POWER_CORRELATION = -0.1
"""It also is if the changes in the signal's and the gradient's band powers have a lower correlation."""
BINS_PER_BAND = 8
"""The number of FFT bins whose power is averaged for that correlation."""


class Optimizer:
    """Projected steepest descent in the ball's norm, with momentum. Each tensor attribute has a row per candidate."""

    MIN_STEP_FRACTION = 0.01
    """The fraction of the initial step size that the schedule decays to."""

    def __init__(self, ball: Ball, delta: Tensor, momentum: float) -> None:
        self.momentum, self.momentum_buffer = momentum, torch.zeros_like(delta)

    def update_delta(self, ball: Ball, delta: Tensor, direction: Tensor, step_size: float) -> Tensor:
        """Return the next perturbation in ``ball``, whose radius may differ between calls.

        ``direction`` is the negative gradient at ``delta``, scaled to a peak of 1, and may be overwritten.
        ``step_size`` is in radii.
        """
        self.momentum_buffer = direction.add_(self.momentum_buffer, alpha=self.momentum)
        return ball.take_step(delta, self.momentum_buffer, step_size)

    def compute_step_fraction(self, progress: float) -> float:
        """Return the step size as a fraction of the initial one. ``progress`` runs from 0 to 1 in a descent."""
        return ((1 + math.cos(math.pi * progress)) / 2) ** 2

    def compute_step(self, ball: Ball, gradient: Tensor) -> Tensor:
        """Return a step of one radius along ``gradient``, in this rule's metric. The state does not change."""
        return ball.step(gradient)

    def __getitem__(self, indices: ExampleSelector) -> Self:
        subset = copy(self)
        vars(subset).update({name: value[indices] for name, value in vars(self).items() if isinstance(value, Tensor)})
        return subset


class BoxAdam(Optimizer):
    """For an L∞ ball: Adam (Kingma and Ba, 2015), with the mean magnitude of a gradient in place of its RMS.

    A sample whose gradient keeps its sign takes a full step, as under steepest descent. One whose optimum lies inside
    the ball has a gradient that alternates, and takes a shorter step.
    """

    MAGNITUDE_DECAY = 0.7

    def __init__(self, ball: Ball, delta: Tensor, momentum: float) -> None:
        super().__init__(ball, delta, momentum)
        self.magnitude, self.step_count = torch.zeros_like(delta), 0

    def update_delta(self, ball: Ball, delta: Tensor, direction: Tensor, step_size: float) -> Tensor:
        self.step_count += 1
        self.momentum_buffer.lerp_(direction, _get_average_weight(self.momentum, self.step_count))
        self.magnitude.lerp_(direction.abs_().add_(1e-30), _get_average_weight(self.MAGNITUDE_DECAY, self.step_count))
        step = torch.div(self.momentum_buffer, self.magnitude, out=direction)
        return ball.project(torch.addcmul(delta, step, ball.radius, value=step_size))

    def compute_step_fraction(self, progress: float) -> float:
        """It decays more slowly than that of steepest descent, since this rule shortens its own steps."""
        return math.pow(1 - progress, 1.25)


class BandLimitedDescent(Optimizer):
    """Projected gradient descent for an L∞ ball with a band.

    The band couples the samples, so a sign step does not converge to the constrained optimum. The gradient itself
    does, if the projection is accurate. Each projection therefore resumes from the ADMM state of the previous one.
    """

    STEP_GAIN = 3.0
    """The mean magnitude of a step, per unit of step size. Most of a step is normal to the ball and projected away."""

    def __init__(self, ball: Ball, delta: Tensor, momentum: float) -> None:
        super().__init__(ball, delta, momentum)
        self.admm_state, self.previous_step_size = _divide_finite(delta, ball.radius), 1.0

    def update_delta(self, ball: Ball, delta: Tensor, direction: Tensor, step_size: float) -> Tensor:
        self.momentum_buffer = direction.add_(self.momentum_buffer, alpha=self.momentum)
        step = ball.apply_masks(self.momentum_buffer)
        step = _divide_finite(step, step.abs().mean(ball.time_axis, keepdim=True))
        point = _divide_finite(delta, ball.radius).add_(step, alpha=self.STEP_GAIN * step_size)
        # The part of the state outside [-1, 1] is the dual variable, which is proportional to the step size.
        state = self.admm_state.clamp(-1, 1).lerp_(self.admm_state, step_size / self.previous_step_size)
        projection, self.admm_state = _get_unit_ball(ball).resume_projection(point, state)
        self.previous_step_size = step_size
        return projection * ball.radius


class SpectralAdam(Optimizer):
    """Adam (Kingma and Ba, 2015) on the Fourier coefficients of the perturbation.

    A function of a log spectrum has its largest gradient and curvature in the bins where the signal is weakest. A
    gradient step overshoots in those bins and barely changes the others. Here each bin is normalised by its
    second moment, and then weighted by the square root of the signal's amplitude.

    The iterate may lie outside the ball, and its projection is evaluated. Their difference is a normal of the ball.
    Removing the gradient's component along it makes each fixed point satisfy the KKT conditions, whatever the weights.
    """

    MIN_STEP_FRACTION = 1e-4
    SECOND_MOMENT_DECAY = 0.9
    """Adam's beta2. The momentum is its beta1."""
    MAX_EXCESS = 0.2
    """The largest RMS distance from the iterate to the ball, relative to the RMS of a full-budget perturbation."""

    def __init__(self, ball: Ball, delta: Tensor, momentum: float) -> None:
        super().__init__(ball, delta, momentum)
        self.amplitude = _estimate_amplitude_spectrum(ball)
        self.weight = _divide_finite(self.amplitude, self.amplitude.mean(ball.time_axis, keepdim=True)).sqrt()
        self.second_moment, self.step_count = torch.zeros_like(self.weight), 0
        self.momentum_buffer = self.weight.new_zeros(*self.weight.shape, 2)
        """Here it holds the real and imaginary parts of the Fourier coefficients."""
        self.projection = self.admm_state = _divide_finite(delta, ball.radius)
        self.excess = torch.zeros_like(delta)

    def update_delta(self, ball: Ball, delta: Tensor, direction: Tensor, step_size: float) -> Tensor:
        unit_ball, axis = _get_unit_ball(ball), ball.time_axis
        channel_weight = _divide_finite(ball.radius, broadcast_per_example(compute_peaks(ball.radius), delta))
        direction = direction.mul_(channel_weight if ball.channels is None else channel_weight * ball.channels)
        outward = _divide_finite(ball.compute_mean(direction * self.excess), ball.compute_mean(self.excess.square()))
        direction = direction.addcmul_(self.excess, outward.clamp(min=0), value=-1)

        self.step_count += 1
        spectrum = torch.fft.rfft(direction, dim=axis, norm="ortho")
        power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
        self.second_moment.lerp_(power, _get_average_weight(self.SECOND_MOMENT_DECAY, self.step_count))
        self.momentum_buffer.lerp_(torch.view_as_real(spectrum), _get_average_weight(self.momentum, self.step_count))
        gain = (self.second_moment + 1e-12).rsqrt_().mul_(self.weight)
        spectrum = torch.complex(*(part * gain for part in self.momentum_buffer.unbind(-1)))
        step = torch.fft.irfft(spectrum, delta.shape[axis], dim=axis, norm="ortho")

        point = (self.projection + self.excess).add_(step, alpha=step_size * ball.rms_per_radius)
        self.projection, self.admm_state = unit_ball.resume_projection(point, self.admm_state)
        excess = point - self.projection
        max_rms = self.MAX_EXCESS * ball.rms_per_radius
        self.excess = excess * (max_rms / ball.compute_mean(excess.square()).sqrt().clamp(min=max_rms))
        return self.projection * ball.radius

    def compute_step(self, ball: Ball, gradient: Tensor) -> Tensor:
        return ball.step(_filter_signal(gradient, self.amplitude, ball.time_axis))


def create_optimizer(ball: Ball, delta: Tensor, momentum: float, spectral: bool, is_smoothed: bool) -> Optimizer:
    """Return the update rule for ``ball``, starting at ``delta``."""
    if spectral:
        return SpectralAdam(ball, delta, momentum)
    if isinstance(ball, LinfBall) and ball.band is not None:
        return BandLimitedDescent(ball, delta, momentum)
    return (BoxAdam if isinstance(ball, LinfBall) and is_smoothed else Optimizer)(ball, delta, momentum)


def is_ill_conditioned(ball: Ball, delta: Tensor, clean_gradient: Tensor, perturbed_gradient: Tensor) -> bool:
    """Return whether the margin needs ``SpectralAdam``, from the gradients at ``ball.x`` and ``ball.x + delta``.

    It does if, for the median example, the two are nearly orthogonal or opposed, or if the gradient loses power in the
    frequency bands where the signal gains it, as the gradient of any function of a log spectrum does.
    """
    is_measurable = torch.stack([compute_peaks(v) > 0 for v in (delta, clean_gradient, perturbed_gradient)]).all(0)
    if not is_measurable.any():
        return False
    x, delta = ball.x[is_measurable], delta[is_measurable]
    gradients = clean_gradient[is_measurable], perturbed_gradient[is_measurable]
    before, after = (gradient / broadcast_per_example(compute_peaks(gradient), gradient) for gradient in gradients)
    cosine = compute_cosines(before, after)
    correlation = F.cosine_similarity(
        _compute_log_power_ratio(x + delta, x, ball.time_axis), _compute_log_power_ratio(after, before, ball.time_axis)
    )
    return bool(cosine.median() < MIN_GRADIENT_COSINE or correlation.median() < MIN_POWER_CORRELATION)


def compute_cosines(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosine between two gradients per example, or 0 if one is zero. Their squares may underflow."""
    first, second = (part / broadcast_per_example(compute_peaks(part), part) for part in (first, second))
    return F.cosine_similarity(first.flatten(1), second.flatten(1)).nan_to_num(0)


def _compute_log_power_ratio(numerator: Tensor, denominator: Tensor, time_axis: int) -> Tensor:
    """Return the log ratio of the two signals' power in each band, less its mean, shaped (examples, bands)."""
    signals = torch.stack([numerator.movedim(time_axis, -1), denominator.movedim(time_axis, -1)])
    taper = torch.hann_window(signals.shape[-1], dtype=signals.dtype, device=signals.device)
    power = torch.fft.rfft(signals * taper).abs().square()
    power = F.avg_pool1d(power.flatten(0, -2), BINS_PER_BAND, ceil_mode=True).reshape(2, len(numerator), -1)
    ratio = (power[0] / power[1]).log().nan_to_num(0, 0, 0)
    # A change below 1% is rounding or a uniform gain, whose correlation with anything is meaningless.
    return F.hardshrink(ratio - ratio.mean(1, keepdim=True), 0.01)


def _estimate_amplitude_spectrum(ball: Ball) -> Tensor:
    """Return the smoothed, relative amplitude spectrum of ``ball.x``. It is zero outside the band."""
    x = ball.x.movedim(ball.time_axis, -1)
    taper = torch.hann_window(x.shape[-1], dtype=x.dtype, device=x.device)
    power = torch.fft.rfft((x - x.mean(-1, keepdim=True)) * taper).abs().square()
    power = F.avg_pool1d(power.flatten(0, -2), 9, 1, 4).reshape(power.shape)
    amplitude = ((power / power.mean(-1, keepdim=True)).nan_to_num(1) + 1e-5).sqrt().movedim(-1, ball.time_axis)
    return amplitude if ball.band is None else amplitude * ball.band


def _filter_signal(signal: Tensor, response: Tensor, axis: int) -> Tensor:
    filtered: Tensor = torch.fft.irfft(torch.fft.rfft(signal, dim=axis) * response, signal.shape[axis], dim=axis)
    return filtered


def _get_average_weight(decay: float, step_count: int) -> float:
    """Return the weight of the newest value in a bias-corrected exponential moving average."""
    return (1 - decay) / (1 - decay**step_count)


def _get_unit_ball(ball: Ball) -> Ball:
    return replace(ball, radius=torch.ones_like(ball.radius))


def _divide_finite(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return the quotient, or 0 where it is not finite."""
    return (numerator / denominator).nan_to_num_(0, 0, 0)
