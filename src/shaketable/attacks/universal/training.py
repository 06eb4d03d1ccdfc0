"""The auto-encoder, adverse labels and objective that both attacks of Champneys et al. use: "On the vulnerability of
data-driven structural health monitoring models to adversarial attack" (2021).

Departures, in both attacks:

- The paper has a penalty and no budget. Here the budget is binding, so the penalty weight λ defaults to 0 instead of 1.
- The paper passes the auto-encoder's output to the target. On raw vibration the reconstruction error alone far exceeds
  any budget, so the perturbation is only the change that the learning phase makes to the reconstruction.
- Every prediction that achieves the goal is an adverse label. With ``targeted``, a class has one, as in the paper.
- Under ``false-alarm``, a detector's rejection also achieves the goal. Under the other goals a detector is ignored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.attacks.scenario import Scenario
from shaketable.core.examples import Examples
from shaketable.core.goal import Goal
from shaketable.core.target import Target
from shaketable.errors import NotApplicable
from shaketable.limits import WEIGHTS, compute_chunk_size
from shaketable.models.features import Standardize, compute_floored_log
from shaketable.models.training import Schedule, fit
from shaketable.threats import Threat
from shaketable.threats.ball import L2Ball, broadcast_per_example

PerturbationRule = Callable[[Tensor, Tensor], Callable[[Tensor], Tensor]]
"""Maps (signals, clean reconstructions) to the function from adversarial reconstructions to perturbations."""

OUTPUT_GAIN = 10
"""A change of ``1 / OUTPUT_GAIN`` standard deviations in the reconstruction uses the whole budget, at any budget."""
LOG_ZERO = -1e3
"""Replaces the logarithm of a zero probability, so that one such score does not make every candidate's cost equal."""


class AutoEncoder(nn.Module):
    """Dense layers of ``widths``, the layer ``code``, and a mirrored decoder that outputs standardised signals."""

    def __init__(self, x: Tensor, widths: Sequence[int], code: nn.Module) -> None:
        super().__init__()
        sizes = [x[0].numel(), *widths]
        WEIGHTS.check_amount(2 * sum(inputs * outputs for inputs, outputs in pairwise(sizes)))
        self.standardize = Standardize.from_data(x)
        self.encode = nn.Sequential(self.standardize, nn.Flatten(), *_build_dense_layers(sizes), code)
        self.decode = nn.Sequential(*_build_dense_layers(sizes[::-1]), nn.Unflatten(1, x.shape[1:]))
        nn.init.zeros_(self.decode[-2].get_parameter("weight"))  # otherwise it decodes to noise after short training
        self.to(x)

    def forward(self, x: Tensor) -> Tensor:
        reconstruction: Tensor = self.decode(self.encode(x))
        return reconstruction

    def train_reconstruction(self, examples: Examples, steps: int, generator: torch.Generator) -> Self:
        """Run the listening phase (equation 12), which minimises the reconstruction error and makes no query."""
        layers = self.encode[1:]

        def compute_loss(batch: Examples, progress: float) -> Tensor:
            standardized = self.standardize(batch.x)
            return F.mse_loss(self.decode(layers(standardized)), standardized)

        fit(self, examples, Schedule(steps, learning_rate=1e-3, weight_decay=0), generator, compute_loss)
        return self


def _build_dense_layers(sizes: Sequence[int]) -> list[nn.Linear | nn.ReLU]:
    return [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())][:-1]


@dataclass(frozen=True, eq=False)
class Objective:
    """Equations 13 and 17: the cross-entropy with the adverse labels, plus λ times the mean squared perturbation."""

    target: Target
    adverse_mask: Tensor
    """The adverse labels, shaped (true class, predicted class)."""
    penalty: float
    deviation: Tensor
    """The standard deviations that the perturbation is divided by, so that λ is dimensionless."""

    @classmethod
    def from_scenario(cls, scenario: Scenario, standardize: Standardize, penalty: float, targeted: bool) -> Self:
        goal, known = scenario.target.goal, scenario.knowledge.examples
        mask = goal.get_target_mask(torch.arange(goal.classes, device=known.y.device))
        if targeted:
            if goal.tolerance is not None:
                raise NotApplicable("targeted=true selects a class for each class, and a regression model has none.")
            time_axis = scenario.ball.time_axis if scenario.knowledge.is_waveform else None
            mask = mask & F.one_hot(select_adverse_labels(goal, known, time_axis), goal.classes).bool()
        return cls(scenario.target, mask, penalty, standardize.deviation)

    def __call__(self, examples: Examples, delta: Tensor) -> Tensor:
        """Return one loss per example, at one query per example. A non-finite output counts as a successful attack."""
        reading = self.target.with_attacker_data(examples.y, examples.values).query_model(examples.x + delta)
        scores = reading.scores.nan_to_num(0, 0, neginf=LOG_ZERO)
        loss = scores.logsumexp(1) - scores.masked_fill(~self.adverse_mask[examples.y], -torch.inf).logsumexp(1)
        if self.target.goal.is_false_alarm and reading.alarm is not None:
            loss = loss.minimum(F.softplus(-reading.get_class_alarm(reading.prediction)))
        loss = loss.where(reading.is_finite, 0)
        return loss + self.penalty * (delta / self.deviation).square().flatten(1).mean(1) if self.penalty else loss


