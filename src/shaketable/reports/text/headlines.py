"""The main result of a row, in one plain sentence.

A headline states only observations: a perturbation size, and the examples that failed at exactly that size.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from shaketable.records.terms import GoalName
from shaketable.reports.text.budgets import Budget
from shaketable.reports.view_models.landmarks import BudgetScale
from shaketable.reports.view_models.worst_cases import RobustnessCurve, WorstCaseResult


class _Phrases(NamedTuple):
    """The predicates for one goal. ``{}`` is the fraction that failed."""

    attacked: str
    clean: str
    single_failure: str


_CLASSIFIER_PHRASES: dict[GoalName, _Phrases] = {
    "any": _Phrases(
        "gets {} examples misclassified", "misclassifies {} examples", "got a single example misclassified"
    ),
    "miss-damage": _Phrases("hides {} faults", "misses {} faults", "hid a single fault"),
    "false-alarm": _Phrases(
        "raises a false alarm on {} examples", "raises a false alarm on {} examples", "raised a single false alarm"
    ),
}
_ALARM_RULE_PHRASES: dict[GoalName, _Phrases] = {
    "any": _Phrases(
        "gets {} sequences misclassified", "misclassifies {} sequences", "got a single sequence misclassified"
    ),
    "miss-damage": _Phrases(
        "suppresses the alarm on {} sequences", "raises no alarm on {} sequences", "suppressed a single alarm"
    ),
    "false-alarm": _Phrases(
        "raises a false alarm on {} sequences", "raises a false alarm on {} sequences", "raised a single false alarm"
    ),
}
_FRACTION_PHRASES = {Fraction(1): "all", Fraction(3, 4): "three quarters of", Fraction(1, 2): "half of"}
_MIN_CLASS_SAMPLE_SIZE = 8
"""A headline uses the curve of one class only if it has this many sampled examples, or all of the class."""


@dataclass(frozen=True)
class Headline:
    sentence: str
    details: str
    """The counts that support ``sentence``."""
    class_name: str | None = None


def build_headline(case: WorstCaseResult, budget_scale: BudgetScale | None = None) -> Headline:
    """Return the headline about the class that is most easily attacked.

    With ``budget_scale``, physical sizes refer to the same examples as its landmarks.
    """
    budget = budget_scale.budget if budget_scale else Budget(case.threat, case.data.unit)
    curves = _build_class_curves(case)
    phrases, margin = _select_phrases(case), ""
    if beyond_budget := [curve for curve in curves if 1 < curve.median_scale < math.inf]:
        margin = f"Beyond the budget, {_describe_median_scale(beyond_budget[0], budget)[0]} that were sampled."
    weakest = min(case.class_counts, key=lambda counts: counts.robustness)
    if not weakest.failure_count:
        clause = f"none of the attacks {phrases.single_failure} with {budget.describe_size()}"
        clause += ", but a diagnostic warning makes that result unreliable" if case.cell.has_warning else ""
        details = [
            f"All {case.total.count:,} test {case.noun}s stayed robust.",
            budget.describe_physical_size(),
            margin,
        ]
        return _format_headline(clause, details)

    # A sample represents its class only if at least half of the whole class fails at the budget too.
    within_budget = [curve for curve in curves if 0 < curve.median_scale < 1 and curve.case.total.robustness <= 0.5]
    class_case = case.select_classes((weakest.name,))
    clean_count = class_case.clean_failure_count
    if 2 * clean_count >= weakest.count or (clean_count == weakest.failure_count and not within_budget):
        clause = _describe_effect(phrases.clean, class_case, Fraction(clean_count, weakest.count))
        details = [f"That is {clean_count:,} of {weakest.count:,}.", f"Under attack, {_describe_total(case)}."]
        return _format_headline(f"with no attack at all, the model {clause}", details, weakest.name)
    if within_budget:
        clause, failure_count, scale = _describe_median_scale(curve := within_budget[0], budget)
        counts = f"That is {failure_count} of {len(curve.failure_scales)} sampled."
        details = [counts, budget.describe_physical_size(scale), f"At the full budget, {_describe_total(case)}."]
        return _format_headline(clause, details, _get_single_class(curve.case))
    clause = _describe_effect(phrases.attacked, class_case, Fraction(weakest.failure_count, weakest.count))
    counts = f"That is {weakest.failure_count:,} of {weakest.count:,}." if case.class_counts[1:] else ""
    details = [counts, f"In all, {_describe_total(case)}.", budget.describe_physical_size(), margin]
    return _format_headline(f"{budget.describe_size()} {clause}", details, weakest.name)


def _build_class_curves(case: WorstCaseResult) -> list[RobustnessCurve]:
    """Return the curves of the sufficiently sampled classes, the weakest first, or else the pooled curve."""
    curves = [
        curve
        for counts in case.class_counts
        if (curve := RobustnessCurve.from_case(case.select_classes((counts.name,))))
        and len(curve.failure_scales) >= min(_MIN_CLASS_SAMPLE_SIZE, counts.count)
    ]
    return sorted(curves or filter(None, [RobustnessCurve.from_case(case)]), key=lambda curve: curve.median_scale)


def _describe_median_scale(curve: RobustnessCurve, budget: Budget) -> tuple[str, int, float]:
    """Return a clause, the sample's failure count and the scale, all at the rounded scale that the clause states."""
    scale, total = budget.round_scale_up(curve.median_scale), curve.case.total
    failure_count = int((curve.failure_scales <= scale).sum())
    sampled, tested = Fraction(failure_count, len(curve.failure_scales)), Fraction(total.failure_count, total.count)
    fraction = min(sampled, tested) if scale < 1 else tested if scale == 1 else sampled
    effect = _describe_effect(_select_phrases(curve.case).attacked, curve.case, fraction)
    return f"{budget.describe_size(scale)} {effect}", failure_count, scale


def _describe_fraction(fraction: Fraction) -> str:
    """Less than half is stated in percent, rounded up."""
    for threshold, phrase in _FRACTION_PHRASES.items():
        if fraction >= threshold:
            return phrase if fraction == threshold else f"more than {phrase}"
    return f"{math.ceil(100 * fraction) if fraction >= Fraction(1, 100) else math.ceil(1000 * fraction) / 10}% of"


def _describe_effect(phrase: str, case: WorstCaseResult, fraction: Fraction) -> str:
    name = _get_single_class(case)
    return phrase.format(f"{_describe_fraction(fraction)} the{'' if name is None else f' “{name}”'}")


def _select_phrases(case: WorstCaseResult) -> _Phrases:
    if case.data.true_values is None:
        return (_ALARM_RULE_PHRASES if case.cell.alarm_rule else _CLASSIFIER_PHRASES)[case.cell.goal]
    verb = "misestimate" if case.cell.goal == "any" else case.cell.goal
    return _Phrases(
        f"gets the value {verb}d beyond the tolerance on {{}} examples",
        f"{verb}s {{}} examples by more than the tolerance",
        f"got a single example {verb}d beyond the tolerance",
    )


def _get_single_class(case: WorstCaseResult) -> str | None:
    return None if case.class_counts[1:] or case.data.true_values is not None else case.class_counts[0].name


def _describe_total(case: WorstCaseResult) -> str:
    clean = f", {case.clean_failure_count:,} of them with no attack" if case.clean_failure_count else ""
    return f"{case.total.failure_count:,} of {case.total.count:,} test {case.noun}s failed{clean}"


def _format_headline(clause: str, details: list[str], class_name: str | None = None) -> Headline:
    return Headline(f"{clause[0].upper()}{clause[1:]}.", " ".join(filter(None, details)), class_name)
