import io
import itertools
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console
from scipy.io import savemat

from shaketable.cli.starter import write_starter_files
from shaketable.data.manifest_inference import find_healthy_labels, guess_labels, guess_splits
from shaketable.errors import InputError
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.execution.plan import Plan


def run_init(data, directory):
    """The plan of the audit that was written, and what the user was told."""
    console = Console(file=io.StringIO())
    write_starter_files(data, directory, console)
    return Plan.from_config(AuditFile.from_path(directory / "audit.toml")), console.file.getvalue()


def write_recordings(directory, *names, **others):
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        savemat(directory / name, {"acc": np.random.default_rng(seed).normal(size=1300), "fs": 5000, **others})
    return directory


@pytest.mark.parametrize(
    ("names", "classes", "goal"),
    [
        (["N_1000_1.mat", "N_1200_1.mat", "B_1000_1.mat"], ("N", "B"), "miss-damage"),
        (["pump-ok1.mat", "pump-ok2.mat", "pump-worn1.mat"], ("ok", "worn"), "miss-damage"),
        (["raw/Healthy/1.mat", 'raw/outer, "big"/1.mat'], ("Healthy", 'outer, "big"'), "miss-damage"),
        (["inner.mat", "outer.mat"], ("inner", "outer"), "any"),
        (["baseline_1.mat", "baseline_2.mat"], ("baseline",), "false-alarm"),
    ],
)
def test_labels_come_from_directories_or_names(tmp_path, names, classes, goal):
    plan, told = run_init(write_recordings(tmp_path / "data", *names), tmp_path)
    assert (plan.data.classes, plan.data.rate, len(plan.data.recordings)) == (classes, 5000, len(names))
    assert plan.file.require[0].goal == goal
    assert "labels are a guess" in told


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("rig_A/normal_1 rig_A/inner_1 rig_B/normal_1", "normal inner normal"),
        ("rig1/Healthy/1 rig2/Healthy/1 rig2/cracked/1", "Healthy Healthy cracked"),
        ("rigA_healthy/1 rigB_healthy/1 rigB_inner/1", "healthy healthy inner"),
        ("pump_ok_1 big_fan_worn_1 fan_no_fault_2", "ok worn no_fault"),
        ("Beam_healthy/P-1 Beam_damaged_3/P-1 Beam_damaged_8/P-1", "Beam_healthy Beam_damaged_3 Beam_damaged_8"),
        ("K001/N15_H_1 K001/N15_V_1 KA01/N15_H_1", "K001 K001 KA01"),
        ("rig_A/normal_1 rig_B/normal_1", "normal normal"),
        ("a_train/1 b_train/1 a_test/1", "a b a"),
        ("train_data/a/1 test_data/b/1 val_1/a/1", "a b a"),
    ],
)
def test_labels_prefer_conditions(names, expected):
    assert guess_labels([Path(f"{name}.csv") for name in names.split()]).labels == expected.split()


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["Training set", "TEST", "val_1"], ["train", "test", "validation"]),
        (["test_rig/TrainData", "test_rig/testset"], ["train", "test"]),
        (["train", "valid"], ["train", "test"]),
        (["test_1", "test_2"], [None, None]),
        (["test_rig", "valve"], [None, None]),
        (["train", "train"], [None, None]),
    ],
)
def test_splits_come_from_directories(directories, expected):
    assert guess_splits([Path(directory, "1.csv") for directory in directories]) == expected


def test_healthy_labels_are_recognised():
    healthy = ["0_normal", "BeamHealthy", "Beam_healthy2", "fault-free", "no damage"]
    damaged = ["abnormal", "not_ok", "Unhealthy", "inner_normal_load", "health_monitoring", "broken"]
    assert find_healthy_labels(healthy + damaged) == healthy


def test_split_directories_reach_the_audit(tmp_path):
    names = [f"{part}_data/rig/Beam_{state}/1.mat" for part in ("train", "test") for state in ("healthy", "cut")]
    plan, _ = run_init(write_recordings(tmp_path / "data", *names), tmp_path)
    assert (plan.data.classes, plan.data.healthy) == (("Beam_healthy", "Beam_cut"), (0,))
    assert all("test_data" in plan.data.recordings[index] for index in plan.data.test.groups)
    checks = re.findall("# CHECK: (.*?) (?:is|are) a guess", (tmp_path / "audit.toml").read_text())
    assert checks == ["The split", "The labels", "The window, 64 samples,", "What is healthy"]


