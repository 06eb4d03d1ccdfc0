"""Gives XGBoost's and LightGBM's own files and native boosters the interface of a scikit-learn estimator."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from io import SEEK_CUR, BytesIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from shaketable.errors import InputError, import_extra
from shaketable.models.trees.ensemble import Array

BOOSTER_SUFFIXES = (".json", ".ubj", ".txt", ".model")
CLASSIFIER_OBJECTIVES = ("binary", "multi", "cross_entropy")
"""The prefixes of both libraries' classification objectives."""
_UBJSON_SIZES = {"Z": 0, "T": 0, "F": 0, "i": 1, "U": 1, "C": 1, "I": 2, "l": 4, "d": 4, "L": 8, "D": 8}


class BoosterEstimator:
    """The model in ``content``, the bytes of a booster's file, as a classifier of class indices or as a regressor."""

    unsaved = ("booster", "objective")

    def __init__(self, content: bytes) -> None:
        self.content = content

    @property
    def is_lightgbm(self) -> bool:
        return self.content.startswith(b"tree")

    @cached_property
    def booster(self) -> Any:
        """The native booster, without the iterations after the best one."""
        if self.is_lightgbm:
            lightgbm = import_extra("lightgbm", "lightgbm")
            # With tree_sizes, LightGBM parses trees in threads, where an error aborts the process. CRLF makes it wrong.
            text = re.sub(r"(?m)^tree_sizes=.*\n", "", self.content.decode().replace("\r\n", "\n"))
            text = "".join(text.partition("end of trees\n")[:2])  # it crashes on damaged training parameters
            _check_lightgbm_trees(text)
            try:
                return lightgbm.Booster(model_str=text)
            except lightgbm.basic.LightGBMError as error:
                raise ValueError(error) from None  # as XGBoost's errors are
        if self.content.startswith(b"{L"):
            _skip_ubjson_value(BytesIO(self.content))
        booster = import_extra("xgboost", "xgboost").Booster(model_file=bytearray(self.content))
        return drop_late_iterations(_check_xgboost_trees(booster))

    @cached_property
    def objective(self) -> str:
        if self.is_lightgbm:
            return str(self.booster.dump_model(num_iteration=1).get("objective", "custom"))
        return str(json.loads(self.booster.save_config())["learner"]["objective"]["name"])

    @property
    def n_features_in_(self) -> int:
        return int(self.booster.num_feature() if self.is_lightgbm else self.booster.num_features())

    @property
    def classes_(self) -> Array:
        return np.arange(self.predict_proba(np.zeros((1, self.n_features_in_))).shape[1])

    @property
    def predict_proba(self) -> Callable[[Array], Array]:
        if not self.objective.startswith(CLASSIFIER_OBJECTIVES):
            raise AttributeError(f"the objective {self.objective} gives no probabilities")
        return self._predict_probabilities

    def __sklearn_tags__(self) -> SimpleNamespace:
        return SimpleNamespace(estimator_type="classifier" if hasattr(self, "predict_proba") else "regressor")

    def predict(self, x: Array) -> Array:
        if hasattr(self, "predict_proba"):
            return np.asarray(self.predict_proba(x).argmax(1))
        return self._run_booster(x, "value")

    def _predict_probabilities(self, x: Array) -> Array:
        # Two of XGBoost's objectives predict a label or a logit, so its probabilities are computed from the margins.
        scores = self._run_booster(x, "margin").astype(float)
        if self.is_lightgbm:
            return np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores
        if scores.ndim > 1 and self.objective.startswith("binary"):  # one output per label
            return np.asarray(np.exp(-np.logaddexp(0, -scores)))
        logits = np.column_stack([np.zeros_like(scores), scores]) if scores.ndim == 1 else scores
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True)))

    def _run_booster(self, x: Array, predict_type: str) -> Array:
        if self.is_lightgbm:
            return np.asarray(self.booster.predict(x))
        return np.asarray(self.booster.inplace_predict(x, predict_type=predict_type, validate_features=False))


