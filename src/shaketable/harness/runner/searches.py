"""The searches behind a verdict, shared by ``audit`` and ``assert_robust``. Each has one of three roles.

- "column": an attack within the budget, which is a column of the tables.
- "curve": the minimum-perturbation search for robustness against budget. It costs several times as much as one budget,
  so it runs on a sample of the examples.
- "retry": a thorough retry of ``auto``. It should be the strongest attack, so a clearly stronger one shows a failure.
"""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shaketable.attacks.apn import apn
from shaketable.attacks.auto import auto
from shaketable.attacks.auto_blind import auto_blind
from shaketable.attacks.latent_sade import latent_sade
from shaketable.attacks.minimum_perturbation import find_minimum_perturbation
from shaketable.attacks.scenario import Attack
from shaketable.attacks.white_box.search import count_borderline_examples
from shaketable.core.examples import Dataset
from shaketable.core.seeding import derive_seed, seed_generators
from shaketable.errors import translate_write_errors
from shaketable.harness.config.alarm_rules import build_sequences
from shaketable.harness.config.audit_file import AuditFile
from shaketable.harness.runner.attack_runner import Attacker, AttackRunner, Batch, SignalSink
from shaketable.harness.runner.shared_results import (
    SharedResults,
    SourceSearch,
    find_identical_problems,
    select_shared_examples,
)
from shaketable.harness.storage.evidence import Role
from shaketable.harness.storage.task_results import Failure, catch_failure
from shaketable.records.messages import Message
from shaketable.records.outcome import BoolArray, IntArray, Outcome, Proof, compute_worst_case
from shaketable.records.results import AlarmRule, Curve, Row
from shaketable.records.terms import GOALS_BY_SEVERITY, MAX_ROWS_FOR_ALL_GOALS, MAXIMUM_ERROR, GoalName
from shaketable.threats import Threat

MINIMUM_SEARCH_NAME = "smallest"
"""The name of the minimum-perturbation search in seeds and stored files."""
SEARCH_ERROR = "search-error"
"""The diagnostic of a search that raised after some successes. Its outcome holds those successes."""
MAX_SPOOL_BYTES = 2**24
"""Above this size, the successful signals of a running search move from memory to a temporary file."""

thorough_auto = partial(auto, thorough=True)


class Search(NamedTuple):
    attack: str
    goal: GoalName
    role: Role


def list_searches(
    attacks: Iterable[str], goals: Sequence[GoalName], curve_goals: Iterable[GoalName], has_detector: bool
) -> list[Search]:
    """Return the first round: every attack for every goal, then the minimum-perturbation search of each curve."""
    applicable = [attack for attack in attacks if has_detector or attack != "auto-blind"]
    columns = [
        Search(attack, goal, "column")
        for attack, goal in product(applicable, goals)
        if (attack, goal) != (MAXIMUM_ERROR, "any")
    ]
    return [*columns, *(Search(MINIMUM_SEARCH_NAME, goal, "curve") for goal in curve_goals)]


def get_source_search(search: Search, searches: Collection[Search]) -> Search | None:
    """Return the one of ``searches`` whose results ``search`` may reuse, if the threat grants gradients.

    Without gradients each goal has its own query budget, and a second randomised search finds further successes.
    """
    source = search._replace(goal="any")
    is_shareable = (search.attack, search.role) in (("auto", "column"), (MINIMUM_SEARCH_NAME, "curve"))
    return source if is_shareable and source != search and source in searches else None


def get_classifier_search(search: Search, attack: Attack | None) -> Search | None:
    """Return the search of the classifier alone that equals ``search``, or None if ``attack`` uses the detector.

    A rejection achieves ``false-alarm``, so under that goal a signal that fails on the classifier may still succeed.
    """
    function = getattr(attack, "func", attack)
    if search.goal == "false-alarm" or function not in (auto_blind, apn, latent_sade):
        return None
    return search._replace(attack="auto") if function is auto_blind else search


def replay_search(
    source: SourceSearch, name: str, runner: AttackRunner, threat: Threat, signal_sink: SignalSink
) -> Outcome:
    """Return the outcome of the signals of ``source`` on ``runner``, with the queries and the time of that search."""
    x, start_time = runner.test.x, time.perf_counter()
    batches = ((torch.tensor(indices).to(x.device), x.new_tensor(signals)) for indices, signals in source.signals)
    batches = (batch for batch in batches if len(batch[0]))
    with seed_generators(derive_seed(runner.seed, name, goal := source.outcome.goal)):
        outcome = runner.evaluate_signals(batches, threat.around(x), name, goal, signal_sink)
    seconds = source.outcome.seconds + time.perf_counter() - start_time
    return replace(outcome, queries=source.outcome.queries, seconds=seconds)


