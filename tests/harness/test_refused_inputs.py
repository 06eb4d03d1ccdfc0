"""A model that raises on NaN features, which a perturbation or a clean example may give it."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import shaketable as st
from shaketable.errors import InputError

Y = np.arange(40) % 2
X = np.column_stack([np.where(np.arange(40) < 20, 1, 0.05), 10.0 * Y - 5]).astype(np.float32)


@np.errstate(all="ignore")
def extract_features(x):
    return np.column_stack([np.sqrt(x[:, 0]), x[:, 1]])


CLASSIFIER = LogisticRegression().fit(extract_features(X), Y)


def predict_finite(features):
    if np.isnan(features).any():
        raise RuntimeError("invalid features")
    return CLASSIFIER.predict_proba(features)


MODELS = {
    "estimator": (CLASSIFIER, {"features": extract_features}),
    "pipeline": (make_pipeline(FunctionTransformer(extract_features).fit(X), CLASSIFIER), {}),
    "function": (predict_finite, {"features": extract_features}),
}


@pytest.mark.parametrize("name", MODELS)
def test_error_on_perturbed_signal_is_non_finite_output(name):
    model, options = MODELS[name]
    outcome = st.evaluate(model, X, Y, st.Linf(0.1), lambda scenario: -scenario.ball.x.sign(), **options)
    assert outcome.non_finite.tolist() == (X[:, 0] < 0.1).tolist() == (~outcome.robust).tolist()


def test_error_on_synthetic_probe_does_not_refuse_model():
    outcome = st.evaluate(lambda x: CLASSIFIER.predict_proba(extract_features(x)), X, Y, st.Linf(0.01), "noise")
    assert outcome.robust.all()


class CheckedNetwork(torch.nn.Module):
    def forward(self, features):
        if features.isnan().any():
            raise ValueError("invalid features")
        return torch.stack([-features[:, 1], features[:, 1] + 0.1 * features[:, 0]], 1)


@pytest.mark.parametrize(
    "model", [CLASSIFIER, predict_finite, CheckedNetwork()], ids=["estimator", "function", "torch"]
)
def test_auto_survives_errors_on_perturbed_signals(model):
    outcome = st.evaluate(model, X[18:22], Y[18:22], st.Linf(0.1), features=extract_features)
    assert outcome.robust.tolist() == [True, True, False, False]
    assert outcome.doubts


@pytest.mark.parametrize("name", MODELS)
def test_error_on_clean_example_is_input_error(name):
    model, options = MODELS[name]
    x = X.copy()
    x[-1, 0] = -1
    with pytest.raises(InputError, match="NaN"):
        st.evaluate(model, x, Y, st.Linf(0.1), **options)


def test_boolean_tolerance_is_refused():
    with pytest.raises(InputError, match="tolerance"):
        st.evaluate(lambda x: x[:, 1], X, X[:, 1], st.Linf(0.1), output_kind="regression", tolerance=True)
