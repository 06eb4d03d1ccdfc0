"""Checks that a report's results follow from its evidence: ``shaketable verify``."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import product
from os import PathLike
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

import torch

from shaketable.core.examples import Dataset, Examples
from shaketable.core.torch_settings import configure_torch
from shaketable.errors import InputError
from shaketable.harness.aggregation.results import aggregate_results, summarize_data
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.config.user_code import UserCode, use_import_directory
from shaketable.harness.execution.plan import Plan
from shaketable.harness.execution.scheduler import TaskScheduler
from shaketable.harness.execution.worker import ModelCheckpoint, TaskWorker
from shaketable.harness.hardening.model_files import verify_model_files
from shaketable.harness.replay import Replay
from shaketable.harness.storage.archive import read_arrays
from shaketable.harness.storage.evidence import AUDIT_FILE, INDEX_FILE, TEST_FILE, EvidenceIndex
from shaketable.harness.storage.redaction import redact_path, redact_text
from shaketable.harness.storage.task_cache import TaskCache
from shaketable.records.faults import SWEEP_NAME
from shaketable.records.files import Contents, compute_checksum, find_regular_file
from shaketable.records.formatting import format_count
from shaketable.records.results import CODES_SUFFIX, FORMAT, Provenance, Results, Row, Verdict
from shaketable.reports import folder

RULE_DEPENDENT_FIELDS = frozenset(
    {"format", "interval", "interval_new_recordings", "error", "reason", "doubts", "notes", "verdicts"}
)
"""Bounds and messages, which an earlier format computed by other rules. Its verdicts are compared separately."""
MEASURED_FIELDS = frozenset({"examples", "robustness", "fallen", "non_finite", "proved", "proof", "curve", "subjects"})
"""Every format with evidence has these, so they are compared even where the stored results omit them."""
CELL_IDENTITY_FIELDS = *Row.model_fields, "attack", "goal"


@dataclass
class Verification:
    differences: list[str] = field(default_factory=list)
    """A sentence for each thing that does not agree."""
    checked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """A sentence for each thing that was not checked."""

    @property
    def agrees(self) -> bool:
        return not self.differences


@configure_torch()
def verify(out: str | PathLike[str], audit: str | PathLike[str] | None = None) -> Verification:
    """Check the files, replay the signals on the models, and compute every figure and verdict again.

    Args:
        audit: The audit file, if you trust it and the code beside it. That code is imported, and the model files are
            compared with those that were audited. Without it, nothing is imported or opened outside ``out``.
    """
    out, report = Path(out), Verification()
    results, listed = folder.open_report(out)
    if results.provenance is None:
        raise InputError(f"{out} has results of format {results.format}, with no evidence. Run the audit again.")
    audit_path = None if audit is None else Path(audit).resolve()
    if audit_path and not audit_path.is_file():
        raise InputError(f"There is no audit file {audit}.")

    required_names = {folder.RESULTS, AUDIT_FILE, INDEX_FILE, TEST_FILE, *folder.RENDERERS}
    paths = {name: path for name in listed.keys() | required_names if (path := find_regular_file(out, name))}
    report.differences += [f"{name} is not listed in {folder.MANIFEST}." for name in sorted(required_names - {*listed})]
    report.differences += _check_checksums(paths, listed, results.provenance)
    report.checked.append(f"{len(listed):,} files against their checksums")
    if audit_path:
        report.differences += _check_user_files(audit_path, results.provenance)
    elif results.provenance.files:
        report.notes.append("The original model files and code were not compared: name the audit file with --audit.")
    if results.format == FORMAT:
        _check_rendered_text(paths, results, report)
    else:
        report.notes.append(
            f"The results have the earlier format {results.format}, so their measurements and verdicts were checked, "
            "but not their confidence bounds, their sentences or the rendered files. `shaketable report` renders "
            "those files again."
        )
    try:
        _recompute_results(paths, results, listed, audit_path, report)
    except Exception as error:
        report.differences.append(f"The evidence cannot be read: {type(error).__name__}: {error}")
    return replace(report, differences=list(dict.fromkeys(report.differences)))


def _check_checksums(paths: dict[str, Path], listed: dict[str, str], provenance: Provenance) -> Iterator[str]:
    for name, digest in listed.items():
        if name not in paths:
            yield f"{name} is missing, or is a link or a special file."
        elif compute_checksum(paths[name]) != digest:
            yield f"{name} does not match its checksum."
    if AUDIT_FILE in paths and compute_checksum(paths[AUDIT_FILE]) != provenance.audit_sha256:
        yield f"{AUDIT_FILE} is not the audit file that the results name."


def _check_user_files(audit_path: Path, provenance: Provenance) -> Iterator[str]:
    """Compare the files under the audit file's directory, or beside a model file that it names, and no others."""
    model_directories = {
        PurePath(name).parent for model in AuditFile.from_path(audit_path).model for name in model.files
    }
    for name, digest in provenance.files.items():
        stored_path = PurePath(name)
        siblings = (directory / stored_path.name for directory in model_directories)
        candidates = [path for path in siblings if stored_path in (path, PurePath(redact_path(path.as_posix())))]
        if not stored_path.anchor and ".." not in stored_path.parts and not name.startswith("~"):
            candidates.append(stored_path)
        paths = (audit_path.parent / Path(candidate).expanduser() for candidate in candidates)
        if any(path.is_file() and compute_checksum(path) != digest for path in paths):
            yield f"{name}, beside the audit file, is no longer what was audited."


