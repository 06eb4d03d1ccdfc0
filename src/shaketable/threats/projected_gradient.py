"""The projected gradient loop that attacks and defences share, and the best iterate of a search.

Madry et al., "Towards deep learning models resistant to adversarial attacks" (2018).
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shaketable.errors import NotApplicable
from shaketable.threats.ball import Ball, compute_peaks

SUCCESS_MARGIN = 1e-4
"""An attack succeeds once its margin is this far below zero, so that rounding in the evaluation cannot undo it."""


class Iterate(NamedTuple):
    """The state of the active examples before a step."""

    step: int
    indices: Tensor
    ball: Ball
    delta: Tensor
    direction: Tensor
    """The previous step's direction, for use as a momentum buffer. Zero at step 0."""

    @property
    def signal(self) -> Tensor:
        return self.ball.x + self.delta


def run_projected_gradient(
    ball: Ball,
    delta: Tensor,
    step_sizes: Iterable[float],
    compute_direction: Callable[[Iterate], Tensor],
    best: "BestPerturbations | None" = None,
    stops_at_zero: bool = False,
) -> Tensor:
    """Return the last perturbation of the active examples, after one ascent step from ``delta`` per step size.

    ``step_sizes`` are fractions of the budget. ``compute_direction`` returns a gradient, or any direction shaped like
    ``delta``. ``best`` enables early stopping: ``ball`` then holds the examples at ``best.robust_indices``, and an
    example becomes inactive once ``compute_direction`` has recorded a successful perturbation of it in ``best``.
    With ``stops_at_zero``, so does an example whose direction is zero after step 0: for a deterministic direction,
    that is a fixed point.
    """
    indices = best.robust_indices if best else torch.arange(len(ball), device=delta.device)
    direction = torch.zeros_like(delta)
    for step, step_size in enumerate(step_sizes):
        if not len(indices):
            break
        direction = compute_direction(Iterate(step, indices, ball, delta, direction))
        delta = ball.take_step(delta, direction, step_size)
        if not best:
            continue
        mask = best.is_robust(indices)
        if stops_at_zero and step:
            mask &= compute_peaks(direction) != 0
        if not mask.all():
            indices, ball, delta, direction = indices[mask], ball[mask], delta[mask], direction[mask]
    return delta


def maximize_loss(loss: Callable[[Tensor], Tensor], ball: Ball, delta: Tensor, step_sizes: Iterable[float]) -> Tensor:
    """Return the signals that ascent on the scalar ``loss`` reaches from ``delta``. Weights get no gradient."""

    def compute_gradient(iterate: Iterate) -> Tensor:
        with torch.enable_grad():
            value = loss(signal := iterate.signal.requires_grad_())
        gradient = torch.autograd.grad(value, signal, allow_unused=True)[0] if value.requires_grad else None
        if gradient is None:
            raise NotApplicable("No gradient reaches the model's input, so training cannot attack it.")
        return gradient.nan_to_num(0, 0, 0)

    return ball.x + run_projected_gradient(ball, delta, step_sizes, compute_gradient)


class BestPerturbations:
    """The perturbation with the lowest margin per example, so that a search never returns a worse iterate."""

    def __init__(self, ball: Ball) -> None:
        self.delta = torch.zeros_like(ball.x)
        self.margin = ball.x.new_full((len(ball),), torch.inf)

    @property
    def robust_indices(self) -> Tensor:
        return self.is_robust(slice(None)).nonzero()[:, 0]

    def is_robust(self, indices: Tensor | slice) -> Tensor:
        """Return the mask of the examples at ``indices`` that no perturbation has succeeded on."""
        return self.margin[indices] > -SUCCESS_MARGIN

    def update_best(self, indices: Tensor, delta: Tensor, margin: Tensor) -> None:
        """Store ``delta[i]`` if ``margin[i]`` is the lowest so far for example ``indices[i]``. Indices may repeat."""
        margin = margin.to(self.margin)
        min_margin = self.margin.scatter_reduce(0, indices, margin, "amin")
        candidates = torch.arange(len(indices), device=indices.device).where(margin == min_margin[indices], -1)
        best_candidate = indices.new_full(min_margin.shape, -1).scatter_reduce(0, indices, candidates, "amax")
        improved = (min_margin < self.margin).nonzero()[:, 0]
        self.delta[improved] = delta[best_candidate[improved]]
        self.margin.copy_(min_margin)
