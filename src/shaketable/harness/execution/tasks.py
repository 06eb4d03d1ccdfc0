"""One record for each kind of task. A task depends only on its fields and the plan, so any process can run it."""

import time
from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import nn

from shaketable.attacks.scenario import Attack
from shaketable.core.examples import Dataset
from shaketable.core.seeding import derive_seed, seed_generators
from shaketable.defenses.context import Context
from shaketable.defenses.generative_detector import ClassifierWithDetector
from shaketable.errors import InputError
from shaketable.harness.config.class_matching import check_trained_accuracy, get_model_classes, relabel_dataset
from shaketable.harness.config.threats import resolve_threat
from shaketable.harness.execution.worker import ModelCheckpoint, Setting, TaskWorker
from shaketable.harness.runner.noise_sensitivity import measure_noise_sensitivity
from shaketable.harness.runner.searches import (
    SEARCH_ERROR,
    Search,
    merge_curve_examples,
    replay_search,
    run_search,
    select_curve_goals,
)
from shaketable.harness.runner.shared_results import SourceSearch
from shaketable.harness.storage import task_results as results
from shaketable.harness.storage.archive import ArchiveWriter
from shaketable.harness.storage.task_cache import CacheKey
from shaketable.harness.storage.task_results import Failure, TaskResult, catch_failure
from shaketable.models.training import Schedule, fit
from shaketable.records.messages import Message
from shaketable.records.outcome import BoolArray
from shaketable.records.results import NoiseSensitivity, Row
from shaketable.records.terms import GoalName

if TYPE_CHECKING:
    from shaketable.harness.execution.plan import Plan

POISON_ATTACKS = "label-flip", "trigger"
FINE_TUNING_STEPS = 600
"""The number of steps for which a user's trained model is trained further on poisoned data."""


class TaskOutput(NamedTuple):
    result: TaskResult | Failure
    is_cacheable: bool = False


@dataclass(frozen=True, eq=False)
class Task(ABC):
    result_type: ClassVar[type[TaskResult]] = results.ModelResult
    row: Row
    setting: Setting
    checkpoint: ModelCheckpoint | None
    """The model that the task reads."""

    @property
    def title(self) -> str:
        return self.row.model

    @abstractmethod
    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        """Return everything that affects the result, other than ``plan.key`` and the checkpoint."""

    @abstractmethod
    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> TaskResult | Failure:
        """Write the task's arrays or model to ``archive``, and return its ``result_type``."""

    def compute_key(self, plan: "Plan") -> CacheKey:
        model_key = self.checkpoint and self.checkpoint.key
        return CacheKey.from_parts(plan.key, type(self).__name__, model_key, *self.list_inputs(plan))

    def write_archive(self, worker: TaskWorker, path: Path) -> TaskOutput:
        """Run the task. An error may be transient, so it is not cacheable, whereas "not-applicable" is."""
        key = self.compute_key(worker.plan)
        with ArchiveWriter.create_file(path, key.digest) as archive, torch.inference_mode(False):
            archive.result = result = catch_failure(self.compute_result, worker, archive)
            if isinstance(result, Failure):
                is_complete = result.status != "error"
            else:
                result.hardware = worker.describe_hardware()
                is_unsaved = isinstance(result, results.ModelResult) and result.unsaved_model is not None
                is_partial = isinstance(result, results.SearchResult) and SEARCH_ERROR in result.diagnostics
                is_complete = not (is_unsaved or is_partial)
            return TaskOutput(result, key.is_persistent and is_complete and worker.matches_fingerprint(self.checkpoint))


class ImportTask(Task):
    """Saves a user's trained model. It runs in the main process, which loaded that model."""

    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        return self.row.model, plan.run_key

    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> results.ModelResult:
        model = deepcopy(worker.plan.user_models[self.row.model]).to(worker.device)
        has_user_code = bool(worker.plan.models[self.row.model].code_checksums)
        return worker.save_model(archive, model, get_model_classes(model), time.perf_counter(), has_user_code)


class TrainingTask(Task):
    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        return self.setting.seed, self.row.model, None if self.checkpoint else plan.models[self.row.model].key

    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> results.ModelResult:
        start_time, has_user_code = time.perf_counter(), bool(worker.plan.models[self.row.model].code_checksums)
        model = self._train_checked_model(worker)
        return worker.save_model(archive, model, get_model_classes(model), start_time, has_user_code)

    def _train_checked_model(self, worker: TaskWorker) -> nn.Module:
        check_trained_accuracy(model := self._train_model(worker, worker.data), worker.data)
        return model

    def _train_model(self, worker: TaskWorker, data: Dataset) -> nn.Module:
        with seed_generators(derive_seed(self.setting.seed, "model", self.row.model)) as generator:
            if self.checkpoint is None:
                model: nn.Module = worker.plan.models[self.row.model].function(data, generator).eval()
            else:
                model = deepcopy(worker.load_model(self.checkpoint))
                examples = relabel_dataset(data, self.checkpoint.result.classes).train
                fit(model, examples, Schedule(FINE_TUNING_STEPS), generator)
        return model


