"""A report's evidence: the index of each tested model's task archives, and read access to those archives."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from shaketable.errors import InputError
from shaketable.harness.storage import archive
from shaketable.harness.storage.migration import migrate_index
from shaketable.harness.storage.task_results import CleanResult, CurveResult, Failure
from shaketable.records.files import Contents
from shaketable.records.messages import Message
from shaketable.records.outcome import IntArray, Outcome, Proof
from shaketable.records.results import FORMAT, AttackSummary, DataSummary, NoiseSensitivity, Provenance, Record, Row
from shaketable.records.terms import GoalName

AUDIT_FILE, INDEX_FILE, TEST_FILE = "evidence/as-audited.toml", "evidence/index.json", "evidence/test.npz"

FileOrFailure = str | Failure
"""A path relative to the output directory, or why the task wrote no file."""
Role = Literal["column", "retry", "curve"]
"""An attack of the matrix, the second run of ``auto``, or a minimum-perturbation search that ignores the budget."""
RETRY_ROLE: Role = "retry"


class SearchRecord(Record):
    attack: str
    goal: GoalName
    file: FileOrFailure
    role: Role


class ModelRecord(BaseModel, frozen=True, extra="forbid"):
    file: str | None
    sha256: str | None
    unsaved_reason: Message | None
    classes: tuple[str, ...] | None
    """The class of each output, if the model states them."""
    seconds: float


class EvidenceEntry(Row):
    """The files of one tested model. A row has one entry for each seed and poisoning attack."""

    seed: int
    poison: str | None
    tested_model: ModelRecord | None
    """None if the model could not be built."""
    clean_file: FileOrFailure
    searches: tuple[SearchRecord, ...]
    proof_file: FileOrFailure | None
    white_box_searches: tuple[SearchRecord, ...] = ()
    """Under a threat without gradients, the searches with gradients at the same budget."""


class EvidenceIndex(Record):
    """Also repeats the fields of the results that no replay can check, so that an edit to one copy is detected."""

    format: int = FORMAT
    versions: dict[str, str]
    provenance: Provenance
    attacks: tuple[AttackSummary, ...]
    data: DataSummary
    """Without the labels and groups, which are in ``TEST_FILE``."""
    drive: int | None
    entries: tuple[EvidenceEntry, ...]

    @classmethod
    def from_path(cls, path: Path) -> "EvidenceIndex":
        return cls.model_validate(migrate_index(json.loads(path.read_bytes()), RETRY_ROLE))


class CleanInputs(NamedTuple):
    """The test examples at the point where a threat perturbs them."""

    x: NDArray[Any]
    rate: float | None
    is_spectrum: bool


@dataclass(eq=False)
class EvidenceFiles:
    """Reads the evidence and trusts it. The subclass ``Replay`` checks it against the model of each ``entry``."""

    entries: list[EvidenceEntry]
    contents: dict[str, Contents]
    """Every file, by its path relative to the output directory."""

    def get_path(self, name: FileOrFailure) -> Path:
        if not isinstance(name, str) or not isinstance(path := self.contents.get(name), Path):
            raise InputError(f"{name!r} is not a regular file that the report's manifest lists.")
        return path

    def read_clean_result(self, entry: EvidenceEntry) -> CleanResult:
        return archive.read_result(self.get_path(entry.clean_file), CleanResult)

    def read_outcome(self, entry: EvidenceEntry, name: str, is_bounded: bool = True) -> Outcome:
        return archive.read_outcome(self.get_path(name))

    def read_proofs(self, entry: EvidenceEntry, name: str) -> dict[GoalName, Proof]:
        return archive.read_proofs(self.get_path(name))

    def read_tolerance(self, entry: EvidenceEntry) -> float | None:
        return self.read_clean_result(entry).tolerance

    def read_curve_examples(self, entry: EvidenceEntry, search: SearchRecord) -> IntArray:
        return np.array(archive.read_result(self.get_path(search.file), CurveResult).example_indices, np.int64)

    def read_rejected_examples(self, entry: EvidenceEntry) -> tuple[int, ...] | None:
        """Return the indices of the clean examples that the detector rejects, or None if there is no detector."""
        (mask,) = archive.read_arrays(self.get_path(entry.clean_file), "rejected")
        return None if mask is None else tuple(np.flatnonzero(mask).tolist())

    def read_noise_sensitivity(self, entry: EvidenceEntry) -> NoiseSensitivity | None:
        return self.read_clean_result(entry).noise_sensitivity

    def read_features(self, entry: EvidenceEntry) -> CleanInputs:
        """Return the clean features of the test examples, for a threat with ``at = "features"``."""
        (features,) = archive.read_arrays(self.get_path(entry.clean_file), "features")
        if features is None:
            raise InputError(f"{entry.clean_file} stores no features.")
        result = self.read_clean_result(entry)
        return CleanInputs(features, result.input_rate, result.is_input_spectrum)
