"""A search in a small subspace that is built from the signal, for models on spectral and statistical features.

The gradient of a band energy is that band of the signal, the gradient of an envelope line is an amplitude modulation,
and the gradient of a moment is a power of the signal. A few dozen directions therefore span most of such a model's
gradient, where a network's needs thousands.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.fft import ifft, irfft, rfft

from shaketable.attacks.black_box.perturbations import compute_rms, normalize_rms
from shaketable.attacks.black_box.query_session import QuerySession, build_band_masks

BAND_COUNT = 32
ENVELOPE_BAND_EDGES = (1, 8, 16, 24, 32, 48, 64, 128, 256)
"""In bins of the envelope spectrum."""
SHARE_DECAY = 0.6
"""The decay per round of the moving average of the subspace's share of the probes."""
PAIRS_PER_ROUND, MAX_PROBE_SIZE, MOMENTUM = 10, 0.7, 0.8
"""The antithetic probe pairs per round, their maximum size as a fraction of the budget, and the direction's decay."""
MAX_ATTENUATION = 0.9
"""The fraction of a component that a probe may remove. A larger one would add the component with the opposite sign."""
INITIAL_STEP_SIZE, FINAL_STEP_SIZE = 0.4, 0.08


class SubspaceSampler:
    """Draws directions of the subspace, each on one channel, in proportion to their earlier rewards.

    Examples share a prior, since the model computes the same features of each.
    """

    def __init__(self, session: QuerySession) -> None:
        self.ball, self.generator, self.amplitude = session.ball, session.generator, session.probe_sampler.amplitude
        self.bands = build_band_masks(self.ball, BAND_COUNT)
        bins = torch.arange(self.bands.shape[1]).to(self.bands)
        self.envelope_bands = torch.stack(
            [(bins >= low) & (bins < high) for low, high in pairwise(ENVELOPE_BAND_EDGES)]
        )
        channel_count, self.direction_count = self._build_directions(self.ball.x[:1]).shape[1:3]
        self.channel_mask = torch.eye(channel_count).to(self.bands)
        is_allowed = self._to_channels(self.amplitude).amax((0, 2)) > 0
        self.is_allowed = is_allowed.repeat_interleave(self.direction_count)
        self.reward_sums, self.draw_counts = self.bands.new_ones(2, len(self.ball), len(self.is_allowed))

    def draw_probes(self, indices: Tensor, delta: Tensor, count: int) -> Tensor:
        """Return probes at ``delta``, shaped and scaled like those of ``ProbeSampler``."""
        prior = self.reward_sums.sum(0) / self.draw_counts.sum(0)
        weights = (self.reward_sums[indices] + prior) / (self.draw_counts[indices] + 1)
        weights = (weights + 0.1 * weights.mean()) * self.is_allowed
        needs_repeats = count > int(self.is_allowed.sum())
        self.last_draw = torch.multinomial(weights.cpu(), count, needs_repeats, generator=self.generator).to(indices)
        channel, direction = self.last_draw // self.direction_count, self.last_draw % self.direction_count
        directions = self._build_directions(self.ball.x[indices] + delta)
        probes = directions[torch.arange(len(indices))[:, None], channel, direction]
        probes = self.channel_mask[channel][..., None] * probes[:, :, None]
        shape = self.ball.x.movedim(self.ball.time_axis, -1).shape[1:]
        probes = self.ball.apply_masks(probes.reshape(-1, *shape).movedim(-1, self.ball.time_axis))
        return normalize_rms(probes).reshape(len(indices), count, *probes.shape[1:])

    def record_rewards(self, indices: Tensor, rewards: Tensor) -> None:
        """Record how informative the probes of the last draw were. ``rewards`` is shaped (examples, count)."""
        rewards = rewards / rewards.mean(1, keepdim=True).clamp(min=torch.finfo(rewards.dtype).tiny)
        for totals, increment in ((self.reward_sums, rewards), (self.draw_counts, torch.ones_like(rewards))):
            totals[indices] = totals[indices].scatter_add(1, self.last_draw, increment)

    def _build_directions(self, signal: Tensor) -> Tensor:
        """Return band gains, modulations and waveshaping, shaped (examples, channels, directions, samples)."""
        signal = self._to_channels(signal)
        signal = signal - signal.mean(2, keepdim=True)
        signal, length = (signal / compute_rms(signal)).nan_to_num(0, 0, 0)[:, :, None], signal.shape[2]
        analytic = ifft(2 * (spectrum := rfft(signal)), length)
        gains = irfft(spectrum * self.bands, length)
        modulations = irfft(rfft(analytic.abs()) * self.envelope_bands, length) * analytic.sgn().real
        shapes = torch.cat([torch.ones_like(signal), signal**2 - 1, signal**3, signal.sign(), signal**7], 2)
        return torch.cat([gains, modulations, shapes - signal * (shapes * signal).mean(3, keepdim=True)], 2)

    def _to_channels(self, values: Tensor) -> Tensor:
        return values.movedim(self.ball.time_axis, -1).reshape(len(values), -1, values.shape[self.ball.time_axis])


