"""Normalisation and feature extraction layers. All are differentiable, so attacks can start at the sensor."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from shaketable.core.fft import compute_rfft, compute_unscaled_irfft
from shaketable.limits import compute_chunk_size
from shaketable.models.acceleration.fourier import get_bin_multiplicity, overlap_add
from shaketable.models.acceleration.graph import call_as_node


class WindowNorm(nn.Module):
    """Z-scores each channel of each window by that channel's mean and standard deviation."""

    def forward(self, x: Tensor) -> Tensor:
        centered = x - x.mean(-1, keepdim=True)
        deviation = torch.linalg.vector_norm(centered, dim=-1, keepdim=True) / (x.shape[-1] - 1) ** 0.5
        scaled: Tensor = centered * deviation.where(deviation > 0, 1).reciprocal()
        return scaled


class Standardize(nn.Module):
    """A fixed shift and scale."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    @classmethod
    def from_data(cls, x: Tensor, *, waveform: bool = False) -> "Standardize":
        """Fit to zero mean and unit variance over ``x``: per value, or per channel if ``waveform`` is set."""
        # The moments are taken about one of the values, so an offset costs no precision and a constant has variance 0.
        axes, origin = ((0, -1), x[:1, ..., :1].double()) if waveform else ((0,), x[:1].double())
        moments = origin.new_zeros(2, *origin.shape)
        for chunk in x.split(compute_chunk_size(x.shape)):
            offsets = chunk.double() - origin
            moments += torch.stack([offsets.sum(axes, keepdim=True), offsets.square().sum(axes, keepdim=True)])
        shift, mean_square = moments * origin.numel() / x.numel()
        deviation = (mean_square - shift.square()).sqrt().to(x)
        return cls((origin + shift).to(x), deviation.where(deviation > 0, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


class Welch(nn.Module):
    """Welch's power spectral density along the last axis: Hann segments, not overlapping, with their means removed.

    It equals ``scipy.signal.welch(x, rate, nperseg=segment, noverlap=0)``.
    """

    taper: Tensor
    scale: Tensor

    def __init__(self, segment: int, rate: float = 1.0, log: bool = False) -> None:
        super().__init__()
        self.log = log
        taper = torch.hann_window(segment)
        self.register_buffer("taper", taper, persistent=False)
        self.register_buffer("scale", get_bin_multiplicity(segment) / (rate * taper.square().sum()), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        density = compute_power(x, self.taper, len(self.taper), centered=True, averaged=True) * self.scale
        return compute_floored_log(density) if self.log else density


class FRF(nn.Module):
    """Each channel's Welch spectrum over that of the reference channel, concatenated into one vector.

    This is equation 9 of Champneys et al., with the force as divisor. Five channels of 4,096 samples give 1,640 values.
    The paper takes no logarithm; without one, the resonances dominate all other bins.
    """

    def __init__(self, reference: int = 0, segment: int = 819, log: bool = True) -> None:
        super().__init__()
        self.reference, self.log, self.welch = reference, log, Welch(segment)

    def forward(self, x: Tensor) -> Tensor:
        spectra: Tensor = self.welch(x)
        before, drive, after = spectra.tensor_split([self.reference, self.reference + 1], 1)
        ratio = (torch.cat([before, after], 1) / drive).flatten(1)
        return ratio.log() if self.log else ratio


class Spectrogram(nn.Module):
    """Magnitudes of the short-time Fourier transform, (..., frames, bins). Hann frames overlap by 75% by default."""

    taper: Tensor

    def __init__(self, segment: int = 128, hop: int | None = None, log: bool = False) -> None:
        super().__init__()
        self.hop, self.log = hop or max(1, segment // 4), log
        self.register_buffer("taper", torch.hann_window(segment), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        magnitude = (compute_power(x, self.taper, self.hop) + torch.finfo(x.dtype).tiny).sqrt()
        return compute_floored_log(magnitude) if self.log else magnitude


def compute_power(x: Tensor, taper: Tensor, hop: int, *, centered: bool = False, averaged: bool = False) -> Tensor:
    """Return the squared magnitudes of the one-sided Fourier transforms of tapered frames, (..., frames, bins).

    ``centered`` subtracts each frame's mean first. ``averaged`` returns the mean over the frames, shaped (..., bins).
    """
    squares: Tensor = call_as_node(_PowerSpectrum.apply, x, taper, hop, centered, averaged)
    return squares


class _PowerSpectrum(torch.autograd.Function):
    """The backward pass is one real inverse transform and an overlap-add, where autograd would make a dozen passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taper: Tensor, hop: int, centered: bool, averaged: bool) -> Tensor:
        frames = x.unfold(-1, len(taper), hop)
        spectrum = compute_rfft((frames - frames.mean(-1, keepdim=True) if centered else frames) * taper)
        ctx.saved = spectrum, taper, hop, centered, averaged, x.shape[-1]
        parts = torch.view_as_real(spectrum)
        squares = parts * parts
        real, imaginary = (squares.mean(-3) if averaged else squares).unbind(-1)
        return real + imaginary

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        spectrum, taper, hop, centered, averaged, sample_count = ctx.saved
        gradient = gradient.unsqueeze(-2) / spectrum.shape[-2] if averaged else gradient
        weights = gradient * (2 / get_bin_multiplicity(len(taper), gradient.device))
        frame_gradients = compute_unscaled_irfft(spectrum * weights, len(taper)).mul_(taper)
        if centered:
            frame_gradients -= frame_gradients.mean(-1, keepdim=True)
        return overlap_add(frame_gradients, hop, sample_count), None, None, None, None


def compute_floored_log(spectrum: Tensor, floor: float = 1e-6) -> Tensor:
    """Return a logarithm that is finite in empty bins. ``floor`` is a unitless fraction of the last axis's mean."""
    return (spectrum + floor * spectrum.mean(-1, keepdim=True) + torch.finfo(spectrum.dtype).tiny).log()
