"""Converts the per-window outcomes and proofs of a model to those of its alarm rule.

The arrays keep one entry per window, so that they stay aligned with the inputs. Each window holds the result of its
sequence, and ``applies`` is true only for the first window of a sequence, so every statistic counts sequences.
"""

from dataclasses import replace

import numpy as np

from shaketable.records.alarms import AlarmSequences, compute_delay
from shaketable.records.outcome import BoolArray, Outcome, Proof
from shaketable.records.results import DetectionDelay


def convert_outcome(
    sequences: AlarmSequences, windows: Outcome, is_clean_failure: BoolArray, proof: Proof | None = None
) -> Outcome:
    """Return the outcome of the sequences.

    Args:
        is_clean_failure: True for the windows whose clean signal achieves the goal.
        proof: The proof for the windows, which bounds the detection delays from above.
    """
    delays: tuple[DetectionDelay, ...] = ()
    if windows.goal == "miss-damage":
        proved = proof.proved & windows.robust if proof and proof.method else None
        delays = tuple(
            DetectionDelay(
                first_index=int(segment[0]),
                window_count=len(segment),
                clean=compute_delay(sequences.rule, ~is_clean_failure[segment]),
                attacked=compute_delay(sequences.rule, windows.robust[segment]),
                proved=None if proved is None else compute_delay(sequences.rule, proved[segment]),
            )
            for segment in sequences.damaged_segments
        )
    return replace(
        windows,
        applies=windows.applies & sequences.is_first,
        correct=~sequences.compute_failures(~windows.correct),
        is_attack_successful={
            goal: sequences.compute_failures(mask) for goal, mask in windows.is_attack_successful.items()
        },
        non_finite=np.isin(sequences.first_indices, sequences.first_indices[windows.non_finite]),
        clean_margins=None,
        alarm_rule=sequences.rule,
        windows=windows,
        delays=delays,
    )


def convert_proof(sequences: AlarmSequences, windows: Proof) -> Proof:
    """Return the proof for the sequences. Its error is the union bound over the windows that decide a sequence."""
    return replace(
        windows,
        applies=windows.applies & sequences.is_first,
        scale=sequences.compute_failure_thresholds(np.where(windows.applies, windows.scale, 0)),
        error=min(1.0, windows.error * sequences.count_deciding_windows(windows.applies)),
        windows=windows,
    )
