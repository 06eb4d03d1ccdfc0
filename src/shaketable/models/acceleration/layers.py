"""Layers with fixed weights and a hand-written gradient for their input. A chain of them is one autograd node.

Signals and images keep their usual shapes, in the channels-last memory format. A layer never modifies its input.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.acceleration.polyphase import (
    VECTOR_WIDTH,
    Polyphase,
    has_few_channels,
    merge_frames,
    split_frames,
)

aten = torch.ops.aten
Saved = tuple[Any, ...]
Pair = tuple[int, int]

MIN_ONEDNN_WEIGHTS = 2**16
"""From this size, a linear layer uses oneDNN on a CPU with AVX-512, which MKL uses on Intel's processors only."""
SMOOTHING_WIDTH: ContextVar[float] = ContextVar("smoothing_width", default=0.0)
"""Above 0, the derivative of a ReLU or a maximum is a ramp instead of a step, and values are unchanged. The width of
the ramp is this fraction of the RMS of the layer's input, per example. It is read in the forward pass."""


class Layer(Protocol):
    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        """Return the output, and what ``backward`` needs."""

    def backward(self, gradient: Tensor, *saved: Any) -> Tensor:
        """Return the gradient of the input, given that of the output."""


@dataclass
class Chain:
    layers: list[Layer]
    copies_output: bool = False
    """Whether the caller writes to the output, which a layer may have saved."""

    def __call__(self, x: Tensor) -> Tensor:
        if self.layers and x.requires_grad and torch.is_grad_enabled():
            output: Tensor = _ChainFunction.apply(x, self)
            return output
        for layer in self.layers:
            x = layer.forward(x)[0]
        return x

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        steps = []
        for layer in self.layers:
            x, saved = layer.forward(x)
            steps.append(saved)
        return x, tuple(steps)

    def backward(self, gradient: Tensor, *saved: Any) -> Tensor:
        for layer, values in zip(reversed(self.layers), reversed(saved), strict=True):
            gradient = layer.backward(gradient, *values)
        return gradient


class _ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, chain: Chain) -> Tensor:
        ctx.chain, (output, ctx.saved) = chain, chain.forward(x.detach())
        return output.clone() if chain.copies_output and any(ctx.saved) else output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.chain.backward(gradient, *ctx.saved), None


@dataclass
class BranchSum:
    """The sum of two chains on one input, as in a residual block."""

    first: Chain
    second: Chain

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        (first, first_saved), (second, second_saved) = self.first.forward(x), self.second.forward(x)
        return first + second, (first_saved, second_saved)

    def backward(self, gradient: Tensor, *saved: Any) -> Tensor:
        return self.first.backward(gradient, *saved[0]) + self.second.backward(gradient, *saved[1])


@dataclass
class LinearMap:
    """A layer whose gradient does not depend on its input."""

    function: Callable[[Tensor], Tensor]
    transpose: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        return self.function(x), ()

    def backward(self, gradient: Tensor, *saved: Any) -> Tensor:
        return self.transpose(gradient)


def build_linear(weight: Tensor, bias: Tensor | None) -> Layer:
    transposed = weight.T.contiguous()
    if weight.is_cpu and VECTOR_WIDTH > 8 and weight.numel() >= MIN_ONEDNN_WEIGHTS and weight.dtype == torch.float32:
        weight, transposed, bias = (
            weight.to_mkldnn(),
            transposed.to_mkldnn(),
            None if bias is None else bias.to_mkldnn(),
        )
        return LinearMap(
            lambda x: F.linear(x.to_mkldnn(), weight, bias).to_dense(),
            lambda gradient: F.linear(gradient.to_mkldnn(), transposed).to_dense(),
        )
    column_major = transposed.T  # in this layout, the product with a few rows is faster
    return LinearMap(lambda x: F.linear(x, column_major, bias), lambda gradient: gradient @ weight)


def build_scaling(shape: Sequence[int], scale: Tensor, shift: Tensor) -> Layer:
    """Return a scale and a shift per channel, for examples of ``shape``. At full size they vectorise better."""
    scale, shift = (part.expand(1, *shape[1:], -1).contiguous().movedim(-1, 1) for part in (scale, shift))
    return LinearMap(lambda x: torch.addcmul(shift, x, scale), scale.mul)


