"""What a model's results on a sample imply: its expected verdicts, the largest budget that passes, and any harm."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shaketable.core.examples import Dataset
from shaketable.harness.config.audit_file import RequireSection, ThreatSection
from shaketable.records.evidence import Evidence
from shaketable.records.goals import compute_target_mask
from shaketable.records.messages import Message
from shaketable.records.results import Cell, RequirementResult, Results
from shaketable.records.terms import WORST_CASE, GoalName
from shaketable.records.verdicts import decide_verdict

MAX_ACCURACY_LOSS, MAX_GOAL_ACCURACY_LOSS = 0.03, 0.05
"""The largest accepted loss of clean accuracy: on all examples, and on the healthy or the damaged ones alone."""
MAX_ROBUSTNESS_LOSS = 0.1
"""The largest accepted loss of robustness, for a goal and threat that no passing requirement covers."""
MIN_SCALE, BISECTION_STEP_COUNT = 1e-4, 12


@dataclass(frozen=True, eq=False)
class Assessment:
    """The results of one model on a sample, projected onto a test set with the size and recordings of ``data.test``.

    A fraction that is just above the requirement does not pass, so candidates are compared by the verdict's own rule.
    The projection reads the test labels and groups, and no test signal.
    """

    results: Results
    requirements: list[tuple[RequireSection, ThreatSection]]
    data: Dataset

    @cached_property
    def cells(self) -> dict[tuple[str, str], Cell]:
        """The worst case by threat name and goal."""
        return {(cell.threat, cell.goal): cell for cell in self.results.cells if cell.attack == WORST_CASE}

    @cached_property
    def verdicts(self) -> list[RequirementResult]:
        return [self.project_verdict(section, threat) for section, threat in self.requirements]

    @property
    def is_pass(self) -> bool:
        return all(result.verdict == "pass" for result in self.verdicts)

    @property
    def is_proved(self) -> bool:
        return self.is_pass and all(result.rests_on == "proved" for result in self.verdicts)

    @property
    def clean_accuracy(self) -> float:
        return self.cells[self.requirements[0][1].name, "any"].clean_accuracy or 0.0

    @property
    def robustness(self) -> float:
        return min(result.robustness or 0.0 for result in self.verdicts)

    @property
    def proved(self) -> float:
        return min(result.proved or 0.0 for result in self.verdicts)

    @property
    def margin(self) -> float:
        """The smallest difference between a requirement's fraction, proved if it must be, and its required value."""
        return min(fraction - required for fraction, required in self._list_fractions())

    @property
    def is_distant(self) -> bool:
        """Whether a requirement's fraction, proved if it must be, is below half of its required value."""
        return any(fraction < required / 2 for fraction, required in self._list_fractions())

    def _list_fractions(self) -> list[tuple[float, float]]:
        """Return each requirement's fraction, proved if it must be, and its required value."""
        return [
            ((result.proved if required.evidence == "proved" else result.robustness) or 0.0, required.robustness)
            for result in self.verdicts
            for required in [result.requirement]
        ]

    @property
    def error(self) -> Message | None:
        return next((cell.reason for cell in self.results.cells if cell.status == "error"), None)

    def find_accuracy_loss(self, original_accuracies: Mapping[GoalName, float]) -> Message | None:
        """Return how the clean accuracy is clearly lower than the original's, on the examples of a goal, or None."""
        for cell in self.cells.values():
            before, after = original_accuracies.get(cell.goal, 0), cell.clean_accuracy or 0
            if before - after > (MAX_ACCURACY_LOSS if cell.goal == "any" else MAX_GOAL_ACCURACY_LOSS):
                return Message(f"harden-accuracy-loss-{cell.goal}", before=before, after=after)
        return None

    def find_robustness_loss(self, get_original: Callable[[], "Assessment"]) -> Message | None:
        """Return the goal that is clearly easier to achieve than on the original, which is attacked only if needed."""
        pairs = zip(self.requirements, self.verdicts, strict=True)
        passing = {
            (threat.name, section.goal)
            for (section, threat), result in pairs
            if result.verdict == "pass" and not section.classes
        }
        for (threat_name, goal), cell in self.cells.items():
            if (after := cell.robustness) is None or after >= 1 - MAX_ROBUSTNESS_LOSS or (threat_name, goal) in passing:
                continue
            if (before := get_original().cells[threat_name, goal].robustness or 0) - after > MAX_ROBUSTNESS_LOSS:
                return Message("harden-goal-loss", goal=goal, threat=threat_name, before=before, after=after)
        return None

    def project_verdict(
        self, section: RequireSection, threat: ThreatSection, scale: float | None = None
    ) -> RequirementResult:
        """Return the expected verdict at the budget, or from the curve at ``scale`` times the budget."""
        cell, sample_labels = self.cells[threat.name, section.goal], np.array(self.results.data.labels)
        all_indices, has_proof = np.arange(len(sample_labels)), bool(cell.proof and cell.proof.method)
        robust = ~np.isin(all_indices, cell.failed_indices) & (cell.status == "done")
        proved = np.isin(all_indices, cell.proof.examples if cell.proof else ())
        if scale is not None and (curve := cell.curve):
            indices = list(curve.examples)
            robust[indices] = np.array([math.inf if size is None else size for size in curve.broken_at]) > scale
            proved[indices] = np.array(curve.proved_to or 0) >= scale

        # Each test example takes the outcome at the same relative position in its class, which preserves failure runs.
        test, labels = self.data.test, self.data.test.y.numpy()
        is_applicable = compute_target_mask(section.goal, len(self.data.classes), self.data.healthy).any(1)
        mask, sources = is_applicable[labels] & np.isin(labels, sample_labels), np.zeros(len(labels), np.int64)
        for label in np.unique(labels[mask]):
            members, count = np.flatnonzero(sample_labels == label), int((labels == label).sum())
            sources[labels == label] = members[np.arange(count) * len(members) // count]
        evidence = Evidence(
            robust[sources[mask]],
            labels[mask],
            None if test.groups is None else test.groups.numpy()[mask],
            self.data.classes,
            cell.doubts,
            proved=(proved & robust)[sources[mask]] if has_proof else None,
            proof_error=cell.proof.error if cell.proof else 0.0,
        )
        return decide_verdict(evidence, section.requirement)

    def find_largest_scale(self, section: RequireSection, threat: ThreatSection) -> float:
        """Return the largest multiple of the budget, up to 1, at which the requirement passes, or 0. Needs curves."""
        lower, upper = MIN_SCALE, 1.0
        if self.project_verdict(section, threat, upper).verdict == "pass":
            return upper
        if self.project_verdict(section, threat, lower).verdict != "pass":
            return 0.0
        for _ in range(BISECTION_STEP_COUNT):
            middle = math.sqrt(lower * upper)
            is_pass = self.project_verdict(section, threat, middle).verdict == "pass"
            lower, upper = (middle, upper) if is_pass else (lower, middle)
        return lower

    def describe_largest_budget(self, section: RequireSection, threat: ThreatSection) -> Message | None:
        """Return the largest budget that passes on the test data, rounded down.

        None if it is the whole budget, or if there is no curve because the model has no gradients.
        """
        if self.cells[threat.name, section.goal].curve is None:
            return None
        scope = {"required": section.robustness, "goal": section.goal, "threat": threat.name}
        if (scale := self.find_largest_scale(section, threat)) in (0, 1):
            return None if scale else Message("harden-no-budget", **scope)
        if threat.snr_db is not None:
            budget = f"snr_db = {math.ceil(10 * (threat.snr_db - 20 * math.log10(scale))) / 10:g}"
        else:
            key, eps = ("l2", threat.l2) if threat.linf is None else ("linf", threat.linf)
            values = ", ".join(f"{0.995 * scale * value:.3g}" for value in np.ravel(np.array(eps)))
            budget = f"{key} = [{values}]" if isinstance(eps, list) else f"{key} = {values}"
        basis = "proof" if self.project_verdict(section, threat, scale).rests_on == "proved" else "white-box attacks"
        count = len(self.results.data.labels)
        return Message("harden-largest-budget", **scope, budget=budget, scale=scale, basis=basis, count=count)
