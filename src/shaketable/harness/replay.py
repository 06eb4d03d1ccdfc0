"""Reads evidence without trusting it: every stored signal is measured and evaluated again, and every proof repeated."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shaketable.core.examples import Dataset
from shaketable.core.seeding import seed_generators
from shaketable.errors import InputError
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.config.threats import resolve_threat
from shaketable.harness.runner.attack_runner import AttackRunner, AttackSurface, Batch
from shaketable.harness.runner.fault_sweep import evaluate_fault_parameters
from shaketable.harness.runner.noise_sensitivity import is_same_sensitivity, measure_noise_sensitivity
from shaketable.harness.runner.searches import merge_curve_examples
from shaketable.harness.runner.success_evaluator import RANDOM_NOTE
from shaketable.harness.storage.archive import read_outcome, read_result, read_signals
from shaketable.harness.storage.evidence import CleanInputs, EvidenceEntry, EvidenceFiles, SearchRecord
from shaketable.harness.storage.migration import LEGACY_PROOF_ERROR
from shaketable.harness.storage.task_results import ProofResult, catch_failure
from shaketable.models.serialization.files import deserialize_model
from shaketable.records.outcome import BoolArray, IntArray, Outcome, Proof
from shaketable.records.results import NoiseSensitivity
from shaketable.records.terms import GoalName
from shaketable.threats import Ball, SensorFault, Threat

BUDGET_TOLERANCES = {"sensor": 1e-6, "features": 1e-3}
"""The fraction of a budget that rounding may add. Features are computed again, and may round differently."""
VALUE_TOLERANCE = 1e-3
"""The fraction of a regression model's tolerance by which rounding may change its prediction."""


class ReplayContext(NamedTuple):
    runner: AttackRunner
    threat: Threat
    data: Dataset
    """At the attack surface."""


