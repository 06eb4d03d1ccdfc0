"""``shaketable compare``: a paired test, example by example, of two runs on the same test set."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tabulate import tabulate

from shaketable.errors import InputError
from shaketable.records.bounds import adjust_holm, compute_loss_p_value
from shaketable.records.formatting import format_count, format_exact_percent
from shaketable.records.results import Cell, DataSummary, Results, Row, ThreatSummary
from shaketable.records.terms import ALL_GOALS, WORST_CASE, GoalName, Population
from shaketable.reports.text import alarms, wording
from shaketable.reports.view_models.worst_cases import select_counted_examples, select_goal_classes

SIGNIFICANCE_LEVEL = 0.05
"""The family-wise error rate, over all rows, goals and classes."""

_TEST_SET_FIELDS = {
    "classes": "classes",
    "healthy": "healthy classes",
    "shape": "shape",
    "rate": "sample rate",
    "frequencies": "frequency axis",
    "labels": "example count or labels",
    "groups": "recordings",
    "true_values": "true values",
}
"""The fields of ``DataSummary`` that must be equal, with their names in the error message."""
_THREAT_FIELDS = (
    *("at", "access", "queries"),
    *("norm", "amounts", "relative", "against", "band", "channels"),
    *("poison_fraction", "trigger_channels", "fault"),
)
"""The fields of ``ThreatSummary`` that identify a threat."""


@dataclass(frozen=True)
class Change:
    """The change in one row's worst case, for one goal. With several seeds, every figure is their mean."""

    row: Row
    """As the new results name it."""
    goal: GoalName
    only_class: str | None
    old: float
    new: float
    loss_count: float
    """The number of examples that were robust and no longer are."""
    gain_count: float
    p_value: float
    """Corrected for the number of comparisons."""

    @property
    def significant(self) -> bool:
        return self.p_value <= SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class Comparison:
    changes: tuple[Change, ...]
    unchecked: tuple[str, ...]
    """The reasons why the new figures of a previously tested row are missing or unreliable."""
    notes: tuple[str, ...]

    @property
    def significant(self) -> bool:
        return any(change.significant for change in self.changes)

    @property
    def loss(self) -> bool:
        """Whether there is a significant loss of robustness, or one cannot be ruled out."""
        return self.significant or bool(self.unchecked)

    def __str__(self) -> str:
        shown = [change for change in self.changes if change.only_class is None or change.significant]
        rows = map(_format_change, sorted(shown, key=lambda change: not change.significant))
        headings = ["", "model", "defence", "threat", "goal", "class", "old", "new", "lost", "gained", "p"]
        table = tabulate(rows, headings, colalign=["left"] * 6 + ["right"] * 5, disable_numparse=True) if shown else ""
        unchecked, notes = (
            "\n".join(map(wording.replace_control_characters, lines)) for lines in (self.unchecked, self.notes)
        )
        return "\n\n".join(filter(None, [self._format_headline(), unchecked, table, notes]))

    def _format_headline(self) -> str:
        if self.significant:
            return "Significant loss of robustness."
        if self.unchecked:
            return "A loss of robustness cannot be ruled out."
        if lower_count := sum(change.only_class is None and change.new < change.old for change in self.changes):
            return f"No significant loss of robustness. It is lower in {format_count(lower_count, 'line')} below."
        return "No significant loss of robustness."


