"""The pytest plugin, tested by running pytest."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import shaketable as st

PARTS = """
from pathlib import Path
import torch
from shaketable.core.examples import Dataset, Examples

def levels():
    y = torch.arange(100) % 2
    part = Examples(2.0 * y[:, None] - 1, y)
    return Dataset(train=part[:0], validation=part[:0], test=part, classes=("ok", "cracked"), healthy=(0,),
                   recordings=(), rate=None, description="Two levels.")

def sign(data, generator):
    with Path(__file__).with_name("trained").open("a") as log:
        log.write("x")
    return torch.nn.Identity()
"""
AUDIT = """
data = { source = "parts:levels" }
model = [{ name = "parts:sign", label = "sign" }]
matrix = { defenses = ["none", "distillation"], curve = 0 }
threat = [{ name = "faint", linf = 0.5 }, { name = "loud", linf = 2 }]
require = [{ robustness = 0.9 }, { robustness = 0.999, threat = "faint", defense = "none" }]
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    (tmp_path / "pump.audit.toml").write_text(AUDIT)

    def run(*arguments, python=()):
        command = [sys.executable, *python, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize("workers", [(), ("-n", "2")], ids=["alone", "xdist"])
def test_one_item_per_verdict_and_single_training(run, tmp_path, workers):
    output = run(*workers, "--junitxml=junit.xml", "--shaketable-report=report").stdout
    cases = {
        case.get("name"): [child.tag for child in case if child.tag != "properties"]
        for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    }
    assert cases == {
        "sign-none-faint-any": [],
        "sign-none-loud-any": ["failure"],
        "sign-none-faint-any-2": ["failure"],
        "sign-distillation-faint-any": ["skipped"],
        "sign-distillation-loud-any": ["skipped"],
    }
    assert (tmp_path / "trained").read_text() == "x"
    assert "0 of 100 examples stayed robust" in output
    assert "97.0% to 100.0%" in output.partition("= shaketable =")[2]
    assert len(json.loads((tmp_path / "report/results.json").read_text())["verdicts"]) == 3


def test_selecting_tests_narrows_the_work(run):
    result = run("-x", "-k", "none-faint and not any-2")
    assert (result.returncode, "1 passed" in result.stdout, "loud" in result.stdout) == (0, True, False)


def test_a_bad_audit_file_is_a_plain_error(run, tmp_path):
    (tmp_path / "audit_b.toml").write_text(AUDIT.replace("linf = 2", "lnif = 2"))
    result = run()
    assert result.returncode == pytest.ExitCode.INTERRUPTED
    assert "Did you mean 'linf'?" in result.stdout
    assert "Traceback" not in result.stdout


def test_collection_imports_are_minimal(run, tmp_path):
    collected = run("--collect-only", "-s", python=["-X", "importtime"])
    assert "5 tests collected" in collected.stdout
    assert " torch" not in collected.stderr

    (tmp_path / "pump.audit.toml").unlink()
    (tmp_path / "audit.toml").write_text("[advisories]\nignore = []")
    (tmp_path / "test_other.py").write_text(
        "import sys\ndef test(): assert not {'torch', 'shaketable'} & set(sys.modules)"
    )
    assert run().returncode == 0


X = torch.tensor([[-1.0]] * 60 + [[1.0]] * 30 + [[0.2]] * 10)
Y = ["ok"] * 60 + ["cracked"] * 40
OPTIONS = {"classes": ["ok", "cracked"], "healthy": ["ok"]}


def test_assert_robust_passes_only_on_pass():
    assert st.assert_robust(nn.Identity(), X, Y, st.Linf(0.1), at_least=0.9, **OPTIONS).robustness == 1
    assert st.assert_robust(nn.Identity(), X, Y, st.Linf(0.5), only=["ok"], **OPTIONS).robustness == 0.9
    for options, cause in [
        ({"at_least": 0.99}, "inconclusive.*299 would do"),
        ({"groups": torch.arange(100) // 10, "population": "new-recordings"}, "inconclusive.*too few recordings"),
    ]:
        with pytest.raises(AssertionError, match=f"(?s){cause}"):
            st.assert_robust(nn.Identity(), X, Y, st.Linf(0.1), **options, **OPTIONS)
    with pytest.raises(st.InputError, match="at_least"):
        st.assert_robust(nn.Identity(), X, Y, st.Linf(0.1), at_least=90, **OPTIONS)


def test_assertion_message_includes_auto():
    with pytest.raises(AssertionError) as failure:
        st.assert_robust(
            nn.Identity(), X, Y, st.Linf(0.5), goal="miss-damage", attack=lambda s: 0 * s.ball.x, **OPTIONS
        )
    assert str(failure.value).splitlines()[:4] == [
        "fail: robustness is 75.0% (61.2% to 85.7%) at Linf 0.5, and 90% is required, with 95% confidence.",
        "Goal: miss-damage (damage called healthy).",
        "Of 40 examples, 0 were wrong with no attack, and auto broke 10, <lambda> broke 0.",
        "Classes with failures: 'cracked' (10 of 40).",
    ]
