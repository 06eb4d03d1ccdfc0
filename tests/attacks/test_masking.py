"""`auto` bypasses masked gradients without configuration, and reports a diagnostic where it cannot."""

import numpy as np
import pytest
import torch
from linear import FunctionLayer, assert_exact, make_linear_problem
from scipy.signal import lfilter
from torch import nn

import shaketable as st
from shaketable.attacks.scenario import AttackLog
from shaketable.attacks.white_box import candidate_search
from shaketable.attacks.white_box.model_variants import ModelVariants
from shaketable.attacks.white_box.search import WhiteBoxSearch
from shaketable.core.goal import Goal
from shaketable.core.target import Target

PROBLEM = make_linear_problem(classes=3)


def evaluate_layers(*layers, problem=PROBLEM, norm="Linf", **options):
    threat, budget_ratios = problem.make_median_threat(norm)
    model = nn.Sequential(*(layer if isinstance(layer, nn.Module) else FunctionLayer(layer) for layer in layers))
    return st.evaluate(model, problem.x, problem.y, threat, **options), budget_ratios


def copy_without_gradients(x):
    with torch.no_grad():
        return x * 1.0


def copy_in_inference_mode(x):
    with torch.inference_mode():
        return x * 1.0


def round_in_place(x):
    x *= 4096
    x.round_()
    return x / 4096


MASKING_LAYERS = {
    "round": lambda x: torch.round(x * 4096) / 4096,
    "round in place": round_in_place,
    "floor divide": lambda x: (x // 2**-12) * 2**-12,
    "integer cast": lambda x: (x * 4096).to(torch.int16).float() / 4096,
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "no_grad": copy_without_gradients,
    "inference mode": copy_in_inference_mode,
    "numpy": lambda x: torch.from_numpy(np.round(x.detach().cpu().numpy(), 4)),
    "numpy without detach": lambda x: torch.tensor(np.asarray(x)),
    "nan gradient": lambda x: torch.where(x > 100, x.sqrt(), x),
    "nan through a norm": lambda x: x + 0 * (x - x).square().sum().sqrt(),
    "small opposing gradient": lambda x: torch.round(x * 4096) / 4096 - 1e-6 * x,
}


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("preprocess", MASKING_LAYERS)
def test_masking_layer_is_bypassed(preprocess, norm):
    outcome, budget_ratios = evaluate_layers(MASKING_LAYERS[preprocess], PROBLEM.model, norm=norm)
    assert not outcome.robust[budget_ratios < 0.98].any()
    assert outcome.robust[budget_ratios > 1.02].all()
    assert "masks its gradients" in outcome.notes[0]
    assert not outcome.diagnostics


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda z: 1e4 * z,
        lambda z: (1e4 * z).softmax(1),
        lambda z: (1e4 * z).softmax(1).log(),
        lambda z: (1e4 * z).log_softmax(1),
    ],
)
def test_saturated_softmax_is_bypassed(postprocess):
    outcome, budget_ratios = evaluate_layers(PROBLEM.model, postprocess)
    assert_exact(outcome, budget_ratios)
    assert not outcome.diagnostics


@pytest.mark.parametrize("activation", [torch.sigmoid, torch.tanh, torch.sign])
def test_saturated_single_output_is_bypassed(activation):
    problem = make_linear_problem()
    outcome, budget_ratios = evaluate_layers(problem.model, lambda z: activation(1e4 * z.diff()), problem=problem)
    assert_exact(outcome, budget_ratios)
    assert not outcome.diagnostics


def test_numpy_filter_matches_torch_filter():
    problem, taps = make_linear_problem(shape=(1, 512)), [0, 0, 0, -0.3, -0.5, -0.3]
    matrix = torch.tensor(lfilter(taps, 1, np.eye(512)), dtype=torch.float32)
    y = problem.model(problem.x @ matrix).argmax(1)
    filters = lambda x: x @ matrix, lambda x: torch.tensor(lfilter(taps, 1, x.detach().numpy())).float()
    plain, masked = (
        st.evaluate(nn.Sequential(FunctionLayer(preprocess), problem.model), problem.x, y, st.Linf(0.04))
        for preprocess in filters
    )
    assert 0.2 < plain.robustness < 0.8
    assert masked.robust.sum() <= plain.robust.sum() + 1


@pytest.mark.parametrize(
    "preprocess",
    [torch.sign, lambda x: (x > 0).float() * 2 - 1, lambda x: torch.tanh(1e4 * x), lambda x: (1e4 * x).clamp(-1, 1)],
    ids=["sign", "comparison", "tanh", "clip"],
)
def test_one_bit_converter_matches_closed_form(preprocess):
    """Every sample within the budget of zero can be given either sign."""
    problem, eps = make_linear_problem(shape=(1, 256)), 0.06
    model = nn.Sequential(FunctionLayer(preprocess), problem.model)
    y = model(problem.x).argmax(1)
    direction = (1 - 2 * y)[:, None, None] * problem.model[1].weight.diff(dim=0).sign()
    is_vulnerable = model(problem.x + 0.99 * eps * direction).argmax(1) != y
    outcome = st.evaluate(model, problem.x, y, st.Linf(eps))
    assert 0.2 < is_vulnerable.float().mean() < 0.9
    assert not outcome.robust[is_vulnerable].any()


