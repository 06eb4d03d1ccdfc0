"""Nearest neighbours, which skl2onnx writes as a Scan over the training set, a TopK and a count of labels."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
import torch
from onnx.helper import make_node
from torch import Tensor

from shaketable.models.estimators.kernels import compute_distances
from shaketable.models.estimators.neighbors import compute_neighbor_logits

SCAN_METRICS = {("Sub", "ReduceSumSquare"): "sqeuclidean", ("Sub", "Abs", "ReduceSum"): "cityblock"}
"""By the operators in the body of a Scan."""
MAX_SPREAD_EXAMPLES = 256


def convert_distance_scan(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return nodes that compute all distances at once, where the Scan ``node`` takes one training example a step."""
    body = next(attribute.g for attribute in node.attribute if attribute.name == "body")
    operators = tuple(inner.op_type for inner in body.node if inner.op_type not in ("Identity", "Constant"))
    if operators not in SCAN_METRICS or len(node.input) != 2 or len(node.output) != 2:
        raise NotImplementedError("its body is no Euclidean or Manhattan distance")
    distances = f"{node.output[1]}/transposed"
    return [
        make_node("CDist", node.input, [distances], domain="com.microsoft", metric=SCAN_METRICS[operators]),
        make_node("Transpose", [distances], [node.output[1]]),
    ]


def expose_neighbor_logits(model: onnx.ModelProto, label: str) -> onnx.ModelProto | None:
    """If ``model`` is one nearest-neighbour classifier, return a copy in which ``label`` holds its logits."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    searches = [node for node in graph.node if node.op_type in ("Scan", "CDist")]
    selections = [node for node in graph.node if node.op_type == "TopK"]
    if len(searches) != 1 or len(selections) != 1 or searches[0].input[1] not in constants:
        return None
    later_nodes = list(graph.node)[list(graph.node).index(selections[0]) :]
    tables = [node.input[0] for node in later_nodes if node.op_type == "ArrayFeatureExtractor"]
    if len(tables) != 2 or tables[0] not in constants:  # the training labels, then the class names
        return None
    points = torch.tensor(onnx.numpy_helper.to_array(constants[searches[0].input[1]]), dtype=torch.float64)
    count = int(np.ravel(onnx.numpy_helper.to_array(constants[selections[0].input[1]]))[0])
    distances = compute_distances(points[:: 1 + len(points) // MAX_SPREAD_EXAMPLES], points)
    radius = float(distances.kthvalue(min(count + 1, len(points))).values.median())
    options: dict[str, Any] = {"count": count, "spread": radius / 4 or 1.0}
    # Weights are 1 / max(factor * distance, epsilon), so they are uniform if skl2onnx wrote a negative factor.
    scalings = [node.input[1] for node in later_nodes if node.op_type == "Mul" and node.input[1] in constants]
    is_negated = any((onnx.numpy_helper.to_array(constants[name]) < 0).all() for name in scalings)
    options["is_weighted"] = int(not is_negated and any(node.op_type == "Reciprocal" for node in later_nodes))
    copy = deepcopy(model)
    inputs = [selections[0].input[0], tables[0]]
    copy.graph.node.append(make_node("NeighborLogits", inputs, [label], None, None, "shaketable", **options))
    return copy


def run_neighbor_logits(distances: Tensor, labels: Tensor, *, count: int, spread: float, is_weighted: int) -> Tensor:
    labels = labels.flatten()[: distances.shape[1]]  # skl2onnx appends a sentinel
    memberships = (labels[:, None] == labels.unique()).double()
    return compute_neighbor_logits(distances.double(), memberships, count, spread, bool(is_weighted)).float()


OPERATORS: dict[str, Callable[..., Any]] = {"shaketable.NeighborLogits": run_neighbor_logits}
