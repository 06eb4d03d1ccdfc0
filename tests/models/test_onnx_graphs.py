"""Graphs from other sources than torch: textual, quantised, and from scikit-learn. onnxruntime is the reference."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from skl2onnx import to_onnx
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import shaketable as st
from shaketable.errors import InputError
from shaketable.models.onnx.model import OnnxModel

X = torch.randn(20, 2, 12, generator=torch.Generator().manual_seed(0))
FEATURES = X.flatten(1)[:, :4]
CLASS_NAMES = np.array(["outer", "ball", "normal", "inner"])[np.arange(20) % 4]


@pytest.fixture
def write_graph(tmp_path):
    """Writes a graph from ``x`` to ``y``. A weight is a list of integers, an array, or the shape of random values."""

    def write_model(body, opset=18, signature="(float[n, 2, 12] x) => (float[] y)", external=False, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {signature} {{ {body} }}')
        random = np.random.default_rng(0)
        for name, value in weights.items():
            values = random.normal(0, 0.5, value).astype(np.float32) if isinstance(value, tuple) else np.array(value)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, location="weights", size_threshold=0)
        return tmp_path / "m.onnx"

    return write_model


@pytest.fixture
def convert_estimator(tmp_path):
    def fit_and_convert(estimator, y=CLASS_NAMES, target_opset=None, **options):
        with warnings.catch_warnings(action="ignore"):
            estimator.fit(FEATURES.numpy(), y)
            proto = to_onnx(estimator, FEATURES[:1].numpy(), options=options or None, target_opset=target_opset)
        onnx.save(proto, tmp_path / "m.onnx")
        return OnnxModel(tmp_path / "m.onnx", FEATURES)

    return fit_and_convert


def make_recurrent_case(node, gates, directions=1):
    body = f"t = Transpose <perm = [2, 0, 1]> (x) o, h = {node} (t, w, r, b) y = Transpose <perm = [1, 0, 2]> (h)"
    return body, {"w": (directions, 3 * gates, 2), "r": (directions, 3 * gates, 3), "b": (directions, 6 * gates)}


LAST_AXIS = {"a": [-1]}
CASES = [
    ('y = Conv <auto_pad = "SAME_UPPER", strides = [5]> (x, w)', {"w": (3, 2, 4)}),
    ('y = Conv <auto_pad = "SAME_LOWER"> (x, w, b)', {"w": (3, 2, 4), "b": (3,)}),
    (
        "u = Unsqueeze (x, a) y = Conv <pads = [3, 0, 0, 0], dilations = [2, 1]> (u, w)",
        {"w": (3, 2, 2, 1), **LAST_AXIS},
    ),
    ('y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [2]> (x, w, b)', {"w": (2, 3, 3), "b": (3,)}),
    ("y = ConvTranspose <pads = [0, 2], strides = [3], output_padding = [1]> (x, w)", {"w": (2, 3, 4)}),
    ('y = MaxPool <kernel_shape = [4], auto_pad = "SAME_UPPER"> (x)', {}),
    ("y = MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1> (x)", {}),
    ("y = AveragePool <kernel_shape = [4], pads = [1, 2]> (x)", {}),
    ("y = AveragePool <kernel_shape = [3], pads = [1, 1], count_include_pad = 1> (x)", {}),
    ("f = Flatten (x) y = Gemm <alpha = 2.0, beta = 0.5> (f, w, b)", {"w": (24, 3), "b": (1, 3)}),
    ("y = Softmax (x)", {"opset": 11}),
    ("y = Softmax <axis = 1> (x)", {}),
    ("y = Clip <min = -0.5, max = 0.2> (x)", {"opset": 9}),
    ('y = Clip (x, "", top)', {"top": ()}),
    ("y = Pad <pads = [0, 0, 1, 0, 1, 2], value = 3.0> (x)", {"opset": 9}),
    ('y = Pad <mode = "edge"> (x, p, "", a)', {"p": [2, 1], **LAST_AXIS}),
    ("y = Slice (x, s, e, a, step)", {"s": [-2], "e": [-(2**62)], "step": [-3], **LAST_AXIS}),
    ("y = Gather <axis = -1> (x, i)", {"i": [[0, -1], [3, 3]]}),
    ("p, y = Split <axis = 2, num_outputs = 2> (x)", {}),
    ('y = Resize (x, "", s)', {"s": np.float32([1, 1, 1.5])}),
    ('y = Resize <mode = "linear"> (x, "", s)', {"s": np.float32([1, 1, 0.6])}),
    ("y = ReduceProd <keepdims = 0> (x, a)", LAST_AXIS),
    ("y = ReduceL2 <axes = [1]> (x)", {"opset": 13}),
    ("y, i = TopK (x, k)", {"k": [3]}),
    ("s = Selu (x) h = HardSigmoid (s) c = Celu (h) y = LpNormalization <p = 1> (c)", {}),
    ("n = Neg (x) g = Greater (x, n) y = Where (g, x, n)", {}),
    ("u = Unsqueeze (x, a) f = DFT <axis = 2> (u) y = DFT <axis = 1, inverse = 1> (f)", LAST_AXIS),
    ("u = Unsqueeze (x, a) y = DFT <onesided = 1> (u, size)", {"opset": 20, "size": 16, **LAST_AXIS}),
    ("w = HannWindow (size) y = Mul (x, w)", {"size": 12}),
    ("w = HammingWindow <periodic = 0> (size) y = Mul (x, w)", {"size": 12}),
    ("w = BlackmanWindow (size) y = Mul (x, w)", {"size": 12}),
    ("y = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (x, x, x)", {"opset": 23}),
    make_recurrent_case('GRU <hidden_size = 3, direction = "bidirectional">', 3, 2),
    make_recurrent_case('LSTM <hidden_size = 3, direction = "reverse">', 4),
    make_recurrent_case('RNN <hidden_size = 3, activations = ["Relu"]>', 1),
]


@pytest.mark.parametrize(("body", "weights"), CASES, ids=[body for body, _ in CASES])
def test_operator_matches_onnxruntime(write_graph, body, weights):
    model = OnnxModel(write_graph(body, **weights), X)
    assert model.no_gradient_reason is None
    torch.testing.assert_close(model.score_graph(X), model(X).flatten(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("body", "weights", "reason"),
    [
        ("y = Shrink (x)", {}, "the operator Shrink has no translation"),
        ("n = RandomNormalLike (x) s = Shrink (x) y = Add (s, n)", {}, "operators RandomNormalLike, Shrink have"),
        ("y = AveragePool <kernel_shape = [2], dilations = [2]> (x)", {"opset": 19}, "(it is dilated)"),
        ("m = ReduceMax <keepdims = 0> (x) y = Pad (x, p, m, a)", {"p": [1, 1], **LAST_AXIS}, "depends on the signal"),
        ("s = Sign (x) i = Cast <to = 6> (s) y = Cast <to = 1> (i)", {}, "no gradient reaches the input"),
    ],
)
def test_untranslatable_graph_runs_and_reports_reason(write_graph, body, weights, reason):
    model = OnnxModel(write_graph(body, **weights), X)
    assert reason in model.no_gradient_reason
    assert len(model(X.clone().requires_grad_())) == len(X)


def test_label_graph_returns_class_indices(write_graph):
    body = "f = Flatten (x) i = ArgMax <axis = 1, keepdims = 0> (f) y = Gather (codes, i)"
    model = OnnxModel(
        write_graph(body, signature="(float[n, 2, 12] x) => (int64[n] y)", codes=list(range(124, 100, -1))), X
    )
    assert model(X).equal(X.flatten(1).argmax(1))
    assert model.classes[:2] == ("124", "123")
    assert "labels" in model.no_gradient_reason


def test_unbatched_integer_graph_rounds_input(write_graph):
    body = "c = Cast <to = 1> (x) y = ReduceMax <keepdims = 0> (c, a)"
    model = OnnxModel(write_graph(body, signature="(int8[2, 12] x) => (float[2] y)", **LAST_AXIS), 100 * X)
    assert model.no_gradient_reason is None
    assert model(100 * X).equal((100 * X).round().clamp(-128, 127).amax(-1))


def test_extra_input_missing_weights_and_ambiguous_layout_are_refused(write_graph):
    with pytest.raises(InputError, match=r"2 inputs \(x, speed\)"):
        OnnxModel(write_graph("y = Add (x, speed)", signature="(float[n, 2, 12] x, float[1] speed) => (float[] y)"), X)
    with pytest.raises(InputError, match="several ways"):
        OnnxModel(write_graph("y = Flatten (x)", signature="(float[n, a, b] x) => (float[] y)"), X[:, 0])
    path = write_graph("y = MatMul (x, w)", external=True, w=(12, 1))
    assert OnnxModel(path, X).no_gradient_reason is None
    path.with_name("weights").unlink()
    with pytest.raises(InputError, match="file of weights"):
        OnnxModel(path, X)


def test_quantized_graph_is_attacked_through_rounding(write_graph):
    body = "c = Conv (x, k) r = Relu (c) f = Flatten (r) y = Gemm (f, w)"
    path = write_graph(body, signature="(float[n, 2, 12] x) => (float[n, 3] y)", k=(4, 2, 3), w=(40, 3))
    batches = iter([{"x": X.numpy()}])
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    quantization.quantize_static(path, path.with_name("small.onnx"), reader)
    original, quantized = OnnxModel(path, X), OnnxModel(path.with_name("small.onnx"), X)
    assert quantized.no_gradient_reason is None
    assert quantized(X.clone().requires_grad_()).equal(quantized(X))

    y = quantized(X).argmax(1)
    original_outcome, quantized_outcome = (st.evaluate(model, X, y, st.Linf(0.15)) for model in (original, quantized))
    assert not quantized_outcome.diagnostics
    assert quantized_outcome.robustness <= original_outcome.robustness + 0.05 < 0.9


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("y", [CLASS_NAMES, np.arange(20) % 2 * 7])
@pytest.mark.parametrize("classifier", [LogisticRegression(), MLPClassifier(5, max_iter=20, random_state=0)])
def test_differentiable_estimator_has_gradients_and_class_names(convert_estimator, classifier, y, zipmap):
    pipeline = make_pipeline(StandardScaler(), classifier)
    model = convert_estimator(pipeline, y, zipmap=zipmap)
    assert model.no_gradient_reason is None
    assert model.classes == tuple(map(str, pipeline.classes_))
    np.testing.assert_allclose(model(FEATURES)["scores"], pipeline.predict_proba(FEATURES.numpy()), atol=1e-5)


@pytest.mark.parametrize(
    ("classifier", "y"),
    [
        (RandomForestClassifier(5, random_state=0), CLASS_NAMES),
        (SVC(), CLASS_NAMES),
        (SVC(), np.arange(20) % 2 * 7),
        (KNeighborsClassifier(3), np.arange(20) % 2 * 7 + 1),
        (KNeighborsClassifier(3, p=1), CLASS_NAMES),
    ],
)
def test_voting_estimator_matches_predict_and_is_attacked_with_gradients(convert_estimator, classifier, y):
    pipeline = make_pipeline(StandardScaler(), classifier)
    model = convert_estimator(pipeline, y)
    assert model.no_gradient_reason is None
    x = torch.randn(12, 4, generator=torch.Generator().manual_seed(1))
    predictions = pipeline.predict(x.numpy())
    outcome = st.evaluate(model, x, predictions.astype(str), st.Linf(0.3))
    is_unchanged = pipeline.predict(np.asarray(outcome.adversarial)) == predictions
    assert is_unchanged.tolist() == outcome.robust.tolist()
    noise = 0.3 * torch.randn(20, 12, 4, generator=torch.Generator().manual_seed(2)).sign()
    is_robust_to_noise = (pipeline.predict((x + noise).flatten(0, 1).numpy()).reshape(20, 12) == predictions).all(0)
    assert is_unchanged.sum() <= is_robust_to_noise.sum() < 12


def test_outlier_detector_preserves_score(convert_estimator):
    forest = IsolationForest(n_estimators=3, random_state=0)
    model = convert_estimator(forest, None, target_opset={"": 18, "ai.onnx.ml": 3})
    assert model.no_gradient_reason is None
    signal = FEATURES.clone().requires_grad_()
    assert torch.autograd.grad(model(signal)["scores"].sum(), signal)[0].any(1).all()
    np.testing.assert_allclose(model(FEATURES)["scores"][:, 0], forest.decision_function(FEATURES.numpy()), atol=1e-5)
    assert model(FEATURES)["label"].tolist() == (forest.predict(FEATURES.numpy()) == -1).tolist()
