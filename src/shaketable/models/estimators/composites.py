"""Meta-estimators, which are assembled from the checked translations of their parts."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import logit
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.models.estimators.kernels import arrange_pairs, compute_pairwise_logits
from shaketable.models.estimators.layers import (
    Affine,
    Branches,
    Formula,
    RelaxableFormula,
    Rescale,
    Select,
    align_logits,
    clip_values,
    compute_binary_logits,
    compute_log_probabilities,
    compute_logistic_probabilities,
    compute_step,
    convert_to_tensor,
    interpolate_knots,
    normalize_probabilities,
)
from shaketable.models.estimators.steps import SCORE_METHODS, BuilderTable, Step, select_method
from shaketable.models.translation import RELAXATION_WIDTH

MIN_VOTE_WIDTH = 0.1
"""The relaxation width of the logits of a hard vote when ``RELAXATION_WIDTH`` is 0."""


class TransformerChain:
    """Consecutive pipeline steps whose intermediate values are not numeric arrays, such as lists of dictionaries."""

    def __init__(self, transformers: list[Any]) -> None:
        self.transformers = transformers

    def transform(self, data: Any) -> Any:
        for transformer in self.transformers:
            data = transformer.transform(data)
        return data


def _is_numeric(data: Any) -> bool:
    try:
        return not isinstance(data, tuple) and not np.iscomplexobj(data) and convert_to_tensor(data).ndim > 0
    except (TypeError, ValueError):
        return False


def build_pipeline(step: Step) -> nn.Module:
    # imbalanced-learn's samplers act only during fit.
    parts = [part for _, part in step.estimator.steps if part not in (None, "passthrough")]
    parts = [part for part in parts if not hasattr(part, "fit_resample")]
    modules, pending, data = [], [], step.data
    for part in parts[:-1]:
        pending.append(part)
        transformer = TransformerChain(pending) if pending[1:] else part
        output = replace(step, estimator=transformer, method="transform", data=data).run_original()
        if _is_numeric(output):
            modules.append(step.translate_part(transformer, "transform", data))
            pending, data = [], output
    if pending and step.method != "transform":
        raise NotImplementedError("the input of its last step is not numeric")
    for part in parts[-1:]:
        modules.append(step.translate_part(TransformerChain([*pending, part]) if pending else part, data=data))
    return nn.Sequential(*modules)


def _translate_columns(step: Step, estimator: Any, indices: Any, method: str | None = None) -> nn.Module:
    data = step.data.iloc[:, indices] if isinstance(step.data, pd.DataFrame) else step.data[:, indices]
    return nn.Sequential(Select(indices), step.translate_part(estimator, method, data))


def _join_features(step: Step, branches: dict[str, nn.Module]) -> nn.Module:
    weights = step.estimator.transformer_weights or {}
    return Branches(
        nn.Sequential(branch, Rescale(0, weights[name])) if name in weights else branch
        for name, branch in branches.items()
    )


def build_feature_union(step: Step) -> nn.Module:
    parts = {name: part for name, part in step.estimator.transformer_list if part != "drop"}
    branches = {
        name: nn.Identity() if part == "passthrough" else step.translate_part(part) for name, part in parts.items()
    }
    return _join_features(step, branches)


def build_column_transformer(step: Step) -> nn.Module:
    transformer, branches = step.estimator, {}
    if hasattr(transformer, "feature_names_in_") and not isinstance(step.data, pd.DataFrame):
        step = replace(step, data=pd.DataFrame(step.data, columns=transformer.feature_names_in_))
    for name, part, columns in transformer.transformers_:
        if part != "drop" and (indices := transformer._transformer_to_input_indices[name]):
            branches[name] = _translate_columns(step, part, indices[0] if np.isscalar(columns) else indices)
    return _join_features(step, branches)


def _average_members(outputs: Tensor, weights: Tensor) -> Tensor:
    return outputs.movedim(1, -1) @ (weights / weights.sum())


def _build_average(members: list[nn.Module], weights: Any = None) -> nn.Module:
    weights = np.ones(len(members)) if weights is None else np.array(weights, float)
    return nn.Sequential(Branches(members, is_stacked=True), Formula(_average_members, weights=weights))


def _compute_margins(logits: Tensor) -> Tensor:
    """Return each logit minus the largest of the others."""
    top = logits.topk(2, -1).values
    return logits - top[..., 1:].where(logits == top[..., :1], top[..., :1])


def _count_votes(logits: Tensor, weights: Tensor, spread: Tensor, as_logits: bool) -> Tensor:
    """Return the fraction of votes for each class, from (examples, members, classes) logits."""
    width = RELAXATION_WIDTH.get()
    votes = _average_members(F.one_hot(logits.argmax(2), logits.shape[2]) + 0 * logits, weights)
    if not width and not as_logits:
        return votes
    # Unlike a sigmoid, softsign keeps a gradient for the members that are far from their boundaries.
    margins = _compute_margins(logits) / ((width or MIN_VOTE_WIDTH) * spread)
    soft_votes = _average_members((1 + F.softsign(margins)) / 2, weights)
    return soft_votes if width else align_logits(soft_votes, votes.round(decimals=12).argmax(1))


def _build_vote(step: Step, members: list[nn.Module], weights: Any = None) -> nn.Module:
    logits = Branches(members, is_stacked=True)
    spread = step.measure_spread(nn.Sequential(logits, Formula(_compute_margins))).mean(1, keepdim=True)
    weights = np.ones(len(members)) if weights is None else np.array(weights, float)
    votes = RelaxableFormula(_count_votes, weights=weights, spread=spread, as_logits=step.method == "logits")
    return nn.Sequential(logits, votes)


def build_voting(step: Step) -> nn.Module:
    ensemble = step.estimator
    if step.method == "logits" and ensemble.voting == "soft":
        return build_probability_logits(step)
    members = [step.translate_part(member) for member in ensemble.estimators_]
    weights = ensemble._weights_not_none
    return _build_vote(step, members, weights) if step.method == "logits" else _build_average(members, weights)


def build_probability_logits(step: Step) -> nn.Module:
    """Return the log-probabilities of a classifier. They are computed in float64, where they underflow much later."""
    probabilities = step.translate_part(step.estimator, "predict_proba")
    return nn.Sequential(Formula(torch.clone), probabilities, Formula(compute_log_probabilities))


def build_bagging(step: Step) -> nn.Module:
    ensemble, members = step.estimator, []
    is_classification = step.method in ("predict_proba", "logits")
    is_vote = is_classification and not hasattr(ensemble.estimators_[0], "predict_proba")
    if step.method == "logits" and not is_vote:
        return build_probability_logits(step)
    step = replace(step, data=step.sample.numpy())
    for member, columns in zip(ensemble.estimators_, ensemble.estimators_features_, strict=True):
        module = _translate_columns(step, member, columns, "logits" if is_vote else step.method)
        if is_classification and len(member.classes_) < ensemble.n_classes_:  # its bootstrap sample lacked a class
            scatter = np.arange(ensemble.n_classes_)[:, None] == member.classes_
            module = nn.Sequential(module, Affine(scatter, -1e3 * is_vote * ~scatter.any(1)))
        members.append(module)
    return _build_vote(step, members) if is_vote else _build_average(members)


def build_stacking(step: Step) -> nn.Module:
    ensemble, branches = step.estimator, []
    methods = [method for method in ensemble.stack_method_ if method != "drop"]
    for member, method in zip(ensemble.estimators_, methods, strict=True):
        module = step.translate_part(member, method)
        is_binary = method == "predict_proba" and len(ensemble.classes_) == 2
        branches.append(nn.Sequential(module, Select([1])) if is_binary else module)
    features = Branches([*branches, nn.Identity()] if ensemble.passthrough else branches)
    final = step.translate_part(ensemble.final_estimator_, data=step.run_original(method="transform"))
    return nn.Sequential(features, final)


def _translate_binary_score(step: Step, member: Any, method: str | None = None) -> nn.Module:
    """Return a binary classifier's decision function, or else the probability of its second class."""
    method = method or select_method(member, "decision_function", "predict_proba")
    module = step.translate_part(member, method)
    return nn.Sequential(module, Select(1)) if method == "predict_proba" else module


