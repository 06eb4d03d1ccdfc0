"""The sentences about alarm rules and detection delays that all output formats share."""

import math
from collections import defaultdict
from collections.abc import Iterator

from shaketable.records.alarms import MIN_SEQUENCES_PER_RUN
from shaketable.records.formatting import format_count
from shaketable.records.results import AlarmRule, DataSummary, Results
from shaketable.reports.view_models.delays import DelaySummary, RowDelays, list_row_delays

NEVER_TEXT = "never within the recording"
_MAX_NAMED_MODELS = 4


def format_rule(rule: AlarmRule | None) -> str:
    return "" if rule is None else f"{rule.at_least} of {rule.of}"


def format_duration(window_count: float, data: DataSummary) -> str:
    """Return a number of windows, with its duration if the windows are waveforms."""
    if math.isinf(window_count):
        return NEVER_TEXT
    seconds = f" ({float(f'{window_count * data.shape[-1] / data.rate:.3g}'):g} s)" if data.rate else ""
    return format_count(int(window_count), "window") + seconds


def describe_rules(results: Results) -> str:
    """Return the sentences that state each alarm rule and what is counted under it, or "" if no model has one."""
    models_by_rule: dict[AlarmRule | None, dict[str, None]] = defaultdict(dict)
    for cell in results.cells:
        models_by_rule[cell.alarm_rule][f"“{cell.model}”"] = None
    if not any(models_by_rule):
        return ""
    sentences = []
    for rule, models in models_by_rule.items():
        names = ", ".join(list(models)[:_MAX_NAMED_MODELS]) + " and others" * (len(models) > _MAX_NAMED_MODELS)
        if rule is None:
            sentences.append(f"For {names}, counts are of single windows.")
            continue
        subject = f"For {names}, the alarm" if len(models_by_rule) > 1 else "The alarm"
        sentences.append(
            f"{subject} is raised when at least {rule.at_least} of {format_count(rule.of, 'consecutive window')} are "
            f"called damaged. Counts and percentages are of sequences of {format_duration(rule.of, results.data)}."
        )
    if any(rule and _has_short_healthy_recordings(rule, results.data) for rule in models_by_rule):
        sentences.append("The recordings are short: a monitor that runs without restarts can raise more false alarms.")
    return " ".join(sentences)


def describe_delay(delays: RowDelays, data: DataSummary) -> str:
    """Return the sentences that compare the attacked delay of one row with the clean and the proved one."""
    sentences = [
        f"With no attack, {_describe_first_alarm(delays.clean, data)}.",
        f"Under attack, {_describe_first_alarm(delays.attacked, data)}.",
    ]
    if not delays.attacked.never_count and delays.attacked.longest_silence >= delays.attacked.maximum:
        silence = format_duration(delays.attacked.longest_silence, data)
        sentences.append(f"The longest time with no alarm was {silence}.")
    if delays.proved and not delays.proved.never_count:
        silence = format_duration(delays.proved.longest_silence, data)
        sentences.append(f"It is proved that no attack hides the damage in these recordings for more than {silence}.")
    if delays.has_warning:
        sentences.append("The attacks have a diagnostic warning, so a longer delay may be possible.")
    return " ".join(sentences)


def list_delay_sentences(results: Results, threat: str) -> Iterator[str]:
    for delays in list_row_delays(results, threat):
        yield f"Detection delay of {delays.row.model} / {delays.row.defense}: {describe_delay(delays, results.data)}"


def _describe_first_alarm(summary: DelaySummary, data: DataSummary) -> str:
    recordings = format_count(summary.recording_count, "damaged recording")
    if summary.never_count:
        return f"the alarm was never raised within the recording in {summary.never_count:,} of {recordings}"
    scope = f" in the slowest of {recordings}" * (summary.recording_count > 1)
    return f"the first alarm took {format_duration(summary.maximum, data)}{scope}"


def _has_short_healthy_recordings(rule: AlarmRule, data: DataSummary) -> bool:
    """Return whether many healthy sequences begin a recording, so that no false alarm can straddle into them."""
    pairs = zip(data.labels, data.groups or (), strict=True)
    groups = [group for label, group in pairs if not data.healthy or data.classes[label] in data.healthy]
    return rule.at_least > 1 and len(groups) < MIN_SEQUENCES_PER_RUN * rule.of * len(set(groups))
