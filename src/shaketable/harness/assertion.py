"""A verdict as a test assertion: ``shaketable.assert_robust``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from shaketable.attacks.auto import auto
from shaketable.attacks.maximum_error import maximum_error
from shaketable.attacks.scenario import Attack
from shaketable.core.examples import Dataset
from shaketable.errors import InputError, NotApplicable
from shaketable.harness.aggregation.row_outcomes import RowOutcomes
from shaketable.harness.config.registry import describe_validation_error
from shaketable.harness.evaluation import Options, prepare_evaluation, resolve_attack
from shaketable.harness.runner.attack_runner import Attacker, AttackRunner
from shaketable.harness.runner.inputs import convert_labels, make_labels_optional
from shaketable.harness.runner.searches import (
    SEARCH_ERROR,
    Search,
    get_source_search,
    list_retries,
    list_searches,
    merge_curve_examples,
    run_search,
)
from shaketable.harness.runner.shared_results import SourceSearch, find_identical_problems
from shaketable.harness.storage.task_results import Failure, catch_failure
from shaketable.records.formatting import format_exact_percent, format_percent
from shaketable.records.goals import select_goals
from shaketable.records.messages import Message
from shaketable.records.outcome import IntArray, Outcome
from shaketable.records.results import AlarmRule, Requirement, RequirementResult
from shaketable.records.terms import MAXIMUM_ERROR, REGRESSION_CLASSES, Basis, GoalName, Population
from shaketable.reports.text.wording import GOAL_TITLES
from shaketable.threats import SensorFault, Threat


@make_labels_optional
def assert_robust(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    at_least: float = 0.9,
    *,
    attack: str | Mapping[str, Any] | Attack = "auto",
    goal: GoalName = "any",
    confidence: float = 0.95,
    population: Population = "same-conditions",
    evidence: Basis = "attacked",
    run_length: int = Requirement.model_fields["run_length"].default,
    only: Sequence[int | str] | None = None,
    **options: Any,
) -> Outcome:
    """Return the worst case if the verdict is ``pass``. Any other verdict raises ``AssertionError``.

    The verdict is that of an audit with this one row. ``auto`` always runs, as well as any other ``attack``. ``only``
    narrows the requirement to some classes. With ``evidence="proved"``, only proved examples count towards a pass.
    ``run_length`` is the mean number of consecutive windows that a failure may last. The other options are those of
    ``evaluate``. With ``access="scores"`` or ``"labels"``, the result's ``white_box`` is the worst case with gradients.
    """
    __tracebackhide__ = True
    try:
        requirement = Requirement(
            robustness=at_least, confidence=confidence, population=population, evidence=evidence, run_length=run_length
        )
    except ValidationError as error:
        option = str(error.errors()[0]["loc"][0]).replace("robustness", "at_least")
        raise InputError(f"{option}: {describe_validation_error(error.errors()[0])}") from None
    attacks = {name: resolve_attack(name)[2] for name in ("auto", "auto-blind")}
    titles = {}
    if attack not in ("auto", "auto-blind"):
        name, title, method = resolve_attack(attack)
        titles = {} if title in attacks else {name: title}
        attacks[f"custom {name}" if name in attacks else name] = method
    settings = Options.from_keywords(options)
    with prepare_evaluation(model, x, y, threat, goal, settings) as (runner, attacker, names):
        if runner.model.is_regression:
            if only is not None:
                raise InputError("only selects classes, and a regression model has none.")
            names, attacks[MAXIMUM_ERROR] = REGRESSION_CLASSES, maximum_error
        classes = names or tuple(map(str, range(runner.model.class_count)))
        labels = None if only is None else convert_labels(only, names).tolist()
        selected = labels and tuple(classes[label] if 0 <= label < len(classes) else str(label) for label in labels)
        requirement = requirement.copy_with(goal=goal, classes=None if selected is None else tuple(selected))
        row = _evaluate_row(runner, attacker, attacks, classes, requirement, settings.alarm_rule)
        white_box = _evaluate_white_box(runner, attacker, row, goal)

    result, worst = row.decide_requirement(requirement), row.get_worst_case(goal)
    if isinstance(worst, Failure):
        raise AssertionError(f"{result.verdict}: {' '.join(result.reasons)}")
    worst = replace(row.apply_alarm_rule(worst, row.get_proof(worst)), white_box=white_box)
    if result.verdict != "pass":
        outcomes = {
            titles.get(name, name): row.apply_alarm_rule(outcome)
            for (name, column_goal), outcome in row.columns.items()
            if column_goal == goal and isinstance(outcome, Outcome)
        }
        threat = attacker.threat if isinstance(threat, SensorFault) else threat  # with its default limit
        raise AssertionError(_format_failure(result, threat, worst, outcomes, classes))
    return worst


def _evaluate_row(
    runner: AttackRunner,
    attacker: Attacker,
    attacks: Mapping[str, Attack],
    classes: tuple[str, ...],
    requirement: Requirement,
    alarm_rule: AlarmRule | None,
) -> RowOutcomes:
    """Run an audit row's searches and proof in memory, stopping early once the successes so far give ``fail``."""
    test = runner.test
    splits: dict[str, Any] = {"train": test[:0], "validation": test[:0], "test": test}
    data = Dataset(**splits, classes=classes, healthy=runner.healthy, recordings=(), rate=None, description="")
    clean = runner.evaluate_clean(None)
    results: dict[Search, Outcome | Failure] = {}
    candidate_sizes: dict[Search, NDArray[np.float64]] = {}
    """The sizes of each search as an audit stores them, which include its unsuccessful candidates."""
    create_row = partial(RowOutcomes, data, clean, alarm_rule=alarm_rule)

    def prepare_source(search: Search) -> SourceSearch | None:
        """Run the search for ``any`` first only if ``search`` can reuse it, so that a failing test ends early."""
        if not has_gradients or (source := get_source_search(search, searches)) is None:
            return None
        is_identical = find_identical_problems(runner.get_goal(search.goal), clean.labels, has_detector)
        if search.role == "column" and not is_identical.any():
            return None
        run_in_memory(source)
        if isinstance(outcome := results[source], Failure) or SEARCH_ERROR in outcome.diagnostics:
            return None
        indices = np.flatnonzero(outcome.is_attack_successful[search.goal])
        return SourceSearch(replace(outcome, sizes=candidate_sizes[source]), [(indices, outcome.adversarial[indices])])

    def run_in_memory(search: Search) -> None:
        if search in results:
            return
        adversarial, is_stored = clean.adversarial.copy(), np.zeros(len(test), bool)

        def store_signals(indices: IntArray, signals: NDArray[Any]) -> None:
            adversarial[indices], is_stored[indices] = signals, True

        attack, source = attacks.get(search.attack), prepare_source(search)
        result = run_search(
            search, attack, runner, attacker, data, None, store_signals, alarm_rule, source, curve_goals
        )
        if isinstance(result, Outcome):
            candidate_sizes[search] = result.sizes
            result = replace(result, adversarial=adversarial, sizes=np.where(is_stored, result.sizes, 0))
        elif result.status == "not-applicable" and search in required_searches:
            raise NotApplicable(result.reason)
        results[search] = result

    goals = select_goals(runner.model.is_regression, runner.healthy)
    is_fault = isinstance(attacker.threat, SensorFault)
    has_gradients, has_detector = attacker.access == "gradients" and not is_fault, runner.evaluator.has_detector
    attacks = {
        name: attack for name, attack in attacks.items() if not (is_fault and name in ("auto-blind", MAXIMUM_ERROR))
    }
    curve_goals = goals if has_gradients else ()
    searches = list_searches(attacks, goals, curve_goals, has_detector)
    required_searches = [search for search in searches if (search.goal, search.role) == (requirement.goal, "column")]
    for batch in (required_searches, *([search] for search in searches if search not in required_searches)):
        for search in batch:
            run_in_memory(search)
        row = create_row(dict(results), Failure("not-applicable", Message("proof-skipped-after-fail")))
        # A required proof is always computed, so that one which the attacks refute is reported.
        if requirement.evidence != "proved" and row.decide_requirement(requirement).verdict == "fail":
            return row
    for search in list_retries(clean, results):
        run_in_memory(search)

    success_masks = {}
    for goal in goals:
        if isinstance(auto_outcome := results[Search("auto", goal, "column")], Failure):
            return create_row(results, auto_outcome)
        success_masks[goal] = ~auto_outcome.robust
    radius_indices = merge_curve_examples(data, runner, curve_goals, None, alarm_rule)
    is_thorough = requirement.evidence == "proved"
    proofs = catch_failure(runner.run_proofs, attacker.threat, goals, success_masks, radius_indices, is_thorough)
    return create_row(results, proofs)


