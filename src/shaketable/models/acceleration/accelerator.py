"""Runs a model by the fastest means that gives the same outputs and gradients, without copying or changing it.

That is an optimised graph if the model can be traced. Otherwise the model itself runs, with faster kernels. The choice
never depends on timing, so runs are reproducible.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shaketable.core import torch_internals
from shaketable.core.reading import ModelFunction, Reading, are_outputs_close
from shaketable.core.seeding import is_random, seed_generators
from shaketable.limits import compute_chunk_size
from shaketable.models.acceleration import kernels
from shaketable.models.acceleration.fusion import optimize_graph
from shaketable.models.acceleration.graph import Graph, trace_function
from shaketable.models.acceleration.layers import SMOOTHING_WIDTH
from shaketable.models.state import StateSnapshot
from shaketable.models.translation import (
    DEFAULT_WIDTH,
    RELAXATION_WIDTH,
    USE_RELAXED_FEATURES,
    call_translation,
    set_variable,
)

Function = Callable[[Tensor], Any]
"""It returns tensors, possibly in nested containers."""

SAMPLE_SIZE = 8
"""The maximum number of examples on which an accelerated function is compared with the original."""
GRADIENT_TOLERANCE = 0.05
"""The relative L2 error allowed in an accelerated gradient. Rounding can switch a ReLU or a pooling index."""
COMPARISON_COUNT = 6
"""The number of seeds under which a graph is compared. Only draws from torch are in it, and others become constants."""
BATCH_MULTIPLES = 4, 16
"""oneDNN compiles each convolution for each batch size, which takes as long as 100 examples. So a batch is padded to a
multiple of a quarter of the next power of two, within these limits."""
MAX_PADDED_ELEMENTS = 2**14
"""For larger examples, the padding would cost more than the compilation."""


def accelerate_model(
    model: ModelFunction, source: object, x: Tensor, with_gradients: bool, is_known_random: bool = False
) -> ModelFunction:
    """Return a faster equivalent of ``model``, or ``model`` itself. It is checked on the first examples of ``x``.

    ``source`` is an object from which the model's state is reachable. The calls made here are rolled back. A model
    that modifies its state, if only to count calls, is not replaced by a graph. Nor is one that
    ``is_known_random``, if the graph has no draw: it would hold one outcome of a generator outside torch.
    """
    sample = x[: max(2, min(SAMPLE_SIZE, compute_chunk_size(x.shape)))].detach().requires_grad_(with_gradients)
    state = StateSnapshot(source)
    try:
        compiled = compile_function(model, sample)
        if compiled and (compiled.is_random or not is_known_random) and not state.is_modified():
            return compiled
        if with_gradients:
            with suppress(Exception):  # an error in the model itself is raised again by the unaccelerated attack
                wrapped = (mode := _EagerMode()).wrap_model(model)
                if _is_equivalent(wrapped, model, sample, 0) and mode.was_used:
                    return wrapped
        return model
    finally:
        state.restore_state()


def compile_function(function: Function, sample: Tensor) -> "CompiledFunction | None":
    """Return ``function`` as an optimised graph, or None if it cannot be traced or the graph differs on ``sample``."""
    with suppress(Exception), set_variable(SMOOTHING_WIDTH, 0.0):
        compiled = CompiledFunction(function, sample)
        if not all(_is_equivalent(compiled.run_graph, function, sample, seed) for seed in range(COMPARISON_COUNT)):
            return None
        with seed_generators(0):
            if compiled.is_random or not is_random(lambda: Reading(_list_tensors(function(sample))[0])):
                return compiled
    return None


class CompiledFunction:
    """Runs the graph of ``function``, and ``function`` itself in a call that deviates from the trace."""

    def __init__(self, function: Function, sample: Tensor) -> None:
        def list_outputs(x: Tensor) -> list[Any]:
            outputs, self._structure = torch_internals.tree_flatten(function(x))
            return list(outputs)

        with seed_generators(0):
            nodes = trace_function(list_outputs, sample)
        self._function, self.is_random = function, any(node.is_random for node in nodes)
        has_convolution = any(node.function in (torch.conv1d, torch.conv2d) for node in nodes)
        self._pads_batches = has_convolution and sample.is_cpu and not self.is_random
        self.graph = Graph(optimize_graph(nodes))

    def __call__(self, x: Tensor) -> Any:
        with suppress(Exception):  # the function raises again any error that is its own
            return self.run_graph(x)
        return self._function(x)

    def run_graph(self, x: Tensor) -> Any:
        count, (min_multiple, max_multiple) = len(x), BATCH_MULTIPLES
        multiple = min(max_multiple, max(min_multiple, (1 << (count - 1).bit_length()) // 4))
        if padding := -count % multiple * (self._pads_batches and x[0].numel() <= MAX_PADDED_ELEMENTS):
            x = torch.cat([x, x.detach()[-1:].expand(padding, *x.shape[1:])])
        outputs = self.graph(x)
        return self._structure.unflatten([part[:count] if padding and part is not None else part for part in outputs])


class _EagerMode(kernels.ChannelsLast):
    """Also compiles each translation that has no thresholds to relax, such as that of an ONNX network."""

    def __init__(self) -> None:
        super().__init__()
        self.was_used = False
        """Whether a call has been replaced. If not, the mode would only add Python overhead to every call."""
        self._translations: dict[tuple[Function, float], Function] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_used |= func in kernels.KERNEL_RULES and func is not Tensor.view
        if func is call_translation:
            x, translation, original, is_relaxable = args
            # An operator that is its own original, as a quantiser is, is a new closure in every call.
            is_compiled = not is_relaxable and translation is not original
            return func(x, partial(self._run_translation, translation) if is_compiled else translation, *args[2:])
        return super().__torch_function__(func, types, args, kwargs)

    def _run_translation(self, translation: Function, x: Tensor) -> Any:
        if USE_RELAXED_FEATURES.get() or (width := RELAXATION_WIDTH.get()) not in (0, DEFAULT_WIDTH):
            return translation(x)
        if (key := (translation, width)) not in self._translations:
            with kernels.leave_outermost_mode():
                compiled = compile_function(translation, x[:SAMPLE_SIZE].detach().requires_grad_())
            self._translations[key], self.was_used = compiled or translation, self.was_used or bool(compiled)
        return self._translations[key](x)


def _is_equivalent(actual: Function, expected: Function, sample: Tensor, seed: int) -> bool:
    """Compare each output and, if ``sample`` requires gradients, the gradient of a fixed random sum of its values."""

    def evaluate_function(function: Function) -> list[tuple[Tensor, Tensor]]:
        results, generator = [], torch.Generator().manual_seed(0)
        with seed_generators(seed), torch.enable_grad():
            for output in _list_tensors(function(sample)):
                gradient = torch.zeros_like(sample)
                if output.requires_grad and sample.requires_grad and not seed:
                    total = (output * torch.randn(output.shape, generator=generator).to(output)).sum()
                    (gradient,) = torch.autograd.grad(total, sample, retain_graph=True, materialize_grads=True)
                results.append((output.detach(), gradient))
        return results

    return all(
        are_outputs_close(output, expected_output) and is_gradient_close(gradient, expected, GRADIENT_TOLERANCE)
        for (output, gradient), (expected_output, expected) in zip(
            evaluate_function(actual), evaluate_function(expected), strict=True
        )
    )


def _list_tensors(outputs: object) -> list[Tensor]:
    return list(torch_internals.iterate_tensors([outputs]))


def is_gradient_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether the relative L2 error is at most ``tolerance``. A NaN in ``expected`` counts as no error."""
    error = (actual.nan_to_num(0) - expected).nan_to_num(0).norm()
    return bool(error <= tolerance * expected.nan_to_num(0).norm())
