"""Translates an ONNX graph to a list of torch calls, by running it once."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import torch
from onnx import numpy_helper
from onnx.compose import add_prefix_graph
from onnx.helper import get_attribute_value, make_node
from onnx.inliner import inline_local_functions
from torch import Tensor, nn

from shaketable.limits import MAX_LOOP_ITERATIONS
from shaketable.models.onnx.operators import OPERATORS
from shaketable.models.onnx.operators.arithmetic import DTYPES
from shaketable.models.onnx.operators.neighbors import convert_distance_scan
from shaketable.models.onnx.operators.quantized import SUB_BYTE_LIMITS
from shaketable.models.translation import TranslationError

STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
TENSOR_ANNOTATIONS = (inspect.Parameter.empty, Any, Tensor, Tensor | None)


class Step(NamedTuple):
    operator: str
    inputs: Sequence[str]
    """The names of values. An omitted input has the empty name."""
    is_python_input: Sequence[bool]
    """For each input, whether the operator takes it as Python numbers."""
    attributes: Mapping[str, Any]
    outputs: Sequence[str]
    depends_on_signal: bool
    """Whether it depends on the signal's values. Shape computations do not, and stay on the CPU."""

    def run_operator(self, values: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
        arguments = [values[name] for name in self.inputs]
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor) and self.is_python_input[index]:
                arguments[index] = argument.tolist()
            elif isinstance(argument, Tensor) and self.depends_on_signal and device.type != "cpu":
                arguments[index] = argument.to(device)
        results = OPERATORS[self.operator](*arguments, **self.attributes)
        named_results = zip(self.outputs, results if isinstance(results, tuple) else (results,), strict=False)
        return {name: result for name, result in named_results if name and result is not None}


class Translation(nn.Module):
    """Computes one output of a graph from its one input, with constant folding of everything else.

    If ``batch`` is the batch size of ``sample``, the shapes that are fixed to it are generalised to any batch size.
    ``OnnxModel`` checks the result against onnxruntime.
    """

    def __init__(self, model: onnx.ModelProto, source: str, result: str, sample: Tensor, batch: int | None) -> None:
        super().__init__()
        model = inline_local_functions(model) if model.functions else model
        opset = next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS[:2]), 0)
        tracer = _GraphTracer(source, sample, opset, batch, any(node.op_type == "WHILE" for node in model.graph.node))
        tracer.trace_graph(model.graph, [result])
        if result not in tracer.values:
            raise TranslationError(f"the output {result!r} has no translation")
        self.input_name, self.output_name, self.steps = source, result, tracer.steps
        self.constants = tracer.constants if result in tracer.dynamic_values else {result: tracer.values[result]}
        self.weight_names = list(tracer.weights)
        self.weights = nn.ParameterList(nn.Parameter(weight, requires_grad=False) for weight in tracer.weights.values())
        last_use = {name: index for index, step in enumerate(self.steps) for name in step.inputs}
        self.released_values = [
            {name for name in step.inputs if last_use[name] == i} for i, step in enumerate(self.steps)
        ]

    def forward(self, x: Tensor) -> Tensor:
        values: dict[str, Any] = {self.input_name: x, **self.constants}
        values.update(zip(self.weight_names, self.weights.parameters(), strict=True))
        for step, released_names in zip(self.steps, self.released_values, strict=True):
            values |= step.run_operator(values, x.device)
            for name in released_names:
                del values[name]
        scores: Tensor = values[self.output_name]
        return scores

    def uses_operator(self, *operators: str) -> bool:
        """Return whether the signal passes through any of ``operators``."""
        return any(step.depends_on_signal and step.operator in operators for step in self.steps)


