"""Scalers, imputers, feature expansions, projections and selectors."""

from typing import Any

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.models.estimators.kernels import compute_distances, compute_kernel
from shaketable.models.estimators.layers import (
    Affine,
    Branches,
    Formula,
    RelaxableFormula,
    Rescale,
    Select,
    clip_values,
    compute_spread,
    compute_step,
    convert_to_tensor,
    find_missing,
    impute_values,
    interpolate_knots,
    normalize_rows,
)
from shaketable.models.estimators.steps import Builder, BuilderTable, Step
from shaketable.models.translation import RELAXATION_WIDTH

PROBE_CHUNK_SIZE = 512
QUANTILE_BOUND = 1e-7
"""QuantileTransformer clips probabilities to this distance from 0 and 1 before it maps them to a normal variable."""


def identify_affine_map(step: Step) -> nn.Module:
    """Return the matrix and offset of a method that is known to be affine, from its response to each basis vector."""
    scale = step.sample.abs().amax(0).numpy()
    scale, feature_count = np.where(scale > 0, scale, 1), len(scale)
    bias = convert_to_tensor(step.run_original(np.zeros((1, feature_count)))).flatten()
    responses = []
    for start in range(0, feature_count, PROBE_CHUNK_SIZE):
        basis = np.eye(min(PROBE_CHUNK_SIZE, feature_count - start), feature_count, start) * scale
        responses.append(convert_to_tensor(step.run_original(basis)).reshape(len(basis), -1))
    return Affine((torch.cat(responses) - bias).T.numpy() / scale, bias.numpy())


def build_scaler(step: Step) -> nn.Module:
    scaler = step.estimator
    center = scaler.mean_ if getattr(scaler, "with_mean", False) else getattr(scaler, "center_", None)
    offset, scale = 0 if center is None else center, 1 if scaler.scale_ is None else scaler.scale_
    bounds = getattr(scaler, "feature_range", (-1, 1))
    if hasattr(scaler, "min_"):
        offset, scale = -scaler.min_ / scale, 1 / scale
    if step.method == "inverse_transform":
        return Rescale(-offset / scale, scale)
    if not getattr(scaler, "clip", False):
        return Rescale(offset, 1 / scale)
    return nn.Sequential(Rescale(offset, 1 / scale), RelaxableFormula(clip_values, low=bounds[0], high=bounds[1]))


def build_power_transformer(step: Step) -> nn.Module:
    transformer = step.estimator
    function = _apply_box_cox if transformer.method == "box-cox" else _apply_yeo_johnson
    power = Formula(function, exponents=transformer.lambdas_)
    if not transformer.standardize:
        return power
    return nn.Sequential(power, Rescale(transformer._scaler.mean_, 1 / transformer._scaler.scale_))


def _apply_box_cox(x: Tensor, exponents: Tensor) -> Tensor:
    return _raise_logarithm(x.log(), exponents)


def _apply_yeo_johnson(x: Tensor, exponents: Tensor) -> Tensor:
    sign = torch.where(x >= 0, 1, -1)
    return sign * _raise_logarithm((sign * x).log1p(), exponents.where(x >= 0, 2 - exponents))


def _raise_logarithm(logarithm: Tensor, exponents: Tensor) -> Tensor:
    exponents = exponents.where(exponents != 0, 1e-30)  # the limit at 0 is the logarithm
    return (exponents * logarithm).expm1() / exponents


def build_quantile_transformer(step: Step) -> nn.Module:
    knots = convert_to_tensor(step.estimator.quantiles_.T)
    return RelaxableFormula(
        _map_quantiles,
        knots=knots,
        levels=np.tile(step.estimator.references_, (len(knots), 1)),
        spread=compute_spread(knots.T),
        is_normal=step.estimator.output_distribution == "normal",
    )


def _map_quantiles(x: Tensor, knots: Tensor, levels: Tensor, spread: Tensor, is_normal: bool) -> Tensor:
    ranks, tolerance = interpolate_knots(x, knots, levels, spread), QUANTILE_BOUND * is_normal
    if not RELAXATION_WIDTH.get():
        ranks = ranks.masked_fill(x + tolerance >= knots[:, -1], 1).masked_fill(x - tolerance <= knots[:, 0], 0)
    return torch.special.ndtri(ranks.clamp(tolerance, 1 - tolerance)) if is_normal else ranks


def build_imputer(step: Step) -> nn.Module:
    """Translate any imputer. Those that predict a missing value are exact only for rows without one."""
    imputer = step.estimator
    missing_value = float(imputer.missing_values) if isinstance(imputer.missing_values, int | float) else np.nan
    simple_imputer = getattr(imputer, "initial_imputer_", imputer)
    if hasattr(simple_imputer, "statistics_"):
        fill_values = convert_to_tensor(simple_imputer.statistics_)
    else:
        fill_values = convert_to_tensor(np.where(imputer._mask_fit_X, np.nan, imputer._fit_X)).nanmean(0)
    filled = nn.Sequential(
        Formula(impute_values, fill_values=fill_values.nan_to_num(), missing_value=missing_value),
        Select(np.flatnonzero(~fill_values.isnan().numpy() | imputer.keep_empty_features)),
    )
    if not imputer.add_indicator:
        return filled
    indicator = nn.Sequential(Select(imputer.indicator_.features_), Formula(find_missing, missing_value=missing_value))
    return Branches([filled, indicator])


def build_polynomial_features(step: Step) -> nn.Module:
    powers = step.estimator.powers_
    padded = np.column_stack([powers.sum(1).max() - powers.sum(1), powers])  # column 0 is the constant 1
    factors = np.stack([np.repeat(np.arange(len(row)), row) for row in padded], 1)
    return Formula(_multiply_columns, factors=factors)


