"""The sentences, notes and number formats that all output formats share, as plain text. A format escapes them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from shaketable.records.formatting import format_count, format_exact_percent, format_percent
from shaketable.records.results import (
    RUN_LENGTH_FORMAT,
    Cell,
    DataSummary,
    Interval,
    Requirement,
    Results,
    ThreatSummary,
    Verdict,
)
from shaketable.records.terms import DEFAULT_RUN_LENGTH, WORST_CASE, Access, Decision, GoalName, Population
from shaketable.records.verdicts import count_decisions
from shaketable.reports.text.alarms import describe_rules
from shaketable.reports.text.regression import list_error_notes

NoteKind = Literal["error", "warning", "n/a", "note", "proof"]
"""In descending order of severity."""

GOAL_TITLES: dict[GoalName, str] = {
    "any": "Any wrong prediction",
    "miss-damage": "Damage called healthy",
    "false-alarm": "Healthy called damaged",
    "overestimate": "Value overestimated",
    "underestimate": "Value underestimated",
}
ACCESS_PHRASES: dict[Access, str] = {
    "none": "no access to the model",
    "labels": "access to labels",
    "scores": "access to scores",
    "gradients": "access to gradients",
}
DECISION_SYMBOLS: dict[Decision, str] = {"pass": "✓", "fail": "✗", "inconclusive": "?"}

UPPER_BOUND_NOTICE = "Figures based on attacks bound robustness from above: a stronger attack may lower them."
WHITE_BOX_NOTICE = (
    "A white-box figure is the worst case at the same budget if the attacker also has the model. No verdict uses it."
)
SIMULATED_NOTICE = "The data is simulated. These figures say nothing about a real machine."
NO_REQUIREMENT_NOTICE = "No requirement was stated, so there is no verdict."
MISSING_REASON = "No reason was recorded."
_PROOF_METHODS = {
    None: "",
    "bounds": "By bounds on the model's outputs, which cover every signal within the budget.",
    "lipschitz": "By a bound on the model's Lipschitz constant, computed from its weights, which covers every signal "
    "within the budget.",
    "smoothing": "By randomised smoothing. Each example's proof is wrong with a probability of at most {:.2g}. The "
    "model's vote is random: a proof means that no signal within the budget wins it more than one time in ten, so an "
    "attacker who can try repeatedly may succeed by chance.",
}


@dataclass(frozen=True)
class Note:
    """The reason for missing or unreliable figures, which is listed once beneath a threat's tables."""

    kind: NoteKind
    reason: str
    scope: str
    """Such as "saem, pgd-transfer on every row"."""


def format_table_percent(fraction: float | None) -> str:
    """Format as a percentage, rounded down and without the percent sign."""
    return "–" if fraction is None else format_percent(fraction).removesuffix("%")


def format_interval(interval: Interval | None) -> str:
    return "–" if interval is None else "–".join(map(format_table_percent, interval))


def format_row_name(model: str, defense: str) -> str:
    return f"{model} / {defense}"


def format_decision_counts(verdicts: Iterable[Verdict]) -> str:
    return ", ".join(f"{count} {decision}" for decision, count in count_decisions(verdicts).items())


def quote_names(names: Sequence[str], max_count: int = 12) -> str:
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(f"“{name}”" for name in names[:max_count]) + remainder


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten ``text`` in the middle, since names tend to differ at their ends."""
    tail_length = max_length // 3
    return text if len(text) <= max_length else f"{text[: max_length - tail_length - 1]}…{text[-tail_length:]}"


def replace_control_characters(text: str) -> str:
    """Replace every line break and control character, which a table or a terminal would interpret, with a space."""
    return text if text.isprintable() else "".join(character if character.isprintable() else " " for character in text)


def get_example_noun(data: DataSummary, *, is_plural: bool = False) -> str:
    return (("window", "windows") if data.frequencies is None else ("spectrum", "spectra"))[is_plural]


def describe_population(data: DataSummary, population: Population) -> str:
    noun = get_example_noun(data, is_plural=True)
    return "new recordings" if population == "new-recordings" else f"further {noun} like these"


def describe_threat(threat: ThreatSummary) -> str:
    return f"{threat.budget}, with {ACCESS_PHRASES[threat.access]}"


def describe_requirement(results: Results, threat: str | None, requirement: Requirement) -> str:
    """``threat`` is None for a requirement that heads the verdicts of several sensor faults."""
    scope = "each sensor fault below" if threat is None else f"the threat {threat}"
    classes = "" if requirement.classes is None else f" in {', '.join(requirement.classes)}"
    return (
        f"Required: {format_exact_percent(requirement.robustness)}{' proved' * (requirement.evidence == 'proved')} "
        f"robustness to “{GOAL_TITLES[requirement.goal].lower()}”{classes} under {scope}, "
        f"{describe_confidence(results, requirement)}."
    )


def describe_confidence(results: Results, requirement: Requirement) -> str:
    """Return the clause that states the confidence, the population and, if the bounds depend on it, the run length."""
    population = describe_population(results.data, requirement.population)
    clause = f"with {format_exact_percent(requirement.confidence)} confidence, for {population}"
    if _uses_run_length(results) and requirement.population == "same-conditions":
        return f"{clause}, with {_describe_runs(results, requirement.run_length)}"
    return clause


def describe_pass_run_length(results: Results) -> str:
    """Return the sentence that states the mean failure run length which every pass allows for, or "" if none does."""
    lengths = [verdict.run_length for verdict in results.verdicts if verdict.verdict == "pass" and verdict.run_length]
    return f"A pass allows for {_describe_runs(results, min(lengths))}." if lengths else ""


def describe_cell_run_length(results: Results) -> str:
    """Return the sentence that states which failure runs the cells' ``same-conditions`` bounds allow for."""
    if not _uses_run_length(results):
        return ""
    return (
        f"Same-conditions bounds allow for {_describe_runs(results, DEFAULT_RUN_LENGTH)}, or longer where the "
        "margins drift. A verdict uses the confidence and run length of its own requirement."
    )


