"""Collects the archives and models of finished jobs as a report's evidence, with local paths redacted."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from shaketable.core.seeding import seed_generators
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.execution.plan import CompletedTask, Job, Plan
from shaketable.harness.execution.worker import ModelCheckpoint
from shaketable.harness.runner.searches import Search
from shaketable.harness.storage import redaction
from shaketable.harness.storage.archive import ArchiveWriter
from shaketable.harness.storage.evidence import (
    RETRY_ROLE,
    EvidenceEntry,
    EvidenceFiles,
    FileOrFailure,
    ModelRecord,
    SearchRecord,
)
from shaketable.harness.storage.task_cache import CacheKey, TaskCache
from shaketable.harness.storage.task_results import Failure, catch_failure
from shaketable.models.serialization.files import deserialize_model
from shaketable.records.files import compute_checksum
from shaketable.records.messages import Message
from shaketable.records.terms import WHITE_BOX


class EvidenceExporter:
    """Assigns each file of ``jobs`` its name in the output directory. The result is ``files``."""

    def __init__(self, plan: Plan, jobs: Sequence[Job], temporary_directory: Path) -> None:
        self._plan, self._temporary_directory, self._name_counts = plan, temporary_directory, Counter[str]()
        self._model_names: dict[str, str] = {}
        """The first file name of each saved model, by checksum."""
        self.files = EvidenceFiles([], {})
        self.files.entries += map(self._export_job, jobs)

    def _export_job(self, job: Job) -> EvidenceEntry:
        row, setting = job.row, job.setting
        stem = self._reserve_name("", row.model, row.defense, row.threat, setting.poison, f"seed{setting.seed}")

        def export_archive(completed: CompletedTask[Any] | Failure, *labels: str | None) -> FileOrFailure:
            if isinstance(completed, Failure):
                return Failure(completed.status, redaction.redact_message(completed.reason))
            name = self._reserve_name(f"evidence/{stem}/", *labels) + ".npz"
            self.files.contents[name] = redaction.redact_archive(completed.path, self._temporary_directory)
            return name

        def export_searches(
            searches: Mapping[Search, CompletedTask[Any] | Failure], prefix: str | None = None
        ) -> Iterator[SearchRecord]:
            for search, completed in searches.items():
                labels = prefix, search.attack, search.goal, "retry" if search.role == RETRY_ROLE else None
                yield SearchRecord(**search._asdict(), file=export_archive(completed, *labels))

        return EvidenceEntry(
            **dict(row),
            seed=setting.seed,
            poison=setting.poison,
            tested_model=None
            if isinstance(job.checkpoint, Failure)
            else self._export_model(job.checkpoint, stem, is_shared=bool(setting.threat.fault)),
            clean_file=export_archive(job.clean, "clean"),
            proof_file=None if job.proof is None else export_archive(job.proof, "proof"),
            searches=tuple(export_searches(job.searches)),
            white_box_searches=tuple(export_searches(job.white_box_searches, WHITE_BOX)),
        )

    def _export_model(self, checkpoint: ModelCheckpoint, stem: str, is_shared: bool) -> ModelRecord:
        """A model whose output changes when its paths are redacted is left out of the report.

        With ``is_shared``, the file of an earlier row with the same model is reused.
        """
        result, name, checksum = checkpoint.result, None, None
        reason = None if result.unsaved_reason is None else redaction.redact_message(result.unsaved_reason)
        if isinstance(original := checkpoint.model, bytes):
            redacted = redaction.redact_saved_model(original)
            failure = None if redacted is original else catch_failure(self._assert_same_outputs, redacted, original)
            if failure:
                reason = Message("model-depends-on-path")
            else:
                name, checksum = f"defended/{stem}.safetensors", compute_checksum(redacted)
                first_name = self._model_names.setdefault(checksum, name)
                name = first_name if is_shared else name
                self.files.contents[name] = redacted
        return ModelRecord(
            file=name, sha256=checksum, unsaved_reason=reason, classes=result.classes, seconds=result.seconds
        )

    def _assert_same_outputs(self, *saved_models: bytes) -> None:
        outputs = []
        for saved_model in saved_models:
            model = deserialize_model(saved_model, self._plan.code.packages)
            with torch.no_grad(), seed_generators(0):
                outputs.append(model(self._plan.data.test.x[:8].clone()))
        torch.testing.assert_close(*outputs, rtol=0, atol=0, equal_nan=True)

    def _reserve_name(self, prefix: str, *labels: str | None) -> str:
        """Return a portable file name made of ``labels``, with a number if an earlier name has the same slugs."""
        name = prefix + "_".join(_make_slug(label) for label in labels if label)
        self._name_counts[name] += 1
        return name if (count := self._name_counts[name]) == 1 else f"{name}.{count}"


def export_audit_file(file: AuditFile) -> bytes:
    """Return the text of ``file`` with its paths redacted. Labels stay as written, even if they look like paths."""
    labels = {
        *(spec.title for spec in file.components),
        *(stack.title for stack in file.matrix.defenses),
        *(threat.name for threat in file.threat),
        *(name for requirement in file.require for name in requirement.classes or ()),
    }
    return redaction.redact_toml(file.text.decode(), labels).encode()


def export_test_set(plan: Plan, cache: TaskCache) -> Path:
    """Return the path of an archive with the test examples, labels and groups."""
    test = plan.data.test
    if (path := cache.find_entry(key := CacheKey.from_parts("test", test.checksum))) is not None:
        return path
    with ArchiveWriter.create_file(cache.get_temporary_path(key), key.digest) as archive:
        for name, values in {"x": test.x, "y": test.y, "groups": test.groups, "values": test.values}.items():
            if values is not None:
                archive.write_array(name, values.numpy())
    return cache.commit_entry(key)


def _make_slug(label: str) -> str:
    """Return at most 40 lower-case ASCII characters that start with a letter or a digit."""
    unaccented = "".join(char for char in unicodedata.normalize("NFKD", label) if not unicodedata.combining(char))
    return re.sub(r"[^a-z0-9+-]+", "-", unaccented.casefold()).lstrip("+-")[:40] or "unnamed"
