"""Times every feature through Python, the command and pytest, and prints a Markdown table.

python benchmarks/interfaces.py CWRU_DIRECTORY [PATTERN ...]

A pattern such as "forest-*" or "*-evaluate-large" selects rows by name. The default is every row but the whole runs,
which "demo-*" and "cwru*" select. Rows run in order, and a rerun or a check needs the run before it. A command's time
includes its start-up. A Python call's time excludes the import of shaketable, and its memory is that of all the calls
on one model. Reports go to build/interfaces.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
BUILD = EXAMPLES.with_name("build") / "interfaces"
CWRU = EXAMPLES / "cwru.toml"
WHOLE_RUNS = "demo-", "cwru"

USER_AUDIT = """\
data = {{ source = "files", path = "recordings", rate = 12000, split = "test", healthy = ["healthy"] }}
model = [{{ name = "mine", load = "mine:build", weights = "wide.pt", normalize = "window", classes = {classes} }}]
threat = [{{ name = "sensor", snr_db = 25 }}]
require = [{{ goal = "miss-damage", robustness = 0.9 }}]
"""
SMALL_AUDIT = """\
model = [{{ name = "mine", load = "../models/float.onnx", classes = {classes} }}]
threat = [{{ name = "sensor", snr_db = 25 }}]
require = [{{ goal = "miss-damage", robustness = 0.5 }}]

[data]
source = "files"
path = "../own/recordings"
rate = 12000
healthy = ["healthy"]
max_test_examples = 20
split = "test"
"""
HARDEN_AUDIT = """\
data = {{ source = "cwru", split = "time", max_test_examples = 100 }}
model = [{{ name = "mine", load = "../models/float.onnx", normalize = "window", classes = {classes} }}]
threat = [{{ name = "sensor", snr_db = 18 }}]
require = [{{ robustness = 0.5, evidence = "proved" }}]
"""
PYTEST_MODULE = """\
import numpy as np
import shaketable as st

def test_robustness():
    test = np.load("models/test.npz")
    st.assert_robust("models/float.onnx", test["x"][::8], test["y"][::8], st.SNR(45), at_least=0.5, healthy=[0])
"""

SMALL_CALLS = "evaluate-small", "assert_robust-small"
CALLS = {
    "torch": (*SMALL_CALLS, "evaluate-large", "safety_margin-large", "prove-small", "assert_robust-large"),
    "onnx": (*SMALL_CALLS, "evaluate-large", "safety_margin-small", "prove-small"),
    "forest": SMALL_CALLS,
    **dict.fromkeys(("int8", "tflite", "keras", "novelty"), ("evaluate-small", "evaluate-large")),
    **dict.fromkeys(("xgboost", "lightgbm", "scores-only"), ("evaluate-small",)),
    **dict.fromkeys(("regression", "alarm-rule", "sensor-fault"), ("assert_robust-small", "evaluate-large")),
}
"""By kind of model, the calls of `interface_models.py`. Small is 20 windows, and large is 190."""


def build_command(*arguments):
    return ["-m", "shaketable", *arguments]


COMMANDS = {
    "help": build_command("--help"),
    "bad-audit-file": build_command("run", "bad.toml"),
    "pytest-without-plugin": ["-m", "pytest", "-p", "no:shaketable", "empty"],
    "pytest-with-plugin": ["-m", "pytest", "empty"],
    "pytest-assert_robust": ["-m", "pytest", "--rootdir", ".", "small/test_model.py"],
    "init-with-budget": build_command("init", "../own/recordings"),
    "small-run": build_command("run", "small/audit.toml", "--out", "small-report"),
    "small-rerun": build_command("run", "small/audit.toml", "--out", "small-report"),
    "small-verify": build_command("verify", "small-report"),
    "own-by-command": build_command("run", "own/audit.toml", "--out", "own-report"),
    "own-by-python": ["-c", "import shaketable; shaketable.audit('own/audit.toml', 'own-python')"],
    "own-by-pytest": ["-m", "pytest", "--cache-clear", "-o", "cache_dir=cache", "--rootdir", ".", "own"],
    "own-rerun": build_command("run", "own/audit.toml", "--out", "own-report"),
    "own-rerun-by-pytest": ["-m", "pytest", "-o", "cache_dir=cache", "--rootdir", ".", "own"],
    "own-verify": build_command("verify", "own-report", "--audit", "own/audit.toml"),
    "own-report": build_command("report", "own-report"),
    "own-compare": build_command("compare", "own-report", "own-report"),
    "harden": build_command("harden", "small/harden.toml", "--out", "hardened"),
    "demo-bearing": build_command("demo", "bearing", "--out", "bearing"),
    "demo-frame": build_command("demo", "frame", "--out", "frame"),
    "demo-frame-rerun": build_command("demo", "frame", "--out", "frame"),
    "cwru": build_command("run", CWRU, "--out", "cwru"),
    "cwru-rerun": build_command("run", CWRU, "--out", "cwru"),
    "cwru-report": build_command("report", "cwru"),
    "cwru-pdf": build_command("report", "cwru", "--pdf"),
    "cwru-verify": build_command("verify", "cwru"),
    "cwru-compare": build_command("compare", "cwru", "cwru"),
    "cwru-one-worker": build_command("run", CWRU, "--out", "cwru-1", "--workers", "1"),
    "cwru-two-workers": build_command("run", CWRU, "--out", "cwru-2", "--workers", "2"),
}


def create_project(cwru):
    """A user's project: a trained WDCNN, and 1,000 windows in files of 25."""
    import numpy as np
    import torch
    from interface_models import prepare_models
    from networks import load_or_train, load_z_scored_cwru

    data, project = load_z_scored_cwru(cwru), BUILD / "own"
    (BUILD / "empty").mkdir(parents=True, exist_ok=True)
    project.mkdir(exist_ok=True)
    (BUILD / "bad.toml").write_text(CWRU.read_text().replace('name = "cnn"', 'name = "cnn"\nstpes = 3'))
    torch.save(load_or_train("wide", data, BUILD.with_name("networks")).state_dict(), project / "wide.pt")
    for name in ("networks.py", "held_out.py"):
        shutil.copy(Path(__file__).with_name(name), project)
    (project / "mine.py").write_text(
        f"from networks import build_wide\n\ndef build():\n    return build_wide({len(data.classes)})\n"
    )
    (project / "audit.toml").write_text(USER_AUDIT.format(classes=list(data.classes)))
    if not (BUILD / "models" / "test.npz").exists():
        prepare_models(data, BUILD / "models")
    (BUILD / "small").mkdir(exist_ok=True)
    (BUILD / "small" / "audit.toml").write_text(SMALL_AUDIT.format(classes=list(data.classes)))
    (BUILD / "small" / "harden.toml").write_text(HARDEN_AUDIT.format(classes=list(data.classes)))
    (BUILD / "small" / "test_model.py").write_text(PYTEST_MODULE)
    x, y = (torch.cat([getattr(part, name) for part in (data.test, data.train)]) for name in "xy")
    for label, name in enumerate(data.classes):
        (project / "recordings" / name).mkdir(parents=True, exist_ok=True)
        for number, windows in enumerate(x[y == label][:100].split(25)):
            np.save(project / "recordings" / name / f"{number}.npy", windows.flatten().numpy())


