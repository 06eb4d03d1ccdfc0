"""The report's cautions, its recommended next steps, and its list of what was not tested."""

from collections.abc import Iterator, Sequence
from itertools import product

from shaketable.records.bounds import Trials
from shaketable.records.formatting import format_count, format_percent
from shaketable.records.results import Results, Row, TestedModel, Verdict
from shaketable.records.terms import ALL_GOALS, GOALS, REGRESSION_GOALS, WORST_CASE
from shaketable.records.verdicts import UNCONFIRMED_PASS_CODES, WORST_FIRST, count_decisions, describe_multiple_testing
from shaketable.reports.text.wording import GOAL_TITLES, MISSING_REASON, quote_names, truncate_middle
from shaketable.reports.view_models.summary import ReportSummary


def list_cautions(summary: ReportSummary) -> Iterator[str]:
    """Yield every reason why the first page could overstate the models' robustness."""
    results = summary.results
    if errors := [cell for cell in results.cells if cell.status == "error"]:
        reason = truncate_middle(errors[0].reason or MISSING_REASON, 110)
        yield f"Any figure for {_name_rows(errors)} may be too high, since a test ended in an error: {reason}"
    error_rows = {cell.row for cell in errors}
    if warned := [c for c in results.cells if c.attack == WORST_CASE and c.has_warning and c.row not in error_rows]:
        warning = truncate_middle((*warned[0].doubts, "The model gave NaN or infinity.")[0], 130)
        yield f"The figures for {_name_rows(warned)} have a warning (marked *), and may be too high: {warning}"
    tested_rows = {cell.row for cell in results.cells if cell.status != "not-applicable"}
    if skipped := [cell for cell in results.cells if cell.row not in tested_rows]:
        yield f"{_name_rows(skipped)} could not be built, and was not tested."
    yield from _describe_white_box_gap(summary)
    yield from _describe_uncovered_goal(summary)
    if models := [model for model in results.tested_models if exceeds_rejection_rate(model)]:
        yield f"With no attack, the detector of {_name_rows(models)} rejects more than it was set to."
    if names := list(
        dict.fromkeys(truncate_middle(model.model, 40) for model in results.tested_models if model.is_user_model)
    ):
        yield (
            f"The training data of {quote_names(names, 2)} is unknown to us. "
            "If it included these test recordings, the figures may be too high."
        )
    passing = [ranking for ranking in summary.rankings if "pass" in count_decisions(ranking.verdicts)]
    if codes := {message.code for ranking in passing for message in describe_multiple_testing(ranking.verdicts)}:
        is_confirmed = codes.isdisjoint(UNCONFIRMED_PASS_CODES)
        outcome = "That is allowed for in" if is_confirmed else "Once that is allowed for, not every pass holds: see"
        yield f"Several rows competed, which makes a pass by chance more likely. {outcome} section 2."


def list_next_steps(summary: ReportSummary) -> Iterator[str]:
    verdicts = [verdict for ranking in summary.rankings for verdict in ranking.verdicts]
    verdicts += [verdict for verdict in summary.results.verdicts if verdict not in verdicts]  # under sensor faults
    failed, inconclusive, passed = ([v for v in verdicts if v.verdict == decision] for decision in WORST_FIRST)
    unmet = {(verdict.model, verdict.defense) for verdict in (*failed, *inconclusive)}
    always_passed = [verdict for verdict in passed if (verdict.model, verdict.defense) not in unmet]
    if not verdicts:
        yield "Decide what robustness you need, add it to the audit file under [[require]], and run again."
    if failed:
        yield f"Where the threat is credible, do not rely on {_name_rows(failed[::-1])}."
    if failed and not always_passed:
        yield _recommend_remedy(summary, failed)
    if inconclusive:
        sizes = [reason for reason in inconclusive[0].reasons if reason.code == "verdict-sample-too-small"]
        cause = sizes[0] if sizes and len(inconclusive) == 1 else "Section 2 gives the cause, and what would settle it."
        yield f"Treat {_name_rows(inconclusive)} as not having passed. {cause}"
    if always_passed:
        yield f"Before relying on {_name_rows(always_passed)}, check that the threat fits the site, and read section 9."
        yield "Audit again whenever the model, the sensors or the machines change."


