"""The per-example evidence for a verdict, and its statistical test against a requirement."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from shaketable.records.alarms import convert_run_length
from shaketable.records.bounds import RecordedWindows, Trials, build_sample, compute_bounds, count_required_trials
from shaketable.records.dependence import estimate_run_length
from shaketable.records.messages import Message
from shaketable.records.results import AlarmRule, Interval, Requirement
from shaketable.records.terms import Basis, Population


@dataclass(frozen=True, eq=False)
class Evidence:
    """The results of the examples that a goal applies to. Every array is shaped (examples,), and may be empty."""

    robust: NDArray[np.bool_]
    labels: NDArray[np.int64]
    """Indices into ``classes``."""
    groups: NDArray[np.int64] | None
    """Recording indices. None if the examples are taken as independent."""
    classes: tuple[str, ...]
    blocking_warnings: tuple[Message, ...] = ()
    """Warnings that block a pass by attacks: an error, a non-finite output, masked gradients."""
    proved: NDArray[np.bool_] | None = None
    """True where an example is proved robust. None if no proof is available."""
    proof_error: float = 0.0
    """The probability that one example's proof is wrong."""
    proof_reason: Message | None = None
    """Why no proof is available, or why the search for one stopped early."""
    margins: NDArray[np.float64] | None = None
    """The goal's margin at the clean signal. None if the margins were not stored."""
    alarm_rule: AlarmRule | None = None
    """If set, each example is a sequence of windows."""
    windows: "Evidence | None" = None
    """Under an alarm rule, the evidence for the windows, whose margins show drift in more detail."""

    def select_classes(self, *classes: str) -> Self:
        """Return the evidence for the examples of ``classes``."""
        mask = np.isin(self.labels, [label for label, name in enumerate(self.classes) if name in classes])
        groups = None if self.groups is None else self.groups[mask]
        proved = None if self.proved is None else self.proved[mask]
        margins = None if self.margins is None else self.margins[mask]
        selected = replace(
            self, robust=self.robust[mask], labels=self.labels[mask], groups=groups, proved=proved, margins=margins
        )
        return replace(selected, windows=self.windows.select_classes(*classes)) if self.windows else selected

    @cached_property
    def margin_run_length(self) -> int:
        """The mean failure run length that the margins' serial dependence implies, or 1 if they show none."""
        if self.windows:
            return self.windows.margin_run_length
        if self.margins is None or self.groups is None:
            return 1
        # Margins differ between classes, so a change of class within a recording must not count as drift.
        _, segments = np.unique(np.stack([self.groups, self.labels]), axis=1, return_inverse=True)
        return estimate_run_length(self.margins, segments.ravel())

    @property
    def tested_classes(self) -> list[str]:
        """The classes that have an example."""
        return [self.classes[label] for label in np.unique(self.labels)]


