"""The set of perturbations that a threat allows around a batch of signals. It is all that attacks know of a budget."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from shaketable.core.examples import ExampleSelector


@dataclass(frozen=True, eq=False)
class Ball(ABC):
    """Perturbations ``delta`` and gradients are shaped like the clean signals ``x``."""

    x: Tensor
    radius: Tensor
    """Broadcasts against ``x``: one budget an example, or one for each of its channels."""
    channels: Tensor | None = None
    """Broadcasts against ``x``: one on the channels that may change, and zero elsewhere. Where ``x`` holds spectra, it
    is also zero on the bins outside the threat's band."""
    band: Tensor | None = None
    """Likewise, against the Fourier transform of ``x``. None where ``x`` holds spectra."""
    time_axis: int = -1

    MOMENTUM: ClassVar[float]
    """The default momentum of a search. A sign step discards most of a gradient, and needs a higher one."""

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, selector: ExampleSelector) -> Self:
        return replace(self, x=select_rows(self.x, selector), radius=self.radius[selector])

    def scaled(self, factor: Tensor | float) -> Self:
        """Return this ball with its radius multiplied by ``factor``: a number, or a tensor shaped (examples,)."""
        factor = broadcast_per_example(factor, self.x) if isinstance(factor, Tensor) else factor
        return replace(self, radius=self.radius * factor)

    def start(self, generator: torch.Generator) -> Tensor:
        """Return a random perturbation, uniform in the ball before the channel and band masks apply."""
        return self.project(self._draw(generator))

    @abstractmethod
    def step(self, gradient: Tensor) -> Tensor:
        """Return the steepest-ascent direction for ``gradient``, with a norm of ``radius``."""

    @abstractmethod
    def project(self, delta: Tensor) -> Tensor:
        """Return the perturbation in the ball that is nearest to ``delta``."""

    def take_step(self, delta: Tensor, gradient: Tensor, step_size: float) -> Tensor:
        """Return ``delta`` after one step of projected ascent. ``step_size`` is a fraction of the radius."""
        return self.project(self.step(gradient).mul_(step_size).add_(delta))

    def resume_projection(self, delta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the projection of ``delta`` and a solver state that warm-starts the projection of a nearby point.

        Any perturbation in the ball is a valid initial ``state``. A projection in closed form ignores it.
        """
        return self.project(delta), state

    @property
    def rms_per_radius(self) -> float:
        """An upper bound on the RMS of a perturbation in a ball of radius 1. The default holds for every p-norm."""
        return 1.0

    def compute_mean(self, values: Tensor) -> Tensor:
        """Return the mean of ``values`` over the samples that share a budget, shaped like ``radius``."""
        return values.mean(self._norm_axes, keepdim=True) if self._norm_axes else values

    def get_enclosing_ball(self, radius: Tensor) -> "L2Ball":
        """Return the smallest L2 ball, with these masks, that contains the L∞ ball of ``radius``."""
        l2_radius = radius * (self.x.numel() / self.radius.numel()) ** 0.5
        return L2Ball(self.x, l2_radius, self.channels, self.band, self.time_axis)

    def compute_budget_ratio(self, delta: Tensor) -> Tensor:
        """Return each perturbation's norm over its radius, as the maximum over channels, shaped (examples,)."""
        return (self._norm(delta) / self.radius).nan_to_num(nan=0, posinf=torch.inf).flatten(1).amax(1)

    def apply_perturbation(self, delta: Tensor) -> Tensor:
        """Return ``x`` plus the projection of ``delta``, within the budget even after rounding to ``x.dtype``."""
        x, exact = self.x.double(), replace(self, radius=self.radius.double())
        projected = exact.project(delta.double().nan_to_num(0, 0, 0))
        signal = (x + projected).to(self.x.dtype)
        # Round inwards only where the budget requires it: behind a quantiser, the last bit can undo a success.
        is_in_budget = broadcast_per_example(exact.compute_budget_ratio(signal - x) <= 1, x)
        return signal.where(is_in_budget | ((signal - x).abs() <= projected.abs()), signal.nextafter(self.x))

    @abstractmethod
    def _norm(self, delta: Tensor) -> Tensor:
        """Return the norm of ``delta``, shaped like ``radius``."""

    @abstractmethod
    def _draw(self, generator: torch.Generator) -> Tensor: ...

    @property
    def _norm_axes(self) -> list[int]:
        return [axis for axis in range(1, self.x.ndim) if self.radius.shape[axis] == 1]

    def apply_masks(self, delta: Tensor) -> Tensor:
        """Return the component of ``delta`` that is on the allowed channels and within the band."""
        if self.band is not None:
            spectrum = torch.fft.rfft(delta, dim=self.time_axis) * self.band
            delta = torch.fft.irfft(spectrum, delta.shape[self.time_axis], dim=self.time_axis)
        return delta if self.channels is None else delta * self.channels


class LinfBall(Ball):
    MOMENTUM = 0.5
    COLD_SCHEDULE = 30, 3.0
    WARM_SCHEDULE = 10, 12.0
    """The iteration count and the penalty of ADMM, which projects where a band and a peak limit must both hold."""
    RELAXATION = 1.7
    """ADMM's over-relaxation factor. Values from 1.5 to 1.8 converge faster than 1."""

    def step(self, gradient: Tensor) -> Tensor:
        return self.apply_masks(self.apply_masks(gradient).sign().mul_(self.radius))

    def take_step(self, delta: Tensor, gradient: Tensor, step_size: float) -> Tensor:
        if self.band is not None or self.channels is not None:
            return super().take_step(delta, gradient, step_size)
        moved = torch.addcmul(delta, gradient.sign(), self.radius, value=step_size)
        return moved.clamp_min_(-self.radius).clamp_max_(self.radius)

    def project(self, delta: Tensor) -> Tensor:
        if self.band is None:
            return self.apply_masks(delta.clamp_min(-self.radius).clamp_max_(self.radius))
        return self._run_admm(delta, delta.clamp(-self.radius, self.radius), *self.COLD_SCHEDULE)[0]

    def resume_projection(self, delta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if self.band is None:
            return super().resume_projection(delta, state)
        return self._run_admm(delta, state, *self.WARM_SCHEDULE)

    def _run_admm(self, delta: Tensor, state: Tensor, iteration_count: int, penalty: float) -> tuple[Tensor, Tensor]:
        """Project onto the intersection of band and box by over-relaxed ADMM (Boyd et al., 2011).

        ``state`` is the sum of the iterate in the box and the scaled dual variable. The result is feasible after any
        ``iteration_count``. A feasible ``delta`` that is its own ``state`` is a fixed point.
        """
        lower, offset, weight = -self.radius, delta / (1 + penalty), penalty / (1 + penalty)
        for _ in range(iteration_count):
            clipped = state.clamp_min(lower).clamp_max(self.radius)
            in_band = self.apply_masks(offset.add(clipped, alpha=2 * weight).sub_(state, alpha=weight))
            state = state.add(in_band - clipped, alpha=self.RELAXATION)
        # Scaling keeps the band. Channels are independent, so each has its own factor.
        ratio = in_band.abs() / self.radius.clamp(min=torch.finfo(delta.dtype).tiny)
        return in_band / ratio.amax(self.time_axis, keepdim=True).clamp(min=1), state

    def _norm(self, delta: Tensor) -> Tensor:
        return delta.abs().amax(self._norm_axes, keepdim=True) if self._norm_axes else delta.abs()

    def _draw(self, generator: torch.Generator) -> Tensor:
        return (2 * torch.rand(self.x.shape, generator=generator).to(self.x) - 1) * self.radius


class L2Ball(Ball):
    MOMENTUM = 0.2

    @property
    def rms_per_radius(self) -> float:
        return math.sqrt(self.radius.numel() / self.x.numel())

    def step(self, gradient: Tensor) -> Tensor:
        gradient = self.apply_masks(gradient)
        tiny = torch.finfo(gradient.dtype).tiny
        # A saturated model's gradient can be so small that its square underflows: rescale it first.
        gradient = gradient / broadcast_per_example(compute_peaks(gradient).clamp(min=tiny), gradient)
        return gradient.mul_(self.radius / self._norm(gradient).clamp(min=tiny**0.5))

    def project(self, delta: Tensor) -> Tensor:
        norm = self._norm(delta := self.apply_masks(delta))
        return delta * (self.radius / norm.clamp(min=torch.finfo(norm.dtype).tiny).maximum(self.radius))

    def _norm(self, delta: Tensor) -> Tensor:
        axes = self._norm_axes
        norm: Tensor = torch.linalg.vector_norm(delta, dim=axes, keepdim=True) if axes else delta.abs()
        return norm

    def _draw(self, generator: torch.Generator) -> Tensor:
        direction = torch.randn(self.x.shape, generator=generator).to(self.x)
        radius_fraction = torch.rand(self.radius.shape, generator=generator) ** (self.radius.numel() / self.x.numel())
        return self.step(direction) * radius_fraction.to(self.x)


def select_rows(values: Tensor, selector: ExampleSelector) -> Tensor:
    """Return ``values[selector]``. For a vector of indices, ``index_select`` copies whole rows, which is faster."""
    if isinstance(selector, Tensor) and selector.dtype == torch.long and selector.ndim == 1:
        return values.index_select(0, selector.to(values.device))
    return values[selector]


def broadcast_per_example(values: Tensor, like: Tensor) -> Tensor:
    """Return ``values``, shaped (examples,), as a view that broadcasts against ``like``."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def compute_peaks(values: Tensor) -> Tensor:
    """Return each example's largest absolute value, without the copy that ``abs`` would make."""
    return values.flatten(1).amax(1).maximum(-values.flatten(1).amin(1))
