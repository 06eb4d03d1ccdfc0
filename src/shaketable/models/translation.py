"""Pairs a model from another library with its translation to torch, and checks that the two agree.

A translation only proposes perturbations. It is checked against the original, which evaluates every proposal.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from shaketable.core.seeding import seed_generators
from shaketable.core.torch_internals import disable_dispatch_modes, disable_function_modes, tree_leaves, tree_map_only
from shaketable.errors import InputError
from shaketable.records.messages import Message

RELAXATION_WIDTH: ContextVar[float] = ContextVar("relaxation_width", default=0.0)
"""The width of the smooth function that replaces each threshold or vote of a translation, as a fraction of the standard
deviation of its input. At 0, a translation returns the values of the original."""
USE_RELAXED_FEATURES: ContextVar[bool] = ContextVar("use_relaxed_features", default=False)
"""Whether counts in feature code take their relaxed values too, so that finite differences match their gradients."""
DEFAULT_WIDTH = 0.3
"""The relaxation width of the gradient where no search sets one."""

PROBE_EXAMPLE_COUNT = 64
PROBE_BATCH_SIZES = (1, 2, 7)
"""The batch sizes of the first probes. The others run in batches of ``PROBE_EXAMPLE_COUNT``."""
JITTER = 1e-4
"""The relative change of an input after which a mismatch must persist, since rounding alone can flip a threshold."""

_DIAGNOSTICS: ContextVar[dict[str, Message] | None] = ContextVar("translation_diagnostics", default=None)


class TranslationError(Exception):
    """A step of a model has no translation, and so no gradients. The message is a clause that names the step."""


type GateKind = Literal["switch", "saturation", "staircase", "index"]
"""A switch changes state at 0, and a saturation is flat below 0. The other two change state at every integer."""


class GateSite(NamedTuple):
    """The call in feature code that is a gate."""

    operator: str
    function: str
    line: int
    kind: GateKind


GATE_OBSERVER: ContextVar[Callable[[GateSite, Tensor], None] | None] = ContextVar("gate_observer", default=None)
"""Set by the taint tracer. It receives each gate of a translation, with its value shaped (examples, elements)."""


class LabelOutput(NamedTuple):
    """The output of a model that holds its decision. ``index_labels`` maps its values to class indices."""

    name: str
    class_count: int
    index_labels: Callable[[Tensor], Tensor]


LABEL_OUTPUT: ContextVar[LabelOutput | None] = ContextVar("label_output", default=None)
"""Set by the adapter that calls a model with a label output. A translation may then return ``LabelLogits``."""


class LabelLogits(NamedTuple):
    """What a translation returns in place of all outputs of the original: logits whose argmax is its label."""

    logits: Tensor


def set_relaxation_width(width: float) -> AbstractContextManager[None]:
    return set_variable(RELAXATION_WIDTH, width)


def call_translation(
    x: Tensor, translation: Callable[[Tensor], Any], original: Callable[[Tensor], Any], is_relaxable: bool
) -> Any:
    """Return ``original(x)`` if ``x`` needs no gradient, and otherwise ``translation(x)``.

    At width 0 the gradient of a relaxable translation is zero. The result then keeps its exact values and gets the
    gradient at ``DEFAULT_WIDTH``, which serves every attack that does not set a width.
    """
    if has_torch_function((x,)):
        return handle_torch_function(call_translation, (x,), x, translation, original, is_relaxable)
    if not (x.requires_grad and torch.is_grad_enabled()):
        with set_relaxation_width(0):
            return original(x.detach())
    if RELAXATION_WIDTH.get() or not is_relaxable:
        return translation(x)
    with set_relaxation_width(DEFAULT_WIDTH):
        relaxed = iter([leaf for leaf in tree_leaves(translation(x)) if isinstance(leaf, Tensor)])
    return tree_map_only(Tensor, lambda exact: attach_gradient(exact, next(relaxed)), translation(x.detach()))


def attach_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return ``value`` with the gradient of ``surrogate``, unless that is discrete.

    ``requires_grad`` is not tested: under the taint tracer, a tensor's gradient may be in its shadow alone.
    """
    if not surrogate.is_floating_point():
        return value
    return value.detach() + (surrogate - surrogate.detach()).nan_to_num(0)


@contextmanager
def compare_translations() -> Iterator[dict[str, Message]]:
    """Compare each translation with its original on the inputs that the original receives. Yield the diagnostics."""
    diagnostics: dict[str, Message] = {}
    with set_variable(_DIAGNOSTICS, diagnostics):
        yield diagnostics


