"""Per-example results on one model: of an attack, of a proof, and of a search for the smallest perturbation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shaketable.records.alarms import convert_run_length
from shaketable.records.bounds import compute_bounds
from shaketable.records.evidence import Evidence
from shaketable.records.messages import Message
from shaketable.records.results import AlarmRule, DetectionDelay, Interval
from shaketable.records.terms import DEFAULT_RUN_LENGTH, WORST_CASE, GoalName, ProofMethod

if TYPE_CHECKING:
    from pandas import DataFrame

BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.int64]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Outcome:
    """The result of one attack. The first axis of every array but ``waveform`` is the example."""

    attack: str
    goal: GoalName
    labels: IntArray
    groups: IntArray | None
    applies: BoolArray
    """True where the goal applies. Only these examples count in the statistics."""
    correct: BoolArray
    """True where the model accepts the clean signal and classifies it correctly."""
    is_attack_successful: Mapping[GoalName, BoolArray]
    """For every goal, not only ``goal``: True where the clean or the attacked signal achieves it."""
    adversarial: NDArray[Any]
    """The successful signal, or else the attack's best candidate. Empty in an audit, which stores signals on disk."""
    sizes: NDArray[np.float64]
    """The perturbation in ``adversarial``, as a multiple of the budget."""
    answers: IntArray
    """The predicted class of ``adversarial``."""
    non_finite: BoolArray
    """True where the model's output was NaN or infinite, which counts as a successful attack."""
    queries: IntArray
    """The attack's model evaluations. Those of a universal attack are divided evenly among the examples."""
    clean_margins: NDArray[np.float64] | None = None
    """The goal's margin at the clean signal. None in evidence from versions that did not store it."""
    predicted_values: NDArray[np.float64] | None = None
    """For a regression model, its prediction for ``adversarial``. Its ``answers`` index ``REGRESSION_CLASSES``."""
    checks: int = 0
    """The total number of further model evaluations with which the harness evaluated the attack."""
    diagnostics: Mapping[str, Message] = field(default_factory=dict)
    """By code: warnings that the robustness may be overestimated, which a stronger attack did not clear."""
    notes: tuple[Message, ...] = ()
    """Conditions that the attack detected and handled, such as a masked gradient."""
    waveform: NDArray[Any] | None = None
    """The loop that ``injection`` plays, shaped (channels, samples)."""
    fault_parameters: NDArray[np.float64] | None = None
    """Under a sensor fault, the scale, phase, variant and channel from which each signal is built."""
    seconds: float = 0.0
    white_box: "Outcome | None" = None
    """From ``assert_robust`` without gradients: the worst case at the same budget with them, if the model has them."""
    alarm_rule: AlarmRule | None = None
    """If set, the masks hold the result of each window's sequence, and ``applies`` marks one window per sequence."""
    windows: "Outcome | None" = None
    """Under an alarm rule, the outcome of each window taken alone."""
    delays: tuple[DetectionDelay, ...] = ()
    """Under an alarm rule and the goal ``miss-damage``, the detection delay of each damaged recording."""

    @property
    def robust(self) -> BoolArray:
        """True where the goal was not achieved, which includes the examples that it does not apply to."""
        return ~self.is_attack_successful[self.goal]

    @property
    def examples(self) -> int:
        return int(self.applies.sum())

    @property
    def robustness(self) -> float:
        """1 − P. NaN if the goal applies to no example."""
        return _compute_fraction(self.robust[self.applies])

    @property
    def clean_accuracy(self) -> float:
        return _compute_fraction(self.correct[self.applies])

    @property
    def success_rate(self) -> float:
        """The fraction of the correctly classified examples on which the attack succeeded."""
        return _compute_fraction(~self.robust[self.applies & self.correct])

    @property
    def interval(self) -> Interval:
        """One-sided 95% ``same-conditions`` bounds on the robustness, as in a verdict at the default ``run_length``."""
        evidence = self.build_evidence(())
        run_length = convert_run_length(self.alarm_rule, max(DEFAULT_RUN_LENGTH, evidence.margin_run_length))
        return compute_bounds(evidence.robust, evidence.groups, run_length=run_length)

    @property
    def doubts(self) -> tuple[Message, ...]:
        """The warnings that block a pass."""
        count = int(self.non_finite[self.applies].sum())
        return *self.diagnostics.values(), *([Message("verdict-non-finite-output", count=count)] if count else [])

    def build_evidence(self, classes: tuple[str, ...], proof: "Proof | None" = None) -> Evidence:
        """Return the evidence for the examples that the goal applies to."""
        mask = self.applies
        groups = None if self.groups is None else self.groups[mask]
        margins = None if self.clean_margins is None else self.clean_margins[mask]
        evidence = Evidence(self.robust[mask], self.labels[mask], groups, classes, self.doubts, margins=margins)
        if self.windows:
            evidence = replace(evidence, alarm_rule=self.alarm_rule, windows=self.windows.build_evidence(classes))
        if proof is None:
            return evidence
        if "unstable" in self.diagnostics:  # only an attack may have triggered the state, which the proof then missed
            return replace(evidence, proof_reason=Message("verdict-proof-stateful-model"))
        proved = (proof.proved & self.robust)[mask] if proof.method else None
        return replace(evidence, proved=proved, proof_error=proof.error, proof_reason=proof.reason)

    def __repr__(self) -> str:
        if not self.examples:
            return f"<Outcome of {self.attack}: {self.goal} applies to none of these examples>"
        (lower, upper), correct_count = self.interval, self.correct[self.applies].sum()
        independent = ", taken as independent" if self.groups is None else ""
        white_box = f", {self.white_box.robust[self.applies].sum()} robust white-box" if self.white_box else ""
        noun = "sequences" if self.alarm_rule else "examples"
        return (
            f"<Outcome of {self.attack}, goal {self.goal}: {self.robust[self.applies].sum()} of {self.examples} "
            f"{noun} robust ({lower:.3f} to {upper:.3f}{independent}), {correct_count} right when clean{white_box}"
            f"{''.join(f'. {warning}' for warning in self.doubts)}>"
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Proof:
    """The certified budgets, as arrays shaped (examples,). An example that is not proved may still be robust."""

    goal: GoalName
    applies: BoolArray
    scale: NDArray[np.float64]
    """The multiple of the budget within which no signal achieves the goal. 0 where nothing is proved."""
    method: ProofMethod | None
    """None if no proof is available."""
    error: float = 0.0
    """The probability that one example's proof is wrong. 0 for deterministic bounds."""
    reason: Message | None = None
    """Why no proof is available, or why the search for one stopped early."""
    lower: NDArray[np.float64] | None = None
    upper: NDArray[np.float64] | None = None
    """For a regression model, limits on its prediction for every signal within the budget. They may be infinite."""
    windows: "Proof | None" = None
    """Under an alarm rule, the proof for each window taken alone. The other fields are then about sequences."""

    @property
    def proved(self) -> BoolArray:
        """True where the goal applies and no signal within the budget achieves it."""
        return self.applies & (self.scale >= 1)

    @property
    def share(self) -> float | None:
        """The proved fraction of the examples that the goal applies to. None without such examples or a method."""
        return float(self.proved[self.applies].mean()) if self.method and self.applies.any() else None

    def __repr__(self) -> str:
        if self.method is None:
            return f"<Proof: {self.reason}>"
        noun = "sequences" if self.windows else "examples"
        return f"<Proof by {self.method}, goal {self.goal}: {self.proved.sum()} of {self.applies.sum()} {noun}>"


@dataclass(frozen=True, eq=False, kw_only=True)
class SafetyMargin:
    """The smallest successful perturbation that was found for every example: an upper bound on its true margin."""

    scale: NDArray[np.float64]
    """As a multiple of the budget. 0 if the clean signal achieves the goal; infinite if no perturbation was found or
    the goal does not apply."""
    budget: NDArray[np.float64]
    """``scale`` in the threat's unit: an ``eps``, or decibels."""
    adversarial: NDArray[Any]
    applies: BoolArray
    queries: IntArray
    doubts: tuple[Message, ...]

    def curve(self) -> "DataFrame":
        """Return robustness against budget, with one row per budget at which the robustness decreases."""
        import pandas as pd

        order = np.flatnonzero(self.applies & np.isfinite(self.scale))
        order = order[self.scale[order].argsort()]
        robustness = 1 - np.arange(1, len(order) + 1) / self.applies.sum()
        steps = pd.DataFrame({"scale": self.scale[order], "budget": self.budget[order], "robustness": robustness})
        return steps.drop_duplicates("scale", keep="last", ignore_index=True)


def compute_worst_case(outcomes: Sequence[Outcome], like: Outcome) -> Outcome:
    """Return the outcome in which an example is robust only if no signal in ``outcomes`` achieves ``like.goal``."""
    adversarial, sizes, predictions = like.adversarial.copy(), like.sizes.copy(), like.answers.copy()
    robust_mask, values = like.robust, like.predicted_values
    fault_parameters = None if like.fault_parameters is None else like.fault_parameters.copy()
    for outcome in outcomes:
        mask = robust_mask & outcome.is_attack_successful[like.goal]
        adversarial[mask], predictions[mask] = outcome.adversarial[mask], outcome.answers[mask]
        if fault_parameters is not None and outcome.fault_parameters is not None:
            fault_parameters[mask] = outcome.fault_parameters[mask]
        if values is not None and outcome.predicted_values is not None:
            values = np.where(mask, outcome.predicted_values, values)
        sizes[mask], robust_mask = outcome.sizes[mask], robust_mask & ~mask
    return replace(
        like,
        attack=WORST_CASE,
        is_attack_successful={
            goal: np.any([outcome.is_attack_successful[goal] for outcome in outcomes], axis=0)
            for goal in like.is_attack_successful
        },
        adversarial=adversarial,
        sizes=sizes,
        answers=predictions,
        predicted_values=values,
        non_finite=np.any([outcome.non_finite for outcome in outcomes], axis=0),
        queries=np.sum([outcome.queries for outcome in outcomes if outcome.goal == like.goal], axis=0),
        checks=0,
        waveform=None,
        fault_parameters=fault_parameters,
        seconds=sum(outcome.seconds for outcome in outcomes if outcome.goal == like.goal),
    )


def _compute_fraction(mask: BoolArray) -> float:
    return float(mask.mean()) if len(mask) else float("nan")
