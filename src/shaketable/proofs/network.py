"""The normal form on which bounds are computed: each layer applies one activation to an affine map of earlier layers.

``lower_model`` builds it from a trace, by composing all affine operators between one activation and the next.
Each operator contributes its sparse Jacobian, from its flattened input to its flattened output.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, eye_array, kron
from torch import Tensor

from shaketable.proofs.input_region import NormMap, apply_zscore
from shaketable.proofs.relaxation import Activation, Relu, Tanh
from shaketable.proofs.traced_model import MAX_LAYER_SIZE, TracedModel, translate_tracing_errors
from shaketable.proofs.tracing import Node, UnsupportedModelError

SparseMatrix = Any
WindowIndices = NDArray[np.int64]
"""(outputs, taps): the indices of the inputs that each output reads, with −1 for padding."""

INPUT = -1
"""The index of the network's input as a source. Every other source is the index of a layer."""
MAX_NONZEROS = 2**24
SPARSE_COST, POINTWISE_COST = 8, 50
"""The costs of a sparse multiplication and of processing one neuron, in dense multiplications."""


class WeightMatrix:
    """Stored twice: in float64 on the CPU, and for speed with the dtype and device of ``prototype``."""

    def __init__(self, entries: SparseMatrix, prototype: Tensor) -> None:
        self.cost: int = min(entries.nnz * SPARSE_COST, entries.shape[0] * entries.shape[1])
        self.exact = entries if self.cost == entries.nnz * SPARSE_COST else entries.toarray()
        self.prototype = prototype
        self._transposed, self._magnitudes = self._to_tensor(self.exact.T), self._to_tensor(abs(self.exact))

    def propagate_values(self, values: Tensor) -> Tensor:
        return torch.from_numpy(self.exact @ values.numpy().T).T

    def propagate_weights(self, weights: Tensor) -> Tensor:
        """Return the weights on the inputs that are equivalent to ``weights`` on the outputs."""
        flat = weights.flatten(0, -2)
        product: Tensor = (self._transposed @ flat.T).T if self._transposed.is_sparse_csr else flat @ self._transposed.T
        return product.reshape(*weights.shape[:-1], -1)

    def propagate_radii(self, radii: Tensor) -> Tensor:
        """Return the maximum absolute deviation of every output, from that of every input."""
        return (self._magnitudes @ radii.T).T

    def select_rows(self, indices: Tensor) -> Tensor:
        return convert_to_dense(self.exact[indices.cpu().numpy()]).to(self.prototype)

    def _to_tensor(self, entries: SparseMatrix) -> Tensor:
        if isinstance(entries, np.ndarray):
            return torch.from_numpy(entries).to(self.prototype)
        csr: SparseMatrix = csr_array(entries).sorted_indices()
        with warnings.catch_warnings(action="ignore"):  # torch warns that the CSR layout is in beta
            return torch.sparse_csr_tensor(csr.indptr, csr.indices, csr.data, csr.shape).to(self.prototype)


class AffineMap(NamedTuple):
    matrices: dict[int, WeightMatrix]
    """By source."""
    bias: Tensor

    def __call__(self, values: dict[int, Tensor]) -> Tensor:
        bias = self.bias.expand(len(values[INPUT]), -1)
        return sum((matrix.propagate_values(values[source]) for source, matrix in self.matrices.items()), bias)


@dataclass(frozen=True)
class Network:
    zscore: NormMap | None
    """Of the z-score that precedes the first layer, if there is one."""
    affine_maps: list[AffineMap]
    """One for every activation, and a last one for the logits."""
    activations: list[Activation]
    prototype: Tensor
    """An empty tensor with the model's dtype and device."""

    def compute_preactivations(self, x: Tensor) -> list[Tensor]:
        """Return the output of every affine map, in float64. The last is the logits."""
        values, outputs = {INPUT: apply_zscore(self.zscore, x.cpu().double()).flatten(1)}, []
        for layer, activation in enumerate(self.activations):
            outputs.append(self.affine_maps[layer](values))
            values[layer] = activation(outputs[-1])
        return [output.to(self.prototype.device) for output in (*outputs, self.affine_maps[-1](values))]

    @property
    def max_width(self) -> int:
        """The largest element count of the input or of any layer."""
        matrices = (matrix for affine in self.affine_maps for matrix in affine.matrices.values())
        return max((max(matrix.exact.shape) for matrix in matrices), default=1)

    def estimate_cost(self, layer: int | None = None) -> int:
        """Return the dense multiplications of a backward pass from one neuron of ``layer``, or from the logits."""
        matrices = (matrix for affine in self.affine_maps[:layer] for matrix in affine.matrices.values())
        neuron_count = self.max_width + sum(len(affine.bias) for affine in self.affine_maps[:layer])
        return sum(matrix.cost for matrix in matrices) + POINTWISE_COST * neuron_count