class PoisonedTrainingTask(TrainingTask):
    """Trains a model on poisoned data. A user's trained model is the ``checkpoint``, and is fine-tuned."""

    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        return *super().list_inputs(plan), self.setting.capabilities

    def _train_checked_model(self, worker: TaskWorker) -> nn.Module:
        model = self._train_model(worker, worker.get_poisoned_data(self.setting))
        if self.checkpoint is None:
            try:
                check_trained_accuracy(model, worker.data)
            except InputError:
                # Low accuracy is a result if the poison caused it, which it did if the clean data can be learnt.
                super()._train_checked_model(worker)
        return model


@dataclass(frozen=True, eq=False)
class ModelTask(Task):
    """A task on a trained model."""

    checkpoint: ModelCheckpoint

    @property
    def title(self) -> str:
        return f"{self.row.model} + {self.row.defense}"

    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        return self.setting.seed, self.setting.capabilities


@dataclass(frozen=True, eq=False)
class DefenseTask(ModelTask):
    result_type = results.DefenseResult
    layer_index: int
    """The position of the defence in the row's stack."""
    is_shared: bool
    """Whether every threat at the same attack surface has the same key."""

    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        threat = self.setting.threat.at if self.is_shared else self.setting.capabilities
        return self.setting.seed, threat, self.row.model, plan.defenses[self.row.defense][self.layer_index].key

    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> results.DefenseResult:
        checkpoint, setting = self.checkpoint, self.setting
        surface = worker.get_surface(checkpoint, setting)
        defense = worker.plan.defenses[self.row.defense][self.layer_index]
        start_time = time.perf_counter() - (checkpoint.result.seconds if self.layer_index else 0)
        with seed_generators(derive_seed(setting.seed, "defense", self.row.model, defense.title)) as generator:
            context = Context(surface.data, resolve_threat(surface.data, setting.threat), generator)
            # A copy, so that a defence which modifies its argument affects no other row.
            model = defense.function(classifier := deepcopy(surface.model), context)
        if not isinstance(model, nn.Module):
            raise InputError(f"The defence {defense.title!r} must return a torch module, not {type(model).__name__}.")
        is_wrapper = isinstance(model, ClassifierWithDetector) and model.classifier is classifier
        is_detector_only = is_wrapper and not defense.code_checksums  # user code may have changed the weights
        model = surface.attach_preprocessing(model.eval())
        has_user_code = bool(checkpoint.code_checksums + defense.code_checksums)
        result = worker.save_model(archive, model, checkpoint.result.classes, start_time, has_user_code)
        capabilities = setting.capabilities if context.threat_was_read else None
        return results.DefenseResult(
            **dict(result), attacker_capabilities=capabilities, is_detector_only=is_detector_only
        )


class CleanEvaluationTask(ModelTask):
    result_type = results.CleanResult

    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> results.CleanResult:
        runner, attacker = worker.prepare_attack(self.checkpoint, self.setting)
        data, threat = worker.get_surface(self.checkpoint, self.setting).data, self.setting.threat
        result = archive.write_outcome(runner.evaluate_clean(archive.write_signals))
        if runner.evaluator.has_detector:
            archive.write_array("rejected", runner.evaluator.is_rejected.cpu().numpy())
        if threat.at != "sensor":
            archive.write_array("features", data.test.x.cpu().numpy())
        rates = (getattr(module, "false_alarm_rate", None) for module in runner.model.modules())
        # A model may refuse a very noisy input. It then lacks this landmark, and is attacked as usual.
        sensitivity = (
            catch_failure(measure_noise_sensitivity, runner, attacker.threat) if threat.is_sensor_attack else None
        )
        start_time = time.perf_counter()
        with torch.no_grad(), seed_generators(0):
            runner.model(batch := runner.test.x[: runner.batch_size]).scores.cpu()
        return results.CleanResult(
            **dict(result),
            inference_seconds=(time.perf_counter() - start_time) / len(batch),
            has_detector=runner.evaluator.has_detector,
            false_alarm_rate=next((rate for rate in rates if isinstance(rate, float)), None),
            median_budget=getattr(attacker.threat, "eps", None) if threat.against == "median" else None,
            input_rate=data.rate,
            tolerance=runner.model.tolerance,
            is_input_spectrum=data.frequencies is not None,
            noise_sensitivity=sensitivity if isinstance(sensitivity, NoiseSensitivity) else None,
        )


