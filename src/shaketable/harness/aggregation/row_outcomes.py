"""The worst cases and verdicts of one row, from its outcomes. Shared by ``audit``, ``verify`` and ``assert_robust``."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shaketable.core.examples import Dataset
from shaketable.core.goal import Goal
from shaketable.harness.config.alarm_rules import build_sequences
from shaketable.harness.runner.searches import (
    SEARCH_ERROR,
    Search,
    compute_minimum_budgets,
    get_search_error,
    merge_retry,
    restrict_to_budget,
)
from shaketable.harness.storage.evidence import RETRY_ROLE
from shaketable.harness.storage.task_results import Failure
from shaketable.records.alarm_outcomes import convert_outcome, convert_proof
from shaketable.records.messages import Message
from shaketable.records.outcome import Outcome, Proof, compute_worst_case
from shaketable.records.results import AlarmRule, Requirement, RequirementResult
from shaketable.records.terms import GoalName
from shaketable.records.verdicts import decide_verdict

PROOF_RADIUS_TOLERANCE = 1e-4
"""The fraction by which rounding may put a proved radius above the size of a successful perturbation."""


class RowOutcomes:
    """The outcomes of one model under one threat, for one seed.

    Args:
        proofs: None under a training-time threat.
        primary_attacks: The attacks whose diagnostics the worst case carries: ``auto``, or each poisoning attack.
            Without the first, the row is untested.
        alarm_rule: Verdicts then count sequences. Outcomes stay per window until ``apply_alarm_rule``.
    """

    def __init__(
        self,
        data: Dataset,
        clean: Outcome | Failure,
        searches: Mapping[Search, Outcome | Failure],
        proofs: Mapping[GoalName, Proof] | Failure | None,
        primary_attacks: tuple[str, ...] = ("auto",),
        alarm_rule: AlarmRule | None = None,
    ) -> None:
        self.alarm_rule, self.sequences = alarm_rule, build_sequences(alarm_rule, data.test, data.healthy)
        self.data, self.clean, self.searches, self.proofs = data, clean, searches, proofs
        self.primary_attacks = primary_attacks
        self.columns = {(attack, goal): result for (attack, goal, role), result in searches.items() if role == "column"}
        errors = (get_search_error(search, result) for search, result in searches.items())
        self.search_errors = tuple(dict.fromkeys(filter(None, errors)))
        first_round = self._list_in_budget_outcomes()
        for (attack, goal, role), retry in searches.items():
            if role == RETRY_ROLE and isinstance(first := self.columns[attack, goal], Outcome):
                second = retry if isinstance(retry, Outcome) else first
                self.columns[attack, goal] = merge_retry(first, second, first_round)
        self.get_worst_case = cache(self._compute_worst_case)

    def decide_requirement(self, requirement: Requirement) -> RequirementResult:
        """After a failed search the verdict is ``fail`` or ``inconclusive``, whatever is proved."""
        worst = self.get_worst_case(requirement.goal)
        if isinstance(worst, Failure):
            reason = Message("row-skipped" if worst.status == "not-applicable" else "row-error", reason=worst.reason)
            return RequirementResult(
                verdict="inconclusive", reasons=(reason,), requirement=requirement, alarm_rule=self.alarm_rule
            )
        proof = self.get_proof(worst)
        if self.search_errors:
            proof = replace(proof, method=None, reason=Message("proof-void-after-search-error"))
        # Use the data's labels, which a model that only separates healthy from damaged has merged.
        worst = self.apply_alarm_rule(replace(worst, labels=self.data.test.y.cpu().numpy()))
        proof = convert_proof(self.sequences, proof) if self.sequences else proof
        return decide_verdict(worst.build_evidence(self.data.classes, proof), requirement)

    def apply_alarm_rule(self, outcome: Outcome, proof: Proof | None = None) -> Outcome:
        """Return the outcome of the sequences, or ``outcome`` itself without a rule. ``proof`` bounds the delays."""
        if self.sequences is None:
            return outcome
        assert isinstance(self.clean, Outcome)
        is_void = self.search_errors or "unstable" in outcome.diagnostics
        is_clean_failure = self.clean.is_attack_successful[outcome.goal]
        return convert_outcome(self.sequences, outcome, is_clean_failure, None if is_void else proof)

    def compute_white_box_case(
        self, searches: Mapping[Search, Outcome | Failure], goal: GoalName
    ) -> Outcome | Failure | None:
        """Return the worst case of this row's searches and of ``searches``, which had gradients at the same budget.

        The row is not modified. The result is None if the model has no gradients, or the row has no worst case.
        """
        if not searches or isinstance(black_box := self.get_worst_case(goal), Failure):
            return None
        white_box = RowOutcomes(self.data, self.clean, searches, None).get_worst_case(goal)
        if isinstance(white_box, Failure):
            return white_box if white_box.status == "error" else None
        return None if "less-access" in white_box.diagnostics else compute_worst_case([white_box, black_box], white_box)

    def get_proof(self, worst: Outcome) -> Proof:
        """Return the proof for the goal of ``worst``. A statistical proof can be wrong, so attacks cap its radii."""
        goal = worst.goal
        if isinstance(self.proofs, Mapping):
            sizes = self.compute_breaking_sizes(goal)
            max_scale = np.where(worst.robust, sizes, np.minimum(sizes, 1) * (1 - 1e-9))
            return replace(self.proofs[goal], scale=np.minimum(self.proofs[goal].scale, max_scale))
        cause = Message("threat-at-training-time") if self.proofs is None else self.proofs.reason
        zeros, reason = np.zeros(len(self.data.test)), Message("proof-not-run", cause=cause)
        return Proof(goal=goal, applies=zeros > 0, scale=zeros, method=None, reason=reason)

    def compute_breaking_sizes(self, goal: GoalName) -> NDArray[np.float64]:
        """Return each example's smallest successful perturbation as a multiple of the budget, or infinity."""
        assert isinstance(self.clean, Outcome)
        outcomes = [result for result in self.searches.values() if isinstance(result, Outcome)]
        return compute_minimum_budgets(goal, self.clean, outcomes)

    def stack_predicted_values(self) -> NDArray[np.float64]:
        """Return a regression model's predictions within the budget, shaped (searches, examples)."""
        assert isinstance(self.clean, Outcome)
        assert self.clean.predicted_values is not None
        values = [self.clean.predicted_values]
        for search, result in self.searches.items():
            if isinstance(result, Outcome) and result.predicted_values is not None:
                values.append(
                    np.where((result.sizes <= 1) | (search.role != "curve"), result.predicted_values, values[0])
                )
        return np.stack(values)

    def _list_in_budget_outcomes(self) -> list[Outcome]:
        outcomes = [result for result in self.columns.values() if isinstance(result, Outcome)]
        if isinstance(self.clean, Outcome):
            outcomes.append(self.clean)
            for search, result in self.searches.items():
                if search.role == "curve" and isinstance(result, Outcome):
                    outcomes.append(restrict_to_budget(result, self.clean))
        return outcomes

    def _compute_worst_case(self, goal: GoalName) -> Outcome | Failure:
        """Every in-budget success counts, also if the primary attack raised. A refuted proof is an error."""
        primaries = [self.columns[attack, goal] for attack in self.primary_attacks]
        outcomes, base = self._list_in_budget_outcomes(), primaries[0]
        if isinstance(base, Failure):
            if base.status == "not-applicable" or all(outcome is self.clean for outcome in outcomes):
                return base
            applies = Goal(goal, len(self.data.classes), self.data.healthy).is_applicable(self.data.test.y)
            base = replace(outcomes[0], goal=goal, applies=applies.cpu().numpy(), clean_margins=None, diagnostics={})
        if (example_index := self._find_refuted_example(goal)) is not None:
            return Failure("error", Message("proof-refuted", example_index=example_index))

        finished = [result for result in primaries if isinstance(result, Outcome)]
        diagnostics: dict[str, Message] = {}
        for outcome in finished:
            for code, message in outcome.diagnostics.items():
                if code != SEARCH_ERROR and message not in diagnostics.values():
                    diagnostics[f"{code} in {outcome.attack}" if code in diagnostics else code] = message
        diagnostics |= {f"{SEARCH_ERROR}-{number}": error for number, error in enumerate(self.search_errors, 1)}
        notes = tuple(dict.fromkeys(note for outcome in finished for note in outcome.notes))
        return replace(compute_worst_case(outcomes, base), diagnostics=diagnostics, notes=notes)

    def _find_refuted_example(self, goal: GoalName) -> int | None:
        """Return the first example with a successful perturbation inside the radius of a deterministic proof."""
        if not isinstance(self.proofs, Mapping):
            return None
        if (proof := self.proofs[goal]).lower is not None and proof.upper is not None:
            values = self.stack_predicted_values()
            if (is_outside := ((values < proof.lower) | (values > proof.upper)).any(0)).any():
                return int(is_outside.argmax())
        if proof.method not in ("bounds", "lipschitz"):
            return None
        sizes = self.compute_breaking_sizes(goal)
        is_refuted = proof.proved & (sizes <= 1) | proof.applies & (proof.scale > sizes * (1 + PROOF_RADIUS_TOLERANCE))
        return int(is_refuted.argmax()) if is_refuted.any() else None