@dataclass(frozen=True)
class _RowPair:
    """A row that the old run tested, with its cells in both runs. ``new`` may be empty."""

    row: Row
    old: Sequence[Cell]
    new: Sequence[Cell]

    def list_unchecked_reasons(self) -> Iterator[str]:
        """Yield the reasons why the new figures could hide a loss."""
        if not self.new:
            yield "A row that was tested is missing from the new results."
            return
        old_by_goal = _group_worst_cases(self.old)
        # An attack that ended in an error in both runs contributes to neither worst case.
        old_errors = {(c.attack, c.goal) for c in self.old if c.status == "error" and c.attack != WORST_CASE}
        for cell in (cell for cell in self.new if cell.goal in old_by_goal):
            if cell.status == "error" and (cell.attack, cell.goal) not in old_errors:
                yield f"A row that was tested now ends in an error: {cell.reason}"
            elif cell.status != "done" and cell.attack == WORST_CASE:
                yield f"A row that was tested is now skipped: {cell.reason}"
        for goal, old_cells in old_by_goal.items():
            if not (new_cells := [cell for cell in self.new if (cell.attack, cell.goal) == (WORST_CASE, goal)]):
                yield f"The goal {goal} is no longer tested."
            elif not _has_warning(old_cells):
                yield from (f"The new figure may be too high. {text}" for cell in new_cells for text in cell.doubts)

    def compute_changes(self, data: DataSummary, population: Population) -> Iterator[Change]:
        """Yield the change overall and by class, for every goal that both runs tested. No p-value is corrected."""
        labels = np.array(data.labels, dtype=np.int64)
        old_by_goal, new_by_goal = _group_worst_cases(self.old), _group_worst_cases(self.new)
        for goal in (goal for goal in old_by_goal if goal in new_by_goal):
            old, new = (  # per example, the fraction of the seeds in which it is robust
                np.mean([~np.isin(np.arange(len(labels)), cell.failed_indices) for cell in by_goal[goal]], axis=0)
                for by_goal in (old_by_goal, new_by_goal)
            )
            goal_mask = select_goal_classes(data, goal)[labels] & select_counted_examples(data, self.old[0].alarm_rule)
            class_labels = dict.fromkeys(labels[goal_mask].tolist())
            class_masks = {data.classes[label]: goal_mask & (labels == label) for label in class_labels}
            for class_name, mask in [(None, goal_mask), *(class_masks.items() if len(class_masks) > 1 else ())]:
                change = (new - old)[mask]
                groups = None if data.groups is None else np.array(data.groups)[mask]
                yield Change(
                    self.row,
                    goal,
                    class_name,
                    old=float(old[mask].mean()),
                    new=float(new[mask].mean()),
                    loss_count=float(np.abs(change[change < 0]).sum()),
                    gain_count=float(change[change > 0].sum()),
                    p_value=compute_loss_p_value(change, groups, population),
                )


def compare(old: Results, new: Results, population: Population = "same-conditions") -> Comparison:
    """Raises ``InputError`` if the runs differ in their test examples or threats, or have no row in common."""
    _check_same_test_set(old, new)
    _check_same_threats(old, new)
    pairs, notes = _pair_rows(old, new)
    _check_same_tolerances(old, new, pairs)
    _check_same_alarm_rules(pairs)
    notes += filter(None, [alarms.describe_rules(new)])
    rows_by_reason: dict[str, list[Row]] = defaultdict(list)
    for pair in pairs:
        for reason in dict.fromkeys(pair.list_unchecked_reasons()):
            rows_by_reason[reason].append(pair.row)

    changes = [change for pair in pairs for change in pair.compute_changes(new.data, population)]
    # A comparison without discordant examples is no test, and does not count in the correction.
    indices = [index for index, change in enumerate(changes) if change.loss_count or change.gain_count]
    for index, p_value in zip(indices, adjust_holm([changes[index].p_value for index in indices]), strict=True):
        changes[index] = replace(changes[index], p_value=p_value)

    scope = wording.describe_population(new.data, population) if new.data.groups else "examples taken as independent"
    notes.append(
        f"Figures are the {WORST_CASE} robustness in percent. Each row and goal is tested overall and by class, "
        f"for {scope}, with a {format_exact_percent(SIGNIFICANCE_LEVEL)} chance of any false alarm."
    )
    notes += [wording.SIMULATED_NOTICE] * (old.data.simulated or new.data.simulated)
    unchecked = (f"{reason} This concerns {_format_rows(rows)}." for reason, rows in rows_by_reason.items())
    return Comparison(tuple(changes), tuple(unchecked), tuple(notes))


def _pair_rows(old: Results, new: Results) -> tuple[list[_RowPair], list[str]]:
    """Return the pairs, and notes on how they were made. A single renamed model is paired with its old name."""
    old_models, new_models = ({cell.model for cell in results.cells} for results in (old, new))
    removed, added = old_models - new_models, new_models - old_models
    renames = dict(zip(removed, added, strict=True)) if len(removed) == len(added) == 1 else {}
    old_rows, new_rows = _group_by_row(old, renames), _group_by_row(new, {})
    pairs = [
        _RowPair(row, cells, new_rows.get(row, [])) for row, cells in old_rows.items() if _group_worst_cases(cells)
    ]
    if not any(pair.new for pair in pairs):
        raise InputError("No model, defence and threat that the old results tested is in the new ones.")

    notes = []
    if not (old.provenance and new.provenance):
        notes.append("One run has no checksum of its test signals. They are taken to be the same, as their labels are.")
    notes += [f"The new model {name} is compared with the old {old_name}." for old_name, name in renames.items()]
    if rows := [row for row in new_rows if not _group_worst_cases(old_rows.get(row, []))]:
        notes.append(f"There is no old figure for {_format_rows(rows)}.")
    if rows := [pair.row for pair in pairs if _has_warning(pair.old) and _has_warning(pair.new)]:
        notes.append(f"The figures of both runs have warnings, and may be too high, for {_format_rows(rows)}.")
    if attacks := {cell.attack for cell in old.cells} - {cell.attack for cell in new.cells}:
        notes.append(f"The new run lacks the attacks {', '.join(sorted(attacks))}, so its worst case may be higher.")
    if old.versions.get("shaketable") != new.versions.get("shaketable"):
        notes.append("The runs used different versions of shaketable, so the attacks may have changed too.")
    return pairs, notes


