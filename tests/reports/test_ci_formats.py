import re
import shutil
import subprocess
import sys
from xml.etree.ElementTree import fromstring

import pytest
from markdown_it import MarkdownIt

from shaketable.records.terms import WORST_CASE
from shaketable.reports.junit import junit
from shaketable.reports.latex import latex
from shaketable.reports.markdown import render_markdown
from shaketable.reports.pull_request import summary

NAMES = ["<b>&amp;]]>", "@octocat #1 www.example.com", r"`a|b` \| ``c", r"[\input{x}] 5% $_^~ --", "*轴承*"]


def make_named_results(make_results, name):
    return make_results([name], {name: 0.9}, [name], threat=name, classes=("normal", name, "b", "c"))


def test_junit_reports_inconclusive_as_failure(results):
    decisions = ["pass", "fail", "inconclusive"]
    verdicts = tuple(
        verdict.copy_with(verdict=decision) for verdict, decision in zip(results.verdicts, decisions, strict=False)
    )
    [suite] = fromstring(junit(results.copy_with(verdicts=verdicts)).encode())
    actual = [[(child.tag, child.get("type")) for child in case] for case in suite]
    assert actual == [
        [("system-out", None)],
        [("failure", "fail")],
        [("failure", "inconclusive")],
        [("error", "error")],
    ]
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["4", "2", "1", "0"]
    assert "apn, any, seed 0: RuntimeError: out of memory." in suite[3][0].text


def test_junit_test_names_are_unique(results):
    first = results.verdicts[0]
    changes = [
        {},
        {"evidence": "proved"},
        {"population": "new-recordings"},
        {"classes": ("ball",)},
        {"confidence": 0.5},
    ]
    verdicts = tuple(first.copy_with(requirement=first.requirement.copy_with(**change)) for change in changes)
    [suite] = fromstring(junit(results.copy_with(verdicts=verdicts, cells=())).encode())
    assert len({case.get("name") for case in suite}) == len(changes)


@pytest.mark.parametrize(("name", "expected"), [*zip(NAMES, NAMES, strict=True), ("a\0\x1b\ufffe\ud800b", "a    b")])
def test_junit_escapes_names(results, name, expected):
    verdict = results.verdicts[0].copy_with(model=name, threat=name, reasons=(name,))
    cell = results.cells[0].copy_with(status="error", attack=name, reason=name)
    [[failed, errored]] = fromstring(junit(results.copy_with(verdicts=(verdict,), cells=(cell,))).encode())
    assert failed.get("name").startswith(f"{expected} / none")
    assert failed[0].text == errored[0].get("message") == expected


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("with_verdicts", [True, False])
def test_summary_sets_names_as_code(make_results, name, with_verdicts):
    results = make_named_results(make_results, name)
    blocks = MarkdownIt().enable("table").parse(summary(results if with_verdicts else results.copy_with(verdicts=())))
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert [span.content for span in spans if span.type == "code_inline"][:3] == [name] * 3
    assert not re.search(r"[@#<轴\\|`]|www", "".join(span.content for span in spans if span.type == "text"))


def test_summary_is_sorted_and_fits_comment(results):
    name, passed = "`|" * 500, results.verdicts[0].copy_with(verdict="pass")
    long = passed.copy_with(model=name, defense=name, threat=name, reasons=("`" * 9000,))
    long = long.copy_with(verdict="inconclusive", requirement=long.requirement.copy_with(classes=(name,)))
    text = summary(results.copy_with(verdicts=(*[passed] * 200, *[long] * 200, passed.copy_with(verdict="fail"))))
    assert len(text) < 65_536
    assert text.startswith("### Robustness audit: 1 fail, 200 inconclusive, 200 pass, an error in 1 row")
    assert re.search(r"\*\*(fail|inconclusive|pass)\*\*", text)[1] == "fail"
    assert "The report has 361 more." in text
    assert "out of memory" in text


@pytest.mark.parametrize("render", [render_markdown, latex])
def test_proved_column_requires_proofs(results, render):
    def add_proof(cell):
        return cell.copy_with(proved=0.4567 if (cell.model, cell.attack) == ("wdcnn", WORST_CASE) else None)

    rows = [
        re.split(r"\s*[|&]\s*", line.strip("|\\ "))
        for line in render(results.copy_with(cells=tuple(map(add_proof, results.cells)))).splitlines()
    ]
    last = {row[0]: row[-1] for row in reversed(rows)}
    assert (last["model"], last["mlp"], last["wdcnn"]) == ("proved", "–" if render is render_markdown else "--", "45.6")
    assert "proved" not in render(
        results.copy_with(cells=tuple(cell.copy_with(proved=None) for cell in results.cells), verdicts=())
    )


def test_latex_escapes_names(make_results):
    row = r"{[}\textbackslash{}input\{x\}{]} 5\% \$\_\textasciicircum{}\textasciitilde{} -{}- & "
    assert f"\n{row}{row}99.9 & " in latex(make_named_results(make_results, NAMES[3]))


def test_latex_bounds_follow_worst_case(make_results):
    results = make_results(models=["cnn"], defenses={"none": 0.5}, attacks=["pgd"])
    cells = tuple(c.copy_with(interval=(0.412, 0.587), interval_new_recordings=(0.1, 0.9)) for c in results.cells)
    headings, row = [line.split(" & ") for line in latex(results.copy_with(cells=cells)).splitlines() if "&" in line][
        :2
    ]
    assert headings[-3:] == [WORST_CASE, r"95\% bounds", r"new recordings \\"]
    assert row[-2:] == ["41.2--58.7", r"10.0--90.0 \\"]


def test_latex_labels_are_unique_and_valid(results):
    names = ["sensor", "a b", "a-b", "a_b", "", "轴", "承", *NAMES]
    threats = tuple(results.threats[0].copy_with(name=name) for name in names)
    cells = tuple(cell.copy_with(threat=name) for name in names for cell in results.cells[:40])
    text = latex(results.copy_with(threats=threats, cells=cells))
    labels = re.findall(r"\\label\{([A-Za-z0-9:-]+)\}", text)
    assert len(set(labels)) == text.count(r"\begin{table}") >= len(names)
    assert "tab:sensor:any" in labels


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_latex_compiles(make_results, tmp_path):
    name = "".join(map(chr, range(127, -1, -1))) + "é\n\n"
    (tmp_path / "tables.tex").write_text(
        latex(make_named_results(make_results, name)) + latex(make_results(seeds=(0, 1))), "utf-8"
    )
    paper = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{tables}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert process.returncode == 0, process.stdout


@pytest.mark.parametrize("render", [junit, summary, latex])
@pytest.mark.parametrize("simulated", [True, False])
def test_simulated_data_is_marked(results, render, simulated):
    assert ("simulated" in render(results.copy_with(data=results.data.copy_with(simulated=simulated)))) == simulated


def test_renderers_import_no_heavy_library():
    modules = ", ".join(f"shaketable.reports.{name}" for name in ("junit", "latex", "pull_request", "comparison"))
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "pandas", "matplotlib", "scipy.stats"} & set(loaded)


@pytest.mark.parametrize("name", NAMES)
def test_markdown_escapes_names(make_results, name):
    blocks = MarkdownIt().enable("table").parse(render_markdown(make_named_results(make_results, name)))
    assert [[span.content for span in block.children or ()] for block in blocks].count([name]) == 3 * 3 + 2
