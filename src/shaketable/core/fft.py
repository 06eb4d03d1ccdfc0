"""Real Fourier transforms of the last axis, without autograd, for layers that have a hand-written backward pass.

On a CPU, torch takes two to three times as long as SciPy unless the length is a power of two.
"""

import scipy.fft
import torch
from torch import Tensor

from shaketable.core.torch_internals import is_intercepted


def compute_rfft(signal: Tensor) -> Tensor:
    if _prefers_scipy(signal, signal.shape[-1]):
        return torch.from_numpy(scipy.fft.rfft(signal.numpy(force=True)))
    spectrum: Tensor = torch.fft.rfft(signal)
    return spectrum


def compute_unscaled_irfft(spectrum: Tensor, length: int) -> Tensor:
    """Return ``length`` times the inverse of ``compute_rfft``."""
    if _prefers_scipy(spectrum, length):
        return torch.from_numpy(scipy.fft.irfft(spectrum.numpy(force=True), length, norm="forward"))
    signal: Tensor = torch.fft.irfft(spectrum, length, norm="forward")
    return signal


def _prefers_scipy(values: Tensor, length: int) -> bool:
    """A tracer must see a torch operator: it would take values that pass through NumPy as opaque or as constants."""
    return not is_intercepted() and values.is_cpu and length.bit_count() > 1
