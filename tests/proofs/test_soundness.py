"""No proved radius contains an adversarial example, on networks that are small enough to sample densely."""

import itertools

import pytest
import torch
from hypothesis import given, settings, strategies
from linear import FunctionLayer
from torch import nn
from torch.nn import functional as F

import shaketable as st
from shaketable.core.goal import Goal
from shaketable.models.adapter import Adapter
from shaketable.models.features import Standardize, WindowNorm
from shaketable.proofs.bound_propagation import IntermediateBounds
from shaketable.proofs.input_region import InputRegion, SphericalCap
from shaketable.proofs.prover import Verifier, prove_goals
from shaketable.proofs.relaxation import Interval, Relu, Tanh
from shaketable.proofs.traced_model import TracedModel
from shaketable.records.terms import GOALS

SHAPE = (2, 4)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Conv1d(2, 3, 3, padding=1), nn.ReLU(), nn.Conv1d(3, 2, 1))

    def forward(self, x):
        return x + self.inner(x)


def make_batch_norm():
    layer = nn.BatchNorm1d(2)
    for values in (layer.weight.data, layer.bias.data, layer.running_mean):
        values.normal_()
    layer.running_var.uniform_(0.3, 2)
    return layer


PREPROCESSORS = {
    "none": nn.Identity,
    "window": WindowNorm,
    "epsilon": lambda: FunctionLayer(lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 0.5)),
    "fixed": lambda: Standardize(torch.randn(2, 1), torch.rand(2, 1) + 0.5),
}
LAYERS = {
    "conv": lambda: nn.Conv1d(2, 2, 3, padding=1),
    "dense": lambda: nn.Linear(4, 4),
    "norm": make_batch_norm,
    "relu": nn.ReLU,
    "leaky": lambda: nn.LeakyReLU(0.2),
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "clip": nn.Hardtanh,
    "max": lambda: nn.MaxPool1d(3, 1, 1),
    "average": lambda: nn.AvgPool1d(3, 1, 1, count_include_pad=False),
    "residual": Residual,
}
HEADS = {
    "logits": lambda: [nn.Linear(6, 4)],
    "softmax": lambda: [nn.Linear(6, 3), nn.Softmax(1)],
    "one logit": lambda: [nn.Linear(6, 1)],
    "one probability": lambda: [nn.Linear(6, 1), nn.Sigmoid()],
}
THREATS = [
    st.Linf(0.1),
    st.L2(0.3),
    st.SNR(15),
    st.Linf([0.2, 0.02]),
    st.L2(0.3, channels=[1]),
    st.SNR(12, band=(0.5, 1.5), rate=4),
    st.Linf(0.2, band=(0.5, 2), rate=4),
]


@strategies.composite
def draw_case(draw):
    preprocessor, head = draw(strategies.sampled_from(list(PREPROCESSORS))), draw(strategies.sampled_from(list(HEADS)))
    layers = draw(strategies.lists(strategies.sampled_from(list(LAYERS)), max_size=3))
    activation = draw(strategies.sampled_from(["relu", "tanh", "leaky"]))
    with torch.random.fork_rng():
        torch.manual_seed(draw(strategies.integers(0, 10_000)))
        body = [LAYERS[name]() for name in layers]
        model = nn.Sequential(
            PREPROCESSORS[preprocessor](), *body, nn.Flatten(), nn.Linear(8, 6), LAYERS[activation](), *HEADS[head]()
        )
        for weight in model.parameters():
            weight.data *= 3 if weight.ndim > 1 else 0.5
        x = torch.randn(4, *SHAPE) + 1
    return Adapter(model.eval().requires_grad_(False), x), draw(strategies.sampled_from(THREATS)).around(x)


def sample_perturbations(ball, count=500):
    """Return example indices and perturbations: every box corner projected into the ball, and random points."""
    generator = torch.Generator().manual_seed(0)
    corners = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=8))).reshape(-1, *SHAPE)
    noise = torch.randn(count, *SHAPE, generator=generator) * torch.rand(count, 1, 1, generator=generator)
    directions = torch.cat([corners, noise])
    indices = torch.arange(len(ball)).repeat_interleave(len(directions))
    return indices, ball[indices].project(directions.repeat(len(ball), 1, 1) * ball[indices].radius)


@settings(max_examples=10)
@given(draw_case())
def test_no_input_within_proved_radius_achieves_goal(case):
    model, ball = case
    y, goals = model(ball.x).prediction, [Goal(name, model.class_count, (0,)) for name in GOALS]
    proofs = prove_goals(model, ball, y, goals, torch.Generator(), radii=torch.arange(len(y)), thorough=True)
    assert proofs["any"].method == "bounds", proofs["any"].reason
    assert (proofs["any"].scale > 0).all()
    for goal in goals:
        proved = ball.scaled(torch.from_numpy(proofs[goal.name].scale).float())
        indices, delta = sample_perturbations(proved, 100)
        proved = proved[indices]
        for step_size in (0.5, 0.25, 0.1, 0.0):
            signal = proved.apply_perturbation(delta).requires_grad_()
            reading = model(signal)
            assert not goal.is_achieved(reading, y[indices]).any()
            margin = goal.margin(reading, y[indices]).nan_to_num(0, 0, 0)
            delta = proved.take_step(delta, -torch.autograd.grad(margin.sum(), signal)[0], step_size)


