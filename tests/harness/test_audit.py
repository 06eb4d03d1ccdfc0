"""Whole audits of a small problem that is defined by user plug-ins."""

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import shaketable as st
from shaketable.cli.main import app

PLUGINS = '''
from collections import Counter
import torch
from torch import nn
import shaketable as st
from shaketable.core.examples import Dataset, Examples

calls = st.calls = Counter()

def make_levels(*, count: int = 200):
    """Class 0 sits at -1 and class 1 at +1, so a budget of 1 is exactly enough."""
    y = torch.arange(count) % 2
    split = Examples((2.0 * y - 1)[:, None].repeat(1, 4), y)
    return Dataset(train=split, validation=split, test=split, classes=("ok", "cracked"), healthy=(0,),
                   recordings=(), rate=None, description="Two levels.", simulated=True)

def build_mean(data, generator):
    calls["mean"] += 1
    model = nn.Linear(4, 1, bias=False)
    nn.init.ones_(model.weight)
    return model

def reads_threat(model, context):
    calls[str(context.threat)] += 1
    return model

def ignores_threat(model, context):
    calls["ignores"] += 1
    return model

def raise_error(*_):
    raise KeyError("oops")

@st.Profile(access="none")
def offline_attack(scenario):
    calls["offline"] += 1
    return 0 * scenario.ball.x

def add_backdoor(model, context):
    class Backdoor(nn.Module):
        def forward(self, x):
            return model(x) * torch.where((x[:, :1].abs() - 1.123).abs() < 1e-6, -1, 1)
    return Backdoor()

class BackdoorTrigger:
    def __init__(self, target: int):
        self.label = target

    def __call__(self, scenario):
        return 0.123 * scenario.ball.x * (scenario.target.y == self.label)[:, None]
'''


@pytest.fixture
def write_audit(tmp_path, monkeypatch):
    (tmp_path / "plugins.py").write_text(PLUGINS)

    def write_audit(matrix="", linf=0.5, extra="[[require]]\nrobustness = 0.9", header="", data=""):
        path = tmp_path / "audit.toml"
        path.write_text(
            f'{header}\n[data]\nsource = "plugins:make_levels"\n{data}\n'
            '[[model]]\nname = "plugins:build_mean"\nlabel = "mean"\n'
            f'[matrix]\n{matrix}\n[[threat]]\nname = "cable"\nlinf = {linf}\n{extra}\n'
        )
        return path

    monkeypatch.setattr(st, "calls", {}, raising=False)  # the plug-ins count their calls here
    return write_audit


def run_command(path):
    return CliRunner().invoke(app, ["run", str(path), "--out", str(path.parent / "out")])


def get_cell(results, attack, goal="any", **row):
    (match,) = [c for c in results.cells if (c.attack, c.goal) == (attack, goal) and row.items() <= dict(c).items()]
    return match


@pytest.mark.parametrize(
    ("options", "code", "verdicts"),
    [
        ({}, 0, ["pass"]),
        ({"extra": ""}, 0, []),
        ({"linf": 1.01}, 1, ["fail"]),
        ({"data": "count = 28"}, 3, ["inconclusive"]),
        ({"matrix": 'attacks = ["plugins:raise_error"]\ndefenses = ["plugins:add_backdoor"]'}, 2, ["inconclusive"]),
        ({"matrix": 'attacks = ["plugins:raise_error"]'}, 2, ["inconclusive"]),  # although it is proved
        ({"matrix": 'defenses = ["plugins:raise_error", "none"]'}, 2, ["inconclusive", "pass"]),
        ({"matrix": 'attacks = ["saem"]'}, 0, ["pass"]),
    ],
)
def test_exit_code_follows_verdicts(write_audit, options, code, verdicts):
    path = write_audit(**options)
    assert run_command(path).exit_code == code
    stored = json.loads((path.parent / "out/results.json").read_text())
    assert [verdict["verdict"] for verdict in stored["verdicts"]] == verdicts
    assert {file.name for file in (path.parent / "out").iterdir()} >= {"report.html", "tables.md", "cells.csv"}


