"""Records, compares and restores the state of a user's model: its mode, and everything that its calls can modify."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shaketable.core.torch_internals import get_registries

LIBRARIES = (sys.stdlib_module_names - {"__main__", "test"}) | {
    *("shaketable", "torch", "numpy", "scipy", "pandas", "sklearn", "xgboost", "lightgbm", "onnx", "onnxruntime"),
    *("keras", "tensorflow", "jax", "ai_edge_litert", "google", "requests", "httpx", "urllib3", "grpc", "_pytest"),
}
"""Packages whose internals are not traversed: they hold caches, locks and connections that must not be rolled back."""
_MISSING = object()


@contextmanager
def use_eval_mode(*models: nn.Module) -> Iterator[None]:
    """Put the models in eval mode, and restore the mode of each layer on exit."""
    modes = {layer: layer.training for model in models for layer in model.modules()}
    switched = [model for model in models if any(layer.training for layer in model.modules())]
    try:
        for model in switched:
            with suppress(NotImplementedError):  # an exported program has its mode built in
                model.eval()
        yield
    finally:
        for model in switched:
            with suppress(NotImplementedError):
                model.train(modes[model])
        for layer, training in modes.items():
            layer.training = training


@contextmanager
def preserve_state(*models: object) -> Iterator[None]:
    """Restore the models' state on exit, also after an exception."""
    snapshot = StateSnapshot(*models)
    try:
        yield
    finally:
        snapshot.restore_state()


class _Entry(NamedTuple):
    """One mutable object, or one attribute of it."""

    is_modified: Callable[[], bool]
    restore: Callable[[], object]