class MixedSampler:
    """Divides each draw between the subspace and ``ProbeSampler``, in proportion to their recent rewards.

    On a network, the rewards of the subspace fall once the gradient's component in it is known.
    """

    def __init__(self, session: QuerySession) -> None:
        self.general, self.subspace = session.probe_sampler, SubspaceSampler(session)
        self.subspace_share = 0.5

    def draw_probes(
        self, indices: Tensor, delta: Tensor, count: int, target_mask: Tensor, level_exponent: float
    ) -> Tensor:
        subspace_count = min(max(1, round(self.subspace_share * count)), count - 1)
        self.counts = [subspace_count, count - subspace_count]
        general = self.general.draw_probes(indices, delta, self.counts[1], target_mask, level_exponent)
        return torch.cat([self.subspace.draw_probes(indices, delta, subspace_count), general], 1)

    def record_rewards(self, indices: Tensor, rewards: Tensor) -> None:
        subspace, general = (rewards / rewards.mean(1, keepdim=True)).nan_to_num(1).split(self.counts, 1)
        self.subspace.record_rewards(indices, subspace)
        self.general.record_rewards(indices, general)
        share = float(subspace.mean() ** 2 / (subspace.mean() ** 2 + general.mean() ** 2))
        self.subspace_share = SHARE_DECAY * self.subspace_share + (1 - SHARE_DECAY) * share


def run_coordinate_search(session: QuerySession, indices: Tensor, queries: int) -> None:
    """Descend from the best perturbations with probes that are large enough to cross the thresholds of trees.

    A round combines the probes that lower the margin, each weighted by its gain per unit of budget, and moves to the
    best of three steps, even if that is worse than the current point.
    """
    sampler = SubspaceSampler(session)
    deltas, margins = session.best.delta.clone(), _compress_margins(session.best.margin)
    directions, cost = torch.zeros_like(deltas), 2 * PAIRS_PER_ROUND + 3
    for round_index in range(round_count := queries // cost):
        if not len(indices := session.get_active_indices(indices, cost)):
            return
        ball, delta, progress = session.ball[indices], deltas[indices], round_index / round_count
        probes = sampler.draw_probes(indices, delta, PAIRS_PER_ROUND).flatten(2)
        amplitude = sampler.amplitude[indices].flatten(1)[:, None]
        decades = torch.rand(PAIRS_PER_ROUND, generator=session.generator).to(delta) * (1 + progress) / 2
        sizes = (MAX_PROBE_SIZE * 10**-decades).expand(len(indices), -1)
        levels = (((ball.x + delta).flatten(1)[:, None] / amplitude).nan_to_num(0, 0, 0) * probes).mean(2)
        # A direction that is orthogonal to the signal has no component to remove.
        limits = (MAX_ATTENUATION * levels).where(levels > 1e-4, torch.inf)
        sizes, probes = torch.cat([sizes, -sizes.minimum(limits)], 1), probes.repeat(1, 2, 1)
        points = delta.flatten(1)[:, None] + sizes[..., None] * probes * amplitude
        gains = (margins[indices, None] - _query_margins(session, indices, points)).nan_to_num(0, 0, 0)
        sampler.record_rewards(indices, torch.sub(*gains.chunk(2, 1)).abs())

        direction = normalize_rms(((gains.relu() / sizes)[:, None] @ probes).view(delta.shape))
        directions[indices] = momentum = MOMENTUM * directions[indices] + direction
        size = INITIAL_STEP_SIZE + (FINAL_STEP_SIZE - INITIAL_STEP_SIZE) * progress
        steps = ((momentum, 2.5 * size), (momentum, size), (direction, size))
        candidates = torch.stack([ball.take_step(delta, *step) for step in steps], 1)
        margins[indices], best_step = _query_margins(session, indices, candidates).min(1)
        deltas[indices] = candidates[torch.arange(len(indices)), best_step]


def _query_margins(session: QuerySession, indices: Tensor, points: Tensor) -> Tensor:
    """Return the compressed margins, shaped (examples, count), of perturbations shaped (examples, count, ...)."""
    repeated = indices.repeat_interleave(points.shape[1])
    margins = session.try_perturbations(repeated, points.reshape(-1, *session.ball.x.shape[1:]))
    return _compress_margins(margins).view(len(indices), -1)


def _compress_margins(margins: Tensor) -> Tensor:
    """A class without votes has a huge margin in log-probabilities, which would dominate every difference."""
    return margins.sign() * margins.abs().log1p()
