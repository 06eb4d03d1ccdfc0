"""The search for each example's mildest failing sensor fault, anywhere in the range up to the limit.

The range is cut into octaves of severity at powers of two in the fault's own unit, and searched from the mildest one
upwards. An octave's grid and refinement depend on neither the limit nor the other octaves, so raising the limit repeats
the search of every complete octave below it, and only adds to it.
"""

import math
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import pad

from shaketable.records.faults import FAULT_TERMS, STEPS_PER_OCTAVE, SWEEP_NAME
from shaketable.records.messages import Message
from shaketable.records.outcome import IntArray, Outcome
from shaketable.records.terms import GoalName
from shaketable.threats import Linf
from shaketable.threats.sensor_fault import ALL_CHANNELS, PHASE, SCALE, VARIANT, SensorFault

if TYPE_CHECKING:
    from shaketable.harness.runner.attack_runner import AttackRunner

MIN_OCTAVE_COUNT = 3
"""The number of octaves below the limit, or below the default limit if that is milder. The rest is one interval."""
PHASES_PER_STEP = 4
"""The number of grid points per severity for a fault with a nuisance parameter, shared among its variants."""
PHASES_AT_LIMIT = 32
DISCONTINUOUS_DENSITY, DISCONTINUOUS_PHASES_AT_LIMIT = 4, 2048
"""For a discontinuous fault: the factor on the grid points per octave, and the maximum phase count at the limit."""
DENSE_POINT_COUNT, DENSE_MARGIN_FRACTION = 8192, 0.4
"""A discontinuous fault gets this many more points in an octave where an example's lowest margin is below this fraction
of its median margin. Such a margin is the extreme of a sample, and a larger sample may well reach zero."""
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
REFINED_MINIMUM_COUNT, REFINEMENT_ROUNDS = 2, 5
BISECTION_ROUNDS = 10
RANDOM_DRAW_COUNT = 4
"""The number of calls of a random model that the search averages."""
MAX_CHUNK_ELEMENTS = 2**22
"""The number of samples in the examples that are searched together."""
NO_FAULT = 0.0, 0.0, 0.0, ALL_CHANNELS


class Interval(NamedTuple):
    """A range of severities, as fractions of the limit. The last interval may extend beyond 1."""

    lower: float
    upper: float


