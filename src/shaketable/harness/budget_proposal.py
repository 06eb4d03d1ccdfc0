"""The rule by which ``shaketable init`` proposes a budget from the landmarks of the data."""

import math
from typing import NamedTuple

from shaketable.core.examples import Dataset
from shaketable.harness.aggregation.landmarks import measure_landmarks
from shaketable.records.terms import GoalName
from shaketable.reports.text.budgets import format_decibels_below
from shaketable.threats import SNR

HALVING_DB = 6


class BudgetProposal(NamedTuple):
    snr_db: int
    reasons: tuple[str, ...]
    """Whole sentences."""


def propose_budget(data: Dataset, goal: GoalName) -> BudgetProposal | None:
    """Return the SNR midway between the noise floor and the limit, and ``HALVING_DB`` below the limit if that is less.

    The noise floor takes precedence: a smaller budget would leave out attackers who stay within the noise.
    The limit is half of the distance to another class: between magnitude spectra for waveforms, and the signal's own
    level for data of one class. Returns None for a table of features, whose columns share no signal level.
    """
    if data.test.x.ndim != 3:
        return None
    threat = SNR(0).exclude_channel(data.drive, channel_count=data.test.x.shape[1])
    items = [item for found in measure_landmarks("", threat, data, None) if found.goal == goal for item in found.items]
    if not (decibels := {item.kind: -20 * math.log10(item.scale) for item in items}):
        return None

    distance = decibels.get("spectrum-distance", decibels.get("class-distance"))
    limit = round(distance or 0) + HALVING_DB
    target = "the magnitude spectrum of another class" if data.rate else "an example of another class"
    meaning = "half of the signal, since no other class was found" if distance is None else f"halfway to {target}"
    reasons = [f"The limit is {format_decibels_below(limit)} the signal: {meaning}."]
    snr_db, rule = limit + HALVING_DB, f"The budget is {HALVING_DB} dB below that limit."
    if (floor := decibels.get("noise-floor")) is not None:
        reasons.append(f"The noise floor of the recordings is {format_decibels_below(round(floor))} the signal.")
        if floor >= snr_db:
            snr_db = max(snr_db, (round(floor) + limit) // 2)
            rule = f"The budget is midway between the two, and at least {HALVING_DB} dB below the limit."
        else:
            snr_db = math.floor(floor)
            rule = "The budget just exceeds the noise floor, since a smaller one leaves out attackers within the noise."
            rule += " That is beyond the limit, so expect low robustness on these recordings." * (snr_db < limit)
    return BudgetProposal(snr_db, (*reasons, rule))
