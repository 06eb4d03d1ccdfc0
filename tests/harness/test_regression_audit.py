"""An audit of a linear regression model: its stored ranges, its report, its verification and its comparison."""

import re
import runpy
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from torch import nn

import shaketable as st
from shaketable.errors import InputError
from shaketable.records.files import compute_checksum
from shaketable.reports import folder
from shaketable.reports.comparison import compare

WEIGHT, EPS, TOLERANCE = np.array([1.0, -2.0, 0.5]), 0.1, 0.5
AUDIT = f"""
[data]
source = "files"
path = "life.npz"
target = "life"
split = "group"

[[model]]
name = "linear"
load = "linear.safetensors"
output_kind = "regression"
tolerance = {TOLERANCE}

[matrix]
curve = 0

[[threat]]
name = "small"
linf = {EPS}

[[require]]
goal = "overestimate"
robustness = 0.95
"""


def write_project(directory, text=AUDIT):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(100, 3))
    np.savez(directory / "life.npz", x=x, life=x @ WEIGHT + generator.normal(0, 0.3, 100), group=np.arange(100) // 20)
    model = nn.Linear(3, 1, bias=False)
    model.load_state_dict({"weight": torch.tensor(WEIGHT[None])})
    st.save_model(model, directory / "linear.safetensors")
    (directory / "audit.toml").write_text(text)
    return directory / "audit.toml"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("regression")
    st.audit(write_project(directory), directory / "report", progress=False)
    return directory / "report"


def test_stored_ranges_and_cells_match_linear_closed_form(report):
    results, shift = folder.read(report), EPS * np.abs(WEIGHT).sum()
    values, true = results.tested_models[0].predicted_values, np.array(results.data.true_values)
    clean = np.array(values.clean)
    np.testing.assert_allclose(
        [values.attacked_lower, values.attacked_upper], [clean - shift, clean + shift], atol=1e-5
    )
    np.testing.assert_allclose([values.proved_lower, values.proved_upper], [clean - shift, clean + shift], atol=1e-3)
    errors = {"overestimate": clean - true, "underestimate": true - clean, "any": np.abs(clean - true)}
    for cell in (cell for cell in results.cells if cell.attack == "worst-case"):
        assert cell.robustness == cell.proved == (errors.pop(cell.goal) + shift <= TOLERANCE).mean()
    assert not errors
    assert results.verdicts[0].verdict == "fail"


def test_reports_state_clean_error_and_never_mention_classes(report):
    results = folder.read(report)
    errors = np.array(results.tested_models[0].predicted_values.clean) - results.data.true_values
    baseline = np.abs(results.data.training_mean - np.array(results.data.true_values)).mean()
    for name in ("report.html", "tables.md", "tables.tex"):
        text = re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", (report / name).read_text())
        assert f"MAE is {np.abs(errors).mean():.3g}" in text
        assert f"against {baseline:.3g}" in text
        assert not re.findall(r"(?i).{0,40}(?:class|confusion).{0,40}", text)


def narrow_proved_range(name, table):
    if name == "any.npy":
        table["upper"] -= 0.2


def hide_largest_overestimate(name, table):
    if name == "examples.npy":
        table["predicted_values"] -= 0.1


@pytest.mark.parametrize(
    ("pattern", "edit", "message"),
    [
        (None, None, None),
        ("proof.npz", narrow_proved_range, "cannot be proved again to stay within their range"),
        ("maximum-error_overestimate.npz", hide_largest_overestimate, "another prediction than stated"),
    ],
)
def test_verify_detects_edited_ranges(report, tmp_path, pattern, edit, message):
    copy = shutil.copytree(report, tmp_path / "report")
    if pattern is None:
        assert st.verify(copy).differences == []
        return
    path = next(copy.glob(f"evidence/*/{pattern}"))
    checksum = compute_checksum(path)
    with ZipFile(report / path.relative_to(copy)) as source, ZipFile(path, "w") as edited:
        for name in source.namelist():
            if not name.endswith(".npy"):
                edited.writestr(name, source.read(name))
                continue
            edit(name, table := np.load(source.open(name)))
            with edited.open(name, "w") as member:
                np.save(member, table)
    manifest = copy / folder.MANIFEST
    manifest.write_text(manifest.read_text().replace(checksum, compute_checksum(path)))
    assert any(message in difference for difference in st.verify(copy).differences)


def test_compare_finds_loss_and_refuses_another_tolerance(report):
    old = folder.read(report)
    cells = [
        cell.copy_with(failed_indices=tuple(range(40))) if cell.goal == "overestimate" else cell for cell in old.cells
    ]
    changes = compare(old, old.copy_with(cells=tuple(cells))).changes
    assert [change.goal for change in changes if change.new < change.old] == ["overestimate"]
    model = old.tested_models[0]
    wider = model.copy_with(predicted_values=model.predicted_values.copy_with(tolerance=1.0))
    with pytest.raises(InputError, match=r"tolerance of 'linear' was 0\.5"):
        compare(old, old.copy_with(tested_models=(wider,)))


def test_compare_refuses_renamed_model_with_the_tolerance_of_another(report):
    def build_results(**tolerances):
        results = folder.read(report)
        model, values = results.tested_models[0], results.tested_models[0].predicted_values
        return results.copy_with(
            cells=tuple(cell.copy_with(model=name) for name in tolerances for cell in results.cells),
            tested_models=tuple(
                model.copy_with(model=name, predicted_values=values.copy_with(tolerance=tolerance))
                for name, tolerance in tolerances.items()
            ),
        )

    with pytest.raises(InputError, match=r"tolerance of 'renamed' was 0\.5; it is now 1"):
        compare(build_results(strict=0.5, lenient=1.0), build_results(renamed=1.0, lenient=1.0))


def test_reference_model_learns_continuous_target_and_adversarial_training_narrows_its_range(tmp_path):
    from shaketable.data.files import files
    from shaketable.defenses.adversarial_training import adversarial_training
    from shaketable.defenses.context import Context
    from shaketable.models.reference import mlp

    write_project(tmp_path)
    data, generator = files(path=tmp_path / "life.npz", target="life", split="group"), torch.manual_seed(0)
    model, threat = mlp(data, generator, steps=60, tolerance=TOLERANCE), st.Linf(0.8)
    hardened = adversarial_training(model, Context(data, threat, generator), steps=60)
    x, values = data.test.x, data.test.values
    assert (model(x)[:, 0] - values).square().mean() < 0.2 * values.var()
    before, after = (
        st.evaluate(item, x, values, threat, "maximum-error", "overestimate") for item in (model, hardened)
    )
    assert (after.predicted_values - values.numpy()).mean() < 0.85 * (before.predicted_values - values.numpy()).mean()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f'output_kind = "regression"\ntolerance = {TOLERANCE}', "", "the model needs output_kind"),
        ('"overestimate"', '"miss-damage"', "has no classes"),
        ("curve = 0", 'defenses = ["smoothing"]', "needs classes"),
        (f"linf = {EPS}", "poison = 0.1", "poison changes class labels"),
        (f"linf = {EPS}", 'linf = 1\naccess = "labels"', "has no labels"),
        ("[matrix]", '[[model]]\nname = "mlp"\n[matrix]', "needs tolerance"),
    ],
)
def test_audit_refuses_options_that_need_classes(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        st.audit(write_project(tmp_path, AUDIT.replace(old, new)), progress=False)


def test_remaining_life_example_beats_training_mean(shared_data, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "examples/remaining_life", tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["prepare.py", str(shared_data / "femto/snapshots.npz")])
    runpy.run_path(str(tmp_path / "prepare.py"))
    del sys.modules["life_model"]
    text = re.sub(r"(?m)^defenses = .*\ncurve = .*", "curve = 0", (path := tmp_path / "audit.toml").read_text())
    # At this budget auto succeeds at once.
    path.write_text(text.replace("[data]", "[data]\nmax_test_examples = 22").replace("snr_db = 25", "snr_db = 0"))
    results = st.audit(path, progress=False)
    values, true = results.tested_models[0].predicted_values, np.array(results.data.true_values)
    assert len(set(results.data.groups)) == 11
    assert np.abs(values.clean - true).mean() < np.abs(results.data.training_mean - true).mean()
    ranges = [values.proved_lower, values.attacked_lower, values.clean, values.attacked_upper, values.proved_upper]
    assert (np.diff(ranges, axis=0) >= 0).all()
