"""Gradients through feature code that is written with NumPy, SciPy and PyWavelets."""
