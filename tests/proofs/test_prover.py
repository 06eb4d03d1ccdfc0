"""The order of the search, its stopping rules, its allowances for rounding, and the reasons that it reports."""

import pytest
import torch
from linear import BatchRecorder, FunctionLayer, make_linear_problem
from torch import nn

import shaketable as st
from shaketable.core.goal import Goal
from shaketable.errors import InputError
from shaketable.models.adapter import Adapter
from shaketable.models.smoothed import Smoothed
from shaketable.proofs import prover
from shaketable.proofs.prover import prove_goals
from shaketable.threats.ball import L2Ball

PROBLEM = make_linear_problem(classes=3)


def prove_problem(threat, **options):
    x, y, goals = PROBLEM.x, PROBLEM.y, [Goal("any", 3, (0,)), Goal("miss-damage", 3, (0,))]
    return prove_goals(Adapter(PROBLEM.model, x), threat.around(x), y, goals, torch.Generator(), **options)


def test_single_pass_decides_all_goals_and_only_requested_radii():
    threat, radii = PROBLEM.make_median_threat("L2")
    proofs = prove_problem(threat, radii=torch.tensor([0, 1, 2]))
    any_proof, miss_proof = proofs["any"], proofs["miss-damage"]
    assert (any_proof.proved == (radii > 1.001))[abs(radii - 1) > 0.001].all()
    assert any_proof.scale[:3] == pytest.approx(radii[:3], rel=1e-3, abs=1e-3)
    assert set(any_proof.scale[3:]) == {0, 1}
    assert (miss_proof.proved >= any_proof.proved & miss_proof.applies).all()
    assert miss_proof.proved.sum() > (any_proof.proved & miss_proof.applies).sum()
    assert not miss_proof.scale[~miss_proof.applies].any()


def test_search_stops_after_probe_unless_thorough():
    assert "after the 4 most promising of 60" in prove_problem(st.L2(100))["any"].reason
    assert prove_problem(st.L2(100), thorough=True)["any"].reason is None


def test_cost_limit_stops_search(monkeypatch):
    monkeypatch.setattr(prover, "PROBE_COST_LIMIT", 1.0)
    monkeypatch.setattr(prover, "COST_LIMIT", 1.0)
    monkeypatch.setattr(prover, "certify_by_lipschitz", lambda *_, **__: torch.zeros(60, 2))
    proof = prove_problem(st.L2(1e-6))["any"]
    assert 0 < proof.share < 1
    assert [reason.code for reason in proof.reason.parameters["reasons"]] == ["bounds-cost-limit"]


def test_broken_examples_are_bounded_as_soundness_check():
    assert (
        prove_problem(st.L2(1e-6), broken_masks={"any": torch.ones(60, dtype=torch.bool)})["any"].proved.sum()
        == prover.PROBE_COUNT
    )


def test_misclassification_tie_and_nan_are_not_proved():
    x = torch.tensor([[1.0, 0], [0, 1], [1, 1], [1, 1 - 1e-7], [7, 0]])
    model = FunctionLayer(lambda x: 2 * x)
    assert st.prove(model, x, [0] * 5, st.Linf(0)).proved.tolist() == [True, False, False, False, True]
    assert not st.prove(FunctionLayer(lambda x: x * 1e38), x, [0] * 5, st.Linf(0)).proved[-1]


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_radii_are_invariant_to_signal_unit(unit):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 2))
    x, y = PROBLEM.x[:6], model(PROBLEM.x[:6]).argmax(1)
    scaled = nn.Sequential(FunctionLayer(lambda x: x / unit), model)
    expected = st.prove(model, x, y, st.L2(0.5), radii=True).scale
    assert st.prove(scaled, x * unit, y, st.L2(0.5 * unit), radii=True).scale == pytest.approx(expected, rel=0.03)


def test_prove_preserves_model_state_in_inference_mode():
    model = nn.Sequential(nn.Dropout(), PROBLEM.model).train()
    with torch.inference_mode():
        assert st.prove(model, PROBLEM.x, PROBLEM.y, st.L2(1e-4)).proved.all()
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(("threat", "radii"), [(st.L2(0), True), (st.L2(1), [0, 1])])
def test_invalid_radius_search_is_refused(threat, radii):
    with pytest.raises(InputError):
        st.prove(PROBLEM.model, PROBLEM.x, PROBLEM.y, threat, radii=radii)


