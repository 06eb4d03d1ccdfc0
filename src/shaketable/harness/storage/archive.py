"""The file that a task writes: a NumPy ``.npz`` with a ``record.json`` after its arrays, and nothing pickled.

Cache entries and a report's evidence are the same files, so a change to this format needs a migration.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from shaketable.errors import translate_write_errors
from shaketable.harness.storage.migration import migrate_record
from shaketable.harness.storage.task_results import Failure, GoalProofRecord, ProofResult, SearchResult, TaskResult
from shaketable.records.outcome import BoolArray, IntArray, Outcome, Proof
from shaketable.records.results import FORMAT
from shaketable.records.terms import ALL_GOALS, GoalName

RECORD_MEMBER, MODEL_MEMBER = "record.json", "model.safetensors"
COLUMNS = "labels", "applies", "correct", "sizes", "answers", "non_finite", "queries"
OPTIONAL_COLUMNS = "groups", "clean_margins", "predicted_values"
"""The arrays of an ``Outcome``, which the table ``examples`` stores under their attribute names."""
PROOF_COLUMNS = "applies", "scale", "lower", "upper"
OUTCOME_FIELDS = SearchResult.model_fields.keys() - TaskResult.model_fields.keys()


class ArchiveWriter:
    """An archive that is open for writing. ``result`` is written when it closes."""

    def __init__(self, file: ZipFile) -> None:
        self._file, self._batch_count = file, 0
        self.result: TaskResult | Failure = TaskResult()

    @classmethod
    @contextmanager
    def create_file(cls, path: Path, key: str) -> Iterator["ArchiveWriter"]:
        with translate_write_errors(path.parent), ZipFile(path, "w") as file:
            yield (archive := cls(file))
            record: dict[str, Any] = {"format": FORMAT, "key": key}
            if isinstance(result := archive.result, Failure):
                record["failure"] = {"status": result.status, "reason": result.reason.to_json()}
            else:
                record["result"] = result.model_dump()
            file.writestr(RECORD_MEMBER, json.dumps(record))

    def write_array(self, name: str, values: NDArray[Any]) -> None:
        with (
            translate_write_errors(self._file.filename),
            self._file.open(f"{name}.npy", "w", force_zip64=True) as member,
        ):
            np.lib.format.write_array(member, values, allow_pickle=False)

    def write_model(self, saved_model: bytes) -> None:
        with translate_write_errors(self._file.filename):
            self._file.writestr(MODEL_MEMBER, saved_model)

    def write_signals(self, example_indices: IntArray, signals: NDArray[Any]) -> None:
        self.write_array(f"rows-{self._batch_count}", example_indices)
        self.write_array(f"signals-{self._batch_count}", signals)
        self._batch_count += 1

    def write_outcome(self, outcome: Outcome) -> SearchResult:
        """Write the arrays of ``outcome``, and return its other fields, which become ``result``."""
        columns = {name: getattr(outcome, name) for name in COLUMNS} | dict(outcome.is_attack_successful.items())
        columns |= {name: column for name in OPTIONAL_COLUMNS if (column := getattr(outcome, name)) is not None}
        self.write_array("examples", _build_table(columns))
        if outcome.waveform is not None:
            self.write_array("waveform", outcome.waveform)
        if outcome.fault_parameters is not None:
            self.write_array("fault_parameters", outcome.fault_parameters)
        self.result = SearchResult.model_validate(outcome, from_attributes=True)
        return self.result

    def write_proofs(self, proofs: Mapping[GoalName, Proof], radius_goals: tuple[GoalName, ...]) -> ProofResult:
        """Write the arrays of ``proofs``, and return their other fields, which become ``result``."""
        for goal, proof in proofs.items():
            self.write_array(
                goal,
                _build_table({name: column for name in PROOF_COLUMNS if (column := getattr(proof, name)) is not None}),
            )
        records = {goal: GoalProofRecord.model_validate(proof, from_attributes=True) for goal, proof in proofs.items()}
        self.result = ProofResult(proofs=records, radius_goals=radius_goals)
        return self.result


def is_intact(path: Path, key: str) -> bool:
    """Return whether the archive is complete, was written for ``key``, and matches the CRC of every member."""
    try:
        with ZipFile(path) as file:
            record = json.loads(file.read(RECORD_MEMBER))
            return bool(record["key"] == key) and file.namelist()[-1] == RECORD_MEMBER and file.testzip() is None
    except Exception:  # a damaged zip file can raise almost anything
        return False


def read_record(path: Path) -> dict[str, Any]:
    with ZipFile(path) as file:
        return migrate_record(json.loads(file.read(RECORD_MEMBER)))


def read_failure(path: Path) -> Failure | None:
    failure = read_record(path).get("failure")
    return Failure(**failure) if failure else None


def read_result[Result: TaskResult](path: Path, result_type: type[Result]) -> Result:
    return result_type.model_validate(read_record(path)["result"])


def read_model(path: Path) -> bytes:
    with ZipFile(path) as file:
        return file.read(MODEL_MEMBER)


def read_arrays(path: Path, *names: str) -> Sequence[Any]:
    """Return the array of each name, or None where the archive has none."""
    with np.load(path) as file:
        return [file.get(name) for name in names]


def read_signals(path: Path) -> Iterator[tuple[IntArray, NDArray[Any]]]:
    """Yield each batch of example indices, with the successful signals for those examples."""
    with np.load(path) as file:
        for batch_index in range(sum(name.startswith("rows-") for name in file.files)):
            yield file[f"rows-{batch_index}"], file[f"signals-{batch_index}"]


class StoredSignals:
    """The signals of an archive for the examples in ``mask``. They are read on use, and a pickle contains them."""

    def __init__(self, path: Path, mask: BoolArray) -> None:
        self.path, self.mask = path, mask

    def __iter__(self) -> Iterator[tuple[IntArray, NDArray[Any]]]:
        for indices, signals in read_signals(self.path):
            yield indices[self.mask[indices]], signals[self.mask[indices]]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def read_outcome(path: Path) -> Outcome:
    """Return the stored outcome. Its ``adversarial`` is empty: see ``read_signals``."""
    (table, waveform), result = read_arrays(path, "examples", "waveform"), read_result(path, SearchResult)
    fields: dict[str, Any] = {name: table[name].copy() for name in COLUMNS}
    fields |= {name: table[name].copy() if name in table.dtype.names else None for name in OPTIONAL_COLUMNS}
    (fields["fault_parameters"],) = read_arrays(path, "fault_parameters")
    fields |= {name: getattr(result, name) for name in OUTCOME_FIELDS}
    successes = {goal: table[goal].copy() for goal in ALL_GOALS if goal in table.dtype.names}
    return Outcome(**fields, is_attack_successful=successes, adversarial=np.empty((len(table), 0)), waveform=waveform)


def read_proofs(path: Path) -> dict[GoalName, Proof]:
    records = read_result(path, ProofResult).proofs
    return {
        goal: Proof(
            goal=goal,
            **{name: table[name] for name in PROOF_COLUMNS if name in table.dtype.names},
            **dict(records[goal]),
        )
        for goal, table in zip(records, read_arrays(path, *records), strict=True)
    }


def _build_table(columns: Mapping[Any, NDArray[Any]]) -> NDArray[Any]:
    dtype = np.dtype([(name, column.dtype) for name, column in columns.items()])
    return np.asarray(np.rec.fromarrays(list(columns.values()), dtype))
