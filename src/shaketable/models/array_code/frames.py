"""The part of pandas that feature code uses to collect its results and to compute statistics of one window."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shaketable.models.array_code.arrays import DeferredObject, TracedArray, Wrapper, call_library

_STATISTICS = "mean", "sum", "min", "max", "median", "quantile", "std", "var"
_ARRAY_METHODS = "all", "any", "argmax", "argmin", "clip", "copy", "cumprod", "cumsum", "dot", "round"
MAX_NAMED_COLUMNS = 128
"""A frame with more unnamed columns holds one window in each row, and is kept as one array."""


def _fill_missing(values: Any, value: Any) -> Any:
    return call_library(np.where, call_library(np.isnan, values), value, values)


class TracedFrame(Wrapper):
    """A ``DataFrame`` with the default index. Any other use raises, and the enclosing function becomes numerical."""

    def __init__(self, columns: dict[Any, Any]) -> None:
        self._columns = {name: call_library(np.array, column) for name, column in columns.items()}

    def unwrap(self) -> Any:
        return self.values.unwrap()

    @property
    def values(self) -> Any:
        row_count = max(column.size for column in self._columns.values())
        return call_library(np.column_stack, [column + np.zeros(row_count) for column in self._columns.values()])

    @property
    def columns(self) -> list[Any]:
        return list(self._columns)

    @columns.setter
    def columns(self, names: Any) -> None:
        self._columns = dict(zip(names, self._columns.values(), strict=True))

    @property
    def shape(self) -> Any:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> Any:
        return (
            TracedFrame({name: self._columns[name] for name in key})
            if isinstance(key, list)
            else build_series(self._columns[key])
        )

    def __setitem__(self, name: Any, column: Any) -> None:
        self._columns[name] = call_library(np.array, column)

    def _map_columns(self, function: Callable[[Any], Any]) -> "TracedFrame":
        return TracedFrame({name: function(column) for name, column in self._columns.items()})

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        return self.values

    def astype(self, dtype: Any) -> "TracedFrame":
        return self._map_columns(lambda column: column.astype(dtype))

    def copy(self) -> "TracedFrame":
        return TracedFrame(self._columns)

    def fillna(self, value: Any) -> "TracedFrame":
        return self._map_columns(lambda column: _fill_missing(column, value))

    def replace(self, to_replace: Any, value: Any) -> "TracedFrame":
        targets = np.atleast_1d(to_replace)
        return self._map_columns(
            lambda column: call_library(np.where, (column[..., None] == targets).any(-1), value, column)
        )

    def assign(self, **columns: Any) -> "TracedFrame":
        frame = self.copy()
        for name, column in columns.items():
            frame[name] = column(frame) if callable(column) else column
        return frame

    def drop(self, *, columns: Any) -> "TracedFrame":
        names = [columns] if isinstance(columns, str) else columns
        return TracedFrame({name: column for name, column in self._columns.items() if name not in names})


class _Rolling:
    def __init__(self, series: "TracedSeries", window: int, center: bool = False) -> None:
        self._windows = call_library(np.lib.stride_tricks.sliding_window_view, series, window)
        self._padding = (window // 2, (window - 1) // 2) if center else (window - 1, 0)

    def __getattr__(self, name: str) -> Any:
        if name not in ("mean", "sum", "min", "max", "median", "std", "var"):
            raise AttributeError(name)

        def aggregate(**options: Any) -> Any:
            options = ({"ddof": 1} if name in ("std", "var") else {}) | options
            values = call_library(getattr(np, name), self._windows, axis=1, **options)
            return build_series(call_library(np.pad, values, self._padding, constant_values=np.nan))

        return aggregate


class TracedSeries(TracedArray):
    """A ``Series``, or a frame of windows, with default labels. Statistics skip NaN and correct for bias."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _ARRAY_METHODS and self.ndim == 1:
            return lambda *args: self.convert_result(getattr(self.values, name)(*args))
        if name not in _STATISTICS:
            kind = "Series" if self.ndim == 1 else "DataFrame"
            return getattr(DeferredObject(f"pandas.{kind}", getattr(sys.modules["pandas"], kind), self.unwrap()), name)
        defaults = {"axis": 0} | ({"ddof": 1} if name in ("std", "var") else {})

        def reduce(*args: Any, **options: Any) -> Any:
            options |= dict(zip(("q", "axis") if name == "quantile" else ("axis",), args, strict=False))
            return call_library(getattr(np, f"nan{name}"), self, **defaults | options)

        return reduce

    def convert_result(self, result: Any) -> Any:
        return build_series(result) if result.shape == self.shape else result

    @property
    def values(self) -> Any:
        return call_library(np.array, self)

    iloc = values

    def to_numpy(self, dtype: Any = None, copy: bool = False) -> Any:
        return self.values

    def abs(self) -> Any:
        return call_library(np.abs, self)

    def pow(self, exponent: float) -> Any:
        return call_library(np.power, self, exponent)

    def fillna(self, value: Any) -> Any:
        return build_series(_fill_missing(self, value))

    def apply(self, func: Callable[..., Any], axis: int = 0) -> Any:
        rows = self.values if axis == 1 or self.ndim == 1 else self.values.T
        results = [func(build_series(row) if self.ndim == 2 else row) for row in rows]
        return build_frame(results) if isinstance(results[0], dict | TracedSeries) else build_series(results)

    def dropna(self) -> Any:
        return build_series(self[~call_library(np.isnan, self)])

    def diff(self) -> Any:
        return build_series(call_library(np.diff, self, prepend=np.nan))

    def rolling(self, window: int, *, center: bool = False) -> _Rolling:
        return _Rolling(self, window, center)

    def autocorr(self, lag: int = 1) -> Any:
        return call_library(np.corrcoef, self[lag:], self[:-lag])[0, 1]

    def _sum_standardized(self, power: int, axis: int) -> tuple[Any, Any]:
        mean, deviation = self.mean(axis, keepdims=True), self.std(axis, keepdims=True)
        count = (~call_library(np.isnan, self.values)).sum(axis)
        return call_library(np.nansum, ((self.values - mean) / deviation) ** power, axis), 1.0 * count

    def skew(self, axis: int = 0) -> Any:
        total, n = self._sum_standardized(3, axis)
        return n / ((n - 1) * (n - 2)) * total

    def kurt(self, axis: int = 0) -> Any:
        total, n = self._sum_standardized(4, axis)
        return (n * (n + 1) / (n - 1) * total - 3 * (n - 1) ** 2) / ((n - 2) * (n - 3))

    kurtosis = kurt


