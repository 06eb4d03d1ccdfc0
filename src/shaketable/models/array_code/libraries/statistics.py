"""Equivalents of scipy.stats. Signals are finite, so ``nan_policy`` has no effect."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from shaketable.models.array_code.libraries.operators import apply_detached
from shaketable.models.array_code.libraries.registry import register, require_support


def _gather_axes(x: Tensor, axis: Any) -> Tensor:
    """Merge ``axis`` (an integer, a tuple, or None for all axes) into the last axis."""
    axes = tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
    return x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))


def _restore_axes(result: Tensor, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = np.arange(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
    return result.reshape([1 if index in axes else size for index, size in enumerate(x.shape)]) if keepdims else result


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Return the quotient, or NaN with a zero gradient where ``denominator`` is 0."""
    return (numerator / denominator.where(denominator != 0, 1)).where(denominator != 0, math.nan)


def _compute_deviation(x: Tensor, ddof: float = 0) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x - x.mean(-1, keepdim=True), dim=-1)
    return norm / math.sqrt(x.shape[-1] - ddof)


def _compute_standardized_moment(x: Tensor, order: int) -> Tensor:
    """The signal is scaled first, since the fourth power of a small amplitude underflows in float32."""
    centered = x - x.mean(-1, keepdim=True)
    scale = centered.detach().abs().amax(-1, keepdim=True)
    scaled = centered * scale.where(scale > 0, 1).reciprocal()
    squares = scaled * scaled
    return _divide((squares * (scaled if order == 3 else squares)).mean(-1), squares.mean(-1) ** (order / 2))


def sort_values(x: Tensor) -> Tensor:
    """Sort the last axis. NumPy finds the order, several times faster than torch does on a CPU."""
    return x.gather(-1, apply_detached(x.double(), np.argsort).long())


def compute_quantile(ordered: Tensor, fraction: float, method: Any = "linear") -> Tensor:
    """Return a quantile of values that are sorted along the last axis, by a ``method`` of ``numpy.quantile``."""
    position = float(np.quantile(np.arange(ordered.shape[-1]), fraction, method=method))
    return ordered[..., math.floor(position)].lerp(ordered[..., math.ceil(position)], position % 1)


def _resolve_scale(scale: Any, normal_scale: float) -> Any:
    return normal_scale if isinstance(scale, str) else scale


@register("scipy.stats.skew")
def compute_skewness(
    a: Tensor, axis: Any = 0, bias: bool = True, nan_policy: str = "propagate", *, keepdims: bool = False
) -> Tensor:
    x = _gather_axes(a, axis)
    count, skewness = x.shape[-1], _compute_standardized_moment(x, 3)
    if not bias and count > 2:
        skewness = skewness * (math.sqrt(count * (count - 1)) / (count - 2))
    return _restore_axes(skewness, a, axis, keepdims)


@register("scipy.stats.kurtosis")
def compute_kurtosis(
    a: Tensor,
    axis: Any = 0,
    fisher: bool = True,
    bias: bool = True,
    nan_policy: str = "propagate",
    *,
    keepdims: bool = False,
) -> Tensor:
    x = _gather_axes(a, axis)
    count, excess = x.shape[-1], _compute_standardized_moment(x, 4) - 3
    if not bias and count > 3:
        excess = ((count + 1) * excess + 6) * ((count - 1) / ((count - 2) * (count - 3)))
    return _restore_axes(excess if fisher else excess + 3, a, axis, keepdims)


@register("scipy.stats.moment")
def compute_moment(
    a: Tensor,
    order: Any = 1,
    axis: Any = 0,
    nan_policy: str = "propagate",
    *,
    center: Tensor | None = None,
    keepdims: bool = False,
    moment: Any = None,
) -> Tensor:
    order = order if moment is None else moment
    if np.ndim(order):
        return torch.stack([compute_moment(a, power, axis, center=center, keepdims=keepdims) for power in order])
    x = _gather_axes(a, axis)
    centered = x - (x.mean(-1, keepdim=True) if center is None else center)
    return _restore_axes((centered ** float(order)).mean(-1), a, axis, keepdims)


@register("scipy.stats.zscore")
def compute_zscore(a: Tensor, axis: Any = 0, ddof: int = 0, nan_policy: str = "propagate") -> Tensor:
    x = _gather_axes(a, axis)
    mean, deviation = (_restore_axes(value, a, axis, True) for value in (x.mean(-1), _compute_deviation(x, ddof)))
    return _divide(a - mean, deviation)


