"""The sentences about a regression model's clean error."""

import math
from collections.abc import Iterator

from shaketable.records.regression import ErrorSummary
from shaketable.records.results import DataSummary, Results, TestedModel
from shaketable.reports.text.budgets import format_significant


def format_value(value: float) -> str:
    return format_significant(value, 3) if math.isfinite(value) else "not finite"


def compute_baseline_error(data: DataSummary) -> ErrorSummary | None:
    """Return the error of always predicting the training mean, or None without training data."""
    if data.training_mean is None or data.true_values is None:
        return None
    return ErrorSummary.from_values(data.training_mean, data.true_values)


def describe_tolerance(results: Results) -> str:
    """Return a phrase such as "0.1", which completes "by more than"."""
    tolerances = {model.predicted_values.tolerance for model in results.tested_models if model.predicted_values}
    return format_significant(tolerances.pop(), 6) if len(tolerances) == 1 else "the tolerance of the model"


def describe_clean_error(data: DataSummary, model: TestedModel | None) -> str:
    """Return an empty string unless ``model`` is a regression model."""
    if model is None or model.predicted_values is None or data.true_values is None:
        return ""
    error = ErrorSummary.from_values(model.predicted_values.clean, data.true_values)
    sentence = f"With no attack, MAE is {format_value(error.mae)} and RMSE {format_value(error.rmse)}"
    if baseline := compute_baseline_error(data):
        sentence += f", against {format_value(baseline.mae)} and {format_value(baseline.rmse)} for the training mean"
    return f"{sentence}. The tolerance is {format_significant(model.predicted_values.tolerance, 6)}."


def list_error_notes(results: Results, threat: str) -> Iterator[tuple[str, str]]:
    """Yield the sentence and the name of each regression model that was tested under ``threat``."""
    for model in results.tested_models:
        if model.threat == threat and (sentence := describe_clean_error(results.data, model)):
            yield sentence, f"{model.model} / {model.defense}" + f", seed {model.seed}" * (len(results.seeds) > 1)
