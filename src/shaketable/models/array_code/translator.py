"""Translate a Python function on NumPy arrays to a differentiable module, and check it against the original."""

import enum
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shaketable.models.array_code.arrays import TracedArray, call_library, get_step_name
from shaketable.models.array_code.gates import GateRecorder, GateValues, concatenate_gates
from shaketable.models.array_code.numerical import call_numerically
from shaketable.models.array_code.rebinding import Rebinder, record_hidden_branches
from shaketable.models.array_code.recording import RecordingCache
from shaketable.models.array_code.tracing import (
    TRACE,
    Array,
    BatchDivergence,
    StepRecords,
    Trace,
    TraceEscape,
    to_inexact,
)
from shaketable.models.translation import (
    DEFAULT_WIDTH,
    GATE_OBSERVER,
    RELAXATION_WIDTH,
    USE_RELAXED_FEATURES,
    TranslationError,
    set_variable,
)

CHECKED_EXAMPLES = 12
"""The number of examples on which values are compared."""
DIFFERENTIATED_EXAMPLES = 3
"""The number of examples on which gradients are compared."""
MAX_FEATURE_GROUPS = 48
"""Gradients are compared for each output feature, or for this many disjoint sums if there are more features."""
VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 2e-2
STEP_SIZES = 1e-7, 1e-5, 1e-3, 1e-2
"""Relative steps of the finite differences. Small ones avoid kinks, and large ones exceed float32 rounding."""
_SINGULAR_NODES = "Div", "Log", "Mul", "Pow", "Sqrt"


class Strategy(enum.Enum):
    """How the function is run, in order of preference."""

    PER_EXAMPLE = enum.auto()
    """Traced on a batch of one under ``torch.vmap``, which vectorises a Python loop over the examples."""
    WHOLE_BATCH = enum.auto()
    """Traced on the whole batch, for a function that mishandles a batch of one."""
    NUMERICAL = enum.auto()
    """Not traced: the whole function is one numerical step."""


def _convert_output(output: Any) -> Array:
    return np.asarray(output.toarray() if hasattr(output, "toarray") else output, dtype=float)


def _zero_singular_gradients(outputs: Tensor, inputs: Tensor) -> None:
    """Replace gradients such as 0 × inf, from ``sqrt(0)`` or the unused branch of ``where``, by 0 where they arise."""

    def replace_non_finite(gradients: Any, _: Any) -> Any:
        return tuple(None if gradient is None else gradient.nan_to_num(0.0, 0.0, 0.0) for gradient in gradients)

    pending, visited = [outputs.grad_fn], {None, inputs.grad_fn}
    while pending:
        if (node := pending.pop()) not in visited and node is not None:
            visited.add(node)
            if node.name().startswith(_SINGULAR_NODES):
                node.register_hook(replace_non_finite)
            pending.extend(parent for parent, _ in node.next_functions)


