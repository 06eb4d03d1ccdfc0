"""Verdicts as pure functions of the evidence: for one seed, across seeds, and across rows (multiple testing)."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from shaketable.records.bounds import RecordedWindows, adjust_holm, count_required_trials
from shaketable.records.evidence import Evidence, ProofRequirementTest, RequirementTest, summarize_tests
from shaketable.records.messages import Message
from shaketable.records.results import AlarmRule, Requirement, RequirementResult, Verdict
from shaketable.records.terms import Basis, Decision

WORST_FIRST: tuple[Decision, ...] = ("fail", "inconclusive", "pass")
UNCONFIRMED_PASS_CODES = "multiple-testing-unconfirmed", "multiple-testing-some-confirmed"
"""The codes from ``describe_multiple_testing`` which mean that a pass is not significant after correction."""


def decide_verdict(evidence: Evidence, requirement: Requirement) -> RequirementResult:
    """Pass if the lower bound meets the requirement; fail if the upper bound is below it, overall or for one class.

    Anything else is inconclusive. So is a pass with a blocking warning, unless the proofs alone are sufficient.
    """
    evidence, missing_classes = _select_required_classes(evidence, requirement)
    warnings = [*evidence.blocking_warnings, *missing_classes]
    if not evidence.tested_classes:
        reasons = warnings or [Message("verdict-no-examples")]
        return RequirementResult(verdict="inconclusive", reasons=tuple(reasons), requirement=requirement)

    attacks = RequirementTest(evidence, requirement)
    proofs = None if evidence.proved is None else ProofRequirementTest(evidence, requirement)
    # Every pass implies that this test passes, so running both tests needs no multiplicity correction.
    necessary_test = proofs if requirement.evidence == "proved" or warnings else attacks

    verdict: Decision = "inconclusive"
    basis: Basis = "attacked"
    if failed_tests := [test for test in (attacks, *attacks.class_tests) if test.is_below_requirement]:
        verdict, reasons = "fail", [*summarize_tests(failed_tests, "verdict-failing-classes"), *warnings]
    elif proofs and proofs.is_pass and not missing_classes:
        verdict, basis, reasons = "pass", "proved", [*proofs.list_reasons()]
        reasons += [Message("verdict-proof-overrides-warning", warning=warning) for warning in warnings]
    elif requirement.evidence == "proved":
        missing_proof = _join_sentences(Message("verdict-proof-missing"), *filter(None, [evidence.proof_reason]))
        proof_reasons = proofs.list_reasons() if proofs else [missing_proof]
        reasons = [*missing_classes, *proof_reasons, attacks.describe_counts(), *evidence.blocking_warnings]
    else:
        verdict = "pass" if attacks.is_pass and not warnings else "inconclusive"
        reasons = [*warnings, *attacks.list_reasons()]
    if evidence.groups is None:
        reasons.append(Message("verdict-independence-assumed"))
    if evidence.alarm_rule:
        reasons.append(Message("verdict-alarm-rule", **dict(evidence.alarm_rule)))

    return RequirementResult(
        verdict=verdict,
        reasons=tuple(reasons),
        requirement=requirement,
        examples=len(evidence.robust),
        robustness=attacks.robust_fraction,
        interval=attacks.interval,
        interval_same_conditions=attacks.compute_interval("same-conditions"),
        interval_new_recordings=None if evidence.groups is None else attacks.compute_interval("new-recordings"),
        rests_on=basis,
        proved=proofs.robust_fraction if proofs else None,
        proved_lower=proofs.interval[0] if proofs else None,
        p_value=necessary_test.p_value if necessary_test and verdict == "pass" else None,
        run_length=attacks.run_length if isinstance(attacks.sample, RecordedWindows) else None,
        alarm_rule=evidence.alarm_rule,
    )


def check_test_set_size(
    requirement: Requirement,
    labels: NDArray[np.int64],
    groups: NDArray[np.int64] | None,
    classes: tuple[str, ...],
    alarm_rule: AlarmRule | None = None,
) -> Message | None:
    """Return why the examples that the goal applies to could not pass even if all were robust, or else None."""
    evidence = Evidence(np.ones(len(labels), bool), labels, groups, classes, alarm_rule=alarm_rule)
    evidence, missing_classes = _select_required_classes(evidence, requirement)
    if missing_classes or not evidence.tested_classes:
        return _join_sentences(*missing_classes) or Message("verdict-no-examples")
    test = RequirementTest(evidence, requirement)
    if test.meets_requirement:
        return None
    claim = {"unit": test.sampling_unit, "required": requirement.robustness, "confidence": requirement.confidence}
    if (min_count := count_required_trials(1.0, requirement.robustness, requirement.confidence)) is None:
        return Message("verdict-unattainable", **claim)
    if isinstance(test.sample, RecordedWindows) and (sizes := test.describe_sufficient_sizes()):
        cause = Message("verdict-recordings-too-short", **claim, run_length=requirement.run_length, sizes=sizes)
        return _join_sentences(cause, *test.suggest_run_length())
    return Message("verdict-test-set-too-small", **claim, required_count=min_count, count=test.sample.count)


def select_worst_result(results: Sequence[RequirementResult]) -> RequirementResult:
    """Return the result of the worst seed: by verdict, then attacks before proofs, then by the lowest bounds.

    Every seed must pass, so the p-value of a pass is the largest of the seeds' p-values.
    """

    def get_sort_key(result: RequirementResult) -> tuple[object, ...]:
        proved = (result.proved_lower or 0.0) if "proved" in (result.rests_on, result.requirement.evidence) else 0.0
        return WORST_FIRST.index(result.verdict), result.rests_on == "proved", proved, result.interval or (0.0, 0.0)

    worst = min(results, key=get_sort_key)
    return worst if worst.p_value is None else worst.copy_with(p_value=max(seed.p_value or 0.0 for seed in results))


def group_by_requirement(verdicts: Iterable[Verdict]) -> dict[tuple[str, Requirement], list[Verdict]]:
    """Return the verdicts by threat name and requirement, in order of first appearance."""
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[verdict.threat, verdict.requirement].append(verdict)
    return groups


def count_decisions(verdicts: Iterable[Verdict]) -> dict[Decision, int]:
    """Return the count of every decision that occurs, the worst first."""
    return dict(Counter(sorted((verdict.verdict for verdict in verdicts), key=WORST_FIRST.index)))


def describe_multiple_testing(verdicts: Iterable[Verdict]) -> list[Message]:
    """Return, for every requirement that covers several rows, which passes remain after Holm's correction."""
    return [
        _describe_correction(threat, requirement, by_row)
        for (threat, requirement), group in group_by_requirement(verdicts).items()
        if len(by_row := {f"{verdict.model} / {verdict.defense}": verdict for verdict in group}) > 1
    ]


