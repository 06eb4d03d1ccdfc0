"""Calls that feature code makes to a fitted estimator, which the estimator translator covers."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shaketable.models.array_code.tracing import TRACE, call_on_batch, to_inexact
from shaketable.models.translation import TranslationError

_METHODS = "transform", "predict", "predict_proba", "decision_function", "score_samples"


def find_estimator_translation(method: types.MethodType) -> Callable[[Any], Tensor] | None:
    """Return a traced form of ``method``, or None unless it is the prediction method of a scikit-learn estimator."""
    estimator, name = method.__self__, method.__name__
    if name not in _METHODS or not hasattr(estimator, "__sklearn_tags__") or estimator is TRACE.get().estimator:
        return None
    return build_estimator_call(estimator, name)


def build_estimator_call(estimator: Any, name: str) -> Callable[[Any], Tensor]:
    """Return a traced form of the method ``name``. Its first call translates it, or raises ``TranslationError``."""
    trace = TRACE.get()

    def call_translation(batch: Tensor) -> Tensor:
        from shaketable.models.estimators.translator import translate_estimator  # which imports this package

        rows, key, translations = batch.flatten(0, 1), (id(estimator), name), trace.records.estimators
        if key not in translations:
            translations[key] = None
            translations[key] = translate_estimator(estimator, rows.detach(), name)
        if translations[key] is None:
            raise TranslationError(f"{type(estimator).__name__}.{name} has no translation")
        outputs: Tensor = translations[key](rows)
        return torch.unflatten(outputs, 0, batch.shape[:2])

    return lambda inputs: call_on_batch(call_translation, to_inexact(inputs))
