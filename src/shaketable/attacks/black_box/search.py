"""``auto`` without gradients: transfer from the attacker's surrogates, structured perturbations, then query searches.

With scores it runs ``gradient_estimation`` if the scores have a gradient, then ``evolution``, which also works on
piecewise constant scores. On such scores of a waveform, the coordinate search of ``subspace_search`` runs first. The
remaining examples, or all of them with label access, go to ``boundary_search``, which finds adversarial regions that
the scores do not lead to. The search of an example stops at its first success.
"""

import math

import torch
from torch import Tensor

from shaketable.attacks.black_box.boundary_search import BoundarySearch
from shaketable.attacks.black_box.evolution import run_evolution
from shaketable.attacks.black_box.gradient_estimation import run_estimated_descent, select_probe_size
from shaketable.attacks.black_box.query_session import QuerySession
from shaketable.attacks.black_box.structured_search import StructuredSearch
from shaketable.attacks.black_box.subspace_search import run_coordinate_search
from shaketable.attacks.black_box.surrogate_attacks import attack_surrogate, compute_transfer, minimize_margin
from shaketable.attacks.scenario import Attack, Scenario
from shaketable.threats.projected_gradient import BestPerturbations

DEFAULT_QUERIES = 1000
"""The queries per example if neither the caller nor the threat sets a limit."""
MAX_CHUNK_ELEMENTS = 2**17
"""The samples per chunk. It is smaller than ``auto``'s, because one model call has many probes per example."""


def run_black_box_search(
    scenario: Scenario, queries: int | None = None, start: Tensor | None = None, white_box_attack: Attack | None = None
) -> BestPerturbations:
    """Return the best perturbations after at most ``queries`` queries per example. ``start`` is tried first.

    ``white_box_attack`` runs on the surrogates that the user supplied, and its perturbations are replayed.
    """
    limits = [limit for limit in (queries, scenario.target.allowance) if limit is not None]
    session = QuerySession(scenario, queries := min(limits, default=DEFAULT_QUERIES))
    chunks = session.split_examples(max(1, MAX_CHUNK_ELEMENTS // scenario.ball.x[0].numel()))
    if start is not None:
        session.try_perturbations(session.best.robust_indices, start)
    if scenario.knowledge.has_surrogates:
        for chunk in chunks:
            # Without a query for each replay, the surrogates' margins select the first perturbation.
            can_replay = queries > len(scenario.knowledge.surrogates)
            delta = compute_transfer(chunk.scenario, None if can_replay else white_box_attack)
            if start is None:
                chunk.best.delta.copy_(delta)  # the result, if no query is available to evaluate it
            chunk.try_perturbations(torch.arange(len(delta), device=delta.device), delta)
    if white_box_attack and scenario.knowledge.has_user_surrogates:
        _replay_surrogate_attacks(session, white_box_attack)
    if len(session.get_active_indices(session.best.robust_indices)):
        StructuredSearch(session).run_search(_compute_structured_quota(session, queries))
    for chunk in chunks:
        _search_chunk(chunk, queries)
    return session.best


def _replay_surrogate_attacks(session: QuerySession, white_box_attack: Attack) -> None:
    """Query the white-box perturbation of each surrogate, also where it failed there, and then its refinement."""
    for model in session.scenario.knowledge.surrogates:
        if len(indices := session.get_active_indices(session.best.robust_indices)):
            scenario = session.scenario[indices]
            surrogate = scenario.target.with_surrogate(model)
            session.try_perturbations(indices, delta := attack_surrogate(scenario, surrogate, white_box_attack))
            session.try_perturbations(indices, minimize_margin(surrogate, scenario.ball, delta))


def _compute_structured_quota(session: QuerySession, queries: int) -> int:
    """The quota is largest for label access to long signals, where the other searches gain least from a query."""
    is_label_only_waveform = session.scenario.target.access == "labels" and not session.is_low_dimensional
    quota = 60 + queries // 12 if is_label_only_waveform else int(1.6 * math.sqrt(queries))
    return min(int(session.remaining_queries.max()), quota)


def _search_chunk(session: QuerySession, queries: int) -> None:
    indices, has_scores = session.best.robust_indices, session.scenario.target.access != "labels"
    if has_scores:
        _run_score_searches(session, indices, queries)
    while len(indices := session.get_active_indices(indices)):
        boundary_delta = BoundarySearch(session).run_search(indices)
        if has_scores:
            run_evolution(session, indices, queries // 8, session.ball.project(boundary_delta))


def _run_score_searches(session: QuerySession, indices: Tensor, queries: int) -> None:
    """The gradient of a long signal takes most of the queries to estimate, and that of a few features takes few."""
    best, probe_size, is_low_dimensional = session.best, select_probe_size(session, indices), session.is_low_dimensional
    if probe_size is None:
        if session.has_long_waveforms:
            run_coordinate_search(session, indices, queries * 6 // 10)
        run_evolution(session, indices, queries // 4 if is_low_dimensional else queries * 2 // 3, best.delta)
        return
    # Some effects, such as that of noise in a low-energy band, have no gradient and appear only at the full budget.
    run_evolution(session, indices, queries // 20, torch.zeros_like(best.delta))
    run_estimated_descent(session, indices, queries // 4 if is_low_dimensional else queries * 4 // 5, probe_size)
    run_evolution(session, indices, queries // 5, best.delta)