def test_failed_cell_has_reason_and_others_run(write_audit):
    results = st.audit(write_audit('attacks = ["saem", "plugins:raise_error", "pgd"]'))
    assert (get_cell(results, "saem").status, get_cell(results, "plugins:raise_error").reason) == (
        "not-applicable",
        "KeyError: 'oops'",
    )
    assert "features" in get_cell(results, "saem").reason
    assert results.table().loc[("mean", "none"), ["clean_accuracy", "pgd", "auto", "worst-case"]].tolist() == [
        1,
        1,
        1,
        1,
    ]
    assert not results.passed


def test_worst_case_joins_disjoint_successes(write_audit):
    attacks = ", ".join(f'{{ name = "plugins:BackdoorTrigger", target = {n}, label = "hit-{n}" }}' for n in range(2))
    results = st.audit(write_audit(f'defenses = ["plugins:add_backdoor"]\nattacks = [{attacks}]\ncurve = 0'))
    assert [get_cell(results, name).robustness for name in ("hit-0", "hit-1", "auto", "worst-case")] == [0.5, 0.5, 1, 0]
    assert "more examples than auto" in get_cell(results, "worst-case").doubts[0]
    assert results.verdicts[0].verdict == "fail"


def test_shared_tasks_run_once(write_audit):
    matrix = 'defenses = ["plugins:reads_threat", "plugins:ignores_threat"]\nattacks = ["plugins:offline_attack"]'
    st.audit(write_audit(f"{matrix}\ncurve = 0", extra='[[threat]]\nname = "other"\nl2 = 0.1'))
    assert st.calls == {"mean": 1, "Linf 0.5": 1, "L2 0.1": 1, "ignores": 1, "offline": 2 * 3}


def test_seeds_train_separately_and_have_one_verdict(write_audit):
    results = st.audit(write_audit("curve = 0", header="seeds = [3, 4]"))
    assert {c.seed for c in results.cells} == {3, 4}
    assert (st.calls["mean"], len(results.verdicts)) == (2, 1)


def test_black_box_threat_grants_no_gradients(write_audit):
    results = st.audit(write_audit('attacks = ["pgd"]\ncurve = 0', linf=2, extra='access = "scores"\nqueries = 50'))
    assert get_cell(results, "pgd").status == "not-applicable"
    assert get_cell(results, "auto").robustness == 0
    assert get_cell(results, "auto").queries <= 50 * 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrix": 'attacks = ["pgd", "seam"]'}, "matrix.attacks[2]: there is no attack 'seam'. Did you mean 'saem'?"),
        ({"matrix": 'defences = ["none"]'}, "matrix: there is no key 'defences'. Did you mean 'defenses'?"),
        ({"matrix": 'attacks = [{ name = "pgd", stpes = 3 }]'}, "no option 'stpes'. Did you mean 'steps'?"),
        ({"matrix": 'attacks = ["pgd", "pgd"]'}, "two attacks are called 'pgd'"),
        ({"matrix": 'attacks = ["nowhere:thing"]'}, "nowhere:thing cannot be imported"),
        ({"data": 'count = "many"'}, "option 'count'"),
        ({"linf": -1}, "threat[1].linf: input should be greater than or equal to 0"),
        ({"extra": "snr_db = 20"}, "threat[1]: give exactly one of"),
        ({"extra": "channels = [3]"}, "The threat 'cable'"),
        ({"extra": "[[require]]\nrobustness = 90"}, "require[1].robustness"),
        ({"extra": '[[require]]\nrobustness = 0.9\nthreat = "cabel"'}, "Did you mean 'cable'?"),
        ({"extra": '[[require]]\nrobustness = 0.9\ngoal = "miss"'}, "Did you mean 'miss-damage'?"),
        ({"extra": '[[require]]\nrobustness = 0.9\nclasses = ["crack"]'}, "Did you mean 'cracked'?"),
        ({"header": "seed = "}, "is not TOML"),
    ],
)
def test_invalid_audit_file_is_rejected_before_training(write_audit, options, message):
    result = run_command(write_audit(**options))
    assert result.exit_code == 2
    assert message in result.stderr
    assert "Traceback" not in result.output
    assert not st.calls


