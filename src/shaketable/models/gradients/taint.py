"""Taint tracking from a model's input to its reading, at the ATen level.

Every storage that depends on the input has a shadow: a floating-point copy with a separate autograd graph. Views,
``detach``, ``no_grad``, custom backward functions and exported programs therefore hide nothing. A discrete operator
gets a surrogate gradient and is recorded as a gate. An operator that is not understood is recorded as opaque.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import inf
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shaketable.core import torch_internals
from shaketable.core.reading import ModelFunction, Reading
from shaketable.core.torch_internals import iterate_tensors
from shaketable.models.gradients import operators
from shaketable.models.gradients.operators import MAX_NARROW_SIZE, Cell, create_sign_cell
from shaketable.models.gradients.unmasking import enable_autograd, fit_linear_filter
from shaketable.models.translation import GATE_OBSERVER, GateSite, call_translation, set_variable

SATURATION_LEAK = 0.1
"""The surrogate derivative in the flat region of an active saturation."""
MAX_FILTER_ERROR = 0.01
"""The relative RMS error up to which a waveform from NumPy counts as a linear filter of the exported one."""


class CallSite(NamedTuple):
    """Identifies one operator call across traces, even if they take different branches."""

    operator: str
    function: str
    line: int
    occurrence: int

    def __str__(self) -> str:
        return f"{self.operator} in {self.function}"


@dataclass
class Gate:
    cell: Cell
    kind: Literal["switch", "staircase", "saturation"]
    is_wide: bool
    is_active: bool = True
    """False for a saturation whose flat elements are those of an ordinary layer."""
    is_index: bool = False
    """Whether it selects a table entry or a branch, so that no gradient predicts the effect of crossing it."""


class Shadow(NamedTuple):
    storage: Any
    """Referenced so that its id is not reused during the trace."""
    values: Tensor
    sites: frozenset[CallSite]
    is_norm: bool
    """Whether it is a multiple of a norm, which is zero at isolated points only."""
    softmax_sites: frozenset[CallSite]
    """The softmax whose output it is, possibly copied or clamped. A logarithm cancels that saturation."""


class TaintTracer(torch_internals.DispatchMode):
    """Runs a model with unchanged values and relaxed gradients. ``width`` scales the surrogates of comparisons."""

    def __init__(self, width: float = 1.0, relax_narrow_gates: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.width, self.relax_narrow_gates = width, relax_narrow_gates
        self.gates: dict[CallSite, Gate] = {}
        """The gates of the last call that lie on a path to the reading or to Python control flow."""
        self.opaque_operators: set[str] = set()
        """The operators on such a path, in any call, that have neither a valid gradient nor a relaxation."""
        self.has_control_flow = False
        self.ignores_exports = False
        self._shadows: dict[int, Shadow] = {}

    def wrap_model(self, model: ModelFunction) -> ModelFunction:
        def call_traced(x: Tensor) -> Reading:
            self.gates, self._batch_size = {}, len(x)
            self._occurrences: Counter[tuple[str, str, int]] = Counter()
            self._live_sites: set[CallSite] = set()
            self._opaque_sites: set[CallSite] = set()
            self._domain_sites: set[CallSite] = set()
            self._exports: list[tuple[CallSite, Tensor, frozenset[CallSite]]] = []
            try:
                with torch.enable_grad():
                    signal = x.detach().clone().requires_grad_()
                    self._write_shadow(signal, x, frozenset())
                    with _ExportObserver(self), self:
                        reading = model(signal)
                    self._live_sites |= self._get_sites(reading)
                    reading = reading.map_tensors(lambda part: _attach_gradient(part, self._read_shadow(part)))
            finally:
                self._shadows = {}
            opaque_sites = self._opaque_sites & self._live_sites | {site for site, *_ in self._exports}
            self.opaque_operators.update(map(str, opaque_sites))
            self.gates = {site: gate for site, gate in self.gates.items() if site in self._live_sites}
            return reading if x.requires_grad else reading.map_tensors(Tensor.detach)

        return call_traced

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, is_composite, is_mutable, is_inplace_view) = kwargs or {}, _describe_operator(func)
        tainted = [tensor for tensor in iterate_tensors((args, kwargs)) if self._is_tainted(tensor)]
        if tainted and is_composite:
            with self:  # inference mode does not decompose composite operators
                return func.decompose(*args, **kwargs)
        if tainted and is_mutable and isinstance(args[0], Tensor) and not self._is_tainted(args[0]):
            with torch.inference_mode(False):  # keep the values that the operator overwrites
                self._write_shadow(args[0], self._read_shadow(args[0]).clone(), frozenset())
        result = func(*args, **kwargs)
        if name == "lift_fresh" and self._exports:
            with enable_autograd(), torch_internals.resolve_lazy_views():
                self._import_array(result)
        if not tainted or name in operators.VALUE_INDEPENDENT or is_inplace_view:
            return result
        outputs = list(iterate_tensors([result]))
        if not is_mutable and outputs and all(map(self._is_tainted, outputs)):  # a view
            if _is_discrete(outputs[0]) != _is_discrete(tainted[0]):
                self.opaque_operators.add(str(self._create_site("bit cast")))
            return result
        with enable_autograd(), torch_internals.resolve_lazy_views():
            if outputs:
                self._propagate_taint(func, name, args, kwargs, outputs)
            else:
                for tensor in tainted:
                    self.record_export("item" if name == "local_scalar_dense" else name, tensor)
        return result

    def record_export(self, name: str, tensor: Tensor) -> None:
        """Account for a tensor whose values leave torch. Discrete values are control flow behind known gates."""
        if not self._is_tainted(tensor) or self.ignores_exports:
            return
        sites = self._get_sites(tensor)
        self._live_sites |= sites
        if not _is_discrete(tensor):
            self._exports.append((self._create_site(name), self._read_shadow(tensor), sites))
        elif sites:
            self.has_control_flow = True
            if tensor.dtype != torch.bool or tensor.numel() > self._batch_size:
                self._mark_indices(sites)

    def trace_translation(self, x: Tensor, *arguments: Any) -> Any:
        """Run ``call_translation`` on the shadow of ``x``. The translation relaxes and reports its own gates."""

        def create_output(shadow: Tensor) -> Tensor:
            self._write_shadow(output := shadow.detach().clone(), _to_float(shadow), self._get_sites(x))
            return output

        if not self._is_tainted(x):
            return call_translation(x, *arguments)
        with set_variable(GATE_OBSERVER, self._record_translated_gate):
            outputs = call_translation(self._read_shadow(x), *arguments)
        return torch_internals.tree_map_only(Tensor, create_output, outputs)

    def _record_translated_gate(self, gate_site: GateSite, value: Tensor) -> None:
        location, kind, is_wide = gate_site[:3], gate_site.kind, self._is_wide(value)
        if kind == "switch":
            gate = Gate(create_sign_cell(value), kind, is_wide)
        elif kind == "saturation":
            gate = Gate(operators.create_saturation_cell(value, 0), kind, is_wide, bool((value <= 0).any()))
        else:
            lower = value.detach().floor()
            gate = Gate(Cell(value, lower, lower + 1), "staircase", is_wide, is_index=kind == "index" and not is_wide)
        self._occurrences[location] += 1
        self.gates[site := CallSite(*location, self._occurrences[location])] = gate
        self._live_sites.add(site)

    def _import_array(self, tensor: Tensor) -> None:
        """Reconnect a waveform that returns from NumPy, if a linear filter of the exported one reproduces it."""
        _, source, sites = self._exports[-1]
        if tensor.is_floating_point() and source.shape == tensor.shape and self._is_wide(tensor):
            estimate = fit_linear_filter(source, tensor)
            if estimate is not None and (estimate - tensor).std() < MAX_FILTER_ERROR * tensor.std():
                self._exports.pop()
                self._write_shadow(tensor, _attach_gradient(tensor, estimate), sites)

    def _propagate_taint(self, func: Any, name: str, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        sites, self._new_sites = self._get_sites((args, kwargs)), set[CallSite]()
        if name in operators.FINITENESS_CHECKS or name == "nan_to_num" or _is_finiteness_comparison(name, args):
            for site in sites & self._domain_sites:
                self.gates[site].is_active = True
            if name != "nan_to_num":  # constant, unless an operator leaves its domain
                if sites := sites & self._domain_sites:
                    self._write_shadow(outputs[0], _to_float(outputs[0]), sites)
                return
        surrogate = self._relax_operator(name, args, kwargs, outputs[0])
        if surrogate is not None:
            shadows = [_attach_gradient(outputs[0], surrogate), *map(_to_float, outputs[1:])]
        elif name in operators.CONTINUOUS or name in operators.SELECTIONS or name in operators.SATURATIONS:
            shadows = self._apply_to_shadows(func, name, args, kwargs, outputs)
        else:
            self._new_sites.add(site := self._create_site(name))
            self._opaque_sites.add(site)
            shadows = [_to_float(output) for output in outputs]
        sites, softmax_sites = sites | self._new_sites, frozenset(self._new_sites if name == "softmax" else ())
        if name == "log":
            sites -= self._get_softmax_sites(args[0])
        elif name in ("cat", "clamp", "clone", "to_copy"):
            first, *others = iterate_tensors((args, kwargs))
            softmax_sites = frozenset() if others else self._get_softmax_sites(first)
        is_scaled_norm = name == "div" and isinstance(args[1], float) and self._is_norm(args[0])
        for output, shadow in zip(outputs, shadows, strict=True):
            is_new_index = _is_discrete(output) and output is not outputs[0] and name != "aminmax"
            index_sites = self._record_selection(name, args, output) if is_new_index else set()
            is_norm = name == "linalg_vector_norm" or is_scaled_norm
            self._write_shadow(output, shadow, sites | index_sites, is_norm, softmax_sites)

    def _relax_operator(self, name: str, args: Any, kwargs: Any, output: Tensor) -> Tensor | None:
        """Return a function of the shadows whose gradient replaces that of a discrete operator, or None."""
        if name in operators.CONTINUOUS and name not in ("to_copy", "copy", "div", "index", "index_put"):
            return None
        first, *rest = _map_tensors(args, self._read_shadow)
        if name in operators.COMPARISONS and not first.is_complex():
            is_integer = all(_is_discrete(arg) if isinstance(arg, Tensor) else arg % 1 == 0 for arg in args[:2])
            distance = operators.compute_comparison_distance(name, first, rest[0], is_integer)
            if self._is_norm(args[0]) and isinstance(args[1], int | float) and args[1] == 0 and first.all():
                return distance.detach()  # a guard against division by zero: no open set lies behind it
            return distance if args[0].dtype == torch.bool else self._record_switch(name, distance)
        if name in ("any", "all"):
            dim = rest[0] if rest else None
            terms = first.abs() + first - first.detach() if name == "any" else 1 - first
            count = terms.sum(dim).reshape(output.shape)
            if not self._get_sites(args):
                return cast("Tensor", count.detach())
            return self._record_switch(name, count - 0.5 if name == "any" else 0.5 - count)
        if name in operators.CONNECTIVES and output.dtype == torch.bool:
            return torch.add(first, rest[0])
        if name in operators.NEGATIONS and args[0].dtype == torch.bool:
            return torch.neg(first)
        if name in ("bitwise_xor", "logical_xor") and output.dtype == torch.bool:
            return torch.square(first - rest[0])
        if name == "where":
            return _blend_branches(first, rest[0], rest[1])
        if name == "masked_fill":
            return _blend_branches(rest[0], torch.as_tensor(rest[1]).to(first), first)
        if name == "index_put" and len(rest[0]) == 1 and args[1][0].dtype == torch.bool and rest[1].numel() == 1:
            mask = rest[0][0]
            return _blend_branches(mask.reshape(*mask.shape, *[1] * (first.ndim - mask.ndim)), rest[1].to(first), first)
        if name in ("sign", "sgn", "heaviside", "signbit") and not first.is_complex():
            return self._record_switch(name, -first if name == "signbit" else first)
        if name == "threshold":
            return _blend_branches(self._record_switch(name, first - rest[0]), first, first.new_tensor(rest[1]))
        if name == "hardshrink":
            return torch.mul(first, self._record_switch(name, first.abs() - (rest[0] if rest else 0.5)))
        if name in ("argmax", "argmin"):
            self._new_sites |= self._record_selection(name, args, output)
            return output
        if name in ("bucketize", "searchsorted"):
            value, boundaries = (first, rest[0]) if name == "bucketize" else (rest[0], first)
            if not isinstance(value, Tensor) or boundaries.ndim != 1 or self._is_tainted(args[name == "bucketize"]):
                return None
            spacing = (boundaries[-1] - boundaries[0]) / (len(boundaries) - 1) if len(boundaries) > 1 else 1
            cell = operators.create_interval_cell(value, boundaries)
            return self._record_gate(name, cell, "staircase", value / spacing)
        if name in ("to_copy", "copy"):
            source, value = (args[0], first) if name == "to_copy" else (args[1], rest[0])
            if output.dtype == torch.bool and source.dtype != torch.bool:
                return self._record_switch("bool cast", value.abs())
            if _is_discrete(output) and not _is_discrete(source):
                return self._record_rounding("trunc", value)
            return value.to(output.device).expand_as(output) if _is_discrete(source) or name == "copy" else None
        if name in operators.ROUNDINGS or kwargs.get("rounding_mode"):
            scale = 10.0 ** kwargs.get("decimals", 0)
            mode = kwargs.get("rounding_mode") or name.removesuffix("_divide")
            return cast("Tensor", self._record_rounding(mode, first / rest[0] if rest else first * scale) / scale)
        if name.startswith("fake_quantize_per_tensor_affine_cachemask"):
            return torch.mul(self._record_rounding("round", first / rest[0]), rest[0])
        if name in ("remainder", "fmod", "frac"):
            divisor = rest[0] if rest else 1
            self._record_rounding("floor", first / divisor)
            self._mark_indices(frozenset(self._new_sites))
            return torch.clone(first)
        if name == "index" and first.ndim == 1 and not self._is_tainted(args[0]) and args[1][0].dtype != torch.bool:
            steps = first.diff()
            if len(steps) and ((steps >= 0).all() or (steps <= 0).all()):  # the levels of a quantiser
                return torch.mul(rest[0][0], steps.mean())
        return None

    def _apply_to_shadows(self, func: Any, name: str, args: Any, kwargs: Any, outputs: list[Tensor]) -> list[Tensor]:
        """Run a continuous operator on the shadows. Its integer arguments are either numbers or indices."""
        is_indexing = name.startswith(("index", "scatter", "masked", "gather", "embedding", "take", "put"))

        def substitute_shadow(tensor: Tensor) -> Tensor:
            if is_indexing and _is_discrete(tensor) and tensor is not args[0]:
                self._mark_indices(self._get_sites(tensor))
                return tensor.clone()
            return self._read_shadow(tensor)

        shadow_args, shadow_kwargs = _map_tensors((list(args), kwargs), substitute_shadow)
        if _is_discrete(outputs[0]):
            if is_indexing:
                self._mark_indices(self._get_sites(args))
                return [_to_float(output) for output in outputs]
            shadow_kwargs.pop("dtype", None)
        if name == "sub" and _is_same_view(*args[:2]):  # `x - x.detach()` carries a gradient by design
            shadow_args[1] = shadow_args[1].detach()
        first = shadow_args[0]
        if _describe_operator(func).is_mutable:
            shadow_args[0] = first.clone()
        if "out" in kwargs:
            func = func.overloadpacket
            del shadow_kwargs["out"]
        if torch.Tag.nondeterministic_seeded in func.tags and name == "normal":
            return [_attach_gradient(outputs[0], first)] if isinstance(first, Tensor) else [outputs[0].clone()]
        results = list(iterate_tensors([func(*shadow_args, **shadow_kwargs)]))
        if name in operators.SATURATIONS and not first.is_complex():
            results[0] = self._record_saturation(name, [first, *shadow_args[1:]], results[0])
        elif name in operators.PARTIAL_DOMAIN and not first.is_complex():
            self._record_gate(name, create_sign_cell(first), "switch", None, is_active=False)
            self._domain_sites |= self._new_sites
        # A fused kernel may return workspaces whose shapes depend on the gradient mode.
        return [
            _to_float(results[index] if index < len(results) and results[index].shape == output.shape else output)
            for index, output in enumerate(outputs)
        ]

    def _record_saturation(self, name: str, args: list[Any], result: Tensor) -> Tensor:
        cell = operators.SATURATIONS[name](*args)
        is_flat = cell.lower.isfinite() | cell.upper.isfinite()
        # A few elements are a gate if any is flat. A layer is one only if it has a dead unit or is over 95% flat.
        size = is_flat.numel() / self._batch_size
        if size <= 4:
            is_active = bool(is_flat.any())
        elif name.endswith(("imum", "fmax", "fmin")):
            is_active = bool((cell.value > 0).all() or (cell.value <= 0).all())
        else:
            has_dead_unit = size <= MAX_NARROW_SIZE and len(is_flat) >= 4 and is_flat.all(0).any()
            is_active = bool(has_dead_unit or is_flat.float().mean() > 0.95)
        self._record_gate(name, cell, "saturation", None, is_active)
        if not is_active or name.endswith(("imum", "fmax", "fmin")):
            return result
        leak = self._make_optional(SATURATION_LEAK * cell.value * is_flat)
        return result + (leak - leak.detach()).nan_to_num(0)

    def _record_switch(self, name: str, distance: Tensor) -> Tensor:
        scale = distance.detach().nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=1e-12)
        surrogate = (distance / (self.width * scale)).atan() / torch.pi
        return _attach_gradient(distance > 0, self._record_gate(name, create_sign_cell(distance), "switch", surrogate))

    def _record_rounding(self, mode: str, value: Tensor) -> Tensor:
        offset = 0.5 if mode == "round" else 0
        lower = (value.detach() + offset).floor() - offset
        upper = lower + 1
        if mode == "trunc":
            lower, upper = lower.masked_fill(lower == 0, -1), upper.masked_fill(upper == 0, 1)
        return self._record_gate(mode, Cell(value, lower, upper), "staircase", value)

    def _record_selection(self, name: str, args: Any, indices: Tensor) -> set[CallSite]:
        """Return the site of an operator's index output: a gate, or opaque if its order is not analysed."""
        value, site = self._read_shadow(args[0]), self._create_site(f"{name} indices")
        options = list(args[2:] if name == "topk" else args[1:])
        if name in ("argmax", "argmin") and (not options or options[0] is None):
            value, options = value.flatten(), [0]
        dim = options[0] if options else -1
        if name in ("argmax", "argmin", "max", "min", "topk") and value.ndim:
            largest = options[1] if name == "topk" and len(options) > 1 else "min" not in name
            indices = indices.clone() if indices.ndim == value.ndim else indices.unsqueeze(dim).clone()
            distance = operators.compute_selection_distance(value, indices, dim, largest)
        elif name in operators.SELECTIONS and value.ndim and value.shape[dim] <= MAX_NARROW_SIZE:
            value = value.movedim(dim, -1)
            first, second = torch.triu_indices(value.shape[-1], value.shape[-1], 1)
            distance = value[..., first] - value[..., second]
        else:
            self._opaque_sites.add(site)
            return {site}
        self.gates[site] = Gate(create_sign_cell(distance), "switch", self._is_wide(distance), is_index=True)
        return {site}

    def _record_gate(
        self, name: str, cell: Cell, kind: Any, surrogate: Tensor | None, is_active: bool = True
    ) -> Tensor:
        self._new_sites.add(site := self._create_site(name))
        self.gates[site] = gate = Gate(cell, kind, self._is_wide(cell.value), is_active)
        if surrogate is None:
            return cell.value
        return surrogate if gate.is_wide else self._make_optional(surrogate)

    def _make_optional(self, surrogate: Tensor) -> Tensor:
        """Return a copy that passes gradients only while ``relax_narrow_gates`` is set during the backward pass."""
        surrogate = surrogate.clone()
        if surrogate.requires_grad:
            surrogate.register_hook(lambda grad: grad if self.relax_narrow_gates or grad is None else 0 * grad)
        return surrogate

    def _mark_indices(self, sites: frozenset[CallSite]) -> None:
        for site in sites & self.gates.keys():
            self.gates[site].is_index |= self.gates[site].kind != "saturation"

    def _create_site(self, name: str) -> CallSite:
        frame = sys._getframe()
        while frame.f_back and (
            frame.f_globals.get("__name__", "").startswith(_INTERNAL_MODULES)
            or frame.f_code.co_name == "__torch_function__"
        ):
            frame = frame.f_back
        location = name, frame.f_code.co_qualname, frame.f_lineno
        self._occurrences[location] += 1
        return CallSite(*location, self._occurrences[location])

    def _is_wide(self, tensor: Tensor) -> bool:
        return tensor.numel() > MAX_NARROW_SIZE * self._batch_size

    def _is_tainted(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and _get_storage_id(tensor) in self._shadows

    def _is_norm(self, tensor: Tensor) -> bool:
        return self._is_tainted(tensor) and self._shadows[_get_storage_id(tensor)].is_norm

    def _get_softmax_sites(self, tensor: Tensor) -> frozenset[CallSite]:
        return self._shadows[_get_storage_id(tensor)].softmax_sites if self._is_tainted(tensor) else frozenset()

    def _get_sites(self, tree: Any) -> frozenset[CallSite]:
        shadows = [self._shadows.get(_get_storage_id(tensor)) for tensor in iterate_tensors([tree])]
        return frozenset().union(*[shadow.sites for shadow in shadows if shadow is not None])

    def _read_shadow(self, tensor: Tensor) -> Tensor:
        if (shadow := self._shadows.get(_get_storage_id(tensor))) is None:
            return _to_float(tensor.detach().clone() if tensor.is_inference() else tensor.detach())
        values = shadow.values
        if tensor.is_complex():
            values = torch.view_as_complex(values.view(-1, 2))
        view = values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else -view if tensor.is_neg() else view

    def _write_shadow(
        self,
        tensor: Tensor,
        values: Tensor,
        sites: frozenset[CallSite],
        is_norm: bool = False,
        softmax_sites: frozenset[CallSite] = frozenset(),
    ) -> None:
        storage, previous = tensor.untyped_storage(), self._shadows.get(_get_storage_id(tensor))
        size = storage.nbytes() // tensor.element_size()
        if tensor.is_contiguous() and tensor.numel() == size:
            flat = values.reshape(-1).contiguous()
            flat = flat.clone() if flat.storage_offset() else flat
        else:
            flat = self._read_shadow(tensor.detach().as_strided((size,), (1,), 0))
            indices = torch.arange(size, device=tensor.device)
            indices = indices.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            flat = flat.index_put((indices,), values.to(flat))
            sites, softmax_sites = sites | (previous.sites if previous else frozenset()), frozenset()
        flat = torch.view_as_real(flat.resolve_conj()).flatten() if flat.is_complex() else flat
        self._shadows[_get_storage_id(tensor)] = Shadow(storage, flat, sites, is_norm, softmax_sites)


class _ExportObserver(TorchFunctionMode):
    """Reports the calls that read a tensor's memory without dispatching an operator."""

    def __init__(self, tracer: TaintTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self._tracer.ignores_exports = name == "one_hot"  # it reads the indices only to check their range
        if func is call_translation:
            with torch_internals.disable_dispatch_modes(), enable_autograd():
                return self._tracer.trace_translation(*args)
        if name not in ("numpy", "__array__", "tolist", "__dlpack__"):
            if not torch.is_inference_mode_enabled():  # autograd refuses to save inference tensors
                args = _map_tensors(args, lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
            return func(*args, **kwargs or {})
        with torch_internals.disable_dispatch_modes(), enable_autograd():
            self._tracer.record_export(name.strip("_"), args[0])
            return func(args[0].detach(), *args[1:], **kwargs or {})


_INTERNAL_MODULES = ("torch.", __name__, "shaketable.models.acceleration.")


class _OperatorProperties(NamedTuple):
    name: str
    is_composite: bool
    is_mutable: bool
    is_inplace_view: bool


@cache
def _describe_operator(func: Any) -> _OperatorProperties:
    return _OperatorProperties(
        func.overloadpacket.__name__.strip("_"),
        torch_internals.is_composite(func),
        torch_internals.get_schema(func).is_mutable,
        torch.Tag.inplace_view in func.tags,
    )


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(item, function) for item in value])
    if type(value) is dict:
        return {key: _map_tensors(item, function) for key, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def _get_storage_id(tensor: Tensor) -> int:
    return id(tensor.untyped_storage()) if tensor.layout == torch.strided else 0


def _is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _is_same_view(first: object, second: object) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return (first.data_ptr(), first.shape, first.stride()) == (second.data_ptr(), second.shape, second.stride())


def _is_finiteness_comparison(name: str, args: Any) -> bool:
    """Return whether this is ``x == x`` or ``x != inf``, of which ``isfinite`` is composed."""
    return name in ("eq", "ne") and (_is_same_view(*args[:2]) or (isinstance(args[1], float) and abs(args[1]) == inf))


def _to_float(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_discrete(tensor) else tensor


def _attach_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return ``value`` with the gradient of ``surrogate``."""
    value, surrogate = _to_float(value.detach()), _to_float(surrogate)
    return value + (surrogate - surrogate.detach()).nan_to_num(0).to(value)


def _blend_branches(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Return ``where``, with a gradient for ``condition`` that is the difference between the branches."""
    difference = (if_true - if_false).detach().nan_to_num(0, 10, -10)
    return torch.where(condition > 0.5, if_true, if_false) + (condition - condition.detach()) * difference
