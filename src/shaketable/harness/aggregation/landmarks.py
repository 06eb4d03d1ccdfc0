"""The landmarks of each threat that depend on the test set alone: noise floors, and distances between classes."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from shaketable.core.examples import Dataset
from shaketable.harness.config.audit_file import SensorSection
from shaketable.harness.config.sensor import resolve_sensor_noise
from shaketable.records.goals import compute_target_mask
from shaketable.records.results import Landmark, LandmarkKind, Landmarks
from shaketable.records.terms import GOALS, GoalName
from shaketable.threats import Ball, Threat
from shaketable.threats.ball import LinfBall
from shaketable.threats.landmarks import (
    estimate_noise_rms,
    measure_class_distance,
    measure_noise_scale,
    select_sample,
)

MAX_QUERY_COUNT = 64
"""The number of examples whose nearest target is searched for."""
ELEMENTS_PER_BUDGET = 32
"""Each channel or feature with its own budget takes a distance matrix, and counts as at least this many elements."""


def measure_landmarks(name: str, threat: Threat, data: Dataset, sensor: SensorSection | None) -> Iterator[Landmarks]:
    """Yield the landmarks of the threat called ``name``, for each goal that applies to some test examples.

    A regression model's goals all apply to every example, so it has only those of ``any``.
    """
    x, y = data.test.x, data.test.y
    if not x.is_floating_point() or not len(x):
        return
    first_ball = threat.around(x[:1])
    noise_rms = estimate_noise_rms(x, first_ball.band) if data.rate else None
    references = _select_references(y, max(x[0].numel(), ELEMENTS_PER_BUDGET * first_ball.radius.numel()))
    goals: tuple[GoalName, ...] = GOALS if data.healthy and not data.is_regression else ("any",)
    for goal in goals:
        target_mask = torch.from_numpy(compute_target_mask(goal, len(data.classes), data.healthy))
        if not len(indices := select_sample(target_mask.any(1)[y].nonzero()[:, 0], x[0].numel())):
            continue
        ball, sizes = threat.around(x[indices]), dict[LandmarkKind, tuple[float, int | None]]()
        if noise_rms is not None:
            sizes["noise-floor"] = measure_noise_scale(ball, noise_rms)
        if sensor:
            sizes["sensor-noise"] = measure_noise_scale(ball, *resolve_sensor_noise(sensor, data))
        is_target = target_mask[y[indices]][:, y[references]]
        if len(queries := select_sample(is_target.any(1).nonzero()[:, 0], x[0].numel(), MAX_QUERY_COUNT)):
            arguments = ball[queries], x[references], is_target[queries]
            if data.rate:
                sizes["spectrum-distance"] = measure_class_distance(*arguments, match_spectrum=True), None
            sizes["class-distance"] = measure_class_distance(*arguments, match_spectrum=False), None
        physical, levels = measure_physical_budget(ball) if x.ndim == 3 else ((), ())
        yield Landmarks(
            threat=name,
            goal=goal,
            physical=physical,
            levels=levels,
            is_partial=any(mask is not None and not mask.all() for mask in (ball.channels, ball.band)),
            items=tuple(
                Landmark(kind=kind, scale=scale, channel=channel)
                for kind, (scale, channel) in sizes.items()
                if 0 < scale < math.inf  # a constant signal or a budget of 0 has no position on a logarithmic scale
            ),
        )


def measure_physical_budget(ball: Ball) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return each channel's median budget, as a peak for L∞ and otherwise as an RMS, and its median RMS level."""
    x = ball.x
    radius = ball.radius.double().expand(*x.shape[:2], 1) * (1 if ball.channels is None else ball.channels)
    physical = radius.amax(2) / (1 if isinstance(ball, LinfBall) else x.shape[2] ** 0.5)
    return tuple(physical.median(0).values.tolist()), tuple(x.std(2, correction=0).median(0).values.tolist())


def _select_references(y: Tensor, element_count: int) -> Tensor:
    """Return a sample that is even across the classes, so that a rare class is in it."""
    counts = y.unique(return_counts=True)[1].tolist()
    class_count, class_indices = len(counts), y.argsort(stable=True).split(counts)
    max_count = max(1, len(select_sample(torch.arange(len(y) * class_count), element_count)) // class_count)
    return torch.cat([select_sample(indices, 1, max_count) for indices in class_indices])
