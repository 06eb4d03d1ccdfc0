"""Records the torch calls of a function as a graph, which then runs at any batch size without the function's code.

The function is traced at two batch sizes. The traces must be equal, except for integers that are proportional to the
batch size. Whatever a trace cannot represent raises ``TraceError``: a value that leaves torch, a shape that depends on
values, a custom backward function, and an operator that runs outside a recorded call, as those of TorchScript do.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shaketable.core import torch_internals
from shaketable.models.acceleration.kernels import ChannelsLast, get_outermost_mode
from shaketable.models.translation import call_translation

BATCH_SIZES = 4, 8
"""The batch sizes of the two traces."""
METADATA_READERS = {
    *("__get__", "__len__", "size", "dim", "ndimension", "numel", "nelement", "element_size"),
    *("is_floating_point", "is_complex", "is_contiguous", "result_type", "promote_types", "_set_grad_enabled"),
}
METADATA_TYPES = int, torch.Size, torch.dtype, torch.device, torch.layout, type(None)
CONSTANT_READERS = {"tolist", "item", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__"}
"""They need no node if their tensor is a constant."""
LAYOUT_READERS = {"as_strided", "as_strided_"}
"""Their results depend on the memory format, which the kernels change."""


class TraceError(Exception):
    """The function does something that a graph cannot represent, or a call deviates from the trace."""


@dataclass(eq=False)
class Node:
    """One call. Its arguments are nodes and constants, possibly inside lists, tuples and slices."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    value: Any = None
    """The result in the trace at the larger batch size."""
    growth: tuple[int, ...] | None = None
    """For a tensor, the change of its shape from the smaller to the larger batch size."""
    is_random: bool = False
    is_modified: bool = False
    """Whether a later call writes to the result, or to a tensor that shares its memory."""

    @property
    def inputs(self) -> list["Node"]:
        return list(_iterate_nodes((*self.args, *self.kwargs.values())))

    def predict_shape(self, batch_size: int) -> tuple[float, ...]:
        assert self.growth is not None
        fraction = (batch_size - BATCH_SIZES[1]) / (BATCH_SIZES[1] - BATCH_SIZES[0])
        return tuple(size + fraction * growth for size, growth in zip(self.value.shape, self.growth, strict=True))