def _check_rendered_text(paths: dict[str, Path], results: Results, report: Verification) -> None:
    """Compare the rendered files, and the message text in ``results.json``, with what the stored codes render."""
    stored_version, advice = results.versions.get("shaketable"), ""
    if stored_version == version("shaketable"):
        stored, expected = json.loads(paths[folder.RESULTS].read_bytes()), json.loads(results.model_dump_json())
        report.differences += _compare_message_text(stored, expected, "")
    else:
        advice = f" It is from version {stored_version}: render it again with `shaketable report`."
        report.notes.append(f"The results are from version {stored_version}, so only their message codes were checked.")
    for name, contents in folder.render_reports(results).items():
        if name in paths and paths[name].read_bytes() != contents:
            report.differences.append(f"{name} is not what {folder.RESULTS} renders.{advice}")
    report.checked.append(f"{len(folder.RENDERERS)} forms of the report against the results")


def _compare_message_text(stored: Any, expected: Any, location: str) -> Iterator[str]:
    if isinstance(stored, list) and isinstance(expected, list):
        for index, (stored_item, expected_item) in enumerate(zip(stored, expected, strict=False)):
            yield from _compare_message_text(stored_item, expected_item, f"{location}[{index}]")
    elif isinstance(stored, dict) and isinstance(expected, dict):
        for key in expected:
            if key + CODES_SUFFIX not in expected:
                yield from _compare_message_text(stored.get(key), expected[key], f"{location} {key}".strip())
            elif stored.get(key) != expected[key]:
                yield f"{location} {key}: the text in {folder.RESULTS} is not what its message codes render."


def _recompute_results(
    paths: dict[str, Path], results: Results, listed: dict[str, str], audit_path: Path | None, report: Verification
) -> None:
    for name in sorted({AUDIT_FILE, INDEX_FILE, TEST_FILE} - paths.keys()):
        raise InputError(f"{name} is not a regular file.")
    file, index = AuditFile.from_path(paths[AUDIT_FILE]), EvidenceIndex.from_path(paths[INDEX_FILE])
    data = _read_test_set(paths[TEST_FILE], index)
    contents: dict[str, Contents] = {name: path for name, path in paths.items() if name in listed}
    replay = Replay(list(index.entries), contents, file, data)
    report.differences += _check_index_coverage(replay)
    if results.format == FORMAT:
        report.differences += _check_white_box_coverage(replay)
    with ExitStack() as stack:
        if audit_path is not None:
            stack.enter_context(use_import_directory(audit_path.parent))
            _trust_user_code(replay, audit_path)
        aggregated, wav_files = aggregate_results(file, data, replay)
    report.differences += replay.differences
    if replay.has_missing_model and audit_path is None:
        report.differences.append(
            "A model that is made of its author's code is replayed only if you trust that code: "
            "name the audit file beside it with --audit."
        )
    for name, wav_bytes in wav_files.items():
        if listed.get(name) != compute_checksum(wav_bytes):
            report.differences.append(f"{name} is not the waveform in the evidence.")
    recomputed = results.copy_with(
        **aggregated._asdict(),
        versions=index.versions,
        seeds=file.all_seeds,
        attacks=index.attacks,
        data=summarize_data(data, index.data.source).copy_with(sizes={**index.data.sizes, "test": len(data.test)}),
        provenance=index.provenance.copy_with(test_sha256=data.test.checksum),
    )
    actual, expected = (_drop_message_text(record.model_dump()) for record in (results, recomputed))
    if results.format == FORMAT:
        report.differences += _compare_values(actual, expected, "")
    else:
        stored = results.model_dump(exclude_unset=True)
        report.differences += _compare_values(
            _select_measurements(actual, stored), _select_measurements(expected, stored), ""
        )
        report.differences += _compare_earlier_verdicts(results.verdicts, recomputed.verdicts)
    verify_model_files(results, paths, file.model[0], data, report)
    report.checked.append(f"{replay.signal_count:,} signals against their budgets, and on the models")
    counts = format_count(len(recomputed.cells), "cell"), format_count(len(recomputed.verdicts), "verdict")
    report.checked.append(f"{' and '.join(counts)}, computed again")


