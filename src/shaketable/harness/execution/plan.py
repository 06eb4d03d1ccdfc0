"""An audit file with its data loaded and its names resolved, and the tasks that it requires of each model."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from importlib.metadata import distributions
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from shaketable.attacks.poisoning import count_poisoned_examples
from shaketable.core.examples import Dataset
from shaketable.core.seeding import seed_generators
from shaketable.data.label_map import LabelMap
from shaketable.errors import InputError, suggest_choice
from shaketable.harness.config.alarm_rules import load_audit_data
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.config.class_matching import check_plausibility
from shaketable.harness.config.registry import AttackSpec, ComponentSpec
from shaketable.harness.config.regression import check_regression_audit
from shaketable.harness.config.sensor import resolve_sensor_noise
from shaketable.harness.config.threats import resolve_threat
from shaketable.harness.config.user_code import UserCode, compute_package_key, is_user_code, record_file_reads
from shaketable.harness.config.user_model import list_external_data
from shaketable.harness.execution import tasks
from shaketable.harness.execution.worker import ModelCheckpoint, Setting
from shaketable.harness.runner.searches import (
    SEARCH_ERROR,
    Search,
    get_classifier_search,
    get_source_search,
    list_retries,
    list_searches,
    select_curve_goals,
)
from shaketable.harness.runner.shared_results import SourceSearch
from shaketable.harness.storage.archive import StoredSignals, read_outcome
from shaketable.harness.storage.task_cache import CacheKey
from shaketable.harness.storage.task_results import CleanResult, Failure
from shaketable.models.state import preserve_state
from shaketable.records.faults import SWEEP_NAME
from shaketable.records.files import compute_checksum
from shaketable.records.goals import select_goals
from shaketable.records.messages import Message
from shaketable.records.results import Row
from shaketable.records.terms import GOALS, MAXIMUM_ERROR, GoalName

MODEL_LIBRARIES = (
    *("torch", "numpy", "scipy", "onnxruntime", "scikit-learn"),
    *("xgboost", "xgboost-cpu", "lightgbm", "ai-edge-litert", "keras"),
)
"""The libraries that run models. Their versions are part of every cache key."""


class ResolvedComponent(NamedTuple):
    """A model builder, a defence or an attack, with its options bound."""

    title: str
    function: Callable[..., Any]
    key: CacheKey
    """Transient for user code, which can read anything."""
    code_checksums: tuple[str, ...]
    """The checksum of its source if it is user code, and otherwise empty."""


class CompletedTask[Result](NamedTuple):
    key: CacheKey
    path: Path
    result: Result


@dataclass(eq=False)
class Job:
    """One model to build and test, with the results of its tasks so far."""

    row: Row
    setting: Setting
    checkpoint: ModelCheckpoint | Failure = field(init=False)
    classifier: ModelCheckpoint | None = None
    """The model before its last defence, if that defence only added a detector."""
    clean: CompletedTask[CleanResult] | Failure = field(init=False)
    searches: dict[Search, CompletedTask[Any] | Failure] = field(default_factory=dict)
    proof: CompletedTask[Any] | Failure | None = None
    white_box_searches: dict[Search, CompletedTask[Any] | Failure] = field(default_factory=dict)
    """Under a threat without gradients, the searches with gradients at the same budget."""

    @property
    def budget_key(self) -> Hashable:
        """Equal for jobs that differ only in their threat's name, access and query limit."""
        budget = self.setting.threat.model_dump(exclude={"name", "access", "queries"})
        return self.checkpoint, self.setting.seed, repr(budget)

    def attach_source(
        self, task: tasks.Task | Failure, source: Search | None, task_type: type[tasks.SearchTask] | None = None
    ) -> tasks.Task | Failure:
        """Return ``task`` with the results of the search ``source``, unless that search did not finish.

        A task that gets those results becomes a ``task_type``, if that is given.
        """
        completed = source and self.searches.get(source)
        if not isinstance(task, tasks.SearchTask) or not isinstance(completed, CompletedTask):
            return task
        if {SEARCH_ERROR, "less-access"} & (outcome := read_outcome(completed.path)).diagnostics.keys():
            return task
        signals = StoredSignals(completed.path, outcome.is_attack_successful[task.search.goal])
        fields = task.row, task.setting, task.checkpoint, task.search
        return (task_type or type(task))(*fields, SourceSearch(outcome, signals), completed.key)

    def create_task(self, task_type: Callable[..., tasks.ModelTask], *fields: object) -> tasks.Task | Failure:
        """Return a task on this job's model, or the failure to build that model."""
        if isinstance(self.checkpoint, Failure):
            return self.checkpoint
        return task_type(self.row, self.setting, self.checkpoint, *fields)


