"""Alarm rules against a simulated sliding monitor and exhaustive enumeration."""

from itertools import product

import numpy as np
import pytest
from pydantic import ValidationError

from shaketable.errors import InputError
from shaketable.records.alarm_outcomes import convert_proof
from shaketable.records.alarms import AlarmSequences, compute_delay, convert_run_length
from shaketable.records.bounds import compute_bounds
from shaketable.records.outcome import Proof
from shaketable.records.results import AlarmRule

RULES = [AlarmRule(at_least=k, of=n) for k, n in [(1, 1), (1, 3), (2, 3), (3, 3), (2, 4), (3, 5)]]
parametrize_rules = pytest.mark.parametrize("rule", RULES, ids=lambda rule: f"{rule.at_least}-of-{rule.of}")


def simulate_monitor(rule, votes):
    return [sum(votes[max(0, index - rule.of + 1) : index + 1]) >= rule.at_least for index in range(len(votes))]


def list_blocks(rule, length):
    starts = list(range(0, length - rule.of + 1, rule.of))
    return list(zip(starts, [*starts[1:], length], strict=True))


def simulate_failures(rule, failures, is_healthy):
    blocks = list_blocks(rule, len(failures))
    if is_healthy:
        alarms = simulate_monitor(rule, failures)
        return [any(alarms[start:stop]) for start, stop in blocks]
    votes = [not failure for failure in failures]
    return [not all(simulate_monitor(rule, votes[start:stop])[rule.of - 1 :]) for start, stop in blocks]


def build_recording(rule, length, is_healthy):
    return AlarmSequences.from_labels(rule, np.full(length, int(not is_healthy)), np.zeros(length, int), [0])


@parametrize_rules
@pytest.mark.parametrize("is_healthy", [True, False])
def test_failures_match_sliding_monitor_for_every_pattern(rule, is_healthy):
    for length in (rule.of, min(10, 2 * rule.of + 2)):
        sequences = build_recording(rule, length, is_healthy)
        for failures in product([False, True], repeat=length):
            actual = sequences.compute_failures(np.array(failures))[sequences.is_first]
            assert actual.tolist() == simulate_failures(rule, failures, is_healthy)


@parametrize_rules
@pytest.mark.parametrize("is_healthy", [True, False])
def test_minimum_budget_matches_enumeration_of_attacked_subsets(rule, is_healthy):
    length = min(11, 2 * rule.of + 1)
    budgets = np.random.default_rng(rule.of).choice([0, 0.2, 0.5, 0.7, 1.5, 3, np.inf], length)
    sequences, expected = build_recording(rule, length, is_healthy), np.inf
    for subset in product([False, True], repeat=length):
        cost = budgets[list(subset)].max(initial=0)
        expected = np.minimum(expected, np.where(simulate_failures(rule, subset, is_healthy), cost, np.inf))
    assert sequences.compute_failure_thresholds(budgets)[sequences.is_first].tolist() == expected.tolist()


@parametrize_rules
def test_delay_matches_sliding_monitor_from_every_onset(rule):
    for votes in product([False, True], repeat=8):
        silences = [[*simulate_monitor(rule, votes[onset:]), True].index(True) for onset in range(8)]
        delay = compute_delay(rule, np.array(votes))
        assert delay.windows == (silences[0] + 1 if silences[0] < 8 else None)
        assert delay.longest_silence == max(silences)


@pytest.mark.parametrize(
    ("labels", "groups", "expected"),
    [
        ([0] * 6, [0] * 6, [False, True]),
        ([0, 0, 0, 2, 2, 2], [0] * 6, [False, True]),
        ([0] * 6, [0, 0, 0, 1, 1, 1], [False, False]),
        ([1, 1, 1, 0, 0, 0], [0] * 6, [False, False]),
    ],
    ids=["one-recording", "two-healthy-classes", "two-recordings", "after-damage"],
)
def test_false_alarm_straddles_only_healthy_windows_of_one_recording(labels, groups, expected):
    sequences = AlarmSequences.from_labels(AlarmRule(at_least=2, of=3), labels, groups, [0, 2])
    assert sequences.compute_failures(np.isin(np.arange(6), [2, 3]))[sequences.is_first].tolist() == expected


