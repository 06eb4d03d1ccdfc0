"""Selects which of a model's outputs hold its class scores and its label. Test labels play no part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from shaketable.core.classes import find_class_indices
from shaketable.errors import InputError, suggest_choice

OutputKind = Literal["logits", "probabilities", "labels", "multi-label", "reconstruction", "regression"]
Tolerance = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
SCORE_NAMES = ("logits", "scores", "probabilities", "probs", "output_probability")
"""Output names that identify class scores, in order of preference."""


@dataclass(frozen=True)
class OutputOptions:
    """What the user states about a model's output. ``docs/models.md`` defines the first three fields."""

    output: str | int | None = None
    output_kind: OutputKind | None = None
    threshold: float | None = None
    classes: tuple[str, ...] = ()
    """The class names that the user or the model states."""
    healthy: tuple[int, ...] = ()
    """The indices of the healthy classes."""
    is_novelty: bool = False
    """Whether ``threshold`` is that of a novelty detector, whose alarm may be on either side of it."""
    tolerance: float | None = None
    """For a regression model without a threshold, the largest error that counts as correct."""

    def __post_init__(self) -> None:
        if self.output_kind == "regression" and (self.threshold is None) == (self.tolerance is None):
            raise InputError(
                'output_kind="regression" needs either tolerance, the largest error that counts as correct, or '
                "threshold, the value above which the output is an alarm."
            )
        if self.tolerance is not None and self.output_kind != "regression":
            raise InputError('tolerance needs output_kind="regression".')
        if self.output_kind == "reconstruction" and self.threshold is None:
            raise InputError(
                'output_kind="reconstruction" needs threshold, the mean squared error above which there is an alarm.'
            )
        if self.output_kind == "labels" and self.threshold is not None:
            raise InputError('threshold applies to scores, and does not go with output_kind="labels".')

    @property
    def has_threshold(self) -> bool:
        """Whether the decision compares scores with a threshold or a true value, which replaces any label output."""
        return self.threshold is not None or self.tolerance is not None or self.output_kind == "multi-label"


NO_OPTIONS = OutputOptions()


def flatten_outputs(
    output: Any, name: str = "", sequence_types: tuple[type[Any], ...] = (tuple, list)
) -> dict[str, Any]:
    """Return the leaves of a nested output by name. Tuple items are named by index, and nested names join with dots."""
    items: Mapping[Any, Any]
    if isinstance(output, Tensor) or (isinstance(output, list) and output and all(map(np.isscalar, output))):
        return {name: output}
    if isinstance(output, Mapping):
        items = output
    elif isinstance(output, sequence_types):
        items = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    elif is_dataclass(output):
        items = {field.name: getattr(output, field.name) for field in fields(output)}
    elif isinstance(output, SimpleNamespace):
        items = vars(output)
    elif hasattr(output, "logits"):
        items = {**getattr(output, "__dict__", {}), "logits": output.logits}
    else:
        return {name: output}
    nested = (
        flatten_outputs(item, f"{name}.{key}" if name else str(key), sequence_types) for key, item in items.items()
    )
    return {key: leaf for leaves in nested for key, leaf in leaves.items()}


def convert_to_tensor(value: Any, x: Tensor, classes: Sequence[str]) -> Any:
    """Convert a list or array with one value an example, such as a label. Other outputs are returned as they are."""
    if not isinstance(value, list | np.ndarray) or np.size(value) != len(x):
        return value
    values = np.ravel(value)
    is_name = values.dtype.kind in "OSU"
    return torch.tensor(
        find_class_indices(values, classes, "The model's prediction") if is_name else values, device=x.device
    )


def find_output_name(output: str | int, names: list[str]) -> str:
    """Return the name that the ``output`` option refers to, by name or by index."""
    if isinstance(output, int):
        if not -len(names) <= output < len(names):
            raise InputError(f"output={output} is out of range: the model has {len(names)} outputs.")
        return names[output]
    if output not in names:
        hint = "It returns one unnamed output." if names == [""] else suggest_choice(output, names)
        raise InputError(f"The model has no output {output!r}. {hint}")
    return output


class OutputSelection(nn.Module):
    """Selects one output of a model, by name or by index."""

    def __init__(self, output: str | int) -> None:
        super().__init__()
        self.output = output

    def forward(self, output: Any) -> Any:
        outputs = flatten_outputs(output)
        return outputs[find_output_name(self.output, list(outputs))]