def is_comparing() -> bool:
    return _DIAGNOSTICS.get() is not None


def compare_outputs(
    step: str,
    find_mismatches: Callable[[Tensor, Any], Tensor],
    original: Callable[[Tensor], Any],
    x: Tensor,
    output: Any,
) -> None:
    """Report ``step`` if its translation differs from ``output``, which is ``original(x)``, also after jitter."""
    with _isolate_from_search(), torch.no_grad():
        try:
            x = x[find_mismatches(x, output)]
            noise = JITTER * x * torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
            is_different = len(x) > 0 and bool(
                torch.stack([find_mismatches(x, original(x)) for x in (x + noise, x - noise)]).all(0).any()
            )
        except Exception:  # such as an operation without an equivalent, in a branch that only these inputs take
            is_different = True
    if is_different:
        _report_diagnostic(Message("translation-differs", step=step))


@dataclass
class _TranslationState:
    """Holds a translation outside the registry of layers, so that it is not saved, trained, traced or exported."""

    module: nn.Module | None = None
    failure: Message | None = None
    device: torch.device | None = None
    output_range: Tensor | None = None
    """The range of each of the original's output values on the first sample."""


class TranslatedModel(nn.Module):
    """A model that runs outside torch. Only an input that requires gradients runs through its translation.

    The translation is created from the first input that needs it, which ``Adapter.prepare_gradients`` supplies.
    """

    unsaved = ("translation",)
    translation: _TranslationState | None = None
    no_gradient_reason: str | None
    """Why the original cannot be traced, which excludes it from proofs and exports."""
    tolerance = 1e-2
    """The largest accepted error, as a fraction of an output value's range."""

    def run_original(self, x: Tensor) -> Any:
        raise NotImplementedError

    def create_translation(self, sample: Tensor) -> nn.Module:
        """Return a differentiable equivalent of ``run_original``, or raise ``TranslationError``."""
        raise NotImplementedError

    @property
    def step_name(self) -> str:
        """The name of the original in messages."""
        return type(self).__name__

    @property
    def gradient_failure(self) -> Message | None:
        """Why there is no translation. None if there is one, or if none has been requested yet."""
        return None if self.translation is None else self.translation.failure

    @property
    def is_relaxable(self) -> bool:
        return any(getattr(layer, "is_relaxable", False) for layer in self._list_translated_layers())

    def forward(self, x: Tensor) -> Any:
        is_needed = self.translation is not None or x.requires_grad or is_comparing()
        module = self._get_translation(x) if is_needed else None
        with self._translate_non_finite_errors(x):
            if module is None:
                return self.run_original(x)
            return call_translation(x, module, partial(self._run_and_compare, module), self.is_relaxable)

    def reject_translation(self, cause: Message) -> None:
        self.translation = _TranslationState(failure=cause)

    def find_mismatches(self, module: nn.Module, x: Tensor, expected: Any) -> Tensor:
        """Return a mask of the examples on which ``module`` differs from ``expected``, the original's output."""
        assert self.translation is not None
        actual, expected = (_flatten_values(output, len(x)) for output in (module(x), expected))
        if actual.shape != expected.shape:
            return torch.ones(len(x), dtype=torch.bool, device=x.device)
        finite = expected.nan_to_num(0, 0, 0)
        batch_range = finite.amax(0) - finite.amin(0)
        if self.translation.output_range is None:
            self.translation.output_range = batch_range
        rounding_error = 1e-3 * finite.abs() + 1e-6 * finite.abs().amax(1, keepdim=True)
        max_error = self.tolerance * batch_range.maximum(self.translation.output_range.to(finite)) + rounding_error
        # A non-finite output is a failure of the original, which its evaluation reports.
        mismatches: Tensor = ~((actual - expected).abs() <= max_error).all(1) & expected.isfinite().all(1)
        return mismatches

    def _get_translation(self, x: Tensor) -> nn.Module | None:
        if self.translation is None:
            self._translate_original(x)
        assert self.translation is not None
        if self.translation.module is not None and self.translation.device != x.device:
            self.translation.module.to(x.device)
            self.translation.device = x.device
        return self.translation.module

    def _translate_original(self, x: Tensor) -> None:
        with _isolate_from_search(), torch.inference_mode(False), torch.enable_grad(), seed_generators(0):
            sample = x.detach().clone()
            try:
                module = self.create_translation(sample).eval()
                self.translation = _TranslationState(module.to(x.device), device=x.device)
                _check_backward(module, sample[:2])
            except TranslationError as error:
                self.reject_translation(Message.from_value(str(error)))
            except Exception as error:  # translators run the user's code on other types than it was written for
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                self.reject_translation(Message("translation-raised", step=self.step_name, error=cause))

    @contextmanager
    def _translate_non_finite_errors(self, x: Tensor) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if x.isfinite().all():
                raise
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InputError(f"{self.step_name} fails on features that are NaN or infinite: {cause}") from error

    def _run_and_compare(self, module: nn.Module, x: Tensor) -> Any:
        output = self.run_original(x)
        if is_comparing():
            self._compare_outputs(module, x, output)
        return output

    def _compare_outputs(self, module: nn.Module, x: Tensor, output: Any) -> None:
        compare_outputs(self.step_name, partial(self.find_mismatches, module), self.run_original, x, output)
        layers = self._list_translated_layers()
        if steps := sorted({step for layer in layers for step in getattr(layer, "approximate_steps", ())}):
            _report_diagnostic(Message("approximate-gradient", steps=steps))

    def _list_translated_layers(self) -> list[nn.Module]:
        module = None if self.translation is None else self.translation.module
        return [] if module is None else list(module.modules())


