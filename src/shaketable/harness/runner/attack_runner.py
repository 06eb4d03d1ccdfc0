"""Runs attacks and proofs on one model. No attack is trusted: a proposal is projected into the budget and evaluated."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shaketable.attacks.auto import auto
from shaketable.attacks.minimum_perturbation import find_minimum_perturbation
from shaketable.attacks.scenario import Attack, AttackLog, Knowledge, Profile, Scenario
from shaketable.core.examples import Dataset, Examples
from shaketable.core.goal import Goal
from shaketable.core.reading import Reading
from shaketable.core.seeding import derive_seed, seed_generators
from shaketable.core.target import Target
from shaketable.errors import InputError, NotApplicable
from shaketable.harness.config.class_matching import relabel_dataset
from shaketable.harness.runner.fault_sweep import sweep_fault
from shaketable.harness.runner.shared_results import SharedResults
from shaketable.harness.runner.stability import StabilityMonitor
from shaketable.harness.runner.success_evaluator import RANDOM_NOTE, SuccessEvaluator
from shaketable.models.adapter import Adapter, adapt_model
from shaketable.models.pipeline import Pipeline, preprocess_dataset
from shaketable.models.state import StateSnapshot
from shaketable.records.messages import Message
from shaketable.records.outcome import BoolArray, IntArray, Outcome, Proof
from shaketable.records.terms import ACCESS_LEVELS, Access, GoalName
from shaketable.threats import Ball, Linf, SensorFault, Threat

Batch = tuple[Tensor, Tensor]
"""Example indices, and one perturbation or signal per index."""
SignalSink = Callable[[IntArray, NDArray[Any]], None]
"""Receives the indices and successful signals of each batch, so that the outcome does not hold them in memory."""


@dataclass(frozen=True)
class Attacker:
    """The budget, access and knowledge that a threat grants."""

    threat: Threat
    access: Access
    queries: int
    """The limit per example. It does not apply to an attack with gradients, which has a copy of the model."""
    knowledge: Knowledge


class AttackRunner:
    """One model in eval mode, and its test examples. The last two parameters are those of ``adapt_model``."""

    def __init__(
        self,
        model: nn.Module,
        test: Examples,
        healthy: tuple[int, ...],
        batch_size: int | None,
        seed: int,
        class_count: int = 2,
        has_unknown_class: bool = False,
    ) -> None:
        batch_size = batch_size or _compute_batch_size(test.x)
        self.test, self.healthy, self.batch_size, self.seed = test, healthy, batch_size, seed
        initial_state = StateSnapshot(model)
        try:
            with seed_generators(derive_seed(seed, "clean")):
                self.model = adapt_model(model, test.x[: min(8, batch_size)], class_count, has_unknown_class)
            # Calls that are rolled back do not show in the model's counters, so they are not counted here.
            evaluation_count = 0 if initial_state.is_modified() else self.model.probe_count
        finally:
            initial_state.restore_state()
        self.monitor = StabilityMonitor(self.model, initial_state, batch_size, evaluation_count)
        if (self.model.tolerance is None) != (test.values is None):
            raise InputError(
                "Continuous targets need a regression model with a tolerance, and class labels a classifier."
            )
        for description, labels in (("The labels", test.y.tolist()), ("The healthy classes", healthy)):
            if not all(0 <= label < self.model.class_count for label in labels):
                raise InputError(
                    f"{description} range from {min(labels)} to {max(labels)}, but the model has classes 0 to "
                    f"{self.model.class_count - 1}."
                )

    @cached_property
    def evaluator(self) -> SuccessEvaluator:
        seed = derive_seed(self.seed, "clean")
        with self.protect_model(), _translate_clean_errors(), seed_generators(seed) as generator:
            return SuccessEvaluator(self.monitor, self.test, self.healthy, generator)

    def get_goal(self, name: GoalName) -> Goal:
        return Goal(name, self.model.class_count, self.healthy, self.model.tolerance)

    def create_target(self, goal: Goal, access: Access, queries: int | None) -> Target:
        test = self.test
        return Target.from_model(self._call_model, goal, test.y, access, self.batch_size, queries, test.values)

    def _call_model(self, x: Tensor) -> Reading:
        """An input that the model refuses gives NaN."""
        with self.monitor.tolerate_invalid_input():
            return self.monitor.call_model(x)

    def prepare_gradients(self) -> bool:
        """Translate the model's steps that have no autograd, and return whether gradients are available."""
        with self.protect_model(), _translate_clean_errors():
            self.model.prepare_gradients(self.test.x)
        return self.model.access == "gradients"

    def run_attack(
        self,
        attack: Attack,
        name: str,
        attacker: Attacker,
        goal_name: GoalName,
        *,
        example_mask: Tensor | None = None,
        is_unbounded: bool = False,
        signal_sink: SignalSink | None = None,
        shared: SharedResults | None = None,
    ) -> Outcome:
        """Attack the examples in ``example_mask`` (by default all) whose clean signal does not achieve the goal.

        ``name`` and ``goal_name`` determine the seed. With ``is_unbounded``, proposals are not projected into the
        budget, so the outcome measures a margin. The examples of ``shared`` are not attacked: they have its results.
        """
        if isinstance(attacker.threat, SensorFault):
            if getattr(attack, "func", attack) not in (auto, find_minimum_perturbation):
                raise NotApplicable("A sensor fault has no attacker. Its whole range is searched by the default, auto.")
            return self._run_fault_sweep(attacker.threat, goal_name, attacker.knowledge.is_waveform, signal_sink)
        start_time = time.perf_counter()
        profile, goal, log = Profile.from_attack(attack), self.get_goal(goal_name), AttackLog()
        access = self._resolve_access(profile, attacker.access, log)
        max_queries = None if access == "gradients" else attacker.queries
        target = self.create_target(goal, access, max_queries)
        ball = attacker.threat.around(self.test.x)
        robust_mask = self.evaluator.get_robust_mask(goal) | (
            goal.is_applicable(self.test.y) & profile.includes_failures
        )
        robust_mask &= True if example_mask is None else example_mask
        robust_mask &= True if shared is None else torch.from_numpy(~shared.mask).to(robust_mask.device)
        create_scenario = partial(Scenario, target, ball, attacker.threat, attacker.knowledge)

        def generate_proposals(mask: Tensor, generator: torch.Generator, log: AttackLog) -> Iterator[Batch]:
            predicted_classes = self.evaluator.clean.predictions.unique()
            # A bounded output may never reach the tolerance, which is not a failure of the search.
            if self.model.is_regression:
                predicted_classes = torch.arange(goal.classes, device=predicted_classes.device)
            scenario = create_scenario(generator, log, predicted_classes, is_random=self.evaluator.is_random)
            return _run_in_chunks(attack, name, scenario, mask)

        def run_offline(generator: torch.Generator) -> tuple[list[Batch], AttackLog]:
            offline_log = AttackLog()
            return list(generate_proposals(goal.is_applicable(self.test.y), generator, offline_log)), offline_log

        def project_proposals(proposals: Iterable[Batch]) -> Iterator[Batch]:
            for chunk, deltas in proposals:
                for indices, delta in zip(chunk.split(self.batch_size), deltas.split(self.batch_size), strict=True):
                    indices, delta = indices[robust_mask[indices]], delta[robust_mask[indices]]
                    if not len(indices):
                        continue
                    batch_ball = _enlarge_ball(ball[indices], delta) if is_unbounded else ball[indices]
                    signals = batch_ball.apply_perturbation(delta)
                    if self.evaluator.is_random and not is_unbounded:
                        extended = _extend_to_budget(batch_ball, signals)
                        signals = self.evaluator.select_stronger(goal, indices, signals, extended)
                    if access == "gradients":
                        with suppress(ValueError):  # the evaluation then has a non-finite output, which blocks a pass
                            log.diagnostics.update(self.model.check_translations(signals))
                    yield indices, signals

        seed = derive_seed(self.seed, name, goal_name)
        with self.protect_model(), seed_generators(seed) as generator, torch.no_grad():
            proposals: Iterable[Batch]
            if access == "none" and profile.scope != "training":  # the proposals are the same for every model
                key, context = (name, goal_name), (attacker.threat, goal)
                proposals, cached_log = attacker.knowledge.compute_cached(key, run_offline, context)
                log = deepcopy(cached_log)
            else:
                proposals = generate_proposals(robust_mask, generator, log)
            outcome = self.evaluate_signals(project_proposals(proposals), ball, name, goal_name, signal_sink)

        outcome = replace(outcome, queries=_copy_to_numpy(target.query_counter.query_counts))
        outcome = outcome if shared is None else shared.merge_into(outcome)
        if self._never_predicts_target(goal, outcome, access):
            log.diagnostics["never-answers"] = Message("never-answers")
        if max_queries == 0 and access != "none":
            log.diagnostics["no-queries"] = Message("no-queries")
        return replace(
            outcome,
            diagnostics={**outcome.diagnostics, **log.diagnostics},
            notes=tuple(dict.fromkeys([*outcome.notes, *log.notes])),
            waveform=log.waveforms[-1] if log.waveforms else None,
            seconds=time.perf_counter() - start_time,
        )

    def _run_fault_sweep(
        self, fault: SensorFault, goal_name: GoalName, is_waveform: bool, signal_sink: SignalSink | None
    ) -> Outcome:
        with self.protect_model(), seed_generators(derive_seed(self.seed, "fault", goal_name)), torch.no_grad():
            outcome = sweep_fault(self, fault, goal_name, is_waveform, signal_sink)
        if self._never_predicts_target(self.get_goal(goal_name), outcome, self.model.access):
            return replace(outcome, diagnostics={**outcome.diagnostics, "never-answers": Message("never-answers")})
        return outcome

    def _resolve_access(self, profile: Profile, granted: Access, log: AttackLog) -> Access:
        """Return the lowest of the attack's, the threat's and the model's access levels.

        A model that is the limit gets a diagnostic, so that hiding its gradients cannot produce a pass.
        """
        if uses_gradients := profile.access == granted == "gradients":
            self.prepare_gradients()
        required, available = profile.needs or profile.access, self.model.access
        if self.model.has_only_labels and not uses_gradients:
            available = "labels"
        cause = Message("model-access-limit", available=available)
        if available != "gradients" and self.model.gradient_failure:
            cause = Message("model-access-limit-with-cause", available=available, cause=self.model.gradient_failure)
        for limit, reason in ((granted, f"the threat grants only its {granted}"), (available, cause)):
            if ACCESS_LEVELS.index(required) > ACCESS_LEVELS.index(limit):
                raise NotApplicable(f"This attack needs the model's {required}, and {reason}.")
        requested = min(profile.access, granted, key=ACCESS_LEVELS.index)
        if ACCESS_LEVELS.index(available) < ACCESS_LEVELS.index(requested):
            log.diagnostics["less-access"] = Message("less-access", granted=granted, available=available, cause=cause)
        return min(requested, available, key=ACCESS_LEVELS.index)

    def _never_predicts_target(self, goal: Goal, outcome: Outcome, access: Access) -> bool:
        """Return whether no clean or attacked signal is predicted as a target class, although some should be."""
        is_target = goal.get_target_mask(self.test.y).any(0)
        predictions = [torch.from_numpy(outcome.answers).to(is_target.device), self.evaluator.clean.predictions]
        # A non-negative anomaly score that is read without its threshold is an alarm on every input.
        lacks_threshold = (
            access in ("labels", "scores")
            and any(layer.has_assumed_threshold for layer in self.model.modules() if isinstance(layer, Adapter))
            and is_target.any()
            and not is_target[self.monitor.probe_predictions].any()
        )
        return bool(is_target[self.test.y].any() or lacks_threshold) and not is_target[torch.cat(predictions)].any()

    def evaluate_clean(self, signal_sink: SignalSink | None) -> Outcome:
        """Return the outcome with no attack, which is the same under every threat."""
        return self.evaluate_signals((), Linf(0).around(self.test.x[:1]), "none", "any", signal_sink)

    def evaluate_signals(
        self, batches: Iterable[Batch], ball: Ball, name: str, goal: GoalName, signal_sink: SignalSink | None
    ) -> Outcome:
        """Return the outcome of the signals in ``batches``. Other examples have the result of their clean signal."""
        flags, budget_ratios = deepcopy(self.evaluator.clean), np.zeros(len(self.test))
        adversarial = _copy_to_numpy(self.test.x if signal_sink is None else self.test.x[:, :0])
        is_random, signal_count = self.evaluator.is_random, 0
        with self.protect_model():
            for indices, signals in batches:
                with self.monitor.tolerate_invalid_input():
                    is_successful, is_batch_random = self.evaluator.evaluate_batch(flags, indices, signals)
                is_random, signal_count = is_random or is_batch_random, signal_count + len(indices)
                ratios = ball[indices].compute_budget_ratio(signals.double() - ball.x[indices])
                budget_ratios[_copy_to_numpy(indices)] = _copy_to_numpy(ratios)
                if signal_sink is None:
                    adversarial[_copy_to_numpy(indices)] = _copy_to_numpy(signals)
                elif is_successful.any():
                    signal_sink(_copy_to_numpy(indices[is_successful]), _copy_to_numpy(signals[is_successful]))
            if signal_count:
                self.monitor.check_state()
        return Outcome(
            attack=name,
            goal=goal,
            labels=_copy_to_numpy(self.test.y),
            groups=None if self.test.groups is None else _copy_to_numpy(self.test.groups),
            applies=_copy_to_numpy(self.get_goal(goal).is_applicable(self.test.y)),
            correct=_copy_to_numpy(self.evaluator.is_correct),
            is_attack_successful={key: _copy_to_numpy(mask) for key, mask in flags.is_attack_successful.items()},
            adversarial=adversarial,
            sizes=budget_ratios,
            answers=_copy_to_numpy(flags.predictions),
            non_finite=_copy_to_numpy(flags.non_finite),
            queries=np.zeros(len(self.test), np.int64),
            predicted_values=None if flags.predicted_values is None else _copy_to_numpy(flags.predicted_values),
            clean_margins=_copy_to_numpy(self.evaluator.clean_margins[goal].double()),
            checks=self.monitor.evaluation_count,
            diagnostics=self.evaluator.diagnostics,
            notes=(RANDOM_NOTE,) * is_random,
        )

    def run_proofs(
        self,
        threat: Threat,
        goal_names: Sequence[GoalName],
        success_masks: Mapping[GoalName, BoolArray],
        radius_indices: IntArray | None,
        is_thorough: bool,
        is_legacy: bool = False,
        radius_goals: Sequence[GoalName] | None = None,
        claims: Mapping[GoalName, Proof] | None = None,
    ) -> dict[GoalName, Proof]:
        """Return one proof per goal, with a search for the proved radius of the examples at ``radius_indices``.

        Radii are for ``radius_goals``, by default all. Examples in ``success_masks``, where an attack succeeded, get
        minimal effort. ``is_legacy`` checks a stored smoothing proof of version 0.2.0, and proves nothing new.
        ``claims`` are stored proofs, which are confirmed if possible instead of being searched for again.
        """
        from shaketable.proofs.output_range import bound_predictions
        from shaketable.proofs.prover import prove_goals

        y = self.test.y
        if isinstance(threat, SensorFault):
            masks = {name: _copy_to_numpy(self.get_goal(name).is_applicable(y)) for name in goal_names}
            fields: dict[str, Any] = {"scale": np.zeros(len(y)), "method": None, "reason": Message("fault-no-proof")}
            return {name: Proof(goal=name, applies=applies, **fields) for name, applies in masks.items()}
        options: dict[str, Any] = {
            "broken_masks": {goal: torch.from_numpy(mask).to(y.device) for goal, mask in success_masks.items()},
            "radii": None if radius_indices is None else torch.from_numpy(radius_indices).to(y.device),
            "radius_goals": radius_goals,
            "claims": claims,
            "thorough": is_thorough,
            "is_legacy": is_legacy,
            "values": self.test.values,
        }
        with self.protect_model(), seed_generators(derive_seed(self.seed, "proof")) as generator:
            ball, goals = threat.around(self.test.x), [self.get_goal(name) for name in goal_names]
            predictions = self.evaluator.clean.predictions[~self.evaluator.clean.non_finite]
            proofs = prove_goals(self.model, ball, y, goals, generator, batch_size=self.batch_size, **options)
            if not any(proof.method for proof in proofs.values()):
                return proofs
            self.monitor.check_state()
            if self.model.is_regression and not self.monitor.warning:
                use_lipschitz = any(proof.method == "lipschitz" for proof in proofs.values())
                limits = bound_predictions(self.model, ball, generator, self.batch_size, use_lipschitz)
                lower, upper = _copy_to_numpy(limits).T
                proofs = {name: replace(proof, lower=lower, upper=upper) for name, proof in proofs.items()}
            for goal in goals:
                if reason := self._find_void_proof_reason(goal, predictions):
                    scale = np.zeros(len(y))
                    proofs[goal.name] = replace(proofs[goal.name], scale=scale, method=None, error=0.0, reason=reason)
            return proofs

    def _find_void_proof_reason(self, goal: Goal, predictions: Tensor) -> Message | None:
        """Return why a proof about single calls would not cover the deployed decision, or None."""
        from shaketable.proofs.prover import can_reach_classes

        if self.monitor.warning:
            return Message("proof-void-state" if self.monitor.is_stateful else "proof-void-batch")
        if self.model.is_regression:
            return Message("proof-void-no-skill") if self.evaluator.skill_warning else None
        y = self.test.y
        if not goal.is_applicable(y).any():
            return None
        class_masks = {"proof-vacuous-target": goal.get_target_mask(y).any(0)}
        if self.healthy:
            healthy_mask = torch.tensor([index in self.healthy for index in range(goal.classes)], device=y.device)
            class_masks = {"proof-vacuous-healthy": healthy_mask, **class_masks}
        for code, class_mask in class_masks.items():
            # Where the test set has examples of these classes, the model must predict one on the test set.
            if not class_mask[predictions].any() and (
                class_mask[y].any()
                or not can_reach_classes(self.model, torch.cat(self.monitor.probes), class_mask, self.batch_size)
            ):
                return Message(code)
        return None

    @contextmanager
    def protect_model(self) -> Iterator[None]:
        """Roll the model back after an exception, or if its weights or any state that affects its output changed.

        Other changes persist, such as a call counter or a cache.
        """
        initial_state, is_harmless = self.monitor.initial_state, False
        try:
            yield
            is_harmless = not (self.monitor.warning or initial_state.has_modified_weights())
        finally:
            if not is_harmless:
                initial_state.restore_state()