class TranslatedFunction(nn.Module):
    """A differentiable form of ``function``, which is traced on every call that no recording covers.

    Above a ``RELAXATION_WIDTH`` of 0 the values are still those of the original, and the gradients are those of its
    relaxed form: a relaxed count is biased by more than the count varies between classes.
    """

    def __init__(self, function: Callable[..., Any], strategy: Strategy) -> None:
        super().__init__()
        self._call_arguments = (function,)  # in a tuple, so that a module is not registered as a child
        self.strategy = strategy
        self.records, self.recordings = StepRecords(), RecordingCache()
        self.requires_float64 = True
        self._has_thresholds = False

    @property
    def numerical_steps(self) -> tuple[str, ...]:
        """The names of the steps whose gradients come from evaluations of the original."""
        return (*(self.records.numerical | self.records.approximate), *self._collect_attribute("numerical_steps"))

    @property
    def approximate_steps(self) -> tuple[str, ...]:
        """The ``numerical_steps`` whose gradients are limited to a subspace, or zero for a varying value."""
        return (*self.records.approximate, *self._collect_attribute("approximate_steps"))

    @property
    def is_relaxable(self) -> bool:
        """Whether the gradients depend on ``RELAXATION_WIDTH``."""
        layers = (layer for module in self._list_estimators() for layer in module.modules())
        return self._has_thresholds or any(getattr(layer, "is_relaxable", False) for layer in layers)

    def _list_estimators(self) -> list[nn.Module]:
        return [module for module in self.records.estimators.values() if module is not None]

    def _collect_attribute(self, name: str) -> list[str]:
        return [step for module in self._list_estimators() for step in getattr(module, name)]

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = torch.float64 if self.requires_float64 else inputs.dtype
        with (
            set_variable(
                TRACE, Trace(dtype, inputs.device, self.records, getattr(self._call_arguments[0], "__self__", None))
            ),
            np.errstate(all="ignore"),
        ):
            batch = inputs.to(dtype)
            if (observer := GATE_OBSERVER.get()) and batch.requires_grad:
                with set_variable(RELAXATION_WIDTH, RELAXATION_WIDTH.get() or DEFAULT_WIDTH):  # for gates on counts
                    outputs, gates = self._trace_examples(batch, records_gates=True)
                for site, value in gates.items():
                    observer(site, value)
            elif self.strategy is Strategy.WHOLE_BATCH:
                outputs = self._trace(batch)
            elif batch.requires_grad and torch.is_grad_enabled() and not self.numerical_steps:
                mode = RELAXATION_WIDTH.get() > 0, USE_RELAXED_FEATURES.get()
                outputs = self.recordings.call_function(self._trace_values, batch, mode)
            else:
                outputs = self._trace_values(batch)
        if batch.requires_grad and not outputs.requires_grad:  # every feature is piecewise constant
            outputs = outputs + batch.flatten()[:0].sum()
        _zero_singular_gradients(outputs, batch)
        return outputs.to(inputs.dtype)

    def _trace_values(self, batch: Tensor) -> Tensor:
        return self._trace_examples(batch, records_gates=False)[0]

    def _trace_examples(self, batch: Tensor, records_gates: bool) -> tuple[Tensor, GateValues]:
        if len(batch) == 1:
            return self._trace_example(batch, records_gates)
        groups = [[index] for index in range(len(batch))]
        if self.strategy is not Strategy.WHOLE_BATCH:
            try:
                outputs, gates = torch.vmap(lambda example: self._trace_example(example[None], records_gates))(batch)
                return outputs.squeeze(1), {site: value.squeeze(1) for site, value in gates.items()}
            except BatchDivergence as divergence:
                groups = divergence.groups
        order = torch.tensor([index for group in groups for index in group], device=batch.device)
        parts = [self._trace_examples(part, records_gates) for part in batch[order].split(list(map(len, groups)))]
        gates = {site: value[order.argsort()] for site, value in concatenate_gates(parts).items()}
        return torch.cat([outputs for outputs, _ in parts])[order.argsort()], gates

    def _trace_example(self, batch: Tensor, records_gates: bool) -> tuple[Tensor, GateValues]:
        """Trace a batch of one. A function that needs a larger batch receives the example twice."""
        if not records_gates:
            return self._trace(batch), {}
        recorder = GateRecorder()
        with set_variable(TRACE, replace(TRACE.get(), record_call=recorder.record_call)):
            outputs = (
                self._trace(torch.cat([batch, batch]))[:1]
                if self.strategy is Strategy.WHOLE_BATCH
                else self._trace(batch)
            )
        return outputs, recorder.collect_values()

    def _trace(self, batch: Tensor) -> Tensor:
        (function,) = self._call_arguments
        if self.strategy is Strategy.NUMERICAL:
            name = get_step_name(function)
            record_hidden_branches(function)
            return to_inexact(call_numerically(name, lambda x: _convert_output(function(x)), (batch,), {}))
        TRACE.get().branch_outcomes.clear()
        output = call_library(np.asarray, self._call_traced(TracedArray(batch)))
        values = to_inexact(output.unwrap())
        if output.relaxed is None:
            return values
        self._has_thresholds = True
        relaxed: Tensor = output.relaxed
        if USE_RELAXED_FEATURES.get():
            return relaxed.where(relaxed.isfinite(), values)
        return values.detach() + (relaxed - relaxed.detach()).nan_to_num()

    def _call_traced(self, batch: TracedArray) -> Any:
        return Rebinder().rebind(self._call_arguments[0])(batch)


