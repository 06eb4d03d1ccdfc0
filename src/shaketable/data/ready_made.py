"""Splits ready-made examples, which may repeat or overlap."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import sha256
from itertools import groupby, pairwise
from typing import Any, get_args

import torch
from numpy.typing import NDArray

from shaketable.core.examples import Dataset, Examples
from shaketable.data.label_map import Classes
from shaketable.data.labelled import LabelledExamples
from shaketable.data.recordings import Part, find_overlaps
from shaketable.data.spelling import fold_text, join_names
from shaketable.data.splits import TRAIN, VALIDATION, Member, Split, assign_group_splits, describe_split
from shaketable.errors import InputError

MIN_RUN_SIZE, MIN_RUN_SIZE_FOR_GAP = 5, 20
PartIndices = dict[Part, list[int]]


def split_examples(source: LabelledExamples, split: Split, healthy: Sequence[str], declared: Sequence[str]) -> Dataset:
    """Return the split data set. A run, the examples of one class in one group, is split like a recording."""
    labels = name_numeric_labels(source.labels, declared)
    classes = Classes.from_labels(labels, healthy, declared)
    labels = [classes[label] for label in labels]
    groups = [fold_text(group) for group in source.groups] if source.groups else None
    unique_indices = find_unique_indices(source, labels)

    runs: dict[Member, list[int]] = defaultdict(list)
    for index in unique_indices:
        runs[Member(groups[index] if groups else "", labels[index], source.splits[index])].append(index)
    if split == "group" and not groups:
        raise InputError(f'{source.path} has no variable or column called group, which split = "group" needs.')
    splits = assign_group_splits(list(runs)) if split == "group" else {}
    run_parts = [run.split or splits.get(run.group) or ("test" if split == "test" else None) for run in runs]
    for (run, indices), part in zip(runs.items(), run_parts, strict=True):
        if part is None and len(indices) < MIN_RUN_SIZE:
            location = f" in the group {run.group!r}" if groups else ""
            raise InputError(
                f"{source.path}: {run.label!r} has {len(indices)} example(s){location}, too few to split by time. "
                'Use split = "group" or "test".'
            )
    parts = split_runs(zip(run_parts, runs.values(), strict=True), "validation" not in source.splits, use_gaps=True)
    if not parts["test"]:
        raise InputError(f"{source.path}: no example is left to test on.")

    fields: dict[str, Any] = {"rate": source.rate, "description": describe_examples(source, split, len(unique_indices))}
    if groups:
        fields["discontinuous_recordings"] = _find_discontinuous_groups(groups, labels, unique_indices, parts["test"])
    return build_dataset(source.x, labels, groups, parts, classes, **fields)


def _find_discontinuous_groups(
    groups: Sequence[str], labels: Sequence[str], indices: Sequence[int], test_indices: Sequence[int]
) -> tuple[str, ...]:
    """Return the groups in which another example of ``indices`` separates successive test examples of one label."""
    is_tested, names = set(test_indices).__contains__, []
    for name, group_indices in groupby(sorted(indices, key=groups.__getitem__), groups.__getitem__):
        tested = [(position, labels[index]) for position, index in enumerate(group_indices) if is_tested(index)]
        if any(label == other and end - start > 1 for (start, label), (end, other) in pairwise(tested)):
            names.append(name)
    return tuple(names)


def describe_examples(source: LabelledExamples, split: Split, unique_count: int) -> str:
    kind = f"windows at {source.rate:g} Hz" if source.rate else f"examples of {source.x.shape[1]:,} features"
    description = (
        f"{len(source.x):,} ready-made {kind} from {source.path.name}, {describe_split(split, source.splits)}."
    )
    if dropped := len(source.x) - unique_count:
        description += f" {dropped:,} were left out, since they repeat or overlap others."
    return description


def build_dataset(
    x: NDArray[Any], labels: list[str], groups: list[str] | None, parts: PartIndices, classes: Classes, **fields: Any
) -> Dataset:
    """Return the data set in which each part has its examples in file order. ``fields`` are passed to ``Dataset``."""
    class_indices = {name: position for position, name in enumerate(classes.names)}
    group_indices = {name: position for position, name in enumerate(dict.fromkeys(groups or ()))}
    examples = Examples(
        torch.from_numpy(x),
        torch.tensor([class_indices[label] for label in labels]),
        torch.tensor([group_indices[group] for group in groups]) if groups else None,
    )
    fields |= {part: examples[torch.tensor(sorted(indices), dtype=torch.int64)] for part, indices in parts.items()}
    healthy = tuple(range(len(classes.healthy)))
    return Dataset(classes=classes.names, healthy=healthy, recordings=tuple(group_indices), **fields)


def name_numeric_labels(labels: list[str], declared: Sequence[str]) -> list[str]:
    """Declared classes name the labels that are numbers: from 0, or from 1 as in MATLAB, if the labels show which."""
    if not declared or not all(map(str.isdecimal, set(labels))) or set(labels) & set(declared):
        return labels
    numbers = sorted(set(map(int, labels)))
    first = min(numbers[0], 1)
    if numbers[-1] - first >= len(declared) or (first and numbers[-1] < len(declared)):
        raise InputError(
            f"The labels are {join_names(map(str, numbers))}, which does not show how they match the {len(declared)} "
            "classes. List the numbers themselves in classes, or store names as the labels."
        )
    return [declared[int(label) - first] for label in labels]


def find_unique_indices(source: LabelledExamples, labels: Sequence[str]) -> list[int]:
    """Return the indices of the examples that overlap no earlier one. An overlap across stated splits is an error."""
    if source.x.ndim == 3 and not source.rate:
        raise InputError(f"{source.path} does not state the sample rate of its windows. Give rate in [data].")
    first: dict[tuple[bytes, str], int] = {}
    pairs = [
        (earlier, index)
        for index, example in enumerate(source.x)
        if (earlier := first.setdefault((sha256(example.tobytes()).digest(), labels[index]), index)) != index
    ]
    dropped = {index for _, index in pairs}
    if source.rate:
        pairs += [(min(pair), max(pair)) for pair in find_overlaps(source.x)]
    for earlier, later in sorted(pairs):
        splits = {source.splits[earlier], source.splits[later]}
        if "test" in splits and len(splits) > 1:
            raise InputError(
                f"{source.path}: examples {earlier:,} and {later:,}, counting from 0, share their samples but lie on "
                "both sides of the split. Cut the recordings into parts before cutting them into windows."
            )
        if earlier not in dropped:
            dropped.add(later)
    return [index for index in range(len(labels)) if index not in dropped]


def split_runs(runs: Iterable[tuple[Part | None, list[int]]], validate_on_tails: bool, use_gaps: bool) -> PartIndices:
    """Split by time each run that has no part. With ``use_gaps``, a long run omits one example before each boundary."""
    parts: PartIndices = {part: [] for part in get_args(Part)}
    for part, indices in runs:
        gap = use_gaps and len(indices) >= MIN_RUN_SIZE_FOR_GAP
        if part is None:
            middle, end = int(TRAIN * len(indices)), round((TRAIN + VALIDATION) * len(indices))
            parts["train"] += indices[: middle - gap]
            parts["validation"] += indices[middle : end - gap]
            parts["test"] += indices[end:]
        elif part == "train" and validate_on_tails:
            middle = round(TRAIN / (TRAIN + VALIDATION) * len(indices))
            parts["train"] += indices[: middle - gap]
            parts["validation"] += indices[middle:]
        else:
            parts[part] += indices
    return parts
