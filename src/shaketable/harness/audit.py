"""Runs the matrix of an audit file and writes its report: ``shaketable.audit``."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from platform import python_version
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from shaketable.attacks.poisoning import LabelFlip
from shaketable.attacks.scenario import Profile
from shaketable.core.goal import Goal
from shaketable.core.torch_settings import configure_torch
from shaketable.errors import InputError, import_extra
from shaketable.harness.aggregation.results import aggregate_results, summarize_data
from shaketable.harness.config.alarm_rules import build_sequences
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.config.user_code import use_import_directory
from shaketable.harness.execution.cluster import Cluster
from shaketable.harness.execution.evidence_export import EvidenceExporter, export_audit_file, export_test_set
from shaketable.harness.execution.plan import CompletedTask, Job, Plan
from shaketable.harness.execution.scheduler import ProgressCallback, TaskScheduler
from shaketable.harness.execution.tasks import POISON_ATTACKS
from shaketable.harness.execution.worker import TaskWorker
from shaketable.harness.runner.inputs import resolve_device
from shaketable.harness.storage.evidence import AUDIT_FILE, INDEX_FILE, TEST_FILE, EvidenceIndex
from shaketable.harness.storage.redaction import redact_path, redact_text
from shaketable.harness.storage.task_cache import TaskCache
from shaketable.records.files import Contents, compute_checksum
from shaketable.records.results import AttackSummary, DataSummary, Provenance, Results
from shaketable.records.terms import GoalName
from shaketable.records.verdicts import check_test_set_size
from shaketable.reports import folder, tables
from shaketable.reports.hardening import list_final_verdicts
from shaketable.reports.output_lock import lock_output_directory

if TYPE_CHECKING:
    from pandas import DataFrame

PathArgument = str | PathLike[str]

REPORTED_LIBRARIES = "shaketable", "torch", "numpy", "scipy"
MAX_WORKER_COUNT = 256


class Audit(Results):
    """The results of an audit, with tables computed from them."""

    @property
    def passed(self) -> bool:
        """Whether every requirement passed, and no cell ended in an error. After ``harden``, for the hardened model."""
        has_error = any(cell.status == "error" for cell in self.cells)
        return not has_error and all(result.verdict == "pass" for result in list_final_verdicts(self))

    def table(self, threat: str | None = None, goal: GoalName = "any") -> "DataFrame":
        """Return the robustness by model and defence under ``threat``, which defaults to the first."""
        return tables.robustness_table(self, threat or self.threats[0].name, goal)

    @property
    def cell_table(self) -> "DataFrame":
        return tables.cells_frame(self)

    @property
    def verdict_table(self) -> "DataFrame":
        return tables.verdicts_frame(self)


def audit(
    path: PathArgument | AuditFile,
    out: PathArgument | None = None,
    *,
    store: PathArgument | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    progress: bool = True,
) -> Audit:
    """Run an audit file, and write its report to the directory ``out`` if there is one.

    Args:
        store: The directory of the task cache. By default it is inside ``out``.
        overwrite: Whether the report may replace that of another audit.
        workers: The number of local processes that run the tasks.
        scheduler: The address of a Dask scheduler whose workers run the tasks instead.
        device: By default the CPU, or a worker's GPU if it has one.

    Raises:
        InputError: The audit file or its data is invalid. This is checked before any training.
    """
    file = path if isinstance(path, AuditFile) else AuditFile.from_path(Path(path))
    options: dict[str, Any] = {"workers": workers, "scheduler": scheduler, "device": device, "progress": progress}
    with open_audit(file, out, store=store, overwrite=overwrite, **options) as run:
        jobs = run.run_jobs(run.plan)
        results, files = run.collect_results(run.plan, jobs)
        if out is not None:
            run.write_report(results, files, Path(out))
    return results


@dataclass(frozen=True)
class AuditRun:
    """An audit with its data loaded and its cache open. It runs ``plan``, or any plan that is derived from it."""

    plan: Plan
    cache: TaskCache
    relative_path: str
    start_time: float
    device: torch.device
    """The device of the tasks that run in this process."""
    cluster_options: tuple[int | None, str | None, str | None]
    """The ``workers``, ``scheduler`` and ``device`` arguments of ``audit``."""
    console: Console
    progress: bool

    def run_jobs(self, plan: Plan) -> list[Job]:
        with (
            Cluster(plan, *self.cluster_options) as cluster,
            _show_progress(self.console, self.progress) as report_progress,
        ):
            executor = cluster.run_tasks if any(self.cluster_options[:2]) else None
            return TaskScheduler(TaskWorker(plan, self.device), self.cache, executor, report_progress).run_jobs()

    def collect_results(self, plan: Plan, jobs: list[Job]) -> tuple[Audit, dict[str, Contents]]:
        """Return the results, and the evidence files by their names in the output directory."""
        file, files = plan.file, EvidenceExporter(plan, jobs, self.cache.temporary_directory).files
        aggregated, wav_files = aggregate_results(file, plan.data, files)
        results = Audit(
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions={"python": python_version()} | {name: version(name) for name in REPORTED_LIBRARIES},
            seeds=file.all_seeds,
            seconds=time.perf_counter() - self.start_time,
            data=_redact_data_summary(summarize_data(plan.data, file.data.title)),
            attacks=tuple(_summarize_attacks(plan, {cell.attack for cell in aggregated.cells})),
            provenance=_build_provenance(plan, _describe_location(self.relative_path), jobs),
            **aggregated._asdict(),
        )
        index = EvidenceIndex(
            **{name: getattr(results, name) for name in ("versions", "provenance", "attacks")},
            data=results.data.copy_with(labels=(), groups=None),
            drive=plan.data.drive,
            entries=tuple(files.entries),
        )
        evidence: dict[str, Contents] = {
            AUDIT_FILE: export_audit_file(file),
            INDEX_FILE: index.model_dump_json(indent=1).encode(),
        }
        return results, evidence | files.contents | wav_files

    def write_report(self, results: Results, files: dict[str, Contents], output_directory: Path) -> None:
        folder.write_report(results, output_directory, {TEST_FILE: export_test_set(self.plan, self.cache)} | files)


@contextmanager
def open_audit(
    file: AuditFile,
    out: PathArgument | None,
    *,
    store: PathArgument | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
    progress: bool = True,
) -> Iterator[AuditRun]:
    """Check the arguments of ``audit``, load the data and the user's models, and lock ``out``."""
    start_time, console = time.perf_counter(), Console(stderr=True)
    relative_path = file.path.name if out is None else _compute_relative_path(file.path, Path(out))
    if workers is not None and scheduler is not None:
        raise InputError("Set workers or scheduler, not both.")
    if workers is not None and not 1 <= workers <= MAX_WORKER_COUNT:
        raise InputError(f"There can be 1 to {MAX_WORKER_COUNT} workers, not {workers}.")
    if workers or scheduler:
        import_extra("distributed", "cluster")
    local_device = resolve_device("cpu" if scheduler or device is None else device)

    def check_output_directory(output_directory: Path) -> None:
        folder.check_links(output_directory)
        if not overwrite:
            folder.check_output_directory(output_directory, lambda earlier: _is_rerun(file, relative_path, earlier))

    if out is not None:
        check_output_directory(Path(out))
    with configure_torch(), use_import_directory(file.path.parent), ExitStack() as stack:
        plan = Plan.from_config(file)
        if out is None:
            cache_directory = Path(stack.enter_context(TemporaryDirectory()))
        else:
            cache_directory = stack.enter_context(lock_output_directory(Path(out)))
            check_output_directory(Path(out))  # another audit may have finished while the data was loading
            folder.check_inputs_preserved(Path(out), list_input_paths(plan))
        for warning in _list_test_size_warnings(plan):
            console.out(warning, highlight=False)
        cache = stack.enter_context(TaskCache.open_directory(Path(store or cache_directory)))
        yield AuditRun(
            plan, cache, relative_path, start_time, local_device, (workers, scheduler, device), console, progress
        )


