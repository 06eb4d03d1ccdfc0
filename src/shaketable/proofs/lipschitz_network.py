"""Lowers a trace to layers that are Lipschitz continuous in the L2 norm, and propagates a bound through them.

Each layer applies one function to an affine map of earlier layers, as in ``network``. The invariant is an ellipsoid for
every layer: if the input moves by Δx, the layer's output moves by ``scale`` × u, elementwise, with ‖u‖ at most the norm
of Δx over the input's own scale. Diagonal scales keep a Fourier transform, a normalisation or a closed channel exact.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array, eye_array, kron, vstack
from torch import Tensor

from shaketable.proofs.network import (
    INDEXING_OPS,
    INPUT,
    JACOBIAN_BUILDERS,
    MAX_POOL_OPS,
    AffineForm,
    FormBuilder,
    SparseMatrix,
)
from shaketable.proofs.traced_model import TracedModel
from shaketable.proofs.tracing import Node, UnsupportedModelError

Vector = NDArray[np.float64]
NormFunction = Callable[[SparseMatrix], float]

MAX_SLOPES = {
    **dict.fromkeys(("relu", "abs", "tanh", "hardtanh", "clamp", "clamp_min", "clamp_max", "softplus"), 1.0),
    **{"sigmoid": 0.25, "hardsigmoid": 0.1667, "gelu": 1.13, "silu": 1.1, "mish": 1.09, "hardswish": 1.5},
}
"""By elementwise operator, an upper bound on the absolute value of its derivative."""
MIN_SOFTPLUS_THRESHOLD = 20
"""Softplus jumps to the identity at its threshold. From this value on, the jump is below float32's resolution."""


@dataclass(frozen=True)
class Layer:
    """The outputs form groups, each of which satisfies Σ (Δoutput / gain)² ≤ ``incidence`` @ Δinput²."""

    input: AffineForm
    function: Callable[[Tensor], Tensor]
    """On float64 values shaped (examples, inputs)."""
    incidence: SparseMatrix
    """(groups, inputs), non-negative. Each group is the same number of consecutive outputs."""
    gains: Vector | None = None
    """One for each output of a group. None if a group is one output, with a gain of 1."""
    is_maximum: bool = False
    is_fourier_transform: bool = False

    def propagate_scales(self, scales: dict[int, Vector], compute_norm: NormFunction) -> Vector:
        """Return the scale of the output, from those of the sources."""
        matrices = [matrix @ diags_array(scales[source]) for source, matrix in self.input.matrices.items()]
        row_counts = [np.asarray((matrix != 0).sum(1)) for matrix in matrices]
        # Any positive scale for a group is sound. That of its largest input is exact if no inputs are mixed.
        is_mixing = sum(row_counts).max() > 1  # type: ignore[union-attr]
        row_scales: Any = 1.0 * (sum(row_counts) > 0) if is_mixing else sum(abs(matrix).sum(1) for matrix in matrices)
        group_scales = ((self.incidence != 0) @ diags_array(row_scales)).max(1).toarray()
        inverse_squares = np.divide(1, group_scales**2, out=np.zeros_like(group_scales), where=group_scales > 0)
        weights = diags_array(np.sqrt(self.incidence.T @ inverse_squares))
        norms = [compute_norm(weights @ matrix) for matrix in matrices]
        are_rows_disjoint = sum(counts > 0 for counts in row_counts).max() <= 1  # type: ignore[union-attr]
        norm = math.hypot(*norms) if are_rows_disjoint else sum(norms)
        return np.outer(norm * group_scales, 1.0 if self.gains is None else self.gains).ravel()