def _skip_ubjson_value(stream: BytesIO) -> None:
    """Raise ``ValueError`` if a length in the next value exceeds the file. XGBoost's parser would read past its end."""

    def read_length(prefix: bytes) -> int:
        if stream.read(len(prefix)) != prefix or (length := int.from_bytes(stream.read(8))) > len(stream.getvalue()):
            raise ValueError(f"its UBJSON is invalid at byte {stream.tell()}")
        return length

    def skip_marker(marker: bytes) -> bool:
        position = stream.tell()
        if not (is_found := stream.read(1) == marker):
            stream.seek(position)
        return is_found

    marker = stream.read(1).decode("latin-1")
    if marker == "{":
        while not skip_marker(b"}"):
            stream.seek(read_length(b"L"), SEEK_CUR)
            _skip_ubjson_value(stream)
    elif marker == "[" and skip_marker(b"$"):
        element_size = _UBJSON_SIZES.get(stream.read(1).decode("latin-1"), 1)
        stream.seek(element_size * read_length(b"#L"), SEEK_CUR)
    elif marker == "[":
        for _ in range(read_length(b"#L")):
            _skip_ubjson_value(stream)
    elif marker == "S":
        stream.seek(read_length(b"L"), SEEK_CUR)
    elif marker in _UBJSON_SIZES:
        stream.seek(_UBJSON_SIZES[marker], SEEK_CUR)
    else:
        raise ValueError(f"its UBJSON is invalid at byte {stream.tell()}")


def _check_indices(tree_index: int, children: Array, node_count: int, features: Array, feature_count: int) -> None:
    """Both libraries trust a file's indices, and crash or loop on invalid ones. Node 0 is the root."""
    if len(set(children)) < len(children) or ((children <= 0) | (children >= node_count)).any():
        raise ValueError(f"tree {tree_index} has an invalid child index")
    if ((features < 0) | (features >= feature_count)).any():
        raise ValueError(f"tree {tree_index} has a feature index outside 0 to {feature_count - 1}")


def _check_lightgbm_trees(text: str) -> None:
    header, *trees = (dict(re.findall(r"(?m)^(\w+)=(.*)", part)) for part in text.split("\nTree="))
    for index, fields in enumerate(trees):
        names = "left_child", "right_child", "split_feature"
        left, right, features = (np.array(fields.get(name, "").split(), int) for name in names)
        if not len(left) == len(right) == len(features) == int(fields.get("num_leaves", 0)) - 1:
            raise ValueError(f"the splits of tree {index} do not match its num_leaves")
        children = np.concatenate([left, right])  # leaf i is ~i
        children = np.where(children < 0, len(left) + ~children, np.where(children < len(left), children, 0))
        _check_indices(index, children, 2 * len(left) + 1, features, int(header.get("max_feature_idx", -1)) + 1)


def _check_xgboost_trees(booster: Any) -> Any:
    model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    for index, nodes in enumerate(model.get("gbtree", model)["model"].get("trees", ())):
        left, right, features = (np.array(nodes[name]) for name in ("left_children", "right_children", "split_indices"))
        is_split = left != -1
        children = np.concatenate([left[is_split], right[is_split]])
        _check_indices(index, children, len(left), features[is_split], booster.num_features())
    return booster


def drop_late_iterations(booster: Any) -> Any:
    """Return an XGBoost booster without the trees after its best iteration, as its scikit-learn classes predict."""
    best_iteration = booster.attr("best_iteration")
    has_late_trees = best_iteration is not None and "gblinear" not in booster.save_config()
    return booster[: int(best_iteration) + 1] if has_late_trees else booster


def load_booster(path: str | Path) -> BoosterEstimator:
    """Return the estimator in a file of XGBoost's or LightGBM's ``save_model``. The content decides the library."""
    estimator = BoosterEstimator(content := Path(path).read_bytes())
    is_xgboost = content.lstrip().startswith(b"{") and b"learner" in content
    if not (b"end of trees" in content if estimator.is_lightgbm else is_xgboost):
        raise InputError(
            f"{path} is not a complete XGBoost model in JSON or UBJSON format, or a LightGBM model in text format. "
            "Write it with the booster's save_model, and not with dump_model or pickle."
        )
    try:
        estimator.predict(np.zeros((1, estimator.n_features_in_)))
    except InputError:
        raise
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as a booster: {str(error).splitlines()[0]}") from None
    return estimator


def convert_booster(model: Any) -> Any:
    """Return an estimator for a native ``Booster`` of either library, and any other ``model`` unchanged."""
    library = type(model).__module__.partition(".")[0] if type(model).__name__ == "Booster" else None
    if library == "xgboost":
        return BoosterEstimator(bytes(model.save_raw()))
    return BoosterEstimator(model.model_to_string().encode()) if library == "lightgbm" else model
