"""Torch equivalents of NumPy's elementwise functions and conversions, and of ``math``."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.array_code.indexing import find_nonzero
from shaketable.models.array_code.tracing import promote_tensors, to_inexact, to_tensor


def convert_array(a: Any, dtype: Any = None, *, copy: Any = None, order: Any = None, ndmin: int = 0) -> Tensor:
    """Return ``np.array(a, dtype)``. Every floating-point ``dtype`` maps to the precision of the trace."""
    tensor = to_tensor(a)
    if dtype is not None:
        tensor = tensor.to(to_tensor(np.zeros((), dtype)).dtype)
    return tensor.reshape((1,) * (ndmin - tensor.ndim) + tensor.shape) if ndmin > tensor.ndim else tensor


def _apply_binary(function: Callable[..., Tensor], first: Any, second: Any, dtype: Any = None) -> Tensor:
    return function(*promote_tensors(first, second))


def _compute_power(base: Any, exponent: Any) -> Tensor:
    if isinstance(base, Tensor) and isinstance(exponent, int | float):
        return base * base if exponent == 2 else base**exponent
    return torch.pow(*promote_tensors(base, exponent))


def _compute_absolute(x: Any) -> Tensor:
    tensor = to_tensor(x)
    return tensor if tensor.dtype == torch.bool else tensor.abs()


def _select(condition: Any, *branches: Any) -> Any:
    mask = to_tensor(condition).bool()
    return torch.where(mask, *promote_tensors(*branches)) if branches else find_nonzero(mask)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    for function, bound in ((torch.maximum, a_min), (torch.maximum, min), (torch.minimum, a_max), (torch.minimum, max)):
        if bound is not None:
            a = function(*promote_tensors(a, bound))
    return to_tensor(a)


def _round(a: Any, decimals: int = 0) -> Tensor:
    return torch.round(a, decimals=decimals) if a.is_floating_point() else to_tensor(a)


def _build_filled(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    tensor = convert_array(a, dtype)
    return to_tensor(fill_value).to(tensor.dtype).expand(tensor.shape if shape is None else np.empty(shape).shape)


def _build_constant(fill_value: int, a: Any, dtype: Any = None, shape: Any = None) -> Any:
    dtype = dtype or str(to_tensor(a).dtype).removeprefix("torch.")
    return np.full(to_tensor(a).shape if shape is None else shape, fill_value, dtype)


def _apply_unary(function: Callable[..., Tensor], convert: Callable[[Any], Tensor], x: Any) -> Tensor:
    return function(convert(x))


_TRANSCENDENTAL = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
_EXACT = "negative positive square sign signbit floor ceil trunc isnan isinf isfinite logical_not"
_BINARY = (
    "add subtract multiply divide floor_divide remainder fmod maximum minimum fmax fmin hypot arctan2 logaddexp "
    "copysign heaviside less less_equal greater greater_equal not_equal logical_and logical_or logical_xor "
    "bitwise_and bitwise_or bitwise_xor"
)

EQUIVALENTS: dict[str, Callable[..., Any]] = {
    **{
        f"{module}.{name}": partial(_apply_unary, getattr(torch, name), to_inexact)
        for module in ("numpy", "math")
        for name in f"{_TRANSCENDENTAL} sinc deg2rad rad2deg reciprocal erf erfc".split()
    },
    **{f"numpy.{name}": partial(_apply_unary, getattr(torch, name), to_tensor) for name in _EXACT.split()},
    **{f"numpy.{name}": partial(_apply_binary, getattr(torch, name)) for name in _BINARY.split()},
    **{f"math.{name}": getattr(torch, name) for name in ("isnan", "isinf", "isfinite")},
    **{f"numpy.{name}": convert_array for name in ("array", "asarray", "asanyarray", "ascontiguousarray", "astype")},
    **{f"numpy.{name}": to_inexact for name in ("float32", "float64", "complex64", "complex128")},
    **dict.fromkeys(("numpy.absolute", "numpy.fabs", "math.fabs"), _compute_absolute),
    **dict.fromkeys(("numpy.power", "numpy.float_power", "math.pow"), _compute_power),
    **dict.fromkeys(("numpy.round", "numpy.around", "numpy.rint"), _round),
    "math.log": lambda x, base=math.e: to_inexact(x).log() / to_inexact(base).log(),
    "math.floor": lambda x: x.floor().long(),
    "math.ceil": lambda x: x.ceil().long(),
    "math.hypot": partial(_apply_binary, torch.hypot),
    "math.atan2": partial(_apply_binary, torch.atan2),
    "numpy.equal": partial(_apply_binary, torch.eq),
    "numpy.invert": torch.bitwise_not,
    "numpy.cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "numpy.real": lambda val: to_tensor(val).real,
    "numpy.imag": lambda val: val.imag if val.is_complex() else torch.zeros_like(val),
    "numpy.conjugate": lambda x: x.conj().resolve_conj(),
    "numpy.angle": lambda z, deg=False: z.angle().rad2deg() if deg else z.angle(),
    "numpy.isclose": lambda a, b, rtol=1e-5, atol=1e-8: (
        abs(to_inexact(a) - to_inexact(b)) <= atol + rtol * abs(to_inexact(b))
    ),
    "numpy.allclose": lambda *args, **kwargs: EQUIVALENTS["numpy.isclose"](*args, **kwargs).all(),
    "numpy.nan_to_num": lambda x, copy=True, nan=0.0, posinf=None, neginf=None: to_tensor(x).nan_to_num(
        nan, posinf, neginf
    ),
    "numpy.where": _select,
    "numpy.clip": _clip,
    "numpy.copy": lambda a, order=None: to_tensor(a),
    "numpy.full": lambda shape, fill_value, dtype=None: _build_filled(fill_value, fill_value, dtype, shape),
    "numpy.full_like": _build_filled,
    "numpy.zeros_like": partial(_build_constant, 0),
    "numpy.empty_like": partial(_build_constant, 0),
    "numpy.ones_like": partial(_build_constant, 1),
    "numpy.iscomplexobj": lambda x: to_tensor(x).is_complex(),
    "numpy.isrealobj": lambda x: not to_tensor(x).is_complex(),
    "numpy.isscalar": lambda element: isinstance(element, Tensor) and element.ndim == 0,
    "sklearn.utils.check_array": lambda array, *args, **options: to_tensor(array),
    "sklearn.utils.validation.validate_data": lambda estimator, X, **options: to_tensor(X),  # noqa: N803
}
