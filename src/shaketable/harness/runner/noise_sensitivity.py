"""The level at which white noise, with no attacker, changes a model's predictions."""

import math

import numpy as np
import torch
from torch import Tensor

from shaketable.core.seeding import seed_generators
from shaketable.harness.runner.attack_runner import AttackRunner
from shaketable.records.results import NOISE_CHANGE_FRACTION, NoiseSensitivity
from shaketable.threats import Threat
from shaketable.threats.ball import broadcast_per_example
from shaketable.threats.landmarks import select_sample

MAX_EXAMPLE_COUNT = 40
MIN_LEVEL, MAX_LEVEL = 1e-4, 4.0
"""The range that is searched, in multiples of each example's own deviation: from 80 dB below it to 12 dB above."""
BISECTION_COUNT = 7
"""It narrows that range to 0.72 dB."""
TOLERANCE = 1.2
"""The ratio by which a replay may differ: rounding can change the last steps of the bisection."""


def measure_noise_sensitivity(runner: AttackRunner, threat: Threat) -> NoiseSensitivity | None:
    """Return the multiple of the budget at which Gaussian noise changes ``NOISE_CHANGE_FRACTION`` of the decisions.

    Each sampled example has one noise signal in the threat's band and channels, whose gain is found by bisection. A
    decision is the prediction and a detector's rejection. Returns None for a model that is not repeatable.
    """
    test = runner.test
    if "unstable" in runner.evaluator.diagnostics:
        return None
    sample = test[select_sample(torch.arange(len(test), device=test.y.device), test.x[0].numel(), MAX_EXAMPLE_COUNT)]
    ball, goal = threat.around(sample.x), runner.get_goal("any")
    noise = ball.apply_masks(torch.from_numpy(np.random.default_rng(0).standard_normal(ball.x.shape)).to(ball.x))
    noise *= ball.radius
    noise /= broadcast_per_example(ball.compute_budget_ratio(noise), noise)
    centre = ball.x.mean(-1 if ball.x.ndim > 2 else 0, keepdim=True)
    signal_scale = ball.compute_budget_ratio(ball.x.sub(centre) * (ball.radius > 0))
    is_measurable = (signal_scale > 0) & signal_scale.isfinite() & noise.flatten(1).isfinite().all(1)
    if not is_measurable.any():
        return None
    sample, noise, signal_scale = sample[is_measurable], noise[is_measurable], signal_scale[is_measurable]

    def read_decisions(scale: Tensor) -> Tensor:
        with seed_generators(0):  # a random model makes the same draws in every call
            reading = runner.monitor.read_model(sample.x + broadcast_per_example(scale, noise) * noise)
        reading = goal.compare_values(reading, sample.values)
        return reading.prediction.where(reading.is_finite & ~reading.rejected, -1)

    low, high = MIN_LEVEL * signal_scale, MAX_LEVEL * signal_scale
    with runner.protect_model():
        clean = read_decisions(torch.zeros_like(low))
        is_reached = read_decisions(high) != clean
        for _ in range(BISECTION_COUNT):
            middle = low.sqrt() * high.sqrt()
            is_changed = read_decisions(middle) != clean
            low, high, is_reached = (
                low.where(is_changed, middle),
                middle.where(is_changed, high),
                is_reached | is_changed,
            )
    rank = math.ceil(NOISE_CHANGE_FRACTION * len(sample))
    if is_reached.sum() < rank:
        return NoiseSensitivity(scale=float(high.min()), is_reached=False)
    return NoiseSensitivity(scale=float(high[is_reached].kthvalue(rank).values), is_reached=True)


def is_same_sensitivity(stored: NoiseSensitivity, replayed: object) -> bool:
    return (
        isinstance(replayed, NoiseSensitivity)
        and stored.is_reached == replayed.is_reached
        and replayed.scale / TOLERANCE <= stored.scale <= replayed.scale * TOLERANCE
    )