def list_limitations(results: Results) -> Iterator[tuple[str, str]]:
    """Yield a title and an explanation for everything that was not tested, starting with this audit's particulars."""
    data, threats = results.data, results.threats
    tested_goals = {cell.goal for cell in results.cells if cell.status == "done"}
    if data.simulated:
        yield "A real machine", "All of the data is simulated."
    is_regression = data.true_values is not None
    expected_goals = REGRESSION_GOALS if is_regression else GOALS
    if goals := [f"“{GOAL_TITLES[goal].lower()}”" for goal in expected_goals if goal not in tested_goals]:
        cause = "" if data.healthy or is_regression else " The data does not say which classes are healthy."
        yield "Some goals", f"There is no figure for {' or '.join(goals)}.{cause}"
    tested_labels = set(data.labels)
    if not is_regression and (names := [name for label, name in enumerate(data.classes) if label not in tested_labels]):
        yield "Some classes", f"The test set has no example of {quote_names(names)}."
    if any(cell.status != "done" for cell in results.cells):
        yield "Some attacks and rows", "Those marked “n/a” or “error” in section 3 gave no figure. Section 7 says why."
    required_threats = {verdict.threat for verdict in results.verdicts}
    if names := [threat.name for threat in threats if threat.name not in required_threats]:
        yield "A requirement", f"None was stated under {quote_names(names)}, so nothing there has passed."

    if not results.tested_models or any(model.is_user_model for model in results.tested_models):
        yield (
            "What your own models were trained on",
            "That is unknown to us. A model that has seen the test recordings will look better here than it is.",
        )
    if data.groups is None:
        yield "Whether the examples are independent", "No recordings were named, so they were taken to be."
    yield (
        "Other machines and conditions",
        "Other sensors, mountings, speeds, loads and kinds of damage than those in the test set, and drift over time.",
    )

    if any(threat.fault for threat in threats):
        yield "Other sensor faults", "Those not in section 8, several at once, and how likely any of them is."
    else:
        yield "Sensor faults", 'Gain errors, clipping, dropouts and the like. A threat with fault = "all" tests them.'
    if not (threats := tuple(threat for threat in threats if not threat.fault)):
        yield "An attacker", "No attack was run, on the signal or on the training data."
        return
    evasions = [threat for threat in threats if threat.at != "training"]
    if not evasions:
        yield "Changes to the signal in service", "Only the training data was attacked."
    elif all(threat.access != "gradients" for threat in evasions):
        has_figure = any(cell.white_box for cell in results.cells)
        scope = (
            "No verdict covers one: see the white-box figures." if has_figure else "The attacks could only query it."
        )
        yield "An attacker who has a copy of the model", scope
    if evasions and all(threat.at == "features" for threat in evasions):
        yield "Changes at the sensor", "The attacks changed the model's features, which a real signal may not reach."
    yield (
        "Other attackers",
        "Changes beyond the budget or of another kind, such as replaying a healthy recording or cutting the sensor off."
        " Attacks that are not yet known may succeed wherever there is no proof.",
    )
    if any(threat.is_spectral for threat in evasions):
        yield "A physical attack", "Stored spectra were changed. No time signal was sought that gives those spectra."
    elif evasions:
        yield "A physical attack", "Disturbances were added to stored signals. None was played through a structure."
    if len(evasions) == len(threats):
        yield "Poisoning", "An attacker who can alter the training data or its labels."
    else:
        yield "Other poisoning", "A pass shows that these poisoning attacks failed, and says nothing about others."
    logic = "alarm logic beyond the stated rule" if any(cell.alarm_rule for cell in results.cells) else "alarm logic"
    yield "The system around the model", f"Its software, network and {logic}, theft of the model, and privacy."


