"""Linear models, Gaussian models, support vector machines and multi-layer perceptrons."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shaketable.models.estimators.kernels import (
    compute_distances,
    compute_pairwise_logits,
    count_pairwise_votes,
    couple_probabilities,
    expand_dual_coefficients,
)
from shaketable.models.estimators.layers import (
    Affine,
    Formula,
    RelaxableFormula,
    Rescale,
    compute_binary_logits,
    compute_log_probabilities,
    compute_logistic_probabilities,
    convert_to_tensor,
    normalize_probabilities,
)
from shaketable.models.estimators.steps import SCORE_METHODS, BuilderTable, Step
from shaketable.models.estimators.transformers import build_kernel, identify_affine_map
from shaketable.models.translation import RELAXATION_WIDTH

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "logistic": nn.Sigmoid,
    "exp": partial(Formula, torch.exp),
}


def build_linear_model(step: Step) -> nn.Module:
    return Affine(step.estimator.coef_, step.estimator.intercept_)


def build_linear_probabilities(step: Step) -> nn.Module:
    loss = getattr(step.estimator, "loss", None)
    if loss == "modified_huber":
        return nn.Sequential(build_linear_model(step), RelaxableFormula(_compute_huber_probabilities))
    return nn.Sequential(build_linear_model(step), Formula(compute_logistic_probabilities if loss else _apply_softmax))


def _apply_softmax(scores: Tensor) -> Tensor:
    return compute_binary_logits(scores).softmax(1)


def _compute_huber_probabilities(scores: Tensor) -> Tensor:
    if RELAXATION_WIDTH.get():
        return compute_logistic_probabilities(2 * scores)  # the same slope at 0
    return normalize_probabilities((scores.clamp(-1, 1) + 1) / 2)


def build_generalized_linear_model(step: Step) -> nn.Module:
    has_log_link = type(step.estimator._base_loss.link).__name__ == "LogLink"
    return nn.Sequential(build_linear_model(step), ACTIVATIONS["exp" if has_log_link else "identity"]())


def build_perceptron(step: Step) -> nn.Module:
    network, layers = step.estimator, []
    for weight, bias in zip(network.coefs_, network.intercepts_, strict=True):
        layers += [Affine(weight.T, bias), ACTIVATIONS[network.activation]()]
    is_multi_label = network.out_activation_ == "logistic" and network.n_outputs_ > 1
    if step.method == "predict" or is_multi_label:
        return nn.Sequential(*layers[:-1], ACTIVATIONS[network.out_activation_]())
    return _finish_classifier(step, nn.Sequential(*layers[:-1]), network.n_outputs_)


def _finish_classifier(step: Step, scores: nn.Module, score_count: int) -> nn.Module:
    """Return ``step.method`` of a classifier whose probabilities are the softmax of ``scores``."""
    if step.method == "predict_proba":
        return nn.Sequential(scores, Formula(_apply_softmax))
    if step.method == "logits" and score_count == 1:
        return nn.Sequential(scores, Affine([[-0.5], [0.5]]))
    if step.method == "decision_function" and score_count == 2:
        return nn.Sequential(scores, Affine([-1, 1]))
    return scores


def _compute_quadratic_forms(x: Tensor, means: Tensor, factors: Tensor, constants: Tensor) -> Tensor:
    """Return ``constants - |(x - mean) @ factor|² / 2`` for each component. A diagonal factor is given as a vector."""
    centered = x - means[:, None]
    whitened = centered * factors[:, None] if factors.ndim == 2 else centered @ factors
    return constants - whitened.square().sum(2).T / 2


def build_quadratic_discriminant(step: Step) -> nn.Module:
    model = step.estimator
    factors = np.stack([rotation * s**-0.5 for rotation, s in zip(model.rotations_, model.scalings_, strict=True)])
    constants = np.log(model.priors_) - np.log(model.scalings_).sum(1) / 2
    scores = Formula(_compute_quadratic_forms, means=model.means_, factors=factors, constants=constants)
    return _finish_classifier(step, scores, len(factors))


def build_naive_bayes(step: Step) -> nn.Module:
    model = step.estimator
    constants = np.log(model.class_prior_) - np.log(2 * np.pi * model.var_).sum(1) / 2
    scores = Formula(_compute_quadratic_forms, means=model.theta_, factors=model.var_**-0.5, constants=constants)
    return _finish_classifier(step, scores, len(constants))


def build_count_naive_bayes(step: Step) -> nn.Module:
    scores = identify_affine_map(replace(step, method="predict_joint_log_proba"))
    return _finish_classifier(step, scores, len(step.estimator.classes_))


def build_mixture(step: Step) -> nn.Module:
    mixture = step.estimator
    means, factors = mixture.means_, mixture.precisions_cholesky_
    if mixture.covariance_type == "tied":
        factors = np.tile(factors, (len(means), 1, 1))
    constants = np.diag(mixture._estimate_weighted_log_prob(means))  # each quadratic form is 0 at its own mean
    factors = factors[:, None] if mixture.covariance_type == "spherical" else factors
    scores = Formula(_compute_quadratic_forms, means=means, factors=factors, constants=constants)
    return nn.Sequential(scores, Formula(torch.logsumexp if step.method == "score_samples" else torch.softmax, dim=1))


def build_elliptic_envelope(step: Step) -> nn.Module:
    envelope = step.estimator
    eigenvalues, eigenvectors = np.linalg.eigh(envelope.get_precision().astype(float))
    return Formula(
        _compute_quadratic_forms,
        means=envelope.location_[None],
        factors=(eigenvectors * np.sqrt(2 * eigenvalues.clip(0)))[None],
        constants=-envelope.offset_ if step.method == "decision_function" else 0,
    )


def build_nearest_centroid(step: Step) -> nn.Module:
    model = step.estimator
    scale = 1 / np.where(model.within_class_std_dev_ != 0, model.within_class_std_dev_, 1)
    constants = 2 * np.log(model.class_prior_)
    if step.method == "logits" and np.allclose(model.class_prior_, 1 / len(constants)):
        scale = np.ones_like(scale)  # with uniform priors, predict does not standardise
    distances = Formula(compute_distances, points=model.centroids_ * scale, metric=model.metric)
    scores = nn.Sequential(Rescale(0, scale), distances, Formula(torch.square), Rescale(constants, -1))
    return _finish_classifier(step, scores, len(constants))


def _build_kernel_machine(machine: Any, weight: Any, bias: Any) -> nn.Module:
    if machine.kernel == "linear":
        return Affine(convert_to_tensor(weight) @ convert_to_tensor(machine.support_vectors_), bias)
    if callable(machine.kernel) or machine.kernel == "precomputed":
        raise NotImplementedError(f"kernel={machine.kernel!r}")
    return nn.Sequential(build_kernel(machine, machine.support_vectors_, machine._gamma), Affine(weight, bias))


def build_single_output_svm(step: Step) -> nn.Module:
    machine = step.estimator
    return _build_kernel_machine(
        machine, machine.dual_coef_, 0 if step.method == "score_samples" else machine.intercept_
    )


def build_one_class_logits(step: Step) -> nn.Module:
    """With an RBF kernel, use the logarithm of the score, which does not vanish far from the support vectors."""
    machine = step.estimator
    if machine.kernel != "rbf":
        return nn.Sequential(build_single_output_svm(step), Affine([[0.5], [-0.5]]))
    return nn.Sequential(
        Formula(compute_distances, points=convert_to_tensor(machine.support_vectors_), metric="sqeuclidean"),
        Rescale(compute_log_probabilities(convert_to_tensor(machine.dual_coef_)) / machine._gamma, -machine._gamma),
        Formula(torch.logsumexp, dim=1, keepdim=True),
        Rescale(np.log(machine.offset_), [0.5, -0.5]),
    )


def build_svm_classifier(step: Step) -> nn.Module:
    machine, class_count = step.estimator, len(step.estimator.classes_)
    weight = expand_dual_coefficients(convert_to_tensor(machine.dual_coef_), machine.n_support_.tolist())
    decisions = _build_kernel_machine(machine, weight, machine.intercept_)
    if step.method == "predict_proba":
        sign = -1 if class_count == 2 else 1  # scikit-learn negates libsvm's binary decision
        coupling = Formula(couple_probabilities, slopes=machine._probA, intercepts=machine._probB)
        return nn.Sequential(decisions, Rescale(0, sign), coupling)
    if class_count == 2:
        return _finish_classifier(step, decisions, 1)
    spread = step.measure_spread(decisions)
    if step.method == "logits":
        votes = RelaxableFormula(compute_pairwise_logits, spread=spread, break_ties=machine.break_ties)
    elif machine.decision_function_shape == "ovr":
        votes = RelaxableFormula(count_pairwise_votes, spread=spread, break_ties=True)
    else:
        return decisions
    return nn.Sequential(decisions, votes)


def build_kernel_ridge(step: Step) -> nn.Module:
    model = step.estimator
    return nn.Sequential(build_kernel(model, model.X_fit_, model.gamma), Affine(model.dual_coef_.T))


CLASSIFIER_METHODS = ("logits", "predict_proba", "decision_function")

BUILDERS: BuilderTable = {
    "LinearClassifierMixin": {"decision_function": build_linear_model, "predict_proba": build_linear_probabilities},
    "LinearDiscriminantAnalysis": {"transform": identify_affine_map},
    "LinearModel": {"predict": build_linear_model},
    "BaseSGDRegressor": {"predict": build_linear_model},
    "_GeneralizedLinearRegressor": {"predict": build_generalized_linear_model},
    "PLSRegression": {"predict": identify_affine_map},
    "SGDOneClassSVM": dict.fromkeys(("decision_function", "score_samples"), identify_affine_map),
    "BaseMultilayerPerceptron": dict.fromkeys(SCORE_METHODS, build_perceptron),
    "QuadraticDiscriminantAnalysis": dict.fromkeys(CLASSIFIER_METHODS, build_quadratic_discriminant),
    "GaussianNB": dict.fromkeys(CLASSIFIER_METHODS, build_naive_bayes),
    "MultinomialNB": dict.fromkeys(CLASSIFIER_METHODS, build_count_naive_bayes),
    "ComplementNB": dict.fromkeys(CLASSIFIER_METHODS, build_count_naive_bayes),
    "NearestCentroid": dict.fromkeys(CLASSIFIER_METHODS, build_nearest_centroid),
    "BaseMixture": dict.fromkeys(("score_samples", "predict_proba"), build_mixture),
    "EllipticEnvelope": dict.fromkeys(("score_samples", "decision_function"), build_elliptic_envelope),
    "BaseSVC": dict.fromkeys(CLASSIFIER_METHODS, build_svm_classifier),
    "BaseLibSVM": dict.fromkeys(("predict", "decision_function", "score_samples"), build_single_output_svm),
    "OneClassSVM": {"logits": build_one_class_logits},
    "KernelRidge": {"predict": build_kernel_ridge},
}
