"""Query-free perturbations from the attacker's surrogates.

``SurrogateEnsemble`` runs projected gradient ascent on diverse surrogates, under random transformations.
It combines momentum (Dong et al., 2018), an ensemble (Liu et al., 2017) and input diversity (Xie et al., 2019).

Departures: if the attacker has waveforms, the ensemble includes two more models trained on them: a small adversarially
trained network (after Springer et al., 2021), and a linear classifier on the spectrum. Every member's gradient is
normalised, so that none dominates. The loss is a margin, whose gradient does not vanish once a surrogate is fooled.
The transformations are noise and a circular time shift. The shift is skipped for members that are sensitive to it.

A surrogate that the user supplies may be a near copy of the target, where the ensemble and the transformations only
weaken the attack. ``attack_surrogate`` runs a white-box attack on such a surrogate alone.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from shaketable.attacks.black_box.perturbations import MIN_WAVEFORM_LENGTH, normalize_rms
from shaketable.attacks.scenario import Attack, AttackLog, Scenario
from shaketable.attacks.white_box.model_variants import accelerate_target
from shaketable.core.reading import ModelFunction, Reading
from shaketable.core.target import Target
from shaketable.models.adapter import Adapter
from shaketable.models.surrogates import train_robust_surrogate, train_spectral_surrogate
from shaketable.threats.ball import Ball, broadcast_per_example
from shaketable.threats.projected_gradient import BestPerturbations, Iterate, run_projected_gradient

MOMENTUM = 0.8
"""The decay of the momentum buffer per step."""
SURROGATE_BUILDERS = {"hardened": train_robust_surrogate, "on_spectrum": train_spectral_surrogate}
SURROGATE_WEIGHTS = {"hardened": 1.0, "on_spectrum": 0.6}
"""The gradient weights of the additional models. The attacker's surrogates have weight 1. The keys are seeds."""
TRANSFER_STEPS = 30
REFINEMENT_STEP_SIZES = tuple(0.5 * 0.85**step for step in range(20))
CORRECTION_STEP_SIZES = tuple(0.05 * 1.12**step for step in range(20))
"""They start small, so that the ensemble's perturbation changes little more than is needed."""
DECISIVE_MARGIN_RATIO = 0.2
"""The margin, relative to the median clean margin, beyond which a near copy of a surrogate makes the same decision."""


def compute_transfer(scenario: Scenario, white_box_attack: Attack | None, steps: int = TRANSFER_STEPS) -> Tensor:
    """Return the ensemble's perturbation, corrected until it fools each of the user's surrogates decisively.

    Only where that leaves a surrogate unfooled is it replaced by ``white_box_attack``'s, which transfers far worse to a
    dissimilar target. A change must lower the sum of the surrogates' margins, each clamped to its decisive margin.
    """
    target, ball = scenario.target, scenario.ball
    delta = SurrogateEnsemble(scenario).run_attack(target.goal.get_target_mask(target.y), steps)
    if white_box_attack is None or not scenario.knowledge.has_user_surrogates:
        return delta
    surrogates = [target.with_surrogate(model) for model in scenario.knowledge.surrogates]
    clean_margins = torch.stack([surrogate.margin(ball.x) for surrogate in surrogates])
    decisive_margins = DECISIVE_MARGIN_RATIO * clean_margins.abs().median(1, keepdim=True).values

    def compute_clamped_margins(delta: Tensor) -> Tensor:
        margins = torch.stack([surrogate.margin(ball.x + delta) for surrogate in surrogates])
        return (margins / decisive_margins).nan_to_num(0).clamp(-1, 1)

    for (index, surrogate), is_white_box in product(enumerate(surrogates), (False, True)):
        margins, candidate = compute_clamped_margins(delta), delta.clone()
        if not (is_pending := margins[index] > (0 if is_white_box else -1)).any():
            continue
        pending = surrogate[is_pending]
        if is_white_box:
            start = attack_surrogate(scenario[is_pending], pending, white_box_attack)
            candidate[is_pending] = minimize_margin(pending, ball[is_pending], start)
        else:
            arguments = delta[is_pending], CORRECTION_STEP_SIZES, -float(decisive_margins[index])
            candidate[is_pending] = minimize_margin(pending, ball[is_pending], *arguments)
        is_stronger = compute_clamped_margins(candidate).sum(0) < margins.sum(0)
        delta[is_stronger] = candidate[is_stronger]
    return delta


def attack_surrogate(scenario: Scenario, surrogate: Target, white_box_attack: Attack) -> Tensor:
    """Return the perturbations of ``white_box_attack`` on ``surrogate``, without a query of ``scenario.target``."""
    assert scenario.test_set is not None
    classes = scenario.test_set.y.unique()
    isolated = replace(scenario, log=AttackLog(), successful_candidates={}, predicted_classes=classes, is_random=False)
    return white_box_attack(replace(isolated, target=surrogate))


