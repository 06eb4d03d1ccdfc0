"""The HTML report: as text, as a PDF, and in a real browser."""

import re
import shutil
from html import unescape

import numpy as np
import pytest
from pypdfium2 import PdfDocument

from shaketable.records.messages import Message
from shaketable.records.results import Requirement
from shaketable.reports.folder import render_reports
from shaketable.reports.page import render_html
from shaketable.reports.pdf import render_pdf

NAMES = ("<img src=x onerror=alert(1)>", '</style>"}$\\alpha$', "{{ 7*7 }} &amp;", "轴承 محمل")
DEFENSES = ("none", "adversarial-training", "distillation", "generative-detector", "smoothing")


def extract_text(html, section=None):
    body = re.search(rf'<section id="{section}">.*?</section>' if section else "<body>.*", html, re.DOTALL)[0]
    return " ".join(unescape(re.sub(r"<[^>]*>", "", re.sub(r"</t[dh]>", " ", body))).split())


def extract_page_texts(pdf):
    """Uses PDFium: pypdf 7.5 misdecodes the embedded CMap that WeasyPrint writes for a font with missing glyphs."""
    with PdfDocument(pdf) as document:
        return [" ".join(pdf_page.get_textpage().get_text_bounded().split()) for pdf_page in document]


@pytest.fixture(scope="module")
def many_rows(make_full):
    return make_full(["deployed", *"abcdefg"], DEFENSES)


@pytest.fixture(scope="module")
def special_names(make_full):
    """Every name contains markup or is very long."""
    results = make_full()
    threat = results.threats[0].copy_with(name=NAMES[1], budget=NAMES[0])
    data_fields = {"unit": NAMES[0], "source": "</title>" + NAMES[0], "description": NAMES[1], "recordings": 8}
    results = make_full([NAMES[0], "w" * 300], [NAMES[3]], [NAMES[2]], (threat,), classes=NAMES, **data_fields)
    return results.copy_with(created=NAMES[1], data=results.data.copy_with(recordings=NAMES * 2))


