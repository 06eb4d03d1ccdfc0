"""Torch equivalents of NumPy's FFTs, convolutions, calculus and linear algebra."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.array_code.tracing import promote_tensors, to_inexact, to_tensor


def _promote_inexact(*values: Any) -> list[Tensor]:
    return promote_tensors(*map(to_inexact, values))


def _transform(function: Callable[..., Tensor], a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Tensor:
    return function(to_inexact(a), n, axis, norm)


def _convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    first, second = _promote_inexact(a, v)
    shorter, longer = sorted((len(first), len(second)))
    length = shorter + longer - 1
    size = 1 << (length - 1).bit_length()
    forward, inverse = (torch.fft.fft, torch.fft.ifft) if first.is_complex() else (torch.fft.rfft, torch.fft.irfft)
    full: Tensor = inverse(forward(first, size) * forward(second, size), size)
    count = {"full": length, "same": longer, "valid": longer - shorter + 1}[mode]
    return full.narrow(0, (length - count) // 2, count)


def _correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    first, second = _promote_inexact(a, v)
    if len(first) < len(second):
        return _correlate(second, first, mode).flip(0).conj()
    return _convolve(first, second.flip(0).conj(), mode)


def compute_difference(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """Return ``np.diff``."""
    tensor = to_tensor(a)
    shape = list(tensor.shape)
    shape[axis] = 1
    parts = promote_tensors(*(part for part in (prepend, tensor, append) if part is not None))
    if len(parts) > 1:
        tensor = torch.cat([part if part.ndim else part.expand(shape) for part in parts], axis)
    for _ in range(n):
        later, earlier = (tensor.narrow(axis, start, tensor.shape[axis] - 1) for start in (1, 0))
        tensor = later != earlier if tensor.dtype == torch.bool else later - earlier
    return tensor


def _compute_gradient(f: Any, *spacing: Any, axis: Any = None, edge_order: int = 1) -> Any:
    steps: Any = [float(step) if np.ndim(step) == 0 else to_inexact(step) for step in spacing] or [1.0]
    steps = steps[0] if len(steps) == 1 and isinstance(steps[0], float) else steps
    gradients = torch.gradient(to_inexact(f), spacing=steps, dim=axis, edge_order=edge_order)
    return gradients[0] if len(gradients) == 1 else gradients


def _integrate(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    values = to_inexact(y).movedim(axis, -1)
    if x is not None:
        points = to_inexact(x)
        dx = (points if points.ndim == 1 else points.movedim(axis, -1)).diff()
    return ((values[..., 1:] + values[..., :-1]) * to_inexact(dx)).sum(-1) / 2


def _unwrap_phase(p: Any, *, axis: int = -1, period: float = 2 * math.pi) -> Tensor:
    phase = to_inexact(p)
    jumps = compute_difference(phase.detach(), axis=axis, prepend=phase.detach().narrow(axis, 0, 1))
    return phase - period * (jumps / period).round().cumsum(axis)


def _interpolate(x: Any, xp: Any, fp: Any) -> Tensor:
    points, knots, values = _promote_inexact(x, xp, fp)
    upper = torch.searchsorted(knots.contiguous(), points.reshape(-1).contiguous()).clamp(1, len(knots) - 1)
    fractions = (points.reshape(-1) - knots[upper - 1]) / (knots[upper] - knots[upper - 1])
    return torch.lerp(values[upper - 1], values[upper], fractions.clamp(0, 1)).reshape(points.shape)


def _multiply_dot(a: Any, b: Any) -> Tensor:
    first, second = _promote_inexact(a, b)
    if first.ndim == 0 or second.ndim == 0:
        return first * second
    product: Tensor = torch.tensordot(first, second, ([first.ndim - 1], [max(second.ndim - 2, 0)]))
    return product


def _compute_covariance(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Tensor:
    parts = [to_inexact(part) for part in (m, y) if part is not None]
    rows = torch.cat([part[None] if part.ndim == 1 else part if rowvar else part.T for part in parts])
    rows = rows - rows.mean(1, keepdim=True)
    return (rows @ rows.T.conj() / (rows.shape[1] - (int(not bias) if ddof is None else ddof))).squeeze()


def _compute_correlation(x: Any, y: Any = None, rowvar: bool = True) -> Tensor:
    covariance = _compute_covariance(x, y, rowvar)
    deviations = covariance.diagonal().sqrt()
    return covariance / deviations / deviations[:, None]


def _solve_least_squares(matrix: Tensor, targets: Tensor) -> Tensor:
    """Solve the normal equations in float64. The gradient of ``pinv(matrix)`` would be quadratic in the row count."""
    scales = matrix.detach().double().norm(dim=0)
    scaled = matrix.double() / scales
    solution: Tensor = (torch.linalg.pinv(scaled.T @ scaled) / scales[:, None]) @ (scaled.T @ targets.double())
    return solution


def _fit_polynomial(x: Any, y: Any, deg: int) -> Tensor:
    points = to_inexact(x).double()
    return _solve_least_squares(torch.stack([points**power for power in range(deg, -1, -1)], 1), to_inexact(y))


def _evaluate_polynomial(p: Any, x: Any) -> Tensor:
    coefficients, points = _promote_inexact(p, x)
    result = torch.zeros_like(points)
    for coefficient in coefficients:
        result = result * points + coefficient
    return result


def _fit_linear_model(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    matrix, targets = _promote_inexact(a, b)
    solution = to_tensor(_solve_least_squares(matrix, targets))
    residuals = (targets - matrix @ solution).square().sum(0).reshape(-1)
    singular_values = torch.linalg.svdvals(matrix)
    return solution, residuals, (singular_values > 1e-12 * singular_values[0]).sum(), singular_values


def _decompose_singular(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return tuple(torch.linalg.svd(to_inexact(a), full_matrices)) if compute_uv else torch.linalg.svdvals(to_inexact(a))


def _apply_inexact(function: Callable[..., Any], *values: Any) -> Any:
    result = function(*_promote_inexact(*values))
    return tuple(result) if isinstance(result, tuple) else result


_LINEAR_ALGEBRA = "inv pinv det slogdet solve cholesky eigh eigvalsh svdvals"

EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **{f"numpy.fft.{name}": partial(_transform, getattr(torch.fft, name)) for name in ("fft", "ifft", "rfft", "irfft")},
    **{
        f"numpy.fft.{name}": partial(_apply_inexact, getattr(torch.fft, name))
        for name in ("fft2", "ifft2", "rfft2", "fftn", "rfftn")
    },
    **{
        f"numpy.linalg.{name}": partial(_apply_inexact, getattr(torch.linalg, name)) for name in _LINEAR_ALGEBRA.split()
    },
    **{f"numpy.{name}": partial(_apply_inexact, getattr(torch, name)) for name in ("matmul", "inner", "kron")},
    "numpy.convolve": _convolve,
    "numpy.correlate": _correlate,
    "numpy.diff": compute_difference,
    "numpy.ediff1d": lambda ary: compute_difference(to_tensor(ary).reshape(-1)),
    "numpy.gradient": _compute_gradient,
    "numpy.trapezoid": _integrate,
    "numpy.trapz": _integrate,
    "numpy.unwrap": _unwrap_phase,
    "numpy.interp": _interpolate,
    "numpy.dot": _multiply_dot,
    "numpy.vdot": lambda a, b: (to_inexact(a).conj().reshape(-1) * to_inexact(b).reshape(-1)).sum(),
    "numpy.outer": lambda a, b: to_tensor(a).reshape(-1, 1) * to_tensor(b).reshape(-1),
    "numpy.tensordot": lambda a, b, axes=2: _apply_inexact(partial(torch.tensordot, dims=axes), a, b),
    "numpy.einsum": lambda subscripts, *operands, optimize=None: torch.einsum(subscripts, *_promote_inexact(*operands)),
    "numpy.trace": lambda a, offset=0, axis1=0, axis2=1: to_tensor(a).diagonal(offset, axis1, axis2).sum(-1),
    "numpy.cov": _compute_covariance,
    "numpy.corrcoef": _compute_correlation,
    "numpy.polyfit": _fit_polynomial,
    "numpy.polyval": _evaluate_polynomial,
    "numpy.linalg.lstsq": _fit_linear_model,
    "numpy.linalg.svd": _decompose_singular,
}