def run_search(
    search: Search,
    attack: Attack | None,
    runner: AttackRunner,
    attacker: Attacker,
    data: Dataset,
    curve_size: int | None,
    signal_sink: SignalSink,
    alarm_rule: AlarmRule | None = None,
    source: SourceSearch | None = None,
    curve_goals: Sequence[GoalName] = (),
) -> Outcome | Failure:
    """Run ``search``, and pass each successful signal to ``signal_sink``. Only the role "column" uses ``attack``.

    ``source`` is the finished search that ``get_source_search`` names, and ``curve_goals`` are those of the row. If
    ``search`` raises after some successes, the outcome holds them, with the diagnostic ``SEARCH_ERROR``.
    """
    method = {"column": attack, "retry": thorough_auto, "curve": find_minimum_perturbation}[search.role]
    assert method is not None
    x, run_attack = runner.test.x, partial(runner.run_attack, method, search.attack, attacker, search.goal)
    mask = source_mask = np.ones(len(x), bool)
    if search.role == "curve":
        select_examples = partial(_select_searched_examples, data, runner, curve_goals, curve_size, alarm_rule)
        mask, source_mask = select_examples(search.goal), select_examples("any")
        run_attack = partial(run_attack, example_mask=torch.from_numpy(mask).to(x.device), is_unbounded=True)
    shared = None
    if source is not None and "less-access" not in source.outcome.diagnostics:
        goal, has_detector = runner.get_goal(search.goal), runner.evaluator.has_detector
        is_shareable = select_shared_examples(source.outcome, goal, has_detector, search.role == "curve")
        if (shared_mask := mask & source_mask & is_shareable).any():
            shared = SharedResults(source, shared_mask)

    with SpooledTemporaryFile(MAX_SPOOL_BYTES) as spool:
        batch_indices: list[IntArray] = []

        def record_successes(indices: IntArray, signals: NDArray[Any]) -> None:
            signal_sink(indices, signals)
            with translate_write_errors("the temporary directory"):
                np.save(spool, signals)
            batch_indices.append(indices)

        def read_successes() -> Iterator[Batch]:
            spool.seek(0)
            for indices in batch_indices:
                yield torch.from_numpy(indices).to(x.device), x.new_tensor(np.load(spool))

        for batch in shared.iterate_signals() if shared else ():
            record_successes(*batch)
        result = catch_failure(lambda: run_attack(signal_sink=record_successes, shared=shared))
        if isinstance(result, Outcome) or not batch_indices:
            return result
        with seed_generators(derive_seed(runner.seed, search.attack, search.goal)):
            ball = attacker.threat.around(x)
            outcome = runner.evaluate_signals(read_successes(), ball, search.attack, search.goal, lambda *_: None)
    return replace(outcome, diagnostics={**outcome.diagnostics, SEARCH_ERROR: _describe_failure(search, result)})


def _select_searched_examples(
    data: Dataset,
    runner: AttackRunner,
    curve_goals: Sequence[GoalName],
    count: int | None,
    alarm_rule: AlarmRule | None,
    goal: GoalName,
) -> BoolArray:
    """Return the mask of a curve's sample. For ``any``, add the other curves' examples that pose the same problem."""
    labels, has_detector = runner.test.y.cpu().numpy(), runner.evaluator.has_detector
    mask = np.zeros(len(labels), bool)
    mask[merge_curve_examples(data, runner, [goal], count, alarm_rule)] = True
    for other in curve_goals if goal == "any" else ():
        indices = merge_curve_examples(data, runner, [other], count, alarm_rule)
        mask[indices] |= find_identical_problems(runner.get_goal(other), labels[indices], has_detector)
    return mask


def get_search_error(search: Search, result: Outcome | Failure) -> Message | None:
    """Return why ``search`` did not finish. None if it finished, or is a first-round search that does not apply."""
    if isinstance(result, Outcome):
        return Message.from_value(error) if (error := result.diagnostics.get(SEARCH_ERROR)) else None
    return _describe_failure(search, result) if result.status == "error" or search.role == "retry" else None


def _describe_failure(search: Search, failure: Failure) -> Message:
    code = {"column": "search-title-attack", "retry": "search-title-retry", "curve": "search-title-curve"}
    title = Message(code[search.role], attack=search.attack)
    return Message(SEARCH_ERROR, search=title, reason=Message.from_value(failure.reason))


def list_retries(clean: Outcome, outcomes: Mapping[Search, Outcome | Failure]) -> list[Search]:
    """Return a retry of ``auto`` for each goal under which another first-round search was clearly stronger."""
    in_budget = {
        search: restrict_to_budget(outcome, clean) if search.role == "curve" else outcome
        for search, outcome in outcomes.items()
        if isinstance(outcome, Outcome)
    }
    return [
        search._replace(role="retry")
        for search, outcome in in_budget.items()
        if search.attack == "auto" and find_stronger_attack(outcome, list(in_budget.values()))
    ]