def _evaluate_white_box(runner: AttackRunner, attacker: Attacker, row: RowOutcomes, goal: GoalName) -> Outcome | None:
    """Return the worst case with gradients, or None if ``attacker`` already has them or they are unavailable."""
    if isinstance(attacker.threat, SensorFault):
        return None
    if attacker.access == "gradients" or catch_failure(runner.prepare_gradients) is not True:
        return None
    outcome = catch_failure(runner.run_attack, auto, "auto", replace(attacker, access="gradients"), goal)
    worst = row.compute_white_box_case({Search("auto", goal, "column"): outcome}, goal)
    return row.apply_alarm_rule(worst) if isinstance(worst, Outcome) else None


def _format_failure(
    result: RequirementResult, threat: Threat, worst: Outcome, outcomes: Mapping[str, Outcome], classes: Sequence[str]
) -> str:
    """Return the text of the ``AssertionError``. ``outcomes`` is keyed by the title of the attack."""
    requirement = result.requirement
    required = "{} is required, with {} confidence".format(
        *map(format_exact_percent, (requirement.robustness, requirement.confidence))
    )
    if result.robustness is None or result.interval is None:
        return "\n".join([f"{result.verdict}: nothing was tested, and {required}.", *result.reasons])

    robustness, low, high = map(format_percent, (result.robustness, *result.interval))
    labels = [label for label, name in enumerate(classes) if name in (requirement.classes or classes)]
    is_counted = worst.applies & np.isin(worst.labels, labels)
    is_failed = is_counted & ~worst.robust
    attack_summary = ", ".join(
        f"{title} broke {(is_counted & worst.correct & ~outcome.robust).sum()}" for title, outcome in outcomes.items()
    )
    class_masks = {name: worst.applies & (worst.labels == label) for label, name in enumerate(classes)}
    counts = sorted(((is_failed[mask].sum(), mask.sum(), name) for name, mask in class_masks.items()), reverse=True)
    class_summary = ", ".join(f"{name!r} ({failed} of {total})" for failed, total, name in counts if failed)
    lines = [
        f"{result.verdict}: robustness is {robustness} ({low} to {high}) at {threat}, and {required}.",
        f"Goal: {requirement.goal} ({GOAL_TITLES[requirement.goal].lower()}).",
        f"Of {is_counted.sum()} {'sequences' if worst.alarm_rule else 'examples'}, "
        f"{(is_failed & ~worst.correct).sum()} were wrong with no attack, and "
        f"{attack_summary}.",
        *[f"Classes with failures: {class_summary}."] * bool(class_summary and worst.predicted_values is None),
        *result.reasons,
        *worst.notes,
    ]
    if worst.white_box:
        white_box_robustness = format_percent(float(worst.white_box.robust[is_counted].mean()))
        lines.append(f"Against an attacker who has the model (white-box), robustness is {white_box_robustness}.")
    return "\n".join(lines)
