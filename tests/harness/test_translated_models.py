"""Estimators, array functions and feature code under a white-box threat, and the checks on their translations."""

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from linear import assert_exact, make_linear_problem
from sklearn.covariance import EmpiricalCovariance
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import OneClassSVM
from torch import nn

import shaketable as st
from shaketable.models.adapter import adapt_model
from shaketable.models.array_models import Estimator
from shaketable.models.keras_model import import_keras
from shaketable.models.translation import TranslatedModel, TranslationError

PROBLEM = make_linear_problem(classes=3, shape=(4,))
THREAT, BUDGET_RATIOS = PROBLEM.make_median_threat("L2")
with torch.no_grad():
    BIAS = PROBLEM.model(torch.zeros(1, 4)).numpy()
    WEIGHTS = PROBLEM.model(torch.eye(4)).numpy() - BIAS


def compute_scores(x):
    return np.asarray(x) @ WEIGHTS + BIAS


def make_estimator(weights=WEIGHTS, x=PROBLEM.x):
    estimator = LogisticRegression().fit(x, PROBLEM.y)
    estimator.coef_, estimator.intercept_ = weights.T, BIAS[0]
    return estimator


class StubModel(TranslatedModel):
    """The linear problem's model, with the given function as its translation."""

    no_gradient_reason = "it is a stub"

    def __init__(self, translate, approximate_steps=()):
        super().__init__()
        self.translate, self.approximate_steps = translate, approximate_steps

    def run_original(self, x):
        return torch.from_numpy(compute_scores(x.detach().numpy()))

    def create_translation(self, sample):
        module = nn.Module()
        module.forward, module.approximate_steps = self.translate, self.approximate_steps
        self.translate(sample)
        return module


@pytest.mark.parametrize(
    "model",
    [
        compute_scores,
        lambda x: {"logits": compute_scores(x), "energy": np.square(x)},
        lambda x: make_estimator.fitted.predict_proba(x),
        make_estimator(),
    ],
    ids=["function", "mapping", "estimator-in-function", "estimator"],
)
def test_translated_model_is_attacked_exactly_without_diagnostics(model):
    make_estimator.fitted = make_estimator()
    outcome = st.evaluate(model, PROBLEM.x, PROBLEM.y, THREAT)
    assert_exact(outcome, BUDGET_RATIOS)
    assert not outcome.diagnostics


ESTIMATOR, NAMES = make_estimator(), np.array(["inner", "outer", "ball"])
LABEL_FUNCTIONS = {
    "predict": lambda x: ESTIMATOR.predict(x),
    "loop": lambda x: [NAMES[ESTIMATOR.predict([row])[0]] for row in x],
    "probabilities": lambda x: NAMES[np.argmax(ESTIMATOR.predict_proba(x), axis=1)],
    "argmin": lambda x: 2 - (-compute_scores(x)[:, ::-1]).argmin(-1),
    "beside-scores": lambda x: (compute_scores(x).argmax(1), compute_scores(x)),
}


@pytest.mark.parametrize(("name", "features"), [*((name, None) for name in LABEL_FUNCTIONS), ("argmin", np.copy)])
def test_label_function_is_attacked_exactly_without_diagnostics(name, features):
    outcome = st.evaluate(LABEL_FUNCTIONS[name], PROBLEM.x, PROBLEM.y, THREAT, classes=NAMES, features=features)
    assert_exact(outcome, BUDGET_RATIOS)
    assert not outcome.diagnostics


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (np.linalg.norm(x, axis=1) > 2).astype(int),
        lambda x: np.where(np.linalg.norm(x, axis=1) <= 2, "healthy", "damaged"),
        lambda x: ["damaged" if np.linalg.norm(row) > 2 else "healthy" for row in x],
    ],
    ids=["cast", "where", "conditional"],
)
def test_thresholded_label_is_attacked_exactly(model):
    distances = NOVELTY_X.norm(dim=1) - 2
    outcome = st.evaluate(model, NOVELTY_X, (distances > 0).long(), st.L2(0.5), classes=["healthy", "damaged"])
    assert_exact(outcome, distances.abs().numpy() / 0.5)
    assert not outcome.diagnostics


