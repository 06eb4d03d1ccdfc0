"""Reads ready-made examples (windows or features) with their labels, from one file of arrays or one table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shaketable.data.entry import BLANK_CELLS, Selectors, filter_channels, match_variable, parse_part
from shaketable.data.formats.arrays import Arrays, RateFinder
from shaketable.data.formats.channel import Channel, is_time_or_index
from shaketable.data.formats.quantities import is_same_rate
from shaketable.data.formats.reading import ARRAY_READERS, CHANNEL_READERS, read_tables, wrap_read_errors
from shaketable.data.formats.tables import Column, Table
from shaketable.data.recordings import Part
from shaketable.data.spelling import fold_text, join_names, to_keyword
from shaketable.errors import InputError
from shaketable.limits import check_examples

LABEL_KEYWORDS = ("label", "labels", "class", "target")
GROUP_KEYWORDS = ("group", "groups", "recording", "recordings", "file", "filename")
MIN_WINDOW_LENGTH = 32
"""Shorter examples are features, so a sample rate for them is an error."""


@dataclass(frozen=True, eq=False)
class LabelledExamples:
    """Examples in file order, which is assumed to be chronological."""

    path: Path
    x: NDArray[np.float32]
    """Windows shaped (examples, channels, samples), or features shaped (examples, values)."""
    rate: float | None
    labels: list[str]
    groups: list[str] | None
    splits: list[Part | None]


_Contents = tuple[NDArray[Any], float | None, NDArray[Any], Arrays]
"""A file's examples, rate and labels, and its per-example groups and splits by keyword."""


def read_labelled(
    path: Path,
    variables: Sequence[str] = (),
    selectors: Selectors = (),
    label: str | int | None = None,
    rate: float | None = None,
    *,
    group: str | None = None,
    is_continuous: bool = False,
) -> LabelledExamples:
    """Return the examples in ``path``: windows if the file or ``rate`` gives a sample rate, and otherwise features.

    ``label`` is the name of the label column or variable, or the index of a table's column, counted from 0.
    ``group`` names that of the groups. With ``is_continuous``, labels may be fractions.
    """
    group_keywords = GROUP_KEYWORDS if group is None else (to_keyword(group), *GROUP_KEYWORDS)
    with wrap_read_errors(path):
        if (suffix := path.suffix.lower()) in CHANNEL_READERS:
            raise InputError("path must be a directory, or a table or array file of examples with their labels.")
        if suffix not in ARRAY_READERS:
            contents = _read_from_table(path, variables, selectors, label, group_keywords)
        elif isinstance(label, int):
            raise InputError(f"label = {label} is a column index, but this file holds arrays. Give a variable's name.")
        else:
            contents = _read_from_arrays(
                ARRAY_READERS[suffix](path), variables, selectors, label, group_keywords, is_continuous
            )
        x, file_rate, labels, metadata = contents
        if file_rate and rate and not is_same_rate(file_rate, rate):
            raise InputError(f"its windows are at {file_rate:g} Hz, and cannot be resampled to {rate:g} Hz.")
        rate = rate or file_rate
        if group is not None and group_keywords[0] not in metadata:
            raise InputError(f"it has no column or variable {group!r}, which group names.")
        groups = next((_to_strings(metadata[name], "group") for name in group_keywords if name in metadata), None)
        splits = map(parse_part, map(str, metadata.get("split", [""] * len(x))))
        return LabelledExamples(
            path, _shape_examples(x, rate), rate, _to_strings(labels, "label"), groups, list(splits)
        )


