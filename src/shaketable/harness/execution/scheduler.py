"""Runs the rounds of each job: training, defences, clean evaluation, searches, and then retries and proofs.

A job starts its next round as soon as its own tasks have finished, so no worker waits for the slowest job.

A task is looked up in the cache before it is run. A task on a model is keyed by that model's content, not by how it
was built, so a result is never reused for other weights. If the model contains user code, its content includes the
fingerprint of its computation. A task that runs any other user code is never reused by another run.
"""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from shaketable.harness.execution import tasks
from shaketable.harness.execution.plan import CompletedTask, Job, Plan
from shaketable.harness.execution.tasks import Task, TaskOutput
from shaketable.harness.execution.worker import ModelCheckpoint, TaskWorker
from shaketable.harness.runner.searches import Search
from shaketable.harness.storage.archive import read_failure, read_model, read_result
from shaketable.harness.storage.task_cache import CacheKey, TaskCache
from shaketable.harness.storage.task_results import Failure, ModelResult

TaskQueue = deque[tuple[Task, Path]]
Executor = Callable[[TaskQueue], Iterator[tuple[Task, TaskOutput]]]
"""Runs the queue's tasks in any order, and writes the archive of each to its path. Each output may add to the queue."""
ProgressCallback = Callable[[str, int, int], None]
"""Takes a description, the number of finished tasks, and the number of tasks that have been scheduled so far."""

type Completion = CompletedTask[Any] | Failure
type Coroutine[Result] = Generator[tuple[str, dict[CacheKey, Task]], None, Result]
"""Yields the title and the tasks of each round, and is resumed when all of those tasks have finished."""


