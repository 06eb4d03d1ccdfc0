"""Decision rules other than the argmax, each rewritten as logits whose argmax is the rule's prediction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from shaketable.core.torch_internals import get_version, get_view_base
from shaketable.errors import InputError
from shaketable.models.outputs import OutputOptions

BISECTION_STEPS = 32
"""Iterations that locate a point on a label's boundary."""
MIN_AGREEMENT = 0.75
"""The fraction of probes on which calibrated scores must give the label, for the search to use their gradients."""


@dataclass(frozen=True)
class ThresholdRule:
    """The prediction is the fault class with the highest score above ``threshold``, or else a healthy class."""

    threshold: float
    """As log-odds, if the scores are probabilities or are normalised to them."""
    columns: tuple[int | None, ...]
    """For each class, its column of the scores. None for a healthy class without an output."""
    healthy: tuple[int, ...]
    is_exclusive: bool = False
    """Whether the scores are the logits of one softmax, and not independent."""

    @classmethod
    def from_options(cls, options: OutputOptions, width: int, is_probability: bool) -> "ThresholdRule":
        threshold = 0.5 if options.threshold is None else options.threshold
        is_multi_label = options.output_kind == "multi-label"
        if is_probability or is_multi_label or width > 1:
            if not 0 < threshold < 1:
                raise InputError(
                    f"threshold={threshold:g} applies to a probability here, so it must lie between 0 and 1."
                )
            threshold = math.log(threshold / (1 - threshold))
        if width == 1:
            return cls(threshold, (None, 0), (0,))
        if not is_multi_label:
            healthy = require_healthy(options, f"threshold on {width} classes") if width > 2 else (0,)
            healthy = options.healthy if len(options.healthy) == 1 else healthy
            return cls(threshold, tuple(range(width)), healthy, is_exclusive=True)

        healthy = require_healthy(options, 'output_kind="multi-label"') if options.classes else options.healthy
        healthy = healthy or (width,)
        class_count = len(options.classes) or max(width, 1 + max(healthy))
        if class_count == width:
            return cls(threshold, tuple(range(width)), healthy)
        if class_count != width + 1 or len(healthy) != 1:
            raise InputError(
                f"The multi-label model has {width} outputs for {class_count} classes. classes must list a name for "
                "each output, and one healthy class more if no output represents it."
            )
        return cls(threshold, (*range(healthy[0]), None, *range(healthy[0], width)), healthy)

    def compute_logits(self, scores: Tensor) -> Tensor:
        odds = compute_log_odds(scores) if self.is_exclusive else scores
        logits = [None if column is None else odds[:, column : column + 1] for column in self.columns]
        healthy = [logit for index in self.healthy if (logit := logits[index]) is not None]
        top = torch.cat(healthy, 1).amax(1, keepdim=True) if len(healthy) > 1 else None
        columns = []
        for index, logit in enumerate(logits):
            if logit is None or (index in self.healthy and top is None):
                columns.append(torch.zeros_like(scores[:, :1]))
            else:
                columns.append(logit - (top if top is not None and index in self.healthy else self.threshold))
        return torch.cat(columns, 1)


@dataclass(frozen=True)
class LabelRule:
    """A label output is the prediction. For the search, the scores are shifted to its decision boundaries."""

    name: str
    healthy: tuple[int, ...] = ()
    """Set if the label is a boolean alarm beside more than two classes."""
    sign: Literal[1, -1] = 1
    offsets: tuple[float, ...] = ()

    def get_predictions(self, logits: Tensor, label: Tensor) -> Tensor:
        if not self.healthy:
            return label.long()
        is_healthy = label.new_tensor([index in self.healthy for index in range(logits.shape[1])], dtype=torch.bool)
        finite_logits = logits.clamp(min=torch.finfo(logits.dtype).min)
        return finite_logits.masked_fill(is_healthy == label.bool()[:, None], -torch.inf).argmax(1)

    def align_logits(self, logits: Tensor, label: Tensor) -> Tensor:
        """Return the calibrated logits, with the predicted class raised just above the others where necessary."""
        is_predicted = self.get_predictions(logits, label)[:, None] == torch.arange(
            logits.shape[1], device=label.device
        )
        logits = self.sign * logits + logits.new_tensor(self.offsets)
        with torch.no_grad():
            top = logits.masked_fill(is_predicted, -torch.inf).amax(1, keepdim=True)
            increment = (top - logits + 1e-5 * top.abs().maximum(logits.abs()).clamp(min=1e-20)).relu()
        return logits + increment.where(is_predicted & top.isfinite(), 0)


def require_healthy(options: OutputOptions, rule: str) -> tuple[int, ...]:
    if not options.healthy:
        raise InputError(f"{rule} needs healthy, the classes that mean no alarm: give healthy=[0], for instance.")
    return options.healthy


