"""Matches a model's outputs to the data's classes, and rejects a model whose accuracy is near chance.

A constant prediction is trivially robust, so the robustness of such a model would be misleading.
"""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from torch import nn

from shaketable.core.classes import are_numeric_names
from shaketable.core.examples import Dataset, Examples
from shaketable.core.seeding import seed_generators
from shaketable.data.label_map import LabelMap, matches_pattern
from shaketable.errors import InputError, suggest_choice
from shaketable.harness.config.regression import check_model_kind
from shaketable.models.adapter import adapt_model
from shaketable.models.array_models import DETECTOR_CLASSES
from shaketable.models.novelty import Novelty
from shaketable.models.pipeline import Pipeline
from shaketable.models.state import preserve_state
from shaketable.models.training import apply_in_batches

MIN_SKILL = 0.2
"""The required fraction of the distance from chance accuracy to 100%."""
MAX_EXAMPLES_PER_CLASS = 256
"""The sample size for the accuracy of a model that the audit trained."""

NOVELTY_CAUSES = (
    "Its features do not separate damage from health, or the healthy test data differs from the healthy training "
    "data. Check healthy and the labels, or try other features or a longer window."
)
UNDERFITTING_CAUSES = (
    "It did not fit its training data. Increase steps, try another model, normalize or window, and check that the "
    "labels and channels are right."
)
OVERFITTING_CAUSES = (
    "It fits its training data ({accuracy:.0%}), but does not generalise. Check that the labels are conditions and "
    "that the training data covers the test data's operating conditions, or try more data or another model."
)
MISMATCH_CAUSES = """The likely causes are:
  - the order of its classes: give classes = [...], in the order of its outputs{order};
  - its normalisation: give normalize = "window" if it was trained on z-scored windows, or
    normalize = "recording" in [data] if on z-scored recordings, and check the units;
  - the sample rate: the audit's is {rate}, and must be the one that it was trained at;
  - the window's length: the audit's examples are shaped {shape}."""

CONDITION_PATTERNS = {
    "healthy": "healthy?|normal|baseline|normalbaseline|undamaged|intact|nofault|faultfree|good|ok|n|h|nc",
    "inner": "inner(?:race(?:way)?|ring)?|irf?|if|i",
    "outer": "outer(?:race(?:way)?|ring)?|orf?|of|o",
    "ball": "balls?|roller|rollingelement|bf?|ref?|ba|rf",
}
"""The usual spellings of a bearing's conditions, in lower case and without separators."""


def resolve_class_names(
    configured: tuple[str, ...] | None, declared: tuple[str, ...] | None, output_count: int, data: Dataset
) -> tuple[str, ...]:
    """Return the class of each output: the audit file's names, else the model's declared ones, else the data's."""
    if declared and (are_numeric_names(declared) or declared == ("False", "True")):
        declared = declared if set(data.classes) <= set(declared) else None  # bare numbers are indices, not names
    is_binary = output_count == 2 != len(data.classes)
    names = configured or declared or (DETECTOR_CLASSES if is_binary else data.classes)
    if len(names) != output_count:
        source = "classes lists" if configured else "the data has"
        raise InputError(
            f"It has {output_count} outputs, and {source} {len(names)}. Give classes = [...], one name for each output."
        )
    return names


def find_healthy_indices(names: tuple[str, ...], data: Dataset) -> tuple[int, ...]:
    """Return the indices of the data's healthy classes among a model's class names."""
    if are_numeric_names(names) and not set(data.classes) <= set(names):  # bare numbers are indices, not names
        return data.healthy
    matches = (_match_class(label, names, data) for label in data.healthy)
    return tuple(sorted({index for index in matches if index is not None}))


def get_model_classes(model: nn.Module) -> tuple[str, ...] | None:
    """Return the class of each output, or None for a model whose outputs are the data's classes."""
    return model.classes if isinstance(model, Pipeline) else None


def relabel_dataset(data: Dataset, classes: tuple[str, ...] | None) -> Dataset:
    """Return ``data`` with each label replaced by the index of its match in ``classes``."""
    if classes is None or classes == data.classes:
        return data
    matches = _match_classes(classes, data)
    if None in matches:
        raise InputError(_describe_unmatched_class(classes, data, matches))
    output_indices = [index for index in matches if index is not None]
    table = data.test.y.new_tensor(output_indices)
    healthy = tuple(dict.fromkeys(output_indices[label] for label in data.healthy))
    return replace(data.map_splits(lambda split: replace(split, y=table[split.y])), classes=classes, healthy=healthy)


