"""Records the graph of ATen operators that a model executes, so that hooks and subclasses are included.

The trace of one call is valid for every input only if nothing but tensor operators read the input's values. Any other
read is therefore refused, and so are random draws and writes that persist after the call.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shaketable.core.torch_internals import DispatchMode, disable_function_modes, get_schema, tree_leaves, tree_map_only
from shaketable.core.torch_settings import set_cudnn_flags
from shaketable.models.adapter import LABEL_CHECK, Adapter

RESHAPE_OPS = {
    *("view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "_to_copy", "detach", "alias"),
    *("slice", "select", "expand", "cat"),
}
"""These preserve the order of the elements whenever they preserve the element count."""
SHAPE_ONLY_OPS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
VALUE_READERS = {
    *("numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "__repr__"),
    *("item", "__float__", "__int__", "__index__"),
    *("__reduce_ex__", "__deepcopy__", "apply_", "map_", "map2_", "tensor", "new_tensor", "as_tensor", "asarray"),
}
"""The functions that can read a tensor's values without going through torch's dispatcher."""


class UnsupportedModelError(Exception):
    """The model has no proof. The message is a clause that gives the cause."""


@dataclass(frozen=True, eq=False)
class Node:
    """A tensor that depends on the input, and the operator call that produced it."""

    op: str
    arguments: Mapping[str, Any]
    """By name. An argument that depends on the input is a ``Node``."""
    shape: torch.Size
    dtype: torch.dtype
    layer: str = ""
    function: Any = None
    output_index: int = 0

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def size(self) -> int:
        return self.shape.numel()

    @property
    def inputs(self) -> list["Node"]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Node)]

    def skip_reshapes(self) -> "Node":
        return self.inputs[0].skip_reshapes() if self.op == "reshape" else self

    def run_operator(self, get_input: Callable[["Node"], Tensor]) -> Tensor:
        """Return the operator's output in float64, with ``get_input(node)`` substituted for every input node."""
        arguments = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, self.arguments)
        arguments = tree_map_only(Node, lambda node: get_input(node).clone(), arguments)
        output: Tensor = tree_leaves(self.function(**arguments))[self.output_index]
        return output

    def make_error(self, feature: str | None = None) -> UnsupportedModelError:
        return UnsupportedModelError(f"{self.layer} uses {feature or self.op.strip('_')}, which has no bounds")


def trace_model(model: Adapter, x: Tensor) -> list[Node]:
    """Return the nodes from ``x[:1]`` to its scores, in execution order. Further examples check batch independence."""
    nodes = _record_nodes(model, x[:1].clone())
    batch_nodes = _record_nodes(model, x.clone()) if len(x) > 1 else nodes
    if {len(x) * node.size for node in nodes} != {node.size for node in batch_nodes}:
        raise UnsupportedModelError("the model does not process the examples of a batch independently")
    return nodes


def find_ancestors(output: Node, nodes: list[Node], stop_at: Node | None = None) -> list[Node]:
    """Return ``output`` and the nodes that it depends on, without following the inputs of ``stop_at``."""
    ancestors = {output}
    for node in reversed(nodes):
        if node in ancestors and node is not stop_at:
            ancestors.update(node.inputs)
    return [node for node in nodes if node in ancestors]


def _record_nodes(model: Adapter, x: Tensor) -> list[Node]:
    # An ONNX model runs in onnxruntime, unless its input requires gradients: then it runs its translation to torch.
    is_translated = any(getattr(layer, "score_graph", None) is not None for layer in model.modules())
    tracer = _Tracer(model, x := x.detach().requires_grad_(is_translated))
    token = LABEL_CHECK.set(tracer.check_label)
    try:
        with (
            set_cudnn_flags(enabled=False),  # cuDNN's operators have no lowering
            torch.set_grad_enabled(is_translated),
            _ValueReadDetector(tracer),
            tracer,
        ):
            scores, alarm = model(x)
    finally:
        LABEL_CHECK.reset(token)
    output = tracer.get_node(scores)
    if alarm is not None:
        raise UnsupportedModelError("the model has a detector, and bounds do not cover its alarms")
    if tracer.violations:
        raise UnsupportedModelError(tracer.violations[0])
    if output is None:
        raise UnsupportedModelError("the scores are not computed from the signal by torch")
    return find_ancestors(output, tracer.nodes)


