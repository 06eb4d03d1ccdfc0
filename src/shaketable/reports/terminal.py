"""The report in a terminal. All text goes through ``_make_text``, so that no name is interpreted as markup."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from shaketable.records.results import Results
from shaketable.records.terms import WORST_CASE
from shaketable.records.verdicts import describe_multiple_testing
from shaketable.reports.text import alarms, wording
from shaketable.reports.view_models.faults import (
    FAULT_NOTICE,
    RESOLUTION_NOTICE,
    FaultReport,
    group_verdicts,
    remove_faults,
)
from shaketable.reports.view_models.landmarks import list_budget_warnings
from shaketable.reports.view_models.tables import Entry, RobustnessTable, build_threat_tables
from shaketable.reports.view_models.worst_cases import WorstCaseIndex

_STYLES = {
    "pass": "green",
    **dict.fromkeys(["fail", "error"], "red"),
    **dict.fromkeys(["inconclusive", "warning"], "yellow"),
    **dict.fromkeys(["not-applicable", "n/a", "note", "proof"], "dim"),
}
"""By decision, status or kind of note."""
_MIN_NAME_WIDTH = 13
"""Columns move to a further table before the names get fewer characters than this."""


@dataclass(frozen=True)
class _NumericColumn:
    header: Text
    cells: list[Text]

    def wrap_header(self) -> "_NumericColumn":
        return _NumericColumn(Text("\n".join(textwrap.wrap(self.header.plain.replace("-", " "), 8))), self.cells)

    @property
    def width(self) -> int:
        return max(cell_len(line) for text in (self.header, *self.cells) for line in text.plain.split("\n"))


def print_results(results: Results, console: Console) -> None:
    """Print every threat's tables and notes, then the verdicts, so that those remain on screen."""
    for block in (*_render_threats(results, console.width), *_render_verdicts(results)):
        console.print()
        console.print(block)


def _render_threats(results: Results, width: int) -> Iterator[RenderableType]:
    for threat in remove_faults(results).threats:
        yield _make_text(f"Threat {threat.name}: {wording.describe_threat(threat)}", "bold underline")
        for table in build_threat_tables(results, threat.name):
            title = f"{wording.GOAL_TITLES[table.goal]} ({table.goal}), {table.count_text}"
            yield _make_text(title, "bold")
            yield from _split_table(table, width)
        yield from map(_make_text, alarms.list_delay_sentences(results, threat.name))
        yield from map(_render_note, wording.build_notes(results, threat.name))
    if faults := FaultReport(results):
        yield from _render_faults(faults)
    yield _make_text(wording.build_legend(results), "dim")
    if results.data.simulated:
        yield _make_text(wording.SIMULATED_NOTICE, "bold yellow")


def _render_faults(faults: FaultReport) -> Iterator[RenderableType]:
    yield _make_text("Sensor faults", "bold underline")
    (_, _, threat, *others), *rows = faults.format_rows()
    for names, group in groupby(rows, key=lambda row: row[:2]):
        columns = (Column(heading, justify="right", overflow="fold") for heading in others)
        table = Table(Column(threat, overflow="fold"), *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in group:
            table.add_row(*map(_make_text, row[2:]))
        yield from (_make_text(wording.format_row_name(*names), "bold"), table)
    yield from map(_render_note, faults.list_notes())
    yield _make_text(f"{FAULT_NOTICE} {RESOLUTION_NOTICE}", "dim")


def _render_note(note: wording.Note) -> Table:
    label = _make_text(note.kind.ljust(7), _STYLES[note.kind])
    return _render_labelled(label, _make_text(note.reason), _make_text(note.scope, "dim"))


def _render_verdicts(results: Results) -> Iterator[RenderableType]:
    for warning in list_budget_warnings(results):
        yield _render_labelled(_make_text("warning", _STYLES["warning"]), _make_text(warning))
    if not results.verdicts:
        yield _make_text(wording.NO_REQUIREMENT_NOTICE)
        return
    yield _make_text(f"Verdicts: {wording.format_decision_counts(results.verdicts)}", "bold underline")
    for paragraph in describe_multiple_testing(results.verdicts):
        yield _make_text(paragraph, "dim")
    cases = WorstCaseIndex(results)
    for (threat, requirement), verdicts in group_verdicts(results).items():
        yield _make_text(wording.describe_requirement(results, threat, requirement), "bold")
        for verdict in verdicts:
            decision = verdict.verdict
            label = _make_text(
                f"{wording.DECISION_SYMBOLS[decision]} {decision.upper():<12}", f"bold {_STYLES[decision]}"
            )
            name = _make_text(wording.format_row_name(verdict.model, verdict.defense), "bold")
            name.append(f", {wording.replace_control_characters(verdict.threat)}" if threat is None else "")
            name.append(" (proved)" if verdict.rests_on == "proved" else "")
            if white_box_text := cases.format_white_box(verdict):
                name.append(f" (white-box: {white_box_text} robust)", "not bold")
            yield _render_labelled(label, name, *map(_make_text, verdict.reasons))


def _split_table(table: RobustnessTable, width: int) -> Iterator[Table]:
    """Fit ``table`` into ``width`` without truncating a number: wrap the headers, then split the columns."""
    columns = [
        _NumericColumn(_make_text(heading), [_render_entry(entry, heading) for entry in entries])
        for heading, entries in table.columns
    ]
    name_width = max(max(cell_len(row.model), 1 + cell_len(row.defense)) for row in table.rows)
    if _sum_widths(columns) + name_width > width:
        columns = [column.wrap_header() for column in columns]
    while columns:
        count = len(columns)
        while count > 1 and _sum_widths(columns[:count]) + _MIN_NAME_WIDTH > width:
            count -= 1
        yield _render_table(table, columns[:count], name_width, width)
        columns = columns[count:]


def _render_table(table: RobustnessTable, columns: list[_NumericColumn], name_width: int, width: int) -> Table:
    name_width = max(3, min(name_width, width - _sum_widths(columns)))
    gap = 1 if name_width + _sum_widths(columns) + len(columns) <= width else 0
    rendered = Table(
        Column(width=name_width, overflow="fold"),
        *(Column(column.header, justify="right", width=column.width + gap, no_wrap=True) for column in columns),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=0,
    )
    for model, rows in groupby(enumerate(table.rows), key=lambda item: item[1].model):
        rendered.add_row(_make_text(model, "bold"))
        for index, row in rows:
            lines = textwrap.wrap(row.defense, name_width, initial_indent=" ", subsequent_indent=" ")
            rendered.add_row(Text("\n").join(map(_make_text, lines)), *(column.cells[index] for column in columns))
    return rendered


def _sum_widths(columns: list[_NumericColumn]) -> int:
    return sum(column.width + 1 for column in columns)


def _render_entry(entry: Entry, heading: str) -> Text:
    text = _make_text(entry.value_text, "bold" if heading in (WORST_CASE, "proved") else "")
    text.stylize(_STYLES.get("warning" if entry.has_warning else str(entry.status), ""))
    return text.append(f"\n{entry.deviation_text}", "dim") if entry.deviation_text else text


def _render_labelled(label: Text, *paragraphs: Text) -> Table:
    """Return ``paragraphs`` with a hanging indent to the right of ``label``."""
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    grid.add_row(label, Text("\n").join(paragraphs))
    return grid


def _make_text(text: str, style: str = "") -> Text:
    return Text(wording.replace_control_characters(text), style)
