"""The state that black-box searches share: the remaining queries, the best perturbations and the probe distribution."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from shaketable.attacks.black_box.perturbations import MIN_WAVEFORM_LENGTH, normalize_rms
from shaketable.attacks.black_box.surrogate_attacks import SurrogateEnsemble
from shaketable.attacks.scenario import Scenario
from shaketable.core.reading import Reading
from shaketable.threats import Ball
from shaketable.threats.projected_gradient import SUCCESS_MARGIN, BestPerturbations

CONFIRMATION_DRAWS = 5
"""The number of additional queries that confirm a success against a random model."""
BAND_COUNT = 16
"""The number of equal frequency bands that a probe of a waveform can be restricted to."""
REWARD_DECAY = 0.9
"""The factor by which the probes' reward statistics decay at every draw."""


class QuerySession:
    """Searches use one session in turn. Example ``indices`` must be sorted, and may repeat."""

    def __init__(self, scenario: Scenario, queries: int) -> None:
        self.scenario, self.ball, self.generator = scenario, scenario.ball, scenario.generator
        self.best = BestPerturbations(scenario.ball)
        self.is_low_dimensional = scenario.ball.x[0].numel() < MIN_WAVEFORM_LENGTH
        """Whether an example has so few values that changing a single one is effective."""
        self.has_long_waveforms = (
            scenario.knowledge.is_waveform and self.ball.x.shape[self.ball.time_axis] >= MIN_WAVEFORM_LENGTH
        )
        self.remaining_queries = torch.full_like(scenario.target.y, queries)
        self.has_chance_successes = scenario.is_random and scenario.target.draw_count == 1
        """Whether a reading is a single draw of a random model."""

    @cached_property
    def probe_sampler(self) -> "ProbeSampler":
        return ProbeSampler(self.scenario)

    def split_examples(self, chunk_size: int) -> list["QuerySession"]:
        """Return sessions on consecutive chunks of the examples. Their queries and results are views of this one's."""
        chunks = []
        for start in range(0, len(self.ball), chunk_size):
            chunk = QuerySession(self.scenario[indices := slice(start, start + chunk_size)], 0)
            chunk.remaining_queries = self.remaining_queries[indices]
            chunk.best.delta, chunk.best.margin = self.best.delta[indices], self.best.margin[indices]
            chunks.append(chunk)
        return chunks

    def get_active_indices(self, indices: Tensor, min_queries: int = 1) -> Tensor:
        """Return the ``indices`` whose examples are still robust and have at least ``min_queries`` queries left."""
        return indices[self.best.is_robust(indices) & (self.remaining_queries[indices] >= min_queries)]

    def query_model(self, indices: Tensor, delta: Tensor) -> Reading:
        """Return the reading at ``delta``, which may exceed the budget, without recording it in ``best``."""
        self.remaining_queries.index_add_(0, indices, -torch.ones_like(indices))
        return self.scenario.target[indices].query_model(self.ball.x[indices] + delta)

    def try_perturbations(self, indices: Tensor, delta: Tensor) -> Tensor:
        """Query and record ``delta``, and return its margins: infinity where an example is no longer active."""
        margin = self.best.margin.new_full(indices.shape, torch.inf)
        repeat_index = torch.arange(len(indices), device=indices.device) - torch.searchsorted(indices, indices)
        is_active = self.best.is_robust(indices) & (repeat_index < self.remaining_queries[indices])
        if is_active.any():
            indices, delta = indices[is_active], delta[is_active]
            margin[is_active] = self.record_results(indices, delta, self.query_model(indices, delta))
        return margin

    def record_results(self, indices: Tensor, delta: Tensor, reading: Reading) -> Tensor:
        """Return the margins of ``reading``, and update ``best`` with the perturbations within the budget."""
        goal, y = self.scenario.target.goal, self.scenario.target.y[indices]
        margin = goal.margin(reading, y).to(self.best.margin)
        margin[(margin == 0) & goal.is_achieved(reading, y)] = -SUCCESS_MARGIN  # a tie that argmax gives the attacker
        is_feasible = self.ball[indices].compute_budget_ratio(delta) <= 1 + 1e-5
        if self.has_chance_successes:
            self._confirm_successes(indices, delta, margin, is_feasible & (margin < 0))
        if is_feasible.any():
            self.best.update_best(indices[is_feasible], delta[is_feasible], margin[is_feasible])
        return margin

    def _confirm_successes(self, indices: Tensor, delta: Tensor, margin: Tensor, is_successful: Tensor) -> None:
        """Replace a successful ``margin`` by the median of new draws, if its example has the queries for them.

        Otherwise the first chance error of a random model would end the search of that example.
        """
        selected = is_successful.nonzero()[:, 0]
        cost = CONFIRMATION_DRAWS * torch.bincount(indices[selected], minlength=len(self.remaining_queries))
        if len(selected := selected[(cost <= self.remaining_queries)[indices[selected]]]):
            target, indices, delta = self.scenario.target, indices[selected], delta[selected]
            readings = (self.query_model(indices, delta) for _ in range(CONFIRMATION_DRAWS))
            draws = [target.goal.margin(reading, target.y[indices]) for reading in readings]
            margin[selected] = torch.stack(draws).median(0).values.to(margin)


