"""Alarm rules through the entry points, on a linear model whose minimum budgets are known."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.io import wavfile
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

import shaketable as st
from shaketable.core.examples import Dataset, Examples
from shaketable.data.options import limit_test_runs
from shaketable.errors import InputError
from shaketable.harness.config.alarm_rules import load_audit_data
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.verification import verify
from shaketable.records.results import AlarmRule, Delay
from shaketable.reports.comparison import compare

WINDOW, RATE = 8, 100
# Each window's Linf distance to the decision boundary, in units of the budget. A negative one is already wrong.
HEALTHY = [3, 3, 3, 0.5, -1, 0.7, 3, 3, 3, 3, 2, 3, 0.5, 1.5, 3, 3, 3]  # the false alarm straddles two sequences
DAMAGED = [0.2, -1, 3, 0.6, 3, 3, 0.5, 2, 1.5, 3, 3, 3, 3, 0.4, 0.3, 0.8, 3]  # the remainder is hidden too
EXPECTED_SCALES = {"false-alarm": [3, 0.7, 2], "miss-damage": [0.6, 2, 0.8]}
EXPECTED_SCALES["any"] = [*EXPECTED_SCALES["miss-damage"], *EXPECTED_SCALES["false-alarm"]]
X = np.repeat(np.float32([*DAMAGED, *np.negative(HEALTHY)])[:, None, None] / 10, WINDOW, axis=2)
Y = np.repeat([1, 0], len(DAMAGED))
X[Y == 1] += np.resize(np.float32([0.25, -0.25]), WINDOW)  # a tone, which does not change the logits
THREAT, OPTIONS = st.Linf(0.1), {"healthy": [0], "groups": Y, "alarm_rule": (3, 5)}

MODEL_SOURCE = """
import torch

def build():
    linear = torch.nn.Linear(8, 2, bias=False)
    linear.weight.data = torch.tensor([[-1.0], [1.0]]).repeat(1, 8)
    return torch.nn.Sequential(torch.nn.Flatten(), linear)
"""
AUDIT_SOURCE = """
data = { source = "files", path = "recordings", split = "test", window = 8, healthy = ["healthy"] }
threat = [{ name = "sensor", linf = 0.1 }]
require = [{ goal = "miss-damage", robustness = 0.5 }, { goal = "false-alarm", robustness = 0.5 }]

[[model]]
name = "deployed"
load = "alarm_model:build"
classes = ["healthy", "damaged"]
alarm_rule = { at_least = 3, of = 5 }
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("alarms")
    for label, name in enumerate(["healthy", "damaged"]):
        (directory / "recordings" / name).mkdir(parents=True)
        wavfile.write(directory / "recordings" / name / "0.wav", RATE, X[label == Y].ravel())
    (directory / "alarm_model.py").write_text(MODEL_SOURCE)
    (directory / "audit.toml").write_text(AUDIT_SOURCE)
    return directory


@pytest.fixture(scope="module")
def model(directory):
    return runpy.run_path(directory / "alarm_model.py")["build"]()


@pytest.fixture(scope="module")
def results(directory):
    return st.audit(directory / "audit.toml", directory / "report", progress=False)


def get_worst_cell(results, goal):
    return next(cell for cell in results.cells if (cell.attack, cell.goal) == ("worst-case", goal))


@pytest.mark.parametrize("goal", EXPECTED_SCALES)
def test_python_entry_points_match_closed_form(model, goal):
    expected = np.array(EXPECTED_SCALES[goal])
    outcome = st.evaluate(model, X, Y, THREAT, goal=goal, **OPTIONS)
    proof = st.prove(model, X, Y, THREAT, goal, **OPTIONS)
    margin = st.safety_margin(model, X, Y, THREAT, goal, **OPTIONS)
    assert outcome.robust[outcome.applies].tolist() == proof.proved[proof.applies].tolist() == (expected > 1).tolist()
    assert margin.scale[margin.applies] == pytest.approx(expected, rel=0.02)
    assert (outcome.examples, outcome.clean_accuracy) == (len(expected), 1)
    assert "sequences" in repr(outcome)


