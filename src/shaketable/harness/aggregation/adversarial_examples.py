"""The adversarial examples that a report shows: the smallest perturbations, across goals, rows and classes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shaketable.core.examples import Dataset
from shaketable.harness.aggregation.cells import RowEvidence
from shaketable.harness.config.class_matching import relabel_dataset
from shaketable.harness.storage.archive import read_signals
from shaketable.harness.storage.evidence import CleanInputs, EvidenceEntry, EvidenceFiles, SearchRecord
from shaketable.models.features import Welch
from shaketable.records.outcome import Outcome
from shaketable.records.results import AdversarialExample
from shaketable.records.terms import GOALS_BY_SEVERITY

MAX_EXAMPLE_COUNT = 6
MAX_STORED_SAMPLES = 2048
"""The length to which a waveform or a feature vector is cut. A spectrum is stored whole."""


class Candidate(NamedTuple):
    entry: EvidenceEntry
    search: SearchRecord
    example_index: int
    label: int
    prediction: int
    budget_ratio: float
    predicted_values: tuple[float, float] | None


def list_candidates(evidence: RowEvidence) -> Iterator[Candidate]:
    """Yield, for each search and class, the smallest successful perturbation of a correctly classified example.

    For a regression model it is the largest shift within the budget: the smallest only crosses the tolerance.
    """
    labels, clean = evidence.data.test.y.numpy(), evidence.clean
    for search, outcome in evidence.outcomes.items():
        if isinstance(outcome, Outcome) and isinstance(clean, Outcome):
            is_eligible = ~outcome.robust & clean.correct & ~outcome.non_finite & (outcome.sizes > 0)
            for label in np.unique(labels[is_eligible]).tolist():
                index, values = int(np.where(is_eligible & (labels == label), outcome.sizes, np.inf).argmin()), None
                if clean.predicted_values is not None and outcome.predicted_values is not None:
                    if search.role == "curve" or outcome.goal == "any":
                        continue
                    shifts = np.abs(outcome.predicted_values - clean.predicted_values)
                    index = int(np.where(is_eligible, shifts, -np.inf).argmax())
                    values = float(clean.predicted_values[index]), float(outcome.predicted_values[index])
                prediction, budget_ratio = int(outcome.answers[index]), float(outcome.sizes[index])
                yield Candidate(evidence.entry, search, index, label, prediction, budget_ratio, values)


def select_candidates(candidates: Sequence[Candidate]) -> Iterator[Candidate]:
    """Yield at most one for each row and class. Those over the budget count only if there is none within it."""
    remaining, counts = [item for item in candidates if item.budget_ratio <= 1] or candidates, Counter[object]()

    def rank_candidate(item: Candidate) -> tuple[float, ...]:
        goal = item.search.goal
        return (
            counts[goal],
            GOALS_BY_SEVERITY.index(goal),
            counts[item.entry.row],
            counts[item.label],
            item.budget_ratio,
        )

    for _ in range(MAX_EXAMPLE_COUNT):
        if remaining:
            yield (best := min(remaining, key=rank_candidate))
            counts.update([best.search.goal, best.entry.row, best.label])
            remaining = [item for item in remaining if (item.entry.row, item.label) != (best.entry.row, best.label)]


def build_example(candidate: Candidate, files: EvidenceFiles, data: Dataset, at: str) -> AdversarialExample:
    """Return the clean values and the perturbation of the channel with the largest relative change."""
    entry, search, index = candidate.entry, candidate.search, candidate.example_index
    assert entry.tested_model is not None
    sensor_inputs = CleanInputs(data.test.x.numpy(), data.rate, data.frequencies is not None)
    inputs, rate, is_spectrum = sensor_inputs if at == "sensor" else files.read_features(entry)
    batches = read_signals(files.get_path(search.file))
    signal = next(batch[indices == index] for indices, batch in batches if index in indices)
    length = inputs.shape[-1] if rate or is_spectrum else inputs[index].size
    clean, attacked = (torch.tensor(values).double().reshape(-1, length) for values in (inputs[index], signal))
    relative_change = ((attacked - clean).square().mean(1).sqrt() / clean.std(1, correction=0)).nan_to_num(0)
    # An SNR budget changes several channels equally, so the first of a near tie is taken.
    channel = int((relative_change >= 0.999 * relative_change.max()).nonzero()[0])
    series = {"clean": clean[channel], "attacked": attacked[channel], "change": (attacked - clean)[channel]}

    spectral_fields: dict[str, Any] = {}
    if rate and (segment_length := min(512, length)) >= 4:
        welch = Welch(segment_length, rate, log=False).double()
        spectral_fields["hertz"] = _round_values(torch.fft.rfftfreq(segment_length, 1 / rate))
        spectral_fields["spectra"] = {name: _round_values(welch(series[name][None, None]).flatten()) for name in series}
    classes, stored_length = entry.tested_model.classes or data.classes, length if is_spectrum else MAX_STORED_SAMPLES
    # A false alarm with a healthy prediction is a rejection by the detector.
    is_rejected = search.goal == "false-alarm" and candidate.prediction in relabel_dataset(data, classes).healthy
    return AdversarialExample(
        **dict(entry.row),
        seed=entry.seed,
        goal=search.goal,
        attack=search.attack,
        example=index,
        prediction="suspect" if is_rejected else classes[candidate.prediction],
        predicted_values=candidate.predicted_values,
        scale=candidate.budget_ratio,
        channel=channel,
        clean=_round_values(series["clean"][:stored_length]),
        change=_round_values(series["change"][:stored_length]),
        is_spectrum=is_spectrum,
        rms=(float(series["clean"].std(correction=0)), float(series["change"].square().mean().sqrt())),
        **spectral_fields,
    )


def _round_values(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values.tolist())
