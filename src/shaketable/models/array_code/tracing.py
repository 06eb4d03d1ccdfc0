"""The state of one traced call, and the operations that read the examples of a ``torch.vmap`` batch."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Array = NDArray[Any]

MAX_BRANCH_DECISIONS = 16
"""A branch that one example decides more often, and both ways, makes the gradient approximate."""


@dataclass
class StepRecords:
    """The steps that the numerical method has taken over, in order of first use, and what later calls reuse."""

    numerical: dict[str, None] = field(default_factory=dict)
    approximate: dict[str, None] = field(default_factory=dict)
    matrices: dict[Hashable, Array] = field(default_factory=dict)
    projections: dict[Hashable, list[Any]] = field(default_factory=dict)
    estimators: dict[tuple[int, str], Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Trace:
    """The ``dtype`` and ``device`` of every real tensor of a traced call, and the records that the call adds to."""

    dtype: torch.dtype
    device: torch.device
    records: StepRecords
    estimator: Any = None
    """The object whose method is being translated, which is never passed back to the estimator translator."""
    branch_outcomes: dict[Hashable, list[int]] = field(default_factory=dict)
    read_dtypes: list[torch.dtype] = field(default_factory=list)
    """The dtype of each traced value that has been read into Python, as a branch does."""
    intercept_call: Callable[[Any, Any, Any], Any] | None = None
    """Receives (function, args, kwargs) of every library call, and returns its result, or None to let it run."""

    record_call: Callable[..., None] | None = None
    """The method of a ``GateRecorder``, while the gates are observed."""

    def record_branch(self, frame: FrameType, is_taken: bool) -> None:
        """Count an outcome of the branch at ``frame``. One that is decided for many samples is a count in effect."""
        outcomes = self.branch_outcomes.setdefault((frame.f_code, frame.f_lasti), [0, 0])
        outcomes[is_taken] += 1
        if all(outcomes) and sum(outcomes) > MAX_BRANCH_DECISIONS:
            self.records.approximate[f"{frame.f_code.co_name} (the branch at line {frame.f_lineno})"] = None


TRACE: ContextVar[Trace] = ContextVar("trace")
RECORD_STEP: ContextVar[Callable[..., Tensor] | None] = ContextVar("record_step", default=None)
"""Set while a trace is recorded. It receives the arguments of ``call_unrecorded``."""


# Both signals derive from BaseException, so that an ``except Exception`` in the feature code does not catch them.
class TraceEscape(BaseException):
    """A traced value was about to be converted to a type that has no gradient."""


class BatchDivergence(BaseException):
    """The examples of a batch need different control flow or shapes. Each of ``groups`` lists examples that agree."""

    def __init__(self, groups: list[list[int]]) -> None:
        self.groups = groups


def require_uniform(keys: Sequence[Hashable]) -> None:
    """Raise ``BatchDivergence`` unless ``keys``, one for each example, are all equal."""
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    if len(groups) > 1:
        raise BatchDivergence(list(groups.values()))


def call_unrecorded(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Return ``function(*tensors)``. A replay of the trace calls ``function`` again, and not its recorded operators."""
    record_step = RECORD_STEP.get()
    return function(*tensors) if record_step is None else record_step(function, *tensors)


class _LeaveBatch(torch.autograd.Function):
    """Under ``torch.vmap``, applies ``function`` to the whole batch. Elsewhere, returns None."""

    @staticmethod
    def forward(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> None:
        return None

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, tensor: Tensor, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:
        return call_unrecorded(function, tensor.movedim(in_dims[0], 0)), 0


def call_on_batch(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Call ``function`` once on the values that ``tensor`` has in all examples, stacked along a new first axis."""
    result: Tensor | None = _LeaveBatch.apply(tensor, function)
    return call_unrecorded(function, tensor[None])[0] if result is None else result


def read_uniform_value(tensor: Tensor) -> Array:
    """Return the value of ``tensor``, or raise ``BatchDivergence`` if it differs between the examples of the batch."""
    values: list[Array] = []

    def read_batch(batch: Tensor) -> Tensor:
        examples = batch.numpy(force=True)
        # A replay calls this again, and must take the branch that was recorded.
        require_uniform([example.tobytes() for example in (*examples, *values)])
        values[:] = [np.array(examples[0])]
        return batch

    TRACE.get().read_dtypes.append(tensor.dtype)
    call_on_batch(read_batch, tensor.detach())
    return values[0]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of the nested lists, tuples and dictionaries ``tree``, with ``function`` applied to each leaf."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item) for item in tree])
    if issubclass(kind, dict):
        mapped = tree.copy()
        mapped.update({key: map_leaves(function, item) for key, item in tree.items()})
        return mapped
    if issubclass(kind, tuple) and hasattr(tree, "_fields"):
        mapped = tuple.__new__(kind, map_leaves(function, tuple(tree)))
        if hasattr(tree, "__dict__"):  # the attributes of a SciPy result that do not unpack
            vars(mapped).update(map_leaves(function, vars(tree)))
        return mapped
    return function(tree)


def list_leaves(tree: Any) -> list[Any]:
    """Return the leaves of ``tree`` in the order of ``map_leaves``."""
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def to_tensor(value: Any) -> Tensor:
    """Return a tensor, array, number or nested sequence of them as a tensor in the precision of the trace."""
    trace = TRACE.get()
    if not isinstance(value, Tensor):
        if isinstance(value, list | tuple) and any(isinstance(leaf, Tensor) for leaf in list_leaves(value)):
            return torch.stack([to_tensor(item) for item in value])
        value = torch.as_tensor(np.array(value), device=trace.device)
    tensor: Tensor = value
    if tensor.is_floating_point():
        return tensor.to(trace.dtype)
    if tensor.is_complex():
        return tensor.to(trace.dtype.to_complex())
    return tensor if tensor.dtype == torch.bool else tensor.long()


def to_inexact(value: Any) -> Tensor:
    """Return ``to_tensor(value)``, with booleans and integers converted to floating point."""
    tensor = to_tensor(value)
    return tensor if tensor.is_complex() else tensor.to(TRACE.get().dtype)


def promote_tensors(*values: Any) -> list[Tensor]:
    """Return ``values`` as tensors of one common dtype."""
    tensors = [to_tensor(value) for value in values]
    dtype = tensors[0].dtype
    for tensor in tensors[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    return [tensor.to(dtype) for tensor in tensors]
