"""Runs the deployed graph in onnxruntime, on any number of examples, in the layout that its input requires."""

from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx.external_data_helper import _get_all_tensors, uses_external_data
from torch import Tensor

from shaketable.errors import InputError, suggest_choice
from shaketable.models.input_shapes import DeclaredShape, describe_mismatch, match_shapes

INPUT_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(double)": torch.float64,
    "tensor(float16)": torch.float16,
    **{f"tensor({name})": getattr(torch, name) for name in ("int8", "uint8", "int16", "int32", "int64")},
}
FIXED_BATCH_SIZES = (*range(1, 65), 128, 256)
"""The batch sizes to try on a graph that declares a dynamic batch axis but fails with one."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    """The shape of the graph's input, with −1 for the batch axis."""
    batch_size: int | None
    """The graph's batch size, if it is fixed."""
    channels_last: bool = False

    def arrange_input(self, x: Tensor) -> Tensor:
        return (x.movedim(1, -1) if self.channels_last else x).reshape(self.shape)

    def split_batches(self, x: Tensor) -> Sequence[Tensor]:
        """Return ``x`` in batches that the graph accepts. The last is padded with copies of the last example."""
        if self.batch_size is None:
            return [x]
        if padding_count := -len(x) % self.batch_size:
            x = torch.cat([x, x[-1:].expand(padding_count, *x.shape[1:])])
        return list(x.split(self.batch_size))


def _list_layouts(example_shape: tuple[int, ...], declared: DeclaredShape) -> list[Layout]:
    """Return every layout that fits ``example_shape`` to the declared input. An exact match comes first."""
    if not declared:
        return [Layout((-1, *example_shape), None)]
    layouts = [Layout((-1, *shape), declared[0], last) for shape, last in match_shapes(example_shape, declared[1:])]
    if not layouts and None not in declared:  # the graph may have no batch axis
        layouts = [Layout(shape, 1, last) for shape, last in match_shapes(example_shape, declared)]
    return list(dict.fromkeys(layouts))


class Runtime:
    """An inference session, and the layout in which its graph takes examples like ``data``. Deep copies alias it.

    It holds the serialised graph with all of its weights, so another process needs no file. With
    ``is_per_example``, a graph with a dynamic batch axis runs at batch size 1.
    """

    unsaved = ("session",)
    library_name = "onnxruntime"

    def __init__(self, name: str, graph: bytes, data: Tensor, output: str | None, is_per_example: bool = False) -> None:
        self.name, self.graph = name, graph
        inputs = self.session.get_inputs()
        if len(inputs) != 1:
            raise InputError(
                f"{name} needs {len(inputs)} inputs ({', '.join(info.name for info in inputs)}), but receives "
                "only the signal. Export it with the others as constants."
            )
        if inputs[0].type not in INPUT_DTYPES:
            raise InputError(f"{name} takes a {inputs[0].type}, but a numeric tensor is required.")
        self.input_name: str = inputs[0].name
        self.dtype: torch.dtype = INPUT_DTYPES[inputs[0].type]
        self.outputs: dict[str, str] = {info.name: info.type for info in self.session.get_outputs()}
        """The ONNX type of every output, by name."""
        if output is not None and output not in self.outputs:
            raise InputError(f"{name} has no output {output!r}. {suggest_choice(output, self.outputs)}")
        declared = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        self.layout = self._infer_layout(data, declared, output or next(iter(self.outputs)))
        if is_per_example and self.layout.batch_size is None:
            self.layout = self.layout._replace(batch_size=1)

    @cached_property
    def session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # spinning slows torch's threads
        options.log_severity_level = 4  # errors are raised as exceptions
        try:
            if any(map(uses_external_data, _get_all_tensors(onnx.load_from_string(self.graph)))):
                raise ValueError("it reads weights from another file")
            return onnxruntime.InferenceSession(self.graph, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise InputError(f"onnxruntime cannot load {self.name}. It may be damaged: {error}") from error

    def __call__(self, x: Tensor, names: list[str]) -> list[NDArray[Any]]:
        """Return the outputs ``names``, with one row per example. The rows of a ZipMap are dictionaries."""
        try:
            return self._run_session(x, names, self.layout)
        except Exception as error:
            raise InputError(f"{self.name} fails on examples shaped {tuple(x.shape)}: {error}") from error

    def cast_input(self, x: Tensor) -> Tensor:
        """Return ``x`` in the input dtype. For an integer dtype, return rounded floats, for gradient unmasking."""
        if self.dtype.is_floating_point:
            return x.to(self.dtype)
        return x.round().clamp(torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max)

    def _run_session(self, x: Tensor, names: list[str], layout: Layout) -> list[NDArray[Any]]:
        batches = layout.split_batches(self.cast_input(x.detach().cpu()).to(self.dtype))
        outputs = (self.session.run(names, {self.input_name: layout.arrange_input(batch).numpy()}) for batch in batches)
        results = [[_ensure_batch_axis(value, layout.batch_size or len(x)) for value in values] for values in outputs]
        return [np.concatenate(parts)[: len(x)] for parts in zip(*results, strict=True)]

    def _infer_layout(self, data: Tensor, declared: list[int | None], output: str) -> Layout:
        example_shape, failures = tuple(data.shape[1:]), []

        def can_run(layout: Layout) -> bool:
            for count in (1,) if layout.batch_size else (1, 2, 3):
                try:
                    self._run_session(data[:1].expand(count, *example_shape), [output], layout)
                except Exception as error:
                    failures.append(f" {self.library_name} says: {error}")
                    return False
            return True

        candidates = _list_layouts(example_shape, declared)
        runnable = list(filter(can_run, candidates))
        if not runnable and candidates and candidates[0].batch_size is None:
            fixed_layouts = (candidates[0]._replace(batch_size=size) for size in FIXED_BATCH_SIZES)
            runnable = list(islice(filter(can_run, fixed_layouts), 1))
        if len(runnable) == 1 or (runnable and runnable[0].shape[1:] == example_shape):
            return runnable[0]
        detail = " The data fits it in several ways, so fix the input's sizes." if runnable else "".join(failures[:1])
        raise InputError(f"{self.name} {describe_mismatch(example_shape, declared)}{detail}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self.unsaved}


def _ensure_batch_axis(output: Any, example_count: int) -> NDArray[Any]:
    """A graph for batch size 1 may omit the batch axis of an output."""
    values = np.asarray(output)
    if values.shape[:1] == (example_count,):
        return values
    if example_count == 1 and values.ndim < 2:
        return values[None]
    raise ValueError(f"an output is shaped {values.shape} for {example_count} examples")
