"""Integer operators, each as a float operator between a dequantisation and a quantisation.

Quantised activations are floats that hold integer levels, with a straight-through gradient. The rounding runs inside
``call_translation``, so that the search does not explore each level as a gate. A runtime accumulates in integers, so a
value near a rounding boundary may differ by one level.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.gradients.unmasking import CLIPPED_GRADIENT
from shaketable.models.onnx.operators import arithmetic, layers
from shaketable.models.translation import RELAXATION_WIDTH, call_translation

SUB_BYTE_LIMITS: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
}
"""The ranges of the types that torch lacks. Their tensors are stored as int8."""


def run_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
    output_dtype: int = 0,
) -> Tensor:
    if (limits := SUB_BYTE_LIMITS.get(output_dtype)) is None:
        dtype = arithmetic.DTYPES[output_dtype or TensorProto.UINT8] if zero_point is None else zero_point.dtype
        limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    offset = x.new_zeros(()) if zero_point is None else _align_with_axis(zero_point.to(x), axis, x, block_size)
    quantize = partial(
        _compute_levels, scale=_align_with_axis(scale, axis, x, block_size), offset=offset, limits=limits
    )
    levels: Tensor = call_translation(x, quantize, quantize, False)
    return levels


def _compute_levels(x: Tensor, scale: Tensor, offset: Tensor, limits: tuple[int, int]) -> Tensor:
    """Return the levels, which are not rounded at a positive ``RELAXATION_WIDTH``.

    A saturated value keeps a fraction of its gradient, unless it saturates at 0: quantisers fold a ReLU into that.
    """
    scaled = x / scale
    with torch.no_grad():
        unclipped = (scaled if RELAXATION_WIDTH.get() else scaled.round()) + offset
        levels = unclipped.clamp(*limits)
        if not x.requires_grad:
            return levels
        # In-place comparisons return floats, and are several times faster than boolean masks.
        derivative = levels.clone().ne_(offset).mul_(CLIPPED_GRADIENT).clamp_(min=unclipped.eq_(levels))
    return torch.addcmul(levels, scaled - scaled.detach(), derivative)


def run_dequantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1, block_size: int = 0
) -> Tensor:
    levels = x.to(scale)
    if zero_point is not None:
        levels = levels - _align_with_axis(zero_point.to(scale), axis, x, block_size)
    return levels * _align_with_axis(scale, axis, x, block_size)


def _align_with_axis(values: Tensor, axis: int, x: Tensor, block_size: int = 0) -> Tensor:
    if values.numel() == 1:
        return values.reshape(())
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim == 1 else values


def run_dynamic_quantize(x: Tensor, *, example_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor, Tensor]:
    """Return the levels, the scale and the zero point, for each example alone if ``example_shape`` is given.

    ``example_shape`` is the shape of ``x`` at batch size 1. The batch axis is the one whose size differs from it.
    """
    quantize = partial(_quantize_by_range, example_shape=example_shape)
    outputs: tuple[Tensor, Tensor, Tensor] = call_translation(x, quantize, quantize, False)
    return outputs


def _quantize_by_range(x: Tensor, example_shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The range has no gradient, since dequantisation cancels its effect on all but the rounding error."""
    axis = next((axis for axis, size in enumerate(example_shape) if size != x.shape[axis]), None)
    if axis is None:
        low, high = x.detach().aminmax()
    else:
        rows = x.detach().movedim(axis, 0).reshape(x.shape[axis] // example_shape[axis], -1)
        shape = [-1 if index == axis else 1 for index in range(x.ndim)]
        low, high = (end.repeat_interleave(example_shape[axis]).reshape(shape) for end in (rows.amin(1), rows.amax(1)))
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = (high - low) / 255
    scale = scale.where(scale > 0, 1)
    zero_point = torch.round(-low / scale)
    return _compute_levels(x, scale, zero_point, (0, 255)), scale, zero_point


def _subtract_zero_point(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    return x.float() if zero_point is None else x.float() - _align_with_axis(zero_point.float(), axis, x)


def run_conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **options: Any
) -> Tensor:
    return layers.run_conv(_subtract_zero_point(x, x_zero, 1), _subtract_zero_point(weight, weight_zero, 0), **options)


def run_matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _subtract_zero_point(a, a_zero, -2) @ _subtract_zero_point(b, b_zero, -1)


def run_matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = run_matmul_integer(a, b, a_zero, b_zero) * (a_scale * b_scale)
    return product if bias is None else product + bias


def run_dynamic_quantize_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    example_shape: Sequence[int] = (),
) -> Tensor:
    a, a_scale, a_zero = run_dynamic_quantize(a, example_shape=example_shape)
    return run_matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def run_dynamic_quantize_lstm(
    x: Tensor, weight: Tensor, recurrence: Tensor, *inputs: Any, **attributes: Any
) -> tuple[Tensor, ...]:
    """Only the weights are quantised here: torch's fused kernel cannot round the state at each step."""
    bias, lengths, hidden, cell, peepholes, *parameters = inputs
    if peepholes is not None:
        raise NotImplementedError("it has peepholes")
    scale, zero, recurrence_scale, recurrence_zero = (values.reshape(len(weight), 1, -1) for values in parameters)
    weight = ((weight.float() - zero) * scale).mT
    recurrence = ((recurrence.float() - recurrence_zero) * recurrence_scale).mT
    lengths = None if lengths is None else lengths.tolist()
    return layers.run_recurrent(layers.LSTM, x, weight, recurrence, bias, lengths, hidden, cell, **attributes)


