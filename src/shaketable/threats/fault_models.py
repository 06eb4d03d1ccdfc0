"""How each sensor fault changes a waveform.

A fault's ``amount`` is in the unit of its limit. Its ``variant`` is a discrete choice, such as the sign, and its
``phase`` is a continuous nuisance parameter from 0 to 1, such as the position of a dropout.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shaketable.records.faults import FaultName

MAINS_FREQUENCIES = 50.0, 60.0
MIN_DAMPING, MAX_DAMPING = 0.1, math.sqrt(0.5)
"""The damping ratios of a loose mount: from a resonance of 14 dB to a Butterworth response."""
DEAD_NOISE_LEVEL = 0.01
"""The RMS of a dead channel's electronic noise, relative to the RMS of the signal that it has lost."""
OVERSAMPLING = 8
"""With cubic interpolation, this keeps the resampling error below 0.1% up to the Nyquist frequency."""


class FaultSetting(NamedTuple):
    """The tensors are float64, and shaped (examples, 1, 1), or (1, 1, 1) if all examples share them."""

    amount: Tensor
    variant: Tensor
    phase: Tensor
    rate: float

    @property
    def signed_amount(self) -> Tensor:
        return self.amount * (1 - 2 * self.variant)


class SignalLevels(NamedTuple):
    """The properties of a data set from which the default limits are derived."""

    rms: float
    """Of the median channel and window, about its mean."""
    peak: float
    """The 99th percentile of the absolute values."""
    duration: float
    rate: float


class FaultModel(NamedTuple):
    apply_fault: Callable[[Tensor, FaultSetting], Tensor]
    """Takes signals shaped (examples, channels, samples)."""
    compute_default_limit: Callable[[SignalLevels], float]
    variant_count: int = 1
    has_phase: bool = True
    needs_rate: bool = False
    max_limit: float = math.inf
    is_discontinuous: bool = False
    """Whether a small change of amount or phase changes the whole error, so that margins do not guide a search."""


def apply_gain(x: Tensor, setting: FaultSetting) -> Tensor:
    return x * (1 + setting.signed_amount).clamp(min=0).to(x)


def apply_offset(x: Tensor, setting: FaultSetting) -> Tensor:
    return x + setting.signed_amount.to(x)


def apply_drift(x: Tensor, setting: FaultSetting) -> Tensor:
    """Add a ramp that crosses zero at the position ``phase``."""
    seconds = (_list_sample_indices(x) - setting.phase * (x.shape[-1] - 1)) / setting.rate
    return x + (setting.signed_amount * seconds).to(x)


def apply_clipping(x: Tensor, setting: FaultSetting) -> Tensor:
    """Saturate on both sides (variant 0), only above (1) or only below (2)."""
    lower = (-setting.amount).masked_fill(setting.variant == 1, -math.inf)
    return x.clamp(lower.to(x), setting.amount.masked_fill(setting.variant == 2, math.inf).to(x))


def apply_dropout(x: Tensor, setting: FaultSetting) -> Tensor:
    return x.masked_fill(_locate_gap(x, setting)[1], 0)


def apply_stuck(x: Tensor, setting: FaultSetting) -> Tensor:
    """Hold the last good sample. If the gap fills the window, ``phase`` selects the sample that is held."""
    start, is_in_gap = _locate_gap(x, setting)
    held_index = torch.where(is_in_gap.all(-1, True), (setting.phase * (x.shape[-1] - 1)).round(), start - 1)
    return x.gather(-1, held_index.clamp(min=0).long().expand(*x.shape[:2], 1)).where(is_in_gap, x)


def apply_dead(x: Tensor, setting: FaultSetting) -> Tensor:
    """Fade to silence (variant 0) or to electronic noise (1)."""
    # RandomState's stream is the same in every NumPy version, so `verify` rebuilds the same noise.
    noise = x.new_tensor(np.random.RandomState(0).standard_normal(x.shape[1:]))
    noise_level = (setting.amount * setting.variant * DEAD_NOISE_LEVEL).to(x) * x.std(-1, correction=0, keepdim=True)
    return x * (1 - setting.amount).to(x) + noise_level * noise


def apply_quantization(x: Tensor, setting: FaultSetting) -> Tensor:
    """Round to levels that are ``amount`` apart, and displaced from zero by ``phase`` steps."""
    return (((x / setting.amount - setting.phase).round() + setting.phase) * setting.amount).to(x)


