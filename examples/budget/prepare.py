"""Write recordings.csv, which audit.toml reads: python prepare.py [UESTC_DIRECTORY]

The directory holds the UESTC bearing recordings of Liu et al. (doi:10.1109/JSEN.2025.3635217). By default it is uestc
in $SHAKETABLE_DATA, or in the directory data there.
"""

import csv
import os
import sys
from pathlib import Path

LABELS = {"N": "healthy", "I": "inner", "O": "outer", "B": "ball"}

data_directory = Path(os.environ.get("SHAKETABLE_DATA", ""))
if (data_directory / "data").is_dir():
    data_directory /= "data"
input_directory = Path(sys.argv[1]) if sys.argv[1:] else data_directory / "uestc"
paths = [path for letter in LABELS for path in sorted(input_directory.resolve().glob(f"{letter}_*.mat"))]
if not paths:
    sys.exit(f"{input_directory} has no file such as N_1000_1.mat. Give the directory, or set SHAKETABLE_DATA.")
with Path(__file__).with_name("recordings.csv").open("w", newline="") as manifest:
    rows = [(path, LABELS[path.name[0]], "Data") for path in paths]
    csv.writer(manifest).writerows([("file", "label", "variable"), *rows])
print(f"Listed {len(paths)} recordings in recordings.csv.")