@register("scipy.stats.variation")
def compute_variation(
    a: Tensor, axis: Any = 0, nan_policy: str = "propagate", ddof: int = 0, *, keepdims: bool = False
) -> Tensor:
    x = _gather_axes(a, axis)
    return _restore_axes(_divide(_compute_deviation(x, ddof), x.mean(-1)), a, axis, keepdims)


@register("scipy.stats.sem")
def compute_standard_error(
    a: Tensor, axis: Any = 0, ddof: int = 1, nan_policy: str = "propagate", *, keepdims: bool = False
) -> Tensor:
    x = _gather_axes(a, axis)
    return _restore_axes(_compute_deviation(x, ddof) / math.sqrt(x.shape[-1]), a, axis, keepdims)


@register("scipy.special.xlogy")
def compute_xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * y.where((x != 0) | (y > 0), 1).log()


@register("scipy.special.entr")
def compute_entropy_terms(x: Tensor) -> Tensor:
    return -compute_xlogy(x, x)


@register("scipy.special.rel_entr")
def compute_relative_entropy_terms(x: Tensor, y: Tensor) -> Tensor:
    return compute_xlogy(x, x) - compute_xlogy(x, y)


@register("scipy.stats.entropy")
def compute_entropy(
    pk: Tensor,
    qk: Tensor | None = None,
    base: float | None = None,
    axis: Any = 0,
    *,
    nan_policy: str = "propagate",
    keepdims: bool = False,
) -> Tensor:
    operands = [pk] if qk is None else torch.broadcast_tensors(pk, qk)
    weights = [_gather_axes(operand, axis) for operand in operands]
    probabilities = [_divide(weight, weight.sum(-1, keepdim=True)) for weight in weights]
    terms = compute_entropy_terms(*probabilities) if qk is None else compute_relative_entropy_terms(*probabilities)
    return _restore_axes(terms.sum(-1) / math.log(base or math.e), operands[0], axis, keepdims)


@register("scipy.stats.pmean")
def compute_power_mean(
    a: Tensor,
    p: float,
    *,
    axis: Any = 0,
    weights: Tensor | None = None,
    nan_policy: str = "propagate",
    keepdims: bool = False,
) -> Tensor:
    x = _gather_axes(a, axis)
    safe = x.where(x != 0, 1)
    terms = safe.log() if p == 0 else (safe**p).where(x != 0, 0)
    if weights is not None:
        weights = weights if weights.ndim == 1 else _gather_axes(weights.expand_as(a), axis)
        terms = terms * (weights / weights.mean(-1, keepdim=True))
    mean = terms.mean(-1)
    is_zero = (x == 0).any(-1) if p <= 0 else mean == 0
    result = mean.exp() if p == 0 else mean.where(~is_zero, 1) ** (1 / p)
    return _restore_axes(result.where(~is_zero, 0), a, axis, keepdims)


@register("scipy.stats.gmean", "scipy.stats.mstats.gmean")
def compute_geometric_mean(
    a: Tensor, axis: Any = 0, dtype: Any = None, weights: Tensor | None = None, **options: Any
) -> Tensor:
    return compute_power_mean(a, 0, axis=axis, weights=weights, **options)


@register("scipy.stats.hmean")
def compute_harmonic_mean(
    a: Tensor, axis: Any = 0, dtype: Any = None, *, weights: Tensor | None = None, **options: Any
) -> Tensor:
    return compute_power_mean(a, -1, axis=axis, weights=weights, **options)


@register("scipy.stats.iqr")
def compute_interquartile_range(
    x: Tensor,
    axis: Any = None,
    rng: Any = (25, 75),
    scale: Any = 1.0,
    nan_policy: str = "propagate",
    interpolation: str = "linear",
    keepdims: bool = False,
) -> Tensor:
    ordered = sort_values(_gather_axes(x, axis))
    lower, upper = (compute_quantile(ordered, percent / 100, interpolation) for percent in sorted(rng))
    return _restore_axes((upper - lower) / _resolve_scale(scale, 2 * special.ndtri(0.75)), x, axis, keepdims)


