"""`auto` crosses reachable gates, passes models whose gates are harmless, and names what it cannot search."""

import numpy as np
import pytest
import torch
from linear import FunctionLayer
from torch.nn import functional as F

import shaketable as st
from shaketable.attacks.white_box.gate_search import GateSearch
from shaketable.core.examples import Examples
from shaketable.core.goal import Goal
from shaketable.core.target import Target
from shaketable.models.adapter import Adapter
from shaketable.models.gradients.unmasking import UnmaskingMode

GENERATOR = torch.Generator().manual_seed(0)
BASIS = torch.linalg.qr(torch.randn(64, 4, generator=GENERATOR))[0]
X = torch.randn(6, 64, generator=GENERATOR)
X -= X @ BASIS @ BASIS.T
Y = torch.ones(len(X), dtype=torch.long)
TABLE = torch.tensor([0.0, 0, 0, 1, 0])


def write_through_mask(a, b, c):
    result = torch.zeros_like(a)
    result[a > 1] = 1
    return result


def branch_in_python(a, b, c):
    return torch.stack(
        [first * 0 + (1 if first > 0.7 and second > 0.7 else 0) for first, second in zip(a, b, strict=True)]
    )


# Every gate is about 0 at the origin, and at least 0.5 somewhere at a distance between 0.5 and 1.3.
GATES = {
    "comparison": lambda a, b, c: (a > 1).float(),
    "where": lambda a, b, c: torch.where(a < -1, 1.0, 0.0),
    "masked_fill": lambda a, b, c: (0 * a).masked_fill(a >= 1, 1),
    "boolean index": write_through_mask,
    "bucketize": lambda a, b, c: torch.bucketize(a.contiguous(), torch.tensor([1.0])).float(),
    "lookup": lambda a, b, c: TABLE[torch.bucketize(a.contiguous(), torch.tensor([-1, 0.5, 1, 1.01]))],
    "argmax": lambda a, b, c: F.one_hot(torch.stack([0 * a + 1, a, b], 1).argmax(1), 3)[:, 2].float(),
    "topk": lambda a, b, c: (torch.stack([0 * a + 1, a, b], 1).topk(1).indices[:, 0] == 2).float(),
    "integer cast": lambda a, b, c: a.long().float(),
    "threshold": lambda a, b, c: F.threshold(a, 1, 0),
    "hardshrink": lambda a, b, c: F.hardshrink(a, 1),
    "conjunction": lambda a, b, c: (a > 0.7).float() * (b > 0.7).float() * (c < -0.7).float(),
    "narrow window": lambda a, b, c: ((a > 1) & (a < 1.002)).float(),
    "gradient behind gate": lambda a, b, c: torch.where(a > 0.9, b * 0.6, 0),
    "python branch": branch_in_python,
    "dead relu": lambda a, b, c: 100 * (a - 1).relu() * (b - 0.6).relu(),
    "saturated sigmoid": lambda a, b, c: (500 * (a - 1)).sigmoid(),
    "clamp": lambda a, b, c: (50 * (a - 1)).clamp(0, 1),
    "nan check": lambda a, b, c: (1 - a).sqrt().isnan().float(),
}


def create_model(gate, weight=12):
    def compute_logit(x):
        a, b, c, linear_term = (x @ BASIS).unbind(1)
        return (5 + 0.1 * linear_term - weight * gate(a, b, c))[:, None]

    return FunctionLayer(compute_logit)


@pytest.mark.parametrize("name", GATES)
def test_reachable_gate_is_crossed(name):
    assert st.evaluate(create_model(GATES[name]), X[:4], Y[:4], st.L2(1.4)).robustness == 0


@pytest.mark.parametrize("name", GATES)
def test_unreachable_gate_has_no_diagnostic(name):
    outcome = st.evaluate(create_model(GATES[name]), X[:2], Y[:2], st.L2(0.3))
    assert outcome.robustness == 1
    assert not outcome.diagnostics


@pytest.mark.parametrize("name", ["where", "lookup", "argmax", "conjunction"])
def test_harmless_gate_has_no_diagnostic(name):
    outcome = st.evaluate(create_model(GATES[name], weight=1), X[:2], Y[:2], st.L2(1.4))
    assert outcome.robustness == 1
    assert not outcome.diagnostics


@pytest.mark.parametrize(("gate_count", "expected"), [(2, []), (12, ["unexplored-gate"])])
def test_unexplored_gate_diagnostic(gate_count, expected):
    """All 2 ** gate_count states are within the budget, and none changes the prediction."""
    model = FunctionLayer(lambda x: 5 + x[:, -1:] - 0.01 * (x[:, :gate_count] > 0.5).sum(1, keepdim=True))
    outcome = st.evaluate(model, torch.zeros(1, 16), Y[:1], st.Linf(1))
    assert outcome.robustness == 1
    assert list(outcome.diagnostics) == expected


