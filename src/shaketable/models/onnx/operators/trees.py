"""The tree operators of ``ai.onnx.ml``, on the representation that all trees share.

Attributes that only describe training, such as hit rates, are accepted and have no effect.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.translation import call_translation
from shaketable.models.trees.ensemble import Array, Tree, TreeEnsemble

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT")
"""The comparisons with a threshold, in the order of their codes in ``TreeEnsemble``."""
POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
MAX_CACHED_ENSEMBLES = 16

_ensembles: dict[tuple[int, torch.device], tuple[Any, TreeEnsemble]] = {}
"""By the identity of a node's attribute list. The entry refers to that list, so that its id is not reused."""


def run_tree_ensemble_classifier(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = (), **attributes: Any
) -> tuple[Tensor, Tensor]:
    """Return labels and scores. A string label is returned as its index."""
    labels = classlabels_int64s or range(len(classlabels_strings))
    post_transform, offset = attributes.pop("post_transform", "NONE"), _pop_values(attributes, "base_values")
    is_binary = len(labels) == 2 and not np.ptp(attributes["class_ids"])
    scores = _run_ensemble(x, attributes, lambda: _read_node_lists("class", len(labels), **attributes))
    if not is_binary:
        scores = scores + scores.new_tensor(offset if len(offset) else 0)
        return torch.tensor(labels, device=x.device)[scores.argmax(1)], _transform_scores(scores, post_transform)
    # With weights for one class only, their sum is the second class's probability, or its logit if any is negative.
    score = scores.sum(1) + (float(offset[-1]) if len(offset) else 0)
    is_probability = post_transform == "NONE" and _pop_values(dict(attributes), "class_weights").min() >= 0
    scores = torch.stack([int(is_probability) - score, score], 1)
    return torch.tensor(labels, device=x.device)[scores.argmax(1)], _transform_scores(scores, post_transform)


def run_tree_ensemble_regressor(
    x: Tensor, *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **attributes: Any
) -> Tensor:
    offset = _pop_values(attributes, "base_values")
    sums = _run_ensemble(x, attributes, lambda: _read_node_lists("target", n_targets, **attributes), aggregate_function)
    return _transform_scores(sums + sums.new_tensor(offset if len(offset) else 0), post_transform)


def run_tree_ensemble(x: Tensor, *, aggregate_function: int = 1, post_transform: int = 0, **attributes: Any) -> Tensor:
    sums = _run_ensemble(x, attributes, lambda: _read_split_lists(**attributes), AGGREGATES[aggregate_function])
    return _transform_scores(sums, POST_TRANSFORMS[post_transform])


def _run_ensemble(
    x: Tensor, attributes: dict[str, Any], read_nodes: Callable[[], tuple[Tree, Array]], aggregate: str = "SUM"
) -> Tensor:
    if aggregate not in ("SUM", "AVERAGE"):
        raise NotImplementedError(f"aggregate_function is {aggregate}")
    if (key := (id(attributes["nodes_featureids"]), x.device)) not in _ensembles:
        if len(_ensembles) >= MAX_CACHED_ENSEMBLES:
            del _ensembles[next(iter(_ensembles))]
        with torch.inference_mode(False):
            nodes, roots = read_nodes()
            _ensembles[key] = attributes["nodes_featureids"], TreeEnsemble([nodes], roots=roots).to(x.device)
    ensemble = _ensembles[key][1]
    x = x.reshape(-1, x.shape[-1])
    sums: Tensor = call_translation(x if x.is_floating_point() else x.float(), ensemble, ensemble, True)
    return sums / len(ensemble.roots) if aggregate == "AVERAGE" else sums