def compute_log_odds(logits: Tensor) -> Tensor:
    """Return log(p / (1 - p)) of each softmax probability p, without saturating."""
    if logits.shape[1] == 2:
        difference = logits[:, 1:] - logits[:, :1]
        return torch.cat([-difference, difference], 1)
    diagonal = torch.eye(logits.shape[1], dtype=torch.bool, device=logits.device)
    return logits - logits[:, None].masked_fill(diagonal, -torch.inf).logsumexp(2)


def calibrate_scores(
    read_logits: Callable[[Tensor], tuple[Tensor, Tensor]], probes: Sequence[Tensor]
) -> tuple[Literal[1, -1], tuple[float, ...], bool]:
    """Fit a sign and per-class offsets that move the logits' boundaries onto those of the label.

    Boundary points come from bisection between probes with different labels.

    Args:
        read_logits: Returns the logits and the label of a batch.
        probes: Batches of one size.

    Returns:
        The sign, the offsets, and whether the calibrated logits predict the label.
    """
    x, batch_size = torch.cat(list(probes)), len(probes[0])
    logits, labels = (torch.cat(parts) for parts in zip(*map(read_logits, probes), strict=True))
    is_finite = logits.isfinite().all(1)
    x, logits, labels = x[is_finite], logits[is_finite].double(), labels[is_finite]
    class_count = logits.shape[1]
    offsets = logits.new_zeros(class_count)
    other_indices = (labels != labels[:1]).nonzero()[:, 0]
    if len(other_indices):
        # The first probe of each other class comes first, so that a small batch reaches as many classes as it can.
        first_indices = torch.stack(
            [other_indices[labels[other_indices] == label][0] for label in labels[other_indices].unique()]
        )
        end_indices = torch.cat([first_indices, other_indices])[:batch_size]
        inside, outside = x[:1].expand_as(x[end_indices]), x[end_indices]
        for _ in range(BISECTION_STEPS):
            middle = (inside + outside) / 2
            is_inside = (read_logits(middle)[1] == labels[0]).reshape(-1, *[1] * (x.ndim - 1))
            inside, outside = middle.where(is_inside, inside), outside.where(is_inside, middle)
        boundary_logits, boundary_labels = read_logits(outside)
        for label in boundary_labels.unique():
            gaps = (boundary_logits[:, labels[0]] - boundary_logits[:, label])[boundary_labels == label]
            offsets[label] = gaps.nanmedian().nan_to_num(0, 0, 0)
        offsets = offsets.where(offsets.abs() > 1e-4 * logits[0].abs().max(), 0)  # smaller gaps are rounding error

    signs: tuple[Literal[1, -1], ...] = (1, -1) if class_count == 2 and len(other_indices) else (1,)
    candidates = [(sign, sign * offsets) for sign in signs] + [(signs[0], torch.zeros_like(offsets))]
    agreements = [float(((sign * logits + shift).argmax(1) == labels).double().mean()) for sign, shift in candidates]
    sign, offsets = candidates[agreements.index(max(agreements))]
    return sign, tuple(offsets.tolist()), max(agreements) >= MIN_AGREEMENT


class LogitRecorder(TorchFunctionMode):
    """Records the input of each sigmoid and softmax, since saturated probabilities no longer determine it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[bool, Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        if name in ("sigmoid", "softmax") and args and result.ndim:
            axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
            if name == "sigmoid" or (result.ndim == 2 and axis in (1, -1)):
                self.calls.append((name == "softmax", args[0].clone(), result))
        return result

    def find_logits(self, probabilities: Tensor, is_softmax: bool) -> Tensor | None:
        """Return the logits of ``probabilities``, if they are the unmodified result of a recorded call."""
        for call_is_softmax, logits, result in self.calls:
            is_view = get_view_base(probabilities) is result and probabilities.is_contiguous()
            is_whole_view = is_view and result.is_contiguous() and probabilities.numel() == result.numel()
            is_same = (probabilities is result or is_whole_view) and call_is_softmax == is_softmax
            if is_same and not result.is_inference() and not get_version(result):
                return logits
        return None


def convert_to_logits(probabilities: Tensor, is_softmax: bool) -> Tensor:
    tiny = torch.finfo(probabilities.dtype).tiny
    logits = probabilities.clamp(min=tiny).log()
    return logits if is_softmax else logits - (1 - probabilities).clamp(min=tiny).log()


def compute_reconstruction_error(reconstruction: Tensor, x: Tensor) -> Tensor:
    """Return each example's mean squared error, shaped (examples, 1)."""
    if reconstruction.numel() != x.numel():
        raise InputError(
            f'output_kind="reconstruction" needs an output of the input\'s size, {tuple(x.shape[1:])}, '
            f"and the model gave {tuple(reconstruction.shape[1:])}."
        )
    if reconstruction.shape != x.shape and reconstruction.shape == x.movedim(1, -1).shape:
        x = x.movedim(1, -1)
    errors = F.mse_loss(reconstruction.reshape(x.shape).to(x.dtype), x, reduction="none")
    return errors.reshape(len(x), -1).mean(1, keepdim=True)