def run_process(arguments, environment, directory=BUILD):
    """Return the seconds, peak memory in GB, exit code and standard output of a Python process."""
    started = time.perf_counter()
    options = {
        "cwd": directory,
        "env": os.environ | environment,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
    }
    process = subprocess.Popen([sys.executable, *arguments], **options)
    with process.stdout as pipe:
        output = pipe.read()
    _, status, usage = os.wait4(process.pid, 0)
    return time.perf_counter() - started, usage.ru_maxrss / 2**20, os.waitstatus_to_exitcode(status), output


def measure_command(name, cwru):
    arguments = COMMANDS[name]
    if "init" in arguments:  # it writes to the working directory
        shutil.rmtree(BUILD / "init", ignore_errors=True)
        (BUILD / "init").mkdir()
        return run_process(arguments, {}, BUILD / "init")[:3]
    if "rerun" not in name:
        report_directory = arguments[arguments.index("--out") + 1] if "--out" in arguments else "own-python"
        shutil.rmtree(BUILD / report_directory, ignore_errors=True)
    threads = {"OMP_NUM_THREADS": "1"} if name == "cwru-one-worker" else {}
    return run_process(arguments, threads | {"SHAKETABLE_DATA": str(cwru.parent)})[:3]


def print_row(name, seconds, memory, result):
    print(f"| {name} | {seconds:.2f} | {memory:.2f} | {result} |", flush=True)


def main(cwru, patterns):
    def is_selected(name):
        return any(fnmatch(name, pattern) for pattern in patterns) if patterns else not name.startswith(WHOLE_RUNS)

    subprocess.run([sys.executable, __file__, cwru, "prepare"], check=True)  # a child's peak counts its parent's too
    print("| row | seconds | peak memory, GB | result |\n|:---|---:|---:|:---|")
    for kind, calls in CALLS.items():
        if selected := [call for call in calls if is_selected(f"{kind}-{call}")]:
            script = Path(__file__).resolve().with_name("interface_models.py")
            _, memory, exit_code, output = run_process([script, BUILD / "models", kind, *selected], {})
            results = [json.loads(line) for line in output.splitlines()]
            results += [(float("nan"), f"exit code {exit_code}")] * (len(selected) - len(results))
            for call, (seconds, result) in zip(selected, results, strict=True):
                print_row(f"{kind}-{call}", seconds, memory, result)
    for name in filter(is_selected, COMMANDS):
        runs = [measure_command(name, cwru)]
        runs += [measure_command(name, cwru) for _ in range(4 if runs[0][0] < 1 else 0)]
        seconds, memory, exit_code = min(runs)
        print_row(name, seconds, memory, f"exit code {exit_code}")


if __name__ == "__main__":
    directory = Path(sys.argv[1]).resolve()
    create_project(directory) if sys.argv[2:] == ["prepare"] else main(directory, sys.argv[2:])
