"""The table of saveable classes matches the source, and the fixture of every saved-model format still works."""

import ast
import inspect
import re
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from small_models import CLASSES, compute_outputs, read_fixture
from torch import nn

import shaketable as st
from shaketable.core.torch_internals import get_registries
from shaketable.data.recordings import Recording
from shaketable.data.splits import WindowedDataset, windowed
from shaketable.models.pipeline import Features
from shaketable.models.serialization.files import FORMAT, deserialize_model, serialize_model
from shaketable.models.serialization.schema import SAVEABLE_CLASSES, Datasheet, get_fields
from shaketable.models.serialization.trust import list_unsaved_attributes
from shaketable.models.smoothed import Smoothed

FORMATS = range(1, FORMAT + 1)
UNSAVED_MODULES = {
    "ConfiguredModel",
    "TranslatedModel",
    "EstimatorTranslation",
    "OutputTranslations",
    "LabelTranslation",
    "KerasModel",
}
"""The public modules that are never part of a saved model, besides those of ``TRANSLATOR_PACKAGES``."""
TRANSLATOR_PACKAGES = {"array_code", "estimators", "trees"}


@cache
def load_fixture(format_version):
    return deserialize_model(read_fixture(format_version), ["user_nets"])


def list_source_attributes(cls):
    """Return the dataclass or tuple fields of ``cls``, and the attributes and buffers that its methods assign."""
    names = set(cls._fields if issubclass(cls, tuple) else ())
    names.update(getattr(cls, "model_fields", ()))
    names.update(inspect.signature(cls).parameters if hasattr(cls, "__dataclass_fields__") else ())
    for base in cls.__mro__:
        for node in ast.walk(ast.parse(inspect.getsource(base))) if base.__module__.startswith("shaketable") else ():
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    names.add(name)
                case ast.Call(ast.Attribute(_, "register_buffer"), [ast.Constant(name), *_]):
                    names.add(name)
    return names - {"training", *list_unsaved_attributes(cls)}


@pytest.mark.parametrize("identifier", SAVEABLE_CLASSES)
def test_table_lists_every_attribute(identifier):
    path = SAVEABLE_CLASSES[identifier][0]
    cls = resolve_name(f"shaketable.{path}")
    assert f"{cls.__module__}:{cls.__name__}" == f"shaketable.{path}", "Update the path in SAVEABLE_CLASSES."
    assert set(get_fields(cls).values()) == list_source_attributes(cls), "Update the fields in SAVEABLE_CLASSES."


def test_table_lists_every_module_class():
    root = Path(st.__file__).parent
    paths = [path for package in ("models", "defenses") for path in (root / package).rglob("*.py")]
    sources = [path.read_text("utf-8") for path in paths if TRANSLATOR_PACKAGES.isdisjoint(path.parts[-3:])]
    names = {name for source in sources for name in re.findall(r"^class ([A-Z]\w*)\(nn\.", source, re.MULTILINE)}
    assert names - {path.partition(":")[2] for path, _ in SAVEABLE_CLASSES.values()} == UNSAVED_MODULES


def test_current_fixture_has_every_identifier_and_no_module_path():
    data = read_fixture(FORMAT)
    assert {name.decode() for name in re.findall(rb'"shaketable:([\w-]+)', data)} == SAVEABLE_CLASSES.keys()
    assert not re.search(rb"shaketable\.[\w.]+:", serialize_model(load_fixture(1)))


@pytest.mark.parametrize("format_version", FORMATS)
def test_fixture_outputs_are_unchanged_after_loading_and_saving_again(format_version):
    fixture = load_fixture(format_version)
    resaved = deserialize_model(serialize_model(fixture), ["user_nets"])
    assert dict(fixture.datasheet) == dict(resaved.datasheet) == {"classes": CLASSES, "shape": (2, 32), "rate": 1000}
    for name, model in fixture.models.items():
        actual = compute_outputs(model, fixture.inputs[name])
        torch.testing.assert_close(actual.float(), fixture.outputs[name], rtol=1e-3, atol=1e-3, msg=name)
        assert torch.equal(compute_outputs(resaved.models[name], fixture.inputs[name]), actual), name


