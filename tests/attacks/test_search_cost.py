"""`auto` skips only work that cannot change its result, and a chance error of a random model does not end it."""

import numpy as np
import pytest
import torch
from torch import nn

import shaketable as st
from shaketable.attacks.white_box.descent import CandidateBatch, StepSchedule, Stopping, run_descent
from shaketable.core.goal import Goal
from shaketable.core.target import Target

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT, GATE_WEIGHT = torch.linalg.qr(torch.randn(16, 2, generator=GENERATOR)).Q.T
X = torch.randn(40, 16, generator=GENERATOR)
X -= (X @ WEIGHT)[:, None] * WEIGHT + (X @ GATE_WEIGHT)[:, None] * GATE_WEIGHT
Y = torch.ones(len(X), dtype=torch.long)


class LinearModel(nn.Module):
    """Its margin on X is 2, at a distance of 2. It drops by 20 by chance, and behind a gate at `gate_distance`."""

    def __init__(self, error_rate=0.0, gate_distance=None):
        super().__init__()
        self.error_rate, self.gate_distance, self.call_count = error_rate, gate_distance, 0

    def forward(self, x):
        self.call_count += 1
        margin = 2 + x.flatten(1) @ WEIGHT
        if self.gate_distance:
            margin = margin - 20 * (x.flatten(1) @ GATE_WEIGHT > self.gate_distance)
        if self.error_rate:
            margin = margin - 20 * (torch.rand_like(margin) < self.error_rate)
        return torch.stack([-margin / 2, margin / 2], 1)


@pytest.mark.parametrize("threat", [st.L2(1.0), st.Linf(0.1)], ids=str)
def test_descent_stops_at_fixed_point_with_same_result(threat):
    results, query_counts = [], []
    for max_stationary_checks in (1, torch.inf):
        target = Target.from_model(lambda x: st.Reading(LinearModel()(x)), Goal("any", 2), Y, "gradients", 256, None)
        candidates = CandidateBatch.from_examples(
            target, threat.around(X), 1 - Y, target.query_model(X), torch.zeros(len(X))
        )
        results.append(
            run_descent(
                candidates,
                torch.arange(len(X)),
                torch.zeros_like(X),
                torch.ones(len(X)),
                StepSchedule(40),
                (1, 1),
                Stopping(max_stationary_checks),
            )
        )
        query_counts.append(int(target.query_counter.query_counts.sum()))
    torch.testing.assert_close(results[0].estimate, results[1].estimate)
    assert query_counts[0] < query_counts[1] / 10
    assert query_counts[0] + results[0].skipped_count == query_counts[1]


def test_shared_forward_pass_gives_the_gradient_of_every_candidate():
    torch.manual_seed(0)
    model, y = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 5)), torch.tensor([0, 1, 2])
    examples, target_class = torch.tensor([0, 0, 0, 1, 2, 2]), torch.tensor([-1, 2, 4, 3, 0, -1])
    target = Target.from_model(lambda x: st.Reading(model(x)), Goal("any", 5), y, "gradients", 2, None)[examples]
    x = X[examples]
    candidates = CandidateBatch.from_examples(
        target, st.L2(1.0).around(x), target_class, target.query_model(x), torch.zeros(len(x))
    )
    initial_count = target.query_counter.query_counts.sum().item()
    actual = candidates.compute_clean_gradients(examples)
    assert target.query_counter.query_counts.sum() == initial_count + len(y)
    torch.testing.assert_close(actual, candidates.evaluate_signal(x, True)[2][0])


def test_model_with_single_use_backward_is_searched():
    class SingleUse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factors = [1.0]
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factors.pop()

    torch.manual_seed(0)
    model = nn.Linear(16, 5)
    y = model(X).argmax(1)
    expected = st.evaluate(model, X, y, st.L2(0.3))
    model.register_forward_hook(lambda module, inputs, output: SingleUse.apply(output))
    assert 0 < expected.robustness < 1
    assert st.evaluate(model, X, y, st.L2(0.3)).robust.tolist() == expected.robust.tolist()


def test_success_on_accelerated_model_alone_does_not_end_search(monkeypatch):
    def accelerate_wrongly(model, *arguments):
        return lambda x: st.Reading(model(x).scores + 20 * x.flatten(1)[:, :1] * torch.tensor([1.0, 0.0]))

    monkeypatch.setattr("shaketable.attacks.white_box.model_variants.accelerate_model", accelerate_wrongly)
    assert st.evaluate(LinearModel(), X[:, None], Y, st.L2(2.02)).robustness == 0


@pytest.mark.parametrize("clean_difference", [0.1, 0])
@pytest.mark.parametrize("seed", [0, 1, 2, 12])
def test_ensemble_that_selects_with_its_own_generator_is_searched_as_random(seed, clean_difference):
    class Ensemble(nn.Module):
        """Each member is fooled at a distance of about 2 along its own direction, and both at a distance of 2.9."""

        generator = np.random.default_rng(seed)

        def forward(self, x):
            index = self.generator.integers(2)
            return -2 - clean_difference * index - x @ (WEIGHT, GATE_WEIGHT)[index][:, None]

    assert st.evaluate(Ensemble(), X[:12], 0 * Y[:12], st.L2(3.5)).robustness == 0


def test_chance_errors_do_not_end_gate_search():
    outcome = st.evaluate(LinearModel(error_rate=0.1, gate_distance=0.9), X[:, None], Y, st.L2(1.0))
    assert outcome.robustness == 0


@pytest.mark.parametrize(("access", "max_robustness"), [("scores", 0.1), ("labels", 0.3)])
def test_chance_errors_do_not_end_query_search(access, max_robustness):
    outcome = st.evaluate(LinearModel(error_rate=0.03), X[:, None], Y, st.L2(2.3), access=access)
    assert outcome.robustness <= max_robustness
