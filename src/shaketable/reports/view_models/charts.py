"""The geometry of the charts. The templates render it as inline SVG, whose text stays searchable and prints sharply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shaketable.records.outcome import BoolArray
from shaketable.records.results import AdversarialExample, DataSummary, ThreatSummary
from shaketable.reports.text.budgets import Budget, format_significant
from shaketable.reports.view_models.landmarks import BudgetScale
from shaketable.reports.view_models.worst_cases import FloatArray, RobustnessCurve

Range = tuple[float, float]

_LEFT_MARGIN, _RIGHT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN, _SECONDARY_AXIS_HEIGHT = 36, 13, 13, 28, 22
"""In SVG pixels."""


@dataclass(frozen=True)
class Axis:
    """Maps a range of values to a range of pixels."""

    values: Range
    pixels: Range
    title: str
    ticks: dict[float, str]

    def __call__(self, value: float) -> float:
        return round(float(np.interp(value, self.values, self.pixels)), 1)


@dataclass(frozen=True)
class Chart:
    width: int
    height: int
    x: Axis
    y: Axis
    lines: dict[str, tuple[FloatArray, FloatArray]]
    """The x and y values by line style, in drawing order."""
    secondary_x: Axis | None = None
    """``x`` in another unit."""

    def format_points(self, style: str) -> str:
        xs, ys = self.lines[style]
        xs, ys = np.interp(xs, self.x.values, self.x.pixels), np.interp(ys, self.y.values, self.y.pixels)
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs.tolist(), ys.tolist(), strict=True))


def compute_scale_range(curves: Sequence[RobustnessCurve], landmark_scales: Sequence[float] = ()) -> Range:
    """Return the range of log10(scale), around the budget, in which ``curves`` decrease or landmarks lie."""
    steps = np.concatenate([[1.0], *(curve.step_scales for curve in curves)])
    low, high = math.log10(np.quantile(steps, 0.01)), math.log10(max(curve.max_scale for curve in curves))
    positions = [position for position in map(math.log10, landmark_scales) if -3.3 < position < 1.9]
    low, high = min([low, *positions]), max([high, *(position + 0.05 for position in positions)])
    return min(max(low - 0.15, -3.5), -0.6), min(max(high + 0.05, 0.15), 2)


def plot_robustness(
    curve: RobustnessCurve,
    scale_range: Range,
    class_curve: RobustnessCurve | None,
    width: int,
    height: int,
    budget_scale: BudgetScale | None = None,
) -> Chart:
    """Plot robustness against log10(scale), so that the budget is at x = 0.

    With ``budget_scale``, the second axis refers to the same examples as its landmarks.
    """
    budget = budget_scale.budget if budget_scale else Budget(curve.case.threat, curve.case.data.unit)
    scales = np.union1d(np.logspace(*scale_range, width // 2), [1.0, curve.max_scale])
    searched_scales = scales[scales <= curve.max_scale]
    lines = {}
    if (proved := curve.compute_proved(scales)) is not None:
        lines["proved"] = _build_step_line(scales, proved)
    for style, source in (("weakest", class_curve), ("attacked", curve)):
        if source is not None:
            line_scales = searched_scales if source.compute_attacked(searched_scales[-1:])[0] else scales
            lines[style] = _build_step_line(line_scales, source.compute_attacked(line_scales))

    low, high = sorted(budget.compute_amount(10**limit) for limit in scale_range)
    amounts = _locate_ticks(low, high, is_logarithmic=not budget.is_in_decibels)
    factor = 100 if budget.threat.relative and not budget.is_in_decibels else 1
    ticks = {math.log10(budget.compute_scale(amount)): format_significant(factor * amount, 3) for amount in amounts}
    x = Axis(scale_range, (_LEFT_MARGIN, width - _RIGHT_MARGIN), _get_budget_title(budget), ticks)
    secondary_x = _build_secondary_axis(budget, x, budget_scale.subject if budget_scale else None)
    bottom = height - _BOTTOM_MARGIN - (_SECONDARY_AXIS_HEIGHT if secondary_x else 0)
    y = Axis((0, 1), (bottom, _TOP_MARGIN), "robustness", {tick: f"{tick:.0%}" for tick in (0, 0.25, 0.5, 0.75, 1)})
    return Chart(width, height, x, y, lines, secondary_x)


def plot_example(
    example: AdversarialExample, data: DataSummary, threat: ThreatSummary, width: int, height: int, *, zoom: bool
) -> Chart:
    """Plot the clean and the attacked values, and the perturbation at the same scale.

    With ``zoom``, plot only the samples around a waveform's highest peak, or a spectrum's highest changed peak.
    """
    clean, change = np.array(example.clean), np.array(example.change)
    positions, x_title, y_title = np.arange(len(clean), dtype=float), "feature", "value"
    start, count = 0, len(clean)
    if example.is_spectrum:
        positions, x_title = (np.array(data.frequencies), "frequency, Hz") if data.frequencies else (positions, "bin")
        y_title = "feature" if not threat.is_spectral else f"value, {data.unit}" if data.unit else "value"
        if zoom:
            count = width // 2
            start = int(np.where(change != 0, clean, -np.inf).argmax()) - count // 2
    elif example.hertz:
        y_title = f"signal, {data.unit}" if data.unit else "signal"
        if data.rate:
            factor, x_title = (1000, "time, ms") if len(clean) < 2 * data.rate else (1, "time, s")
            positions = factor * positions / data.rate
        if zoom:
            count = width // 3
            start = int(np.abs(clean - clean.mean()).argmax()) - count // 3
    start = max(0, min(start, len(clean) - count))
    positions, clean, change = (values[start : start + count] for values in (positions, clean, change))
    signals = {"perturbed": clean + change, "clean": clean, "change": change + clean.mean()}
    return _plot_signals(positions, signals, x_title, y_title, width, height)


def plot_power_spectra(example: AdversarialExample, unit: str | None, width: int, height: int) -> Chart:
    min_power = max(max(map(max, example.spectra.values())) * 1e-9, 1e-300)
    styles = {"change": "change", "attacked": "perturbed", "clean": "clean"}
    levels = {str(name): 10 * np.log10(np.fmax(values, min_power)) for name, values in example.spectra.items()}
    signals = {style: levels[name] for name, style in styles.items() if name in levels}
    title = f"dB re 1 {unit if (unit or '').isalpha() else f'({unit})' if unit else 'unit'}²/Hz"
    return _plot_signals(np.array(example.hertz), signals, "frequency, Hz", title, width, height)


def find_failure_runs(failure_mask: BoolArray, max_segments: int = 120) -> list[Range]:
    """Return the runs of failures as ranges within [0, 1]. A segment of a long recording is marked for any failure."""
    segment_count = min(len(failure_mask), max_segments)
    marked = np.logical_or.reduceat(failure_mask, np.arange(segment_count) * len(failure_mask) // segment_count)
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)) / segment_count
    return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))


def _build_step_line(scales: FloatArray, fractions: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the corners of a step line that takes the lower fraction between two scales."""
    corners = np.flatnonzero(np.diff(fractions))
    xs = np.concatenate([scales[:1], np.repeat(scales[corners], 2), scales[-1:]])
    return np.log10(xs), np.repeat(np.concatenate([fractions[:1], fractions[corners + 1]]), 2)


