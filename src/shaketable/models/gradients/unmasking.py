"""Runs a model with the same predictions and unmasked gradients.

This is the backward pass differentiable approximation of Athalye et al., "Obfuscated gradients give a false sense of
security" (2018). It intercepts torch calls, so it needs no change to the model and also applies inside a ``forward``.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from shaketable.core.reading import ModelFunction, Reading
from shaketable.models.acceleration.graph import call_as_node
from shaketable.models.translation import call_translation

STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside"}
CLIPPING_FUNCTIONS = {"clamp", "clip", "hardtanh", "relu6", "hardsigmoid"}
SIGMOID_FUNCTIONS = {"sigmoid", "expit", "tanh"}
CLIPPED_GRADIENT = 0.2
"""The surrogate derivative at a clipped value."""
SATURATED_MAGNITUDE, MIN_SATURATED_FRACTION = 3, 0.2
"""A sigmoid function counts as saturated if more than this fraction of its inputs exceeds this magnitude."""
MIN_EXPLAINED_POWER = 0.25
"""The fraction of a signal's power that a linear filter must explain to serve as its surrogate."""


class UnmaskingMode(TorchFunctionMode):
    """Passes gradients through operations that block them, and returns the logits of a last softmax, sigmoid or tanh.

    ``soften`` also gives a surrogate gradient to flat regions. It is inexact on purpose: it points across a plateau,
    where the true gradient is zero. ``remove_nans`` zeroes non-finite gradients at the operation that produces them.
    """

    def __init__(self, soften: bool = False, remove_nans: bool = False) -> None:
        super().__init__()
        self.soften, self.remove_nans = soften, remove_nans
        self.masking_codes: set[str] = set()
        """The message codes of the kinds of masking that have been bypassed."""
        self.has_flat_regions = False
        """Whether any call has reached an operation that ``soften`` changes."""
        self.reads_logits = False
        """Whether the last call returned logits instead of the scores, for every example."""
        self.has_unmatched_export = False
        """Whether the last call exported a tensor from torch, and no later tensor was reconnected to the graph."""
        self.has_translation = self.is_relaxable = False
        """Whether any call has reached a checked translation, and whether one with thresholds or votes."""
        self._disconnected: list[Tensor] = []
        """The tensors that were exported from torch or converted to integers in this call."""
        self._last_logits: Tensor | None = None

    def wrap_model(self, model: ModelFunction) -> ModelFunction:
        def call_unmasked(x: Tensor) -> Reading:
            self._disconnected, self._last_logits, self.has_unmatched_export = [], None, False
            with torch.enable_grad(), self:
                reading = model(x if x.requires_grad else x.detach().requires_grad_())
            reading = reading._replace(scores=self._select_logits(reading))
            if not x.requires_grad:
                return reading.map_tensors(Tensor.detach)
            return reading.map_tensors(partial(call_as_node, _register_nan_hooks)) if self.remove_nans else reading

        return call_unmasked

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with nullcontext() if torch.is_grad_enabled() and not torch.is_inference_mode_enabled() else enable_autograd():
            if self._disconnected and not name.startswith("__get") and not name.endswith("_like"):
                # A vector after the first argument is a bias or a statistic, even if it is as long as the batch.
                args = tuple(
                    argument if index and getattr(argument, "ndim", 0) < 2 else self._reconnect_tensor(argument)
                    for index, argument in enumerate(args)
                )
            x = args[0] if args else None
            if not (isinstance(x, Tensor) and x.requires_grad) or isinstance(x, torch.nn.Parameter):
                return func(*args, **kwargs)
            if func is call_translation:
                self.has_translation, self.is_relaxable = True, self.is_relaxable or args[-1]
                return func(*args)
            if name in ("numpy", "__array__", "tolist"):
                self._disconnected.append(x)
                self.has_unmatched_export = True
                return func(x.detach(), *args[1:], **kwargs)
            if name in ("detach", "detach_") or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                self.masking_codes.add("masked-by-detach")
                return x

            if (compute_surrogate := self._select_surrogate(name.strip("_"), x, args[1:], kwargs)) is not None:
                value = func(x.detach().clone(), *args[1:], **kwargs).detach()
                surrogate = compute_surrogate(x.clone(), value)
                result = value + (surrogate - surrogate.detach()).nan_to_num(0)
                is_in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace", False)
                return x.copy_(result) if is_in_place else result

            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and not (result.is_floating_point() or result.is_complex()):
                self._disconnected.append(x)
            elif name == "median" and isinstance(result, tuple):
                self.has_flat_regions = True
                if self.soften:
                    mean = x.mean(*args[1:], **kwargs)
                    return torch.return_types.median((result[0].detach() + (mean - mean.detach()), result[1]))
            return result

    def _select_surrogate(
        self, name: str, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Return a function of the input and the true output whose gradient replaces that of this call, or None."""
        if name in STEP_FUNCTIONS:
            self.masking_codes.add("masked-by-rounding")
            return lambda x, value: x
        if name in ("floor_divide", "floordiv", "ifloordiv") or kwargs.get("rounding_mode"):
            self.masking_codes.add("masked-by-rounding")
            return lambda x, value: x / args[0]
        if name == "softmax" or name in SIGMOID_FUNCTIONS:
            self._last_logits = x.clone()
        if name in SIGMOID_FUNCTIONS and (x.abs() > SATURATED_MAGNITUDE).float().mean() > MIN_SATURATED_FRACTION:
            self.has_flat_regions = True
            return _compute_wide_sigmoid if self.soften else None
        if name in CLIPPING_FUNCTIONS and (name not in ("clamp", "clip") or len(args) + len(kwargs) > 1):
            self.has_flat_regions = True
            return (lambda x, value: x * torch.where(x == value, 1, CLIPPED_GRADIENT)) if self.soften else None
        return None

    def _reconnect_tensor(self, value: Any) -> Any:
        """Return ``value``, with the gradient of a linear filter of a disconnected tensor if one approximates it."""
        if not isinstance(value, Tensor) or value.requires_grad or not value.is_floating_point() or not value.ndim:
            return value
        for source in (source for source in reversed(self._disconnected) if source.numel() == value.numel()):
            if (estimate := fit_linear_filter(source.reshape(value.shape), value)) is not None:
                self.masking_codes.add("masked-by-export")
                self.has_unmatched_export = False
                return value + (estimate - estimate.detach()).to(value)
        return value

    def _select_logits(self, reading: Reading) -> Tensor:
        """Return the input of the last softmax or sigmoid where it gives the same prediction, and else the scores."""
        scores, logits = reading.scores, self._last_logits
        if logits is None or logits.numel() not in (scores.numel(), len(scores) * (scores.shape[1] == 2)):
            return scores
        logits = logits.reshape(len(scores), -1).to(scores)
        logits = F.pad(logits, (scores.shape[1] - logits.shape[1], 0))
        is_consistent = (logits.argmax(1) == reading.prediction) & reading.is_finite
        self.reads_logits = bool(is_consistent.all())
        return logits.where(is_consistent[:, None], scores)


@contextmanager
def enable_autograd() -> Iterator[None]:
    """Override both ``no_grad`` and inference mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def fit_linear_filter(source: Tensor, result: Tensor) -> Tensor | None:
    """Return ``source`` under the linear filter that best reproduces ``result``, or None if the fit is poor.

    The filter is the H1 estimate of modal testing. A straight-through gradient would miss its gain and delay.
    """

    def average_spectrum(cross_spectrum: Tensor) -> Tensor:
        parts = torch.view_as_real(cross_spectrum.flatten(0, -2).mean(0)).T
        return torch.view_as_complex(F.avg_pool1d(parts, 9, 1, 4, count_include_pad=False).T.contiguous())

    if source.ndim == 1:  # one value per example, for which a filter is a gain
        column = fit_linear_filter(source[:, None], result[:, None])
        return None if column is None else column[:, 0]
    input_spectrum = torch.fft.rfft(source.detach() - source.detach().mean())
    output_spectrum = torch.fft.rfft((result - result.mean()).to(source))
    power = average_spectrum(input_spectrum * input_spectrum.conj()).real
    response = average_spectrum(output_spectrum * input_spectrum.conj()) / (power + 1e-6 * power.mean())
    explained_power = (response * input_spectrum).abs().square().sum()
    if not explained_power > MIN_EXPLAINED_POWER * output_spectrum.abs().square().sum():
        return None
    filtered: Tensor = torch.fft.irfft(response * torch.fft.rfft(source), source.shape[-1])
    return filtered


def _compute_wide_sigmoid(x: Tensor, value: Tensor) -> Tensor:
    """Return an arctangent as wide as the RMS of ``x``, so that even the most saturated unit has a gradient."""
    return (x / x.detach().square().mean().sqrt().clamp(min=1)).atan()


def _register_nan_hooks(output: Tensor) -> Tensor:
    """Return a view of ``output``, whose graph zeroes a non-finite gradient before it is added to other gradients."""
    visited, nodes = set(), [output.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in visited and node.next_functions:
            visited.add(node)
            node.register_hook(lambda grads, _: tuple(g if g is None else g.nan_to_num(0, 0, 0) for g in grads))
            nodes += [parent for parent, _ in node.next_functions]
    return output.view_as(output)
