"""Converts the user's examples and labels to tensors: from arrays, DataFrames, a ``DataLoader`` or a ``Dataset``."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from itertools import batched, chain, islice
from numbers import Integral
from typing import Any, NamedTuple, Protocol, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from shaketable.core.classes import are_numeric_names, find_class_indices
from shaketable.core.examples import Examples
from shaketable.core.seeding import seed_generators
from shaketable.errors import InputError
from shaketable.limits import CLASSES, REPEATED_INDICES, STREAMED_EXAMPLES, STREAMED_VALUES, check_examples
from shaketable.threats import Threat
from shaketable.threats.ball import compute_peaks

BATCH_SIZE = 256
INPUT_KEYS = ("x", "input", "inputs", "signal", "signals", "data", "features", "waveform", "window")
LABEL_KEYS = ("y", "label", "labels", "target", "targets", "class")
GROUP_KEYS = ("group", "groups", "group_id", "recording", "recordings", "recording_id", "file", "filename", "path")
"""In order of precedence."""


class Arrays(NamedTuple):
    x: Any
    y: Any
    groups: Any = None


class EntryPoint[**Parameters, Result](Protocol):
    @overload
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...
    @overload
    def __call__(self, model: Any, x: DataLoader[Any] | Dataset[Any], /, *args: Any, **kwargs: Any) -> Result: ...


def make_labels_optional[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> EntryPoint[Parameters, Result]:
    """Let the caller of ``function(model, x, y, threat, ...)`` omit ``y``, which is then None."""

    @wraps(function)
    def call_with_labels(*args: Any, **kwargs: Any) -> Result:
        __tracebackhide__ = True
        if len(args) < 3:
            kwargs.setdefault("y", None)
        elif isinstance(args[2], Threat):
            args = (*args[:2], None, *args[2:])
        return function(*args, **kwargs)

    return call_with_labels


def is_loader(value: object) -> bool:
    return isinstance(value, DataLoader | Dataset)


def read_arrays(x: Any, y: Any, groups: Any, seed: int) -> Arrays:
    """Return the arguments unchanged or, if ``x`` is a loader, its examples, once each and in the dataset's order."""
    if not is_loader(x):
        if y is None:
            raise InputError(f"y is required unless x is a torch DataLoader or Dataset, and x is a {type(x).__name__}.")
        return Arrays(x, y, groups)
    if y is not None:
        raise InputError("A DataLoader or Dataset supplies the labels. Omit y, or give y=None.")
    loader = x if isinstance(x, DataLoader) else DataLoader(x, BATCH_SIZE)
    with seed_generators(seed):
        if isinstance(loader.dataset, IterableDataset):
            return _read_iterable_dataset(loader, groups, seed)
        return _read_indexed_dataset(loader, groups)


def _read_iterable_dataset(loader: DataLoader[Any], groups: Any, seed: int) -> Arrays:
    # No workers: each would repeat a dataset that does not shard itself.
    batches = DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)
    arrays = _concatenate_batches(batches, is_stream=True)
    if groups is None:
        return arrays
    with seed_generators(seed + 1):
        if not np.array_equal(arrays.x, _concatenate_batches(batches, is_stream=True).x, equal_nan=True):
            raise InputError(
                "groups cannot be matched to an IterableDataset whose examples or order change between passes. "
                "Turn off its shuffling and augmentation."
            )
    return arrays._replace(groups=groups)


def _read_indexed_dataset(loader: DataLoader[Any], groups: Any) -> Arrays:
    dataset: Any = loader.dataset
    if not hasattr(dataset, "__len__"):
        raise InputError(f"The Dataset {type(dataset).__name__} needs a __len__ method.")
    check_examples((dataset_size := len(dataset),))
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    sampled_indices = list_sampled_indices(sampler, loader.batch_sampler is not None, dataset_size)
    indices = sorted(set(sampled_indices))

    sampling: dict[str, Any] = {"sampler": indices, "batch_size": None}
    if loader.batch_sampler is not None or isinstance(sampler, BatchSampler):
        index_batches = list(map(list, batched(indices, getattr(sampler, "batch_size", BATCH_SIZE))))
        sampling = (
            sampling | {"sampler": index_batches} if loader.batch_sampler is None else {"batch_sampler": index_batches}
        )
    batches = DataLoader(
        dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        **sampling,
    )
    arrays = _concatenate_batches(batches, is_stream=False)
    if groups is None:
        return arrays
    groups = convert_to_numpy(groups).ravel()
    if len(groups) == dataset_size and len(arrays.x) == len(indices):
        return arrays._replace(groups=groups[indices])
    if sampled_indices != indices:
        raise InputError(
            f"The loader's sampler reorders the examples, so groups needs one entry for each of the dataset's "
            f"{dataset_size} examples, in the dataset's order. It has {len(groups)}."
        )
    return arrays._replace(groups=groups)