@dataclass(frozen=True)
class RequirementTest:
    """The test of the attacks' results against a requirement, on all examples or on those of ``class_name``."""

    basis: ClassVar[Basis] = "attacked"

    evidence: Evidence
    requirement: Requirement
    class_name: str | None = None

    @property
    def robust_mask(self) -> NDArray[np.bool_]:
        """True for the examples that count towards a pass."""
        return self.evidence.robust

    @property
    def robust_fraction(self) -> float:
        return float(self.robust_mask.mean())

    @property
    def required_fraction(self) -> float:
        """The mean of ``robust_mask`` that the population must have."""
        return self.requirement.robustness

    @property
    def run_length(self) -> int:
        """The mean failure run length, in windows, that the ``same-conditions`` bounds allow for."""
        return max(self.requirement.run_length, self.evidence.margin_run_length)

    def compute_interval(self, population: Population) -> Interval:
        groups, confidence = self.evidence.groups, self.requirement.confidence
        run_length = convert_run_length(self.evidence.alarm_rule, self.run_length)
        return compute_bounds(
            self.robust_mask, groups, confidence=confidence, population=population, run_length=run_length
        )

    @cached_property
    def interval(self) -> Interval:
        return self.compute_interval(self.requirement.population)

    @cached_property
    def sample(self) -> Trials | RecordedWindows:
        run_length = convert_run_length(self.evidence.alarm_rule, self.run_length)
        return build_sample(self.robust_mask, self.evidence.groups, self.requirement.population, run_length)

    @property
    def p_value(self) -> float:
        return self.sample.compute_p_value(self.required_fraction)

    @property
    def sampling_unit(self) -> Literal["recording", "sequence", "example"]:
        is_by_recording = self.evidence.groups is not None and self.requirement.population == "new-recordings"
        return "recording" if is_by_recording else "sequence" if self.evidence.alarm_rule else "example"

    @property
    def _code_suffix(self) -> str:
        """Selects the variant of a message that counts sequences."""
        return "-sequences" if self.evidence.alarm_rule else ""

    @property
    def meets_requirement(self) -> bool:
        return self.interval[0] >= self.requirement.robustness

    @property
    def is_below_requirement(self) -> bool:
        return self.interval[1] < self.requirement.robustness

    @cached_property
    def class_tests(self) -> list[Self]:
        """One test per class, in ascending order of robustness. Empty if only one class has examples."""
        names = self.evidence.tested_classes if len(self.evidence.tested_classes) > 1 else []
        tests = (replace(self, evidence=self.evidence.select_classes(name), class_name=name) for name in names)
        return sorted(tests, key=lambda test: test.robust_fraction)

    @property
    def blocks_pass(self) -> bool:
        """Whether this class blocks a pass: it has no robust example, or would fail if its windows were independent.

        Dependence and a small sample widen the bounds of a class, and must not thereby allow a pass.
        """
        trials = Trials(self.robust_fraction, len(self.robust_mask))
        upper = trials.compute_upper_bound(self.requirement.confidence) if trials.fraction else 0.0
        return upper < self.requirement.robustness or self.is_below_requirement

    @property
    def is_pass(self) -> bool:
        return self.meets_requirement and not any(test.blocks_pass for test in self.class_tests)

    def list_reasons(self) -> Iterator[Message]:
        """Yield the reasons for a pass or for an inconclusive verdict."""
        if self.is_pass:
            weak_tests = [test for test in self.class_tests if test.robust_fraction < self.requirement.robustness]
            yield from summarize_tests([self, *weak_tests], "verdict-weak-classes")
            yield from self._describe_run_length()
        elif self.meets_requirement:
            blocking_tests = [test for test in self.class_tests if test.blocks_pass]
            yield from summarize_tests(blocking_tests, "verdict-blocking-classes")
            yield Message("verdict-class-blocks-pass")
        else:
            yield self.describe_counts()
            yield from self._describe_run_length()
            yield from self._describe_required_size()

    def describe_counts(self) -> Message:
        """Return the counts and their bounds, with as many decimals as the required percentage has."""
        requirement, (lower, upper) = self.requirement, self.interval
        decimals = max(1, -int(Decimal(str(requirement.robustness)).as_tuple().exponent) - 2)
        if self.meets_requirement:
            code = "verdict-bound-met"
        elif self.basis == "proved":
            code = "verdict-bound-unproved"
        else:
            code = "verdict-bound-below" if self.is_below_requirement else "verdict-bound-undecided"
        population_suffix = "" if self.evidence.groups is None else f"-{requirement.population}"
        counts = Message(
            f"verdict-{self.basis}-counts{self._code_suffix}",
            robust_count=self.robust_mask.sum(),
            example_count=len(self.robust_mask),
            fraction=self.robust_fraction,
            decimals=decimals,
            confidence=requirement.confidence,
            quantity=Message(f"verdict-robustness{population_suffix}{self._code_suffix}"),
            conclusion=Message(code, lower=lower, upper=upper, required=requirement.robustness, decimals=decimals),
        )
        return counts if self.class_name is None else Message("verdict-in-class", name=self.class_name, counts=counts)

    def describe_sufficient_sizes(self) -> Message | None:
        """Return the test set sizes that would pass at this failure rate, or None if no size would."""
        sample, confidence = self.sample, self.requirement.confidence
        if isinstance(sample, Trials):
            fraction = min(self.robust_fraction, sample.fraction)
            if not (count := count_required_trials(fraction, self.required_fraction, confidence)):
                return None
            return Message("verdict-sufficient-count", required_count=count, count=sample.count)
        if not (sizes := sample.find_sufficient_sizes(self.required_fraction, confidence)):
            return None
        return Message(
            f"verdict-sufficient-layout{self._code_suffix}",
            required_length=sizes[0],
            required_count=sizes[1],
            length=sample.count // sample.recording_count,
            count=sample.count,
            recording_count=sample.recording_count,
        )

    def suggest_run_length(self) -> Iterator[Message]:
        """Yield the longest ``run_length`` at which the lower bound would meet the requirement, if there is one."""
        if not isinstance(sample := self.sample, RecordedWindows):
            return

        def is_insufficient(run_length: int) -> bool:
            run_length = convert_run_length(self.evidence.alarm_rule, max(run_length, self.evidence.margin_run_length))
            resampled = replace(sample, run_length=run_length)
            return resampled.compute_p_value(self.required_fraction) > 1 - self.requirement.confidence

        if run_length := bisect_left(range(1, self.requirement.run_length), True, key=is_insufficient):
            yield Message("verdict-suggested-run-length", run_length=run_length)

    def _describe_run_length(self) -> Iterator[Message]:
        if not isinstance(self.sample, RecordedWindows):
            return
        configured = self.requirement.run_length
        code = "verdict-margin-run-length" if self.run_length > configured else "verdict-run-length"
        yield Message(code, run_length=self.run_length, configured=configured)
        if self.sample.has_longer_runs:
            yield Message("verdict-longer-runs")

    def _describe_required_size(self) -> Iterator[Message]:
        """Yield how many examples or recordings a pass would require, or why no number is sufficient."""
        unit, confidence = self.sampling_unit, self.requirement.confidence
        if (min_count := count_required_trials(1.0, self.required_fraction, confidence)) is None:
            yield Message(
                "verdict-unattainable", unit=unit, required=self.requirement.robustness, confidence=confidence
            )
            return
        if sizes := self.describe_sufficient_sizes():
            yield Message("verdict-sample-too-small", unit=unit, sizes=sizes)
            yield from self.suggest_run_length()
        else:
            yield Message("verdict-rate-too-low", unit=unit)
        if isinstance(self.sample, Trials) and self.sample.count < min_count and self.robust_fraction < 1:
            yield Message("verdict-minimum-count", unit=unit, required_count=min_count)


