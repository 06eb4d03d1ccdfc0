"""Translates the tree models of scikit-learn, and the estimator classes of XGBoost and LightGBM."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shaketable.models.translation import RELAXATION_WIDTH, TranslationError
from shaketable.models.trees.boosters import read_lightgbm, read_xgboost
from shaketable.models.trees.ensemble import Array, Tree, TreeEnsemble
from shaketable.models.trees.outputs import Link, Outputs, list_boosting_outputs, squeeze_column

Translation = tuple[TreeEnsemble, Outputs]


class TreeModel(nn.Module):
    """An ensemble, and the function from its sums to the output of one method of an estimator."""

    def __init__(self, ensemble: TreeEnsemble, compute_output: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.ensemble, self.compute_output = ensemble, compute_output

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_output(self.ensemble(x))


def translate_trees(estimator: Any, sample: Tensor, method: str) -> nn.Module | None:
    """Return ``method`` of a fitted tree model as a module, or None if ``estimator`` is no tree model.

    ``method`` may also be "logits", for (examples, classes) scores whose argmax is ``predict``.
    """
    translate = next((_TRANSLATORS[name] for name in _list_class_names(estimator) if name in _TRANSLATORS), None)
    try:
        if translate is None or (translation := translate(estimator, torch.as_tensor(sample))) is None:
            return None
        ensemble, outputs = translation
        if method not in outputs:
            raise TranslationError(f"its method {method} has no translation")
    except TranslationError as error:
        raise TranslationError(f"{type(estimator).__name__} is not covered, because {error}") from None
    return TreeModel(ensemble, outputs[method])


def _list_class_names(estimator: Any) -> list[str]:
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(estimator).__mro__]


def _is_tree(estimator: Any) -> bool:
    return "sklearn.BaseDecisionTree" in _list_class_names(estimator)


def _read_tree(estimator: Any, features: Array | None = None) -> Tree:
    """``features`` maps the columns on which the tree was fitted to those of the ensemble's input."""
    tree = estimator.tree_
    if np.any(getattr(estimator, "is_categorical_", None)):
        raise TranslationError("it has categorical features")
    feature = tree.feature if features is None else np.asarray(features)[tree.feature.clip(0)]
    value = tree.value.reshape(tree.node_count, -1)
    return Tree(tree.children_left, tree.children_right, feature, tree.threshold, tree.missing_go_to_left, value)


def _scale_tree(tree: Tree, factor: float) -> Tree:
    return tree._replace(value=tree.value * factor)


def _translate_average(estimator: Any, sample: Tensor) -> Translation | None:
    """Translate a single tree, a forest or bagged trees."""
    members = getattr(estimator, "estimators_", [estimator])
    if not all(map(_is_tree, members)):
        return None
    trees = list(map(_read_tree, members, getattr(estimator, "estimators_features_", [None] * len(members))))
    outputs: Outputs = {"predict": squeeze_column}
    if hasattr(estimator, "classes_"):
        outputs = {"predict_proba": nn.Identity(), "logits": nn.Identity()}
        if members[0].n_outputs_ > 1:
            raise TranslationError("it predicts several labels for each example")
        # The members of an ensemble are fitted on class indices, and a bagged one may not have seen every class.
        if members[0] is not estimator:
            columns = [np.eye(len(estimator.classes_))[member.classes_.astype(int)] for member in members]
            trees = [tree._replace(value=tree.value @ matrix) for tree, matrix in zip(trees, columns, strict=True)]
    ensemble = TreeEnsemble(trees, sample, input_dtype=torch.float32)
    # Dividing after the sum keeps tied votes exactly equal.
    return ensemble, {name: partial(_apply_to_mean, output, len(trees)) for name, output in outputs.items()}


def _apply_to_mean(output: Callable[[Tensor], Tensor], tree_count: int, sums: Tensor) -> Tensor:
    return output(sums / tree_count)


def _translate_gradient_boosting(estimator: Any, sample: Tensor) -> Translation:
    initial = estimator.init_
    if initial != "zero" and not type(initial).__name__.startswith("Dummy"):
        raise TranslationError(f"its init is a {type(initial).__name__}, and not a constant")
    output_count = estimator.estimators_.shape[1]
    trees = [
        _scale_tree(_read_tree(member), estimator.learning_rate).assign_output(index, output_count)
        for (_, index), member in np.ndenumerate(estimator.estimators_)
    ]
    offset = estimator._raw_predict_init(np.zeros((1, estimator.n_features_in_), np.float32))[0]
    link: Link = "identity" if not hasattr(estimator, "classes_") else "logit"
    outputs = list_boosting_outputs(link, 2.0 if estimator.loss == "exponential" else 1.0)
    return TreeEnsemble(trees, sample, offset, torch.float32), outputs


def _translate_histogram_boosting(estimator: Any, sample: Tensor) -> Translation:
    if np.any(estimator.is_categorical_):
        raise TranslationError("it has categorical features")
    trees = []
    for predictors in estimator._predictors:
        for index, nodes in enumerate(predictor.nodes for predictor in predictors):
            left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(int))
            columns = (nodes[name] for name in ("right", "feature_idx", "num_threshold", "missing_go_to_left"))
            tree = Tree._make([left, *columns, nodes["value"][:, None], np.nan])
            trees.append(tree.assign_output(index, len(predictors)))
    link: Link = "log" if estimator.loss in ("poisson", "gamma") else "identity"
    outputs = list_boosting_outputs("logit" if hasattr(estimator, "classes_") else link)
    return TreeEnsemble(trees, sample, estimator._baseline_prediction[0]), outputs


