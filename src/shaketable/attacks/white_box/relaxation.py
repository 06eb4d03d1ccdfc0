"""The gradient search on a translated model: smooth scores guide it, and the original confirms every success."""

from math import inf

import torch
from torch import Tensor

from shaketable.attacks.white_box.candidate_search import MAX_REPEATS, NO_PROGRESS_RATIO, CandidateSearch
from shaketable.attacks.white_box.descent import StepSchedule
from shaketable.attacks.white_box.stages import MAX_TARGET_CLASSES, SearchStage
from shaketable.core.reading import ModelFunction, Reading
from shaketable.models.translation import RELAXATION_WIDTH

WIDE, NARROW = (0.3, 0.03), (0.1, 0.01)
"""Schedules of the width. A wide relaxation finds distant thresholds, and a narrow one separates adjacent ones."""
RANKING_STAGE = SearchStage(StepSchedule(5, 2.0, 0.5, widths=(0.2, 0.05)), inf, MAX_TARGET_CLASSES + 1)
"""A few steps for every candidate. One step says little about a function of thresholds."""
ANNEALING_STAGE = SearchStage(StepSchedule(24, 2.0, 0.5, widths=WIDE), inf, 6, random_start=True)
DISTANT_RATIO, DISTANT_COPY_COUNT = 4.0, 2
"""Above this budget ratio, only this many copies of a candidate run ``ANNEALING_STAGE``. A candidate that made no
progress in the ranking has no usable ratio, and keeps all of them."""
SPECTRAL_STAGE = SearchStage(StepSchedule(32, 1.5, 0.5, spectral=True, widths=WIDE), 3.0, 3, all_examples=True)
"""For features such as a log spectrum, and for a detector."""
RESTART_STAGES = (
    SearchStage(StepSchedule(40, 2.0, 0.5, widths=(1.5, 0.02)), 4.0, 8, all_examples=True, random_start=True),
    SearchStage(StepSchedule(28, 0.7, 0.5, widths=NARROW), 3.0, 8, all_examples=True, random_start=True),
)
"""They alternate for as long as they produce new successes."""
RESUMING_STAGE = SearchStage(StepSchedule(24, 0.7, 0.5, widths=WIDE), inf, MAX_TARGET_CLASSES + 1)
"""From a start that another search has found."""
EXPANDING_STAGE = SearchStage(StepSchedule(12, widths=WIDE), 1.2, 2, all_examples=True, can_expand=True)
MINIMIZING_STAGES = (
    SearchStage(StepSchedule(24, widths=WIDE), inf, 6, can_expand=True, random_start=True),
    SearchStage(StepSchedule(32, 1.5, 0.5, spectral=True, widths=WIDE), 1.2, 2, can_expand=True),
    SearchStage(StepSchedule(40, 2.0, 0.5, widths=(1.5, 0.02)), 2.0, 8, can_expand=True, random_start=True),
    SearchStage(StepSchedule(40, 1.0, 0.5, widths=NARROW), 2.0, 8, can_expand=True, random_start=True),
    SearchStage(StepSchedule(40, 0.5, 0.5, widths=(0.05, 0.003)), 1.1, 2, can_expand=True),
)


class AnnealedSearch(CandidateSearch):
    """The stages for a translation with thresholds or votes. Each descent narrows their relaxation step by step.

    A call of a translation costs nearly the same for any batch size, and its estimates are rough. So there are fewer
    stages than for a network, and more candidates in each.
    """

    MIN_CANDIDATES = 8
    _enabled_mask: Tensor | bool = True
    """The candidates that a stage may select."""

    def run_within_budget(self) -> bool:
        self._rank_candidates()
        is_distant = (self.estimate > DISTANT_RATIO) & (self.estimate < NO_PROGRESS_RATIO)
        self._run_masked_stage(ANNEALING_STAGE, ~is_distant | (self._copy_index < DISTANT_COPY_COUNT))
        self.run_stage(SPECTRAL_STAGE)
        for _ in range(MAX_REPEATS):
            if (last_count := sum(map(self.run_stage, RESTART_STAGES))) <= self.tolerated_count:
                break
        self.run_stage(EXPANDING_STAGE)
        return last_count <= max(1, self.tolerated_count) or not (self.example_radii > 1).any()

    def minimize_radii(self) -> None:
        self._rank_candidates()
        for stage in MINIMIZING_STAGES:
            self.run_stage(stage)

    def _rank_candidates(self) -> None:
        """Run ``RANKING_STAGE`` on one copy of each candidate. It has no random start, so the others get its result."""
        self._run_masked_stage(RANKING_STAGE, self._copy_index == 0)
        self.delta, self.radius, self.estimate = (
            part[:: self.copy_count].repeat_interleave(self.copy_count, 0)
            for part in (self.delta, self.radius, self.estimate)
        )

    def _run_masked_stage(self, stage: SearchStage, mask: Tensor) -> None:
        self._enabled_mask = mask
        self.run_stage(stage)
        self._enabled_mask = True

    @property
    def _copy_index(self) -> Tensor:
        return torch.arange(len(self.estimate), device=self.estimate.device) % self.copy_count

    @property
    def _unfinished_mask(self) -> Tensor:
        return super()._unfinished_mask & self._enabled_mask


def use_translation(model: ModelFunction) -> ModelFunction:
    """Return ``model`` with its translation's scores at any positive width, even if the input needs no gradient.

    The original's scores may have another scale, so the margins of a descent must all come from the translation.
    """

    def call_translated(x: Tensor) -> Reading:
        if x.requires_grad or not RELAXATION_WIDTH.get():
            return model(x)
        with torch.enable_grad():
            return model(x.detach().requires_grad_()).map_tensors(Tensor.detach)

    return call_translated
