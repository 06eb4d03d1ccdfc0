"""Stands in for what you already have: recordings, and an ONNX network that was trained on some of them.

python prepare.py                    simulated recordings
python prepare.py UESTC_DIRECTORY    the UESTC bearing files: 1000 rpm for training, and 1200 rpm for testing
"""

import csv
import sys
from pathlib import Path

import numpy as np
import torch
from scipy.io import wavfile
from torch import nn

from shaketable.data.files import files
from shaketable.models.features import Standardize
from shaketable.models.training import Schedule, fit

CLASSES = ["healthy", "inner", "outer", "ball"]
here = Path(__file__).parent


def list_uestc_recordings(directory):
    for letter, label in zip("NIOB", CLASSES, strict=True):
        for rpm, split in ((1000, "train"), (1200, "test")):
            yield directory.resolve() / f"{letter}_{rpm}_1.mat", label, split, "Data"


def write_simulated_recordings(rate=12_000, sample_count=2**16):
    """A shaft tone and noise. Each fault adds periodic impacts, which excite a resonance of its own."""
    (here / "recordings").mkdir(exist_ok=True)
    generator, time = np.random.default_rng(0), np.arange(sample_count) / rate
    faults = [(0, 0), (5.4, 2000), (3.6, 3000), (4.7, 4000)]  # impacts per revolution, and the resonance in Hz
    for label, (order, resonance_hz) in zip(CLASSES, faults, strict=True):
        for shaft_hz, split in ((29.5, "train"), (30, "test")):
            phase = time % (1 / (order * shaft_hz)) if order else time
            impacts = 3 * np.exp(-600 * phase) * np.sin(2 * np.pi * resonance_hz * phase)
            signal = np.sin(2 * np.pi * shaft_hz * time) + impacts + generator.normal(0, 0.3, sample_count)
            wavfile.write(here / (name := f"recordings/{label}-{split}.wav"), rate, signal.astype(np.float32))
            yield name, label, split, ""


with (here / "recordings.csv").open("w", newline="") as manifest:
    rows = list_uestc_recordings(Path(sys.argv[1])) if sys.argv[1:] else write_simulated_recordings()
    csv.writer(manifest).writerows([("file", "label", "split", "variable"), *rows])

train = files(manifest=here / "recordings.csv", classes=CLASSES, healthy=["healthy"]).train
torch.manual_seed(0)
network = nn.Sequential(
    Standardize.from_data(train.x, waveform=True),
    *(nn.Conv1d(1, 16, 32, 4), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(4)),
    *(nn.Conv1d(16, 16, 7), nn.BatchNorm1d(16), nn.ReLU(), nn.MaxPool1d(4)),
    *(nn.Conv1d(16, 32, 7), nn.BatchNorm1d(32), nn.ReLU(), nn.AdaptiveAvgPool1d(1)),
    *(nn.Flatten(), nn.Linear(32, 4)),
)
fit(network, train, Schedule(steps=200, learning_rate=0.01), torch.Generator())
torch.onnx.export(
    network.append(nn.Softmax(1)).eval(),
    (train.x[:1],),
    here / "model.onnx",
    input_names=["acceleration"],
    output_names=["probabilities"],
    verbose=False,
)
