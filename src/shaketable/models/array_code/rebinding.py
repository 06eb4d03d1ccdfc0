"""Copies of feature code in which every name refers to a traced equivalent. The originals are never modified."""

import builtins
import enum
import inspect
import sys
import types
from collections.abc import Callable
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from shaketable.models.array_code.arrays import (
    Selection,
    TracedArray,
    Wrapper,
    call_library,
    call_untranslated,
    get_step_name,
    is_traced,
    unwrap_tree,
    wrap_tree,
)
from shaketable.models.array_code.frames import build_frame, build_series, concatenate_frames
from shaketable.models.array_code.gates import has_comparison
from shaketable.models.array_code.tracing import TRACE, TraceEscape, map_leaves

LIBRARIES = frozenset(
    {"numpy", "scipy", "pywt", "pandas", "sklearn", "xgboost", "lightgbm", "torch", "math", "cmath", "statistics"}
)
"""The packages whose functions are replaced or treated numerically. The code of any other package is traced."""
_TRANSPARENT_PACKAGES = (sys.stdlib_module_names - LIBRARIES) | {"tqdm"}
_EQUIVALENTS_PACKAGE = "shaketable.models.array_code.libraries"


def _get_package(value: Any) -> str:
    if isinstance(value, types.FunctionType):  # functools.wraps changes __module__, but not the globals
        module = value.__globals__.get("__name__", "")
    else:
        module = (value if isinstance(value, type | types.BuiltinFunctionType) else type(value)).__module__
    return "" if module in (None, "__main__") else str(module).partition(".")[0]


def record_hidden_branches(function: Any) -> None:
    """Mark an untraced ``function`` as approximate if it may branch, since finite differences see only one side."""

    def is_library(value: Any) -> bool:
        package = value.__name__.partition(".")[0] if isinstance(value, types.ModuleType) else _get_package(value)
        return not isinstance(value, partial | types.MethodType) and package in LIBRARIES | _TRANSPARENT_PACKAGES | {
            "shaketable"
        }

    records = TRACE.get().records
    if (name := get_step_name(function)) not in records.numerical and has_comparison(function, is_library):
        records.approximate[f"{name} (a comparison in code that is not traced)"] = None


def _find_extremum(builtin: Callable[..., Any], ufunc: Any, reduction: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        return builtin(*args, **kwargs)
    if len(args) == 1 and isinstance(args[0], TracedArray):
        return call_library(reduction, args[0], 0)
    values = list(args[0] if len(args) == 1 else args)
    if any(isinstance(value, tuple | list) for value in values) or not is_traced(values):
        return builtin(values)
    return reduce(partial(call_library, ufunc), values)


def _convert_scalar(kind: type, *args: Any) -> Any:
    return (
        args[0].astype(kind).reshape(())
        if args and isinstance(args[0], TracedArray) and is_traced(args)
        else kind(*args)
    )


def _apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    rows = call_library(np.moveaxis, arr, axis, -1)
    results = call_library(np.array, [func1d(row, *args, **kwargs) for row in rows.reshape(-1, rows.shape[-1])])
    results = results.reshape(rows.shape[:-1] + results.shape[1:])
    result_axes = list(range(rows.ndim - 1, results.ndim))
    return call_library(np.moveaxis, results, result_axes, [axis % rows.ndim + i for i in range(len(result_axes))])


def _run_sequentially(*args: Any, **options: Any) -> Any:
    return lambda tasks: [function(*args, **kwargs) for function, args, kwargs in tasks]


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "builtins.float": partial(_convert_scalar, float),
    "builtins.int": partial(_convert_scalar, int),
    "builtins.max": partial(_find_extremum, max, np.maximum, np.max),
    "builtins.min": partial(_find_extremum, min, np.minimum, np.min),
    "builtins.len": lambda value: value.size if isinstance(value, Selection) else len(value),
    "builtins.sum": lambda values, start=0: (
        start + values.sum(0) if isinstance(values, TracedArray) else sum(values, start)
    ),
    "builtins.sorted": lambda values, **options: (
        list(call_library(np.sort, values))
        if isinstance(values, TracedArray) and not options
        else sorted(values, **options)
    ),
    "numpy.apply_along_axis": _apply_along_axis,
    "numpy.fromiter": lambda iter, dtype, count=-1: call_library(np.array, list(iter), dtype),
    "pandas.DataFrame": build_frame,
    "pandas.Series": build_series,
    "pandas.concat": concatenate_frames,
    "joblib.Parallel": _run_sequentially,
    "joblib.delayed": lambda function: lambda *args, **kwargs: (function, args, kwargs),
}


