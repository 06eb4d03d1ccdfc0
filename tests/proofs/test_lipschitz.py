"""The Lipschitz proof: no certified radius contains an adversarial example, and known radii are reached."""

import numpy as np
import pytest
import torch
from linear import FunctionLayer
from scipy.sparse import csr_array
from torch import nn
from torch.nn import functional as F

import shaketable as st
from shaketable.core.goal import Goal
from shaketable.models.adapter import Adapter
from shaketable.models.features import Spectrogram, Standardize, WindowNorm
from shaketable.models.lipschitz.layers import MagnitudeSpectrum, Maxout
from shaketable.models.novelty import Mahalanobis, Novelty
from shaketable.proofs import lipschitz
from shaketable.proofs.lipschitz import bound_spectral_norm, certify_by_lipschitz
from shaketable.proofs.lipschitz_network import MAX_SLOPES
from shaketable.proofs.traced_model import TracedModel
from shaketable.proofs.tracing import UnsupportedModelError
from shaketable.records.terms import GOALS

X = torch.randn(6, 2, 8, generator=torch.Generator().manual_seed(0)) + 0.5


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def sort_channels(x):
    first, second = x.chunk(2, 1)
    return torch.cat([first.maximum(second), first.minimum(second)], 1)


def compute_real_magnitudes(x):
    spectrum = torch.fft.rfft(x, norm="ortho")
    return (spectrum.real**2 + spectrum.imag**2 + 1e-6).sqrt()


BODIES = {
    "bands": lambda: [Standardize(torch.randn(2, 1), torch.tensor([[0.1], [3.0]])), MagnitudeSpectrum(3)],
    "all bins": lambda: [lambda x: torch.fft.rfft(x).abs()],
    "z-score": lambda: [WindowNorm(), MagnitudeSpectrum()],
    "epsilon": lambda: [lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 0.5), nn.GELU()],
    "tapered": lambda: [lambda x: compute_real_magnitudes(x * torch.hann_window(8))],
    "other axis": lambda: [lambda x: torch.fft.rfft(x.mT, n=11, dim=1, norm="forward")[:, 1:].abs()],
    "scattering": lambda: [Spectrogram(4, 1), lambda x: torch.fft.rfft(x, dim=2).abs()],
    "convolution": lambda: [nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.SiLU(), nn.MaxPool1d(3, 1, 1), nn.AvgPool1d(2)],
    "residual": lambda: [Residual(nn.Conv1d(2, 2, 3, padding=1), nn.ELU(2)), nn.LeakyReLU(-3), nn.Sigmoid()],
    "max-min": lambda: [nn.Linear(8, 8), sort_channels],
    "branches": lambda: [lambda x: torch.cat([x.abs(), x.tanh(), x], 1)],
}
THREATS = [
    st.Linf([0.2, 0.02]),
    st.L2(0.3),
    st.SNR(15),
    st.L2(0.3, channels=[1]),
    st.SNR(12, band=(0.5, 2.5), rate=8),
    st.Linf(0.1, band=(2, 5), frequencies=range(8)),
]


def make_model(layers, piece_count=3):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        body = [layer if isinstance(layer, nn.Module) else FunctionLayer(layer) for layer in layers()]
        model = nn.Sequential(*body, nn.Flatten()).eval()
        model.append(Maxout(model(X).shape[1], 3, piece_count))
    return model.eval().requires_grad_(False)


def certify(model, threat, x=X, goal_names=("any",)):
    adapter = Adapter(model, x)
    y, goals = adapter(x).prediction, [Goal(name, adapter.class_count, (0,)) for name in goal_names]
    masks = torch.stack([goal.get_target_mask(y) for goal in goals], 1)
    return certify_by_lipschitz(TracedModel(adapter, x), threat.around(x), masks, 3 * x.flip(2), may_skip=False)


def run_attack(model, ball, goal, y, restart_count=12):
    """Return whether projected gradient descent achieves ``goal`` on each example."""
    indices = torch.arange(len(y)).repeat(restart_count)
    ball, is_successful = ball[indices], torch.zeros(len(indices), dtype=torch.bool)
    delta = ball.start(torch.Generator().manual_seed(0))
    for step_size in (2, 2, 2, 1, 1, 0.5, 0):
        reading = model(signal := ball.apply_perturbation(delta).requires_grad_())
        is_successful |= goal.is_achieved(reading, y[indices])
        margin = goal.margin(reading, y[indices]).nan_to_num(0, 0, 0)
        delta = ball.take_step(delta, -torch.autograd.grad(margin.sum(), signal)[0], step_size)
    return is_successful.view(restart_count, -1).any(0)


