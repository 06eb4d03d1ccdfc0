"""Rewrites a TFLite flatbuffer as an ONNX graph, for the translator alone: its nodes include TFLite's operators.

Every value in the graph is real. Constants are dequantised, and a quantised activation is rounded to its levels.
"""

from typing import Any

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray
from onnx.helper import make_empty_tensor_value_info, make_graph, make_model, make_node, make_opsetid

SAME_IN_ONNX = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Abs", "Neg", "Exp", "Log", "Sqrt", "Sin", "Cos", "Sign", "Tanh"),
    *("Relu", "Elu", "PRelu"),
    *("Floor", "Ceil", "Round", "Equal", "Greater", "Less", "Reshape", "Shape", "Gather", "Tile", "Range", "Cast"),
)
ONNX_NAMES = {
    **{name.upper(): name for name in SAME_IN_ONNX},
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), "Identity"),
    **dict.fromkeys(("SELECT", "SELECT_V2"), "Where"),
    "ADD_N": "Sum",
    "BROADCAST_TO": "Expand",
    "COMPLEX_ABS": "Abs",
    "FLOOR_MOD": "Mod",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "L2_NORMALIZATION": "LpNormalization",
    "LESS_EQUAL": "LessOrEqual",
    "LOG_SOFTMAX": "LogSoftmax",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
}
"""The builtin operators that ONNX defines alike."""
IGNORED_OPTIONS = {"asymmetricQuantizeInputs", "potScaleInt16", "quantizedBiasType", "outType", "newShape"}
"""These select a kernel's integer arithmetic, or repeat what the operator's tensors declare."""
LEVEL_PRESERVING_OPERATORS = {"RESHAPE", "EXPAND_DIMS", "SQUEEZE", "TRANSPOSE", "MAX_POOL_2D", "STRIDED_SLICE"}
"""Their output has the levels of their input, so it needs no rounding."""
ONNX_OPSET = 21


def _map_enum_names(enumeration: type) -> dict[int, str]:
    return {value: name for name, value in vars(enumeration).items() if name.isupper()}


OPERATOR_NAMES = _map_enum_names(schema.BuiltinOperator)
ACTIVATION_NAMES = _map_enum_names(schema.ActivationFunctionType)
DTYPE_NAMES = _map_enum_names(schema.TensorType)


def convert_flatbuffer(content: bytes) -> onnx.ModelProto:
    """Return the graph of a file that LiteRT has accepted."""
    graph = _SubgraphConverter(schema.ModelT.InitFromPackedBuf(content), content, 0).convert_subgraph()
    return make_model(graph, opset_imports=[make_opsetid("", ONNX_OPSET)])


def list_output_names(model: Any) -> list[str]:
    """Return the names of the first signature, which the user chose, or else those of the output tensors."""
    subgraph, signatures = model.subgraphs[0], model.signatureDefs or ()
    names = {item.tensorIndex: item.name for s in signatures if s.subgraphIndex == 0 for item in s.outputs or ()}
    return [(names.get(i) or subgraph.tensors[i].name or b"output_%d" % i).decode() for i in subgraph.outputs]


def _has_scale(tensor: Any) -> bool:
    scale = getattr(tensor.quantization, "scale", None)
    return scale is not None and bool(np.any(scale)) and "INT" in DTYPE_NAMES[tensor.type]


