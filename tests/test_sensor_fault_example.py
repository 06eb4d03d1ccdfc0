"""The sensor fault example on the UESTC recordings, cut down to one fault and eight windows."""

import json
import runpy
import shutil
import sys
from pathlib import Path

from typer.testing import CliRunner

from shaketable.cli.main import app


def test_stuck_channel_fails_on_uestc_recordings(shared_data, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent.parent / "examples/sensor_faults", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "argv", ["prepare.py", str(shared_data / "uestc")])
    runpy.run_path(str(tmp_path / "prepare.py"))
    text = (path := tmp_path / "audit.toml").read_text()
    for old, new in {'"all"': '"stuck"', "= 64": "= 8", "= 300": "= 60", '"miss-damage"': '"any"'}.items():
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)

    result = CliRunner().invoke(app, ["run", str(path), "--out", str(tmp_path / "report")])
    assert result.exit_code == 1, result.output
    assert "Sensor faults" in result.output
    (verdict,) = json.loads((tmp_path / "report/results.json").read_text())["verdicts"]
    assert (verdict["threat"], verdict["verdict"]) == ("stuck", "fail")
    assert verdict["robustness"] <= 0.25
