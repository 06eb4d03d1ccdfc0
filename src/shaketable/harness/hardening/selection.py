"""Builds the candidates and selects one, on validation data alone."""

import math
import time
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from shaketable.core.examples import Dataset
from shaketable.core.seeding import derive_seed, seed_generators
from shaketable.defenses.context import Context
from shaketable.harness.audit import AuditRun
from shaketable.harness.config.class_matching import get_model_classes
from shaketable.harness.config.registry import DefenseSpec
from shaketable.harness.config.threats import resolve_threat
from shaketable.harness.hardening.assessment import Assessment
from shaketable.harness.hardening.plans import (
    DefendedModel,
    create_measurement_plan,
    list_requirements,
    sample_test_data,
)
from shaketable.harness.runner.attack_runner import AttackSurface
from shaketable.harness.storage.task_results import Failure, catch_failure
from shaketable.models.pipeline import Pipeline
from shaketable.records.messages import Message
from shaketable.records.results import HardeningCandidate
from shaketable.records.terms import GoalName
from shaketable.threats import Linf, Threat

LIPSCHITZ: dict[str, Any] = {"name": "lipschitz-distillation", "labels": "data"}
TRADES: dict[str, Any] = {"name": "trades"}
RETRAINING: tuple[dict[str, Any], ...] = {"name": "adversarial-training"}, TRADES
DETECTOR: dict[str, Any] = {"name": "generative-detector", "false_alarm_rate": 0.02}
"""The rate is below the accepted loss of clean accuracy."""
MAX_RETRY_COUNT, RETRY_FACTOR = 2, 0.25
"""If nothing passes, ``lipschitz`` is trained again for a smaller budget: the one that it met, or this multiple."""
MAX_CURVE_COUNT = 80
"""The validation examples on which the budgets of candidates that do not pass are compared."""


@dataclass(eq=False)
class Candidate:
    title: str
    rejection: Message | None = None
    """Why it cannot be selected."""
    defended: DefendedModel | None = None
    assessment: Assessment | None = None
    scale: float = 0.0
    """The largest multiple of the budget at which every requirement passes. It is measured only if none passes, and
    stays 0 if the candidate does not pass at the scale of an earlier one."""

    @property
    def rank(self) -> tuple[float, ...]:
        """Passing candidates are ordered by proof and then accuracy, and the others by how close they come."""
        result = self.assessment
        assert result is not None
        if result.is_pass:
            return 1, result.is_proved, result.clean_accuracy, result.margin
        return 0, self.scale, result.margin, result.proved, result.clean_accuracy


def assess_model(
    run: AuditRun, data: Dataset, defended: DefendedModel, has_curve: bool = False, scale: float | None = None
) -> Assessment:
    """Audit one model on ``data.test``. The last two parameters are those of ``create_measurement_plan``."""
    plan = create_measurement_plan(run.plan, data, defended, has_curve, scale)
    results, _ = run.collect_results(plan, run.run_jobs(plan))
    return Assessment(results, list_requirements(run.plan.file), run.plan.data)


