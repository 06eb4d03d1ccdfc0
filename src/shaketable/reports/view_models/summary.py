"""Ranks the rows under every requirement, and selects the cases and examples that the report shows in detail."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from shaketable.records.results import AdversarialExample, Requirement, Results, Row, ThreatSummary, Verdict
from shaketable.records.terms import GOALS_BY_SEVERITY, MAX_ROWS_FOR_ALL_GOALS, GoalName
from shaketable.records.verdicts import WORST_FIRST, group_by_requirement
from shaketable.reports.view_models.faults import remove_faults
from shaketable.reports.view_models.tables import Entry
from shaketable.reports.view_models.worst_cases import GroupCounts, RobustnessCurve, WorstCaseIndex, WorstCaseResult

_MAX_DETAILED_CASES = 6


@dataclass(frozen=True)
class RankedRow:
    """One row under one threat and goal."""

    row: Row
    verdict: Verdict | None
    case: WorstCaseResult | None
    weakest_class: GroupCounts | None
    clean_accuracy: float | None
    """On the whole test set, since a model that always raises the alarm misses no damage."""
    white_box: Entry

    @property
    def robustness(self) -> float | None:
        return self.verdict.robustness if self.verdict else self.case.total.robustness if self.case else None

    @property
    def proved_fraction(self) -> float | None:
        return self.verdict.proved if self.verdict else self.case.cell.proved if self.case else None

    @property
    def sort_key(self) -> tuple[float, ...]:
        decision_rank = WORST_FIRST.index(self.verdict.verdict) if self.verdict else 0
        return decision_rank, self.robustness or 0, self.proved_fraction or 0, self.clean_accuracy or 0


@dataclass(frozen=True)
class Ranking:
    """The rows that one requirement covers, the strongest first. An audit without requirements has one per threat."""

    threat: ThreatSummary
    goal: GoalName
    requirement: Requirement | None
    rows: Sequence[RankedRow]

    @property
    def verdicts(self) -> list[Verdict]:
        return [ranked.verdict for ranked in self.rows if ranked.verdict]

    @property
    def counts_sequences(self) -> bool:
        """Whether there are verdicts, and all are under an alarm rule."""
        return {bool(verdict.alarm_rule) for verdict in self.verdicts} == {True}


class ReportSummary:
    def __init__(self, results: Results) -> None:
        self.results, self.cases = results, WorstCaseIndex(results)
        self.attack_results = remove_faults(results)
        """Rankings and detailed cases are of attacks. ``FaultReport`` has the sensor faults."""

    @cached_property
    def rankings(self) -> list[Ranking]:
        if groups := group_by_requirement(self.attack_results.verdicts):
            return [
                self._build_ranking(threat, verdicts[0].goal, requirement, verdicts)
                for (threat, requirement), verdicts in groups.items()
            ]
        return [
            self._build_ranking(threat, goal, None, [case.cell for case in self.cases.list_weakest(threat, goal)])
            for threat in (threat.name for threat in self.attack_results.threats)
            for goal in self.select_goals(threat)[:1]
        ]

    def select_goals(self, threat: str) -> list[GoalName]:
        """Return the required goals, or else the most severe one. With up to ``FEW_ROWS`` rows, the others follow."""
        tested = [goal for goal in GOALS_BY_SEVERITY if self.cases.list_weakest(threat, goal)]
        required = {verdict.goal for verdict in self.results.verdicts if verdict.threat == threat}
        primary = [goal for goal in tested if goal in required] or tested[:1]
        has_few_rows = len({cell.row for cell in self.attack_results.cells}) <= MAX_ROWS_FOR_ALL_GOALS
        return list(dict.fromkeys([*primary, *tested])) if has_few_rows else primary

    @cached_property
    def extreme_cases(self) -> list[tuple[WorstCaseResult, Requirement | None]]:
        """The weakest row and, if there is another, the strongest, under the requirement with the worst result."""

        def get_sort_key(ranking: Ranking) -> tuple[float, ...]:
            decision_rank, robustness, *_ = ranking.rows[-1].sort_key
            return decision_rank, ranking.threat.at != "sensor", robustness

        for ranking in sorted(self.rankings, key=get_sort_key):
            if cases := [ranked.case for ranked in ranking.rows if ranked.case]:
                return [(case, ranking.requirement) for case in dict.fromkeys([cases[-1], cases[0]])]
        return []

    @cached_property
    def detailed_cases(self) -> list[WorstCaseResult]:
        """In order of priority: the extremes, the user's undefended models, the passes, then the rest."""
        rows = [ranked for ranking in self.rankings for ranked in ranking.rows]
        user_rows = {
            model.row for model in self.results.tested_models if model.is_user_model and model.defense == "none"
        }
        rows.sort(key=lambda ranked: (ranked.row in user_rows, ranked.sort_key[0]), reverse=True)
        cases = [case for case, _ in self.extreme_cases] + [ranked.case for ranked in rows if ranked.case]
        cases += [case for threat in self.attack_results.threats for case in self._list_cases(threat.name)]
        keys = list(dict.fromkeys((case.cell.row, case.cell.goal) for case in cases))
        return [case for key in keys[:_MAX_DETAILED_CASES] if (case := self.cases.find_weakest(*key))]

    def build_curves(self, threat: str) -> list[RobustnessCurve]:
        """Return one curve per row and goal, and one more per requirement that names classes."""
        return [
            curve
            for case in self._list_cases(threat)
            for classes in dict.fromkeys([None, *(required.classes for required in self.list_requirements(case))])
            if (curve := RobustnessCurve.from_case(case.select_classes(classes)))
        ]

    def list_requirements(self, case: WorstCaseResult) -> list[Requirement]:
        """Return the requirements on the row and goal of ``case``, for any classes."""
        key = case.cell.row, case.cell.goal
        return [verdict.requirement for verdict in self.results.verdicts if (verdict.row, verdict.goal) == key]

    @cached_property
    def examples(self) -> list[AdversarialExample]:
        """The smallest perturbation of every case, detailed cases first; then the second smallest, and so on."""
        case_ranks = {(case.cell.row, case.cell.goal): index for index, case in enumerate(self.detailed_cases)}
        counts: Counter[tuple[Row, GoalName]] = Counter()

        def get_sort_key(example: AdversarialExample) -> tuple[int, int, int]:
            counts[key := (example.row, example.goal)] += 1
            return counts[key], case_ranks.get(key, len(case_ranks)), GOALS_BY_SEVERITY.index(example.goal)

        examples = [
            item for item in self.results.adversarial_examples if any(item.change) and math.isfinite(sum(item.rms))
        ]
        distinct: dict[tuple[Row, int], AdversarialExample] = {}
        for example in sorted(sorted(examples, key=lambda example: example.scale), key=get_sort_key):
            distinct.setdefault((example.row, example.example), example)
        return list(distinct.values())

    def find_example(self, case: WorstCaseResult, class_name: str | None) -> AdversarialExample | None:
        """Return an example of ``case``, of the class ``class_name`` if there is one."""
        key = case.cell.row, case.cell.goal
        is_counted = case.windows.counted_mask
        examples = [item for item in self.examples if (item.row, item.goal) == key and is_counted[item.example]]
        return min(examples, key=lambda item: case.data.classes[case.labels[item.example]] != class_name, default=None)

    def _list_cases(self, threat: str) -> list[WorstCaseResult]:
        return [case for goal in self.select_goals(threat) for case in self.cases.list_weakest(threat, goal)]

    def _build_ranking(
        self, threat_name: str, goal: GoalName, requirement: Requirement | None, rows: Sequence[Row]
    ) -> Ranking:
        ranked_rows = []
        for row in rows:
            case = self.cases.find_weakest(row, goal, requirement.classes if requirement else None)
            class_counts = self.cases.count_by_class(case).values() if case else ()
            weakest_class = min(class_counts, key=lambda counts: counts.robustness, default=None)
            untargeted = self.cases.find_weakest(row, "any")
            accuracy = untargeted.cell.clean_accuracy if untargeted else None
            verdict = row if isinstance(row, Verdict) else None
            white_box = self.cases.compute_white_box(case)
            ranked_rows.append(RankedRow(row.row, verdict, case, weakest_class, accuracy, white_box))
        threat = next(threat for threat in self.results.threats if threat.name == threat_name)
        return Ranking(threat, goal, requirement, sorted(ranked_rows, key=lambda ranked: ranked.sort_key, reverse=True))