@dataclass(frozen=True, eq=False)
class AttackSurface:
    """The input that a threat perturbs (sensor or features), with the model and the data at that input."""

    preprocessing: nn.Module | None
    """The layers before the perturbed input. None at the sensor."""
    model: nn.Module
    data: Dataset

    @classmethod
    def from_model(cls, model: nn.Module, classes: tuple[str, ...] | None, data: Dataset, at: str) -> "AttackSurface":
        data = relabel_dataset(data, classes)
        if at == "sensor":
            return cls(None, model, data)
        if isinstance(model, Pipeline):
            return cls(model.preprocessing, model.network, preprocess_dataset(model.preprocessing, data))
        return cls(nn.Identity(), model, data)

    def attach_preprocessing(self, defended: nn.Module) -> nn.Module:
        """Return the full model in which ``defended`` replaces ``self.model``."""
        return defended if self.preprocessing is None else Pipeline(self.preprocessing, defended).eval()

    def create_runner(self, seed: int) -> AttackRunner:
        return AttackRunner(self.model, self.data.test, self.data.healthy, None, seed, len(self.data.classes))


@contextmanager
def _translate_clean_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model fails on the clean examples: {type(error).__name__}: {error}") from error


def _run_in_chunks(attack: Attack, name: str, scenario: Scenario, mask: Tensor) -> Iterator[Batch]:
    """Yield the attack's perturbations for the examples in ``mask``. A universal attack gets them as one chunk."""
    x, profile = scenario.ball.x, Profile.from_attack(attack)
    chunk_size = max(profile.max_chunk_elements // x[0].numel(), scenario.target.batch_size if x.is_cuda else 1)
    chunks = mask.nonzero()[:, 0].split(len(x) if profile.scope == "universal" else chunk_size)
    for indices in filter(len, chunks):
        proposal = attack(scenario[indices])
        if getattr(proposal, "shape", None) != (shape := (len(indices), *x.shape[1:])):
            raise InputError(f"The attack {name!r} must return perturbations shaped like its examples, {shape}.")
        yield indices, torch.as_tensor(proposal).detach().to(x)


def _enlarge_ball(ball: Ball, delta: Tensor) -> Ball:
    """Return ``ball`` scaled per example to just contain ``delta``, also after rounding."""
    ratios = ball.compute_budget_ratio(delta).maximum(ball.compute_budget_ratio(ball.x + delta - ball.x))
    return ball.scaled(ratios.nan_to_num(0, 0) * (1 + 1e-5))


def _extend_to_budget(ball: Ball, signals: Tensor) -> Tensor:
    """Scale perturbations to the full budget: a search stops while a random model is still correct in some calls."""
    delta = signals - ball.x
    ratios = ball.compute_budget_ratio(delta).to(delta).view(-1, *[1] * (delta.ndim - 1))
    return ball.apply_perturbation((delta / ratios).nan_to_num(0, 0, 0)).where((ratios > 0) & (ratios < 0.99), signals)


def _compute_batch_size(x: Tensor) -> int:
    """On a GPU, assume that a gradient takes 2,000 values per sample. Nothing is timed, so runs are reproducible."""
    if not x.is_cuda:
        return max(8, min(256, 2**22 // x[0].numel()))
    return max(1, min(4096, torch.cuda.get_device_properties(x.device).total_memory // (2000 * x[0].nbytes)))


def _copy_to_numpy(values: Tensor) -> NDArray[Any]:
    return values.to("cpu", copy=True).numpy()