def _match_classes(names: tuple[str, ...], data: Dataset) -> list[int | None]:
    """Return the index in ``names`` of each class of ``data``, or None for a class that has no match."""
    if len({name.strip().casefold() for name in names}) < len(names):
        raise InputError(f"classes names one class twice: {list(names)}.")
    matches = [_match_class(label, names, data) for label in range(len(data.classes))]
    healthy_outputs = {matches[label] for label in data.healthy} - {None}
    if len(names) == 2 and None in matches:
        # One output for health and one for every kind of damage, as long as the second is not named as one kind.
        if names == DETECTOR_CLASSES:
            if not data.healthy:
                raise InputError(
                    "It only tells healthy from damaged, so the data must say which is which: set data.healthy."
                )
            return [int(label not in data.healthy) for label in range(len(matches))]
        if len(matches) > 2 and len(healthy_outputs) == 1 and set(matches) - {None} == healthy_outputs:
            healthy_index = int(1 in healthy_outputs)
            return [healthy_index if label in data.healthy else 1 - healthy_index for label in range(len(matches))]
    for label, index in enumerate(matches):
        if index is not None and index in healthy_outputs and label not in data.healthy:
            raise InputError(
                f"Its class {names[index]!r} matches both a healthy class and the damaged class "
                f"{data.classes[label]!r}. Change data.healthy, or rename the classes with data.label_map."
            )
    return matches


def _match_class(label: int, names: tuple[str, ...], data: Dataset) -> int | None:
    """Match by name, then by bearing condition and fault size, then by condition alone. A match must be unique."""
    name = data.classes[label]
    candidates = [
        [other == name for other in names],
        [_normalize_name(other) == _normalize_name(name) for other in names],
    ]
    if (condition := _parse_condition(name)) and (condition[0] != "healthy" or label in data.healthy):
        conditions = list(map(_parse_condition, names))
        candidates += [[other == key for other in conditions] for key in (condition, (condition[0], None))]
    is_match = next(filter(any, candidates), [])
    return is_match.index(True) if sum(is_match) == 1 else None


def _normalize_name(name: str) -> str:
    return name.strip().casefold().removesuffix(".0")


def _parse_condition(name: str) -> tuple[str, int | None] | None:
    """Parse a whole name such as ``Inner race``, ``IR007`` or ``inner-0.007`` into a condition and a size in mils."""
    text = re.sub(r"[\s_-]", "", name.casefold())
    for condition, pattern in CONDITION_PATTERNS.items():
        suffix = "" if condition == "healthy" else r"(?:fault|defect|damage)?(?:(?:0\.)?(0\d\d)(?:@6)?)?"
        if match := re.fullmatch(f"(?:{pattern}){suffix}", text):
            return condition, int(match[1]) if match.lastindex else None
    return None


def _describe_unmatched_class(names: tuple[str, ...], data: Dataset, matches: list[int | None]) -> str:
    name = data.classes[matches.index(None)]
    return f"The data's class {name!r} is not among the classes. {suggest_choice(name, names)}"


def _suggest_label_map(
    names: tuple[str, ...], data: Dataset, matches: list[int | None], confusion: NDArray[np.float64]
) -> LabelMap:
    """Map each unmatched class to the output that the model predicts most often for it.

    Classes that differ only in a trailing size share a pattern. Outputs that match no class are preferred, and a
    healthy class never shares an output with a damaged one.
    """
    labels_by_pattern = defaultdict(list)
    for label, name in enumerate(data.classes):
        if matches[label] is None:
            pattern = re.sub(r"(?<=[-_])\d+(\.\d+)?$", "*", name)
            members = [index for index, other in enumerate(data.classes) if matches_pattern(other, pattern)]
            is_uniform = len({(matches[index], index in data.healthy) for index in members}) == 1
            predictions = {int(confusion[index].argmax()) for index in members}
            labels_by_pattern[pattern if is_uniform and len(predictions) == 1 else name].append(label)
    is_healthy = {index: label in data.healthy for label, index in enumerate(matches) if index is not None}
    patterns = {}
    for pattern, labels in sorted(labels_by_pattern.items(), key=lambda item: item[1][0] not in data.healthy):
        healthy = labels[0] in data.healthy
        *_, output = max(
            (is_healthy.get(index, healthy) == healthy, index not in matches, count, index)
            for index, count in enumerate(confusion[labels].sum(0))
        )
        patterns[pattern], is_healthy[output] = names[output], healthy
    return LabelMap(patterns)