class TaskScheduler:
    """Runs tasks on ``executor`` if there is one, and otherwise on ``worker`` in this process."""

    def __init__(
        self,
        worker: TaskWorker,
        cache: TaskCache,
        executor: Executor | None = None,
        report_progress: ProgressCallback = lambda *_: None,
    ) -> None:
        self.plan: Plan = worker.plan
        self.worker, self.cache, self.report_progress = worker, cache, report_progress
        self.executor = executor or self._run_locally
        self._completed: dict[CacheKey, Completion] = {}

    def run_jobs(self) -> list[Job]:
        user_models = self._import_models(jobs := self.plan.list_jobs())
        steps = self._attack_job, self._prove_job
        self._run_coroutines(
            (step(job, user_models.get(job.row.model)) for job in jobs for step in steps), self.executor
        )
        self._run_coroutines([self._run_white_box_searches(jobs)], self.executor)
        return jobs

    def build_models(self) -> list[Job]:
        """Return every job, with the checkpoint of its trained and defended model."""
        user_models = self._import_models(jobs := self.plan.list_jobs())
        self._run_coroutines((self._build_model(job, user_models.get(job.row.model)) for job in jobs), self.executor)
        return jobs

    def _import_models(self, jobs: list[Job]) -> dict[str, ModelCheckpoint | Failure]:
        """Return the user's trained models by title. They are saved in this process, which loaded them."""
        user_models = {}

        def import_models() -> Coroutine[None]:
            import_tasks = {job.row.model: self.plan.create_import_task(job) for job in jobs}
            for title, completed in (yield from self._run_round("", import_tasks)).items():
                user_models[title] = _create_checkpoint(completed, self.plan.models[title].code_checksums)

        self._run_coroutines([import_models()], self._run_locally)
        return user_models

    def _build_model(self, job: Job, user_model: ModelCheckpoint | Failure | None) -> Coroutine[None]:
        """Build a defence once for each attack surface, and again for each other threat if it read its threat."""
        plan = self.plan
        if training_task := plan.create_training_task(job, user_model):
            trained = yield from self._run_task("Training", training_task)
            job.checkpoint = _create_checkpoint(trained, plan.models[job.row.model].code_checksums)
        elif user_model:
            job.checkpoint = user_model
        for index, defense in enumerate(plan.defenses[job.row.defense]):
            if isinstance(job.checkpoint, Failure):
                return
            defended = yield from self._run_task(
                "Defending", plan.create_defense_task(job, index, not job.setting.poison)
            )
            capabilities = plan.get_defense_setting(job).capabilities
            if isinstance(defended, Failure) or defended.result.attacker_capabilities not in (None, capabilities):
                defended = yield from self._run_task("Defending", plan.create_defense_task(job, index, False))
            is_detector_only = not isinstance(defended, Failure) and defended.result.is_detector_only
            job.classifier = job.checkpoint if is_detector_only else None
            job.checkpoint = _create_checkpoint(defended, job.checkpoint.code_checksums + defense.code_checksums)

    def _prepare_searches(
        self, job: Job, user_model: ModelCheckpoint | Failure | None
    ) -> Coroutine[dict[Search, Task | Failure]]:
        """Build and evaluate the job's model, and return its first round of searches."""
        yield from self._build_model(job, user_model)
        job.clean = yield from self._run_task("Evaluating", job.create_task(tasks.CleanEvaluationTask))
        return self.plan.list_search_tasks(job)

    def _attack_job(self, job: Job, user_model: ModelCheckpoint | Failure | None) -> Coroutine[None]:
        plan, search_tasks = self.plan, (yield from self._prepare_searches(job, user_model))
        classifier_searches = plan.list_classifier_searches(job, search_tasks)
        own_tasks = {search: task for search, task in search_tasks.items() if search not in classifier_searches}
        yield from self._run_searches(job, own_tasks)
        if classifier_searches:
            yield from self._replay_classifier_searches(job, search_tasks, classifier_searches)
        job.searches = {search: job.searches[search] for search in search_tasks}  # the order of the report's cells
        job.searches |= yield from self._run_round("Attacking again", plan.list_retry_tasks(job))

    def _prove_job(self, job: Job, user_model: ModelCheckpoint | Failure | None) -> Coroutine[None]:
        """Start the proof as soon as ``auto`` has finished. The tasks before it are those of ``_attack_job``."""
        if job.setting.poison:  # a training-time threat has no proofs
            return
        search_tasks = yield from self._prepare_searches(copy := Job(job.row, job.setting), user_model)
        yield from self._run_searches(copy, {key: task for key, task in search_tasks.items() if key.attack == "auto"})
        curve_goals = tuple(search.goal for search in search_tasks if search.role == "curve")
        job.proof = yield from self._run_task("Proving", self.plan.create_proof_task(copy, curve_goals))

    def _run_searches(self, job: Job, search_tasks: Mapping[Search, Task | Failure]) -> Coroutine[None]:
        """Fill ``job.searches``. A search whose results others reuse runs in an earlier round."""
        sources = {search: self.plan.get_source_search(job, search, search_tasks) for search in search_tasks}
        source_tasks = {search: task for search, task in search_tasks.items() if search in sources.values()}
        job.searches = yield from self._run_round("Attacking", source_tasks)
        attached = {search: job.attach_source(task, sources[search]) for search, task in search_tasks.items()}
        job.searches = yield from self._run_round("Attacking", attached)

    def _replay_classifier_searches(
        self, job: Job, search_tasks: Mapping[Search, Task | Failure], sources: Mapping[Search, Search]
    ) -> Coroutine[None]:
        """Run the searches that ignore the detector on ``job.classifier``, and evaluate their signals on the job.

        Their tasks have the keys of the row without the detector, so they run once if the audit has that row.
        """
        assert job.classifier is not None
        classifier_job = Job(job.row, job.setting)
        classifier_job.checkpoint = job.classifier
        clean = yield from self._run_task("Evaluating", classifier_job.create_task(tasks.CleanEvaluationTask))
        if not isinstance(clean, Failure) and not clean.result.has_detector:
            source_tasks = {source: classifier_job.create_task(tasks.AttackTask, source) for source in sources.values()}
            yield from self._run_searches(classifier_job, source_tasks)
        replay_tasks = {
            search: classifier_job.attach_source(search_tasks[search], source, tasks.ReplayTask)
            for search, source in sources.items()
        }
        job.searches |= yield from self._run_round("Attacking", replay_tasks)

    def _run_white_box_searches(self, jobs: list[Job]) -> Coroutine[None]:
        """Give each job without gradients the searches of a job with gradients at its budget, or else run ``auto``."""
        evasion_jobs = [job for job in jobs if not job.setting.poison]
        finished = {job.budget_key: job.searches for job in evasion_jobs if job.setting.threat.access == "gradients"}
        pending = {job.budget_key: job for job in evasion_jobs if job.budget_key not in finished}
        search_tasks = {
            (key, search): task
            for key, job in pending.items()
            for search, task in self.plan.list_white_box_tasks(job).items()
        }
        for (key, search), completed in (yield from self._run_round("Attacking with gradients", search_tasks)).items():
            finished.setdefault(key, {})[search] = completed
        for job in evasion_jobs:
            if job.setting.threat.access != "gradients":
                job.white_box_searches = finished[job.budget_key]

    def _run_task(self, title: str, task: Task | Failure) -> Coroutine[Completion]:
        return (yield from self._run_round(title, {None: task}))[None]

    def _run_round[Name: Hashable](
        self, title: str, named_tasks: Mapping[Name, Task | Failure | None]
    ) -> Coroutine[dict[Name, Completion]]:
        """Return the result of each task. A failure passes through; None is omitted."""
        keys = {task: task.compute_key(self.plan) for task in named_tasks.values() if isinstance(task, Task)}
        yield title, {key: task for task, key in keys.items()}
        return {
            name: self._completed[keys[task]] if isinstance(task, Task) else task
            for name, task in named_tasks.items()
            if task
        }

    def _run_coroutines(self, coroutines: Iterable[Coroutine[None]], executor: Executor) -> None:
        """Run ``coroutines`` to their ends. A task that is not in the cache runs once, however many wait for it."""
        cache, queue, task_count = self.cache, TaskQueue(), 0
        running: dict[Task, tuple[CacheKey, str]] = {}
        waiting: dict[CacheKey, list[tuple[Coroutine[None], set[CacheKey]]]] = {}
        """For a running task, the coroutines that wait for it, each with the unfinished keys of its round."""

        def resume_coroutine(coroutine: Coroutine[None]) -> None:
            nonlocal task_count
            for title, round_tasks in coroutine:
                unfinished: set[CacheKey] = set()
                for key, task in round_tasks.items():
                    if key not in waiting:
                        if self._load_result(task, key):
                            continue
                        queue.append((task, cache.get_temporary_path(key)))
                        running[task], task_count = (key, title), task_count + 1
                    unfinished.add(key)
                    waiting.setdefault(key, []).append((coroutine, unfinished))
                if unfinished:
                    return

        for coroutine in coroutines:
            resume_coroutine(coroutine)
        if not queue:
            return
        self.report_progress(running[queue[0][0]][1], 0, task_count)
        for finished_count, (task, output) in enumerate(executor(queue), 1):
            key, title = running.pop(task)
            self._store_result(task, key, output)
            for coroutine, unfinished in waiting.pop(key):
                unfinished.remove(key)
                if not unfinished:
                    resume_coroutine(coroutine)
            self.report_progress(title and f"{title}: {task.title} is done", finished_count, task_count)

    def _run_locally(self, queue: TaskQueue) -> Iterator[tuple[Task, TaskOutput]]:
        while queue:
            task, path = queue.popleft()
            yield task, task.write_archive(self.worker, path)

    def _load_result(self, task: Task, key: CacheKey) -> bool:
        """Return whether ``task`` has finished in this run, or in an earlier one whose result is in the cache."""
        if key not in self._completed and key.is_persistent and (path := self.cache.find_entry(key)):
            self._read_entry(task, key, path)
        return key in self._completed

    def _store_result(self, task: Task, key: CacheKey, output: TaskOutput) -> None:
        if output.is_cacheable:
            self._read_entry(task, key, self.cache.commit_entry(key))
        elif isinstance(output.result, Failure):
            self._completed[key] = output.result
        else:
            self._completed[key] = CompletedTask(key, self.cache.get_temporary_path(key), output.result)

    def _read_entry(self, task: Task, key: CacheKey, path: Path) -> None:
        self._completed[key] = read_failure(path) or CompletedTask(key, path, read_result(path, task.result_type))


def _create_checkpoint(
    completed: CompletedTask[ModelResult] | Failure, code_checksums: tuple[str, ...]
) -> ModelCheckpoint | Failure:
    """The key is persistent only if the saved file and the fingerprint determine what the model computes."""
    if isinstance(completed, Failure):
        return completed
    result = completed.result
    model = read_model(completed.path) if result.unsaved_model is None else result.unsaved_model
    key = completed.key._replace(is_persistent=False)
    if isinstance(model, bytes) and result.is_self_contained and not (code_checksums and result.fingerprint is None):
        key = CacheKey.from_parts(sha256(model).hexdigest(), *code_checksums, result.fingerprint)
    return ModelCheckpoint(key, model, code_checksums, result)
