"""`transfer` makes no query, and works with surrogates, with data, or with both."""

import numpy as np
import pytest
import torch
from linear import FunctionLayer, assert_exact, make_linear_problem
from torch import nn

import shaketable as st
from shaketable.attacks.black_box.surrogate_attacks import minimize_margin
from shaketable.core.goal import Goal
from shaketable.core.target import Target


@pytest.mark.parametrize("norm", ["Linf", "L2", "SNR"])
@pytest.mark.parametrize("shape", [(9,), (3, 33), (1, 257)], ids=str)
def test_exact_surrogate_matches_closed_form(shape, norm):
    problem = make_linear_problem(shape=shape)
    threat, budget_ratios = problem.make_median_threat("L2" if norm == "SNR" and shape[0] == 3 else norm)
    outcome = st.evaluate(problem.model, problem.x, problem.y, threat, "transfer", surrogates=[problem.model])
    assert_exact(outcome, budget_ratios)
    assert not outcome.queries.any()


def test_transfer_targets_goal_class():
    problem = make_linear_problem(classes=4)
    radii = problem.compute_radii("Linf", wins=[0])
    eps = float(radii[problem.y != 0].median())
    options = {"goal": "miss-damage", "healthy": [0], "surrogates": [problem.model]}
    outcome = st.evaluate(problem.model, problem.x, problem.y, st.Linf(eps), "transfer", **options)
    assert not outcome.robust[(radii < 0.8 * eps) & (problem.y != 0)].any()


def test_transfer_requires_surrogates_or_data():
    problem = make_linear_problem()
    with pytest.raises(st.NotApplicable, match="known="):
        st.evaluate(problem.model, problem.x, problem.y, st.L2(1), "transfer")


@pytest.mark.parametrize("channel_axis", [1, -1])
def test_spectral_surrogate_compensates_for_constant_surrogate(channel_axis):
    """Damage is a stronger tone at a random phase. The target measures it, and the surrogate is constant."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(240) % 2
    phase = 2 * torch.pi * (40 * torch.arange(256) / 256 + torch.rand(240, 1, 1, generator=generator))
    x = (0.4 + 0.4 * y[:, None, None]) * phase.sin() + 0.3 * torch.randn(240, 1, 256, generator=generator)
    x = x.movedim(1, channel_axis)
    target = FunctionLayer(lambda x: torch.fft.rfft(x.flatten(1))[:, 40:41].abs() - 0.6 * 128)
    constant_model = nn.Sequential(nn.Flatten(), nn.Linear(256, 2))
    nn.init.zeros_(constant_model[1].weight)
    threat, options = (
        st.Linf(0.25, channel_axis=channel_axis),
        {"known": (x[40:], y[40:]), "surrogates": [constant_model]},
    )
    baseline, outcome = (
        st.evaluate(target, x[:40], y[:40], threat, name, **options) for name in ("pgd-transfer", "transfer")
    )
    assert np.mean(baseline.robust) > 0.9
    assert np.mean(outcome.robust) < 0.1


@pytest.mark.parametrize(
    ("attack", "options"),
    [("transfer", {}), ("auto", {"access": "labels", "queries": 2}), ("auto", {"access": "scores", "queries": 2})],
    ids=["transfer", "labels", "scores"],
)
def test_user_surrogate_is_as_strong_as_replaying_auto(attack, options):
    """The target is the surrogate with rounded weights. The ensemble's log-odds loss misses the nearest class."""
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(64, 10, generator=generator) / 8, torch.randn(60, 64, generator=generator)
    weight *= torch.linspace(0.2, 2, 10)
    surrogate, target = (FunctionLayer(lambda x, w=w: x @ w) for w in (weight, (weight * 1024).round() / 1024))
    y, threat = surrogate(x).argmax(1), st.L2(0.35)
    signals = torch.from_numpy(st.evaluate(surrogate, x, y, threat).adversarial)
    replay_robust = (target(signals).argmax(1) == y) & (target(x).argmax(1) == y)
    outcome = st.evaluate(target, x, y, threat, attack, surrogates=[surrogate], **options)
    assert 10 < replay_robust.sum() < 50
    assert outcome.robust.sum() <= replay_robust.sum()


def test_automatic_surrogate_may_have_logits_between_zero_and_one(monkeypatch):
    problem = make_linear_problem(shape=(9,))
    squashed = nn.Sequential(problem.model, nn.Sigmoid(), FunctionLayer(lambda scores: scores / 4))
    monkeypatch.setattr("shaketable.models.surrogates.mlp", lambda *_: squashed)
    threat, _ = problem.make_median_threat("L2")
    outcome = st.evaluate(problem.model, problem.x, problem.y, threat, "transfer", known=(problem.x, problem.y))
    assert outcome.robust.sum() < outcome.correct.sum()


def test_refinement_stops_at_sufficient_margin():
    weight, x, y = torch.ones(16) / 4, torch.zeros(3, 16), torch.zeros(3, dtype=torch.long)

    def compute_reading(x):
        return st.Reading(torch.stack([1 - x @ weight, 0 * x[:, 0]], 1))

    surrogate, ball = Target.from_model(compute_reading, Goal("any", 2), y, "gradients", 256, None), st.L2(10).around(x)
    delta = minimize_margin(surrogate, ball, torch.zeros_like(x), [0.05] * 20, sufficient_margin=-0.2)
    torch.testing.assert_close(surrogate.margin(delta), torch.full((3,), -0.5))
