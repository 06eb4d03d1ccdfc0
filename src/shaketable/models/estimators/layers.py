"""The torch modules and functions from which estimators and ONNX's ML operators are assembled."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.models.translation import RELAXATION_WIDTH

MIN_PROBABILITY = 1e-100
"""Added before a logarithm. Its reciprocal times any realistic derivative is finite in float64."""
MAX_RELAXED_KNOTS = 64


def convert_to_tensor(values: Any) -> Tensor:
    """Return a float64 copy of an array, DataFrame or sparse matrix."""
    dense = values.toarray() if hasattr(values, "toarray") else values
    return torch.from_numpy(np.asarray(dense).astype(np.float64, order="C", casting="unsafe"))


def compute_spread(values: Tensor) -> Tensor:
    """Return the standard deviation along the first axis, or 1 where that is 0 or undefined."""
    deviation = values.detach().std(0, correction=0)
    return deviation.where(deviation > 0, 1)


class Affine(nn.Linear):
    """A linear layer with constant weights, in the dtype of its input."""

    def __init__(self, weight: Any, bias: Any = 0.0) -> None:
        nn.Module.__init__(self)
        self.register_buffer("weight", torch.atleast_2d(convert_to_tensor(weight)))
        self.out_features, self.in_features = self.weight.shape
        self.register_buffer("bias", convert_to_tensor(bias).expand(self.out_features).clone())

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class Rescale(nn.Module):
    """A diagonal affine map. Unlike a matrix product, it confines a missing value to its own column."""

    offset: Tensor
    scale: Tensor

    def __init__(self, offset: Any, scale: Any) -> None:
        super().__init__()
        self.register_buffer("offset", convert_to_tensor(offset))
        self.register_buffer("scale", convert_to_tensor(scale))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.offset.to(x.dtype)) * self.scale.to(x.dtype)


class Select(nn.Module):
    """Selects columns. A scalar index removes the axis."""

    indices: Tensor

    def __init__(self, indices: Any) -> None:
        super().__init__()
        self.register_buffer("indices", torch.tensor(np.array(indices, np.int64)))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(1, self.indices) if self.indices.ndim else x[:, self.indices]


class Formula(nn.Module):
    """Calls ``function(x, **constants)`` in float64. Constants that are arrays or tensors become buffers."""

    def __init__(self, function: Callable[..., Tensor], **constants: Any) -> None:
        super().__init__()
        self.function = function
        self.options: dict[str, Any] = {}
        for name, value in constants.items():
            if isinstance(value, np.ndarray | Tensor):
                self.register_buffer(name, torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value)
            else:
                self.options[name] = value

    def forward(self, x: Tensor) -> Tensor:
        buffers = self.named_buffers(recurse=False, remove_duplicate=False)
        constants = {name: value.double() if value.is_floating_point() else value for name, value in buffers}
        return self.function(x.double(), **constants, **self.options)


class RelaxableFormula(Formula):
    """A formula whose function reads ``RELAXATION_WIDTH``."""

    is_relaxable = True


class Branches(nn.ModuleList):
    """Applies every module to the same input, and concatenates the outputs as columns or stacks them on axis 1."""

    def __init__(self, modules: Iterable[nn.Module], is_stacked: bool = False) -> None:
        super().__init__(modules)
        self.is_stacked = is_stacked

    def forward(self, x: Tensor) -> Tensor:
        outputs = [module(x) for module in self]
        if self.is_stacked:
            return torch.stack(outputs, 1)
        return torch.cat([output if output.ndim > 1 else output[:, None] for output in outputs], 1)


def compute_step(x: Tensor, spread: Tensor | float, is_inclusive: bool = False) -> Tensor:
    """Return 1 where ``x > 0`` (or ``>= 0``) and 0 elsewhere, or the relaxation of that function."""
    if width := RELAXATION_WIDTH.get():
        return torch.sigmoid(x / (width * spread))
    return (x >= 0 if is_inclusive else x > 0).to(x.dtype) + 0 * x  # the product keeps the autograd graph connected


def clip_values(x: Tensor, low: float, high: float) -> Tensor:
    """Return ``x.clamp(low, high)``. The relaxation keeps a small slope outside the interval."""
    clipped = x.clamp(low, high)
    return clipped + RELAXATION_WIDTH.get() * (x - clipped).asinh()


def impute_values(x: Tensor, fill_values: Tensor, missing_value: float) -> Tensor:
    return fill_values.where(find_missing(x, missing_value) > 0, x)


def find_missing(x: Tensor, missing_value: float) -> Tensor:
    return (x.isnan() if np.isnan(missing_value) else x == missing_value).to(x.dtype)


def compute_log_probabilities(probabilities: Tensor) -> Tensor:
    return (probabilities + MIN_PROBABILITY).log()


def compute_binary_logits(scores: Tensor) -> Tensor:
    """Return two columns whose difference is the single column of ``scores``. Other scores are returned as they are."""
    scores = scores.reshape(len(scores), -1)
    return torch.cat([-scores, scores], 1) / 2 if scores.shape[1] == 1 else scores


def normalize_rows(x: Tensor, order: float = 1) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, order, -1, keepdim=True)
    return x / norm.where(norm > 0, 1)


def normalize_probabilities(scores: Tensor) -> Tensor:
    """Return the class distribution of one-vs-rest probabilities: uniform where all are 0."""
    if scores.shape[1] == 1:
        return torch.cat([1 - scores, scores], 1)
    return normalize_rows(scores + (scores.sum(1, keepdim=True) == 0))


def compute_logistic_probabilities(scores: Tensor) -> Tensor:
    """Return the class distribution of one-vs-rest log-odds."""
    return compute_binary_logits(scores if scores.shape[1] == 1 else F.logsigmoid(scores)).softmax(1)


def align_logits(logits: Tensor, predictions: Tensor) -> Tensor:
    """Add a constant to the predicted class where another leads, so that the argmax is exact and gradients remain."""
    values = logits.detach()
    top = values.amax(1, keepdim=True)
    shift = (top - values + 1e-5 * top.abs().clamp(min=1e-3)) * (values.argmax(1) != predictions)[:, None]
    return logits + shift * (predictions[:, None] == torch.arange(logits.shape[1], device=logits.device))


def interpolate_knots(x: Tensor, knots: Tensor, values: Tensor, spread: Tensor) -> Tensor:
    """Return ``np.interp`` of each column of ``x``, with ``knots`` and ``values`` shaped (columns, knots).

    At a repeated knot the result is the mean of both limits. The relaxation has one sigmoid for each segment.
    """
    last = knots.shape[1] - 1
    if width := RELAXATION_WIDTH.get():
        indices = torch.linspace(0, last, min(last + 1, MAX_RELAXED_KNOTS), device=x.device).round().long()
        knots, values = knots[:, indices], values[:, indices]
        scale = torch.hypot(width * spread[:, None], knots.diff() / 4)
        steps = torch.sigmoid((x[..., None] - (knots[:, 1:] + knots[:, :-1]) / 2) / scale)
        return values[:, 0] + (steps * values.diff()).sum(-1)
    columns, limits = x.T.contiguous(), []
    for is_right in (False, True):
        index = torch.searchsorted(knots.contiguous(), columns.detach(), right=is_right)
        lower, upper = (index - 1).clamp(min=0), index.clamp(max=last)
        start, length = knots.gather(1, lower), knots.gather(1, upper) - knots.gather(1, lower)
        fraction = (columns - start) / length.where(length > 0, torch.inf)
        limits.append(values.gather(1, lower).lerp(values.gather(1, upper), fraction))
    return (limits[0] + limits[1]).T / 2