def minimize_margin(
    surrogate: Target,
    ball: Ball,
    start: Tensor,
    step_sizes: Iterable[float] = REFINEMENT_STEP_SIZES,
    sufficient_margin: float = -torch.inf,
) -> Tensor:
    """Return the first iterate below ``sufficient_margin`` or else the lowest, ``start`` included.

    A margin just below zero rarely transfers.
    """
    best = BestPerturbations(ball)

    def compute_margin(reading: Reading, batch: slice) -> Tensor:
        return surrogate.goal.margin(reading, surrogate.y[batch])

    def compute_direction(iterate: Iterate) -> Tensor:
        reading, (gradient,) = surrogate.gradients(iterate.signal, compute_margin)
        best.update_best(iterate.indices, iterate.delta, compute_margin(reading, slice(None)))
        direction = ball.MOMENTUM * iterate.direction - normalize_rms(gradient.nan_to_num(0, 0, 0))
        return direction * broadcast_per_example(best.margin >= sufficient_margin, direction)

    run_projected_gradient(ball, start, step_sizes, compute_direction)
    return best.delta


class SurrogateEnsemble:
    """The attacker's models. A ``target_mask``, shaped (examples, classes), selects the classes to move towards."""

    def __init__(self, scenario: Scenario) -> None:
        self.ball, self.generator, self.time_axis = scenario.ball, scenario.generator, scenario.ball.time_axis
        self.is_waveform = scenario.knowledge.is_waveform and self.ball.x.shape[self.time_axis] >= MIN_WAVEFORM_LENGTH
        models = [(model, 1.0) for model in scenario.knowledge.surrogates]
        if self.is_waveform and (known := scenario.knowledge.data) and known.values is None:  # both are classifiers
            models += [(self._train_member(name, scenario), weight) for name, weight in SURROGATE_WEIGHTS.items()]
        self.members = {scenario.target.with_surrogate(model): weight for model, weight in models}

    def run_attack(self, target_mask: Tensor, steps: int) -> Tensor:
        """Return the perturbations after ``steps`` steps, whose size decreases linearly from the whole budget."""
        ball, x = self.ball, self.ball.x
        members = {accelerate_target(member, x): weight for member, weight in self.members.items()}
        shift_invariant = {member for member in members if self.is_waveform and self._is_shift_invariant(member)}

        def compute_direction(iterate: Iterate) -> Tensor:
            signal = iterate.signal + ball.step(torch.randn(x.shape[1:], generator=self.generator).to(x).expand_as(x))
            lag = int(torch.randint(x.shape[self.time_axis], (), generator=self.generator))
            direction = MOMENTUM * iterate.direction
            for member, weight in members.items():
                shift = lag * (member in shift_invariant)
                gradient = _compute_margin_gradient(member, signal.roll(shift, self.time_axis), target_mask)
                direction += weight * gradient.roll(-shift, self.time_axis)
            return direction

        step_sizes = (1 - step / steps for step in range(steps))
        return run_projected_gradient(ball, torch.zeros_like(x), step_sizes, compute_direction)

    def compute_gradients(self, delta: Tensor, target_mask: Tensor) -> list[Tensor]:
        return [_compute_margin_gradient(member, self.ball.x + delta, target_mask) for member in self.members]

    def _is_shift_invariant(self, member: Target) -> bool:
        shifted = self.ball.x.roll(self.ball.x.shape[self.time_axis] // 3, self.time_axis)
        is_unchanged = member.query_model(shifted).prediction == member.query_model(self.ball.x).prediction
        return bool(is_unchanged.float().mean() > 0.8)

    def _train_member(self, name: str, scenario: Scenario) -> ModelFunction:
        known, class_count, axis = scenario.knowledge.examples, scenario.target.goal.classes, self.time_axis
        return scenario.knowledge.compute_cached(
            (name, class_count, axis),
            lambda generator: Adapter(SURROGATE_BUILDERS[name](known, class_count, axis, generator), known.x[:8]),
        )


def _compute_margin_gradient(member: Target, signal: Tensor, target_mask: Tensor) -> Tensor:
    """Return the unit-RMS gradient of the log-odds of ``target_mask`` against the classes that miss the goal."""
    masks = target_mask, ~member.goal.get_target_mask(member.y)

    def compute_log_odds(reading: Reading, batch: slice) -> Tensor:
        target_scores, other_scores = (reading.scores.masked_fill(~mask[batch], -torch.inf) for mask in masks)
        return target_scores.logsumexp(1) - other_scores.logsumexp(1)

    return normalize_rms(member.gradients(signal, compute_log_odds)[1][0].nan_to_num(0, 0, 0))