def apply_hum(x: Tensor, setting: FaultSetting) -> Tensor:
    frequency = setting.amount.new_tensor(MAINS_FREQUENCIES)[setting.variant.long()]
    cycles = frequency * _list_sample_indices(x) / setting.rate + setting.phase
    return x + (setting.amount * torch.sin(2 * math.pi * cycles)).to(x)


def apply_bandwidth(x: Tensor, setting: FaultSetting) -> Tensor:
    """Filter by a mass on a spring, with the natural frequency ``amount``. ``phase`` selects the damping ratio."""
    length, spectrum = x.shape[-1], _compute_mirrored_spectrum(x)
    ratio = torch.arange(length + 1).to(setting.amount) * setting.rate / (2 * length) / setting.amount
    damping = MAX_DAMPING * (MIN_DAMPING / MAX_DAMPING) ** setting.phase
    denominator = torch.complex(1 - ratio**2, 2 * damping * ratio).to(spectrum)
    filtered: Tensor = torch.fft.irfft(spectrum / denominator)
    return filtered[..., :length]


def apply_speed(x: Tensor, setting: FaultSetting) -> Tensor:
    """Multiply every frequency by 1 ± ``amount``. The sample at the position ``phase`` stays in place."""
    length, factor, indices = x.shape[-1], 1 + setting.signed_amount, _list_sample_indices(x)
    is_aliased = torch.arange(length + 1).to(factor) * factor > length
    spectrum = _compute_mirrored_spectrum(x).masked_fill(is_aliased, 0)
    oversampled = OVERSAMPLING * torch.fft.irfft(spectrum, period := 2 * length * OVERSAMPLING)
    positions = OVERSAMPLING * (indices + (factor - 1) * (indices - setting.phase * (length - 1)))
    left, fraction = positions.floor().long(), (positions % 1).to(x)
    nodes, resampled = (-1, 0, 1, 2), torch.zeros_like(x)
    for node in nodes:  # cubic Lagrange interpolation
        weight = math.prod((fraction - other) / (node - other) for other in nodes if other != node)
        resampled += weight * oversampled.gather(-1, ((left + node) % period).expand_as(x))
    return resampled


FAULT_MODELS: dict[FaultName, FaultModel] = {
    "gain": FaultModel(apply_gain, lambda _: 0.1, variant_count=2, has_phase=False),
    "offset": FaultModel(apply_offset, lambda levels: 0.1 * levels.rms, variant_count=2, has_phase=False),
    "drift": FaultModel(apply_drift, lambda levels: 0.1 * levels.rms / levels.duration, 2, needs_rate=True),
    "clipping": FaultModel(apply_clipping, lambda levels: levels.peak, variant_count=3, has_phase=False),
    "dropout": FaultModel(apply_dropout, lambda levels: 0.05 * levels.duration, needs_rate=True),
    "stuck": FaultModel(apply_stuck, lambda levels: levels.duration, needs_rate=True, is_discontinuous=True),
    "dead": FaultModel(apply_dead, lambda _: 1, variant_count=2, has_phase=False, max_limit=1),
    "quantization": FaultModel(apply_quantization, lambda levels: 0.25 * levels.rms, is_discontinuous=True),
    "hum": FaultModel(apply_hum, lambda levels: 0.1 * levels.rms, len(MAINS_FREQUENCIES), needs_rate=True),
    "bandwidth": FaultModel(apply_bandwidth, lambda levels: levels.rate / 4, needs_rate=True),
    "speed": FaultModel(apply_speed, lambda _: 0.02, variant_count=2, max_limit=0.5),
}


def _list_sample_indices(x: Tensor) -> Tensor:
    return torch.arange(x.shape[-1], dtype=torch.float64, device=x.device)


def _locate_gap(x: Tensor, setting: FaultSetting) -> tuple[Tensor, Tensor]:
    """Return the first index and the mask of the most samples that ``amount`` seconds can contain."""
    count = (setting.amount * setting.rate - 1e-9).ceil().clamp(max=x.shape[-1])
    start, indices = (setting.phase * (x.shape[-1] - count)).round(), _list_sample_indices(x)
    return start, (start <= indices) & (indices < start + count)


def _compute_mirrored_spectrum(x: Tensor) -> Tensor:
    """Return the real FFT of ``x`` followed by its mirror image, which continues it without a jump at either end."""
    spectrum: Tensor = torch.fft.rfft(torch.cat([x, x.flip(-1)], -1))
    return spectrum