def _read_node_lists(prefix: str, output_count: int, **attributes: Any) -> tuple[Tree, Array]:
    """Return the nodes and roots of the two older operators, which identify a node by a tree id and a node id."""
    tree_ids, node_ids = np.array(attributes.pop("nodes_treeids")), np.array(attributes.pop("nodes_nodeids"))
    order = (keys := (tree_ids << 32) + node_ids).argsort()

    def find_nodes(trees: Any, nodes: Any) -> Array:
        return np.asarray(order[np.searchsorted(keys, (np.array(trees) << 32) + nodes, sorter=order)])

    value = np.zeros((len(keys), output_count))
    leaves = find_nodes(attributes.pop(f"{prefix}_treeids"), attributes.pop(f"{prefix}_nodeids"))
    np.add.at(value, (leaves, attributes.pop(f"{prefix}_ids")), _pop_values(attributes, f"{prefix}_weights"))
    modes = np.array(attributes.pop("nodes_modes"))
    is_split = modes != "LEAF"
    children = [
        np.where(is_split, find_nodes(tree_ids, np.where(is_split, attributes.pop(name), node_ids)), -1)
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    ]
    codes = np.select([modes == mode for mode in (*MODES, "LEAF")], [*range(len(MODES)), 0], len(MODES))
    nodes = _create_nodes(children, codes, _pop_values(attributes, "nodes_values"), value, attributes)
    return nodes, np.setdiff1d(np.arange(len(keys)), children)


def _read_split_lists(*, n_targets: int, tree_roots: Sequence[int], **attributes: Any) -> tuple[Tree, Array]:
    """Return the nodes and roots of ``TreeEnsemble``, which lists leaves separately. Here they follow the splits."""
    threshold, codes = attributes.pop("nodes_splits").numpy(), attributes.pop("nodes_modes").numpy()
    weights = attributes.pop("leaf_weights").numpy()[:, None] * np.eye(n_targets)[attributes.pop("leaf_targetids")]
    children = [
        attributes.pop(f"nodes_{branch}nodeids") + len(codes) * np.array(attributes.pop(f"nodes_{branch}leafs"))
        for branch in ("true", "false")
    ]
    value = np.pad(weights, ((len(codes), 0), (0, 0)))
    return _create_nodes(children, codes, threshold, value, attributes), np.array(tree_roots)


def _create_nodes(
    children: list[Array], codes: Array, threshold: Array, value: Array, attributes: dict[str, Any]
) -> Tree:
    """Express every comparison as <=. ``children`` holds the true and false branches, and omits any trailing leaves."""
    if (codes >= len(MODES)).any():
        raise NotImplementedError("a split tests for equality or for membership of a set")
    tracks_true = np.array(attributes.pop("nodes_missing_value_tracks_true", None) or [0] * len(codes), bool)
    feature = np.array(attributes.pop("nodes_featureids"))
    if unknown := [name for name in attributes if not name.startswith("nodes_hitrates")]:
        raise NotImplementedError(f"it has the attribute {unknown[0]}")
    is_reversed, threshold = codes >= MODES.index("BRANCH_GTE"), threshold.astype(float)
    is_strict = np.isin(codes, [MODES.index("BRANCH_LT"), MODES.index("BRANCH_GTE")])
    threshold = np.where(is_strict, np.nextafter(threshold, -np.inf), threshold)
    columns = [*np.where(is_reversed, children[::-1], children), feature, threshold, tracks_true ^ is_reversed]
    padded = [np.pad(column, (0, len(value) - len(codes)), constant_values=-1) for column in columns]
    return Tree._make([*padded, value, np.nan])


def _pop_values(attributes: dict[str, Any], name: str) -> Array:
    """Remove and return an attribute that is either a list of floats or a tensor."""
    return np.asarray(attributes.pop(f"{name}_as_tensor", attributes.pop(name, ())))


def _transform_scores(scores: Tensor, post_transform: str) -> Tensor:
    match post_transform:
        case "NONE":
            return scores
        case "SOFTMAX":
            return scores.softmax(1)
        case "LOGISTIC":
            return scores.sigmoid()
        case "SOFTMAX_ZERO":
            return scores.masked_fill(scores == 0, -torch.inf).softmax(1).nan_to_num(0)
    raise NotImplementedError(f"post_transform is {post_transform}")


OPERATORS: dict[str, Callable[..., Any]] = {
    "TreeEnsembleClassifier": run_tree_ensemble_classifier,
    "TreeEnsembleRegressor": run_tree_ensemble_regressor,
    "TreeEnsemble": run_tree_ensemble,
}
