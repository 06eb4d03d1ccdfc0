"""Rewrites a traced graph for speed: it folds batch norms into weights, and replaces runs of calls by chains of layers.

A builder has the signature of the torch function that it replaces, with the traced input first. It returns None for
arguments that it does not support. The call then stays as it is, or uses a rule of ``kernels``.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.acceleration import fourier, kernels, layers
from shaketable.models.acceleration.graph import Node, map_nodes
from shaketable.models.acceleration.kernels import Size
from shaketable.models.acceleration.layers import Layer, Pair
from shaketable.models.acceleration.recurrent import RecurrentStack

Layers = list[Layer] | None

WEIGHTED_FUNCTIONS = torch.conv1d, torch.conv2d, F.linear
ADDITIONS = torch.add, Tensor.add, Tensor.add_
RESHAPING_FUNCTIONS = torch.flatten, torch.reshape, Tensor.flatten, Tensor.reshape, Tensor.view, Tensor.to


def optimize_graph(nodes: Sequence[Node]) -> list[Node]:
    """Return nodes that compute the same outputs and input gradient, up to rounding. It modifies ``nodes``."""
    for node in nodes:
        _simplify_reshape(node)
    return _merge_nodes(_merge_nodes(nodes, _fold_batch_norm), _join_chains, _replace_function)


def _merge_nodes(
    nodes: Sequence[Node],
    merge: Callable[[Node, Node], bool],
    rewrite: Callable[[Node, Counter[Node]], None] = lambda *_: None,
) -> list[Node]:
    """Rewrite each node, and remove it if ``merge`` absorbs it into its only input, of which it is the only user.

    ``rewrite`` keeps the user counts current, and marks a node that it has absorbed with a count of -1.
    """
    user_counts = Counter(source for node in nodes for source in node.inputs)
    replacements, result = dict[Node, Node](), []
    for node in nodes:
        node.args, node.kwargs = map_nodes((node.args, node.kwargs), lambda source: replacements.get(source, source))
        rewrite(node, user_counts)
        if _is_unary(node) and user_counts[source := node.args[0]] == 1 and merge(source, node):
            source.value, source.growth, source.is_modified = node.value, node.growth, node.is_modified
            replacements[node], user_counts[source] = source, user_counts[node]
        else:
            result.append(node)
    return [node for node in result if user_counts[node] >= 0]


def _is_unary(node: Node) -> bool:
    """Return whether the first argument is a tensor with examples along its first axis, and the only variable."""
    inputs = node.inputs
    if len(inputs) != 1 or not node.args or node.args[0] is not inputs[0] or inputs[0].growth is None:
        return False
    return len(inputs[0].growth) > 1 and not any(inputs[0].growth[1:])


def _simplify_reshape(node: Node) -> None:
    """Replace a call that only reshapes or copies each example, where no write can show whether it shares memory."""
    source = node.args[0] if node.function in RESHAPING_FUNCTIONS and node.args else None
    if not isinstance(source, Node) or node.is_modified or source.is_modified or not (source.growth and node.growth):
        return
    before, after = source.value, node.value
    is_per_example = before.shape[:1] == after.shape[:1] and not any((*source.growth[1:], *node.growth[1:]))
    if is_per_example and (before.dtype, before.device) == (after.dtype, after.device):
        node.function, node.args, node.kwargs = _reshape_examples, (source, after.shape[1:]), {}


def _reshape_examples(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(len(x), *shape)


def _build_reshape(x: Tensor, shape: Sequence[int]) -> Layers:
    functions = (partial(_reshape_examples, shape=size) for size in (shape, x.shape[1:]))
    return [] if x.shape[1:] == shape else [layers.LinearMap(*functions)]


def _fold_batch_norm(source: Node, node: Node) -> bool:
    if node.function is not F.batch_norm or source.function not in WEIGHTED_FUNCTIONS or len(source.args) < 2:
        return False
    x, weight, *options = source.args
    if not _is_unary(source) or source.value.ndim != weight.ndim:
        return False
    if not (scaling := _get_scaling(*node.args[1:], **node.kwargs)):
        return False
    (scale, shift), bias = scaling, options[0] if options else source.kwargs.pop("bias", None)
    weight = weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    source.args = x, weight, shift if bias is None else shift + scale * bias, *options[1:]
    return True


def _replace_function(node: Node, user_counts: Counter[Node]) -> None:
    function, builder = node.function, BUILDERS.get(node.function)
    built = builder(node.args[0].value, *node.args[1:], **node.kwargs) if builder and _is_unary(node) else None
    if built is not None:
        source = node.args[0]
        # Other calls may read the tensor that an in-place call writes, unless it is the new output of a chain.
        is_private = isinstance(source.function, layers.Chain) and user_counts[source] == 1
        if node.value is not source.value or is_private:
            node.function, node.args, node.kwargs = layers.Chain(built, node.is_modified), (source,), {}
    elif function in ADDITIONS:
        _replace_addition(node, user_counts)
    elif function in (torch.gru, torch.lstm) and (stack := _build_recurrent(node)):
        node.function, node.args = stack, node.args[:2]
    elif function in kernels.KERNEL_RULES:
        node.function = partial(kernels.apply_rule, function)


def _replace_addition(node: Node, user_counts: Counter[Node]) -> None:
    """Replace the sum of two chains on one input, either of which may be that input itself."""
    if node.kwargs or len(node.args) != 2 or not all(isinstance(term, Node) and term.growth for term in node.args):
        return
    first, second = node.args
    chains = [term for term in node.args if isinstance(term.function, layers.Chain) and user_counts[term] == 1]
    sources = {term.args[0] if term in chains else term for term in node.args}
    is_alike = (first.value.shape, first.value.dtype) == (second.value.shape, second.value.dtype)
    if len(sources) > 1 or not is_alike or (source := sources.pop()).is_modified or not chains:
        return
    branches = [term.function if term in chains else layers.Chain([]) for term in node.args]
    node.function, node.args = layers.Chain([layers.BranchSum(*branches)], node.is_modified), (source,)
    user_counts.subtract([source, *chains, *chains])


def _join_chains(source: Node, node: Node) -> bool:
    if not (isinstance(source.function, layers.Chain) and isinstance(node.function, layers.Chain)):
        return False
    joined = source.function.layers
    for layer in node.function.layers:
        if not joined:
            joined.append(layer)
        elif layer is layers.ADD_HEIGHT and joined[-1] is layers.REMOVE_HEIGHT:
            joined.pop()
        elif isinstance(layer, layers.PairMaximum) and _is_monotonic_relu(joined[-1]):
            joined.insert(-1, layer)  # they commute, and in this order the ReLU has fewer elements
        elif isinstance(layer, layers.Relu | layers.Activation) and joined[-1] is layers.REMOVE_HEIGHT:
            joined.insert(-1, layer)
        else:
            joined.append(layer)
    source.function.copies_output = node.function.copies_output
    return True


def _is_monotonic_relu(layer: Layer) -> bool:
    return isinstance(layer, layers.Relu) and layer.negative_slope >= 0


def _get_scaling(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor] | None:
    """Return the scale and the shift of a batch norm, or None if it uses the statistics of the batch."""
    if training or running_mean is None or running_var is None:
        return None
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - scale * running_mean


def _build_batch_norm(x: Tensor, *args: Any, **kwargs: Any) -> Layers:
    scaling = _get_scaling(*args, **kwargs)
    return [layers.build_scaling(x.shape[1:], *scaling)] if scaling else None


def _build_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layers:
    return [layers.build_linear(weight, bias)] if weight.ndim == 2 else None


def _get_pair(size: Size, x: Tensor, height: int) -> Pair:
    """Return ``size`` for both axes of an image. A signal is an image, with ``height`` as its first value."""
    first, *others = [size] if isinstance(size, int) else size
    return (height, first) if x.ndim == 3 else (first, others[0] if others else first)


def _get_image_size(x: Tensor) -> Pair:
    return _get_pair(x.shape[2:], x, 1)


def _wrap_signal(x: Tensor, image_layers: list[Layer]) -> list[Layer]:
    return [layers.ADD_HEIGHT, *image_layers, layers.REMOVE_HEIGHT] if x.ndim == 3 else image_layers


def _build_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Layers:
    if x.ndim != weight.ndim or x.is_complex():
        return None
    weight, dilation = weight.unsqueeze(2) if x.ndim == 3 else weight, _get_pair(dilation, x, 1)
    if isinstance(padding, str):
        totals = [(padding == "same") * dilation[axis] * (weight.shape[2 + axis] - 1) for axis in (0, 1)]
        if totals[0] % 2 or totals[1] % 2:
            return None
        padding = [total // 2 for total in totals[4 - x.ndim :]]
    options = _get_pair(stride, x, 1), _get_pair(padding, x, 0), dilation, groups
    return _wrap_signal(x, layers.build_convolution((x.shape[1], *_get_image_size(x)), weight, bias, *options))


def _get_block_size(x: Tensor, kernel_size: Size, stride: Size | None, padding: Size) -> Pair | None:
    """Return the kernel size of a pooling whose windows are adjacent and unpadded, and otherwise None."""
    size = _get_pair(kernel_size, x, 1)
    return size if size == _get_pair(stride or kernel_size, x, 1) and _get_pair(padding, x, 0) == (0, 0) else None


def _build_max_pooling(
    ndim: int,
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Layers:
    if x.ndim != ndim or ceil_mode or return_indices or _get_pair(dilation, x, 1) != (1, 1):
        return None
    if (
        not (size := _get_block_size(x, kernel_size, stride, padding))
        or not set(size) <= {1, 2, 4, 8}
        or size == (1, 1)
    ):
        return None
    axes = [2 + axis for axis in (0, 1) for _ in range(size[axis].bit_length() - 1)]
    return _wrap_signal(x, [layers.PairMaximum(axis) for axis in axes])


def _build_average_pooling(
    ndim: int, x: Tensor, kernel_size: Size, stride: Size | None = None, padding: Size = 0, *args: Any, **kwargs: Any
) -> Layers:
    has_divisor = (args[2] if len(args) > 2 else kwargs.get("divisor_override")) is not None
    if x.ndim != ndim or has_divisor or not (size := _get_block_size(x, kernel_size, stride, padding)):
        return None
    height, width = _get_image_size(x)
    if height % size[0] or width % size[1]:
        return None
    return _wrap_signal(x, [layers.build_average_pooling((height, width), size)])


def _build_adaptive_pooling(ndim: int, x: Tensor, output_size: Any) -> Layers:
    sizes = [output_size] * (ndim - 2) if isinstance(output_size, int) else output_size
    if x.ndim != ndim or any(size is None or length % size for length, size in zip(x.shape[2:], sizes, strict=True)):
        return None
    return _build_average_pooling(ndim, x, [length // size for length, size in zip(x.shape[2:], sizes, strict=True)])


def _build_relu(x: Tensor, inplace: bool = False) -> Layers:
    return [layers.Relu()]


def _build_gelu(x: Tensor, approximate: str = "none") -> Layers:
    functions = F.gelu, torch.ops.aten.gelu_backward.default
    return [layers.Activation(*(partial(function, approximate=approximate) for function in functions))]


def _build_silu(x: Tensor, inplace: bool = False) -> Layers:
    return [layers.Activation(F.silu, torch.ops.aten.silu_backward.default)]


def _build_leaky_relu(x: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Layers:
    return [layers.Relu(negative_slope)]


def _build_hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Layers:
    """Return the layers of ``nn.ReLU6`` and its like, whose lower limit is a ReLU."""
    compute_gradient = partial(torch.ops.aten.hardtanh_backward.default, min_val=-1.0, max_val=max_val)
    clipping = layers.Activation(partial(torch.clamp_max, max=max_val), compute_gradient)
    return [layers.Relu(), clipping] if min_val == 0 else None


def _build_magnitude(x: Tensor) -> Layers:
    return [fourier.Magnitude()] if x.is_complex() else [layers.Relu(negative_slope=-1)]


def _build_stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Layers:
    window = x.new_ones(win_length or n_fft) if window is None else window
    is_real = not (x.is_complex() or window.is_complex())
    if not (is_real and return_complex) or onesided is False or align_to_window or (center and pad_mode != "reflect"):
        return None
    excess, pad = n_fft - len(window), center * (n_fft // 2)
    window = F.pad(window, (excess // 2, excess - excess // 2)) / (n_fft**0.5 if normalized else 1)
    framing = fourier.build_framing(x.shape[1] + 2 * pad, n_fft, hop_length or n_fft // 4)
    reflection = [fourier.build_reflection(pad)] if pad else []
    return [*reflection, framing, fourier.build_rfft(window.to(x)), fourier.TRANSPOSE]


def _build_rfft(x: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Layers:
    length = x.shape[-1]
    if n not in (None, length) or dim not in (-1, x.ndim - 1) or not x.is_floating_point():
        return None
    return [
        fourier.build_rfft(x.new_full((length,), {"ortho": length**-0.5, "forward": 1 / length}.get(norm or "", 1)))
    ]


def _build_recurrent(node: Node) -> RecurrentStack | None:
    """The call's arguments are those of ``torch.gru`` and ``torch.lstm`` on a tensor, as the modules pass them."""
    if len(node.args) != 9 or not isinstance(node.args[3], bool):  # a packed sequence has its batch sizes second
        return None
    x, _, parameters, has_biases, layer_count, dropout, is_training, is_bidirectional, is_batch_first = node.args
    states = [source for source in node.inputs if source is not x]
    is_plain = len(parameters) == layer_count * (1 + is_bidirectional) * (4 if has_biases else 2)
    is_fixed = all(isinstance(parameter, Tensor) for parameter in parameters) and not (dropout and is_training)
    if not (is_plain and is_fixed) or any(state.value.requires_grad for state in states):
        return None
    return RecurrentStack(parameters, layer_count, is_bidirectional, is_batch_first)


BUILDERS: dict[Callable[..., Any], Callable[..., Layers]] = {
    _reshape_examples: _build_reshape,
    torch.conv1d: _build_convolution,
    torch.conv2d: _build_convolution,
    F.linear: _build_linear,
    F.batch_norm: _build_batch_norm,
    F.max_pool1d: partial(_build_max_pooling, 3),
    F.max_pool2d: partial(_build_max_pooling, 4),
    F.avg_pool1d: partial(_build_average_pooling, 3),
    F.avg_pool2d: partial(_build_average_pooling, 4),
    F.adaptive_avg_pool1d: partial(_build_adaptive_pooling, 3),
    F.adaptive_avg_pool2d: partial(_build_adaptive_pooling, 4),
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _build_relu),
    F.gelu: _build_gelu,
    F.silu: _build_silu,
    F.leaky_relu: _build_leaky_relu,
    F.hardtanh: _build_hardtanh,
    F.relu6: lambda x, inplace=False: _build_hardtanh(x, 0, 6),
    **dict.fromkeys((torch.abs, Tensor.abs), _build_magnitude),
    torch.stft: _build_stft,
    torch.fft.rfft: _build_rfft,
}
