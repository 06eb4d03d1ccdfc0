"""The one definition of each goal, without torch, for attacks, proofs and reports alike."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shaketable.records.terms import GOALS, REGRESSION_CLASSES, REGRESSION_GOALS, GoalName

if TYPE_CHECKING:
    from torch import Tensor


def select_goals(is_regression: bool, healthy: Collection[int]) -> tuple[GoalName, ...]:
    """Return the goals that are tested. Without ``healthy`` classes, a classifier has only ``any``."""
    return REGRESSION_GOALS if is_regression else GOALS if healthy else ("any",)


def compute_target_mask(goal: GoalName, class_count: int, healthy: Collection[int]) -> NDArray[np.bool_]:
    """Return the mask, shaped (true class, predicted class), of the predictions that achieve ``goal``.

    The goal applies to a true class if its row has any.
    """
    if goal == "any":
        return ~np.eye(class_count, dtype=bool)
    if goal in REGRESSION_CLASSES:
        return np.outer(np.arange(class_count) == 0, np.arange(class_count) == REGRESSION_CLASSES.index(goal))
    is_target = np.isin(np.arange(class_count), list(healthy)) != (goal == "false-alarm")
    return np.asarray(is_target & ~is_target[:, None])


def is_goal_achieved[Mask: (NDArray[np.bool_], "Tensor")](
    goal: GoalName, is_target: Mask, is_rejected: Mask, is_attacked: bool = True
) -> Mask:
    """Return, for each example that ``goal`` applies to, whether its prediction and rejection achieve the goal.

    A rejection is an alarm: it achieves "false-alarm" and prevents the other goals. Under "any", the rejection of a
    signal that is not attacked is an error too.
    """
    if goal == "false-alarm" or (goal == "any" and not is_attacked):
        return is_target | is_rejected
    return is_target & ~is_rejected