@dataclass(frozen=True, eq=False)
class Plan:
    file: AuditFile
    base_directory: Path
    """The directory that the audit file's paths are relative to."""
    data: Dataset
    key: CacheKey
    """What every task depends on: the data, shaketable and the model libraries."""
    run_key: CacheKey
    """Restricts the reuse of a result to this run."""
    models: dict[str, ResolvedComponent]
    defenses: dict[str, list[ResolvedComponent]]
    """The layers of each stack, in the order in which they are applied."""
    attacks: dict[str, ResolvedComponent]
    """Those of the matrix, then ``auto-blind`` and ``auto``."""
    surrogates: list[ResolvedComponent]
    code: UserCode
    """All user code, with the files that it read on import."""
    file_checksums: dict[str, str]
    """The user's model files and code as they were loaded, by their path relative to ``base_directory``."""
    user_models: dict[str, nn.Module]
    """The user's trained models, loaded before any task so that an invalid one is reported at once."""

    @classmethod
    def from_config(cls, file: AuditFile) -> "Plan":
        matrix, directory = file.matrix, file.path.parent.resolve()
        attacks = {spec.title: spec for spec in matrix.attacks}
        for name in ("auto-blind", "auto"):
            attacks[name] = attacks.pop(name, AttackSpec(name=name))
        if "target" in (file.data.model_extra or {}) or any(
            "tolerance" in (spec.model_extra or {}) for spec in file.model
        ):
            attacks.setdefault(MAXIMUM_ERROR, AttackSpec(name=MAXIMUM_ERROR))
        specs = [*file.components, *attacks.values()]
        spec_code = {id(spec): UserCode.from_modules(spec.modules, directory, spec.texts) for spec in specs}
        code = UserCode.from_modules([module for spec in specs for module in spec.modules], directory)
        checksums = _compute_model_checksums(file, directory)

        with record_file_reads() as import_reads:
            functions = {id(spec): spec.bind_options(directory, base_directory=directory) for spec in specs}
        data = load_audit_data(file, file.data.bind_options(directory, seed=file.all_seeds[0]))
        label_map = LabelMap((file.data.model_extra or {}).get("label_map") or {})
        check_regression_audit(file, data)
        _check_threats_and_requirements(file, data)
        with record_file_reads() as model_reads:
            user_models = {
                spec.title: _load_user_model(spec.title, functions[id(spec)], data, label_map)
                for spec in file.model
                if spec.is_user_model
            }
        hashed_paths = code.checksums.keys() | {directory / name for name in checksums}
        code.add_files(path for path in sorted((import_reads | model_reads) - hashed_paths) if path.is_file())
        local_paths = [path for path in code.checksums if directory in path.parents]
        checksums |= {path.relative_to(directory).as_posix(): code.checksums[path] for path in local_paths}
        run_key = CacheKey.create_transient()

        def resolve_component(spec: ComponentSpec) -> ResolvedComponent:
            if not is_user_code(spec.modules):
                return ResolvedComponent(spec.title, functions[id(spec)], CacheKey.from_parts(spec.model_dump()), ())
            source_key = CacheKey.from_parts(list(spec_code[id(spec)].checksums.values()))
            key = CacheKey.from_parts(spec.model_dump(), run_key)
            return ResolvedComponent(spec.title, functions[id(spec)], key, (source_key.digest,))

        versions = [package.version for name in MODEL_LIBRARIES for package in distributions(name=name)]
        data_identity = data.checksum, data.classes, data.healthy, data.rate, data.drive
        return cls(
            file,
            directory,
            data,
            CacheKey.from_parts(compute_package_key(), versions, data_identity),
            run_key,
            models={spec.title: resolve_component(spec) for spec in file.model},
            defenses={stack.title: list(map(resolve_component, stack.layers)) for stack in matrix.defenses},
            attacks={title: resolve_component(spec) for title, spec in attacks.items()},
            surrogates=list(map(resolve_component, matrix.surrogates)),
            code=code,
            file_checksums=checksums,
            user_models=user_models,
        )

    @property
    def goals(self) -> tuple[GoalName, ...]:
        return select_goals(self.data.is_regression, self.data.healthy)

    def list_jobs(self) -> list[Job]:
        return [
            Job(row, Setting(seed, self.file.get_threat(row), poison))
            for seed, row in product(self.file.all_seeds, self.file.rows)
            for poison in (tasks.POISON_ATTACKS if self.file.get_threat(row).poison else [None])
        ]

    def create_import_task(self, job: Job) -> tasks.Task | None:
        return tasks.ImportTask(job.row, job.setting, None) if job.row.model in self.user_models else None

    def create_training_task(
        self, job: Job, user_model: ModelCheckpoint | Failure | None
    ) -> tasks.Task | Failure | None:
        """Return None for a user's trained model, unless the threat poisons its training data."""
        if not job.setting.poison:
            return None if user_model else tasks.TrainingTask(job.row, job.setting, None)
        if isinstance(user_model, Failure):
            return user_model
        return tasks.PoisonedTrainingTask(job.row, job.setting, user_model)

    def create_defense_task(self, job: Job, layer_index: int, is_shared: bool) -> tasks.Task | Failure:
        if isinstance(job.checkpoint, Failure):
            return job.checkpoint
        return tasks.DefenseTask(job.row, self.get_defense_setting(job), job.checkpoint, layer_index, is_shared)

    def get_defense_setting(self, job: Job) -> Setting:
        return replace(job.setting, threat=self.file.get_defense_threat(job.row))

    def list_search_tasks(self, job: Job) -> dict[Search, tasks.Task | Failure]:
        """Return the first round of searches."""
        setting, goals = job.setting, self.goals
        has_detector = not isinstance(job.clean, Failure) and job.clean.result.has_detector
        task_types: dict[Search, type[tasks.SearchTask]]
        if setting.poison:
            task_types = dict.fromkeys(list_searches([setting.poison], goals, (), has_detector), tasks.PoisonAttackTask)
        elif setting.threat.fault:
            task_types = dict.fromkeys(list_searches([SWEEP_NAME], goals, (), has_detector), tasks.AttackTask)
        else:
            has_curve = setting.threat.access == "gradients" and self.file.matrix.curve != 0
            curve_goals = select_curve_goals(self.file, job.row, goals) if has_curve else ()
            searches = list_searches(self.attacks, goals, curve_goals, has_detector)
            task_types = {item: tasks.CurveTask if item.role == "curve" else tasks.AttackTask for item in searches}
        if isinstance(job.clean, Failure):
            return dict.fromkeys(task_types, job.clean)
        return {
            search: Failure("not-applicable", Message("poison-goal-not-applicable"))
            if setting.poison and search.goal == "false-alarm"
            else job.create_task(task_type, search)
            for search, task_type in task_types.items()
        }

    def get_source_search(self, job: Job, search: Search, searches: Collection[Search]) -> Search | None:
        """Return the one of ``searches`` that must finish before ``search``, which reuses its results."""
        threat = job.setting.threat
        return get_source_search(search, searches) if threat.access == "gradients" and not threat.fault else None

    def list_classifier_searches(self, job: Job, searches: Iterable[Search]) -> dict[Search, Search]:
        """Map each of ``searches`` that ignores the job's detector to the same search of ``job.classifier``."""
        if job.classifier is None or job.setting.threat.access != "gradients":
            return {}
        attacks = {title: attack.function for title, attack in self.attacks.items()}
        sources = {search: get_classifier_search(search, attacks.get(search.attack)) for search in searches}
        return {search: source for search, source in sources.items() if source}

    def list_retry_tasks(self, job: Job) -> dict[Search, tasks.Task | Failure]:
        if isinstance(job.clean, Failure):
            return {}
        paths = {search: task.path for search, task in job.searches.items() if not isinstance(task, Failure)}
        retries = list_retries(read_outcome(job.clean.path), {search: read_outcome(paths[search]) for search in paths})
        return {search: job.create_task(tasks.RetryTask, search) for search in retries}

    def list_white_box_tasks(self, job: Job) -> dict[Search, tasks.Task | Failure]:
        threat = job.setting.threat.model_copy(update={"access": "gradients"})
        white_box_job = Job(job.row, replace(job.setting, threat=threat))
        white_box_job.checkpoint = job.checkpoint
        searches = list_searches(["auto"], self.goals, (), has_detector=False)
        return {search: white_box_job.create_task(tasks.WhiteBoxTask, search) for search in searches}

    def create_proof_task(self, job: Job, curve_goals: tuple[GoalName, ...]) -> tasks.Task | Failure:
        success_masks = {}
        for goal in self.goals:
            if isinstance(completed := job.searches[Search("auto", goal, "column")], Failure):
                return completed
            success_masks[goal] = ~read_outcome(completed.path).robust
        return job.create_task(tasks.ProofTask, success_masks, self.file.requires_proof(job.row), curve_goals)


