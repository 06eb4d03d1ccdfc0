"""TFLite's builtin operators that differ from ONNX's, on real values with channels last.

An operator's options arrive as attributes. Those with the value 0 are omitted, so every default here is 0.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.onnx.operators import arithmetic, layers, shapes

Ints = Sequence[int]
AUTO_PADS = ("SAME_UPPER", "VALID")
"""ONNX's name for each value of the option ``padding``."""


def _apply_kernel(
    function: Callable[..., Tensor],
    x: Tensor,
    *weights: Tensor | None,
    stride_h: int,
    stride_w: int,
    padding: int = 0,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    **options: Any,
) -> Tensor:
    geometry = {"strides": [stride_h, stride_w], "dilations": [dilation_h_factor, dilation_w_factor]}
    return function(x.movedim(3, 1), *weights, auto_pad=AUTO_PADS[padding], **geometry, **options).movedim(1, 3)


def run_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    group = x.shape[3] // weight.shape[3]
    return _apply_kernel(layers.run_conv, x, weight.movedim(3, 1), bias, group=group, **options)


def run_depthwise_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, depth_multiplier: int = 0, **options: Any
) -> Tensor:
    return run_conv(x, weight.transpose(0, 3), bias, **options)


def run_transpose_conv(shape: Ints, weight: Tensor, x: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """The end is padded for an odd ``shape``, which ONNX does only under SAME_UPPER, whatever ``padding`` is."""
    options |= {"padding": 0, "output_shape": shape[1:3]}
    return _apply_kernel(layers.run_conv_transpose, x, weight.movedim(3, 0), bias, **options)


def _make_pooling(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run_operator(x: Tensor, *, filter_height: int, filter_width: int, **options: Any) -> Tensor:
        return _apply_kernel(function, x, kernel_shape=[filter_height, filter_width], **options)

    return run_operator


def run_fully_connected(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, keep_num_dims: int = 0) -> Tensor:
    return F.linear(x if keep_num_dims else x.reshape(-1, weight.shape[1]), weight, bias)


def _make_reduction(name: str) -> Callable[..., Tensor]:
    def run_operator(x: Tensor, axes: int | list[int], *, keep_dims: int = 0) -> Tensor:
        axes = [axes] if isinstance(axes, int) else axes
        return arithmetic.OPERATORS[name](x, axes, keepdims=keep_dims, noop_with_empty_axes=1).to(x.dtype)  # type: ignore[no-any-return]

    return run_operator


def run_strided_slice(
    x: Tensor,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    example_shape: Ints = (),
) -> Tensor:
    """An end that reaches the size in ``example_shape`` is open, so that a slice keeps a batch of any size."""
    for axis in reversed(range(len(starts))):
        if shrink_axis_mask >> axis & 1:
            x = x.select(axis, starts[axis])
            continue
        is_open = end_mask >> axis & 1 or (example_shape and steps[axis] > 0 and ends[axis] >= example_shape[axis])
        start, end = None if begin_mask >> axis & 1 else starts[axis], None if is_open else ends[axis]
        start, end, step = slice(start, end, steps[axis]).indices(x.shape[axis])
        x = shapes.run_slice(x, [start], [end if end >= 0 else -x.shape[axis] - 1], [axis], [step])
    return x


def run_slice(x: Tensor, starts: Ints, sizes: Ints, *, example_shape: Ints = ()) -> Tensor:
    ends = [length if size < 0 else start + size for start, size, length in zip(starts, sizes, x.shape, strict=True)]
    return run_strided_slice(x, starts, ends, [1] * x.ndim, example_shape=example_shape)


def run_split(axis: int | list[int], x: Tensor, *, num_splits: int) -> tuple[Tensor, ...]:
    return x.chunk(num_splits, axis if isinstance(axis, int) else axis[0])


def run_split_by_sizes(x: Tensor, sizes: Ints, axis: int, *, num_splits: int) -> tuple[Tensor, ...]:
    return tuple(x.split([x.shape[axis] - sum(sizes) - 1 if size < 0 else size for size in sizes], axis))


def run_expand_dims(x: Tensor, axis: int | list[int]) -> Tensor:
    return x.unsqueeze(axis if isinstance(axis, int) else axis[0])


def run_pad(x: Tensor, pads: Sequence[Ints], value: float | None = None) -> Tensor:
    return shapes.run_pad(x, [pair[side] for side in (0, 1) for pair in pads], value)


def run_mirror_pad(x: Tensor, pads: Sequence[Ints], *, mode: int = 0) -> Tensor:
    return shapes.run_pad(x, [pair[side] for side in (0, 1) for pair in pads], mode=("reflect", "symmetric")[mode])


def run_space_to_batch(x: Tensor, block: Ints, pads: Sequence[Ints]) -> Tensor:
    """The converter writes a dilated convolution as this, a plain convolution and ``run_batch_to_space``."""
    x = run_pad(x, [(0, 0), *pads, *[(0, 0)] * (x.ndim - 1 - len(block))])
    for axis in range(len(block), 0, -1):
        x = x.unflatten(axis, (-1, block[axis - 1])).movedim(axis + 1, 0).flatten(0, 1)
    return x


def run_batch_to_space(x: Tensor, block: Ints, crops: Sequence[Ints]) -> Tensor:
    for axis, (size, (before, after)) in enumerate(zip(block, crops, strict=True), 1):
        x = x.unflatten(0, (size, -1)).movedim(0, axis + 1).flatten(axis, axis + 1)
        x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x


def run_fill(shape: Ints, value: Tensor) -> Tensor:
    return value.expand(shape)


def run_reverse(x: Tensor, axes: Ints) -> Tensor:
    return x.flip(tuple(axes))


def run_transpose(x: Tensor, order: Ints) -> Tensor:
    return x.permute(tuple(order))


def run_arg_max(x: Tensor, axis: int | list[int], *, output_type: int = 0) -> Tensor:
    return x.argmax(axis if isinstance(axis, int) else axis[0])


def run_real_fft(x: Tensor, lengths: Ints) -> Tensor:
    spectrum: Tensor = torch.fft.rfft2(x, lengths)
    return spectrum


def run_sequence_lstm(*inputs: Any, cell_clip: float = 0, time_major: int = 0) -> Tensor:
    """Inputs 1 to 8 and 12 to 15 are the weights and biases of the input, forget, cell and output gates."""
    if any(tensor is not None for tensor in (*inputs[9:12], *inputs[16:18], *inputs[20:])):
        raise NotImplementedError("it has peepholes, a projection or layer normalisation")
    x = inputs[0].movedim(0, 1) if time_major else inputs[0]
    weight, recurrence, bias = (torch.cat(inputs[start : start + 4]) for start in (1, 5, 12))
    hidden = cell = x.new_zeros(len(x), recurrence.shape[1])
    outputs = []
    for step in F.linear(x, weight, bias).unbind(1):  # torch's fused kernel cannot clip the cell state
        input_gate, forget_gate, candidate, output_gate = (step + F.linear(hidden, recurrence)).chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        cell = cell.clamp(-cell_clip, cell_clip) if cell_clip else cell
        outputs.append(hidden := output_gate.sigmoid() * cell.tanh())
    return torch.stack(outputs, 0 if time_major else 1)


BUILTIN_OPERATORS: dict[str, Callable[..., Any]] = {
    "CONV_2D": run_conv,
    "DEPTHWISE_CONV_2D": run_depthwise_conv,
    "TRANSPOSE_CONV": run_transpose_conv,
    "MAX_POOL_2D": _make_pooling(layers.run_max_pool),
    "AVERAGE_POOL_2D": _make_pooling(layers.run_average_pool),
    "FULLY_CONNECTED": run_fully_connected,
    "BATCH_MATMUL": lambda a, b, adj_x=0, adj_y=0: (a.mT if adj_x else a) @ (b.mT if adj_y else b),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": run_sequence_lstm,
    "MEAN": _make_reduction("ReduceMean"),
    "SUM": _make_reduction("ReduceSum"),
    "REDUCE_MAX": _make_reduction("ReduceMax"),
    "REDUCE_MIN": _make_reduction("ReduceMin"),
    "REDUCE_PROD": _make_reduction("ReduceProd"),
    "ARG_MAX": run_arg_max,
    "SOFTMAX": lambda x, beta: (beta * x).softmax(-1),
    "GELU": lambda x, approximate=0: F.gelu(x, approximate="tanh" if approximate else "none"),
    "LEAKY_RELU": lambda x, alpha=0: F.leaky_relu(x, alpha),
    "RELU6": lambda x: x.clamp(0, 6),
    "RELU_N1_TO_1": lambda x: x.clamp(-1, 1),
    "RELU_0_TO_1": lambda x: x.clamp(0, 1),
    "RSQRT": torch.rsqrt,
    "SQUARE": torch.square,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b).square(),
    "FLOOR_DIV": torch.floor_divide,
    "NOT_EQUAL": torch.ne,
    "RFFT2D": run_real_fft,
    "REAL": torch.real,
    "IMAG": torch.imag,
    "STRIDED_SLICE": run_strided_slice,
    "SLICE": run_slice,
    "SPLIT": run_split,
    "SPLIT_V": run_split_by_sizes,
    "CONCATENATION": lambda *tensors, axis=0: shapes.run_concat(*tensors, axis=axis),
    "PACK": lambda *tensors, values_count, axis=0: torch.stack(tensors, axis),
    "UNPACK": lambda x, num, axis=0: x.unbind(axis),
    "SQUEEZE": lambda x, squeeze_dims=None: shapes.run_squeeze(x, squeeze_dims),
    "EXPAND_DIMS": run_expand_dims,
    "TRANSPOSE": run_transpose,
    "REVERSE_V2": run_reverse,
    "FILL": run_fill,
    "PAD": run_pad,
    "PADV2": run_pad,
    "MIRROR_PAD": run_mirror_pad,
    "SPACE_TO_BATCH_ND": run_space_to_batch,
    "BATCH_TO_SPACE_ND": run_batch_to_space,
}

OPERATORS = {f"tflite.{name}": function for name, function in BUILTIN_OPERATORS.items()}