def find_stronger_attack(outcome: Outcome, others: Sequence[Outcome]) -> Message | None:
    """Return the diagnostic "beaten" if one of ``others`` has clearly more successes under the same goal."""
    for other in others:
        excess_count = int(outcome.robust.sum() - other.robust.sum())
        if other.goal == outcome.goal and excess_count > count_borderline_examples(outcome.examples):
            return Message("beaten", attack=other.attack, count=excess_count)
    return None


def merge_retry(first: Outcome, retry: Outcome, others: Sequence[Outcome]) -> Outcome:
    """Return the union of both runs' successes, with a diagnostic if one of ``others`` is still stronger."""
    merged = replace(compute_worst_case([first, retry], retry), attack=first.attack)
    warning = find_stronger_attack(merged, others)
    return replace(merged, diagnostics={"beaten": warning, **merged.diagnostics}) if warning else merged


def select_curve_goals(file: AuditFile, row: Row, goals: Sequence[GoalName]) -> list[GoalName]:
    """Return all ``goals`` for an audit of few rows, and otherwise the required ones or else the most severe."""
    required = {section.goal for section in file.require if section.covers_threat(row.threat)}
    selected = required or {next(goal for goal in GOALS_BY_SEVERITY if goal in goals)}
    attack_row_count = sum(not file.get_threat(other).fault for other in file.rows)
    return [goal for goal in goals if goal in selected or attack_row_count <= MAX_ROWS_FOR_ALL_GOALS]


def select_curve_examples(
    data: Dataset, applies: BoolArray, count: int | None, alarm_rule: AlarmRule | None = None
) -> IntArray:
    """Return about ``count`` sorted indices, evenly spaced and balanced by class. Long windows default to fewer.

    Under an alarm rule they are whole sequences, and the earlier windows from which an alarm may straddle into one.
    """
    count = max(24, min(128, 2**18 // data.test.x[0].numel())) if count is None else count
    if sequences := build_sequences(alarm_rule, data.test, data.healthy):
        sequence_count = -(-count // sequences.rule.of)
        return sequences.select_windows(select_curve_examples(data, applies & sequences.is_first, sequence_count))
    labels = data.test.y.cpu().numpy()
    class_indices = [np.flatnonzero(applies & (labels == label)) for label in np.unique(labels[applies])]
    max_count = len(labels) if applies.sum() <= count else -(-count // len(class_indices))
    samples = [
        indices[np.linspace(0, len(indices), min(max_count, len(indices)), endpoint=False, dtype=int)]
        for indices in class_indices
    ]
    return np.sort(np.concatenate([np.zeros(0, np.int64), *samples]))


def merge_curve_examples(
    data: Dataset,
    runner: AttackRunner,
    goals: Iterable[GoalName],
    count: int | None,
    alarm_rule: AlarmRule | None = None,
) -> IntArray:
    """Return the union of ``select_curve_examples`` over ``goals``."""
    masks = (runner.get_goal(goal).is_applicable(runner.test.y).cpu().numpy() for goal in goals)
    samples = (select_curve_examples(data, mask, count, alarm_rule) for mask in masks)
    return np.unique(np.concatenate([np.zeros(0, np.int64), *samples]))


def restrict_to_budget(unbounded: Outcome, clean: Outcome) -> Outcome:
    """Return the successes of an unbounded search that lie within the budget. They count in the worst case."""
    is_in_budget = unbounded.sizes <= 1
    successes = {
        goal: clean.is_attack_successful[goal] | mask & is_in_budget
        for goal, mask in unbounded.is_attack_successful.items()
    }
    non_finite = clean.non_finite | unbounded.non_finite & is_in_budget
    return replace(unbounded, is_attack_successful=successes, non_finite=non_finite)


def compute_minimum_budgets(goal: GoalName, clean: Outcome, outcomes: Sequence[Outcome]) -> NDArray[np.float64]:
    """Return, per example, the smallest multiple of the budget at which an attack succeeded, or infinity."""
    ratios = [np.where(outcome.is_attack_successful[goal], outcome.sizes, np.inf) for outcome in (clean, *outcomes)]
    return np.asarray(np.min(ratios, axis=0))


def build_curve(indices: IntArray, minimum_budgets: NDArray[np.float64], proof: Proof | None) -> Curve:
    return Curve(
        examples=indices.tolist(),
        broken_at=tuple(ratio if np.isfinite(ratio) else None for ratio in minimum_budgets[indices].tolist()),
        proved_to=proof.scale[indices].clip(max=1e9).tolist() if proof and proof.method else None,
    )