def test_interleaved_recordings_are_separated():
    sequences = AlarmSequences.from_labels(AlarmRule(at_least=2, of=2), [0] * 4, [7, 3, 7, 3], [0])
    assert sequences.compute_failures(np.array([True, False, True, False])).tolist() == [True, False, True, False]


@pytest.mark.parametrize("at_least", [1, 2, 4, 5])
def test_unknown_healthy_classes_give_the_worse_of_both_readings(at_least):
    rule, failures = AlarmRule(at_least=at_least, of=5), np.random.default_rng(0).random(203) < 0.25
    unknown = AlarmSequences.from_labels(rule, np.zeros(203, int), np.zeros(203, int), []).compute_failures(failures)
    for is_healthy in (True, False):
        assert (unknown >= build_recording(rule, 203, is_healthy).compute_failures(failures)).all()


def test_curve_sample_includes_the_history_of_a_healthy_sequence():
    sequences = build_recording(AlarmRule(at_least=2, of=3), 10, is_healthy=True)
    assert (windows := sequences.select_windows(np.array([6]))).tolist() == [4, 5, 6, 7, 8, 9]
    assert sequences.select_sequences(windows).tolist() == [6]
    assert sequences.select_sequences(windows[1:]).tolist() == []


@pytest.mark.parametrize(("is_healthy", "window_count"), [(True, 11), (False, 7)])
def test_proof_error_is_union_bound_over_deciding_windows(is_healthy, window_count):
    windows = Proof(goal="any", applies=np.ones(12, bool), scale=np.ones(12), method="smoothing", error=0.001)
    proof = convert_proof(build_recording(AlarmRule(at_least=3, of=5), 12, is_healthy), windows)
    assert (proof.error, proof.share, proof.applies.sum()) == (pytest.approx(0.001 * window_count), 1, 2)


@pytest.mark.parametrize(
    ("labels", "groups", "message"),
    [
        ([0] * 6, None, "Give groups"),
        ([0] * 6, [0, 0, 0, 0, 1, 1], "recording 'b' has 2"),
        ([0, 0, 0, 1, 0, 0, 0], [0] * 7, "'a' has a run of 1 from example 3"),
    ],
)
def test_missing_groups_and_short_segments_are_refused(labels, groups, message):
    with pytest.raises(InputError, match=message):
        AlarmSequences.from_labels(AlarmRule(at_least=2, of=3), labels, groups, [0], ["a", "b"])


@pytest.mark.parametrize("value", [(5, 3), (0, 3), (True, 3), (1.5, 3), 3, "35", {"at_least": 3}, (1, 2, 3)])
def test_invalid_rule_is_refused(value):
    with pytest.raises(ValidationError):
        AlarmRule.model_validate(value)


@pytest.mark.parametrize("is_healthy", [True, False])
def test_lower_bound_covers_sequence_robustness_of_markov_windows(is_healthy):
    rule, run_length, failure_rate, shape = AlarmRule(at_least=3, of=5), 20, 0.08, (200, 6, 50)
    generator, failures = np.random.default_rng(0), np.zeros(shape, bool)
    state = generator.random(shape[:2]) < failure_rate
    for index in range(shape[2]):
        failures[..., index], draw = state, generator.random(shape[:2])
        state = np.where(state, draw > 1 / run_length, draw < failure_rate / (1 - failure_rate) / run_length)
    groups = np.repeat(np.arange(shape[1]), shape[2])
    sequences = AlarmSequences.from_labels(rule, np.full(len(groups), int(not is_healthy)), groups, [0])
    robust = np.array([~sequences.compute_failures(test.ravel())[sequences.is_first] for test in failures])
    options = {"groups": groups[sequences.is_first], "run_length": convert_run_length(rule, run_length)}
    assert np.mean([compute_bounds(test, **options)[0] > robust.mean() for test in robust]) <= 0.05
