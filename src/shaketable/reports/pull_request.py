"""A short summary in Markdown, to post on a pull request.

GitHub detects mentions, issue numbers and links after it has removed backslash escapes, but never inside code spans.
All text that may contain user input is therefore a code span.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from shaketable.records.formatting import format_count, format_exact_percent, format_percent
from shaketable.records.results import Results, Row, Verdict
from shaketable.records.terms import WORST_CASE
from shaketable.records.verdicts import WORST_FIRST, describe_multiple_testing
from shaketable.reports.hardening import describe_outcome, list_final_verdicts
from shaketable.reports.text import alarms, wording
from shaketable.reports.view_models.landmarks import list_budget_warnings
from shaketable.reports.view_models.tables import NAME_HEADINGS, build_threat_tables
from shaketable.reports.view_models.worst_cases import WorstCaseIndex

_MAX_ROWS, _MAX_REASONS, _MAX_NAME_LENGTH, _MAX_REASON_LENGTH = 40, 10, 60, 300
"""Limits that keep any summary within the 65,536 characters of a comment."""


def summary(results: Results) -> str:
    return "\n\n".join(_render_blocks(results)) + "\n"


def _render_blocks(results: Results) -> Iterator[str]:
    errors = {cell.row: str(cell.reason) for cell in results.cells if cell.status == "error"}
    error_clause = f", an error in {format_count(len(errors), 'row')}" if errors else ""
    decision_counts = wording.format_decision_counts(list_final_verdicts(results))
    yield f"### Robustness audit: {decision_counts or 'no verdict'}{error_clause}"
    if results.hardening:
        yield _format_code(describe_outcome(results), _MAX_REASON_LENGTH)
    if results.data.simulated:
        yield f"**{wording.SIMULATED_NOTICE}**"
    if warnings := [
        f"- **warning**: {_format_code(text, _MAX_REASON_LENGTH)}" for text in list_budget_warnings(results)
    ]:
        yield _join_lines(warnings, _MAX_REASONS)

    if verdicts := sorted(results.verdicts, key=lambda verdict: WORST_FIRST.index(verdict.verdict)):
        headings = "verdict", *NAME_HEADINGS, "threat", "goal", "required", "robustness", "bounds", "proved"
        cases = WorstCaseIndex(results)
        yield _render_table(
            headings, (_format_verdict(verdict, cases.format_white_box(verdict)) for verdict in verdicts)
        )
    else:
        yield wording.NO_REQUIREMENT_NOTICE
        yield _render_table(
            (*NAME_HEADINGS, "threat", "goal", "clean", WORST_CASE, "proved"), _format_worst_cases(results)
        )

    reasons = [_format_reason("error", row, reason) for row, reason in errors.items()]
    reasons += [_format_reason(v.verdict, v, "".join(v.reasons[:1])) for v in verdicts if v.verdict != "pass"]
    if reasons:
        yield _join_lines(reasons, _MAX_REASONS)
    if describe_multiple_testing(results.verdicts):
        yield "Several rows compete for one requirement, so one may pass by chance. The report says which passes hold."
    if rules := alarms.describe_rules(results):
        yield _format_code(rules, 4 * _MAX_REASON_LENGTH)
    if any(cell.white_box for cell in results.cells):
        yield wording.WHITE_BOX_NOTICE
    yield wording.UPPER_BOUND_NOTICE


def _format_verdict(verdict: Verdict, white_box_text: str) -> list[str]:
    requirement = verdict.requirement
    robustness, confidence = map(format_exact_percent, (requirement.robustness, requirement.confidence))
    terms = [
        f"{robustness}{' proved' * (requirement.evidence == 'proved')} at {confidence}",
        *[f"alarm at {alarms.format_rule(verdict.alarm_rule)}"] * bool(verdict.alarm_rule),
        *["new recordings"] * (requirement.population == "new-recordings"),
        *[f"runs of {verdict.run_length}"] * bool(verdict.run_length),
        *[f"in {_format_name(', '.join(requirement.classes or ()))}"] * (requirement.classes is not None),
    ]
    basis = " by proof" if verdict.rests_on == "proved" else ""
    return [
        f"{wording.DECISION_SYMBOLS[verdict.verdict]} **{verdict.verdict}**{basis}",
        *map(_format_name, (verdict.model, verdict.defense, verdict.threat)),
        verdict.goal,
        ", ".join(terms),
        "–" if verdict.robustness is None else _format_figures(format_percent(verdict.robustness), white_box_text),
        wording.format_interval(verdict.interval),
        "–" if verdict.proved is None else format_percent(verdict.proved),
    ]


def _format_worst_cases(results: Results) -> Iterator[list[str]]:
    tables = [table for threat in results.threats for table in build_threat_tables(results, threat.name)]
    for table in sorted(tables, key=lambda table: table.goal != "any"):
        for row in table.rows:
            worst_case = _format_figures(row.worst_case.value_text, row.white_box.value_text)
            names = map(_format_name, (row.model, row.defense, table.threat))
            yield [*names, table.goal, row.clean_accuracy.value_text, worst_case, row.proved.value_text]


def _format_figures(worst_case_text: str, white_box_text: str) -> str:
    return (worst_case_text + f" (white-box: {white_box_text})" * bool(white_box_text)).replace("*", "warning: ")


def _format_reason(kind: str, row: Row, reason: str) -> str:
    name, threat = _format_code(wording.format_row_name(row.model, row.defense)), _format_code(row.threat)
    return f"- **{kind}** for {name} under {threat}: {_format_code(reason, _MAX_REASON_LENGTH)}"


def _render_table(headings: Sequence[str], rows: Iterable[list[str]]) -> str:
    header, separator, *lines = (f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
    return f"{header}\n{separator}\n{_join_lines(lines, _MAX_ROWS)}"


def _join_lines(lines: list[str], max_count: int) -> str:
    remainder = f"\n\nThe report has {len(lines) - max_count:,} more." if len(lines) > max_count else ""
    return "\n".join(lines[:max_count]) + remainder


def _format_name(name: str) -> str:
    """Return ``name`` as a code span for a table cell."""
    return _format_code(name).replace("|", r"\|")


def _format_code(text: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    text = wording.replace_control_characters(wording.truncate_middle(text, max_length))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text else f"{fence}{text}{fence}"
