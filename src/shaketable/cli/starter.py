"""``shaketable init``: a first audit file and manifest, which run as they are and say what to check."""

import csv
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from shaketable.core.examples import Dataset
from shaketable.data.labelled import read_labelled
from shaketable.data.lanl import find_published_layout
from shaketable.data.manifest import is_manifest, read_manifest
from shaketable.data.manifest_inference import FileSummary, InferredManifest, find_healthy_labels
from shaketable.data.spelling import fold_text, join_names
from shaketable.data.splits import VALIDATION
from shaketable.errors import InputError
from shaketable.harness.budget_proposal import BudgetProposal, propose_budget
from shaketable.harness.config.registry import SourceSpec
from shaketable.records.terms import GoalName

AUDIT, MANIFEST = "audit.toml", "recordings.csv"
DEFAULT_RATE = 12_000
WINDOW_LENGTHS = (2048, 1024, 512, 256, 128, 64, 32)
SPLIT_GUESS = 'split = "time" is a guess: it trains and tests on the same recordings or series of measurements.'
THREAT_GUESS = "The threat and the requirement are placeholders. Set snr_db and robustness for your installation."
BUDGET_GUESS = (
    "snr_db = {} comes from the data, not from your attacker, and the requirement is a placeholder. "
    "Set both for your installation."
)
PLACEHOLDER_BUDGET = BudgetProposal(25, ())

KEY_COMMENTS = {
    "manifest": "columns: file, label; optional: rate, variable, channels, group, split",
    "rate": "Hz; files at another rate are resampled to it, and files that state none are taken to be at it",
    "domain": "each file is one spectrum or FRF, and one example",
    "window": "samples in one example",
    "split": 'or "group"; or "test", if your own model has not seen any of this data',
    "healthy": "the classes that mean no damage",
}

TEMPLATE = """\
# Run this with `shaketable run audit.toml`. To see the data as it is read: `shaketable inspect audit.toml`.
# Paths are relative to this file.
{checks}
seed = 0

[data]
{data}

# A reference model, which is trained here on your data.
[[model]]
name = "{model}"

# Your own model. Take the # signs off, and delete the reference model if you do not need it.
# [[model]]
# name = "deployed"
# load = "model.onnx"    # or "my_nets:build", with weights = "best.pt"
# classes = {classes}    # in the order of its outputs
# normalize = "window"    # z-score each window first; the default is none

# What the attacker may do.
[[threat]]
name = "sensor"
{reasons}snr_db = {snr_db}    # add anything this far below the signal; or linf, l2; optional: band, channels, access

# What the model must withstand.
[[require]]
threat = "sensor"
goal = "{goal}"    # one of "any", "miss-damage" and "false-alarm"; the last two need healthy classes
robustness = 0.90
confidence = 0.95
# run_length = 20    # the mean number of consecutive windows that a failure may last
"""


@dataclass
class AuditProposal:
    data: dict[str, Any]
    model: str
    labels: Sequence[str] = ("healthy", "damaged")
    goal: GoalName = "miss-damage"
    guesses: list[str] = field(default_factory=list)
    file_summaries: Sequence[FileSummary] = ()
    """For a new manifest, if one is needed."""


def write_starter_files(data: Path | None, directory: Path, console: Console) -> None:
    """Write the files even if the data cannot be loaded, so that the user can correct them."""
    _check_absent(directory / AUDIT)
    proposal = _propose_audit(data, directory)
    paths = [directory / MANIFEST] * bool(proposal.file_summaries) + [directory / AUDIT]
    if proposal.file_summaries:
        _write_new_file(directory / MANIFEST, _render_manifest(proposal.file_summaries, directory))
    budget = None
    try:
        budget = propose_budget(_load_data(proposal, directory), proposal.goal)
    finally:
        proposal.guesses.append(BUDGET_GUESS.format(budget.snr_db) if budget else THREAT_GUESS)
        _write_new_file(directory / AUDIT, _render_audit_file(proposal, budget or PLACEHOLDER_BUDGET))
        console.print(Text(f"Wrote {' and '.join(map(str, paths))}."), soft_wrap=True)
        for guess in proposal.guesses:
            console.print(Text.assemble(("check: ", "bold yellow"), guess), soft_wrap=True)
    console.print(Text(f"Next: shaketable run {directory / AUDIT}"), soft_wrap=True)


