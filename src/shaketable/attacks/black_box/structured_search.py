"""The search over structured perturbations, which ``auto`` runs at every level of access.

Examples explore different candidates, so that a few queries per example cover a long list. A candidate that fools the
model on one example is tried on the others next. Group testing finds frequencies that no fixed list can contain.
"""

import math

import torch
from torch import Tensor

from shaketable.attacks.black_box.perturbations import Candidate, Family, Perturbations
from shaketable.attacks.black_box.query_session import QuerySession
from shaketable.attacks.scenario import Scenario
from shaketable.core.examples import Examples

MAX_REFERENCE_ELEMENTS, MAX_ROUND_ELEMENTS = 2**20, 2**22
"""The maximum number of samples in the reference examples, and in the candidates of one round."""
MIN_SHARED_RATE = 0.05
"""The success rate below which a candidate loses its priority."""
MIN_EXTENSION_RATE = 0.2
"""The success rate at which a candidate is tried even by examples that have used their quota."""
PILOT_COUNT = 8
"""The number of examples that run a group test first. The rest run it only if it fools the model on one of these."""
COMB_STRIDE = 8
"""The spacing, in bins, of the sparse combs that a group test tries."""
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class StructuredSearch:
    """Charges its queries to ``session``, and records its results in ``session.best``."""

    def __init__(self, session: QuerySession) -> None:
        self.session, scenario = session, session.scenario
        target_mask = scenario.target.goal.get_target_mask(scenario.target.y)
        references = select_references(scenario)
        self.perturbations = Perturbations(scenario.ball, references, target_mask, scenario.knowledge.is_waveform)
        weights = self.perturbations.list_candidates()
        self.candidates = list(weights)
        self.indices = torch.arange(len(scenario), device=scenario.ball.x.device)
        # A low-discrepancy sequence spreads each candidate evenly over the examples, in proportion to its weight.
        offsets = torch.rand(len(weights), generator=torch.Generator().manual_seed(scenario.knowledge.seed % 2**63))
        sequence = (GOLDEN_RATIO * torch.arange(len(scenario))[:, None] + offsets).frac()
        self.order = sequence / torch.tensor(list(weights.values()))
        """(examples, candidates): the lowest is tried first. Infinite once tried."""
        self.success_counts, self.attempt_counts = torch.zeros(2, len(weights))
        for candidate in scenario.successful_candidates:
            self.success_counts[self._register_candidate(candidate)] = 1

    def run_search(self, quota: int, round_count: int = 8) -> None:
        """Spend ``quota`` queries on each example, and up to as many again on candidates that keep succeeding.

        Successes are shared between rounds, of which there are at least ``round_count`` if the quota allows.
        """
        floor = self.session.remaining_queries - quota
        group_test_cost = 2 * math.ceil(math.log2(len(self.perturbations.bins))) + COMB_STRIDE + 4
        if self.perturbations.has_spectrum and not self.session.is_low_dimensional and quota >= 1.5 * group_test_cost:
            self._explore_candidates(floor + quota - quota // 4, 0)
            self._run_group_tests(floor, group_test_cost)
        self._explore_candidates(floor, quota, round_count)

    def _explore_candidates(self, floor: Tensor, extension: int, round_count: int = 8) -> None:
        """Try candidates until each example has ``floor`` queries left, or ``floor - extension`` for the best ones."""
        session = self.session
        max_width = max(1, min(8, int((session.remaining_queries - floor).max()) // round_count))
        while len(indices := session.get_active_indices(self.indices)):
            rate = self.success_counts / self.attempt_counts.clamp(min=1)
            order, available = self.order[indices.cpu()], (session.remaining_queries - floor)[indices].cpu()[:, None]
            priority = (-rate).where(order.isfinite() & (rate >= MIN_SHARED_RATE), order)
            width = max(1, min(max_width, MAX_ROUND_ELEMENTS // session.ball.x[0].numel() // len(indices)))
            priority, columns = priority.topk(min(width, priority.shape[1]), largest=False)
            available = available + extension * (priority <= -MIN_EXTENSION_RATE)
            available = available.minimum(session.remaining_queries[indices].cpu()[:, None])
            is_selected = priority.isfinite() & (torch.arange(priority.shape[1]) < available)
            if not is_selected.any():
                return
            self._try_candidates(indices.cpu()[:, None].expand_as(columns)[is_selected], columns[is_selected])

    def _try_candidates(self, indices: Tensor, columns: Tensor) -> bool:
        """Try candidate ``columns[i]`` on example ``indices[i]``, both on the CPU. Return whether any succeeded."""
        self.order[indices, columns] = torch.inf
        indices = indices.to(self.indices)
        delta = self.perturbations.build_batch(indices, [self.candidates[column] for column in columns.tolist()])
        is_nonzero = delta.flatten(1).any(1)
        is_successful = (self.session.try_perturbations(indices[is_nonzero], delta[is_nonzero]) < 0).cpu()
        columns = columns[is_nonzero.cpu()]
        self.attempt_counts.index_add_(0, columns, torch.ones(len(columns)))
        self.success_counts.index_add_(0, columns, is_successful.to(self.success_counts))
        for column in columns[is_successful].tolist():
            self.session.scenario.successful_candidates.setdefault(self.candidates[column])
        return bool(is_successful.any())

    def _register_candidate(self, candidate: Candidate) -> int:
        """Return the column of ``candidate``. A new one is explored last, unless it succeeds."""
        if candidate not in self.candidates:
            self.candidates.append(candidate)
            self.order = torch.nn.functional.pad(self.order, (0, 1), value=1e9)
            self.success_counts = torch.nn.functional.pad(self.success_counts, (0, 1))
            self.attempt_counts = torch.nn.functional.pad(self.attempt_counts, (0, 1))
        return self.candidates.index(candidate)

    def _run_group_tests(self, floor: Tensor, cost: int) -> None:
        """Every family has different pilots, so that a quota that covers one group test serves all of them."""
        cls, session = Perturbations, self.session
        for family in (cls.add_lines, cls.notch_band, cls.notch_envelope, cls.add_envelope_lines):
            while len(indices := session.get_active_indices(self.indices[session.remaining_queries - floor >= cost])):
                count = PILOT_COUNT if not self._has_succeeded(family) else len(indices)
                indices = indices[(GOLDEN_RATIO * indices).frac().argsort()]
                indices = indices[self.session.remaining_queries[indices].argsort(descending=True, stable=True)]
                if not self._run_group_test(family, indices[:count].sort().values):
                    break
                self._explore_candidates(self.session.remaining_queries.clone(), PILOT_COUNT)
                if count > PILOT_COUNT:
                    break

    def _has_succeeded(self, family: Family) -> bool:
        """Return whether an interval from a group test, which has three parameters, has fooled the model."""
        successful = self.session.scenario.successful_candidates
        return any(candidate.family is family and len(candidate.parameters) == 3 for candidate in successful)

    def _run_group_test(self, family: Family, indices: Tensor) -> bool:
        """Find a narrow interval of bins on which ``family`` fools the model with no budget, then try it in budget.

        If all bins at once do not fool it, as when lines are measured against the noise floor, sparse combs are tried.
        Then the upper and the lower edge are bisected. Return whether any example was fooled within its budget.
        """
        is_envelope = family in (Perturbations.notch_envelope, Perturbations.add_envelope_lines)
        first_bin = 1 if is_envelope else max(1, self.perturbations.first_bin)
        end_bin = len(self.perturbations.bins) if is_envelope else self.perturbations.end_bin
        intervals = indices.new_zeros(len(indices), 3)
        for offset, stride in [(0, 1), *((offset, COMB_STRIDE) for offset in range(COMB_STRIDE))]:
            pending = (intervals[:, 2] == 0).nonzero()[:, 0]
            tested = indices.new_tensor([first_bin + offset, end_bin, stride]).expand(len(pending), 3)
            intervals[pending] = tested * self._test_intervals(family, indices[pending], tested)[:, None]
        indices, intervals = indices[intervals[:, 2] > 0], intervals[intervals[:, 2] > 0]

        for edge in (1, 0):
            # An interval of `sufficient` bins is known to fool the model, and one of `insufficient` bins is not.
            sufficient = (intervals[:, 1] - intervals[:, 0] - 1) // intervals[:, 2] + 1
            insufficient = torch.zeros_like(sufficient)
            while len(pending := (sufficient - insufficient > 1).nonzero()[:, 0]):
                middle, tested = (sufficient[pending] + insufficient[pending]) // 2, intervals[pending]
                tested[:, edge] += (sufficient[pending] - middle) * tested[:, 2] * (1 if edge == 0 else -1)
                is_fooled = self._test_intervals(family, indices[pending], tested)
                intervals[pending[is_fooled]], sufficient[pending[is_fooled]] = tested[is_fooled], middle[is_fooled]
                insufficient[pending[~is_fooled]] = middle[~is_fooled]

        pairs = [
            (index, self._register_candidate(candidate))
            for index, (low, high, stride) in zip(indices.tolist(), intervals.tolist(), strict=True)
            for candidate in list_interval_candidates(family, low, high, stride)
        ]
        return bool(pairs) and self._try_candidates(*torch.tensor(pairs).unbind(1))

    def _test_intervals(self, family: Family, indices: Tensor, intervals: Tensor) -> Tensor:
        """Return whether ``family`` fools the model on each example's interval, without projection."""
        if not len(indices):
            return indices.bool()
        candidates = [Candidate(family, tuple(interval)) for interval in intervals.tolist()]
        reading = self.session.query_model(indices, self.perturbations.build_batch(indices, candidates, project=False))
        target = self.session.scenario.target
        return target.goal.is_achieved(reading, target.y[indices])


def list_interval_candidates(family: Family, low: int, high: int, stride: int) -> list[Candidate]:
    """Return the in-budget candidates for an interval that a group test found."""
    candidates = [Candidate(family, (low, high, stride), 1, fills_budget) for fills_budget in (False, True)]
    if family is Perturbations.notch_band:
        candidates.append(Candidate(Perturbations.clip_spectrum, (low, high, stride)))
    return candidates


def select_references(scenario: Scenario) -> Examples:
    """Return evenly spaced examples of each class, from the attacker's data and from the whole test set."""
    sources = [source for source in (scenario.knowledge.data, scenario.test_set) if source]
    x, parts = scenario.ball.x, []
    for source in sources:
        labels = source.y[source.y < scenario.target.goal.classes].unique()
        count = max(2, min(256, MAX_REFERENCE_ELEMENTS // x[0].numel() // len(sources) // max(1, len(labels))))
        for label in labels:
            indices = (source.y == label).nonzero()[:, 0]
            parts.append(source[indices[:: math.ceil(len(indices) / count)]])
    return Examples(torch.cat([part.x.to(x) for part in parts]), torch.cat([part.y.to(x.device) for part in parts]))
