"""Reads the trees of XGBoost's and LightGBM's native boosters, up to the best iteration if training stopped early."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.translation import TranslationError
from shaketable.models.trees.ensemble import Tree, TreeEnsemble
from shaketable.models.trees.files import drop_late_iterations
from shaketable.models.trees.outputs import Link, Outputs, list_boosting_outputs

XGBOOST_LINKS: dict[str, Link] = {
    **dict.fromkeys(["binary:logistic", "reg:logistic", "binary:logitraw", "multi:softprob", "multi:softmax"], "logit"),
    **dict.fromkeys(["count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"], "log"),
    **dict.fromkeys(["reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror"], "identity"),
    **dict.fromkeys(["reg:absoluteerror", "reg:quantileerror"], "identity"),
}
LIGHTGBM_LINKS: dict[str, Link] = {
    **dict.fromkeys(["binary", "multiclass", "cross_entropy"], "logit"),
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "log"),
    **dict.fromkeys(["regression", "regression_l1", "huber", "fair", "quantile", "mape"], "identity"),
    "multiclassova": "one-against-rest",
}


def read_xgboost(booster: Any, sample: Tensor, missing_value: float) -> tuple[TreeEnsemble, Outputs]:
    import xgboost

    booster = drop_late_iterations(booster)
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective, model = learner["objective"]["name"], learner["gradient_booster"]
    if model["name"] == "gblinear":
        raise TranslationError("its booster is gblinear, which has no trees")
    if objective not in XGBOOST_LINKS:
        raise TranslationError(f"its objective is {objective}")
    tree_model = model.get("gbtree", model)["model"]
    weights = model.get("weight_drop") or tree_model.get("weight_drop") or [1.0] * len(tree_model["trees"])

    # The stored intercept is before or after the link, depending on objective and version, so it is measured.
    zeros = np.zeros((1, booster.num_features()), np.float32)
    matrix = xgboost.DMatrix(zeros, missing=missing_value)
    margin = booster.predict(matrix, output_margin=True, validate_features=False).reshape(-1)
    trees = []
    for nodes, index, weight in zip(tree_model["trees"], tree_model["tree_info"], weights, strict=True):
        if any(nodes["split_type"]):
            raise TranslationError("it has categorical splits")
        left, right = np.array(nodes["left_children"]), np.array(nodes["right_children"])
        condition = np.array(nodes["split_conditions"], np.float32)  # the threshold of a split, or the value of a leaf
        if "leaf_weights" in nodes:  # a leaf of a multi-output tree stores its row index in place of a right child
            value = np.reshape(nodes["leaf_weights"], (-1, len(margin)))[np.where(left < 0, right, 0)]
        else:
            value = condition[:, None] * (np.arange(len(margin)) == index)
        threshold = np.nextafter(condition, np.float32(-np.inf))  # XGBoost's comparison is strict
        feature, goes_left = np.array(nodes["split_indices"]), np.array(nodes["default_left"])
        trees.append(Tree(left, right, feature, threshold, goes_left, weight * value, float(np.float32(missing_value))))
    ensemble = TreeEnsemble(trees, sample, np.zeros(len(margin)), torch.float32)
    ensemble.offset += torch.from_numpy(margin) - ensemble(torch.from_numpy(zeros).double())[0]
    is_multi_label = objective == "binary:logistic" and len(margin) > 1
    return ensemble, list_boosting_outputs("one-against-rest" if is_multi_label else XGBOOST_LINKS[objective])


def read_lightgbm(booster: Any, sample: Tensor) -> tuple[TreeEnsemble, Outputs]:
    blocks = booster.model_to_string().partition("end of trees")[0].split("\nTree=")
    header, *blocks = [dict(line.partition("=")[::2] for line in block.splitlines()) for block in blocks]
    objective, *options = header.get("objective", "custom").split()
    if objective not in LIGHTGBM_LINKS or "sqrt" in options:
        raise TranslationError(f"its objective is {' '.join([objective, *options])}")
    output_count = int(header["num_tree_per_iteration"])
    weight = output_count / len(blocks) if "average_output" in header else 1.0
    trees = [
        _read_lightgbm_tree(block, weight).assign_output(index % output_count, output_count)
        for index, block in enumerate(blocks)
    ]
    factor = next((float(option.partition(":")[2]) for option in options if option.startswith("sigmoid:")), 1.0)
    return TreeEnsemble(trees, sample), list_boosting_outputs(LIGHTGBM_LINKS[objective], factor)


def _read_lightgbm_tree(block: dict[str, str], weight: float) -> Tree:
    """The format lists splits and leaves separately, and refers to leaf i as ~i. Here the leaves follow the splits."""
    if block["num_cat"] != "0":
        raise TranslationError("it has categorical splits")
    if block.get("is_linear", "0") != "0":
        raise TranslationError("its leaves are linear models")
    leaves = weight * np.array(block["leaf_value"].split(), float)
    split_count = len(leaves) - 1

    def read_splits(name: str, dtype: type) -> Any:
        return np.pad(np.array(block[name].split()[:split_count], dtype), (0, len(leaves)))

    children = np.stack([read_splits("left_child", int), read_splits("right_child", int)])
    children = np.where(children < 0, split_count + ~children, children)
    children[:, split_count:] = -1
    threshold, flags = read_splits("threshold", float), read_splits("decision_type", int)
    missing_type = flags >> 2 & 3  # 0: NaN is read as zero, 1: zero and NaN are missing, 2: NaN is missing
    goes_left = np.where(missing_type == 0, threshold >= 0, flags & 2 > 0)
    value, missing_value = np.pad(leaves, (split_count, 0))[:, None], np.where(missing_type == 1, 0, np.nan)
    return Tree(children[0], children[1], read_splits("split_feature", int), threshold, goes_left, value, missing_value)
