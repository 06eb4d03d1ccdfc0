"""The cells of one row, from its evidence files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from shaketable.core.examples import Dataset
from shaketable.harness.aggregation.predicted_values import summarize_predictions
from shaketable.harness.aggregation.row_outcomes import RowOutcomes
from shaketable.harness.runner.searches import SEARCH_ERROR, Search, build_curve
from shaketable.harness.storage.evidence import EvidenceEntry, EvidenceFiles, SearchRecord
from shaketable.harness.storage.task_results import Failure
from shaketable.records.alarm_outcomes import convert_proof
from shaketable.records.bounds import compute_bounds
from shaketable.records.messages import Message
from shaketable.records.outcome import Outcome, Proof
from shaketable.records.results import AlarmResult, AlarmRule, Cell, Proved, TestedModel, WhiteBoxResult
from shaketable.records.terms import WORST_CASE, GoalName


class RowEvidence(RowOutcomes):
    """One row for one seed. It has one entry, or under a training-time threat one for each poisoning attack."""

    def __init__(
        self, entries: Sequence[EvidenceEntry], files: EvidenceFiles, data: Dataset, alarm_rule: AlarmRule | None = None
    ) -> None:
        self.entry, self.files = (first := entries[0]), files
        clean = files.read_outcome(first, name) if isinstance(name := first.clean_file, str) else name
        proofs = files.read_proofs(first, proof) if isinstance(proof := first.proof_file, str) else proof
        self.outcomes = {search: self._read_search(entry, search) for entry in entries for search in entry.searches}
        searches = {Search(record.attack, record.goal, record.role): result for record, result in self.outcomes.items()}
        self.white_box_searches = {
            Search(record.attack, record.goal, record.role): self._read_search(first, record)
            for record in first.white_box_searches
        }
        super().__init__(data, clean, searches, proofs, tuple(entry.poison or "auto" for entry in entries), alarm_rule)

    @property
    def is_skipped(self) -> bool:
        """Whether no attack applies, as when the row's model cannot be built."""
        return all(isinstance(item, Failure) and item.status == "not-applicable" for item in self.columns.values())

    def build_cells(self) -> Iterator[Cell]:
        for (attack, goal), outcome in self.columns.items():
            yield self._build_cell(attack, goal, outcome)
        for goal in dict.fromkeys(goal for _, goal in self.columns):
            primary = self.columns[self.primary_attacks[0], goal]
            worst = primary if isinstance(primary, Failure) else self.get_worst_case(goal)
            cell = self._build_cell(WORST_CASE, goal, worst)
            yield (
                self._add_proof_and_curve(cell, worst) if cell.status == "done" and isinstance(worst, Outcome) else cell
            )

    def describe_model(self, is_user_model: bool) -> TestedModel | None:
        if (model := self.entry.tested_model) is None or isinstance(self.clean, Failure):
            return None
        clean_result = self.files.read_clean_result(self.entry)
        tolerance = self.files.read_tolerance(self.entry)
        return TestedModel(
            **dict(self.entry.row),
            seed=self.entry.seed,
            is_user_model=is_user_model,
            classes=model.classes or self.data.classes,
            labels=self.clean.labels.tolist(),
            predictions=self.clean.answers.tolist(),
            rejected=self.files.read_rejected_examples(self.entry),
            false_alarm_rate=clean_result.false_alarm_rate,
            file=model.file,
            sha256=model.sha256,
            notes=(Message("model-not-saved", reason=model.unsaved_reason),) if model.unsaved_reason else (),
            training_seconds=model.seconds,
            inference_seconds=clean_result.inference_seconds,
            predicted_values=None if tolerance is None else summarize_predictions(self, tolerance),
            noise_sensitivity=self.files.read_noise_sensitivity(self.entry),
        )

    def _read_search(self, entry: EvidenceEntry, search: SearchRecord) -> Outcome | Failure:
        if isinstance(search.file, Failure):
            return search.file
        return self.files.read_outcome(entry, search.file, is_bounded=search.role != "curve")

    def _summarize_white_box(self, goal: GoalName) -> WhiteBoxResult | None:
        if (worst := self.compute_white_box_case(self.white_box_searches, goal)) is None:
            return None
        if isinstance(worst, Failure):
            return WhiteBoxResult(robustness=None, doubts=(worst.reason,))
        worst = self.apply_alarm_rule(worst)
        return WhiteBoxResult(robustness=worst.robustness, failed_indices=_list_failures(worst), doubts=worst.doubts)

    def _summarize_alarm(self, worst: Outcome, proof: Proof) -> AlarmResult:
        assert isinstance(self.clean, Outcome)
        clean = self.apply_alarm_rule(replace(self.clean, goal=worst.goal, applies=worst.applies))
        return AlarmResult(
            failed_windows=_list_failures(worst),
            clean_failed_indices=_list_failures(clean),
            delays=self.apply_alarm_rule(worst, proof).delays,
        )

    def _add_proof_and_curve(self, cell: Cell, worst: Outcome) -> Cell:
        assert isinstance(self.clean, Outcome)
        proof, curve, sizes = self.get_proof(worst), None, self.compute_breaking_sizes(worst.goal)
        if sequences := self.sequences:
            cell = cell.copy_with(alarm=self._summarize_alarm(worst, proof))
            proof, sizes = convert_proof(sequences, proof), sequences.compute_failure_thresholds(sizes)
        for search, outcome in self.outcomes.items():
            is_finished = isinstance(outcome, Outcome) and SEARCH_ERROR not in outcome.diagnostics
            if (search.role, search.goal) == ("curve", worst.goal) and is_finished:
                indices = self.files.read_curve_examples(self.entry, search)
                curve = build_curve(sequences.select_sequences(indices) if sequences else indices, sizes, proof)
        if worst.fault_parameters is not None:  # the sweep finds the mildest failing fault of every example
            curve = build_curve(np.flatnonzero(self.apply_alarm_rule(worst).applies), sizes, None)
        proved_indices = tuple(np.flatnonzero(proof.proved).tolist())
        return cell.copy_with(
            proved=proof.share,
            proof=Proved(method=proof.method, reason=proof.reason, error=proof.error, examples=proved_indices),
            predictions=tuple(np.where(worst.robust, self.clean.answers, worst.answers).tolist()),
            curve=curve,
            white_box=self._summarize_white_box(worst.goal),
        )

    def _build_cell(self, attack: str, goal: GoalName, outcome: Outcome | Failure) -> Cell:
        cell = Cell(
            **dict(self.entry.row),
            attack=attack,
            goal=goal,
            seed=self.entry.seed,
            status="done",
            alarm_rule=self.alarm_rule,
        )
        if isinstance(outcome, Failure):
            return cell.copy_with(status=outcome.status, reason=outcome.reason)
        if error := outcome.diagnostics.get(SEARCH_ERROR):
            return cell.copy_with(status="error", reason=error)
        if not outcome.examples:
            code = "no-healthy-test-examples" if goal == "false-alarm" else "no-damaged-test-examples"
            return cell.copy_with(status="not-applicable", reason=Message(code))
        outcome = self.apply_alarm_rule(outcome)
        evidence = outcome.build_evidence(())
        new_recording_bounds = compute_bounds(evidence.robust, evidence.groups, population="new-recordings")
        return cell.copy_with(
            examples=outcome.examples,
            clean_accuracy=outcome.clean_accuracy,
            robustness=outcome.robustness,
            interval=outcome.interval,
            interval_new_recordings=None if outcome.groups is None else new_recording_bounds,
            success_rate=None if math.isnan(outcome.success_rate) else outcome.success_rate,
            failed_indices=_list_failures(outcome),
            non_finite=int(outcome.non_finite[outcome.applies].sum()),
            doubts=tuple(outcome.diagnostics.values()),
            notes=outcome.notes,
            queries=int(outcome.queries.sum()),
            seconds=outcome.seconds,
        )


def _list_failures(outcome: Outcome) -> tuple[int, ...]:
    return tuple(np.flatnonzero(outcome.applies & ~outcome.robust).tolist())
