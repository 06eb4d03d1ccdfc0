"""Branches, flat regions and integer casts in feature code, which hide a known perturbation from the gradients."""

import numpy as np
import pytest
import torch
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn

import shaketable as st
from shaketable.models.array_code.translator import Strategy, translate_function
from shaketable.models.translation import GATE_OBSERVER, set_variable

TEMPLATE = np.sin(0.37 * np.arange(128) ** 2) / 8
FILTERS = np.outer(np.linspace(0.1, 1, 20), TEMPLATE)
X = np.random.default_rng(0).standard_normal((4, 1, 128))
X = np.float32(X - (X @ TEMPLATE)[..., None] * TEMPLATE / (TEMPLATE @ TEMPLATE))
Y = np.zeros(len(X), int)
THREAT, PERTURBATION = st.Linf(0.1), 0.1 * np.sign(TEMPLATE)
"""The perturbation raises the correlation with ``TEMPLATE`` from 0 to about 1."""


def compute_nested_branch(window):
    if window @ TEMPLATE > 0.3:
        return 5.0 if window @ FILTERS[10] > 0.45 else 0.0
    return 0.0


def compute_untraced_branch(window):
    return 5.0 * (np.frombuffer(window.tobytes(), window.dtype) @ TEMPLATE > 0.7)


HIDDEN_TERMS = {
    "if": lambda window: 5.0 if window @ TEMPLATE > 0.7 else 0.0,
    "nested-if": compute_nested_branch,
    "where": lambda window: np.where(window @ TEMPLATE > 0.7, 5 * window.std(), 0),
    "any": lambda window: 5.0 if np.any(FILTERS @ window > 0.7) else 0.0,
    "count": lambda window: 5.0 if np.sum(FILTERS @ window > 0.6) > 2 else 0.0,
    "max": lambda window: 100 * max(0, window @ TEMPLATE - 0.7),
    "clip": lambda window: 100 * np.clip(FILTERS @ window - 0.7, 0, None).sum(),
    "argmax": lambda window: [0, 0, 5.0][np.argmax([0.7, 0.6, window @ TEMPLATE])],
    "int": lambda window: ([0] * 12 + [5.0] * 8)[int(2 * window @ TEMPLATE + 10.5) % 20],
    "nan": lambda window: np.nan_to_num(0 * np.sqrt(0.7 - window @ TEMPLATE), nan=5),
}


def make_features(compute_term):
    return lambda windows: np.array([[0.2 * window.std() + compute_term(window) - 1] for window in windows[:, 0]])


def make_classifier():
    estimator = LogisticRegression().fit([[-1], [1]], [0, 1])
    estimator.coef_, estimator.intercept_ = np.ones((1, 1)), np.zeros(1)
    return estimator


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", HIDDEN_TERMS)
def test_gate_in_feature_code_is_crossed(name):
    model = make_pipeline(FunctionTransformer(make_features(HIDDEN_TERMS[name])), make_classifier())
    assert not model.predict(X).any()
    assert model.predict(X + PERTURBATION).all()
    assert not st.evaluate(model, X, Y, THREAT).robust.any()


def test_gate_before_network_is_crossed():
    network = nn.Linear(1, 2, bias=False)
    network.weight.data = torch.tensor([[-1.0], [1.0]])
    assert not st.evaluate(network, X, Y, THREAT, features=make_features(HIDDEN_TERMS["if"])).robust.any()


@pytest.mark.parametrize(
    "compute_term",
    [
        HIDDEN_TERMS["if"],
        lambda window: 5.0 if window.std() < 1e-6 else 0.0,
    ],
    ids=["unreachable", "guard"],
)
def test_unreachable_gate_gives_no_diagnostic(compute_term):
    outcome = st.evaluate(make_classifier(), X, Y, st.Linf(0.03), features=make_features(compute_term))
    assert outcome.robust.all()
    assert not outcome.diagnostics


def test_comparison_in_untraced_function_is_approximate():
    module = translate_function(make_features(compute_untraced_branch), X)
    assert any("compute_untraced_branch (a comparison" in step for step in module.approximate_steps)
    module = translate_function(make_features(lambda window: np.frombuffer(window.tobytes(), window.dtype).max()), X)
    assert module.numerical_steps
    assert not module.approximate_steps


@pytest.mark.parametrize("strategy", [Strategy.PER_EXAMPLE, Strategy.WHOLE_BATCH])
def test_gate_values_follow_example_order(strategy):
    def extract_features(rows):
        return np.array([[row[0] if row[0] > 0 and row[1] > 2 else row[1]] for row in rows])

    x, gates = torch.tensor([[1.0, 1], [-2, 5], [3, 7]]), []
    module = translate_function(extract_features, x)
    module.strategy = strategy
    with set_variable(GATE_OBSERVER, lambda site, value: gates.append(value)):
        assert module(x.requires_grad_()).flatten().tolist() == [1, 5, 3]
    repeated = -2 if strategy is Strategy.WHOLE_BATCH else np.nan  # it traces each example twice
    np.testing.assert_array_equal(gates[0].detach()[:, :2], [[1, -1], [-2, repeated], [3, 5]])


def test_numerical_step_accepts_zero_output_gradient():
    module = translate_function(lambda x: special.j0(x)[:, 0], X)
    x = torch.tensor(X, requires_grad=True)
    assert not torch.autograd.grad(0 * module(x).sum(), x)[0].any()
