"""A row's worst case per example: by class, by recording, by prediction, and against the perturbation size."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shaketable.records.alarms import AlarmSequences
from shaketable.records.goals import compute_target_mask, is_goal_achieved
from shaketable.records.outcome import BoolArray, IntArray
from shaketable.records.results import AlarmRule, Cell, DataSummary, Results, Row, TestedModel, ThreatSummary, Verdict
from shaketable.records.terms import WORST_CASE, GoalName
from shaketable.reports.view_models.tables import Entry

FloatArray = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class GroupCounts:
    """The failures in a group of examples, such as one class or one recording."""

    name: str
    failure_count: int
    count: int

    @property
    def robustness(self) -> float:
        return (self.count - self.failure_count) / self.count


@dataclass(frozen=True, eq=False)
class WorstCaseResult:
    """One row's worst case for one goal and one seed. Every mask is shaped (test examples,).

    Under an alarm rule, only the first window of each sequence is counted, and it stands for that sequence.
    """

    data: DataSummary
    labels: IntArray
    groups: IntArray | None
    threat: ThreatSummary
    cell: Cell
    model: TestedModel | None
    classes: tuple[str, ...] | None = None
    """The classes that are counted. By default, all that the goal applies to."""

    def select_classes(self, classes: tuple[str, ...] | None) -> Self:
        return self if classes is None else replace(self, classes=classes)

    @cached_property
    def counted_mask(self) -> BoolArray:
        is_selected = np.isin(self.data.classes, self.classes or self.data.classes)
        is_counted = (select_goal_classes(self.data, self.cell.goal) & is_selected)[self.labels]
        return np.asarray(is_counted & select_counted_examples(self.data, self.cell.alarm_rule))

    @property
    def noun(self) -> str:
        """What is counted."""
        return "sequence" if self.cell.alarm_rule else "example"

    @cached_property
    def windows(self) -> "WorstCaseResult":
        """The failures of the windows taken alone, which differ from this case's only under an alarm rule."""
        if (alarm := self.cell.alarm) is None:
            return self
        return replace(self, cell=self.cell.copy_with(alarm_rule=None, alarm=None, failed_indices=alarm.failed_windows))

    @cached_property
    def failure_mask(self) -> BoolArray:
        return self.build_mask(self.cell.failed_indices)

    def build_mask(self, example_indices: tuple[int, ...]) -> BoolArray:
        """Return the mask of those ``example_indices`` that are counted."""
        mask = np.zeros(len(self.labels), dtype=bool)
        mask[np.array(example_indices, dtype=np.int64)] = True
        return mask & self.counted_mask

    @cached_property
    def clean_failure_count(self) -> int:
        """The number of failures that need no attack. 0 if that is unknown, as for a poisoned model."""
        if self.model is None or self.threat.at == "training":
            return 0
        if self.cell.alarm:
            return int(self.build_mask(self.cell.alarm.clean_failed_indices).sum())
        labels, predictions = np.array(self.model.labels), np.array(self.model.predictions)
        healthy = [index for index, name in enumerate(self.model.classes) if name in (*self.data.healthy, "healthy")]
        healthy += np.unique(labels[np.isin(self.data.classes, self.data.healthy)[self.labels]]).tolist()
        # One further class, which is not healthy, is what a prediction of -1 indexes.
        class_count = max(len(self.model.classes) - 1, labels.max(), predictions.max()) + 2
        is_target = compute_target_mask(self.cell.goal, class_count, healthy)[labels, predictions]
        is_rejected = self.build_mask(self.model.rejected or ())
        is_achieved = is_goal_achieved(self.cell.goal, is_target, is_rejected, is_attacked=False)
        return int((self.failure_mask & is_achieved).sum())

    @cached_property
    def total(self) -> GroupCounts:
        return GroupCounts("", int(self.failure_mask.sum()), int(self.counted_mask.sum()))

    @cached_property
    def class_counts(self) -> list[GroupCounts]:
        """For the classes that have a counted example, in the data's order."""
        return list(self._count_groups(self.labels, self.data.classes).values())

    @cached_property
    def _recording_counts(self) -> dict[int, GroupCounts]:
        return {} if self.groups is None else self._count_groups(self.groups, self.data.recordings)

    def list_weakest_recordings(self, max_count: int) -> list[tuple[GroupCounts, BoolArray]]:
        """Return the counts and the failure mask, in time order, of the least robust recordings."""
        weakest = sorted(self._recording_counts.items(), key=lambda item: item[1].robustness)[:max_count]
        return [(counts, self.failure_mask[self.counted_mask & (self.groups == index)]) for index, counts in weakest]

    def count_failed_recordings(self, threshold: float) -> GroupCounts:
        """Count the recordings in which the failed fraction of the examples exceeds ``threshold``."""
        is_failed = [counts.failure_count > threshold * counts.count for counts in self._recording_counts.values()]
        return GroupCounts("", sum(is_failed), len(is_failed))

    def compute_confusion(self, *, is_attacked: bool) -> IntArray:
        """Return counts shaped (data classes, model classes + 1). The last column is rejected or non-finite outputs.

        Under attack, only the examples that the goal applies to are counted.
        """
        assert self.model is not None
        predictions = np.array(self.cell.predictions if is_attacked else self.model.predictions)
        is_rejected = np.isin(np.arange(len(predictions)), self.model.rejected or ())
        if is_attacked:
            is_rejected &= ~self.failure_mask | (self.cell.goal != "miss-damage")  # missed damage evaded the detector
            is_rejected |= self.failure_mask & (predictions == self.model.labels)
        last_column = len(self.model.classes)
        predictions[is_rejected | (predictions < 0) | (predictions > last_column)] = last_column
        confusion = np.zeros((len(self.data.classes), last_column + 1), dtype=np.int64)
        mask = self.counted_mask | (not is_attacked)
        np.add.at(confusion, (self.labels[mask], predictions[mask]), 1)
        return confusion

    @property
    def correct_predictions(self) -> IntArray:
        """Per class of the data, the index of the model's corresponding class, or -1 if it has no test example."""
        assert self.model is not None
        predictions = np.full(len(self.data.classes), -1)
        predictions[self.labels] = self.model.labels
        return predictions

    def list_misclassifications(self, confusion: IntArray) -> list[tuple[int, int, int]]:
        """Return (true class, prediction, count) for the errors in ``confusion``, the most frequent first."""
        correct = self.correct_predictions
        pairs = [(label, column) for label, column in np.argwhere(confusion).tolist() if column != correct[label]]
        return sorted(((*pair, int(confusion[pair])) for pair in pairs), key=lambda error: -error[2])

    def _count_groups(self, group_indices: IntArray, names: tuple[str, ...]) -> dict[int, GroupCounts]:
        counts = np.bincount(group_indices[self.counted_mask]).tolist()
        failures = np.bincount(group_indices[self.failure_mask], minlength=len(counts)).tolist()
        return {index: GroupCounts(names[index], failures[index], count) for index, count in enumerate(counts) if count}