def _check_same_test_set(old: Results, new: Results) -> None:
    names = [name for field, name in _TEST_SET_FIELDS.items() if getattr(old.data, field) != getattr(new.data, field)]
    if old.provenance and new.provenance:
        names += ["signals"] * (old.provenance.test_sha256 != new.provenance.test_sha256)
    else:
        names += ["recordings"] * (old.data.recordings != new.data.recordings)
    if names:
        raise InputError(
            f"The test sets cannot be paired, since these differ: {', '.join(dict.fromkeys(names))}. "
            "Audit both models on the same data and split."
        )


def _check_same_threats(old: Results, new: Results) -> None:
    def get_identity(threat: ThreatSummary) -> list[object]:
        return [_round_floats(getattr(threat, field)) for field in _THREAT_FIELDS]

    def format_threat(threat: ThreatSummary) -> str:
        return f"{threat.budget} (at {threat.at}, access {threat.access}, queries {threat.queries})"

    old_threats = {threat.name: threat for threat in old.threats}
    for threat in new.threats:
        if get_identity(old_threat := old_threats.get(threat.name, threat)) != get_identity(threat):
            raise InputError(
                f"The threat {threat.name!r} was {format_threat(old_threat)}; it is now {format_threat(threat)}. "
                "Audit both under the same one."
            )


def _check_same_alarm_rules(pairs: Sequence[_RowPair]) -> None:
    for pair in (pair for pair in pairs if pair.new and pair.new[0].alarm_rule != pair.old[0].alarm_rule):
        old, new = (alarms.format_rule(cells[0].alarm_rule) or "not set" for cells in (pair.old, pair.new))
        raise InputError(
            f"The alarm_rule of the model {pair.row.model!r} was {old}; it is now {new}. Audit both under the same one."
        )


def _check_same_tolerances(old: Results, new: Results, pairs: Sequence[_RowPair]) -> None:
    """A wider tolerance would hide a loss."""
    old_tolerances, new_tolerances = (
        {model.model: model.predicted_values.tolerance for model in results.tested_models if model.predicted_values}
        for results in (old, new)
    )
    for pair in pairs:
        before, after = old_tolerances.get(pair.old[0].model), new_tolerances.get(name := pair.row.model)
        if before and after and before != after:
            raise InputError(f"The tolerance of {name!r} was {before:g}; it is now {after:g}. Use the same.")


def _round_floats(value: object) -> object:
    """Round to six significant digits, which is the precision of the budgets in formats 1 and 2."""
    if isinstance(value, tuple):
        return tuple(map(_round_floats, value))
    return float(f"{value:g}") if isinstance(value, float) else value


def _group_by_row(results: Results, model_renames: dict[str, str]) -> dict[Row, list[Cell]]:
    rows = defaultdict(list)
    for cell in results.cells:
        rows[cell.row.copy_with(model=model_renames.get(cell.model, cell.model))].append(cell)
    return rows


def _group_worst_cases(cells: Sequence[Cell]) -> dict[GoalName, list[Cell]]:
    """Return the completed worst-case cells, one per seed, by goal."""
    completed = [cell for cell in cells if cell.attack == WORST_CASE and cell.status == "done"]
    return {goal: seeds for goal in ALL_GOALS if (seeds := [cell for cell in completed if cell.goal == goal])}


def _has_warning(cells: Sequence[Cell]) -> bool:
    return any(cell.has_warning for cell in cells)


def _format_rows(rows: Sequence[Row]) -> str:
    return "; ".join(f"{wording.format_row_name(row.model, row.defense)} under {row.threat}" for row in rows)


def _format_change(change: Change) -> list[str]:
    row = change.row
    return [
        "LOSS" * change.significant,
        *map(
            wording.replace_control_characters,
            (row.model, row.defense, row.threat, change.goal, change.only_class or "(all)"),
        ),
        *map(wording.format_table_percent, (change.old, change.new)),
        *(f"{round(count, 1):g}" for count in (change.loss_count, change.gain_count)),
        f"{change.p_value:.2g}",
    ]
