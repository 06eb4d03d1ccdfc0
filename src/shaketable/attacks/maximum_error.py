"""The largest overestimate or underestimate of a regression model that can be found within the budget.

``auto`` stops at an example's first success. This attack moves the true values out of reach, so that the same
machinery lowers the margin for all of its steps, and keeps each example's best perturbation on the original model.
"""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from shaketable.attacks.black_box.search import run_black_box_search
from shaketable.attacks.scenario import Profile, Scenario
from shaketable.attacks.white_box.descent import StepSchedule
from shaketable.attacks.white_box.model_variants import ModelVariants
from shaketable.attacks.white_box.relaxation import NARROW, WIDE
from shaketable.attacks.white_box.stages import SearchStage
from shaketable.errors import NotApplicable
from shaketable.threats.projected_gradient import BestPerturbations

DISTANCE = 100
"""The true values move this many times the largest of the tolerance, their range and the clean error."""
STAGES = (
    SearchStage(StepSchedule(2), inf, 1),
    SearchStage(StepSchedule(24, 1.5, 0.5, widths=WIDE), inf, 2, random_start=True),
    SearchStage(StepSchedule(48, 0.5, 0.8, spectral=True, widths=WIDE), inf, 1),
    SearchStage(StepSchedule(32, 0.4, 0.8, widths=NARROW), inf, 1),
)
"""The first solves a linear model. Only a translation with thresholds has more than one candidate per example."""


@Profile(needs="scores", specificity="targeted", includes_failures=True, max_chunk_elements=2**22)
def maximum_error(scenario: Scenario) -> Tensor:
    target, delta = scenario.target, torch.zeros_like(scenario.ball.x)
    if target.values is None or target.goal.tolerance is None or target.goal.name == "any":
        raise NotApplicable("maximum-error needs a regression model, and the goal overestimate or underestimate.")
    spread = target.values.max() - target.values.min()
    errors = (target.query_model(scenario.ball.x).scores[:, 1] + 1).nan_to_num(0, 0, 0).abs() * target.goal.tolerance
    distance = DISTANCE * errors.double().maximum(spread).clamp(min=target.goal.tolerance)
    values = target.values + (distance if target.goal.name == "overestimate" else -distance)
    if (has_budget := scenario.ball.radius.flatten(1).any(1)).any():
        subset = replace(scenario, target=replace(target, values=values))[has_budget]
        search = _search_with_gradients if target.access == "gradients" else _search_by_queries
        delta[has_budget] = search(subset)
    return delta


def _search_by_queries(scenario: Scenario) -> Tensor:
    return run_black_box_search(scenario).delta


def _search_with_gradients(scenario: Scenario) -> Tensor:
    ball, best = scenario.ball, BestPerturbations(scenario.ball)
    variants = ModelVariants(scenario.target, ball.x, scenario.log, scenario.is_random)
    original, indices = variants.create_confirming_variant(scenario.target), best.robust_indices
    best.update_best(indices, torch.zeros_like(ball.x), original.margin(ball.x))
    for variant in variants.search_targets:
        search = variants.create_search(variant, ball, scenario.generator)
        for stage in STAGES:
            search.run_stage(stage)
            delta = ball.project(search.get_best_delta())
            best.update_best(indices, delta, original.margin(ball.x + delta))
    return best.delta