class LipschitzBuilder(FormBuilder):
    """A complex tensor is a form with twice its elements, real and imaginary parts alternating.

    A square has no Lipschitz constant, so it is a source with an index below ``INPUT``, which only a square root of a
    non-negative sum may read: that is an L2 norm.
    """

    dtypes = (*FormBuilder.dtypes, torch.complex64, torch.complex128)

    def __init__(self, traced: TracedModel) -> None:
        super().__init__(traced)
        self.layers: list[Layer] = []
        self.squared_forms: dict[int, AffineForm] = {}
        self.sorted_pairs: dict[frozenset[Node], AffineForm] = {}

    def lower_logits(self) -> AffineForm:
        logits = super().lower_logits()
        self._check_sources(logits, self.traced.logits)
        return logits

    def _lower_node(self, node: Node) -> AffineForm:
        source = node.inputs[0]
        x = self.forms[source]
        if node.op == "_fft_r2c":
            return self._lower_fourier_transform(node)
        if any(other.dtype.is_complex for other in (node, *node.inputs)):
            return self._lower_complex(node)
        exponent = node["exponent"] if node.op == "pow" and isinstance(node["exponent"], int | float) else None
        if exponent == 2 or (node.op == "mul" and node["self"] is node["other"]):
            return self._square_form(x, node)
        if exponent == 0.5 or node.op == "sqrt":
            return self._lower_square_root(x, node)
        if node.op in JACOBIAN_BUILDERS:
            return self._lower_affine(node)
        match node.op:
            case "reshape":
                return x
            case "linalg_vector_norm" if node["ord"] == 2:
                return self._add_norms(self._gather_pool_windows(node), node)
            case "hypot":
                return self._add_norms(self._pair_operands(node), node)
            case "maximum" | "minimum":
                return self._lower_extremum(node)
            case op if op in MAX_POOL_OPS and node.output_index == 0:
                windows, size = self._gather_pool_windows(node), node.size
                incidence = _build_window_sums(size, len(windows.bias) // size)
                layer = Layer(windows, lambda z: z.unflatten(1, (size, -1)).amax(2), incidence, is_maximum=True)
                return self._add_layer(layer, node)
        if node.inputs != [node["self"]] or node.shape != source.shape:
            raise node.make_error()

        def apply_operator(z: Tensor) -> Tensor:
            return node.run_operator(lambda _: z.unflatten(1, source.shape)).flatten(1)

        return self._add_layer(Layer(x, apply_operator, _get_max_slope(node) ** 2 * eye_array(node.size)), node)

    def _lower_fourier_transform(self, node: Node) -> AffineForm:
        """By Parseval's theorem, in which a one-sided bin counts twice unless it is real."""
        source: Node = node["self"]
        if len(node["dim"]) != 1 or not node["onesided"]:
            raise node.make_error("a Fourier transform that is two-sided or has several axes")
        axis = node["dim"][0]
        length, bins = source.shape[axis], np.arange(node.shape[axis])
        norm = ("backward", "ortho", "forward")[node["normalization"]]
        multiplicity = np.where((bins == 0) | (2 * bins == length), 1, 2)
        gains = np.repeat(np.sqrt(length / multiplicity) / length ** (node["normalization"] / 2), 2)

        def apply_transform(z: Tensor) -> Tensor:
            return torch.view_as_real(torch.fft.rfft(z.unflatten(1, (-1, length)), norm=norm)).flatten(1)

        frames = self._gather_elements(source, np.moveaxis(np.arange(source.size).reshape(source.shape), axis, -1))
        layer = Layer(
            frames, apply_transform, _build_window_sums(source.size // length, length), gains, is_fourier_transform=True
        )
        shape = np.moveaxis(np.empty(node.shape, bool), axis, -1).shape
        order = np.moveaxis(np.arange(node.size).reshape(shape), -1, axis).ravel()
        return self._add_layer(layer, node).apply_matrix(_extend_to_complex(eye_array(node.size, format="csr")[order]))

    def _lower_complex(self, node: Node) -> AffineForm:
        source = node.inputs[0]
        is_all_complex = all(other.dtype.is_complex for other in (node, *node.inputs))
        if node.op in ("view_as_real", "view_as_complex") or (node.op == "reshape" and is_all_complex):
            return self.forms[source]
        if node.op == "complex":
            return self._pair_operands(node, ("real", "imag"))
        if node.op == "abs":
            return self._add_norms(self.forms[source], node)
        if is_all_complex and node.op in (*INDEXING_OPS, "mul", "div") and len(node.inputs) == 1:
            offset = node.run_operator(lambda other: torch.zeros(other.shape, dtype=torch.float64))
            if not offset.is_complex() and not offset.any():
                return self.forms[source].apply_matrix(_extend_to_complex(JACOBIAN_BUILDERS[node.op](node, source)))
        raise node.make_error(f"{node.op.strip('_')} on complex values")

    def _lower_extremum(self, node: Node) -> AffineForm:
        """The maximum and the minimum of two tensors are one layer, since sorting a pair is non-expansive."""
        size, key = node.size, frozenset(node.inputs if len(node.inputs) == 2 else [node])
        if key not in self.sorted_pairs:

            def sort_pairs(z: Tensor) -> Tensor:
                return torch.stack(z.unflatten(1, (size, 2)).aminmax(dim=2), 2).flatten(1)

            layer = Layer(self._pair_operands(node), sort_pairs, _build_window_sums(size, 2), np.ones(2))
            self.sorted_pairs[key] = self._add_layer(layer, node)
        return self.sorted_pairs[key].apply_matrix(eye_array(2 * size, format="csr")[int(node.op == "maximum") :: 2])

    def _pair_operands(self, node: Node, names: Iterable[str] = ("self", "other")) -> AffineForm:
        """Return the elements of two broadcast operands, alternating."""
        first, second = (
            self._broadcast_operand(node[name], node).apply_matrix(kron(eye_array(node.size), column, "csr"))
            for name, column in zip(names, np.eye(2)[..., None], strict=True)
        )
        return first.add_form(second)

    def _square_form(self, x: AffineForm, node: Node) -> AffineForm:
        self._check_sources(x, node)
        self.squared_forms[source := INPUT - 1 - len(self.squared_forms)] = x
        return AffineForm.from_source(source, len(x.bias))

    def _add_norms(self, x: AffineForm, node: Node) -> AffineForm:
        """Return the L2 norms of ``node.size`` equal runs of the elements of ``x``."""
        sums = _build_window_sums(node.size, len(x.bias) // node.size)
        return self._lower_square_root(self._square_form(x, node).apply_matrix(sums), node)

    def _lower_square_root(self, x: AffineForm, node: Node) -> AffineForm:
        """√(A z² + b) is a seminorm of (z, 1) if A and b are non-negative, so the triangle inequality bounds it."""
        is_norm = all(
            source in self.squared_forms and (matrix.data >= 0).all() for source, matrix in x.matrices.items()
        )
        if not is_norm or not (x.bias >= 0).all():
            raise node.make_error("a square root of something other than a sum of squares")
        incidence = csr_array(vstack([matrix.T for matrix in x.matrices.values()]).T)
        identity, start = eye_array(incidence.shape[1], format="csc"), 0
        stacked = AffineForm({}, torch.zeros(incidence.shape[1], dtype=torch.float64))
        for form in map(self.squared_forms.__getitem__, x.matrices):
            stacked = stacked.add_form(form.apply_matrix(csr_array(identity[:, start : start + len(form.bias)])))
            start += len(form.bias)
        return self._add_layer(Layer(stacked, partial(_compute_weighted_norms, incidence, x.bias), incidence), node)

    def _add_layer(self, layer: Layer, node: Node) -> AffineForm:
        self._check_sources(layer.input, node)
        self._count_connections(layer.input, node)
        self.layers.append(layer)
        group_size = 1 if layer.gains is None else len(layer.gains)
        return AffineForm.from_source(len(self.layers) - 1, layer.incidence.shape[0] * group_size)

    def _check_sources(self, x: AffineForm, node: Node) -> None:
        if x.matrices.keys() & self.squared_forms.keys():
            raise UnsupportedModelError(f"{node.layer} reads a square without a square root, which has no constant")


def _get_max_slope(node: Node) -> float:
    match node.op:
        case "leaky_relu":
            return float(max(1, abs(node["negative_slope"])))
        case "elu" if node["input_scale"] >= 0:
            return float(abs(node["scale"]) * max(1, abs(node["alpha"] * node["input_scale"])))
        case "softplus" if node["threshold"] < MIN_SOFTPLUS_THRESHOLD or node["beta"] < 1:
            raise node.make_error("a softplus that is discontinuous at its threshold")
        case op if op in MAX_SLOPES:
            return MAX_SLOPES[op]
    raise node.make_error()


def _compute_weighted_norms(weights: SparseMatrix, offsets: Tensor, z: Tensor) -> Tensor:
    return (torch.from_numpy(weights @ z.square().numpy().T).T + offsets).sqrt()


def _build_window_sums(window_count: int, width: int) -> SparseMatrix:
    size = window_count * width
    return csr_array((np.ones(size), np.arange(size), np.arange(0, size + 1, width)), shape=(window_count, size))


def _extend_to_complex(matrix: SparseMatrix) -> SparseMatrix:
    return csr_array(kron(matrix, eye_array(2), "csr"))
