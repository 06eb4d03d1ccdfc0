"""A regression model's predictions in one row: with no attack, the extremes under attack, and the proved limits."""

from collections.abc import Mapping

import numpy as np

from shaketable.harness.aggregation.row_outcomes import RowOutcomes
from shaketable.records.outcome import Outcome
from shaketable.records.regression import convert_to_record
from shaketable.records.results import PredictedValues
from shaketable.records.terms import MAXIMUM_ERROR


def summarize_predictions(row: RowOutcomes, tolerance: float) -> PredictedValues:
    """The attacked range is left out unless both of its searches finished, since ``auto`` stops at a success."""
    assert isinstance(row.clean, Outcome)
    assert row.clean.predicted_values is not None
    summary = PredictedValues(tolerance=tolerance, clean=convert_to_record(row.clean.predicted_values))
    if all(isinstance(row.columns.get((MAXIMUM_ERROR, goal)), Outcome) for goal in ("overestimate", "underestimate")):
        values = row.stack_predicted_values()
        summary = summary.copy_with(
            attacked_lower=convert_to_record(values.min(0)), attacked_upper=convert_to_record(values.max(0))
        )
    proof = row.proofs["any"] if isinstance(row.proofs, Mapping) else None
    if (
        proof is None
        or proof.lower is None
        or proof.upper is None
        or not isinstance(row.get_worst_case("any"), Outcome)
    ):
        return summary
    assert row.data.test.values is not None
    assert isinstance(row.proofs, Mapping)
    # A goal's proof may have taken more effort than the range.
    true = row.data.test.values.cpu().numpy()
    lower = np.fmax(proof.lower, np.where(row.proofs["underestimate"].proved, true - tolerance, -np.inf))
    upper = np.fmin(proof.upper, np.where(row.proofs["overestimate"].proved, true + tolerance, np.inf))
    return summary.copy_with(proved_lower=convert_to_record(lower), proved_upper=convert_to_record(upper))