def make_probes(data: Tensor) -> Tensor:
    """Return examples of ``data``, noisy copies and interpolations, which reach inputs with unsaturated scores."""
    generator = torch.Generator().manual_seed(0)
    x = data[torch.randperm(len(data), generator=generator)[:PROBE_EXAMPLE_COUNT]].cpu()
    unit_sizes = [1] * (x.ndim - 1)
    x = x.to(torch.promote_types(x.dtype, torch.float32)).repeat(1 + sum(PROBE_BATCH_SIZES) // len(x), *unit_sizes)
    fractions = torch.rand(len(x), *unit_sizes, generator=generator)
    std = x.std(0 if x.ndim == 2 else -1, correction=0, keepdim=True)
    noise = torch.randn(x.shape, generator=generator) * std * fractions.square()
    return torch.cat([x, x + noise, fractions * x + (1 - fractions) * x.roll(1, 0)])


def iter_scores(translation: Callable[[Tensor], Tensor], x: Tensor) -> Iterator[Tensor]:
    """Yield the scores of every batch. On the first few, also check that a backward pass runs."""
    for batch in x[: sum(PROBE_BATCH_SIZES)].split(PROBE_BATCH_SIZES):
        yield _check_backward(translation, batch).detach()
    yield from map(translation, x[sum(PROBE_BATCH_SIZES) :].split(PROBE_EXAMPLE_COUNT))


def measure_errors(actual: Tensor, expected: Tensor, use_logarithms: bool) -> Tensor:
    """Return each example's largest error / the range. Logarithms of probabilities show what saturation hides."""
    if use_logarithms and not (expected < 0).any() and not ((expected.sum(1) - 1).abs() > 0.01).any():
        actual, expected = (scores.clamp(min=1e-30).log() for scores in (actual, expected))
    finite = expected[expected.isfinite()]
    if not len(finite):
        return expected.new_full((len(expected),), torch.inf)
    score_range = finite.max() - finite.min() + 0.01 * finite.abs().max()
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    return ((actual - expected).abs() / score_range).nan_to_num(torch.inf, torch.inf).where(~is_equal, 0).amax(1)


def _check_backward[T](translation: Callable[[Tensor], T], x: Tensor) -> T:
    """Return the output at ``x``, after a backward pass. Thresholds are relaxed for it only if they block it."""
    signal = x.clone().requires_grad_()
    output = translation(signal)
    if totals := [leaf.sum() for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]:
        torch.autograd.grad(totals, signal)
    elif RELAXATION_WIDTH.get():
        raise RuntimeError("no gradient reaches the input")
    else:
        with set_relaxation_width(DEFAULT_WIDTH):
            _check_backward(translation, x)
    return output


def _flatten_values(output: Any, example_count: int) -> Tensor:
    """Return all tensors of an output as one, shaped (examples, values)."""
    leaves = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    return torch.cat([leaf.reshape(example_count, -1).double() for leaf in leaves], 1)


def _report_diagnostic(message: Message) -> None:
    if (diagnostics := _DIAGNOSTICS.get()) is not None:
        diagnostics.setdefault(message.code, message)


@contextmanager
def _isolate_from_search() -> Iterator[None]:
    """Suspend the relaxation and the torch modes that a search may have entered."""
    with set_relaxation_width(0), disable_function_modes(), disable_dispatch_modes():
        yield


@contextmanager
def set_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