def select_adverse_labels(goal: Goal, known: Examples, time_axis: int | None) -> Tensor:
    """Return the adverse label of every class: equation 11, with its two cases exchanged.

    A damaged class maps to the first healthy class. A healthy class maps to the most damaged class, whose mean is
    farthest from the healthy means. Unless there are classes of both kinds, a class maps to its nearest neighbour.
    """
    means = _compute_class_means(known, goal.classes, time_axis)
    is_healthy = replace(goal, name="false-alarm").is_applicable(torch.arange(goal.classes, device=known.y.device))
    if is_healthy.any():
        severity: Tensor = (means - means[is_healthy].nanmean(0)).norm(dim=1).nan_to_num(0)
        return severity.masked_fill(is_healthy, -1).argmax().where(is_healthy, goal.healthy[0])
    distances = torch.cdist(means, means).nan_to_num(torch.finfo(means.dtype).max)
    return distances.fill_diagonal_(torch.inf).argmin(1)


def _compute_class_means(known: Examples, class_count: int, time_axis: int | None) -> Tensor:
    """Return means shaped (classes, features), in standard deviations. A class without examples has NaN."""

    def compute_features(x: Tensor) -> Tensor:
        if time_axis is not None:  # waveforms average to zero, so their log spectra are used
            x = compute_floored_log(torch.fft.rfft(x.movedim(time_axis, -1)).abs())
        return x.flatten(1)

    origin, chunk_size = compute_features(known.x[:1]).double(), compute_chunk_size(known.x.shape)
    sums, squares = origin.new_zeros(class_count, origin.shape[1]), torch.zeros_like(origin)
    for x, y in zip(known.x.split(chunk_size), known.y.split(chunk_size), strict=True):
        features = compute_features(x) - origin
        sums += F.one_hot(y, class_count).T.to(features) @ features
        squares += features.square().sum(0)
    deviation = (squares / len(known) - (sums.sum(0) / len(known)).square()).sqrt()
    return sums / known.y.bincount(minlength=class_count)[:, None] / deviation.where(deviation > 0, 1)


def get_training_indices(scenario: Scenario) -> Tensor:
    """Return the indices of the attacker's examples that the goal applies to."""
    goal, known = scenario.target.goal, scenario.knowledge.examples
    if not (is_applicable := goal.is_applicable(known.y)).any():
        kind = "healthy" if goal.is_false_alarm else "damaged"
        raise NotApplicable(f"For {goal.name} this attack learns from {kind} examples, and the attacker has none.")
    return is_applicable.nonzero()[:, 0]


def draw_balanced_sample(
    examples: Examples, size: int, generator: torch.Generator, indices: Tensor | None = None
) -> Examples:
    """Return ``size`` random examples from ``examples[indices]``, taking the classes in round-robin order."""
    indices = torch.arange(len(examples)) if indices is None else indices.cpu()
    shuffled = indices[torch.randperm(len(indices), generator=generator)]
    membership = F.one_hot(examples.y.cpu()[shuffled])
    rank_in_class = (membership.cumsum(0) * membership).sum(1)
    return examples[shuffled[rank_in_class.argsort(stable=True)[:size]]]


@torch.no_grad()
def compute_perturbations(perturb: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return ``perturb(x)``, computed in chunks."""
    delta, chunk_size = torch.empty_like(x), compute_chunk_size(x.shape, 2**21)
    for delta_chunk, x_chunk in zip(delta.split(chunk_size), x.split(chunk_size), strict=True):
        delta_chunk.copy_(perturb(x_chunk))
    return delta


def make_projection(threat: Threat) -> PerturbationRule:
    """Return the rule that scales the change in the reconstruction to the budget, and projects it onto the ball.

    A clamp has no gradient, so the backward pass uses the smallest L2 ball that encloses the threat's ball. Under L2
    and SNR the two balls are equal, and the gradient is exact.
    """

    def bind_signals(x: Tensor, clean_reconstruction: Tensor) -> Callable[[Tensor], Tensor]:
        ball = threat.around(x)
        ratio = ball.compute_budget_ratio(ball.radius.expand_as(x)).clamp(min=1)
        gain = OUTPUT_GAIN * ball.radius / broadcast_per_example(ratio, x)
        enclosing_ball = ball.get_enclosing_ball(torch.full_like(ball.radius, 1 / OUTPUT_GAIN))

        def compute_delta(reconstruction: Tensor) -> Tensor:
            change = reconstruction - clean_reconstruction
            if not change.requires_grad:
                return ball.project(change.mul_(gain))
            smooth_delta = enclosing_ball.project(change) * gain
            if isinstance(ball, L2Ball):
                return smooth_delta
            return ball.project(change.detach() * gain) + (smooth_delta - smooth_delta.detach())

        return compute_delta

    return bind_signals
