"""The layers of the ``lipschitz`` model. Proofs read their traced operations, as for any other module."""

import torch
from torch import Tensor, nn


class MagnitudeSpectrum(nn.Module):
    """The L2 norm of each band of ``band_width`` adjacent Fourier bins, along the last axis.

    By Parseval's theorem and the triangle inequality, it never increases the L2 distance between two signals. It omits
    0 Hz, the Nyquist bin and any incomplete band, so an offset has no effect.
    """

    def __init__(self, band_width: int = 1) -> None:
        super().__init__()
        self.band_width = band_width

    def forward(self, x: Tensor) -> Tensor:
        band_count = (x.shape[-1] - 1) // 2 // self.band_width
        bins = torch.view_as_real(torch.fft.rfft(x))[..., 1 : 1 + band_count * self.band_width, :]
        bands = bins.reshape(*x.shape[:-1], band_count, 2 * self.band_width)
        magnitudes: Tensor = torch.linalg.vector_norm(bands, dim=-1) * (2 / x.shape[-1]) ** 0.5
        return magnitudes


class Maxout(nn.Module):
    """Each class's logit is the largest of its ``piece_count`` affine functions (Goodfellow et al., 2013)."""

    def __init__(self, feature_count: int, class_count: int, piece_count: int) -> None:
        super().__init__()
        self.linear, self.piece_count = nn.Linear(feature_count, class_count * piece_count), piece_count

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.linear(x).unflatten(1, (-1, self.piece_count)).amax(2)
        return logits
