"""Records the ATen operators of one traced call, and replays them on later inputs of the same shape.

Most of a traced call on a small batch is spent in Python and in ``torch.vmap``, which a replay skips. A recording is
used only if it gives exactly the values and gradients of a trace on another input. So a result does not depend on
which calls were replayed.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shaketable.core.torch_internals import DispatchMode, get_schema
from shaketable.models.array_code.tracing import RECORD_STEP, BatchDivergence, TraceEscape, list_leaves, map_leaves
from shaketable.models.translation import set_variable

type TensorFunction = Callable[[Tensor], Tensor]

MIN_CALL_COUNT = 8
"""The number of calls with one shape after which it is recorded. Recording and checking cost about four calls."""
MAX_RECORDED_ELEMENTS = 2**17
"""A larger batch spends its time in the operators, and is always traced."""
MAX_RECORDINGS = 128
MAX_FAILURES = 4
"""The number of rejected recordings and changed branches after which a function is always traced."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: list[tuple[int, int | list[Any]]]
    """The index of each argument that depends on the input, with its slot or, for a list, its slots and constants."""
    output_slots: list[int]
    is_removable: bool


class _Recorder(DispatchMode):
    """Results that do not depend on the input are not steps: they become constants of the steps that read them."""

    def __init__(self, batch: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[_Step] = []
        self.tensors, self.slots = [batch], {id(batch): 0}
        """The tensors are referenced, so that their ids are not reused."""
        self.is_replayable, self._is_in_step = True, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not self._is_in_step and self._depends_on_input((args, kwargs)):
            is_mutable = get_schema(func).is_mutable
            has_only_tensors = result is None or all(isinstance(leaf, Tensor) for leaf in list_leaves(result))
            writes_constant = is_mutable and not self._depends_on_input(args[0])
            self.is_replayable &= has_only_tensors and not writes_constant and not self._depends_on_input(kwargs)
            self._add_step(func, args, kwargs, result, is_removable=not is_mutable and result is not None)
        return result

    def record_step(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Call ``function``, which a replay calls again, since its operators alone do not determine its result."""
        if self._is_in_step:
            return function(*tensors)
        self._is_in_step = True
        try:
            result = function(*tensors)
        finally:
            self._is_in_step = False
        self._add_step(function, tensors, {}, result, is_removable=False)
        return result

    def _depends_on_input(self, tree: Any) -> bool:
        return any(id(leaf) in self.slots for leaf in list_leaves(tree))

    def _add_step(self, function: Any, args: Any, kwargs: Any, result: Any, is_removable: bool) -> None:
        constants, inputs = list(args), list[tuple[int, Any]]()
        for index, argument in enumerate(args):
            if self._depends_on_input(argument):
                constants[index] = None
                inputs.append((index, map_leaves(lambda leaf: self.slots.get(id(leaf), leaf), argument)))
        output_slots = []
        for tensor in list_leaves(result):
            if isinstance(tensor, Tensor):
                self.slots[id(tensor)] = len(self.tensors)
                output_slots.append(len(self.tensors))
                self.tensors.append(tensor)
        self.steps.append(_Step(function, constants, kwargs, inputs, output_slots, is_removable))


class Recording:
    """The steps of ``function(batch)`` that its output needs. A call raises ``BatchDivergence`` on another branch."""

    def __init__(self, function: TensorFunction, batch: Tensor) -> None:
        with (recorder := _Recorder(batch)), set_variable(RECORD_STEP, recorder.record_step):
            output = function(batch)
        if not recorder.is_replayable or id(output) not in recorder.slots:
            raise TraceEscape("the operators do not determine the output")
        self.output_slot, self.slot_count = recorder.slots[id(output)], len(recorder.tensors)
        self.steps: list[_Step] = []
        required = {self.output_slot}
        for step in reversed(recorder.steps):
            if not step.is_removable or required.intersection(step.output_slots):
                self.steps.append(step)
                required.update(slot for _, slots in step.inputs for slot in list_leaves(slots) if type(slot) is int)
        self.steps.reverse()

    def __call__(self, batch: Tensor) -> Tensor:
        values = [batch] * self.slot_count
        for function, args, kwargs, inputs, output_slots, _ in self.steps:
            args = args.copy()
            for index, slot in inputs:
                if isinstance(slot, int):
                    args[index] = values[slot]
                else:
                    args[index] = [values[item] if isinstance(item, int) else item for item in slot]
            if isinstance(result := function(*args, **kwargs), Tensor):
                values[output_slots[0]] = result
            elif output_slots:
                values[output_slots[0] : output_slots[-1] + 1] = result
        return values[self.output_slot]


class RecordingCache:
    """The recordings of one function. A copy or a pickle is empty."""

    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}
        self._call_counts, self._failure_count = Counter[Hashable](), 0
        self._previous_call: tuple[Hashable, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordingCache, ()

    def call_function(self, function: TensorFunction, batch: Tensor, mode: Hashable) -> Tensor:
        """Return ``function(batch)``. ``mode`` identifies everything else that selects its operators."""
        if self._failure_count >= MAX_FAILURES or batch.numel() > MAX_RECORDED_ELEMENTS:
            return function(batch)
        key = batch.shape, batch.stride(), batch.dtype, batch.device, mode
        if key not in self.recordings:
            self._record_if_frequent(function, batch, key)
        if (recording := self.recordings.get(key)) is not None:
            with suppress(Exception, BatchDivergence):  # a trace continues on another branch, or as a numerical step
                return recording(batch)
            self._failure_count += 1
        return function(batch)

    def _record_if_frequent(self, function: TensorFunction, batch: Tensor, key: Hashable) -> None:
        """Record the input of the previous call, and check the recording on ``batch``."""
        previous_call, self._previous_call = self._previous_call, (key, batch.detach().clone())
        self._call_counts[key] += 1
        if self._call_counts[key] < MIN_CALL_COUNT or len(self.recordings) >= MAX_RECORDINGS:
            return
        if previous_call is None or previous_call[0] != key or previous_call[1].equal(batch):
            return
        with suppress(Exception, TraceEscape, BatchDivergence):
            recording = Recording(function, previous_call[1].requires_grad_())
            actual, expected = (_compute_values_and_gradient(candidate, batch) for candidate in (recording, function))
            if all(first.allclose(second, 0, 0, True) for first, second in zip(actual, expected, strict=True)):
                self.recordings[key] = recording
        self._failure_count += key not in self.recordings


def _compute_values_and_gradient(function: TensorFunction, batch: Tensor) -> tuple[Tensor, ...]:
    output = function(batch := batch.detach().requires_grad_())
    weights = torch.arange(output.numel()).sin().to(output).view(output.shape)
    return output.detach(), *torch.autograd.grad(output, batch, weights + 2)
