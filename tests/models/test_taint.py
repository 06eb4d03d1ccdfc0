"""The taint tracer reproduces the gradients of ordinary layers, and finds no gate or opaque operator in them."""

import pytest
import torch
from torch import nn

from shaketable.core.reading import Reading
from shaketable.models.features import Welch, WindowNorm
from shaketable.models.gradients.taint import TaintTracer


def update_views_in_place(x):
    y = torch.zeros(len(x), 2, 64)
    y[:, :1] = x
    y[:, 1, ::2] += x[:, 0, :32].square()
    return y.mul_(2).transpose(1, 2)


def apply_recurrent(layer):
    return lambda x: layer(x.view(-1, 8, 8))[0]


def apply_to_frames(layer):
    return lambda x: layer.eval()(x.view(-1, 8, 8))


LAYERS = {
    "convolution": lambda: nn.Sequential(
        WindowNorm(), nn.Conv1d(1, 8, 5), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.MaxPool1d(2), nn.Dropout()
    ).eval(),
    "normalization": lambda: nn.Sequential(nn.InstanceNorm1d(1), nn.GroupNorm(1, 1), nn.RMSNorm(64), nn.PReLU()),
    "pooling": lambda: nn.Sequential(nn.AvgPool1d(2), nn.AdaptiveMaxPool1d(8), nn.Upsample(scale_factor=2.0)),
    "lstm": lambda: apply_recurrent(nn.LSTM(8, 8, batch_first=True, bidirectional=True)),
    "gru": lambda: apply_recurrent(nn.GRU(8, 8, batch_first=True)),
    "attention": lambda: apply_to_frames(nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)),
    "welch": lambda: Welch(32, log=True),
    "stft": lambda: lambda x: torch.stft(x[:, 0], 16, window=torch.hann_window(16), return_complex=True).abs().log1p(),
    "envelope": lambda: lambda x: torch.fft.ifft(torch.fft.fft(x) * (torch.arange(64) < 32)).abs(),
    "power": lambda: lambda x: ((spectrum := torch.fft.rfft(x)) * spectrum.conj()).real + spectrum.imag,
    "statistics": lambda: lambda x: x.std(2) + x.max(2).values + x.median(2).values + x.quantile(0.9, 2),
    "in place": lambda: update_views_in_place,
}


def compute_gradient(model, x):
    scores = model(x := x.clone().requires_grad_()).scores
    return torch.autograd.grad((scores * torch.arange(scores.shape[1]).sin()).sum(), x)[0]


@pytest.mark.parametrize("name", LAYERS)
def test_ordinary_layer_has_exact_gradient_and_no_gate(name):
    torch.manual_seed(0)
    layer, x, tracer = LAYERS[name](), torch.randn(6, 1, 64), TaintTracer()

    def call_model(x):
        return Reading(layer(x).flatten(1))

    torch.testing.assert_close(
        compute_gradient(tracer.wrap_model(call_model), x), compute_gradient(call_model, x), atol=1e-3, rtol=1e-3
    )
    assert not tracer.opaque_operators
    assert not [site for site, gate in tracer.gates.items() if gate.is_active]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_gradient_passes_through_disabled_autograd(context):
    layer, x = nn.Linear(8, 3), torch.randn(4, 8)
    hidden = TaintTracer().wrap_model(context()(lambda x: Reading(layer(x.detach()))))
    torch.testing.assert_close(compute_gradient(hidden, x), compute_gradient(lambda x: Reading(layer(x)), x))


def test_operator_off_every_path_is_not_reported():
    def call_model(x):
        x.detach().histc()
        return Reading(x)

    tracer = TaintTracer()
    tracer.wrap_model(call_model)(torch.ones(2, 3))
    assert not tracer.opaque_operators


@pytest.mark.parametrize("is_gate", [False, True])
def test_softmax_is_gate_only_if_read_without_logarithm(is_gate):
    def call_model(x):
        probabilities = torch.cat([x.softmax(1)])
        logits = probabilities.clamp(min=1e-37).log()
        return Reading(logits + probabilities[:, 2:] if is_gate else logits)

    tracer = TaintTracer()
    tracer.wrap_model(call_model)(torch.tensor([[20.0, 0, -5], [0, 20, -5]], requires_grad=True))
    assert [site.operator for site, gate in tracer.gates.items() if gate.is_active] == ["softmax"] * is_gate
