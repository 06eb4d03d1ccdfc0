"""The gates of feature code, for the gate search: its branches, flat regions and integer casts.

No gradient shows what lies across them. Each is recorded as a value for one example, which the search drives across a
threshold.
"""

import dis
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.models.array_code.tracing import to_inexact, to_tensor
from shaketable.models.gradients.operators import MAX_NARROW_SIZE
from shaketable.models.translation import GateKind, GateSite

type GateValues = dict[GateSite, Tensor]
type _Gates = Iterator[tuple[GateKind, Tensor]]


class GateRecorder:
    """Collects the gates of one traced example. Those of one line in a loop are the elements of one gate."""

    def __init__(self) -> None:
        self._values: dict[GateSite, list[Tensor]] = {}
        self._handles_nans = False

    def record_call(self, name: str, operands: Sequence[Any], options: dict[str, Any], is_discrete: bool) -> None:
        """Record the gates of the library function ``name``. ``is_discrete`` is true for counts, signs and indices."""
        self._handles_nans |= name in _NAN_HANDLERS
        if name not in _GATE_RULES:
            return
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("shaketable.", "numpy.")):
            frame = frame.f_back
        for kind, value in _GATE_RULES[name](is_discrete, *operands, **options):
            site = GateSite(name, frame.f_code.co_qualname, frame.f_lineno, kind)
            self._values.setdefault(site, []).append(value.reshape(-1))

    def collect_values(self) -> GateValues:
        """Return the value of each gate, shaped (1, elements). A domain is a gate only if NaN is then replaced."""
        return {
            site: torch.cat(values)[None]
            for site, values in self._values.items()
            if self._handles_nans or site.operator not in _PARTIAL_FUNCTIONS
        }


def concatenate_gates(parts: Sequence[tuple[Tensor, GateValues]]) -> GateValues:
    """Join the gates of (outputs, gates) for groups of examples. A gate that an example did not reach is NaN."""
    joined = {}
    for site in dict.fromkeys(site for _, gates in parts for site in gates):
        values = [gates.get(site, outputs.new_zeros(len(outputs), 0)) for outputs, gates in parts]
        size = max(value.shape[1] for value in values)
        joined[site] = torch.cat([F.pad(value, (0, size - value.shape[1]), value=math.nan) for value in values])
    return joined


def has_comparison(function: Any, is_library: Callable[[Any], bool]) -> bool:
    """Return whether the Python code of ``function``, or of what it refers to, compares values by their order."""
    pending, visited = [function], {}
    while pending:
        if id(value := pending.pop()) in visited or is_library(value):
            continue
        visited[id(value)] = value
        if isinstance(value, partial):
            pending += [value.func, *value.args]
        elif isinstance(value, types.MethodType):
            pending += [value.__func__, value.__self__]
        elif isinstance(value, types.FunctionType):
            pending += inspect.getclosurevars(value).nonlocals.values()
            codes = [value.__code__]
            for code in codes:
                codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
                if any(op.opname == "COMPARE_OP" and op.argval[0] in "<>" for op in dis.get_instructions(code)):
                    return True
                referents = [value.__globals__.get(name) for name in code.co_names]
                modules = [vars(module) for module in referents if inspect.ismodule(module) and not is_library(module)]
                pending += [*referents, *(module.get(name) for module in modules for name in code.co_names)]
        elif not inspect.ismodule(value):
            members = vars(value if isinstance(value, type) else type(value)).values()
            pending += [member for member in members if isinstance(member, types.FunctionType)]
    return False


def _is_zero(operand: Any) -> bool:
    return isinstance(operand, int | float) and operand == 0


def _compare_order(offset: float, is_discrete: bool, first: Any, second: Any = 0, **options: Any) -> _Gates:
    """A comparison of many values has a relaxation, which is flat only while they all have the same result."""
    distance = to_inexact(first) - to_inexact(second)
    if distance.numel() <= MAX_NARROW_SIZE:
        yield "switch", distance + offset * is_discrete
    elif not (_is_zero(first) or _is_zero(second)):  # a sign, or a guard such as ``p[p > 0]``
        yield "saturation", torch.minimum(distance.squeeze().amax(-1), -distance.squeeze().amin(-1))