@pytest.mark.parametrize(("index", "name"), list(enumerate(BODIES)), ids=list(BODIES))
def test_no_input_within_certified_radius_achieves_goal(index, name):
    model = make_model(BODIES[name])
    adapter = Adapter(model, X)
    y = adapter(X).prediction
    for threat in THREATS if index < 3 else THREATS[index % 3 :: 3]:
        scales = certify(model, threat, goal_names=GOALS)
        for goal, scale in zip((Goal(name, 3, (0,)) for name in GOALS), scales.T, strict=True):
            assert torch.equal(scale > 0, goal.is_applicable(y))
            assert not run_attack(adapter, threat.around(X).scaled(scale.float()), goal, y).any()


@pytest.mark.parametrize("bin_index", [0, 1, 4], ids=["0 Hz", "interior", "Nyquist"])
def test_radius_of_one_fourier_bin_matches_closed_form(bin_index):
    model = FunctionLayer(lambda x: torch.fft.rfft(x).abs()[:, 0, bin_index, None] - 9)
    gain = 2 if bin_index == 1 else 8**0.5
    assert certify(model, st.L2(1))[:, 0] == pytest.approx(model(X).abs()[:, 0] / gain, rel=1e-3)


def test_band_and_closed_channel_are_exact():
    layer = nn.Linear(6, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[50.0, 50, 50, 50, 2, 50]]), torch.tensor([-2000.0])
    model = nn.Sequential(MagnitudeSpectrum(), nn.Flatten(), layer).requires_grad_(False)
    scale = certify(model, st.L2(1, channels=[1], band=(1.5, 2.5), rate=8))
    assert scale[:, 0] == pytest.approx(model(X).abs()[:, 0] / 2, rel=2e-3)


@pytest.mark.parametrize("method", ["lipschitz", "bounds"])
def test_rounding_outside_band_is_covered(method):
    """At an offset of 10,000, float32 rounding leaks a perturbation from bin 1 to bin 3, which decides the class."""
    tone, threat = torch.cos(torch.arange(8) * 3 * torch.pi / 4), st.L2(0.1, band=(0.5, 1.5), rate=8)

    def compute_logit(x):
        centered = x[:, 0] - 1e4
        amplitude = torch.fft.rfft(centered).real[:, 3] if method == "lipschitz" else (centered * tone).sum(1)
        return 1e4 * amplitude[:, None] - 1

    model, x, y = FunctionLayer(compute_logit), torch.full((200, 1, 8), 1e4), torch.zeros(2, dtype=torch.int64)
    ball = threat.around(x)
    assert (model(ball.apply_perturbation(ball.start(torch.Generator().manual_seed(0)))) > 0).any()
    proof = st.prove(model, x[:2], y, threat)
    assert (proof.method, proof.share) == (method, 0)
    assert st.prove(FunctionLayer(lambda x: compute_logit(x) - 100), x[:2], y, threat).share == 1


def test_max_min_activation_has_constant_one():
    model = FunctionLayer(lambda x: sort_channels(x).flatten(1)[:, ::8].sum(1, keepdim=True))
    assert certify(model, st.L2(1))[:, 0] == pytest.approx(model(X).abs()[:, 0] / 2**0.5, rel=2e-3)


def test_attack_succeeds_just_outside_radius_of_spectral_maxout():
    model = make_model(lambda: [MagnitudeSpectrum()], piece_count=1)
    y = model(X).argmax(1)
    ball = st.L2(1).around(X).scaled(1.05 * certify(model, st.L2(1))[:, 0].float())
    assert run_attack(Adapter(model, X), ball, Goal("any", 3), y).sum() >= 4


def test_mahalanobis_radius_uses_smallest_variance():
    healthy = MagnitudeSpectrum()(torch.randn(200, 2, 8, generator=torch.Generator().manual_seed(1))).flatten(1)
    score = Mahalanobis(healthy * torch.arange(1, 7))
    model = nn.Sequential(MagnitudeSpectrum(), nn.Flatten(), Novelty(score, alarm_above=3))
    expected = 2 * model(X).abs()[:, 0] * score.variances.min().sqrt()
    assert certify(model, st.L2(1))[:, 0] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("mechanism", ["weights", "hook", "subclass"])
