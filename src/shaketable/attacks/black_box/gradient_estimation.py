"""Descent on gradients that are estimated from scores, after Ilyas et al., "Prior convictions" (2019), and Cheng et
al., "Improving black-box adversarial attacks with a transfer-based prior" (2019).

Departures: the priors are those of ``MixedSampler``. A round corrects the previous estimate by the minimum-norm update
that fits its finite differences (block Kaczmarz), so the estimate becomes exact on a linear model. The same queries
give the gradient for every class, and the descent targets the class with the lowest predicted margin. Probes grow
until the scores change, which crosses the plateaus of a tree ensemble or a quantiser.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.attacks.black_box.query_session import QuerySession
from shaketable.attacks.black_box.subspace_search import MixedSampler
from shaketable.core.reading import Reading
from shaketable.core.target import Target
from shaketable.records.goals import is_goal_achieved
from shaketable.threats.ball import broadcast_per_example

PROBES_PER_ROUND = 20
PROBE_SIZES, MAX_PROBE_SIZE = (0.01, 0.03, 0.1, 0.3), 2.0
"""The candidates for the minimum probe size, and the maximum that probes grow to, as fractions of the budget."""
MAX_STALLED_ROUNDS = 8
"""The number of rounds in which no probe changes the scores, before an example is left to another search."""
PAIRS_PER_SIZE = 3
"""The number of antithetic probe pairs that evaluate a candidate size."""
INITIAL_STEP_SIZE, FINAL_STEP_SIZE = 0.4, 0.1
MAX_DEVIATIONS = 4


def run_estimated_descent(session: QuerySession, indices: Tensor, queries: int, min_probe_size: float) -> None:
    """Descend from the best perturbations so far, with at most ``queries`` queries per example."""
    ball, target = session.ball, session.scenario.target
    if queries < 4:
        return
    probe_count = min(PROBES_PER_ROUND, queries // 3)
    sampler = MixedSampler(session) if session.has_long_waveforms and probe_count > 1 else session.probe_sampler
    round_count = (queries - 1) // (probe_count + 1)
    deltas, sizes = session.best.delta.clone(), torch.full_like(session.best.margin, min_probe_size)
    gradients = ball.x.new_zeros(len(ball), target.goal.classes, ball.x[0].numel())
    target_mask = target.goal.get_target_mask(target.y)
    for round_index in range(round_count):
        if not len(indices := session.get_active_indices(indices, probe_count + 2)):
            return
        delta, amplitude = deltas[indices], session.probe_sampler.amplitude[indices]
        probes = sampler.draw_probes(indices, delta, probe_count, target_mask[indices], level_exponent=1)
        offsets = probes * (broadcast_per_example(sizes[indices], amplitude) * amplitude)[:, None]
        repeated = indices.repeat_interleave(probe_count + 1)
        reading = session.query_model(repeated, torch.cat([delta[:, None], delta[:, None] + offsets], 1).flatten(0, 1))
        session.record_results(indices, delta, reading.select_examples(slice(None, None, probe_count + 1)))
        margins = _compute_class_margins(target[repeated], reading).to(delta).unflatten(0, (len(indices), -1))

        differences = ((margins[:, 1:] - margins[:, :1]) / sizes[indices, None, None]).nan_to_num(0, 0, 0)
        if session.scenario.is_random:
            differences = _clip_outliers(differences)
        gradients[indices], residuals = _update_gradients(gradients[indices], probes.flatten(2), differences)
        target_class, step = _select_target_class(session, indices, margins[:, 0], gradients[indices], delta)
        target_mask[indices] = F.one_hot(target_class, target.goal.classes).bool()
        sampler.record_rewards(indices, (residuals * target_mask[indices, None]).sum(2).square())
        is_flat = ((differences * target_mask[indices, None]).sum(2) == 0).float().mean(1) > 0.2
        sizes[indices] = (sizes[indices] * torch.where(is_flat, 2, 0.8)).clamp(min_probe_size, MAX_PROBE_SIZE)
        step_size = INITIAL_STEP_SIZE + (FINAL_STEP_SIZE - INITIAL_STEP_SIZE) * round_index / round_count
        deltas[indices] = ball[indices].project(delta + step_size * step)
        indices = indices[gradients[indices].flatten(1).any(1) | (round_index < MAX_STALLED_ROUNDS)]
    session.try_perturbations(indices, deltas[indices])


def select_probe_size(session: QuerySession, indices: Tensor) -> float | None:
    """Return the size at which antithetic probes have the most nearly opposite effects, or None for flat scores.

    Curvature biases larger sizes, and rounding or noise smaller ones. Both depend on the model, so examples are pooled.
    """
    if not len(indices := session.get_active_indices(indices, 100)):
        return 0.1
    target, sampler, delta = session.scenario.target, session.probe_sampler, session.best.delta[indices]
    offsets = sampler.draw_probes(indices, delta, PAIRS_PER_SIZE) * sampler.amplitude[indices, None]
    center = delta[:, None]
    points = torch.cat([center, *(center + sign * size * offsets for size in PROBE_SIZES for sign in (1, -1))], 1)
    repeated = indices.repeat_interleave(points.shape[1])
    reading = session.query_model(repeated, points.flatten(0, 1))
    margins = target.goal.margin(reading, target.y[repeated]).view(len(indices), -1)
    forward, backward = (margins[:, 1:] - margins[:, :1]).view(len(indices), -1, 2, PAIRS_PER_SIZE).unbind(2)
    asymmetry = (forward + backward).abs().sum(2) / (forward.abs() + backward.abs()).sum(2)
    size_index = int(asymmetry.nan_to_num(1).mean(0).argmin())
    return None if (forward[:, size_index] == 0).float().mean() > 0.2 else PROBE_SIZES[size_index]


def _compute_class_margins(target: Target, reading: Reading) -> Tensor:
    """Return the margin to the goal via every class, shaped (examples, classes). It is infinite where unreachable."""
    is_target = target.goal.get_target_mask(target.y)
    margins = reading.scores.masked_fill(is_target, -torch.inf).amax(1, keepdim=True) - reading.scores
    if reading.alarm is None:
        return margins.where(is_target, torch.inf)
    with_rejection = margins.where(is_target, -reading.get_class_alarm(reading.prediction)[:, None])
    without_rejection = margins.maximum(reading.alarm.reshape(len(margins), -1)).where(is_target, torch.inf)
    is_rejection_successful = is_goal_achieved(target.goal.name, is_target, torch.ones_like(is_target))
    return with_rejection.where(is_rejection_successful, without_rejection)


def _clip_outliers(differences: Tensor) -> Tensor:
    """Centre a round's finite differences, and limit them to ``MAX_DEVIATIONS`` median absolute deviations."""
    differences = differences - differences.median(1, keepdim=True).values
    limit = MAX_DEVIATIONS * differences.abs().median(1, keepdim=True).values
    return differences.clamp(-limit, limit).where(limit > 0, differences)


def _update_gradients(gradients: Tensor, probes: Tensor, differences: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest gradients that fit the finite ``differences``, and the residuals before the update."""
    residuals = differences - probes @ gradients.mT
    gram = probes @ probes.mT
    gram += probes.shape[2]  # an offset common to all differences is curvature or noise, not gradient
    gram.diagonal(0, 1, 2).add_(0.05 * probes.shape[2])
    return gradients + torch.linalg.solve(gram, residuals).mT @ probes, residuals


def _select_target_class(
    session: QuerySession, indices: Tensor, margins: Tensor, gradients: Tensor, delta: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the class with the lowest linearised margin within the budget, and the full-budget step towards it."""
    ball = session.ball[indices.repeat_interleave(margins.shape[1])]
    amplitude = session.probe_sampler.amplitude[indices]
    steps = ball.step(-gradients.reshape(ball.x.shape)).unflatten(0, margins.shape)
    displacements = ((steps - delta[:, None]) / amplitude.where(amplitude > 0, 1)[:, None]).flatten(2)
    target_class = (margins + (gradients * displacements).sum(2)).nan_to_num(torch.inf).argmin(1)
    return target_class, steps[torch.arange(len(indices)), target_class]
