"""The task cache repeats no task, survives interruptions, and returns no stale result."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import shaketable as st
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.config.user_code import use_import_directory
from shaketable.harness.execution import plan
from shaketable.harness.execution.tasks import Task

FORK = multiprocessing.get_context("fork")
PLUGIN_CALLS = ["low_pass"] + ["random_noise"] * 6


def run_audit(project, report=None, **options):
    return st.audit(project.audit_path, report or project.report, progress=False, **options)


@pytest.fixture(autouse=True)
def pop_cached_tasks(tmp_path, monkeypatch):
    """Return a function that lists the cacheable tasks that finished since its last call, in any forked process."""
    log, write_archive = tmp_path / "tasks.log", Task.write_archive

    def write_and_log(task, worker, path):
        output = write_archive(task, worker, path)
        if task.compute_key(worker.plan).is_persistent:
            with log.open("a") as file:
                print(type(task).__name__, file=file)
        return output

    def pop_cached_tasks():
        names = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted(names)

    monkeypatch.setattr(Task, "write_archive", write_and_log)
    return pop_cached_tasks


def start_child(function):
    (child := FORK.Process(target=function)).start()
    return child


def test_rerun_repeats_only_plugin_tasks(project, pop_cached_tasks):
    run_audit(project)
    assert project.pop_calls() == PLUGIN_CALLS
    assert pop_cached_tasks() == ["AttackTask"] * 6 + ["CleanEvaluationTask"] * 2 + ["DefenseTask"] + ["ProofTask"] * 2
    before = project.read_results()["cells"]
    run_audit(project)
    assert (project.pop_calls(), pop_cached_tasks()) == (PLUGIN_CALLS, [])
    assert project.read_results()["cells"] == before


def test_rerun_without_plugins_changes_no_file(project):
    project.replace_text("audit.toml", ', "plugins:low_pass"', "")
    project.replace_text("audit.toml", '"plugins:random_noise"', "")
    run_audit(project)
    before = {path: path.read_bytes() for path in project.report.glob("*.*") if path.is_file()}
    run_audit(project)
    assert before == {path: path.read_bytes() for path in before}


def test_new_attack_runs_only_its_tasks(project, pop_cached_tasks):
    run_audit(project)
    pop_cached_tasks()
    project.replace_text("audit.toml", '["plugins:random_noise"]', '["fgsm", "plugins:random_noise"]')
    project.replace_text("audit.toml", "0.8", "0.1")
    assert run_audit(project).verdicts[0].requirement.robustness == 0.1
    assert pop_cached_tasks() == ["AttackTask"] * 6


@pytest.mark.parametrize(
    "change",
    [
        lambda project: project.write_weights(1.3),
        lambda project: project.replace_text(
            "settings.py", "3", "5"
        ),  # imported within a function, and of the same length
        lambda project: project.replace_text("plugins.py", "x.flatten(1))", "x.flatten(1).roll(1, 1))"),
        lambda project: project.replace_text("audit.toml", 'make_tones"', 'make_tones"\nnoise = 0.5'),
        lambda project: project.replace_text("audit.toml", "snr_db = 3", "snr_db = 2"),
        lambda project: project.replace_text("audit.toml", "[data]", "seed = 1\n[data]"),
    ],
)
def test_changed_input_matches_uncached_run(project, change):
    run_audit(project)
    before = project.read_results()
    change(project)
    run_audit(project)
    run_audit(project, fresh := project.directory / "fresh")
    assert project.read_results() == project.read_results(fresh)
    assert project.read_results()["cells"] != before["cells"]


@pytest.mark.parametrize(
    "source",
    [
        'WIDTH = int(open(__file__ + ".txt").read())',
        'import os\nWIDTH = int(os.environ["SHAKETABLE_" + "width".upper()])',
    ],
)
@pytest.mark.parametrize("when", ["on import", "when called"])
def test_changed_plugin_input_matches_uncached_run(project, monkeypatch, source, when):
    (project.directory / "settings.py").write_text(source)
    project.replace_text("audit.toml", '"none", ', "")
    if when == "on import":
        project.replace_text("plugins.py", "import torch\n", "import torch, settings\n")
    robustness = []
    for width in ("1", "7"):
        (project.directory / "settings.py.txt").write_text(width)
        monkeypatch.setenv("SHAKETABLE_WIDTH", width)
        robustness.append(run_audit(project).table().loc[("deployed", "plugins:low_pass"), "worst-case"])
    fresh = run_audit(project, project.directory / "fresh").table().loc[("deployed", "plugins:low_pass"), "worst-case"]
    assert robustness[0] != robustness[1] == fresh


def test_unsaved_model_is_not_cached(project):
    project.replace_text("plugins.py", "(32, 3)\n", "(32, 3)\n        self.step = lambda x: x\n")
    for _ in range(2):
        results = run_audit(project)
        assert project.pop_calls() == PLUGIN_CALLS
    assert results.tested_models[0].file is None
    assert "step" in results.tested_models[0].notes[0]
    assert st.verify(project.report, project.audit_path).agrees


def test_damaged_entries_and_evidence_are_recomputed(project):
    run_audit(project)
    before, rng = project.read_results(), random.Random(0)
    entries = sorted(project.report.rglob("*.npz"))
    for path in entries:
        contents = bytearray(path.read_bytes())
        contents[len(contents) // 3] ^= 0xFF
        path.write_bytes(rng.choice([b"", contents[:-9], contents, entries[0].read_bytes()]))
    (project.report / "results.json").write_text('{"format": 2, "cre')
    run_audit(project)
    assert project.read_results() == before
    assert st.verify(project.report, project.audit_path).agrees


def test_run_resumes_after_random_kills(project, pop_cached_tasks):
    project.replace_text("audit.toml", "[matrix]", '[[model]]\nname = "plugins:train_network"\n[matrix]')
    project.replace_text("audit.toml", "curve = 0", "curve = 3")
    project.replace_text("audit.toml", ', "plugins:low_pass"', "")
    run_audit(project, uninterrupted := project.directory / "uninterrupted")
    tasks, rng, total_kill_count = pop_cached_tasks(), random.Random(0), 0
    while total_kill_count < 20:
        shutil.rmtree(project.report, ignore_errors=True)
        kill_count, timeout = 0, read_duration(uninterrupted) / 24
        while True:
            child = start_child(lambda: run_audit(project))
            child.join(rng.uniform(0, 2 * timeout))
            if child.exitcode == 0:
                break
            assert child.exitcode is None
            os.kill(child.pid, rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT]))
            child.join()
            kill_count, timeout = kill_count + 1, 1.15 * timeout
        total_kill_count += kill_count
        assert project.read_results() == project.read_results(uninterrupted)
        assert len(tasks) <= len(pop_cached_tasks()) <= len(tasks) + kill_count
        assert not list(project.report.rglob("*draft*")) + list(project.report.rglob("*temporary*"))
    assert st.verify(project.report, project.audit_path).agrees


def read_duration(report):
    return json.loads((report / "results.json").read_text())["seconds"]


@pytest.mark.parametrize("max_file_size", [300, 3000, 9000, 30_000])
def test_full_disk_raises_input_error_and_run_resumes(project, max_file_size):
    def run_with_size_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        with pytest.raises(st.InputError, match="Cannot write"):
            run_audit(project)

    project.replace_text("audit.toml", ', "plugins:low_pass"', "")
    run_audit(project, unlimited := project.directory / "unlimited")
    (child := start_child(run_with_size_limit)).join()
    assert child.exitcode == 0
    run_audit(project)
    assert project.read_results() == project.read_results(unlimited)


def test_concurrent_runs_use_one_cache(project, pop_cached_tasks):
    project.replace_text("audit.toml", ', "plugins:low_pass"', "")
    store, reports = project.directory / "store", [project.directory / name for name in "abc"]
    children = [start_child(lambda report=report: run_audit(project, report, store=store)) for report in reports[:2]]
    assert [child.join() or child.exitcode for child in children] == [0, 0]
    pop_cached_tasks()
    run_audit(project, reports[2], store=store)
    assert pop_cached_tasks() == []
    assert project.read_results(reports[0]) == project.read_results(reports[1]) == project.read_results(reports[2])


def test_other_report_is_replaced_only_with_overwrite(project):
    run_audit(project)
    (other := project.directory / "other.toml").write_text(
        project.audit_path.read_text().replace(', "plugins:low_pass"', "")
    )
    (notes := project.report / "defended/notes.txt").write_text("unrelated")
    with pytest.raises(st.InputError, match="another audit"):
        st.audit(other, project.report)
    assert st.verify(project.report, project.audit_path).agrees
    st.audit(other, project.report, overwrite=True)
    assert sorted(path.name for path in notes.parent.iterdir()) == [
        "deployed_none_sensor_seed0.safetensors",
        "notes.txt",
    ]


@pytest.mark.parametrize("name", ["report.html", "results.json", "summary.md", "evidence/index.json"])
def test_foreign_file_is_not_overwritten(project, name):
    (project.report / name).parent.mkdir(parents=True)
    (project.report / name).write_text("unrelated")
    with pytest.raises(st.InputError, match="would be overwritten"):
        run_audit(project)
    assert (project.report / name).read_text() == "unrelated"
    assert project.pop_calls() == []


def test_defense_stack_reuses_prefix_and_is_saved(project):
    stacks = (
        '"plugins:low_pass+plugins:low_pass", [{ name = "plugins:low_pass" }, { name = "distillation", steps = 20 }]'
    )
    project.replace_text("audit.toml", '"none"', stacks)
    results = run_audit(project)
    assert project.pop_calls().count("low_pass") == 2
    two_layers, distilled, one_layer = results.tested_models
    assert distilled.defense == "plugins:low_pass+distillation"
    with use_import_directory(project.directory):
        model = st.load_model(project.report / two_layers.file, trusted=["plugins"])
    x = torch.from_numpy(np.load(project.report / "evidence/test.npz")["x"])
    assert sum(isinstance(layer, torch.nn.AvgPool1d) for layer in model.modules()) == 2
    assert tuple(model(x).argmax(1).tolist()) == two_layers.predictions
    assert two_layers.sha256 != one_layer.sha256


def test_defense_is_rebuilt_only_if_it_read_threat(project):
    project.replace_text(
        "plugins.py",
        "def random_noise",
        'def read_threat(model, context):\n    log_call("read_threat")\n'
        "    context.threat\n    return model\n\ndef random_noise",
    )
    project.replace_text("audit.toml", '"none"', '"plugins:read_threat"')
    project.replace_text("audit.toml", '["plugins:random_noise"]', "[]")
    run_audit(project)
    assert project.pop_calls() == ["low_pass", "read_threat"]
    project.replace_text("audit.toml", "[[threat]]", '[[threat]]\nname = "first"\nsnr_db = 20\n[[threat]]')
    run_audit(project)
    assert project.pop_calls() == ["low_pass", "read_threat", "read_threat"]


def test_changed_data_source_input_is_not_stale(project):
    (project.directory / "settings.py").write_text('WIDTH = int(open(__file__ + ".txt").read())')
    project.replace_text("plugins.py", "    rng =", "    import settings\n    rng =")
    robustness = []
    for width in "17":
        (project.directory / "settings.py.txt").write_text(width)
        robustness.append(run_audit(project).table().loc[("deployed", "plugins:low_pass"), "worst-case"])
    assert robustness[0] != robustness[1]


def test_edit_during_run_leaves_no_stale_entry(project):
    def edit_inputs(*_):
        project.replace_text("settings.py", "3", "7")
        project.write_weights(2)
        return ()

    with patch("shaketable.harness.audit._list_test_size_warnings", edit_inputs):
        run_audit(project)
    assert (
        "net.safetensors, beside the audit file, is no longer what was audited."
        in st.verify(project.report, project.audit_path).differences
    )
    project.replace_text("settings.py", "7", "3")
    project.write_weights(1)
    run_audit(project)
    run_audit(project, fresh := project.directory / "fresh")
    assert project.read_results() == project.read_results(fresh)


def test_model_loaded_from_report_is_not_removed(project):
    saved = f"out/{run_audit(project).tested_models[1].file}"
    project.replace_text(
        "audit.toml", '"plugins:Net"\nweights = "net.safetensors"', f'"{saved}"\ntrusted = ["plugins"]'
    )
    with pytest.raises(st.InputError, match="Copy that file"):
        run_audit(project, overwrite=True)


def test_estimator_with_user_step_is_saved_but_not_cached(project, pop_cached_tasks):
    skops = pytest.importorskip("skops.io")
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    (project.directory / "steps.py").write_text("def clip(x):\n    return x.clip(-9, 9)\n")
    with use_import_directory(project.directory):
        train = import_module("plugins").make_tones().train
        model = make_pipeline(FunctionTransformer(import_module("steps").clip), LogisticRegression())
        skops.dump(model.fit(train.x.flatten(1).numpy(), train.y.numpy()), project.directory / "model.skops")
    project.replace_text(
        "audit.toml", '"plugins:Net"\nweights = "net.safetensors"', '"model.skops"\ntrusted = ["steps.clip"]'
    )
    project.replace_text("audit.toml", ', "plugins:low_pass"]', ']\nsurrogates = ["plugins:train_network"]')
    project.replace_text("audit.toml", "snr_db = 3", 'snr_db = 3\naccess = "scores"\nqueries = 5')
    project.replace_text("audit.toml", '["plugins:random_noise"]', "[]")
    assert run_audit(project).tested_models[0].file
    assert pop_cached_tasks() == []


def test_cache_key_changes_with_model_library_version(project):
    def compute_key(upgraded_name):
        def list_distributions(name):
            return [SimpleNamespace(version="2" if name == upgraded_name else "1")]

        with patch.object(plan, "distributions", list_distributions), use_import_directory(project.audit_path.parent):
            return plan.Plan.from_config(AuditFile.from_path(project.audit_path)).key.digest

    names = None, "onnxruntime", "scikit-learn", "xgboost", "lightgbm", "ai-edge-litert", "keras"
    assert compute_key(None) == compute_key("unrelated")
    assert len(set(map(compute_key, names))) == len(names)
