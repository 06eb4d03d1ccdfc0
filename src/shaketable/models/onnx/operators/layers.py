"""Layers with weights or windows: dense, convolutional, pooling, normalisation, attention and recurrent layers.

They call ``torch.nn.functional`` as torch's modules do, so the fast kernels and batch-norm folding apply.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Sizes = Sequence[int] | None


def run_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    a, weight = a.T if trans_a else a, b if trans_b else b.T
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return F.linear(a, weight, c)
    product = alpha * F.linear(a, weight)
    return product if c is None else product + beta * c


class KernelGeometry:
    """The size, strides, dilations and padding of a convolution or pooling kernel on ``x``."""

    def __init__(
        self,
        x: Tensor,
        kernel_shape: Sequence[int],
        strides: Sizes = None,
        dilations: Sizes = None,
        pads: Sizes = None,
        auto_pad: str = "NOTSET",
    ) -> None:
        self.rank = rank = x.ndim - 2
        self.size, self.strides, self.dilations = kernel_shape, strides or [1] * rank, dilations or [1] * rank
        self.before, self.after = (pads[:rank], pads[rank:]) if pads else ([0] * rank, [0] * rank)
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], self.size, self.strides, self.dilations, strict=True)
            totals = [(size - 1) * dilation + 1 - (n % stride or stride) for n, size, stride, dilation in axes]
            self.split_padding(totals, auto_pad)

    def split_padding(self, totals: Sequence[int], auto_pad: str) -> None:
        """Divide the total padding of every axis between its start and its end. A negative total counts as zero."""
        totals = [max(0, total) for total in totals]
        smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
        self.before, self.after = (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)

    @property
    def torch_padding(self) -> list[int]:
        """The padding in the order of ``F.pad``."""
        return [end for pair in zip(self.before[::-1], self.after[::-1], strict=True) for end in pair]

    @property
    def is_padding_native(self) -> bool:
        """Whether the ``padding`` argument of every torch function can express this padding."""
        is_small = all(2 * pad <= size for pad, size in zip(self.before, self.size, strict=True))
        return is_small and self.before == self.after

    def apply_padding(self, x: Tensor, value: float) -> tuple[Tensor, Sequence[int]]:
        """Return ``x``, padded with ``value`` if necessary, and the ``padding`` argument for the torch function."""
        if self.is_padding_native:
            return x, self.before
        return F.pad(x, self.torch_padding, value=value), [0] * self.rank

    def get_function(self, name: str) -> Callable[..., Tensor]:
        function: Callable[..., Tensor] = getattr(F, f"{name}{self.rank}d")
        return function


def run_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Sizes = None, **options: Any
) -> Tensor:
    kernel = KernelGeometry(x, weight.shape[2:], **options)
    x, padding = kernel.apply_padding(x, 0)
    return kernel.get_function("conv")(x, weight, bias, kernel.strides, padding, kernel.dilations, group)


def run_conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    auto_pad: str = "NOTSET",
    **options: Any,
) -> Tensor:
    kernel = KernelGeometry(x, weight.shape[2:], **options)
    convolve = kernel.get_function("conv_transpose")
    output = convolve(x, weight, None, kernel.strides, 0, output_padding or 0, group, kernel.dilations)
    if output_shape or auto_pad.startswith("SAME"):
        shape = output_shape or [length * stride for length, stride in zip(x.shape[2:], kernel.strides, strict=True)]
        totals = [n - target for n, target in zip(output.shape[2:], shape, strict=True)]
        kernel.split_padding(totals, auto_pad)
        kernel.after = [total - before for total, before in zip(totals, kernel.before, strict=True)]  # may extend it
    output = F.pad(output, [-end for end in kernel.torch_padding])
    return output if bias is None else output + bias.reshape(-1, *[1] * kernel.rank)


def run_max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **options: Any) -> Tensor:
    kernel = KernelGeometry(x, **options)
    x, padding = kernel.apply_padding(x, -torch.inf)
    return kernel.get_function("max_pool")(x, kernel.size, kernel.strides, padding, kernel.dilations, bool(ceil_mode))


def run_average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any) -> Tensor:
    kernel = KernelGeometry(x, **options)
    if max(kernel.dilations) > 1:
        raise NotImplementedError("it is dilated")

    def pool_values(values: Tensor) -> Tensor:
        values, padding = kernel.apply_padding(values, 0)
        pool = kernel.get_function("avg_pool")
        return pool(values, kernel.size, kernel.strides, padding, bool(ceil_mode), bool(count_include_pad))

    if kernel.is_padding_native or count_include_pad:
        return pool_values(x)
    return pool_values(x) / pool_values(x.new_ones(1, 1, *x.shape[2:]))


def run_batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise NotImplementedError("it was exported in training mode")
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def run_layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    return F.layer_norm(x, shape, scale.expand(shape), None if bias is None else bias.expand(shape), epsilon)


def run_dropout(x: Tensor, ratio: float | None = None, training_mode: bool = False, *, seed: int = 0) -> Tensor:
    if training_mode:
        raise NotImplementedError("it was exported in training mode")
    return x


def run_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    if softcap:
        raise NotImplementedError("softcap is set")
    if is_packed := query.ndim == 3:
        heads = (query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads)
        query, key, value = (tensor.unflatten(2, (count, -1)).transpose(1, 2) for tensor, count in heads)
    result = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return result.transpose(1, 2).flatten(2) if is_packed else result


class RecurrentCell(NamedTuple):
    gate_order: tuple[int, ...]
    """For each gate in torch's order, its index in ONNX's order."""
    state_count: int
    kernels: dict[tuple[str, ...], Callable[..., tuple[Tensor, ...]]]
    """By the activations that they compute. The first is the default."""


def _run_reset_first_gru(x: Tensor, state: Tensor, weights: Sequence[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    """ONNX's default GRU resets the state before the recurrent weights, and torch's after them."""
    weight, recurrence, bias, recurrent_bias = weights
    sizes, outputs = [2 * state.shape[2], state.shape[2]], []
    gate_weight, candidate_weight = recurrence.split(sizes)
    for step in F.linear(x, weight, bias + recurrent_bias).split(1):
        gate_inputs, candidate = step.split(sizes, 2)
        reset, update = (gate_inputs + F.linear(state, gate_weight)).sigmoid().chunk(2, 2)
        state = torch.lerp((candidate + F.linear(reset * state, candidate_weight)).tanh(), state, update)
        outputs.append(state)
    return torch.cat(outputs), state


LSTM = RecurrentCell((0, 2, 3, 1), 2, {("sigmoid", "tanh", "tanh"): torch.lstm})
GRU = RecurrentCell((1, 0, 2), 1, {("sigmoid", "tanh"): torch.gru})
RESET_FIRST_GRU = GRU._replace(kernels={("sigmoid", "tanh"): _run_reset_first_gru})
RNN = RecurrentCell((0,), 1, {("tanh",): torch.rnn_tanh, ("relu",): torch.rnn_relu})


def run_recurrent(
    cell: RecurrentCell,
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Sequence[int] | None = None,
    *initial: Tensor | None,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[str] = (),
    layout: int = 0,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    """Run torch's fused kernel on ``x`` (time, batch, features). Axis 0 of weights and states is the direction."""
    if layout or input_forget or len(initial) > cell.state_count or set(lengths or ()) - {len(x)}:
        raise NotImplementedError("it has peepholes, coupled gates, the batch first, or sequences of several lengths")
    default = next(iter(cell.kernels))
    if (kernel := cell.kernels.get(tuple(name.lower() for name in activations[: len(default)]) or default)) is None:
        raise NotImplementedError(f"its activations are {', '.join(activations)}")
    bias = weight.new_zeros(len(weight), 2 * weight.shape[1]) if bias is None else bias
    states = [_make_initial_state(h, x, len(weight), hidden_size) for h in (*initial, None, None)[: cell.state_count]]

    def run_direction(index: int) -> tuple[Tensor, ...]:
        is_reversed = direction == "reverse" or index == 1
        parts = (weight[index], recurrence[index], *bias[index].chunk(2))
        weights = [torch.cat([part.split(hidden_size)[gate] for gate in cell.gate_order]) for part in parts]
        initial_states = [state[index : index + 1] for state in states]
        # With biases, one layer, no dropout, and in training mode, without which cuDNN gives no gradient.
        options = (True, 1, 0.0, True, False, False)
        hidden = initial_states if cell.state_count > 1 else initial_states[0]
        outputs, *final_states = kernel(x.flip(0) if is_reversed else x, hidden, weights, *options)
        return outputs.flip(0) if is_reversed else outputs, *final_states

    outputs, *final_states = zip(*map(run_direction, range(len(weight))), strict=True)
    return torch.stack(outputs, 1), *map(torch.cat, final_states)