class Graph:
    """``nodes`` are in order of execution. The first is the input, and the last returns the list of outputs."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, self._checked_sizes = nodes, set[int]()
        last_users = {source: node for node in nodes for source in node.inputs}
        self._steps = [
            (
                node,
                [index for index, argument in enumerate(node.args) if any(_iterate_nodes([argument]))],
                any(_iterate_nodes(node.kwargs.values())),
                [source for source in set(node.inputs) if last_users[source] is node],
            )
            for node in nodes[1:]
        ]
        """Per node: the indices of its variable arguments, whether it has variable keywords, the values to release."""

    def __call__(self, x: Tensor) -> list[Any]:
        """Raises ``TraceError`` if a branch or a shape differs from the trace, as with a loop over chunks of ``x``."""
        values, is_new_size = {self.nodes[0]: x}, len(x) not in self._checked_sizes
        for node, variable_indices, has_variable_keywords, released in self._steps:
            args = list(node.args)
            for index in variable_indices:
                args[index] = map_nodes(args[index], values.__getitem__)
            kwargs = map_nodes(node.kwargs, values.__getitem__) if has_variable_keywords else node.kwargs
            values[node] = result = node.function(*args, **kwargs)
            if is_new_size and node.growth is not None and result.shape != node.predict_shape(len(x)):
                raise TraceError(f"A shape differs from the trace at batch size {len(x)}.")
            for source in released:
                del values[source]
        self._checked_sizes.add(len(x))
        return list(result)


def trace_function(function: Callable[[Tensor], Sequence[Any]], x: Tensor) -> list[Node]:
    """Return the nodes of ``function``, traced on rows of ``x``. Calls with constant results are replaced by them."""
    rows = x.detach()[torch.arange(BATCH_SIZES[1], device=x.device) % len(x)]
    samples = rows.flip(0)[: BATCH_SIZES[0]], rows
    small, large = (_Tracer().record_calls(function, sample.requires_grad_(x.requires_grad)) for sample in samples)
    if [node.function for node in small] != [node.function for node in large]:
        raise TraceError("The calls depend on the batch size or on the input.")
    nodes, batch_size = [large[0]], Node(len, (large[0],))
    counterparts, constants = dict(zip(small, large, strict=True)), dict[Node, Any]()

    def merge_arguments(first: Any, second: Any) -> Any:
        if isinstance(first, Node) and counterparts[first] is second:
            return constants.get(second, second)
        if isinstance(first, Tensor) and isinstance(second, Tensor) and (first is second or first.equal(second)):
            return second.detach()
        if type(first) is not type(second) or isinstance(first, Node | Tensor):
            raise TraceError("A tensor from outside the trace differs between calls.")
        if isinstance(first, list | tuple) and len(first) == len(second):
            return (list if isinstance(first, list) else tuple)(map(merge_arguments, first, second))
        if isinstance(first, dict) and first.keys() == second.keys():
            return {key: merge_arguments(first[key], second[key]) for key in first}
        if isinstance(first, slice):
            return slice(*merge_arguments(_unpack_slice(first), _unpack_slice(second)))
        if first is second or first == second:
            return second
        if type(first) is not int or [first, second] != [first // BATCH_SIZES[0] * size for size in BATCH_SIZES]:
            raise TraceError("An argument depends on the input or on earlier calls.")
        if batch_size not in nodes:
            nodes.append(batch_size)
        nodes.append(Node(operator.mul, (batch_size, first // BATCH_SIZES[0])))
        return nodes[-1]

    for first, node in zip(small, large, strict=True):
        node.args, node.kwargs = merge_arguments((first.args, first.kwargs), (node.args, node.kwargs))
        if isinstance(node.value, Tensor):
            node.growth = tuple(map(operator.sub, node.value.shape, first.value.shape))
        if node is large[0]:
            continue
        if node.inputs or node.is_random or node.is_modified or node is large[-1]:
            nodes.append(node)
        else:
            constants[node] = torch_internals.tree_map_only(Tensor, Tensor.detach, node.value)
    return nodes


def call_as_node(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Return ``function(*args)``, which a trace records as one call. It may then have a custom backward function."""
    if not isinstance(tracer := get_outermost_mode(), _Tracer):
        return function(*args)
    with torch_internals.disable_function_modes():
        result: Tensor = tracer.__torch_function__(function, (), args)
    return result