def test_help_and_name_errors_do_not_import_torch(write_audit):
    path = write_audit('attacks = ["seam"]')
    for arguments in (["--help"], ["run", str(path)]):
        command = [sys.executable, "-X", "importtime", "-m", "shaketable", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=False).stderr
        assert "typer" in imports
        assert " torch" not in imports


def test_reference_models_run_at_sensor_and_features(tmp_path):
    (tmp_path / "audit.toml").write_text("""
        model = [{ name = "frf-mlp", steps = 100 }]
        threat = [{ name = "features", at = "features", linf = 10 }, { name = "sensor", snr_db = 0 }]
        [matrix]
        attacks = [{ name = "saem", steps = 2 }]
        surrogates = [{ name = "frf-mlp", steps = 20 }]
        curve = 2
        [data]
        source = "frame-sim"
        tests = 4
        label_map = { baseline = "intact", "mass-*" = "intact", "column*" = "intact", "gap-*" = "damaged" }
        max_test_examples = 8
    """)
    results = st.audit(tmp_path / "audit.toml")
    assert [get_cell(results, "saem", threat=at).status for at in ("features", "sensor")] == ["not-applicable", "done"]
    assert [get_cell(results, "worst-case", threat=at).robustness for at in ("features", "sensor")] == [0, 0]
    assert results.threats[1].budget == "SNR 0 dB, channels 1, 2, 3, 4"
    assert {example.threat: bool(example.hertz) for example in results.adversarial_examples} == {
        "features": False,
        "sensor": True,
    }


def test_earlier_report_is_replaced_but_foreign_file_is_not(write_audit):
    path = write_audit("curve = 0")
    assert [run_command(path).exit_code for _ in range(2)] == [0, 0]
    (foreign_file := path.parent / "out/results.json").write_text("[1, 2]")
    assert "would be overwritten" in run_command(path).stderr
    assert foreign_file.read_text() == "[1, 2]"


def test_required_proof_decides_verdict(write_audit):
    extra = '[[require]]\nrobustness = 0.9\nevidence = "proved"'
    results = st.audit(write_audit('defenses = ["none", "plugins:add_backdoor"]\ncurve = 0', extra=extra))
    assert [(result.verdict, result.proved) for result in results.verdicts] == [("pass", 1), ("inconclusive", None)]
    assert [get_cell(results, "worst-case", defense=name).proved for name in ("none", "plugins:add_backdoor")] == [
        1,
        None,
    ]


def test_refuted_proof_is_error(write_audit, monkeypatch):
    def compute_unsound_bounds(model, ball, y, offsets, goals, *_):
        return torch.ones(len(y), len(goals)), None

    monkeypatch.setattr("shaketable.proofs.prover.compute_proved_scales", compute_unsound_bounds)
    results = st.audit(write_audit(linf=1.5))
    assert "both proved robust and broken" in get_cell(results, "worst-case").reason
    assert (get_cell(results, "worst-case").status, results.verdicts[0].verdict) == ("error", "inconclusive")
    with pytest.raises(AssertionError, match="both proved robust and broken"):
        st.assert_robust(torch.nn.Identity(), torch.ones(40, 1), [1] * 40, st.Linf(2), evidence="proved")


def test_small_test_set_warning_precedes_training(write_audit):
    stderr = run_command(write_audit(data="count = 28")).stderr
    assert stderr.index("too small for require[1]") < stderr.index("Training")