def test_median_filter_attack_matches_tuned_pgd():
    problem = make_linear_problem(shape=(1, 256), count=200)
    model = nn.Sequential(
        FunctionLayer(lambda x: nn.functional.pad(x, (2, 2)).unfold(2, 5, 1).median(3).values), problem.model
    )
    y = model(problem.x).argmax(1)
    tuned_pgd = st.evaluate(
        model, problem.x, y, st.Linf(0.06), {"name": "pgd", "steps": 200, "step_size": 0.1, "restarts": 2}
    )
    assert 0.1 < tuned_pgd.robustness < 0.9
    assert st.evaluate(model, problem.x, y, st.Linf(0.06)).robust.sum() <= tuned_pgd.robust.sum()


@pytest.mark.parametrize(
    "noise", [torch.randn_like, lambda x: torch.tensor(np.random.default_rng().normal(size=x.shape)).float()]
)
def test_random_model_matches_closed_form(noise):
    outcome, budget_ratios = evaluate_layers(lambda x: x + 0.02 * noise(x), PROBLEM.model)
    assert not outcome.robust[budget_ratios < 0.9].any()
    assert outcome.robust[budget_ratios > 1.2].all()
    assert not outcome.diagnostics


class CustomBackward(torch.autograd.Function):
    """The identity, with an arbitrary backward pass."""

    @staticmethod
    def forward(ctx, x, transform_gradient):
        ctx.transform_gradient = transform_gradient
        return x.detach().clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.transform_gradient(gradient), None


@pytest.mark.parametrize("transform_gradient", [torch.zeros_like, torch.neg, lambda gradient: gradient.roll(7, -1)])
def test_custom_backward_is_bypassed(transform_gradient):
    outcome, budget_ratios = evaluate_layers(lambda x: CustomBackward.apply(x, transform_gradient), PROBLEM.model)
    assert not outcome.robust[budget_ratios < 0.98].any()
    assert outcome.robust[budget_ratios > 1.02].all()


def test_constant_model_has_no_gradient_diagnostic():
    outcome = st.evaluate(FunctionLayer(lambda x: 2.5 + 0 * x.mean(2)), PROBLEM.x[:4], torch.ones(4), st.Linf(0.1))
    assert "no-gradient" in outcome.diagnostics


def test_never_fooled_diagnostic():
    model = FunctionLayer(lambda x: 2 + x.mean(2).sin())
    outcome = st.evaluate(model, PROBLEM.x, torch.ones(60), st.Linf(0.1))
    assert list(outcome.diagnostics) == ["never-fooled"]


def test_unstable_diagnostic_for_batch_dependence():
    outcome, _ = evaluate_layers(lambda x: x - x.mean(0), PROBLEM.model)
    assert "unstable" in outcome.diagnostics


def test_still_falling_diagnostic(monkeypatch):
    """The margin is just above zero far from an example, and negative at a fifth of the corners of its ball."""
    # Only random restarts may reach those corners, and too few of them run.
    monkeypatch.setattr(candidate_search, "MAX_REPEATS", 1)
    monkeypatch.setattr(WhiteBoxSearch, "_search_hidden_paths", lambda self: {})
    monkeypatch.setattr(WhiteBoxSearch, "_search_by_queries", lambda self, indices: None)
    x = torch.zeros(39, 24)
    x[:, 0] = 10.0 * torch.arange(len(x))
    weights = torch.rand(24, generator=torch.Generator().manual_seed(0))

    def compute_margin(signal):
        index = (signal[:, 0] + 5).div(10).long()
        offset = signal - nn.functional.pad(10.0 * index[:, None], (0, 23))
        is_weak_corner = ((offset > 0).float() @ weights * (index + 50)).frac() < 0.2 * (index % 8 > 0)
        is_at_corner = offset.abs().amin(1) > 0.9
        return (2 - 4 * (offset + 0.01).abs().amax(1)).relu() + 0.001 - 2 * (is_weak_corner & is_at_corner)

    outcome = st.evaluate(FunctionLayer(compute_margin), x, torch.ones(len(x)), st.Linf(1))
    assert outcome.robustness > 0
    assert "still-falling" in outcome.diagnostics