def _compare_equality(is_discrete: bool, first: Any, second: Any, **options: Any) -> _Gates:
    """Equality of real values holds on no open set, and that of booleans follows from the gates before it."""
    distance = to_inexact(first) - to_inexact(second)
    if is_discrete and distance.numel() <= MAX_NARROW_SIZE // 2:
        yield "switch", torch.stack([distance - 0.5, distance + 0.5])


def _reduce_conditions(is_all: bool, is_discrete: bool, a: Any, axis: Any = None, **options: Any) -> _Gates:
    """The count of relaxed conditions that decide ``any`` or ``all``. A few conditions are gates themselves."""
    if (conditions := to_tensor(a)).is_floating_point() and conditions.numel() > MAX_NARROW_SIZE:
        yield "switch", (1 - conditions if is_all else conditions.abs()).sum(axis) - 0.5


def _limit_values(is_discrete: bool, a: Any, a_min: Any = None, a_max: Any = None, **options: Any) -> _Gates:
    for sign, bound in ((1, options.get("min", a_min)), (-1, options.get("max", a_max))):
        if bound is not None:
            distance = sign * (to_inexact(a) - to_inexact(bound))
            yield "saturation", distance if distance.numel() <= MAX_NARROW_SIZE else distance.squeeze().amax(-1)


def _select_extremum(bound_name: str, is_discrete: bool, first: Any, second: Any, **options: Any) -> _Gates:
    """The extremum of two traced values is flat nowhere."""
    if isinstance(first, Tensor) != isinstance(second, Tensor):
        value, bound = (first, second) if isinstance(first, Tensor) else (second, first)
        yield from _limit_values(is_discrete, value, **{bound_name: bound})


def _select_index(sign: int, is_discrete: bool, a: Any, axis: Any = None, **options: Any) -> _Gates:
    """Each element's distance from the largest other one."""
    values = sign * to_inexact(a)
    values = values.reshape(-1) if axis is None else values.movedim(axis, -1)
    if values.shape[-1] > 1 and values.numel() <= MAX_NARROW_SIZE:
        first, second = values.topk(2).values.split(1, -1)
        yield "switch", values - second.where(values >= first, first)


def _record_narrow(kind: GateKind, offset: float, is_discrete: bool, a: Any, *args: Any, **options: Any) -> _Gates:
    decimals = options.get("decimals", args[0] if args else 0) if offset else 0
    if (values := to_inexact(a)).numel() <= MAX_NARROW_SIZE and not values.is_complex() and not decimals:
        yield kind, values + offset


_NAN_HANDLERS = {"numpy.nan_to_num", "numpy.isnan", "numpy.isfinite", "math.isnan", "math.isfinite"}
_PARTIAL_FUNCTIONS = {f"numpy.{name}" for name in ("sqrt", "log", "log2", "log10")}
_GATE_RULES: dict[str, Callable[..., _Gates]] = {
    **{f"numpy.{name}": partial(_compare_order, -0.5) for name in ("greater", "less_equal")},
    **{f"numpy.{name}": partial(_compare_order, 0.5) for name in ("greater_equal", "less")},
    **{f"numpy.{name}": _compare_equality for name in ("equal", "not_equal")},
    **{f"numpy.{name}": partial(_select_extremum, "min") for name in ("maximum", "fmax")},
    **{f"numpy.{name}": partial(_select_extremum, "max") for name in ("minimum", "fmin")},
    **{f"numpy.{name}": partial(_record_narrow, "switch", 0) for name in ("sign", "signbit", "heaviside")},
    **{f"numpy.{name}": partial(_record_narrow, "staircase", 0.5) for name in ("round", "around", "rint")},
    **{f"numpy.{name}": partial(_record_narrow, "staircase", 0) for name in ("floor", "ceil")},
    **dict.fromkeys(("numpy.trunc", "math.floor", "math.ceil"), partial(_record_narrow, "index", 0)),
    **dict.fromkeys(_PARTIAL_FUNCTIONS, partial(_record_narrow, "switch", 0)),
    "numpy.any": partial(_reduce_conditions, False),
    "numpy.all": partial(_reduce_conditions, True),
    "numpy.clip": _limit_values,
    "numpy.argmax": partial(_select_index, 1),
    "numpy.argmin": partial(_select_index, -1),
}
"""For each library function, yields the kind and the value of its gates."""
