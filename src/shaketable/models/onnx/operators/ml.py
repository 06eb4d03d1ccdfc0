"""The operators of ``ai.onnx.ml`` other than trees, to which scikit-learn's estimators are converted."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.estimators.kernels import (
    compute_distances,
    compute_kernel,
    compute_pairwise_logits,
    couple_probabilities,
    expand_dual_coefficients,
)
from shaketable.models.estimators.layers import impute_values

Floats = Sequence[float]

POST_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "LOGISTIC": torch.sigmoid,
    "SOFTMAX": lambda scores: scores.softmax(-1),
}


def run_scaler(x: Tensor, *, offset: Floats, scale: Floats) -> Tensor:
    return ((x - x.new_tensor(offset)) * x.new_tensor(scale)).float()


def run_normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    if norm == "MAX":
        divisor = x.amax(-1, keepdim=True)
    else:
        divisor = torch.linalg.vector_norm(x, {"L1": 1, "L2": 2}[norm], -1, keepdim=True)
    return (x / divisor.where(divisor != 0, 1)).float()


def run_imputer(x: Tensor, *, imputed_value_floats: Floats, replaced_value_float: float = 0) -> Tensor:
    return impute_values(x, x.new_tensor(imputed_value_floats), replaced_value_float)


def run_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return (x if x.ndim > 1 else x[None]).index_select(-1, indices.flatten())


def run_feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    """Concatenate the inputs, each cut or padded with zeros to its declared width."""
    rows = [x.flatten(1) if x.ndim > 1 else x[None] for x in inputs]
    return torch.cat(
        [F.pad(x.float(), (0, size - x.shape[1])) for x, size in zip(rows, inputdimensions, strict=True)], 1
    )


def run_linear_regressor(
    x: Tensor, *, coefficients: Floats, intercepts: Floats | None = None, targets: int = 1, post_transform: str = "NONE"
) -> Tensor:
    weight = x.new_tensor(coefficients).reshape(-1, x.shape[-1])
    return POST_TRANSFORMS[post_transform](
        F.linear(x, weight, x.new_tensor(intercepts) if intercepts else None).float()
    )


def run_linear_classifier(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats | None = None,
    post_transform: str = "NONE",
    multi_class: int = 0,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> tuple[None, Tensor]:
    """Return no label, and the scores. The label is always read from onnxruntime."""
    return None, run_linear_regressor(
        x, coefficients=coefficients, intercepts=intercepts, post_transform=post_transform
    )


def _compute_kernel(x: Tensor, support_vectors: Floats, kernel_type: str, kernel_params: Floats) -> Tensor:
    points = torch.tensor(support_vectors, dtype=torch.float64, device=x.device).reshape(-1, x.shape[-1])
    return compute_kernel(x.double(), points, kernel_type.lower(), *kernel_params)


def run_svm_regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (0, 0, 0),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    features = _compute_kernel(x, support_vectors, kernel_type, kernel_params) if n_supports else x
    scores = run_linear_regressor(features, coefficients=coefficients, intercepts=rho, post_transform=post_transform)
    return 2 * (scores > 0).float() - 1 if one_class else scores


def _compute_svm_decisions(
    x: Tensor,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats,
    vectors_per_class: Sequence[int],
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (0, 0, 0),
) -> Tensor:
    """Return the decision value of each pair of classes, which is positive for the first class."""
    kernel = _compute_kernel(x, support_vectors, kernel_type, kernel_params)
    weight = expand_dual_coefficients(kernel.new_tensor(coefficients).reshape(-1, kernel.shape[1]), vectors_per_class)
    return F.linear(kernel, weight, kernel.new_tensor(rho))


def run_svm_classifier(
    x: Tensor,
    *,
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    **machine: Any,
) -> tuple[Tensor, Tensor]:
    """Return the label (a class index, if labels are strings), and the probabilities or pairwise decision values."""
    decisions = _compute_svm_decisions(x, **machine)
    indices = compute_pairwise_logits(decisions).argmax(1)
    if prob_a:
        scores = couple_probabilities(decisions, decisions.new_tensor(prob_a), decisions.new_tensor(prob_b))
    else:
        scores = torch.cat([-decisions, decisions], 1) if decisions.shape[1] == 1 else decisions
    labels = indices.new_tensor(classlabels_ints)[indices] if classlabels_ints else indices
    return labels, POST_TRANSFORMS[post_transform](scores.float())


def run_svm_logits(x: Tensor, **attributes: Any) -> Tensor:
    """Return class scores whose argmax is the label of an SVMClassifier with ``attributes``, as its scores' is not."""
    machine = {
        name: value for name, value in attributes.items() if not name.startswith(("prob", "post", "classlabels"))
    }
    return compute_pairwise_logits(_compute_svm_decisions(x, **machine)).float()


def expose_svm_logits(model: onnx.ModelProto, label: str) -> onnx.ModelProto | None:
    """If ``label`` is an SVMClassifier's, return a copy of ``model`` in which that name holds the SVM's logits."""
    producers = {name: node for node in model.graph.node for name in node.output}
    name = label
    while name in producers and producers[name].op_type in ("Cast", "Identity", "Reshape"):
        name = producers[name].input[0]
    if name not in producers or producers[name].op_type != "SVMClassifier":
        return None
    copy = deepcopy(model)
    node = copy.graph.node.add(op_type="SVMLogits", domain="shaketable", input=producers[name].input, output=[label])
    node.attribute.extend(producers[name].attribute)
    return copy


OPERATORS: dict[str, Callable[..., Any]] = {
    "Scaler": run_scaler,
    "Normalizer": run_normalizer,
    "Imputer": run_imputer,
    "Binarizer": lambda x, threshold=0.0: (x > threshold).to(x.dtype),
    "ArrayFeatureExtractor": run_feature_extractor,
    "FeatureVectorizer": run_feature_vectorizer,
    "LinearRegressor": run_linear_regressor,
    "LinearClassifier": run_linear_classifier,
    "SVMRegressor": run_svm_regressor,
    "SVMClassifier": run_svm_classifier,
    "shaketable.SVMLogits": run_svm_logits,
    "com.microsoft.CDist": lambda x, points, metric="sqeuclidean": compute_distances(x, points, metric),
    "ZipMap": lambda scores, classlabels_int64s=(), classlabels_strings=(): scores,
}
