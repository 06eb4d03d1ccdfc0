"""`auto` on the scores of models on band energies, whose minimum perturbations are known exactly."""

import numpy as np
import pytest
import torch
from linear import FunctionLayer

import shaketable as st

BAND_WEIGHTS = torch.tensor([1.0, -1.0]).repeat(8) * (torch.arange(16) % 5 < 2)


def compute_band_norms(x):
    """Return the norms of 16 equal bands, without the mean and the Nyquist bin, in units of the signal's norm."""
    power = 2 * torch.fft.rfft(x, norm="ortho")[..., :-1].abs().square()
    return (power * (torch.arange(power.shape[-1]) > 0)).unflatten(-1, (16, -1)).sum(-1).sqrt()


@pytest.mark.parametrize(
    ("resolution", "budget_ratio"), [(1e-6, 1.25), (0.25, 1.5)], ids=["smooth", "piecewise-constant"]
)
@pytest.mark.parametrize("channel_axis", [1, -1])
def test_band_norm_model_is_fooled_near_closed_form(channel_axis, resolution, budget_ratio):
    """The score is linear in the band norms of channel 1, so the minimum L2 perturbation is a set of band gains."""
    x = torch.randn(6, 2, 1024, generator=torch.Generator().manual_seed(0))
    x[:, 1] = torch.stack([x[0, 1].roll(100 * index) for index in range(len(x))])
    clean_norms, min_radius = compute_band_norms(x[0, 1]), 1.5

    def compute_score(x):
        changes = compute_band_norms(x.movedim(channel_axis, 1)[:, 1]) - clean_norms
        score = changes @ BAND_WEIGHTS / BAND_WEIGHTS.norm() - min_radius
        return ((score / resolution).floor()[:, None] + 0.5) * resolution

    arguments = FunctionLayer(compute_score), x.movedim(1, channel_axis), np.zeros(len(x), int)
    threat = st.L2(budget_ratio * min_radius, channel_axis=channel_axis)
    outcome = st.evaluate(*arguments, threat, access="scores")
    assert outcome.correct.all()
    assert not outcome.robust.any()


def test_boundary_search_does_not_query_constant_signal():
    def compute_score(x):
        if not x.std(-1).all():
            raise ValueError("The crest factor of a constant signal is not finite.")
        return (x.abs().amax(-1) / x.std(-1)) - 100

    half = torch.randint(-9, 10, (4, 1, 64), generator=torch.Generator().manual_seed(0)).float()
    x = torch.cat([half, -half], 2)
    outcome = st.evaluate(FunctionLayer(compute_score), x, np.zeros(4, int), st.L2(0.1), access="labels", queries=300)
    assert outcome.robust.all()
