"""Gradients of one step that has no torch equivalent, from evaluations of the original alone.

The step is a function from one real vector to another, for each example. Its Jacobian is exact where it is constant,
banded, a selection of inputs, or small. Otherwise it is projected onto a subspace, and the step is recorded as
approximate.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from shaketable.models.array_code.tracing import (
    TRACE,
    Array,
    call_on_batch,
    list_leaves,
    map_leaves,
    read_uniform_value,
    require_uniform,
    to_tensor,
)

MAX_DENSE_INPUTS = 256
"""The largest input of a nonlinear step whose whole Jacobian is computed by finite differences."""
MAX_MATRIX_ELEMENTS = 2**26
"""The largest matrix that is stored for a linear step."""
BANDWIDTHS = 1, 3, 5, 9, 17, 33, 129
"""The widths of the banded Jacobians that are tried. 1 is an elementwise step."""
SUBSPACE_BANDS, SUBSPACE_SEGMENTS = 64, 8
MAX_REUSES, MAX_PROJECTIONS, REUSE_DISTANCE = 20, 256, 0.3
"""A stored projection serves this many calls, at points within this fraction of the signal's norm."""

type Pullback = Callable[[Array], Array]
"""Maps the gradient of the outputs, (examples, outputs), to that of the inputs, (examples, inputs)."""


class ObjectResultError(Exception):
    """The result of a step contains an object that is neither a number nor an array."""


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic | int | float | complex) and np.asarray(leaf).dtype.kind in "biufc"


def _flatten_arrays(arrays: list[Array]) -> Array:
    parts = [part for array in arrays for part in ((array.real, array.imag) if array.dtype.kind == "c" else (array,))]
    return np.concatenate([np.empty(0), *(part.ravel() for part in parts)])


def _split_vector(vector: Any, layout: list[tuple[tuple[int, ...], bool]]) -> list[Any]:
    """Invert ``_flatten_arrays`` on an array or a tensor. ``layout`` has (shape, is_complex) for each part."""
    parts, start = [], 0
    for shape, is_complex in layout:
        size = math.prod(shape)
        part = vector[start : start + size]
        if is_complex:
            part = part + 1j * vector[start + size : start + 2 * size]
        parts.append(part.reshape(shape))
        start += size * (1 + is_complex)
    return parts


def _are_derivatives_close(actual: Array, expected: Array, tolerance: float = 1e-3) -> bool:
    """Return whether two derivatives are equal, apart from the few elements where a difference crosses a kink."""
    scale = np.abs(expected) + np.median(np.abs(expected))
    return bool(np.mean(np.abs(actual - expected) > tolerance * scale) <= 0.005)


class _Step:
    """A call whose floating-point tensor arguments, and whose numeric results, are each flattened to one vector."""

    def __init__(self, name: str, function: Callable[..., Any], arguments: Any, inputs: list[Tensor]) -> None:
        self.name, self.function, self.records = name, function, TRACE.get().records
        self.arguments = map_leaves(lambda leaf: _Step if isinstance(leaf, Tensor) else leaf, arguments)
        self.layout = [(tuple(tensor.shape), tensor.is_complex()) for tensor in inputs]
        self.result: Any = None
        self.output_count = 0
        self.accepts_batches = False

    def evaluate_batch(self, points: Array) -> Array:
        """Return the outputs at ``points``, one example at a time, and test whether one call gives the same."""
        results = [self.call(point) for point in points]
        require_uniform([tuple((array.shape, array.dtype.kind) for array in arrays) for _, arrays in results])
        outputs = np.stack([_flatten_arrays(arrays) for _, arrays in results])
        self.result, self.output_count = results[0][0], outputs.shape[1]
        if any(array.dtype.kind in "biu" for array in results[0][1]):
            integers = {array.tobytes() for _, arrays in results for array in arrays if array.dtype.kind in "biu"}
            if len(integers) > sum(array.dtype.kind in "biu" for array in results[0][1]):
                self.records.approximate[self.name] = None  # a count or an index that depends on the input
        if len(points) > 1 and all(shape[:1] == (1,) and not is_complex for shape, is_complex in self.layout):
            with suppress(Exception):
                self.accepts_batches = np.allclose(self.call_stacked(points[:3]), outputs[:3], 1e-12, 0, equal_nan=True)
        return outputs

    def evaluate(self, points: Array) -> Array:
        """Return the outputs at ``points``, with NaN for an example whose outputs have changed in number."""
        if self.accepts_batches:
            return self.call_stacked(points)
        outputs = [_flatten_arrays(self.call(point)[1]) for point in points]
        return np.stack(
            [row if len(row) == self.output_count else np.full(self.output_count, np.nan) for row in outputs]
        )

    def call_stacked(self, points: Array) -> Array:
        parts = np.split(points.copy(), np.cumsum([math.prod(shape) for shape, _ in self.layout])[:-1], axis=1)
        _, arrays = self.call_with(
            [part.reshape(-1, *shape[1:]) for part, (shape, _) in zip(parts, self.layout, strict=True)]
        )
        return np.hstack([array.reshape(len(points), -1).astype(float, casting="safe") for array in arrays])

    def call(self, point: Array) -> tuple[Any, list[Array]]:
        return self.call_with(_split_vector(point.copy(), self.layout))

    def call_with(self, arrays: list[Array]) -> tuple[Any, list[Array]]:
        inputs = iter(arrays)
        args, kwargs = map_leaves(lambda leaf: next(inputs)[()] if leaf is _Step else leaf, self.arguments)
        with np.errstate(all="ignore"):
            result = self.function(*args, **kwargs)
        leaves = list_leaves(result)
        if not all(_is_numeric(leaf) or leaf is None or isinstance(leaf, str) for leaf in leaves):
            raise ObjectResultError(f"{self.name} returns an object that is not an array")
        return result, [np.asarray(leaf) for leaf in leaves if _is_numeric(leaf)]


