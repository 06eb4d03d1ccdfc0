"""``harden`` on small tables of features, where the attacks are quick."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import shaketable as st
from shaketable.cli.main import app
from shaketable.core.examples import Dataset, Examples
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.hardening import plans, selection
from shaketable.models.pipeline import Pipeline
from shaketable.records.files import compute_checksum
from shaketable.reports import folder

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

SOURCE = """
import torch
from shaketable.core.examples import Dataset, Examples

def load(*, train_count: int = 200, test_seed: int = 2, has_healthy: bool = False):
    def draw(count, seed):
        y = torch.arange(count) % 2
        noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
        return Examples((2 * y[:, None] - 1) * torch.tensor([1, 0.1, 0, 0]) + 0.01 * noise, y)
    return Dataset(train=draw(train_count, 0), validation=draw(0, 1), test=draw(60, test_seed),
                   classes=("good", "bad"), healthy=(0,) * has_healthy, recordings=(), rate=None,
                   description="Simulated.", simulated=True)
"""
AUDIT = """
[data]
source = "clusters:load"
train_count = {train_count}
{data_options}
[[model]]
name = "deployed"
load = "{load}"
{options}
[matrix]
curve = 0
[[threat]]
name = "sensor"
l2 = {budget}
[[require]]
robustness = 0.8
"""


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    monkeypatch.setitem(selection.LIPSCHITZ, "steps", 40)


def write_audit(directory, budget=0.5, load="model.onnx", train_count=200, extra="", options="", data_options=""):
    """The classes are 1.005 from their best boundary. The model reads only the second feature, so its radius is 0.1."""
    nodes = [
        onnx.helper.make_node("MatMul", ["features", "weight"], ["logits"]),
        onnx.helper.make_node("Softmax", ["logits"], ["probabilities"]),
    ]
    weight = onnx.numpy_helper.from_array(np.array([[0, 0], [-1, 1], [0, 0], [0, 0]], np.float32), "weight")
    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size])]
        for name, size in (("features", 4), ("probabilities", 2))
    )
    graph = onnx.helper.make_graph(nodes, "model", inputs, outputs, [weight])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, directory / "model.onnx")
    (directory / "clusters.py").write_text(SOURCE)
    (path := directory / "audit.toml").write_text(
        AUDIT.format(budget=budget, load=load, train_count=train_count, options=options, data_options=data_options)
        + extra
    )
    return path


def test_failing_onnx_model_gets_proved_replacement(tmp_path):
    out = tmp_path / "out"
    result = CliRunner().invoke(app, ["harden", str(write_audit(tmp_path)), "--out", str(out)])
    assert result.exit_code == 0, result.output
    results = json.loads((out / "results.json").read_text())
    assert [(verdict["defense"], verdict["verdict"], verdict["rests_on"]) for verdict in results["verdicts"]] == [
        ("none", "fail", "attacked"),
        ("lipschitz-distillation", "pass", "proved"),
    ]
    codes = [candidate["reason_codes"]["code"] for candidate in results["hardening"]["candidates"]]
    assert codes == ["harden-baseline", "harden-selected-proved", *["harden-skipped"] * 3]
    assert st.verify(out).differences == []
    assert 'tests="1" failures="0"' in (out / "junit.xml").read_text()
    assert "Before and after" in (out / "report.html").read_text()

    x = np.array([[-1, 0.1, 0, 0], [1, -0.1, 0, 0]], np.float32)  # the original predicts the opposite classes
    (probabilities,) = onnxruntime.InferenceSession(out / "hardened.onnx").run(["probabilities"], {"features": x})
    expected = st.load_model(out / "hardened.safetensors")(torch.from_numpy(x)).softmax(1).detach()
    assert probabilities == pytest.approx(expected.numpy(), abs=1e-5)
    assert probabilities.argmax(1).tolist() == [0, 1]

    path = write_audit(tmp_path, load="out/hardened.onnx")
    with pytest.raises(st.InputError, match="would replace"):
        st.harden(path, out, overwrite=True)
    fresh = st.harden(path, tmp_path / "fresh", progress=False)
    assert (fresh.passed, fresh.verdicts[0].rests_on, fresh.hardening.defense) == (True, "proved", None)
    assert not (tmp_path / "fresh/hardened.onnx").exists()

    # The original is as accurate on the test data, and the manifest is updated, so only a replay can tell.
    manifest_path, checksum = out / folder.MANIFEST, compute_checksum(out / "hardened.onnx")
    shutil.copy(tmp_path / "model.onnx", out / "hardened.onnx")
    manifest_path.write_text(manifest_path.read_text().replace(checksum, compute_checksum(out / "hardened.onnx")))
    assert st.verify(out).differences == ["hardened.onnx does not make the decisions of the model that was tested."]


def test_threshold_is_kept_and_missing_proof_is_reported(tmp_path):
    results = st.harden(write_audit(tmp_path, options="threshold = 0.53"), tmp_path / "out", progress=False)
    assert [note.code for note in results.hardening.notes][1:] == ["harden-onnx-replaces", "harden-onnx-unprovable"]
    x = torch.linspace(-1, 1, 2001)[:, None] * torch.tensor([1, 0.1, 0, 0])
    (probabilities,) = onnxruntime.InferenceSession(tmp_path / "out/hardened.onnx").run(None, {"features": x.numpy()})
    expected = st.load_model(tmp_path / "out/hardened.safetensors")(x).argmax(1)
    assert (probabilities[:, 1] > 0.53).tolist() == expected.bool().tolist()


def test_saved_model_does_not_depend_on_test_signals(tmp_path, monkeypatch):
    monkeypatch.setattr("shaketable.harness.hardening.procedure.export_hardened_model", lambda *_: (None, []))
    outputs = []
    for seed in (2, 3):
        path, out = write_audit(tmp_path, data_options=f"test_seed = {seed}"), tmp_path / str(seed)
        candidates = st.harden(path, out, progress=False).hardening.candidates
        outputs.append((candidates, compute_checksum(out / "hardened.safetensors")))
    assert outputs[0] == outputs[1]


def test_candidate_that_ruins_another_goal_is_rejected(tmp_path, monkeypatch):
    """The original's boundary is 0.04 from the damaged class. The candidate's is 0.05 from the healthy class."""

    def shift_boundary(self, base, layer):
        linear = torch.nn.Linear(4, 2)
        linear.weight.data, linear.bias.data = torch.tensor([[0.0] * 4, [1, 0, 0, 0]]), torch.tensor([0, 0.95])
        return plans.DefendedModel(Pipeline(torch.nn.Identity(), linear).eval(), (layer,))

    monkeypatch.setattr(selection.Selection, "_apply_defense", shift_boundary)
    monkeypatch.setattr(selection, "RETRAINING", ())
    monkeypatch.setattr(selection.Selection, "_maximize_budget", lambda _: None)
    keys = {"options": "threshold = 0.53", "data_options": "has_healthy = true", "extra": 'goal = "miss-damage"'}
    results = st.harden(write_audit(tmp_path, budget=0.11, **keys), tmp_path / "out", progress=False)
    reason = results.hardening.candidates[1].reason
    assert (reason.code, reason.parameters["after"] <= 0.5) == ("harden-goal-loss", True)
    assert (results.passed, results.hardening.defense) == (False, None)
    assert not (tmp_path / "out/hardened.safetensors").exists()


def test_unreachable_requirement_reports_largest_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "RETRAINING", (selection.TRADES,))
    monkeypatch.setattr("shaketable.harness.hardening.procedure.export_hardened_model", lambda *_: (None, []))
    results = st.harden(
        write_audit(tmp_path, budget=1.3, extra='evidence = "proved"'), tmp_path / "out", progress=False
    )
    (message,) = results.hardening.largest_budgets
    assert not results.passed
    assert 0.9 < 1.3 * message.parameters["scale"] < 1.005
    assert results.hardening.candidates[2].reason.code == "harden-skipped-distant"


def test_requirement_beyond_test_set_size_is_refused(tmp_path):
    with pytest.raises(st.InputError, match="No model can meet"):
        st.harden(write_audit(tmp_path, extra="[[require]]\nrobustness = 0.99"), tmp_path / "out", progress=False)


@pytest.mark.parametrize(
    ("threat", "expected"), [({"snr_db": 10}, {"snr_db": 30}), ({"linf": [10, 20]}, {"linf": [1, 2]})]
)
def test_budget_is_scaled_in_its_own_unit(threat, expected):
    assert plans._scale_budget(threat, 0.1) == expected


def test_existing_file_is_not_overwritten(tmp_path):
    (tmp_path / "hardened.onnx").write_text("the user's file")
    with pytest.raises(st.InputError, match="--overwrite"):
        st.harden(write_audit(tmp_path), tmp_path)


def test_missing_training_data_names_split(tmp_path):
    with pytest.raises(st.InputError, match="split = "):
        st.harden(write_audit(tmp_path, train_count=0), tmp_path / "out", progress=False)


@pytest.mark.parametrize(
    ("extra", "hint"),
    [
        ('[[model]]\nname = "mlp"', "--model"),
        ('[[threat]]\nname = "poison"\npoison = 0.1', "threat = "),
        ('[[threat]]\nfault = "clipping"', "sensor fault"),
        ('[[threat]]\nname = "inner"\nl2 = 1\nat = "features"', "threat = "),
    ],
)
def test_ambiguous_audit_names_option(tmp_path, extra, hint):
    with pytest.raises(st.InputError, match=hint):
        st.harden(write_audit(tmp_path, extra=extra), tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "hint"), [("alarm_rule = { at_least = 2, of = 3 }", "alarm_rule"), ("tolerance = 1", "regression")]
)
def test_unsupported_model_key_is_refused(tmp_path, options, hint):
    with pytest.raises(st.InputError, match=f"harden selects .*{hint}"):
        st.harden(write_audit(tmp_path, options=options), tmp_path / "out")


def test_model_option_keeps_only_its_requirements(tmp_path):
    extra = '[[require]]\nmodel = "mlp"\nrobustness = 0.5\n[[model]]\nname = "mlp"'
    file = plans.select_model(AuditFile.from_path(write_audit(tmp_path, extra=extra)), "deployed")
    assert ([model.title for model in file.model], [section.robustness for section in file.require]) == (
        ["deployed"],
        [0.8],
    )


def test_held_out_windows_are_separated_from_training_windows():
    positions, labels = torch.arange(200.0).view(-1, 1, 1), torch.arange(200) // 100
    examples = Examples(positions, labels, labels)
    metadata = {"classes": ("a", "b"), "healthy": (0,), "recordings": ("a", "b"), "rate": 1.0, "description": ""}
    data = Dataset(train=examples, validation=examples[:0], test=replace(examples, x=-positions), **metadata)
    split = plans.split_validation_data(data, None)
    assert split.train.x.flatten().tolist() == [*range(75), *range(100, 175)]
    assert split.test.x.flatten().tolist() == [*range(80, 100), *range(180, 200)]


def test_adversarial_training_replaces_onnx_file_with_trained_graph(tmp_path):
    from shaketable.defenses.adversarial_training import adversarial_training
    from shaketable.harness.config.user_model import load_user_model

    write_audit(tmp_path)
    exec(SOURCE, namespace := {})
    data, generator = namespace["load"](), torch.Generator().manual_seed(0)
    original = load_user_model(data, generator, base_directory=tmp_path, load="model.onnx")
    context = st.Context(data, st.L2(0.5), generator)
    st.save_model(adversarial_training(original, context, steps=60, learning_rate=0.1), tmp_path / "model.safetensors")
    x = torch.tensor([[-1, 0.1, 0, 0], [1, -0.1, 0, 0]])
    with torch.no_grad():
        assert st.load_model(tmp_path / "model.safetensors")(x).argmax(1).tolist() == [0, 1]
        assert original(x).argmax(1).tolist() == [1, 0]


def test_export_keeps_string_labels_and_zipmap(tmp_path):
    from sklearn.linear_model import LogisticRegression

    from shaketable.models.onnx.interface import copy_interface
    from shaketable.models.onnx.model import OnnxModel

    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    estimator = LogisticRegression().fit(x, np.array(["a", "b", "c"])[x.argmax(1)])
    onnx.save(pytest.importorskip("skl2onnx").to_onnx(estimator, x[:1].numpy()), tmp_path / "model.onnx")
    signal, scores = (onnx.helper.make_tensor_value_info(name, 1, ["batch", 3]) for name in ("signal", "scores"))
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["signal"], ["scores"])], "g", [signal], [scores])
    exported = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)
    converted, omitted = copy_interface(exported.SerializeToString(), OnnxModel(tmp_path / "model.onnx", x), x)
    labels, rows = onnxruntime.InferenceSession(converted).run(["output_label", "output_probability"], {"X": x.numpy()})
    assert (omitted, labels.tolist()) == ([], np.array(["a", "b", "c"])[x.argmin(1)].tolist())
    assert [row["b"] for row in rows] == pytest.approx((-x).softmax(1)[:, 1].tolist(), abs=1e-6)


def test_example_audit_file_requires_proof_of_its_onnx_model():
    file = plans.select_model(AuditFile.from_path(Path(__file__).parents[2] / "examples/harden/audit.toml"), None)
    assert [(file.model[0].files, file.requires_proof(row)) for row in file.rows] == [(["model.onnx"], True)]
