"""Linear operators along the last axis, whose coefficients come from calls to the original library."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import fft, sparse
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.array_code.libraries.registry import convert_to_tensor, require_support
from shaketable.models.array_code.tracing import call_on_batch

type Array = NDArray[Any]
type ArrayFunction = Callable[[Array], Array]

_MAX_BANDWIDTH = 8192


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: ArrayFunction, adjoint: ArrayFunction) -> Tensor:
        ctx.function, ctx.adjoint = function, adjoint
        return convert_to_tensor(function(x.numpy(force=True)), x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _LinearMap.apply(gradient, ctx.adjoint, ctx.function), None, None


def apply_linear(x: Tensor, function: ArrayFunction, adjoint: ArrayFunction) -> Tensor:
    """Apply a real linear ``function`` of NumPy arrays to the last axis of ``x``. ``adjoint`` is its transpose."""
    return call_on_batch(lambda batch: _LinearMap.apply(batch, function, adjoint), x)


def apply_detached(x: Tensor, function: Callable[[Array], Any]) -> Tensor:
    """Apply any ``function`` of NumPy arrays to the last axis of ``x``, without gradients, also under torch.vmap."""
    return apply_linear(x.detach(), function, function)


def apply_banded(x: Tensor, function: Callable[..., Array], *options: Any) -> Tensor:
    """Apply ``function(x, *options)``, which is affine with a banded matrix. ``options`` must be hashable."""
    transpose = _compute_transpose(function, x.shape[-1], *options)

    def apply_adjoint(y: Array) -> Array:
        product: Array = transpose @ y.reshape(-1, y.shape[-1]).T
        return product.T.reshape(*y.shape[:-1], -1)

    return apply_linear(x, lambda array: function(array, *options), apply_adjoint)


@functools.lru_cache(maxsize=64)
def _compute_transpose(function: Callable[..., Array], length: int, *options: Any) -> Any:
    """Recover the sparse transpose of ``function`` from its responses to impulse trains.

    Each output depends on at most one impulse of a train whose period exceeds the bandwidth. A second train, weighted
    by index, identifies that impulse. The last period is probed separately, since periodic extension couples both ends.
    """
    offset = function(np.zeros(length), *options)
    test_signal = np.random.default_rng(0).standard_normal(length)
    expected = function(test_signal, *options) - offset
    period = 16
    while period <= _MAX_BANDWIDTH:
        head, tail = np.split(np.arange(length), [max(length - period, 0)])
        entries = []
        for indices in [*(head[phase::period] for phase in range(min(period, len(head)))), *tail[:, None]]:
            trains = np.zeros((2, length))
            trains[0, indices], trains[1, indices] = 1, indices
            response, weighted = function(trains, *options) - offset
            outputs = np.flatnonzero(response)
            inputs = np.rint(weighted[outputs] / response[outputs]).clip(0, length - 1)
            entries.append((response[outputs], inputs.astype(np.int32), outputs.astype(np.int32)))
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        transpose = sparse.csr_array((values, (rows, columns)), shape=(length, len(offset)))
        if np.abs(test_signal @ transpose - expected).max() <= 1e-9 * np.abs(expected).max():
            return transpose
        period *= 2
    raise NotImplementedError(f"the operator's bandwidth exceeds {_MAX_BANDWIDTH} samples")


def create_impulse(length: int, index: int = 0) -> Array:
    """Return a unit impulse at ``index``."""
    return np.eye(1, length, index)[0]


def convolve_circular(x: Tensor, kernel: Tensor, length: int) -> Tensor:
    """Return the circular convolution along the last axis, with both operands zero-padded to ``length``."""
    is_complex = x.is_complex() or kernel.is_complex()
    forward, inverse = (torch.fft.fft, torch.fft.ifft) if is_complex else (torch.fft.rfft, torch.fft.irfft)
    result: Tensor = inverse(forward(x, length) * forward(kernel, length), length)
    return result


def convolve_centered(x: Tensor, kernel: Tensor, output_length: int) -> Tensor:
    """Return the central ``output_length`` samples of the full convolution along the last axis."""
    full_length = x.shape[-1] + kernel.shape[-1] - 1
    start = (full_length - output_length) // 2
    # Circular aliasing is confined to the first `start` samples, which are discarded.
    length = fft.next_fast_len(max(full_length - start, x.shape[-1], kernel.shape[-1]), real=True)
    return convolve_circular(x, kernel, length)[..., start : start + output_length]


def pad_signal(x: Tensor, before: int, after: int, mode: str, value: float = 0.0) -> Tensor:
    """Extend the last axis. ``mode`` is a mode of ``numpy.pad`` that copies samples, "constant", or "odd"."""
    if mode == "constant":
        return F.pad(x, (before, after), value=value)
    length = x.shape[-1]
    require_support(mode != "odd" or max(before, after) < length, mode=mode, padding=max(before, after))
    index_mode: Any = "reflect" if mode == "odd" else mode
    indices = torch.as_tensor(np.pad(np.arange(length), (before, after), index_mode), device=x.device)
    head, tail = x[..., indices[:before]], x[..., indices[before + length :]]
    if mode == "odd":
        head, tail = 2 * x[..., :1] - head, 2 * x[..., -1:] - tail
    return torch.cat([head, x, tail], -1)


def resize_signal(x: Tensor, length: int | None) -> Tensor:
    """Truncate or zero-pad the last axis to ``length``. None keeps its length."""
    return x if length is None else F.pad(x, (0, length - x.shape[-1]))
