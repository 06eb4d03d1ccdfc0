"""The verdicts and tables as Markdown, to paste into documents."""

import re
from collections.abc import Iterable, Iterator

from tabulate import tabulate

from shaketable.records.results import Results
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
from shaketable.reports.view_models.tables import NAME_HEADINGS, build_threat_tables

_MARKUP = re.compile(r"[\\`*_\[\]<>|~#&$@]|:(?=//)|^[-+]")


def render_markdown(results: Results) -> str:
    return "\n\n".join(_render_blocks(results)) + "\n"


def _render_blocks(results: Results) -> Iterator[str]:
    yield "# Robustness audit"
    if results.data.simulated:
        yield f"**{wording.SIMULATED_NOTICE}**"
    yield from (f"**Warning.** {_escape_text(warning)}" for warning in list_budget_warnings(results))
    yield _escape_text(wording.build_legend(results))

    for threat in remove_faults(results).threats:
        yield f"## Threat {_escape_text(threat.name)}: {_escape_text(wording.describe_threat(threat))}"
        for table in build_threat_tables(results, threat.name):
            yield f"### {wording.GOAL_TITLES[table.goal]} (`{table.goal}`), {table.count_text}"
            yield _render_figures(table.format_rows(), len(table.columns))
        yield from map(_escape_text, alarms.list_delay_sentences(results, threat.name))
        if notes := wording.build_notes(results, threat.name):
            yield _render_notes(notes)
    if faults := FaultReport(results):
        yield from ("## Sensor faults", f"{FAULT_NOTICE} {RESOLUTION_NOTICE}")
        yield _render_figures(faults.format_rows(), len(faults.goals))
        if notes := faults.list_notes():
            yield _render_notes(notes)

    yield "## Verdicts"
    if not results.verdicts:
        yield wording.NO_REQUIREMENT_NOTICE
    for (threat_name, requirement), verdicts in group_verdicts(results).items():
        yield _escape_text(wording.describe_requirement(results, threat_name, requirement))
        rows = [[f"**{v.verdict}**", *map(_escape_text, (v.model, v.defense, " ".join(v.reasons)))] for v in verdicts]
        headings = ["verdict", *NAME_HEADINGS, "reasons"]
        if threat_name is None:
            headings = ["threat", *headings]
            rows = [[_escape_text(verdict.threat), *row] for verdict, row in zip(verdicts, rows, strict=True)]
        yield tabulate(rows, headings, "pipe", disable_numparse=True)
    yield from map(_escape_text, describe_multiple_testing(results.verdicts))


def _render_figures(lines: Iterable[Iterable[str]], figure_column_count: int) -> str:
    """Return a table whose first line is its headings, and whose last columns are right-aligned."""
    headings, *rows = ([*map(_escape_text, line)] for line in lines)
    alignment = ["left"] * (len(headings) - figure_column_count) + ["right"] * figure_column_count
    return tabulate(rows, headings, "pipe", colalign=alignment, disable_numparse=True)


def _render_notes(notes: list[wording.Note]) -> str:
    return "\n".join(f"- **{n.kind}** ({_escape_text(n.scope)}): {_escape_text(n.reason)}" for n in notes)


def _escape_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", wording.replace_control_characters(text))
