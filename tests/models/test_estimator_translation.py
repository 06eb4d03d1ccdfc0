"""Translations of scikit-learn estimators, against the originals, finite differences and closed forms."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import (
    calibration,
    cluster,
    compose,
    covariance,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_extraction,
    feature_selection,
    frozen,
    impute,
    kernel_approximation,
    kernel_ridge,
    linear_model,
    mixture,
    model_selection,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    random_projection,
    svm,
    tree,
)
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from shaketable.models.estimators import translator
from shaketable.models.estimators.translator import translate_estimator
from shaketable.models.translation import TranslationError, set_relaxation_width

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore::FutureWarning")

MEMBERS = [
    ("linear", LogisticRegression()),
    ("bayes", naive_bayes.GaussianNB()),
    ("knn", neighbors.KNeighborsClassifier()),
]
TRANSFORMERS = [
    StandardScaler(),
    StandardScaler(with_mean=False),
    preprocessing.MinMaxScaler((-1, 2), clip=True),
    preprocessing.MaxAbsScaler(),
    preprocessing.RobustScaler(),
    preprocessing.Normalizer("max"),
    preprocessing.PowerTransformer(),
    make_pipeline(preprocessing.MinMaxScaler((5, 6)), preprocessing.PowerTransformer("box-cox")),
    preprocessing.QuantileTransformer(n_quantiles=80),
    preprocessing.QuantileTransformer(n_quantiles=20, output_distribution="normal"),
    preprocessing.PolynomialFeatures(3),
    preprocessing.KBinsDiscretizer(),
    preprocessing.KBinsDiscretizer(encode="ordinal"),
    preprocessing.Binarizer(threshold=0.3),
    make_pipeline(preprocessing.KBinsDiscretizer(3, encode="ordinal"), preprocessing.OneHotEncoder()),
    impute.KNNImputer(),
    decomposition.PCA(3, whiten=True),
    decomposition.TruncatedSVD(),
    decomposition.FastICA(3),
    decomposition.FactorAnalysis(2),
    decomposition.KernelPCA(3, kernel="rbf"),
    decomposition.KernelPCA(3, kernel="cosine"),
    random_projection.SparseRandomProjection(3),
    kernel_approximation.Nystroem("laplacian", n_components=9),
    kernel_approximation.RBFSampler(n_components=9),
    cluster.KMeans(3),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    feature_selection.SelectKBest(k=2),
    make_union(decomposition.PCA(2), "passthrough", "drop").set_params(transformer_weights={"pca": 3}),
    compose.make_column_transformer((StandardScaler(), slice(1, 3)), ("drop", [0]), remainder="passthrough"),
]
CLASSIFIERS = [
    LogisticRegression(),
    linear_model.RidgeClassifier(),
    linear_model.SGDClassifier("log_loss", alpha=0.1),
    linear_model.SGDClassifier("modified_huber", alpha=0.1),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    discriminant_analysis.QuadraticDiscriminantAnalysis(),
    naive_bayes.GaussianNB(),
    make_pipeline(preprocessing.MinMaxScaler(clip=True), naive_bayes.MultinomialNB()),
    neighbors.NearestCentroid(),
    neighbors.NearestCentroid("manhattan", priors="empirical"),
    svm.LinearSVC(),
    svm.SVC(),
    svm.SVC(kernel="linear", break_ties=True),
    svm.SVC(kernel="poly", coef0=1, decision_function_shape="ovo"),
    svm.SVC(kernel="sigmoid"),
    svm.NuSVC(nu=0.3, probability=True),
    neural_network.MLPClassifier((8, 8), max_iter=20, solver="lbfgs"),
    neighbors.KNeighborsClassifier(4),
    neighbors.KNeighborsClassifier(weights="distance", p=3),
    ensemble.VotingClassifier(MEMBERS, weights=[1, 1, 2]),
    ensemble.VotingClassifier(MEMBERS, voting="soft"),
    ensemble.StackingClassifier(MEMBERS, passthrough=True, cv=2),
    ensemble.BaggingClassifier(LogisticRegression(), 3, max_features=3),
    ensemble.BaggingClassifier(svm.LinearSVC(), 3),
    multiclass.OneVsRestClassifier(LogisticRegression()),
    multiclass.OneVsRestClassifier(naive_bayes.GaussianNB()),
    multiclass.OneVsOneClassifier(svm.LinearSVC()),
    multiclass.OneVsOneClassifier(naive_bayes.GaussianNB()),
    *(
        calibration.CalibratedClassifierCV(estimator, method=method, cv=2)
        for estimator in (svm.SVC(), naive_bayes.GaussianNB())
        for method in ("sigmoid", "isotonic", "temperature")
    ),
    feature_selection.RFE(LogisticRegression()),
    model_selection.GridSearchCV(make_pipeline(StandardScaler(), "passthrough", svm.SVC()), {"svc__C": [1, 9]}, cv=2),
]
THRESHOLD_CLASSIFIERS = [
    model_selection.FixedThresholdClassifier(LogisticRegression(), threshold=0.2),
    model_selection.FixedThresholdClassifier(neighbors.KNeighborsClassifier(), threshold=0.2, pos_label="a"),
    model_selection.FixedThresholdClassifier(svm.SVC(), threshold=0.4, pos_label="a"),
    model_selection.TunedThresholdClassifierCV(LogisticRegression(), cv=2, thresholds=9),
]
REGRESSORS = [
    Ridge(),
    linear_model.SGDRegressor(),
    linear_model.PoissonRegressor(),
    linear_model.RANSACRegressor(max_trials=5),
    svm.SVR(),
    svm.NuSVR(kernel="linear"),
    svm.LinearSVR(),
    kernel_ridge.KernelRidge(kernel="poly"),
    neural_network.MLPRegressor(hidden_layer_sizes=8, activation="tanh", max_iter=5),
    neighbors.KNeighborsRegressor(weights="distance"),
    ensemble.VotingRegressor([("ridge", Ridge()), ("svm", svm.SVR())], weights=[1, 2]),
    ensemble.StackingRegressor([("ridge", Ridge()), ("svm", svm.SVR())], cv=2),
    ensemble.BaggingRegressor(Ridge(), 3),
    compose.TransformedTargetRegressor(Ridge(), transformer=StandardScaler()),
]
DETECTORS = [
    svm.OneClassSVM(),
    svm.OneClassSVM(kernel="poly"),
    linear_model.SGDOneClassSVM(),
    neighbors.LocalOutlierFactor(novelty=True),
    covariance.EllipticEnvelope(support_fraction=1),
]
DENSITIES = [
    *(mixture.GaussianMixture(2, covariance_type=kind) for kind in ("full", "tied", "diag", "spherical")),
    mixture.BayesianGaussianMixture(n_components=2),
    neighbors.KernelDensity(bandwidth="scott"),
    neighbors.KernelDensity(kernel="exponential"),
]


def make_data(class_count=4, seed=0, size=81):
    labels = np.arange(size) % class_count
    centers = np.random.default_rng(9).normal(size=(class_count, 5))
    features = (centers[labels] + np.random.default_rng(seed).normal(size=(size, 5))) * [1, 2, 0.5, 1, 1] + 0.5
    return features, np.array(list("abcd"))[labels]


def fit_estimator(estimator, features, targets):
    estimator = clone(estimator)
    seeds = {name: 0 for name in estimator.get_params() if name.endswith("random_state")}
    return estimator.set_params(**seeds).fit(features, targets)


def get_test_id(estimator):
    return type(estimator).__name__


@pytest.fixture
def forbid_fallback(monkeypatch):
    monkeypatch.setattr(translator, "translate_function", lambda function, _: pytest.fail(f"fallback for {function}"))


def check_method(estimator, method, class_count=4):
    """Compare values on inputs other than the sample, and gradients with finite differences."""
    module = translate_estimator(estimator, torch.tensor(make_data(class_count, 1, 16)[0]).float(), method)
    inputs = torch.tensor(make_data(class_count, 2, 200)[0])
    if method == "logits":
        labels = np.asarray(getattr(estimator, "classes_", [1, -1]))
        np.testing.assert_array_equal(labels[module(inputs).argmax(1)], estimator.predict(inputs.numpy()))
    else:
        expected = getattr(estimator, method)(inputs.numpy())
        expected = expected.toarray() if hasattr(expected, "toarray") else expected
        np.testing.assert_allclose(module(inputs), expected, rtol=1e-6, atol=1e-6)
    assert module(inputs[:1].float()).dtype == torch.float32

    x = inputs[:8].clone().requires_grad_()
    direction = torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(0))
    with set_relaxation_width(0.3):
        output = module(x)
        weights = torch.arange(1.0, output[0].numel() + 1).double().reshape(output.shape[1:]).sqrt()
        (gradient,) = torch.autograd.grad((output * weights).sum(), x)
        difference = (module(x + 1e-6 * direction) - module(x - 1e-6 * direction)).detach() * weights / 2e-6
    np.testing.assert_allclose((gradient * direction).sum(1), difference.reshape(8, -1).sum(1), rtol=1e-3, atol=1e-5)
    assert gradient.abs().sum() > 0
    return module


@pytest.mark.usefixtures("forbid_fallback")
class TestKnownEstimators:
    @pytest.mark.parametrize("estimator", TRANSFORMERS, ids=get_test_id)
    def test_transformer_values_and_gradients(self, estimator):
        check_method(fit_estimator(estimator, *make_data()), "transform")

    @pytest.mark.parametrize("class_count", [2, 4])
    @pytest.mark.parametrize("estimator", CLASSIFIERS, ids=get_test_id)
    def test_classifier_values_and_gradients(self, estimator, class_count):
        estimator = fit_estimator(estimator, *make_data(class_count))
        for method in ("predict_proba", "decision_function"):
            if hasattr(estimator, method):
                check_method(estimator, method, class_count)
        module = check_method(estimator, "logits", class_count)
        x = torch.tensor(make_data(class_count, 3, 16)[0]).float().requires_grad_()
        with set_relaxation_width(1.0):
            logits = module(x)
        for margin in (logits - logits.roll(1, 1)).T:
            assert torch.autograd.grad(margin.sum(), x, retain_graph=True)[0].abs().amax(1).min() > 0

    @pytest.mark.parametrize("estimator", THRESHOLD_CLASSIFIERS, ids=get_test_id)
    def test_logits_tie_at_custom_threshold(self, estimator):
        check_method(frozen.FrozenEstimator(fit_estimator(estimator, *make_data(2))), "logits", 2)

    @pytest.mark.parametrize("estimator", REGRESSORS, ids=get_test_id)
    def test_regressor_values_and_gradients(self, estimator):
        features = make_data()[0]
        check_method(fit_estimator(estimator, features, np.abs(features[:, 0] + features[:, 1])), "predict")

    @pytest.mark.parametrize("estimator", DETECTORS + DENSITIES, ids=get_test_id)
    def test_detector_values_and_gradients(self, estimator):
        estimator = fit_estimator(estimator, make_data()[0], None)
        is_detector = hasattr(estimator, "decision_function")
        for method in ("score_samples", "decision_function", "logits") if is_detector else ("score_samples",):
            check_method(estimator, method)

    def test_multi_output_has_one_column_per_output(self):
        features = make_data()[0]
        check_method(multioutput.MultiOutputRegressor(svm.SVR()).fit(features, features[:, :2]), "predict")
        classifier = multioutput.MultiOutputClassifier(LogisticRegression()).fit(features, features[:, :3] > 0)
        actual = translate_estimator(classifier, torch.tensor(features), "predict_proba")(torch.tensor(features))
        np.testing.assert_allclose(actual, np.array(classifier.predict_proba(features))[:, :, 1].T)

    def test_imputer_fills_missing_values_after_scaler(self):
        features = make_data()[0]
        features[::3, 1] = np.nan
        pipeline = make_pipeline(StandardScaler(), impute.SimpleImputer(strategy="median", add_indicator=True))
        expected, x = pipeline.fit_transform(features), torch.tensor(features)
        np.testing.assert_allclose(translate_estimator(pipeline, x, "transform")(x), expected, atol=1e-12)

    def test_columns_are_selected_by_name(self):
        features, labels = make_data()
        table = pd.DataFrame(features, columns=["rms", "peak", "crest", "skew", "kurtosis"])
        first = compose.make_column_transformer((StandardScaler(), ["skew", "rms"]), remainder="passthrough")
        second = compose.make_column_transformer((decomposition.PCA(2), compose.make_column_selector("rms|peak|crest")))
        pipeline = make_pipeline(first, second, LogisticRegression()).set_output(transform="pandas").fit(table, labels)
        x = torch.tensor(features)
        actual = translate_estimator(pipeline, x, "predict_proba")(x)
        np.testing.assert_allclose(actual, pipeline.predict_proba(table), atol=1e-9)

    def test_one_class_logits_have_gradient_far_from_support_vectors(self):
        features = make_data()[0]
        x = torch.tensor(features[:4] + 1e3).float().requires_grad_()
        logits = translate_estimator(svm.OneClassSVM().fit(features), torch.tensor(features), "logits")(x)
        assert (torch.autograd.grad(logits.diff().sum(), x)[0] > 1).all()

    def test_linear_minimum_perturbation_equals_closed_form(self):
        features, labels = make_data(2)
        pipeline = make_pipeline(StandardScaler(), decomposition.PCA(3), LogisticRegression()).fit(features, labels)
        x = torch.tensor(features[:, None]).requires_grad_()
        margins = translate_estimator(pipeline, x, "logits")(x).diff()
        gradient = torch.autograd.grad(margins.sum(), x)[0][:, 0]
        perturbation = (-margins * gradient.sign() / gradient.abs().sum(1, keepdim=True)).detach().numpy()

        weight = pipeline[2].coef_ @ pipeline[1].components_ / pipeline[0].scale_
        expected = np.abs(pipeline.decision_function(features)) / np.abs(weight).sum()
        np.testing.assert_allclose(np.abs(perturbation).max(1), expected)
        assert (pipeline.predict(features + 0.999 * perturbation) == pipeline.predict(features)).all()
        assert (pipeline.predict(features + 1.001 * perturbation) != pipeline.predict(features)).all()


class SquashingScaler(StandardScaler):
    def transform(self, x):
        return np.tanh((x - self.mean_) / self.scale_)


class RenamedScaler(StandardScaler):
    def fit(self, x, y=None):
        return super().fit(x[::2])


class CautiousClassifier(LogisticRegression):
    def predict(self, x):
        return self.classes_[(self.predict_proba(x)[:, 1] > 0.45).astype(int)]


class Products(TransformerMixin, BaseEstimator):
    def fit(self, x, y=None):
        return self

    def transform(self, x):
        return x[:, 1:] * x[:, :-1]


@pytest.mark.parametrize("step", [SquashingScaler(), Products(), FunctionTransformer(np.arctan)], ids=get_test_id)
def test_user_step_is_translated_as_feature_code(step):
    module = check_method(make_pipeline(step, svm.SVC()).fit(*make_data()), "decision_function")
    assert module.numerical_steps == ()


@pytest.mark.usefixtures("forbid_fallback")
def test_subclass_that_only_overrides_fit_is_translated_as_base_class():
    check_method(RenamedScaler().fit(make_data()[0]), "transform")


def test_overridden_predict_with_shifted_boundary_is_refused():
    features, labels = make_data(2)
    pipeline = make_pipeline(StandardScaler(), CautiousClassifier()).fit(features, labels)
    with pytest.raises(TranslationError, match="CautiousClassifier"):
        translate_estimator(pipeline, torch.tensor(features[:16]), "logits")


def test_unknown_step_is_listed_as_numerical():
    pipeline = make_pipeline(StandardScaler(), preprocessing.SplineTransformer(), Ridge())
    features = make_data()[0]
    module = check_method(pipeline.fit(features, features[:, 0] ** 2), "predict")
    assert len(module.numerical_steps) == 1


def test_piecewise_constant_unknown_classifier_is_refused():
    features, labels = make_data()
    classifier = neighbors.RadiusNeighborsClassifier(5, outlier_label="most_frequent").fit(features, labels)
    with pytest.raises(TranslationError, match=r"RadiusNeighborsClassifier.*piecewise constant"):
        translate_estimator(classifier, torch.tensor(features[:16]), "logits")


def test_tree_member_makes_ensemble_relaxable():
    members = [("tree", tree.DecisionTreeClassifier(max_depth=3)), ("linear", LogisticRegression())]
    classifier = fit_estimator(ensemble.VotingClassifier(members, voting="soft"), *make_data())
    x = torch.tensor(make_data(seed=1)[0])
    module = translate_estimator(classifier, x, "predict_proba")
    np.testing.assert_allclose(module(x), classifier.predict_proba(x.numpy()), atol=1e-6)
    assert any(getattr(layer, "is_relaxable", False) for layer in module.modules())


def test_dataframe_and_dictionary_intermediates_are_translated():
    def make_table(x):
        return pd.DataFrame({"power": x[:, 0] ** 2, "deviation": x.std(1)})

    def add_ratio(table):
        return table.assign(ratio=table["power"] / table["deviation"])

    def make_records(x):
        return [{"peak": row.max(), "mean": row.mean()} for row in x]

    tables = make_pipeline(FunctionTransformer(make_table), FunctionTransformer(add_ratio))
    records = make_pipeline(FunctionTransformer(make_records), feature_extraction.DictVectorizer(sparse=False))
    module = check_method(make_pipeline(make_union(tables, records), svm.SVC()).fit(*make_data()), "logits")
    assert not module.approximate_steps
