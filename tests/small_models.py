"""Small, barely trained instances of every kind of model that shaketable builds, on simulated data.

Run as a script, it writes the fixture of the current saved-model format. A released fixture is never written again.
"""

import lzma
import tempfile
from functools import cache
from pathlib import Path

import onnx
import torch
import user_nets
from torch import nn

import shaketable as st
from shaketable.core.examples import Dataset, Examples
from shaketable.core.seeding import seed_generators
from shaketable.data.splits import WindowedDataset
from shaketable.harness.config.registry import DefenseSpec
from shaketable.models import novelty, reference
from shaketable.models.adapter import Adapter, Classifier, ConfiguredModel, find_no_gradient_reason
from shaketable.models.features import WindowNorm
from shaketable.models.lipschitz.layers import MagnitudeSpectrum, Maxout
from shaketable.models.loading import ColumnSelection, convert_to_module
from shaketable.models.outputs import OutputOptions, OutputSelection
from shaketable.models.pipeline import Features, Pipeline, convert_feature_code
from shaketable.models.regression import RegressionHead
from shaketable.models.serialization.files import FORMAT, deserialize_model, serialize_model

CLASSES = ("normal", "inner", "outer")
DEFENSES = tuple(DefenseSpec.builtin)
FIXTURE_DIRECTORY = Path(__file__).parent / "models" / "saved"


@cache
def make_tone_dataset(sample_count=32):
    """Return two channels of noise. The second also has a tone, whose frequency depends on the class."""
    generator = torch.Generator().manual_seed(0)

    def make_split(count):
        x, y = 0.3 * torch.randn(count, 2, sample_count, generator=generator), torch.arange(count) % 3
        x[:, 1] += torch.sin((1 + y[:, None]) * 0.7 * torch.arange(sample_count))
        return Examples(x, y)

    splits = {"train": make_split(90), "validation": make_split(90), "test": make_split(12)}
    return Dataset(**splits, classes=CLASSES, healthy=(0,), recordings=(), rate=1000, description="")


@cache
def get_convolutional_model():
    with seed_generators(0):
        layers = nn.Conv1d(2, 2, 8, 4), nn.BatchNorm1d(2), nn.ReLU(), nn.Flatten(), nn.Linear(14, 3)
        return Pipeline(WindowNorm(), reference.Convolutional(*layers), CLASSES).eval()


@cache
def get_reference_model(name, sample_count=32):
    options = {
        "frf_mlp": {"segment": 10, "hidden": 4, "steps": 2},
        "mahalanobis": {"features": Features(kind="welch", segment=8)},
        "autoencoder": {"features": Features(kind="spectrogram", segment=32), "steps": 2, "latent": 2},
    }.get(name, {"steps": 2})
    build_model = getattr(reference, name, None) or getattr(novelty, name)
    with seed_generators(0) as generator:
        return build_model(make_tone_dataset(sample_count), generator, **options)


def apply_defense(model, name):
    with seed_generators(0) as generator:
        defense = DefenseSpec.model_validate(name if name == "none" else {"name": name, "steps": 2}).bind_options()
        return defense(model, st.Context(make_tone_dataset(), st.SNR(20), generator)).eval()


@cache
def get_defended_model(name):
    return apply_defense(get_convolutional_model(), name)


def compute_outputs(model, x):
    """Return the scores, any alarm and any input gradient as one vector. Random draws are seeded.

    The gradient of an estimator or an array function is omitted, since its translation is not saved.
    """
    with seed_generators(0):
        outputs = model(x), model(signal := x.clone().requires_grad_(not find_no_gradient_reason(model)))
    values, graph_values = ([output] if isinstance(output, torch.Tensor) else output for output in outputs)
    total = sum(part.sin().sum() for part in graph_values)
    gradient = torch.autograd.grad(total, signal) if total.requires_grad else ()
    return torch.cat([part.detach().flatten().double() for part in (*values, *gradient)])


def read_fixture(format_version):
    """Return a saved module with ``models``, and their ``inputs`` and ``compute_outputs`` results in ``outputs``.

    Its ``objects`` are the saveable classes that are not modules. The weights of the larger models have two levels,
    so that they compress. The format 1 fixture was written by shaketable 0.2.0.
    """
    return lzma.decompress((FIXTURE_DIRECTORY / f"format-{format_version}.safetensors.xz").read_bytes())


def write_fixture():
    """Write the models of the previous fixture, and those that its format could not hold."""
    from models.test_tflite import write_classifier
    from xgboost import XGBClassifier

    fixture, x = deserialize_model(read_fixture(FORMAT - 1), ["user_nets"]), make_tone_dataset().test.x
    graph = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n, 64] x) => (float[n, 3] scores, int64[n] label) '
        "{scores = MatMul(x, w) shifted = Add(scores, b) label = ArgMax<axis = 1, keepdims = 0>(shifted)}"
    )
    weights = {"w": x[:3].flatten(1).T.contiguous(), "b": torch.tensor([3.0, 0, 0])}
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(value.numpy(), key) for key, value in weights.items())
    with tempfile.TemporaryDirectory() as directory, seed_generators(0):
        onnx.save(graph, path := Path(directory, "model.onnx"))
        thresholded = ConfiguredModel(get_convolutional_model(), OutputOptions(threshold=0.3, healthy=(0,)))
        booster = XGBClassifier(n_estimators=1).fit(x.flatten(1), make_tone_dataset().test.y).get_booster()
        models = {
            "booster": Pipeline(convert_feature_code(user_nets.rectify_signal, x), convert_to_module(booster, x)),
            "tflite": nn.Sequential(
                nn.AdaptiveAvgPool1d(12), convert_to_module(write_classifier(Path(directory), "float"), x[..., :12])
            ),
            "maxout": nn.Sequential(MagnitudeSpectrum(3), nn.Flatten(), Maxout(10, 3, 2)),
            "regression": nn.Sequential(nn.Flatten(), nn.Linear(64, 1), RegressionHead(torch.arange(3.0), 0.5)),
            "label-rule": Classifier(Adapter(convert_to_module(path, x), x, 3)),
            "threshold-rule": Classifier(Adapter(thresholded, x)),
            "selections": nn.Sequential(ColumnSelection([1, 0]), user_nets.TupleOutput(64, 3), OutputSelection(1)),
        }
    for name, model in models.items():
        fixture.models[name], fixture.inputs[name] = model.eval(), x[:3]
        fixture.outputs[name] = compute_outputs(model, x[:3]).float()
    moments = torch.ones(1, 2, 2).double().numpy()
    fixture.objects["windowed-dataset"] = WindowedDataset(
        **vars(fixture.objects["dataset"]), recording_moments=moments, training_moments=moments
    )
    (FIXTURE_DIRECTORY / f"format-{FORMAT}.safetensors.xz").write_bytes(lzma.compress(serialize_model(fixture)))


if __name__ == "__main__":
    write_fixture()
