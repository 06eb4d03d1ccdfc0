"""A row under a black-box threat also shows the white-box figure, which affects no verdict."""

import json
import shutil
from hashlib import sha256
from io import StringIO

import numpy as np
import pytest
from linear import make_linear_problem
from rich.console import Console

import shaketable as st
from shaketable.harness.execution.tasks import WhiteBoxTask
from shaketable.records.formatting import format_percent
from shaketable.reports import folder
from shaketable.reports.terminal import print_results

BLACK_BOX_THREAT = 'snr_db = 3\naccess = "labels"\nqueries = 1'


def configure_project(project, threat):
    project.replace_text("audit.toml", '"none", "plugins:low_pass"', '"none"')
    project.replace_text("audit.toml", "curve = 0", 'curve = 0\nsurrogates = ["plugins:make_constant"]')
    constant_builder = (
        "def make_constant(data, generator):\n    nn.init.zeros_((net := Net()).layer.weight)\n    return net"
    )
    project.replace_text("plugins.py", "def low_pass", f"{constant_builder}\n\ndef low_pass")
    project.replace_text("audit.toml", "snr_db = 3", threat)
    project.replace_text("audit.toml", "robustness = 0.8", "robustness = 0.5")


def get_worst_cell(results, threat="sensor"):
    return next(
        cell for cell in results.cells if (cell.threat, cell.attack, cell.goal) == (threat, "worst-case", "any")
    )


@pytest.fixture(scope="module")
def results(shared_project):
    configure_project(shared_project, BLACK_BOX_THREAT)
    return st.audit(shared_project.audit_path, shared_project.report, progress=False)


def test_white_box_figure_matches_closed_form_and_is_excluded_from_verdict(shared_project, results):
    test = np.load(shared_project.report / "evidence/test.npz")
    weight, x, y = np.sin(0.4 * np.arange(1, 4)[:, None] * np.arange(32)), test["x"][:, 0], test["y"]
    differences = weight[y][:, None] - weight
    norms = np.linalg.norm(differences, axis=2)
    distances = np.where(norms > 0, np.einsum("ncs,ns->nc", differences, x) / norms.clip(min=1e-9), np.inf).min(1)
    cell, (verdict,) = get_worst_cell(results), results.verdicts
    assert cell.white_box.failed_indices == tuple(np.flatnonzero(distances < x.std(1) * 32**0.5 * 10 ** (-3 / 20)))
    assert cell.white_box.robustness < 0.5 < cell.robustness == verdict.robustness
    assert verdict.verdict == "pass"


def test_every_output_format_shows_white_box_figure(shared_project, results):
    robustness, report = get_worst_cell(results).white_box.robustness, shared_project.report
    print_results(results, Console(file=(terminal := StringIO()), width=120))
    text = format_percent(robustness)
    assert f"white-box: {text}" in terminal.getvalue()
    assert f"white-box: {text}" in (report / "summary.md").read_text()
    assert f"With one, it is robust on {text}" in (report / "report.html").read_text()
    assert all("white-box" in (report / name).read_text() for name in ("tables.md", "tables.tex"))
    assert results.table()["white-box"].item() == results.cell_table.white_box.dropna().iloc[0] == robustness


def raise_stored_figure(report):
    stored = json.loads((report / "results.json").read_text())
    next(cell for cell in stored["cells"] if cell["white_box"])["white_box"]["robustness"] = 1.0
    (report / "results.json").write_text(json.dumps(stored))


def remove_stored_searches(report):
    index = json.loads((report / "evidence/index.json").read_text())
    del index["entries"][0]["white_box_searches"]
    (report / "evidence/index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("edit_report", "expected"),
    [(raise_stored_figure, "white_box robustness"), (remove_stored_searches, "lacks the white-box search")],
)
def test_verify_detects_edited_white_box_figure(shared_project, results, tmp_path, edit_report, expected):
    report = shutil.copytree(shared_project.report, tmp_path / "copy", ignore=shutil.ignore_patterns(".shaketable"))
    assert not st.verify(report, shared_project.audit_path).differences
    edit_report(report)
    folder.rerender_report(report)
    lines = [f"{sha256((report / name).read_bytes()).hexdigest()}  {name}\n" for name in folder.read_manifest(report)]
    (report / "manifest.sha256").write_text("".join(lines))
    assert expected in " ".join(st.verify(report, shared_project.audit_path).differences)


def test_threat_with_gradients_at_same_budget_is_reused(project, monkeypatch):
    configure_project(project, f'{BLACK_BOX_THREAT}\n\n[[threat]]\nname = "insider"\nsnr_db = 3')
    monkeypatch.setattr(WhiteBoxTask, "compute_result", lambda *_: pytest.fail("The search ran again."))
    results = st.audit(project.audit_path, progress=False)
    expected = get_worst_cell(results, "insider")
    assert get_worst_cell(results).white_box.failed_indices == expected.failed_indices
    assert expected.white_box is None


def test_model_without_gradients_has_no_white_box_figure(project):
    configure_project(project, BLACK_BOX_THREAT)
    project.replace_text("audit.toml", 'load = "plugins:Net"', 'load = "plugins:LabelNet"')
    label_model = "class LabelNet(Net):\n    def forward(self, x):\n        return super().forward(x).argmax(1)"
    project.replace_text("plugins.py", "def low_pass", f"{label_model}\n\ndef low_pass")
    results = st.audit(project.audit_path, progress=False)
    assert get_worst_cell(results).status == "done"
    assert get_worst_cell(results).white_box is None
    assert "white-box" not in results.table()


def test_assert_robust_returns_white_box_outcome():
    problem = make_linear_problem(shape=(1, 257))
    threat, budget_ratios = problem.make_median_threat("L2")
    arguments = problem.model, problem.x, problem.y, threat
    outcome = st.assert_robust(*arguments, at_least=0.2, access="labels", queries=1)
    assert outcome.white_box.robustness == pytest.approx(np.mean(np.asarray(budget_ratios) > 1), abs=0.03)
    assert outcome.robustness > outcome.white_box.robustness
    with pytest.raises(AssertionError, match="has the model"):
        st.assert_robust(*arguments, at_least=0.999, access="labels", queries=1)
