"""Equivalents of scipy.fft, scipy.fftpack and the spectral analysis in scipy.signal.

Frequency and time axes do not depend on the signal, and are returned as NumPy arrays.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import fft, fftpack, signal
from torch import Tensor

from shaketable.models.array_code.libraries.operators import (
    Array,
    apply_linear,
    create_impulse,
    pad_signal,
    resize_signal,
)
from shaketable.models.array_code.libraries.registry import convert_to_tensor, register, require_support
from shaketable.models.array_code.libraries.statistics import compute_quantile, sort_values

_PADDING_MODES = {"zeros": "constant", "constant": "edge", "edge": "edge", "even": "reflect", "odd": "odd"}


def _register_fourier_transform(name: str, name_2d: str, name_nd: str) -> None:
    @register(f"scipy.fft.{name}")
    def transform(
        x: Tensor, n: Any = None, axis: int = -1, norm: Any = None, overwrite_x: bool = False, workers: Any = None
    ) -> Any:
        return getattr(torch.fft, name)(x, n, axis, norm).resolve_conj()

    @register(f"scipy.fft.{name_2d}")
    def transform_2d(x: Tensor, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
        return transform_nd(x, s, axes, norm)

    @register(f"scipy.fft.{name_nd}")
    def transform_nd(x: Tensor, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
        return getattr(torch.fft, name_nd)(x, s, axes, norm).resolve_conj()

    if name in ("fft", "ifft"):

        @register(f"scipy.fftpack.{name}")
        def transform_legacy(x: Tensor, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Any:
            return transform(x, n, axis)


def _register_shift(name: str) -> None:
    @register(f"scipy.fft.{name}", f"scipy.fftpack.{name}")
    def shift(x: Tensor, axes: Any = None) -> Any:
        return getattr(torch.fft, name)(x, axes)


def _register_trigonometric_transform(module: Any, name: str, inverse_name: str) -> None:
    @register(f"{module.__name__}.{name}")
    def transform(x: Tensor, type: int = 2, n: Any = None, axis: int = -1, norm: Any = None, **options: Any) -> Tensor:
        """Each normalisation is the orthonormal transform with a diagonal scaling of its input or output."""
        require_support(type != 1 and not options.get("overwrite_x"), type=type, **options)
        original = functools.partial(getattr(module, name), type=type, norm=norm, **options)
        forward, inverse = (functools.partial(getattr(fft, f), type=type, norm="ortho") for f in (name, inverse_name))
        x = resize_signal(x.movedim(axis, -1), n)
        ones = np.ones(x.shape[-1])
        if type == (2 if name.startswith("i") else 3):
            return apply_linear(x * convert_to_tensor(inverse(original(ones)), x), forward, inverse).movedim(-1, axis)
        return (apply_linear(x, forward, inverse) * convert_to_tensor(original(inverse(ones)), x)).movedim(-1, axis)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _register_fourier_transform(_name, f"{_name}2", f"{_name}n")
for _name in ("fftshift", "ifftshift"):
    _register_shift(_name)
for _module, _name in itertools.product((fft, fftpack), ("dct", "dst")):
    _register_trigonometric_transform(_module, _name, f"i{_name}")
    _register_trigonometric_transform(_module, f"i{_name}", _name)


@register("scipy.fftpack.rfft")
def compute_packed_rfft(x: Tensor, n: int | None = None, axis: int = -1, overwrite_x: bool = False) -> Tensor:
    parts = torch.view_as_real(torch.fft.rfft(x.movedim(axis, -1), n)).flatten(-2)
    return torch.cat([parts[..., :1], parts[..., 2 : (n or x.shape[axis]) + 1]], -1).movedim(-1, axis)


@register("scipy.fftpack.irfft")
def invert_packed_rfft(x: Tensor, n: int | None = None, axis: int = -1, overwrite_x: bool = False) -> Tensor:
    x = resize_signal(x.movedim(axis, -1), n)
    parts = resize_signal(torch.cat([x[..., :1], 0 * x[..., :1], x[..., 1:]], -1), x.shape[-1] // 2 * 2 + 2)
    result: Tensor = torch.fft.irfft(torch.complex(parts[..., ::2], parts[..., 1::2]), x.shape[-1])
    return result.movedim(-1, axis)


def _get_bin_multiplicity(length: int) -> Array:
    bins = np.arange(length // 2 + 1)
    return np.where((bins == 0) | (2 * bins == length), 1.0, 2.0)


def _compute_squared_magnitude(z: Tensor) -> Tensor:
    real, imaginary = torch.view_as_real(z).square().unbind(-1)
    return real + imaginary


@register("scipy.signal.hilbert")
def compute_analytic_signal(x: Tensor, N: int | None = None, axis: int = -1) -> Tensor:  # noqa: N803
    x = resize_signal(x.movedim(axis, -1), N)
    return torch.complex(x, -compute_hilbert_transform(x)).movedim(-1, axis)


@register("scipy.fftpack.hilbert")
def compute_hilbert_transform(x: Tensor) -> Tensor:
    """The operator is antisymmetric, so the backward pass is the same pair of real transforms."""
    gains = 1j * (_get_bin_multiplicity(x.shape[-1]) - 1)
    length = x.shape[-1]

    def transform(array: Array, sign: int = 1) -> Array:
        spectrum = fft.rfft(array)
        spectrum *= (sign * gains).astype(spectrum.dtype)
        return fft.irfft(spectrum, length)

    return apply_linear(x, transform, functools.partial(transform, sign=-1))


@register("scipy.signal.resample")
def resample(x: Tensor, num: int, t: Any = None, axis: int = 0, window: Any = None, domain: str = "time") -> Any:
    require_support(domain == "time", domain=domain)
    if x.is_complex():
        require_support(t is None and window is None, t=t, window=window)
        return torch.complex(resample(x.real, num, axis=axis), resample(x.imag, num, axis=axis))
    length = x.shape[axis]
    bin_count = min(length, num) // 2 + 1
    gains = fft.rfft(signal.resample(create_impulse(length), num, window=window))[:bin_count]
    spectrum = torch.fft.rfft(x.movedim(axis, -1))[..., :bin_count] * convert_to_tensor(gains, x)
    result = torch.fft.irfft(spectrum, num).movedim(-1, axis)
    return result if t is None else (result, signal.resample(np.zeros(length), num, t)[1])


@register("scipy.signal.envelope")
def compute_envelope(
    z: Tensor,
    bp_in: Any = (1, None),
    *,
    n_out: int | None = None,
    squared: bool = False,
    residual: str | None = "lowpass",
    axis: int = -1,
) -> Tensor:
    require_support(not z.is_complex() and (bp_in[0] or 0) > 0, dtype=z.dtype, bp_in=bp_in)
    length = z.shape[axis]
    n_out = n_out or length
    start, stop = bp_in[0], bp_in[1] or (length + 1) // 2
    spectrum = torch.fft.rfft(z.movedim(axis, -1))
    baseband = torch.fft.ifft(spectrum[..., start:stop] * (2 * n_out / length), n_out)
    envelope = (_compute_squared_magnitude(baseband) if squared else baseband.abs()).movedim(-1, axis)
    if residual is None:
        return envelope
    mask = np.ones(length // 2 + 1)
    mask[start : (length + 1) // 2 if residual == "lowpass" else stop] = 0
    remainder = resample(torch.fft.irfft(spectrum * convert_to_tensor(mask, z), length), n_out, axis=-1)
    return torch.stack([envelope, remainder.movedim(-1, axis)])


@register("scipy.signal.detrend")
def remove_trend(
    data: Tensor, axis: int = -1, type: Any = "linear", bp: Any = 0, overwrite_data: bool = False
) -> Tensor:
    require_support(
        type in ("constant", "c", "linear", "l") and not overwrite_data, type=type, overwrite=overwrite_data
    )
    if type in ("constant", "c"):
        return data - data.mean(axis, keepdim=True)
    pieces = []
    for piece in data.movedim(axis, -1).split(np.diff(np.union1d(bp, [0, data.shape[axis]])).tolist(), -1):
        ramp = np.arange(piece.shape[-1]) - (piece.shape[-1] - 1) / 2
        basis = convert_to_tensor(ramp / (np.linalg.norm(ramp) or 1), data)
        centered = piece - piece.mean(-1, keepdim=True)
        pieces.append(centered - (centered * basis).sum(-1, keepdim=True) * basis)
    return torch.cat(pieces, -1).movedim(-1, axis)


def _extract_frames(x: Tensor, taper: Array, hop: int, detrend: Any) -> Tensor:
    frames = x.unfold(-1, len(taper), hop)
    return (remove_trend(frames, type=detrend) if detrend else frames) * convert_to_tensor(taper, x)


def _transform_frames(frames: Tensor, length: int) -> Tensor:
    """Return the one-sided transform. The adjoint is a real inverse transform, where autograd uses a complex one."""
    size, weights = frames.shape[-1], length / _get_bin_multiplicity(length)

    def transform(array: Array) -> Array:
        return np.ascontiguousarray(fft.rfft(array, length)).view(array.dtype)

    def apply_adjoint(parts: Array) -> Array:
        weighted = np.multiply(parts, weights.repeat(2), dtype=parts.dtype, order="C")
        return fft.irfft(weighted.view(np.result_type(parts, np.complex64)), length)[..., :size]

    return torch.view_as_complex(apply_linear(frames, transform, apply_adjoint).unflatten(-1, (-1, 2)))


class _Segmentation:
    """The options that welch, csd, spectrogram and stft share, resolved for a signal of ``length`` samples."""

    def __init__(
        self, length: int, fs: float, window: Any, nperseg: Any, noverlap: Any, nfft: Any, overlap_divisor: int = 2
    ) -> None:
        is_named = isinstance(window, str | tuple | float)
        self.taper = signal.get_window(window, min(int(nperseg or 256), length)) if is_named else np.asarray(window)
        self.size, self.fs = len(self.taper), fs
        self.hop = self.size - int(self.size // overlap_divisor if noverlap is None else noverlap)
        self.nfft = int(nfft or self.size)

    def transform(self, x: Tensor, detrend: Any, onesided: bool, scaling: str) -> tuple[Array, Tensor, Tensor]:
        """Return the frequencies, the scaled spectra (..., frames, bins), and each bin's weight in a power spectrum."""
        norm = self.taper.sum() if scaling == "spectrum" else np.sqrt(self.fs * np.square(self.taper).sum())
        frames = _extract_frames(x, self.taper / norm, self.hop, detrend)
        if onesided and not x.is_complex():
            weights = convert_to_tensor(_get_bin_multiplicity(self.nfft), x)
            return fft.rfftfreq(self.nfft, 1 / self.fs), _transform_frames(frames, self.nfft), weights
        return fft.fftfreq(self.nfft, 1 / self.fs), torch.fft.fft(frames, self.nfft), convert_to_tensor(1, x)


