"""A classifier that predicts by a vote of noisy copies of its input: Cohen, Rosenfeld and Kolter, "Certified
adversarial robustness via randomized smoothing" (2019).

Departures: the vote has no fixed size and never abstains. It continues until one class is ``lead`` votes ahead of every
other, so a clear case is cheap and a close one gets more draws. The noise is resampled on every call, since an attacker
could fit a perturbation to any fixed draws.
"""

from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.core.reading import ModelFunction, Reading
from shaketable.models.features import WindowNorm
from shaketable.threats.ball import Ball, LinfBall, broadcast_per_example

ANTITHETIC_PAIR_COUNT = 2
"""Pairs of opposite draws in ``compute_mean_logits``. Within a pair, the noise's first-order effect cancels."""
MAX_CHUNK_ELEMENTS = 2**19
"""The size of one batch of noisy copies in a vote."""
DEFAULT_LEAD = 32
"""A vote costs at least this many passes. A larger lead lowers its error rate, and so proves slightly larger radii."""
MIN_EXCLUSION_EXPONENT = 8.0
"""The threshold of ``find_possible_winners``. A single vote of 48 draws to 16 just meets it."""


class MeanLogitsMode:
    """Runs a model with ``compute_mean_logits`` replacing the vote of every smoothed layer. It is for search only."""

    def __init__(self) -> None:
        self.was_used = False

    def wrap_model(self, model: ModelFunction) -> ModelFunction:
        def call_model(x: Tensor) -> Reading:
            token = _ACTIVE_MODE.set(self)
            try:
                return model(x)
            finally:
                _ACTIVE_MODE.reset(token)

        return call_model


_ACTIVE_MODE: ContextVar[MeanLogitsMode | None] = ContextVar("mean_logits_mode", default=None)