@dataclass(frozen=True, eq=False)
class SearchTask(ModelTask):
    result_type = results.SearchResult
    search: Search
    source: SourceSearch | None = None
    """The finished search whose results this one reuses."""
    source_key: CacheKey | None = None

    @property
    def title(self) -> str:
        return f"{super().title}: {'curve' if self.search.role == 'curve' else self.search.attack}"

    def get_attack(self, plan: "Plan") -> Attack | None:
        """Return the attack to run, or None if ``run_search`` selects it from the role."""
        return None

    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        surrogate_keys = (surrogate.key for surrogate in plan.surrogates)
        return *super().list_inputs(plan), *self.search, self.source_key, *surrogate_keys

    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> results.SearchResult | Failure:
        plan, (runner, attacker) = worker.plan, worker.prepare_attack(self.checkpoint, self.setting)
        attack, curve_size, rule = self.get_attack(plan), plan.file.matrix.curve, plan.file.get_alarm_rule(self.row)
        # The parameters of a sensor fault, which are part of its outcome, determine its signals.
        signal_sink = (lambda *_: None) if self.setting.threat.fault else archive.write_signals
        sharing = self.source, select_curve_goals(plan.file, self.row, plan.goals)
        outcome = run_search(self.search, attack, runner, attacker, plan.data, curve_size, signal_sink, rule, *sharing)
        return outcome if isinstance(outcome, Failure) else archive.write_outcome(outcome)


class AttackTask(SearchTask):
    """Runs one attack of the matrix."""

    def get_attack(self, plan: "Plan") -> Attack:
        return plan.attacks[self.search.attack].function

    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        return *super().list_inputs(plan), plan.attacks[self.search.attack].key


class ReplayTask(SearchTask):
    """Evaluates the signals of ``source``, a search of the classifier alone, on the classifier with its detector."""

    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> results.SearchResult:
        assert self.source is not None
        runner, attacker = worker.prepare_attack(self.checkpoint, self.setting)
        outcome = replay_search(self.source, self.search.attack, runner, attacker.threat, archive.write_signals)
        return archive.write_outcome(outcome)


class WhiteBoxTask(AttackTask):
    """Runs ``auto`` for a row whose own threat has no gradients. ``setting`` has the same budget, with gradients."""

    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> results.SearchResult | Failure:
        runner, _ = worker.prepare_attack(self.checkpoint, self.setting)
        if runner.prepare_gradients():
            return super().compute_result(worker, archive)
        return Failure("not-applicable", Message("model-access-limit", available=runner.model.access))


class PoisonAttackTask(SearchTask):
    """Tests a poisoned model, with the trigger if the poison has one."""

    def get_attack(self, plan: "Plan") -> Attack:
        return self.setting.create_poison_attack(plan.data.rate)


class RetryTask(SearchTask):
    """Runs ``auto`` again with more effort, after another search was stronger."""


class CurveTask(SearchTask):
    """Searches for the minimum perturbation of a sample of the test examples."""

    result_type = results.CurveResult

    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        # The search for "any" also covers examples of the other curves.
        curve_goals = select_curve_goals(plan.file, self.row, plan.goals) if self.search.goal == "any" else ()
        return *super().list_inputs(plan), plan.file.matrix.curve, plan.file.get_alarm_rule(self.row), curve_goals

    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> results.CurveResult | Failure:
        if isinstance(result := super().compute_result(worker, archive), Failure):
            return result
        plan, (runner, _) = worker.plan, worker.prepare_attack(self.checkpoint, self.setting)
        rule = plan.file.get_alarm_rule(self.row)
        indices = merge_curve_examples(plan.data, runner, [self.search.goal], plan.file.matrix.curve, rule)
        return results.CurveResult(**dict(result), example_indices=indices.tolist())


@dataclass(frozen=True, eq=False)
class ProofTask(ModelTask):
    result_type = results.ProofResult
    success_masks: dict[GoalName, BoolArray]
    """The successes of ``auto`` alone, so that adding an attack to the matrix does not change the proofs."""
    is_required: bool
    curve_goals: tuple[GoalName, ...]
    """The goals that have a curve, which is the only use of a proved radius."""

    def list_inputs(self, plan: "Plan") -> tuple[object, ...]:
        checksums = [sha256(mask.tobytes()).hexdigest() for mask in self.success_masks.values()]
        rule = plan.file.get_alarm_rule(self.row)
        return *super().list_inputs(plan), checksums, self.is_required, plan.file.matrix.curve, rule, self.curve_goals

    def compute_result(self, worker: TaskWorker, archive: ArchiveWriter) -> results.ProofResult:
        (runner, attacker), masks = worker.prepare_attack(self.checkpoint, self.setting), self.success_masks
        curve_size, rule = worker.plan.file.matrix.curve, worker.plan.file.get_alarm_rule(self.row)
        indices = merge_curve_examples(worker.plan.data, runner, goals := self.curve_goals, curve_size, rule)
        proofs = runner.run_proofs(attacker.threat, list(masks), masks, indices, self.is_required, radius_goals=goals)
        return archive.write_proofs(proofs, goals)