class ProofRequirementTest(RequirementTest):
    """The test of the proofs against a requirement: every example without a proof counts as a failure.

    In a population of robustness r, a fraction of at most r + e is proved, where e is the probability that a proof, or
    the vote that it certifies, is wrong.
    """

    basis = "proved"

    @property
    def robust_mask(self) -> NDArray[np.bool_]:
        assert self.evidence.proved is not None
        return self.evidence.proved & self.evidence.robust

    @property
    def required_fraction(self) -> float:
        return min(1.0, super().required_fraction + self.evidence.proof_error)

    @property
    def p_value(self) -> float:
        attack_sample = RequirementTest(self.evidence, self.requirement).sample
        return max(super().p_value, attack_sample.compute_p_value(self.required_fraction))

    def compute_interval(self, population: Population) -> Interval:
        """Scattered unproved examples can hide failure runs, so the lower bound is at most that of the attacks."""
        lower, upper = super().compute_interval(population)
        attack_lower, _ = RequirementTest(self.evidence, self.requirement).compute_interval(population)
        return max(0.0, min(lower, attack_lower) - self.evidence.proof_error), upper

    def list_reasons(self) -> Iterator[Message]:
        yield from super().list_reasons()
        if self.evidence.proof_error:
            yield Message("verdict-proof-error", error=self.evidence.proof_error)
        if self.evidence.proof_reason and not self.is_pass:
            yield self.evidence.proof_reason


def summarize_tests(tests: Sequence[RequirementTest], list_code: str) -> Iterator[Message]:
    """Yield the counts of the first test, then one message ``list_code`` that lists the classes of the others."""
    yield tests[0].describe_counts()
    if classes := [Message("verdict-class", name=test.class_name, fraction=test.robust_fraction) for test in tests[1:]]:
        yield Message(list_code, classes=classes)
