"""``shaketable.harden``: audits the original, selects a defence, audits that once, and writes the files."""

import os
from collections.abc import Iterator
from pathlib import Path

from shaketable.errors import InputError, translate_write_errors
from shaketable.harness.audit import Audit, AuditRun, PathArgument, list_input_paths, open_audit
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.config.class_matching import get_model_classes, relabel_dataset
from shaketable.harness.execution.plan import Job
from shaketable.harness.execution.worker import ModelCheckpoint, TaskWorker
from shaketable.harness.hardening import plans
from shaketable.harness.hardening.export import export_hardened_model
from shaketable.harness.hardening.model_files import MODEL_FILES, ONNX_FILE, SAVED_MODEL_FILE
from shaketable.harness.hardening.plans import DefendedModel
from shaketable.harness.hardening.selection import Selection, assess_model
from shaketable.harness.storage.redaction import redact_message
from shaketable.harness.storage.task_results import Failure
from shaketable.records.files import Contents, compute_checksum, find_regular_file
from shaketable.records.messages import Message
from shaketable.records.results import Hardening
from shaketable.reports import folder
from shaketable.reports.hardening import list_final_verdicts


def harden(
    path: PathArgument | AuditFile,
    out: PathArgument,
    *,
    model: str | None = None,
    overwrite: bool = False,
    device: str | None = None,
    progress: bool = True,
) -> Audit:
    """Harden a model that misses its requirements, and write it and a report to the directory ``out``.

    The result compares the original with the selected defence on the test data. ``passed`` is about the hardened
    model, and ``hardening`` records the selection.

    Args:
        model: The name of the model to harden, if requirements cover several.
        overwrite: Whether the files may replace those of another audit. The audit's inputs are never replaced.

    Raises:
        InputError: The audit file is invalid, has no requirement for the model, or has no training data.
    """
    file = plans.select_model(path if isinstance(path, AuditFile) else AuditFile.from_path(Path(path)), model)
    output_directory = Path(out)
    with open_audit(file, out, overwrite=overwrite, device=device, progress=progress) as run:
        earlier_paths = _check_model_files(output_directory, list_input_paths(run.plan), overwrite)
        plans.require_sufficient_test_set(file, run.plan.data)
        jobs = run.run_jobs(run.plan)
        results, files = run.collect_results(run.plan, jobs)
        if results.passed and results.verdicts:  # a model that cannot be built has no verdict
            results = results.copy_with(hardening=Hardening(model=file.model[0].title))
        else:
            results, files = _harden_model(run, jobs, results, files)
        with translate_write_errors(output_directory):
            for earlier_path in earlier_paths:
                earlier_path.unlink()
        run.write_report(results, files, output_directory)
    return results


def _check_model_files(output_directory: Path, input_paths: list[Path], overwrite: bool) -> list[Path]:
    """Return the model files in ``output_directory``. They are removed, so that none outlives its report."""
    paths = [path for name in MODEL_FILES if os.path.lexists(path := output_directory / name)]
    manifest, inputs = folder.read_manifest(output_directory), {path.resolve() for path in input_paths}
    for path in paths:
        if path.resolve() in inputs:
            raise InputError(f"The audit reads {path}, which harden would replace. Choose another output directory.")
        is_listed = find_regular_file(output_directory, path.name) and compute_checksum(path) == manifest.get(path.name)
        if not (is_listed or overwrite):
            raise InputError(f"{path} is not from this audit, and would be overwritten. {folder.OVERWRITE_HINT}")
    return paths


def _harden_model(
    run: AuditRun, jobs: list[Job], results: Audit, files: dict[str, Contents]
) -> tuple[Audit, dict[str, Contents]]:
    """Return the final results and files, given those of the original model."""
    name = run.plan.file.model[0].title
    if isinstance(checkpoint := jobs[0].checkpoint, Failure):
        raise InputError(f"The model {name!r} cannot be built. {checkpoint.reason}")
    final = DefendedModel(TaskWorker(run.plan, run.device).load_model(checkpoint))
    data = plans.split_validation_data(run.plan.data, get_model_classes(final.model))
    selection, notes = Selection(run, data, final), []
    if (selected := selection.select_candidate()) and selected.defended:
        final = selected.defended
        plan = plans.create_comparison_plan(run.plan, final)
        for job in (jobs := run.run_jobs(plan)):
            if job.row.defense == final.title and isinstance(job.checkpoint, ModelCheckpoint):
                job.checkpoint.result.seconds = final.training_seconds
        results, files = run.collect_results(plan, jobs)
        notes = _add_saved_model(results, final.title, files)
        graph, export_notes = export_hardened_model(run.plan, data, final, run.cache.temporary_directory)
        files |= {ONNX_FILE: graph} if graph else {}
        notes += [*export_notes, *_list_model_notes(run, results, final)]
    candidates = selection.summarize_candidates(selected)
    record = Hardening(
        model=name,
        defense=selected.title if selected else None,
        validation_count=len(data.test),
        candidates=tuple(item.copy_with(reason=redact_message(item.reason)) for item in candidates),
        notes=tuple(map(redact_message, notes)),
    )
    results = results.copy_with(hardening=record)
    return results.copy_with(hardening=record.copy_with(largest_budgets=_list_budgets(run, results, final))), files


def _add_saved_model(results: Audit, defense: str, files: dict[str, Contents]) -> list[Message]:
    """Add to ``files`` a copy of the very file that the audit tested, and return a note on it."""
    tested = next((model for model in results.tested_models if model.defense == defense), None)
    if tested is None or tested.file is None:
        return [Message("harden-saved-model-omitted"), *(tested.notes if tested else ())]
    files[SAVED_MODEL_FILE] = files[tested.file]
    return [Message("harden-saved-model")]


def _list_model_notes(run: AuditRun, results: Audit, final: DefendedModel) -> Iterator[Message]:
    for tested in [model for model in results.tested_models if model.defense == final.title][:1]:
        trained_labels = set(relabel_dataset(run.plan.data, tested.classes).train.y.tolist())
        if names := [name for label, name in enumerate(tested.classes) if label not in trained_labels]:
            yield Message("harden-classes-untrained", names=names)
        if tested.rejected is not None:
            yield Message("harden-detector")


def _list_budgets(run: AuditRun, results: Audit, final: DefendedModel) -> tuple[Message, ...]:
    """Return the largest budget for each unmet requirement, from the test data. Nothing is selected afterwards."""
    unmet = [(item.requirement, item.threat) for item in list_final_verdicts(results) if item.verdict != "pass"]
    if not unmet:
        return ()
    assessment = assess_model(
        run, plans.sample_test_data(run.plan.data, plans.MAX_VALIDATION_COUNT), final, has_curve=True
    )
    pairs = [
        (section, threat) for section, threat in assessment.requirements if (section.requirement, threat.name) in unmet
    ]
    return tuple(filter(None, (assessment.describe_largest_budget(*pair) for pair in pairs)))