class StateSnapshot:
    """The mutable objects that are reachable from some models, with their current contents.

    It follows attributes, containers, closures, default arguments, class attributes and the globals that the user's
    functions name. Objects are restored in place, so aliases stay valid. Random generators are not recorded.
    """

    def __init__(self, *models: object) -> None:
        self._entries: list[_Entry] = []
        self._weights: list[tuple[Any, str]] = []
        self._values: dict[int, Tensor] = {}
        visited: dict[int, object] = {}
        pending = list(models)
        while pending:
            value = pending.pop()
            if not isinstance(value, str | int | float | StateSnapshot | None) and id(value) not in visited:
                visited[id(value)] = value
                pending.extend(self._record_value(value))
        self._saved_weights = [self._values.get(id(registry[name])) for registry, name in self._weights]

    def is_modified(self) -> bool:
        return any(entry.is_modified() for entry in self._entries)

    def has_modified_weights(self) -> bool:
        """Return whether the values of a parameter or a buffer differ, whether it was rebound or written in place."""
        return any(
            saved is not None and (name not in registry or not _are_equal(registry[name], saved))
            for (registry, name), saved in zip(self._weights, self._saved_weights, strict=True)
        )

    def restore_state(self) -> None:
        for entry in self._entries:
            if entry.is_modified():
                entry.restore()

    def _record_value(self, value: Any) -> Iterator[object]:
        """Add the entries for ``value``, and yield the objects that it refers to."""
        if isinstance(value, Tensor):
            if not is_lazy(value) and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
                self._values[id(value)] = value.detach().clone()
                self._entries.append(_record_tensor(value, self._values[id(value)]))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not value.dtype.hasobject:
                saved = value.copy()
                entry = _Entry(lambda: value.tobytes() != saved.tobytes(), lambda: np.copyto(value, saved))
                self._entries.append(entry)
        elif isinstance(value, dict | list | deque | set | bytearray):
            self._entries.append(_record_container(value))
            yield from value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            yield from value
        elif isinstance(value, MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, CellType):
            yield self._record_attribute(value, "cell_contents")
        elif isinstance(value, FunctionType):
            yield from self._record_function(value)
        elif isinstance(value, type):
            if _get_package(value) not in LIBRARIES:
                names = [name for name in vars(value) if name == "__call__" or not name.startswith("__")]
                yield from [self._record_attribute(value, name) for name in names]
                yield from value.__bases__
        else:
            yield from self._record_instance(value)

    def _record_function(self, function: FunctionType) -> Iterator[object]:
        if function.__globals__.get("__name__", "").partition(".")[0] in LIBRARIES:
            yield getattr(function, "__wrapped__", None)  # a decorator such as torch.no_grad()
            return
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function))
        names = set(_list_names(function.__code__))
        namespaces = [function.__globals__]
        for value in (function.__globals__.get(name) for name in names):
            if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in LIBRARIES:
                namespaces.append(vars(value))
        for namespace in namespaces:
            self._entries.append(_record_variables(namespace, names))
            yield from [namespace.get(name) for name in names]

    def _record_instance(self, instance: Any) -> Iterator[object]:
        package = _get_package(type(instance))
        if isinstance(instance, nn.Module):
            registries = get_registries(instance)
            if any(weight is not None and is_lazy(weight) for weight in registries["parameters"].values()):
                return  # its first call changes its class, which cannot be undone
            for registry in (registries["parameters"], registries["buffers"]):
                for name, weight in registry.items():
                    self._weights.append((registry, name))
                    yield weight  # a TorchScript module's registry is no dict, so it is not traversed
        elif package in LIBRARIES - {"sklearn", "shaketable"} and not isinstance(instance, SimpleNamespace):
            return
        attributes = getattr(instance, "__dict__", {})
        # The attributes of shaketable's wrappers are caches, but they lead to the user's objects.
        yield from attributes.values() if package == "shaketable" else (attributes, type(instance))
        for base in type(instance).__mro__:
            if "__slots__" in vars(base):
                slots = [name for name, member in vars(base).items() if isinstance(member, MemberDescriptorType)]
                yield from [self._record_attribute(instance, name) for name in slots]

    def _record_attribute(self, owner: object, name: str) -> object:
        def get_value() -> object:
            try:
                return vars(owner).get(name, _MISSING) if isinstance(owner, type) else getattr(owner, name)
            except (AttributeError, ValueError):  # an unassigned slot or closure cell
                return _MISSING

        def restore_value() -> None:
            delattr(owner, name) if saved is _MISSING else setattr(owner, name, saved)

        saved = get_value()
        self._entries.append(_Entry(lambda: get_value() is not saved, restore_value))
        return saved


def _record_tensor(tensor: Tensor, saved: Tensor) -> _Entry:
    storage = tensor.detach()

    def restore_value() -> None:
        tensor.data = storage
        tensor.data.copy_(saved)

    return _Entry(lambda: not _are_equal(tensor, saved), restore_value)


def _record_container(container: Any) -> _Entry:
    def list_items() -> list[object]:
        return [*container, *container.values()] if isinstance(container, dict) else list(container)

    def is_modified() -> bool:
        return len(container) != length or any(new is not old for new, old in zip(list_items(), saved, strict=True))

    def restore_value() -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(saved[:length], saved[length:], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)

    saved, length = list_items(), len(container)
    return _Entry(is_modified, restore_value)


def _record_variables(namespace: dict[str, Any], names: set[str]) -> _Entry:
    saved = {name: namespace.get(name, _MISSING) for name in names}

    def restore_value() -> None:
        for name, value in saved.items():
            namespace.pop(name, None) if value is _MISSING else namespace.update({name: value})

    return _Entry(
        lambda: any(namespace.get(name, _MISSING) is not value for name, value in saved.items()), restore_value
    )


def _are_equal(tensor: Tensor | None, saved: Tensor) -> bool:
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (saved.shape, saved.dtype, saved.device):
        return False
    return tensor.equal(saved) or bool(((tensor == saved) | tensor.isnan() & saved.isnan()).all())


def _list_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in ``code`` and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_names(constant)


def _get_package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]
