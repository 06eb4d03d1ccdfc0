"""``verify`` accepts an unmodified report, and names each kind of edit, even if the checksums were updated."""

import json
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path
from zipfile import ZipFile

import jsonschema
import numpy as np
import pytest
from typer.testing import CliRunner

import shaketable as st
from shaketable.cli.main import app
from shaketable.reports import folder

ROW = "evidence/deployed_none_sensor_seed0"


@pytest.fixture(scope="module")
def audited_project(shared_project):
    shared_project.replace_text("audit.toml", "curve = 0", "curve = 12")
    shared_project.replace_text("audit.toml", "snr_db = 3", "snr_db = 4\nband = [20, 400]")
    st.audit(shared_project.audit_path, shared_project.report, progress=False)
    return shared_project


@pytest.fixture
def report(audited_project):
    shutil.rmtree(copy := audited_project.directory / "copy", ignore_errors=True)
    return shutil.copytree(audited_project.report, copy, ignore=shutil.ignore_patterns(".shaketable"))


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def edit_json(path, change):
    change(contents := json.loads(path.read_text()))
    path.write_text(json.dumps(contents))


def edit_arrays(path, change):
    arrays = dict(np.load(path))
    record = arrays.pop("record.json")
    change(arrays)
    np.savez(path, **arrays)
    with ZipFile(path, "a") as file:
        file.writestr("record.json", record)


def update_checksums(report):
    """Render the report again, and list every file with its new checksum."""
    folder.rerender_report(report)
    names = [name for name in folder.read_manifest(report) if (report / name).exists()]
    lines = [f"{sha256((report / name).read_bytes()).hexdigest()}  {name}\n" for name in names]
    (report / "manifest.sha256").write_text("".join(lines))


def test_unmodified_report_verifies_and_matches_schema(audited_project, report):
    assert (result := invoke_command("verify", report, "--audit", audited_project.audit_path)).exit_code == 0, (
        result.output
    )
    assert (
        subprocess.run(["sha256sum", "--check", "--quiet", "manifest.sha256"], cwd=report, check=False).returncode == 0
    )
    schema = json.loads((Path(__file__).parents[2] / "docs/results.schema.json").read_text())
    jsonschema.validate(json.loads((report / "results.json").read_text()), schema)


def test_curve_and_proofs_match_closed_form(audited_project):
    results, test = folder.read(audited_project.report), np.load(audited_project.report / "evidence/test.npz")
    cell = next(
        cell for cell in results.cells if (cell.defense, cell.attack, cell.goal) == ("none", "worst-case", "any")
    )
    weight, x, y = np.sin(0.4 * np.arange(1, 4)[:, None] * np.arange(32)), test["x"][:, 0], test["y"]
    weight_differences, hertz = weight[y][:, None] - weight, np.fft.rfftfreq(32, 1e-3)
    dual_norm = np.linalg.norm(np.fft.irfft(np.fft.rfft(weight_differences) * ((hertz >= 20) & (hertz <= 400))), axis=2)
    distance = np.where(
        dual_norm > 0, np.einsum("ncs,ns->nc", weight_differences, x) / dual_norm.clip(min=1e-9), np.inf
    ).min(1)
    scale = distance / (x.std(1) * 32**0.5 * 10 ** (-4 / 20))
    assert 0.1 < cell.robustness < 0.9
    assert cell.failed_indices == tuple(np.flatnonzero(scale < 1))
    assert set(np.flatnonzero(scale >= 1.005)) <= set(cell.proof.examples) <= set(np.flatnonzero(scale >= 1))
    np.testing.assert_allclose(cell.curve.broken_at, scale[list(cell.curve.examples)], rtol=0.01)
    np.testing.assert_allclose(cell.curve.proved_to, scale[list(cell.curve.examples)], rtol=0.05)
    assert results.threats[0].physical[0] == pytest.approx(np.median(x.std(1)) * 10 ** (-4 / 20), rel=0.01)
    for example in results.adversarial_examples:
        assert 20 * np.log10(example.rms[0] / example.rms[1]) == pytest.approx(
            4 - 20 * np.log10(example.scale), abs=0.01
        )


