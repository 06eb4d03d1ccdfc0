"""Searches for the smallest perturbation that fools the model, with the gradient search of ``auto`` and no budget."""

from dataclasses import replace

import torch
from torch import Tensor

from shaketable.attacks.auto import MAX_STRUCTURED_QUERIES
from shaketable.attacks.black_box.query_session import QuerySession
from shaketable.attacks.black_box.search import DEFAULT_QUERIES
from shaketable.attacks.black_box.structured_search import StructuredSearch
from shaketable.attacks.scenario import Profile, Scenario
from shaketable.attacks.white_box.model_variants import ModelVariants
from shaketable.attacks.white_box.relaxation import RESUMING_STAGE
from shaketable.models.translation import compare_translations
from shaketable.records.messages import Message
from shaketable.threats.ball import broadcast_per_example

STRUCTURED_RADIUS_FRACTIONS = 0.9, 0.5, 0.5, 0.5, 0.5
"""The radius of the structured perturbations in each round, relative to the smallest one that has succeeded."""
EXTENSION_FACTORS = tuple(1 + 1e-3 * 2**power for power in range(12))
"""The factors by which a perturbation is enlarged until the original model confirms it."""
ROUNDING_STEPS = 8
"""A success by fewer rounding steps of the top score may not repeat in another batch, so it gets the first factor."""


@Profile(max_chunk_elements=2**22)
def find_minimum_perturbation(scenario: Scenario) -> Tensor:
    """Return the smallest successful perturbation per example, or zero where the search had no success."""
    ball = scenario.ball
    variants = ModelVariants(scenario.target, ball.x, scenario.log, scenario.is_random)
    delta, radius = torch.zeros_like(ball.x), ball.x.new_full((len(ball),), torch.inf)
    for variant in variants.search_targets:
        search = variants.create_search(variant, ball, scenario.generator, minimize=True)
        search.minimize_radii()
        delta = search.get_best_delta().where(broadcast_per_example(search.example_radii < radius, delta), delta)
        radius = radius.minimum(search.example_radii)
    if variants.has_translation:
        _descend_from_structured_starts(replace(scenario, target=variants.plain), variants, delta, radius)
        with compare_translations() as diagnostics:
            scenario.target.query_model(ball.x + delta)
        scenario.log.diagnostics.update(diagnostics)
    elif not variants.is_random:
        radius[_extend_until_confirmed(scenario, delta, radius.isfinite().nonzero()[:, 0])] = torch.inf
    if variants.unmasking_failure:
        scenario.log.diagnostics["unmasking-failed"] = variants.unmasking_failure
    if failure_count := int(radius.isinf().sum()):
        scenario.log.diagnostics["never-fooled"] = Message("no-minimum-perturbation", count=failure_count)
    return delta


def _extend_until_confirmed(scenario: Scenario, delta: Tensor, indices: Tensor) -> Tensor:
    """Scale ``delta`` at ``indices`` until the original model confirms it. Return the mask of those that fail.

    The search ends just across the boundary of an accelerated model, whose rounding differs from the original's.
    """
    is_failure = torch.zeros(len(delta), dtype=torch.bool, device=delta.device)
    is_failure[indices] = True
    for factor in (1.0, *EXTENSION_FACTORS):
        if not len(indices):
            break
        target = scenario.target[indices]
        reading = target.query_model(scenario.ball.x[indices] + factor * delta[indices])
        margin, top_score = target.goal.margin(reading, target.y), reading.scores.amax(1).nan_to_num(0, 0, 0)
        delta[indices[margin < 0]] *= factor
        is_failure[indices[margin < 0]] = False
        is_unclear = margin > -ROUNDING_STEPS * torch.finfo(margin.dtype).eps * top_score.abs()
        indices = indices[is_failure[indices] | (is_unclear & (factor == 1))]
    return is_failure


def _descend_from_structured_starts(scenario: Scenario, variants: ModelVariants, delta: Tensor, radius: Tensor) -> None:
    """Update ``delta`` and ``radius`` where a structured perturbation leads to a smaller success, as in ``auto``.

    The structured search stops at its first success, and at a large radius that is rarely the most efficient candidate.
    So it is repeated at smaller radii while it succeeds, and at the budget for the examples that remain above it.
    """
    scenario, initial_radius = replace(scenario, successful_candidates={}), radius.clone()
    indices = torch.arange(len(radius), device=radius.device)
    for fraction in STRUCTURED_RADIUS_FRACTIONS:
        scale = (fraction * radius[indices]).nan_to_num(posinf=1)
        indices = _search_structured(scenario, indices, scale, delta, radius)
    indices = (radius > 1).nonzero()[:, 0]
    _search_structured(scenario, indices, torch.ones_like(radius[indices]), delta, radius)
    if not len(indices := (radius < initial_radius).nonzero()[:, 0]):
        return
    ball = scenario.ball[indices].scaled(radius[indices])
    search = variants.create_search(variants.search_targets[0][indices], ball, scenario.generator, True)
    search.delta = delta[indices][search.example_index]
    search.run_stage(stage := RESUMING_STAGE._replace(can_expand=True))
    search.run_stage(stage._replace(max_per_example=1))
    is_smaller = broadcast_per_example(search.example_radii < 1, delta)
    delta[indices] = search.get_best_delta().where(is_smaller, delta[indices])
    radius[indices] *= search.example_radii.clamp(max=1)


def _search_structured(scenario: Scenario, indices: Tensor, scale: Tensor, delta: Tensor, radius: Tensor) -> Tensor:
    """Search the examples ``indices`` at ``scale`` budgets. Record the successes, and return their indices."""
    if not len(indices):
        return indices
    subset = scenario[indices]
    session = QuerySession(replace(subset, ball=subset.ball.scaled(scale)), DEFAULT_QUERIES)
    StructuredSearch(session).run_search(MAX_STRUCTURED_QUERIES)
    is_successful = session.best.margin < 0
    indices = indices[is_successful]
    delta[indices] = session.best.delta[is_successful]
    radius[indices] = subset.ball.compute_budget_ratio(session.best.delta)[is_successful].to(radius)
    return indices
