"""Graphs that onnxruntime's quantisers and optimisers write, and weights in dtypes that NumPy lacks."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torch.nn import functional as F

import shaketable as st
from shaketable.attacks.white_box.search import WhiteBoxSearch
from shaketable.core.reading import Reading
from shaketable.models.gradients.taint import TaintTracer
from shaketable.models.onnx.model import OnnxModel
from shaketable.models.onnx.outputs import Outputs

X = torch.randn(16, 2, 32, generator=torch.Generator().manual_seed(0))


class BranchedNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.head = nn.Conv1d(2, 8, 5, 2), nn.Conv1d(8, 8, 3, padding=1), nn.Linear(16, 3)

    def forward(self, x):
        x = F.avg_pool1d(self.stem(x).relu(), 2)
        x = torch.cat([F.leaky_relu(x - 0.2, 0.1), x + x * self.gate(x).sigmoid()], 1)
        return self.head(F.adaptive_avg_pool1d(x, 1).flatten(1))


class SequenceNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.hidden, self.norm = nn.LSTM(16, 8, bidirectional=True), nn.Linear(16, 16), nn.LayerNorm(16)
        self.head = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3), nn.Softmax(1))

    def forward(self, x):
        x = self.lstm(x.reshape(-1, 4, 16).transpose(0, 1))[0].transpose(0, 1)
        x = self.norm(x + F.gelu(self.hidden(x)))
        return self.head((x @ x.transpose(1, 2) / 4).flatten(1))


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def convert_graph(source, target, form):
    if form == "optimized":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(target)
        onnxruntime.InferenceSession(source, options)
    elif form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
    else:
        dtypes = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
        quantization.quantize_static(source, target, CalibrationReader(), quantization.QuantFormat.QOperator, **dtypes)


def load_converted(directory, network_class, *forms):
    path = directory / "float.onnx"
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        network = network_class().eval()
        torch.onnx.export(network, (X[:1],), path, input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)
        for form in forms:
            convert_graph(path, path := directory / f"{form}.onnx", form)
    return network, OnnxModel(path, X)


@pytest.mark.parametrize(
    ("network_class", "forms", "operators"),
    [
        (BranchedNetwork, ["static"], "QLinearConv QGemm QLinearAdd QLinearMul QLinearSigmoid QLinearConcat"),
        (BranchedNetwork, ["dynamic"], "ConvInteger MatMulInteger DynamicQuantizeLinear"),
        (BranchedNetwork, ["optimized"], "FusedConv"),
        (SequenceNetwork, ["static"], "QLinearMatMul QLinearSoftmax"),
        (SequenceNetwork, ["dynamic", "optimized"], "DynamicQuantizeLSTM DynamicQuantizeMatMul"),
        (SequenceNetwork, ["optimized"], "FusedGemm FusedMatMul"),
    ],
)
def test_converted_graph_is_translated_at_any_batch_size(tmp_path, network_class, forms, operators):
    _, model = load_converted(tmp_path, network_class, *forms)
    assert model.no_gradient_reason is None
    assert {step.operator.split(".")[-1] for step in model.score_graph.graph.steps} >= set(operators.split())
    assert model.score_graph.layout.batch_size is None
    tolerance = 2e-2 if "LSTM" in operators else 1e-3  # the translation does not quantise an LSTM's state
    assert (model.score_graph(X) - model(X)).abs().mean() < tolerance


def test_dynamic_quantization_is_independent_of_batch(tmp_path):
    _, model = load_converted(tmp_path, BranchedNetwork, "dynamic")
    batch = torch.cat([X[:1], 1000 * X[1:]])
    assert torch.equal(model(batch)[:1], model(X[:1]))
    torch.testing.assert_close(model.score_graph(batch)[:1], model(X[:1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("form", ["static", "dynamic"])
def test_integer_graph_is_no_more_robust_than_float_network(tmp_path, form):
    network, model = load_converted(tmp_path, lambda: nn.Sequential(nn.Conv1d(2, 3, 32), nn.Flatten()), form)
    expected, actual = (st.evaluate(item, X, network(X).argmax(1), st.Linf(0.05)) for item in (network, model))
    assert 0 < actual.robust.sum() <= expected.robust.sum() + 1 < len(X)
    assert not actual.diagnostics


RANDOM = np.random.default_rng(0)
NBITS = "y = com.microsoft.MatMulNBits <K = 32, N = 3, bits = 4, block_size = 16>"
PACKED = {"w": RANDOM.integers(0, 256, (3, 2, 8), np.uint8), "s": RANDOM.random(6, np.float32)}
CASES = [
    ("f = Cast <to = 1> (w) y = MatMul (x, f)", {"w": RANDOM.normal(size=(32, 3)).astype(ml_dtypes.bfloat16)}),
    (
        "f = DequantizeLinear <axis = 0, block_size = 16> (w, s) y = MatMul (x, f)",
        {"w": RANDOM.integers(-8, 8, (32, 3)).astype(ml_dtypes.int4), "s": (2, 3)},
    ),
    (f"{NBITS} (x, w, s)", PACKED),
    (f"{NBITS} (x, w, s, z)", PACKED | {"z": np.uint8([0x17, 0x8F, 0x30])}),
    ("s = Sin (x) y = com.microsoft.SkipLayerNormalization (x, s, a, b, c)", dict.fromkeys("abc", (32,))),
    ("y = com.microsoft.Attention <num_heads = 2, unidirectional = 1> (x, w, b)", {"w": (32, 24), "b": (24,)}),
    ("s = Sin (x) y = com.microsoft.MultiHeadAttention <num_heads = 4> (x, s, s, b)", {"b": (96,)}),
    (
        "f = com.microsoft.FastGelu (x, b) g = com.microsoft.BiasGelu (f, b) y = com.microsoft.QuickGelu (g)",
        {"b": (32,)},
    ),
]


@pytest.mark.parametrize(("body", "weights"), CASES, ids=[body for body, _ in CASES])
def test_narrow_weights_and_transformer_operators_match_onnxruntime(tmp_path, body, weights):
    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> g (float[n, 2, 32] x) => (float[] y)'
    graph = onnx.parser.parse_model(f"{header} {{ {body} }}")
    for name, value in weights.items():
        values = np.random.default_rng(ord(name)).random(value, np.float32) - 0.5 if isinstance(value, tuple) else value
        graph.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(graph, tmp_path / "m.onnx")
    model = OnnxModel(tmp_path / "m.onnx", X)
    assert model.no_gradient_reason is None
    assert (model.score_graph(X) - model(X).flatten(1)).abs().max() < 0.02 * model(X).abs().max()


@pytest.mark.parametrize(("error", "example_step", "is_accepted"), [(0.15, 8, True), (0.15, 1, False), (0.5, 8, False)])
def test_quantized_translation_may_differ_moderately_on_few_examples(
    tmp_path, monkeypatch, error, example_step, is_accepted
):
    """The runtime's scores are offset by ``error`` times their range, as a saturating kernel would do."""
    make_node, make_info = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    nodes = [make_node("QuantizeLinear", ["x", "scale"], ["q"]), make_node("DequantizeLinear", ["q", "scale"], ["y"])]
    inputs, outputs = ([make_info(name, onnx.TensorProto.FLOAT, ["n", 3])] for name in "xy")
    graph = onnx.helper.make_graph(
        nodes, "g", inputs, outputs, [onnx.numpy_helper.from_array(np.float32(0.01), "scale")]
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, tmp_path / "m.onnx")
    read_output = Outputs.read_output

    def read_with_error(self, x):
        scores = read_output(self, x).clone()
        scores[::example_step, 0] += error * 2.55
        return scores

    monkeypatch.setattr(Outputs, "read_output", read_with_error)
    assert (OnnxModel(tmp_path / "m.onnx", 3 * X[:, 0, :3]).no_gradient_reason is None) == is_accepted


