"""The model under audit: the magnitudes of 16 frequency bands, into one hidden layer."""

import torch
from torch import Tensor, nn

BAND_COUNT = 16


class LifeModel(nn.Module):
    """Maps snapshots shaped (examples, 1, 2560), in g, to the fraction of the bearing's life that remains."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(BAND_COUNT, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.network(self.compute_bands(x))

    def compute_bands(self, x: Tensor) -> Tensor:
        bins = torch.view_as_real(torch.fft.rfft(x[:, 0]))[:, 1:]
        bands = torch.linalg.vector_norm(bins.reshape(len(x), BAND_COUNT, -1), dim=2)
        return torch.tanh(bands / 500)