def _drop_message_text(value: Any) -> Any:
    """Return a dump in which each message field holds its codes and parameters, and each sequence is a tuple."""
    if isinstance(value, dict):
        keys = [key for key in value if key + CODES_SUFFIX not in value]
        return {key.removesuffix(CODES_SUFFIX): _drop_message_text(value[key]) for key in keys}
    return tuple(map(_drop_message_text, value)) if isinstance(value, list | tuple) else value


def _select_measurements(value: Any, stored: Any) -> Any:
    """Return ``value`` without ``RULE_DEPENDENT_FIELDS``, and without the fields that ``stored`` predates."""
    if isinstance(value, dict) and isinstance(stored, dict):
        keys = [key for key in value if (key in stored or key in MEASURED_FIELDS) and key not in RULE_DEPENDENT_FIELDS]
        return {key: _select_measurements(value[key], stored.get(key)) for key in keys}
    if isinstance(value, tuple) and isinstance(stored, tuple):
        return (*map(_select_measurements, value, stored), *value[len(stored) :])
    return value


def _compare_earlier_verdicts(stored: Sequence[Verdict], recomputed: Sequence[Verdict]) -> Iterator[str]:
    """Pair the verdicts by row and requirement, since the current rules may give one to more rows."""

    def describe_verdict(verdict: Verdict) -> str:
        return f"{verdict.model} + {verdict.defense} under {verdict.threat}, goal {verdict.goal}"

    def get_key(verdict: Verdict) -> object:
        fields = {"goal", "robustness", "confidence", "population", "classes", "evidence"}
        return verdict.row, verdict.goal, verdict.requirement.model_dump(include=fields)

    unpaired = list(recomputed)
    for old in stored:
        new = next((verdict for verdict in unpaired if get_key(verdict) == get_key(old)), None)
        if new is None:
            yield f"{describe_verdict(old)}: the results have a verdict that the audit file does not ask for."
            continue
        unpaired.remove(new)
        if old.verdict != new.verdict:
            change = "pass is not a pass" if old.verdict == "pass" else f"verdict {old.verdict} does not hold"
            yield (
                f"{describe_verdict(old)}: the stored {change} under the current rules, "
                f"which give {new.verdict}. {' '.join(new.reasons[:1])}"
            )
        figures = {"examples", "robustness", "proved"}
        location = f"verdicts ({describe_verdict(old)})"
        yield from _compare_values(old.model_dump(include=figures), new.model_dump(include=figures), location)
    for new in unpaired:
        yield f"{describe_verdict(new)}: the results have no verdict, and the current rules give {new.verdict}."


def _read_test_set(test_path: Path, index: EvidenceIndex) -> Dataset:
    summary = index.data
    x, y, *optional = read_arrays(test_path, "x", "y", "groups", "values")
    tensors = (None if array is None else torch.from_numpy(array) for array in optional)
    test = Examples(torch.from_numpy(x), torch.from_numpy(y), *tensors)
    fields = "classes", "recordings", "rate", "frequencies", "description", "simulated", "unit"
    metadata = {key: getattr(summary, key) for key in (*fields, "target_name", "training_mean")}
    healthy = tuple(map(summary.classes.index, summary.healthy))
    return Dataset(train=test[:0], validation=test[:0], test=test, healthy=healthy, drive=index.drive, **metadata)