@register("scipy.stats.median_abs_deviation")
def compute_median_deviation(
    x: Tensor,
    axis: Any = 0,
    center: Any = None,
    scale: Any = 1.0,
    nan_policy: str = "propagate",
    *,
    keepdims: bool = False,
) -> Tensor:
    center_name = "median" if center is None else getattr(center, "__name__", None)
    require_support(center_name in ("median", "mean"), center=center)
    values = _gather_axes(x, axis)
    origin = values.mean(-1) if center_name == "mean" else compute_quantile(sort_values(values), 0.5)
    deviation = compute_quantile(sort_values((values - origin[..., None]).abs()), 0.5)
    return _restore_axes(deviation / _resolve_scale(scale, special.ndtri(0.75)), x, axis, keepdims)


@register("scipy.stats.trim_mean")
def compute_trimmed_mean(
    a: Tensor, proportiontocut: float, axis: Any = 0, *, nan_policy: str = "propagate", keepdims: bool = False
) -> Tensor:
    ordered = sort_values(_gather_axes(a, axis))
    cut_count = int(proportiontocut * ordered.shape[-1])
    return _restore_axes(ordered[..., cut_count : ordered.shape[-1] - cut_count].mean(-1), a, axis, keepdims)


@register("scipy.stats.tvar")
def compute_variance(a: Tensor, *, axis: Any = 0, ddof: int = 1) -> Tensor:
    return _gather_axes(a, axis).var(-1, correction=ddof)


@register("scipy.stats.tstd")
def compute_standard_deviation(a: Tensor, *, axis: Any = 0, ddof: int = 1) -> Tensor:
    return _compute_deviation(_gather_axes(a, axis), ddof)


class DescribeResult(NamedTuple):
    nobs: int
    minmax: tuple[Tensor, Tensor]
    mean: Tensor
    variance: Tensor
    skewness: Tensor
    kurtosis: Tensor


@register("scipy.stats.describe")
def describe_sample(
    a: Tensor, axis: Any = 0, ddof: int = 1, bias: bool = True, nan_policy: str = "propagate"
) -> DescribeResult:
    x = _gather_axes(a, axis)
    shape_moments = compute_skewness(x, -1, bias), compute_kurtosis(x, -1, bias=bias)
    return DescribeResult(x.shape[-1], (x.amin(-1), x.amax(-1)), x.mean(-1), x.var(-1, correction=ddof), *shape_moments)


class PearsonResult(NamedTuple):
    statistic: Tensor
    pvalue: Tensor


@register("scipy.stats.pearsonr")
def compute_correlation(x: Tensor, y: Tensor, *, axis: Any = 0) -> PearsonResult:
    x, y = (_gather_axes(operand, axis) for operand in torch.broadcast_tensors(x, y))
    covariance = ((x - x.mean(-1, keepdim=True)) * (y - y.mean(-1, keepdim=True))).mean(-1)
    correlation = _divide(covariance, _compute_deviation(x) * _compute_deviation(y)).clamp(-1, 1)
    shape = x.shape[-1] / 2 - 1
    # Torch has no incomplete beta function: SciPy supplies the p-value, and the density that is its derivative.
    quantile = (1 - correlation.abs()) / 2
    cdf, density = (
        apply_detached(quantile, functools.partial(function, a=shape, b=shape))
        for function in (stats.beta.cdf, stats.beta.pdf)
    )
    return PearsonResult(correlation, 2 * (cdf + density.nan_to_num(posinf=0) * (quantile - quantile.detach())))


class RegressionResult(NamedTuple):
    slope: Tensor
    intercept: Tensor
    rvalue: Tensor
    pvalue: Tensor
    stderr: Tensor


@register("scipy.stats.linregress")
def fit_line(x: Tensor, y: Tensor, *, axis: Any = 0) -> RegressionResult:
    x, y = (_gather_axes(operand, axis) for operand in torch.broadcast_tensors(x, y))
    centered = x - x.mean(-1, keepdim=True)
    slope = _divide((centered * (y - y.mean(-1, keepdim=True))).sum(-1), centered.square().sum(-1))
    stderr = _divide(_compute_deviation(y - slope[..., None] * centered, 2), _compute_deviation(x, x.shape[-1] - 1))
    rvalue, pvalue = compute_correlation(x, y, axis=-1)
    return RegressionResult(slope, y.mean(-1) - slope * x.mean(-1), rvalue, pvalue, stderr)