def _describe_correction(threat: str, requirement: Requirement, by_row: dict[str, Verdict]) -> Message:
    confidence = requirement.confidence
    familywise_error = round(len(by_row) * (1 - confidence), 12)
    risk_code = "multiple-testing-risk" if familywise_error < 1 else "multiple-testing-risk-unbounded"
    introduction = Message(
        "multiple-testing",
        row_count=len(by_row),
        required=requirement.robustness,
        goal=requirement.goal,
        threat=threat,
        confidence=confidence,
        risk=Message(risk_code, probability=familywise_error),
    )
    if not (passes := [name for name, verdict in by_row.items() if verdict.verdict == "pass"]):
        return introduction
    if any(by_row[name].p_value is None for name in passes):
        return Message("multiple-testing-unknown", introduction=introduction)
    p_values = [1.0 if verdict.p_value is None else verdict.p_value for verdict in by_row.values()]
    adjusted = dict(zip(by_row, adjust_holm(p_values), strict=True))
    if not (names := [name for name in passes if adjusted[name] > 1 - confidence]):
        return Message("multiple-testing-all-confirmed", introduction=introduction, confidence=confidence)
    unconfirmed = Message("multiple-testing-unconfirmed", introduction=introduction, rows=names, confidence=confidence)
    return unconfirmed if names == passes else Message("multiple-testing-some-confirmed", unconfirmed=unconfirmed)


def _select_required_classes(evidence: Evidence, requirement: Requirement) -> tuple[Evidence, list[Message]]:
    """Return the evidence for ``requirement.classes``, and a warning for each of them that has no example."""
    if requirement.classes is None:
        return evidence, []
    names = [name for name in requirement.classes if name not in evidence.tested_classes]
    warnings = [Message("verdict-class-without-examples", name=name) for name in names]
    return evidence.select_classes(*requirement.classes), warnings


def _join_sentences(*sentences: Message) -> Message:
    return sentences[0] if len(sentences) == 1 else Message("verdict-sentences", sentences=sentences)