def _multiply_columns(x: Tensor, factors: Tensor) -> Tensor:
    return F.pad(x, (1, 0), value=1)[:, factors].prod(1)


def build_discretizer(step: Step) -> nn.Module:
    """Translate KBinsDiscretizer as a linear map of the step functions at its inner edges."""
    edges = [bin_edges[1:-1] for bin_edges in step.estimator.bin_edges_]
    columns = np.repeat(np.arange(len(edges)), [len(inner) for inner in edges])
    spread = compute_spread(step.sample)[columns.tolist()]
    steps = RelaxableFormula(_compare_thresholds, thresholds=np.concatenate(edges), spread=spread, is_inclusive=True)
    if step.estimator.encode == "ordinal":
        return nn.Sequential(Select(columns), steps, Affine(columns == np.arange(len(edges))[:, None]))
    weight = block_diag(*(np.diff(np.eye(len(inner) + 1), axis=1) for inner in edges))
    bias = np.concatenate([np.arange(len(inner) + 1) == 0 for inner in edges])
    return nn.Sequential(Select(columns), steps, Affine(weight, bias))


def _compare_thresholds(x: Tensor, thresholds: Tensor | float, spread: Tensor, is_inclusive: bool = False) -> Tensor:
    return compute_step(x - thresholds, spread, is_inclusive)


def build_one_hot_encoder(step: Step) -> nn.Module:
    categories = [np.asarray(values, float) for values in step.estimator.categories_]
    columns = np.repeat(np.arange(len(categories)), [len(values) for values in categories])
    spread = compute_spread(step.sample)[columns.tolist()]
    indicators = RelaxableFormula(_match_categories, categories=np.concatenate(categories), spread=spread)
    return nn.Sequential(Select(columns), indicators)


def _match_categories(x: Tensor, categories: Tensor, spread: Tensor) -> Tensor:
    if width := RELAXATION_WIDTH.get():
        return 1 / (1 + ((x - categories) / (width * spread)).square())
    return (x == categories) + 0 * x


def build_kernel(estimator: Any, points: Any, gamma: float | None) -> nn.Module:
    """Return the kernel of ``estimator`` against ``points``, with the defaults of ``pairwise_kernels``."""
    if getattr(estimator, "kernel_params", None):
        raise NotImplementedError("kernel_params")
    return Formula(
        compute_kernel,
        points=convert_to_tensor(points),
        kernel=estimator.kernel,
        gamma=1 / points.shape[1] if gamma is None else float(gamma),
        coef0=1 if estimator.coef0 is None else estimator.coef0,
        degree=3 if estimator.degree is None else estimator.degree,
    )


def build_kernel_pca(step: Step) -> nn.Module:
    pca, centerer = step.estimator, step.estimator._centerer
    weight = (pca.eigenvectors_ / np.sqrt(np.where(pca.eigenvalues_ > 0, pca.eigenvalues_, np.inf))).T.astype(float)
    projection = Affine(weight - weight.mean(1, keepdims=True), weight @ (centerer.K_fit_all_ - centerer.K_fit_rows_))
    return nn.Sequential(build_kernel(pca, pca.X_fit_, pca.gamma_), projection)


def build_nystroem(step: Step) -> nn.Module:
    nystroem = step.estimator
    return nn.Sequential(build_kernel(nystroem, nystroem.components_, nystroem.gamma), Affine(nystroem.normalization_))


def build_fourier_features(step: Step) -> nn.Module:
    sampler = step.estimator
    phases = Affine(sampler.random_weights_.T, sampler.random_offset_)
    return nn.Sequential(phases, Formula(torch.cos), Rescale(0, (2 / sampler.n_components) ** 0.5))


AFFINE_TRANSFORMERS = (
    "_BasePCA",
    "_BaseSparsePCA",
    "_PLS",
    "BaseRandomProjection",
    "FactorAnalysis",
    "FastICA",
    "FeatureAgglomeration",
    "NeighborhoodComponentsAnalysis",
    "PLSSVD",
    "TruncatedSVD",
)
SCALERS = ("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler")
NORM_ORDERS = {"l1": 1, "l2": 2, "max": torch.inf}

_TRANSFORMS: dict[str, Builder] = {
    **dict.fromkeys(AFFINE_TRANSFORMERS, identify_affine_map),
    "Normalizer": lambda step: Formula(normalize_rows, order=NORM_ORDERS[step.estimator.norm]),
    "PowerTransformer": build_power_transformer,
    "QuantileTransformer": build_quantile_transformer,
    "_BaseImputer": build_imputer,
    "PolynomialFeatures": build_polynomial_features,
    "KBinsDiscretizer": build_discretizer,
    "Binarizer": lambda step: RelaxableFormula(
        _compare_thresholds, thresholds=step.estimator.threshold, spread=compute_spread(step.sample)
    ),
    "OneHotEncoder": build_one_hot_encoder,
    "KernelPCA": build_kernel_pca,
    "Nystroem": build_nystroem,
    "RBFSampler": build_fourier_features,
    "_BaseKMeans": lambda step: Formula(compute_distances, points=step.estimator.cluster_centers_),
    "SelectorMixin": lambda step: Select(step.estimator.get_support(indices=True)),
}
BUILDERS: BuilderTable = {name: {"transform": builder} for name, builder in _TRANSFORMS.items()} | {
    name: {"transform": build_scaler, "inverse_transform": build_scaler} for name in SCALERS
}