@pytest.mark.parametrize("goal", EXPECTED_SCALES)
def test_audit_cells_match_closed_form(results, goal):
    cell, expected = get_worst_cell(results, goal), np.array(EXPECTED_SCALES[goal])
    assert (cell.examples, len(cell.failed_indices)) == (len(expected), (expected <= 1).sum())
    assert cell.robustness == cell.proved == pytest.approx((expected > 1).mean())
    assert sorted(cell.curve.broken_at) == pytest.approx(sorted(expected), rel=0.02)
    assert (np.array(cell.curve.proved_to) <= cell.curve.broken_at).all()


def test_detection_delay_is_reported_in_windows_and_seconds(results, directory):
    (delay,) = get_worst_cell(results, "miss-damage").alarm.delays
    assert (delay.clean.windows, delay.attacked) == (4, Delay(windows=6, longest_silence=6))
    assert delay.proved == delay.attacked
    for name in ("report.html", "tables.md"):
        assert "Under attack, the first alarm took 6 windows (0.48 s)" in (directory / "report" / name).read_text()


def test_every_format_states_the_rule(results, directory):
    texts = {path.name: path.read_text() for path in (directory / "report").glob("[!.]*.*")}
    texts["report.html"] = texts["report.html"].partition('id="verdicts"')[0]
    for name in ("report.html", "tables.md", "tables.tex", "summary.md", "junit.xml"):
        assert "at least 3 of 5 consecutive windows" in texts[name]
        assert "sequences of 5 windows" in texts[name]
    assert "3 of 5" in texts["cells.csv"]


def test_assert_robust_gives_the_verdict_of_the_audit(model, results):
    with pytest.raises(AssertionError, match="Of 3 sequences") as error:
        st.assert_robust(model, X, Y, THREAT, 0.5, goal="miss-damage", **OPTIONS)
    assert all(reason in str(error.value) for reason in results.verdicts[0].reasons)


def test_verify_detects_a_shortened_delay(results, directory, tmp_path):
    assert verify(directory / "report", directory / "audit.toml").differences == []
    report = Path(shutil.copytree(directory / "report", tmp_path / "report"))
    stored = json.loads((report / "results.json").read_text())
    next(cell for cell in stored["cells"] if cell["alarm"] and cell["alarm"]["delays"])["alarm"]["delays"][0][
        "attacked"
    ]["windows"] = 4
    (report / "results.json").write_text(json.dumps(stored))
    differences = verify(report, directory / "audit.toml").differences
    assert any("attacked windows: the results say 4, and the evidence gives 6" in text for text in differences)


def test_compare_pairs_sequences_and_refuses_another_rule(results):
    changes = {(change.goal, change.only_class): change.new for change in compare(results, results).changes}
    assert changes == pytest.approx(
        {("any", None): 0.5, ("miss-damage", None): 1 / 3, ("false-alarm", None): 2 / 3}
        | {("any", "damaged"): 1 / 3, ("any", "healthy"): 2 / 3}
    )
    cells = tuple(cell.copy_with(alarm_rule=AlarmRule(at_least=2, of=5)) for cell in results.cells)
    with pytest.raises(InputError, match="was 3 of 5; it is now 2 of 5"):
        compare(results, results.copy_with(cells=cells))


def test_one_of_one_rule_equals_no_rule(model):
    expected = st.evaluate(model, X, Y, THREAT, healthy=[0], groups=Y)
    actual = st.evaluate(model, X, Y, THREAT, **OPTIONS | {"alarm_rule": (1, 1)})
    assert (actual.robust.tolist(), actual.interval) == (expected.robust.tolist(), expected.interval)


@pytest.mark.parametrize(("goal", "expected"), [("miss-damage", 1), ("false-alarm", 0)])
def test_detector_rejection_counts_towards_the_alarm(model, goal, expected):
    class RejectingModel(torch.nn.Module):
        def forward(self, x):
            return st.Reading(model(x), 10 + x.mean((1, 2)))

    assert st.evaluate(RejectingModel(), X, Y, THREAT, "noise", goal, **OPTIONS).robustness == expected