def list_sampled_indices(sampler: Any, yields_batches: bool, dataset_size: int) -> list[int]:
    """Return every index that ``sampler`` can yield. torch's random samplers are not run, since they hold state."""
    if isinstance(sampler, BatchSampler):
        return list_sampled_indices(sampler.sampler, False, dataset_size)
    if isinstance(sampler, RandomSampler):
        return list(range(len(sampler.data_source)))
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, SubsetRandomSampler):
        sampler = sampler.indices
    stream = chain.from_iterable(sampler) if yields_batches else sampler
    indices = list(map(int, islice(stream, dataset_size + REPEATED_INDICES.maximum + 1)))
    REPEATED_INDICES.check_amount(len(indices) - dataset_size)
    return indices


def _concatenate_batches(batches: Iterable[Any], is_stream: bool) -> Arrays:
    batch_arrays, example_count = [], 0
    try:
        for batch in batches:
            batch_arrays.append(arrays := _parse_batch(batch))
            example_count += len(arrays.x)
            check_examples((example_count, *arrays.x.shape[1:]))
            if is_stream:
                STREAMED_EXAMPLES.check_amount(example_count)
                STREAMED_VALUES.check_amount(example_count * arrays.x[:1].size)
        if not batch_arrays:
            raise InputError("The DataLoader or Dataset yields no examples.")
        return Arrays(
            *(None if field[0] is None else np.concatenate(field) for field in zip(*batch_arrays, strict=True))
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Reading the DataLoader or Dataset failed after {example_count} examples: {type(error).__name__}: {error}"
        ) from error


def _parse_batch(batch: Any) -> Arrays:
    if isinstance(batch, Mapping):
        fields = _select_fields(batch)
    elif isinstance(batch, list | tuple) and len(batch) >= 2:
        has_groups = len(batch) > 2 and _is_identifier_field(batch[2], batch[1])
        fields = Arrays(*batch[: 3 if has_groups else 2])
    else:
        raise InputError(f"Each batch must be (x, y) or a dict with both, and one is a {type(batch).__name__} without.")
    if not isinstance(fields.x, Tensor | np.ndarray):
        raise InputError(f"The x of each batch must be one tensor or array, and is a {type(fields.x).__name__}.")
    is_unbatched = convert_to_numpy(fields.y).ndim == 0

    def copy_field(field: Any) -> NDArray[Any]:  # a dataset may reuse its buffer
        return np.array(convert_to_numpy(field)[None] if is_unbatched else convert_to_numpy(field))

    arrays = Arrays(*(None if field is None else copy_field(field) for field in fields))
    if len(arrays.x) != len(arrays.y):
        raise InputError(f"A batch has x shaped {arrays.x.shape} and y shaped {arrays.y.shape}: their lengths differ.")
    return arrays


def _is_identifier_field(field: Any, labels: Any) -> bool:
    """Return whether ``field`` holds one integer or string for each of ``labels``."""
    items = field if isinstance(field, list | tuple) else [field]
    if not isinstance(field, Tensor | np.ndarray) and not all(isinstance(item, str | Integral) for item in items):
        return False
    values = convert_to_numpy(field)
    return values.dtype.kind in "iuU" and values.shape == convert_to_numpy(labels).shape[:1]


