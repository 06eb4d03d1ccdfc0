"""A search reuses the one for the goal `any` only where that has solved the same problem."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from linear import make_linear_problem
from torch import nn

import shaketable as st
from shaketable.attacks.auto import auto
from shaketable.core.examples import Dataset
from shaketable.harness.evaluation import Options, prepare_evaluation
from shaketable.harness.runner.attack_runner import AttackRunner
from shaketable.harness.runner.searches import MINIMUM_SEARCH_NAME, Search, run_search
from shaketable.harness.runner.shared_results import SourceSearch
from shaketable.records.messages import Message

PROBLEM = make_linear_problem(classes=4, shape=(1, 16), count=48)
THREAT = PROBLEM.make_median_threat("L2")[0]
LABELS = PROBLEM.y.numpy()


class WithDetector(nn.Module):
    """Rejects a signal whose first sample exceeds 1."""

    def forward(self, x):
        return st.Reading(PROBLEM.model(x), x[:, 0, 0] - 1)


def run_shared_search(goal, role="column", model=PROBLEM.model, healthy=(0,), curve_size=None, **source_fields):
    """Return the outcome for `goal`, the mask of its stored signals, and its number of queries."""
    options = Options.from_keywords({"healthy": healthy})
    with prepare_evaluation(model, PROBLEM.x, PROBLEM.y, THREAT, "any", options) as (runner, attacker, _):
        splits = dict.fromkeys(("train", "validation", "test"), runner.test)
        data = Dataset(**splits, classes=tuple("abcd"), healthy=healthy, recordings=(), rate=None, description="")
        search, source = Search("auto" if role == "column" else MINIMUM_SEARCH_NAME, "any", role), None
        for name in ("any", goal):
            batches, initial_count = [], runner.monitor.evaluation_count
            outcome = run_search(
                *(search._replace(goal=name), auto, runner, attacker, data, curve_size),
                signal_sink=lambda *batch, batches=batches: batches.append(batch),
                source=source,
                curve_goals=("any", goal),
            )
            source = SourceSearch(replace(outcome, **source_fields), batches)
        evaluation_count = runner.monitor.evaluation_count - initial_count
    is_stored = np.isin(np.arange(len(LABELS)), np.concatenate([indices for indices, _ in batches]))
    return outcome, is_stored, evaluation_count


def compute_budget_ratios(target_classes):
    return PROBLEM.compute_radii("L2", target_classes).numpy() / THREAT.eps


@pytest.mark.parametrize(("role", "curve_size"), [("column", None), ("curve", None), ("curve", 8)])
def test_identical_problem_is_not_searched_again(role, curve_size):
    outcome, is_stored, evaluation_count = run_shared_search("false-alarm", role, curve_size=curve_size)
    assert evaluation_count == 0
    assert np.array_equal(is_stored, ~outcome.robust)
    ratios = compute_budget_ratios([1, 2, 3])
    if role == "column":
        assert np.array_equal(~outcome.robust, (LABELS == 0) & (ratios < 1))
    else:
        assert is_stored.sum() == (curve_size or (LABELS == 0).sum())
        np.testing.assert_allclose(outcome.sizes[is_stored], ratios[is_stored], rtol=0.01)


@pytest.mark.parametrize(("goal", "healthy"), [("miss-damage", (0,)), ("false-alarm", (0, 1))])
def test_narrower_goal_matches_independent_search(goal, healthy):
    expected = st.safety_margin(PROBLEM.model, PROBLEM.x, PROBLEM.y, THREAT, goal, healthy=healthy)
    assert np.array_equal(~run_shared_search(goal, healthy=healthy)[0].robust, expected.scale < 1)
    curve, is_stored, _ = run_shared_search(goal, "curve", healthy=healthy)
    np.testing.assert_allclose(curve.sizes[expected.applies], expected.scale[expected.applies], rtol=0.01)
    assert np.array_equal(is_stored, expected.applies)


@pytest.mark.parametrize(
    "fields", [{"diagnostics": {"still-falling": Message("still-falling")}}, {"notes": (Message("search-escalated"),)}]
)
def test_failures_of_unreliable_source_are_searched_again(fields):
    no_successes = dict.fromkeys(("any", "miss-damage", "false-alarm"), np.zeros(len(LABELS), bool))
    outcome = run_shared_search("false-alarm", is_attack_successful=no_successes, **fields)[0]
    assert np.array_equal(~outcome.robust, (LABELS == 0) & (compute_budget_ratios([1, 2, 3]) < 1))
    assert not outcome.diagnostics


def test_false_alarm_by_detector_is_searched():
    curve = run_shared_search("false-alarm", "curve", WithDetector())[0]
    detector_ratios = (1 - PROBLEM.x[:, 0, 0]).clamp(min=0).numpy() / THREAT.eps
    expected = np.minimum(compute_budget_ratios([1, 2, 3]), detector_ratios)
    assert (expected == detector_ratios)[LABELS == 0].any()
    np.testing.assert_allclose(curve.sizes[LABELS == 0], expected[LABELS == 0], rtol=0.01)


def test_example_rejected_when_clean_is_searched_for_missed_damage():
    """`any` counts the rejection as an error and skips the example, which `miss-damage` must still attack."""

    class TwoClasses(nn.Module):
        def forward(self, x):
            return st.Reading(torch.stack([-x[:, 0, 1], x[:, 0, 1]], 1), x[:, 0, 0] - 1)

    x, y = torch.tensor([[[1.1, 0.1]], [[0.0, -5.0]], [[0.0, 5.0]]]).repeat(40, 1, 1), torch.tensor([1, 0, 1] * 40)
    with pytest.raises(AssertionError, match="fail: robustness is 50"):
        st.assert_robust(TwoClasses(), x, y, st.Linf(0.5), goal="miss-damage", healthy=[0], run_length=1)


def test_attacks_that_ignore_detector_reuse_search_of_classifier(project, monkeypatch):
    """Each runs once for both rows, and the detector rejects some of its successes."""
    project.replace_text("audit.toml", '"plugins:low_pass"', '{ name = "generative-detector", steps = 20 }')
    project.replace_text("audit.toml", '"plugins:make_tones"', '"plugins:make_tones"\ncount = 24')
    project.replace_text("audit.toml", '"plugins:random_noise"', '{ name = "apn", steps = 10, listening_steps = 2 }')
    calls, run_attack = [], AttackRunner.run_attack

    def record_call(runner, attack, name, attacker, goal, **options):
        calls.append((name, goal, runner.evaluator.has_detector))
        return run_attack(runner, attack, name, attacker, goal, **options)

    monkeypatch.setattr(AttackRunner, "run_attack", record_call)
    results = st.audit(project.audit_path, project.report, progress=False)
    for name in ("auto-blind", "apn"):
        assert [goal for attack, goal, has_detector in calls if attack == name and has_detector] == ["false-alarm"]
    assert calls.count(("auto", "any", False)) == calls.count(("apn", "any", False)) == 1
    cells = {(cell.defense, cell.attack): cell for cell in results.cells if cell.goal == "any"}
    assert cells["generative-detector", "auto-blind"].queries > 0
    assert cells["none", "auto"].robustness < cells["generative-detector", "auto-blind"].robustness
    assert st.verify(project.report, project.audit_path).agrees