def test_gate_behind_quantizer_is_traced(tmp_path):
    header = '<ir_version: 10, opset_import: ["": 21]> g (float[n, 3] x) => (float[n, 3] y)'
    body = "q = QuantizeLinear (x, s) d = DequantizeLinear (q, s) c = Greater (d, t) y = Where (c, t, d)"
    graph = onnx.parser.parse_model(f"{header} <float s = {{0.01}}, float t = {{2.0}}> {{ {body} }}")
    onnx.save(graph, tmp_path / "m.onnx")
    x, tracer = X[:, 0, :3].abs(), TaintTracer()
    model = OnnxModel(tmp_path / "m.onnx", x)
    tracer.wrap_model(lambda signal: Reading(model(signal)))(x)
    assert [site.operator for site in tracer.gates] == ["gt"]


def test_quantized_softmax_is_searched_once(tmp_path, monkeypatch):
    """The logits are large, so most quantised probabilities are 0."""

    def build_network():
        (convolution := nn.Conv1d(2, 3, 32)).weight.data *= 20
        return nn.Sequential(convolution, nn.Flatten(), nn.Softmax(1))

    network, model = load_converted(tmp_path, build_network, "static")
    search_variant, calls = WhiteBoxSearch._search_variant, []
    monkeypatch.setattr(WhiteBoxSearch, "_search_variant", lambda *args: calls.append(args) or search_variant(*args))
    outcome = st.evaluate(model, X, network(X).argmax(1), st.Linf(0.05))
    assert (len(calls), outcome.diagnostics) == (1, {})
    assert 0 < outcome.robust.sum() <= st.evaluate(network, X, network(X).argmax(1), st.Linf(0.05)).robust.sum() + 1
