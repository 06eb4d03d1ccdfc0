"""Data sets with a continuous target, such as remaining life or damage severity. They are split by whole groups."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shaketable.core.examples import Dataset, Examples
from shaketable.data.entry import Entry
from shaketable.data.label_map import Classes
from shaketable.data.labelled import LabelledExamples
from shaketable.data.ready_made import PartIndices, build_dataset, describe_examples, find_unique_indices
from shaketable.data.recordings import Part
from shaketable.data.spelling import fold_text, join_names
from shaketable.data.splits import TEST, Split
from shaketable.errors import InputError
from shaketable.records.terms import REGRESSION_CLASSES

GROUPS_PER_VALIDATION_GROUP = 6
MIN_GROUPS_FOR_VALIDATION = 4
"""With fewer training groups, the validation part is empty. The tail of a group is the end of its life, which the
training part cannot do without."""


def parse_value(text: str, location: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{location} has the target {text!r}, which is not a finite number.")
    return value


def assign_parts(groups: Sequence[str] | None, stated: Sequence[Part | None], split: Split) -> list[Part]:
    """Return the part of each example or file. A stated part takes precedence, and its group follows it.

    Of the other groups, in order of first appearance, 40% are tested. They are evenly spaced, since files tend to list
    machines by operating condition.
    """
    if not all(stated) and (split == "time" or (split == "group" and groups is None)):
        raise InputError(
            "A continuous target is split by whole machines or recordings, since a split by time would test only the "
            'end of each life. Give split = "group" with a group for each example, or split = "test".'
        )
    if groups is None:
        return [part or "test" for part in stated]
    parts: dict[str, Part] = {}
    for group, part in zip(groups, stated, strict=True):
        if part and parts.setdefault(group, part) != part and "test" in (part, parts[group]):
            raise InputError(f"The group {group!r} lies on both sides of the split. Put all of it in one part.")
    undecided = [group for group in dict.fromkeys(groups) if group not in parts]
    if split == "group":
        if len(set(groups)) < 2:
            raise InputError(f'split = "group" needs at least 2 groups, and there is only {groups[0]!r}.')
        test_count = max(1, round(TEST * len(set(groups)))) - list(parts.values()).count("test")
        parts |= dict.fromkeys(_select_evenly(undecided, test_count), "test")
        training = [group for group in undecided if group not in parts]
        parts |= dict.fromkeys(training, "train")
        if len(training) >= MIN_GROUPS_FOR_VALIDATION and "validation" not in stated:
            validation_count = max(1, len(training) // GROUPS_PER_VALIDATION_GROUP)
            parts |= dict.fromkeys(_select_evenly(training, validation_count), "validation")
    return [part or parts.get(group, "test") for group, part in zip(groups, stated, strict=True)]


def split_continuous_examples(source: LabelledExamples, split: Split, target: str) -> Dataset:
    """Return the data set of ready-made examples whose labels are the values of ``target``."""
    values = [parse_value(label, f"{source.path}: example {index:,}") for index, label in enumerate(source.labels)]
    groups = [fold_text(group) for group in source.groups] if source.groups else None
    example_parts = assign_parts(groups, source.splits, split)
    labels = [REGRESSION_CLASSES[0]] * len(values)
    unique_indices = find_unique_indices(replace(source, splits=list(example_parts)), labels)
    parts: PartIndices = {"train": [], "validation": [], "test": []}
    for index in unique_indices:
        parts[example_parts[index]].append(index)
    if not parts["test"]:
        raise InputError(f"{source.path}: no example is left to test on.")

    description = describe_examples(source, split, len(unique_indices))
    classes = Classes.from_labels(labels, (), REGRESSION_CLASSES)
    data = build_dataset(source.x, labels, groups, parts, classes, rate=source.rate, description=description)
    table = torch.tensor(values, dtype=torch.float64)
    splits = {part: replace(getattr(data, part), values=table[indices]) for part, indices in parts.items()}
    return _describe_target(
        replace(data, train=splits["train"], validation=splits["validation"], test=splits["test"]), target
    )


def split_continuous_entries(entries: Sequence[Entry], split: Split, target: str) -> list[Entry]:
    """Return the entries with their parts, and with one spelling for each value of their labels."""
    if fold_text(target) != "label":
        raise InputError(
            f"target = {target!r} names a column or variable in one file of ready-made examples. Here, give target = "
            '"label", with each value in the label column of the manifest or as the name of a directory.'
        )
    parts = assign_parts([entry.group or entry.name for entry in entries], [entry.split for entry in entries], split)
    return [
        replace(entry, label=repr(parse_value(entry.label, entry.name)), split=part)
        for entry, part in zip(entries, parts, strict=True)
    ]


def convert_classes_to_values(data: Dataset, entries: Sequence[Entry]) -> Dataset:
    """Return ``data``, which was read from ``entries`` with one class for each value, with continuous targets.

    The windows of one group count as one recording, since snapshots of one machine are not independent.
    """
    table = torch.tensor(list(map(float, data.classes)), dtype=torch.float64)
    owners = data.recordings
    if data.rate is not None:  # there is one recording for each entry
        owners = tuple(entry.group or name for entry, name in zip(entries, data.recordings, strict=True))
    indices = {name: index for index, name in enumerate(dict.fromkeys(owners))}
    group_table = torch.tensor([indices[name] for name in owners], dtype=torch.int64)

    def convert_part(part: Examples) -> Examples:
        groups: Tensor | None = None if part.groups is None else group_table[part.groups]
        return Examples(part.x, torch.zeros_like(part.y), groups, table[part.y])

    converted = Dataset(
        train=convert_part(data.train),
        validation=convert_part(data.validation),
        test=convert_part(data.test),
        rate=data.rate,
        frequencies=data.frequencies,
        description=data.description,
        classes=REGRESSION_CLASSES,
        healthy=(),
        recordings=tuple(indices),
    )
    return _describe_target(converted, "value")


def check_continuous_options(**options: object) -> None:
    """Raise ``InputError`` if any of ``options``, which need classes or whole recordings, is set."""
    if names := [name for name, value in options.items() if value not in (None, [], {})]:
        raise InputError(f"A continuous target does not go with {join_names(names)} in [data].")


def _describe_target(data: Dataset, target: str) -> Dataset:
    values = data.train.values
    assert values is not None
    return replace(data, target_name=target, training_mean=float(values.mean()) if len(values) else None)


def _select_evenly(names: Sequence[str], count: int) -> list[str]:
    """Return the middle name of each of ``count`` equal intervals."""
    count = min(count, len(names))
    return [names[(2 * index + 1) * len(names) // (2 * count)] for index in range(count)]