def build_series(data: Any, index: Any = None, dtype: Any = None, name: Any = None) -> Any:
    """Stand in for ``pandas.Series``. A series with labels is a dictionary, which ``build_frame`` takes as a row."""
    if isinstance(data, dict) or index is not None:
        return data if isinstance(data, dict) else dict(zip(index, data, strict=True))
    series = TracedSeries(None)
    series._assign(call_library(np.array, data, dtype))
    return series


def build_frame(data: Any = None, index: Any = None, columns: Any = None, dtype: Any = None) -> Any:
    """Stand in for ``pandas.DataFrame``."""
    if isinstance(data, TracedArray) and columns is None and data.ndim == 2 and data.shape[1] > MAX_NAMED_COLUMNS:
        return build_series(data)
    if data is None or isinstance(data, dict):
        data = data or {}
    else:
        data = data if isinstance(data, TracedArray) else list(data)
        if isinstance(data[0], dict):
            data = {name: [row[name] for row in data] for name in data[0]}
        else:
            values = call_library(np.column_stack, [call_library(np.array, data)]).T
            return TracedFrame(dict(zip(range(len(values)) if columns is None else columns, values, strict=True)))
    return TracedFrame(data if columns is None else {name: data[name] for name in columns})


def concatenate_frames(objs: Any, axis: Any = 0, ignore_index: bool = False) -> TracedFrame:
    """Stand in for ``pandas.concat``."""
    frames = [part if isinstance(part, TracedFrame) else TracedFrame({0: part}) for part in objs]
    if axis in (0, "index"):
        names = frames[0].columns
        return TracedFrame({name: call_library(np.concatenate, [frame[name] for frame in frames]) for name in names})
    columns: dict[Any, Any] = {}
    for index, frame in enumerate(frames):
        columns |= {(index, name) if name in columns else name: frame[name] for name in frame.columns}
    return TracedFrame(columns)