def override_label(x):
    return np.where(x[:, 0] > 1e3, 0, compute_scores(x).argmax(1))


@pytest.mark.parametrize(
    ("model", "code", "cause"),
    [
        (override_label, "less-access", "several decisions"),
        (lambda x: (override_label(x), compute_scores(x)), "approximate-gradient", "the label output '0'"),
        (
            lambda x: [0 if r[0] > 1e3 else compute_scores(r).argmax() for r in x],
            "approximate-gradient",
            "branch",
        ),
    ],
    ids=["where", "beside-scores", "branch"],
)
def test_label_with_second_decision_forbids_pass(model, code, cause):
    outcome = st.evaluate(model, PROBLEM.x[:8], PROBLEM.y[:8], st.L2(1e-3), queries=10, classes=NAMES)
    assert cause in outcome.diagnostics[code]


def test_label_function_gives_no_scores():
    outcome = st.evaluate(LABEL_FUNCTIONS["predict"], PROBLEM.x, PROBLEM.y, THREAT, access="scores", queries=10)
    assert "gives only labels" in outcome.diagnostics["less-access"]


@pytest.mark.parametrize("split", [lambda x: (x[:, :2], x[:, 2:]), lambda x: {0: x[:, :2], 1: x[:, 2:]}])
def test_tuple_or_dict_between_pipeline_steps_is_translated(split):
    join = FunctionTransformer(lambda parts: np.hstack([parts[0], parts[1]]))
    outcome = st.evaluate(make_pipeline(FunctionTransformer(split), join, ESTIMATOR), PROBLEM.x, PROBLEM.y, THREAT)
    assert_exact(outcome, BUDGET_RATIOS)
    assert not outcome.diagnostics


def test_translation_is_lazy_and_is_not_saved(tmp_path):
    model = Estimator(make_estimator())
    st.save_model(model, tmp_path / "before.safetensors")
    st.evaluate(model, PROBLEM.x, PROBLEM.y, THREAT, access="scores", queries=10)
    assert model.translation is None
    st.evaluate(model, PROBLEM.x, PROBLEM.y, THREAT, "fgsm")
    assert model.translation.module is not None
    st.save_model(model, tmp_path / "after.safetensors")
    assert (tmp_path / "after.safetensors").read_bytes() == (tmp_path / "before.safetensors").read_bytes()


def test_translation_is_neither_proved_nor_exported(tmp_path):
    model = Estimator(make_estimator())
    model(PROBLEM.x.clone().requires_grad_())
    assert st.prove(model, PROBLEM.x, PROBLEM.y, THREAT).method is None
    with pytest.raises(st.NotApplicable, match="outside torch"):
        st.export_onnx(model, tmp_path / "model.onnx", PROBLEM.x)


def test_input_without_gradients_runs_original():
    model = StubModel(lambda x: PROBLEM.model(x) + 1)
    expected = model.run_original(PROBLEM.x)
    assert torch.allclose(model(PROBLEM.x.clone().requires_grad_()), expected + 1, atol=1e-4)
    assert torch.equal(model(PROBLEM.x), expected)


def raise_translation_error(x):
    raise TranslationError("the step Sorter has no translation")


def add_error_off_data(x):
    is_clean = (x[:, None] == PROBLEM.x).all(2).any(1, keepdim=True)
    return PROBLEM.model(x) * torch.where(is_clean, 1, 2)


@pytest.mark.parametrize(
    ("translate", "cause"),
    [
        (raise_translation_error, "the step Sorter"),
        (add_error_off_data, "StubModel to torch differs"),
        (lambda x: PROBLEM.model(x).detach(), "no gradient reaches"),
    ],
)
def test_model_without_checked_translation_is_inconclusive(translate, cause):
    outcome = st.evaluate(StubModel(translate), PROBLEM.x, PROBLEM.y, st.L2(0.01), queries=10)
    assert cause in outcome.diagnostics["less-access"]


