"""Ranks every defence of the WDCNN on CWRU at three budgets, split by time and by load.

OMP_NUM_THREADS=1 python benchmarks/defenses.py CWRU_DIRECTORY [--defenses NAME ...] [--db DB ...]

Times are CPU time. The audits are cached under build/defenses, so an interrupted run resumes.
"""

import argparse
import json
import math
import time
from pathlib import Path
from unittest import mock

from tabulate import tabulate

import shaketable as st

DEFENSES = [
    "none",
    "adversarial-training",
    "trades",
    "robust-features",
    "smoothing",
    "lipschitz-distillation",
    "distillation",
    "generative-detector",
    "adversarial-training+generative-detector",
]
DECIBELS, SPLITS = (30, 25, 20), ("time", "load")

AUDIT = """\
[data]
source = "cwru"
path = {path}
split = "{split}"

[[model]]
name = "wdcnn"

[matrix]
defenses = {defenses}
attacks = ["auto"]
curve = 0
"""
THREAT = """
[[threat]]
name = "{db} dB"
snr_db = {db}
"""


def run_audit(arguments: argparse.Namespace, split: str, directory: Path):
    path = json.dumps(str(arguments.cwru.resolve()))
    text = AUDIT.format(path=path, split=split, defenses=json.dumps(arguments.defenses))
    directory.mkdir(parents=True, exist_ok=True)
    (file := directory / f"{split}.toml").write_text(text + "".join(THREAT.format(db=db) for db in arguments.db))
    # An audit records wall time. In this process, with the clock replaced, it records CPU time.
    with mock.patch("time.perf_counter", time.process_time):
        return st.audit(file, directory / split, workers=None)


def select_records(records, defense, db):
    return [record for record in records if (record.defense, record.threat) == (defense, f"{db} dB")]


def get_figures(results, defense, db):
    """Clean accuracy, worst case and proved fraction. Each is None where the audit has no such figure."""
    (cell,) = (
        record
        for record in select_records(results.cells, defense, db)
        if (record.attack, record.goal) == ("worst-case", "any")
    )
    return [cell.clean_accuracy, cell.robustness, cell.proved]


def format_costs(results, defense, db):
    subjects = select_records(results.tested_models, defense, db)
    return [
        cost
        for record in subjects
        for cost in (f"{record.training_seconds:.0f} s", f"{1e3 * record.inference_seconds:.2f} ms")
    ]


def format_percent(fraction):
    """Rounded down, as in a report."""
    return "" if fraction is None else f"{math.floor(1000 * fraction + 1e-9) / 10:.1f}"


def format_ranking(by_time, by_load, defenses, db):
    """The best worst case first, on the split by time."""
    rows = [
        [
            f"`{name}`",
            *map(format_percent, get_figures(by_time, name, db) + get_figures(by_load, name, db)),
            *format_costs(by_time, name, db),
        ]
        for name in sorted(defenses, key=lambda name: -(get_figures(by_time, name, db)[1] or 0))
    ]
    figures = ["clean", "worst case", "proved"]
    headers = ["defence", *figures, *(f"{figure}, other load" for figure in figures), "training", "a window"]
    return tabulate(rows, headers, "pipe", disable_numparse=True, colalign=["left", *["right"] * 8])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cwru", type=Path, help="the directory of the CWRU files")
    parser.add_argument("--defenses", nargs="+", choices=DEFENSES, default=DEFENSES, help="the rows to run")
    parser.add_argument("--db", nargs="+", type=int, default=DECIBELS, help="the budgets, as SNR in decibels")
    arguments = parser.parse_args()
    results = [run_audit(arguments, split, Path("build/defenses")) for split in SPLITS]
    for db in arguments.db:
        print(f"### {db} dB\n\n{format_ranking(*results, arguments.defenses, db)}\n")