def select_outputs(outputs: Mapping[str, Any], x: Tensor, options: OutputOptions) -> tuple[str, str | None]:
    """Return the name of the output to read, and the name of a label output that overrides it, if there is one."""
    tensors = {name: value for name, value in outputs.items() if isinstance(value, Tensor)}
    selected = None if options.output is None else find_output_name(options.output, list(outputs))
    if not tensors or (selected is not None and selected not in tensors):
        value = outputs[selected] if selected is not None else next(iter(outputs.values()), None)
        raise InputError(f"The model returns {type(value).__name__}, where a tensor of class scores is needed.")
    if len(tensors) == 1:
        return next(iter(tensors)), None

    batched = {name: value for name, value in tensors.items() if len(x) == 1 or value.shape[:1] == x.shape[:1]}
    discrete = [name for name, value in batched.items() if is_discrete(name, batched, len(x))]
    labels = [name for name in discrete if batched[name].numel() == len(x)]
    heads = _find_score_heads({name: batched[name] for name in batched if name not in discrete}, x, options)

    if options.has_threshold:
        return selected or _get_unique_name(heads, tensors), None
    if selected in labels or options.output_kind == "labels":
        label = selected or _get_unique_name(labels, tensors)
        return (heads[0], label) if len(heads) == 1 and heads != [label] else (label, None)
    if selected is not None:
        if heads != [selected]:  # a label may belong to another head
            labels = [name for name in labels if _follows_scores(batched[name], tensors[selected], len(x))]
        if labels:
            return selected, _get_unique_name(labels, tensors)
    if selected is not None or not discrete:
        head = selected or _get_unique_name(heads, tensors)
        check_sibling_outputs(head, {**batched, head: tensors[head]}, len(x), options)
        return head, None
    label = _get_unique_name(labels, tensors)
    return (_get_unique_name(heads, tensors), label) if heads else (label, None)


def check_sibling_outputs(head: str, outputs: Mapping[str, Tensor], example_count: int, options: OutputOptions) -> None:
    """Raise ``InputError`` if another output indicates that the decision is not the argmax of the output ``head``."""
    columns = {name: value.detach().reshape(example_count, -1).double() for name, value in outputs.items()}
    scores = columns.pop(head)
    for name, other in columns.items():
        if options.output_kind is None and other.shape == scores.shape and scores.shape[1] > 1:
            is_indicator = bool((other * (1 - other) == 0).all()) and not _is_normalization(scores, other)
            if is_indicator or torch.allclose(scores.sigmoid(), other, rtol=1e-4, atol=1e-7):
                raise InputError(
                    f"The output {name!r} has an independent value for each column of {head!r}. Give "
                    'output_kind="multi-label" if each is compared with a threshold, or output_kind="logits" if the '
                    "largest is the prediction."
                )
        is_probability = "prob" in name.lower() or name.lower() in SCORE_NAMES
        is_same_width = max(2, other.shape[1]) == max(2, scores.shape[1])
        if options.output is None and is_probability and is_same_width and not _has_same_boundaries(scores, other):
            raise InputError(
                f"The outputs {head!r} and {name!r} have different decision boundaries. Name the one that the "
                f"deployed decision uses, as in output={name!r}."
            )


def _has_same_boundaries(scores: Tensor, other: Tensor) -> bool:
    """Return whether two outputs, each logits or probabilities, differ only by normalisation and a temperature."""

    def convert_to_margins(values: Tensor) -> Tensor:
        if ((values >= 0) & (values <= 1)).all() and (values.shape[1] == 1 or (values.sum(1) - 1).abs().max() < 0.01):
            if values.shape[1] == 1:  # near 1, the complement is imprecise
                values = torch.cat([(1 - values).where(values < 0.9999, torch.nan), values], 1)
            values = values.log().where(values > 1e-30, torch.nan)
        return values if values.shape[1] == 1 else values[:, 1:] - values[:, :1]

    if _is_normalization(scores, other) or _is_normalization(other, scores):
        return True
    margins = torch.stack([convert_to_margins(scores).flatten(), convert_to_margins(other).flatten()])
    first, second = margins[:, margins.isfinite().all(0)]
    scale = (first @ second) / (first @ first)
    # Margins that are all equal fit an offset as well as a temperature.
    is_determined = len(first) > 1 and bool(first.std() > 0.05 * first.abs().max())
    return is_determined and bool(scale > 0) and torch.allclose(scale * first, second, rtol=1e-3, atol=1e-3)


