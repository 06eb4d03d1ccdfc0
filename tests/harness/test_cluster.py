"""Real schedulers and worker processes, on this machine's loopback."""

import subprocess
import sys
import time
from contextlib import suppress
from textwrap import dedent, indent
from unittest.mock import patch

import psutil
import pytest

import shaketable as st
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.config.user_code import use_import_directory
from shaketable.harness.execution.cluster import Cluster
from shaketable.harness.execution.dispatch import ReadyTasks
from shaketable.harness.execution.plan import Plan
from shaketable.harness.execution.tasks import AttackTask, TrainingTask
from shaketable.harness.runner.searches import Search

distributed = pytest.importorskip("distributed")


def test_local_workers_listen_on_loopback_and_match_one_process(project):
    project.replace_text("audit.toml", "[matrix]", '[[model]]\nname = "plugins:train_network"\n[matrix]')
    project.replace_text("audit.toml", '"none", ', "")
    st.audit(project.audit_path, local_report := project.directory / "local_report", progress=False)
    command = [sys.executable, "-m", "shaketable", "run", project.audit_path, "--out", project.report, "--workers", "2"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        addresses = set()
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in (process, *process.children(recursive=True)):
                    addresses |= {
                        item.laddr.ip for item in member.net_connections() if item.status == psutil.CONN_LISTEN
                    }
            time.sleep(0.5)
        assert b"Traceback" not in process.stderr.read()
    assert addresses == {"127.0.0.1"}
    assert project.read_results() == project.read_results(local_report)


def test_workers_need_no_shared_files_and_survive_kill(project, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # the worker's second thread must not busy-wait
    project.replace_text("audit.toml", '"none", ', "")
    st.audit(project.audit_path, local_report := project.directory / "local_report", progress=False)
    # The first worker to attack kills itself. settings.py is removed before the first task is sent.
    kill_code = f"""
        import os
        if not os.path.exists({str(tmp_path / "died")!r}):
            Path({str(tmp_path / "died")!r}).write_text(__file__)
            os.kill(os.getpid(), 9)
    """
    project.replace_text("plugins.py", '    log_call("random_noise")\n', indent(dedent(kill_code), "    "))
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, silence_logs=50, **options) as cluster:
        upload_bytes = Cluster._upload_bytes

        def remove_file_and_upload(self, contents):
            (project.directory / "settings.py").unlink(missing_ok=True)
            return upload_bytes(self, contents)

        with patch.object(Cluster, "_upload_bytes", remove_file_and_upload):
            st.audit(project.audit_path, project.report, scheduler=cluster.scheduler_address, progress=False)
    assert str(project.directory) not in (tmp_path / "died").read_text()
    actual, expected = project.read_results(), project.read_results(local_report)
    assert actual["verdicts"] == expected["verdicts"]
    assert [cell["fallen"] for cell in actual["cells"]] == [cell["fallen"] for cell in expected["cells"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "1 to 256"),
        ({"workers": 2, "scheduler": "x"}, "not both"),
        ({"scheduler": "nonsense://"}, "No Dask scheduler"),
    ],
)
def test_invalid_cluster_option_is_rejected(project, options, message):
    with pytest.raises(st.InputError, match=message):
        st.audit(project.audit_path, **options)


def test_worker_keeps_its_attacker_and_earlier_rounds_come_first(project):
    project.replace_text("audit.toml", '"plugins:random_noise"', '"apn", "pgd"')
    with use_import_directory(project.directory):
        plan = Plan.from_config(AuditFile.from_path(project.audit_path))
    job, ready = plan.list_jobs()[0], ReadyTasks(plan)
    ready.add_task(TrainingTask(job.row, job.setting, None), "training")
    for attack, goal in [("pgd", "any"), ("apn", "any"), ("apn", "miss-damage"), ("apn", "false-alarm")]:
        ready.add_task(AttackTask(job.row, job.setting, None, Search(attack, goal, "column")), f"{attack} {goal}")
    actual = [ready.pop_task(worker)[1] for worker in "BABAB"]
    assert actual == ["training", "apn false-alarm", "pgd any", "apn miss-damage", "apn any"]