@dataclass(eq=False)
class Replay(EvidenceFiles):
    """Where the model of an entry cannot be loaded, the stored values are returned and a difference is recorded."""

    file: AuditFile
    data: Dataset
    trusted_packages: Iterable[str] = ()
    rebuilt_models: dict[EvidenceEntry, nn.Module] = field(default_factory=dict)
    """The models that have no file."""
    differences: list[str] = field(default_factory=list)
    signal_count: int = 0
    has_missing_model: bool = False

    def __post_init__(self) -> None:
        self._get_context = lru_cache(1)(self._try_create_context)

    def read_outcome(self, entry: EvidenceEntry, name: str, is_bounded: bool = True) -> Outcome:
        stored = super().read_outcome(entry, name)
        if (context := self._get_context(entry)) is None:
            return stored
        runner, tolerance = context.runner, BUDGET_TOLERANCES[self.file.get_threat(entry).at]
        with seed_generators(0):
            if isinstance(context.threat, SensorFault):
                replayed, has_signal = self._replay_fault(runner, context.threat, name, stored)
            else:
                max_budget_ratio = 1 + tolerance if is_bounded else torch.inf
                replayed, has_signal = self._replay_signals(context, name, stored, max_budget_ratio)
        self.signal_count += int(has_signal.sum())
        has_same_size = np.isclose(stored.sizes, replayed.sizes, 0, tolerance)
        self._report_examples(name, "have another size than stated", has_signal & ~has_same_size)
        goals = list(replayed.is_attack_successful)
        if RANDOM_NOTE in replayed.notes or runner.monitor.warning:
            # The audit's calls cannot be repeated, so the stored outcome holds, except where every clean draw fails.
            is_stable = not runner.monitor.warning
            always_fails = {goal: runner.evaluator.clean_success_masks[goal].numpy() & is_stable for goal in goals}
            replayed = replace(
                replayed,
                is_attack_successful={goal: stored.is_attack_successful[goal] | always_fails[goal] for goal in goals},
                correct=stored.correct & ~always_fails["any"],
                answers=stored.answers,
                non_finite=stored.non_finite,
            )
        elif replayed.predicted_values is not None and runner.model.tolerance is not None:
            assert stored.predicted_values is not None
            allowance = VALUE_TOLERANCE * runner.model.tolerance
            is_same = np.isclose(stored.predicted_values, replayed.predicted_values, 1e-5, allowance, equal_nan=True)
            self._report_examples(name, "have another prediction than stated", ~is_same)
        else:
            clean_successes = runner.evaluator.clean.is_attack_successful
            new_successes = [replayed.is_attack_successful[goal] & ~clean_successes[goal].numpy() for goal in goals]
            self._report_examples(name, "do not fool the model", has_signal & ~np.any(new_successes, axis=0))
        stored_fields = {key: getattr(stored, key) for key in ("sizes", "queries", "notes", "waveform", "seconds")}
        stored_fields["predicted_values"] = stored.predicted_values
        return replace(replayed, **stored_fields, diagnostics={**replayed.diagnostics, **stored.diagnostics})

    def read_proofs(self, entry: EvidenceEntry, name: str) -> dict[GoalName, Proof]:
        stored = super().read_proofs(entry, name)
        if (context := self._get_context(entry)) is None:
            return stored
        auto_searches = [search for search in entry.searches if (search.attack, search.role) == ("auto", "column")]
        success_masks = {search.goal: ~read_outcome(self.get_path(search.file)).robust for search in auto_searches}
        rule = self.file.get_alarm_rule(entry)
        radius_goals = read_result(self.get_path(name), ProofResult).radius_goals
        radius_goals = tuple(success_masks) if radius_goals is None else radius_goals
        curve_indices = merge_curve_examples(self.data, context.runner, radius_goals, self.file.matrix.curve, rule)
        is_legacy = any(proof.error == LEGACY_PROOF_ERROR for proof in stored.values())
        options = success_masks, curve_indices, self.file.requires_proof(entry), is_legacy, radius_goals, stored
        proofs = context.runner.run_proofs(context.threat, list(success_masks), *options)
        for goal, proof in proofs.items():
            scale = stored[goal].scale
            is_overstated = (scale > 1.05 * proof.scale) | (scale >= 1) & (proof.scale < 1)
            self._report_examples(name, f"cannot be proved again for the goal {goal}", is_overstated & proof.applies)
            # Evidence from before the Lipschitz proof claims less than can be proved now, and keeps its own method.
            is_superseded = proof.method == "lipschitz" and stored[goal].method in (None, "bounds")
            method = stored[goal].method if is_superseded else proof.method
            error = stored[goal].error if is_legacy else proof.error
            proofs[goal] = replace(proof, scale=scale, method=method, error=error)
            if proof.lower is not None and proof.upper is not None:
                lower, upper = stored[goal].lower, stored[goal].upper
                if lower is None or upper is None:
                    raise InputError(f"{name} lacks the proved range.")
                allowance = 0.05 * np.nan_to_num(upper - lower, posinf=0)
                is_proved = (lower <= proof.lower + allowance) & (upper >= proof.upper - allowance)
                self._report_examples(name, "cannot be proved again to stay within their range", ~is_proved)
                proofs[goal] = replace(proofs[goal], lower=lower, upper=upper)
        return proofs

    def read_tolerance(self, entry: EvidenceEntry) -> float | None:
        context = self._get_context(entry)
        return super().read_tolerance(entry) if context is None else context.runner.model.tolerance

    def read_curve_examples(self, entry: EvidenceEntry, search: SearchRecord) -> IntArray:
        if (context := self._get_context(entry)) is None:
            return super().read_curve_examples(entry, search)
        rule = self.file.get_alarm_rule(entry)
        return merge_curve_examples(self.data, context.runner, [search.goal], self.file.matrix.curve, rule)

    def read_rejected_examples(self, entry: EvidenceEntry) -> tuple[int, ...] | None:
        if (context := self._get_context(entry)) is None or (evaluator := context.runner.evaluator).is_random:
            return super().read_rejected_examples(entry)
        return tuple(np.flatnonzero(evaluator.is_rejected).tolist()) if evaluator.has_detector else None

    def read_noise_sensitivity(self, entry: EvidenceEntry) -> NoiseSensitivity | None:
        stored = super().read_noise_sensitivity(entry)
        if stored and (context := self._get_context(entry)) and not context.runner.evaluator.is_random:
            replayed = catch_failure(measure_noise_sensitivity, context.runner, context.threat)
            if not is_same_sensitivity(stored, replayed):
                self.differences.append(f"{entry.clean_file}: noise changes the predictions at another level.")
        return stored

    def read_features(self, entry: EvidenceEntry) -> CleanInputs:
        if (context := self._get_context(entry)) is None:
            return super().read_features(entry)
        return CleanInputs(context.data.test.x.numpy(), context.data.rate, context.data.frequencies is not None)

    def _replay_signals(
        self, context: ReplayContext, name: str, stored: Outcome, max_budget_ratio: float
    ) -> tuple[Outcome, BoolArray]:
        """Return the outcome of the stored signals, and the mask of the examples that have one."""
        runner = context.runner
        ball, has_signal = context.threat.around(runner.test.x), np.zeros(len(runner.test), bool)
        is_outside = has_signal.copy()

        def read_batches() -> Iterator[Batch]:
            for stored_indices, batch in read_signals(self.get_path(name)):
                indices, has_signal[stored_indices] = torch.from_numpy(stored_indices), True
                signals = torch.from_numpy(batch).to(ball.x).reshape(ball.x[indices].shape)
                is_outside[stored_indices[~_is_within_threat(ball[indices], signals, max_budget_ratio)]] = True
                yield indices, signals

        replayed = runner.evaluate_signals(read_batches(), ball, stored.attack, stored.goal, lambda *_: None)
        self._report_examples(name, "are outside the threat", is_outside)
        return replayed, has_signal

    def _replay_fault(
        self, runner: AttackRunner, fault: SensorFault, name: str, stored: Outcome
    ) -> tuple[Outcome, BoolArray]:
        """Like ``_replay_signals``, for signals that are built again from the stored parameters."""
        if stored.fault_parameters is None:  # the clean outcome
            return runner.evaluate_clean(lambda *_: None), np.zeros(len(runner.test), bool)
        parameters = torch.from_numpy(stored.fault_parameters).double()
        is_allowed = fault.contains_parameters(runner.test.x, parameters)
        self._report_examples(name, "are outside the threat", ~is_allowed.numpy())
        parameters = parameters.where(is_allowed[:, None], 0)
        replayed = evaluate_fault_parameters(runner, fault, stored.goal, parameters, lambda *_: None)
        return replayed, replayed.sizes > 0

    def _try_create_context(self, entry: EvidenceEntry) -> ReplayContext | None:
        if isinstance(context := catch_failure(self._create_context, entry), ReplayContext):
            return context
        self.has_missing_model = True
        self.differences.append(f"{entry.model} + {entry.defense} cannot be replayed. {context.reason}")
        return None

    def _create_context(self, entry: EvidenceEntry) -> ReplayContext:
        record, section = entry.tested_model, self.file.get_threat(entry)
        assert record is not None
        if record.file is not None:
            model = deserialize_model(self.get_path(record.file).read_bytes(), self.trusted_packages)
        elif entry in self.rebuilt_models:
            model = self.rebuilt_models[entry]
        else:
            raise InputError("It could not be saved, so it must be built again.")
        surface = AttackSurface.from_model(model, record.classes, self.data, section.at)
        median_budget = self.read_clean_result(entry).median_budget if section.against == "median" else None
        runner = surface.create_runner(entry.seed)
        return ReplayContext(runner, resolve_threat(surface.data, section, median_budget), surface.data)

    def _report_examples(self, name: str, problem: str, mask: BoolArray) -> None:
        if mask.any():
            self.differences.append(f"{name}: {mask.sum()} example(s) {problem}, first number {mask.argmax()}.")


def _is_within_threat(ball: Ball, signals: Tensor, max_budget_ratio: float) -> BoolArray:
    """Return whether each signal is within ``max_budget_ratio``, the band and the attacked channels."""
    exact = replace(ball, x=ball.x.double(), radius=ball.radius.double())
    delta = signals - exact.x
    budget_ratio = exact.compute_budget_ratio(delta)
    leakage = (delta - exact.scaled(1e3 * budget_ratio.nan_to_num(1, 1)).project(delta)).flatten(1).norm(dim=1)
    rounding_error = torch.finfo(signals.dtype).eps * exact.x.flatten(1).norm(dim=1)
    is_confined = leakage <= 1e-3 * delta.flatten(1).norm(dim=1) + rounding_error
    return np.asarray(is_confined & (budget_ratio <= max_budget_ratio))