def list_input_paths(plan: Plan) -> list[Path]:
    """Return the audit file, and the user's model files and code."""
    return [plan.file.path, *(plan.base_directory / Path(name).expanduser() for name in plan.file_checksums)]


def _is_rerun(file: AuditFile, relative_path: str, earlier: Results) -> bool:
    """Return whether ``earlier`` came from this audit file, edited or moved. Format 1 does not name its file."""
    if provenance := earlier.provenance:
        # Format 2 stored the path and the text unredacted.
        has_same_location = provenance.audit in (_describe_location(relative_path), relative_path)
        return has_same_location or provenance.audit_sha256 in (compute_checksum(export_audit_file(file)), file.sha256)
    return earlier.data.source == file.data.title and {cell.row for cell in earlier.cells} <= set(file.rows)


def _compute_relative_path(audit_file: Path, output_directory: Path) -> str:
    try:
        return Path(os.path.relpath(audit_file.resolve(), output_directory.resolve())).as_posix()
    except ValueError:  # on another drive
        return audit_file.resolve().as_posix()


def _describe_location(relative_path: str) -> str:
    """Return an identifier for the audit file's location that names no directory."""
    directory, _, name = relative_path.rpartition("/")
    return f"[{compute_checksum(os.fsencode(directory))[:8]}]/{name}" if directory.strip("./") else relative_path