def test_beaten_diagnostic_for_queries():
    """The first sample and the mean of the others can each lower the margin by 1. The mean has no gradient."""
    x = nn.functional.pad(torch.tensor([[1.4]] * 4 + [[3.0]]), (0, 63))
    model = FunctionLayer(lambda x: x[:, 0] - torch.tensor([sum(values[1:]) / 63 for values in x.tolist()]))
    outcome = st.evaluate(model, x, torch.ones(5), st.Linf(1))
    assert outcome.robust.tolist() == [False] * 4 + [True]
    assert "Queries alone broke 4 examples" in outcome.diagnostics["beaten"]


def test_beaten_diagnostic_for_structured_search():
    """The margin is linear, except that an offset of the whole budget lowers it by 3."""
    weight = torch.tensor([1.0, -1.0]).repeat(128) / 256
    x = 256 * weight * torch.tensor([2.0] * 4 + [9.0])[:, None, None]
    outcome = st.evaluate(FunctionLayer(lambda x: x @ weight - 3 * x.mean(2) ** 20), x, torch.ones(5), st.Linf(1))
    assert outcome.robust.tolist() == [False] * 4 + [True]
    assert "Structured perturbations broke 4 examples" in outcome.diagnostics["beaten"]


def test_shattered_gradient_is_smoothed():
    outcome, budget_ratios = evaluate_layers(lambda x: x + 1e-4 * (1e5 * x).sin(), PROBLEM.model)
    assert not outcome.robust[budget_ratios < 0.85].any()


def test_blurred_variant_has_gradient_on_plateau():
    """The logit is flat below 0.1 in every sample, and rises above it."""
    x, y, goal = torch.zeros(2, 64), torch.ones(2, dtype=torch.long), Goal("any", 2)

    def call_model(x):
        return st.Reading(nn.functional.pad(1 + (x - 0.1).relu().sum(1, keepdim=True), (1, 0)))

    variants = ModelVariants(Target.from_model(call_model, goal, y, "gradients", 8, None), x, AttackLog())
    blurred = variants.create_blurred_variant(torch.ones(64), torch.Generator().manual_seed(0))
    reading, (gradient,) = blurred.gradients(x, lambda reading, batch: goal.margin(reading, y[batch]))
    torch.testing.assert_close(reading.scores, call_model(x).scores)
    assert 0.8 < gradient.mean() <= 1  # one of two antithetic draws exceeds 0.1 with probability 0.92


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.gru(x.view(len(x), 8, 8))[0].mean(1))


ORDINARY_MODELS = {
    "convolutional": lambda: nn.Sequential(
        nn.Conv1d(1, 8, 8, 2, 3),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(128, 3),
    ),
    "tanh": lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 3), nn.Softmax(1)),
    "recurrent": Recurrent,
    "attention": lambda: nn.Sequential(
        FunctionLayer(lambda x: x.view(-1, 8, 8)),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        nn.Flatten(),
        nn.Linear(64, 3),
    ),
}


@pytest.mark.parametrize("threat", [st.Linf(1e-4), st.Linf(0.1), st.SNR(20)], ids=str)
@pytest.mark.parametrize("kind", ORDINARY_MODELS)
def test_ordinary_model_has_no_diagnostic(kind, threat):
    torch.manual_seed(0)
    model = ORDINARY_MODELS[kind]()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(PROBLEM.known[0]), PROBLEM.known[1]).backward()
        optimizer.step()
    outcome = st.evaluate(model, PROBLEM.x, model.eval()(PROBLEM.x).argmax(1), threat)
    assert not outcome.diagnostics
    assert not outcome.notes


@pytest.mark.parametrize(
    "hidden",
    [
        lambda x, w: torch.from_numpy(x.detach().numpy() @ w.numpy()),
        lambda x, w: torch.tensor([row.item() for row in x @ w]),
        lambda x, w: 2 * (x @ w > 0).float() - 1,
    ],
    ids=["numpy", "item", "comparison"],
)
def test_branch_without_gradient_is_attacked(hidden):
    """Each branch alone needs a change of 2 to change the prediction, and both together less than 1.8."""
    generator = torch.Generator().manual_seed(0)
    v, w = torch.linalg.qr(torch.randn(32, 2, generator=generator))[0].T
    x, y = torch.randn(20, 32, generator=generator), torch.arange(20) % 2
    x += (2 * y - 1 - x @ v)[:, None] * v + (2 * y - 1 - x @ w)[:, None] * w
    model = FunctionLayer(lambda x: x @ v + hidden(x, w))
    assert st.evaluate(model, x, y, st.L2(1.8)).robustness == 0


def test_partial_gradient_diagnostic():
    def compute_features(x):
        return torch.from_numpy(np.abs(np.fft.rfft(x.detach().numpy()))[:, 0, 1:4])

    for call_model in (
        lambda x: PROBLEM.model(x) + compute_features(x) / 9,
        lambda x: st.Reading(PROBLEM.model(x), compute_features(x) - 99),
    ):
        assert (
            "partial-gradient"
            in st.evaluate(FunctionLayer(call_model), PROBLEM.x[:8], PROBLEM.y[:8], st.Linf(1e-3)).diagnostics
        )