def check_plausibility(model: nn.Module, data: Dataset, label_map: LabelMap | None = None) -> None:
    """Raise ``InputError`` if the model's classes do not match the data's, or if its accuracy is near chance.

    ``label_map`` is the one that ``data`` was loaded with. The replacement that an error suggests includes it.
    """
    if check_model_kind(model, data):
        return
    names = get_model_classes(model) or data.classes
    matches = None if names == data.classes else _match_classes(names, data)
    step, adapter = max(1, len(data.test) // 2000), adapt_model(model, data.test.x[:8])
    predictions = apply_in_batches(lambda x: adapter(x).prediction, data.test.x[::step]).cpu().numpy()

    def compute_confusion(dataset: Dataset) -> NDArray[np.float64]:
        counts = np.zeros((len(dataset.classes), len(names)))
        np.add.at(counts, (dataset.test.y[::step].cpu().numpy(), predictions), 1)
        return counts

    if matches and None in matches:
        suggestion = _suggest_label_map(names, data, matches, compute_confusion(data))
        raise InputError(
            f"{_describe_unmatched_class(names, data, matches)} Correct classes, or set this line in [data]. It is "
            "inferred from the model's predictions, so check each pair:\n"
            + (label_map or LabelMap()).compose_with(suggestion).format_toml()
        )
    data = relabel_dataset(data, names)
    confusion = compute_confusion(data)
    is_present = confusion.any(1)
    recalls = confusion / confusion.sum(1, keepdims=True).clip(min=1)
    accuracy, chance = recalls.diagonal()[is_present].mean(), 1 / max(2, int(is_present.sum()))
    classes, outputs = linear_sum_assignment(recalls + 1e-9 * np.eye(len(recalls)), maximize=True)
    reordered_accuracy = recalls[classes, outputs][is_present].mean()
    is_misordered = is_present.sum() > 1 and reordered_accuracy > max(0.9, accuracy + 0.1)
    if _is_near_chance(accuracy, chance) or is_misordered:
        order = [data.classes[label] for label in outputs.argsort()]
        hint = f" (as {order} it would get {reordered_accuracy:.0%})" if is_misordered else ""
        rate = "not set" if data.rate is None else f"{data.rate:g} Hz"
        raise InputError(
            f"With no attack its accuracy is {accuracy:.0%}, averaged over the classes, where chance is {chance:.0%}. "
            + MISMATCH_CAUSES.format(order=hint, rate=rate, shape=tuple(data.test.x.shape[1:]))
        )


def check_trained_accuracy(model: nn.Module, data: Dataset) -> None:
    """Raise ``InputError`` if the balanced accuracy of a model that the audit trained is near chance.

    Chance is undefined for one class, so the training set replaces a test set of one class. If that has one
    class too, as for a novelty detector on healthy data, nothing is checked.
    """
    if check_model_kind(model, data):
        return
    data = relabel_dataset(data, get_model_classes(model))
    examples = next((split for split in (data.test, data.train) if len(split.y.unique()) > 1), None)
    if examples is None:
        return
    accuracy, chance = _compute_balanced_accuracy(model, examples, len(data.classes))
    if not _is_near_chance(accuracy, chance):
        return
    causes = UNDERFITTING_CAUSES
    if any(isinstance(layer, Novelty) for layer in model.modules()):
        causes = NOVELTY_CAUSES
    elif len(data.train):
        train_accuracy, train_chance = _compute_balanced_accuracy(model, data.train, len(data.classes))
        if not _is_near_chance(train_accuracy, train_chance):
            causes = OVERFITTING_CAUSES.format(accuracy=train_accuracy)
    raise InputError(
        f"After training, with no attack, the model's accuracy is {accuracy:.0%}, averaged over the classes, where "
        f"chance is {chance:.0%}, so its robustness is not measured. {causes}"
    )


def _is_near_chance(accuracy: float, chance: float) -> bool:
    return accuracy < chance + MIN_SKILL * (1 - chance)


def _compute_balanced_accuracy(model: nn.Module, examples: Examples, class_count: int) -> tuple[float, float]:
    """Return the mean recall over the classes in ``examples``, and its value for a constant prediction."""
    recalls = []
    with torch.no_grad(), seed_generators(0), preserve_state(model):
        adapter = adapt_model(model, examples.x[:8], class_count)
        for label in examples.y.unique():
            indices = (examples.y == label).nonzero()[:, 0]
            x = examples.x[indices[:: -(-len(indices) // MAX_EXAMPLES_PER_CLASS)]]
            predictions = apply_in_batches(lambda batch: adapter(batch).prediction, x)
            recalls.append(float((predictions == label).float().mean()))
    return sum(recalls) / len(recalls), 1 / len(recalls)
