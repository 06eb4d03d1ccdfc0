"""The array that feature code sees during a trace, and the dispatch of library calls on it."""

import math
import operator
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shaketable.models.array_code import elementwise, reductions, signals, structure
from shaketable.models.array_code.estimator_calls import find_estimator_translation
from shaketable.models.array_code.indexing import Index, find_nonzero, get_item, set_item
from shaketable.models.array_code.libraries import EQUIVALENTS
from shaketable.models.array_code.numerical import ObjectResultError, call_numerically
from shaketable.models.array_code.relaxations import RELAXATIONS, THRESHOLDS, interpolate_table, relax_peaks
from shaketable.models.array_code.tracing import (
    TRACE,
    TraceEscape,
    list_leaves,
    map_leaves,
    read_uniform_value,
    to_inexact,
    to_tensor,
)
from shaketable.models.translation import RELAXATION_WIDTH, TranslationError

_EQUIVALENTS: dict[str, Callable[..., Any]] = (
    elementwise.EQUIVALENTS | reductions.EQUIVALENTS | signals.EQUIVALENTS | structure.EQUIVALENTS | EQUIVALENTS
)
_METHODS = frozenset(
    [
        "all",
        "any",
        "argmax",
        "argmin",
        "argsort",
        "argpartition",
        "clip",
        "conj",
        "conjugate",
        "copy",
        "cumprod",
        "cumsum",
        "diagonal",
        "dot",
        "max",
        "mean",
        "min",
        "nonzero",
        "prod",
        "repeat",
        "round",
        "searchsorted",
        "squeeze",
        "std",
        "sum",
        "swapaxes",
        "take",
        "trace",
        "var",
    ]
)


@lru_cache(maxsize=1)
def _index_equivalents(module_count: int) -> dict[int, str]:
    """Map the id of each imported library function that has an equivalent to its name. Imports change the cache key."""
    names = {}
    for name in _EQUIVALENTS:
        package, *attributes = name.split(".")
        function = sys.modules.get(package)
        for attribute in attributes:  # without getattr, which would import SciPy's lazy submodules
            function = getattr(function, "__dict__", {}).get(attribute)
        if function is not None:
            names[id(function)] = name
    return names


def get_step_name(function: Any) -> str:
    """Return the name under which ``function`` is reported, without private modules."""
    if isinstance(function, partial):
        return get_step_name(function.func)
    modules = (getattr(function, "__module__", None) or "").split(".")
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", type(function).__qualname__)
    return ".".join([*(module for module in modules if module and module[0] != "_"), name.rpartition("<locals>.")[2]])


class Wrapper:
    """An object that stands in for another during a trace."""

    def unwrap(self) -> Any:
        """Return the tensor, array or object that this one stands in for."""
        raise NotImplementedError


def unwrap_tree(tree: Any) -> Any:
    """Return ``tree`` with each ``Wrapper`` unwrapped."""
    return map_leaves(lambda leaf: leaf.unwrap() if isinstance(leaf, Wrapper) else leaf, tree)


def _unwrap_relaxed(leaf: Any) -> Any:
    if isinstance(leaf, TracedArray) and leaf.relaxed is not None:
        return leaf.relaxed
    return leaf.unwrap() if isinstance(leaf, Wrapper) else leaf


def _unwrap_with_relaxed_gradient(leaf: Any) -> Any:
    if isinstance(leaf, TracedArray) and (relaxed := leaf.relaxed) is not None:
        return to_inexact(leaf.unwrap()).detach() + (relaxed - relaxed.detach()).nan_to_num()
    return unwrap_tree(leaf)


def _is_integer_array(value: Any) -> bool:
    return isinstance(value, TracedArray) and value.dtype.kind in "iu"


def wrap_tree(tree: Any) -> Any:
    """Return ``tree`` with each tensor and numeric array as a ``TracedArray``."""

    def wrap_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return TracedArray(to_tensor(leaf))
        return TracedArray(leaf) if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc" else leaf

    return map_leaves(wrap_leaf, tree)


def is_traced(tree: Any) -> bool:
    """Return whether a leaf of ``tree`` depends on the input."""
    return any(isinstance(leaf, Tensor) for leaf in list_leaves(unwrap_tree(tree)))