def run_qlinear_conv(*inputs: Tensor, channels_last: int = 0, **options: Any) -> Tensor:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, y_scale, y_zero, *bias = inputs
    x, weight = run_dequantize(x, x_scale, x_zero), run_dequantize(weight, weight_scale, weight_zero, axis=0)
    real_bias = bias[0] * x_scale * weight_scale if bias else None
    y = _apply_in_layout(lambda x: layers.run_conv(x, weight, real_bias, **options), x, channels_last)
    return run_quantize(y, y_scale, y_zero)


def run_qgemm(*inputs: Any, alpha: float = 1, trans_a: int = 0, trans_b: int = 0) -> Tensor:
    padded: tuple[Any, ...] = (*inputs, None, None, None)
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = padded[:9]
    a, b = run_dequantize(a, a_scale, a_zero), run_dequantize(b, b_scale, b_zero, axis=1 - trans_b)
    bias = None if bias is None else bias * a_scale * b_scale
    y = layers.run_gemm(a, b, bias, alpha=alpha, beta=alpha, trans_a=trans_a, trans_b=trans_b)
    return y if y_scale is None else run_quantize(y, y_scale, y_zero)


def _apply_in_layout(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    return function(x.movedim(-1, 1)).movedim(1, -1) if channels_last else function(x)


def _dequantize_triples(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [run_dequantize(*inputs[index : index + 3], axis=-1) for index in range(0, len(inputs), 3)]


def _make_qlinear(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The operator takes (levels, scale, zero point) for each operand, then the output's scale and zero point."""

    def run_operator(*inputs: Tensor, channels_last: int = 0, **attributes: Any) -> Tensor:
        count = (len(inputs) - 1) // 3 * 3
        first, *others = _dequantize_triples(inputs[:count])
        y = _apply_in_layout(lambda x: function(x, *others, **attributes), first, channels_last)
        return run_quantize(y, *inputs[count:])

    return run_operator


def run_qlinear_softmax(*inputs: Tensor, axis: int = -1, opset: int) -> Tensor:
    y = arithmetic.OPERATORS["Softmax"](run_dequantize(*inputs[:3]), axis=axis, opset=opset)
    return run_quantize(y, *inputs[3:])


def run_matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    group_indices: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """``b`` holds ``n`` rows of ``k`` weights, in blocks that share a scale, packed from the low bits of each byte."""
    if group_indices is not None:
        raise NotImplementedError("g_idx is set")

    def unpack_rows(packed: Tensor) -> Tensor:
        shifts = torch.arange(0, 8, bits, device=packed.device)
        return ((packed.reshape(n, -1, 1) >> shifts) & ((1 << bits) - 1)).flatten(1)

    scales = scales.reshape(n, -1)
    if zero_points is None:
        zero_points = torch.full_like(scales, 2 ** (bits - 1))
    elif not zero_points.is_floating_point():
        zero_points = unpack_rows(zero_points)[:, : scales.shape[1]]
    weight = run_dequantize(unpack_rows(b)[:, :k], scales, zero_points.reshape(n, -1), block_size=block_size)
    return F.linear(a, weight, bias)


CONTRIB_OPERATORS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": run_quantize,
    "DequantizeLinear": run_dequantize,
    "QLinearConv": run_qlinear_conv,
    "QGemm": run_qgemm,
    "QLinearAdd": _make_qlinear(torch.add),
    "QLinearMul": _make_qlinear(torch.mul),
    "QLinearSigmoid": _make_qlinear(torch.sigmoid),
    "QLinearLeakyRelu": _make_qlinear(arithmetic.OPERATORS["LeakyRelu"]),
    "QLinearAveragePool": _make_qlinear(layers.run_average_pool),
    "QLinearGlobalAveragePool": _make_qlinear(layers.OPERATORS["GlobalAveragePool"]),
    "QLinearSoftmax": run_qlinear_softmax,
    "QLinearConcat": lambda scale, zero_point, *inputs, axis: run_quantize(
        torch.cat(_dequantize_triples(inputs), axis), scale, zero_point
    ),
    "QLinearWhere": lambda condition, *inputs: run_quantize(
        run_dequantize(*inputs[:3], axis=-1).where(condition, run_dequantize(*inputs[3:6], axis=-1)), *inputs[6:]
    ),
    "MatMulIntegerToFloat": run_matmul_integer_to_float,
    "DynamicQuantizeMatMul": run_dynamic_quantize_matmul,
    "DynamicQuantizeLSTM": run_dynamic_quantize_lstm,
    "MatMulNBits": run_matmul_nbits,
}

OPERATORS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": run_quantize,
    "DequantizeLinear": run_dequantize,
    "DynamicQuantizeLinear": run_dynamic_quantize,
    "ConvInteger": run_conv_integer,
    "MatMulInteger": run_matmul_integer,
    "QLinearConv": run_qlinear_conv,
    "QLinearMatMul": _make_qlinear(torch.matmul),
    **{f"com.microsoft.{name}": function for name, function in CONTRIB_OPERATORS.items()},
}