class AffineForm(NamedTuple):
    """A flattened tensor as an affine function of the sources."""

    matrices: dict[int, SparseMatrix]
    bias: Tensor

    @staticmethod
    def from_source(source: int, size: int) -> "AffineForm":
        return AffineForm({source: eye_array(size, format="csr")}, torch.zeros(size, dtype=torch.float64))

    def apply_matrix(self, outer: SparseMatrix) -> "AffineForm":
        matrices = {source: outer @ inner for source, inner in self.matrices.items()}
        return AffineForm(matrices, torch.from_numpy(outer @ self.bias.numpy()))

    def scale_by(self, factor: float) -> "AffineForm":
        return AffineForm({source: matrix * factor for source, matrix in self.matrices.items()}, self.bias * factor)

    def add_form(self, other: "AffineForm") -> "AffineForm":
        sums = {key: self.matrices[key] + other.matrices[key] for key in self.matrices.keys() & other.matrices}
        return AffineForm(self.matrices | other.matrices | sums, self.bias + other.bias)


def lower_model(traced: TracedModel) -> Network:
    """Return the network that makes the same predictions as the model, or raise ``UnsupportedModelError``."""
    builder, prototype = _NetworkBuilder(traced), traced.prototype
    scores = builder.lower_logits()
    affine_maps = [
        AffineMap({source: WeightMatrix(matrix, prototype) for source, matrix in matrices.items() if matrix.nnz}, bias)
        for matrices, bias in (*builder.preactivations, scores)
    ]
    return Network(traced.zscore, affine_maps, builder.activations, prototype)


class FormBuilder(ABC):
    """Expresses every node as an ``AffineForm``. A subclass makes a new source for each non-linear operator."""

    dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.float32, torch.float64)

    def __init__(self, traced: TracedModel) -> None:
        self.traced, self.nonzero_count = traced, 0
        self.forms = {traced.input_node: AffineForm.from_source(INPUT, traced.input_node.size)}

    def lower_logits(self) -> AffineForm:
        """Lower all nodes, and return one logit for each class."""
        for node in self.traced.nodes:
            if node.op == "input":
                raise UnsupportedModelError("the model reads the signal both with and without its z-score")
            if node.size > MAX_LAYER_SIZE:
                raise UnsupportedModelError(f"{node.layer} is too large for bounds, with {node.size:,} values")
            with translate_tracing_errors():
                self.forms[node] = self._lower_node(node)
            if node.dtype not in self.dtypes:
                raise node.make_error(f"the dtype {node.dtype}")
        logits = self.forms[self.traced.logits]
        return logits.apply_matrix(csr_array([[0.0], [1.0]])) if len(logits.bias) == 1 else logits

    @abstractmethod
    def _lower_node(self, node: Node) -> AffineForm: ...

    def _lower_affine(self, node: Node) -> AffineForm:
        if node not in self.traced.affine_cache:
            jacobians = {source: JACOBIAN_BUILDERS[node.op](node, source) for source in node.inputs}
            bias = node.run_operator(lambda n: torch.zeros(n.shape, dtype=torch.float64)).flatten()
            self.traced.affine_cache[node] = jacobians, bias
        jacobians, bias = self.traced.affine_cache[node]
        form = AffineForm({}, bias)
        for source, outer in jacobians.items():
            for inner in self.forms[source].matrices.values():
                _check_nonzero_count(min(np.diff(inner.indptr)[outer.indices].sum(), node.size * inner.shape[1]), node)
            form = form.add_form(self.forms[source].apply_matrix(outer))
        return form

    def _broadcast_operand(self, operand: Any, node: Node) -> AffineForm:
        if not isinstance(operand, Node):
            return AffineForm({}, torch.as_tensor(operand, dtype=torch.float64).expand(node.shape).flatten())
        return self._gather_elements(
            operand, np.broadcast_to(np.arange(operand.size).reshape(operand.shape), node.shape)
        )

    def _gather_elements(self, source: Node, indices: WindowIndices) -> AffineForm:
        return self.forms[source].apply_matrix(_build_gather_matrix(indices.reshape(-1, 1), 1, source))

    def _gather_pool_windows(self, node: Node) -> AffineForm:
        """Return the elements of one window after another. Padding duplicates a real element."""
        indices = compute_pool_indices(node)
        return self._gather_elements(node["self"], np.where(indices < 0, indices.max(1, keepdims=True), indices))

    def _count_connections(self, x: AffineForm, node: Node) -> None:
        self.nonzero_count += sum(matrix.nnz for matrix in x.matrices.values())
        _check_nonzero_count(self.nonzero_count, node)


