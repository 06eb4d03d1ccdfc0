"""A smoothed model's clear votes are not repeated, and its measured error rate is still that of the deployed vote."""

import numpy as np
import pytest
import torch
from linear import FunctionLayer
from scipy.stats import norm

from shaketable.core.seeding import seed_generators
from shaketable.harness.runner.stability import DRAW_COUNT, StabilityMonitor
from shaketable.models.adapter import Adapter
from shaketable.models.smoothed import DEFAULT_LEAD, Smoothed
from shaketable.models.state import StateSnapshot

SIGN = FunctionLayer(lambda x: torch.cat([-x, x], 1))


def compute_length_distribution(odds, lead):
    """Return the probability of each length of a vote, which is a random walk that ends at a distance of ``lead``."""
    density, probabilities = np.eye(1, 2 * lead + 1, lead)[0], [0.0]
    for _ in range(4 * lead**2):
        density = (odds * np.roll(density, 1) + np.roll(density, -1)) / (1 + odds)
        probabilities.append(density[0] + density[-1])
        density[[0, -1]] = 0
    return np.array(probabilities) / sum(probabilities)


@pytest.mark.parametrize("lead", [8, DEFAULT_LEAD])
def test_excluded_class_rarely_wins_next_vote(lead):
    """The first class is the less probable one. A vote's winner is independent of its length."""
    rng, model, shape = np.random.default_rng(0), Smoothed(SIGN, 1.0, lead=lead), (DRAW_COUNT, 4000)
    for odds in np.exp(np.array([2, 4, 6, 7, 8, 10]) / lead):
        distribution, win_probability = compute_length_distribution(odds, lead), 1 / (1 + odds**lead)
        lengths = rng.choice(len(distribution), shape, p=distribution)
        leads = np.where(rng.random(shape) < win_probability, lead, -lead)
        counts = torch.tensor(np.stack([lengths + leads, lengths - leads], 2) / 2).cumsum(0)
        is_excluded = ~model.find_possible_winners(counts.flatten(0, 1))[:, 0].view(shape).all(0)
        assert is_excluded.double().mean() * win_probability < 3e-4
    assert is_excluded.double().mean() > 0.9


def test_possible_winners_follow_from_one_vote():
    model = Smoothed(SIGN, 1.0)
    fractions = torch.tensor([[0.76, 0.24, 0], [0.74, 0.26, 0], [0.5, 0.45, 0.05], [torch.nan] * 3])
    is_possible = model.find_possible_winners(model.estimate_vote_counts(fractions.log()))
    assert is_possible.int().tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 0], [1, 1, 1]]


def test_only_close_votes_are_repeated_and_keep_their_error_rate():
    """The base model is right in 99.9% of draws on the first 100 examples, and in 51% on the other 20."""
    x = torch.tensor(norm.ppf([0.999] * 100 + [0.51] * 20), dtype=torch.float32)[:, None]
    with seed_generators(0):
        model = Smoothed(SIGN, 1.0)
        monitor = StabilityMonitor(Adapter(model, x[:2]), StateSnapshot(model), 256, 0)
        monitor.is_random = True
        is_wrong = torch.stack([draw.prediction == 0 for draw in monitor.examine_perturbed(x)]).double()
    assert monitor.evaluation_count == 100 + 20 * DRAW_COUNT
    assert not is_wrong[:, :100].any()
    assert is_wrong[:, 100:].mean() == pytest.approx(1 / (1 + (0.51 / 0.49) ** DEFAULT_LEAD), abs=0.05)