def apply_equivalent(equivalent: Callable[..., Any], args: Any, kwargs: Any, name: str = "") -> Any:
    """Call ``equivalent`` on the values, and on the relaxed values if there are any or ``name`` is a threshold."""
    plain_args, plain_kwargs = unwrap_tree((args, kwargs))
    result = wrap_tree(equivalent(*plain_args, **plain_kwargs))
    if record_call := TRACE.get().record_call:
        is_discrete = all(isinstance(arg, int | np.integer) or _is_integer_array(arg) for arg in args[:2])
        record_call(name, map_leaves(_unwrap_with_relaxed_gradient, args), plain_kwargs, is_discrete)
    if RELAXATION_WIDTH.get() > 0 and (
        name in THRESHOLDS
        or any(isinstance(leaf, TracedArray) and leaf.relaxed is not None for leaf in list_leaves((args, kwargs)))
    ):
        relaxed_args, relaxed_kwargs = map_leaves(_unwrap_relaxed, (args, kwargs))
        try:
            relaxed = RELAXATIONS.get(name, equivalent)(*relaxed_args, **relaxed_kwargs)
        except (TypeError, RuntimeError, IndexError):  # the function takes only integers or booleans
            return result
        for array, tensor in zip(list_leaves(result), list_leaves(relaxed), strict=False):
            is_real = isinstance(tensor, Tensor) and tensor.is_floating_point()
            if is_real and isinstance(array, TracedArray) and tensor.shape == array.shape:
                array._relaxed = tensor.abs() if array.dtype == bool else tensor  # true is any value other than 0
    return result


