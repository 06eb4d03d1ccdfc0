"""Damaged booster files, on which the libraries' own parsers abort, crash or loop."""

import re

import lightgbm
import numpy as np
import pytest
import xgboost

from shaketable.errors import InputError
from shaketable.models.trees.files import load_booster

X = np.random.default_rng(0).standard_normal((100, 3))
Y = X[:, 0] + X[:, 1] > 0
LIGHTGBM = lightgbm.train({"objective": "binary", "verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, Y), 2)
XGBOOST = xgboost.train({"objective": "binary:logistic", "nthread": 1}, xgboost.DMatrix(X, Y), 2)
CONTENTS = {
    "txt": LIGHTGBM.model_to_string().encode(),
    **{suffix: bytes(XGBOOST.save_raw(suffix)) for suffix in ("json", "ubj")},
}


@pytest.mark.parametrize(
    ("suffix", "pattern", "replacement"),
    [
        ("txt", rb"left_child=-?\d+", b"left_child=0"),
        ("txt", rb"right_child=-?\d+", b"right_child=-999999"),
        ("txt", rb"split_feature=\d", b"split_feature=999999"),
        ("txt", rb"leaf_value=", b"leaf_"),
        ("json", rb'"left_children":\[1', b'"left_children":[0'),
        ("json", rb'"split_indices":\[\d', b'"split_indices":[9999999'),
        ("ubj", rb"\0\0\0\x05model", b"9\0\0\x05model"),
        ("ubj", rb"split_indices\[\$l#L\0\0\0\0\0", b"split_indices[$l#L\0\0\0\0\x39"),
    ],
)
def test_damaged_booster_file_raises_input_error(tmp_path, suffix, pattern, replacement):
    (path := tmp_path / f"model.{suffix}").write_bytes(re.sub(pattern, replacement, CONTENTS[suffix], count=1))
    with pytest.raises(InputError, match=f"model.{suffix} cannot be read"):
        load_booster(path)


@pytest.mark.parametrize(
    "content",
    [CONTENTS["txt"].replace(b"\n", b"\r\n"), CONTENTS["txt"].partition(b": gbdt")[0]],
    ids=["crlf", "truncated-parameters"],
)
def test_lightgbm_file_with_intact_trees_is_read(tmp_path, content):
    (path := tmp_path / "model.txt").write_bytes(content)
    np.testing.assert_allclose(load_booster(path).predict_proba(X)[:, 1], LIGHTGBM.predict(X))