def test_loader_may_shuffle_but_not_omit_or_reorder_windows(model):
    dataset = TensorDataset(*map(torch.from_numpy, (X, Y, Y)))

    def prove_loader(loader):
        return st.prove(model, loader, THREAT, "false-alarm", healthy=[0], alarm_rule=(3, 5)).share

    assert prove_loader(DataLoader(dataset, 4, shuffle=True)) == pytest.approx(2 / 3)
    assert prove_loader(Subset(dataset, range(17, 34))) == pytest.approx(2 / 3)
    for loader in (
        Subset(dataset, range(33, -1, -1)),
        DataLoader(dataset, sampler=SubsetRandomSampler(range(0, 34, 2))),
    ):
        with pytest.raises(InputError, match="omits or reorders"):
            prove_loader(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"groups": None}, "Give groups"), ({"alarm_rule": (6, 5)}, "exceeds of=5"), ({"alarm_rule": (3, 18)}, "has 17")],
)
def test_invalid_options_are_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        st.evaluate(model, X, Y, THREAT, **OPTIONS | options)


def test_split_variable_that_scatters_test_windows_is_refused(tmp_path):
    labels, x = np.tile(np.repeat(["healthy", "damaged"], 12), 2), np.random.default_rng(0).normal(size=(48, 1, 64))
    source = AUDIT_SOURCE.replace('"recordings", split = "test", window = 8', '"windows.npz", rate = 100')
    (path := tmp_path / "audit.toml").write_text(source)
    file = AuditFile.from_path(path)

    def load_data(is_test):
        split = np.where(is_test, "test", "train")
        np.savez(tmp_path / "windows.npz", x=x, label=labels, group=np.arange(48) // 24, split=split)
        return load_audit_data(file, file.data.bind_options(tmp_path, seed=0))

    assert len(load_data(np.arange(48) % 12 >= 6).test) == 24
    with pytest.raises(InputError, match="recording '0' examples of another split lie between"):
        load_data(np.arange(48) % 2 == 0)


def test_selecting_a_model_without_a_rule_keeps_the_test_set(directory, tmp_path):
    source = AUDIT_SOURCE.replace("window = 8", "window = 8, max_test_examples = 12") + '[[model]]\nname = "mlp"'
    (path := tmp_path / "audit.toml").write_text(source)
    file = AuditFile.from_path(path)
    selected = file.select_rows(file.rows[1:])
    expected, actual = (load_audit_data(item, item.data.bind_options(directory, seed=0)) for item in (file, selected))
    assert [model.title for model in selected.model] == ["mlp"]
    assert actual.checksum == expected.checksum


@pytest.mark.parametrize("max_count", [10, 23, 90, 200])
def test_max_test_examples_keeps_contiguous_runs(max_count):
    groups = torch.arange(8).repeat_interleave(torch.tensor([5, 60, 7, 40, 33, 5, 90, 21]))
    test = Examples(torch.arange(len(groups))[:, None], groups % 2, groups)
    metadata = {"classes": ("a", "b"), "healthy": (0,), "recordings": (), "rate": None, "description": ""}
    selected = limit_test_runs(Dataset(train=test[:0], validation=test[:0], test=test, **metadata), max_count, 5).test
    runs = [selected.x[selected.groups == group, 0] for group in selected.groups.unique()]
    assert len(selected) <= max_count
    assert selected.y.unique().tolist() == [0, 1]
    assert all(len(run) >= 5 and (run.diff() == 1).all() for run in runs)


def test_example_on_uestc_recordings(shared_data, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "examples/alarm_rule", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "argv", ["prepare.py", str(shared_data / "uestc")])
    runpy.run_path(str(tmp_path / "prepare.py"))
    text = (
        (tmp_path / "audit.toml").read_text().replace("[data]", "[matrix]\ncurve = 0\n[data]\nmax_test_examples = 20")
    )
    (tmp_path / "audit.toml").write_text(text.replace("[[model]]", "[[model]]\nsteps = 40"))
    cell = get_worst_cell(st.audit(tmp_path / "audit.toml", progress=False), "miss-damage")
    assert (cell.examples, len(cell.alarm.delays), cell.proof.method) == (3, 3, "lipschitz")
    assert [delay.clean.windows for delay in cell.alarm.delays] == [3, 3, 3]
