"""The vocabulary shared by audit files, the harness and results."""

from typing import Literal, get_args

GoalName = Literal["any", "miss-damage", "false-alarm", "overestimate", "underestimate"]
Access = Literal["none", "labels", "scores", "gradients"]
Scope = Literal["per-example", "universal", "training"]
Status = Literal["done", "not-applicable", "error"]
Population = Literal["same-conditions", "new-recordings"]
Basis = Literal["attacked", "proved"]
ProofMethod = Literal["bounds", "lipschitz", "smoothing"]
Decision = Literal["pass", "fail", "inconclusive"]

ALL_GOALS: tuple[GoalName, ...] = get_args(GoalName)
GOALS: tuple[GoalName, ...] = ("any", "miss-damage", "false-alarm")
"""The goals of a classifier."""
REGRESSION_GOALS: tuple[GoalName, ...] = ("any", "overestimate", "underestimate")
REGRESSION_CLASSES = ("within tolerance", "overestimate", "underestimate")
"""What a regression model's prediction can be, compared with the true value. Every label is the first."""
GOALS_BY_SEVERITY: tuple[GoalName, ...] = ("miss-damage", "overestimate", "any", "false-alarm", "underestimate")
ACCESS_LEVELS: tuple[Access, ...] = get_args(Access)
"""Each level includes those before it."""

MAX_ROWS_FOR_ALL_GOALS = 4
"""Up to this number of rows, a report has a robustness curve for every goal."""

WORST_CASE = "worst-case"
"""The ``attack`` of a cell that combines the signals of every attack, for every goal."""

MAXIMUM_ERROR = "maximum-error"
"""The attack that maximises a regression model's error on every example, and not only until its first success."""

WHITE_BOX = "white-box"
"""The heading of the figure that accompanies a worst case under a threat without gradients."""

DEFAULT_RUN_LENGTH = 20
"""The mean failure run length, in windows, that a bound allows for unless a requirement states another."""