def is_labelled(path: Path) -> bool:
    """Return whether ``path`` appears to hold ready-made examples, and not one recording."""
    try:
        with wrap_read_errors(path):
            if path.suffix.lower() in CHANNEL_READERS:
                return False
            if path.suffix.lower() not in ARRAY_READERS:
                return any(
                    len(table.columns) > 1 and to_keyword(column.name) in LABEL_KEYWORDS and column.cells.nunique() > 1
                    for table in read_tables(path, LABEL_KEYWORDS)
                    for column in table.columns
                )
            arrays = ARRAY_READERS[path.suffix.lower()](path)
            labels = _decode_labels(arrays[_find_label_name(list(arrays), None, "y")])
            return any(array.ndim > 1 and len(labels) in (len(array), array.shape[-1]) for array in arrays.values())
    except InputError:
        return False


def _read_from_table(
    path: Path, variables: Sequence[str], selectors: Selectors, label: str | int | None, group_keywords: Sequence[str]
) -> _Contents:
    text_columns = {*([to_keyword(label)] if isinstance(label, str) else LABEL_KEYWORDS), *group_keywords, "split"}
    table = _select_table(read_tables(path, text_columns), variables)
    label_column = _select_label_column(table.columns, label)
    columns = [column for column in table.columns if column is not label_column]
    if len(columns) > 1 and not columns[0].name and all(column.name for column in columns[1:]):
        del columns[0]  # the index that pandas writes, which has no name and may be shuffled
    metadata = {
        to_keyword(column.name): _get_cells(column) for column in columns if to_keyword(column.name) in text_columns
    }
    excluded = (*text_columns, *LABEL_KEYWORDS)
    channels = filter(None, (column.to_channel() for column in columns if to_keyword(column.name) not in excluded))
    features = filter_channels([item for item in channels if not is_time_or_index(item.name, item.values)], selectors)
    if not features:
        raise InputError("it has labels, but no columns of numbers. If it lists files, give it as manifest.")
    for feature in features:
        if feature.error:
            location = f"in the column {feature.name!r}, " if feature.name else ""
            raise InputError(f"{location}{feature.error}.")
    x = np.stack([feature.values for feature in features], axis=1)
    return x, table.settings.rate, _get_cells(label_column), metadata


def _select_table(tables: Sequence[Table], variables: Sequence[str]) -> Table:
    if len(tables) > 1:
        names = [table.variable for table in tables]
        if len(variables) != 1:
            raise InputError(f'the examples could be in {join_names(names)}. Choose one with variable = "{names[0]}".')
        tables = [tables[names.index(match_variable(variables[0], names))]]
    elif tables[0].variable and variables:
        match_variable(variables[0], [tables[0].variable])
    if tables[0].error:
        raise InputError(f"in the sheet {tables[0].variable!r}, {tables[0].error}.")
    return tables[0]


def _select_label_column(columns: Sequence[Column], label: str | int | None) -> Column:
    names = [column.name for column in columns]
    if not isinstance(label, int):
        if not any(names):
            raise InputError(
                "it has no heading. Give the index of the label column, as in label = 0 (without quotes). "
                "If this file is one recording, list it in a manifest."
            )
        return columns[names.index(_find_label_name(names, label))]
    if not -len(columns) <= label < len(columns):
        raise InputError(f"label = {label} is out of range: it has {len(columns)} columns, counted from 0.")
    cells = columns[label].cells
    if cells.dtype.kind == "f" and (cells % 1 > 0).any():
        raise InputError(f"label = {label} selects a column of fractions. Labels must be names or whole numbers.")
    return columns[label]


def _get_cells(column: Column) -> NDArray[Any]:
    return column.cells.astype(object).fillna("").to_numpy()


