"""Reuses the search for the goal ``any`` in the same search for another goal. Two kinds of example need no second one:

- The goal poses the same problem as ``any``, as ``false-alarm`` does with one healthy class and no detector.
- The minimum perturbation for ``any`` achieves the goal, and so is its minimum too.

Every other example is searched for its own goal: ``any`` spends most steps on the nearest classes only. The curve and
the search within the budget stay independent, because each is the other's check.

The reused result is an input of the search, so no outcome depends on the order of tasks or on their process.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shaketable.core.goal import Goal
from shaketable.records.goals import compute_target_mask
from shaketable.records.outcome import BoolArray, IntArray, Outcome

SignalBatch = tuple[IntArray, NDArray[Any]]
"""Example indices, and one signal per index."""


class SourceSearch(NamedTuple):
    """A finished search, whose results another one reuses."""

    outcome: Outcome
    signals: Iterable[SignalBatch]
    """Its successful signals. Those that do not achieve the reusing goal may be omitted."""


class SharedResults(NamedTuple):
    """The examples in ``mask`` take their result from ``source``."""

    source: SourceSearch
    mask: BoolArray

    def iterate_signals(self) -> Iterator[SignalBatch]:
        for indices, signals in self.source.signals:
            if (is_shared := self.mask[indices]).any():
                yield indices[is_shared], signals[is_shared]

    def merge_into(self, outcome: Outcome) -> Outcome:
        """Return ``outcome`` with the results of the shared examples. Its ``adversarial`` must be empty."""
        source = self.source.outcome
        arrays: dict[str, Any] = {
            name: np.where(self.mask, getattr(source, name), array)
            for name in ("sizes", "answers", "non_finite", "queries", "predicted_values")
            if (array := getattr(outcome, name)) is not None
        }
        successes = {
            goal: np.where(self.mask, source.is_attack_successful[goal], mask)
            for goal, mask in outcome.is_attack_successful.items()
        }
        notes = tuple(dict.fromkeys([*outcome.notes, *source.notes]))
        return replace(outcome, **arrays, is_attack_successful=successes, notes=notes)


def find_identical_problems(goal: Goal, labels: IntArray, has_detector: bool) -> BoolArray:
    """Return the mask of the examples for which the same signals achieve ``goal`` and ``any``."""
    target_mask, any_mask = (compute_target_mask(name, goal.classes, goal.healthy) for name in (goal.name, "any"))
    return np.asarray((target_mask == any_mask).all(1)[labels] & _implies_any(goal, has_detector))


def select_shared_examples(source: Outcome, goal: Goal, has_detector: bool, is_minimizing: bool) -> BoolArray:
    """Return the mask of the examples whose result in ``source``, if it covers them, holds for ``goal``.

    After a failure indicator only successes are reused. The other examples get the escalation and the diagnostics of a
    search for their own goal, so that neither depends on examples that the goal does not apply to.
    """
    is_identical, is_successful = find_identical_problems(goal, source.labels, has_detector), ~source.robust
    is_reliable = not source.diagnostics and all(note.code != "search-escalated" for note in source.notes)
    mask = is_identical & (is_successful | is_reliable)
    if is_minimizing and _implies_any(goal, has_detector):
        mask |= source.is_attack_successful[goal.name]
    return np.asarray(mask & source.correct)


def _implies_any(goal: Goal, has_detector: bool) -> bool:
    """Return whether every signal that achieves ``goal`` achieves ``any``. A rejected one does not."""
    return not (has_detector and goal.is_false_alarm)