@dataclass(eq=False)
class Selection:
    """The search for a defence of ``original``. The test part of ``data`` is a sample of the validation data."""

    run: AuditRun
    data: Dataset
    original: DefendedModel
    candidates: list[Candidate] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.baseline = Candidate("none", defended=self.original)

    @cached_property
    def original_accuracies(self) -> dict[GoalName, float]:
        """The clean accuracy on the examples of each goal that applies to some."""
        model, data = self.original.model, self.data.map_splits(lambda split: split.to(self.run.device))
        runner = AttackSurface.from_model(model, get_model_classes(model), data, "sensor").create_runner(0)
        masks = {goal: runner.get_goal(goal).is_applicable(runner.test.y) for goal in self.run.plan.goals}
        is_correct = runner.evaluator.is_correct.double()
        return {goal: float(is_correct[mask].mean()) for goal, mask in masks.items() if mask.any()}

    @cached_property
    def curve_data(self) -> Dataset:
        return sample_test_data(self.data, MAX_CURVE_COUNT)

    def assess_original(self) -> Assessment:
        if self.baseline.assessment is None:
            self._report_progress("Attacking the original on validation data")
            self.baseline.assessment = assess_model(self.run, self.data, self.original)
        return self.baseline.assessment

    def select_candidate(self) -> Candidate | None:
        """Try the candidates, the cheap and provable one first. Return the best, unless the original is as good."""
        for layer in (LIPSCHITZ, *RETRAINING):
            self._add_candidate(self.original, layer)
        self._add_candidate((self._get_best() or self.baseline).defended or self.original, DETECTOR)
        if not ((best := self._get_best()) and best.assessment and best.assessment.is_pass):
            self._report_progress("No candidate is expected to pass. Searching for the largest budget that one meets")
            self._maximize_budget()
        return self._get_best()

    def summarize_candidates(self, selected: Candidate | None) -> tuple[HardeningCandidate, ...]:
        summaries = []
        for candidate in (self.baseline, *self.candidates):
            figures = {"clean_accuracy": self.original_accuracies["any"]} if candidate is self.baseline else {}
            code = "harden-baseline"
            if result := candidate.assessment:
                figures = {key: getattr(result, key) for key in ("clean_accuracy", "robustness", "proved")}
                outcome = "proved" if result.is_proved else "pass" if result.is_pass else "miss"
                if candidate is not self.baseline:
                    code = f"harden-{'selected' if candidate is selected else 'outranked'}-{outcome}"
            reason = candidate.rejection or Message(code)
            summaries.append(HardeningCandidate(defense=candidate.title, reason=reason, **figures))
        return tuple(summaries)

    def _get_best(self) -> Candidate | None:
        """The original is known not to pass on the test data, so a pass by a candidate always outranks it."""
        eligible = (candidate for candidate in self.candidates if candidate.rejection is None)
        best = max(eligible, key=lambda candidate: candidate.rank, default=None)
        if best is None or best.rank[0]:
            return best
        self.assess_original()
        return best if best.rank > self.baseline.rank else None

    def _add_candidate(self, base: DefendedModel, layer: dict[str, Any]) -> Candidate:
        title = base._replace(layers=(*base.layers, layer)).title
        self.candidates.append(candidate := Candidate(title, self._find_skip_reason(layer)))
        if candidate.rejection:
            return candidate
        self._report_progress(f"Trying {title}")
        if isinstance(defended := catch_failure(self._apply_defense, base, layer), Failure):
            candidate.rejection = Message(f"harden-{defended.status}", reason=defended.reason)
            return candidate
        candidate.defended, candidate.assessment = defended, (result := assess_model(self.run, self.data, defended))
        candidate.rejection = (
            (result.error and Message("harden-error", reason=result.error))
            or result.find_accuracy_loss(self.original_accuracies)
            or result.find_robustness_loss(self.assess_original)
        )
        return candidate

    def _find_skip_reason(self, layer: dict[str, Any]) -> Message | None:
        if layer is DETECTOR and any(section.evidence == "proved" for section in self.run.plan.file.require):
            return Message("harden-skipped-unprovable")
        if layer is TRADES and all(item.assessment and item.assessment.is_distant for item in self.candidates):
            return Message("harden-skipped-distant")
        for candidate in self.candidates:
            if candidate.rejection or (result := candidate.assessment) is None:
                continue
            # A detector only rejects predictions, so it cannot outrank a passing model on accuracy.
            has_accuracy = layer is DETECTOR or result.clean_accuracy >= self.original_accuracies["any"]
            if result.is_proved or (result.is_pass and has_accuracy):
                return Message("harden-skipped", defense=candidate.title)
        return None

    def _apply_defense(self, base: DefendedModel, layer: dict[str, Any]) -> DefendedModel:
        file, classes, start_time = self.run.plan.file, get_model_classes(self.original.model), time.perf_counter()
        data = self.data.map_splits(lambda split: split.to(self.run.device))
        surface = AttackSurface.from_model(deepcopy(base.model), classes, data, file.threat[0].at)
        threats = [resolve_threat(surface.data, threat) for _, threat in list_requirements(file)]
        largest = max(threats, key=lambda threat: _compute_l2_size(threat, surface.data))
        with seed_generators(derive_seed(file.all_seeds[0], "defense", layer["name"])) as generator:
            defense = DefenseSpec.model_validate(layer).bind_options()
            model = surface.attach_preprocessing(defense(surface.model, Context(surface.data, largest, generator)))
        model = model if isinstance(model, Pipeline) else Pipeline(nn.Identity(), model)
        model.classes = classes
        seconds = base.training_seconds + time.perf_counter() - start_time
        return DefendedModel(model.eval(), (*base.layers, layer), seconds)

    def _maximize_budget(self) -> None:
        """Train ``lipschitz`` for a budget that it can reach, and measure the other candidates that meet that budget.

        One attack at a fixed budget costs far less than a search for minimum perturbations.
        """
        other_candidates = *self.candidates[1:], self.baseline
        self._retrain_lipschitz()
        for candidate in other_candidates:
            best_scale = max(other.scale for other in self.candidates)
            if candidate.defended and not candidate.rejection and self._passes_at_scale(candidate.defended, best_scale):
                self._measure_scale(candidate)

    def _passes_at_scale(self, defended: DefendedModel, scale: float) -> bool:
        return not scale or assess_model(self.run, self.curve_data, defended, scale=scale).is_pass

    def _retrain_lipschitz(self) -> None:
        self._measure_scale(latest := self.candidates[0])
        budget = 1.0
        for _ in range(MAX_RETRY_COUNT):
            is_close = latest.scale > 0.7 * budget or (latest.assessment and latest.assessment.margin >= 0)
            if latest.assessment is None or (is_close and not latest.rejection):
                return
            budget = float(f"{max(latest.scale, RETRY_FACTOR * budget):.2g}")
            label = f"{LIPSCHITZ['name']} at {budget:g} of the budget"
            self._measure_scale(
                latest := self._add_candidate(self.original, LIPSCHITZ | {"budget": budget, "label": label})
            )

    def _measure_scale(self, candidate: Candidate) -> None:
        if candidate.defended and not candidate.rejection:
            self._report_progress(f"Searching for the largest budget: {candidate.title}")
            result = assess_model(self.run, self.curve_data, candidate.defended, has_curve=True)
            candidate.scale = min(result.find_largest_scale(*pair) for pair in result.requirements)

    def _report_progress(self, text: str) -> None:
        if self.run.progress:
            self.run.console.out(text, highlight=False)


def _compute_l2_size(threat: Threat, data: Dataset) -> float:
    """Return the L2 norm of the largest perturbation of a typical example, ignoring any band."""
    ball = threat.around(x := data.test.x)
    radius = ball.radius * (1 if ball.channels is None else ball.channels)
    size = float(radius.flatten(1).norm(dim=1).median())
    return size * math.sqrt(x.numel() / radius.numel()) if isinstance(threat, Linf) else size
