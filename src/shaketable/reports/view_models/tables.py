"""The tables, built once for every output format: robustness by attack, and flat records of cells and verdicts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Any

from shaketable.errors import InputError, suggest_choice
from shaketable.records.formatting import format_count
from shaketable.records.results import Cell, Interval, Results, Verdict
from shaketable.records.terms import ALL_GOALS, WHITE_BOX, WORST_CASE, GoalName, Status
from shaketable.reports.text.alarms import format_rule
from shaketable.reports.text.wording import format_table_percent

NAME_HEADINGS = "model", "defence"

_ROW_COLUMNS = dict.fromkeys(["model", "defense", "threat", "goal"], "object")
CELL_COLUMNS = {
    **_ROW_COLUMNS,
    **{"attack": "object", "seed": "int", "status": "object", "examples": "int"},
    **dict.fromkeys(["clean_accuracy", "robustness", "lower", "upper"], "float"),
    **dict.fromkeys(["lower_new_recordings", "upper_new_recordings", "success_rate", "proved"], "float"),
    **{"non_finite": "int", "queries": "int", "seconds": "float", "reason": "object", "doubts": "object"},
    "white_box": "float",
    "alarm_rule": "object",
}
VERDICT_COLUMNS = {
    **_ROW_COLUMNS,
    **{"verdict": "object", "required": "float", "confidence": "float", "population": "object"},
    **{"run_length": "float", "classes": "object", "rests_on": "object", "examples": "int"},
    **dict.fromkeys(["robustness", "lower", "upper", "proved", "proved_lower"], "float"),
    "reasons": "object",
    "alarm_rule": "object",
}


@dataclass(frozen=True)
class Entry:
    """One number in a robustness table: the mean over the seeds."""

    value: float | None = None
    status: Status | None = "done"
    """None if the attack was not run on this row."""
    deviation: float | None = None
    """The standard deviation over the seeds, if there are several."""
    has_warning: bool = False
    interval: Interval | None = None
    """Bounds that contain those of every seed, like ``interval_new_recordings``."""
    interval_new_recordings: Interval | None = None

    @classmethod
    def from_cells(cls, cells: Sequence[Cell]) -> "Entry":
        """Combine one cell per seed. There is a value only if all are done: a mean of the rest could be too high."""
        status = min((cell.status for cell in cells), key=("error", "not-applicable", "done").index, default=None)
        values = [cell.robustness for cell in cells if cell.robustness is not None and status == "done"]
        return cls(
            value=mean(values) if values else None,
            status=status,
            deviation=stdev(values) if len(values) > 1 else None,
            has_warning=any(cell.has_warning for cell in cells),
            interval=_merge_intervals([cell.interval for cell in cells]),
            interval_new_recordings=_merge_intervals([cell.interval_new_recordings for cell in cells]),
        )

    @classmethod
    def from_white_box(cls, worst_cells: Sequence[Cell]) -> "Entry":
        """Combine the white-box figures of one worst case per seed. The status is None if a seed has none."""
        figures = [cell.white_box for cell in worst_cells if cell.white_box]
        if not figures or len(figures) < len(worst_cells):
            return cls(status=None)
        values = [figure.robustness for figure in figures if figure.robustness is not None]
        if len(values) < len(figures):
            return cls(status="error")
        deviation = stdev(values) if len(values) > 1 else None
        return cls(mean(values), deviation=deviation, has_warning=any(figure.doubts for figure in figures))

    @property
    def value_text(self) -> str:
        if self.status != "done":
            return {"error": "error", "not-applicable": "n/a", None: ""}[self.status]
        return "*" * self.has_warning + format_table_percent(self.value)

    @property
    def percent_text(self) -> str:
        return self.value_text + "%" * (self.value is not None)

    @property
    def deviation_text(self) -> str:
        return "" if self.deviation is None else f"±{100 * self.deviation:.1f}"


@dataclass(frozen=True)
class TableRow:
    """One model with one defence. ``attacks`` is aligned with ``RobustnessTable.attacks``."""

    model: str
    defense: str
    clean_accuracy: Entry
    attacks: list[Entry]
    worst_case: Entry
    proved: Entry
    white_box: Entry


@dataclass(frozen=True)
class RobustnessTable:
    """1 − P under one threat, for one goal. Attacks and rows are in order of first appearance, grouped by model."""

    threat: str
    goal: GoalName
    attacks: list[str]
    rows: list[TableRow]
    count_text: str
    """Such as "153 examples", or "30 sequences" under an alarm rule."""

    @property
    def has_proofs(self) -> bool:
        return any(row.proved.value is not None for row in self.rows)

    @property
    def has_white_box(self) -> bool:
        return any(row.white_box.status for row in self.rows)

    @property
    def columns(self) -> list[tuple[str, list[Entry]]]:
        """The heading and the entries of every numeric column."""
        return [
            ("clean", [row.clean_accuracy for row in self.rows]),
            *((name, [row.attacks[index] for row in self.rows]) for index, name in enumerate(self.attacks)),
            (WORST_CASE, [row.worst_case for row in self.rows]),
            *([("proved", [row.proved for row in self.rows])] if self.has_proofs else []),
            *([(WHITE_BOX, [row.white_box for row in self.rows])] if self.has_white_box else []),
        ]

    def format_rows(self) -> list[list[str]]:
        """Return the table as plain text: the headings, then the rows."""
        lines = [[*NAME_HEADINGS], *([row.model, row.defense] for row in self.rows)]
        for heading, entries in self.columns:
            texts = [heading, *(f"{entry.value_text} {entry.deviation_text}".strip() for entry in entries)]
            lines = [[*line, text] for line, text in zip(lines, texts, strict=True)]
        return lines


def build_threat_tables(results: Results, threat: str) -> list[RobustnessTable]:
    """Return one table per goal that has cells under ``threat``."""
    goals = {cell.goal for cell in results.cells if cell.threat == threat}
    return [build_robustness_table(results, threat, goal) for goal in ALL_GOALS if goal in goals]


def build_robustness_table(results: Results, threat: str, goal: GoalName) -> RobustnessTable:
    """Raises ``InputError`` if ``results`` has no cell for ``threat`` and ``goal``."""
    if not (threat_cells := [cell for cell in results.cells if cell.threat == threat]):
        threats = dict.fromkeys(cell.threat for cell in results.cells)
        raise InputError(f"There are no results for the threat {threat!r}. {suggest_choice(threat, threats)}")
    if not (cells := [cell for cell in threat_cells if cell.goal == goal]):
        goals = dict.fromkeys(cell.goal for cell in threat_cells)
        raise InputError(f"There are no results for the goal {goal!r}. {suggest_choice(goal, goals)}")
    by_model: dict[str, dict[str, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        by_model[cell.model][cell.defense].append(cell)
    attacks = list(dict.fromkeys(cell.attack for cell in cells if cell.attack != WORST_CASE))
    rows = [_build_row(row_cells, attacks) for by_defense in by_model.values() for row_cells in by_defense.values()]
    counts = (
        format_count(cell.examples, "sequence" if cell.alarm_rule else "example") for cell in cells if cell.examples
    )
    return RobustnessTable(threat, goal, attacks, rows, " or ".join(dict.fromkeys(counts)) or "0 examples")


def flatten_cell(cell: Cell) -> dict[str, Any]:
    """Return a scalar for the keys of ``CELL_COLUMNS``, among others. The keys of a null interval are absent."""
    bounds = _flatten_interval(cell.interval) | _flatten_interval(cell.interval_new_recordings, "_new_recordings")
    white_box = cell.white_box and cell.white_box.robustness
    return {
        **dict(cell),
        **bounds,
        "doubts": " ".join(cell.doubts),
        "white_box": white_box,
        "alarm_rule": format_rule(cell.alarm_rule),
    }


def flatten_verdict(verdict: Verdict) -> dict[str, Any]:
    """Return a scalar for the keys of ``VERDICT_COLUMNS``, among others. The keys of a null interval are absent."""
    return {
        **dict(verdict),
        **_flatten_interval(verdict.interval),
        "required": verdict.requirement.robustness,
        "confidence": verdict.requirement.confidence,
        "population": verdict.requirement.population,
        "classes": ", ".join(verdict.requirement.classes or ()),
        "reasons": " ".join(verdict.reasons),
        "alarm_rule": format_rule(verdict.alarm_rule),
    }


def _build_row(cells: list[Cell], attacks: list[str]) -> TableRow:
    """A seed without a proof counts as 0 in the mean proved fraction."""
    accuracy_by_seed = {cell.seed: cell.clean_accuracy for cell in cells if cell.clean_accuracy is not None}
    worst_cells = [cell for cell in cells if cell.attack == WORST_CASE]
    has_proof = any(cell.proved is not None for cell in worst_cells)
    return TableRow(
        model=cells[0].model,
        defense=cells[0].defense,
        clean_accuracy=Entry(mean(accuracy_by_seed.values()) if accuracy_by_seed else None),
        attacks=[Entry.from_cells([cell for cell in cells if cell.attack == attack]) for attack in attacks],
        worst_case=Entry.from_cells(worst_cells),
        proved=Entry(mean(cell.proved or 0.0 for cell in worst_cells) if has_proof else None),
        white_box=Entry.from_white_box(worst_cells),
    )


def _merge_intervals(intervals: list[Interval | None]) -> Interval | None:
    if not intervals or None in intervals:
        return None
    lower_bounds, upper_bounds = zip(*filter(None, intervals), strict=True)
    return min(lower_bounds), max(upper_bounds)


def _flatten_interval(interval: Interval | None, suffix: str = "") -> dict[str, float]:
    return {} if interval is None else {f"lower{suffix}": interval[0], f"upper{suffix}": interval[1]}
