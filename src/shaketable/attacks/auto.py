"""The attack that every verdict rests on. It takes no tuning.

With gradients it runs ``WhiteBoxSearch`` on the margin, which no softmax temperature can flatten, against classifier
and detector together. It then tests for indicators of attack failure (Carlini et al., 2019; Pintor et al., 2022). An
indicator escalates the search, and one that remains afterwards is logged as a diagnostic, which forbids a pass.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from shaketable.attacks.black_box.query_session import QuerySession
from shaketable.attacks.black_box.search import DEFAULT_QUERIES, run_black_box_search
from shaketable.attacks.black_box.structured_search import StructuredSearch
from shaketable.attacks.scenario import Profile, Scenario
from shaketable.attacks.white_box.search import WhiteBoxSearch, count_borderline_examples
from shaketable.records.messages import Message

STRUCTURED_FRACTION = 0.13
"""With gradients, the queries for structured perturbations, as a fraction of those scheduled for gradient steps."""
MIN_STRUCTURED_QUERIES = 300
"""The minimum number of structured queries over all examples, which is about the length of the candidate list."""
MAX_STRUCTURED_QUERIES = 100
"""The structured queries per example once one of them has succeeded where the gradients failed."""


@Profile(needs="labels", max_chunk_elements=2**22)
def auto(scenario: Scenario, *, thorough: bool = False) -> Tensor:
    """Return one perturbation per example. ``thorough`` escalates the search even without a failure indicator."""
    delta = torch.zeros_like(scenario.ball.x)
    if (has_budget := scenario.ball.radius.flatten(1).any(1)).any():
        subset = scenario[has_budget]
        if scenario.target.access == "gradients":
            delta[has_budget] = _attack_white_box(subset, thorough)
        else:
            delta[has_budget] = run_black_box_search(subset, white_box_attack=auto).delta
    return delta


def _attack_white_box(scenario: Scenario, thorough: bool) -> Tensor:
    """Run the gradient search, then structured perturbations on the examples that it leaves robust.

    In that order they cost least, and every structured success is one that the gradients missed.
    """
    counter = scenario.target.query_counter
    initial_count, search = int(counter.query_counts.sum()), WhiteBoxSearch(scenario)
    delta = search.run_search(thorough)
    if not len(indices := search.robust_indices):
        return delta
    scheduled_count = int(counter.query_counts.sum()) - initial_count + search.skipped_count
    query_count = max(MIN_STRUCTURED_QUERIES, STRUCTURED_FRACTION * scheduled_count)
    remaining = replace(scenario, target=search.variants.plain)[indices]
    structured = StructuredSearch(session := QuerySession(remaining, DEFAULT_QUERIES))
    quota = min(MAX_STRUCTURED_QUERIES, math.ceil(query_count / len(indices) / remaining.target.draw_count))
    structured.run_search(quota, round_count=1)  # any success is shared in the longer search that follows it
    if search.variants.has_translation and (session.best.margin < 0).any():
        # Features have distant local minima, which checked gradients miss too. So these perturbations are starts of the
        # gradient search, and only the next ones test it.
        search.resume_search(indices, session.best.delta)
    if thorough or (session.best.margin < 0).any():
        structured.run_search(MAX_STRUCTURED_QUERIES)
    if not len(fooled := ((session.best.margin < 0) & torch.isin(indices, search.robust_indices)).nonzero()[:, 0]):
        return delta

    # A random model's success may be one favourable draw, so both perturbations are measured again.
    target, x = remaining.target[fooled].with_draw_count(4 * remaining.target.draw_count - 3), remaining.ball.x[fooled]
    fooled = fooled[target.margin(x + session.best.delta[fooled]) < target.margin(x + delta[indices[fooled]])]
    delta[indices[fooled]] = session.best.delta[fooled]
    is_healthy = scenario.target.goal.is_healthy(scenario.target.y)  # the goal false-alarm reuses their results
    is_beaten = any(
        count_borderline_examples(int(mask.sum())) < mask[indices[fooled]].sum() < mask[search.robust_indices].sum()
        for mask in (torch.ones_like(is_healthy), is_healthy)
    )
    if is_beaten and not search.variants.is_random:
        scenario.log.diagnostics.setdefault("beaten", Message("beaten-by-structured-search", count=len(fooled)))
    return delta