@register("scipy.signal.csd")
def compute_csd(
    x: Tensor,
    y: Tensor,
    fs: float = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Tensor]:
    length = max(x.shape[axis], y.shape[axis])
    segmentation = _Segmentation(length, fs, window, nperseg, noverlap, nfft)
    options = detrend, return_onesided and not (x.is_complex() or y.is_complex()), scaling
    frequencies, spectra, weights = segmentation.transform(resize_signal(x.movedim(axis, -1), length), *options)
    if y is x and average == "mean":  # Averaging the real and imaginary parts first saves passes over all frames.
        products = torch.view_as_real(spectra).square().sum(-3, keepdim=True).sum(-1) / spectra.shape[-2]
    elif y is x:
        products = _compute_squared_magnitude(spectra)
    else:
        products = spectra.conj() * segmentation.transform(resize_signal(y.movedim(axis, -1), length), *options)[1]
    power = products.mean(-2) if average == "mean" else _compute_unbiased_median(products)
    return frequencies, (power * weights).movedim(-1, axis)


def _compute_unbiased_median(products: Tensor) -> Tensor:
    """Return the median over frames, divided by its expectation for exponentially distributed values of mean 1."""
    if products.is_complex():
        return torch.complex(_compute_unbiased_median(products.real), _compute_unbiased_median(products.imag))
    bias = sum((-1) ** index / (index + 1) for index in range((products.shape[-2] - 1) // 2 * 2 + 1))
    return compute_quantile(sort_values(products.movedim(-2, -1)), 0.5) / float(bias)


@register("scipy.signal.welch")
def compute_welch(x: Tensor, *args: Any, **options: Any) -> tuple[Array, Tensor]:
    return compute_csd(x, x, *args, **options)


@register("scipy.signal.periodogram")
def compute_periodogram(
    x: Tensor,
    fs: float = 1.0,
    window: Any = "boxcar",
    nfft: int | None = None,
    detrend: Any = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
) -> tuple[Array, Tensor]:
    length = min(x.shape[axis], nfft or x.shape[axis])
    window = "boxcar" if window is None else window
    return compute_welch(
        x.narrow(axis, 0, length), fs, window, length, 0, nfft, detrend, return_onesided, scaling, axis
    )


@register("scipy.signal.coherence")
def compute_coherence(x: Tensor, y: Tensor, *args: Any, **options: Any) -> tuple[Array, Tensor]:
    require_support(len(args) <= 6, positional_options=args)
    frequencies, cross = compute_csd(x, y, *args, **options)
    power_x, power_y = (compute_welch(z, *args, **options)[1] for z in (x, y))
    magnitude = cross.abs()
    return frequencies, magnitude / power_x.where(power_x > 0, 1) * (magnitude / power_y.where(power_y > 0, 1))


def _arrange_spectra(spectra: Tensor, axis: int) -> Tensor:
    """Move the bins of (..., frames, bins) to the signal's ``axis``, which leaves the frames last."""
    return spectra.movedim(-1, axis % (spectra.ndim - 1))


@register("scipy.signal.spectrogram")
def compute_spectrogram(
    x: Tensor,
    fs: float = 1.0,
    window: Any = ("tukey", 0.25),
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    mode: str = "psd",
) -> tuple[Array, Array, Tensor]:
    segmentation = _Segmentation(x.shape[axis], fs, window, nperseg, noverlap, nfft, overlap_divisor=8)
    frequencies, spectra, weights = segmentation.transform(x.movedim(axis, -1), detrend, return_onesided, scaling)
    conversions: dict[str, Callable[[Tensor], Tensor]] = {
        "psd": lambda z: _compute_squared_magnitude(z) * weights,
        "complex": lambda z: z,
        "magnitude": torch.abs,
        "angle": torch.angle,
    }
    require_support(mode in conversions, mode=mode)
    times = (np.arange(spectra.shape[-2]) * segmentation.hop + segmentation.size / 2) / fs
    return frequencies, times, _arrange_spectra(conversions[mode](spectra), axis)


@register("scipy.signal.stft")
def compute_stft(
    x: Tensor,
    fs: float = 1.0,
    window: Any = "hann",
    nperseg: int | None = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Any = False,
    return_onesided: bool = True,
    boundary: str | None = "zeros",
    padded: bool = True,
    axis: int = -1,
    scaling: str = "spectrum",
) -> tuple[Array, Array, Tensor]:
    segmentation = _Segmentation(x.shape[axis], fs, window, nperseg, noverlap, nfft)
    size, hop, x = segmentation.size, segmentation.hop, x.movedim(axis, -1)
    if boundary:
        x = pad_signal(x, size // 2, size // 2, _PADDING_MODES[boundary])
    if padded:
        x = resize_signal(x, x.shape[-1] + (size - x.shape[-1]) % hop)
    frequencies, spectra, _ = segmentation.transform(x, detrend, return_onesided, scaling)
    times = (np.arange(spectra.shape[-2]) * hop + (0 if boundary else size / 2)) / fs
    return frequencies, times, _arrange_spectra(spectra, axis)


@register("scipy.signal.ShortTimeFFT.stft_detrend")
def compute_detrended_short_time_fft(
    self: Any,
    x: Tensor,
    detr: Any,
    p0: int | None = None,
    p1: int | None = None,
    *,
    k_offset: int = 0,
    padding: str = "zeros",
    axis: int = -1,
) -> Tensor:
    length = x.shape[axis]
    first_frame, end_frame = self.p_range(length, p0, p1)
    start = first_frame * self.hop - self.m_num_mid + k_offset
    stop = start + (end_frame - first_frame - 1) * self.hop + self.m_num
    x = pad_signal(x.movedim(axis, -1), max(-start, 0), max(stop - length, 0), _PADDING_MODES[padding])
    frames = _extract_frames(x.narrow(-1, max(start, 0), stop - start), self.win.conj(), self.hop, detr)
    frames = resize_signal(frames, self.mfft)
    if self.phase_shift is not None:
        frames = frames.roll(-((self.phase_shift + self.m_num_mid) % self.m_num), -1)
    spectra = torch.fft.rfft(frames) if self.onesided_fft else torch.fft.fft(frames)
    if self.fft_mode == "centered":
        spectra = torch.fft.fftshift(spectra, -1)
    if self.fft_mode == "onesided2X":
        spectra = spectra * convert_to_tensor(
            _get_bin_multiplicity(self.mfft) ** (0.5 if self.scaling == "psd" else 1), x
        )
    return _arrange_spectra(spectra, axis)


@register("scipy.signal.ShortTimeFFT.stft")
def compute_short_time_fft(self: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
    return compute_detrended_short_time_fft(self, x, None, *args, **options)


@register("scipy.signal.ShortTimeFFT.spectrogram")
def compute_short_time_power(self: Any, x: Tensor, y: Tensor | None = None, detr: Any = None, **options: Any) -> Tensor:
    spectra = compute_detrended_short_time_fft(self, x, detr, **options)
    if y is None:
        return _compute_squared_magnitude(spectra)
    return spectra * compute_detrended_short_time_fft(self, y, detr, **options).conj()
