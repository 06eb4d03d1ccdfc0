"""The report as one HTML page, which needs no network and runs no script."""

import math
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from shaketable.records import formatting, verdicts
from shaketable.records.messages import Message
from shaketable.records.results import Interval, Results
from shaketable.records.terms import WORST_CASE
from shaketable.reports import hardening
from shaketable.reports.text import advice, alarms, budgets, regression, wording
from shaketable.reports.text.headlines import build_headline
from shaketable.reports.view_models import charts, faults, predictions
from shaketable.reports.view_models.delays import list_row_delays
from shaketable.reports.view_models.landmarks import find_budget_scale, list_budget_warnings
from shaketable.reports.view_models.summary import ReportSummary
from shaketable.reports.view_models.tables import build_threat_tables
from shaketable.reports.view_models.worst_cases import RobustnessCurve


def render_html(results: Results) -> str:
    views = {"summary": ReportSummary(results), "faults": faults.FaultReport(results)}
    template = _load_environment().get_template("report.html")
    return template.render(results=results, attack_results=faults.remove_faults(results), **views)


@cache
def _load_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("shaketable.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: wording.replace_control_characters(value) if type(value) in (str, Message) else value,
    )
    environment.filters |= {
        "percent": formatting.format_percent,
        "exact_percent": formatting.format_exact_percent,
        "with_noun": formatting.format_count,
        "thousands": "{:,}".format,
        "significant": budgets.format_significant,
        "decibels_below": budgets.format_decibels_below,
        "truncate_middle": wording.truncate_middle,
        "shade_class": _get_shade_class,
        "whole_percent_interval": _format_whole_percent_interval,
        "to_curve": RobustnessCurve.from_case,
        "count_decisions": verdicts.count_decisions,
        "describe_multiple_testing": verdicts.describe_multiple_testing,
    }
    environment.globals.update(advice=advice, wording=wording, charts=charts, Budget=budgets.Budget, log10=math.log10)
    environment.globals.update(build_tables=build_threat_tables, build_headline=build_headline, WORST_CASE=WORST_CASE)
    environment.globals.update(hardening=hardening, alarms=alarms, predictions=predictions, regression=regression)
    environment.globals.update(list_row_delays=list_row_delays)
    environment.globals.update(fault_views=faults, UNCONFIRMED_PASS_CODES=verdicts.UNCONFIRMED_PASS_CODES)
    environment.globals.update(find_budget_scale=find_budget_scale, list_budget_warnings=list_budget_warnings)
    return environment


def _get_shade_class(fraction: float | None) -> str:
    """Return the CSS class of the tenth that ``fraction`` lies in."""
    return "" if fraction is None else f"shade-{min(int(round(fraction * 10, 9)), 9)}"


def _format_whole_percent_interval(interval: Interval | None) -> str:
    """Round both bounds outwards."""
    return "" if interval is None else f"{math.floor(100 * interval[0])}–{math.ceil(round(100 * interval[1], 9))}"