def test_disagreement_at_attacked_points_forbids_pass():
    errors = [0]
    model = StubModel(lambda x: PROBLEM.model(x) * (1 + errors[0]))

    def perturb_after_check(scenario):
        errors[0] = 1
        return scenario.ball.start(scenario.generator)

    outcome = st.evaluate(model, PROBLEM.x, PROBLEM.y, THREAT, perturb_after_check)
    assert "StubModel" in outcome.diagnostics["translation-differs"]


def test_approximate_step_is_searched_and_forbids_pass():
    outcome = st.evaluate(StubModel(PROBLEM.model.forward, ("rank_filter",)), PROBLEM.x, PROBLEM.y, THREAT)
    assert_exact(outcome, BUDGET_RATIOS)
    assert "rank_filter" in outcome.diagnostics["approximate-gradient"]


def test_estimator_with_changed_decision_is_detected():
    estimator = make_estimator()
    adapter = adapt_model(Estimator(estimator), PROBLEM.x[:8])
    adapter.prepare_gradients(PROBLEM.x)
    assert not adapter.check_translations(PROBLEM.x)
    estimator.predict = lambda x: np.zeros(len(x), int)
    assert "translation-differs" in adapter.check_translations(PROBLEM.x)


def reverse_array_in_place(x):
    x[:] = np.asarray(x)[:, ::-1].copy()
    return x.astype(float)


@pytest.mark.parametrize("features", [reverse_array_in_place, lambda x: x.flip(1)], ids=["arrays", "tensors"])
@pytest.mark.parametrize("is_estimator", [True, False])
def test_features_run_in_front_of_model(features, is_estimator):
    layer = nn.Linear(4, 3)
    layer.load_state_dict({"weight": torch.tensor(WEIGHTS[::-1].T.copy()), "bias": torch.tensor(BIAS[0])})
    model = make_estimator(WEIGHTS[::-1]) if is_estimator else layer
    outcome = st.evaluate(model, PROBLEM.x, PROBLEM.y, THREAT, features=features)
    assert_exact(outcome, BUDGET_RATIOS)
    assert not outcome.diagnostics


def test_feature_table_is_matched_by_column_name():
    estimator = make_estimator(x=pd.DataFrame(PROBLEM.x, columns=list("abcd")))
    outcome = st.evaluate(
        estimator, PROBLEM.x, PROBLEM.y, THREAT, features=lambda x: pd.DataFrame(x[:, ::-1], columns=list("dcba"))
    )
    assert_exact(outcome, BUDGET_RATIOS)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (3, "must be a function"),
        ("no_such_module:extract", "cannot be imported"),
        (lambda x: x[0], r"returns \(4,\)"),
        (lambda x: x[:, 9], "fails on a batch shaped .* IndexError"),
        (np.fft.fft, "real numbers"),
    ],
)
def test_invalid_features_raise_input_error(features, message):
    with pytest.raises(st.InputError, match=message):
        st.evaluate(PROBLEM.model, PROBLEM.x, PROBLEM.y, THREAT, features=features)


FEATURE_CODE = """
import numpy as np

def extract(windows):
    return np.abs(np.fft.rfft(windows[:, 0]))[:, 1:8]
"""
FEATURE_AUDIT = """
data = {{ source = "plugins:make_tones", count = 9 }}
model = [{{ name = "deployed", load = "{file_name}", features = "spectra:extract" }}]
matrix.curve = 0
threat = [{{ name = "sensor", snr_db = 80 }}, {{ name = "table", l2 = 30, at = "features" }}]
require = [{{ robustness = 0.3, run_length = 1 }}]
"""


