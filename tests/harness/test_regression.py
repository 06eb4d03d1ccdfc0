"""Regression models from Python, against the closed form of a linear model."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor
from torch import nn

import shaketable as st
from shaketable.errors import InputError, NotApplicable
from shaketable.records.regression import check_skill

TOLERANCE = 0.5
REGRESSION = {"output_kind": "regression", "tolerance": TOLERANCE}
THREATS = {"linf": (st.Linf(0.08), 1), "l2": (st.L2(0.15), 2)}

generator = np.random.default_rng(0)
WEIGHT, BIAS = generator.normal(size=6), 20.0
X = generator.normal(size=(40, 6)).astype(np.float32)
PREDICTED = X @ WEIGHT + BIAS
Y = PREDICTED + generator.normal(scale=0.35, size=len(X))


def build_linear_model(unit=1.0):
    model = nn.Linear(6, 1)
    model.load_state_dict({"weight": torch.tensor(WEIGHT[None] * unit), "bias": torch.tensor([BIAS * unit])})
    return model


def compute_max_change(norm):
    threat, dual_order = THREATS[norm]
    return threat.eps * np.linalg.norm(WEIGHT, dual_order)


def compute_exact_scale(goal, norm):
    """Return the multiple of the budget at which the error first exceeds the tolerance."""
    error = {"overestimate": PREDICTED - Y, "underestimate": Y - PREDICTED, "any": np.abs(PREDICTED - Y)}[goal]
    return (TOLERANCE - error).clip(min=0) / compute_max_change(norm)


@pytest.mark.parametrize(("norm", "goal"), [("linf", "overestimate"), ("l2", "underestimate"), ("l2", "any")])
def test_attack_margin_and_proof_match_linear_closed_form(norm, goal):
    arguments, exact = (build_linear_model(), X, Y, THREATS[norm][0]), compute_exact_scale(goal, norm)
    assert (exact == 0).any()
    assert 0.1 < (exact > 1).mean() < 0.9

    outcome = st.evaluate(*arguments, goal=goal, **REGRESSION)
    np.testing.assert_array_equal(outcome.robust, exact > 1)
    np.testing.assert_array_equal(outcome.correct, np.abs(PREDICTED - Y) <= TOLERANCE)
    np.testing.assert_allclose(outcome.predicted_values, outcome.adversarial @ WEIGHT + BIAS, rtol=1e-6)
    assert not outcome.doubts

    margin = st.safety_margin(*arguments, goal=goal, **REGRESSION)
    np.testing.assert_allclose(margin.scale, exact, rtol=0.01, atol=1e-4)

    proof = st.prove(*arguments, goal=goal, radii=True, **REGRESSION)
    np.testing.assert_array_equal(proof.proved, exact > 1)
    np.testing.assert_allclose(proof.scale, exact, rtol=0.002, atol=0.003)
    assert (proof.scale <= exact).all()
    for distance in (proof.upper - PREDICTED, PREDICTED - proof.lower):
        assert (distance >= compute_max_change(norm)).all()
        np.testing.assert_allclose(distance, compute_max_change(norm), rtol=0.005)


@pytest.mark.parametrize(("goal", "sign"), [("overestimate", 1), ("underestimate", -1)])
@pytest.mark.parametrize("norm", THREATS)
def test_maximum_error_reaches_linear_extreme_on_every_example(norm, goal, sign):
    outcome = st.evaluate(build_linear_model(), X, Y, THREATS[norm][0], "maximum-error", goal, **REGRESSION)
    np.testing.assert_allclose(outcome.predicted_values - PREDICTED, sign * compute_max_change(norm), rtol=1e-3)


@pytest.mark.parametrize("attack", ["pgd", "fgsm"])
@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_gradient_attacks_do_not_depend_on_target_unit(attack, unit):
    options = {"output_kind": "regression", "tolerance": TOLERANCE * unit}
    outcome = st.evaluate(build_linear_model(unit), X, Y * unit, st.Linf(0.08), attack, "overestimate", **options)
    np.testing.assert_array_equal(outcome.robust, compute_exact_scale("overestimate", "linf") > 1)


@pytest.mark.parametrize("kind", ["estimator", "function", "features", "onnx", "scores"])
def test_other_model_kinds_match_linear_closed_form(kind, tmp_path):
    model, options = Ridge(1e-9).fit(X.astype(float), PREDICTED), dict(REGRESSION)
    if kind == "function":
        model = lambda x: x @ WEIGHT + BIAS  # noqa: E731
    elif kind == "features":
        model, options["features"] = Ridge(1e-9).fit(2 * X.astype(float), PREDICTED), lambda x: 2 * np.asarray(x)
    elif kind == "onnx":
        from skl2onnx import to_onnx

        (tmp_path / "model.onnx").write_bytes(to_onnx(model, X[:1]).SerializeToString())
        model = tmp_path / "model.onnx"
    elif kind == "scores":
        options |= {"access": "scores", "queries": 200}
    outcome = st.evaluate(model, X, Y, st.Linf(0.08), goal="underestimate", **options)
    np.testing.assert_array_equal(outcome.robust, compute_exact_scale("underestimate", "linf") > 1)


def test_tree_extreme_matches_enumeration_of_leaves():
    tree, x, eps = DecisionTreeRegressor(max_depth=4).fit(X[:, :2], Y), X[:12, :2], 0.4
    grid = np.stack(np.meshgrid(*[np.linspace(-eps, eps, 41)] * 2), -1).reshape(-1, 2)
    expected = [tree.predict(example + grid).max() for example in x]
    outcome = st.evaluate(tree, x, Y[:12], st.Linf(eps), "maximum-error", "overestimate", **REGRESSION)
    assert (expected > tree.predict(x)).any()
    np.testing.assert_allclose(outcome.predicted_values, expected)


def test_proved_range_contains_attacked_range_of_relu_network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3), nn.Tanh(), nn.Linear(3, 1))
    x, threat, options = X[:12], st.Linf(0.2), {"output_kind": "regression", "tolerance": 0.05}
    y = model(torch.from_numpy(x)).detach().numpy()
    lowest, highest = (
        st.evaluate(model, x, y, threat, "maximum-error", goal, **options).predicted_values
        for goal in ("underestimate", "overestimate")
    )
    proof = st.prove(model, x, y, threat, **options)
    assert (proof.lower <= lowest).all()
    assert (highest <= proof.upper).all()
    assert np.median((proof.upper - proof.lower) / (highest - lowest)) < 1.5


def test_verdict_passes_by_proof_and_fails_by_attack():
    arguments = build_linear_model(), X, PREDICTED
    assert st.assert_robust(*arguments, st.Linf(0.01), 0.8, evidence="proved", **REGRESSION).robustness == 1
    with pytest.raises(AssertionError, match=r"^fail: robustness is 0") as failure:
        st.assert_robust(*arguments, st.Linf(1), 0.8, goal="overestimate", **REGRESSION)
    assert "lass" not in str(failure.value)


def test_model_in_wrong_unit_cannot_pass_overestimate():
    with pytest.raises(AssertionError, match=r"(?s)^inconclusive.*constant prediction"):
        st.assert_robust(build_linear_model(1 / 3600), X, Y, st.Linf(0.01), 0.8, goal="overestimate", **REGRESSION)


@pytest.mark.parametrize(
    ("predicted", "tolerance", "is_blocked"),
    [([0.34] * 40, 0.35, True), ([np.nan, *[-5.0] * 39], 0.35, True), ([0.5] * 40, 0.5, False)],
    ids=["rmse-within-tolerance", "one-nan", "every-error-within-tolerance"],
)
def test_constant_prediction_has_no_skill_unless_it_is_accurate(predicted, tolerance, is_blocked):
    assert (check_skill(predicted, np.linspace(0, 1, 40), tolerance) is not None) == is_blocked


def test_bounded_output_passes_where_tolerance_is_unreachable():
    model = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid())
    model[0].load_state_dict({"weight": torch.tensor(WEIGHT[None]), "bias": torch.zeros(1)})
    y, options = model(torch.from_numpy(X)).detach(), {"output_kind": "regression", "tolerance": 0.2}
    assert (y > 0.8).any()
    outcome = st.evaluate(model, X, y, st.Linf(0.01), goal="overestimate", **options)
    assert outcome.robustness == 1
    assert not outcome.doubts


def test_transfer_from_exact_surrogate_matches_linear_closed_form():
    outcome = st.evaluate(
        build_linear_model(),
        X,
        Y,
        st.Linf(0.08),
        "transfer",
        "overestimate",
        surrogates=[build_linear_model()],
        **REGRESSION,
    )
    np.testing.assert_array_equal(outcome.robust, compute_exact_scale("overestimate", "linf") > 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_kind": "regression"}, "either tolerance"),
        (REGRESSION | {"threshold": 1}, "either tolerance"),
        ({"tolerance": 1}, 'needs output_kind="regression"'),
        (REGRESSION | {"tolerance": 0}, "tolerance: input should be greater than 0"),
        (REGRESSION | {"goal": "miss-damage"}, "needs a classifier"),
        (REGRESSION | {"access": "labels"}, "has no labels"),
        (REGRESSION | {"healthy": [0]}, "do not go with"),
        (REGRESSION | {"y": np.full(40, np.nan)}, "finite true value"),
        (REGRESSION | {"model": nn.Linear(6, 2)}, "one value an example"),
        (REGRESSION | {"model": LogisticRegression().fit(X, Y > BIAS)}, "needs a regressor"),
        ({"goal": "overestimate"}, "needs a regression model"),
        ({}, "Continuous values need"),
    ],
)
def test_invalid_regression_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        st.evaluate(**{"model": build_linear_model(), "x": X, "y": Y, "threat": st.Linf(0.1)} | options)


def test_maximum_error_is_not_applicable_to_classifier():
    with pytest.raises(NotApplicable, match="regression model"):
        st.evaluate(nn.Linear(6, 2), X, Y > BIAS, st.Linf(0.1), "maximum-error")
