"""The layers of a spectrum or a spectrogram, whose gradients in autograd take several times as long as their values."""

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.acceleration.layers import Layer, LinearMap, Saved

TRANSPOSE = LinearMap(lambda x: x.mT, lambda gradient: gradient.mT)


class Magnitude:
    """The absolute value of a complex tensor. torch's guards against overflow, and takes several times as long."""

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        real, imaginary = torch.view_as_real(x := x.resolve_conj()).unbind(-1)
        return (magnitude := real.mul(real).addcmul_(imaginary, imaginary).sqrt_()), (x, magnitude)

    def backward(self, gradient: Tensor, *saved: Tensor) -> Tensor:
        x, magnitude = saved
        result, factor = torch.empty_like(x), magnitude.reciprocal().nan_to_num_(0, 0).mul_(gradient)
        for part, output in zip(torch.view_as_real(x).unbind(-1), torch.view_as_real(result).unbind(-1), strict=True):
            torch.mul(part, factor, out=output)
        return result


def build_reflection(pad: int) -> Layer:
    """Return the padding of signals shaped (examples, samples) by ``pad`` reflected samples at each end."""

    def fold_ends(gradient: Tensor) -> Tensor:
        result = gradient[:, pad:-pad].clone()
        result[:, 1 : pad + 1].add_(gradient[:, :pad].flip(1))
        result[:, -pad - 1 : -1].add_(gradient[:, -pad:].flip(1))
        return result

    return LinearMap(lambda x: torch.cat([x[:, 1 : pad + 1].flip(1), x, x[:, -pad - 1 : -1].flip(1)], 1), fold_ends)


def build_framing(sample_count: int, size: int, hop: int) -> Layer:
    """Return ``unfold`` along a last axis of ``sample_count`` samples."""
    return LinearMap(lambda x: x.unfold(-1, size, hop), lambda gradient: overlap_add(gradient, hop, sample_count))


def build_rfft(window: Tensor) -> Layer:
    """Return the one-sided Fourier transform of the last axis, after multiplication by ``window``."""
    weights = get_bin_multiplicity(len(window), window.device).to(window).reciprocal()[:, None].repeat(1, 2)

    def apply_transpose(gradient: Tensor) -> Tensor:
        spectrum = torch.view_as_complex(torch.view_as_real(gradient.resolve_conj()).mul(weights).contiguous())
        signal: Tensor = torch.fft.irfft(spectrum, len(window), norm="forward")
        return signal.mul_(window)

    return LinearMap(lambda x: torch.fft.rfft(x * window), apply_transpose)


def overlap_add(frames: Tensor, hop: int, sample_count: int) -> Tensor:
    """Return the adjoint of ``unfold``, (..., sample_count). One step adds a hop-wide slice of every frame."""
    *batch_shape, frame_count, length = frames.shape
    if hop == length:
        return F.pad(frames.flatten(-2), (0, sample_count % hop)) if sample_count % hop else frames.flatten(-2)
    signal = frames.new_zeros(*batch_shape, -(-sample_count // hop), hop)
    for lag, piece in enumerate(frames.split(hop, -1)):
        signal[..., lag : lag + frame_count, : piece.shape[-1]].add_(piece)
    return signal.flatten(-2)[..., :sample_count]


def get_bin_multiplicity(length: int, device: torch.device | None = None) -> Tensor:
    """Return the number of two-sided bins, 1 or 2, that each bin of the one-sided spectrum represents."""
    bins = torch.arange(length // 2 + 1, device=device)
    return torch.where((bins == 0) | (2 * bins == length), 1, 2)
