"""Sizes that a budget can be compared with, measured on the data as multiples of that budget.

Every size is in the norm, the band and the channels of a ``Ball``. Each function reads a bounded sample of the
examples, so its cost does not grow with their number.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import gammaincinv
from torch import Tensor

from shaketable.threats.ball import Ball, LinfBall

MAX_SAMPLE_COUNT, MAX_SAMPLE_ELEMENTS, MIN_SAMPLE_COUNT = 256, 2**20, 8
QUIET_FRACTION = 0.25
"""The noise floor is estimated on this fraction of the windows: those with the least power."""
FLOOR_QUANTILE = 0.1
"""The quantile over frequency of their mean periodogram that is taken as the floor. Tones and resonances lie above."""
PASSBAND = 0.8
"""As a fraction of the Nyquist frequency. Above it, an anti-aliasing filter attenuates the noise."""
MIN_BIN_COUNT = 16


def select_sample(indices: Tensor, element_count: int, max_count: int = MAX_SAMPLE_COUNT) -> Tensor:
    """Return at most ``max_count`` evenly spaced ``indices``, and fewer if each example has many elements."""
    count = min(len(indices), max_count, max(MIN_SAMPLE_COUNT, MAX_SAMPLE_ELEMENTS // element_count))
    return indices[(2 * torch.arange(count, device=indices.device) + 1) * len(indices) // max(1, 2 * count)]


def estimate_noise_rms(x: Tensor, band: Tensor | None = None) -> Tensor | None:
    """Return each channel's RMS of the white noise whose density is the floor of the spectrum of ``x``.

    Args:
        x: Windows shaped (examples, channels, samples).
        band: A mask of the FFT bins in which to look for the floor. It is ignored if it leaves too few bins.

    Returns:
        A tensor shaped (channels,), or None if the windows are too short to tell a floor from a signal.
    """
    x = x[select_sample(torch.arange(len(x)), x[0].numel())].double()
    bins = torch.arange(x.shape[-1] // 2 + 1)
    is_usable = (bins >= 2) & (bins <= PASSBAND * x.shape[-1] / 2)
    if band is not None and (in_band := is_usable & band.flatten().bool()).sum() >= MIN_BIN_COUNT:
        is_usable = in_band
    if is_usable.sum() < MIN_BIN_COUNT:
        return None
    window_count = max(1, round(QUIET_FRACTION * len(x)))
    quietest = x.take_along_dim(x.var(-1, keepdim=True).argsort(dim=0, stable=True)[:window_count], 0)
    taper = torch.hann_window(x.shape[-1], dtype=x.dtype)
    spectra = torch.fft.rfft((quietest - quietest.mean(-1, keepdim=True)) * taper)[..., is_usable]
    power = spectra.abs().square().mean(0) / taper.square().sum()
    # The mean of K periodograms of white noise is its variance times a Gamma(K, 1 / K) variable.
    expected_quantile = float(gammaincinv(window_count, FLOOR_QUANTILE)) / window_count
    noise_rms: Tensor = (power.quantile(FLOOR_QUANTILE, dim=-1) / expected_quantile).sqrt()
    return noise_rms


def measure_noise_scale(ball: Ball, noise_rms: Tensor, step: Tensor | None = None) -> tuple[float, int]:
    """Return the median size of white noise as a multiple of the median budget, and the channel that decides it.

    Args:
        ball: Around windows shaped (examples, channels, samples).
        noise_rms: Per channel, of Gaussian noise over the whole spectrum.
        step: Per channel, a quantiser's step. Its error is uniform and white, with a variance of ``step**2 / 12``.
    """
    generator, radius = np.random.default_rng(0), ball.radius.double().median(0, keepdim=True).values
    shape = max(1, min(64, 2**16 // ball.x[0].numel())), *ball.x.shape[1:]
    step = torch.zeros_like(noise_rms) if step is None else step
    noise = noise_rms[:, None] * torch.from_numpy(generator.standard_normal(shape))
    noise += step[:, None] * torch.from_numpy(generator.uniform(-0.5, 0.5, shape))
    noise = ball.apply_masks(noise) * (radius > 0)
    channel_ratios = (noise.square().mean((0, 2)).sqrt() / radius.flatten()).nan_to_num(0)
    return float(replace(ball, radius=radius).compute_budget_ratio(noise).median()), int(channel_ratios.argmax())


def measure_class_distance(ball: Ball, references: Tensor, is_target: Tensor, *, match_spectrum: bool) -> float:
    """Return the median multiple of the budget that turns an example of ``ball`` into its nearest target.

    Only the ball's band and channels are changed, so the result equals the target only there.

    Args:
        references: Real examples, shaped like ``ball.x`` but for their number.
        is_target: Shaped (examples, references). Every example has at least one target.
        match_spectrum: Match only the magnitudes of the target's FFT, and keep the example's own phases. By Parseval's
            theorem, that is the smallest such change in L2. In L∞, the size of that same change is returned.
    """
    x, references = (ball.apply_masks(values.double()) for values in (ball.x, references))
    ball = replace(ball, radius=ball.radius.double())
    if match_spectrum:
        spectra, magnitudes = torch.fft.rfft(x), torch.fft.rfft(references).abs()
        weights = torch.ones(spectra.shape[-1], dtype=x.dtype)
        weights[1 : (x.shape[-1] + 1) // 2] = 2**0.5  # these bins also stand for their negative frequencies
        nearest = _find_nearest(spectra.abs() * weights, magnitudes * weights, ball.radius, is_target, 2)
        targets = torch.fft.irfft(torch.polar(magnitudes[nearest], spectra.angle()), x.shape[-1])
    else:
        order = torch.inf if isinstance(ball, LinfBall) else 2
        targets = references[_find_nearest(x, references, ball.radius, is_target, order)]
    return float(ball.compute_budget_ratio(targets - x).median())


def _find_nearest(x: Tensor, references: Tensor, radius: Tensor, is_target: Tensor, order: float) -> Tensor:
    """Return the index of each example's target with the lowest distance over radius, as a maximum over channels."""
    radius = radius.flatten(1).T
    x, references = (values.reshape(len(values), len(radius), -1).transpose(0, 1) for values in (x, references))
    ratios = (torch.cdist(x, references, order) / radius[..., None]).nan_to_num(0).amax(0)
    return ratios.masked_fill(~is_target, torch.inf).argmin(1)
