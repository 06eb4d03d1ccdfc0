"""The contract that every built-in attack satisfies."""

import random
from copy import deepcopy

import numpy as np
import pytest
import torch
from linear import BatchRecorder, assert_exact, make_linear_problem
from torch import nn

import shaketable as st
from shaketable.harness.config.registry import AttackSpec

FAST_OPTIONS = {
    "injection": {"steps": 5},
    "saem": {"windows": [16, 32]},
    "apn": {"steps": 10, "listening_steps": 5},
    "latent-sade": {"generations": 3, "listening_steps": 5},
}
PROBLEM = make_linear_problem(classes=3, count=24)
NORMS = ["Linf", "L2", "SNR"]


def run_attack(name, threat, model=PROBLEM.model, **options):
    spec, knowledge = (
        {"name": name, **FAST_OPTIONS.get(name, {})},
        {"known": PROBLEM.known, "surrogates": [PROBLEM.model]},
    )
    return st.evaluate(model, PROBLEM.x, PROBLEM.y, threat, spec, **{"queries": 40, **knowledge, **options})


@pytest.mark.parametrize("name", [name for name in AttackSpec.builtin if name != "maximum-error"])
class TestEveryAttack:
    @pytest.mark.parametrize("goal", ["any", "miss-damage", "false-alarm"])
    @pytest.mark.parametrize("norm", NORMS)
    def test_budget_and_replay(self, name, norm, goal):
        threat, budget_ratios = PROBLEM.make_median_threat(norm)
        outcome = run_attack(name, threat, goal=goal, healthy=[0])
        signals = torch.from_numpy(outcome.adversarial)
        assert threat.around(PROBLEM.x.double()).compute_budget_ratio(signals.double() - PROBLEM.x).max() <= 1 + 1e-9
        predictions, y = PROBLEM.model(signals).argmax(1), PROBLEM.y
        is_fooled = {
            "any": predictions != y,
            "miss-damage": (y != 0) & (predictions == 0),
            "false-alarm": (y == 0) & (predictions != 0),
        }
        assert outcome.robust.tolist() == (~is_fooled[goal]).tolist()
        assert outcome.robust[budget_ratios > 1.0001].all()

    @pytest.mark.parametrize("threat", [st.Linf(0), st.L2(0), st.SNR(float("inf"))], ids=str)
    def test_zero_budget(self, name, threat):
        outcome = run_attack(name, threat)
        assert np.array_equal(outcome.adversarial, PROBLEM.x)
        assert outcome.robustness == 1
        assert not outcome.doubts

    def test_determinism_and_random_state_isolation(self, name):
        def get_state():
            return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002

        before, first = get_state(), run_attack(name, st.L2(1), seed=3)
        assert get_state() == before
        torch.rand(1)
        assert np.array_equal(run_attack(name, st.L2(1), seed=3).adversarial, first.adversarial)

    def test_eval_mode_and_unmodified_model(self, name):
        model = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.9), deepcopy(PROBLEM.model)).train()
        model[2].eval()[1].bias.requires_grad_(False)

        def get_state():
            weights = {key: value.tolist() for key, value in model.state_dict().items()}
            return (
                weights,
                [m.training for m in model.modules()],
                [(p.requires_grad, p.grad) for p in model.parameters()],
            )

        before = get_state()
        assert run_attack(name, st.Linf(0.05), model).clean_accuracy == 1
        assert get_state() == before

    def test_query_count_and_batch_size(self, name):
        model = BatchRecorder(PROBLEM.model)
        outcome = run_attack(name, st.Linf(0.05), model, batch_size=7)
        assert sum(model.batches) == outcome.queries.sum() + outcome.checks
        assert max(model.batches) <= 7


@pytest.mark.parametrize("name", ["auto", "square", "latent-sade"])
@pytest.mark.parametrize("queries", [0, 1, 25])
def test_query_budget(name, queries):
    model = BatchRecorder(PROBLEM.model)
    outcome = run_attack(name, st.Linf(0.05), model, access="scores", queries=queries)
    assert outcome.queries.max() <= queries
    assert sum(model.batches) == outcome.queries.sum() + outcome.checks


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "spec",
    [
        "auto",
        "fgsm",
        "pgd",
        "pgd-transfer",
        {"name": "pgd", "targeted": True, "restarts": 2},
        {"name": "fgsm", "targeted": True},
    ],
    ids=str,
)
def test_gradient_attack_matches_closed_form(spec, norm):
    problem = make_linear_problem()
    threat, budget_ratios = problem.make_median_threat(norm)
    assert_exact(
        st.evaluate(problem.model, problem.x, problem.y, threat, spec, surrogates=[problem.model]), budget_ratios
    )


@pytest.mark.parametrize("name", ["saem", "pgd-transfer"])
def test_transfer_attack_makes_no_query(name):
    other = make_linear_problem(classes=3, seed=1).model
    original, swapped = run_attack(name, st.L2(1)), run_attack(name, st.L2(1), other)
    assert not original.queries.any()
    assert np.array_equal(original.adversarial[swapped.correct], swapped.adversarial[swapped.correct])


@pytest.mark.parametrize("name", ["apn", "latent-sade", "saem", "pgd-transfer"])
def test_missing_attacker_data_error(name):
    with pytest.raises(st.NotApplicable, match="known="):
        run_attack(name, st.L2(1), known=None, surrogates=())


def test_saem_moves_spectrum_towards_guide():
    time = torch.arange(256)
    phases = torch.rand(40, 1, 1, generator=torch.Generator().manual_seed(0)) * 6.28
    y = torch.arange(40) % 2
    x = torch.sin(2 * torch.pi * torch.where(y == 0, 16, 64)[:, None, None] * time / 256 + phases)
    constant_model = nn.Sequential(nn.Flatten(), nn.Linear(256, 2))
    nn.init.zeros_(constant_model[1].weight)
    constant_model[1].bias.data = torch.tensor([1.0, 0.0])
    outcome = st.evaluate(constant_model, x[::2], y[::2], st.L2(3), "saem", known=(x, y), surrogates=[constant_model])
    power = np.abs(np.fft.rfft(outcome.adversarial - x[::2].numpy())[:, 0]) ** 2
    assert power[:, 60:69].sum() > 0.5 * power.sum()
