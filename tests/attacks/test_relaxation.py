"""The gradient attacks on translated models, against an exact verifier and closed forms."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier

import shaketable as st
from shaketable.attacks.white_box.search import WhiteBoxSearch, cap_saturated_margins
from shaketable.models.array_models import Estimator
from shaketable.models.decision import convert_to_logits
from shaketable.models.translation import TranslatedModel
from shaketable.models.trees.sources import translate_trees


def verify_robustness(estimator, x, y, radius):
    """Return, per example, whether Veritas proves that a binary ensemble has no error in the L-infinity ball."""
    veritas = pytest.importorskip("veritas")
    trees, is_robust = veritas.get_addtree(estimator, silent=True), []
    for example, label in zip(x.tolist(), y, strict=True):
        config = veritas.Config(veritas.HeuristicType.MIN_OUTPUT if label else veritas.HeuristicType.MAX_OUTPUT)
        search = config.get_search(trees, [veritas.Interval(value - radius, value + radius) for value in example])
        while search.steps(1000) == veritas.StopReason.NONE:
            pass
        is_robust.append((search.get_solution(0).output > 0) == label)
    return np.array(is_robust)


def fit_stump():
    """Return a tree that splits feature 0 at zero, examples, labels, and their distances from the split."""
    x = np.random.default_rng(0).normal(size=(10, 30)).astype(np.float32)
    x = np.concatenate([x, x * np.where(np.arange(30) == 0, -1, 1).astype(np.float32)])
    y = (x[:, 0] > 0).astype(int)
    return DecisionTreeClassifier(random_state=0).fit(x, y), x, y, np.abs(x[:, 0])


def test_auto_matches_exact_verifier_on_forest():
    x, y = make_classification(330, 8, n_informative=5, random_state=1)
    x = x.astype(np.float32)
    estimator = RandomForestClassifier(9, max_depth=4, random_state=0).fit(x[:300], y[:300])
    expected = verify_robustness(estimator, x[300:], y[300:], 0.4)
    outcome = st.evaluate(estimator, x[300:], y[300:], st.Linf(0.4))
    assert 5 < expected.sum() < (estimator.predict(x[300:]) == y[300:]).sum()
    np.testing.assert_array_equal(outcome.robust, expected)
    assert not outcome.diagnostics


@pytest.mark.parametrize("attack", ["auto", "pgd", "fgsm"])
def test_gradient_attack_is_exact_on_stump(attack):
    estimator, x, y, distance = fit_stump()
    outcome = st.evaluate(estimator, x, y, st.L2(0.65), attack)
    np.testing.assert_array_equal(outcome.robust, distance > 0.65)
    assert not outcome.diagnostics


def test_safety_margin_equals_distance_from_split():
    estimator, x, y, distance = fit_stump()
    np.testing.assert_allclose(st.safety_margin(estimator, x, y, st.L2(0.5)).budget, distance, rtol=0.01)


def test_threshold_count_is_not_reported_as_partial_gradient():
    x = np.random.default_rng(0).normal(size=(8, 1, 128)).astype(np.float32)

    def compute_scores(windows):
        count = np.sum(windows[:, 0] > 1, axis=1)
        return np.column_stack([count + windows.mean((1, 2)), np.full(len(windows), 5.5)])

    outcome = st.evaluate(compute_scores, x, np.zeros(len(x), int), st.L2(1e-3))
    assert outcome.robust.all()
    assert not outcome.diagnostics
    assert not outcome.notes


def test_query_extracts_features_once():
    estimator, x, _, _ = fit_stump()
    calls = []
    pipeline = make_pipeline(FunctionTransformer(lambda rows: calls.append(len(rows)) or rows), estimator)
    np.testing.assert_array_equal(Estimator(pipeline)(torch.tensor(x)), estimator.predict_proba(x))
    assert calls == [len(x)]


class ModelWithUntranslatedRule(TranslatedModel):
    """The stump, and a rule that flips it where feature 1 exceeds 5. The translation omits that rule."""

    no_gradient_reason = "it runs in NumPy"

    def __init__(self, estimator):
        super().__init__()
        self.estimator = estimator

    def run_original(self, x):
        scores = torch.tensor(self.estimator.predict_proba(x.detach().numpy())).to(x)
        return scores.where(x.detach()[:, 1:2] < 5, scores.flip(1))

    def create_translation(self, sample):
        return translate_trees(self.estimator, sample, "logits")


def test_path_missing_from_translation_is_found_and_reported():
    estimator, x, y, _ = fit_stump()
    x[:, 0] += 3 * np.sign(x[:, 0])
    x[:8, 1] = 4.7
    outcome = st.evaluate(ModelWithUntranslatedRule(estimator), x, y, st.Linf(0.5))
    np.testing.assert_array_equal(outcome.robust, np.arange(len(x)) >= 8)
    assert outcome.diagnostics


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("probability", "expected"), [(0.01, np.log(256)), (1e-3, np.log(999)), (1e-9, None)])
def test_margin_at_zero_probability_is_capped_only_if_quantized(dtype, probability, expected):
    logits = convert_to_logits(torch.tensor([[1, 0], [1 - probability, probability]], dtype=dtype), is_softmax=True)
    margins = logits[:, 0] - logits[:, 1]
    saturated, other = margins.tolist()
    assert cap_saturated_margins(margins, 2).tolist() == pytest.approx([expected or saturated, other], rel=1e-4)


@pytest.mark.parametrize(("vote_fraction", "expected"), [(0.01, False), (0.3, True)])
def test_random_search_indicator_needs_substantial_vote(monkeypatch, vote_fraction, expected):
    """The stump gives a probability of 0 throughout the budget. The random search is made to report a vote."""
    estimator, x, y, distance = fit_stump()
    is_distant, escalations = distance > 0.65, []
    margin = torch.full((int(is_distant.sum()),), np.log((1 - vote_fraction) / vote_fraction))
    monkeypatch.setattr("shaketable.attacks.square.run_square_search", lambda *_: SimpleNamespace(margin=margin))
    monkeypatch.setattr(WhiteBoxSearch, "_escalate_search", lambda search: escalations.append(search))
    st.evaluate(estimator, x[is_distant], y[is_distant], st.L2(0.3))
    assert bool(escalations) == expected


def test_forest_prediction_follows_predict_on_ties_and_in_subclass():
    class InvertedForest(RandomForestClassifier):
        def predict(self, x):
            return 1 - super().predict(x)

    x, y = make_classification(200, 8, flip_y=0.5, random_state=0)
    for estimator_class in (RandomForestClassifier, InvertedForest):
        estimator = estimator_class(2, random_state=0).fit(x[:100], y[:100])
        assert (estimator.predict_proba(x) == 0.5).any()
        np.testing.assert_array_equal(Estimator(estimator)(torch.from_numpy(x)).argmax(1), estimator.predict(x))