class _SubgraphConverter:
    """A tensor's name is ``subgraph/index``."""

    def __init__(self, model: Any, content: bytes, index: int) -> None:
        self.model, self.content, self.index, self.subgraph = model, content, index, model.subgraphs[index]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, NDArray[Any]] = {}

    def convert_subgraph(self) -> onnx.GraphProto:
        inputs, outputs = (list(map(self._get_name, ends)) for ends in (self.subgraph.inputs, self.subgraph.outputs))
        for index, tensor in enumerate(self.subgraph.tensors):
            if index not in self.subgraph.inputs:
                self._add_constant(self._get_name(index), tensor)
        if self.index == 0:
            self._add_rounding("input", self.subgraph.inputs[0])
        for operator in self.subgraph.operators or ():
            self._add_operator(operator)
        if self.index == 0:
            names = list_output_names(self.model)
            self.nodes += (make_node("Identity", [inner], [name]) for inner, name in zip(outputs, names, strict=True))
            inputs, outputs = ["input"], names
        initializers = [onnx.numpy_helper.from_array(values, name) for name, values in self.constants.items()]
        input_infos, output_infos = (list(map(make_empty_tensor_value_info, names)) for names in (inputs, outputs))
        return make_graph(self.nodes, "tflite", input_infos, output_infos, initializers)

    def _get_name(self, index: int) -> str:
        return f"{self.index}/{index}" if index >= 0 else ""

    def _add_constant(self, name: str, tensor: Any) -> None:
        buffer, dtype = self.model.buffers[tensor.buffer], DTYPE_NAMES[tensor.type].lower()
        shape = () if tensor.shape is None else tuple(tensor.shape)
        data = self.content[buffer.offset :][: buffer.size] if buffer.data is None else bytes(buffer.data)
        if tensor.isVariable:  # the runtime resets it before each example
            self.constants[name] = np.zeros(shape, np.float32)
        elif tensor.sparsity is not None or (data and not hasattr(np, dtype) and dtype != "int4"):
            self.nodes.append(
                make_node(f"{'SPARSE' if tensor.sparsity else dtype.upper()}_CONSTANT", [], [name], domain="tflite")
            )
        elif data or 0 in shape:
            values = _unpack_int4(data)[: np.prod(shape)] if dtype == "int4" else np.frombuffer(data, dtype)
            values = (values.astype(np.float32) if dtype == "float16" else values).reshape(shape)
            self.constants[f"{name}/levels" if _has_scale(tensor) else name] = values
            if _has_scale(tensor):
                self._add_dequantization(name, tensor)

    def _add_operator(self, operator: Any) -> None:
        code = self.model.operatorCodes[operator.opcodeIndex]
        name = OPERATOR_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
        name = code.customCode.decode() if name == "CUSTOM" else name
        inputs = [] if operator.inputs is None else list(map(self._get_name, operator.inputs))
        indices = [] if operator.outputs is None else list(operator.outputs)
        outputs = [f"{self._get_name(index)}/unrounded" for index in indices]
        options = vars(operator.builtinOptions) if operator.builtinOptions else {}
        attributes = {key: np.asarray(value).tolist() for key, value in options.items() if key not in IGNORED_OPTIONS}
        activation = ACTIVATION_NAMES[attributes.pop("fusedActivationFunction", 0)]
        if name == "WHILE":
            converters = (_SubgraphConverter(self.model, self.content, attributes[key]) for key in attributes)
            attributes = dict(zip(("condition", "body"), (c.convert_subgraph() for c in converters), strict=True))
        elif name == "CAST":
            dtype = DTYPE_NAMES[self.subgraph.tensors[indices[0]].type]
            attributes = {"to": getattr(onnx.TensorProto, dtype.replace("FLOAT32", "FLOAT"), 0)}
        elif name == "RESHAPE":
            inputs = inputs if len(inputs) > 1 else [inputs[0], f"{outputs[0]}/shape"]
            self.constants[f"{outputs[0]}/shape"] = np.array(self.subgraph.tensors[indices[0]].shape, np.int64, ndmin=1)
        if activation == "NONE" or "LSTM" in name:  # an LSTM's activation is the tanh inside its cell
            self._add_node(name, inputs, outputs, attributes)
        else:
            self._add_node(name, inputs, [f"{outputs[0]}/linear"], attributes)
            self._add_node(activation, [f"{outputs[0]}/linear"], outputs, {})
        for output, index in zip(outputs, indices, strict=True):
            self._add_rounding(output, index, name in LEVEL_PRESERVING_OPERATORS)

    def _add_node(self, name: str, inputs: list[str], outputs: list[str], attributes: dict[str, Any]) -> None:
        attributes = {key: value for key, value in attributes.items() if value}
        domain = "" if name in ONNX_NAMES else "tflite"
        self.nodes.append(make_node(ONNX_NAMES.get(name, name), inputs, outputs, domain=domain, **attributes))

    def _add_rounding(self, value: str, index: int, is_rounded: bool = False) -> None:
        """Define tensor ``index`` as ``value``, rounded to the tensor's levels if it is quantised."""
        tensor, name = self.subgraph.tensors[index], self._get_name(index)
        if not _has_scale(tensor) or is_rounded:
            self.nodes.append(make_node("Identity", [value], [name]))
            return
        self.nodes.append(make_node("QuantizeLinear", [value, f"{name}/scale", f"{name}/zero"], [f"{name}/levels"]))
        self._add_dequantization(name, tensor)

    def _add_dequantization(self, name: str, tensor: Any) -> None:
        parameters, dtype = tensor.quantization, DTYPE_NAMES[tensor.type].lower().replace("int4", "int8")
        self.constants[f"{name}/scale"] = parameters.scale.astype(np.float32)
        self.constants[f"{name}/zero"] = parameters.zeroPoint.astype(dtype)
        inputs = [f"{name}/{part}" for part in ("levels", "scale", "zero")]
        self.nodes.append(make_node("DequantizeLinear", inputs, [name], axis=parameters.quantizedDimension))


def _unpack_int4(data: bytes) -> NDArray[np.int8]:
    packed = np.frombuffer(data, np.int8)
    return np.stack([packed << 4, packed], 1).ravel() >> 4