def test_constant_follows_executed_code(mechanism):
    """Each mechanism makes the logits 100 times as sensitive at the same clean values."""

    class AmplifiedSpectrum(MagnitudeSpectrum):
        lipschitz_constant = 1

        def forward(self, x):
            return amplify(super().forward(x))

    x, model = X[:1], make_model(lambda: [MagnitudeSpectrum()])
    clean_features, original = model[0](x), certify(model, st.L2(1), x)

    def amplify(features):
        return 100 * features - 99 * clean_features

    if mechanism == "weights":
        model[2].linear.bias -= 99 * model[2].linear.weight @ clean_features.flatten()
        model[2].linear.weight *= 100
    elif mechanism == "hook":
        model[0].register_forward_hook(lambda _, inputs, output: amplify(output))
    else:
        model[0] = AmplifiedSpectrum()
    assert certify(model, st.L2(1), x) == pytest.approx(original / 100, rel=0.02)


UNSUPPORTED = {
    "square": lambda x: x**2,
    "root": lambda x: (x.abs() + 1).sqrt(),
    "negative weight": lambda x: (100 * x[:, :1] ** 2 - 1e-9 * x[:, 1:] ** 2 + 1).sqrt(),
    "negative offset": lambda x: (x.square().sum(2) - 1e-9).sqrt(),
    "logarithm": lambda x: torch.fft.rfft(x).abs().log1p(),
    "phase": lambda x: torch.fft.rfft(x).angle(),
    "conjugate": lambda x: torch.fft.rfft(x).conj().imag,
    "complex factor": lambda x: (torch.fft.rfft(x) * 3j).real,
    "L1 norm": lambda x: x.norm(p=1, dim=2),
    "jump": lambda x: F.softplus(x, threshold=1),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_operator_is_refused(name):
    with pytest.raises(UnsupportedModelError):
        certify(make_model(lambda: [UNSUPPORTED[name]]), st.L2(1))


@pytest.mark.parametrize("name", sorted(MAX_SLOPES.keys() - {"clamp", "clamp_min", "clamp_max"}))
def test_max_slope_bounds_difference_quotients(name):
    grid = torch.linspace(-25, 25, 50_001, dtype=torch.float64)
    slope = float((getattr(torch.ops.aten, name)(grid).diff() / grid.diff()).abs().max())
    assert 0.99 * MAX_SLOPES[name] < slope <= MAX_SLOPES[name] * (1 + 1e-9)


@pytest.mark.parametrize("max_eigenvalue_size", [0, 100])
@pytest.mark.parametrize("density", [0.02, 0.1, 1])
def test_spectral_norm_bound_is_above_singular_value(monkeypatch, max_eigenvalue_size, density):
    monkeypatch.setattr(lipschitz, "MAX_EIGENVALUE_SIZE", max_eigenvalue_size)
    generator = np.random.default_rng(0)
    matrix = generator.normal(size=(30, 50)) * (generator.random((30, 50)) < density)
    ratio = bound_spectral_norm(csr_array(matrix)) / np.linalg.norm(matrix, 2)
    assert 1 < ratio < (1 + 1e-6 if max_eigenvalue_size else 2)


@pytest.mark.parametrize("estimate", [None, 1.0], ids=["lanczos", "underestimate"])
def test_large_spectral_norm_bound_is_tight_and_checked(monkeypatch, estimate):
    if estimate:
        monkeypatch.setattr(lipschitz, "eigsh", lambda *_, **__: ([estimate], None))
    matrix = np.random.default_rng(0).normal(size=(lipschitz.MIN_LANCZOS_SIZE, 600))
    assert 1 < bound_spectral_norm(csr_array(matrix)) / np.linalg.norm(matrix, 2) < 1 + 1e-6


def test_misclassified_and_cancellable_windows_are_not_proved():
    model = make_model(BODIES["z-score"])
    y = model(X).argmax(1)
    proof = st.prove(model, X, y, st.SNR(80))
    assert (proof.method, proof.error, proof.share) == ("lipschitz", 0, 1)
    assert not st.prove(model, X, (y + 1) % 3, st.SNR(80)).scale.any()
    model[-1].linear.bias[:3] += 1000
    assert certify(model, st.SNR(0)).max() <= 0.9


def test_hopeless_constant_is_reported_unless_radii_are_requested():
    model = make_model(BODIES["convolution"])
    y = model(X).argmax(1)
    assert "too large for this budget" in st.prove(model, X, y, st.L2(1e4)).reason
    assert (st.prove(model, X, y, st.L2(1e4), radii=True).scale > 0).all()