def _read_from_arrays(
    arrays: Arrays,
    variables: Sequence[str],
    selectors: Selectors,
    label: str | None,
    group_keywords: Sequence[str],
    is_continuous: bool,
) -> _Contents:
    label = _find_label_name(list(arrays), label, "y")
    labels = _decode_labels(arrays[label], is_continuous)
    candidates = [
        name
        for name, array in arrays.items()
        if name != label and array.dtype.kind in "iuf" and array.ndim in (2, 3) and array.size > len(labels)
        if len(labels) in (len(array), array.shape[-1])
    ]
    if not candidates:
        shapes = join_names(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(
            f"no array of real numbers has a row for each of its {len(labels):,} labels. It has: {shapes}."
        )
    names = [match_variable(pattern, candidates) for pattern in variables] or candidates
    if len(names) > 1:
        raise InputError(f'the examples could be in {join_names(names)}. Choose one with variable = "{names[0]}".')

    x = arrays[names[0]]
    x = x if len(x) == len(labels) else np.moveaxis(x, -1, 0)
    x = x.swapaxes(1, 2) if x.ndim == 3 and x.shape[1] > x.shape[2] else x
    if selectors:
        indices = {Channel("", "", np.empty(0)): index for index in range(x.shape[1])}
        x = x[:, [indices[channel] for channel in filter_channels(list(indices), selectors)]]
    fields = {_get_field_keyword(name): array for name, array in arrays.items()}
    metadata = {name: array.ravel() for name, array in fields.items() if name in (*group_keywords, "split")}
    for name, values in metadata.items():
        if len(values) != len(labels):
            raise InputError(f"it has {len(labels):,} labels, but {len(values):,} values in {name}.")
    return x, RateFinder(arrays).find_rates(names[0])[0], labels, metadata


def _find_label_name(names: Sequence[str], expected: str | None, *extra_keywords: str) -> str:
    if expected:
        matches = [name for name in names if fold_text(name) == fold_text(expected)]
    else:
        matches = [name for name in names if _get_field_keyword(name) in (*LABEL_KEYWORDS, *extra_keywords)]
    if len(matches) != 1:
        expected = expected or "label"
        problem = f"the labels could be in {join_names(matches)}" if matches else f"nothing is called {expected!r}"
        raise InputError(
            f'{problem}. Name the labels with label = "...", from: {join_names(filter(None, names)) or "no names"}. '
            "If this file is one recording, list it in a manifest."
        )
    return matches[0]


def _get_field_keyword(name: str) -> str:
    return to_keyword(name.rpartition(".")[2])


def _decode_labels(array: NDArray[Any], is_continuous: bool = False) -> NDArray[Any]:
    array = np.atleast_1d(array.squeeze())
    if is_continuous:
        if array.ndim != 1:
            raise InputError(f"its target, shaped {array.shape}, is not one number for each example.")
        return array
    if array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        return np.asarray(array.argmax(axis=1))
    if array.ndim != 1 or (array.dtype.kind == "f" and (array % 1 > 0).any()):
        raise InputError(
            f"its labels, shaped {array.shape}, are not one name or whole number for each example. "
            'For a continuous value, name it with target = "...".'
        )
    return array


def _to_strings(values: NDArray[Any], field_name: str) -> list[str]:
    words = [(value.decode() if isinstance(value, bytes) else str(value)).strip() for value in values.tolist()]
    for index, word in enumerate(words):
        if fold_text(word) in BLANK_CELLS or "\ufffd" in word:
            raise InputError(f"example {index:,}, counting from 0, has no {field_name} that can be read as UTF-8 text.")
    return [word.removesuffix(".0") for word in words]


def _shape_examples(x: NDArray[Any], rate: float | None) -> NDArray[np.float32]:
    check_examples(x.shape)
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, dtype=np.float32)
    flattened = x.reshape(len(x), -1)
    if not (finite := np.isfinite(flattened.min(axis=1)) & np.isfinite(flattened.max(axis=1))).all():
        raise InputError(f"it holds NaN or infinite values, first in example {finite.argmin():,}, counting from 0.")
    if not rate:
        return x
    if x.shape[-1] < MIN_WINDOW_LENGTH:
        raise InputError(f"{x.shape[-1]} values are too few for a window. If they are features, give no rate.")
    x = x.reshape(len(x), -1, x.shape[-1])
    if len(flat := np.argwhere(np.ptp(x, axis=2) == 0)):
        raise InputError(f"example {flat[0, 0]:,}, counting from 0, is flat on channel {flat[0, 1]}.")
    return x
