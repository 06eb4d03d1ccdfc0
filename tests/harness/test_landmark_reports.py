"""Landmarks from an audit file to the reports and ``verify``, on simulated tones in noise of a known level."""

import io
import json
import math
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn

import shaketable as st
from shaketable.data.files import files
from shaketable.errors import InputError
from shaketable.harness.aggregation.landmarks import measure_landmarks
from shaketable.harness.budget_proposal import propose_budget
from shaketable.harness.verification import verify
from shaketable.reports.page import render_html
from shaketable.reports.terminal import print_results
from shaketable.reports.view_models.landmarks import find_budget_scale, list_budget_warnings

NOISE_RMS, RATE, LENGTH = 0.01 * math.sqrt(0.5), 2000, 256
"""The noise is 40 dB below a tone of amplitude 1."""
AUDIT = """
data = {{ source = "files", path = "windows.npz", rate = 2000, split = "test", healthy = ["healthy"], unit = "g" }}
sensor = {sensor}
model = [{{ name = "deployed", load = "deployed.safetensors" }}]
matrix = {{ curve = 4 }}
threat = [{{ name = "faint", snr_db = 50 }}, {{ name = "inner", linf = 0.1, at = "features" }}]
require = [{{ threat = "faint", goal = "miss-damage", robustness = 0.5 }}]
"""


def write_project(directory, sensor="{ resolution = 0.001 }"):
    tones = torch.sin(2 * math.pi * torch.tensor([[16], [40]]) * torch.arange(LENGTH) / LENGTH)
    y = torch.arange(2).repeat_interleave(24)
    x = tones[y, None] + NOISE_RMS * torch.randn(len(y), 1, LENGTH, generator=torch.Generator().manual_seed(0))
    model, classes = nn.Sequential(nn.Flatten(), nn.Linear(LENGTH, 2, bias=False)), ["healthy", "cracked"]
    model.load_state_dict({"1.weight": tones * torch.tensor([[0.3], [0.01]])})
    st.save_model(model, directory / "deployed.safetensors", classes=classes)
    np.savez(directory / "windows.npz", x=x.numpy(), y=np.array(classes)[y])
    (directory / "audit.toml").write_text(AUDIT.format(sensor=sensor))
    return directory / "audit.toml"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("landmarks")
    return st.audit(write_project(directory), out=directory / "report", progress=False), directory / "report"


def test_marks_are_in_decibels_and_physical_units(report):
    results, _ = report
    marks = find_budget_scale(results, "faint", "miss-damage").list_marks(results.tested_models[:1])
    sizes = {mark.kind: (mark.relative_size, mark.physical_size) for mark in marks}
    assert list(sizes)[:4] == ["sensor-noise", "budget", "noise-floor", "noise-sensitivity"]
    assert sizes["sensor-noise"] == ("68 dB below", "0.00029 g RMS")
    assert sizes["budget"] == ("50 dB below", "0.0022 g RMS")
    assert sizes["noise-floor"][0] == "40 dB below"
    assert sizes["spectrum-distance"][0] == sizes["class-distance"][0] == "3 dB above"


def test_headline_size_refers_to_median_window_of_goal(report):
    results, _ = report
    landmarks = tuple(group.copy_with(physical=(0.022,), levels=(7.0,)) for group in results.landmarks)
    html = render_html(results.copy_with(landmarks=landmarks))
    assert "On the median damaged window, of 7 g RMS, such a disturbance is 0.022 g RMS." in html


def test_threat_at_features_has_no_landmarks(report):
    results, _ = report
    assert {landmarks.threat for landmarks in results.landmarks} == {"faint"}
    assert [model.threat for model in results.tested_models if model.noise_sensitivity] == ["faint"]


def test_budget_below_noise_floor_is_called_out_in_every_summary(report):
    results, directory = report
    print_results(results, console := Console(width=400, record=True, file=io.StringIO()))
    first_page = (directory / "report.html").read_text().partition('class="guide"')[0]
    texts = console.export_text(), first_page, *((directory / name).read_text() for name in ("summary.md", "tables.md"))
    assert all("dB below the noise floor of the recordings, on the median damaged window" in text for text in texts)
    assert "0.00029 g RMS" in first_page


