"""Estimators that keep their training set: nearest neighbours, local outlier factors and kernel density estimates."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.models.estimators.kernels import compute_distances
from shaketable.models.estimators.layers import (
    Affine,
    Formula,
    RelaxableFormula,
    Rescale,
    align_logits,
    convert_to_tensor,
    normalize_rows,
)
from shaketable.models.estimators.steps import BuilderTable, Step
from shaketable.models.translation import RELAXATION_WIDTH


def _build_distances(step: Step) -> tuple[nn.Module, dict[str, Any]]:
    """Return the distances to the training set, and the arguments of ``_weigh_neighbors``."""
    model = step.estimator
    weighting = getattr(model, "weights", None) or "uniform"
    options = {name: value for name, value in model.effective_metric_params_.items() if value is not None}
    if callable(weighting) or options.keys() - {"p"}:
        raise NotImplementedError("callable weights or metric_params")
    points = convert_to_tensor(model._fit_X)
    distances = Formula(compute_distances, points=points, metric=model.effective_metric_, **options)
    count = getattr(model, "n_neighbors_", model.n_neighbors)
    # The scale of the relaxation is the typical distance to a neighbour, which is far below that between classes.
    radius = distances(step.sample).kthvalue(min(count + 1, len(points))).values.median()
    return distances, {"count": count, "spread": float(radius) / 4 or 1.0, "is_weighted": weighting == "distance"}


def _weigh_neighbors(distances: Tensor, count: int, spread: float, is_weighted: bool) -> Tensor:
    """Return the weight of each training example. The relaxation is a sigmoid at the edge of the neighbourhood."""
    nearest = distances.topk(min(count + 1, distances.shape[1]), largest=False)
    if width := RELAXATION_WIDTH.get():
        weights = torch.sigmoid((nearest.values[:, count - 1 :].mean(1, keepdim=True) - distances) / (width * spread))
    else:
        weights = (0 * distances).scatter(1, nearest.indices[:, :count], 1.0)
    return normalize_rows(weights / distances.clamp(min=1e-18) if is_weighted else weights)


def compute_neighbor_logits(distances: Tensor, labels: Tensor, count: int, spread: float, is_weighted: bool) -> Tensor:
    """Return minus the radius at which each class has a majority of ``count`` neighbours.

    For two classes, uniform weights and an odd ``count``, the smaller radius wins the vote. Otherwise the winner is
    raised to the top. The relaxation averages the distances that are close to the radius.
    """
    width, radii = RELAXATION_WIDTH.get(), []
    for is_member in labels.T > 0:
        members = distances[:, is_member]
        radius = members.topk(min((count + 1) // 2, members.shape[1]), largest=False).values[:, -1:]
        if width:
            radius = (members * (-(members - radius).abs() / (width * spread)).softmax(1)).sum(1, keepdim=True)
        radii.append(radius)
    logits = -torch.cat(radii, 1) / spread
    if width:
        return logits
    votes = _weigh_neighbors(distances.detach(), count, spread, is_weighted) @ labels
    return align_logits(logits, votes.round(decimals=12).argmax(1))  # rounding restores exact ties


def build_nearest_neighbors(step: Step) -> nn.Module:
    distances, options = _build_distances(step)
    targets = step.estimator._y
    if step.method != "predict":
        if targets.ndim > 1:
            raise NotImplementedError("several outputs")
        targets = F.one_hot(torch.tensor(targets).long()).double().numpy()
    if step.method == "logits":
        return nn.Sequential(distances, RelaxableFormula(compute_neighbor_logits, labels=targets, **options))
    return nn.Sequential(distances, RelaxableFormula(_weigh_neighbors, **options), Affine(targets.T))


def _compute_outlier_factor(distances: Tensor, core_distances: Tensor, densities: Tensor, **options: Any) -> Tensor:
    weights = _weigh_neighbors(distances, **options)
    reachability = distances.maximum(core_distances)
    if width := RELAXATION_WIDTH.get():  # below the core distance, the maximum has no gradient
        reachability = core_distances + F.softplus(distances - core_distances, 1 / (width * options["spread"]))
    return (weights @ densities) * ((weights * reachability).sum(1) + 1e-10)


def build_local_outlier_factor(step: Step) -> nn.Module:
    model = step.estimator
    distances, options = _build_distances(step)
    core_distances = model._distances_fit_X_[:, model.n_neighbors_ - 1]
    factor = RelaxableFormula(_compute_outlier_factor, core_distances=core_distances, densities=model._lrd, **options)
    return nn.Sequential(distances, factor, Rescale(-model.offset_ if step.method == "decision_function" else 0, -1))


def _sum_log_kernels(distances: Tensor, kernel: str, log_weights: Tensor | float) -> Tensor:
    if kernel not in ("gaussian", "exponential"):
        raise NotImplementedError(f"kernel={kernel!r}")
    return (log_weights - (distances.square() / 2 if kernel == "gaussian" else distances)).logsumexp(1)


def build_kernel_density(step: Step) -> nn.Module:
    model = step.estimator
    points, weights = np.array(model.tree_.data), model.tree_.sample_weight
    log_weights = 0.0 if weights is None else convert_to_tensor(weights).log()
    density = nn.Sequential(
        Formula(compute_distances, points=points, metric=model.metric, **(model.metric_params or {})),
        Rescale(0, 1 / model.bandwidth_),
        Formula(_sum_log_kernels, kernel=model.kernel, log_weights=log_weights),
    )
    log_normalizer = density(torch.from_numpy(points[:1])).item() - step.run_original(points[:1])[0]
    return density.append(Rescale(log_normalizer, 1))


BUILDERS: BuilderTable = {
    "KNeighborsClassifier": dict.fromkeys(("logits", "predict_proba"), build_nearest_neighbors),
    "KNeighborsRegressor": {"predict": build_nearest_neighbors},
    "LocalOutlierFactor": dict.fromkeys(("score_samples", "decision_function"), build_local_outlier_factor),
    "KernelDensity": {"score_samples": build_kernel_density},
}