def build_one_vs_rest(step: Step) -> nn.Module:
    members = step.estimator.estimators_
    if step.method == "logits" and len(members) == 1:
        return step.translate_part(members[0])
    method = None if step.method == "logits" else step.method
    scores = Branches(_translate_binary_score(step, member, method) for member in members)
    if step.method == "predict_proba" and not step.estimator.multilabel_:
        return nn.Sequential(scores, Formula(normalize_probabilities))
    if step.method == "logits" and not hasattr(members[0], "decision_function"):
        return nn.Sequential(Formula(torch.clone), scores, Formula(compute_log_probabilities))
    return scores


def _rank_pairwise_classifiers(outputs: Tensor, spread: Tensor, as_logits: bool) -> Tensor:
    """``outputs`` holds the margin of every pair's first class, and then every pair's confidence in its second."""
    margins, confidences = outputs.chunk(2, 1)
    wins = compute_step(margins, spread, is_inclusive=True)
    scores = arrange_pairs(wins, 1 - wins).sum(2) + F.softsign(arrange_pairs(-confidences, confidences).sum(2)) / 3
    if not as_logits:
        return scores[:, 1] if scores.shape[1] == 2 else scores
    logits = compute_pairwise_logits(margins, spread)
    return logits if RELAXATION_WIDTH.get() else align_logits(logits, scores.argmax(1))