def _write_new_file(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be written: {error.strerror}.") from None


def _propose_audit(data: Path | None, directory: Path) -> AuditProposal:
    if data is None:
        return AuditProposal({"source": "bearing-sim"}, "wdcnn", ("healthy", "inner", "outer", "ball"))
    if find_published_layout(data):
        return AuditProposal({"source": "lanl", "path": _format_relative_path(data, directory)}, "frf-mlp")
    if not data.is_dir() and not is_manifest(data):
        return _propose_for_examples(data, directory)
    if manifest := next((path for path in (data, data / MANIFEST, data / "manifest.csv") if is_manifest(path)), None):
        inferred = InferredManifest.from_entries(read_manifest(manifest))
        return _propose_for_recordings(inferred, _format_relative_path(manifest, directory))
    _check_absent(directory / MANIFEST, f"To use it, run `shaketable init {MANIFEST}`.")
    inferred = InferredManifest.from_directory(data)
    return replace(_propose_for_recordings(inferred, MANIFEST), file_summaries=inferred.files)


def _propose_for_recordings(inferred: InferredManifest, manifest: str) -> AuditProposal:
    guesses, labels = list(inferred.guesses), [summary.entry.label for summary in inferred.files]
    if not all(summary.entry.split for summary in inferred.files):
        guesses.append(SPLIT_GUESS)
    data: dict[str, Any] = {"source": "files", "manifest": manifest}
    if all(summary.entry.domain == "frequency" for summary in inferred.files):
        guesses.append('domain = "frequency" is a guess: the files have a frequency axis.')
        return _propose_model_and_goal(data | {"domain": "frequency", "split": "time"}, labels, 0, guesses)
    rate = min((summary.rate for summary in inferred.files if summary.rate), default=DEFAULT_RATE)
    if without_rate := [summary.entry.name for summary in inferred.files if not summary.rate]:
        guesses.append(f"The rate, {rate:g} Hz, is a guess for {join_names(without_rate, 3)}, where none is stated.")
    if unitless := [summary.entry.name for summary in inferred.files if summary.has_unitless_time]:
        guesses.append(f"The rate is a guess for {join_names(unitless, 3)}, where the time column states no unit.")
    shortest = min(summary.samples * rate / (summary.rate or rate) for summary in inferred.files)
    window = next(
        (size for size in WINDOW_LENGTHS if size + max(size // 8, 32) < VALIDATION * shortest), WINDOW_LENGTHS[-1]
    )
    guesses.append(f"The window, {window} samples, is a guess from the shortest recording. Use your model's.")
    return _propose_model_and_goal(data | {"rate": rate, "window": window, "split": "time"}, labels, window, guesses)


def _propose_for_examples(path: Path, directory: Path) -> AuditProposal:
    examples = read_labelled(path)
    data: dict[str, Any] = {"source": "files", "path": _format_relative_path(path, directory), "split": "time"}
    if examples.groups and 5 * len(set(examples.groups)) > len(examples.groups):
        data["split"] = "group"
    guesses = [] if all(examples.splits) else [f'split = "{data["split"]}" is a guess from the number of groups.']
    if examples.x.ndim == 2:
        guess = "The examples are taken for features. If they are waveforms, give their rate in [data]."
        return _propose_model_and_goal(data, examples.labels, 0, [*guesses, guess])
    data["rate"] = examples.rate or DEFAULT_RATE
    guesses += [] if examples.rate else [f"The rate, {DEFAULT_RATE} Hz, is a guess: the file states none."]
    return _propose_model_and_goal(data, examples.labels, examples.x.shape[-1], guesses)


def _propose_model_and_goal(
    data: dict[str, Any], labels: Sequence[str], window: int, guesses: list[str]
) -> AuditProposal:
    """A classifier of one class cannot be wrong, so healthy data alone gets a novelty detector."""
    names = list({fold_text(label): label for label in labels}.values())
    healthy = find_healthy_labels(names)
    data["healthy"] = healthy
    if healthy:
        guesses.append(f"What is healthy is a guess from the labels: {join_names(healthy)}.")
    else:
        guesses.append('No label looks healthy. If one is, set healthy, and goal = "miss-damage".')
    if len(healthy) == len(names):
        return AuditProposal(data, "mahalanobis", names, "false-alarm", guesses)
    if len(names) == 1:
        raise InputError(
            f"Everything seems to be of one class, {names[0]!r}. Sort the recordings into a directory for each class, "
            "or start their names with it, as in normal_1.csv."
        )
    model = "wdcnn" if window >= 1024 else "cnn" if window >= 128 else "mlp"
    return AuditProposal(data, model, names, "miss-damage" if healthy else "any", guesses)


def _load_data(proposal: AuditProposal, directory: Path) -> Dataset:
    """Raises the errors that only reading all files reveals, such as a file and its copy."""
    try:
        dataset: Dataset = SourceSpec.model_validate(proposal.data).bind_options(directory, seed=0)()
    except InputError as error:
        raise InputError(f"The audit cannot run until this is put right: {error}") from None
    return dataset


def _render_audit_file(proposal: AuditProposal, budget: BudgetProposal) -> str:
    lines = [
        f"{key} = {_format_toml_value(value)}" + (f"    # {KEY_COMMENTS[key]}" if key in KEY_COMMENTS else "")
        for key, value in proposal.data.items()
    ]
    checks = "".join(f"# CHECK: {''.join(filter(str.isprintable, guess))}\n" for guess in proposal.guesses)
    data, classes = "\n".join(lines), _format_toml_value(list(proposal.labels))
    fields = {"snr_db": budget.snr_db, "reasons": "".join(f"# {reason}\n" for reason in budget.reasons)}
    fields |= {"checks": f"#\n{checks}", "model": proposal.model, "goal": proposal.goal}
    return TEMPLATE.format(data=data, classes=classes, **fields)


def _render_manifest(file_summaries: Sequence[FileSummary], directory: Path) -> str:
    """Return the CSV text. Comments are in a column, so that spreadsheets and scripts can read it."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["file", "label", "rate", "variable", "channels", "group", "split", "comment"])
    for summary in file_summaries:
        entry = summary.entry
        signal = [entry.rate, "|".join(entry.variables), " ".join(map(str, entry.channels))]
        path = _format_relative_path(entry.path, directory)
        writer.writerow([path, entry.label, *signal, "", entry.split, ". ".join(summary.comments)])
    return text.getvalue()


def _format_toml_value(value: object) -> str:
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)


def _format_relative_path(path: Path, directory: Path) -> str:
    """Return ``path`` relative to ``directory`` if both are in one project, and otherwise absolute."""
    path, directory = path.parent.resolve() / path.name, directory.resolve()
    is_in_project = path.is_relative_to(directory.parent) and directory.parent != Path(directory.anchor)
    return (Path(os.path.relpath(path, directory)) if is_in_project else path).as_posix()


def _check_absent(path: Path, advice: str = "Move it away, or start in another directory.") -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists already, and is never overwritten. {advice}")
