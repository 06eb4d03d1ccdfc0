"""The results under sensor faults, which every format shows together and apart from the attacks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shaketable.records.faults import FAULT_TERMS, STEPS_PER_OCTAVE, FaultTerms
from shaketable.records.formatting import format_percent
from shaketable.records.results import Cell, Requirement, Results, Row, TestedModel, ThreatSummary, Verdict
from shaketable.records.terms import WORST_CASE, GoalName
from shaketable.records.verdicts import WORST_FIRST, group_by_requirement
from shaketable.reports.text import wording
from shaketable.reports.view_models.charts import Axis, Chart
from shaketable.reports.view_models.tables import NAME_HEADINGS, Entry
from shaketable.reports.view_models.worst_cases import RobustnessCurve, WorstCaseIndex, WorstCaseResult

FAULT_NOTICE = (
    "A sensor fault has no attacker. An example is robust to one only if no severity up to the limit achieves the "
    "goal, with either sign, at any phase or position, on any one channel or on all. Each fault is tested alone, and "
    "none counts in the worst case of the attacks."
)
RESOLUTION_NOTICE = (
    f"Each range is searched on a grid whose severities are at most {2 ** (1 / STEPS_PER_OCTAVE) - 1:.1%} of the limit "
    "apart, and refined around the smallest margins. A failure that is narrower than the grid, and that no margin "
    "points to, can be missed: the figures bound robustness from above."
)
LINE_STYLES = "attacked", "weakest", "proved"
"""The style of each goal's line in a chart."""


def remove_faults(results: Results) -> Results:
    """Return ``results`` without its sensor faults. A model that only they tested stays listed, once."""
    names = {threat.name for threat in results.threats if threat.fault}
    if not names:
        return results
    models: dict[tuple[object, ...], TestedModel] = {}
    for model in sorted(results.tested_models, key=lambda model: model.threat in names):
        key = model.model, model.defense, model.seed
        models.setdefault(key if key not in models or model.threat in names else (*key, model.threat), model)
    return results.copy_with(
        threats=tuple(threat for threat in results.threats if not threat.fault),
        cells=tuple(cell for cell in results.cells if cell.threat not in names),
        verdicts=tuple(verdict for verdict in results.verdicts if verdict.threat not in names),
        tested_models=tuple(models.values()),
    )


def group_verdicts(results: Results) -> dict[tuple[str | None, Requirement], list[Verdict]]:
    """Return the verdicts by threat name and requirement. All sensor faults share the name None."""
    fault_names = {threat.name for threat in results.threats if threat.fault}
    groups: dict[tuple[str | None, Requirement], list[Verdict]] = defaultdict(list)
    for (name, requirement), verdicts in group_by_requirement(results.verdicts).items():
        groups[None if name in fault_names else name, requirement] += verdicts
    return groups


@dataclass(frozen=True)
class FaultResult:
    """One row under one fault, for one goal."""

    row: Row
    threat: ThreatSummary
    goal: GoalName
    entry: Entry
    case: WorstCaseResult | None
    """That of the weakest seed."""
    verdict: Verdict | None = None

    @property
    def terms(self) -> FaultTerms:
        assert self.threat.fault is not None
        return FAULT_TERMS[self.threat.fault]

    @cached_property
    def curve(self) -> RobustnessCurve | None:
        return RobustnessCurve.from_case(self.case) if self.case else None

    @property
    def robustness(self) -> float | None:
        return self.verdict.robustness if self.verdict else self.case.total.robustness if self.case else None

    @property
    def baseline(self) -> float | None:
        """The robustness with no fault."""
        return float((self.curve.failure_scales > 0).mean()) if self.curve else None

    def compute_amount(self, scale: float) -> float:
        return (self.threat.amount or 1) * (1 / scale if self.terms.is_inverse else scale)

    @property
    def onset_text(self) -> str:
        """The mildest fault that makes an example fail which is robust with no fault."""
        scales = self.curve.step_scales if self.curve else ()
        if self.case is None or not len(scales):
            return "none" if self.curve else "–"
        return self.terms.format_amount(self.compute_amount(min(scales)), self.case.data.unit, 3)

    @property
    def sort_key(self) -> tuple[float, ...]:
        return WORST_FIRST.index(self.verdict.verdict) if self.verdict else len(WORST_FIRST), self.robustness or 0


