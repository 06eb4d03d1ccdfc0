"""Each example as a new user meets it: from an installed wheel, in a directory outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shaketable.harness.config.audit_file import AuditFile

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    site_packages = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, site_packages, ROOT], check=True)
    return site_packages


def disable_curves(text):
    """Return the audit file ``text`` with ``curve = 0``. Curves take most of the time, and no test here reads them."""
    return text.replace("[matrix]", "[matrix]\ncurve = 0") if "[matrix]" in text else f"matrix.curve = 0\n{text}"


@pytest.fixture
def example(site_packages, tmp_path):
    def copy_example(name):
        shutil.copytree(ROOT / "examples" / name, tmp_path, dirs_exist_ok=True)
        if (path := tmp_path / "audit.toml").exists():
            path.write_text(disable_curves(path.read_text()))
        (tmp_path / "models.py").write_text("raise SystemExit('the models.py of the user was imported')")
        return run

    def run(*arguments, exits=0):
        environment = os.environ | {"PYTHONPATH": str(site_packages)}
        process = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert process.returncode == exits, process.stdout + process.stderr
        return process.stdout

    return copy_example


def read_robustness(directory, goal):
    cells = json.loads((directory / "report/results.json").read_text())["cells"]
    assert {cell["status"] for cell in cells} == {"done"}
    return {(c["model"], c["defense"], c["attack"]): c["robustness"] for c in cells if c["goal"] == goal}


def test_an_onnx_model_on_test_only_recordings_under_pytest(example, tmp_path):
    run = example("onnx_under_pytest")
    run("prepare.py")
    assert "1 passed" in run("-m", "pytest", "--shaketable-report", "report")
    assert read_robustness(tmp_path, "miss-damage")["deployed", "none", "auto"] > 0.8


def test_a_novelty_detector_on_the_frame(example, tmp_path):
    example("novelty_detector")("-m", "shaketable", "run", "audit.toml", exits=1)
    figures = read_robustness(tmp_path, "false-alarm")
    assert figures["mahalanobis", "none", "auto"] == 0


def test_a_pipeline_on_hand_made_features(example):
    assert "1 passed" in example("sklearn_pipeline")("-m", "pytest")


def test_masking_defense_resists_pgd_but_not_auto(example, site_packages, tmp_path):
    run = example("new_defense")
    assert run("-c", "import shaketable as st; st.check_defense('coarse:coarse'); print(st.__file__)").startswith(
        str(site_packages)
    )
    run(site_packages / "bin/shaketable", "run", "audit.toml")
    figures = read_robustness(tmp_path, "any")
    assert figures["wdcnn", "coarse:coarse", "pgd"] > 0.85
    assert figures["wdcnn", "coarse:coarse", "auto"] < figures["wdcnn", "none", "auto"] + 0.03 < 0.4


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.name)
def test_real_data_audit_files_are_valid(path):
    file = AuditFile.from_path(path)
    assert file.require
    assert all(any(map(section.covers_row, file.rows)) for section in file.require)
