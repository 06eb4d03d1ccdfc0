import io

import numpy as np
import pytest
from rich.console import Console

from shaketable.cli.inspection import inspect_path


@pytest.fixture
def directory(tmp_path):
    time = np.arange(4000) / 2000
    columns = np.c_[time, 9.81 + 3 * np.sqrt(2) * np.sin(2 * np.pi * 50.5 * time)]
    np.savetxt(tmp_path / "[red]pump.csv", columns, delimiter=",", header="time,accel [/g]", comments="")
    (tmp_path / "m.csv").write_text("file,label\n[red]pump.csv,[b]worn\n")
    return tmp_path


def shown(path):
    console = Console(file=io.StringIO(), width=200)
    return inspect_path(path, console), " ".join(console.file.getvalue().split())


@pytest.mark.parametrize("name", ["[red]pump.csv", ".", "m.csv"])
def test_inspect_prints_contents_without_markup(directory, name):
    readable, text = shown(directory / name)
    assert readable
    assert "[red]pump.csv" in text
    assert "0 accel [/g] 2000 4000 2 3" in text


def test_an_audit_file_shows_its_split(directory):
    (directory / "audit.toml").write_text(
        'data = {source = "files", manifest = "m.csv", window = 100}\n'
        'model = ["mlp"]\nthreat = [{name = "sensor", snr_db = 20}]'
    )
    readable, text = shown(directory / "audit.toml")
    assert readable
    assert "[b]worn" in text
    assert text.endswith(" 16")


def test_regression_audit_file_shows_example_counts_without_classes(tmp_path):
    np.savez(tmp_path / "w.npz", x=np.random.default_rng(0).normal(size=(30, 4)), life=np.linspace(0, 1, 30))
    (tmp_path / "audit.toml").write_text(
        'data = {source = "files", path = "w.npz", target = "life", split = "test"}\n'
        'model = [{name = "mlp", tolerance = 0.1}]\nthreat = [{name = "sensor", linf = 0.1}]'
    )
    is_readable, text = shown(tmp_path / "audit.toml")
    assert is_readable
    assert text.endswith("examples 0 0 30")
    assert "overestimate" not in text


def test_ready_made_examples_are_counted(tmp_path):
    np.savez(tmp_path / "w.npz", x=np.random.default_rng(0).normal(size=(30, 4)), y=["ok"] * 20 + ["worn"] * 10)
    assert shown(tmp_path / "w.npz")[1].endswith("ok 20 worn 10")


def test_one_bad_file_does_not_hide_the_rest(directory):
    (directory / "broken.mat").write_text("not a MAT file")
    np.save(directory / "dead.npy", np.zeros(100))
    readable, text = shown(directory)
    assert not readable
    assert all(part in text for part in ("broken.mat: it is damaged", "dead.npy: channel 0 cannot", "2000 4000"))
    assert not shown(directory / "lost.csv")[0]