def _find_override(value: Any) -> Callable[..., Any] | None:
    name = getattr(value, "__name__", None)
    for package in ("builtins", "numpy", "pandas", "joblib"):
        if (override := _OVERRIDES.get(f"{package}.{name}")) and getattr(
            sys.modules.get(package), str(name), None
        ) is value:
            return override
    return None


def _check_instance(instance: Any, classes: Any) -> bool:
    if isinstance(instance, TracedArray):
        instance = np.empty((0,) * instance.ndim, instance.dtype)[()]
    return isinstance(instance.unwrap() if isinstance(instance, Proxy) else instance, unwrap_tree(classes))


class _Globals(dict[str, Any]):
    """A module's global names, each rebound on first use."""

    def __init__(self, originals: dict[str, Any], rebinder: "Rebinder") -> None:
        super().__init__(
            {name: originals[name] for name in ("__name__", "__package__", "__spec__") if name in originals}
        )
        self["__builtins__"] = rebinder.builtins
        self.originals, self.rebinder = originals, rebinder

    def __missing__(self, name: str) -> Any:
        self[name] = self.rebinder.rebind(self.originals[name])
        return self[name]


class Rebinder:
    """Rebinds the objects that one traced call reaches. An object is rebound once, so that references stay shared."""

    def __init__(self) -> None:
        self._rebound: dict[int, tuple[Any, Any]] = {}
        self._globals: dict[int, _Globals] = {}
        self.builtins = vars(builtins) | {"__import__": lambda *args: self.rebind(__import__(*args))}
        for name in _OVERRIDES:
            if (attribute := name.removeprefix("builtins.")) != name:
                self.builtins[attribute] = Proxy(getattr(builtins, attribute), self)
        self.builtins["isinstance"] = _check_instance
        self.builtins["super"] = self._build_super

    def _build_super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe(1)
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return Proxy(super(*unwrap_tree(args)), self)

    def rebind(self, value: Any) -> Any:
        """Return the stand-in for ``value``."""
        if id(value) not in self._rebound:
            self._rebound[id(value)] = value, map_leaves(self._rebind_leaf, value)
        return self._rebound[id(value)][1]

    def _rebind_leaf(self, value: Any) -> Any:
        if isinstance(value, Wrapper | np.generic | np.dtype | enum.Enum):
            return value
        if isinstance(value, np.ndarray):
            return wrap_tree(value)
        if isinstance(value, partial):
            return partial(self.rebind(value.func), *self.rebind(value.args), **self.rebind(value.keywords))
        if isinstance(value, types.MethodType):
            # scikit-learn wraps the ``transform`` of every subclass, to convert its output.
            function = inspect.unwrap(value.__func__, stop=lambda wrapper: _get_package(wrapper) not in LIBRARIES)
            if _get_package(function) not in LIBRARIES:
                return types.MethodType(self.rebind(function), self.rebind(value.__self__))
        if isinstance(value, type) and issubclass(value, BaseException | tuple | enum.Enum):
            return value
        is_routine = isinstance(value, types.ModuleType | types.MethodType) or hasattr(type(value), "cache_info")
        if is_routine or _find_override(value) or _get_package(value) not in _TRANSPARENT_PACKAGES:
            return self._rebound.setdefault(id(value), (value, Proxy(value, self)))[1]
        if isinstance(value, types.SimpleNamespace):
            return types.SimpleNamespace(**self.rebind(vars(value)))
        return value

    def copy_function(self, function: types.FunctionType) -> Callable[..., Any]:
        """Return a copy of ``function`` whose globals, closure and defaults are rebound."""
        if id(function.__globals__) not in self._globals:
            self._globals[id(function.__globals__)] = _Globals(function.__globals__, self)
        closure = tuple(types.CellType(self.rebind(cell.cell_contents)) for cell in function.__closure__ or ())
        namespace = self._globals[id(function.__globals__)]
        copy = types.FunctionType(function.__code__, namespace, None, self.rebind(function.__defaults__), closure)
        copy.__kwdefaults__ = self.rebind(function.__kwdefaults__)
        return copy