@pytest.mark.parametrize("format_version", FORMATS)
def test_fixture_has_no_stale_attribute(format_version):
    for layer in load_fixture(format_version).models.modules():
        if type(layer).__module__.startswith("shaketable") and not isinstance(layer, nn.Sequential):
            names = set(vars(layer)).union(*get_registries(layer).values()) - vars(nn.Module()).keys()
            assert names <= set(get_fields(type(layer)).values()), type(layer)


@pytest.mark.parametrize("format_version", FORMATS)
def test_fixture_objects_are_restored(format_version):
    fixture = load_fixture(format_version)
    objects, x = fixture.objects, fixture.inputs["mlp"]
    threats = {"linf": st.Linf(0.1), "l2": st.L2(0.1, relative=True), "snr": st.SNR(20, band=(100, 300), rate=1000)}
    assert {name: objects[name] for name in threats} == threats
    for name, threat in (("linf-ball", threats["linf"]), ("l2-ball", threats["snr"])):
        torch.testing.assert_close(objects[name].project(x), threat.around(x).project(x))
    assert objects["schedule"].steps == 5
    assert torch.equal(objects["reading"].scores, x[:, 0, :3])
    assert (objects["context"].threat, len(objects["context"].train)) == (st.SNR(20), 1)
    assert objects["goal"].is_applicable(torch.arange(3)).tolist() == [True, False, False]
    assert objects["features"] == Features(kind="welch", segment=8)
    assert objects["datasheet"] == Datasheet(classes=("a", "b"), rate=10)
    data = objects["dataset"]
    assert (data.classes, data.rate, data.unit, data.drive, data.frequencies) == (CLASSES, 1000, "g", 0, None)
    assert data.checksum == data.map_splits(lambda split: split[:]).checksum


def test_module_can_hold_windowed_dataset():
    signal = torch.randn(1, 4000, generator=torch.Generator().manual_seed(0)).numpy()
    recordings = [Recording(name, name, signal * gain, 1000) for gain, name in enumerate(CLASSES, 1)]
    model = nn.Identity()
    model.data = windowed(recordings, window=32, classes=CLASSES, healthy=CLASSES[:1], description="")
    loaded = deserialize_model(serialize_model(model)).data
    assert (type(loaded), loaded.checksum) == (WindowedDataset, model.data.checksum)
    assert (loaded.recording_moments == model.data.recording_moments).all()


def test_format_1_models_can_be_evaluated():
    fixture = load_fixture(1)
    for name, model in fixture.models.items():
        x, output = fixture.inputs[name], model(fixture.inputs[name])
        reading = output if isinstance(output, st.Reading) else st.Reading(output)
        outcome = st.evaluate(model, x, reading.prediction, st.Linf(1e-6), "noise", output_kind="logits")
        assert outcome.robust[~reading.rejected.numpy()].all(), name


def test_format_1_adapter_selects_scores_only_from_unknown_outputs():
    models = load_fixture(1).models
    assert type(models["tuple-output"].adapter.model) is nn.Sequential
    assert type(models["onnx"].adapter.model) is not nn.Sequential


def test_user_attribute_does_not_collide_with_stored_name(monkeypatch):
    path, fields = SAVEABLE_CLASSES["smoothed"]
    monkeypatch.setitem(SAVEABLE_CLASSES, "smoothed", (path, fields.replace("lead", "margin=lead", 1)))
    model = Smoothed(nn.Linear(4, 3), 0.1, lead=5)
    model.margin = "user value"
    loaded = deserialize_model(serialize_model(model))
    assert (loaded.margin, loaded.lead) == ("user value", 5)