def build_one_vs_one(step: Step) -> nn.Module:
    members = step.estimator.estimators_
    margins = Branches(nn.Sequential(step.translate_part(member, "logits"), Affine([1, -1])) for member in members)
    confidences = Branches(_translate_binary_score(step, member) for member in members)
    spread, as_logits = step.measure_spread(margins), step.method == "logits"
    ranking = RelaxableFormula(_rank_pairwise_classifiers, spread=spread, as_logits=as_logits)
    return nn.Sequential(Branches([margins, confidences]), ranking)


def _build_calibrated_member(step: Step, member: Any) -> nn.Module:
    calibrators, method = member.calibrators, select_method(member.estimator, "predict_proba", "decision_function")
    inputs = nn.Sequential(Branches([step.translate_part(member.estimator, method)]))
    if method == "predict_proba" and member.method != "isotonic":
        dtype = replace(step, estimator=member.estimator).run_original().dtype
        link = _compute_log_odds if member.method == "sigmoid" else _compute_clipped_logarithm
        inputs.append(RelaxableFormula(link, limit=-float(np.log(np.finfo(dtype).eps))))
    if member.method == "temperature":
        return nn.Sequential(inputs, Formula(_apply_temperature, beta=float(calibrators[0].beta_)))
    if method == "predict_proba" and len(member.classes) == 2:
        inputs.append(Select([1]))
    if member.method == "sigmoid":
        slopes, intercepts = np.array([[calibrator.a_, calibrator.b_] for calibrator in calibrators]).T
        return nn.Sequential(inputs, Affine(np.diag(-slopes), -intercepts), Formula(compute_logistic_probabilities))
    spread, curves = step.measure_spread(inputs), []
    for index, calibrator in enumerate(calibrators):
        knots, values = calibrator.X_thresholds_[None], calibrator.y_thresholds_[None]
        curve = RelaxableFormula(interpolate_knots, knots=knots, values=values, spread=spread[[index]])
        curves.append(nn.Sequential(Select([index]), curve))
    return nn.Sequential(inputs, Branches(curves), Formula(normalize_probabilities))


def _compute_log_odds(probabilities: Tensor, limit: float) -> Tensor:
    others = 1 - torch.eye(probabilities.shape[1], dtype=probabilities.dtype, device=probabilities.device)
    log_odds = compute_log_probabilities(probabilities) - compute_log_probabilities(probabilities @ others)
    return clip_values(log_odds, -limit, limit)


def _compute_clipped_logarithm(probabilities: Tensor, limit: float) -> Tensor:
    return clip_values(compute_log_probabilities(probabilities), -limit, 0)


def _apply_temperature(scores: Tensor, beta: float) -> Tensor:
    return (beta * compute_binary_logits(2 * scores if scores.shape[1] == 1 else scores)).softmax(1)


def build_calibrated_classifier(step: Step) -> nn.Module:
    return _build_average([_build_calibrated_member(step, member) for member in step.estimator.calibrated_classifiers_])


