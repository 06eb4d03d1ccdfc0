"""Every use of a private torch API. Each has a test, so a torch release that changes one fails in one place."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

MODE_DEPENDENT_LAYERS = _BatchNorm, _DropoutNd
"""The base classes of the layers whose output differs between training and eval mode."""


class DispatchMode(TorchDispatchMode):
    """Intercepts ATen operators in ``__torch_dispatch__``, without the import of Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def disable_function_modes() -> AbstractContextManager[Any]:
    """Return a context in which no ``TorchFunctionMode`` sees a call."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


def disable_dispatch_modes() -> AbstractContextManager[Any]:
    """Return a context in which no ``DispatchMode`` sees an operator."""
    context: AbstractContextManager[Any] = torch._C._DisableTorchDispatch()
    return context


def is_intercepted() -> bool:
    """Return whether a function mode, a dispatch mode, a JIT trace or the compiler sees the current torch calls."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return True
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


@contextmanager
def resolve_lazy_views() -> Iterator[None]:
    """Make operators honour lazy conjugation and negation, which ``__torch_dispatch__`` otherwise turns off."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.Negative, False),
    ):
        yield


def get_schema(operator: Any) -> Any:
    """Return an ATen overload's schema, which has ``arguments`` and ``is_mutable``."""
    return operator._schema


def is_composite(operator: Any) -> bool:
    """Return whether an ATen overload is implemented by calls to other operators."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def get_view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that ``tensor`` is a view of, or None."""
    return tensor._base


def get_version(tensor: Tensor) -> int:
    """Return the number of writes to ``tensor``, or to a view of its memory, since it was created."""
    return tensor._version


def has_backward_hooks(owner: Tensor | nn.Module) -> bool:
    return bool(owner._backward_hooks)


def has_custom_call(module: nn.Module) -> bool:
    """Return whether a forward hook or an instance attribute makes ``module`` differ from its class's ``forward``."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def get_registries(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Return the mutable tables of a module's direct "parameters", "buffers" and "layers", with None and repeats."""
    return {"parameters": module._parameters, "buffers": module._buffers, "layers": module._modules}


def get_non_persistent_buffers(module: nn.Module) -> set[str]:
    """Return the mutable set of the buffer names that ``state_dict`` omits."""
    return module._non_persistent_buffers_set


def iterate_tensors(values: Iterable[object]) -> Iterator[Tensor]:
    """Yield the tensors in nested lists, tuples and dictionaries. It is faster than ``tree_leaves``."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from iterate_tensors(value.values() if isinstance(value, dict) else value)
