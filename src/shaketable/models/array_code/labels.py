"""Class logits for a function that returns labels, from the last decision that the function makes.

A decision is a classifier's ``predict``, an ``argmax`` or ``argmin``, or a comparison, with one result per example. The
function is traced once for each possible result, which is returned as a constant. If every label is then a constant
too, that decision alone determines the label, and its inputs are the logits.
"""

import types
import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shaketable.errors import InputError
from shaketable.models.array_code.arrays import (
    TracedArray,
    apply_equivalent,
    call_library,
    is_traced,
    unwrap_tree,
    wrap_tree,
)
from shaketable.models.array_code.estimator_calls import build_estimator_call
from shaketable.models.array_code.rebinding import Rebinder
from shaketable.models.array_code.tracing import TRACE, Array, StepRecords, Trace, TraceEscape, to_tensor
from shaketable.models.array_code.translator import Strategy, TranslatedFunction, check_self_consistency
from shaketable.models.translation import TranslationError, set_variable

_SIGNS = {np.argmax: 1, np.argmin: -1, np.greater: 1, np.greater_equal: 1, np.less: -1, np.less_equal: -1}
UNREACHABLE_LOGIT_GAP = 10
"""A class that the function never returns has a negative logit of this many times the largest magnitude."""


class Decision(NamedTuple):
    kind: Hashable
    results: list[Array]
    compute_scores: Callable[[], TracedArray]
    """Returns one score for each of ``results``. The highest is the result."""


class _DecisionReached(BaseException):
    """Ends a trace. Like ``TraceEscape``, it is not caught by the traced code."""

    def __init__(self, decision: Decision) -> None:
        self.decision = decision


def _parse_decision(function: Any, args: Any, kwargs: Any) -> Decision | None:
    """Return the call as a decision, or None if it is not one."""
    if isinstance(function, types.MethodType):
        estimator = function.__self__
        if function.__name__ != "predict" or not hasattr(estimator, "__sklearn_tags__") or len(args) != 1 or kwargs:
            return None
        is_detector = estimator.__sklearn_tags__().estimator_type == "outlier_detector"
        labels = np.array([1, -1] if is_detector else getattr(estimator, "classes_", []))
        if not len(labels) or not is_traced(args) or len(args[0]) != 1:
            return None
        compute_logits = partial(apply_equivalent, build_estimator_call(estimator, "logits"), args, {})
        return Decision(id(estimator), list(labels[:, None]), compute_logits)
    if not any(function is candidate for candidate in _SIGNS) or not is_traced(args):
        return None
    sign, shapes = _SIGNS[function], [tuple(to_tensor(unwrap_tree(operand)).shape) for operand in args[:1]]
    if isinstance(function, np.ufunc):
        shapes.append(tuple(to_tensor(unwrap_tree(args[1])).shape))
        result = np.zeros(np.broadcast_shapes(*shapes), bool)
        results = [result, np.ones_like(result)]

        def compute_scores() -> Any:
            return call_library(np.subtract, *args).reshape(-1) * np.array([-sign, sign]) / 2
    else:
        result = function(np.zeros(shapes[0]), *args[1:], **kwargs)
        results = [np.full_like(result, index) for index in range(int(np.prod(shapes[0])) * (result.size == 1))]

        def compute_scores() -> Any:
            return call_library(np.multiply, args[0], float(sign))

    return Decision((function.__name__, *shapes), results, compute_scores) if result.size == 1 else None


class _Interceptor:
    """Numbers the decisions of one trace. At ``key`` it returns result ``index``, or ends the trace if that is None."""

    def __init__(self, key: Hashable = None, index: int | None = None) -> None:
        self.key, self.index = key, index
        self.counts: Counter[Hashable] = Counter()
        self.decisions: dict[Hashable, Decision] = {}
        self.initial_read_count = 0
        """The number of traced values that were read before the decision at ``key``."""

    def __call__(self, function: Any, args: Any, kwargs: Any) -> Any:
        if (decision := _parse_decision(function, args, kwargs)) is None:
            return None
        self.counts[decision.kind] += 1
        self.decisions[key := (decision.kind, self.counts[decision.kind])] = decision
        if key != self.key:  # a classifier's labels may be strings, which cannot be traced
            return wrap_tree(decision.results[0]) if isinstance(function, types.MethodType) else None
        if self.index is None:
            raise _DecisionReached(decision)
        self.initial_read_count = len(TRACE.get().read_dtypes)
        return wrap_tree(decision.results[self.index][()])