def _check_index_coverage(replay: Replay) -> Iterator[str]:
    """Report each row or attack that the audit file requires and the index omits, and each replaced model file."""
    file = replay.file
    indexed = {(entry.seed, entry.row): {search.attack for search in entry.searches} for entry in replay.entries}
    attacks = {"auto", *(spec.title for spec in file.matrix.attacks)} - {"auto-blind"}
    for seed, row in product(file.all_seeds, file.rows):
        threat = file.get_threat(row)
        expected = set() if threat.poison else {SWEEP_NAME} if threat.fault else attacks
        if (seed, row) not in indexed or expected - indexed[seed, row]:
            yield f"{INDEX_FILE} lacks some tasks of {row.model} + {row.defense} under {row.threat}."
    for model in filter(None, (entry.tested_model for entry in replay.entries)):
        if model.file and compute_checksum(replay.get_path(model.file)) != model.sha256:
            yield f"{model.file} is not the model that was tested."


def _check_white_box_coverage(replay: Replay) -> Iterator[str]:
    """Report each row under a threat without gradients for which the index omits a search with gradients."""
    for entry in replay.entries:
        if not entry.poison and replay.file.get_threat(entry).access != "gradients":
            goals = {search.goal for search in entry.white_box_searches if search.attack == "auto"}
            if goals != {search.goal for search in entry.searches}:
                yield f"{INDEX_FILE} lacks the white-box search of {entry.model} + {entry.defense}, {entry.threat}."


def _trust_user_code(replay: Replay, audit_path: Path) -> None:
    """Trust the modules that the audit file names, and rebuild each model that could not be saved."""
    file = AuditFile.from_path(audit_path)
    modules = [module for spec in file.components for module in spec.modules]
    replay.trusted_packages = UserCode.from_modules(modules, audit_path.parent).packages
    if unsaved := [entry for entry in replay.entries if entry.tested_model and not entry.tested_model.file]:
        worker = TaskWorker(Plan.from_config(file.select_rows([entry.row for entry in unsaved])), torch.device("cpu"))
        with TemporaryDirectory() as directory, TaskCache.open_directory(Path(directory)) as cache:
            for job, entry in product(TaskScheduler(worker, cache).build_models(), unsaved):
                is_match = (job.row, job.setting.seed, job.setting.poison) == (entry.row, entry.seed, entry.poison)
                if is_match and isinstance(job.checkpoint, ModelCheckpoint):
                    replay.rebuilt_models[entry] = worker.load_model(job.checkpoint)


def _compare_values(actual: Any, expected: Any, location: str) -> Iterator[str]:
    """Describe each difference between ``actual``, from the results, and ``expected``, from the evidence."""
    are_tuples = isinstance(actual, tuple) and isinstance(expected, tuple)
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() == expected.keys():
        if "model" in actual:
            location += f" ({', '.join(str(actual[key]) for key in CELL_IDENTITY_FIELDS if key in actual)})"
        for key in actual:
            yield from _compare_values(actual[key], expected[key], f"{location} {key}".strip())
    elif are_tuples and any(isinstance(item, dict) for item in actual + expected):
        if len(actual) != len(expected):
            yield f"{location}: the results have {len(actual)}, and the evidence gives {len(expected)}."
        for actual_item, expected_item in zip(actual, expected, strict=False):
            yield from _compare_values(actual_item, expected_item, location)
    elif not _is_close(actual, expected, 1e-3 if location.startswith(("exhibits", "threats", "landmarks")) else 1e-9):
        yield f"{location}: the results say {_format_value(actual)}, and the evidence gives {_format_value(expected)}."


def _is_close(actual: Any, expected: Any, tolerance: float, scale: float = 0.0) -> bool:
    """Allow for redaction and for rounding, which in a series is relative to its largest value."""
    if isinstance(actual, tuple) and isinstance(expected, tuple) and len(actual) == len(expected):
        scale = max((abs(item) for item in expected if isinstance(item, float)), default=0.0)
        pairs = zip(actual, expected, strict=True)
        return actual == expected or all(_is_close(*pair, tolerance, scale) for pair in pairs)
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=tolerance, abs_tol=tolerance * scale)
    return bool(actual == expected or (isinstance(expected, str) and actual == redact_text(expected)))


def _format_value(value: object) -> str:
    text = repr(value)
    return text if len(text) < 90 else f"{text[:80]}…"
