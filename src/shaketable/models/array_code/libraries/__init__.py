"""Differentiable torch equivalents of SciPy and PyWavelets functions, with the originals' parameters and defaults.

Signals are tensors. An equivalent raises NotImplementedError for an option that it does not cover.
"""

from shaketable.models.array_code.libraries import filters, numerics, peaks, spectra, statistics, wavelets
from shaketable.models.array_code.libraries.registry import EQUIVALENTS

__all__ = ["EQUIVALENTS", "filters", "numerics", "peaks", "spectra", "statistics", "wavelets"]