class ProbeSampler:
    """Draws query directions, with probabilities that adapt to the rewards of earlier ones.

    A probe is one band of one source, times a random envelope. The sources are noise; the signal, which changes a
    band's energy; its cube, which changes peaks and kurtosis; and every surrogate's gradient, which may be accurate
    only in some bands or time intervals. All examples share the random draws, but have separate reward statistics.
    """

    def __init__(self, scenario: Scenario) -> None:
        self.scenario, ball = scenario, scenario.ball
        self.amplitude = replace(ball, band=None).step(torch.ones_like(ball.x))
        """The change per sample when the whole budget is distributed uniformly."""
        self.axis, self.length = ball.time_axis, ball.x.shape[ball.time_axis]
        self.bands = build_band_masks(ball, BAND_COUNT if self.length >= MIN_WAVEFORM_LENGTH else 1)
        self.has_surrogates = scenario.knowledge.has_surrogates
        source_count = 4 + (len(SurrogateEnsemble(scenario).members) if self.has_surrogates else 0)
        self.reward_sums, self.draw_counts = ball.x.new_zeros(2, len(ball), source_count * len(self.bands))

        x = ball.x.movedim(self.axis, -1).reshape(len(ball), -1, self.length)
        levels = torch.fft.rfft(x - x.mean(2, keepdim=True)).abs() @ F.normalize(self.bands, p=1).T
        self.band_levels = 0.5 + (levels / levels[..., :1]).nan_to_num(1).mean(1)

    def draw_probes(
        self, indices: Tensor, delta: Tensor, count: int, target_mask: Tensor | None = None, level_exponent: float = 0
    ) -> Tensor:
        """Return probes at ``delta``, shaped (examples, count, ...), with unit RMS in units of ``amplitude``.

        ``target_mask`` selects the classes of the surrogates' gradients, by default all target classes. A positive
        ``level_exponent`` favours high-energy bands, where a network's gradient is largest. A model of log spectra is
        more sensitive in the low-energy bands.
        """
        scenario = self.scenario[indices]
        weights = (self._estimate_rewards(indices) * self.band_levels[indices, None] ** level_exponent).flatten(1)
        quantiles = (torch.arange(count) + torch.rand((), generator=scenario.generator)).to(delta) / count
        self.last_draw = torch.searchsorted(F.normalize(weights, p=1).cumsum(1), quantiles.repeat(len(indices), 1))
        self.last_draw.clamp_(max=self.reward_sums.shape[1] - 1)
        source, band = self.last_draw // len(self.bands), self.last_draw % len(self.bands)

        signal = scenario.ball.x + delta
        signal = normalize_rms(signal - signal.mean(self.axis, keepdim=True))
        target_mask = scenario.target.goal.get_target_mask(scenario.target.y) if target_mask is None else target_mask
        gradients = SurrogateEnsemble(scenario).compute_gradients(delta, target_mask) if self.has_surrogates else []
        # The first two sources are multiplied by noise, which is then uniform, or proportional to the signal.
        sources = torch.stack([torch.ones_like(signal), signal, signal, signal**3, *gradients], 1)
        probes = sources.movedim(self.axis + 1, -1)[torch.arange(len(indices))[:, None], source]
        noise = torch.randn(probes.shape[1:], generator=scenario.generator).to(probes)
        is_noise = (source < 2).reshape(*source.shape, *[1] * (noise.ndim - 1))
        probes *= noise.where(is_noise, self._draw_envelopes(noise.shape).to(noise))

        spectra = torch.fft.rfft(probes) * self.bands[band].reshape(*is_noise.shape[:-1], -1)
        probes = torch.fft.irfft(spectra, self.length).movedim(-1, self.axis + 1) * (self.amplitude[indices, None] > 0)
        return normalize_rms(probes.flatten(0, 1)).reshape(probes.shape)

    def record_rewards(self, indices: Tensor, rewards: Tensor) -> None:
        """Record how informative the probes of the last draw were. ``rewards`` is shaped (examples, count)."""
        rewards = rewards / rewards.mean(1, keepdim=True).clamp(min=torch.finfo(rewards.dtype).tiny)
        for totals, increment in ((self.reward_sums, rewards), (self.draw_counts, torch.ones_like(rewards))):
            totals[indices] = (REWARD_DECAY * totals[indices]).scatter_add(1, self.last_draw, increment)

    def _estimate_rewards(self, indices: Tensor) -> Tensor:
        """Return weights shaped (examples, sources, bands). Draws are sparse, so the marginal means are a prior."""
        shape = (len(indices), self.reward_sums.shape[1] // len(self.bands), len(self.bands))
        sums, counts = self.reward_sums[indices].view(shape), self.draw_counts[indices].view(shape)
        source, band = ((sums.sum(axis, True) + 0.5) / (counts.sum(axis, True) + 0.5) for axis in (2, 1))
        return torch.pow((sums + 2 * source * band) / (counts + 2), 1.5) + 1e-3

    def _draw_envelopes(self, shape: torch.Size) -> Tensor:
        """Return piecewise linear envelopes with 1 to 64 knots."""
        generator, envelopes = self.scenario.generator, []
        for octave in torch.randint(7, shape[:1], generator=generator).tolist():
            knots = torch.randn(1, shape[1:-1].numel(), 2**octave, generator=generator)
            envelopes.append(F.interpolate(knots, self.length, mode="linear"))
        return torch.cat(envelopes).reshape(shape)


def build_band_masks(ball: Ball, count: int) -> Tensor:
    """Return masks shaped (bands, bins): the threat's whole band, then its ``count`` equal parts."""
    bin_count = ball.x.shape[ball.time_axis] // 2 + 1
    mask = ball.x.new_ones(bin_count) if ball.band is None else ball.band.flatten()
    band_index = ((mask.cumsum(0) - 1) * count / mask.sum()).long().clamp(min=0)
    return torch.cat([mask[None], (band_index.unique()[:, None] == band_index) * mask])
