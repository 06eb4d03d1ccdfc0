"""Gives an exported graph the input and outputs of the user's ONNX file, so that it can replace that file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import numpy_helper
from onnx.compose import add_prefix
from onnx.helper import make_node, make_opsetid
from torch import Tensor

from shaketable.errors import InputError
from shaketable.models.array_models import is_bounded, is_distribution
from shaketable.models.onnx.model import OnnxModel
from shaketable.models.onnx.outputs import ALARM_OUTPUT
from shaketable.models.translation import make_probes

PREFIX = "hardened/"
"""Separates the exported graph's names from the user's."""


def copy_interface(
    exported: bytes, original: OnnxModel, x: Tensor, logit_offsets: Sequence[float] = ()
) -> tuple[bytes, list[str]]:
    """Return ``exported`` with the names, types, layout and output meaning of ``original``, and the omitted outputs.

    An output is omitted if it is neither the class scores in some form nor the label. Any alarm is an extra output.

    Args:
        exported: A graph from ``serialize_onnx``, whose scores are logits.
        x: Examples of the input of ``original``, on which the meaning of its outputs is determined.
        logit_offsets: Added to the logits, for a model whose decision threshold is applied outside the file.
    """
    model, source = add_prefix(onnx.load_from_string(exported), PREFIX), onnx.load_from_string(original.runtime.graph)
    graph, body = model.graph, list(model.graph.node)
    signal, (scores, *alarms) = graph.input[0], graph.output
    editor = _GraphEditor(graph, original, make_probes(x))
    source_input = next(info for info in source.graph.input if info.name == original.runtime.input_name)
    del graph.node[:]
    editor.convert_input(source_input, signal)
    graph.node.extend(body)

    logits, class_count = scores.name, scores.type.tensor_type.shape.dim[-1].dim_value
    dtype = scores.type.tensor_type.elem_type
    if any(logit_offsets):
        offsets = np.array(logit_offsets, onnx.helper.tensor_dtype_to_np_dtype(dtype))
        logits = editor.add_node("Add", logits, offsets)
    outputs = [info for info in source.graph.output if editor.convert_output(info, logits, dtype, class_count)]
    for alarm in alarms:
        graph.node.append(make_node("Identity", [alarm.name], [ALARM_OUTPUT]))
        outputs.append(onnx.helper.make_value_info(ALARM_OUTPUT, alarm.type))
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.append(source_input)
    graph.output.extend(outputs)
    if any(node.domain == "ai.onnx.ml" for node in graph.node):
        model.opset_import.append(make_opsetid("ai.onnx.ml", 1))
    metadata = {entry.key: entry.value for entry in (*source.metadata_props, *model.metadata_props)}
    onnx.helper.set_model_props(model, metadata)
    kept_names = {info.name for info in outputs}
    return model.SerializeToString(), [info.name for info in source.graph.output if info.name not in kept_names]


class _GraphEditor:
    """Appends the nodes that convert between the two interfaces."""

    def __init__(self, graph: onnx.GraphProto, original: OnnxModel, probes: Tensor) -> None:
        self.graph, self.original, self.runtime, self.probes = graph, original, original.runtime, probes

    def add_node(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Append a node whose array inputs become initializers, and return the name of its output."""
        output = f"{PREFIX}interface_{len(self.graph.node)}"
        names = [value if isinstance(value, str) else f"{output}_{index}" for index, value in enumerate(inputs)]
        for name, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                self.graph.initializer.append(numpy_helper.from_array(value, name))
        self.graph.node.append(make_node(operator, names, [output], **attributes))
        return output

    def convert_input(self, source: onnx.ValueInfoProto, signal: onnx.ValueInfoProto) -> None:
        """Invert ``Layout.arrange_input``."""
        layout, value, shape = self.runtime.layout, source.name, tuple(self.probes.shape[1:])
        if source.type.tensor_type.elem_type != (dtype := signal.type.tensor_type.elem_type):
            value = self.add_node("Cast", value, to=dtype)
        arranged_shape = (-1, *shape[1:], shape[0]) if layout.channels_last else (-1, *shape)
        if layout.shape != arranged_shape:
            value = self.add_node("Reshape", value, np.array(arranged_shape, np.int64))
        if layout.channels_last:
            value = self.add_node("Transpose", value, perm=[0, len(shape), *range(1, len(shape))])
        self.graph.node.append(make_node("Identity", [value], [signal.name]))

    def convert_output(self, info: onnx.ValueInfoProto, logits: str, dtype: int, class_count: int) -> bool:
        """Compute the output ``info`` from ``logits`` of type ``dtype``. Return False if it has no equivalent."""
        classes, output_dtype = self.original.outputs.classes, info.type.tensor_type.elem_type
        is_label = info.name == (self.original.label or self.original.outputs).label
        if is_label:
            value, dtype = self.add_node("ArgMax", logits, axis=1, keepdims=0), onnx.TensorProto.INT64
            if classes:
                table = np.array(classes, object if isinstance(classes[0], str) else np.int64)
                value, dtype = self.add_node("Gather", table, value), numpy_helper.from_array(table).data_type
        elif scores := self._convert_scores(info.name, logits, class_count):
            value = scores
        else:
            return False
        if info.type.HasField("sequence_type"):
            labels = list(classes or range(class_count))
            key = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
            value = self.add_node("Cast", value, to=onnx.TensorProto.FLOAT)
            attributes: dict[str, Any] = {key: labels}
            self.graph.node.append(make_node("ZipMap", [value], [info.name], domain="ai.onnx.ml", **attributes))
            return True
        value = value if dtype == output_dtype else self.add_node("Cast", value, to=output_dtype)
        if len(shape := self._get_output_shape(info.name)) != (1 if is_label else 2):
            value = self.add_node("Reshape", value, np.array(shape, np.int64))
        self.graph.node.append(make_node("Identity", [value], [info.name]))
        return True

    def _convert_scores(self, name: str, logits: str, class_count: int) -> str | None:
        """Return the logits, probabilities or log-probabilities, whichever the output ``name`` holds."""
        values = self._read_values(name)
        if values is None or max(2, values.shape[1]) != class_count or not self._follows_decision(name, values):
            return None
        if is_binary_score := values.shape[1] == 1:
            first, second = (self.add_node("Gather", logits, np.array([index]), axis=1) for index in (0, 1))
            logits = self.add_node("Sub", second, first)
        if is_bounded(values):
            return self.add_node("Sigmoid", logits) if is_binary_score else self.add_node("Softmax", logits, axis=1)
        if not is_binary_score and is_distribution(values.exp()):
            return self.add_node("LogSoftmax", logits, axis=1)
        return logits

    def _follows_decision(self, name: str, values: Tensor) -> bool:
        """Return whether an output ranks the classes as the audited output does, unlike an embedding of that width."""
        outputs = self.original.outputs
        if name == outputs.scores:
            return True
        expected = outputs.read_output(self.probes).reshape(len(values), -1).double()
        predictions = _convert_to_predictions(expected) if outputs.scores else expected[:, 0]
        return bool((_convert_to_predictions(values) == predictions).float().mean() > 0.8)

    def _read_values(self, name: str) -> Tensor | None:
        """Return a floating-point output with a row for each probe, shaped (examples, values), and otherwise None."""
        if "float" not in self.runtime.outputs[name] and "double" not in self.runtime.outputs[name]:
            return None
        try:
            values = self.runtime(self.probes, [name])[0]
        except InputError:
            return None
        if values.dtype == object:  # a ZipMap
            values = np.array([[row[key] for key in self.original.outputs.classes or row] for row in values])
        return torch.from_numpy(values).reshape(len(self.probes), -1).double()

    def _get_output_shape(self, name: str) -> tuple[int, ...]:
        layout = self.runtime.layout
        batch = layout.split_batches(self.runtime.cast_input(self.probes[:2]).to(self.runtime.dtype))[0]
        (output,) = self.runtime.session.run([name], {self.runtime.input_name: layout.arrange_input(batch).numpy()})
        return tuple(output.shape) if layout.batch_size else (-1, *output.shape[1:])


def _convert_to_predictions(scores: Tensor) -> Tensor:
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0.5 * is_bounded(scores)).long()
