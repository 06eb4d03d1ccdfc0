"""The before-and-after comparison of a report that ``harden`` wrote, for the page and the terminal."""

from collections.abc import Iterator
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shaketable.records.formatting import format_exact_percent, format_percent
from shaketable.records.results import Results, TestedModel, Verdict
from shaketable.records.terms import WORST_CASE, Decision
from shaketable.records.verdicts import count_decisions
from shaketable.reports.text.wording import SIMULATED_NOTICE, replace_control_characters


class ComparisonRow(NamedTuple):
    title: str
    values: list[str]
    """For the original model, and then for any hardened one."""


def list_final_verdicts(results: Results) -> list[Verdict]:
    """Return the verdicts that decide the exit code: all but those of a model that ``harden`` replaced."""
    defense = results.hardening and results.hardening.defense
    return [verdict for verdict in results.verdicts if defense in (None, verdict.defense)]


def get_final_decision(results: Results) -> Decision:
    return next(iter(count_decisions(list_final_verdicts(results))), "inconclusive")


def describe_outcome(results: Results) -> str:
    hardening = results.hardening
    assert hardening is not None
    name, decision = f"“{hardening.model}”", get_final_decision(results)
    if hardening.defense is None and decision == "pass":
        return f"{name} already meets its requirements, so it was left unchanged."
    if hardening.defense is None:
        return f"{name} does not pass, and no defence improves it without harm, so no model was written."
    basis = "proof" if all(verdict.rests_on == "proved" for verdict in list_final_verdicts(results)) else "attacks"
    outcome = {
        "pass": f"meets its requirements on the test data, based on {basis}",
        "fail": "still misses a requirement on the test data",
        "inconclusive": "is neither shown to pass nor to fail on the test data",
    }
    return f"With {hardening.defense}, {name} {outcome[decision]}."


def list_comparison_rows(results: Results) -> Iterator[ComparisonRow]:
    """Yield the test figures of each model. Verdicts are of the worst seed, and the other figures of the first."""
    hardening = results.hardening
    assert hardening is not None
    defenses = ["none", *filter(None, [hardening.defense])]
    verdicts = [[verdict for verdict in results.verdicts if verdict.defense == defense] for defense in defenses]
    for group in zip(*verdicts, strict=False):
        requirement = group[0].requirement
        scope = f" of {', '.join(requirement.classes)}" if requirement.classes else ""
        title = f"Requirement: {format_exact_percent(requirement.robustness)}{scope}, goal “{requirement.goal}”"
        values = [verdict.verdict + " (proved)" * (verdict.rests_on == "proved") for verdict in group]
        yield ComparisonRow(f"{title}, threat “{group[0].threat}”", values)

    worst_cases = [cell for cell in results.cells if cell.attack == WORST_CASE and cell.seed == results.seeds[0]]
    for cells in zip(*([c for c in worst_cases if c.defense == defense] for defense in defenses), strict=False):
        if any(cell.robustness is not None for cell in cells):
            values = [
                "*" * cell.has_warning
                + _format_fraction(cell.robustness)
                + (f" ({format_percent(cell.proved)} proved)" if cell.proved else "")
                for cell in cells
            ]
            yield ComparisonRow(f"Robustness: goal “{cells[0].goal}”, threat “{cells[0].threat}”", values)

    models = [next((m for m in results.tested_models if m.defense == defense), None) for defense in defenses]
    costs = [_list_costs(results, model) if model else {} for model in models]
    for title in costs[0]:
        yield ComparisonRow(title, [cost.get(title, "–") for cost in costs])


def print_comparison(results: Results, console: Console) -> None:
    """Print the selection, the comparison and the outcome. No text is interpreted as markup."""
    hardening = results.hardening
    assert hardening is not None

    def print_line(text: str, style: str = "") -> None:
        console.print(Text(replace_control_characters(text), style))

    if hardening.candidates:
        console.print()
        print_line(f"Selection, on {hardening.validation_count:,} validation examples", "bold underline")
    for candidate in hardening.candidates:
        print_line(f"{candidate.defense}: {candidate.reason}")
    headers = ["before", "after"][: 1 + bool(hardening.defense)]
    title = f"On {len(results.data.labels):,} test examples"
    table = Table(title, *(Column(header, justify="right") for header in headers), box=box.SIMPLE_HEAD)
    for row in list_comparison_rows(results):
        table.add_row(*(Text(replace_control_characters(text)) for text in (row.title, *row.values)))
    console.print(table)
    for line in (*hardening.notes, *[SIMULATED_NOTICE] * results.data.simulated):
        print_line(line)
    print_line(describe_outcome(results), "bold")
    unmet = [verdict for verdict in list_final_verdicts(results) if verdict.verdict != "pass"]
    for line in (*(reason for verdict in unmet for reason in verdict.reasons[:1]), *hardening.largest_budgets):
        print_line(line)


def _list_costs(results: Results, model: TestedModel) -> dict[str, str]:
    data, rejected = results.data, set(model.rejected or ())
    is_healthy = [data.classes[label] in data.healthy for label in data.labels]
    healthy_outputs = {label for label, healthy in zip(model.labels, is_healthy, strict=True) if healthy}
    is_alarm = [index in rejected or value not in healthy_outputs for index, value in enumerate(model.predictions)]
    correct = [index not in rejected and value == model.labels[index] for index, value in enumerate(model.predictions)]
    costs = {"Accuracy with no attack": format_percent(sum(correct) / len(correct))}
    if alarms := [alarm for alarm, healthy in zip(is_alarm, is_healthy, strict=True) if healthy]:
        costs["False alarms with no attack"] = f"{sum(alarms):,} of {len(alarms):,}"
    return costs | {"Latency for one example, in a batch": f"{1e3 * model.inference_seconds:.3g} ms"}


def _format_fraction(fraction: float | None) -> str:
    return "–" if fraction is None else format_percent(fraction)
