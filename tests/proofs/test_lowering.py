"""Tracing and lowering: the network equals the computation that the model executes, or there is no proof."""

import random

import numpy as np
import pytest
import torch
from linear import FunctionLayer, make_linear_problem
from torch import nn
from torch.nn import functional as F

import shaketable as st
from shaketable.core.reading import Reading
from shaketable.models.adapter import Adapter
from shaketable.models.features import Welch, WindowNorm
from shaketable.models.reference import Convolutional
from shaketable.proofs.network import lower_model
from shaketable.proofs.traced_model import TracedModel

X = torch.randn(6, 2, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _seed_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def make_classifier(*layers):
    body = nn.Sequential(
        *(layer if isinstance(layer, nn.Module) else FunctionLayer(layer) for layer in layers), nn.Flatten()
    )
    for norm in (layer for layer in body.modules() if isinstance(layer, nn.BatchNorm1d)):
        norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.weight.data.normal_()
    features = body.eval()(X.clone())
    head = nn.Linear(features.shape[1], 3)
    head.bias.data -= head(features).detach().mean(0)  # a model that predicts only one class gets no proof
    return body.append(head).eval()


def subtract_mean(x):
    return x - x.mean(-1, keepdim=True)


def make_conv_block():
    return nn.Conv1d(2, 4, 4, 2, 1), nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.ReLU(), nn.AdaptiveAvgPool1d(1)


SUPPORTED = {
    "convolution": lambda: [nn.Conv1d(2, 4, 3, stride=2, padding=3, dilation=2, groups=2), nn.ReLU(inplace=True)],
    "padding": lambda: [nn.Conv1d(2, 2, 5, padding="same", padding_mode="reflect"), nn.ConstantPad1d((1, 2), 0.7)],
    "image": lambda: [nn.Unflatten(2, (4, 4)), nn.Conv2d(2, 3, (2, 3), (1, 2), 1), nn.MaxPool2d(2, ceil_mode=True)],
    "pools": lambda: [nn.MaxPool1d(3, 2, 1, 2), nn.AvgPool1d(3, 2, 1, ceil_mode=True), nn.AdaptiveMaxPool1d(3)],
    "adaptive": lambda: [nn.AdaptiveAvgPool1d(5), nn.Dropout(), nn.BatchNorm1d(2), nn.ReLU6()],
    "reference": lambda: [WindowNorm(), Convolutional(*make_conv_block())],
    "indexing": lambda: [lambda x: torch.cat([x.flip(2)[..., ::2], 1 - x[:, [1, 0], 3:]], 2).transpose(1, 2)],
    "reductions": lambda: [lambda x: torch.stack([x.chunk(2, 2)[1].amax(2), x.sum(2), x.max(2).values], 1)],
    "in place": lambda: [lambda x: x.sub_(0.3).mul_(2).tanh_().add_(x, alpha=2)],
    "branches": lambda: [lambda x: torch.maximum(x.abs(), x[:, :1].sigmoid()) - x.clamp(-0.5, 0.2) / 3],
    "centring": lambda: [subtract_mean],
    "std": lambda: [lambda x: subtract_mean(x) / (x.std(2, keepdim=True) + 1e-2)],
    "variance": lambda: [lambda x: torch.rsqrt(x.var(-1, correction=0)[..., None] + 0.1) * subtract_mean(x)],
    "squares": lambda: [subtract_mean, lambda x: x / x.pow(2).mean(-1, keepdim=True).sqrt().clamp(min=0.9)],
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_network_matches_model_far_from_traced_input(name):
    model = make_classifier(*SUPPORTED[name]())
    network, distant_x = (
        lower_model(TracedModel(Adapter(model, X), X)),
        3 * torch.randn(20, 2, 16) * torch.rand(20, 1, 1) + 1,
    )
    assert network.compute_preactivations(distant_x)[-1] == pytest.approx(model(distant_x.clone()).detach(), abs=1e-4)
    assert st.prove(model, X, model(X.clone()).argmax(1), st.Linf(1e-6)).proved.all()


def modify_through_view(x):
    x = x.clone()
    x[:, 0].mul_(-1)
    return x


def write_into_buffer(x):
    buffer = torch.zeros(x.shape)
    buffer[:] = x
    return buffer


def branch_inside_try(x):
    try:
        return -x if x.max() > 50 else x
    except Exception:
        return x


class StatefulOffset(nn.Module):
    call_count = 0

    def forward(self, x):
        self.call_count += 1
        return x + 0.05 * self.call_count


UNSUPPORTED = {
    "branch": (lambda x: -x if x.max() > 50 else x, "control flow"),
    "caught": (branch_inside_try, "control flow"),
    "numpy": (lambda x: -x if x.detach().numpy().max() > 50 else x, "outside torch"),
    "list": (lambda x: -x if max(x.data.flatten().tolist()) > 50 else x, "outside torch"),
    "copy": (lambda x: x + (torch.Tensor([x.max()]) - 50).relu(), "outside torch"),
    "count": (lambda x: x + len(x[x > 50]), "control flow"),
    "where": (lambda x: x.where(x < 50, -x), "uses lt"),
    "noise": (lambda x: x + 1e-9 * torch.randn_like(x), "random"),
    "rare branch": (lambda x: -x if random.random() < 1e-9 else x, "random"),
    "private generator": (lambda x: x + 1e-9 * torch.randn(1, generator=torch.Generator()), "random"),
    "view": (modify_through_view, "another view"),
    "buffer": (write_into_buffer, "another tensor"),
    "batch": (lambda x: x + (x.mean(0) - 50).relu(), "batch"),
    "neighbour": (lambda x: x + x.roll(1, 0), "differ"),
    "state": (StatefulOffset(), "random"),
    "half": (lambda x: x.half().float(), "float16"),
    "integers": (lambda x: (1e6 * x).long() / 1e6, "int64"),
    "square": (lambda x: x * x, "not linear"),
    "shrink": (nn.Hardshrink(), "the layer 0 (Hardshrink) uses hardshrink"),
    "spectrum": (Welch(8), "(Welch)"),
    "statistics": (nn.InstanceNorm1d(2), "(InstanceNorm1d)"),
    "other axis": (lambda x: subtract_mean(x) / x.std(1, keepdim=True), "uses std"),
    "both": (lambda x: WindowNorm()(x) + x, "with and without"),
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_model_has_no_proof_and_a_reason(name):
    layer, expected_text = UNSUPPORTED[name]
    model = make_classifier(layer)
    proof = st.prove(model, X, model(X).argmax(1), st.Linf(1e-6))
    assert (proof.method, proof.share, proof.proved.any()) == (None, None, False)
    assert proof.reason.startswith("no proof available: ")
    assert expected_text in proof.reason


def compute_spike(x, threshold):
    """Return zero up to ``threshold`` in the first input value, and a steep ramp above it."""
    return 1e4 * F.relu(x.flatten(1)[:, :1] - threshold)


@pytest.mark.parametrize("mechanism", ["hook", "subclass", "export", "compile"])
def test_bounds_cover_executed_code_not_layer_type(mechanism):
    class SpikedLinear(nn.Linear):
        def forward(self, x):
            return super().forward(x) - compute_spike(x, 0.1)

    x, layer = torch.zeros(2, 4), (nn.Linear if mechanism == "hook" else SpikedLinear)(4, 1)
    layer.weight.data.zero_(), layer.bias.data.fill_(5)
    if mechanism == "hook":
        layer.register_forward_hook(lambda _, inputs, output: output - compute_spike(inputs[0], 0.1))
    model = layer
    if mechanism == "export":
        model = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()
    if mechanism == "compile":
        model = torch.compile(layer, backend="aot_eager")
    assert st.prove(model, x, [1, 1], st.Linf(0.09)).proved.all()
    assert not st.prove(model, x, [1, 1], st.Linf(0.11)).proved.any()


def test_detector_function_and_huge_window_have_no_proof():
    problem = make_linear_problem(count=4)
    with_detector = FunctionLayer(lambda x: Reading(problem.model(x), x.sum((1, 2)) - 1e3))
    assert "detector" in st.prove(with_detector, problem.x, problem.y, st.L2(1e-3)).reason
    assert st.prove(lambda x: np.tanh(x[:, 0, :2]), problem.x, problem.y, st.L2(1e-3)).method is None
    assert (
        "too large" in st.prove(FunctionLayer(lambda x: x.mean(2)), torch.ones(2, 16, 65_536), [0, 0], st.L2(1)).reason
    )


@pytest.mark.filterwarnings("ignore")
def test_onnx_file_has_same_radii_as_torch_model(tmp_path):
    pytest.importorskip("onnxruntime")
    model = make_classifier(WindowNorm(), *make_conv_block()).append(nn.Softmax(1))
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "examples"}}}
    torch.onnx.export(model, (X,), tmp_path / "model.onnx", dynamo=False, **axes)
    y = model(X).argmax(1)
    expected, actual = (st.prove(source, X, y, st.SNR(20), radii=True) for source in (model, tmp_path / "model.onnx"))
    assert expected.scale.min() > 0
    assert actual.scale == pytest.approx(expected.scale, rel=0.05), actual.reason
