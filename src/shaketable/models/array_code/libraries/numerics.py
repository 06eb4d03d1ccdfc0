"""Equivalents of scipy.integrate, scipy.special and scipy.linalg."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import linalg
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.array_code.libraries.operators import Array
from shaketable.models.array_code.libraries.registry import (
    Operand,
    convert_to_tensor,
    find_tensor,
    register,
    require_support,
)


def _get_intervals(y: Tensor, x: Tensor | None, dx: Any, axis: int) -> Tensor:
    """Return the sample spacings along the last axis."""
    if x is None:
        return convert_to_tensor(dx, y).expand(y.shape[axis] - 1)
    return (x if x.ndim == 1 else x.movedim(axis, -1)).diff()


def _compute_trapezoid_areas(y: Tensor, x: Tensor | None, dx: Any, axis: int) -> Tensor:
    values = y.movedim(axis, -1)
    return (values[..., 1:] + values[..., :-1]) * (_get_intervals(y, x, dx, axis) / 2)


@register("scipy.integrate.trapezoid")
def integrate_trapezoid(y: Tensor, x: Tensor | None = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    return _compute_trapezoid_areas(y, x, dx, axis).sum(-1)


@register("scipy.integrate.cumulative_trapezoid")
def accumulate_trapezoid(
    y: Tensor, x: Tensor | None = None, dx: Operand = 1.0, axis: int = -1, initial: float | None = None
) -> Tensor:
    integral = _compute_trapezoid_areas(y, x, dx, axis).cumsum(-1)
    return (integral if initial is None else F.pad(integral, (1, 0))).movedim(-1, axis)


@register("scipy.integrate.simpson")
def integrate_simpson(y: Tensor, x: Tensor | None = None, *, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    """Each interval's area is its trapezoid less the curvature term of the parabola through three samples."""
    total = integrate_trapezoid(y, x, dx, axis)
    if y.shape[axis] < 3:
        return total
    widths = _get_intervals(y, x, dx, axis)
    curvatures = (y.movedim(axis, -1).diff() / widths).diff() / (widths[..., 1:] + widths[..., :-1])
    interval_count = widths.shape[-1]
    parabola_indices = (torch.arange(interval_count, device=y.device) // 2 * 2).clamp(max=interval_count - 2)
    return total - (curvatures[..., parabola_indices] * widths**3).sum(-1) / 6


def _register_elementwise(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @register(f"scipy.special.{name}")
    def apply_elementwise(x: Tensor, /) -> Tensor:
        return function(x)


for _name in (
    *("erf", "erfc", "erfcx", "erfinv", "expit", "logit", "ndtr", "ndtri", "log_ndtr", "gammaln", "digamma", "psi"),
    *("i0", "i0e", "i1", "i1e", "log1p", "expm1", "exp2", "sinc"),
):
    _register_elementwise(_name, getattr(torch.special, _name))
_register_elementwise("log_expit", F.logsigmoid)


@register("scipy.special.logsumexp")
def compute_logsumexp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return a.logsumexp(tuple(range(a.ndim)) if axis is None else axis, keepdims)


@register("scipy.special.log_softmax")
def compute_log_softmax(x: Tensor, axis: Any = None) -> Tensor:
    return x - compute_logsumexp(x, axis, keepdims=True)


@register("scipy.special.softmax")
def compute_softmax(x: Tensor, axis: Any = None) -> Tensor:
    return compute_log_softmax(x, axis).exp()


@register("scipy.special.boxcox")
def compute_boxcox(x: Tensor, power: float, /) -> Tensor:
    require_support(np.ndim(power) == 0, power=power)
    return x.log() if power == 0 else (power * x.log()).expm1() / power


def _register_matrix_function(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @register(f"scipy.linalg.{name}")
    def apply_matrix_function(a: Tensor, *, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
        return function(a)


for _name in ("inv", "pinv", "det", "svdvals", "eigvalsh"):
    _register_matrix_function(_name, getattr(torch.linalg, _name))
_register_matrix_function("expm", torch.linalg.matrix_exp)


@register("scipy.linalg.norm")
def compute_norm(
    a: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    return torch.linalg.norm(a, ord, axis, keepdims)


@register("scipy.linalg.svd")
def compute_svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True, *, check_finite: bool = True) -> Any:
    return tuple(torch.linalg.svd(a, full_matrices)) if compute_uv else torch.linalg.svdvals(a)


@register("scipy.linalg.eigh")
def compute_eigh(a: Tensor, *, lower: bool = True, eigvals_only: bool = False, check_finite: bool = True) -> Any:
    triangle = "L" if lower else "U"
    return torch.linalg.eigvalsh(a, triangle) if eigvals_only else tuple(torch.linalg.eigh(a, triangle))


@register("scipy.linalg.solve")
def solve_system(a: Tensor, b: Tensor, *, assume_a: str | None = None, check_finite: bool = True) -> Any:
    # An explicit column avoids the ambiguity between a batch of vectors and a matrix under torch.vmap.
    return torch.linalg.solve(a, b[:, None])[..., 0] if b.ndim == 1 else torch.linalg.solve(a, b)


def _arrange_matrix(build_matrix: Callable[..., Array], c: Tensor, r: Tensor) -> Tensor:
    """Index the concatenation of ``c`` and ``r`` with the matrix that ``build_matrix`` makes of their indices."""
    require_support(c.ndim == r.ndim == 1, shapes=(tuple(c.shape), tuple(r.shape)))
    return torch.cat([c, r])[build_matrix(np.arange(len(c)), len(c) + np.arange(len(r)))]


@register("scipy.linalg.toeplitz")
def build_toeplitz(c: Tensor, r: Tensor | None = None) -> Tensor:
    return _arrange_matrix(linalg.toeplitz, c, c.conj() if r is None else r)


@register("scipy.linalg.hankel")
def build_hankel(c: Tensor, r: Tensor | None = None) -> Tensor:
    return _arrange_matrix(linalg.hankel, c, torch.zeros_like(c) if r is None else r)


@register("scipy.linalg.solve_toeplitz")
def solve_toeplitz(c_or_cr: Operand, b: Operand, check_finite: bool = True) -> Any:
    reference = find_tensor([c_or_cr, b])
    vectors = c_or_cr if isinstance(c_or_cr, tuple) else (c_or_cr,)
    matrix = build_toeplitz(*(convert_to_tensor(vector, reference) for vector in vectors))
    return solve_system(matrix, convert_to_tensor(b, reference))
