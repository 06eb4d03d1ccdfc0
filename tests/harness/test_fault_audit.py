"""Sensor faults in an audit file: rows, requirements, defences, reports, ``verify`` and ``compare``."""

import shutil
from hashlib import sha256
from zipfile import ZipFile

import numpy as np
import pytest

import shaketable as st
from shaketable.harness.config.audit_file import AuditFile
from shaketable.records.faults import FAULTS
from shaketable.reports import folder
from shaketable.reports.comparison import compare

FAULT_TABLES = """
[[threat]]
fault = "all"

[[threat]]
name = "rail"
fault = "offset"
limit = 5000
"""


def configure_project(project, threats, defenses='"none"'):
    project.replace_text("audit.toml", '"plugins:make_tones"', '"plugins:make_tones"\ncount = 15')
    project.replace_text("audit.toml", '"none", "plugins:low_pass"', defenses)
    project.replace_text("audit.toml", "robustness = 0.8", "robustness = 0.6")
    project.replace_text("audit.toml", "[[require]]", f"{threats}\n[[require]]")


def remove_attack(project):
    project.replace_text("audit.toml", '[[threat]]\nname = "sensor"\nsnr_db = 3', "")


@pytest.fixture(scope="module")
def results(shared_project):
    configure_project(shared_project, FAULT_TABLES)
    shared_project.replace_text("audit.toml", "snr_db = 3", "snr_db = 30")
    return st.audit(shared_project.audit_path, shared_project.report, progress=False)


def test_requirement_without_threat_covers_every_fault(results):
    verdicts = {verdict.threat: verdict.verdict for verdict in results.verdicts}
    assert list(verdicts) == ["sensor", *(f"faults: {fault}" for fault in FAULTS), "rail"]
    assert [verdicts[name] for name in ("sensor", "faults: gain", "faults: dead", "rail")] == ["pass"] * 2 + [
        "fail"
    ] * 2
    assert not results.passed


def test_faults_and_attacks_have_separate_worst_cases(results):
    assert results.table("sensor")["worst-case"].item() == 1
    assert {cell.attack for cell in results.cells if cell.threat != "sensor"} == {"auto", "worst-case"}


def test_curve_matches_linear_closed_form(results, shared_project):
    with np.load(shared_project.report / "evidence/test.npz") as test:
        x, y = test["x"][:, 0], test["y"]
    weights = np.sin(0.4 * np.arange(1, 4)[:, None] * np.arange(32))
    differences = weights[y][:, None] - weights
    with np.errstate(invalid="ignore"):
        expected = np.nanmin(np.abs((differences * x[:, None]).sum(2) / differences.sum(2)), axis=1)
    (curve,) = [cell.curve for cell in results.cells if cell.curve and (cell.threat, cell.goal) == ("rail", "any")]
    np.testing.assert_allclose(5000 * np.array(curve.broken_at), expected, rtol=5e-3)


def test_every_format_shows_the_faults_in_one_table(results, shared_project):
    texts = {name: (shared_project.report / name).read_text() for name in folder.RENDERERS}
    assert texts["report.html"].count("Robustness against the severity of the fault") == 12
    assert "How these verdicts differ" in texts["report.html"]
    assert "Before relying on" not in texts["report.html"]
    assert texts["tables.md"].count("## Threat") == texts["tables.md"].count("## Sensor faults") == 1
    assert "rail & 5000 g & 0.0 {[}0.0--" in texts["tables.tex"]
    assert all("faults: hum" in text for text in texts.values())
    assert len(list((shared_project.report / "defended").iterdir())) == 1


def test_verify_accepts_the_report(results, shared_project):
    assert st.verify(shared_project.report, shared_project.audit_path).differences == []


def test_verify_rebuilds_signals_from_parameters(results, shared_project, tmp_path):
    report = shutil.copytree(shared_project.report, tmp_path / "copy")
    arrays = dict(np.load(path := report / "evidence/deployed_none_rail_seed0/auto_any.npz"))
    record, parameters = arrays.pop("record.json"), arrays["fault_parameters"]
    parameters[0, 0], parameters[1, 0] = 1.5, 1e-6
    np.savez(path, **arrays)
    with ZipFile(path, "a") as file:
        file.writestr("record.json", record)
    lines = [f"{sha256((report / name).read_bytes()).hexdigest()}  {name}\n" for name in folder.read_manifest(report)]
    (report / folder.MANIFEST).write_text("".join(lines))
    differences = "\n".join(st.verify(report, shared_project.audit_path).differences)
    assert "outside the threat, first number 0" in differences
    assert "do not fool the model, first number 1" in differences


def test_compare_refuses_another_fault_under_the_same_name(results):
    assert not compare(results, results).loss
    threats = (*results.threats[:-1], results.threats[-1].copy_with(fault="hum"))
    with pytest.raises(st.InputError, match="'rail'"):
        compare(results, results.copy_with(threats=threats))


def test_requirement_that_names_a_fault_set_covers_only_its_faults(project):
    configure_project(project, FAULT_TABLES)
    project.replace_text("audit.toml", "[[require]]", '[[require]]\nthreat = "faults"')
    file = AuditFile.from_path(project.audit_path)
    assert [row.threat for row in file.rows if file.require[0].covers_row(row)] == [f"faults: {f}" for f in FAULTS]


def test_fault_tests_the_model_that_was_defended_against_the_attack(project):
    configure_project(project, '[[threat]]\nfault = "gain"', '{ name = "adversarial-training", steps = 2 }')
    attacked, faulty = st.audit(project.audit_path, progress=False).tested_models
    assert attacked.sha256 == faulty.sha256 is not None

    remove_attack(project)
    (verdict,) = st.audit(project.audit_path, project.report, progress=False).verdicts
    assert verdict.verdict == "inconclusive"
    assert "needs an attacker's budget" in verdict.reasons[0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('fault = "quantisation"', "'quantization'"),
        ('fault = "all"\nlimit = 1', "own unit"),
        ('fault = "gain"\nat = "features"', "at does not go with fault"),
        ('name = "x"\nlinf = 1\nlimit = 1', "limit goes only with fault"),
        ('fault = "dead"\nlimit = 2', "at most 1"),
        ('fault = "hum"\nchannels = [4]', "the data has 0 to 0"),
    ],
)
def test_invalid_fault_table_is_rejected(project, table, message):
    configure_project(project, f"[[threat]]\n{table}")
    with pytest.raises(st.InputError, match=message):
        st.audit(project.audit_path, progress=False)


def test_fault_on_normalized_recordings_is_rejected(tmp_path):
    (path := tmp_path / "audit.toml").write_text(
        'data = { source = "bearing-sim", normalize = "recording" }\n'
        'model = [{ name = "cnn" }]\nthreat = [{ fault = "dead" }]'
    )
    with pytest.raises(st.InputError, match="a sensor fault acts before normalisation"):
        st.audit(path, progress=False)


def test_fault_on_data_without_waveforms_is_rejected(project):
    configure_project(project, FAULT_TABLES)
    project.replace_text("plugins.py", "rate=1000", "rate=None")
    with pytest.raises(st.InputError, match="acts on recorded waveforms, and these examples are features"):
        st.audit(project.audit_path, progress=False)