class Smoothed(nn.Module):
    """``base`` returns logits. ``sigma`` is the noise's standard deviation, and broadcasts against the examples.

    With ``normalize``, each channel of each window is z-scored before the noise is added, so the noise follows the
    window's level and ``sigma`` is a multiple of its RMS. Without, ``sigma`` is in the units of the signal.
    """

    sigma: Tensor

    def __init__(
        self, base: nn.Module, sigma: Tensor | float, normalize: bool = False, lead: int = DEFAULT_LEAD
    ) -> None:
        super().__init__()
        self.base, self.lead = base, lead
        self.norm = WindowNorm() if normalize else None
        self.register_buffer("sigma", torch.as_tensor(sigma))

    def forward(self, x: Tensor) -> Tensor:
        """Return the log vote fractions, (examples, classes). Their gradient is that of ``compute_mean_logits``."""
        if mode := _ACTIVE_MODE.get():
            mode.was_used = True
            return self.compute_mean_logits(x)
        with torch.no_grad():
            scores = self._run_vote(x)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return scores
        logits = self.compute_mean_logits(x)
        return scores + (logits - logits.detach()).nan_to_num(0)

    def compute_mean_logits(self, x: Tensor) -> Tensor:
        """Return the mean logits over a few new draws: a cheap, differentiable approximation of the vote."""
        noise = torch.randn(ANTITHETIC_PAIR_COUNT, *x.shape, dtype=x.dtype, device=x.device).mul_(self.sigma.to(x))
        logits: Tensor = self.base((self.compute_center(x) + torch.cat([noise, -noise])).flatten(0, 1))
        return logits.reshape(2 * ANTITHETIC_PAIR_COUNT, len(x), -1).mean(0)

    def compute_center(self, x: Tensor) -> Tensor:
        """Return the signal that the noise is added to. Double precision makes the z-score exact at a large offset."""
        return x if self.norm is None else self.norm(x.double()).to(x)

    def draw_logits(self, center: Tensor) -> Tensor:
        """The noise comes from the CPU's generator on any device, so that ``verify`` can repeat a certificate."""
        noise = torch.randn(center.shape, dtype=center.dtype).to(center.device)
        logits: Tensor = self.base(center.addcmul(noise, self.sigma.to(center)))
        return logits

    @torch.no_grad()
    def count_votes(self, x: Tensor, draw_counts: Tensor) -> Tensor:
        """Return the votes and the summed class probabilities over each example's draws, (2, examples, classes + 1).

        The last column counts the draws on which the base model's output is not finite.
        """
        center, totals = self.compute_center(x), x.new_zeros((), dtype=torch.float64)
        for example_indices in torch.repeat_interleave(draw_counts).split(max(1, MAX_CHUNK_ELEMENTS // x[0].numel())):
            logits = self.draw_logits(center[example_indices]).double()
            is_finite = logits.amax(1, keepdim=True).isfinite()
            logits = F.pad(logits, (0, 1), value=-torch.inf)
            is_last_column = torch.arange(logits.shape[1], device=x.device) == logits.shape[1] - 1
            logits = logits.where(is_finite, is_last_column.log())
            counts = torch.stack([F.one_hot(logits.argmax(1), len(is_last_column)), logits.softmax(1)], 1)
            totals = totals + counts.new_zeros(len(x), *counts.shape[1:]).index_add_(0, example_indices, counts)
        return totals.transpose(0, 1)

    def estimate_vote_counts(self, scores: Tensor) -> Tensor:
        """Return the draws per class behind a vote's ``scores``. They are too low if the vote overshot ``lead``."""
        fractions = scores.softmax(-1)
        return fractions * self.lead / -fractions.topk(2).values.diff()

    def find_possible_winners(self, counts: Tensor) -> Tensor:
        """Return the mask of the classes that may win a further vote, from the pooled ``counts`` of earlier votes.

        Suppose that a class trails the first by k of their n draws, and that its expected deficit per draw is d. The
        deficit k has a probability below exp(-(k - n d)² / 2n), by Hoeffding's inequality, and the class wins the next
        vote with one below exp(-2 ``lead`` d). It is excluded if the product is small for every d. The probability that
        a class is excluded and then wins is below 3e-4, so further votes would not change an error rate.
        """
        first = counts.amax(1, keepdim=True)
        deficit = first - counts
        capped = deficit.clamp(max=2 * self.lead)
        return ~(capped * (2 * deficit - capped) / (2 * (first + counts)) >= MIN_EXCLUSION_EXPONENT)

    def _run_vote(self, x: Tensor) -> Tensor:
        """Return the log vote fractions, or NaN for an example whose non-finite draws win."""
        totals = self.count_votes(x, torch.full((len(x),), self.lead, device=x.device))
        votes, probability_sums = totals
        while (is_undecided := (deficit := self.lead + votes.topk(2).values.diff()[:, 0].long()) > 0).any():
            # The minimum saves rounds. It must not depend on the batch, or the distribution of the scores would too.
            draw_counts = deficit[is_undecided].clamp(min=self.lead // 2)
            totals[:, is_undecided] += self.count_votes(x[is_undecided], draw_counts)
        # The mean probabilities count as half a vote. No prediction changes, and the scores respond to small changes.
        draw_counts = votes.sum(1, keepdim=True)
        scores: Tensor = ((votes + probability_sums / draw_counts / 2) / (draw_counts + 0.5)).log()
        scores = scores[:, :-1].where(scores.argmax(1, keepdim=True) < scores.shape[1] - 1, torch.nan)
        return scores.to(torch.promote_types(x.dtype, torch.float32))


class Displacement:
    """A bound on how far an attacker at the sensor can move the centre of the noise, in standard deviations.

    Without normalisation the centre is the signal, and it moves by the perturbation δ. With it, the centre of a channel
    is z = √(n − 1) c / ‖c‖, where c is the window minus its mean. The noise added to z is fixed, so the attacker's
    whole effect on the level, the offset and the noise is in the movement of z:

    - subtracting the mean is an orthogonal projection, so c moves by at most ‖δ‖;
    - with r = ‖δ‖ / ‖c‖ below one, c then rotates by at most asin r, and z moves along its sphere by a chord of at most
      2 sin(½ asin r) √(n − 1);
    - the chord is convex in r, so the ratio of chord to ‖δ‖ at the whole budget also bounds it for any fraction of the
      budget, which is what a channel gets when several have a joint budget;
    - for r ≥ 1, the window can be cancelled and replaced by anything, so nothing is proved. That covers a flat window,
      and a quiet one under an absolute budget. The z-score has no epsilon.

    A band is ignored, which only makes the bound conservative.
    """

    def __init__(self, model: Smoothed, ball: Ball) -> None:
        x, self.is_linf = ball.x.double(), isinstance(ball, LinfBall)
        self.shape, self.radius = x.shape, ball.radius.double()
        self.channel_mask = x.new_ones(()) if ball.channels is None else ball.channels.double()
        self.sigma = model.sigma.to(ball.x).double().abs()
        self.centered_norm: Tensor | None = None
        if model.norm is not None:
            self.centered_norm = (x - x.mean(-1, keepdim=True)).norm(dim=-1, keepdim=True)
            self.sigma = torch.atleast_1d(self.sigma).amin(-1, keepdim=True)  # one sample moves its whole window

    def __call__(self, scale: Tensor | float = 1.0) -> Tensor:
        """Return the bound for each example at ``scale`` times its budget. It is infinite where r ≥ 1 or sigma is 0."""
        shifts = self.compute_shifts(scale)
        if self.is_linf:  # every value can move at once
            return (shifts.flatten(1).square().sum(1) * (self.shape.numel() / shifts.numel())).sqrt()
        # For values with a joint budget, the worst case spends all of it where it moves the centre furthest.
        joint_axes = [axis for axis in range(1, shifts.ndim) if self.radius.shape[axis] == 1]
        bounds: Tensor = (shifts.amax(joint_axes) if joint_axes else shifts).reshape(len(shifts), -1).norm(dim=1)
        return bounds

    def compute_shifts(self, scale: Tensor | float = 1.0) -> Tensor:
        """Return the shift of each channel or value if it gets its whole budget. It broadcasts against the examples."""
        scale = broadcast_per_example(scale, self.radius) if isinstance(scale, Tensor) else scale
        budget = self.radius * self.channel_mask * scale
        return (budget * self._compute_gain(budget) / self.sigma).where(budget > 0, 0)

    def _compute_gain(self, budget: Tensor) -> Tensor | float:
        """Return the largest ratio of the centre's shift to the signal's."""
        if self.centered_norm is None:
            return 1.0
        sample_count = self.shape[-1]
        repeat_count = sample_count / budget.shape[-1] if self.is_linf else 1
        r = budget.norm(dim=-1, keepdim=True) * repeat_count**0.5 / self.centered_norm
        return torch.where(r < 1, (sample_count - 1) ** 0.5 / self.centered_norm / (r.asin() / 2).cos(), torch.inf)