class _Tracer(ChannelsLast):
    """It applies no kernel. As the outermost ``ChannelsLast`` mode, it deactivates those of a reference model."""

    def __init__(self) -> None:
        super().__init__()
        self._observer, self._nodes = _OperatorObserver(), list[Node]()
        self._producers: dict[Tensor, tuple[Node, bool]] = {}
        """For a tensor, the last node that returned it, and whether it required gradients then."""
        self._versions: dict[Node, int] = {}
        self._external_versions: dict[Tensor, int] = {}
        self._variables: set[Node] = set()
        """The nodes that depend on the values of the input, or on random draws."""

    def record_calls(self, function: Callable[[Tensor], Sequence[Any]], x: Tensor) -> list[Node]:
        self._add_node(Node(torch.clone, value=x))
        self._variables.update(self._nodes)
        with torch.enable_grad(), self, self._observer:
            outputs = function(x)
        self._add_node(Node(list, (self._replace_tensors(list(outputs)),)))
        if self._observer.failure:  # the function may have caught the exception
            raise TraceError(self._observer.failure)
        if any(torch_internals.get_version(tensor) != version for tensor, version in self._external_versions.items()):
            raise TraceError("It writes to a tensor from outside the trace.")
        for node, version in self._versions.items():
            node.is_modified = version != torch_internals.get_version(node.value)
        for node in reversed(self._nodes):
            if node.function is operator.getitem:
                node.args[0].is_modified |= node.is_modified
        return self._nodes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, observer = getattr(func, "__name__", ""), kwargs or {}, self._observer
        node = Node(func, *self._replace_tensors((args, kwargs)))
        is_variable = any(map(self._is_variable, node.inputs))
        if func is call_translation or name in LAYOUT_READERS or (is_variable and name in ("numpy", "__array__")):
            raise observer.record_failure(f"It calls {name}.")
        observer.reset_flags(is_expected=True)
        try:
            node.value = result = func(*args, **kwargs)
            if name in METADATA_READERS and isinstance(result, METADATA_TYPES):
                return result
            node.is_random = observer.is_random
            if not torch.is_grad_enabled():
                node.args, node.function = (func, *node.args), call_without_gradient
            if name == "__setitem__":
                self._add_node(node)
                self._add_node(Node(_select_first, (self._producers[args[0]][0], node), value=args[0]))
            elif not (is_variable or _contains_only_tensors(result)) and name in CONSTANT_READERS:
                return result
            elif observer.reads_scalar and isinstance(result, int | float):
                self._add_node(node)
                self._add_node(Node(_check_scalar, (node, result)))
            elif not _contains_only_tensors(result):
                raise observer.record_failure(f"The result of {name} leaves torch.")
            elif observer.was_used or not args or result is not args[0] or name.endswith("_"):
                self._add_node(node)
            return result
        finally:
            observer.reset_flags(is_expected=False)

    def _is_variable(self, node: Node) -> bool:
        is_modified = node in self._versions and self._versions[node] != torch_internals.get_version(node.value)
        return is_modified or node in self._variables

    def _add_node(self, node: Node) -> None:
        self._nodes.append(node)
        if node.is_random or any(map(self._is_variable, node.inputs)):
            self._variables.add(node)
        if isinstance(value := node.value, Tensor):
            if value.is_inference():
                raise self._observer.record_failure("It runs in inference mode.")
            self._producers[value] = node, value.requires_grad
            self._versions[node] = torch_internals.get_version(value)
        elif isinstance(value, list | tuple):
            self._nodes.append(Node(_check_length, (node, len(value))))
            for index, item in enumerate(value):
                self._add_node(Node(operator.getitem, (node, index), value=item))

    def _replace_tensors(self, value: Any) -> Any:
        """Return ``value`` with a node for each tensor that the trace produced."""
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._replace_tensors, value))
        if isinstance(value, dict):
            return {key: self._replace_tensors(item) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(*self._replace_tensors(_unpack_slice(value)))
        if not isinstance(value, Tensor):
            return value
        if value not in self._producers:
            self._external_versions.setdefault(value, torch_internals.get_version(value))
            return value
        node, requires_grad = self._producers[value]
        if value.requires_grad != requires_grad:
            raise self._observer.record_failure("A tensor has a custom backward function.")
        return node


class _OperatorObserver(torch_internals.DispatchMode):
    """Describes the ATen operators of the current call."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.failure: str | None = None
        self.reset_flags(is_expected=False)

    def reset_flags(self, is_expected: bool) -> None:
        self.is_expected, self.was_used, self.is_random, self.reads_scalar = is_expected, False, False, False

    def record_failure(self, reason: str) -> TraceError:
        self.failure = reason
        return TraceError(reason)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_mask_index = func is not torch.ops.aten.index.Tensor or any(
            index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
        )
        is_expected = self.is_expected or func is torch.ops.aten.lift_fresh.default  # from an array, which is constant
        if not is_expected or (torch.Tag.dynamic_output_shape in func.tags and is_mask_index):
            raise self.record_failure(f"{func} runs outside a torch call, or its shape depends on values.")
        self.was_used = True
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name()
        self.reads_scalar |= torch.Tag.data_dependent_output in func.tags
        return func(*args, **kwargs or {})


def call_without_gradient(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return function(*args, **kwargs)


def map_nodes(value: Any, function: Callable[[Node], Any]) -> Any:
    """Return ``value``, an argument of a node, with ``function`` applied to the nodes in it."""
    if isinstance(value, Node):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([map_nodes(item, function) for item in value])
    if isinstance(value, dict):
        return {key: map_nodes(item, function) for key, item in value.items()}
    return slice(*map_nodes(_unpack_slice(value), function)) if isinstance(value, slice) else value


def _iterate_nodes(values: Any) -> Iterator[Node]:
    nodes: list[Node] = []
    map_nodes(list(values), nodes.append)
    return iter(nodes)


def _unpack_slice(value: slice) -> tuple[Any, Any, Any]:
    return value.start, value.stop, value.step


def _contains_only_tensors(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(item is None or _contains_only_tensors(item) for item in value)
    return isinstance(value, Tensor)


def _select_first(first: Tensor, _: object) -> Tensor:
    return first


def _check_scalar(actual: float, expected: float) -> None:
    if actual != expected:
        raise TraceError(f"The function read {actual} from a tensor, and {expected} in the trace.")


def _check_length(actual: Sequence[Any], expected: int) -> None:
    if len(actual) != expected:
        raise TraceError(f"A call returned {len(actual)} tensors, and {expected} in the trace.")
