import numpy as np
import pytest
import torch
from linear import make_linear_problem
from scipy.optimize import linprog
from torch import nn

import shaketable as st
from shaketable.attacks.white_box import candidate_search, stages
from shaketable.attacks.white_box.optimizers import is_ill_conditioned
from shaketable.core.goal import Goal
from shaketable.core.target import Target

STAGES = {
    f"{name}-{index}": stage
    for name, value in vars(stages).items()
    if name.endswith(("_STAGE", "_STAGES"))
    for index, stage in enumerate(value if name.endswith("S") else [value])
}


@pytest.mark.parametrize("name", STAGES)
def test_single_stage_matches_closed_form(name):
    """In a whole search, the other stages would hide a fault in one."""
    problem = make_linear_problem(count=16)
    threat, budget_ratios = problem.make_median_threat("L2")
    goal, generator = Goal("any", 2), torch.Generator().manual_seed(0)
    target = Target.from_model(lambda x: st.Reading(problem.model(x)), goal, problem.y, "gradients", 256, None)
    search = candidate_search.CandidateSearch(target, threat.around(problem.x), torch.zeros(16), generator)
    search.run_stage(STAGES[name]._replace(all_examples=True))
    assert (search.example_radii[budget_ratios < 0.8] <= 1).all()
    assert (search.example_radii[budget_ratios > 1] > 1).all()
    assert (budget_ratios < 0.8).any()


def solve_linear_program(weight, band):
    """Return the maximum of weight @ delta over band-limited delta with a peak of at most 1."""
    length = len(weight)
    phase = 2 * np.pi * np.outer(np.arange(length), np.arange(band[0], band[1] + 1)) / length
    basis = np.hstack([np.cos(phase), np.sin(phase)])
    return -linprog(weight @ basis, np.vstack([basis, -basis]), np.ones(2 * length), bounds=(None, None)).fun


@pytest.mark.parametrize(
    ("length", "band", "budgets", "dtype"),
    [(127, (3, 50), [0.1], torch.float64), (128, (20, 24), [0.02, 0.3], torch.float32)],
)
def test_band_limited_linf_is_within_one_percent_of_linear_program(length, band, budgets, dtype):
    torch.manual_seed(0)
    weight = torch.randn(len(budgets), length, dtype=dtype)
    model = nn.Sequential(nn.Flatten(), nn.Linear(weight.numel(), 1, bias=False, dtype=dtype))
    model[1].weight.data = weight.reshape(1, -1)
    optimum = sum(eps * solve_linear_program(row.numpy(), band) for eps, row in zip(budgets, weight, strict=True))
    ratios = torch.tensor([0.9, 0.98, 0.99, 1.002, 1.1], dtype=dtype)
    x = torch.randn(len(ratios), *weight.shape, dtype=dtype)
    x += (ratios * optimum - (x * weight).sum((1, 2)))[:, None, None] * weight / weight.square().sum()
    threat, y = st.Linf(budgets, band=band, rate=length), [1] * len(x)
    assert st.evaluate(model, x, y, threat).robust.tolist() == (ratios > 1).tolist()
    np.testing.assert_allclose(st.safety_margin(model, x, y, threat).scale, ratios, rtol=0.01)


def test_apply_preserves_feasible_band_limited_perturbation():
    torch.manual_seed(0)
    ball = st.Linf([0.1, 2], band=(5, 20), rate=64).around(torch.randn(8, 2, 64))
    delta = ball.project(torch.randn(8, 2, 64))
    np.testing.assert_allclose(ball.apply_perturbation(delta) - ball.x, delta, atol=1e-5)


@pytest.mark.parametrize(
    ("compute_score", "expected"),
    [(lambda x: torch.fft.rfft(x).abs().log(), True), (lambda x: (x + 1).tanh(), False)],
    ids=["log-spectrum", "tanh"],
)
def test_ill_conditioning_is_detected_from_gradients(compute_score, expected):
    torch.manual_seed(0)
    ball = st.SNR(20).around(torch.randn(16, 1, 256).cumsum(2) / 10)
    compute_gradient = torch.func.grad(lambda x: compute_score(x).sum())
    gradient = compute_gradient(ball.x)
    delta = ball.step(-gradient)
    assert is_ill_conditioned(ball, delta, gradient, compute_gradient(ball.x + delta)) == expected
