"""Rewrites skl2onnx's isolation forest as one tree ensemble, which has a relaxation.

Each of its trees outputs a leaf's id, which has no useful gradient, and further nodes compute a path length from it.
"""

from collections import defaultdict
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from shaketable.models.onnx.translation import find_required_nodes
from shaketable.models.translation import TranslationError


def merge_isolation_trees(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy whose leaves hold the path lengths, or ``model`` if it is no isolation forest."""
    nodes, constants = list(model.graph.node), {tensor.name: tensor for tensor in model.graph.initializer}
    trees = [node for node in nodes if node.op_type == "TreeEnsembleRegressor"]
    sums = [index for index, node in enumerate(nodes) if node.op_type == "Sum" and len(node.input) == len(trees)]
    gathers = {node.output[0]: node for node in nodes if node.op_type == "Gather" and node.input[1] in constants}
    if len(sums) != 1 or not any(node.op_type == "LabelEncoder" for node in nodes):
        return model
    sources = {gathers[tree.input[0]].input[0] if tree.input[0] in gathers else "" for tree in trees}
    if len(sources) != 1 or "" in sources:
        return model
    attributes = [{item.name: helper.get_attribute_value(item) for item in tree.attribute} for tree in trees]
    leaf_ids = {tree.output[0]: item["target_weights"] for tree, item in zip(trees, attributes, strict=True)}
    try:
        path_lengths = _compute_path_lengths(model, leaf_ids, list(nodes[sums[0]].input))
    except Exception as error:
        raise TranslationError(f"the terms of its sum of trees depend on more than the leaves ({error})") from error
    merged: dict[str, list[Any]] = defaultdict(list)
    for index, (tree, item) in enumerate(zip(trees, attributes, strict=True)):
        columns = onnx.numpy_helper.to_array(constants[gathers[tree.input[0]].input[1]])
        item["nodes_featureids"] = columns[item["nodes_featureids"]].tolist()
        item["target_weights"] = path_lengths[index].ravel().tolist()
        for name, values in item.items():
            if name.startswith(("nodes_", "target_")):
                merged[name] += [index] * len(values) if name.endswith("treeids") else values
    ensemble = helper.make_node("TreeEnsembleRegressor", list(sources), nodes[sums[0]].output, domain="ai.onnx.ml")
    ensemble.attribute.extend(helper.make_attribute(*item) for item in (*merged.items(), ("n_targets", 1)))
    copy = deepcopy(model)
    copy.graph.node[sums[0]].CopyFrom(ensemble)
    return copy


def _compute_path_lengths(model: onnx.ModelProto, leaf_ids: dict[str, list[float]], outputs: list[str]) -> list[Any]:
    """Run the nodes between the trees and ``outputs`` on every leaf's id."""
    remainder = onnx.GraphProto(node=[node for node in model.graph.node if node.output[0] not in leaf_ids])
    graph = helper.make_graph(
        find_required_nodes(remainder, outputs),
        "path lengths",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, 1]) for name in leaf_ids],
        list(map(helper.make_empty_tensor_value_info, outputs)),
        model.graph.initializer,
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import
    ).SerializeToString()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return list(session.run(outputs, {name: np.array(ids, np.float32)[:, None] for name, ids in leaf_ids.items()}))
