"""Decides, on the unmodified model, which goals a signal achieves.

On a random model, a signal succeeds with some probability per call. Each example has a threshold that is uniform on
[0, 1), and counts as a success if that probability exceeds it, so the expected success fraction is the error rate per
call. All attacks and goals share the thresholds, so their union scores an example by its highest probability.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.special import bdtr, bdtrc
from torch import Tensor

from shaketable.core.examples import Examples
from shaketable.core.goal import Goal
from shaketable.core.reading import Reading
from shaketable.harness.runner.stability import DRAW_COUNT, StabilityMonitor
from shaketable.records.messages import Message
from shaketable.records.regression import check_skill
from shaketable.records.terms import GOALS, REGRESSION_GOALS, GoalName

MAX_DRAW_COUNT = 16 * DRAW_COUNT
"""The maximum number of draws per example, reached only if its success rate is close to its threshold."""
COPIES_PER_CALL = 8
"""The copies of one example in a model call. They are few, since the rows of a batch may share their noise."""
STOPPING_LEVEL = 0.005
"""The level of the binomial test, of success rate against threshold, that stops the sampling of an example."""
MAX_ATTACKED_THRESHOLD = 0.5
"""A search stops once it succeeds in most calls, below its achievable rate, so such an example counts in full."""
RANDOM_NOTE = Message("random-model-scoring")


class SuccessFlags(NamedTuple):
    predictions: Tensor
    non_finite: Tensor
    is_attack_successful: dict[GoalName, Tensor]
    predicted_values: Tensor | None = None
    """Of a regression model: the mean over the draws."""


class SuccessEvaluator:
    def __init__(
        self, monitor: StabilityMonitor, test: Examples, healthy: tuple[int, ...], generator: torch.Generator
    ) -> None:
        self.monitor, self.y, self.values, model = monitor, test.y, test.values, monitor.model
        names = REGRESSION_GOALS if model.is_regression else GOALS
        self.goals = [Goal(name, model.class_count, healthy, model.tolerance) for name in names]
        self.thresholds = draw_thresholds(test.y, generator)

        clean = monitor.examine_clean(test.x)
        self.is_random = monitor.is_random
        self.has_detector = clean[0].alarm is not None
        indices = torch.arange(len(test), device=test.y.device)
        self.clean = self._decide_successes(test.x, clean, indices, self.thresholds, Goal.is_achieved_without_attack)
        clean = [self.compare_values(draw, indices) for draw in clean]
        self.clean_margins = {
            goal.name: torch.stack([goal.margin(draw, test.y) for draw in clean]).mean(0) for goal in self.goals
        }
        self.clean_success_masks = {
            goal.name: torch.stack([goal.is_achieved_without_attack(draw, test.y) for draw in clean]).all(0)
            & self.clean.is_attack_successful[goal.name]
            for goal in self.goals
        }
        """Per goal, the mask of the examples whose clean signal achieves it in every draw."""
        self.is_rejected = torch.stack([draw.rejected for draw in clean]).double().mean(0) > self.thresholds
        self.is_correct = ~self.clean.is_attack_successful["any"]
        self.skill_warning = None
        if (predicted := self.clean.predicted_values) is not None and test.values is not None and model.tolerance:
            self.skill_warning = check_skill(predicted.cpu().numpy(), test.values.cpu().numpy(), model.tolerance)

    @property
    def diagnostics(self) -> dict[str, Message]:
        return {warning.code: warning for warning in (self.monitor.warning, self.skill_warning) if warning}

    def compare_values(self, reading: Reading, indices: Tensor) -> Reading:
        """Return the model's ``reading`` of the examples at ``indices`` in the form that a goal takes."""
        return self.goals[0].compare_values(reading, None if self.values is None else self.values[indices])

    def get_robust_mask(self, goal: Goal) -> Tensor:
        """Return the mask of the examples that ``goal`` applies to and whose clean signal does not achieve it."""
        return goal.is_applicable(self.y) & ~self.clean.is_attack_successful[goal.name]

    def evaluate_batch(self, flags: SuccessFlags, indices: Tensor, signals: Tensor) -> tuple[Tensor, bool]:
        """Update ``flags`` in place with the results of ``signals``, for the examples at ``indices``.

        Returns which signals achieve a goal that the clean signal does not, and whether the model is random on them.
        For regression the first is all of them, since every prediction is evidence for the attacked range.
        """
        draws = self.monitor.examine_perturbed(signals)
        thresholds = self.thresholds[indices].clamp(max=MAX_ATTACKED_THRESHOLD)
        batch_flags = self._decide_successes(signals, draws, indices, thresholds, Goal.is_achieved)
        flags.predictions[indices] = batch_flags.predictions
        flags.non_finite[indices] |= batch_flags.non_finite
        if flags.predicted_values is not None and batch_flags.predicted_values is not None:
            flags.predicted_values[indices] = batch_flags.predicted_values
        is_new = torch.full_like(batch_flags.non_finite, self.values is not None)
        for goal, mask in batch_flags.is_attack_successful.items():
            flags.is_attack_successful[goal][indices] |= mask
            is_new |= mask & ~self.clean.is_attack_successful[goal][indices]
        return is_new, len(draws) > 1

    def select_stronger(self, goal: Goal, indices: Tensor, signals: Tensor, alternatives: Tensor) -> Tensor:
        """Return, per example, the signal with the lower mean margin. It is then evaluated on independent draws."""
        if len(changed := (signals != alternatives).flatten(1).any(1).nonzero()[:, 0]):
            y = self.y[indices][changed]
            margin, alternative_margin = (
                torch.stack(
                    [
                        goal.margin(self.compare_values(self.monitor.read_model(x[changed]), indices[changed]), y)
                        for _ in range(8)
                    ]
                )
                for x in (signals, alternatives)
            )
            changed = changed[alternative_margin.mean(0) <= margin.mean(0)]
        return signals.index_copy(0, changed, alternatives[changed])

    def _find_varying_goals(self, draws: list[Reading], y: Tensor) -> Tensor:
        """Return the mask, (goals, examples), of the goals for which a further draw may succeed and may also fail."""
        is_possible = self.monitor.find_possible_predictions(draws)
        is_target = torch.stack([goal.get_target_mask(y) for goal in self.goals])
        return (is_possible & is_target).any(2) & (is_possible & ~is_target).any(2)

    def _decide_successes(
        self,
        x: Tensor,
        draws: list[Reading],
        example_indices: Tensor,
        thresholds: Tensor,
        is_achieved: Callable[[Goal, Reading, Tensor], Tensor],
    ) -> SuccessFlags:
        """Return the flags of ``x``. With several ``draws``, take more where a success rate is near its threshold."""
        y = self.y[example_indices]
        is_applicable = torch.stack([goal.is_applicable(y) for goal in self.goals])
        success_counts, draw_counts = torch.zeros_like(is_applicable, dtype=torch.long), torch.zeros_like(y)
        non_finite = torch.zeros_like(y, dtype=torch.bool)

        def count_successes(reading: Reading, indices: Tensor) -> None:
            reading = self.compare_values(reading, example_indices[indices])
            successes = torch.stack([is_achieved(goal, reading, y[indices]) for goal in self.goals])
            success_counts.index_add_(1, indices, successes.long())
            draw_counts.index_add_(0, indices, torch.ones_like(indices))
            non_finite[indices[~reading.is_finite]] = True

        undecided, draw_count = torch.arange(len(y), device=y.device), len(draws)
        for draw in draws:
            count_successes(draw, undecided)
        is_open = is_applicable & self._find_varying_goals(draws, y)
        while 1 < draw_count < MAX_DRAW_COUNT and len(undecided):
            counts, probabilities = success_counts[:, undecided].cpu().numpy(), thresholds[undecided].cpu().numpy()
            is_close = (bdtr(counts, draw_count, probabilities) > STOPPING_LEVEL) & (
                bdtrc(counts - 1, draw_count, probabilities) > STOPPING_LEVEL
            )
            undecided = undecided[(torch.from_numpy(is_close).to(y.device) & is_open[:, undecided]).any(0)]
            indices = undecided.repeat(COPIES_PER_CALL)
            for _ in range(3 * draw_count // COPIES_PER_CALL if len(undecided) else 0):
                count_successes(self.monitor.read_model(x[indices]), indices)
            draw_count *= 4

        is_successful = (success_counts > thresholds * draw_counts) | non_finite & is_applicable
        predictions = torch.stack([self.compare_values(draw, example_indices).prediction for draw in draws])
        values = None if self.values is None else torch.stack([draw.scores[:, 1].double() for draw in draws]).mean(0)
        masks = {goal.name: mask for goal, mask in zip(self.goals, is_successful, strict=True)}
        return SuccessFlags(predictions.mode(0).values, non_finite, masks, values)


def draw_thresholds(y: Tensor, generator: torch.Generator) -> Tensor:
    """Return uniform thresholds on [0, 1), stratified: a class of n examples has one per interval of width 1/n.

    Stratified outcomes vary no more than independent ones, so binomial confidence bounds stay valid.
    """
    labels = y.cpu()
    thresholds = torch.rand(len(labels), generator=generator, dtype=torch.float64)
    for label in labels.unique():
        count = int((mask := labels == label).sum())
        thresholds[mask] = (torch.randperm(count, generator=generator) + thresholds[mask]) / count
    return thresholds.to(y.device)