@pytest.mark.parametrize("file_name", ["model.skops", "model.txt"])
def test_audit_of_feature_code_passes_verifies_and_detects_edit(project, file_name):
    namespace = {}
    exec((project.directory / "plugins.py").read_text() + FEATURE_CODE, namespace)
    train = namespace["make_tones"]().train
    x, y = namespace["extract"](train.x.numpy()), train.y.numpy()
    if file_name == "model.skops":
        skops.io.dump(LogisticRegression().fit(x, y), project.directory / file_name)
    else:
        lightgbm = pytest.importorskip("lightgbm")
        booster = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1, n_jobs=1).fit(x, y).booster_
        booster.save_model(project.directory / file_name)
    (project.directory / "spectra.py").write_text(FEATURE_CODE)
    project.audit_path.write_text(FEATURE_AUDIT.format(file_name=file_name))

    results = st.audit(project.audit_path, out=project.report)
    assert [verdict.verdict for verdict in results.verdicts] == ["pass", "fail"]
    assert "spectra.py" in results.provenance.files
    assert st.verify(project.report, project.audit_path).differences == []
    assert any("--audit" in difference for difference in st.verify(project.report).differences)
    project.replace_text("spectra.py", "[:, 1:8]", "[:, 1:8] + 0")
    assert any("spectra.py" in difference for difference in st.verify(project.report, project.audit_path).differences)


NOVELTY_X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
UNIT_POINTS = np.vstack([np.eye(4), -np.eye(4)]) * 2
ZERO_AUTOENCODER = LinearRegression().fit(UNIT_POINTS, 0 * UNIT_POINTS)


@pytest.mark.parametrize(
    ("score", "options"),
    [
        (lambda x: np.sum(np.asarray(x) ** 2, 1), {"alarm_above": 4}),
        (lambda x: (x, -x.square().sum(1)), {"alarm_below": -4, "output": 1}),
        (EmpiricalCovariance().fit(UNIT_POINTS), {"alarm_above": 4}),
        (lambda x: 0 * x, {"alarm_above": 1, "output_kind": "reconstruction"}),
        ("autoencoder.skops", {"alarm_above": 1, "output_kind": "reconstruction"}),
    ],
    ids=["arrays", "tensors", "estimator", "autoencoder", "file"],
)
def test_novelty_detector_takes_any_model(score, options, tmp_path):
    """Each detector raises an alarm outside the sphere of radius 2."""
    if isinstance(score, str):
        skops.io.dump(ZERO_AUTOENCODER, score := tmp_path / score)
    distances = NOVELTY_X.norm(dim=1) - 2
    arguments = NOVELTY_X, (distances > 0).long(), st.L2(0.5)
    outcome = st.evaluate(st.Novelty(score, **options), *arguments)
    assert_exact(outcome, distances.abs().numpy() / 0.5)
    assert not outcome.diagnostics
    assert st.evaluate(score, *arguments, "noise", **options).correct.all()


def test_ambiguous_novelty_score_names_option():
    with pytest.raises(st.InputError, match="output='score_samples'"):
        st.Novelty(OneClassSVM().fit(NOVELTY_X), alarm_below=0)
    with pytest.raises(st.InputError, match='output_kind="reconstruction"'):
        st.Novelty(nn.Identity(), alarm_above=1)(NOVELTY_X)


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # Keras, when it saves a model
def test_audit_loads_keras_file(project):
    keras, namespace = import_keras(), {}
    exec((project.directory / "plugins.py").read_text() + FEATURE_CODE, namespace)
    train = namespace["make_tones"]().train
    estimator = LogisticRegression().fit(namespace["extract"](train.x.numpy()), train.y.numpy())
    model = keras.Sequential([keras.Input((7,)), keras.layers.Dense(len(estimator.coef_))])
    model.set_weights([estimator.coef_.T, estimator.intercept_])
    model.save(project.directory / "model.keras")
    (project.directory / "spectra.py").write_text(FEATURE_CODE)
    project.audit_path.write_text(FEATURE_AUDIT.format(file_name="model.keras"))
    results = st.audit(project.audit_path, out=project.report)
    assert [verdict.verdict for verdict in results.verdicts] == ["pass", "fail"]
