"""The tables as LaTeX, to ``\\input`` in a paper."""

import re
from collections.abc import Iterator
from hashlib import sha256

from shaketable.records.results import Results, ThreatSummary
from shaketable.reports.text import wording
from shaketable.reports.text.regression import list_error_notes
from shaketable.reports.view_models.faults import FAULT_NOTICE, FaultReport, remove_faults
from shaketable.reports.view_models.tables import NAME_HEADINGS, RobustnessTable, build_threat_tables

_PREAMBLE = r"""% Needs \usepackage{booktabs,graphicx}.
% Names are written in UTF-8. Other scripts than Latin need XeLaTeX or LuaLaTeX, and a font that has them.
"""
_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # At the start of a row, these would be read as options of the line break before it.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r'\texttt{\string"}',
        "−": "$-$",
        "±": r"$\pm$",
        "–": "--",
    }
)
_LIGATURE = re.compile(r"([-',])(?=\1)")


def latex(results: Results) -> str:
    """Return one table per threat and goal. A table that is wider than the page is scaled to fit."""
    tables = (
        "\n".join(_render_table(results, threat, table))
        for threat in remove_faults(results).threats
        for table in build_threat_tables(results, threat.name)
    )
    fault_tables = ["\n".join(_render_fault_table(faults))] if (faults := FaultReport(results)) else []
    return _PREAMBLE + "".join(f"\n{table}\n" for table in (*tables, *fault_tables))


def _render_table(results: Results, threat: ThreatSummary, table: RobustnessTable) -> Iterator[str]:
    # The bounds follow the worst case, which is the figure that they bound.
    index = len(NAME_HEADINGS) + len(table.attacks) + 2
    bounds = {"95% bounds": [row.worst_case.interval for row in table.rows]}
    if any(new_recording_bounds := [row.worst_case.interval_new_recordings for row in table.rows]):
        bounds["new recordings"] = new_recording_bounds
    columns = [[heading, *map(wording.format_interval, intervals)] for heading, intervals in bounds.items()]
    headings, *rows = (
        [*line[:index], *texts, *line[index:]] for line, *texts in zip(table.format_rows(), *columns, strict=True)
    )
    caption = [
        f"{wording.GOAL_TITLES[table.goal]} under the threat {threat.name} ({wording.describe_threat(threat)}),",
        f"on {table.count_text}.",
        *[wording.SIMULATED_NOTICE] * results.data.simulated,
        *(f"{name}: {sentence}" for sentence, name in list_error_notes(results, threat.name)),
        wording.build_legend(results),
        "Each bound on the worst case is one-sided, at 95% confidence, for further examples like these"
        + ", and in the next column for new recordings" * (len(bounds) > 1)
        + "."
        + " They contain the bounds of every seed." * (len(results.seeds) > 1),
    ]
    return _render_environment(caption, _make_label(table), headings, rows, len(NAME_HEADINGS))


def _render_fault_table(faults: FaultReport) -> Iterator[str]:
    headings, *rows = faults.format_rows(has_bounds=True)
    caption = [
        "Robustness to sensor faults in percent, rounded down, with one-sided 95% bounds in brackets.",
        *[wording.SIMULATED_NOTICE] * faults.results.data.simulated,
        FAULT_NOTICE,
    ]
    return _render_environment(caption, "tab:sensor-faults", headings, rows, len(headings) - len(faults.goals))


def _render_environment(
    caption: list[str], label: str, headings: list[str], rows: list[list[str]], text_column_count: int
) -> Iterator[str]:
    """Yield the lines of one table. The first ``text_column_count`` columns are left-aligned."""
    yield r"\begin{table}"
    yield r"\centering\small"
    yield rf"\caption{{{_escape_text(' '.join(caption))}}}\label{{{label}}}\smallskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{'l' * text_column_count}{'r' * (len(headings) - text_column_count)}}}"
    yield from (r"\toprule", _render_row(headings), r"\midrule", *map(_render_row, rows), r"\bottomrule")
    yield r"\end{tabular}}"
    yield r"\end{table}"


def _make_label(table: RobustnessTable) -> str:
    """Return ``tab:THREAT:GOAL``. A name that had to be changed is followed by its checksum, which keeps it unique."""
    slug = "-".join(re.findall("[A-Za-z0-9]+", table.threat))
    checksum = "" if slug == table.threat else f":{sha256(table.threat.encode()).hexdigest()[:8]}"
    return f"tab:{slug[:60] if checksum else slug}{checksum}:{table.goal}"


def _render_row(cells: list[str]) -> str:
    return " & ".join(map(_escape_text, cells)) + r" \\"


def _escape_text(text: str) -> str:
    parts = _LIGATURE.sub("\\1\n", wording.replace_control_characters(text)).split("\n")
    return "{}".join(part.translate(_ESCAPES) for part in parts)