def _make_initial_state(state: Tensor | None, x: Tensor, direction_count: int, size: int) -> Tensor:
    """Return zeros, or ``state``, repeated if it was exported for another batch size."""
    if state is None:
        return x.new_zeros(direction_count, x.shape[1], size)
    return state if state.shape[1] == x.shape[1] else state[:, :1].repeat(1, x.shape[1], 1)


def run_gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Sequence[int] | None = None,
    initial: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    cell = GRU if linear_before_reset else RESET_FIRST_GRU
    return run_recurrent(cell, x, weight, recurrence, bias, lengths, initial, **attributes)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Gemm": run_gemm,
    "Conv": run_conv,
    "ConvTranspose": run_conv_transpose,
    "MaxPool": run_max_pool,
    "AveragePool": run_average_pool,
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "BatchNormalization": run_batch_norm,
    "LayerNormalization": run_layer_norm,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.group_norm(x, x.shape[1], scale, bias, epsilon),
    "GroupNormalization": lambda x, scale, bias, num_groups, epsilon=1e-5, stash_type=1: F.group_norm(
        x, num_groups, scale, bias, epsilon
    ),
    "RMSNormalization": lambda x, scale, axis=-1, epsilon=1e-5, stash_type=1: (
        scale * F.rms_norm(x, x.shape[axis:], eps=epsilon)
    ),
    "LpNormalization": lambda x, axis=-1, p=2: F.normalize(x, p, axis, torch.finfo(x.dtype).tiny),
    "Dropout": run_dropout,
    "Attention": run_attention,
    "LSTM": partial(run_recurrent, LSTM),
    "GRU": run_gru,
    "RNN": partial(run_recurrent, RNN),
}
