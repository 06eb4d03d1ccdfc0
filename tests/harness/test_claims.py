"""A verdict claims only what was tested, and is the same from ``audit`` and ``assert_robust``."""

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import shaketable as st
from shaketable.cli.main import app
from shaketable.harness import assertion
from shaketable.harness.config.user_code import use_import_directory
from shaketable.harness.runner import searches
from shaketable.harness.runner.attack_runner import AttackRunner

MODELS = """
import os
import torch
from torch import nn
import shaketable as st
from shaketable.core.examples import Dataset, Examples

def make_data():
    y = torch.arange(120) % 2
    x = (2.0 * y - 1)[:, None] * torch.linspace(0.6, 1.4, 120)[:, None].repeat(1, 2)
    return Dataset(train=Examples(x, y), validation=Examples(x, y), test=Examples(x, y), classes=("ok", "cracked"),
                   healthy=(0,), recordings=(), rate=None, description="Two levels.", simulated=True)

class Linear(nn.Module):
    def forward(self, x):
        return x.mean(1, keepdim=True)

class Rounded(nn.Module):
    def forward(self, x):
        return (8 * x).round().mean(1, keepdim=True)

class Overloaded(nn.Module):
    def forward(self, x):
        return x.mean(1, keepdim=True) - 100 * (x[:, :1] - float(os.environ["MODEL_" + "limit".upper()])).relu()

@st.Profile(max_chunk_elements=80)
def crash_in_second_chunk(scenario):
    if scenario.ball.x.abs().min() > 0.8:
        raise KeyError("second chunk")
    return -scenario.ball.x.sign()
"""


@pytest.fixture
def write_audit(tmp_path):
    (tmp_path / "claim_models.py").write_text(MODELS)

    def write_audit(model="Linear", threat="linf = 0.3", matrix="", goal="any", extra=""):
        (path := tmp_path / "audit.toml").write_text(
            f'[data]\nsource = "claim_models:make_data"\n[[model]]\nname = "deployed"\nload = "claim_models:{model}"\n'
            f'{extra}\n[matrix]\n{matrix}\n[[threat]]\nname = "sensor"\n{threat}\n'
            f'[[require]]\nrobustness = 0.9\ngoal = "{goal}"\n'
        )
        return path

    return write_audit


def raise_error(scenario):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("model", "budget", "goal", "expected"),
    [
        ("Linear", 0.3, "miss-damage", "pass"),
        ("Linear", 0.66, "any", "inconclusive"),
        ("Rounded", 0.9, "miss-damage", "fail"),
    ],
)
def test_assert_robust_matches_audit(write_audit, monkeypatch, model, budget, goal, expected):
    calls, results, run, decide = [], [], AttackRunner.run_attack, assertion.RowOutcomes.decide_requirement

    def record_run(runner, attack, name, attacker, goal, **options):
        outcome = run(runner, attack, name, attacker, goal, **options)
        calls.append((name, goal, outcome.robust.tobytes(), outcome.sizes.tobytes()))
        return outcome

    def record_result(row, requirement):
        results.append(decide(row, requirement))
        return results[-1]

    monkeypatch.setattr(AttackRunner, "run_attack", record_run)
    monkeypatch.setattr(assertion.RowOutcomes, "decide_requirement", record_result)
    path = write_audit(model, f"linf = {budget}", goal=goal)
    assert st.audit(path, progress=False).verdicts[0].verdict == expected
    audit_calls, audit_result = set(calls), results[-1]
    calls.clear()
    with use_import_directory(path.parent):
        import claim_models

        data, verdict = claim_models.make_data(), "pass"
        options = {"goal": goal, "healthy": [0], "classes": data.classes}
        try:
            st.assert_robust(getattr(claim_models, model)(), data.test.x, data.test.y, st.Linf(budget), **options)
        except AssertionError as error:
            verdict = str(error).partition(":")[0]
    assert verdict == expected
    if expected == "fail":
        assert [call[:2] for call in calls] == [("auto", "any"), ("auto", goal)]  # the second reuses the first
        assert set(calls) < audit_calls
    else:
        assert (set(calls), results[-1]) == (audit_calls, audit_result)


def test_assert_robust_returns_successful_signals_and_takes_run_length():
    x, y = torch.tensor([[0.1]] + [[1.0]] * 59 + [[-1.0]] * 20), [1] * 60 + [0] * 20
    outcome = st.assert_robust(nn.Identity(), x, y, st.Linf(0.2), 0.5, groups=np.arange(80) % 8, run_length=1)
    assert np.flatnonzero(~outcome.robust).tolist() == [0]
    assert -0.1001 <= outcome.adversarial[0, 0] <= 0
    with pytest.raises(st.InputError, match="run_length"):
        st.assert_robust(nn.Identity(), x, y, st.Linf(0.2), run_length=0)