def build_convolution(
    shape: Sequence[int], weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> list[Layer]:
    """Return a 2-D convolution of examples shaped (channels, height, width)."""
    channels, height, width = shape
    if has_few_channels(channels) and (height, weight.shape[2], padding[0], *dilation, groups) == (1, 1, 0, 1, 1, 1):
        return _build_polyphase(Polyphase(width, weight[:, :, 0], bias, stride[1], padding[1]))
    return [_build_direct(shape, weight, bias, stride, padding, dilation, groups)]


def _build_polyphase(plan: Polyphase) -> list[Layer]:
    shape, padding = (plan.weight.shape[1], 1, plan.frame_count), (0, plan.frame_padding)
    return [
        LinearMap(
            lambda x: split_frames(x, plan.frame_size, plan.frame_count),
            lambda gradient: merge_frames(gradient, plan.frame_size, plan.length),
        ),
        _build_direct(shape, plan.weight, plan.bias, (1, 1), padding, (1, 1), 1),
        LinearMap(
            lambda x: merge_frames(x, plan.frame_outputs, plan.output_length),
            lambda gradient: split_frames(gradient, plan.frame_outputs, plan.output_frame_count),
        ),
    ]


def _build_direct(
    shape: Sequence[int], weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Layer:
    weight, options = weight.to(memory_format=torch.channels_last), (stride, padding, dilation)
    channels, size, kernel_size = shape[0], (shape[1], shape[2]), (weight.shape[2], weight.shape[3])

    def transpose_generally(gradient: Tensor) -> Tensor:
        x = gradient.new_empty(len(gradient), *size, channels).movedim(-1, 1)  # only its shape and format are read
        mask = True, False, False
        result: Tensor = aten.convolution_backward(gradient, x, weight, None, *options, False, (0, 0), groups, mask)[0]
        return result

    def transpose_by_columns(gradient: Tensor) -> Tensor:
        return F.fold(columns @ gradient.flatten(2), size, kernel_size, dilation, padding, stride)

    if groups > 1 or dilation != (1, 1) or not weight.is_cpu:
        transpose: Callable[[Tensor], Tensor] = transpose_generally
    elif has_few_channels(channels):
        transpose, columns = transpose_by_columns, weight.flatten(1).T.contiguous()
    else:
        transpose = _build_transposed_convolution(size, weight, stride, padding)
    return LinearMap(
        lambda x: torch.conv2d(x.to(memory_format=torch.channels_last), weight, bias, *options, groups), transpose
    )


def _build_transposed_convolution(
    size: Pair, weight: Tensor, stride: Pair, padding: Pair
) -> Callable[[Tensor], Tensor]:
    """Return the input gradient as a convolution with stride 1, which has a set of channels per phase of ``stride``.

    oneDNN's own gradient of a strided convolution takes up to four times as long.
    """
    rows, columns = map(_plan_transposed_axis, size, weight.shape[2:], stride, padding)
    phases = F.pad(weight, (*columns.kernel_padding, *rows.kernel_padding))
    phases = phases.unflatten(3, (-1, stride[1])).unflatten(2, (-1, stride[0])).flip(2, 4)
    phases = phases.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).to(memory_format=torch.channels_last)

    def apply_transpose(gradient: Tensor) -> Tensor:
        gradient = gradient.to(memory_format=torch.channels_last)
        result = torch.conv2d(gradient, phases, None, 1, (rows.padding, columns.padding))
        if stride != (1, 1):
            count, _, height, width = result.shape
            result = result.movedim(1, -1).reshape(count, height, width, stride[0], -1).transpose(2, 3)
            result = result.reshape(count, height * stride[0], width * stride[1], -1).movedim(-1, 1)
        return result if result.shape[2:] == size else result[:, :, rows.crop, columns.crop]

    return apply_transpose


class _TransposedAxis(NamedTuple):
    kernel_padding: Pair
    """It aligns both ends of the kernel with the frames, which have one sample per phase."""
    padding: int
    crop: slice


def _plan_transposed_axis(length: int, kernel_size: int, stride: int, padding: int) -> _TransposedAxis:
    before, shift = -padding % stride, math.ceil(padding / stride)
    tap_count = max(math.ceil((before + kernel_size) / stride), shift + 1)
    frame_count = (length + 2 * padding - kernel_size) // stride + tap_count - 2 * shift
    extra = max(0, math.ceil(length / stride) - frame_count)  # frames that the end needs, and the start gets too
    kernel_padding = before, tap_count * stride - kernel_size - before
    return _TransposedAxis(
        kernel_padding, tap_count - 1 - shift + extra, slice(extra * stride, extra * stride + length)
    )


ADD_HEIGHT = LinearMap(lambda x: x.unsqueeze(2), lambda gradient: gradient.squeeze(2))
REMOVE_HEIGHT = LinearMap(ADD_HEIGHT.transpose, ADD_HEIGHT.function)
"""The 1-D layers are 2-D layers between these two."""


@dataclass
class Activation:
    function: Callable[[Tensor], Tensor]
    compute_gradient: Callable[[Tensor, Tensor], Tensor]
    """From the gradient of the output, and the input."""

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        # oneDNN, which is faster, is chosen only for a tensor that is contiguous in its order of dimensions.
        return (self.function(x.movedim(1, -1)).movedim(-1, 1) if x.ndim > 2 else self.function(x)), (x,)

    def backward(self, gradient: Tensor, *saved: Any) -> Tensor:
        return self.compute_gradient(_match_format(gradient, saved[0]), saved[0])


@dataclass
class Relu:
    negative_slope: float = 0.0

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        y = F.leaky_relu(x, self.negative_slope) if self.negative_slope else x.relu()
        return y, (x, SMOOTHING_WIDTH.get())

    def backward(self, gradient: Tensor, *saved: Any) -> Tensor:
        x, width = saved
        gradient = _match_format(gradient, x)
        positive = _multiply_by_step(gradient, x, width, torch.empty_like(x))
        return positive.lerp_(gradient, self.negative_slope) if self.negative_slope else positive


@dataclass
class PairMaximum:
    """Max pooling along ``axis``, with a kernel size and a stride of 2, without an index tensor."""

    axis: int

    def forward(self, x: Tensor) -> tuple[Tensor, Saved]:
        first, second = self._split_pairs(x)
        return torch.maximum(first, second), (x, first, second, SMOOTHING_WIDTH.get())

    def backward(self, gradient: Tensor, *saved: Any) -> Tensor:
        x, first, second, width = saved
        result = torch.zeros_like(x) if x.shape[self.axis] % 2 else torch.empty_like(x)
        (to_first, to_second), gradient = self._split_pairs(result), _match_format(gradient, first)
        torch.sub(gradient, _multiply_by_step(gradient, second - first, width, to_second), out=to_first)
        return result

    def _split_pairs(self, x: Tensor) -> tuple[Tensor, ...]:
        length = x.shape[self.axis]
        even = x.narrow(self.axis, 0, length - 1) if length % 2 else x
        pairs: Tensor = even.unflatten(self.axis, (-1, 2))
        return pairs.unbind(self.axis + 1)


def _multiply_by_step(gradient: Tensor, x: Tensor, width: float, out: Tensor) -> Tensor:
    """Return ``gradient`` where ``x`` is positive, and zero elsewhere. See ``SMOOTHING_WIDTH`` for ``width``."""
    if not width:
        result: Tensor = aten.threshold_backward.grad_input(gradient, x, 0, grad_input=out)
        return result
    norm = torch.linalg.vector_norm(x, dim=list(range(1, x.ndim)), keepdim=True).clamp_min_(1e-30)
    ramp = x.mul(norm.reciprocal_().mul_(math.sqrt(x.numel() / len(x)) / width)).add_(0.5).clamp_(0, 1)
    return torch.mul(gradient, ramp, out=out)


def build_average_pooling(size: Pair, kernel_size: Pair) -> Layer:
    """Return the mean over blocks of ``kernel_size``, which tile images of ``size``."""
    (height, width), (rows, columns) = kernel_size, (size[0] // kernel_size[0], size[1] // kernel_size[1])

    def spread_gradient(gradient: Tensor) -> Tensor:
        blocks = gradient.movedim(1, -1).div(height * width)[:, :, None, :, None]
        return blocks.expand(-1, rows, height, columns, width, -1).reshape(len(gradient), *size, -1).movedim(-1, 1)

    return LinearMap(lambda x: F.avg_pool2d(x, kernel_size), spread_gradient)


def _match_format(gradient: Tensor, like: Tensor) -> Tensor:
    """Return ``gradient`` with channels innermost if ``like`` has them so. Mixed formats do not vectorise."""
    if like.ndim > 2 and like.stride(1) == 1 != gradient.stride(1):
        return gradient.movedim(1, -1).contiguous().movedim(-1, 1)
    return gradient