class Proxy(Wrapper):
    """Stands in for a module, function, class or instance. Attributes that the feature code sets stay on the proxy."""

    def __init__(self, original: Any, rebinder: Rebinder) -> None:
        self._original, self._rebinder = original, rebinder
        rebinder._rebound.setdefault(id(original), (original, self))

    def unwrap(self) -> Any:
        return self._original

    def __getattr__(self, name: str) -> Any:
        original = self._original
        if not isinstance(original, type | types.ModuleType):
            descriptor = inspect.getattr_static(type(original), name, None)
            getter = descriptor.func if isinstance(descriptor, cached_property) else getattr(descriptor, "fget", None)
            if getter is not None and not self._is_library:
                return self._rebinder.rebind(getter)(self)
        value = getattr(original, name)
        if self._is_equivalent and callable(value):
            return lambda *args, **kwargs: self._wrap_result(value(*unwrap_tree(args), **unwrap_tree(kwargs)))
        return self._wrap_result(value) if self._is_equivalent else self._rebinder.rebind(value)

    @property
    def _is_equivalent(self) -> bool:
        """Whether the original is an object that an equivalent returned, such as a wavelet packet tree."""
        return type(self._original).__module__.startswith(_EQUIVALENTS_PACKAGE)

    @property
    def _is_library(self) -> bool:
        return self._is_equivalent or _get_package(self._original) in LIBRARIES

    def _wrap_result(self, result: Any) -> Any:
        def wrap_leaf(leaf: Any) -> Any:
            is_opaque = type(leaf).__module__.startswith((_EQUIVALENTS_PACKAGE, "scipy", "sklearn", "pywt"))
            return Proxy(leaf, self._rebinder) if is_opaque or isinstance(leaf, np.vectorize | np.poly1d) else leaf

        return map_leaves(wrap_leaf, wrap_tree(result))

    @cached_property
    def _traced_function(self) -> Callable[..., Any] | None:
        """The traced form of the original, or None if it has no Python code to trace."""
        original = self._original
        if self._is_library:
            return None
        if isinstance(original, type):
            return self._construct
        function = getattr(original, "py_func", original)  # the source of a function that Numba compiled
        if isinstance(function, types.FunctionType):
            return self._rebinder.copy_function(function)
        method = inspect.getattr_static(type(original), "__call__", None)
        return partial(self._rebinder.rebind(method), self) if isinstance(method, types.FunctionType) else None

    def _construct(self, *args: Any, **kwargs: Any) -> Any:
        instance = Proxy(object.__new__(self._original), self._rebinder)
        if isinstance(initializer := self._original.__init__, types.FunctionType):
            self._rebinder.copy_function(initializer)(instance, *args, **kwargs)
        return instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = self._original
        if override := _find_override(original):
            return override(*args, **kwargs)
        try:
            if self._traced_function is not None:
                return self._traced_function(*args, **kwargs)
        except (Exception, TraceEscape):
            if is_traced((args, kwargs)):
                record_hidden_branches(original)
            return call_untranslated(get_step_name(original), original, *args, **kwargs)
        return self._wrap_result(call_library(original, *args, **kwargs))

    def __getitem__(self, key: Any) -> Any:
        if self._original is np.r_ or self._original is np.c_:
            parts = key if isinstance(key, tuple) else (key,)
            if not any(isinstance(part, str | slice) for part in parts):
                return call_library(np.hstack if self._original is np.r_ else np.column_stack, parts)
        return self._wrap_result(self.__getattr__("__getitem__")(key))

    def __setattr__(self, name: str, value: Any) -> None:
        if "_original" in vars(self) and name != "_rebinder" and self._is_equivalent:
            setattr(self._original, name, unwrap_tree(value))
        else:
            super().__setattr__(name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._is_equivalent:
            raise TraceEscape(f"item assignment would modify a {type(self._original).__name__}")
        self._original[key] = unwrap_tree(value)

    def __len__(self) -> int:
        return len(self._original)

    def __bool__(self) -> bool:
        return bool(self._original)

    def __iter__(self) -> Any:
        return map(self._wrap_result if self._is_library else self._rebinder.rebind, iter(self._original))

    def __eq__(self, other: object) -> Any:
        return self._original == unwrap_tree(other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __or__(self, other: Any) -> Any:
        return self._original | unwrap_tree(other)

    __ror__ = __or__