def test_summary_states_verdict_basis_and_next_step(make_full):
    summary = extract_text(render_html(make_full(scales=np.where(np.arange(400) // 100 == 1, 0.5, 50))), "summary")
    for expected in (
        "✗ Fail The requirement is not met.",
        "A disturbance 31 dB below the signal hides all the “inner” faults.",
        "median test window, of 0.3 g RMS, such a disturbance is 0.0085 g RMS",
        "At least 90% of faults must still be detected under a disturbance 25 dB below the signal",
        "66.6%",
        "a stronger attack may find more",
        "Nothing is proved at the budget.",
        "Further windows like these",
        "do not rely on “wdcnn” with no defence",
    ):
        assert expected in summary


def test_summary_states_run_length_of_pass(make_full):
    requirement = Requirement(goal="miss-damage", robustness=0.9, run_length=7)
    html = render_html(make_full(requirements=[requirement], scales=np.full(400, 9.0)))
    assert "A pass allows for failures in runs of 7 windows." in extract_text(html, "summary")
    assert "with failures in runs of 7 windows" in extract_text(html, "verdicts")


def test_summary_states_proved_pass(make_full):
    proof = Requirement(goal="miss-damage", robustness=0.5, evidence="proved", population="new-recordings")
    html = render_html(make_full(defenses=["smoothing"], requirements=[proof], scales=np.full(400, 9.0)))
    assert all(
        expected in extract_text(html, "summary")
        for expected in ("✓ Pass", "proof 100.0% proved", "New recordings, made")
    )
    assert "stronger attack may find more" not in extract_text(html, "summary")
    assert re.search(r"same conditions .* new recordings 100.0% proved", extract_text(html, "verdicts"))


def test_summary_lists_cautions(many_rows, make_full):
    summary = extract_text(render_html(many_rows), "summary")
    for expected in ("have a warning", "training data of “deployed” is unknown", "more than it was set to", "competed"):
        assert expected in summary
    false_alarms = make_full(scales=np.where(np.arange(400) < 100, 0.5, 50))
    assert "No requirement covers “healthy called damaged”" in extract_text(render_html(false_alarms), "summary")
    two_threats = make_full(
        threats=(false_alarms.threats[0], false_alarms.threats[0].copy_with(name="loud")), defenses=["smoothing"]
    )
    cells = [c.copy_with(failed_indices=tuple(range(400))) if c.threat == "loud" else c for c in two_threats.cells]
    unrequired = extract_text(
        render_html(two_threats.copy_with(cells=cells, verdicts=two_threats.verdicts[:1])), "summary"
    )
    assert "under the threat “loud”. Against that, “wdcnn” with smoothing is robust on only 0.0%" in unrequired
    independent = Requirement(goal="miss-damage", robustness=0.9, run_length=1)
    marginal = make_full(
        list("abcdefgh"), scales=np.where(np.arange(400) % 15 == 0, 0.5, 50), requirements=[independent]
    )
    assert {verdict.verdict for verdict in marginal.verdicts} == {"pass"}
    assert "not every pass holds" in extract_text(render_html(marginal), "summary")


def test_table_shows_values_with_bounds(make_full):
    results = make_full(defenses=["smoothing"], attacks=["pgd"], seeds=(0, 1))
    by_seed = [((0.5, 0.6), (0.1, 0.8), 0.5599), ((0.405, 0.55), (0.2, 0.9), 0.5)]
    fields = "interval", "interval_new_recordings", "robustness"
    cells = tuple(
        cell.copy_with(proved=0.25, **dict(zip(fields, by_seed[cell.seed], strict=True))) for cell in results.cells
    )
    row = "wdcnn smoothing 100.0 52.9 ±4.2 40.5–60.0 10.0–90.0 25.0 52.9 ±4.2 40–60"
    assert row in extract_text(render_html(results.copy_with(cells=cells)), "robustness")


def test_minimal_results_render_every_section(results):
    html = render_html(results)
    assert len(re.findall("<section", html)) == 11
    assert all(" ".join(verdict.reasons) in extract_text(html, "verdicts") for verdict in results.verdicts)
    assert "ended in an error: RuntimeError: out of memory." in extract_text(html, "summary")
    for expected in ("hold no curve", "no predictions from which", "hold no example", "unknown to us", "hold none"):
        assert expected in extract_text(html)


@pytest.mark.parametrize("status", ["error", "not-applicable"])
def test_rows_without_values_claim_nothing(make_full, status):
    results = make_full()
    blank = {"robustness": None, "interval": None}
    cells = tuple(cell.copy_with(status=status, reason="It broke.", curve=None, **blank) for cell in results.cells)
    verdicts = tuple(
        item.copy_with(verdict="inconclusive", reasons=(Message.from_value("It broke."),), **blank)
        for item in results.verdicts
    )
    summary = extract_text(render_html(results.copy_with(cells=cells, verdicts=verdicts)), "summary")
    assert all(expected in summary for expected in ("That is not a pass", "It broke.", "as not having passed"))
    assert "None of the attacks" not in summary
    assert "No verdict" in extract_text(render_html(results.copy_with(cells=cells, verdicts=())), "summary")


def test_threat_descriptions(make_full):
    sensor = make_full().threats[0]
    unmeasured = {"physical": (), "levels": ()}
    threats = (
        sensor.copy_with(name="outsider", access="labels", norm="linf", amount=0.03, relative=False, physical=(0.03,)),
        sensor.copy_with(name="behind", at="features", **unmeasured),
        sensor.copy_with(name="insider", at="training", access="none", budget="5% poisoned", **unmeasured),
    )
    html = render_html(make_full(threats=threats, groups=None))
    for expected in (
        "0.03 g peak, 20 dB below the 0.3 g RMS",
        "black-box (an outsider)",
        "1,000 queries",
        "training (poisoning)",
        "Poisoned training data hides",
        "A change to the features",
        "tracing one takes access to the model",
        "taken as independent",
        "not a statement of compliance",
    ):
        assert expected in extract_text(html)


def test_binary_model_confusion_uses_data_classes(make_full):
    results = make_full(scales=np.where(np.arange(400) // 100 == 2, 0.5, 50))

    def merge_classes(predictions):
        return tuple(min(prediction, 1) for prediction in predictions)

    (model,) = results.tested_models
    model = model.copy_with(
        classes=("healthy", "damaged"), labels=merge_classes(model.labels), predictions=merge_classes(model.predictions)
    )
    cells = tuple(cell.copy_with(predictions=merge_classes(cell.predictions)) for cell in results.cells)
    breakdown = extract_text(render_html(results.copy_with(tested_models=(model,), cells=cells)), "breakdown")
    assert "healthy damaged normal not attacked for this goal inner 100 outer 100 0 ball 100" in breakdown


def test_confusion_rows_follow_model_class_order(make_full):
    results = make_full(scales=np.full(400, 50))
    (model,) = results.tested_models
    labels = tuple(3 - label for label in model.labels)
    model = model.copy_with(classes=model.classes[::-1], labels=labels, predictions=labels)
    breakdown = extract_text(render_html(results.copy_with(tested_models=(model,))), "breakdown")
    assert "ball outer inner normal ball 100 outer 100 inner 100 normal 100" in breakdown


def test_recordings_with_similar_paths_are_distinguishable(make_full):
    results = make_full(scales=np.full(400, 0.5))
    names = tuple(f"recordings/inner/I_{rpm}_1.mat" for rpm in range(1000, 1800, 100))
    breakdown = extract_text(render_html(results.copy_with(data=results.data.copy_with(recordings=names))), "breakdown")
    assert all(name in breakdown for name in names)


@pytest.mark.parametrize(("format_version", "expected"), [(2, "one try in ten"), (3, "one try in 1,000")])
def test_summary_states_vote_error_of_smoothing_proof(make_full, format_version, expected):
    requirement = Requirement(goal="miss-damage", robustness=0.5, evidence="proved")
    results = make_full(defenses=["smoothing"], requirements=[requirement], scales=np.full(400, 9.0))
    assert expected in extract_text(render_html(results.copy_with(format=format_version)), "summary")


def test_page_size_is_bounded(make_full):
    classes = tuple(f"class {number}" for number in range(50))
    html = render_html(make_full(attacks=(), requirements=(), classes=classes, windows=100_000, recordings=5000))
    assert len(html) < 250_000
    assert "The weakest 20 of 4,900 recordings" in extract_text(html)


def test_pdf_marks_every_page_and_fetches_nothing(special_names, tmp_path, monkeypatch):
    printed = extract_page_texts(render_pdf(special_names))
    assert all("SIMULATED DATA" in item for item in printed)
    assert "What to do next" in printed[0]
    assert NAMES[0] in printed[1]
    assert "Signature" in printed[-1]
    assert "176 of 300 test examples" in printed[0]
    assert "轴承" in printed[0]  # extractable even if no installed font has these glyphs
    assert "\0" not in "".join(printed)

    (secret := tmp_path / "secret.css").write_text("body::after { content: 'fetched' }")
    monkeypatch.setattr(
        "shaketable.reports.pdf.render_html", lambda _: f'<link rel="stylesheet" href="{secret.as_uri()}">a'
    )
    assert extract_page_texts(render_pdf(special_names)) == ["a"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as launched:
        yield launched


@pytest.mark.parametrize("fixture_name", ["many_rows", "special_names"])
def test_browser_loads_fits_and_prints_page(browser, fixture_name, request, tmp_path):
    results = request.getfixturevalue(fixture_name)
    (file := tmp_path / "report.html").write_text(render_html(results), encoding="utf-8")
    tab, events = browser.new_page(), []
    for kind in ("console", "pageerror", "dialog"):
        tab.on(kind, lambda event: events.append(event))
    tab.on("request", lambda request: events.append(request.url))
    tab.goto(file.as_uri())

    assert tab.locator("script, img, iframe").count() == 0
    assert all(
        name in tab.inner_text("#provenance") for name in (*results.data.classes, results.tested_models[-1].model)
    )
    assert tab.evaluate("[...document.querySelectorAll('nav a')].every(link => document.querySelector(link.hash))")
    for width in (1280, 400):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width

    printed = extract_page_texts(tab.pdf(prefer_css_page_size=True, page_ranges="1-3"))
    assert all("SIMULATED" in item for item in printed)
    assert "What to do next" in printed[0]
    assert events == [file.as_uri()]


def test_next_step_states_required_sample_size(make_full):
    requirement = Requirement(goal="miss-damage", robustness=0.9, population="new-recordings")
    html = render_html(make_full(requirements=[requirement], scales=np.full(400, 9.0)))
    assert "not having passed. There are too few recordings: at this rate 29 would do" in extract_text(html, "summary")


def test_report_on_spectra_does_not_mention_windows(make_full):
    threat = make_full().threats[0].copy_with(is_spectral=True)
    results = make_full(threats=(threat,), recordings=400, rate=None, frequencies=tuple(range(2048)))
    results = results.copy_with(adversarial_examples=())
    assert "further spectra like these" in extract_text(render_html(results), "summary")
    for name, contents in render_reports(results).items():
        assert b"window" not in contents, name
