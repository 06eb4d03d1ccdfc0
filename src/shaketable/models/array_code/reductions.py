"""Torch equivalents of NumPy's reductions, order statistics and histograms."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.array_code.tracing import TRACE, call_on_batch, promote_tensors, to_inexact, to_tensor


def reduce_axes(reduce_last: Callable[[Tensor], Tensor], a: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Merge the axes ``axis`` of ``a`` into the last one, and apply ``reduce_last``, which may add leading axes."""
    tensor = to_tensor(a)
    axes = np.lib.array_utils.normalize_axis_tuple(range(tensor.ndim) if axis is None else axis, tensor.ndim)
    kept = [index for index in range(tensor.ndim) if index not in axes]
    merged = tensor
    if axes != (tensor.ndim - 1,):
        merged_size = math.prod(tensor.shape[index] for index in axes)
        merged = tensor.permute((*kept, *axes)).reshape((*(tensor.shape[index] for index in kept), merged_size))
    result = reduce_last(merged)
    if not keepdims:
        return result
    shape = tuple(1 if index in axes else size for index, size in enumerate(tensor.shape))
    return result.reshape(result.shape[: result.ndim - len(kept)] + shape)


def _reduce(function: Any, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    return reduce_axes(function, a, axis, keepdims)


def _compute_variance(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    skip_nan: bool = False,
) -> Tensor:
    def reduce_last(x: Tensor) -> Tensor:
        count: Any = x.shape[-1]
        if skip_nan:
            count = (~x.isnan()).sum(-1)
            deviations = (x - x.nanmean(-1, keepdim=True)).nan_to_num()
        else:
            deviations = x - x.mean(-1, keepdim=True)
        variance: Tensor = (deviations * deviations.conj()).real.sum(-1) / (count - ddof)
        return variance

    return reduce_axes(reduce_last, to_inexact(a), axis, keepdims)


def sort_last_axis(x: Tensor) -> Tensor:
    """Return ``x`` sorted along its last axis, with NaN last."""
    if x.device.type != "cpu":
        return x.sort(-1).values
    # NumPy's vectorised sort is several times faster than torch's.
    return x.gather(-1, call_on_batch(lambda batch: torch.from_numpy(batch.numpy(force=True).argsort()), x.detach()))


def _compute_quantile(
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    skip_nan: bool = False,
    unit: float = 1,
) -> Tensor:
    rounding: Any = {"linear": torch.positive, "lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}[
        method
    ]
    fractions = torch.as_tensor(q, dtype=torch.float64, device=TRACE.get().device) / unit

    def reduce_last(x: Tensor) -> Tensor:
        ordered = sort_last_axis(x)
        last_index = (~x.isnan()).sum(-1, keepdim=True).clamp(min=1) - 1
        ranks = rounding(fractions.reshape(-1) * last_index)
        lower, upper = ordered.gather(-1, ranks.floor().long()), ordered.gather(-1, ranks.ceil().long())
        values: Tensor = lower + (upper - lower) * ranks.frac().to(x.dtype)
        if not skip_nan:
            values = torch.where(ordered[..., -1:].isnan(), torch.nan, values)
        return values.movedim(-1, 0).reshape(fractions.shape + x.shape[:-1])

    return reduce_axes(reduce_last, to_inexact(a), axis, keepdims)


def _compute_average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    tensor = to_inexact(a)
    weights = torch.ones_like(tensor) if weights is None else to_inexact(weights)
    if weights.shape != tensor.shape:
        weights = weights.expand(tensor.movedim(axis, -1).shape).movedim(-1, axis)
    add_up = partial(reduce_axes, lambda x: x.sum(-1), axis=axis, keepdims=keepdims)
    return add_up(tensor * weights) / add_up(weights)


def _compute_norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    norm: Tensor = torch.linalg.norm(to_inexact(x), ord, axis, keepdims)
    return norm


def _apply_along(function: Callable[[Tensor, int], Tensor], a: Any, axis: int | None = None, **options: Any) -> Tensor:
    if options.keys() - {"kind", "stable", "dtype"}:
        raise NotImplementedError(f"options {sorted(options)}")
    tensor = to_tensor(a)
    return function(tensor.reshape(-1), 0) if axis is None else function(tensor, axis)


def _sort(a: Any, axis: int | None = -1, **options: Any) -> Tensor:
    return _apply_along(lambda x, dim: sort_last_axis(x.movedim(dim, -1)).movedim(-1, dim), a, axis, **options)


def _argsort(a: Any, axis: int | None = -1, **options: Any) -> Tensor:
    return _apply_along(lambda x, dim: x.argsort(dim=dim, stable=True), a, axis, **options)


def _search_sorted(a: Any, v: Any, side: str = "left") -> Tensor:
    edges, values = promote_tensors(a, v)
    return torch.searchsorted(edges.contiguous(), values.reshape(-1).contiguous(), side=side).reshape(values.shape)


def compute_histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None, *, is_smooth: bool = False
) -> tuple[Tensor, Tensor]:
    """Return ``np.histogram``. With ``is_smooth``, each value is divided linearly between the two nearest bins."""
    values = to_inexact(a).reshape(-1)
    if isinstance(bins, int | np.integer):
        lower, upper = (values.amin(), values.amax()) if range is None else to_inexact(range)
        edges = torch.lerp(lower, upper, to_inexact(np.linspace(0, 1, bins + 1)))
    else:
        edges = to_inexact(bins)
    bin_count, widths = len(edges) - 1, edges.diff()
    indices = (_search_sorted(edges.detach(), values.detach(), "right") - 1).clamp(0, bin_count - 1)
    masses = ((values >= edges[0]) & (values <= edges[-1])) * to_inexact(1 if weights is None else weights).reshape(-1)
    counts = to_inexact(np.zeros(bin_count))
    if is_smooth:
        offsets = (values - edges[indices]) / widths[indices] - 0.5
        neighbours = (indices + offsets.sign().long()).clamp(0, bin_count - 1)
        counts = counts.scatter_add(0, neighbours, masses * offsets.abs())
        masses = masses * (1 - offsets.abs())
    counts = counts.scatter_add(0, indices, masses)
    if density:
        return counts / widths / counts.sum(), edges
    return counts if is_smooth or weights is not None else counts.long(), edges


