"""The statistics of a regression model's clean error."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shaketable.records.messages import Message

MIN_R_SQUARED = 0.05
"""The fraction of the variance of the true values that a model must explain, unless it is accurate regardless."""
MAX_ERROR_RATE = 0.05
"""A model is accurate if its RMSE is within tolerance, and at most this fraction of its errors exceed the tolerance."""

Values = Sequence[float | None] | NDArray[np.floating[Any]]
"""None is a value that is not finite."""


class ErrorSummary(NamedTuple):
    """The mean absolute error, the root mean squared error, and the mean error. NaN if a prediction is not finite."""

    mae: float
    rmse: float
    bias: float

    @classmethod
    def from_values(cls, predicted: Values | float, true: Values) -> "ErrorSummary":
        errors = np.asarray(predicted, float) - np.asarray(true, float)
        mae, bias = float(np.abs(errors).mean()), float(errors.mean())
        return cls(mae, float(np.sqrt(np.square(errors).mean())), 0.0 if abs(bias) < 1e-6 * mae else bias)


def check_skill(predicted: Values, true: Values, tolerance: float) -> Message | None:
    """Return a warning if the predictions are no better than a constant.

    A model that always predicts too little, as one in the wrong unit does, can never be made to overestimate.
    Non-finite predictions are left out: they fail under every goal, and have their own diagnostic.
    """
    predicted, true = np.asarray(predicted, float), np.asarray(true, float)
    if not (is_finite := np.isfinite(predicted)).any():
        return None
    predicted, true = predicted[is_finite], true[is_finite]
    rmse, deviation = ErrorSummary.from_values(predicted, true).rmse, float(true.std())
    is_accurate = rmse <= tolerance and (np.abs(predicted - true) > tolerance).mean() <= MAX_ERROR_RATE
    if not is_accurate and rmse > deviation * (1 - MIN_R_SQUARED) ** 0.5:
        return Message("no-skill", rmse=float(f"{rmse:.3g}"), deviation=float(f"{deviation:.3g}"))
    return None


def convert_to_record(values: NDArray[np.float64]) -> tuple[float | None, ...]:
    return tuple(value if np.isfinite(value) else None for value in values.tolist())