def build_legend(results: Results) -> str:
    """Return the explanation of the robustness tables, limited to what occurs in ``results``."""
    sentences = [
        "Figures are 1 − P in percent, rounded down: the fraction of test examples where the attacker's goal failed.",
        "The worst case counts an example as robust only if no attack, for any goal, succeeded on it.",
    ]
    if rules := describe_rules(results):
        sentences.insert(0, rules)
    if len(results.seeds) > 1:
        sentences.append(f"Each is the mean of {len(results.seeds)} seeds, ± their standard deviation.")
    if any(cell.attack == "auto-blind" for cell in results.cells):
        sentences.append("The attack auto-blind is auto ignoring the detector, and is blank where there is none.")
    if any(cell.proved is not None for cell in results.cells):
        sentences.append("The true robustness on these examples lies between the proved fraction and the worst case.")
    if any(cell.white_box for cell in results.cells):
        sentences.append(WHITE_BOX_NOTICE)
    if any(cell.has_warning or (cell.white_box and cell.white_box.doubts) for cell in results.cells):
        sentences.append("A figure marked * has a diagnostic warning, and may be too high.")
    return " ".join([*sentences, UPPER_BOUND_NOTICE])


def build_notes(results: Results, threat: str) -> list[Note]:
    """Return the notes on the cells under ``threat``, the most severe first."""
    cells = [cell for cell in results.cells if cell.threat == threat]
    cells_by_note: dict[tuple[NoteKind, str], list[Cell]] = defaultdict(list)
    for cell in cells:
        for key in _list_cell_notes(cell):
            cells_by_note[key].append(cell)
    notes = [
        Note(kind, reason, (_describe_rows if kind == "proof" else _describe_cells)(subset, cells))
        for (kind, reason), subset in cells_by_note.items()
    ]
    notes += [Note("note", *fields) for fields in list_error_notes(results, threat)]
    return sorted(notes, key=lambda note: get_args(NoteKind).index(note.kind))


def _list_cell_notes(cell: Cell) -> Iterator[tuple[NoteKind, str]]:
    if cell.status != "done":
        yield "error" if cell.status == "error" else "n/a", cell.reason or MISSING_REASON
    if cell.non_finite:
        yield "warning", "The model gave NaN or infinity on some examples. None of them counts as robust."
    yield from (("warning", warning) for warning in cell.doubts)
    yield from (("note", note) for note in cell.notes if cell.attack == WORST_CASE)
    if cell.white_box:
        yield from (("warning", f"For the white-box figure only: {warning}") for warning in cell.white_box.doubts)
    if proof := cell.proof:
        reason = f"{proof.reason[0].upper()}{proof.reason[1:].rstrip('.')}." if proof.reason else ""
        yield "proof", f"{_PROOF_METHODS[proof.method].format(proof.error)} {reason}".strip() or "None is available."


def _describe_cells(subset: list[Cell], cells: list[Cell]) -> str:
    """Describe a ``subset`` of ``cells`` by attack, naming together the attacks that have the same rows."""
    attacks_by_rows: dict[str, list[str]] = defaultdict(list)
    for attack in dict.fromkeys(cell.attack for cell in subset):
        attacks_by_rows[_describe_rows([cell for cell in subset if cell.attack == attack], cells)].append(attack)
    return "; ".join(f"{', '.join(attacks)} on {rows}" for rows, attacks in attacks_by_rows.items())


def _describe_rows(subset: list[Cell], cells: list[Cell]) -> str:
    """Name the rows of ``subset``. A model's name replaces all of its rows; above three rows, so does a defence's."""
    rows = dict.fromkeys((cell.model, cell.defense) for cell in subset)
    if not (incomplete_models := {cell.model for cell in cells if (cell.model, cell.defense) not in rows}):
        return "every row"
    defenses = dict.fromkeys(defense for _, defense in rows)
    if len(rows) > 3 and all((cell.model, cell.defense) in rows for cell in cells if cell.defense in defenses):
        return ", ".join(format_row_name("every model", defense) for defense in defenses)
    names = (format_row_name(model, defense) if model in incomplete_models else model for model, defense in rows)
    return ", ".join(dict.fromkeys(names))


def _describe_runs(results: Results, run_length: int) -> str:
    return f"failures in runs of {format_count(run_length, get_example_noun(results.data))}"


def _uses_run_length(results: Results) -> bool:
    """Whether the bounds allow for failure runs, which needs a recording with several test examples."""
    groups = results.data.groups or ()
    return len(set(groups)) < len(groups) and results.format >= RUN_LENGTH_FORMAT