@settings(max_examples=40)
@given(draw_case())
@torch.no_grad()
def test_intermediate_bounds_contain_sampled_deviations(case):
    model, ball = case
    verifier = Verifier(TracedModel(model, ball.x))
    network, (clean_layers, clean_logits, _) = verifier.network, verifier.run_clean(ball.x)
    region = InputRegion.from_ball(ball, network.prototype)
    if network.zscore:
        region = SphericalCap.from_zscore(network.zscore, ball, network.prototype)
    bounds = IntermediateBounds.from_forward_pass(network, verifier.ellipsoids, region, clean_layers)
    indices, delta = sample_perturbations(ball)
    *layers, logits = network.compute_preactivations(ball.x[indices] + delta)
    is_finite = bounds.is_finite[indices]
    for layer, values in enumerate(layers):
        bounds.tighten_neurons(layer, torch.arange(values.shape[1]))
        deviations = (values - clean_layers[layer][indices])[is_finite, None]
        subset = bounds[indices[is_finite]]
        interval, (scale, radius) = subset.intervals[layer], subset.l2_constraints[layer]
        assert ((interval.lower - 1e-4 <= deviations) & (deviations <= interval.upper + 1e-4)).all()
        assert (((deviations.abs() - 1e-6).clamp(min=0) / scale).norm(dim=2) <= radius * 1.001).all()
    decrease = bounds.bound_decrease(torch.eye(model.class_count).expand(len(ball), -1, -1), bounds.make_relaxation())
    assert (clean_logits[indices] - logits <= decrease[indices] + 1e-4)[is_finite].all()


@pytest.mark.parametrize("threat", [*THREATS, st.SNR(3), st.Linf(0.3, relative=True)], ids=str)
@pytest.mark.parametrize("preprocessor", ["window", "epsilon"])
def test_spherical_cap_contains_zscore_deviations(preprocessor, threat):
    generator, norm = torch.Generator().manual_seed(0), PREPROCESSORS[preprocessor]()
    x, weights = 2 * torch.randn(6, *SHAPE, generator=generator) + 5, torch.randn(6, 40, 8, generator=generator)
    weights = torch.cat([weights, norm(x).flatten(1)[:, None], -norm(x).flatten(1)[:, None]], 1)
    network = Verifier(TracedModel(Adapter(nn.Sequential(norm, nn.Flatten()), x), x)).network
    cap = SphericalCap.from_zscore(network.zscore, threat.around(x), network.prototype)
    indices, delta = sample_perturbations(threat.around(x), 2000)
    deviations, is_finite = (norm(x[indices] + delta) - norm(x[indices])).reshape(6, -1, 8), cap.l2_radius.isfinite()
    assert is_finite.any()
    assert ((-weights @ deviations.mT).amax(2) <= cap.concretize_bound(weights) + 1e-5)[is_finite].all()
    assert (deviations.norm(dim=2).amax(1) <= cap.l2_radius + 1e-5)[is_finite].all()


@pytest.mark.parametrize(("activation", "penalty"), [(Relu(), 0), (Relu(0.1), 0.4), (Tanh(), 0)], ids=str)
def test_relaxation_offset_matches_grid_maximum(activation, penalty):
    clean, weight, lower, upper, slope = 2 * torch.randn(5, 1, 1, 300, generator=torch.Generator().manual_seed(0))
    interval, slope = Interval(clean, -lower.abs(), upper.abs()), slope.sigmoid()
    deviations = interval.lower.lerp(interval.upper, torch.linspace(0, 1, 4000)[:, None])
    output_deviations = activation(clean + deviations) - activation(clean)
    largest = (weight * (slope * deviations - output_deviations) - penalty * deviations**2).amax(1, keepdim=True)
    offset = activation.compute_offset(weight, slope, interval, penalty)
    assert (offset >= largest - 1e-5).all()
    assert (offset <= largest + 1e-2).all()
    min_slope, max_slope = activation.compute_sector(interval)
    residuals = output_deviations - (min_slope + max_slope) / 2 * deviations
    assert (residuals.abs() <= (max_slope - min_slope) / 2 * deviations.abs() + 1e-5).all()


def test_lagrangian_bound_is_sound_where_it_is_tight():
    """The sum of 4 ReLUs at their kink rises by 2 × the L2 radius. CROWN's chords alone give 3 × the radius."""
    model, x = FunctionLayer(lambda x: 1 - x.relu().sum(1, keepdim=True)), torch.stack([torch.zeros(4), torch.ones(4)])
    scale = st.prove(model, x, [1, 0], st.L2(0.5), radii=True).scale
    assert 0.95 < scale[0] <= 1


def test_cancellable_window_is_not_proved():
    """Its z-score is then arbitrary, however small the budget is relative to the z-scored values."""
    x = 1e-3 * torch.tensor([[[1.0, -1, 1, -1]]])
    model = nn.Sequential(WindowNorm(), FunctionLayer(lambda z: F.linear(z[:, 0], torch.tensor([[9.0, -9, 9, -9]]))))
    assert st.prove(model, x, [1], st.Linf(2e-4)).proved.all()
    assert not st.prove(model, x, [1], st.Linf(2e-3)).proved.any()