class _NetworkBuilder(FormBuilder):
    def __init__(self, traced: TracedModel) -> None:
        super().__init__(traced)
        self.preactivations: list[AffineForm] = []
        self.activations: list[Activation] = []

    def _lower_node(self, node: Node) -> AffineForm:
        if node.op in JACOBIAN_BUILDERS:
            return self._lower_affine(node)
        x = self.forms[node.inputs[0]]
        match node.op:
            case "reshape":
                return x
            case "relu":
                return self._add_layer(Relu(), x, node)
            case "leaky_relu" if 0 <= node["negative_slope"] <= 1:
                return self._add_layer(Relu(node["negative_slope"]), x, node)
            case "abs":
                return self._lower_maximum(x, x.scale_by(-1), node)
            case "tanh":
                return self._add_layer(Tanh(), x, node)
            case "sigmoid":
                tanh = self._add_layer(Tanh(), x.scale_by(0.5), node)
                return tanh.add_form(self._broadcast_operand(1, node)).scale_by(0.5)
            case "maximum":
                left, right = (self._broadcast_operand(node[name], node) for name in ("self", "other"))
                return self._lower_maximum(left, right, node)
            case "clamp" | "clamp_min" | "clamp_max" | "hardtanh":
                x = self._broadcast_operand(node["self"], node)
                for name, sign in {"min": 1, "min_val": 1, "max": -1, "max_val": -1}.items():
                    if node[name] is not None:
                        limit = self._broadcast_operand(node[name], node).scale_by(sign)
                        x = self._lower_maximum(limit, x.scale_by(sign), node).scale_by(sign)
                return x
            case op if op in MAX_POOL_OPS:
                return self._lower_max_pool(node)
        raise node.make_error()

    def _lower_max_pool(self, node: Node) -> AffineForm:
        """Build a tree of pairwise maxima per window. An unpaired element is duplicated."""
        form = self._gather_pool_windows(node)
        while (tap_count := len(form.bias) // node.size) > 1:
            taps, identity = np.arange(len(form.bias)).reshape(-1, tap_count), eye_array(len(form.bias), format="csr")
            half = (tap_count + 1) // 2
            left, right = (form.apply_matrix(identity[side.ravel()]) for side in (taps[:, :half], taps[:, -half:]))
            form = self._lower_maximum(left, right, node)
        return form

    def _lower_maximum(self, left: AffineForm, right: AffineForm, node: Node) -> AffineForm:
        return left.add_form(self._add_layer(Relu(), right.add_form(left.scale_by(-1)), node))

    def _add_layer(self, activation: Activation, x: AffineForm, node: Node) -> AffineForm:
        self._count_connections(x, node)
        self.preactivations.append(x)
        self.activations.append(activation)
        return AffineForm.from_source(len(self.preactivations) - 1, len(x.bias))


def _check_nonzero_count(count: float, node: Node) -> None:
    if count > MAX_NONZEROS:
        raise UnsupportedModelError(f"{node.layer} is too large for bounds, with {count:,.0f} connections")


def convert_to_dense(matrix: SparseMatrix) -> Tensor:
    return torch.from_numpy(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())


def _build_gather_matrix(indices: WindowIndices, weights: Any, source: Node) -> SparseMatrix:
    """Return the matrix whose row i sums the elements ``indices[i]`` of ``source``, multiplied by ``weights[i]``."""
    weights = np.broadcast_to(np.asarray(weights, float), indices.shape)
    is_nonzero = (indices >= 0) & (weights != 0)
    row_offsets = np.concatenate([[0], is_nonzero.sum(1).cumsum()])
    return csr_array((weights[is_nonzero], indices[is_nonzero], row_offsets), shape=(len(indices), source.size))


def compute_pool_indices(node: Node) -> WindowIndices:
    """Return the windows of a pooling operator, or the elements that each output of a reduction covers."""
    source: Node = node["self"]
    if "pool" not in node.op:
        dims = range(len(source.shape)) if node["dim"] in (None, []) else np.atleast_1d(node["dim"]).tolist()
        indices = np.moveaxis(np.arange(source.size).reshape(source.shape), dims, range(-len(dims), 0))
        return indices.reshape(node.size, -1)
    lengths, counts = source.shape[-2:], node.shape[-2:]
    if "adaptive" in node.op:
        windows = _combine_axes([_index_adaptive_windows(*axis) for axis in zip(lengths, counts, strict=True)], lengths)
    else:
        windows = _index_sliding_windows(node, lengths, counts, node["kernel_size"])
    plane_offsets = np.arange(source.size // math.prod(lengths))[:, None, None] * math.prod(lengths)
    _check_nonzero_count(plane_offsets.size * windows.size, node)
    return np.where(windows < 0, -1, plane_offsets + windows).reshape(node.size, -1)


def _build_pointwise(node: Node, source: Node) -> SparseMatrix:
    """For an operator whose outputs each read one element of ``source``: one probe gives its weight, one its index."""
    amplitude = 2.0**200  # large enough that any constant term is negligible

    def run_probe(probe: Tensor) -> Tensor:
        values = amplitude * probe.reshape(source.shape)
        return node.run_operator(lambda other: values if other is source else probe.new_zeros(other.shape)).flatten()

    positions = torch.arange(1, source.size + 1, dtype=torch.float64)
    bias = run_probe(0 * positions)
    weights = (run_probe(torch.ones_like(positions)) - bias) / amplitude
    if not weights.isfinite().all():
        raise node.make_error("a value that is not finite")
    indices = ((run_probe(positions) - bias) / amplitude / weights).round().where(weights != 0, 0).long() - 1
    return _build_gather_matrix(indices[:, None].numpy(), weights[:, None], source)


def _build_scaling(node: Node, source: Node) -> SparseMatrix:
    if len(node.inputs) > 1 or node["rounding_mode"] or (node.op == "div" and source is not node["self"]):
        raise node.make_error(f"a {node.op} that is not linear")
    return _build_pointwise(node, source)


def _build_batch_norm(node: Node, source: Node) -> SparseMatrix:
    if node["training"] or node.inputs != [node["input"]]:
        raise node.make_error("normalisation by the signal's statistics")
    shape = -1, *[1] * (len(source.shape) - 2)
    gain = 1 if node["weight"] is None else node["weight"].double()
    scale = (gain / (node["running_var"].double() + node["eps"]).sqrt()).reshape(shape).expand(source.shape)
    return _build_gather_matrix(np.arange(source.size)[:, None], scale.reshape(-1, 1), source)


def _build_average(node: Node, source: Node) -> SparseMatrix:
    """For sums, means and average pooling, which weight the elements of a window equally."""
    indices = compute_pool_indices(node)
    totals = node.run_operator(lambda _: torch.ones(source.shape, dtype=torch.float64)).reshape(-1, 1).numpy()
    return _build_gather_matrix(indices, totals / (indices >= 0).sum(1, keepdims=True).clip(min=1), source)


def _build_matmul(node: Node, source: Node) -> SparseMatrix:
    left, right = (node["mat1"], node["mat2"]) if node.op == "addmm" else (node["self"], node["mat2"])
    if len(node.inputs) > 1 or not (source is left or source is right):
        raise node.make_error("a product of signals")
    weight = (right.T if source is left else left).double().numpy()
    block_count = source.shape[0 if source is left else 1]
    _check_nonzero_count(block_count * weight.size, node)
    identity, block = eye_array(block_count), csr_array(weight * node.arguments.get("alpha", 1))
    return csr_array(kron(identity, block, "csr") if source is left else kron(block, identity, "csr"))


def _build_convolution(node: Node, source: Node) -> SparseMatrix:
    if node["transposed"] or node.inputs != [node["input"]]:
        raise node.make_error("a convolution that is transposed or whose weights depend on the signal")
    weight = node["weight"].double().numpy()
    _check_nonzero_count(node.size * weight[0].size, node)
    (batch, channels, *lengths), (filters, fan_in, *kernel) = source.shape, weight.shape
    windows = _index_sliding_windows(node, lengths, node.shape[2:], kernel)[:, None]
    input_channels = np.arange(filters)[:, None] // (filters // node["groups"]) * fan_in + np.arange(fan_in)
    planes = np.arange(batch)[:, None, None] * channels + input_channels
    indices = np.where(windows < 0, -1, planes[:, :, None, :, None] * math.prod(lengths) + windows)
    weights = np.broadcast_to(weight.reshape(filters, 1, fan_in, -1), indices.shape)
    return _build_gather_matrix(indices.reshape(node.size, -1), weights.reshape(node.size, -1), source)


def _index_sliding_windows(
    node: Node, lengths: Sequence[int], counts: Sequence[int], kernel: Sequence[int]
) -> WindowIndices:
    settings = kernel, node["stride"] or kernel, node["padding"] or 0, node["dilation"] or 1
    axes = zip(counts, *(np.broadcast_to(setting, len(lengths)) for setting in settings), strict=True)
    taps = [np.arange(n)[:, None] * stride - pad + np.arange(size) * spacing for n, size, stride, pad, spacing in axes]
    return _combine_axes(taps, lengths)


def _index_adaptive_windows(length: int, count: int) -> WindowIndices:
    starts, ends = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
    taps = starts[:, None] + np.arange((ends - starts).max())
    return np.where(taps < ends[:, None], taps, -1)


def _combine_axes(axes: Sequence[WindowIndices], lengths: Sequence[int]) -> WindowIndices:
    """Return the multidimensional windows that are the product of the windows along ``axes``."""
    indices = np.zeros((1, 1), np.int64)
    for taps, length in zip(axes, lengths, strict=True):
        outer, inner = indices[:, None, :, None], taps[:, None]
        is_in_range = (outer >= 0) & (inner >= 0) & (inner < length)
        indices = np.where(is_in_range, outer * length + inner, -1).reshape(len(indices) * len(taps), -1)
    return indices


MAX_POOL_OPS = ("amax", "max", "max_pool2d_with_indices", "adaptive_max_pool2d")
INDEXING_OPS = (
    *("t", "transpose", "permute", "slice", "select", "expand", "repeat", "flip", "roll", "unfold", "cat", "stack"),
    *("split", "split_with_sizes", "unbind", "index", "index_select", "gather"),
    *("constant_pad_nd", "reflection_pad1d", "replication_pad1d"),
)
JACOBIAN_BUILDERS: dict[str, Callable[[Node, Node], SparseMatrix]] = {
    **dict.fromkeys((*INDEXING_OPS, "add", "sub", "rsub", "neg"), _build_pointwise),
    **dict.fromkeys(("mul", "div"), _build_scaling),
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit_no_training"), _build_batch_norm),
    **dict.fromkeys(("sum", "mean", "avg_pool2d", "_adaptive_avg_pool2d"), _build_average),
    **dict.fromkeys(("mm", "addmm"), _build_matmul),
    "convolution": _build_convolution,
}
"""By operator: the function that returns the Jacobian of a node with respect to one of its inputs."""