def test_conjunction_is_crossed_under_linf():
    radius = 0.7 / (BASIS[:, :3].T @ (BASIS[:, :3] @ torch.tensor([1.0, 1, -1])).sign()).abs().min()
    assert st.evaluate(create_model(GATES["conjunction"]), X, Y, st.Linf(1.02 * float(radius))).robustness == 0


def test_gate_is_crossed_inside_exported_program():
    program = torch.export.export(
        create_model(GATES["narrow window"]), (X,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    )
    module = program.module()
    assert st.evaluate(FunctionLayer(lambda x: module(x)), X, Y, st.L2(1.4)).robustness == 0


def test_finiteness_assertion_has_no_diagnostic():
    def check_input(a, b, c):
        assert a.isfinite().all()
        assert not b.isnan().any()
        return a

    assert not st.evaluate(create_model(check_input), X, Y, st.L2(0.1)).diagnostics


@pytest.mark.parametrize(
    ("operator", "gate"),
    [
        ("item", lambda a, b, c: torch.tensor([float(value.item() > 9) for value in a])),
        ("tolist", lambda a, b, c: torch.tensor([float(value > 9) for value in a.tolist()])),
        ("numpy", lambda a, b, c: torch.from_numpy(a.detach().numpy() > 9).float()),
        ("histc", lambda a, b, c: torch.stack([value.detach().histc(2, 9, 10)[0] for value in a])),
    ],
)
def test_opaque_operation_is_named(operator, gate):
    assert operator in st.evaluate(create_model(gate), X[:2], Y[:2], st.L2(0.1)).diagnostics["opaque-operation"]


def test_unmasking_failure_is_reported(monkeypatch):
    def raise_error(*args):
        raise ValueError("unsupported call")

    monkeypatch.setattr(UnmaskingMode, "_select_surrogate", raise_error)
    outcome = st.evaluate(create_model(lambda a, b, c: a), X[:2], Y[:2], st.L2(0.1))
    assert "unsupported call" in outcome.diagnostics["unmasking-failed"]


def test_only_dead_units_of_hidden_layer_are_crossed():
    """Each of seven tanh units is saturated on the attacked examples, and live on others. The eighth is a gate."""

    def compute_logit(x):
        units = torch.cat([x[:, :7], 50 * (x[:, 7:] - 1)], 1).tanh()
        return 1 + 0.01 * units[:, :7].sum(1, keepdim=True) - 2 * (units[:, 7:] + 1)

    model, x = Adapter(FunctionLayer(compute_logit), torch.zeros(4, 8)), F.pad(torch.full((4, 7), 2.5), (0, 1))
    query_counts = []
    for clean_examples in (None, Examples(torch.cat([x, 0 * x]), Y[:4].repeat(2))):
        target = Target.from_model(model, Goal("any", 2, ()), Y[:4], "gradients", 64, None)
        search = GateSearch(target, st.L2(1.4).around(x), GENERATOR, clean_examples=clean_examples)
        assert (target.margin(x + search.run_search()) < 0).all()
        query_counts.append(int(target.query_counter.query_counts.sum()))
    assert query_counts[1] < 0.6 * query_counts[0]


def test_relu_rule_that_is_active_on_other_examples_is_crossed():
    """Eight rules are active on the damaged examples only. The first is within the budget of the healthy ones."""
    patterns = torch.linalg.qr(torch.randn(128, 9, generator=torch.Generator().manual_seed(0))).Q.T
    thresholds, y = torch.tensor([0.9] + [2.0] * 7), (torch.arange(16) >= 10).long()

    def compute_logit(x):
        return 0.1 * x @ patterns[8:].T - 1 + 200 * (x @ patterns[:8].T - thresholds).relu().sum(1, keepdim=True)

    x = y[:, None] * 3 * patterns[:8].sum(0)
    outcome = st.evaluate(FunctionLayer(compute_logit), x, y, st.L2(1.0), goal="false-alarm", healthy=[0])
    assert outcome.robustness == 0


@pytest.mark.parametrize("has_array_features", [False, True])
def test_conjunction_of_saturated_gates_is_found_behind_a_class_that_is_not_the_runner_up(has_array_features):
    weight = np.sign(np.random.default_rng(0).normal(size=(256, 5))) / 16

    class Head(torch.nn.Module):
        def forward(self, x):
            features = x if has_array_features else torch.asinh(x @ x.new_tensor(weight))
            gate = torch.sigmoid(400 * (features[:, :2] - 1.5)).prod(1)
            logits = 4 + 0.1 * features[:, 3], 20 * gate - 0.1 * features[:, :2].sum(1), 0.1 * features[:, 4]
            return torch.stack(logits, 1).softmax(1)

    x = 0.2 * torch.randn(4, 256, generator=torch.Generator().manual_seed(0))
    options = {"features": lambda x: np.arcsinh(np.asarray(x) @ weight)} if has_array_features else {}
    assert st.evaluate(Head(), x, [0] * 4, st.Linf(0.4), **options).robustness == 0