def select_goal_classes(data: DataSummary, goal: GoalName) -> BoolArray:
    """Return the mask of the classes that ``goal`` applies to, given a model that can predict one further class."""
    healthy = [index for index, name in enumerate(data.classes) if name in data.healthy]
    return np.asarray(compute_target_mask(goal, len(data.classes) + 1, healthy)[:-1].any(axis=1))


def select_counted_examples(data: DataSummary, alarm_rule: AlarmRule | None) -> BoolArray:
    """Return the mask of all test examples or, under an alarm rule, of the first window of each sequence."""
    return AlarmSequences.from_summary(alarm_rule, data).is_first if alarm_rule else np.ones(len(data.labels), bool)


class WorstCaseIndex:
    """The worst cases of all rows. A row has none unless every seed is done, since a failed seed may be worse."""

    def __init__(self, results: Results) -> None:
        data = results.data
        labels = np.array(data.labels, dtype=np.int64)
        groups = None if data.groups is None else np.array(data.groups, dtype=np.int64)
        threats = {threat.name: threat for threat in results.threats}
        models = {(model.row, model.seed): model for model in results.tested_models}
        seeds: dict[tuple[Row, GoalName], list[WorstCaseResult]] = defaultdict(list)
        for cell in results.cells:
            if cell.attack == WORST_CASE:
                model = models.get((cell.row, cell.seed))
                case = WorstCaseResult(data, labels, groups, threats[cell.threat], cell, model)
                seeds[cell.row, cell.goal].append(case)
        self._seeds = {key: cases for key, cases in seeds.items() if all(case.cell.status == "done" for case in cases)}

    def find_weakest(self, row: Row, goal: GoalName, classes: tuple[str, ...] | None = None) -> WorstCaseResult | None:
        """Return the result of the seed with the most failures in ``classes``."""
        cases = [case.select_classes(classes) for case in self._seeds.get((row.row, goal), ())]
        return max(
            (case for case in cases if case.total.count), key=lambda case: case.total.failure_count, default=None
        )

    def list_weakest(self, threat: str, goal: GoalName) -> list[WorstCaseResult]:
        """Return the weakest seed of every row under ``threat``."""
        keys = [(row, row_goal) for row, row_goal in self._seeds if (row.threat, row_goal) == (threat, goal)]
        return [case for key in keys if (case := self.find_weakest(*key))]

    def compute_white_box(self, case: WorstCaseResult | None) -> Entry:
        """Return the white-box robustness on the counted examples of ``case``, under its own weakest seed."""
        if case is None:
            return Entry(status=None)
        cells = [seed.cell for seed in self._seeds[case.cell.row, case.cell.goal]]
        if (entry := Entry.from_white_box(cells)).value is None:
            return entry
        counts = [int(case.build_mask(cell.white_box.failed_indices).sum()) for cell in cells if cell.white_box]
        return replace(entry, value=replace(case.total, failure_count=max(counts)).robustness, deviation=None)

    def format_white_box(self, verdict: Verdict) -> str:
        """Return the white-box robustness on the examples that ``verdict`` counts, or "" if there is none."""
        return self.compute_white_box(
            self.find_weakest(verdict, verdict.goal, verdict.requirement.classes)
        ).percent_text

    def count_by_class(self, case: WorstCaseResult) -> dict[str, GroupCounts]:
        """Return the counts of every class under its own weakest seed, since any one seed can fail a verdict."""
        seeds = [seed.select_classes(case.classes).class_counts for seed in self._seeds[case.cell.row, case.cell.goal]]
        weakest = (max(by_seed, key=lambda counts: counts.failure_count) for by_seed in zip(*seeds, strict=True))
        return {counts.name: counts for counts in weakest}

    def list_weakest_classes(self, cases: list[WorstCaseResult], max_count: int) -> list[str]:
        """Return the classes with the lowest robustness in any of ``cases``, in the data's order."""
        rows = [self.count_by_class(case) for case in cases]
        weakest = sorted(rows[0], key=lambda name: min(row[name].robustness for row in rows))[:max_count]
        return [name for name in rows[0] if name in weakest]