def sweep_fault(
    runner: "AttackRunner",
    fault: SensorFault,
    goal: GoalName,
    is_waveform: bool,
    signal_sink: Callable[[IntArray, NDArray[Any]], None] | None,
) -> Outcome:
    """Return the outcome in which an example is robust only if no fault up to the limit achieves ``goal``."""
    start_time, sweep, x = time.perf_counter(), FaultSweep(runner, fault, goal), runner.test.x
    robust_indices = runner.evaluator.get_robust_mask(sweep.target.goal).nonzero()[:, 0].cpu()
    with runner.monitor.tolerate_invalid_input():
        for indices in robust_indices.split(max(runner.batch_size, MAX_CHUNK_ELEMENTS // x[0].numel())):
            sweep.search_examples(indices)
    runner.monitor.check_state()
    outcome = evaluate_fault_parameters(runner, fault, goal, sweep.parameters, signal_sink)
    # A random model's failure was confirmed by the same test already, and a further sample must not undo it.
    successes = {name: mask | sweep.success_masks[name].numpy() for name, mask in outcome.is_attack_successful.items()}
    diagnostics = dict(outcome.diagnostics)
    if normalization := detect_normalization(fault.arrange_channels(x)):
        diagnostics["normalized-input"] = Message("fault-normalized-input", normalization=normalization)
    return replace(
        outcome,
        is_attack_successful=successes,
        queries=sweep.target.query_counter.query_counts.cpu().numpy(),
        diagnostics=diagnostics,
        notes=(*outcome.notes, *([] if is_waveform else [Message("fault-on-table")])),
        seconds=time.perf_counter() - start_time,
    )


def evaluate_fault_parameters(
    runner: "AttackRunner",
    fault: SensorFault,
    goal: GoalName,
    parameters: Tensor,
    signal_sink: Callable[[IntArray, NDArray[Any]], None] | None,
) -> Outcome:
    """Return the outcome of the signals that ``parameters`` describe, one row per test example."""
    x = runner.test.x

    def build_batches() -> Iterator[tuple[Tensor, Tensor]]:
        for indices in filter(len, (parameters[:, SCALE] > 0).nonzero()[:, 0].split(runner.batch_size)):
            yield indices.to(x.device), fault.build_signals(x[indices], parameters[indices])

    outcome = runner.evaluate_signals(build_batches(), Linf(1).around(x), SWEEP_NAME, goal, signal_sink)
    return replace(outcome, sizes=parameters[:, SCALE].numpy().copy(), fault_parameters=parameters.numpy())


def detect_normalization(x: Tensor) -> Message | None:
    """Return how every window of ``x``, shaped (examples, channels, samples), was normalised, or None."""
    for windows in (x[:256].flatten(0, 1).double(), x[:256].flatten(1).double()):
        deviation, (minimum, maximum) = windows.std(1), windows.aminmax(dim=1)
        if len(windows) < 2 or not deviation.all():
            continue
        # The tolerance allows for either estimator of the standard deviation.
        if ((deviation - 1).abs() < 1e-3 + 0.6 / windows.shape[1]).all() and windows.mean(1).abs().max() < 1e-4:
            return Message("fault-normalization-standard")
        if ((maximum.maximum(-minimum) - 1).abs() < 2e-7).all():
            return Message("fault-normalization-peak")
    return None


class FaultSweep:
    """The search for one goal. Parameters and indices are on the CPU."""

    def __init__(self, runner: "AttackRunner", fault: SensorFault, goal: GoalName) -> None:
        self.fault, self.x, self.evaluator = fault, runner.test.x, runner.evaluator
        target = runner.create_target(runner.get_goal(goal), "scores", None)
        self.target = target.with_draw_count(RANDOM_DRAW_COUNT if self.evaluator.is_random else 1)
        self.has_margins = not runner.model.has_only_labels
        self.parameters = torch.tensor(NO_FAULT, dtype=torch.float64).repeat(len(self.x), 1)
        """Per example, the mildest fault that was confirmed to achieve the goal, or else ``NO_FAULT``."""
        self.success_masks = {
            name: torch.zeros(len(self.x), dtype=torch.bool) for name in self.evaluator.clean.is_attack_successful
        }
        """Per goal, whether the signal of ``parameters`` achieved it."""
        self.grids = [(interval, self._build_grid(interval)) for interval in self._list_intervals()]

    def search_examples(self, indices: Tensor) -> None:
        for interval, grid in self.grids:
            if not len(indices):
                return
            points = grid.expand(len(indices), -1, -1)
            margins = self._compute_margins(indices, grid[None])
            if self.has_margins:
                refined_points, refined_margins = self._refine_minima(indices, interval, grid, margins)
                points, margins = torch.cat([points, refined_points], 1), torch.cat([margins, refined_margins], 1)
                if self.fault.model.is_discontinuous:
                    self._sample_densely(indices, interval, points, margins)
            # A random model may fail in some of its calls at a positive mean margin.
            is_pending = (margins < 0).any(1) | self.evaluator.is_random
            mildest = points[..., SCALE].masked_fill(margins >= 0, torch.inf).argmin(1)
            for columns in (mildest.where((margins < 0).any(1), margins.argmin(1)), margins.argmin(1)):
                candidates = points[torch.arange(len(indices)), columns]
                is_confirmed = self._confirm_failures(indices[is_pending], candidates[is_pending])
                is_pending[is_pending.clone()] = ~is_confirmed
                is_pending &= columns != margins.argmin(1)
            has_failed = self.parameters[indices, SCALE] > 0
            if has_failed.any():
                deepest = points[torch.arange(len(indices)), margins.argmin(1)]
                self._minimize_severity(indices[has_failed], deepest[has_failed])
            indices = indices[~has_failed]

    def _list_intervals(self) -> list[Interval]:
        assert self.fault.limit is not None
        exponent = -1 if FAULT_TERMS[self.fault.fault].is_inverse else 1
        severity = self.fault.limit**exponent
        default_severity = (self.fault.compute_default_limit(self.x) or self.fault.limit) ** exponent
        first = math.floor(math.log2(min(severity, max(default_severity, severity / 2**16)))) - MIN_OCTAVE_COUNT
        edges = [0.0, *(2.0**power / severity for power in range(first, math.ceil(math.log2(severity)) + 1))]
        return list(map(Interval, edges, edges[1:]))

    def _build_grid(self, interval: Interval) -> Tensor:
        """Return the parameters of a lattice over severity and phase, for every variant and choice of channels."""
        model = self.fault.model
        # Without margins there is nothing to refine, so the same number of model calls goes into the grid.
        count = STEPS_PER_OCTAVE * (1 if self.has_margins else 2)
        count *= PHASES_PER_STEP // model.variant_count if model.has_phase else 1
        count *= DISCONTINUOUS_DENSITY if model.is_discontinuous else 1
        steps = torch.arange(1, count + 1, dtype=torch.float64) / count
        lower, upper = interval
        scales = lower * (upper / lower) ** steps if lower else upper * steps
        phases = (torch.arange(count) + round(math.log2(upper * self._get_unit_scale())) * count) * GOLDEN_RATIO % 1
        points = torch.stack([scales, phases.double() * model.has_phase], 1)[scales < 1]
        if self.fault.fault == "dead":  # what remains of a dying signal matters in decibels, down to -80 dB
            scales = (1 - 10 ** (-torch.arange(12, 80, dtype=torch.float64) / 20)) / self._get_unit_scale()
            scales = scales[(lower < scales) & (scales < min(upper, 1))]
            points = torch.cat([points, torch.stack([scales, torch.zeros_like(scales)], 1)])
        if upper >= 1:
            phases = torch.linspace(0, 1, self._count_phases_at_limit(), dtype=torch.float64)
            points = torch.cat([points, torch.stack([torch.ones_like(phases), phases], 1)])
        choices = product(range(model.variant_count), self.fault.list_channel_choices(self.x))
        return torch.cat([torch.cat([points, points.new_tensor(row).expand(len(points), 2)], 1) for row in choices])

    def _get_unit_scale(self) -> float:
        """Return the limit as a severity in the fault's own unit."""
        assert self.fault.limit is not None
        return 1 / self.fault.limit if FAULT_TERMS[self.fault.fault].is_inverse else self.fault.limit

    def _count_phases_at_limit(self) -> int:
        """A discontinuous fault has about one distinct phase per sample. Gaps are at most 1/16 of their length
        apart, so that every sample is lost at several positions.
        """
        model, length = self.fault.model, self.fault.arrange_channels(self.x).shape[-1]
        counts = [
            PHASES_AT_LIMIT * model.has_phase,
            min(length, DISCONTINUOUS_PHASES_AT_LIMIT) * model.is_discontinuous,
        ]
        if self.fault.fault in ("dropout", "stuck"):
            counts.append(min(length, math.ceil(16 * length / (self._get_unit_scale() * (self.fault.rate or 1)))))
        return 1 + max(counts)

    def _compute_margins(self, indices: Tensor, points: Tensor) -> Tensor:
        """Return margins shaped (examples, points), negative exactly where the goal is achieved.

        ``points`` is shaped (examples, points, parameters), or has one row that all examples share.
        """
        margins = torch.empty(len(indices), points.shape[1], dtype=torch.float64)
        batch_size, goal = self.target.batch_size, self.target.goal
        for start in range(0, len(indices), batch_size):
            rows = slice(start, start + batch_size)
            batch_indices, batch_points = indices[rows], points[rows] if len(points) > 1 else points
            x, column_count = self.x[batch_indices], max(1, batch_size // len(batch_indices))
            for column in range(0, points.shape[1], column_count):
                columns = batch_points[:, column : column + column_count].transpose(0, 1)
                # In a single column, shared parameters stay one row, so that a filter is designed once.
                parameters = columns.expand(-1, len(x), -1).flatten(0, 1) if len(columns) > 1 else columns[0]
                target = self.target[batch_indices.repeat(len(columns))]
                reading = target.query_model(self.fault.build_signals(torch.cat([x] * len(columns)), parameters))
                margin = goal.margin(reading, target.y).double().nan_to_num(0, 1e300, -1e300).abs() + 1e-300
                signed = margin.where(~goal.is_achieved(reading, target.y), -margin)
                margins[rows, column : column + column_count] = signed.view(len(columns), -1).T.cpu()
        return margins

    def _refine_minima(
        self, indices: Tensor, interval: Interval, grid: Tensor, margins: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run a pattern search from each example's lowest local minima on the grid, and return where each one ends."""
        dimension_count, width = 1 + self.fault.model.has_phase, interval.upper - interval.lower
        # Points of another variant or channel are too far away to be neighbours. A missing neighbour has no margin.
        coordinates = (grid * grid.new_tensor([1 / width, 1, 10, 10])).numpy()
        _, neighbors = KDTree(coordinates).query(coordinates, 1 + 2 * dimension_count, distance_upper_bound=5)
        is_minimum = margins <= pad(margins, (0, 1), value=math.inf)[:, neighbors].amin(2)
        seed_margins, seeds = margins.masked_fill(~is_minimum, torch.inf).topk(
            min(REFINED_MINIMUM_COUNT, len(grid)), largest=False
        )
        points, refined_margins = grid[seeds], margins.gather(1, seeds)
        is_active = seed_margins.isfinite()
        rows = is_active.nonzero()[:, 0]
        best_points, best_margins = points[is_active], refined_margins[is_active]
        spacing = 1 / STEPS_PER_OCTAVE if dimension_count == 1 else 2 / STEPS_PER_OCTAVE
        moves = torch.diag(grid.new_tensor([width, 1, 0, 0]))[:dimension_count] * spacing
        moves = torch.cat([moves, -moves])
        for round_index in range(1, REFINEMENT_ROUNDS + 1):
            trials = best_points[:, None] + moves / 2**round_index
            trials[..., SCALE].clamp_(max(interval.lower, 1e-3 * interval.upper), min(interval.upper, 1))
            trials[..., PHASE].clamp_(0, 1)
            trial_margins, columns = self._compute_margins(indices[rows], trials).min(1)
            is_lower = trial_margins < best_margins
            best_points[is_lower] = trials[torch.arange(len(rows)), columns][is_lower]
            best_margins = best_margins.minimum(trial_margins)
        points[is_active], refined_margins[is_active] = best_points, best_margins
        return points, refined_margins

    def _sample_densely(self, indices: Tensor, interval: Interval, points: Tensor, margins: Tensor) -> None:
        """Where an example is near failure, replace its lowest point and margin by any lower on a dense lattice.

        The lattice has the variant and the channels of that lowest point.
        """
        lowest, columns = margins.min(1)
        steps = torch.arange(1, DENSE_POINT_COUNT + 1, dtype=torch.float64)
        scales = interval.lower + (min(interval.upper, 1) - interval.lower) * steps / DENSE_POINT_COUNT
        lattice = torch.stack([scales, steps * GOLDEN_RATIO % 1], 1)
        for row in ((lowest > 0) & (lowest < DENSE_MARGIN_FRACTION * margins.median(1).values)).nonzero()[:, 0]:
            trials = torch.cat([lattice, points[row, columns[row], VARIANT:].expand(len(lattice), -1)], 1)
            margin, index = self._compute_margins(indices[row, None], trials[None])[0].min(0)
            if margin < lowest[row]:
                points[row, columns[row]], margins[row, columns[row]] = trials[index], margin

    def _minimize_severity(self, indices: Tensor, deepest: Tensor) -> None:
        """Bisect confirmed failures, and again if the sign and phase of the ``deepest`` failure need less severity."""
        self._bisect_severity(indices)
        is_different = (deepest[:, PHASE:] != self.parameters[indices, PHASE:]).any(1)
        indices, deepest = indices[is_different], deepest[is_different]
        deepest[:, SCALE] = self.parameters[indices, SCALE] * (1 - 4 * 2.0**-BISECTION_ROUNDS)
        if (is_milder := self._confirm_failures(indices, deepest)).any():
            self._bisect_severity(indices[is_milder])

    def _bisect_severity(self, indices: Tensor) -> None:
        """Lower the severity of confirmed failures to just above one at which the same fault does no harm."""
        points = self.parameters[indices]
        initial = points[:, SCALE].clone()
        lower, upper = torch.zeros_like(initial), initial
        for _ in range(BISECTION_ROUNDS):
            points[:, SCALE] = middle = (lower + upper) / 2
            has_failed = self._confirm_failures(indices, points)
            lower, upper = lower.where(has_failed, middle), middle.where(has_failed, upper)
        # One step of clearance keeps the failure when another machine rounds differently.
        points[:, SCALE] = (2 * upper - lower).minimum(initial)
        self._confirm_failures(indices, points)

    def _confirm_failures(self, indices: Tensor, points: Tensor) -> Tensor:
        """Return which ``points`` the evaluator accepts as successes, and store those in ``parameters``."""
        flags = deepcopy(self.evaluator.clean)
        for rows in filter(len, torch.arange(len(indices)).split(self.target.batch_size)):
            signals = self.fault.build_signals(self.x[indices[rows]], points[rows])
            self.evaluator.evaluate_batch(flags, indices[rows].to(self.x.device), signals)
        has_failed = flags.is_attack_successful[self.target.goal.name].cpu()[indices]
        failed_indices = indices[has_failed]
        self.parameters[failed_indices] = points[has_failed]
        for name, mask in flags.is_attack_successful.items():
            self.success_masks[name][failed_indices] = mask.cpu()[failed_indices]
        return has_failed
