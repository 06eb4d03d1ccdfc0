"""Orders a threat's budget among its landmarks, and states each size in decibels and in the signal's unit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from shaketable.records.formatting import format_exact_percent
from shaketable.records.results import NOISE_CHANGE_FRACTION, Landmarks, Results, Row
from shaketable.records.terms import GoalName
from shaketable.reports.text.budgets import Budget, format_decibels_below, format_significant
from shaketable.reports.text.wording import get_example_noun, truncate_middle

NOISE_KINDS = "sensor-noise", "noise-floor"
SYMBOLS = {
    "budget": "",
    "sensor-noise": "S",
    "noise-floor": "F",
    "noise-sensitivity": "N",
    "spectrum-distance": "M",
    "class-distance": "R",
}
"""The letter that marks each kind on a chart."""


@dataclass(frozen=True)
class Mark:
    """One landmark, or the budget itself, ready to be shown."""

    kind: str
    scale: float
    title: str
    explanation: str
    relative_size: str
    """Such as "25 dB below the signal". Empty for a table of features."""
    physical_size: str
    is_reached: bool = True
    """False if ``scale`` is only a lower bound."""

    @property
    def symbol(self) -> str:
        return SYMBOLS[self.kind]

    @property
    def size(self) -> str:
        return ", ".join(filter(None, (self.relative_size, self.physical_size)))


@dataclass(frozen=True)
class BudgetScale:
    """The landmarks of one threat, on the test examples that one goal applies to."""

    results: Results
    landmarks: Landmarks

    @cached_property
    def budget(self) -> Budget:
        threat = next(threat for threat in self.results.threats if threat.name == self.landmarks.threat)
        threat = threat.copy_with(physical=self.landmarks.physical, levels=self.landmarks.levels)
        example_state = {"miss-damage": "damaged", "false-alarm": "healthy"}.get(self.landmarks.goal, "test")
        return Budget(threat, self.results.data.unit, example_state)

    @property
    def noun(self) -> str:
        data = self.results.data
        return get_example_noun(data) if data.rate or data.frequencies is not None else "example"

    @property
    def subject(self) -> str:
        """Such as "median damaged window"."""
        return f"median {self.budget.example_state} {self.noun}"

    def list_marks(self, rows: Sequence[Row]) -> list[Mark]:
        """Return the budget, the data's landmarks and those of ``rows``, from the smallest size to the largest."""
        marks = [self._create_mark("budget", 1, "the budget", "The largest disturbance that the attacker may use.")]
        marks += [
            self._create_mark(item.kind, item.scale, *self._describe_kind(item.kind), item.channel)
            for item in self.landmarks.items
        ]
        fraction = format_exact_percent(NOISE_CHANGE_FRACTION)
        for row in dict.fromkeys(row.row for row in rows):
            models = (model for model in self.results.tested_models if model.row == row)
            sensitivities = filter(None, (model.noise_sensitivity for model in models))
            if weakest := min(sensitivities, key=lambda item: (not item.is_reached, item.scale), default=None):
                name = truncate_middle(row.model, 30) + f" with {truncate_middle(row.defense, 30)}" * (
                    row.defense != "none"
                )
                title = f"plain noise changes {fraction} of all predictions"
                explanation = f"For {name}: white noise with no attacker, on a sample of the whole test set."
                if not weakest.is_reached:
                    explanation += " No level that was tried changed that many."
                marks.append(
                    self._create_mark("noise-sensitivity", weakest.scale, title, explanation, None, weakest.is_reached)
                )
        return sorted(marks, key=lambda mark: mark.scale)

    def list_scales(self, rows: Sequence[Row]) -> list[float]:
        return [mark.scale for mark in self.list_marks(rows) if mark.is_reached]

    def describe_low_budget(self) -> str | None:
        """Return a warning if the budget is smaller than the estimated or the stated noise."""
        marks = {mark.kind: mark for mark in self.list_marks(())}
        floors = [item for item in self.landmarks.items if item.kind in NOISE_KINDS and item.scale > 1]
        if not (floor := max(floors, key=lambda item: item.scale, default=None)):
            return None
        source = "the sensor's stated noise" if floor.kind == "sensor-noise" else "the noise floor of the recordings"
        budget = self._create_mark("budget", 1, "", "", floor.channel)
        sizes = f" ({budget.physical_size} against {marks[floor.kind].physical_size})"
        return (
            f"The budget of “{truncate_middle(self.landmarks.threat, 30)}” is "
            f"{format_significant(20 * math.log10(floor.scale))} dB below {source}, on the {self.subject}{sizes}. "
            "A pass there does not cover an attacker who stays within that noise."
        )

    def _describe_kind(self, kind: str) -> tuple[str, str]:
        target = {"miss-damage": f"a healthy {self.noun}", "false-alarm": f"a damaged {self.noun}"}
        other = target.get(self.landmarks.goal, "another class")
        real = f"a real {self.noun} of another class" if other == "another class" else other.replace("a ", "a real ", 1)
        if kind == "sensor-noise":
            return "sensor noise, as stated", "From the noise density and resolution in the audit file. Not measured."
        if kind == "noise-floor":
            return "noise floor, estimated", (
                "White noise at the level of the quietest frequencies of the quietest windows. It includes the "
                "machine's own broadband noise."
            )
        is_partial = self.landmarks.is_partial
        scope, suffix = " in the threat's band and channels" * is_partial, ", in part" * is_partial
        if kind == "spectrum-distance":
            return f"spectrum of {other}{suffix}", (
                f"Enough to give half of the windows the magnitude spectrum of {real}{scope}. A model that sees only "
                "that, and tells the two apart, cannot be robust beyond it. Other models can."
            )
        conclusion = "Only a model that uses the rest of the signal can" if is_partial else "No model can"
        return f"copy of {other}{suffix}", (
            f"Enough to turn half of them into {real}{scope}. {conclusion} both tell the two apart and be robust "
            "beyond it."
        )

    def _create_mark(
        self, kind: str, scale: float, title: str, explanation: str, index: int | None = None, is_reached: bool = True
    ) -> Mark:
        """State the sizes on the channel ``index``, or else on the strongest one."""
        budget, threat = self.budget, self.budget.threat
        channel = next((item for item in budget.open_channels if item.index == index), budget.strongest_channel)
        prefix, relative_size = "" if is_reached else "over ", ""
        if channel is None:
            physical_size = f"{format_significant(scale)} × the budget"
        else:
            size = format_significant(scale * channel.budget)
            physical_size = " ".join(filter(None, (size, budget.unit, budget.statistic_name)))
            physical_size += f" on channel {channel.index}" * (len(budget.open_channels) > 1)
        if budget.is_in_decibels or (channel and not threat.is_spectral):
            decibels = (channel.decibels if channel else threat.amount or 0) - 20 * math.log10(scale)
            relative_size = prefix + format_decibels_below(round(decibels, 1 if kind == "budget" else 0))
        return Mark(kind, scale, title, explanation, relative_size, prefix + physical_size, is_reached)


def find_budget_scale(results: Results, threat: str, goal: GoalName) -> BudgetScale | None:
    """Return the landmarks of ``goal``. A regression model's goals share those of ``any``."""
    by_goal = {landmarks.goal: landmarks for landmarks in results.landmarks if landmarks.threat == threat}
    landmarks = by_goal.get(goal, by_goal.get("any"))
    return BudgetScale(results, landmarks) if landmarks else None


def list_budget_warnings(results: Results) -> Iterator[str]:
    """Yield one warning per threat whose budget is below the noise, for a required goal or else for ``any``."""
    for threat in results.threats:
        required = dict.fromkeys(verdict.goal for verdict in results.verdicts if verdict.threat == threat.name)
        goals: list[GoalName] = list(required) or ["any"]
        scales = (find_budget_scale(results, threat.name, goal) for goal in goals)
        if warning := next(filter(None, (scale.describe_low_budget() for scale in scales if scale)), None):
            yield warning