def build_threshold_classifier(step: Step) -> nn.Module:
    classifier = step.estimator
    inner = getattr(classifier, "estimator_", classifier.estimator)
    if step.method != "logits":
        return step.translate_part(inner)
    methods = ("predict_proba", "decision_function")
    method = select_method(inner, *(methods if classifier.response_method == "auto" else [classifier.response_method]))
    if hasattr(classifier, "best_threshold_"):
        threshold, positive_label = classifier.best_threshold_, classifier._curve_scorer._get_pos_label()
    else:
        threshold, positive_label = classifier.threshold, classifier.pos_label
    sign = -1 if positive_label is not None and positive_label == classifier.classes_[0] else 1
    if method == "predict_proba":
        score = nn.Sequential(build_probability_logits(replace(step, estimator=inner)), Affine([-sign, sign]))
        threshold = logit(np.clip(0.5 if threshold == "auto" else float(threshold), 1e-15, 1 - 1e-15))
    else:
        score = nn.Sequential(Branches([step.translate_part(inner, method)]), Rescale(0, sign))
        threshold = 0 if threshold == "auto" else threshold
    # A score that equals the threshold is positive, which is common for votes.
    return nn.Sequential(score, Rescale(threshold - 1e-9, [-sign / 2, sign / 2]))


def build_multi_output(step: Step) -> nn.Module:
    """Return a regressor's outputs, or the probability of the last class of each of a classifier's outputs."""
    members = [step.translate_part(member) for member in step.estimator.estimators_]
    if step.method == "predict":
        return Branches(members)
    last_classes = [len(member.classes_) - 1 for member in step.estimator.estimators_]
    return Branches(nn.Sequential(member, Select(last)) for member, last in zip(members, last_classes, strict=True))


def build_transformed_target(step: Step) -> nn.Module:
    model = step.estimator
    targets = replace(step, estimator=model.regressor_).run_original()
    inverse = step.translate_part(model.transformer_, "inverse_transform", targets.reshape(len(targets), -1))
    return nn.Sequential(Branches([step.translate_part(model.regressor_)]), inverse)


def build_feature_elimination(step: Step) -> nn.Module:
    selector = step.estimator
    return _translate_columns(replace(step, data=step.sample.numpy()), selector.estimator_, selector.get_support(True))


ALL_METHODS = (*SCORE_METHODS, "transform")

WRAPPERS: BuilderTable = {
    "Pipeline": dict.fromkeys(ALL_METHODS, build_pipeline),
    "BaseSearchCV": dict.fromkeys(ALL_METHODS, lambda step: step.translate_part(step.estimator.best_estimator_)),
    "FrozenEstimator": dict.fromkeys(ALL_METHODS, lambda step: step.translate_part(step.estimator.estimator)),
}
"""Estimators that only call their parts in sequence, and so need no check of their own."""

BUILDERS: BuilderTable = {
    "FeatureUnion": {"transform": build_feature_union},
    "ColumnTransformer": {"transform": build_column_transformer},
    "_BaseVoting": dict.fromkeys(("logits", "predict_proba", "predict"), build_voting),
    "_BaseStacking": dict.fromkeys(SCORE_METHODS, build_stacking),
    "BaggingClassifier": dict.fromkeys(SCORE_METHODS, build_bagging),
    "BaggingRegressor": {"predict": build_bagging},
    "OneVsRestClassifier": dict.fromkeys(SCORE_METHODS, build_one_vs_rest),
    "OneVsOneClassifier": dict.fromkeys(SCORE_METHODS, build_one_vs_one),
    "CalibratedClassifierCV": {"predict_proba": build_calibrated_classifier},
    "BaseThresholdClassifier": dict.fromkeys(SCORE_METHODS, build_threshold_classifier),
    "_MultiOutputEstimator": dict.fromkeys(("predict", "predict_proba"), build_multi_output),
    "TransformedTargetRegressor": {"predict": build_transformed_target},
    "RFE": dict.fromkeys(SCORE_METHODS, build_feature_elimination),
    "RANSACRegressor": {"predict": lambda step: step.translate_part(step.estimator.estimator_)},
}
