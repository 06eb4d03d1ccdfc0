"""Torch equivalents of the NumPy functions that reshape, join, split and rearrange arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.array_code.indexing import find_nonzero
from shaketable.models.array_code.tracing import list_leaves, map_leaves, promote_tensors, to_tensor


def _rearrange(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a ``function`` that only copies elements of ``a``, by calling it on their indices."""
    if any(isinstance(leaf, Tensor) for leaf in list_leaves((args, kwargs))):
        raise NotImplementedError("only the first argument may depend on the input")
    tensor = to_tensor(a)
    elements = function(np.arange(tensor.numel()).reshape(tensor.shape), *args, **kwargs)
    flat = tensor.reshape(-1)
    return map_leaves(lambda part: flat.index_select(0, to_tensor(part).reshape(-1)).reshape(part.shape), elements)


def _reshape(a: Any, shape: Any, order: str = "C") -> Any:
    return to_tensor(a).reshape(shape) if order == "C" else _rearrange(np.reshape, a, shape, order)


def _reshape_like(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Apply a ``function`` that only adds or removes axes of length 1."""
    tensor = to_tensor(a)
    return tensor.reshape(function(np.broadcast_to(0, tensor.shape), *args, **kwargs).shape)


def _transpose(a: Any, axes: Any = None) -> Tensor:
    tensor = to_tensor(a)
    return tensor.permute(tuple(reversed(range(tensor.ndim)) if axes is None else axes))


def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    tensors = promote_tensors(*arrays)
    return torch.cat([tensor.reshape(-1) for tensor in tensors]) if axis is None else torch.cat(tensors, axis)


def _join(expand: Callable[..., Any], axis: int, arrays: Any, *, dtype: Any = None) -> Tensor:
    """Concatenate ``arrays`` along ``axis``, or along their only axis, after ``expand`` has added axes to each."""
    tensors = [_reshape_like(expand, array) for array in arrays]
    return _concatenate(tensors, min(axis, tensors[0].ndim - 1))


def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Any:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _rearrange(np.pad, array, pad_width, mode)
    if mode != "constant":
        raise NotImplementedError(f"mode={mode!r}")
    tensor = to_tensor(array)
    widths = np.broadcast_to(pad_width, (tensor.ndim, 2))[::-1].ravel().tolist()
    return torch.nn.functional.pad(tensor, widths, value=constant_values)


def _take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    tensor = to_tensor(a).reshape(-1) if axis is None else to_tensor(a)
    return tensor[(slice(None),) * ((axis or 0) % tensor.ndim) + (to_tensor(indices),)]


def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    tensor, inserted = promote_tensors(arr, values)
    indices = np.arange(tensor.numel() + inserted.numel())
    elements = np.insert(
        indices[: tensor.numel()].reshape(tensor.shape), obj, indices[tensor.numel() :].reshape(inserted.shape), axis
    )
    return _concatenate([tensor, inserted], None)[to_tensor(elements)]


def _view_sliding_windows(x: Any, window_shape: Any, axis: Any = None, **options: Any) -> Tensor:
    tensor = to_tensor(x)
    axes = np.arange(tensor.ndim) if axis is None else np.atleast_1d(axis) % tensor.ndim
    for index, size in zip(axes, np.atleast_1d(window_shape), strict=True):
        tensor = tensor.unfold(int(index), int(size), 1)
    return tensor


_REARRANGEMENTS = (
    "flip fliplr flipud roll rot90 tile repeat resize delete split array_split hsplit vsplit diagonal rollaxis"
)

EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **{f"numpy.{name}": partial(_rearrange, getattr(np, name)) for name in _REARRANGEMENTS.split()},
    **{f"numpy.fft.{name}": partial(_rearrange, getattr(np.fft, name)) for name in ("fftshift", "ifftshift")},
    **{
        f"numpy.{name}": partial(_reshape_like, getattr(np, name))
        for name in ("squeeze", "expand_dims", "atleast_1d", "atleast_2d", "atleast_3d")
    },
    "numpy.hstack": partial(_join, np.atleast_1d, 1),
    "numpy.vstack": partial(_join, np.atleast_2d, 0),
    "numpy.dstack": partial(_join, np.atleast_3d, 2),
    "numpy.column_stack": partial(_join, lambda array: array if array.ndim > 1 else array.reshape(-1, 1), 1),
    "numpy.stack": lambda arrays, axis=0, dtype=None: torch.stack(promote_tensors(*arrays), axis),
    "numpy.concatenate": _concatenate,
    "numpy.append": lambda arr, values, axis=None: _concatenate([arr, values], axis),
    "numpy.insert": _insert,
    "numpy.reshape": _reshape,
    "numpy.ravel": lambda a, order="C": _reshape(a, -1, order),
    "numpy.transpose": _transpose,
    "numpy.swapaxes": lambda a, axis1, axis2: to_tensor(a).swapaxes(axis1, axis2),
    "numpy.moveaxis": lambda a, source, destination: to_tensor(a).movedim(source, destination),
    "numpy.broadcast_to": lambda array, shape: to_tensor(array).broadcast_to(shape),
    "numpy.lib.stride_tricks.as_strided": partial(_rearrange, np.lib.stride_tricks.as_strided),
    "numpy.pad": _pad,
    "numpy.take": _take,
    "numpy.take_along_axis": lambda arr, indices, axis=-1: to_tensor(arr).take_along_dim(to_tensor(indices), axis),
    "numpy.diag": lambda v, k=0: torch.diag(to_tensor(v), k),
    "numpy.triu": lambda m, k=0: torch.triu(m, k),
    "numpy.tril": lambda m, k=0: torch.tril(m, k),
    "numpy.nonzero": find_nonzero,
    "numpy.flatnonzero": lambda a: find_nonzero(a.reshape(-1))[0],
    "numpy.argwhere": lambda a: torch.stack(find_nonzero(a), dim=1),
    "numpy.shape": lambda a: tuple(to_tensor(a).shape),
    "numpy.ndim": lambda a: to_tensor(a).ndim,
    "numpy.size": lambda a, axis=None: math.prod(to_tensor(a).shape) if axis is None else to_tensor(a).shape[axis],
    "numpy.lib.stride_tricks.sliding_window_view": _view_sliding_windows,
}