def test_budget_above_noise_floor_has_no_warning(report):
    results, _ = report
    landmarks = [
        group.copy_with(items=tuple(item.copy_with(scale=item.scale / 4) for item in group.items))
        for group in results.landmarks
    ]
    assert not list(list_budget_warnings(results.copy_with(landmarks=tuple(landmarks))))


def test_verify_detects_edited_landmarks(report, tmp_path):
    assert verify(report[1]).differences == []
    directory = shutil.copytree(report[1], tmp_path / "report")
    stored = json.loads((directory / "results.json").read_text())
    stored["landmarks"][1]["items"][0]["scale"] /= 10
    (directory / "results.json").write_text(json.dumps(stored))
    (path,) = directory.glob("evidence/*faint*/clean.npz")
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    record = json.loads(members["record.json"])
    record["result"]["noise_sensitivity"]["scale"] *= 2
    with ZipFile(path, "w") as archive:
        for name, contents in (members | {"record.json": json.dumps(record)}).items():
            archive.writestr(name, contents)
    differences = "\n".join(verify(directory).differences)
    assert "landmarks items scale: the results say" in differences
    assert "noise changes the predictions at another level" in differences


@pytest.mark.parametrize(
    ("sensor", "message"),
    [
        ("{}", "give a positive noise_density or resolution"),
        ("{ noise_density = -1 }", "sensor.noise_density"),
        ("{ resolution = [0.1, 0.1] }", r"sensor.resolution: expected one number, or 1 \(one per channel\), got 2"),
    ],
)
def test_invalid_sensor_is_refused(tmp_path, sensor, message):
    with pytest.raises(InputError, match=message):
        st.audit(write_project(tmp_path, sensor), progress=False)


def test_proposed_budget_is_midway_between_floor_and_limit(report):
    data = files(path=report[1].parent / "windows.npz", rate=RATE, split="test", healthy=["healthy"])
    proposal = propose_budget(data, "miss-damage")
    assert proposal.snr_db == (40 + (-3 + 6)) // 2
    assert "40 dB below" in proposal.reasons[1]


@pytest.mark.parametrize("noise_rms", [0.3, 0.5, 2])
def test_proposed_budget_is_never_below_the_noise_floor(report, noise_rms):
    data = files(path=report[1].parent / "windows.npz", rate=RATE, split="test", healthy=["healthy"])
    noise = noise_rms * torch.randn(data.test.x.shape, generator=torch.Generator().manual_seed(1))
    data = replace(data, test=replace(data.test, x=data.test.x + noise))
    threat = st.SNR(propose_budget(data, "miss-damage").snr_db)
    landmarks = next(item for item in measure_landmarks("", threat, data, None) if item.goal == "miss-damage")
    assert 10 ** (-1 / 20) < next(item.scale for item in landmarks.items if item.kind == "noise-floor") <= 1


def test_sensor_is_refused_for_normalised_recordings(tmp_path):
    path = write_project(tmp_path)
    path.write_text(path.read_text().replace('unit = "g"', 'normalize = "recording"'))
    with pytest.raises(InputError, match=r"\[sensor\] is in the recorded unit"):
        st.audit(path, progress=False)


def test_example_on_uestc_recordings(shared_data, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "examples/budget", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "argv", ["prepare.py", str(shared_data / "uestc")])
    runpy.run_path(str(tmp_path / "prepare.py"))
    text = (path := tmp_path / "audit.toml").read_text().replace("[data]", "[data]\nmax_test_examples = 8")
    path.write_text(
        text.replace('"wdcnn"\nsteps = 300', '"lipschitz"\nsteps = 5')
        .replace("2048", "256")
        .replace("curve = 24", "curve = 0")
    )
    results = st.audit(path, progress=False)
    marks = find_budget_scale(results, "cable", "miss-damage").list_marks(())
    assert [mark.symbol for mark in marks] == ["S", "F", "", "M", "R"]
    (warning,) = list_budget_warnings(results)
    assert warning.startswith("The budget of “faint”")
