"""Equivalents of the filters, convolutions and resampling in scipy.signal and scipy.ndimage."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import ndimage, signal
from torch import Tensor

from shaketable.models.array_code.libraries.operators import (
    Array,
    ArrayFunction,
    apply_banded,
    apply_linear,
    convolve_centered,
    create_impulse,
    pad_signal,
)
from shaketable.models.array_code.libraries.registry import convert_to_tensor, register, require_support

_NDIMAGE_MODES = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
_FILTFILT_MODES = {"odd": "odd", "even": "reflect", "constant": "edge"}


def _apply_causal(x: Tensor, function: ArrayFunction) -> Tensor:
    """Apply a time-invariant filter from a zero state. Its adjoint is the same filter in reversed time."""
    return apply_linear(x, function, lambda y: function(y[..., ::-1])[..., ::-1])


def _apply_with_state(x: Tensor, state: Tensor, function: Callable[[Array, Array], Any]) -> tuple[Tensor, Tensor]:
    """Return the output and the final state of ``function(signals, states)``, whose states are (signals, order)."""
    length, order = x.shape[-1], state.shape[-1]
    free_output, free_state = function(np.zeros((order, length)), np.eye(order))
    # Row k is the state k samples after an impulse. The filter itself advances the rows, one block at a time, because
    # powers of the transition matrix lose all precision for narrow bands.
    block_size = math.isqrt(length) + 1
    states = [function(np.ones((1, 1)), np.zeros((1, order)))[1]]
    for _ in range(block_size - 1):
        states.append(function(np.zeros((1, 1)), states[-1])[1])
    blocks = [np.concatenate(states)]
    for _ in range(block_size - 1):
        blocks.append(function(np.zeros((block_size, block_size)), blocks[-1])[1])
    impulse_states = np.concatenate(blocks)

    def filter_from_zero(array: Array) -> Array:
        rows = array.reshape(-1, length)
        return np.reshape(function(rows, np.zeros((len(rows), order)))[0], array.shape)

    def multiply(rows: Tensor, matrix: Array) -> Tensor:
        return rows.to(x.dtype) @ convert_to_tensor(matrix, x).to(x.dtype)

    output = _apply_causal(x, filter_from_zero) + multiply(state, free_output)
    return output, multiply(x, impulse_states[length - 1 :: -1]) + multiply(state, free_state)


@register("scipy.signal.lfilter")
def apply_lfilter(b: Any, a: Any, x: Tensor, axis: int = -1, zi: Tensor | None = None) -> Any:
    require_support(np.isrealobj(b) and np.isrealobj(a), b=b, a=a)
    if zi is None:
        return _apply_causal(x.movedim(axis, -1), functools.partial(signal.lfilter, b, a)).movedim(-1, axis)
    results = _apply_with_state(
        x.movedim(axis, -1), zi.movedim(axis, -1), lambda rows, states: signal.lfilter(b, a, rows, zi=states)
    )
    return tuple(result.movedim(-1, axis) for result in results)


@register("scipy.signal.sosfilt")
def apply_sosfilt(sos: Any, x: Tensor, axis: int = -1, zi: Tensor | None = None) -> Any:
    require_support(np.isrealobj(sos), sos=sos)
    if zi is None:
        return _apply_causal(x.movedim(axis, -1), functools.partial(signal.sosfilt, sos)).movedim(-1, axis)

    def filter_rows(rows: Array, states: Array) -> tuple[Array, Array]:
        output, final = signal.sosfilt(sos, rows, zi=states.reshape(len(rows), -1, 2).swapaxes(0, 1))
        return output, final.swapaxes(0, 1).reshape(len(rows), -1)

    state_axes = 0, axis % x.ndim + 1
    output, state = _apply_with_state(x.movedim(axis, -1), zi.movedim(state_axes, (-2, -1)).flatten(-2), filter_rows)
    return output.movedim(-1, axis), state.unflatten(-1, (-1, 2)).movedim((-2, -1), state_axes)


def _filter_bidirectionally(
    x: Tensor, apply_filter: Callable[[Tensor], Tensor], dc_gain: float, padtype: str | None, padlen: int
) -> Tensor:
    """Filter forward and backward, each time from the steady state of the first sample."""
    length, padlen = x.shape[-1], padlen if padtype else 0
    x = pad_signal(x, padlen, padlen, _FILTFILT_MODES[padtype or "odd"])
    for _ in range(2):
        x = (apply_filter(x - x[..., :1]) + dc_gain * x[..., :1]).flip(-1)
    return x[..., padlen : padlen + length]


@register("scipy.signal.filtfilt")
def apply_filtfilt(
    b: Any, a: Any, x: Tensor, axis: int = -1, padtype: Any = "odd", padlen: int | None = None, method: str = "pad"
) -> Tensor:
    require_support(method == "pad" and np.isrealobj(b), method=method, b=b)
    padlen = 3 * max(np.size(a), np.size(b)) if padlen is None else padlen
    apply_filter, dc_gain = functools.partial(apply_lfilter, b, a), float(np.sum(b) / np.sum(a))
    return _filter_bidirectionally(x.movedim(axis, -1), apply_filter, dc_gain, padtype, padlen).movedim(-1, axis)


@register("scipy.signal.sosfiltfilt")
def apply_sosfiltfilt(sos: Any, x: Tensor, axis: int = -1, padtype: Any = "odd", padlen: int | None = None) -> Tensor:
    require_support(np.isrealobj(sos), sos=sos)
    sos = np.atleast_2d(sos)
    if padlen is None:
        padlen = 3 * (2 * len(sos) + 1 - int((sos[:, [2, 5]] == 0).sum(0).min()))
    apply_filter, dc_gain = functools.partial(apply_sosfilt, sos), float(np.prod(sos[:, :3].sum(1) / sos[:, 3:].sum(1)))
    return _filter_bidirectionally(x.movedim(axis, -1), apply_filter, dc_gain, padtype, padlen).movedim(-1, axis)


def _run_upfirdn(x: Array, taps: tuple[float, ...], up: int, down: int, mode: Any, cval: float) -> Array:
    return signal.upfirdn(taps, x, up, down, -1, mode, cval)


@register("scipy.signal.upfirdn")
def apply_upfirdn(
    h: Any, x: Tensor, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: float = 0
) -> Tensor:
    require_support(np.isrealobj(h), h=h)
    return apply_banded(x.movedim(axis, -1), _run_upfirdn, tuple(h), up, down, mode, cval).movedim(-1, axis)


def _run_resample_poly(x: Array, up: int, down: int, window: Any, are_taps: bool, padtype: Any, cval: Any) -> Array:
    return signal.resample_poly(x, up, down, -1, np.array(window) if are_taps else window, padtype, cval)


@register("scipy.signal.resample_poly")
def resample_polyphase(
    x: Tensor,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: float | None = None,
) -> Tensor:
    require_support(padtype not in ("median", "minimum", "maximum"), padtype=padtype)
    if padtype == "mean":
        mean = x.mean(axis, keepdim=True)
        return resample_polyphase(x - mean, up, down, axis, window) + mean
    are_taps = isinstance(window, list | np.ndarray)
    options = up, down, tuple(window) if are_taps else window, are_taps, padtype, cval
    return apply_banded(x.movedim(axis, -1), _run_resample_poly, *options).movedim(-1, axis)


@register("scipy.signal.decimate")
def decimate(
    x: Tensor, q: int, n: int | None = None, ftype: Any = "iir", axis: int = -1, zero_phase: bool = True
) -> Tensor:
    require_support(ftype in ("iir", "fir"), ftype=ftype)
    if ftype == "iir":
        sos = signal.cheby1(n or 8, 0.05, 0.8 / q, output="sos")
        filtered: Tensor = (apply_sosfiltfilt if zero_phase else apply_sosfilt)(sos, x, axis)
    else:
        taps = signal.firwin((n or 20 * q) + 1, 1 / q, window="hamming")
        if zero_phase:
            return resample_polyphase(x, 1, q, axis, taps)
        filtered = apply_lfilter(taps, 1, x, axis)
    return filtered.movedim(axis, -1)[..., ::q].movedim(-1, axis)


@register("scipy.signal.fftconvolve", "scipy.signal.oaconvolve")
def convolve_along_axes(in1: Tensor, in2: Tensor, mode: str = "full", axes: Any = None) -> Tensor:
    candidates = range(in1.ndim) if axes is None else np.atleast_1d(axes).tolist()
    # Convolution with an axis of length 1 is broadcasting.
    long_axes = [axis for axis in candidates if min(in1.shape[axis], in2.shape[axis]) > 1] or [candidates[-1]]
    require_support(len(long_axes) == 1, shapes=(tuple(in1.shape), tuple(in2.shape)), axes=axes)
    axis = long_axes[0]
    first, second = in1.shape[axis], in2.shape[axis]
    length = {"full": first + second - 1, "same": first, "valid": abs(first - second) + 1}[mode]
    result = convolve_centered(in1.movedim(axis, -1), in2.movedim(axis, -1), length).movedim(-1, axis)
    require_support(mode != "same" or result.shape == in1.shape, mode=mode, shape=tuple(in2.shape))
    return result


@register("scipy.signal.convolve")
def convolve(in1: Tensor, in2: Tensor, mode: str = "full", method: str = "auto") -> Tensor:
    return convolve_along_axes(in1, in2, mode)


@register("scipy.signal.correlate")
def correlate(in1: Tensor, in2: Tensor, mode: str = "full", method: str = "auto") -> Tensor:
    return convolve_along_axes(in1, in2.flip(tuple(range(in2.ndim))).conj(), mode)


def _pad_like_ndimage(x: Tensor, before: int, after: int, mode: str, cval: float) -> Tensor:
    require_support(isinstance(mode, str) and mode in _NDIMAGE_MODES, mode=mode)
    return pad_signal(x, before, after, _NDIMAGE_MODES[mode], cval)


def _apply_fir(
    x: Tensor, function: Callable[..., Any], radius: int, axis: int, output: Any, mode: str, cval: float
) -> Tensor:
    """Convolve with the impulse response of ``function``, which extends at most ``radius`` samples to either side."""
    require_support(output is None, output=output)
    kernel = convert_to_tensor(function(create_impulse(2 * radius + 1, radius), mode="constant"), x)
    padded = _pad_like_ndimage(x.movedim(axis, -1), radius, radius, mode, cval)
    return convolve_centered(padded, kernel, x.shape[axis]).movedim(-1, axis)


@register("scipy.signal.savgol_filter")
def apply_savgol_filter(
    x: Tensor,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: float = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: float = 0.0,
) -> Tensor:
    function = functools.partial(
        signal.savgol_filter, window_length=window_length, polyorder=polyorder, deriv=deriv, delta=delta
    )
    radius, x = window_length // 2, x.movedim(axis, -1)
    result = _apply_fir(x, function, radius, -1, None, "constant" if mode == "interp" else mode, cval)
    if mode == "interp" and radius:
        # The fit to the first and last window is a projection on the polynomials, and so has a low rank.
        basis = np.linalg.qr(np.vander(np.linspace(-1, 1, window_length), polyorder + 1)).Q
        projection, responses = (convert_to_tensor(matrix, x).to(x.dtype) for matrix in (basis, function(basis.T)))
        head = x[..., :window_length] @ projection @ responses[:, :radius]
        tail = x[..., -window_length:] @ projection @ responses[:, -radius:]
        result = torch.cat([head, result[..., radius:-radius], tail], -1)
    return result.movedim(-1, axis)


@register("scipy.ndimage.gaussian_filter1d")
def apply_gaussian_filter1d(
    input: Tensor,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Tensor:
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    function = functools.partial(ndimage.gaussian_filter1d, sigma=sigma, order=order, radius=radius)
    return _apply_fir(input, function, radius, axis, output, mode, cval)


def _register_weighted_filter(name: str) -> None:
    @register(f"scipy.ndimage.{name}")
    def apply_filter(
        input: Tensor,
        weights: Any,
        axis: int = -1,
        output: Any = None,
        mode: str = "reflect",
        cval: float = 0.0,
        origin: int = 0,
    ) -> Tensor:
        function = functools.partial(getattr(ndimage, name), weights=weights, origin=origin)
        return _apply_fir(input, function, len(weights) // 2 + abs(origin), axis, output, mode, cval)


def _register_window_filter(name: str) -> None:
    @register(*([] if name == "median" else [f"scipy.ndimage.{name}_filter1d"]))
    def filter_axis(
        input: Tensor,
        size: int,
        axis: int = -1,
        output: Any = None,
        mode: str = "reflect",
        cval: float = 0.0,
        origin: int = 0,
    ) -> Tensor:
        require_support(output is None, output=output)
        before = size // 2 + origin
        padded = _pad_like_ndimage(input.movedim(axis, -1), before, size - 1 - before, mode, cval)
        return _reduce_windows(padded, size, name).movedim(-1, axis)

    @register(f"scipy.ndimage.{name}_filter")
    def filter_axes(input: Tensor, size: Any = 3, *, axes: Any = None, **options: Any) -> Tensor:
        require_support(options.keys() <= {"mode", "cval"}, **options)
        sizes = _get_axis_parameters(input, size, axes, identity=1)
        require_support(name != "median" or len(sizes) <= 1, size=size)  # The median is not separable.
        for axis, axis_size in sizes:
            input = filter_axis(input, axis_size, axis, **options)
        return input


def _get_axis_parameters(x: Tensor, parameter: Any, axes: Any, identity: float) -> list[tuple[int, Any]]:
    """Pair each axis with its filter parameter, omitting axes whose parameter equals ``identity``."""
    axes = range(x.ndim) if axes is None else np.atleast_1d(axes).tolist()
    pairs = zip(axes, np.broadcast_to(parameter, len(axes)).tolist(), strict=True)
    return [(axis, value) for axis, value in pairs if value != identity]


def _reduce_windows(x: Tensor, size: int, statistic: str) -> Tensor:
    """Return the statistic of every full window. Order statistics are gathered, so the backward pass is O(length)."""
    if statistic == "uniform":
        sums = pad_signal(x, 1, 0, "constant").to(torch.promote_types(x.dtype, torch.float64)).cumsum(-1)
        return ((sums[..., size:] - sums[..., :-size]) / size).to(x.dtype)
    windows = x.detach().unfold(-1, size, 1)
    if statistic == "median":
        chunks = windows.split(max(1, 2**16 // size), -2)  # kthvalue copies its input.
        offsets = torch.cat([chunk.kthvalue(size // 2 + 1).indices for chunk in chunks], -1)
    else:
        offsets = (windows.max(-1) if statistic == "maximum" else windows.min(-1)).indices
    return x.gather(-1, offsets + torch.arange(offsets.shape[-1], device=x.device))


for _name in ("convolve1d", "correlate1d"):
    _register_weighted_filter(_name)
for _name in ("uniform", "minimum", "maximum", "median"):
    _register_window_filter(_name)


@register("scipy.ndimage.gaussian_filter")
def apply_gaussian_filter(input: Tensor, sigma: Any, *, axes: Any = None, **options: Any) -> Tensor:
    require_support(all(np.ndim(value) == 0 for value in options.values()), **options)
    for axis, axis_sigma in _get_axis_parameters(input, sigma, axes, identity=0):
        input = apply_gaussian_filter1d(input, axis_sigma, axis, **options)
    return input


def _filter_zero_padded(x: Tensor, size: Any, statistic: str) -> Tensor:
    sizes = _get_axis_parameters(x, 3 if size is None else size, None, identity=1)
    require_support(statistic != "median" or len(sizes) <= 1, size=size)
    for axis, axis_size in sizes:
        padded = pad_signal(x.movedim(axis, -1), axis_size // 2, (axis_size - 1) // 2, "constant")
        x = _reduce_windows(padded, axis_size, statistic).movedim(-1, axis)
    return x


@register("scipy.signal.medfilt")
def apply_median_filter(volume: Tensor, kernel_size: Any = None) -> Tensor:
    return _filter_zero_padded(volume, kernel_size, "median")


@register("scipy.signal.wiener")
def apply_wiener_filter(im: Tensor, mysize: Any = None, noise: Tensor | None = None) -> Tensor:
    mean = _filter_zero_padded(im, mysize, "uniform")
    variance = _filter_zero_padded(im.square(), mysize, "uniform") - mean.square()
    noise = variance.mean() if noise is None else noise
    is_signal = variance > noise
    return mean + (im - mean) * (1 - noise / variance.where(is_signal, 1)).where(is_signal, 0)


def _register_morphology(name: str, statistics: tuple[str, ...]) -> None:
    @register(f"scipy.ndimage.grey_{name}")
    def apply_flat_element(input: Tensor, size: Any, *, mode: str = "reflect", cval: float = 0.0) -> Tensor:
        for statistic in statistics:
            for axis, length in _get_axis_parameters(input, size, None, identity=1):
                before = (length - 1) // 2 if statistic == "maximum" else length // 2  # Dilation mirrors the element.
                padded = _pad_like_ndimage(input.movedim(axis, -1), before, length - 1 - before, mode, cval)
                input = _reduce_windows(padded, length, statistic).movedim(-1, axis)
        return input


_register_morphology("erosion", ("minimum",))
_register_morphology("dilation", ("maximum",))
_register_morphology("opening", ("minimum", "maximum"))
_register_morphology("closing", ("maximum", "minimum"))