def exceeds_rejection_rate(model: TestedModel) -> bool:
    """Return whether, with 95% confidence, the detector rejects more clean signals than ``false_alarm_rate``."""
    if model.rejected is None or model.false_alarm_rate is None:
        return False
    count = len(model.labels)
    return Trials(len(model.rejected) / count, count).compute_lower_bound(0.95) > model.false_alarm_rate


def _recommend_remedy(summary: ReportSummary, failed: list[Verdict]) -> str:
    def fails_without_attack(verdict: Verdict) -> bool:
        case = summary.cases.find_weakest(verdict, verdict.goal, verdict.requirement.classes)
        return case is not None and case.clean_failure_count / case.total.count > 1 - verdict.requirement.robustness

    if all(map(fails_without_attack, failed)):
        return "Improve the model first: it misses the requirement even with no attack."
    if {verdict.threat for verdict in failed} <= {t.name for t in summary.results.threats if t.at == "training"}:
        return "Control who can add to the training data, and have its labels checked."
    if {verdict.threat for verdict in failed} <= {threat.name for threat in summary.results.threats if threat.fault}:
        return "Check the signal for the failing faults before the model sees it, or train on examples that have them."
    if summary.results.hardening:
        remedy = "Add training data or try another model"
    elif summary.results.data.true_values is not None:
        remedy = "Try the defence adversarial-training or a smoother model"
    elif summary.results.data.sizes.get("train"):
        remedy = "Run “shaketable harden”, which tries the defences that apply to the model"
    else:
        remedy = "Add training data to the audit and run “shaketable harden”"
    return f"{remedy}, or keep the attacker away from the sensor and its cable."


def _describe_white_box_gap(summary: ReportSummary) -> Iterator[str]:
    """Yield the passing row with the lowest white-box figure, if that is below the required robustness."""
    rows = [
        ranked
        for ranking in summary.rankings
        for ranked in ranking.rows
        if ranked.verdict and ranked.verdict.verdict == "pass" and ranked.white_box.value is not None
        if ranked.white_box.value < ranked.verdict.requirement.robustness
    ]
    if weakest := min(rows, key=lambda ranked: ranked.white_box.value or 0, default=None):
        yield (
            f"{_name_rows([weakest.row])} passes only while the attacker has no copy of the model. With one, it is "
            f"robust on {weakest.white_box.percent_text} of the {weakest.case.noun if weakest.case else 'example'}s."
        )


def _describe_uncovered_goal(summary: ReportSummary) -> Iterator[str]:
    """Yield the weakest goal and threat that a passing row has no requirement for, if below the required level."""
    verdicts, threats = summary.results.verdicts, summary.results.threats
    required = {(verdict.row, verdict.goal) for verdict in verdicts}
    cases = [
        case
        for verdict, threat, goal in product(verdicts, threats, ALL_GOALS)
        if verdict.verdict == "pass" and (row := verdict.row.copy_with(threat=threat.name), goal) not in required
        if (case := summary.cases.find_weakest(row, goal)) and case.total.robustness < verdict.requirement.robustness
    ]
    # A dead channel fails on almost any model, and must not hide the weakest goal under attack.
    for kind in ([case for case in cases if bool(case.threat.fault) == is_fault] for is_fault in (False, True)):
        if not (weakest := min(kind, key=lambda case: case.total.robustness, default=None)):
            continue
        scope = f" under the threat “{truncate_middle(weakest.threat.name, 30)}”" if len(threats) > 1 else ""
        robustness = format_percent(weakest.total.robustness)
        yield (
            f"No requirement covers “{GOAL_TITLES[weakest.cell.goal].lower()}”{scope}. Against that, "
            f"{_name_rows([weakest.cell])} is robust on only {robustness} of the {weakest.noun}s."
        )


def _name_rows(rows: Sequence[Row]) -> str:
    """Name the first row, and count the others."""
    (model, defense), *others = dict.fromkeys((row.model, row.defense) for row in rows)
    name = f"“{truncate_middle(model, 30)}” with {'no defence' if defense == 'none' else truncate_middle(defense, 30)}"
    return f"{name} (and {format_count(len(others), 'other row')})" if others else name
