"""Copies the UESTC bearing recordings, and lists them in a manifest: python prepare.py UESTC_DIRECTORY"""

import csv
import shutil
import sys
from pathlib import Path

LABELS = {"N": "healthy", "I": "inner", "O": "outer", "B": "ball"}

if len(sys.argv) != 2 or not (paths := sorted(Path(sys.argv[1]).glob("[NIOB]_*.mat"))):
    sys.exit("Usage: python prepare.py UESTC_DIRECTORY, which holds files such as N_1000_1.mat.")
(directory := Path(__file__).with_name("recordings")).mkdir(exist_ok=True)
for path in paths:
    shutil.copyfile(path, directory / path.name)
with (directory / "manifest.csv").open("w", newline="") as manifest:
    csv.writer(manifest).writerows([("file", "label"), *((path.name, LABELS[path.name[0]]) for path in paths)])