class _GraphTracer:
    """Runs the nodes on a sample, and records as steps those whose outputs depend on it."""

    def __init__(self, source: str, sample: Tensor, opset: int, batch: int | None, is_time_major: bool) -> None:
        self.opset, self.batch, self.is_time_major = opset, batch, is_time_major
        self.values: dict[str, Any] = {"": None, source: sample}
        self.dynamic_values = {source}
        """The values that depend on the input, if only on its shape."""
        self.signal_values = {source}
        """The values that depend on the input's elements."""
        self.steps: list[Step] = []
        self.weights: dict[str, Tensor] = {}
        self.constants: dict[str, Any] = {}
        self.widened_dtypes: dict[str, int] = {}
        """The ONNX dtype of each initializer that is stored in a wider dtype, since torch lacks its own."""

    def trace_graph(self, graph: onnx.GraphProto, results: Iterable[str]) -> None:
        nodes = find_required_nodes(graph, results)
        inliners = {"If": self._trace_branch, "Scan": self._trace_scan, "tflite.WHILE": self._trace_loop}
        if unknown := sorted({_get_operator_name(node) for node in nodes} - OPERATORS.keys() - inliners.keys()):
            plural = f"operators {', '.join(unknown)} have"
            raise TranslationError(f"the {plural if unknown[1:] else f'operator {unknown[0]} has'} no translation")
        input_names = {name for node in nodes for name in _iter_input_names(node)}.union(results)
        self.values |= {t.name: _convert_tensor(t) for t in graph.initializer if t.name in input_names}
        self.widened_dtypes |= {t.name: t.data_type for t in graph.initializer if t.data_type not in DTYPES}
        for node in nodes:
            try:
                inliners.get(_get_operator_name(node), self._add_step)(node)
            except TranslationError:
                raise
            except Exception as error:
                raise TranslationError(f"a use of the operator {node.op_type} has no translation ({error})") from error

    def _trace_branch(self, node: onnx.NodeProto) -> None:
        """Inline the branch that the sample takes. Exporters branch on shapes, which are equal for all examples."""
        if node.input[0] in self.signal_values:
            raise NotImplementedError("it branches on the signal")
        branch_name = "then_branch" if self.values[node.input[0]] else "else_branch"
        branch = next(attribute.g for attribute in node.attribute if attribute.name == branch_name)
        self.trace_graph(branch, [output.name for output in branch.output])
        self._copy_values([output.name for output in branch.output], node.output)

    def _trace_scan(self, node: onnx.NodeProto) -> None:
        for replacement in convert_distance_scan(node):
            self._add_step(replacement)

    def _trace_loop(self, node: onnx.NodeProto) -> None:
        """Unroll a loop whose iteration count is the same for all examples, as that of a recurrent layer is."""
        graphs, state = {attribute.name: attribute.g for attribute in node.attribute}, list(node.input)
        for iteration in range(MAX_LOOP_ITERATIONS):
            prefix = f"{node.output[0]}/{iteration}/"
            (condition,) = self._trace_call(graphs["condition"], state, prefix)
            if condition in self.signal_values:
                raise NotImplementedError("its iteration count depends on the signal")
            if not self.values[condition]:
                return self._copy_values(state, node.output)
            state = self._trace_call(graphs["body"], state, prefix)
        raise NotImplementedError(f"it has over {MAX_LOOP_ITERATIONS} iterations")

    def _trace_call(self, graph: onnx.GraphProto, arguments: Sequence[str], prefix: str) -> list[str]:
        """Inline ``graph`` with ``prefix`` before its names, and return the names of its outputs."""
        graph = add_prefix_graph(graph, prefix)
        self._copy_values(arguments, [info.name for info in graph.input])
        self.trace_graph(graph, results := [info.name for info in graph.output])
        return results

    def _copy_values(self, sources: Iterable[str], targets: Iterable[str]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._add_step(make_node("Identity", [source], [target]))

    def _make_step(self, node: onnx.NodeProto) -> Step:
        operator, inputs = _get_operator_name(node), list(node.input)
        while inputs and not inputs[-1]:
            inputs.pop()
        if missing := [name for name in inputs if name not in self.values]:
            raise NotImplementedError(f"it reads {missing[0]!r}, an optional output that is not translated")
        parameters = {} if inspect.isbuiltin(OPERATORS[operator]) else inspect.signature(OPERATORS[operator]).parameters
        annotations = [p.annotation for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        plain = [i < len(annotations) and annotations[i] not in TENSOR_ANNOTATIONS for i in range(len(inputs))]
        if any(is_python and name in self.signal_values for is_python, name in zip(plain, inputs, strict=True)):
            raise NotImplementedError("a non-tensor argument depends on the signal")
        attributes = {_to_snake_case(a.name): _convert_attribute(get_attribute_value(a)) for a in node.attribute}
        context: dict[str, Any] = {"opset": self.opset, "outputs": len(node.output)}
        if self.batch == 1 and "example_shape" in parameters:
            context["example_shape"] = tuple(self.values[inputs[0]].shape)
        if node.op_type == "QuantizeLinear" and inputs[-1] in self.widened_dtypes:
            context["output_dtype"] = self.widened_dtypes[inputs[-1]]
        if operator == "CastLike" and inputs[-1] in self.widened_dtypes:
            raise NotImplementedError("torch lacks its dtype")
        attributes = {name: value for name, value in context.items() if name in parameters} | attributes
        on_signal = operator not in ("Shape", "Size") and not self.signal_values.isdisjoint(inputs)
        return Step(operator, inputs, plain, attributes, list(node.output), on_signal)

    def _add_step(self, node: onnx.NodeProto) -> None:
        step = self._make_step(node)
        self.values |= step.run_operator(self.values, torch.device("cpu"))
        if self.dynamic_values.isdisjoint(step.inputs):
            return
        self.dynamic_values.update(filter(None, step.outputs))
        self.signal_values.update(filter(None, step.outputs) if step.depends_on_signal else ())
        if self.batch and step.operator == "Reshape":
            source, target = (tuple(self.values[name].shape) for name in (step.inputs[0], step.outputs[0]))
            attributes = {"source": source, "target": target, "batch": self.batch, "is_time_major": self.is_time_major}
            step = step._replace(operator="shaketable.Reshape", inputs=step.inputs[:1], attributes=attributes)
        self.steps.append(step._replace(inputs=[self._bind_input(step, i) for i in range(len(step.inputs))]))

    def _bind_input(self, step: Step, index: int) -> str:
        """Return an input's run-time name. Every use of a weight has one, by which folding identifies the layer."""
        if (name := step.inputs[index]) in self.dynamic_values:
            return name
        value, key = self.values[name], f"{name} for step {len(self.steps)}.{index}"
        if value is not None and step.is_python_input[index]:
            self.constants[key] = value.tolist()
        else:
            (self.weights if value is not None and step.depends_on_signal else self.constants)[key] = value
        return key


def find_required_nodes(graph: onnx.GraphProto, results: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes that ``results`` depend on, in topological order."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    order: dict[int, onnx.NodeProto] = {}
    pending = [producers[name] for name in results if name in producers]
    while pending:
        node = graph.node[pending[-1]]
        input_producers = (producers[name] for name in _iter_input_names(node) if name in producers)
        if dependencies := [index for index in input_producers if index not in order]:
            pending += dependencies
        else:
            order.setdefault(pending.pop(), node)
    return list(order.values())


def iter_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield every node, in subgraphs and local functions too."""
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while pending:
        yield (node := pending.pop())
        pending += (inner for attribute in node.attribute for inner in attribute.g.node)


def _iter_input_names(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _iter_input_names(inner)


def _get_operator_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _to_snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()


def _convert_attribute(value: Any) -> Any:
    if isinstance(value, list):
        return [_convert_attribute(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    return _convert_tensor(value) if isinstance(value, onnx.TensorProto) else value


def _convert_tensor(tensor: onnx.TensorProto) -> Tensor:
    values = numpy_helper.to_array(tensor)
    if tensor.data_type in SUB_BYTE_LIMITS:
        return torch.from_numpy(values.astype("int8"))
    if values.dtype.type.__module__ == "ml_dtypes":  # bfloat16 and the narrower floats, which float32 holds exactly
        widened = torch.from_numpy(values.astype("float32"))
        return widened.bfloat16() if tensor.data_type == onnx.TensorProto.BFLOAT16 else widened
    if values.dtype == object:
        raise TranslationError(f"the constant {tensor.name!r} holds strings")
    return torch.from_numpy(values.copy())