def _get_budget_title(budget: Budget) -> str:
    threat = budget.threat
    reference = "standard deviation" if threat.is_spectral else "signal"
    if budget.is_in_decibels:
        return f"dB below the {'features' if threat.at == 'features' else reference} (larger disturbance →)"
    if not threat.amount:
        return "multiple of the budget"
    size = "largest change" if threat.norm == "linf" else "norm of the change"
    unit = f"% of the {reference}" if threat.relative else budget.unit if threat.at == "sensor" else None
    return f"{size}, {unit}" if unit else size


def _build_secondary_axis(budget: Budget, x: Axis, subject: str | None) -> Axis | None:
    """Return ``x`` in the signal's unit if it is in decibels, and otherwise relative to the signal."""
    if not (channel := budget.strongest_channel):
        return None
    median = subject or ("median spectrum" if budget.threat.is_spectral else "median window")
    reference = f"channel {channel.index}" if len(budget.threat.physical) > 1 else median
    if budget.is_in_decibels:
        ticks = {tick: format_significant(channel.budget * 10**tick) for tick in x.ticks}
        return Axis(x.values, x.pixels, f"{budget.unit or 'signal units'} RMS, {reference}", ticks)
    if budget.threat.is_spectral:  # the values may be in decibels themselves
        ticks = {tick: format_significant(100 * 10**tick * channel.budget / channel.level) for tick in x.ticks}
        return Axis(x.values, x.pixels, f"% of the std. dev., {reference}", ticks)
    ticks = {tick: f"{channel.decibels - 20 * tick:.0f}" for tick in x.ticks}
    return Axis(x.values, x.pixels, f"dB below the RMS, {reference}", ticks)


def build_axes(
    x: FloatArray, y: FloatArray, x_title: str, y_title: str, width: int, height: int, x_padding: float = 0
) -> tuple[Axis, Axis]:
    """Return the axes that span the values ``x`` and ``y``. ``x_padding`` is a fraction of the range."""

    def build_axis(values: FloatArray, pixels: Range, title: str, relative_padding: float) -> Axis:
        low, high = float(values.min()), float(values.max())
        padding = relative_padding * (high - low) if high > low else max(abs(high), 1)
        limits = low - padding, high + padding
        return Axis(limits, pixels, title, {tick: format_significant(tick, 6) for tick in _locate_ticks(*limits)})

    return (
        build_axis(x, (_LEFT_MARGIN, width - _RIGHT_MARGIN), x_title, x_padding),
        build_axis(y, (height - _BOTTOM_MARGIN, _TOP_MARGIN), y_title, 0.05),
    )


def _plot_signals(
    positions: FloatArray, signals: dict[str, FloatArray], x_title: str, y_title: str, width: int, height: int
) -> Chart:
    x, y = build_axes(positions, np.concatenate(list(signals.values())), x_title, y_title, width, height)
    lines = {style: _compute_envelope(positions, values, width) for style, values in signals.items()}
    return Chart(width, height, x, y, lines)


def _compute_envelope(positions: FloatArray, values: FloatArray, column_count: int) -> tuple[FloatArray, FloatArray]:
    """Reduce a long signal to its minimum and maximum per pixel column, which preserves every peak."""
    if len(values) <= 2 * column_count:
        return positions, values
    starts = np.arange(column_count) * len(values) // column_count
    extremes = np.stack([np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)], axis=1)
    return np.repeat(positions[starts], 2), extremes.ravel()


def _locate_ticks(low: float, high: float, *, is_logarithmic: bool = False) -> list[float]:
    """Return about six round values in [``low``, ``high``]."""
    from matplotlib.ticker import LogLocator, MaxNLocator  # commands without a chart do not pay for this import

    mantissas = (1, 2, 5) if high < 50 * low else (1, 3) if high < 500 * low else (1,)
    locator = LogLocator(subs=mantissas, numticks=20) if is_logarithmic else MaxNLocator(6, steps=[1, 2, 5, 10])
    ticks = [float(tick) for tick in locator.tick_values(low, high) if low <= tick <= high]
    return [0.0 if abs(tick) < 1e-9 * (high - low) else tick for tick in ticks]  # 0 may have a rounding error
