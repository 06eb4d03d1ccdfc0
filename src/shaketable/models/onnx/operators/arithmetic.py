"""Elementwise operators, activations, reductions, and Fourier transforms with their windows."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as F

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.INT64: torch.int64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT16: torch.int16,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT8: torch.uint8,
    TensorProto.BOOL: torch.bool,
}


def run_div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc")


def run_pow(x: Tensor, exponent: Tensor) -> Tensor:
    """torch has much faster kernels for an exponent that is a Python scalar."""
    return x.pow(exponent if exponent.ndim or exponent.requires_grad else exponent.item()).to(x.dtype)


def run_clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Pass only the bounds that are set: gradient unmasking distinguishes a ReLU from a saturation by their count."""
    bounds = {name: bound for name, bound in (("min", min), ("max", max)) if bound is not None}
    return x.clamp(**bounds) if bounds else x


def _make_softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def run_operator(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset < 13:  # these opsets flatten all axes from this one onwards
            return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)
        return function(x, -1 if axis is None else axis)

    return run_operator


def _make_reduction(function: Callable[[Tensor, list[int], bool], Tensor]) -> Callable[..., Tensor]:
    def run_operator(
        x: Tensor, axes: Sequence[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return function(x[None], [0], False)
        return function(x, list(axes or range(x.ndim)), bool(keepdims))

    return run_operator


def _reduce_product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    product = reduce(lambda partial_product, axis: partial_product.prod(axis, keepdim=True), axes, x)
    return product if keepdim else product.squeeze(axes)


def _reduce_log_sum_exp(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    """The sum may overflow float16 where its logarithm does not."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).logsumexp(axes, keepdim).to(x.dtype)


def _make_arg_reduction(function: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def run_operator(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return run_operator


def run_top_k(x: Tensor, k: Sequence[int], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    """Ties go to the lower index, which ``torch.topk`` does not guarantee."""
    return tuple(part.narrow(axis, 0, k[0]) for part in x.sort(stable=True, dim=axis, descending=bool(largest)))


def run_cum_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    total = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return (total - x if exclusive else total).to(x.dtype)


SAME_IN_TORCH = (
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "IsNaN"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Add", "Sub", "Mul", "MatMul", "Greater", "Less", "Where", "Relu", "Sigmoid"),
)


def run_dft(
    x: Tensor,
    length: int | list[int] | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    axis = ((1 if opset < 20 else -2) if axis is None else axis) % x.ndim
    length = length[0] if isinstance(length, list) else length
    if inverse and onesided:
        real: Tensor = torch.fft.irfft(_unpack_complex(x), length, axis)
        return real[..., None]
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return _pack_complex(transform(_unpack_complex(x), length, axis))


def run_stft(
    x: Tensor, hop: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    size = len(window) if window is not None else x.shape[1] if length is None else int(length)
    frames = (_unpack_complex(x) if x.ndim == 3 else x).unfold(1, size, int(hop))
    return _pack_complex((torch.fft.rfft if onesided else torch.fft.fft)(frames if window is None else frames * window))


def _unpack_complex(x: Tensor) -> Tensor:
    """ONNX stores real values with a last axis of size 1, and complex values with one of size 2."""
    return x.squeeze(-1) if x.shape[-1] == 1 else torch.complex(*x.unbind(-1))


def _pack_complex(spectrum: Tensor) -> Tensor:
    return torch.view_as_real(spectrum.resolve_conj())


def _make_window_operator(*weights: float) -> Callable[..., Tensor]:
    def run_window(size: int, *, periodic: int = 1, output_datatype: int = TensorProto.FLOAT) -> Tensor:
        phase = torch.arange(size, dtype=torch.float64) * 2 * math.pi / (size if periodic else size - 1)
        terms = [weight * torch.cos(order * phase) for order, weight in enumerate(weights)]
        return torch.stack(terms).sum(0).to(DTYPES[output_datatype])

    return run_window


def run_hamming_window(size: int, *, opset: int = 17, **attributes: Any) -> Tensor:
    """Opset 29 made the coefficients attributes, with other defaults."""
    alpha, beta = (25 / 46, 21 / 46) if opset < 29 else (attributes.pop("alpha", 0.54), attributes.pop("beta", 0.46))
    return _make_window_operator(alpha, -beta)(size, **attributes)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in SAME_IN_TORCH},
    "Div": run_div,
    "Pow": run_pow,
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Mean": lambda *terms: reduce(torch.add, terms) / len(terms),
    "Einsum": lambda *terms, equation: torch.einsum(equation, *terms),
    "Clip": run_clip,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Not": torch.logical_not,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "IsInf": lambda x, detect_negative=1, detect_positive=1: (
        x.isneginf() & bool(detect_negative) | x.isposinf() & bool(detect_positive)
    ),
    "Cast": lambda x, to, saturate=1: x.to(DTYPES[to]),
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
    # Activations
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: x.where(x > 0, x * slope),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: F.celu(x, alpha),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": lambda x: F.hardswish(x),
    "Mish": lambda x: F.mish(x),
    "Softplus": lambda x: F.softplus(x),
    "Softsign": lambda x: F.softsign(x),
    "Softmax": _make_softmax(torch.softmax),
    "LogSoftmax": _make_softmax(torch.log_softmax),
    # Reductions
    "ReduceSum": _make_reduction(torch.sum),
    "ReduceMean": _make_reduction(torch.mean),
    "ReduceMax": _make_reduction(torch.amax),
    "ReduceMin": _make_reduction(torch.amin),
    "ReduceProd": _make_reduction(_reduce_product),
    "ReduceL1": _make_reduction(lambda x, axes, keepdim: x.abs().sum(axes, keepdim)),
    "ReduceL2": _make_reduction(lambda x, axes, keepdim: torch.linalg.vector_norm(x, 2, axes, keepdim)),
    "ReduceSumSquare": _make_reduction(lambda x, axes, keepdim: x.square().sum(axes, keepdim)),
    "ReduceLogSum": _make_reduction(lambda x, axes, keepdim: x.sum(axes, keepdim).log()),
    "ReduceLogSumExp": _make_reduction(_reduce_log_sum_exp),
    "ArgMax": _make_arg_reduction(torch.argmax),
    "ArgMin": _make_arg_reduction(torch.argmin),
    "TopK": run_top_k,
    "CumSum": run_cum_sum,
    "DFT": run_dft,
    "STFT": run_stft,
    "HannWindow": _make_window_operator(0.5, -0.5),
    "HammingWindow": run_hamming_window,
    "BlackmanWindow": _make_window_operator(0.42, -0.5, 0.08),
}
