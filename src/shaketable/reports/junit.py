"""The verdicts as JUnit XML, which CI servers show as tests."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from shaketable.records.formatting import format_exact_percent
from shaketable.records.results import Cell, Requirement, Results, Row, Verdict
from shaketable.reports.hardening import list_final_verdicts
from shaketable.reports.text import alarms, wording


def junit(results: Results) -> str:
    """Return one test case per verdict, and one per row with a cell that ended in an error.

    An inconclusive verdict is a failure, since a CI server would treat a skipped test as passing. A model that
    ``harden`` replaced has no verdict here, so the cases agree with the exit code.
    """
    cases = [*map(_build_verdict_case, list_final_verdicts(results)), *_build_error_cases(results.cells)]
    counts = {
        "tests": str(len(cases)),
        **{f"{kind}s": str(sum(case.find(kind) is not None for case in cases)) for kind in ("failure", "error")},
        "time": f"{results.seconds:.3f}",
    }
    name = "shaketable (simulated data)" if results.data.simulated else "shaketable"
    suites = Element("testsuites", counts, name=name)
    SubElement(suites, "testsuite", counts, name=name, skipped="0").extend(cases)
    if results.data.simulated:
        for case in cases:
            case.set("name", f"{case.get('name')} (simulated data)")
    indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(suites, "unicode")}\n'


def _build_verdict_case(verdict: Verdict) -> Element:
    # The name contains no measurement, so that a CI server can track the test across runs.
    requirement = verdict.requirement
    classes = "" if requirement.classes is None else f" in {', '.join(requirement.classes)}"
    is_default = requirement.run_length == Requirement.model_fields["run_length"].default
    run_length = "" if is_default else f", runs of {requirement.run_length}"
    claim = (
        f"{format_exact_percent(requirement.robustness)} {'proved' if requirement.evidence == 'proved' else 'robust'}"
    )
    confidence = f"{format_exact_percent(requirement.confidence)} confidence, {requirement.population}{run_length}"
    rule = f", alarm at {alarms.format_rule(verdict.alarm_rule)}" if verdict.alarm_rule else ""
    case = _build_case(verdict, f"{verdict.goal}{classes}{rule}, {claim} with {confidence}")
    if verdict.verdict == "pass":
        SubElement(case, "system-out").text = _join_lines(verdict.reasons)
    else:
        message = _join_lines([" ".join([f"{verdict.verdict}:", *verdict.reasons[:1]])])
        SubElement(case, "failure", type=verdict.verdict, message=message).text = _join_lines(verdict.reasons)
    return case


def _build_error_cases(cells: Iterable[Cell]) -> Iterator[Element]:
    errors_by_row: dict[Row, list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.status == "error":
            errors_by_row[cell.row].append(cell)
    for row, errors in errors_by_row.items():
        case = _build_case(row, "every attack runs")
        lines = (f"{cell.attack}, {cell.goal}, seed {cell.seed}: {cell.reason}" for cell in errors)
        SubElement(case, "error", type="error", message=_join_lines([str(errors[0].reason)])).text = _join_lines(lines)
        yield case


def _build_case(row: Row, claim: str) -> Element:
    name = f"{wording.format_row_name(row.model, row.defense)}: {claim}"
    return Element("testcase", classname=_join_lines([f"shaketable.{row.threat}"]), name=_join_lines([name]))


def _join_lines(lines: Iterable[str]) -> str:
    """Replace control characters, most of which XML cannot represent even as escapes."""
    return "\n".join(map(wording.replace_control_characters, lines))
