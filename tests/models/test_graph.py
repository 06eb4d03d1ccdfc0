"""An optimised graph has the values and the input gradient of its model, at batch sizes that it was not traced at."""

import random

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings, strategies
from torch import nn
from torch.nn import functional as F

from shaketable.models.acceleration import layers
from shaketable.models.acceleration.accelerator import CompiledFunction, compile_function
from shaketable.models.acceleration.graph import TraceError
from shaketable.models.features import Welch


def compute_value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y.sin().sum(), x)[0]


def create_input(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def compile_and_compare(function, *shape, batch_sizes=(1, 19)):
    compiled = CompiledFunction(function, create_input(8, *shape).requires_grad_())
    for batch_size in batch_sizes:
        x = 1.5 * create_input(batch_size, *shape).flip(-1)
        torch.testing.assert_close(
            compute_value_and_gradient(compiled.run_graph, x), compute_value_and_gradient(function, x)
        )
        with torch.no_grad():
            torch.testing.assert_close(compiled.run_graph(x), function(x))
    return compiled


def list_functions(compiled):
    """Return the names of the calls between the input and the list of outputs."""
    functions = [node.function for node in compiled.graph.nodes[1:-1]]
    return [getattr(function, "__name__", type(function).__name__) for function in functions]


def prepare_model(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (layer.running_mean, layer.running_var, *layer.parameters()):
                nn.init.uniform_(values, 0.5, 2)
    return model.double().eval()


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@settings(max_examples=100)
@given(
    strategies.sampled_from([1, 2, 3, 8, 9]),
    strategies.integers(1, 17),
    strategies.integers(1, 9),
    strategies.integers(0, 9),
    strategies.sampled_from([1, 1, 1, 2]),
    strategies.integers(1, 4),
    strategies.integers(150, 170),
)
def test_signal_layers_match_torch(channels, kernel, stride, padding, dilation, pool, length):
    convolution = nn.Conv1d(channels, 6, kernel, stride, padding, dilation)
    model = nn.Sequential(convolution, nn.BatchNorm1d(6), nn.GELU(), nn.MaxPool1d(pool), nn.AvgPool1d(2))
    compile_and_compare(prepare_model(model), channels, length, batch_sizes=[3])


@settings(max_examples=100)
@given(
    strategies.sampled_from([1, 8]),
    *[strategies.tuples(*[strategies.integers(low, high)] * 2) for low, high in ((1, 5), (1, 3), (0, 4), (1, 20))],
)
def test_image_convolution_matches_torch(channels, kernel, stride, padding, size):
    assume(all(length + 2 * pad >= taps for length, pad, taps in zip(size, padding, kernel, strict=True)))
    compile_and_compare(nn.Conv2d(channels, 3, kernel, stride, padding).double(), channels, *size, batch_sizes=[3])


def test_sequential_network_becomes_one_chain():
    model = nn.Sequential(
        *(nn.Conv1d(1, 8, 5, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2), nn.Dropout()),
        *(nn.Conv1d(8, 8, 3, padding="same", groups=4), nn.ReLU(inplace=True), nn.BatchNorm1d(8), nn.SiLU()),
        *(nn.AdaptiveAvgPool1d(4), nn.Flatten(), nn.Linear(32, 9), nn.BatchNorm1d(9, affine=False), nn.LeakyReLU()),
    )
    assert list_functions(compile_and_compare(prepare_model(model), 1, 132)) == ["Chain"]


def test_residual_blocks_become_one_chain():
    net = prepare_model(nn.ModuleList(nn.Conv1d(8, 8, 3, padding=1) for _ in range(4)))

    def run_blocks(x):
        x = F.gelu(x + net[0](x).relu())
        y = net[2](F.silu(net[1](x)))
        y += net[3](x)
        return F.relu(y, inplace=True)

    assert list_functions(compile_and_compare(run_blocks, 8, 20)) == ["Chain"]


def test_image_pooling_matches_torch():
    model = nn.Sequential(
        *(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d((2, 4)), nn.AvgPool2d((1, 2))),
        nn.AdaptiveAvgPool2d(1),
    )
    assert list_functions(compile_and_compare(prepare_model(model), 2, 13, 19)) == ["Chain"]


def test_onednn_linear_matches_torch(monkeypatch):
    monkeypatch.setattr(layers, "VECTOR_WIDTH", 16)
    linear, x = nn.Linear(512, 128), create_input(5, 512).float()
    chain = layers.Chain([layers.build_linear(linear.weight.detach(), linear.bias.detach())])
    torch.testing.assert_close(compute_value_and_gradient(chain, x), compute_value_and_gradient(linear, x))


@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 32},
        {"n_fft": 31, "hop_length": 7, "center": False},
        {"n_fft": 32, "hop_length": 40, "win_length": 21, "normalized": True},
        {"n_fft": 32, "hop_length": 12, "pad_mode": "constant"},
    ],
    ids=str,
)
def test_spectrogram_matches_torch(options):
    window = torch.hann_window(options.get("win_length", options["n_fft"]), dtype=torch.float64)
    compile_and_compare(lambda x: torch.stft(x, window=window, return_complex=True, **options).abs().log1p(), 150)


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
@pytest.mark.parametrize("length", [32, 33])
def test_spectrum_matches_torch(norm, length):
    compiled = compile_and_compare(lambda x: torch.fft.rfft(x, norm=norm).abs(), 2, length)
    assert list_functions(compiled) == ["Chain"]