def _redact_data_summary(summary: DataSummary) -> DataSummary:
    recordings = tuple(redact_text(redact_path(name)) for name in summary.recordings)
    return summary.copy_with(description=redact_text(summary.description), recordings=recordings)


def _list_test_size_warnings(plan: Plan) -> Iterator[str]:
    data, test = plan.data, plan.data.test
    for number, section in enumerate(plan.file.require, 1):
        for rule in dict.fromkeys(
            model.alarm_rule for model in plan.file.model if section.model in (None, model.title)
        ):
            applies = Goal(section.goal, len(data.classes), data.healthy).is_applicable(test.y)
            if sequences := build_sequences(rule, test, data.healthy):
                applies = applies & torch.from_numpy(sequences.is_first)
            groups = None if test.groups is None else test.groups[applies].numpy()
            if cause := check_test_set_size(section.requirement, test.y[applies].numpy(), groups, data.classes, rule):
                yield f"warning: the test set is too small for require[{number}] ever to pass. {cause}"


@contextmanager
def _show_progress(console: Console, is_enabled: bool) -> Iterator[ProgressCallback]:
    """Show a progress bar on a terminal, and otherwise print a line at most every five seconds."""
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not (is_enabled and console.is_terminal)) as bar:
        bar_id, last_print_time = bar.add_task(""), 0.0

        def report_progress(description: str, finished_count: int, task_count: int) -> None:
            nonlocal last_print_time
            bar.update(bar_id, description=description, completed=finished_count, total=task_count)
            if is_enabled and description and not console.is_terminal and time.monotonic() > last_print_time + 5:
                console.out(f"{description} ({finished_count} of {task_count})", highlight=False)
                last_print_time = time.monotonic()

        yield report_progress


def _summarize_attacks(plan: Plan, titles: set[str]) -> Iterator[AttackSummary]:
    attacks = dict.fromkeys(POISON_ATTACKS, LabelFlip) | {
        title: attack.function for title, attack in plan.attacks.items()
    }
    for title, attack in attacks.items():
        if title in titles:
            profile, keys = Profile.from_attack(attack), ("access", "scope", "specificity", "frequency")
            yield AttackSummary(name=title, **{key: getattr(profile, key) for key in keys})


def _build_provenance(plan: Plan, location: str, jobs: list[Job]) -> Provenance:
    tasks = (task for job in jobs for task in (job.clean, *job.searches.values()) if isinstance(task, CompletedTask))
    code_checksums = "".join(plan.code.checksums.values())
    return Provenance(
        audit=location,
        audit_sha256=compute_checksum(export_audit_file(plan.file)),
        data_sha256=plan.data.checksum,
        test_sha256=plan.data.test.checksum,
        code_sha256=compute_checksum(code_checksums.encode()) if code_checksums else None,
        files={redact_path(path): digest for path, digest in plan.file_checksums.items()},
        split=plan.file.data.get_split(),
        hardware="; ".join(sorted({task.result.hardware for task in tasks})),
    )
