"""A TFLite file as a torch module. It differs from an ONNX model only in its file format and its runtime."""

import math
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray
from torch import Tensor

from shaketable.errors import InputError
from shaketable.limits import VALUES
from shaketable.models.onnx.model import OnnxModel
from shaketable.models.onnx.runtime import Runtime
from shaketable.models.tflite.graph import convert_flatbuffer, list_output_names


class TensorInfo(NamedTuple):
    name: str
    type: str
    shape: list[int]


class LiteSession:
    """LiteRT behind the interface of an onnxruntime session. It takes and returns real values, never levels."""

    def __init__(self, content: bytes) -> None:
        self.interpreter, self.lock = Interpreter(model_content=content, num_threads=1), Lock()
        tensors = self.interpreter.get_tensor_details()
        if (value_count := sum(math.prod(info["shape"].tolist()) for info in tensors)) > VALUES.maximum:
            raise ValueError(f"its tensors have {value_count:,} values")
        self.interpreter.allocate_tensors()
        self.inputs = self.interpreter.get_input_details()
        model = schema.ModelT.InitFromPackedBuf(content)
        self.outputs = dict(zip(list_output_names(model), self.interpreter.get_output_details(), strict=True))

    def get_inputs(self) -> list[TensorInfo]:
        return [_describe_tensor("input" if len(self.inputs) == 1 else info["name"], info) for info in self.inputs]

    def get_outputs(self) -> list[TensorInfo]:
        return [_describe_tensor(name, info) for name, info in self.outputs.items()]

    def run(self, names: list[str], feed: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        (x,), (info,) = feed.values(), self.inputs
        scale, zero_point = _get_quantization(info)
        if scale:
            limits = np.iinfo(info["dtype"])
            x = (np.round(x / scale) + zero_point).clip(limits.min, limits.max).astype(info["dtype"])
        with self.lock:
            if x.shape != tuple(info["shape"]):
                self.interpreter.resize_tensor_input(info["index"], x.shape, strict=True)
                self.interpreter.allocate_tensors()
                self.inputs = self.interpreter.get_input_details()
            self.interpreter.reset_all_variables()  # an LSTM keeps its state between calls
            self.interpreter.set_tensor(info["index"], x)
            self.interpreter.invoke()
            return [self._read_output(self.outputs[name]) for name in names]

    def _read_output(self, info: dict[str, Any]) -> NDArray[Any]:
        values: NDArray[Any] = self.interpreter.get_tensor(info["index"])
        scale, zero_point = _get_quantization(info)
        return (values.astype(np.float32) - zero_point) * scale if scale else values


def _get_quantization(info: dict[str, Any]) -> tuple[float, int]:
    """Return the scale and the zero point. The scale is 0 if the tensor holds real values."""
    return info["quantization"] if np.issubdtype(info["dtype"], np.integer) else (0.0, 0)


def _describe_tensor(name: str, info: dict[str, Any]) -> TensorInfo:
    """The first size is the file's own, which is 1 for a dynamic batch axis: a sensor sees one window at a time."""
    dtype = "float32" if _get_quantization(info)[0] else np.dtype(info["dtype"]).name
    shape = [*info["shape"][:1].tolist(), *info["shape_signature"][1:].tolist()]
    return TensorInfo(name, f"tensor({ONNX_DTYPE_NAMES.get(dtype, dtype)})", shape)


ONNX_DTYPE_NAMES = {"float32": "float", "float64": "double"}


def create_session(name: str, content: bytes) -> LiteSession:
    if content[4:8] != b"TFL3":
        raise InputError(f"{name} is not a TFLite file: its {len(content)} bytes lack the identifier TFL3.")
    try:
        return LiteSession(content)
    except Exception as error:
        raise InputError(
            f"LiteRT cannot load {name}. It may be damaged, or need custom or Flex operators: {error}"
        ) from error


class LiteRuntime(Runtime):
    """``graph`` holds the flatbuffer."""

    library_name = "LiteRT"

    @cached_property
    def session(self) -> LiteSession:
        return create_session(self.name, self.graph)


class TfliteModel(OnnxModel):
    """Runs the file in LiteRT, with the arguments and results of ``OnnxModel``.

    It takes and returns real values: integer inputs and outputs are converted with the file's scale and zero point.
    """

    def _load_graph(self, path: Path) -> onnx.ModelProto:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        content = path.read_bytes()
        create_session(path.name, content)  # verifies the flatbuffer's offsets, which the schema module trusts
        try:
            return convert_flatbuffer(content)
        except Exception as error:
            raise InputError(f"{path.name} has an invalid graph: {type(error).__name__}: {error}") from error

    def _create_runtime(self, path: Path, model: onnx.ModelProto, x: Tensor, output: str | None) -> Runtime:
        return LiteRuntime(path.name, path.read_bytes(), x, output)
