"""Continuous targets from ready-made files and manifests."""

import numpy as np
import pandas as pd
import pytest

from shaketable.data.files import files
from shaketable.errors import InputError

MACHINES = np.repeat([f"m{index}" for index in range(10)], 6)
LIFE = np.tile(np.linspace(1, 0, 6), 10) + np.repeat(np.arange(10), 6)


def check_split(data):
    """The mean of each example is its true value."""
    machines = [{data.recordings[group] for group in part.groups} for part in (data.train, data.validation, data.test)]
    assert list(map(len, machines)) == [5, 1, 4]
    assert len(set.union(*machines)) == 10
    for part in (data.train, data.validation, data.test):
        np.testing.assert_allclose(part.x.flatten(1).mean(1), part.values, atol=0.02)
        assert not part.y.any()
    assert data.training_mean == pytest.approx(float(data.train.values.mean()))


def make_signals(length):
    noise = np.random.default_rng(0).normal(scale=0.005, size=(len(LIFE), length))
    return (noise + LIFE[:, None]).astype(np.float32)


@pytest.mark.parametrize("suffix", [".npz", ".csv"])
def test_ready_made_values_are_split_by_group(suffix, tmp_path):
    path, x = tmp_path / f"life{suffix}", make_signals(4)
    if suffix == ".npz":
        np.savez(path, x=x, life=LIFE, machine=MACHINES)
    else:
        pd.DataFrame(x, columns=list("abcd")).assign(life=LIFE, machine=MACHINES).to_csv(path, index=False)
    data = files(path=path, target="life", group="machine", split="group")
    check_split(data)
    assert data.test.x.shape == (24, 4)


def test_manifest_snapshots_of_one_machine_count_as_one_recording(tmp_path):
    for index, signal in enumerate(make_signals(64)):
        np.save(tmp_path / f"{index}.npy", signal)
    table = pd.DataFrame({"file": [f"{index}.npy" for index in range(60)], "label": LIFE, "group": MACHINES})
    table.to_csv(tmp_path / "manifest.csv", index=False)
    data = files(manifest=tmp_path / "manifest.csv", rate=100, window=64, target="label", split="group")
    check_split(data)
    assert len(data.train) == 30


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({}, {"split": "time"}, "split by whole machines"),
        ({}, {"group": None}, "split by whole machines"),
        ({}, {"group": "bearing"}, "no column or variable 'bearing'"),
        ({}, {"healthy": "new"}, "does not go with healthy"),
        ({}, {"target": None, "label": "life"}, "name it with target"),
        ({"life": np.where(LIFE > 9, np.inf, LIFE)}, {}, "not a finite number"),
        ({"life": MACHINES}, {}, "not a finite number"),
        ({"split": np.tile(["train", "test"], 30)}, {}, "both sides of the split"),
    ],
)
def test_invalid_continuous_data_is_refused(arrays, options, message, tmp_path):
    np.savez(tmp_path / "life.npz", **{"x": make_signals(4), "life": LIFE, "machine": MACHINES} | arrays)
    with pytest.raises(InputError, match=message):
        files(path=tmp_path / "life.npz", **{"target": "life", "group": "machine", "split": "group"} | options)
