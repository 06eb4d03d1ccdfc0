"""The search over a sensor fault's range, against models whose failing faults are known in closed form."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn

import shaketable as st

RATE, LENGTH = 1000, 200
SECONDS = torch.arange(LENGTH) / RATE
LEVELS = torch.linspace(0.5, 0.99, 12)
X = (LEVELS[:, None] * 2**0.5 * torch.sin(2 * torch.pi * 125 * SECONDS))[:, None]
"""Sines whose RMS values are ``LEVELS``."""
Y = torch.zeros(len(X), dtype=torch.long)


class MarginModel(nn.Module):
    """Predicts class 0 where ``compute_margin`` is positive."""

    def __init__(self, compute_margin):
        super().__init__()
        self.compute_margin = compute_margin

    def forward(self, x):
        margin = self.compute_margin(x)
        return torch.stack([margin, torch.zeros_like(margin)], 1)


def compute_rms(x):
    return x.flatten(1).square().mean(1).sqrt()


RMS_MODEL = MarginModel(lambda x: 1 - compute_rms(x))


@pytest.mark.parametrize("model", [RMS_MODEL, lambda x: (np.sqrt((x**2).mean((1, 2))) > 1).astype(int)])
def test_mildest_failing_gain_matches_closed_form(model):
    margin, expected = st.safety_margin(model, X, Y, st.SensorFault("gain", limit=0.3)), (1 / LEVELS - 1).numpy()
    np.testing.assert_allclose(margin.budget, np.where(expected <= 0.3, expected, np.inf), rtol=5e-3)
    assert [doubt.code for doubt in margin.doubts] == ["fault-margin-ends-at-limit"]


def test_clipping_is_more_severe_at_a_lower_level():
    model = MarginModel(lambda x: -x.flatten(1).amin(1) - 0.6)
    np.testing.assert_allclose(st.safety_margin(model, X, Y, st.SensorFault("clipping", 0.5)).budget, 0.6, rtol=5e-3)
    assert st.evaluate(model, X, Y, st.SensorFault("clipping", 0.61)).robust.all()


@pytest.mark.parametrize("center", [-0.73, -0.011, 0.29])
def test_failure_in_the_interior_is_found_at_every_larger_limit(center):
    model = MarginModel(lambda x: (x.flatten(1).mean(1) - center).abs() - 0.001)
    for limit in (0.9 * abs(center), 1.02 * abs(center), 50):
        outcome = st.evaluate(model, X[:3], Y[:3], st.SensorFault("offset", limit))
        assert (outcome.robust == (limit < abs(center))).all()
    np.testing.assert_allclose(outcome.adversarial.mean(-1), center, atol=0.001)


def test_stuck_channel_holds_every_sample_of_the_window():
    x = X.index_put((torch.arange(len(X)), torch.tensor(0), 7 + 13 * torch.arange(len(X))), torch.tensor(5.0))
    model = MarginModel(lambda x: (x.flatten(1).amin(1) < 4).float() - 0.5)
    assert not st.evaluate(model, x, Y, st.SensorFault("stuck", rate=RATE)).robust.any()


def test_failure_in_the_interior_is_found_from_labels():
    def predict(x):
        return (abs(x.mean((1, 2)) + 0.41) < 0.006).astype(int)

    assert not st.evaluate(predict, X, Y, st.SensorFault("offset", 1)).robust.any()


def test_hum_is_searched_over_frequency_and_phase():
    weights = torch.sin(2 * torch.pi * 60 * SECONDS + 2.1) * 2 / LENGTH
    model = MarginModel(lambda x: 0.1 - x[:, 0] @ weights)
    assert not st.evaluate(model, X, Y, st.SensorFault("hum", 0.1001, rate=RATE)).robust.any()
    assert st.evaluate(model, X, Y, st.SensorFault("hum", 0.0999, rate=RATE)).robust.all()
    np.testing.assert_allclose(st.safety_margin(model, X, Y, st.SensorFault("hum", 1, rate=RATE)).budget, 0.1, 5e-3)


@pytest.mark.parametrize("fault", ["dropout", "stuck"])
def test_gap_is_searched_over_every_position(fault):
    x = torch.eye(LENGTH)[[1, 37, 118, 199], None] * 3
    model = MarginModel(lambda x: x.flatten(1).amax(1) - 1)
    assert not st.evaluate(model, x, Y[:4], st.SensorFault(fault, 0.002, rate=RATE)).robust.any()


def test_fault_on_one_channel_is_searched():
    x, model = X.repeat(1, 3, 1), MarginModel(lambda x: 0.05 - (x[:, 2] - x[:, 1]).mean(1).abs())
    assert not st.evaluate(model, x, Y, st.SensorFault("offset", 0.1)).robust.any()
    assert st.evaluate(model, x, Y, st.SensorFault("offset", 0.1, channels=[0])).robust.all()


def test_goal_selects_the_direction_of_the_fault():
    y = (LEVELS > 0.75).long()
    model, fault = MarginModel(lambda x: 0.75 - compute_rms(x)), st.SensorFault("dead")
    assert st.evaluate(model, X, y, fault, goal="miss-damage", healthy=[0]).robustness == 0
    assert st.evaluate(model, X, y, fault, goal="false-alarm", healthy=[0]).robustness == 1


def test_failure_of_a_nearly_dead_channel_is_found_from_labels():
    def predict(x):
        return (abs(x.std((1, 2)) - 0.03) < 0.003).astype(int)

    assert not st.evaluate(predict, X, Y, st.SensorFault("dead")).robust.any()


def test_non_finite_output_on_a_dead_channel_is_a_failure():
    model = MarginModel(lambda x: compute_rms(x) / compute_rms(x))
    assert st.evaluate(model, X, Y, st.SensorFault("dead")).non_finite.all()


def test_estimator_behind_feature_code_matches_closed_form():
    y = (LEVELS > 0.75).long().numpy()
    estimator = LinearDiscriminantAnalysis().fit(LEVELS[:, None].numpy(), y)
    threshold = -estimator.intercept_[0] / estimator.coef_[0, 0]
    outcome = st.evaluate(estimator, X, y, st.SensorFault("gain", 0.1), features=lambda x: x.std(-1))
    assert (outcome.robust == (abs(threshold / LEVELS.numpy() - 1) > 0.1)).all()


def test_random_model_is_scored_by_its_error_rate():
    model = MarginModel(lambda x: 1 - x.flatten(1).mean(1) + torch.randn(len(x)))
    outcome = st.evaluate(model, X[:1, :, :128].repeat(40, 1, 1), Y[:1].repeat(40), st.SensorFault("offset", 0.5))
    assert outcome.robustness == pytest.approx(0.691, abs=0.06)  # the normal distribution function at 0.5


def test_normalized_input_blocks_a_pass():
    model, fault = MarginModel(lambda x: 9 - compute_rms(x)), st.SensorFault("gain", 0.1)
    assert st.assert_robust(model, X, Y, fault, 0.5).robustness == 1
    with pytest.raises(AssertionError, match=r"(?s)inconclusive.*already standardised"):
        st.assert_robust(model, X / LEVELS[:, None, None], Y, fault, 0.5)


def test_table_of_features_gets_a_note():
    outcome = st.evaluate(RMS_MODEL, X[:, 0, :8], Y, st.SensorFault("gain", 0.1))
    assert [note.code for note in outcome.notes] == ["fault-on-table"]


def test_fault_has_no_proof_and_no_other_attack():
    fault = st.SensorFault("gain", 0.1)
    assert st.prove(RMS_MODEL, X, Y, fault).reason.code == "fault-no-proof"
    with pytest.raises(st.NotApplicable, match="no attacker"):
        st.evaluate(RMS_MODEL, X, Y, fault, "pgd")
    with pytest.raises(AssertionError, match=r"fail.*a gain error of up to ±50%"):
        st.assert_robust(RMS_MODEL, X, Y, st.SensorFault("gain", 0.5))


def test_regression_matches_closed_form():
    options = {"output_kind": "regression", "tolerance": 0.07}
    for goal in ("overestimate", "underestimate", "any"):
        outcome = st.evaluate(compute_rms, X, LEVELS, st.SensorFault("gain", 0.1), goal=goal, **options)
        assert (outcome.robust == (LEVELS < 0.7).numpy()).all()


def test_model_that_never_predicts_the_target_class_gets_a_warning():
    model = MarginModel(lambda x: -1 - compute_rms(x))
    outcome = st.evaluate(model, X, torch.arange(12) % 2, st.SensorFault("gain"), goal="miss-damage", healthy=[0])
    assert list(outcome.diagnostics) == ["never-answers"]


def test_estimator_that_rejects_the_features_of_a_dead_channel_fails():
    def compute_crest_factor(x):
        with np.errstate(invalid="ignore"):
            return np.abs(x).max(-1) / x.std(-1)

    estimator = LinearDiscriminantAnalysis().fit([[1.3], [1.5], [9], [9.5]], [0, 0, 1, 1])
    assert st.evaluate(estimator, X, Y, st.SensorFault("dead"), features=compute_crest_factor).non_finite.all()


def test_detector_rejection_is_a_false_alarm():
    class Detector(nn.Module):
        def forward(self, x):
            return st.Reading(torch.tensor([1.0, 0]).expand(len(x), 2), compute_rms(x) - 1)

    outcome = st.evaluate(Detector(), X, Y, st.SensorFault("gain", 0.3), goal="false-alarm", healthy=[0])
    assert (outcome.robust == (LEVELS < 1 / 1.3).numpy()).all()


def test_alarm_rule_counts_sequences():
    options = {"goal": "false-alarm", "healthy": [0], "groups": np.arange(12) // 3, "alarm_rule": (2, 3)}
    assert st.evaluate(RMS_MODEL, X, Y, st.SensorFault("gain", 0.2), **options).robustness == 0.75
