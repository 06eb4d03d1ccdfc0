"""Every figure and verdict, from the evidence. Shared by an audit and its verification."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shaketable.core.examples import Dataset
from shaketable.harness.aggregation.adversarial_examples import (
    Candidate,
    build_example,
    list_candidates,
    select_candidates,
)
from shaketable.harness.aggregation.cells import RowEvidence
from shaketable.harness.aggregation.landmarks import measure_landmarks, measure_physical_budget
from shaketable.harness.config.audit_file import AuditFile, ThreatSection
from shaketable.harness.config.threats import build_threat, resolve_threat
from shaketable.harness.storage.evidence import EvidenceFiles
from shaketable.records.formatting import format_exact_percent
from shaketable.records.outcome import Outcome
from shaketable.records.results import (
    AdversarialExample,
    Cell,
    DataSummary,
    Landmarks,
    RequirementResult,
    Row,
    TestedModel,
    ThreatSummary,
    Verdict,
)
from shaketable.records.verdicts import select_worst_result
from shaketable.reports import waveforms
from shaketable.threats import SensorFault, Threat


class AggregatedResults(NamedTuple):
    """The fields of ``Results`` that are computed from the evidence."""

    threats: tuple[ThreatSummary, ...]
    cells: tuple[Cell, ...]
    verdicts: tuple[Verdict, ...]
    tested_models: tuple[TestedModel, ...]
    adversarial_examples: tuple[AdversarialExample, ...]
    landmarks: tuple[Landmarks, ...]


def aggregate_results(
    file: AuditFile, data: Dataset, files: EvidenceFiles
) -> tuple[AggregatedResults, dict[str, bytes]]:
    """Return the results, and the contents of the WAV files that their cells name."""
    cells: list[Cell] = []
    requirement_results: dict[tuple[int, Row], list[RequirementResult]] = defaultdict(list)
    candidates: list[Candidate] = []
    tested_models, skipped_rows, wav_files = [], set(), {}
    user_models = {model.title for model in file.model if model.is_user_model}
    for (seed, row), entries in groupby(files.entries, lambda entry: (entry.seed, entry.row)):
        evidence = RowEvidence(list(entries), files, data, file.get_alarm_rule(row))
        for cell in evidence.build_cells():
            outcome = evidence.columns.get((cell.attack, cell.goal))
            if isinstance(outcome, Outcome) and outcome.waveform is not None:
                cell = cell.copy_with(waveform=(name := waveforms.make_file_name(cell, len(cells))))
                wav_files[name] = waveforms.encode_wav(outcome.waveform, data.rate or 1)
            cells.append(cell)
        for index, section in enumerate(file.require):
            if section.covers_row(row):
                requirement_results[index, row].append(evidence.decide_requirement(section.requirement))
        if evidence.is_skipped:
            skipped_rows.add(row)
        tested_models.append(evidence.describe_model(row.model in user_models))
        if seed == file.all_seeds[0] and not file.get_threat(row).fault:
            candidates += list_candidates(evidence)
    examples = [
        build_example(item, files, data, file.get_threat(item.entry).at) for item in select_candidates(candidates)
    ]
    threats = tuple(_summarize_threat(section, data, files) for section in file.threat)
    verdicts = tuple(_select_verdicts(file, requirement_results, skipped_rows))
    landmarks = tuple(
        item
        for section in file.threat
        if (threat := _resolve_tested_threat(section, data, files))
        for item in measure_landmarks(section.name, threat, data, file.sensor)
    )
    return AggregatedResults(
        threats, tuple(cells), verdicts, tuple(filter(None, tested_models)), tuple(examples), landmarks
    ), wav_files


def summarize_data(data: Dataset, source: str) -> DataSummary:
    return DataSummary(
        source=source,
        simulated=data.simulated,
        description=data.description,
        classes=data.classes,
        healthy=tuple(data.classes[label] for label in data.healthy),
        rate=data.rate,
        shape=tuple(data.test.x.shape[1:]),
        sizes={"train": len(data.train), "validation": len(data.validation), "test": len(data.test)},
        recordings=data.recordings,
        labels=tuple(data.test.y.tolist()),
        groups=None if data.test.groups is None else tuple(data.test.groups.tolist()),
        unit=data.unit,
        frequencies=data.frequencies,
        true_values=None if data.test.values is None else tuple(data.test.values.tolist()),
        target_name=data.target_name,
        training_mean=data.training_mean,
    )


def _select_verdicts(
    file: AuditFile, results: dict[tuple[int, Row], list[RequirementResult]], skipped: set[Row]
) -> Iterator[Verdict]:
    """A row that cannot be built gets a verdict if the requirement names its model or defence, or if the requirement
    covers no tested row under that threat: for a user's model, no tested row of that model.
    """
    user_models = {model.title for model in file.model if model.is_user_model or model.name not in model.builtin}
    tested = {(index, row.threat, model) for index, row in results if row not in skipped for model in (row.model, None)}
    for (index, row), seed_results in sorted(results.items(), key=lambda item: item[0][0]):
        section = file.require[index]
        is_untested = (index, row.threat, row.model if row.model in user_models else None) not in tested
        if row not in skipped or is_untested or section.model or section.defense:
            yield Verdict(**dict(row), **dict(select_worst_result(seed_results)), goal=section.goal)


def _summarize_threat(section: ThreatSection, data: Dataset, files: EvidenceFiles) -> ThreatSummary:
    threat = build_threat(section, data)
    if section.at == "sensor":
        threat = threat.exclude_channel(data.drive, channel_count=data.test.x.shape[1])
    amount, channels = float(threat.amount(np.ones(()))), None if threat.channels is None else tuple(threat.channels)
    summary = ThreatSummary(
        name=section.name,
        budget=str(threat),
        at=section.at,
        access=section.access,
        queries=section.queries,
        amounts=tuple(np.ravel(getattr(threat, "eps", amount)).tolist()),
        against=section.against,
    )
    if isinstance(threat, SensorFault):
        summary = summary.copy_with(budget=threat.describe_range(data.unit), access="none", queries=0)
        return summary.copy_with(fault=threat.fault, amount=amount, channels=channels)
    if section.poison is not None:
        budget = f"{format_exact_percent(section.poison)} of the training set poisoned, any trigger at {threat}"
        summary = summary.copy_with(budget=budget, at="training", access="none", queries=0)
        return summary.copy_with(poison_fraction=section.poison, trigger_channels=channels)
    summary = summary.copy_with(
        norm="snr" if section.snr_db is not None else "l2" if section.linf is None else "linf",
        amount=amount,
        relative=section.relative or section.snr_db is not None,
        band=section.band,
        is_spectral=data.frequencies is not None and section.at == "sensor",
        channels=channels,
    )
    if data.test.x.ndim != 3 or (tested_threat := _resolve_tested_threat(section, data, files)) is None:
        return summary
    physical, levels = measure_physical_budget(tested_threat.around(data.test.x[:: -(-data.test.x.numel() // 2**24)]))
    return summary.copy_with(physical=physical, levels=levels)


def _resolve_tested_threat(section: ThreatSection, data: Dataset, files: EvidenceFiles) -> Threat | None:
    """Return the threat as the tasks resolved it. None if no model was tested, or if it has no landmarks."""
    evaluated = [entry for entry in files.entries if entry.threat == section.name and isinstance(entry.clean_file, str)]
    if not section.is_sensor_attack or not evaluated:
        return None
    return resolve_threat(data, section, files.read_clean_result(evaluated[0]).median_budget)
