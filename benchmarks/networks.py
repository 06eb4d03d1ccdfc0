"""Bearing classifiers of unlike kinds, written as users write theirs, and trained on a directory of CWRU recordings."""

from pathlib import Path

import torch
from held_out import HELD_OUT_NETWORKS
from torch import nn

from shaketable.core.examples import Examples
from shaketable.core.seeding import derive_seed, seed_generators
from shaketable.data.cwru import cwru
from shaketable.models.features import WindowNorm
from shaketable.models.training import Schedule, fit


def build_stage(inputs, outputs, kernel, stride=1, padding=0):
    return nn.Sequential(
        nn.Conv1d(inputs, outputs, kernel, stride, padding), nn.BatchNorm1d(outputs), nn.ReLU(), nn.MaxPool1d(2)
    )


def build_wide(classes):
    stages = [
        build_stage(1, 16, 64, 16, 24),
        build_stage(16, 32, 3, 1, 1),
        build_stage(32, 64, 3, 1, 1),
        build_stage(64, 64, 3, 1, 1),
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(512, 100), nn.ReLU(), nn.Linear(100, classes))


def build_dense(classes):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(2048, 200), nn.ReLU(), nn.Linear(200, 100), nn.ReLU(), nn.Linear(100, classes)
    )


class Residual(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem = build_stage(1, 24, 32, 8, 12)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(24, 24, 3, padding=1, bias=False),
                nn.BatchNorm1d(24),
                nn.ReLU(inplace=True),
                nn.Conv1d(24, 24, 3, padding=1, bias=False),
                nn.BatchNorm1d(24),
            )
            for _ in range(3)
        )
        self.head = nn.Linear(24, classes)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = nn.functional.avg_pool1d(torch.relu(x + block(x)), 2)
        return self.head(x.mean(2))


class Recurrent(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem = nn.Sequential(build_stage(1, 16, 64, 16, 24), nn.MaxPool1d(2))
        self.memory = nn.LSTM(16, 32, batch_first=True)
        self.head = nn.Linear(32, classes)

    def forward(self, x):
        return self.head(self.memory(self.stem(x).transpose(1, 2))[0][:, -1])


class Attention(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.patches = nn.Conv1d(1, 32, 64, 64)
        self.places = nn.Parameter(0.02 * torch.randn(32, 32))
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(32, classes)

    def forward(self, x):
        return self.head(self.encoder(self.patches(x).transpose(1, 2) + self.places).mean(1))


class Spectral(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.register_buffer("taper", torch.hann_window(64))
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        )
        self.head = nn.Linear(16 * 8, classes)

    def forward(self, x):
        frames = torch.stft(x[:, 0], 64, 48, window=self.taper, center=False, return_complex=True)
        return self.head(self.layers(frames.abs().log1p()[:, None]).mean(3).flatten(1))


NETWORKS = {
    "wide": build_wide,
    "dense": build_dense,
    "residual": Residual,
    "recurrent": Recurrent,
    "attention": Attention,
    "spectral": Spectral,
}


def load_z_scored_cwru(directory: Path):
    """CWRU, split by time, with each window z-scored."""
    return cwru(path=directory).map_splits(lambda part: Examples(WindowNorm()(part.x), part.y, part.groups))


def get_builder(name, data):
    """The network's builder and its number of classes. It is trained and tested on the first classes of the data."""
    return HELD_OUT_NETWORKS.get(name) or (NETWORKS[name], len(data.classes))


def load_or_train(name, data, cache: Path):
    build_network, class_count = get_builder(name, data)
    with seed_generators(derive_seed(name)) as generator:
        network, weights = build_network(class_count), cache / f"{name}.pt"
        if weights.exists():
            network.load_state_dict(torch.load(weights, weights_only=True))
        else:
            fit(network, data.train[data.train.y < class_count], Schedule(steps=800), generator)
            cache.mkdir(parents=True, exist_ok=True)
            torch.save(network.state_dict(), weights)
    return network.eval()