def _select_fields(batch: Mapping[Any, Any]) -> Arrays:
    input_keys, label_keys, group_keys = (
        [key for name in names for key in batch if str(key).casefold() == name]
        for names in (INPUT_KEYS, LABEL_KEYS, GROUP_KEYS)
    )
    input_keys = input_keys or [key for key in batch if key not in label_keys + group_keys]
    if len(input_keys) != 1 or len(label_keys) != 1:
        raise InputError(
            f"The batch keys {list(batch)} do not identify one input and one label. "
            'Name them "x", "y" and "group", or give the DataLoader a collate_fn that returns (x, y).'
        )
    return Arrays(*(batch[key] for key in input_keys + label_keys + group_keys[:1]))


def convert_examples(
    x: Any, y: Any, groups: Any, device: torch.device, classes: Sequence[str] = (), is_regression: bool = False
) -> Examples:
    signals = convert_signals(x)
    true_values = _convert_values(y) if is_regression else None
    labels = convert_labels(y, classes) if true_values is None else torch.zeros(len(true_values), dtype=torch.int64)
    group_indices = (
        None if groups is None else torch.tensor(np.unique(convert_to_numpy(groups).ravel(), return_inverse=True)[1])
    )
    for name, values in (("y", labels), ("groups", group_indices)):
        if values is not None and len(values) != len(signals):
            raise InputError(
                f"x has {len(signals)} examples and {name} has {len(values)}. Examples go along the first axis."
            )
    return Examples(signals, labels, group_indices, true_values).to(device)


def _convert_values(y: Any) -> Tensor:
    values = np.atleast_1d(convert_to_numpy(y))
    if values.dtype.kind not in "fiu" or values.size != len(values) or not np.isfinite(values).all():
        raise InputError(f"y must hold one finite true value for each example; it is {values.dtype}, {values.shape}.")
    return torch.from_numpy(values.ravel().astype(np.float64))


def get_columns(x: Any) -> list[str] | None:
    """Return a DataFrame's column names. None for an array, and for a DataFrame whose columns are only numbered."""
    columns = list(getattr(x, "columns", ()))
    return list(map(str, columns)) if any(isinstance(column, str) for column in columns) else None


def resolve_device(name: str | torch.device) -> torch.device:
    try:
        if torch.device(name).type == "mps":
            raise RuntimeError("Apple's MPS has no float64, in which budgets are enforced. Select the device cpu.")
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {str(name)!r} cannot be used: {error}") from None


def convert_signals(x: Any) -> Tensor:
    values = convert_to_numpy(x)
    if values.dtype.kind not in "fiub":
        raise InputError(f"x must hold real numbers, and holds {values.dtype}.")
    if values.ndim < 2 or not values.size:
        raise InputError(f"x must be shaped (examples, ...), with at least one example; it is {values.shape}.")
    check_examples(values.shape)
    precision = np.float64 if values.dtype.itemsize >= 8 else np.float32
    signals = torch.from_numpy(np.require(values, precision, ["C", "W"]))
    peaks = compute_peaks(signals)
    invalid_indices = (~peaks.isfinite()).nonzero()[:, 0].tolist()
    if invalid_indices:
        raise InputError(
            f"x holds NaN or infinity in {len(invalid_indices)} examples, the first at index {invalid_indices[0]}."
        )
    return signals if 1e-12 < float(peaks.max()) < 1e15 else signals.double()  # keeps squares in range


def convert_labels(y: Any, classes: Sequence[str]) -> Tensor:
    """Return output indices, shaped (examples,), from class numbers, class names or one-hot rows."""
    values = np.atleast_1d(convert_to_numpy(y))
    if values.dtype.kind not in "fiub":
        return torch.from_numpy(find_class_indices(values, classes, "The label"))
    if values.ndim == 2 and values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.size != len(values) or not (np.isfinite(values) & (values == np.floor(values.astype(float)))).all():
        raise InputError(
            f"y must hold one whole class number for each example, or one-hot rows; it is {values.shape}. "
            'Continuous values need output_kind="regression" and tolerance.'
        )
    numbers = values.ravel().astype(np.int64)
    indices = find_class_indices(numbers, classes, "The label") if are_numeric_names(classes) else numbers
    CLASSES.check_amount(1 + int(indices.max(initial=0)))
    return torch.from_numpy(indices)


def convert_to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return np.asarray((values.float() if values.dtype == torch.bfloat16 else values).numpy())
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"The examples must all have one shape: {error}") from None
    return np.array(array.tolist()) if array.dtype == object else array