@dataclass(frozen=True, eq=False)
class RobustnessCurve:
    """Robustness against scale (a multiple of the budget), from the examples whose smallest perturbation is known.

    That sample is balanced across the classes, so every class is weighted by its fraction of the test set. From scale 1
    upwards, neither the attacked nor the proved curve exceeds the whole test set's value at the budget.
    """

    case: WorstCaseResult
    weights: FloatArray
    failure_scales: FloatArray
    """Infinite where no successful perturbation was found."""
    proved_scales: FloatArray | None
    max_scale: float
    """The largest scale that the search is known to have tried. Nothing is claimed beyond it."""

    @classmethod
    def from_case(cls, case: WorstCaseResult) -> Self | None:
        """Return None if no counted example of ``case`` was sampled."""
        curve = case.cell.curve
        if curve is None or not (mask := case.counted_mask[list(curve.examples)]).any():
            return None
        example_indices = np.array(curve.examples)
        scales = np.array([np.inf if scale is None else scale for scale in curve.broken_at])
        scales = np.where(case.failure_mask[example_indices], np.minimum(scales, 1), scales)
        labels = case.labels[example_indices[mask]]
        weights = np.bincount(case.labels[case.counted_mask])[labels] / np.bincount(labels)[labels]
        proved_scales = np.array(curve.proved_to)[mask] if curve.proved_to and any(curve.proved_to) else None
        max_scale = float(scales[np.isfinite(scales)].max(initial=1))
        return cls(case, weights / weights.sum(), scales[mask], proved_scales, max_scale)

    def compute_attacked(self, scales: FloatArray) -> FloatArray:
        robustness: FloatArray = (self.failure_scales > scales[:, None]) @ self.weights
        return np.minimum(robustness, np.where(scales >= 1, self.case.total.robustness, 1))

    def compute_proved(self, scales: FloatArray) -> FloatArray | None:
        proof = self.case.cell.proof
        if self.proved_scales is None or proof is None or proof.method is None:
            return None
        at_budget = self.case.build_mask(proof.examples).sum() / self.case.total.count
        proved: FloatArray = (self.proved_scales >= scales[:, None]) @ self.weights
        return np.minimum(proved, np.minimum(self.compute_attacked(scales), np.where(scales >= 1, at_budget, 1)))

    @property
    def median_scale(self) -> float:
        """The smallest scale at which half of the sample fails. It may be 0 or infinite."""
        return float(np.sort(self.failure_scales)[(len(self.failure_scales) - 1) // 2])

    @property
    def step_scales(self) -> FloatArray:
        """The scales at which either curve decreases."""
        scales = np.concatenate([self.failure_scales, () if self.proved_scales is None else self.proved_scales])
        return np.asarray(scales[np.isfinite(scales) & (scales > 0)])
