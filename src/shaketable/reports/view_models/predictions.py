"""A regression model's errors, and its predictions against the true values with their attacked and proved ranges."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from shaketable.records.outcome import IntArray
from shaketable.records.regression import ErrorSummary
from shaketable.records.results import DataSummary, PredictedValues, Results, Row, TestedModel
from shaketable.reports.view_models import charts
from shaketable.reports.view_models.worst_cases import FloatArray

RangeName = Literal["attacked", "proved"]
MAX_PLOTTED_EXAMPLES = 1000
MAX_OVERHANG = 0.25
"""How far an axis extends beyond the true values and the tolerance, as a fraction of their range."""


@dataclass(frozen=True, eq=False)
class Predictions:
    """Those of one tested model, on the test examples at ``indices``."""

    data: DataSummary
    model: TestedModel
    values: PredictedValues
    indices: IntArray
    name: str = ""
    """Of the recording, if the examples are those of one."""

    @cached_property
    def true(self) -> FloatArray:
        return self._select_values(self.data.true_values or ())

    @cached_property
    def clean(self) -> FloatArray:
        return self._select_values(self.values.clean)

    @property
    def error(self) -> ErrorSummary:
        return ErrorSummary.from_values(self.clean, self.true)

    def get_range(self, name: RangeName) -> tuple[FloatArray, FloatArray] | None:
        """Return the lower and the upper limits, which are infinite where they are unknown."""
        lower, upper = getattr(self.values, f"{name}_lower"), getattr(self.values, f"{name}_upper")
        if lower is None or upper is None:
            return None
        return np.fmax(self._select_values(lower), -np.inf), np.fmin(self._select_values(upper), np.inf)

    def compute_median_shifts(self, name: RangeName) -> tuple[float, float] | None:
        """Return the median distances of the upper and the lower limit from the clean prediction."""
        if (limits := self.get_range(name)) is None:
            return None
        return float(np.median(limits[1] - self.clean)), float(np.median(self.clean - limits[0]))

    def list_recordings(self, max_count: int) -> list[Self]:
        """Return the recordings with the largest mean absolute error, in the data's order."""
        if self.data.groups is None:
            return []
        groups = np.array(self.data.groups)
        recordings = [
            replace(self, indices=np.flatnonzero(groups == group), name=self.data.recordings[group])
            for group in np.unique(groups)
        ]
        worst = sorted(recordings, key=lambda recording: recording.error.mae, reverse=True)[:max_count]
        return [recording for recording in recordings if recording in worst]

    def plot_predictions(self, width: int, height: int) -> "PredictionChart":
        """The axes depend on all test examples, so that they are the same for every recording."""
        true, tolerance = np.array(self.data.true_values), self.values.tolerance
        low, high = true.min() - tolerance, true.max() + tolerance
        series = self.values.clean, self.values.attacked_lower, self.values.attacked_upper
        predicted = np.array([value for values in series for value in values or () if value is not None])
        overhang = MAX_OVERHANG * (high - low)
        y_values = np.append(predicted.clip(low - overhang, high + overhang), [low, high])
        name = self.data.target_name or "value"
        x, y = charts.build_axes(true, y_values, f"true {name}", "predicted", width, height, x_padding=0.02)
        ends = np.array([true.min(), true.max()])
        lines = {"over": (ends, ends + tolerance), "under": (ends, ends - tolerance), "exact": (ends, ends)}
        sample = replace(self, indices=self.indices[:: -(-len(self.indices) // MAX_PLOTTED_EXAMPLES)])
        return PredictionChart(charts.Chart(width, height, x, y, lines), sample)

    def _select_values(self, values: Sequence[float | None]) -> FloatArray:
        return np.asarray(np.array(values, float)[self.indices])


@dataclass(frozen=True)
class PredictionChart:
    frame: charts.Chart
    predictions: Predictions

    def format_ranges(self, name: RangeName) -> str:
        """Return an SVG path with a vertical line for each example. The frame cuts off what lies beyond it."""
        x, y, limits = self.frame.x, self.frame.y, self.predictions.get_range(name) or ((), ())
        ranges = zip(self.predictions.true, *limits, strict=False)
        return "".join(f"M{x(true)} {y(lower)}V{y(upper)}" for true, lower, upper in ranges)

    def format_points(self) -> str:
        """Return an SVG path with a short line, whose round caps make a dot, for each clean prediction."""
        points = zip(self.predictions.true, self.predictions.clean, strict=True)
        return "".join(f"M{self.frame.x(true)} {self.frame.y(value)}h0.01" for true, value in points if value == value)


def iter_predictions(results: Results) -> Iterator[Predictions]:
    for model in results.tested_models:
        if model.predicted_values is not None:
            yield Predictions(results.data, model, model.predicted_values, np.arange(len(model.labels)))


def find_predictions(results: Results, row: Row, seed: int) -> Predictions | None:
    return next(
        (item for item in iter_predictions(results) if (item.model.row, item.model.seed) == (row.row, seed)), None
    )