def _compute_model_checksums(file: AuditFile, directory: Path) -> dict[str, str]:
    """Return the checksum of each model file that exists, and of each external data file of an ONNX model."""
    names = [name for spec in file.model for name in spec.files]
    names += [(Path(name).parent / part).as_posix() for name in names for part in list_external_data(directory / name)]
    return {name: compute_checksum(path) for name in names if (path := directory / Path(name).expanduser()).is_file()}


def _load_user_model(name: str, loader: Callable[..., nn.Module], data: Dataset, label_map: LabelMap) -> nn.Module:
    try:
        with seed_generators(0) as generator:
            model = loader(data, generator)
            with preserve_state(model):
                check_plausibility(model, data, label_map)
    except InputError as error:
        raise InputError(f"The model {name!r}: {error}") from error
    return model


def _check_threats_and_requirements(file: AuditFile, data: Dataset) -> None:
    if file.sensor:
        resolve_sensor_noise(file.sensor, data)
    for section in file.threat:
        if section.at == "sensor":
            try:
                resolve_threat(data, section)
                if section.poison is not None:
                    count_poisoned_examples(data, section.poison)
            except InputError as error:
                raise InputError(f"The threat {section.name!r}: {error}") from None
    for number, requirement in enumerate(file.require, 1):
        key = f"require[{number}]"
        if requirement.goal in GOALS[1:] and not data.healthy:
            raise InputError(f"{key}.goal: {requirement.goal} needs to know the healthy classes: set data.healthy.")
        for name in requirement.classes or ():
            if name not in data.classes:
                raise InputError(f"{key}.classes: the data has no class {name!r}. {suggest_choice(name, data.classes)}")