class FaultReport:
    """It is false if ``results`` has no sensor fault."""

    def __init__(self, results: Results) -> None:
        self.results, self.threats = results, {threat.name: threat for threat in results.threats if threat.fault}
        cells: dict[tuple[Row, GoalName], list[Cell]] = defaultdict(list)
        for cell in results.cells:
            if cell.threat in self.threats and cell.attack == WORST_CASE:
                cells[cell.row, cell.goal].append(cell)
        self.goals = list(dict.fromkeys(goal for _, goal in cells))
        self.rows: dict[Row, list[FaultResult]] = defaultdict(list)
        """The result of each of ``goals``."""
        index = WorstCaseIndex(results) if cells else None
        for (row, goal), seeds in cells.items():
            case = index.find_weakest(row, goal) if index else None
            self.rows[row].append(FaultResult(row, self.threats[row.threat], goal, Entry.from_cells(seeds), case))

        self.requirements: dict[Requirement, list[FaultResult]] = defaultdict(list)
        for verdict in results.verdicts:
            for result in self.rows.get(verdict.row, ()):
                if result.goal == verdict.goal and index:
                    case = index.find_weakest(verdict, verdict.goal, verdict.requirement.classes)
                    self.requirements[verdict.requirement].append(replace(result, case=case, verdict=verdict))

    def __bool__(self) -> bool:
        return bool(self.threats)

    @cached_property
    def models(self) -> dict[tuple[str, str], list[list[FaultResult]]]:
        """The values of ``rows`` by model and defence."""
        models = defaultdict(list)
        for row, results in self.rows.items():
            models[row.model, row.defense].append(results)
        return models

    @cached_property
    def weakest_results(self) -> list[FaultResult]:
        """Per fault, the result with the worst verdict or, if no requirement covers it, the lowest for ``any``."""
        candidates = [result for results in self.requirements.values() for result in results]
        candidates += [results[0] for results in self.rows.values()]
        return [
            min((result for result in candidates if result.threat.name == name), key=lambda result: result.sort_key)
            for name in self.threats
        ]

    def describe_weakest(self) -> str:
        """Return one sentence on the fault that causes the most failures among ``weakest_results``."""
        measured = [result for result in self.weakest_results if result.curve]
        if not measured:
            return "No sensor fault could be tested."
        worst = max(measured, key=lambda result: (result.baseline or 0) - (result.robustness or 0))
        if worst.onset_text == "none":
            has_gap = len(measured) < len(self.threats) or any(result.entry.has_warning for result in measured)
            return (
                "No sensor fault in this table caused a failure" + ", but some results are unreliable" * has_gap + "."
            )
        before, after = (format_percent(value or 0) for value in (worst.baseline, worst.robustness))
        return f"{worst.threat.budget[0].upper()}{worst.threat.budget[1:]} lowers robustness from {before} to {after}."

    def list_notes(self) -> list[wording.Note]:
        """Return each distinct note once, with the faults that it concerns."""
        threats_by_note: dict[wording.Note, list[str]] = defaultdict(list)
        for name in self.threats:
            for note in wording.build_notes(self.results, name):
                if note.kind != "proof":
                    threats_by_note[note].append(name)
        return [
            replace(
                note, scope=f"{note.scope}, under {', '.join(names) if names != [*self.threats] else 'every fault'}"
            )
            for note, names in threats_by_note.items()
        ]

    def format_rows(self, has_bounds: bool = False) -> list[list[str]]:
        """Return the table of robustness by fault and goal as plain text: the headings, then the rows."""
        lines = [[*NAME_HEADINGS, "threat", "limit", *self.goals]]
        for names, rows in self.models.items():
            lines.append([*names, "no fault", "", *(wording.format_table_percent(item.baseline) for item in rows[0])])
            for results in rows:
                threat, entries = results[0].threat, [result.entry for result in results]
                limit = results[0].terms.format_amount(threat.amount or 0, self.results.data.unit)
                texts = [f"{entry.value_text} {entry.deviation_text}".strip() for entry in entries]
                if has_bounds:
                    pairs = zip(texts, entries, strict=True)
                    texts = [f"{text} [{wording.format_interval(entry.interval)}]" for text, entry in pairs]
                lines.append([*names, threat.name, limit, *texts])
        return lines


def list_shared_reasons(results: Sequence[FaultResult]) -> list[str]:
    """Return the reasons that all of several verdicts give, apart from the deciding ones."""
    reasons = [result.verdict.reasons[1:] for result in results if result.verdict]
    return [reason for reason in reasons[0] if len(reasons) > 1 and all(reason in others for others in reasons)]


def plot_severity(results: Sequence[FaultResult], signal_unit: str | None, width: int, height: int) -> Chart:
    """Plot each goal's robustness against the scale of one fault, with ticks in that fault's unit."""
    scales, first, lines = np.linspace(0, 1, width + 1), results[0], {}
    for style, result in reversed(list(zip(LINE_STYLES, results, strict=False))):
        if result.curve:
            fractions = result.curve.compute_attacked(scales)
            corners = np.flatnonzero(np.diff(fractions))  # between two scales, the line takes the lower fraction
            xs = np.concatenate([[0], np.repeat(scales[corners], 2), [1]])
            lines[style] = xs, np.repeat(np.concatenate([fractions[:1], fractions[corners + 1]]), 2)
    amounts = {scale: first.terms.convert_amount(first.compute_amount(scale)) for scale in (0.25, 0.5, 0.75, 1)}
    ticks = {0.0: "none"} | {scale: f"{float(f'{amount:.3g}'):g}" for scale, amount in amounts.items()}
    x = Axis((0, 1), (28, width - 16), f"{first.terms.title}, {first.terms.format_unit(signal_unit)}", ticks)
    y = Axis((0, 1), (height - 26, 13), "robustness", {tick: f"{tick:.0%}" for tick in (0, 0.5, 1)})
    return Chart(width, height, x, y, lines)
