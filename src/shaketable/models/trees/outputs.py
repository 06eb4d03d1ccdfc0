"""The outputs of a boosted model's methods, as functions of the sums of its trees."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

Outputs = dict[str, Callable[[Tensor], Tensor]]
"""By the name of the method."""
Link = Literal["identity", "log", "logit", "one-against-rest"]


def list_boosting_outputs(link: Link, factor: float = 1.0) -> Outputs:
    """``factor`` multiplies a classifier's sums before its softmax or sigmoid."""
    if link in ("identity", "log"):
        return {"predict": squeeze_column if link == "identity" else _exponentiate_sums}
    outputs: Outputs = {"decision_function": squeeze_column, "logits": _compute_logits}
    if link == "one-against-rest":
        return outputs | {"predict_proba": partial(_compute_sigmoid, factor)}
    # XGBoost's regressors may have a logistic objective, and then predict a probability.
    return outputs | {"predict_proba": partial(_compute_softmax, factor), "predict": partial(_compute_sigmoid, factor)}


def squeeze_column(sums: Tensor) -> Tensor:
    return sums.squeeze(1)


def _exponentiate_sums(sums: Tensor) -> Tensor:
    return sums.squeeze(1).exp()


def _compute_logits(sums: Tensor) -> Tensor:
    return torch.cat([-sums, sums], 1) / 2 if sums.shape[1] == 1 else sums


def _compute_softmax(factor: float, sums: Tensor) -> Tensor:
    return (factor * _compute_logits(sums)).softmax(1)


def _compute_sigmoid(factor: float, sums: Tensor) -> Tensor:
    return (factor * sums.squeeze(1)).sigmoid()