def is_discrete(name: str, outputs: Mapping[str, Tensor], example_count: int) -> bool:
    """Return whether an output is a label. A float label has no gradient, and is also named like a label, is only
    0 and 1, or is the argmax of another output.
    """
    value = outputs[name]
    if not value.is_floating_point():
        return True
    if value.shape[1:].numel() != 1 or value.requires_grad or value.frac().any():
        return False
    if any(word in name.lower() for word in ("label", "alarm", "pred")) or (value * (1 - value) == 0).all():
        return True
    scores = (other for other in outputs.values() if other.is_floating_point() and other.numel() > 2 * example_count)
    return value.numel() == example_count and any(_follows_scores(value, other, example_count) for other in scores)


def _get_unique_name(candidates: list[str], tensors: Mapping[str, Tensor]) -> str:
    if len(candidates) == 1:
        return candidates[0]
    listing = ", ".join(f"{name} {tuple(value.shape[1:])}" for name, value in tensors.items())
    example = (candidates or list(tensors))[0]
    raise InputError(
        f"The model has the outputs {listing}, and more than one reading of them is possible. Name the one that the "
        f"deployed decision uses, as in output={example if example.isdigit() else repr(example)}."
    )


def _find_score_heads(heads: dict[str, Tensor], x: Tensor, options: OutputOptions) -> list[str]:
    """Return the names of the floating-point outputs that may be the scores, each distinct decision once."""
    if options.output_kind == "reconstruction":
        return [name for name, value in heads.items() if value.numel() == x.numel()]
    heads = {name: value for name, value in heads.items() if sum(size > 1 for size in value.shape[1:]) < 2}
    if named := [name for name in SCORE_NAMES if name in heads]:
        # The threshold's unit differs between logits and probabilities.
        if options.threshold is not None or options.tolerance:
            return named
        heads = {name: heads[name] for name in named}
        if named[0] == "logits":
            return named[:1]
    widths = {name: value.numel() // len(x) for name, value in heads.items()}
    names = [
        name
        for name in heads
        if not any(widths[other] < widths[name] and _feeds_layer(heads[name], heads[other]) for other in heads)
    ]
    if options.classes:
        count = len(options.classes)
        allowed = {count, count - 1} if count == 2 or options.output_kind == "multi-label" else {count}
        names = [name for name in names if widths[name] in allowed]
    if options.threshold is not None or options.tolerance:
        return names
    columns = {name: heads[name].detach().reshape(len(x), -1).double() for name in names}
    distinct: list[str] = []
    for name in sorted(names, key=lambda name: bool((columns[name] >= 0).all() and (columns[name] <= 1).all())):
        if not any(_is_normalization(columns[other], columns[name]) for other in distinct):
            distinct.append(name)
    return distinct


def _feeds_layer(features: Tensor, output: Tensor) -> bool:
    """Return whether ``output`` is computed from ``features`` through a dense or convolutional layer."""
    pending: list[tuple[Any, bool]] = [(output.grad_fn, False)]
    visited = set()
    while pending:
        node, has_layer = state = pending.pop()
        if node is None or state in visited:
            continue
        if has_layer and node is features.grad_fn:
            return True
        visited.add(state)
        has_layer = has_layer or node.name().startswith(("Addmm", "Mm", "Mv", "Convolution"))
        pending += [(parent, has_layer) for parent, _ in node.next_functions]
    return False


def _is_normalization(logits: Tensor, other: Tensor) -> bool:
    """Return whether ``other`` is the softmax, log-softmax or (for one column) sigmoid of ``logits``."""
    if logits.shape != other.shape:
        return False
    candidates = [logits.sigmoid()] if logits.shape[1] == 1 else [logits.softmax(1), logits.log_softmax(1)]
    return any(torch.allclose(candidate, other, rtol=1e-4, atol=1e-7) for candidate in (logits, *candidates))


def _follows_scores(label: Tensor, scores: Tensor, example_count: int) -> bool:
    columns = scores.reshape(example_count, -1)
    predictions = columns.argmax(1) if columns.shape[1] > 1 else columns[:, 0] > 0
    return bool((predictions == label.flatten()).float().mean() > 0.5)