def _replace_nan(x: Tensor, value: float) -> Tensor:
    return torch.where(x.isnan(), value, x)


_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(-1),
    "prod": lambda x: x.prod(-1),
    "mean": lambda x: to_inexact(x).mean(-1),
    "max": lambda x: x.max(-1).values,
    "min": lambda x: x.min(-1).values,
    "ptp": lambda x: x.max(-1).values - x.min(-1).values,
    "argmax": lambda x: (x + 0).argmax(-1),
    "argmin": lambda x: (x + 0).argmin(-1),
    "any": lambda x: x.bool().any(-1),
    "all": lambda x: x.bool().all(-1),
    "count_nonzero": lambda x: x.bool().sum(-1),
    "nansum": lambda x: x.nansum(-1),
    "nanmean": lambda x: to_inexact(x).nanmean(-1),
    "nanmax": lambda x: _replace_nan(x, -math.inf).max(-1).values,
    "nanmin": lambda x: _replace_nan(x, math.inf).min(-1).values,
}
_REDUCTIONS |= {"amax": _REDUCTIONS["max"], "amin": _REDUCTIONS["min"]}

EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **{f"numpy.{name}": partial(_reduce, function) for name, function in _REDUCTIONS.items()},
    "numpy.var": _compute_variance,
    "numpy.nanvar": partial(_compute_variance, skip_nan=True),
    "numpy.std": lambda *args, **kwargs: _compute_variance(*args, **kwargs).sqrt(),
    "numpy.nanstd": lambda *args, **kwargs: _compute_variance(*args, **kwargs, skip_nan=True).sqrt(),
    "numpy.quantile": _compute_quantile,
    "numpy.nanquantile": partial(_compute_quantile, skip_nan=True),
    "numpy.percentile": partial(_compute_quantile, unit=100),
    "numpy.nanpercentile": partial(_compute_quantile, unit=100, skip_nan=True),
    "numpy.median": lambda a, axis=None, **options: _compute_quantile(a, 0.5, axis, **options),
    "numpy.nanmedian": lambda a, axis=None, **options: _compute_quantile(a, 0.5, axis, **options, skip_nan=True),
    "numpy.average": _compute_average,
    "numpy.linalg.norm": _compute_norm,
    "numpy.cumsum": partial(_apply_along, torch.cumsum),
    "numpy.cumprod": partial(_apply_along, torch.cumprod),
    "numpy.sort": _sort,
    "numpy.argsort": _argsort,
    "numpy.partition": lambda a, kth, axis=-1: _sort(a, axis),
    "numpy.argpartition": lambda a, kth, axis=-1: _argsort(a, axis),
    "numpy.searchsorted": _search_sorted,
    "numpy.digitize": lambda x, bins, right=False: _search_sorted(bins, x, "left" if right else "right"),
    "numpy.histogram": compute_histogram,
    "math.fsum": lambda values: to_inexact(values).sum(),
    "statistics.mean": lambda data: to_inexact(data).mean(),
    "statistics.fmean": lambda data: to_inexact(data).mean(),
    "statistics.median": lambda data: _compute_quantile(data, 0.5),
    "statistics.variance": lambda data: _compute_variance(data, ddof=1),
    "statistics.pvariance": lambda data: _compute_variance(data),
    "statistics.stdev": lambda data: _compute_variance(data, ddof=1).sqrt(),
    "statistics.pstdev": lambda data: _compute_variance(data).sqrt(),
}
