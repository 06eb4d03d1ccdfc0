"""Tree ensembles against the libraries that fitted them."""

import lightgbm
import numpy as np
import onnxruntime
import pytest
import torch
import xgboost
from sklearn import ensemble, tree
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression

from shaketable.errors import InputError
from shaketable.models.translation import TranslationError, set_relaxation_width
from shaketable.models.trees import ensemble as tree_ensemble
from shaketable.models.trees.files import convert_booster, load_booster
from shaketable.models.trees.sources import translate_trees

METHODS = ("predict_proba", "decision_function", "score_samples")
SMALL = {"n_estimators": 6, "random_state": 0}
XGBOOST, LIGHTGBM = SMALL | {"n_jobs": 1}, SMALL | {"n_jobs": 1, "verbose": -1, "min_child_samples": 5}


def make_data(class_count, missing_fraction=0.0, seed=0):
    """Return features on a grid, so that some equal a threshold. With no classes, the targets are positive numbers."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, 5)).round(1)
    score = x[:, 0] + x[:, 1] * x[:, 2] + 0.3 * rng.normal(size=len(x))
    y = np.digitize(score, [0, 1][: class_count - 1]) if class_count else np.exp(score / 3)
    return np.where(rng.random(x.shape) < missing_fraction, np.nan, x), y


def assert_translation_matches(estimator, x):
    signal = torch.tensor(x)
    has_classes = hasattr(estimator, "classes_") or hasattr(estimator, "offset_")
    for method in [name for name in METHODS if hasattr(estimator, name)] if has_classes else ["predict"]:
        actual = translate_trees(estimator, signal, method)(signal)
        np.testing.assert_allclose(actual, getattr(estimator, method)(x), atol=1e-5, rtol=1e-5)
    if has_classes:
        labels = getattr(estimator, "classes_", np.array([1, -1]))
        logits = translate_trees(estimator, signal, "logits")(signal)
        np.testing.assert_array_equal(labels[logits.argmax(1)], estimator.predict(x))


CLASSIFIERS = [
    (tree.DecisionTreeClassifier(random_state=0), 0.1),
    (ensemble.RandomForestClassifier(**SMALL), 0.1),
    (ensemble.ExtraTreesClassifier(**SMALL), 0.1),
    (ensemble.BaggingClassifier(max_features=3, max_samples=6, bootstrap_features=True, **SMALL), 0),
    (ensemble.GradientBoostingClassifier(**SMALL), 0),
    (ensemble.HistGradientBoostingClassifier(max_iter=4), 0.1),
    (ensemble.AdaBoostClassifier(**SMALL), 0),
    (xgboost.XGBClassifier(**XGBOOST), 0.1),
    (xgboost.XGBClassifier(booster="dart", rate_drop=0.5, missing=0.0, **XGBOOST), 0),
    (xgboost.XGBClassifier(multi_strategy="multi_output_tree", **XGBOOST), 0.1),
    (lightgbm.LGBMClassifier(**LIGHTGBM), 0.1),
    (lightgbm.LGBMClassifier(zero_as_missing=True, sigmoid=2.0, **LIGHTGBM), 0.1),
    (lightgbm.LGBMClassifier(use_missing=False, **LIGHTGBM), 0.1),
]
OTHER_MODELS = [
    (ensemble.RandomForestRegressor(**SMALL), 0.1),
    (ensemble.BaggingRegressor(max_features=3, **SMALL), 0),
    (ensemble.GradientBoostingRegressor(loss="huber", **SMALL), 0),
    (ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=4), 0.1),
    (ensemble.AdaBoostRegressor(**SMALL), 0),
    (ensemble.IsolationForest(**SMALL), 0.1),
    (ensemble.IsolationForest(max_features=3, contamination=0.2, **SMALL), 0),
    (xgboost.XGBRegressor(objective="reg:gamma", **XGBOOST), 0.1),
    (xgboost.XGBRegressor(num_parallel_tree=3, subsample=0.5, **XGBOOST), 0),
    (lightgbm.LGBMRegressor(objective="poisson", **LIGHTGBM), 0.1),
    (lightgbm.LGBMRegressor(boosting_type="rf", subsample=0.5, subsample_freq=1, **LIGHTGBM), 0),
    (lightgbm.LGBMRegressor(min_split_gain=1e9, **LIGHTGBM), 0),
]


@pytest.mark.filterwarnings("ignore:.*dart")
@pytest.mark.parametrize(("estimator", "missing_fraction"), CLASSIFIERS + OTHER_MODELS, ids=lambda v: type(v).__name__)
def test_translation_matches_estimator(estimator, missing_fraction):
    for class_count in (2, 3) if is_classifier(estimator) else (0,):
        estimator = clone(estimator).fit(*make_data(class_count, missing_fraction))
        x, _ = make_data(class_count, missing_fraction, seed=1)
        assert_translation_matches(estimator, np.concatenate([x, x + 0.05]))  # scikit-learn splits at midpoints


@pytest.mark.parametrize("suffix", [".json", ".ubj", ".txt"])
@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_booster_file_stops_at_best_iteration(tmp_path, suffix, class_count):
    (x, y), validation = make_data(class_count), make_data(class_count, seed=1)
    options = {"n_estimators": 30, "learning_rate": 1.0, "early_stopping_rounds": 2}
    if suffix == ".txt":
        estimator = (lightgbm.LGBMClassifier if class_count else lightgbm.LGBMRegressor)(**LIGHTGBM | options)
        booster = estimator.fit(x, y, eval_X=validation[0], eval_y=validation[1]).booster_
    else:
        estimator = (xgboost.XGBClassifier if class_count else xgboost.XGBRegressor)(**XGBOOST | options)
        booster = estimator.fit(x, y, eval_set=[validation], verbose=False).get_booster()
    assert booster.best_iteration < 25
    booster.save_model(path := tmp_path / f"model{suffix}")
    for model in (estimator, load_booster(path), convert_booster(booster)):
        np.testing.assert_allclose(model.predict(x), estimator.predict(x))
        assert_translation_matches(model, x)


@pytest.mark.parametrize("content", [b"", b"tree\nversion=v4\n", b'{"learner": 1}', b"[1, 2]"])
def test_invalid_booster_file_raises_input_error(tmp_path, content):
    (path := tmp_path / "model.json").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.json"):
        load_booster(path)


@pytest.mark.parametrize(
    ("estimator", "cause"),
    [
        (ensemble.HistGradientBoostingClassifier(max_iter=2, categorical_features=[0]), "categorical"),
        (ensemble.GradientBoostingClassifier(init=LogisticRegression(), **SMALL), "init is a LogisticRegression"),
        (lightgbm.LGBMClassifier(linear_tree=True, **LIGHTGBM), "linear models"),
    ],
)
def test_uncovered_model_raises_translation_error(estimator, cause):
    x, y = make_data(2)
    x[:, 0] = x[:, 0] > 0
    with pytest.raises(TranslationError, match=f"{type(estimator).__name__}.*{cause}"):
        translate_trees(estimator.fit(x, y), torch.tensor(x), "logits")


def test_ensemble_of_other_estimators_is_no_tree_model():
    x, y = make_data(2)
    estimator = ensemble.BaggingClassifier(LogisticRegression(), **SMALL).fit(x, y)
    assert translate_trees(estimator, torch.tensor(x), "logits") is None


def test_relaxation_converges_to_exact_values():
    x, y = make_data(3, missing_fraction=0.1)
    estimator, signal = ensemble.RandomForestClassifier(**SMALL).fit(x, y), torch.tensor(x + 0.01)
    with set_relaxation_width(1e-5):
        actual = translate_trees(estimator, signal, "predict_proba")(signal)
    np.testing.assert_allclose(actual, estimator.predict_proba(x + 0.01), atol=1e-3)


def test_chunked_relaxed_gradient_matches_finite_differences(monkeypatch):
    monkeypatch.setattr(tree_ensemble, "MAX_CHUNK_PAIRS", 300)
    x, y = make_data(3, missing_fraction=0.1)
    signal = torch.tensor(x, requires_grad=True)
    module = translate_trees(ensemble.RandomForestClassifier(**SMALL).fit(x, y), signal, "logits")
    step = 1e-3 * torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    with set_relaxation_width(0.3):
        total, expected = module(signal)[:, 0].sum(), (module(signal + step) - module(signal - step))[:, 0] / 2
    actual = (torch.autograd.grad(total, signal)[0] * step).sum(1)
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("family", ["RandomForest", "GradientBoosting"])
def test_onnx_tree_operators_match_onnxruntime(family, class_count):
    from skl2onnx import to_onnx

    from shaketable.models.onnx.translation import Translation

    x, y = make_data(class_count)
    estimator = getattr(ensemble, family + ("Classifier" if class_count else "Regressor"))(**SMALL).fit(x, y)
    signal = torch.tensor(np.concatenate([x, x + 0.05])).float()
    model = to_onnx(estimator, signal.numpy(), options={"zipmap": False} if class_count else None)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"X": signal.numpy()})[-1]
    translation = Translation(model, "X", model.graph.output[-1].name, signal, None)
    actual = translation(signal.requires_grad_())
    np.testing.assert_allclose(actual.detach(), expected, atol=1e-5)
    assert torch.autograd.grad(actual[:, 0].sum(), signal)[0].any(1).all()