class _Checker:
    """Compares translations of ``function`` with its values and finite differences on ``sample``."""

    def __init__(self, function: Callable[..., Any], sample: Tensor) -> None:
        self.function, self.name = function, get_step_name(function)
        indices = np.unique(np.linspace(0, len(sample) - 1, CHECKED_EXAMPLES).astype(int))
        self.sample = sample.detach()
        self.inputs = sample.detach()[indices.tolist()].double()
        self.expected = self.evaluate(self.inputs)
        self.feature_scales = np.nan_to_num(np.abs(self.expected), posinf=0).mean(0)

    def evaluate(self, inputs: Tensor) -> Array:
        return _convert_output(self.function(inputs.numpy(force=True).copy()))

    def check_values(self, module: TranslatedFunction, dtype: torch.dtype, tolerance: float) -> None:
        with torch.no_grad():
            actual = module(self.inputs.to(dtype)).numpy(force=True)
        if actual.shape != self.expected.shape:
            raise TranslationError(f"its output has shape {actual.shape}, not {self.expected.shape}")
        scales = self.feature_scales + 1e-6 * np.median(self.feature_scales)
        is_close = np.isclose(actual, self.expected, tolerance, tolerance * scales + 1e-13, equal_nan=True)
        # Rounding can move one example across a threshold.
        if (~is_close).reshape(len(actual), -1).any(1).sum() > len(actual) // 10:
            raise TranslationError("its values differ from those of the original")

    def check_gradients(self, module: TranslatedFunction) -> None:
        """Compare the derivative of each feature along a random direction with finite differences."""
        inputs = self.inputs[:: max(len(self.inputs) // DIFFERENTIATED_EXAMPLES, 1)][:DIFFERENTIATED_EXAMPLES]
        noise = torch.as_tensor(np.random.default_rng(1).standard_normal(inputs.shape)).to(inputs)
        # The inputs are moved off exact ties, which quantised signals have, and where no derivative exists.
        scales = self.inputs.abs().mean(0) if inputs.ndim == 2 else inputs.abs().mean(-1, keepdim=True)
        direction = noise * scales
        inputs = inputs + 1e-3 * noise.roll(1, -1) * torch.minimum(scales, inputs.abs())
        differences = [
            (self.evaluate(inputs + size * direction) - self.evaluate(inputs - size * direction)) / (2 * size)
            for size in STEP_SIZES
        ]
        expected = np.nan_to_num(np.reshape(differences, (len(STEP_SIZES), len(inputs), -1)), posinf=0, neginf=0)
        magnitudes = np.median(np.abs(expected).mean(1), axis=0) + 1e-5 * self.feature_scales.reshape(-1) + 1e-12
        group_count = min(len(magnitudes), MAX_FEATURE_GROUPS)
        weights = (np.arange(len(magnitudes)) % group_count == np.arange(group_count)[:, None]) / magnitudes
        actual = _compute_derivatives(module, inputs, direction, weights)
        if module.approximate_steps:
            return
        errors = np.abs(expected @ weights.T - actual).min(0)
        if len(failed := np.flatnonzero(np.median(errors, axis=0) > GRADIENT_TOLERANCE)):
            raise TranslationError(f"its gradient differs from finite differences (output feature {failed[0]})")
        self._record_flat_features(module, inputs, direction, expected, magnitudes)

    def _record_flat_features(
        self, module: TranslatedFunction, inputs: Tensor, direction: Tensor, differences: Array, magnitudes: Array
    ) -> None:
        """Record as approximate the features that vary between examples, but have no gradient even when relaxed."""
        values = self.expected.reshape(len(self.expected), -1)
        is_varying = np.ptp(np.nan_to_num(values), axis=0) > 1e-5 * self.feature_scales.reshape(-1)
        candidates = np.flatnonzero(is_varying & ~differences[0].any(0))
        with set_variable(RELAXATION_WIDTH, 0.3):
            weights = np.eye(len(magnitudes))[candidates] if len(candidates) else np.zeros((0, len(magnitudes)))
            derivatives = _compute_derivatives(module, self.inputs, direction[:1], weights)
        if len(flat := candidates[~derivatives.any(0)]):
            module.records.approximate[f"{self.name} (piecewise constant output features {flat.tolist()})"] = None


def _compute_derivatives(module: nn.Module, inputs: Tensor, direction: Tensor, weights: Array) -> Array:
    """Return the derivatives along ``direction`` of the sums of features ``weights``, as (examples, sums)."""
    derivatives = np.zeros((len(inputs), len(weights)))
    with torch.enable_grad():
        inputs = inputs.clone().requires_grad_()
        outputs = module(inputs).reshape(len(inputs), -1)
        for index, row in enumerate(weights if outputs.requires_grad else ()):
            cotangent = torch.as_tensor(row).to(outputs).expand_as(outputs)
            (gradient,) = torch.autograd.grad(outputs, inputs, cotangent, retain_graph=True, materialize_grads=True)
            derivatives[:, index] = (gradient * direction).reshape(len(inputs), -1).sum(1).numpy(force=True)
    if not np.isfinite(derivatives).all():
        raise TranslationError("its gradient is not finite")
    return derivatives


def _build_checked(checker: _Checker, strategy: Strategy) -> TranslatedFunction:
    module = TranslatedFunction(checker.function, strategy)
    checker.check_values(module, torch.float64, VALUE_TOLERANCE)
    if module.records.estimators:  # translate them again, with standard deviations from the whole sample
        module.records.estimators.clear()
        module(checker.sample)
    if strategy is Strategy.WHOLE_BATCH and module.numerical_steps:
        raise TranslationError("a numerical step needs a function that accepts one example")
    checker.check_gradients(module)
    module.requires_float64 = False
    try:
        checker.check_values(module, torch.float32, VALUE_TOLERANCE)
    except TranslationError:
        module.requires_float64 = True
    return module


def check_self_consistency(module: TranslatedFunction, name: str, sample: Tensor) -> None:
    """Compare the gradients of ``module`` with its own finite differences, where no original returns its values."""
    checker = _Checker(lambda x: module(torch.as_tensor(x, device=sample.device)).numpy(force=True), sample)
    checker.name = name
    checker.check_gradients(module)


def translate_function(function: Callable[..., Any], sample: Tensor | Array) -> TranslatedFunction:
    """Return a differentiable module with the values of ``function``, which maps one batched array to another.

    ``sample`` is a batch of real inputs, on which the result is checked. Raises ``TranslationError`` if no strategy
    passes the check.
    """
    name = get_step_name(function)
    with warnings.catch_warnings(action="ignore"), set_variable(RELAXATION_WIDTH, 0.0), torch.inference_mode(False):
        try:
            checker = _Checker(function, torch.as_tensor(sample))
        except Exception as error:
            raise TranslationError(f"{name} fails on a float64 array ({type(error).__name__}: {error})") from error
        for strategy in Strategy:
            try:
                return _build_checked(checker, strategy)
            except (Exception, TraceEscape) as error:
                cause = error
    raise TranslationError(f"{name} has no checked gradient: {cause}") from cause
