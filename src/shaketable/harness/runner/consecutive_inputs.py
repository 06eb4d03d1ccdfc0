"""Checks that a ``DataLoader`` or ``Dataset`` yields each recording's windows in time order and without gaps."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from shaketable.errors import InputError
from shaketable.harness.runner import inputs
from shaketable.records.dependence import split_by_recording
from shaketable.records.outcome import IntArray


def check_consecutive_windows(x: Any, arrays: inputs.Arrays, seed: int) -> None:
    """Raise ``InputError`` if ``x``, from which ``arrays`` was read, omits or reorders windows of a recording.

    ``shuffle=True`` is valid, since a loader is read in its dataset's order.
    """
    if not inputs.is_loader(x) or arrays.groups is None:
        return
    loader = x if isinstance(x, DataLoader) else DataLoader(x, inputs.BATCH_SIZE)
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        inputs.read_arrays(loader, None, arrays.groups, seed)  # with groups, this checks that the order is repeatable
        return
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampled_indices = inputs.list_sampled_indices(sampler, loader.batch_sampler is not None, len(dataset))
    source_indices = _list_source_indices(dataset)[np.unique(sampled_indices)]
    if np.array_equal(source_indices, np.arange(_count_source_examples(dataset))):
        return
    groups = np.unique(inputs.convert_to_numpy(arrays.groups).ravel(), return_inverse=True)[1]
    if len(groups) != len(source_indices) or any(
        (np.diff(recording) != 1).any() for recording in split_by_recording(source_indices, groups)
    ):
        raise InputError(
            "alarm_rule needs consecutive windows, and a sampler or Subset omits or reorders some within a recording, "
            "as random_split does. Select whole recordings, or one contiguous range of each."
        )


def _list_source_indices(dataset: Any) -> IntArray:
    """Return the index of each example among those of the underlying datasets."""
    if isinstance(dataset, Subset):
        return _list_source_indices(dataset.dataset)[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        offsets = np.cumsum([0, *map(_count_source_examples, dataset.datasets)])
        return np.concatenate(
            [_list_source_indices(part) + offsets[index] for index, part in enumerate(dataset.datasets)]
        )
    return np.arange(len(dataset))


def _count_source_examples(dataset: Any) -> int:
    if isinstance(dataset, Subset):
        return _count_source_examples(dataset.dataset)
    return sum(map(_count_source_examples, dataset.datasets)) if isinstance(dataset, ConcatDataset) else len(dataset)