def _translate_adaboost(estimator: Any, sample: Tensor) -> Translation | None:
    members = estimator.estimators_
    if not all(map(_is_tree, members)):
        return None
    weights = estimator.estimator_weights_[: len(members)] / estimator.estimator_weights_.sum()
    trees = list(map(_read_tree, members))
    if not hasattr(estimator, "classes_"):
        trees = [tree.assign_output(index, len(trees)) for index, tree in enumerate(trees)]
        return TreeEnsemble(trees, sample, 0.0, torch.float32), {"predict": partial(_compute_median, weights)}
    class_count = len(estimator.classes_)
    for index, (member, weight) in enumerate(zip(members, weights, strict=True)):
        is_voted = member.classes_[trees[index].value.argmax(1), None] == estimator.classes_
        votes = weight * np.where(is_voted, 1, -1 / (class_count - 1))
        trees[index] = trees[index]._replace(value=np.diff(votes) if class_count == 2 else votes)
    return TreeEnsemble(trees, sample, 0.0, torch.float32), list_boosting_outputs("logit", 1 / (class_count - 1))


def _compute_median(weights: Array, predictions: Tensor) -> Tensor:
    """Return the weighted median of the trees' predictions. Its relaxation is the mean of the central quantiles."""
    predictions, order = predictions.sort(1)
    sorted_weights = torch.as_tensor(weights, device=order.device)[order]
    upper = sorted_weights.cumsum(1)
    if not (width := min(0.5, RELAXATION_WIDTH.get())):
        return predictions.gather(1, (upper >= upper[:, -1:] / 2).byte().argmax(1, keepdim=True))[:, 0]
    overlap = (upper.clamp(max=0.5 + width) - (upper - sorted_weights).clamp(min=0.5 - width)).clamp(min=0)
    return (predictions * overlap.to(predictions)).sum(1) / (2 * width)


def _translate_isolation_forest(estimator: Any, sample: Tensor) -> Translation:
    trees = []
    for member, features in zip(estimator.estimators_, estimator.estimators_features_, strict=True):
        # Without feature subsampling, the trees are fitted on all columns in their original order.
        tree = _read_tree(member, features if len(features) < estimator.n_features_in_ else None)
        depth = member.tree_.compute_node_depths() - 1 + _compute_mean_path_length(member.tree_.n_node_samples)
        trees.append(tree._replace(value=depth[:, None]))
    normalizer = len(trees) * float(_compute_mean_path_length(np.array(estimator.max_samples_)))
    compute_score = partial(_compute_isolation_score, normalizer)
    outputs: Outputs = {
        "score_samples": partial(compute_score, 0.0),
        "decision_function": partial(compute_score, estimator.offset_),
        "logits": partial(_compute_inlier_logits, partial(compute_score, estimator.offset_)),
    }
    return TreeEnsemble(trees, sample, 0.0, torch.float32), outputs


def _compute_mean_path_length(count: Array) -> Array:
    """Return c(n) of Liu et al., "Isolation forest" (2008): the mean depth of a random tree on ``count`` examples."""
    previous = np.maximum(count - 1, 1)
    return np.where(count > 2, 2 * (np.log(previous) + np.euler_gamma - previous / (previous + 1)), count == 2)


def _compute_isolation_score(normalizer: float, offset: float, depths: Tensor) -> Tensor:
    return -torch.exp2(-depths[:, 0] / normalizer) - offset


def _compute_inlier_logits(compute_decision: Callable[[Tensor], Tensor], depths: Tensor) -> Tensor:
    decision = compute_decision(depths)
    return torch.stack([decision, -decision], 1) / 2


def _translate_xgboost(estimator: Any, sample: Tensor) -> Translation:
    missing_value = np.nan if estimator.missing is None else estimator.missing
    return read_xgboost(estimator.get_booster(), sample, missing_value)


def _translate_booster(estimator: Any, sample: Tensor) -> Translation:
    booster = estimator.booster
    return read_lightgbm(booster, sample) if estimator.is_lightgbm else read_xgboost(booster, sample, np.nan)


_TRANSLATORS: dict[str, Callable[[Any, Tensor], Translation | None]] = {
    "sklearn.BaseDecisionTree": _translate_average,
    "sklearn.BaseForest": _translate_average,
    "sklearn.BaseBagging": _translate_average,
    "sklearn.IsolationForest": _translate_isolation_forest,
    "sklearn.BaseGradientBoosting": _translate_gradient_boosting,
    "sklearn.BaseHistGradientBoosting": _translate_histogram_boosting,
    "sklearn.BaseWeightBoosting": _translate_adaboost,
    "xgboost.XGBModel": _translate_xgboost,
    "lightgbm.LGBMModel": lambda estimator, sample: read_lightgbm(estimator.booster_, sample),
    "shaketable.BoosterEstimator": _translate_booster,
}
"""By the library and name of a base class, so that no library is imported to test for it."""