def test_thorough_search_stops_when_stalled(monkeypatch):
    monkeypatch.setattr(prover, "COST_LIMIT", 1.0)
    assert "after the 4 most promising of 60" in prove_problem(st.L2(100), thorough=True)["any"].reason
    assert prove_problem(st.L2(1e-6), thorough=True)["any"].share == 1


@pytest.mark.parametrize("batch_size", [1, 3])
def test_model_calls_respect_batch_size(batch_size):
    model, x = Adapter(counting := BatchRecorder(PROBLEM.model), PROBLEM.x[:1]), PROBLEM.x
    proofs = prove_goals(
        model, st.L2(1e-4).around(x), PROBLEM.y, [Goal("any", 3)], torch.Generator(), batch_size=batch_size
    )
    assert proofs["any"].share == 1
    assert max(counting.batches) == batch_size


def test_input_rounding_is_covered():
    ulp, layer = 2.0**-13, nn.Linear(1024, 1)  # of a float32 just above 1024
    layer.weight.data.fill_(1), layer.bias.data.fill_(1024 * 40.8 * ulp)
    model, x = nn.Sequential(FunctionLayer(lambda x: x - 1025), layer), torch.full((1, 1024), 1025, dtype=torch.float64)
    assert model((x - 40.55 * ulp).float()) < 0
    assert not st.prove(model, x, [1], st.Linf(40.55 * ulp)).proved.any()
    assert st.prove(model, x, [1], st.Linf(38 * ulp)).proved.all()


def test_model_rounding_is_covered():
    """Adding 1024 rounds the logits to multiples of 1.2e-4, which closes a margin that is positive in real numbers."""
    model, x, budget = FunctionLayer(lambda x: x + 1024 - 1024), torch.tensor([[1 - 3e-4, 1], [0.9, 1]]), 1.25e-4
    assert model(x + budget * torch.tensor([1, -1])).argmax(1).tolist() == [0, 1]
    assert st.prove(model, x, [1, 1], st.Linf(budget)).proved.tolist() == [False, True]


@pytest.mark.parametrize(
    ("margins", "budget"), [([5e-6, 2e-5], 0), ([1 + 5e-5, 1 + 2e-4], 0.5)], ids=["slack", "decrease"]
)
def test_rounding_allowances_have_documented_size(margins, budget):
    x = torch.tensor([[1, 1 - margin] for margin in margins], dtype=torch.float64)
    assert st.prove(FunctionLayer(lambda x: 2 * x), x, [0, 0], st.Linf(budget)).proved.tolist() == [False, True]


def test_underflowing_decrease_is_not_proved():
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.eye(2)
    assert not st.prove(layer, torch.tensor([[1e-26, 0]]), [0], st.L2(1e-24)).proved.any()


@pytest.mark.parametrize("override", ["hook", "subclass", "forward"])
def test_overridden_vote_is_not_certified(override):
    class Negated(Smoothed):
        def forward(self, x):
            return -super().forward(x)

    model = (Negated if override == "subclass" else Smoothed)(PROBLEM.model, 1e-3)
    if override == "hook":
        model.register_forward_hook(lambda _, inputs, scores: -scores)
    if override == "forward":
        model.forward = lambda x: -Smoothed.forward(model, x)
    assert st.prove(model, PROBLEM.x[:4], PROBLEM.y[:4], st.L2(1e-4)).method is None


@pytest.mark.parametrize("model", [PROBLEM.model, Smoothed(PROBLEM.model, 1e-3)])
def test_unknown_norm_has_no_proof(model):
    class OtherBall(L2Ball):
        pass

    ball = OtherBall(PROBLEM.x, st.L2(1e-4).around(PROBLEM.x).radius)
    proof = prove_goals(Adapter(model, PROBLEM.x), ball, PROBLEM.y, [Goal("any", 3)], torch.Generator())["any"]
    assert proof.method is None
    assert "OtherBall" in proof.reason