class _Linearization:
    """The derivatives of ``step`` at ``points``, (examples, inputs), where it returns ``outputs``."""

    def __init__(self, step: _Step, points: Array, outputs: Array) -> None:
        self.step, self.points, self.outputs = step, points, outputs
        self.input_count, self.output_count = points.shape[1], outputs.shape[1]
        root_mean_square = np.sqrt(np.mean(points**2, axis=1, keepdims=True))
        self.scales = np.where(root_mean_square > 0, root_mean_square, 1.0)
        self.magnitudes = np.abs(points) + 1e-2 * self.scales
        self.probe: Any = np.random.default_rng(0).standard_normal(self.input_count)
        self.step_size = 1e-7
        probe = self.probe * self.magnitudes[:1]
        if not _are_derivatives_close(self.differentiate(3 * probe) / 3, self.differentiate(probe)) or not np.any(
            self.differentiate(probe * 1e-2)
        ):
            self.step_size = 1e-3  # the step rounds to single precision

    def evaluate(self, point: Array) -> Array:
        output: Array = self.step.evaluate(point[None])[0]
        return output

    def differentiate(self, directions: Array, examples: Any = None) -> Array:
        """Return the derivative of each of ``examples``, by default the first ones, along its row of ``directions``."""
        examples = slice(len(directions)) if examples is None else examples
        moved = self.step.evaluate(self.points[examples] + self.step_size * directions)
        with np.errstate(invalid="ignore"):
            derivatives: Array = (moved - self.outputs[examples]) / self.step_size
        return np.nan_to_num(derivatives, posinf=0, neginf=0)

    def build_pullback(self) -> Pullback:
        is_varying = np.ptp(self.outputs, axis=0) > 0
        if is_varying.any() and not self.differentiate(self.probe * self.magnitudes)[:, is_varying].any(0).all():
            self.step.records.approximate[self.step.name] = None  # an output is piecewise constant
        if pullback := self.build_linear() or self.build_selection() or self.build_banded():
            return pullback
        if self.input_count > MAX_DENSE_INPUTS:
            self.step.records.approximate[self.step.name] = None
            return self.build_projected()
        columns = [self.differentiate(unit * self.magnitudes) for unit in np.eye(self.input_count)]
        jacobians = np.stack(columns, axis=1) / self.magnitudes[..., None]
        return lambda gradient: (jacobians @ gradient[..., None])[..., 0]

    def build_linear(self) -> Pullback | None:
        if self.input_count * self.output_count > MAX_MATRIX_ELEMENTS:
            return None
        try:
            with np.errstate(invalid="ignore"):
                offset = self.evaluate(np.zeros(self.input_count))
                response, opposite = (np.nan_to_num(self.evaluate(s * self.probe) - offset) for s in (1, -2))
        except Exception:  # these inputs are outside the step's domain
            return None
        local_response = self.differentiate(self.probe * self.scales[:2]) / self.scales[:2]
        rounding = np.abs(response).max() * (1e-10 if self.step_size < 1e-3 else 1e-5)
        is_odd = np.allclose(opposite / -2, response, 1e-4, rounding)
        if not (response.any() and is_odd and _are_derivatives_close(local_response, response, 1e-2)):
            return None
        key = self.step.name, self.input_count, response.tobytes()
        matrices = self.step.records.matrices
        if key not in matrices:
            rows = [self.evaluate(np.eye(1, self.input_count, index)[0]) - offset for index in range(self.input_count)]
            matrices[key] = np.nan_to_num(np.stack(rows))
        matrix = matrices[key]
        return (
            (lambda gradient: gradient @ matrix.T)
            if np.allclose(self.probe @ matrix, response, 1e-4, 100 * rounding)
            else None
        )

    def build_selection(self) -> Pullback | None:
        """Cover a step whose outputs are copies of inputs: its derivative along a ramp gives their indices."""
        if not np.mean(np.isin(self.outputs[0], self.points[0])) > 0.5:
            return None
        ramp = np.arange(1, self.input_count + 1) / self.input_count
        ranks = self.differentiate(ramp * self.scales) / self.scales * self.input_count
        sources = np.clip(np.rint(ranks), 0, self.input_count).astype(int)  # 0 stands for a constant output
        expected = self.differentiate(self.probe * self.scales[:2]) / self.scales[:2]
        if not _are_derivatives_close(np.r_[0, self.probe][sources[:2]], expected):
            return None
        return lambda gradient: np.stack(
            [np.bincount(*pair, self.input_count + 1)[1:] for pair in zip(sources, gradient, strict=True)]
        )

    def build_banded(self) -> Pullback | None:
        """Cover a step whose outputs depend on nearby inputs alone, by moving every ``width``-th input at once."""
        if self.input_count != self.output_count:
            return None
        indices = np.arange(self.input_count)
        direction = self.probe * self.magnitudes[:1]
        expected = self.differentiate(direction)[0]
        for width in (width for width in BANDWIDTHS if width < self.input_count):
            # In a banded step, output i does not respond to the inputs more than width // 2 from it.
            is_local = True
            for center in (self.input_count // 3, self.input_count // 2, self.input_count - 1):
                is_near = np.abs(indices - center) <= width // 2
                actual = self.differentiate(direction * is_near)[0, center]
                is_local &= abs(actual - expected[center]) <= 1e-3 * abs(expected[center])
            if not is_local:
                continue
            diagonals = []
            for phase in range(width):
                sources = indices + (phase - indices + width // 2) % width - width // 2
                is_valid = (sources >= 0) & (sources < self.input_count)
                sources = sources.clip(0, self.input_count - 1)
                derivative = self.differentiate((indices % width == phase) * self.magnitudes)
                diagonals.append((sources, derivative * is_valid / self.magnitudes[:, sources]))
            response = np.sum([values[0] * direction[0, sources] for sources, values in diagonals], axis=0)
            if _are_derivatives_close(response, expected, 1e-2):
                return partial(_pull_back_diagonals, diagonals)
        return None

    def build_projected(self) -> Pullback:
        """Project the Jacobian onto a subspace. An example reuses the projection at a nearby point for a few calls."""
        # The response to the probe distinguishes calls of one function that have different constant arguments.
        key: Any = self.step.name, self.input_count
        with suppress(Exception):
            key += (self.evaluate(np.abs(self.probe)).astype(np.float32).tobytes(),)
        stored: list[_Projection] = self.step.records.projections.setdefault(key, [])
        stored[:] = [projection for projection in stored if projection.use_count < MAX_REUSES][-MAX_PROJECTIONS:]
        projections = {}
        if stored:
            distances = cdist(self.points, np.stack([projection.point for projection in stored]))
            is_near = distances.min(1) < REUSE_DISTANCE * np.linalg.norm(self.points, axis=1)
            projections = {int(index): stored[distances[index].argmin()] for index in np.flatnonzero(is_near)}
        if missing := [index for index in range(len(self.points)) if index not in projections]:
            directions = _build_subspace(self.points[missing]) * self.scales[missing, None]
            derivatives = np.stack([self.differentiate(rows, missing) for rows in directions.swapaxes(0, 1)], axis=1)
            duals = (directions / np.sum(directions**2, axis=2, keepdims=True)).astype(np.float32)
            for index, *matrices in zip(missing, derivatives, duals, strict=True):
                projections[index] = _Projection(self.points[index].copy(), *(matrix.copy() for matrix in matrices))
                stored.append(projections[index])
        for projection in set(projections.values()):
            projection.use_count += 1
        return lambda gradient: np.stack([projections[index].pull_back(row) for index, row in enumerate(gradient)])


def _pull_back_diagonals(diagonals: list[tuple[Array, Array]], gradient: Array) -> Array:
    """Apply a banded Jacobian. Each of ``diagonals`` has one input index and one derivative for each output."""
    result = np.zeros_like(gradient)
    for sources, values in diagonals:
        result += np.stack([np.bincount(sources, row, len(row)) for row in gradient * values])
    return result


class _Projection:
    """The ``derivatives`` of a step at ``point`` along orthogonal directions, and the dual basis of those."""

    def __init__(self, point: Array, derivatives: Array, duals: Array) -> None:
        self.point, self.derivatives, self.duals = point, derivatives, duals
        self.use_count = 0

    def pull_back(self, gradient: Array) -> Array:
        coefficients: Array = (self.derivatives @ gradient).astype(np.float32)
        return np.asarray(coefficients @ self.duals)


def _build_subspace(points: Array) -> Array:
    """Return orthogonal directions of unit RMS that span each signal's bands, segments, powers and peaks."""
    length = points.shape[1]
    spectrum = np.fft.rfft(points)
    bands = np.arange(spectrum.shape[1]) * SUBSPACE_BANDS // spectrum.shape[1] == np.arange(SUBSPACE_BANDS)[:, None]
    segments = np.arange(length) * SUBSPACE_SEGMENTS // length == np.arange(SUBSPACE_SEGMENTS)[:, None]
    centered = points - points.mean(axis=1, keepdims=True)
    peaks = [points == extremum(points, axis=1, keepdims=True) for extremum in (np.max, np.min)]
    shapes = np.stack([np.ones_like(points), centered**2, centered**3, np.sign(centered), *peaks], axis=1)
    directions = np.concatenate(
        [np.fft.irfft(spectrum[:, None] * bands, length), points[:, None] * segments, shapes], 1
    )
    orthonormal: Array = np.linalg.qr(directions.swapaxes(1, 2))[0].swapaxes(1, 2)
    return orthonormal * math.sqrt(length)


class _EvaluateStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, points: Tensor, step: _Step) -> Tensor:
        inputs = points.numpy(force=True).astype(float)
        outputs = step.evaluate_batch(inputs)
        ctx.input_shape = points.shape
        ctx.build_pullback = cache(lambda: _Linearization(step, inputs, outputs).build_pullback())
        return torch.tensor(outputs).to(points)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not gradient.any():
            return gradient.new_zeros(ctx.input_shape), None
        return torch.as_tensor(ctx.build_pullback()(gradient.numpy(force=True).astype(float))).to(gradient), None


def call_numerically(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return ``function(*args, **kwargs)`` with tensors in place of arrays, and record the step as ``name``."""

    def read_discrete(leaf: Any) -> Any:
        is_discrete = isinstance(leaf, Tensor) and not (leaf.is_floating_point() or leaf.is_complex())
        return read_uniform_value(leaf)[()] if is_discrete else leaf

    arguments = map_leaves(read_discrete, (args, kwargs))
    inputs = [leaf for leaf in list_leaves(arguments) if isinstance(leaf, Tensor)]
    if not inputs:
        if any(isinstance(leaf, Tensor) and leaf.ndim for leaf in list_leaves((args, kwargs))):
            TRACE.get().records.approximate[name] = None  # a function of bin indices or masks has no derivative
        return function(*arguments[0], **arguments[1])
    step = _Step(name, function, arguments, inputs)
    parts = [part for tensor in inputs for part in ((tensor.real, tensor.imag) if tensor.is_complex() else (tensor,))]
    vector = call_on_batch(
        lambda points: _EvaluateStep.apply(points, step), torch.cat([part.reshape(-1) for part in parts])
    )
    step.records.numerical[name] = None
    arrays = [np.asarray(leaf) for leaf in list_leaves(step.result) if _is_numeric(leaf)]
    outputs = iter(_split_vector(vector, [(array.shape, array.dtype.kind == "c") for array in arrays]))

    def restore_leaf(leaf: Any) -> Any:
        if not _is_numeric(leaf):
            return leaf
        return next(outputs).to(to_tensor(np.zeros((), np.asarray(leaf).dtype)).dtype)

    return map_leaves(restore_leaf, step.result)
