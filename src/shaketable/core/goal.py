"""The attacker's goal, applied to batches of model outputs. ``records.goals`` defines the goals."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from shaketable.core.reading import Reading
from shaketable.records.goals import compute_target_mask, is_goal_achieved
from shaketable.records.terms import GoalName


@dataclass(frozen=True)
class Goal:
    """A goal for a model with ``classes`` outputs. Methods take true labels ``y``, shaped (examples,)."""

    name: GoalName
    classes: int
    healthy: tuple[int, ...] = ()
    tolerance: float | None = None
    """For a regression model, the largest error that is not a success. Its classes are ``REGRESSION_CLASSES``."""

    @property
    def is_false_alarm(self) -> bool:
        """Whether a detector's rejection achieves the goal. Under the other goals it prevents it."""
        return self.name == "false-alarm"

    def compute_offsets(self, values: Tensor) -> Tensor:
        """Return what turns a regression model's scores (0, v, -v) into (0, v - upper limit, lower limit - v)."""
        assert self.tolerance is not None
        return torch.stack([torch.zeros_like(values), -values - self.tolerance, values - self.tolerance], 1)

    def compare_values(self, reading: Reading, values: Tensor | None) -> Reading:
        """Return the reading that the other methods take. A classifier's is unchanged, and has no true ``values``.

        A regression model's scores become multiples of the tolerance, so that no loss depends on the target's unit.
        """
        if self.tolerance is None:
            return reading
        assert values is not None
        scores = (reading.scores.double() + self.compute_offsets(values)) / self.tolerance
        return reading._replace(scores=scores.to(reading.scores.dtype))

    def get_target_mask(self, y: Tensor) -> Tensor:
        """Return the mask, shaped (examples, classes), of the predictions that achieve the goal."""
        return _get_class_mask(self, y.device).index_select(0, y)

    def is_applicable(self, y: Tensor) -> Tensor:
        return self.get_target_mask(y).any(1)

    def is_healthy(self, y: Tensor) -> Tensor:
        return torch.isin(y, y.new_tensor(self.healthy))

    def is_achieved(self, reading: Reading, y: Tensor, is_attacked: bool = True) -> Tensor:
        """Return whether each output achieves the goal. A non-finite output counts as a success."""
        target_mask = self.get_target_mask(y)
        is_target = target_mask.gather(1, reading.prediction[:, None])[:, 0]
        is_successful = is_goal_achieved(self.name, is_target, reading.rejected, is_attacked)
        return target_mask.any(1) & (is_successful | ~reading.is_finite)

    def is_achieved_without_attack(self, clean: Reading, y: Tensor) -> Tensor:
        return self.is_achieved(clean, y, is_attacked=False)

    def margin(self, reading: Reading, y: Tensor) -> Tensor:
        """Return each example's distance from the goal, in logits or the detector's units. Negative is a success."""
        target_mask = self.get_target_mask(y)
        target_scores = reading.scores.masked_fill(~target_mask, -torch.inf)
        margin = reading.scores.masked_fill(target_mask, -torch.inf).amax(1) - target_scores.amax(1)
        if reading.alarm is not None:
            alarm = reading.get_class_alarm(reading.prediction)
            margin = margin.minimum(-alarm) if self.is_false_alarm else margin.maximum(alarm)
        return margin.where(reading.is_finite, -torch.inf)

    def find_nearest_target(self, reading: Reading, y: Tensor) -> Tensor:
        """Return the highest-scoring target class of each example."""
        min_score = torch.finfo(reading.scores.dtype).min
        return reading.scores.clamp(min=min_score).masked_fill(~self.get_target_mask(y), -torch.inf).argmax(1)


@cache
def _get_class_mask(goal: Goal, device: torch.device) -> Tensor:
    return torch.from_numpy(compute_target_mask(goal.name, goal.classes, goal.healthy)).to(device)
