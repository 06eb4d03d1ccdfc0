"""An alarm rule over consecutive windows, as a pure function of per-window results.

Test windows do not overlap and each has its own budget, and an alarm is monotone in its windows' votes. The best attack
on a sequence therefore attacks every window separately, and each sequence result is an order statistic of its windows'.

A *segment* is a maximal run of windows of one recording with one label. It is cut into *sequences* of ``of`` windows,
and the last sequence also takes the remainder. A *span* is any ``of`` consecutive windows, which the rule decides on.
A sequence fails if enough windows fail in any one of its spans:

=======  ================================================  ======================
label    spans                                             failed windows
=======  ================================================  ======================
healthy  those that end in it, so an alarm may straddle    ``at_least``
damaged  those inside it, so no earlier vote helps         ``of - at_least + 1``
unknown  those that end in it                              the smaller of the two
=======  ================================================  ======================
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shaketable.errors import InputError
from shaketable.records.dependence import split_by_recording
from shaketable.records.results import AlarmRule, DataSummary, Delay

type Mask = NDArray[np.bool_]
type Indices = NDArray[np.int64]

MIN_SEQUENCES_PER_RUN = 4
"""No false alarm can straddle into the first sequence of a recording, which matters in one with fewer sequences."""


@dataclass(frozen=True, eq=False)
class AlarmSequences:
    """The sequences of a test set. Each is identified by the index of its first window."""

    rule: AlarmRule
    first_indices: Indices
    """Shaped (windows,): the identifier of the sequence that each window belongs to."""
    spans: Indices
    """Window indices, shaped (spans, ``rule.of``)."""
    span_sequences: Indices
    """Shaped (spans,): the identifier of the sequence that each span decides."""
    min_failure_counts: Indices
    """Shaped (spans,): the number of failed windows at which each span fails."""
    damaged_segments: tuple[Indices, ...]

    @classmethod
    def from_labels(
        cls,
        rule: AlarmRule,
        labels: ArrayLike,
        groups: ArrayLike | None,
        healthy: Collection[int],
        recording_names: Sequence[str] = (),
    ) -> Self:
        """Raises ``InputError`` if ``groups`` is None, or if a segment has fewer than ``rule.of`` windows."""
        if groups is None:
            raise InputError(
                "alarm_rule needs to know which windows are consecutive. Give groups: the recording of each window, "
                "with each recording's windows in time order and without gaps."
            )
        labels, groups = np.asarray(labels), np.asarray(groups)
        first_indices, damaged_segments = np.zeros(len(labels), np.int64), []
        spans, span_sequences, min_failure_counts = [], [], []
        for recording in split_by_recording(np.arange(len(labels)), groups):
            is_previous_healthy, history_start = False, 0
            for positions in np.split(np.arange(len(recording)), np.flatnonzero(np.diff(labels[recording])) + 1):
                segment = recording[positions]
                if len(segment) < rule.of:
                    name = repr(recording_names[groups[segment[0]]]) if recording_names else None
                    raise InputError(_describe_short_segment(rule, segment, len(recording), name))
                is_healthy = labels[segment[0]] in healthy
                # The votes of one healthy class carry over to the next. An alarm that outlasts damage is not false.
                history_start = history_start if is_healthy and is_previous_healthy else int(positions[0])
                is_previous_healthy = is_healthy
                starts = positions[0] + rule.of * np.minimum(
                    np.arange(len(segment)) // rule.of, len(segment) // rule.of - 1
                )
                first_indices[segment] = recording[starts]

                min_count, min_start = rule.of - rule.at_least + 1, starts
                if is_healthy or not healthy:
                    min_count = rule.at_least if is_healthy else min(rule.at_least, min_count)
                    min_start = np.full_like(starts, history_start)
                else:
                    damaged_segments.append(segment)
                ends = positions[positions - rule.of + 1 >= min_start]
                spans.append(recording[ends[:, None] + np.arange(1 - rule.of, 1)])
                span_sequences.append(first_indices[recording[ends]])
                min_failure_counts.append(np.full(len(ends), min_count))
        arrays = map(np.concatenate, (spans, span_sequences, min_failure_counts))
        return cls(rule, first_indices, next(arrays), next(arrays), next(arrays), tuple(damaged_segments))

    @classmethod
    def from_summary(cls, rule: AlarmRule, data: DataSummary) -> Self:
        healthy = [label for label, name in enumerate(data.classes) if name in data.healthy]
        return cls.from_labels(rule, data.labels, data.groups, healthy)

    @property
    def is_first(self) -> Mask:
        """True for the first window of each sequence."""
        return np.asarray(self.first_indices == np.arange(len(self.first_indices)))

    def compute_failure_thresholds(self, thresholds: NDArray[Any]) -> NDArray[np.float64]:
        """Return, for each window, the smallest value at which its sequence fails.

        Each window fails from its own value in ``thresholds`` upwards: a minimum budget, a proved radius or a margin.
        """
        by_span = np.sort(thresholds[self.spans], axis=1)[np.arange(len(self.spans)), self.min_failure_counts - 1]
        by_sequence = np.full(len(self.first_indices), np.inf)
        np.minimum.at(by_sequence, self.span_sequences, by_span)
        return np.asarray(by_sequence[self.first_indices])

    def compute_failures(self, is_window_failed: Mask) -> Mask:
        """Return, for each window, whether its sequence fails."""
        return self.compute_failure_thresholds(~is_window_failed) == 0

    def select_windows(self, sequence_indices: Indices) -> Indices:
        """Return the sorted indices of the windows that decide the sequences with these identifiers."""
        return np.unique(self.spans[np.isin(self.span_sequences, sequence_indices)])

    def select_sequences(self, window_indices: Indices) -> Indices:
        """Return the sorted identifiers of the sequences that are decided by ``window_indices`` alone."""
        is_incomplete = ~np.isin(self.spans, window_indices).all(axis=1)
        return np.setdiff1d(self.span_sequences, self.span_sequences[is_incomplete])

    def count_deciding_windows(self, applies: Mask) -> int:
        """Return the largest number of windows that decide one of the sequences in ``applies``."""
        return int(np.bincount(self.span_sequences[applies[self.span_sequences]]).max(initial=1)) + self.rule.of - 1


def compute_delay(rule: AlarmRule, votes: Mask) -> Delay:
    """Return the detection delay of one damaged segment. ``votes`` is True where a window counts towards the alarm."""
    positions = np.flatnonzero(votes)
    ends = positions[rule.at_least - 1 :]
    starts = positions[: len(ends)]
    is_alarm = ends - starts < rule.of
    starts, ends = starts[is_alarm], ends[is_alarm]
    # The least favourable onset is just after the first vote of an alarm, and is detected by the next alarm.
    silences = np.append(ends, len(votes)) - np.append(0, starts + 1)
    return Delay(windows=int(ends[0]) + 1 if len(ends) else None, longest_silence=int(silences.max()))


def convert_run_length(rule: AlarmRule | None, window_run_length: int) -> int:
    """Return the mean run length of failed sequences, rounded up, if that of failed windows is ``window_run_length``.

    A geometric run that is long enough to raise an alarm has a mean length of L + at_least - 1. The alarm lasts for
    of - 2 at_least + 1 further windows, and m consecutive alarms touch (m + of - 1) / of sequences on average.
    """
    return window_run_length if rule is None else -(-(window_run_length + 2 * rule.of - rule.at_least - 1) // rule.of)


def _describe_short_segment(rule: AlarmRule, segment: Indices, recording_length: int, name: str | None) -> str:
    recording = f"the recording {name}" if name else f"the recording of example {segment[0]}"
    requirement = f"alarm_rule needs of={rule.of} consecutive test windows"
    if len(segment) == recording_length:
        return (
            f"{requirement}, and {recording} has {len(segment)}. "
            "Use a shorter window, give it a longer test part, or remove it."
        )
    return (
        f"{requirement} with one label, and {recording} has a run of {len(segment)} from example {segment[0]}. "
        "Check that its windows are in time order, or remove that run and give each side its own group."
    )
