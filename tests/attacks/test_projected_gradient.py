"""The shared projected gradient loop, against closed forms."""

import torch

import shaketable as st
from shaketable.threats.projected_gradient import BestPerturbations, run_projected_gradient

BALL = st.Linf(2).around(torch.zeros(3, 4))


def test_steps_are_budget_fractions_and_are_projected():
    history = []

    def compute_direction(iterate):
        history.append((iterate.step, float(iterate.delta.mean()), float(iterate.direction.mean())))
        return iterate.direction + 1

    delta = run_projected_gradient(BALL, torch.zeros(3, 4), [0.25, 0.5, 1], compute_direction)
    assert history == [(0, 0, 0), (1, 0.5, 1), (2, 1.5, 2)]
    assert (delta == 2).all()


def test_successful_examples_stop_early():
    best, history = BestPerturbations(BALL), []
    thresholds = torch.tensor([0.75, 0.25, 9])

    def compute_direction(iterate):
        history.append(iterate.indices.tolist())
        best.update_best(iterate.indices, iterate.delta, thresholds[iterate.indices] - iterate.signal.mean(1))
        return torch.ones_like(iterate.delta)

    run_projected_gradient(BALL, torch.zeros(3, 4), [0.25] * 4, compute_direction, best)
    assert history == [[0, 1, 2], [0, 1, 2], [0, 2], [2]]
    assert best.delta[:, 0].tolist() == [1, 0.5, 1.5]


def test_zero_direction_stops_example_after_first_step():
    history = []

    def compute_direction(iterate):
        history.append(iterate.indices.tolist())
        return torch.tensor([[0.0, 0, 0, 0], [0, 0, -1e-30, 0], [1, 1, 1, 1]])[iterate.indices]

    for stops_at_zero in (True, False):
        best = BestPerturbations(BALL)
        run_projected_gradient(BALL, torch.zeros(3, 4), [0.25] * 3, compute_direction, best, stops_at_zero)
    assert history == [[0, 1, 2], [0, 1, 2], [1, 2], *[[0, 1, 2]] * 3]