def call_library(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` itself on constants, its equivalent on traced values, or else the numerical method."""
    if isinstance(output := kwargs.get("out"), tuple | TracedArray):
        del kwargs["out"]
        output = output[0] if isinstance(output, tuple) else output
        if not isinstance(output, TracedArray):
            raise TraceEscape("out= is an array that the trace did not create")
        mask = kwargs.pop("where", True)
        output[...] = call_library(np.where, mask, call_library(function, *args, **kwargs), output)
        return output
    if (intercept := TRACE.get().intercept_call) and (result := intercept(function, args, kwargs)) is not None:
        return result
    if isinstance(function, types.MethodType):
        if (translation := find_estimator_translation(function)) and len(args) == 1 and not kwargs and is_traced(args):
            with suppress(TranslationError):
                return apply_equivalent(translation, args, {})
        function, args = function.__func__, (function.__self__, *args)
    name = _index_equivalents(len(sys.modules)).get(id(function), "")
    if name == "numpy.where" and is_traced(args[1:]):  # a guard, whose relaxation would distort the branches' gradients
        args = wrap_tree(unwrap_tree(args[0])), *args[1:]
    if (result := _call_on_selection(name, args, kwargs)) is not None:
        return result
    plain_args, plain_kwargs = unwrap_tree((args, kwargs))
    if not any(isinstance(leaf, Tensor) for leaf in list_leaves((plain_args, plain_kwargs))):
        return wrap_tree(function(*plain_args, **plain_kwargs))
    if name:
        try:
            result = apply_equivalent(_EQUIVALENTS[name], args, kwargs, name)
            if name == "scipy.signal.find_peaks" and RELAXATION_WIDTH.get() > 0:
                peaks, signal = result[0].unwrap(), to_tensor(plain_args[0])
                mask = TracedArray(to_tensor(np.isin(np.arange(len(signal)), peaks)))
                mask._relaxed = relax_peaks(signal, *plain_args[1:2], **plain_kwargs)
                return Selection(TracedArray(np.arange(len(signal))), mask, peaks), result[1]
            for argument in args if isinstance(function, np.ufunc) else ():
                result = argument.convert_result(result) if isinstance(argument, TracedArray) else result
            return result
        except Exception:  # an option that the equivalent does not cover; the original raises the caller's own errors
            pass
    return call_untranslated(name or get_step_name(function), function, *plain_args, **plain_kwargs)


def call_untranslated(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` as the numerical step ``name``, or defer the step if its result is not made of arrays."""
    args, kwargs = unwrap_tree((args, kwargs))
    try:
        return wrap_tree(call_numerically(name, function, args, kwargs))
    except ObjectResultError:
        return DeferredObject(name, lambda arguments: function(*arguments[0], **arguments[1]), (args, kwargs))


def _call_on_selection(name: str, args: Any, kwargs: Any) -> Any:
    """Create or reduce a ``Selection`` without computing its length. Return None for any other call."""
    if len(args) != 1 or kwargs or not isinstance(array := args[0], TracedArray):
        return None
    if isinstance(array, Selection) and array.is_deferred:
        if name == "numpy.size":
            return array.size
        if name in ("numpy.sum", "numpy.mean"):
            total = call_library(np.where, array.mask, array.source, 0).sum()
            return total if name == "numpy.sum" else total / TracedArray(array.size.unwrap())
    elif name in ("numpy.where", "numpy.nonzero", "numpy.flatnonzero") and array.ndim == 1 and is_traced(array):
        indices = Selection(TracedArray(np.arange(len(array))), array.astype(bool))
        return indices if name == "numpy.flatnonzero" else (indices,)
    return None


def _build_index(index: Any) -> Index:
    def convert_component(component: Any) -> Any:
        if isinstance(component, slice):
            bounds = component.start, component.stop, component.step
            return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
        component = unwrap_tree(component)
        return to_tensor(component) if is_traced(component) else component

    return Index(tuple(map(convert_component, index if isinstance(index, tuple) else (index,))))


class TracedArray(Wrapper):
    """An array with NumPy's interface. It holds a tensor if it depends on the input, and a NumPy array otherwise.

    Assignment replaces the held value, so the feature code's own arrays are never modified, and a constant such as
    ``np.zeros(n)`` can receive traced values. A view holds its base and the function that derives it from the base.
    """

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Any) -> None:
        self._value = value
        self._relaxed: Tensor | None = None
        self._base: TracedArray | None = None
        self._derive: Callable[[Any], Any] = lambda base: base
        self._base_value: Any = None

    def unwrap(self) -> Any:
        if self._base is not None and (base_value := self._base.unwrap()) is not self._base_value:
            view = self._derive(self._base)
            self._value, self._relaxed, self._base_value = view._value, view._relaxed, base_value
        return self._value

    @property
    def relaxed(self) -> Tensor | None:
        """The value with smooth functions in place of thresholds, or None if it depends on no threshold."""
        self.unwrap()
        return self._relaxed

    def convert_result(self, result: Any) -> Any:
        """Return the ``result`` of an elementwise function of this array as the type that it should have."""
        return result

    def _link_view(self, view: Any, derive: Callable[[Any], Any]) -> Any:
        if isinstance(view, TracedArray) and view.ndim:
            view._base, view._derive, view._base_value = self, derive, self.unwrap()
        return view

    def _assign(self, array: "TracedArray") -> None:
        if self._base is None:
            self._value, self._relaxed = array.unwrap(), array.relaxed
        else:
            shape = self._base.shape
            self._base[np.unravel_index(self._derive(np.arange(math.prod(shape)).reshape(shape)), shape)] = array

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, TracedArray) and key.dtype == bool and key.ndim == self.ndim == 1 and is_traced(key):
            return Selection(self.copy(), key.copy())
        index = _build_index(key)
        item = apply_equivalent(get_item, (self, index), {})
        if isinstance(key, TracedArray) and key.relaxed is not None and self.ndim == 1 and not is_traced(self):
            item._relaxed = interpolate_table(self.unwrap(), key.relaxed)
        return self._link_view(item, lambda base: base[index.components]) if index.is_basic else item

    def __setitem__(self, key: Any, value: Any) -> None:
        self._assign(apply_equivalent(set_item, (self, _build_index(key), value), {}, "set_item"))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return partial(call_library, getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if is_traced(self):
            raise TraceEscape(f"ndarray.{name} has no equivalent")
        return getattr(self.unwrap(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        value = self.unwrap()
        if isinstance(value, Tensor):
            if value.is_floating_point() or value.is_complex():
                raise TraceEscape("a traced array was converted to a NumPy array")
            value = read_uniform_value(value)
        return np.array(value, dtype=dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return call_library(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, classes: Any, args: Any, kwargs: Any) -> Any:
        return call_library(function, *args, **kwargs)

    def __bool__(self) -> bool:
        is_true = bool(np.asarray(call_library(np.not_equal, self, 0)))
        if is_traced(self):
            TRACE.get().record_branch(sys._getframe(1), is_true)
        return is_true

    def __index__(self) -> int:
        return operator.index(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self.astype(int)))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __format__(self, specification: str) -> str:
        return "<traced>" if is_traced(self) else format(self.unwrap(), specification)

    def __round__(self, digits: int | None = None) -> Any:
        return self.round().astype(int) if digits is None else self.round(digits)

    def __len__(self) -> int:
        return len(self.unwrap())

    def __iter__(self) -> Iterator[Any]:
        if self.ndim == 1 and is_traced(self):  # one operation, where the gradient of each index would fill an array
            return iter(list(apply_equivalent(torch.unbind, (self,), {})))
        return (self[index] for index in range(len(self)))

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.unwrap().shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return np.dtype(str(self.unwrap().dtype).removeprefix("torch."))

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of the int64 indices to which the equivalent of ``as_strided`` applies."""
        return np.empty(self.shape, np.int64).strides if is_traced(self) else self.unwrap().strides

    @property
    def real(self) -> Any:
        return call_library(np.real, self)

    @property
    def imag(self) -> Any:
        return call_library(np.imag, self)

    @property
    def T(self) -> Any:  # noqa: N802
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        order = (axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes) or None
        return self._link_view(call_library(np.transpose, self, order), lambda base: base.transpose(order))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        view = call_library(np.reshape, self, shape[0] if len(shape) == 1 else shape, **options)
        return self._link_view(view, lambda base: base.reshape(*shape, **options))

    def ravel(self, order: str = "C") -> Any:
        return self.reshape(-1, order=order)

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def astype(self, dtype: Any, **options: Any) -> Any:
        is_truncated = self.dtype.kind == "f" and np.dtype(unwrap_tree(dtype)).kind in "iu"
        return call_library(np.array, call_library(np.trunc, self) if is_truncated else self, dtype=dtype)

    def item(self, *index: int) -> Any:
        value = self.ravel()[index[0] if index else 0] if len(index) < 2 else self[index]
        return value if isinstance(value, TracedArray) else value.item()

    def tolist(self) -> Any:
        if not is_traced(self):
            return self.unwrap().tolist()
        return self if self.ndim == 0 else [row if self.ndim == 1 else row.tolist() for row in self]

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **options: Any) -> None:
        self._assign(call_library(np.sort, self, axis))


