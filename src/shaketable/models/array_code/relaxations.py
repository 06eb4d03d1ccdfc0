"""Smooth replacements for the thresholds, signs, counts and bins of feature code, by the name of the NumPy function.

A relaxed boolean is a number from 0 to 1. The scale of a threshold is taken from the array that it applies to.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.array_code.indexing import set_item
from shaketable.models.array_code.reductions import compute_histogram, reduce_axes
from shaketable.models.array_code.tracing import call_unrecorded, to_inexact, to_tensor
from shaketable.models.translation import RELAXATION_WIDTH

RELAXED_RANKS = 8


def _get_width() -> Tensor:
    """Return the relaxation width as a tensor, since a number would be a constant of a recorded trace."""
    return call_unrecorded(lambda: to_tensor(RELAXATION_WIDTH.get()))


def _divide_by_scale(x: Tensor, scale: Tensor) -> Tensor:
    scale = scale.detach().nan_to_num(posinf=0.0)
    return x / torch.where(scale > 0, scale, 1.0)


def _relax_greater(first: Any, second: Any) -> Tensor:
    first, second = to_inexact(first), to_inexact(second)
    difference = first - second
    scale = difference.std() if difference.numel() > 1 else torch.maximum(first.abs(), second.abs())
    return torch.sigmoid(_divide_by_scale(difference, _get_width() * scale))


def _relax_less(first: Any, second: Any) -> Tensor:
    return _relax_greater(second, first)


def _relax_nonzero(x: Any) -> Tensor:
    magnitudes = to_inexact(x).abs()
    return _divide_by_scale(magnitudes, magnitudes.amax().clamp(min=1))


def _relax_argmax(sign: int, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    def reduce_last(x: Tensor) -> Tensor:
        scale = _get_width() * (x.amax(-1, keepdim=True) - x.mean(-1, keepdim=True)) / 2
        return (torch.softmax(_divide_by_scale(x, scale), -1) * to_inexact(np.arange(x.shape[-1]))).sum(-1)

    return reduce_axes(reduce_last, sign * to_inexact(a), axis, keepdims)


def _relax_argsort(a: Any, axis: int = -1, **options: Any) -> Tensor:
    """Relax the indices of the ``RELAXED_RANKS`` smallest and largest elements. All would cost quadratic time."""
    x = to_inexact(a).movedim(axis, -1)
    ordered, order = x.sort(dim=-1, stable=True)
    count = min(RELAXED_RANKS, x.shape[-1] // 2)
    targets = torch.cat([ordered[..., :count], ordered[..., x.shape[-1] - count :]], -1)[..., None]
    scale = _get_width() * (targets - x.mean(-1)[..., None, None]).abs() / 2
    weights = torch.softmax(-_divide_by_scale((x[..., None, :] - targets).abs(), scale), -1)
    indices = weights @ to_inexact(np.arange(x.shape[-1]))
    middle = to_inexact(order[..., count : x.shape[-1] - count])
    return torch.cat([indices[..., :count], middle, indices[..., count:]], -1).movedim(-1, axis)


def relax_peaks(x: Tensor, height: Any = None, *, prominence: Any = None, **options: Any) -> Tensor:
    """Return, for each sample, the relaxed condition that ``find_peaks`` selects it. Other options are left out."""
    is_peak = torch.nn.functional.pad(_relax_greater(x[1:-1], torch.maximum(x[:-2], x[2:])), (1, 1))
    # A sample's height above the mean stands in for its prominence.
    for values, limits in ((x, height), (x - x.mean(), prominence)):
        lower, upper = limits if isinstance(limits, tuple | list) else (limits, None)
        is_peak = is_peak if lower is None else is_peak * _relax_greater(values, lower)
        is_peak = is_peak if upper is None else is_peak * _relax_less(values, upper)
    return is_peak


def _relax_select(condition: Any, if_true: Any, if_false: Any) -> Tensor:
    if to_tensor(condition).dtype == torch.bool:
        return torch.where(to_tensor(condition), to_inexact(if_true), to_inexact(if_false))
    weights, first, second = to_inexact(condition), to_inexact(if_true), to_inexact(if_false)
    is_finite = first.isfinite() & second.isfinite()
    return torch.where(is_finite, second + weights * (first - second), torch.where(first.isfinite(), first, second))


def _relax_search(a: Any, v: Any, side: str = "left") -> Tensor:
    return _relax_greater(to_inexact(v)[..., None], a).sum(-1)


def interpolate_table(table: Any, indices: Tensor) -> Tensor:
    """Return the one-dimensional ``table`` at the fractional ``indices``."""
    values = to_inexact(table)
    lower = indices.detach().nan_to_num().long().clamp(0, max(len(values) - 2, 0))
    return values[lower] + (values[(lower + 1).clamp(max=len(values) - 1)] - values[lower]) * (indices - lower)


def _apply_inexact(function: Callable[[Tensor, Tensor], Tensor], first: Any, second: Any) -> Tensor:
    return function(to_inexact(first), to_inexact(second))


THRESHOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("numpy.greater", "numpy.greater_equal"), _relax_greater),
    **dict.fromkeys(("numpy.less", "numpy.less_equal"), _relax_less),
    **{
        f"numpy.{name}": lambda a, decimals=0: to_inexact(a)
        for name in ("round", "around", "rint", "floor", "ceil", "trunc")
    },
    "numpy.sign": lambda x: 2 * _relax_greater(x, 0) - 1,
    "numpy.signbit": lambda x: _relax_less(x, 0),
    "numpy.argmax": partial(_relax_argmax, 1),
    "numpy.argmin": partial(_relax_argmax, -1),
    "numpy.argsort": _relax_argsort,
    "numpy.digitize": lambda x, bins, right=False: _relax_search(bins, x),
    "numpy.searchsorted": _relax_search,
    "numpy.histogram": partial(compute_histogram, is_smooth=True),
}
"""The functions that start a relaxed value."""

RELAXATIONS: dict[str, Callable[..., Any]] = {
    **THRESHOLDS,
    **{f"numpy.{kind}_and": partial(_apply_inexact, torch.mul) for kind in ("logical", "bitwise")},
    **{f"numpy.{kind}_or": partial(_apply_inexact, lambda a, b: a + b - a * b) for kind in ("logical", "bitwise")},
    **{f"numpy.{kind}_xor": partial(_apply_inexact, lambda a, b: a + b - 2 * a * b) for kind in ("logical", "bitwise")},
    **dict.fromkeys(("numpy.logical_not", "numpy.invert"), lambda x: 1 - x),
    **dict.fromkeys(("numpy.array", "numpy.asarray", "numpy.astype"), lambda a, *args, **options: to_inexact(a)),
    "numpy.not_equal": partial(_apply_inexact, lambda a, b: _relax_nonzero(a - b)),
    "numpy.equal": partial(_apply_inexact, lambda a, b: 1 - _relax_nonzero(a - b)),
    "numpy.count_nonzero": lambda a, axis=None, keepdims=False: reduce_axes(
        lambda x: x.sum(-1), _relax_nonzero(a), axis, keepdims
    ),
    "numpy.where": _relax_select,
    "set_item": lambda array, index, value: set_item(to_inexact(array), index, value),
}
"""The functions whose equivalent does not apply to relaxed values as it is."""