def test_stored_proofs_are_confirmed_without_search(audited_project, monkeypatch):
    monkeypatch.setattr("shaketable.proofs.prover.compute_proved_scales", None)
    assert not st.verify(audited_project.report, audited_project.audit_path).differences


def overstate_radii(arrays):
    scale = arrays["any"]["scale"]
    scale[scale > 1] *= 1.1


def claim_every_proof(arrays):
    arrays["any"]["scale"] = 1


def drop_last_entry(index):
    index["entries"].pop()


def replace_reason_code(results):
    """The text stays the same, so only a comparison of codes detects this."""
    verdict = results["verdicts"][0]
    verdict["reasons_codes"][0] = {"code": "text", "parameters": {"text": verdict["reasons"][0]}}


EDITS = {
    "robustness": lambda report: edit_json(report / "results.json", lambda r: r["cells"][3].update(robustness=0.999)),
    "verdict": lambda report: edit_json(report / "results.json", lambda r: r["verdicts"][0].update(verdict="pass")),
    "verdicts: the results have 1": lambda report: edit_json(report / "results.json", lambda r: r["verdicts"].pop()),
    "budget": lambda report: edit_json(report / "results.json", lambda r: r["threats"][0].update(budget="SNR 1 dB")),
    "requirement robustness": lambda report: edit_json(
        report / "results.json", lambda r: r["verdicts"][0]["requirement"].update(robustness=0.1)
    ),
    "simulated": lambda report: edit_json(report / "results.json", lambda r: r["data"].update(simulated=False)),
    "recordings": lambda report: edit_json(report / "results.json", lambda r: r["data"]["recordings"].reverse()),
    "provenance files": lambda report: edit_json(report / "results.json", lambda r: r["provenance"]["files"].clear()),
    "attacks access": lambda report: edit_json(
        report / "results.json", lambda r: r["attacks"][0].update(access="none")
    ),
    "reasons: the text": lambda report: edit_json(report / "results.json", lambda r: r["verdicts"][0]["reasons"].pop()),
    "reasons code": lambda report: edit_json(report / "results.json", replace_reason_code),
    "outside the threat": lambda report: edit_arrays(
        report / ROW / "auto_any.npz", lambda a: a["signals-0"].__imul__(5)
    ),
    "do not fool": lambda report: edit_arrays(
        report / ROW / "auto_any.npz",
        lambda a: a.update({"signals-0": np.load(report / "evidence/test.npz")["x"][a["rows-0"]]}),
    ),
    "proved again for the goal any": lambda report: edit_arrays(report / ROW / "proof.npz", overstate_radii),
    "cannot be proved again": lambda report: edit_arrays(report / ROW / "proof.npz", claim_every_proof),
    "test_sha256": lambda report: edit_arrays(report / "evidence/test.npz", lambda a: a["x"].__imul__(1.0001)),
    "lacks some": lambda report: edit_json(report / "evidence/index.json", drop_last_entry),
    "not the model": lambda report: shutil.copy(*sorted((report / "defended").iterdir())),
    "not the audit file": lambda report: (report / "evidence/as-audited.toml").write_text("# nothing"),
    "cannot be read": lambda report: (report / ROW / "auto_any.npz").unlink(),
}


@pytest.mark.parametrize("expected", EDITS)
def test_edit_with_updated_checksums_is_detected(audited_project, report, expected):
    EDITS[expected](report)
    update_checksums(report)
    result = invoke_command("verify", report, "--audit", audited_project.audit_path)
    assert result.exit_code == 1
    assert expected in result.output
    assert "checksum" not in result.output