def test_welch_is_traced_with_its_own_backward_function():
    compile_and_compare(Welch(16, log=True).double(), 2, 70)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}, {"bias": False, "batch_first": True}], ids=str
)
def test_recurrent_layer_matches_torch(kind, options):
    layer = kind(3, 32, **options).double()

    def run_layer(x):
        output, state = layer(x if layer.batch_first else x.transpose(0, 1))
        parts = [output if layer.batch_first else output.transpose(0, 1)]
        parts += [part.transpose(0, 1) for part in (state if kind is nn.LSTM else [state])]
        return torch.cat([part.flatten(1) for part in parts], 1)

    assert "RecurrentStack" in list_functions(compile_and_compare(run_layer, 5, 3))


def add_to_output(net, y):
    z = net.pool(net.norm(y).relu())
    z += 1
    return z


def write_to_slice(net, y):
    result = torch.zeros(y.shape[0], 4, 20, dtype=y.dtype)
    result[:, :, 2:] = y
    return result.view(len(y) * 2, -1).cumsum(1).view(y.size(0), -1)


def modify_alias(net, y):
    alias = y.flatten(1)
    F.relu(y, inplace=True)
    return alias * 2


def block_gradient(net, y):
    with torch.no_grad():
        scale = y.square()
    return y * scale


@pytest.mark.parametrize(
    "apply_rest",
    [
        lambda net, y: net.norm(y).relu() + y,
        lambda net, y: (z := net.norm(y)).relu() * z,
        lambda net, y: net.norm(y.add_(1)),
        lambda net, y: torch.cat([net.pool(z := y.relu()), z], 2),
        lambda net, y: net.conv(net.norm(y)) / y.shape[2],
        lambda net, y: torch.conv1d(y, 2 * net.conv.weight.tanh()).max(2).values,
        lambda net, y: y.chunk(2, 1)[1] if y.isfinite().all() else 0,
        add_to_output,
        write_to_slice,
        block_gradient,
    ],
)
def test_graph_preserves_shared_and_modified_tensors(apply_rest):
    net = nn.ModuleDict({"conv": nn.Conv1d(4, 4, 3), "norm": nn.BatchNorm1d(4), "pool": nn.MaxPool1d(2)})
    prepare_model(net)
    compile_and_compare(lambda x: apply_rest(net, net.conv(x)), 4, 20)


def fill_chunks(x):
    result = torch.zeros_like(x)
    for start in range(0, len(x), 16):
        result[start : start + 16] = x[start : start + 16].tanh()
    return result


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.tanh() if x.std() > 3 else x.relu(),
        lambda x: torch.cat([chunk.tanh() for chunk in x.split(16)]),
        fill_chunks,
    ],
)
def test_call_that_deviates_from_trace_runs_function(function):
    compiled, x = compile_function(function, create_input(8, 6).requires_grad_()), 10 * create_input(20, 6)
    with pytest.raises(TraceError):
        compiled.run_graph(x)
    torch.testing.assert_close(compute_value_and_gradient(compiled, x), compute_value_and_gradient(function, x))


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.from_numpy(np.greater(x.detach().numpy(), 100)),
        lambda x: x + (max(x.flatten().tolist()) > 100),
        lambda x: x + len(x[x > 100]),
        lambda x: x + len(x.gt(100).nonzero()),
        lambda x: x + 1e-6 * ScaledGradient.apply(x),
        lambda x: x / x.abs().max().item() * len(x) ** 0.5,
        lambda x: x + np.random.default_rng().random(),
        lambda x: x.tanh() if random.random() < 0.5 else x.sin(),
        lambda x: x.tanh() if random.random() < 0.999 else x.sin(),
    ],
)
def test_function_with_hidden_dependence_is_not_compiled(function):
    assert compile_function(function, create_input(8, 6).requires_grad_()) is None


def test_graph_that_loses_an_alias_is_rejected():
    convolution = nn.Conv1d(8, 8, 3).double()
    assert compile_function(lambda x: modify_alias(None, convolution(x)), create_input(8, 8, 9)) is None


def test_random_calls_stay_random():
    compiled = compile_function(lambda x: x + torch.randn(6), (x := create_input(8, 6)).requires_grad_())
    assert compiled.is_random
    assert not compiled.run_graph(x).equal(compiled.run_graph(x))
