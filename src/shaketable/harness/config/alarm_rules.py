"""The sequences of a test set, and an audit's data with consecutive test windows for its alarm rules."""

from collections.abc import Callable, Sequence

from shaketable.core.examples import Dataset, Examples
from shaketable.data.options import limit_test_runs
from shaketable.errors import InputError
from shaketable.harness.config.audit_file import AuditFile
from shaketable.records.alarms import AlarmSequences
from shaketable.records.results import AlarmRule


def build_sequences(
    rule: AlarmRule | None, test: Examples, healthy: Sequence[int], recording_names: Sequence[str] = ()
) -> AlarmSequences | None:
    """Return None without a rule. Raises ``InputError`` if the rule cannot be applied to ``test``."""
    if rule is None:
        return None
    if test.values is not None:
        raise InputError("alarm_rule counts windows that are called damaged, so it does not apply to regression.")
    groups = None if test.groups is None else test.groups.cpu().numpy()
    return AlarmSequences.from_labels(rule, test.y.cpu().numpy(), groups, healthy, recording_names)


def load_audit_data(file: AuditFile, load_dataset: Callable[..., Dataset]) -> Dataset:
    """Call ``load_dataset``. If a model has an alarm rule, ``max_test_examples`` selects contiguous runs of windows."""
    if not (rules := file.alarm_rules):
        return load_dataset()
    data = load_dataset(max_test_examples=None)
    if data.discontinuous_recordings:
        raise InputError(
            f"alarm_rule needs consecutive test windows, and in the recording {data.discontinuous_recordings[0]!r} "
            "examples of another split lie between them, as after a random split. Test whole recordings, or one "
            "contiguous range of each."
        )
    for title, rule in rules.items():
        try:
            build_sequences(rule, data.test, data.healthy, data.recordings)
        except InputError as error:
            raise InputError(f"The model {title!r}: {error}") from None
    max_count = (file.data.model_extra or {}).get("max_test_examples")
    return data if max_count is None else limit_test_runs(data, int(max_count), max(rule.of for rule in rules.values()))
