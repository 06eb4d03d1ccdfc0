"""The stages that ``CandidateSearch`` runs on a network: their descents, and the candidates that they select."""

from math import inf
from typing import NamedTuple

from shaketable.attacks.white_box.descent import StepSchedule

MAX_TARGET_CLASSES = 20
"""The maximum number of targeted candidates per example. The classes with the highest clean scores are selected."""


class SearchStage(NamedTuple):
    schedule: StepSchedule
    """The descent that the selected candidates run."""
    max_budget_ratio: float
    """A candidate is selected if its budget ratio is at most this, or below the adaptive threshold."""
    max_per_example: int
    """The maximum number of candidates per example, in order of their estimates."""
    gain_exponent: float = 0.0
    """A candidate is also selected if its gain in the previous stage, to this power, exceeds its budget ratio."""
    probe_count: int = 12
    """The number of candidates with the lowest budget ratios that always run, to set the adaptive threshold."""
    all_examples: bool = False
    """Whether the best candidate of every unfinished example is selected."""
    can_expand: bool = False
    """Whether the radius may exceed the budget."""
    random_start: bool = False
    """Whether to start at a random point."""
    local_minima: bool = False
    """Whether the best candidate of every example in a local minimum is selected."""
    restart_count: int = 0
    """Above 0, the candidates within ``max_budget_ratio`` also run from a random start and at a fixed radius, in the
    same descent. So do at least this many with the lowest estimates."""


LINEAR_STAGES = SearchStage(StepSchedule(1), inf, 1), SearchStage(StepSchedule(1), inf, MAX_TARGET_CLASSES + 1)
"""One step for the first candidate of every example, then for all candidates. They solve a linear model."""
SHORT_STAGES = (
    SearchStage(StepSchedule(4, 3.3, 0.3, smoothing=4.5), 1.9, 4),
    SearchStage(StepSchedule(10, 2.5, 0.3, smoothing=4.5), 1.08, 3, gain_exponent=0.6),
)
"""They refine the linear estimates, and produce most successes on an ordinary network."""
SPECTRAL_STAGE = SearchStage(StepSchedule(32, 0.4, 0.8, spectral=True), 1.1, 2, gain_exponent=1.0)
SPECTRAL_MEDIUM_STAGE = SearchStage(StepSchedule(64, 0.4, 0.8, spectral=True), 1.1, 2, gain_exponent=1.0)
SPECTRAL_LONG_STAGE = SearchStage(StepSchedule(256, 0.4, 0.85, spectral=True), 1.1, 1, gain_exponent=1.0, probe_count=6)
"""The three spectral stages are for an ill-conditioned margin. The first also alternates with ``REFINEMENT_STAGE``."""
SMALL_STEP_STAGES = (
    SearchStage(StepSchedule(8, step_size=0.5, momentum=0.5, spectral=True), inf, 5),
    SPECTRAL_STAGE._replace(all_examples=True),
)
"""For a margin on which a step of the whole budget overshoots, as it does with most detectors."""
EXPANDING_STAGES = (
    SearchStage(StepSchedule(4), 0, 1, probe_count=0, all_examples=True, can_expand=True),
    SearchStage(
        StepSchedule(22, 1.6, 0.5, smoothing=5), 1.03, 2, 0.7, 10, can_expand=True, local_minima=True, restart_count=6
    ),
)
"""They approach the decision boundary from outside the budget, which crosses a plateau of the margin. The first follows
the exact gradient, so that smoothing hides no descent. The second tests whether a longer search or a restart helps."""
PLATEAU_GAIN = 1.25
PLATEAU_STAGE = SearchStage(StepSchedule(10, 2.5, 0.3, smoothing=4.5), 0, 3, probe_count=0, can_expand=True)
"""It runs between the two, on the examples whose estimate the first reduced by that factor. Four steps can shrink a
radius by about 1.6 at most, and on a recurrent network whose states saturate, an estimate can be ten times too high."""
LONG_STEP_COUNT = 96
LONG_STAGES = (
    SearchStage(StepSchedule(32, 2.0, 0.4, smoothing=6), 1.02, 2, gain_exponent=0.7, random_start=True),
    SearchStage(StepSchedule(64, 1.5, 0.4, smoothing=6), 1.3, 1, gain_exponent=1.0, random_start=True),
    SearchStage(StepSchedule(64, 1.5, 0.5, smoothing=3), 1.03, 2, 1.0, random_start=True, all_examples=True),
    SearchStage(StepSchedule(LONG_STEP_COUNT, 1.0, 0.5), 1.1, 2, gain_exponent=1.0, random_start=True),
)
"""Each runs only if the one before it has helped. On most models none does."""
REFINEMENT_STAGE = SearchStage(StepSchedule(LONG_STEP_COUNT, 0.3, 0.8), 1.03, 2, gain_exponent=1.0)
REFINEMENT_STAGES = REFINEMENT_STAGE, SPECTRAL_STAGE, REFINEMENT_STAGE
"""Small steps from the best point so far, where more than two long stages ran."""
LONG_EXPANDING_STAGE = SearchStage(StepSchedule(36), 1.04, 3, gain_exponent=0.45, probe_count=16, can_expand=True)
"""It follows the long stages, with the exact gradient."""
RESTART_STAGE = SearchStage(
    StepSchedule(56), 0, 1, probe_count=0, can_expand=True, random_start=True, local_minima=True
)
"""For the examples in a local minimum only."""
POLISHING_STAGE = SearchStage(StepSchedule(24, 1.0, 0.5, smoothing=2), 1.004, 1, probe_count=0)
"""A last attempt for a candidate that has nearly succeeded."""
MINIMIZING_STAGES = (
    SearchStage(StepSchedule(28, 2.3, 0.4, smoothing=6), 1.1, 2, can_expand=True, random_start=True),
    SearchStage(StepSchedule(24, 1.0), 1.03, 2, can_expand=True),
    SearchStage(StepSchedule(56), 1.03, 2, can_expand=True, random_start=True),
)
"""The last stages of a search for minimum perturbations, which the best candidate of every example runs once. The third
runs only with a random gradient, a detector or an ill-conditioned margin."""
SMOOTH_ADV_INITIAL_STAGES = (
    SearchStage(StepSchedule(6, step_size=1.0, momentum=0.5), inf, 3),
    SearchStage(StepSchedule(16, step_size=0.5, momentum=0.5), 2.5, 2),
)
SMOOTH_ADV_STAGE = SearchStage(StepSchedule(64, step_size=0.2, momentum=0.5), 1.8, 1)
"""``SmoothAdv`` ranks the target classes in its initial stages, and then repeats this one."""