def test_failed_curve_search_blocks_proved_pass(write_audit, monkeypatch, tmp_path):
    monkeypatch.setattr(searches, "find_minimum_perturbation", raise_error)
    result = CliRunner().invoke(app, ["run", str(write_audit()), "--out", str(tmp_path / "out")])
    assert result.exit_code == 3
    with pytest.raises(AssertionError, match=r"(?s)^inconclusive.*curve ended in an error: KeyError"):
        st.assert_robust(nn.Identity(), torch.tensor([[1.0], [-1.0]] * 40), [1, 0] * 40, st.Linf(0.1))


@pytest.mark.parametrize(("budget", "expected"), [(0.3, "inconclusive"), (1.0, "fail")])
def test_failed_retry_blocks_pass_and_keeps_first_run(write_audit, monkeypatch, budget, expected):
    monkeypatch.setattr(searches, "thorough_auto", raise_error)
    monkeypatch.setattr(searches, "find_stronger_attack", lambda *_: "beaten")
    (verdict,) = st.audit(write_audit(threat=f"linf = {budget}", matrix="curve = 0"), progress=False).verdicts
    assert verdict.verdict == expected
    assert any("retry of auto ended in an error" in reason for reason in verdict.reasons)


@pytest.mark.parametrize("auto_raises", [False, True])
def test_successes_of_earlier_chunks_count(write_audit, monkeypatch, tmp_path, auto_raises):
    def do_nothing(scenario):
        return torch.zeros_like(scenario.ball.x)

    monkeypatch.setattr("shaketable.attacks.auto.auto", raise_error if auto_raises else do_nothing)
    monkeypatch.setattr(searches, "thorough_auto", do_nothing)
    path = write_audit(threat="linf = 1.0", matrix='curve = 0\nattacks = ["claim_models:crash_in_second_chunk"]')
    results = st.audit(path, tmp_path / "out", progress=False)
    (verdict,) = results.verdicts
    assert (verdict.verdict, verdict.robustness) == ("fail", 0.5)  # the first chunk of each goal has every |x| < 1
    assert {cell.status for cell in results.cells if "crash" in cell.attack and cell.goal == "any"} == {"error"}
    assert st.verify(tmp_path / "out", path).differences == []


def test_untested_user_model_is_inconclusive_beside_tested_model(write_audit):
    reference_model = '[[model]]\nname = "mlp"\nsteps = 5\nnormalize = "training"'
    results = st.audit(write_audit(threat="poison = 0.05", extra=reference_model), progress=False)
    verdicts = {verdict.model: verdict for verdict in results.verdicts}
    assert (verdicts["deployed"].verdict, verdicts["deployed"].robustness) == ("inconclusive", None)
    assert verdicts["mlp"].robustness is not None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threat": "poison = 0.008"}, "120 training examples rounds down to 0"),
        ({"threat": "linf = 1\nchannels = [false, true]"}, r"threat\[1\].channels: expected numbers"),
        ({"threat": "linf = true"}, r"threat\[1\].linf: expected numbers"),
        ({"matrix": "curve = false"}, "matrix.curve: expected numbers"),
        ({"matrix": 'attacks = [{ name = "pgd", steps = true }]'}, "option 'steps': expected numbers"),
    ],
)
def test_invalid_number_is_rejected(write_audit, options, message):
    with pytest.raises(st.InputError, match=message):
        st.audit(write_audit(**options), progress=False)


def test_cached_pass_is_reused_until_environment_changes_model(write_audit, monkeypatch, tmp_path):
    path, run, search_counts, verdicts = write_audit("Overloaded", matrix="curve = 0"), AttackRunner.run_attack, [], []

    def count_run(*arguments, **options):
        search_counts[-1] += 1
        return run(*arguments, **options)

    monkeypatch.setattr(AttackRunner, "run_attack", count_run)
    for limit in ("10", "10", "1.41"):  # no clean example reaches either limit
        monkeypatch.setenv("MODEL_LIMIT", limit)
        search_counts.append(0)
        verdicts.append(st.audit(path, store=tmp_path / "store", progress=False).verdicts[0].verdict)
    assert verdicts == ["pass", "pass", "fail"]
    assert [count > 0 for count in search_counts] == [True, False, True]