class TranslatedDecision(TranslatedFunction):
    """The scores of the decision ``key`` of ``function``, shaped (examples, ``result_count``)."""

    def __init__(self, function: Callable[..., Any], key: Hashable, result_count: int) -> None:
        super().__init__(function, Strategy.PER_EXAMPLE)
        self.key, self.result_count = key, result_count

    def _call_traced(self, batch: TracedArray) -> Any:
        try:
            with set_variable(TRACE, replace(TRACE.get(), intercept_call=_Interceptor(self.key))):
                super()._call_traced(batch)
        except _DecisionReached as reached:
            return reached.decision.compute_scores().reshape(1, -1)
        return 0 * batch.ravel()[:1, None] + np.zeros(self.result_count)  # a branch has returned before the decision


class ClassLogits(nn.Module):
    """Gives each class the highest score among the results that ``is_member``, (classes, results), assigns to it."""

    is_member: Tensor

    def __init__(self, is_member: Tensor, use_logarithms: bool) -> None:
        super().__init__()
        self.use_logarithms = use_logarithms
        self.register_buffer("is_member", is_member)

    def forward(self, scores: Tensor) -> Tensor:
        scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log() if self.use_logarithms else scores
        floor = -UNREACHABLE_LOGIT_GAP * scores.detach().abs().amax(1)[:, None, None] - 1e-30
        return scores[:, None].where(self.is_member, floor).amax(2)


def _trace_example(function: Callable[..., Any], example: Tensor, interceptor: _Interceptor) -> tuple[Any, Trace]:
    trace = Trace(torch.float64, example.device, StepRecords(), intercept_call=interceptor)
    with set_variable(TRACE, trace), np.errstate(all="ignore"):
        return unwrap_tree(Rebinder().rebind(function)(TracedArray(example[None].double()))), trace


def _list_labels(function: Callable[..., Any], example: Tensor) -> tuple[Hashable, list[Any], bool]:
    """Return the last decision's key, the label for each result, and whether control flow also reads the input."""
    _trace_example(function, example, survey := _Interceptor())
    if not survey.decisions:
        raise TranslationError("they come from no predict, argmax or comparison")
    *earlier, (key, decision) = survey.decisions.items()
    if any(isinstance(other.kind, int) for _, other in earlier):
        raise TranslationError("they depend on several decisions")
    labels, has_branch = [], False
    for index in range(len(decision.results)):
        label, trace = _trace_example(function, example, interceptor := _Interceptor(key, index))
        if is_traced(label) or list(interceptor.decisions)[-1] != key:
            raise TranslationError("they depend on several decisions")
        has_branch |= torch.bool in trace.read_dtypes or len(trace.read_dtypes) > interceptor.initial_read_count
        labels.append(label)
    return key, labels, has_branch


def translate_labels(
    function: Callable[..., Any], name: str, sample: Tensor, index_label: Callable[[Any], int], class_count: int
) -> nn.Module:
    """Return a differentiable module of (examples, ``class_count``) logits whose argmax is the label of ``function``.

    ``index_label`` maps the output for one example to its class, or raises ``InputError``. The caller compares the
    result with the original's labels. ``name`` is the function's name in a ``TranslationError``.
    """
    with warnings.catch_warnings(action="ignore"):
        try:
            key, labels, has_branch = _list_labels(function, sample[0])
            scores = TranslatedDecision(function, key, len(labels))
            values = scores(sample.double())  # first on the whole sample, from which an estimator takes its scales
            check_self_consistency(scores, name, sample)
        except (Exception, TraceEscape) as error:
            raise TranslationError(f"the labels of {name} have no checked gradient: {error}") from error
    if has_branch:
        scores.records.approximate[f"{name} (a branch that may decide its label)"] = None
    is_member = torch.zeros(class_count, len(labels), dtype=torch.bool)
    for index, label in enumerate(labels):
        with suppress(InputError):  # the original raises it too, if it ever returns this label
            is_member[index_label(label), index] = True
    is_probability = bool((values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-3).all())
    return nn.Sequential(scores, ClassLogits(is_member, is_probability))
