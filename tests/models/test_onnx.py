"""Exported torch models, against onnxruntime and against their originals."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shaketable as st
from shaketable.core.reading import Reading
from shaketable.errors import InputError
from shaketable.models.acceleration.accelerator import accelerate_model
from shaketable.models.adapter import Adapter
from shaketable.models.features import WindowNorm
from shaketable.models.onnx.model import OnnxModel
from shaketable.models.onnx.operators import OPERATORS

X = torch.randn(24, 2, 64, generator=torch.Generator().manual_seed(0))


class FunctionalNetwork(nn.Module):
    """A network whose ``forward`` is a function of the signal and these layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def make_cnn():
    return nn.Sequential(
        *(WindowNorm(), nn.Conv1d(2, 6, 8, 2, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(6, 4, 3, padding=2, dilation=2, groups=2, padding_mode="reflect"), nn.PReLU(4), nn.AvgPool1d(2)),
        *(
            FunctionalNetwork(lambda x: x.view(x.size(0), -1)),
            nn.Linear(32, 8),
            nn.BatchNorm1d(8),
            nn.GELU(),
            nn.Linear(8, 3),
        ),
    )


def make_resnet():
    def forward(x, stem, block, gate, head):
        x = stem(x)
        x = x + block(x) * gate(x.amax(-1)).sigmoid()[..., None]
        return head(F.adaptive_avg_pool1d(x, 1).squeeze(-1)).softmax(1)

    block = nn.Sequential(
        *(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv1d(4, 4, 4, 4), nn.Upsample(scale_factor=2, mode="linear")),
        *(nn.ConvTranspose1d(4, 4, 3, 2, 1, 1), nn.InstanceNorm1d(4), nn.Hardswish(), nn.Dropout()),
    )
    return FunctionalNetwork(forward, nn.Conv1d(2, 4, 5), block, nn.Linear(4, 4), nn.Linear(4, 3))


def make_rnn():
    def forward(x, lstm, gru, head):
        return head(gru(lstm(x[..., ::8].transpose(1, 2))[0])[0][:, -1])

    lstm = nn.LSTM(2, 4, batch_first=True, bidirectional=True)
    return FunctionalNetwork(forward, lstm, nn.GRU(8, 5, batch_first=True), nn.Linear(5, 3))


def make_transformer():
    def forward(x, patches, encoder, head):
        return head(encoder(patches(x).transpose(1, 2)).mean(1))

    encoder = nn.TransformerEncoderLayer(12, 2, 16, batch_first=True)
    return FunctionalNetwork(forward, nn.Conv1d(2, 12, 8, 8), encoder, nn.Linear(12, 3))


def make_stft_network():
    def forward(x, image):
        window = torch.hann_window(16)
        parts = torch.stft(x[:, 0], 16, 8, window=window, return_complex=False)
        return image((parts.square().sum(-1) + 0.01).log()[:, None])

    return FunctionalNetwork(
        forward, nn.Sequential(nn.Conv2d(1, 2, 3), nn.ELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(18, 3))
    )


def make_fft_network():
    return FunctionalNetwork(lambda x, head: head(torch.fft.rfft(x).abs().log1p().flatten(1)), nn.Linear(66, 3))


def build_network(build):
    torch.manual_seed(0)
    network = build()
    with warnings.catch_warnings(action="ignore"):
        network(3 * X + 1)  # updates the batch norms' running statistics
    return network.eval()


@pytest.fixture
def export_model(tmp_path):
    def export_network(network, x=X, batch=None, dynamo=False, **options):
        path, sample = tmp_path / "model.onnx", x[: batch or 2]
        if batch is None:
            options |= {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network.eval(), (sample,), path, input_names=["x"], dynamo=dynamo, verbose=False, **options
            )
        return path

    return export_network


def compute_value_and_gradient(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y.sin().sum(), x)[0]


def assert_equivalent(model, network, x=X):
    assert model.no_gradient_reason is None
    expected = compute_value_and_gradient(network, x)
    torch.testing.assert_close(model(x), expected[0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(compute_value_and_gradient(model, x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch", [None, 1, 5])
@pytest.mark.parametrize("build", [make_cnn, make_resnet, make_rnn, make_transformer, make_stft_network])
def test_torchscript_export_matches_scores_and_gradients(export_model, build, batch):
    network = build_network(build)
    model = OnnxModel(export_model(network, batch=batch), X)
    assert_equivalent(model, network)
    assert model.score_graph.layout.batch_size != 1  # gradients are batched, even if onnxruntime's batch size is fixed


@pytest.mark.parametrize(
    ("build", "batch"),
    [(make_cnn, None), (make_resnet, 1), (make_rnn, 1), (make_transformer, 1), (make_fft_network, None)],
)
def test_dynamo_export_with_external_data_matches_scores_and_gradients(export_model, build, batch):
    network = build_network(build)
    model = OnnxModel(export_model(network, batch=batch, dynamo=True, external_data=True), X)
    assert_equivalent(model, network)
    assert model.score_graph.layout.batch_size is None


@pytest.mark.parametrize("opset", [9, 11, 13, 20])
def test_opsets_are_equivalent(export_model, opset):
    network = build_network(lambda: nn.Sequential(make_cnn(), nn.ReLU6(), nn.LogSoftmax(1)))
    assert_equivalent(OnnxModel(export_model(network, opset_version=opset), X), network)


@pytest.mark.parametrize("size", [1, 3])
def test_batch_size_fixed_by_reshape_is_inferred(export_model, size):
    head = nn.Linear(128, 3)
    fixed_batch = FunctionalNetwork(lambda x, head: head(x.reshape(size, 128)), head)
    path = export_model(fixed_batch, batch=size, dynamic_axes={"x": {0: "n"}})
    assert_equivalent(OnnxModel(path, X), nn.Sequential(nn.Flatten(), head), X[:7])


def test_fixed_batch_graph_runs_batch_by_batch(export_model):
    head = nn.Linear(128, 3)
    model = OnnxModel(export_model(FunctionalNetwork(lambda x, head: head(x[0].flatten()), head), batch=1), X)
    assert_equivalent(model, nn.Sequential(nn.Flatten(), head))


@pytest.mark.parametrize(
    ("x_data", "arrange"),
    [
        (X, lambda x: x.transpose(1, 2)),
        (X, lambda x: x.flatten(1)),
        (X, lambda x: x[:, :, None]),
        (X, lambda x: x.double()),
        (X[:, 0], lambda x: x[:, None]),
        (X[:, :1], lambda x: x[:, 0]),
        (X[:, :1], lambda x: x.transpose(1, 2)),
    ],
)
def test_input_layout_follows_declared_shape(export_model, x_data, arrange):
    inner = nn.Sequential(nn.Flatten(), nn.Linear(x_data[0].numel(), 3)).to(arrange(x_data))
    model = OnnxModel(export_model(inner, arrange(x_data)), x_data)
    assert_equivalent(model, FunctionalNetwork(lambda x: inner(arrange(x))), x_data)


def test_shape_error_gives_both_shapes_and_window(export_model):
    path = export_model(build_network(make_cnn))
    with pytest.raises(InputError, match=r"\(examples, 2, 64\).*\(examples, 2, 32\).*window = 64"):
        OnnxModel(path, X[..., :32])
    with pytest.raises(InputError, match="2 channels, not 1"):
        OnnxModel(path, X[:, :1])


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sequential(FunctionalNetwork(lambda x: 300 * x), nn.Softmax(1))])
def test_wrong_operator_is_detected_under_saturated_softmax(export_model, monkeypatch, last):
    network = build_network(lambda: nn.Sequential(make_cnn(), last))
    monkeypatch.setitem(OPERATORS, "Relu", lambda x: F.leaky_relu(x, 0.05))
    model = OnnxModel(export_model(network), X)
    assert "differs from onnxruntime" in model.no_gradient_reason
    torch.testing.assert_close(model(X.clone().requires_grad_()), network(X), atol=1e-3, rtol=0)


def test_operator_wrong_off_data_is_detected(export_model, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", lambda x: x)
    model = OnnxModel(export_model(nn.Sequential(nn.ReLU(), nn.Flatten(), nn.Linear(128, 3))), X.abs())
    assert "differs from onnxruntime" in model.no_gradient_reason


@pytest.mark.parametrize("is_quantized", [False, True])
def test_attack_results_match_torch_model(export_model, is_quantized):
    preprocessing = FunctionalNetwork(lambda x: (8 * x).round() / 8) if is_quantized else nn.Identity()
    network = build_network(lambda: nn.Sequential(preprocessing, make_cnn()))
    with torch.no_grad():
        network[1][-1].bias -= network(X).mean(0)
        y = network(X).argmax(1)
    actual, expected = (
        st.evaluate(model, X, y, st.Linf(0.02)) for model in (OnnxModel(export_model(network, batch=1), X), network)
    )
    assert 0 < expected.robustness < 1
    assert actual.robust.tolist() == expected.robust.tolist()
    assert actual.notes == expected.notes


def test_batch_norms_can_be_folded(export_model):
    model = OnnxModel(export_model(build_network(make_cnn), do_constant_folding=False), X)
    accelerated = accelerate_model(lambda x: Reading(model(x)), model, X, with_gradients=True)
    with torch.profiler.profile() as profile:
        scores = accelerated(X.clone().requires_grad_()).scores
    torch.testing.assert_close(scores, model(X), rtol=1e-4, atol=1e-4)
    assert not [event.key for event in profile.key_averages() if "batch_norm" in event.key]
    assert not any(weight.requires_grad for weight in model.parameters())


def test_model_supports_inference_mode_copy_pickle_and_device(export_model):
    network = build_network(make_rnn)
    path = export_model(network)
    state = torch.get_rng_state()
    with torch.inference_mode():
        model = OnnxModel(path, X[:1].double())
    assert torch.get_rng_state().equal(state)
    assert_equivalent(copy.deepcopy(model), network)
    assert_equivalent(pickle.loads(pickle.dumps(model)), network)
    assert copy.deepcopy(model).to("meta")(X.to("meta").requires_grad_()).is_meta


def test_ambiguous_float_output_must_be_named(export_model):
    network = build_network(
        lambda: FunctionalNetwork(lambda x, head: (x.mean(1), head(x.flatten(1))), nn.Linear(128, 3))
    )
    assert OnnxModel(export_model(network, output_names=["embedding", "logits"]), X)(X).shape == (24, 3)
    path = export_model(network, output_names=["speed", "fault"])
    with pytest.raises(InputError, match="outputs speed, fault"):
        OnnxModel(path, X)
    with pytest.raises(InputError, match="Did you mean 'fault'"):
        OnnxModel(path, X, output="faults")
    assert_equivalent(OnnxModel(path, X, output="fault"), FunctionalNetwork(lambda x: network(x)[1]))


@pytest.mark.parametrize("classes", [1, 2])
def test_thresholded_label_output_is_the_prediction(export_model, classes):
    def forward(x):
        probability = x[:, 0, 0].sigmoid()
        return torch.stack([1 - probability, probability][-classes:], 1), (probability > 0.3).long()

    model = Adapter(OnnxModel(export_model(FunctionalNetwork(forward)), X), X[:8])
    assert model(X).prediction.equal(forward(X)[1])
    assert model.access == "gradients"
    assert torch.allclose(model(X).scores.diff()[:, 0], X[:, 0, 0] - torch.tensor(0.3).logit(), atol=1e-3)


def test_corrupt_or_missing_file_is_reported(export_model):
    path = export_model(build_network(make_cnn))
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(InputError, match=r"cannot load model\.onnx"):
        OnnxModel(path, X)
    with pytest.raises(InputError, match="no file"):
        OnnxModel(path.with_name("absent.onnx"), X)
