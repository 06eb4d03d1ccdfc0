"""Checks that the model files of ``harden`` hold the audited model, when they are written and in ``verify``."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from shaketable.core.examples import Dataset
from shaketable.core.seeding import seed_generators
from shaketable.errors import InputError
from shaketable.harness.config.registry import ModelSpec
from shaketable.models.adapter import Adapter, adapt_model
from shaketable.models.serialization.files import load_model
from shaketable.models.training import apply_in_batches
from shaketable.models.translation import make_probes
from shaketable.records.files import compute_checksum
from shaketable.records.results import Results

if TYPE_CHECKING:
    from shaketable.harness.verification import Verification

SAVED_MODEL_FILE, ONNX_FILE = MODEL_FILES = "hardened.safetensors", "hardened.onnx"
MIN_AGREEMENT = 0.99
"""The fraction of the probes on which the file must make the hardened model's decision. Rounding may flip a few."""
BISECTION_STEP_COUNT = 6
RETAINED_OPTIONS = {
    "harden-onnx-takes-normalized": ("normalize",),
    "harden-onnx-takes-features": ("normalize", "features"),
    "harden-onnx-replaces": ("normalize", "features", "classes", "output", "output_kind", "threshold"),
}
"""The original's ``[[model]]`` options that the ONNX file needs, by the code of the note that says so."""


def load_onnx_file(path: Path, options: Mapping[str, Any], data: Dataset) -> nn.Module:
    """Return the model that an audit would test, given a ``[[model]]`` table with ``options`` that loads ``path``."""
    spec = ModelSpec.model_validate({**options, "name": "hardened", "load": str(path.absolute())})
    with seed_generators(0) as generator:
        model: nn.Module = spec.bind_options(path.parent, base_directory=path.parent)(data, generator)
    return model


def has_same_decisions(actual_model: nn.Module, expected_model: nn.Module, examples: Tensor) -> bool:
    """Any two accurate models agree on clean examples, so the probes include both sides of the decision boundary."""
    with seed_generators(0), torch.no_grad():
        x = make_probes(examples)
        actual, expected = (adapt_model(model, x[:8]) for model in (actual_model, expected_model))
        x = torch.cat([x, *_generate_boundary_probes(expected, x)])
        agreement = (_compute_decisions(actual, x) == _compute_decisions(expected, x)).float().mean()
        return bool(agreement >= MIN_AGREEMENT) and (actual(x[:2]).alarm is None) == (expected(x[:2]).alarm is None)


def verify_model_files(
    results: Results, paths: Mapping[str, Path], spec: ModelSpec, data: Dataset, report: "Verification"
) -> None:
    """Compare the saved model with the tested one, and the ONNX file with the saved model. No user code is imported."""
    if not (results.hardening and results.hardening.defense):
        return
    tested = next((model for model in results.tested_models if model.defense == results.hardening.defense), None)
    if SAVED_MODEL_FILE in paths and compute_checksum(paths[SAVED_MODEL_FILE]) != (tested and tested.sha256):
        report.differences.append(f"{SAVED_MODEL_FILE} is not the model that was tested.")
        return
    if ONNX_FILE not in paths:
        return
    keys = {key for note in results.hardening.notes for key in RETAINED_OPTIONS.get(note.code, ())}
    options = {key: value for key, value in (spec.model_extra or {}).items() if key in keys}
    try:
        if isinstance(options.get("features"), str):
            raise InputError("It reads the output of user code.")
        if not (SAVED_MODEL_FILE in paths and find_spec("onnx") and find_spec("onnxruntime")):
            raise InputError(f"That needs {SAVED_MODEL_FILE} and shaketable[onnx].")
        expected_model = load_model(paths[SAVED_MODEL_FILE])
    except InputError as error:
        report.notes.append(f"{ONNX_FILE} was not run. {error}")
        return
    if not has_same_decisions(load_onnx_file(paths[ONNX_FILE], options, data), expected_model, data.test.x):
        report.differences.append(f"{ONNX_FILE} does not make the decisions of the model that was tested.")
    report.checked.append(f"{ONNX_FILE} against the tested model, on both sides of its decision boundary")


def _compute_decisions(model: Adapter, x: Tensor) -> Tensor:
    """Return each example's predicted class, or -1 if a detector rejects it."""

    def decide_batch(batch: Tensor) -> Tensor:
        reading = model(batch)
        decisions: Tensor = reading.prediction.masked_fill(reading.rejected, -1)
        return decisions

    return apply_in_batches(decide_batch, x)


def _generate_boundary_probes(model: Adapter, x: Tensor) -> Iterator[Tensor]:
    """Bisect the segments between examples with different decisions, and yield points on each side of the boundary."""
    decisions = _compute_decisions(model, x)
    if not (is_crossing := decisions != decisions.roll(1)).any():
        return
    start, end, decisions = x[is_crossing], x.roll(1, 0)[is_crossing], decisions[is_crossing]
    for _ in range(BISECTION_STEP_COUNT):
        middle = (start + end) / 2
        is_same = _compute_decisions(model, middle) == decisions
        start[is_same], end[~is_same] = middle[is_same], middle[~is_same]
    yield from (2 * start - end, 2 * end - start)  # a step away from the boundary, where rounding decides nothing