class Selection(TracedArray):
    """``source[mask]`` for a traced one-dimensional ``mask``, computed only when its elements are needed.

    Its length differs between examples, but its size, sum and mean can be computed for the whole batch at once.
    """

    def __init__(self, source: TracedArray, mask: TracedArray, value: Any = None) -> None:
        super().__init__(value)
        self.source, self.mask = source, mask

    @property
    def is_deferred(self) -> bool:
        return self._value is None

    def unwrap(self) -> Any:
        if self.is_deferred:
            self._assign(self.source[find_nonzero(self.mask.unwrap())])
        return self._value

    @property
    def size(self) -> Any:
        return self.mask.sum()

    def __getitem__(self, key: Any) -> Any:
        if self.is_deferred and isinstance(key, int) and key in (0, -1) and self.mask.any():
            step = -1 if key else 1
            return self.source[::step][self.mask[::step].argmax()]
        return super().__getitem__(key)


class DeferredObject(TracedArray):
    """The object ``build(arguments)``, such as a spline. The numerical step ends at the first array taken from it."""

    def __init__(self, name: str, build: Callable[[Any], Any], arguments: Any) -> None:
        super().__init__(None)
        self._name, self._build, self._arguments = name, build, arguments

    def _extend(self, name: str, use: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def use_object(arguments: Any, args: Any, kwargs: Any) -> Any:
            return use(self._build(arguments), *args, **kwargs)

        return call_untranslated(name, use_object, self._arguments, args, kwargs)

    def unwrap(self) -> Any:
        if self._value is None:
            self._assign(self._extend(self._name, partial(np.asarray, dtype=float)))
        return self._value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._extend(f"{self._name}.{name}", getattr, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._extend(self._name, operator.call, *args, **kwargs)


def _define_operators() -> None:
    def define_operator(name: str, method: Callable[..., Any]) -> None:
        setattr(TracedArray, f"__{name}__", method)

    def update_in_place(ufunc: Any, self: TracedArray, other: Any) -> Any:
        result = call_library(ufunc, self, other)
        if self.ndim == 0:  # a scalar is immutable
            return result
        self._assign(result)
        return self

    binary = (
        "add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power matmul:matmul "
        "and:bitwise_and or:bitwise_or xor:bitwise_xor"
    )
    others = (
        "lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal neg:negative pos:positive "
        "abs:absolute invert:invert"
    )
    for pair in f"{binary} {others}".split():
        name, ufunc_name = pair.split(":")
        ufunc = getattr(np, ufunc_name)
        define_operator(name, lambda *operands, ufunc=ufunc: call_library(ufunc, *operands))
        if pair in binary.split():
            define_operator(f"r{name}", lambda self, other, ufunc=ufunc: call_library(ufunc, other, self))
            define_operator(f"i{name}", lambda self, other, ufunc=ufunc: update_in_place(ufunc, self, other))


_define_operators()