class _Tracer(DispatchMode):
    """Identifies tensors by storage and view. Violations are recorded, since the model might catch an exception."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layer_names = {id(layer): name for name, layer in model.named_modules()}
        self.nodes: list[Node] = []
        self.violations: list[str] = []
        self.nodes_by_address: dict[int, dict[Hashable, Node]] = {}
        self.storages: list[Any] = []
        """References to the storage of every node, so that its address is not reused."""
        self._add_node(x, Node("input", {}, x.shape, x.dtype))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, parameters = func.overloadpacket.__name__.removesuffix("_"), get_schema(func).arguments
        operands = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | (kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags and operands.get("dropout_p") != 0:
            self.add_violation("draws random numbers")
        if op in SHAPE_ONLY_OPS or not any(map(self.get_node, _iter_tensors(operands))):
            return func(*args, **kwargs or {})

        arguments = {p.name: p.default_value for p in parameters if p.has_default_value()}
        arguments |= tree_map_only(Tensor, lambda t: self.get_node(t) or t.detach().to("cpu", copy=True), operands)
        mutated = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]
        if mutated not in ([], ["self"]) or (mutated and not isinstance(arguments["self"], Node)):
            self.add_violation("writes the signal into another tensor")
        source = next(_iter_tensors(operands))
        size, offset, is_contiguous = source.numel(), source.storage_offset(), source.is_contiguous()

        result = func(*args, **kwargs or {})
        outputs = tree_leaves(result)
        has_dynamic_shape = torch.Tag.dynamic_output_shape in func.tags and not (
            op == "index" and not any(isinstance(index, Node) for index in arguments["indices"])
        )
        if has_dynamic_shape or not all(isinstance(output, Tensor) for output in outputs):
            self.add_violation("has control flow or shapes that depend on the signal's values")
        for index, output in enumerate(outputs):
            if not isinstance(output, Tensor) or not output.numel():
                continue
            if mutated:
                self.nodes_by_address[_get_address(output)] = {}
            is_ordered = op == "as_strided" and is_contiguous and output.is_contiguous()
            is_reshape = op in RESHAPE_OPS or (is_ordered and output.storage_offset() == offset)
            name = "reshape" if is_reshape and output.numel() == size else op
            self._add_node(output, Node(name, arguments, output.shape, output.dtype, self._find_layer(), func, index))
        return result

    def get_node(self, tensor: Tensor) -> Node | None:
        """Return the node of ``tensor``, or None if it is a constant."""
        nodes_by_view = self.nodes_by_address.get(_get_address(tensor))
        if nodes_by_view is not None and _get_view_key(tensor) not in nodes_by_view:
            self.add_violation("reads a tensor that was modified through another view")
        return None if nodes_by_view is None else nodes_by_view.get(_get_view_key(tensor))

    def check_label(self, scores: Tensor, label: Tensor) -> None:
        """Refuse a label output unless it is the prediction of the scores, so that bounds on the scores cover it."""
        scores_node, label_node = self.get_node(scores), self.get_node(label)
        if scores_node is None or label_node is None or not _is_prediction(label_node, scores_node):
            self.violations.append(
                "the model's label output is not the argmax of its scores, and bounds do not cover it. "
                "If it compares a score with a threshold, give threshold"
            )

    def add_violation(self, description: str) -> None:
        self.violations.append(f"{self._find_layer()} {description}")

    def _add_node(self, tensor: Tensor, node: Node) -> None:
        self.nodes_by_address.setdefault(_get_address(tensor), {})[_get_view_key(tensor)] = node
        with disable_function_modes():
            self.storages.append(tensor.untyped_storage())
        self.nodes.append(node)

    def _find_layer(self) -> str:
        """Return a description of the innermost module on the call stack."""
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self.layer_names:
            frame = frame.f_back
        if frame is None:
            return "the model"
        layer = frame.f_locals["self"]
        path = self.layer_names[id(layer)].partition(".")[2]
        return f"the layer {path} ({type(layer).__name__})" if path else f"the model ({type(layer).__name__})"


class _ValueReadDetector(TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_reader = getattr(func, "__name__", "") in VALUE_READERS
        if is_reader and any(map(self.tracer.get_node, _iter_tensors((args, kwargs)))):
            self.tracer.add_violation("reads the signal's values outside torch")
        return func(*args, **kwargs or {})


def _is_prediction(label: Node, scores: Node) -> bool:
    """Return whether ``label`` is the argmax of ``scores``, or compares a single score with its neutral value."""
    label = label.skip_reshapes()
    operand = label["self"]
    if not isinstance(operand, Node):
        return False
    while operand.op == "reshape" and operand.dtype == scores.dtype:
        operand = operand.inputs[0]
    if operand.dtype != scores.dtype:  # a cast rounds the values, and can change the prediction
        return False
    if label.op == "argmax" or (label.op == "max" and label.output_index == 1):
        is_over_classes = label["self"].shape == scores.shape and label["dim"] in (1, -1) and len(scores.shape) == 2
        return is_over_classes and _strip_normalization(operand) is _strip_normalization(scores)
    if label.op in ("gt", "ge") and scores.size == label.size and isinstance(label["other"], int | float):
        is_neutral = label["other"] == (0.5 if operand.op == "sigmoid" else 0)
        return is_neutral and _strip_normalization(operand, "sigmoid") is _strip_normalization(scores, "sigmoid")
    return False


def _strip_normalization(node: Node, op: str = "_softmax") -> Node:
    """Return the input of a final sigmoid, or of a softmax or log-softmax over the classes."""
    node = node.skip_reshapes()
    is_monotonic = node.op == op == "sigmoid" or (
        node.op in (op, f"_log{op}") and node["dim"] in (1, -1) and len(node.shape) == 2
    )
    logits: Node = node["self"].skip_reshapes() if is_monotonic else node
    return logits


def _iter_tensors(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _get_address(tensor: Tensor) -> int:
    with disable_function_modes():
        return tensor.untyped_storage().data_ptr()


def _get_view_key(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
