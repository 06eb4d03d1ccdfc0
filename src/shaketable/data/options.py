"""The options of ``[data]`` that work for any source, plug-ins included, because they are applied to its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt

from shaketable.core.examples import Dataset, Examples
from shaketable.data.label_map import LabelMap
from shaketable.data.splits import WindowedDataset
from shaketable.errors import InputError
from shaketable.records.alarms import MIN_SEQUENCES_PER_RUN

NORMALIZED_UNIT = "SD"
"""One standard deviation of the recording that an example was cut from."""


def load_dataset(
    source: Callable[..., Dataset],
    source_options: Mapping[str, Any],
    *,
    label_map: dict[str, str | int] | None = None,
    healthy: list[str | int] | str | int | None = None,
    classes: list[str | int] | None = None,
    normalize: Literal["none", "recording"] = "none",
    max_test_examples: PositiveInt | None = None,
) -> Dataset:
    """Call ``source`` with ``source_options``, then relabel, normalise and subsample its result, in that order."""
    mapping, options = LabelMap(label_map or {}), dict(source_options)
    names = {"healthy": to_names(healthy), "classes": to_names(classes)}
    for key in names.keys() & options.keys() if label_map else ():
        value = to_names(options[key])
        # The source does not know the mapped names. It needs classes that list its own labels, to name numbered ones.
        if any(map(mapping.is_target, value)) and (key == "healthy" or mapping.map_option(value) == value):
            names[key], options[key] = value, []
    if (data := source(**options)).is_regression:
        from shaketable.data.continuous import check_continuous_options  # it imports pandas and scipy.io

        check_continuous_options(label_map=label_map, normalize=None if normalize == "none" else normalize, **names)
    data = mapping.relabel_dataset(data, names["healthy"], names["classes"])
    if normalize == "recording":
        data = normalize_recordings(data)
    return data if max_test_examples is None else limit_test_examples(data, max_test_examples)


def to_names(value: Sequence[str | int] | str | int | None) -> list[str]:
    """Return the value of ``healthy`` or ``classes`` as a list of strings."""
    return [] if value is None else [str(value)] if isinstance(value, str | int) else list(map(str, value))


def normalize_recordings(data: Dataset) -> Dataset:
    """Z-score each channel of each recording.

    Test windows use the statistics of the whole recording, as a deployed model does. Training and validation windows
    use those of the samples outside the test part, so that they do not depend on test data.
    """
    if not isinstance(data, WindowedDataset):
        raise InputError(
            'normalize = "recording" needs whole recordings, but this source gives ready-made examples. Normalise '
            'the recordings before cutting them, or set normalize = "window" in [[model]].'
        )

    def normalize_part(part: Examples, moments: NDArray[np.float64]) -> Examples:
        mean, deviation = torch.from_numpy(moments).to(part.x)[part.groups].unsqueeze(-1).unbind(1)
        return replace(part, x=(part.x - mean).div_(deviation.where(deviation > 0, 1)))

    return replace(
        data,
        train=normalize_part(data.train, data.training_moments),
        validation=normalize_part(data.validation, data.training_moments),
        test=normalize_part(data.test, data.recording_moments),
        unit=NORMALIZED_UNIT,
        description=f"{data.description} Each recording is z-scored, so amplitudes and absolute budgets are in "
        f"standard deviations ({NORMALIZED_UNIT}) of its unperturbed signal.",
    )


def limit_test_examples(data: Dataset, max_count: int) -> Dataset:
    """Keep ``max_count`` test examples, divided evenly among the classes and then among each class's recordings.

    The selection keeps the order and the groups, on which the confidence bounds depend. It takes one random example
    from each of equal intervals of a recording: a prefix would miss drift, and a fixed stride a periodic failure.
    """
    if len(data.test) <= max_count:
        return data
    labels = data.test.y.cpu().numpy()
    groups = np.zeros_like(labels) if data.test.groups is None else data.test.groups.cpu().numpy()
    if max_count < (class_count := len(np.unique(labels))):
        raise InputError(
            f"max_test_examples = {max_count} would leave a class untested: the test part has {class_count} classes."
        )
    generator = np.random.default_rng(0)  # independent of the audit's seed, so that every run tests the same examples
    selected = []
    for class_indices, class_quota in _allocate_quota(np.arange(len(labels)), labels, max_count, generator):
        for indices, quota in _allocate_quota(class_indices, groups, class_quota, generator):
            edges = np.arange(quota + 1) * len(indices) // quota
            selected.append(indices[generator.integers(edges[:-1], edges[1:])])
    return replace(
        data,
        test=data.test[torch.from_numpy(np.sort(np.concatenate(selected)))],
        description=f"{data.description} {max_count:,} of the {len(labels):,} test examples are used, spread evenly "
        f"over {'' if data.is_regression else 'classes and '}recordings.",
    )


def limit_test_runs(data: Dataset, max_count: int, sequence_length: int) -> Dataset:
    """Keep up to ``max_count`` test examples, divided evenly among the classes, as one contiguous run per recording.

    Every recording must have at least ``sequence_length`` examples, and so does every run. Recordings are left
    out where the runs would otherwise have fewer than ``MIN_SEQUENCES_PER_RUN`` sequences.
    """
    if len(data.test) <= max_count:
        return data
    assert data.test.groups is not None
    labels, groups = data.test.y.cpu().numpy(), data.test.groups.cpu().numpy()
    if np.unique([groups, labels], axis=1).shape[1] > len(np.unique(groups)):
        raise InputError("With alarm_rule, max_test_examples needs one label per recording. Remove max_test_examples.")
    if max_count < (min_count := sequence_length * len(np.unique(labels))):
        raise InputError(
            f"max_test_examples = {max_count} would leave a class without a sequence: alarm_rule needs {min_count}."
        )
    generator, selected = np.random.default_rng(0), []
    for class_indices, class_quota in _allocate_quota(np.arange(len(labels)), labels, max_count, generator):
        recordings, sizes = np.unique(groups[class_indices], return_counts=True)
        order = generator.permutation(len(recordings))
        total_sizes = np.minimum(sizes[order], MIN_SEQUENCES_PER_RUN * sequence_length).cumsum()
        recordings = recordings[order[: max(1, int((total_sizes <= class_quota).sum()))]]
        for indices, quota in _allocate_quota(
            np.flatnonzero(np.isin(groups, recordings)), groups, class_quota, generator
        ):
            selected.append(indices[generator.integers(len(indices) - quota + 1) :][:quota])
    selected_indices = np.sort(np.concatenate(selected))
    return replace(
        data,
        test=data.test[torch.from_numpy(selected_indices)],
        description=f"{data.description} {len(selected_indices):,} of the {len(labels):,} test examples are used, as "
        "contiguous runs spread evenly over the classes.",
    )


def _allocate_quota(
    indices: NDArray[np.int64], keys: NDArray[np.int64], total: int, generator: np.random.Generator
) -> list[tuple[NDArray[np.int64], int]]:
    """Partition ``indices`` by ``keys``, and divide ``total`` among the subsets as evenly as their sizes allow.

    Returns each subset whose quota is positive, with that quota. Random subsets get the remainder.
    """
    _, sizes = np.unique(keys[indices], return_counts=True)
    subsets = np.split(indices[np.argsort(keys[indices], kind="stable")], sizes.cumsum()[:-1])
    # Round-robin: the n-th element of every subset comes before the (n + 1)-th of any, in a random order of subsets.
    owners = np.repeat(np.arange(len(sizes)), sizes)
    ranks = np.concatenate([np.arange(size) for size in sizes])
    order = np.lexsort((generator.permutation(len(sizes))[owners], ranks))
    quotas = np.bincount(owners[order[:total]], minlength=len(sizes))
    return [(subset, int(quota)) for subset, quota in zip(subsets, quotas, strict=True) if quota]