def test_unitless_time_columns_keep_their_own_rates(tmp_path):
    (tmp_path / "data").mkdir()
    for name, rate in (("ok", 1000), ("worn", 2000)):
        table = np.c_[np.arange(2 * rate) / rate, np.random.default_rng(rate).normal(size=2 * rate)]
        np.savetxt(tmp_path / "data" / f"{name}.csv", table, delimiter=",", header="time,accel", comments="")
    plan, output = run_init(tmp_path / "data", tmp_path)
    assert "1 were resampled from 2000 Hz" in plan.data.description
    assert "states no unit" in output


def test_frequency_axis_selects_frequency_domain(tmp_path):
    generator = np.random.default_rng(0)
    for label, index in itertools.product(("Beam_healthy", "Beam_damaged"), range(5)):
        (directory := tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
        table = np.c_[np.arange(1, 65) / 2, generator.normal(size=(64, 2))]
        np.savetxt(directory / f"{index}.txt", table, delimiter="\t", header="Frequency\tMagnitude\tPhase", comments="")
    plan, output = run_init(tmp_path / "data", tmp_path)
    assert (plan.data.test.x.shape[1:], plan.data.frequencies[-1], plan.data.rate) == ((1, 64), 32, None)
    assert 'domain = "frequency" is a guess' in output


def test_every_guess_is_marked(tmp_path):
    data = write_recordings(tmp_path / "data", "ok.mat", "worn.mat", current=np.random.default_rng(9).normal(size=1300))
    (data / "broken.wav").write_text("RIFF")
    np.save(data / "worn2.npy", np.random.default_rng(8).normal(size=1300))
    _, told = run_init(data, tmp_path)
    for guess in ("acc is a guess, and it also has current", "broken.wav", "5000 Hz, is a guess for worn2.npy"):
        assert guess in told
        assert guess in (tmp_path / "audit.toml").read_text()


def test_budget_is_proposed_with_its_reason(tmp_path):
    """The damaged tone is twice the healthy one, so their spectra are 6 dB apart. The noise is 40 dB below it."""
    tone, generator = 2**0.5 * np.sin(np.arange(512) * np.pi / 8), np.random.default_rng(0)
    x = np.repeat([0.5, 1], 100)[:, None, None] * tone + generator.normal(0, 0.01, (200, 1, 512))
    np.savez(tmp_path / "windows.npz", x=x, y=np.repeat(["ok", "worn"], 100))
    plan, _ = run_init(tmp_path / "windows.npz", tmp_path)
    assert plan.file.threat[0].snr_db == (40 + 12) / 2
    text = (tmp_path / "audit.toml").read_text()
    assert "# The limit is 12 dB below the signal" in text
    assert "# The noise floor of the recordings is 40 dB below the signal" in text


def test_single_damaged_class_is_handled(tmp_path):
    with pytest.raises(InputError, match="one class"):
        run_init(write_recordings(tmp_path / "data", "worn_1.mat", "worn_2.mat"), tmp_path)


def test_features(tmp_path):
    np.savez(tmp_path / "f.npz", x=np.random.default_rng(0).normal(size=(40, 4)), y=["ok", "worn"] * 20)
    plan, _ = run_init(tmp_path / "f.npz", tmp_path)
    assert (list(plan.models), plan.data.rate, plan.data.healthy) == (["mlp"], None, (0,))


def test_init_without_data_uses_simulation(tmp_path):
    write_starter_files(None, tmp_path, Console(file=io.StringIO()))
    text = re.sub(r"^# (\[\[model|\w+ = )", r"\1", (tmp_path / "audit.toml").read_text(), flags=re.MULTILINE)
    file = AuditFile.model_validate(tomllib.loads(text))
    assert (file.data.name, len(file.model)) == ("bearing-sim", 2)


@pytest.mark.parametrize("name", ["audit.toml", "recordings.csv"])
def test_nothing_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="never overwritten"):
        run_init(write_recordings(tmp_path / "data", "ok.mat", "worn.mat"), tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.glob("*.*")] == [(name, "mine")]


def test_a_manifest_is_used_as_it_is(tmp_path):
    write_recordings(tmp_path, "1.mat", "2.mat")
    (tmp_path / "recordings.csv").write_text("file;label\n1.mat;normal\n2.mat;worn\n")
    assert run_init(tmp_path, tmp_path)[0].data.classes == ("normal", "worn")


@pytest.mark.parametrize(("name", "rate", "healthy"), [("uestc", 20_000, "N"), ("cwru", 12_000, "healthy")])
def test_real_directories(shared_data, tmp_path, name, rate, healthy):
    data = run_init(shared_data / name, tmp_path)[0].data
    assert (data.rate, data.classes[0], data.healthy) == (rate, healthy, (0,))