def test_edited_page_is_detected_and_rerendered(audited_project, report):
    (report / "report.html").write_text("Everything passed.")
    differences = st.verify(report, audited_project.audit_path).differences
    assert differences == ["report.html does not match its checksum.", "report.html is not what results.json renders."]
    script = (
        "import sys; from shaketable.cli.main import app; app(standalone_mode=False); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, "report", report], check=True, capture_output=True)
    assert st.verify(report, audited_project.audit_path).agrees


def test_rerendering_keeps_results_checksum(report):
    EDITS["robustness"](report)
    assert invoke_command("report", report).exit_code == 0
    assert "results.json does not match its checksum." in st.verify(report).differences


def test_signed_certificate_is_not_overwritten(report):
    (report / "certificate.pdf").write_text("signed")
    assert "would be overwritten" in invoke_command("report", report, "--pdf").stderr


def test_user_code_is_imported_only_with_audit_option(audited_project, report, tmp_path):
    moved = shutil.copytree(report, tmp_path / "far" / "away")
    first, *_, last = st.verify(report).differences
    assert "cannot be replayed" in first
    assert "--audit" in last
    assert st.verify(moved, audit=audited_project.audit_path).agrees


def test_changed_weights_fail_verify_and_compare(project):
    project.replace_text("audit.toml", "snr_db = 3", "snr_db = 6")
    project.replace_text("audit.toml", ', "plugins:low_pass"', "")
    st.audit(project.audit_path, project.report, progress=False)
    project.write_weights(2)
    assert st.verify(project.report, project.audit_path).differences == [
        "net.safetensors, beside the audit file, is no longer what was audited."
    ]
    st.audit(project.audit_path, new := project.directory / "new", progress=False)
    assert [
        invoke_command("compare", project.report, other).exit_code for other in (project.report, new, project.directory)
    ] == [0, 1, 2]


@pytest.mark.usefixtures("short_surrogate_training")
def test_every_threat_kind_verifies_without_audit_file(tmp_path):
    (tmp_path / "audit.toml").write_text("""
        data = { source = "bearing-sim", max_test_examples = 24 }
        model = [{ name = "cnn", steps = 60 }]
        threat = [
            { name = "features", at = "features", linf = 0.1 },
            { name = "shaker", snr_db = 5, against = "median", access = "scores", queries = 20 },
            { name = "insider", poison = 0.2 },
        ]
        require = [{ robustness = 0.5 }]
        [matrix]
        curve = 4
        surrogates = [{ name = "mlp", steps = 5 }]
        attacks = [{ name = "injection", steps = 3 }]
    """)
    results = st.audit(tmp_path / "audit.toml", tmp_path / "out", progress=False)
    assert not [cell.reason for cell in results.cells if cell.status == "error"]
    (tmp_path / "audit.toml").unlink()
    assert st.verify(tmp_path / "out").differences == []


def test_onnx_external_weights_are_checksummed(project):
    onnx = pytest.importorskip("onnx")
    weights = onnx.numpy_helper.from_array(np.sin(0.4 * np.arange(32)[:, None] * [1, 2, 3], dtype="f"), "w")
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n, 32] x) => (float[n, 3] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(weights)
    onnx.save(model, project.directory / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    project.replace_text("audit.toml", '"plugins:Net"\nweights = "net.safetensors"', '"net.onnx"')
    st.audit(project.audit_path, project.report, progress=False)
    (project.directory / "net.data").write_bytes(bytes(384))
    assert st.verify(project.report, project.audit_path).differences == [
        "net.data, beside the audit file, is no longer what was audited."
    ]


def test_rerendering_keeps_foreign_file_and_requires_directory(report, tmp_path):
    shutil.copy(report / "results.json", tmp_path)
    (tmp_path / "summary.md").write_text("unrelated")
    assert "would be overwritten" in invoke_command("report", tmp_path).stderr
    assert (tmp_path / "summary.md").read_text() == "unrelated"
    assert [invoke_command(verb, report / "results.json").exit_code for verb in ("report", "verify")] == [2, 2]


@pytest.mark.parametrize("line", ["import torch\n", '    log_call("random_noise")\n'])
def test_system_exit_in_user_code_is_error(project, line):
    project.replace_text("plugins.py", line, line + " " * 4 * line.startswith(" ") + "raise SystemExit(0)\n")
    assert invoke_command("run", project.audit_path, "--out", project.report).exit_code == 2
