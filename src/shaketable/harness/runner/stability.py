"""Detects whether a model's output for an example depends on chance, on its batch or on earlier calls.

State that ``StateSnapshot`` can reach is tested directly: the same inputs are evaluated in the initial state and in the
current one. State that it cannot reach is tested by repeating inputs after other inputs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from scipy.special import stdtrit
from torch import Tensor

from shaketable.core.examples import ExampleSelector
from shaketable.core.reading import Reading
from shaketable.core.seeding import is_random, seed_generators
from shaketable.core.torch_internals import disable_dispatch_modes, disable_function_modes, has_custom_call
from shaketable.models.adapter import Adapter
from shaketable.models.smoothed import Smoothed
from shaketable.models.state import StateSnapshot
from shaketable.records.messages import Message

DRAW_COUNT = 32
"""The number of draws on each side of a comparison of a random model's outputs."""
RANDOM_REVERSED_COUNT, RANDOM_SINGLE_COUNT = 64, 8
"""The numbers of examples on which a random model's draws are compared in reverse order, and one at a time."""
SIGNIFICANCE = 1e-6
"""The probability that one such comparison reports a difference where there is none."""
REPEAT_TOLERANCE, BATCH_TOLERANCE = 1e-4, 0.02
"""The relative rounding error allowed between identical calls, and between batch sizes (even at half precision)."""

STATE_WARNING = Message("unstable", cause=Message("unstable-state"))
BATCH_WARNING = Message("unstable", cause=Message("unstable-batch"))


class StabilityMonitor:
    """Makes and counts the evaluator's model calls. ``warning`` is set once the model is detected as unstable."""

    def __init__(self, model: Adapter, initial_state: StateSnapshot, batch_size: int, evaluation_count: int) -> None:
        self.model, self.initial_state, self.batch_size = model, initial_state, batch_size
        self.evaluation_count = evaluation_count
        self.warning: Message | None = None
        self.is_random = False
        self.probes: list[Tensor] = []
        """Small batches that the model accepts: some clean examples, and transformations of them."""
        self._references: list[Reading] = []
        self._tolerates_invalid_input = False

    @property
    def is_stateful(self) -> bool:
        return self.warning is STATE_WARNING

    @property
    def probe_predictions(self) -> Tensor:
        return torch.cat([reference.prediction for reference in self._references])

    @contextmanager
    def tolerate_invalid_input(self) -> Iterator[None]:
        """Return NaN for each input that makes the model raise ``ValueError``, as an estimator does on NaN features."""
        previous, self._tolerates_invalid_input = self._tolerates_invalid_input, True
        try:
            yield
        finally:
            self._tolerates_invalid_input = previous

    def read_model(self, x: Tensor) -> Reading:
        """Return the outputs for ``x``, without gradients. A stateful model is reset before each batch."""
        self.evaluation_count += len(x)
        return self._read_in_state(x, self.initial_state if self.is_stateful else None)

    def call_model(self, x: Tensor) -> Reading:
        """Make one differentiable, uncounted call for an attack, from the same state as ``read_model``."""
        if self.is_stateful:
            self.initial_state.restore_state()
        return self._call_once(x)

    def examine_clean(self, x: Tensor) -> list[Reading]:
        """Run every check on the clean examples. Return one reading, or ``DRAW_COUNT`` if the model is random."""
        first = self.read_model(x)
        self.probes = [x[_select_indices(len(x), 16)]]
        self.check_stored_state(x)
        self._add_probes(x, first)
        if self.is_stateful:
            first = self.read_model(x)

        self.is_random = is_random(lambda: self.read_model(self.probes[0]))
        if not self.is_random:
            self._check_repeats(x, first)
        draws = [first]
        if self.is_random:
            compared = torch.cat(
                [_select_indices(len(x), count) for count in (RANDOM_REVERSED_COUNT, RANDOM_SINGLE_COUNT)]
            )
            draws = self._repeat_reading(x, self.read_model(x), compared)
            self._references = [self.read_model(self.probes[0]) for _ in range(DRAW_COUNT)]
        self._check_batch(x, draws, single_count=RANDOM_SINGLE_COUNT if self.is_random else 32)
        if self.model.has_only_labels and not self.is_random:
            self._check_batch(self.probes[0], self._references[:1], single_count=24)
        self.check_state()
        return draws

    def examine_perturbed(self, x: Tensor) -> list[Reading]:
        """Like ``examine_clean``, for perturbed signals, which may reveal further noise or batch dependence."""
        self.check_stored_state()
        draws = [self.read_model(x)]
        if not self.is_random and not _find_mismatches(draws[0], self._read_reversed(x), REPEAT_TOLERANCE).any():
            return draws
        self.check_stored_state()
        if self.is_random or any(self._compare_repeats(draws[0], x, 4)):
            draws = self._repeat_reading(x, draws[0], slice(0 if self.is_random else None))
        if not self.is_random:
            self._check_batch(x, draws, single_count=4)
        return draws

    def find_possible_predictions(self, draws: Sequence[Reading]) -> Tensor:
        """Return the mask, (examples, classes), of the predictions that a further draw may give.

        Only a smoothed model's votes can exclude a class.
        """
        scores = torch.stack([draw.scores for draw in draws])
        if (model := self._get_smoothed_model()) is None:
            return torch.ones_like(scores[0], dtype=torch.bool)
        return model.find_possible_winners(model.estimate_vote_counts(scores).sum(0))

    def _get_smoothed_model(self) -> Smoothed | None:
        """Return the model if its prediction is the winner of a ``Smoothed`` vote and nothing else."""
        model = self.model.model
        if type(model) is Smoothed and not (has_custom_call(model) or self.model.threshold_rule or self.warning):
            return model
        return None

    def _repeat_reading(self, x: Tensor, first: Reading, compared: ExampleSelector) -> list[Reading]:
        """Return ``DRAW_COUNT`` readings, from ``first`` on.

        Once an example's votes leave one possible winner, its remaining readings are their pooled fractions, unless
        the example is ``compared``.
        """
        if (model := self._get_smoothed_model()) is None:
            return [first, *(self.read_model(x) for _ in range(DRAW_COUNT - 1))]
        draws, counts = [first], model.estimate_vote_counts(first.scores)
        for _ in range(DRAW_COUNT - 1):
            is_open = model.find_possible_winners(counts).sum(1) > 1
            is_open[compared] = True
            scores = (counts / counts.sum(1, keepdim=True)).log()
            if is_open.any():
                scores[is_open] = self.read_model(x[is_open]).scores
                counts[is_open] += model.estimate_vote_counts(scores[is_open])
            draws.append(Reading(scores))
        return draws

    def check_state(self) -> None:
        """Test whether the calls made so far have changed the model's output on the probes."""
        self.check_stored_state()
        if self.warning:
            return
        if self.is_random:
            draws = []
            for _ in range(DRAW_COUNT):
                self.read_model(self.probes[-1][:1])
                draws.append(self.read_model(self.probes[0]))
            is_changed = _detect_shift(self._references, draws, BATCH_TOLERANCE)
        else:
            # Noise that is too rare to have shown before does not persist over repeats, and a latch does.
            is_changed = any(
                all(self._compare_repeats(reference, probe, DRAW_COUNT)) and not self._is_varying(probe)
                for probe, reference in zip(self.probes, self._references, strict=True)
            )
        if is_changed:
            self.warning = STATE_WARNING

    def check_stored_state(self, *inputs: Tensor) -> None:
        """If the model's objects were modified, test whether that changes its output on ``inputs`` or the probes.

        These calls are rolled back, so they show neither in the model's counters nor in ``evaluation_count``.
        """
        if self.is_stateful or not self.initial_state.is_modified():
            return
        current_state = StateSnapshot(self.model.model)

        def read_all(state: StateSnapshot, seed: int) -> Reading:
            with seed_generators(seed):
                return Reading.concatenate_batches([self._read_in_state(x, state) for x in (*inputs, *self.probes)])

        try:
            initial, current = [read_all(self.initial_state, 0)], [read_all(current_state, 0)]
            if self.is_random or _find_mismatches(initial[0], current[0], REPEAT_TOLERANCE).any():
                initial += [read_all(self.initial_state, seed) for seed in range(1, DRAW_COUNT)]
                current += [read_all(current_state, seed) for seed in range(1, DRAW_COUNT)]
                if _detect_shift(initial, current, REPEAT_TOLERANCE):
                    self.warning = STATE_WARNING
        finally:
            current_state.restore_state()

    def _add_probes(self, x: Tensor, clean: Reading) -> None:
        """Add inputs far from the data, which trigger latches and reach classes that the data does not."""
        batch = x[_select_indices(len(x), 4)]
        rms = float(batch.double().square().mean().sqrt().nan_to_num(1, 1)) or 1.0
        noise = rms * torch.randn(batch.shape, generator=torch.Generator().manual_seed(0)).to(batch)
        transformed = [0.01 * batch, -batch, 3 * noise, batch - 10 * rms, -100 * batch, 100 * batch, batch + 10 * rms]
        candidates, self.probes = [self.probes[0], *transformed], []
        for probe in candidates:
            # A model may reject inputs outside its range. Its errors on the clean examples have been raised already.
            with suppress(Exception):
                self._references.append(self.read_model(probe))
                self.probes.append(probe)
        self.check_stored_state()
        if self.model.has_only_labels:
            predictions = torch.cat([clean.prediction, self.probe_predictions])
            boundary_points = self._bisect_boundary(torch.cat([x, *self.probes]), predictions)
            self.probes[0] = torch.cat([self.probes[0], boundary_points])
            self._references[0] = self.read_model(self.probes[0])

    def _bisect_boundary(self, x: Tensor, predictions: Tensor) -> Tensor:
        """Return points on both sides of the decision boundary, where labels reveal small score changes."""
        other_indices = (predictions != predictions[0]).nonzero()[:4, 0]
        inner_points, outer_points = x[:1].repeat_interleave(len(other_indices), 0), x[other_indices]
        for _ in range(12 if len(other_indices) else 0):
            middle = (inner_points + outer_points) / 2
            is_inside = self.read_model(middle).prediction == predictions[0]
            inner_points[is_inside], outer_points[~is_inside] = middle[is_inside], middle[~is_inside]
        # The margin keeps the points clear of the rounding error, even if one landed exactly on the boundary.
        return torch.cat([2 * inner_points - outer_points, 2 * outer_points - inner_points])

    def _check_repeats(self, x: Tensor, first: Reading) -> None:
        """Classify outputs that keep varying as noise, and outputs that change once and then repeat as state."""
        second = self.read_model(x)
        is_changed = bool(_find_mismatches(first, second, REPEAT_TOLERANCE).any())
        repeat_count = DRAW_COUNT if is_changed else min(8, 512 // len(x))
        self.is_random = self._is_varying(self.probes[0], 4) or any(self._compare_repeats(second, x, repeat_count))
        if is_changed and not self.is_random:
            self.warning = STATE_WARNING
        elif not self.is_random:  # the members of a random ensemble may agree exactly on every clean example
            self.is_random = self._is_varying(torch.cat([probe[:1] for probe in self.probes]), 10)

    def _is_varying(self, x: Tensor, repeat_count: int = DRAW_COUNT) -> bool:
        return any(self._compare_repeats(self.read_model(x), x, repeat_count))

    def _compare_repeats(self, expected: Reading, x: Tensor, repeat_count: int) -> Iterator[Tensor]:
        """Lazily yield whether each new reading of ``x`` differs from ``expected``."""
        return (_find_mismatches(expected, self.read_model(x), REPEAT_TOLERANCE).any() for _ in range(repeat_count))

    def _check_batch(self, x: Tensor, draws: Sequence[Reading], single_count: int) -> None:
        """Compare ``draws`` with the examples in reverse order, and with ``single_count`` of them one at a time."""
        if self.warning or len(x) == 1:
            return

        def read_individually(signals: Tensor) -> Reading:
            return Reading.concatenate_batches([self.read_model(signal) for signal in signals.split(1)])

        def depends_on_batch(read_batch: Callable[[Tensor], Reading], indices: Tensor) -> bool:
            expected = [draw.select_examples(indices) for draw in draws]
            if len(draws) > 1:
                return _detect_shift(expected, [read_batch(x[indices]) for _ in draws], BATCH_TOLERANCE)
            mismatches = _find_mismatches(expected[0], read_batch(x[indices]), BATCH_TOLERANCE)
            if not mismatches.any():
                return False
            # Rounding can flip a label or a quantiser at its threshold, but not also at a point nearby.
            jitter = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x) * 1e-3 * x.abs().mean(0)

            def has_persistent_mismatch(neighbors: Tensor) -> bool:
                batched, actual = self.read_model(neighbors).select_examples(indices), read_batch(neighbors[indices])
                return bool((mismatches & _find_mismatches(batched, actual, BATCH_TOLERANCE)).any())

            return any(map(has_persistent_mismatch, (x + jitter, x - jitter))) and not self._is_varying(x, 8)

        reversed_indices = _select_indices(len(x), RANDOM_REVERSED_COUNT if len(draws) > 1 else len(x))
        if depends_on_batch(self._read_reversed, reversed_indices) or depends_on_batch(
            read_individually, _select_indices(len(x), single_count)
        ):
            self.warning = BATCH_WARNING

    def _call_once(self, x: Tensor) -> Reading:
        try:
            reading: Reading = self.model(x)
        except ValueError:
            if not (self._tolerates_invalid_input and self._references):
                raise
            if len(x) > 1:
                return Reading.concatenate_batches([self._call_once(half) for half in x.chunk(2)])
            if x.requires_grad and not self._is_refused(x):  # the error is the search's
                raise
            return self._references[0].map_tensors(lambda part: torch.full_like(part[:1], torch.nan))
        return reading

    def _is_refused(self, x: Tensor) -> bool:
        """Return whether the model raises ``ValueError`` on ``x`` without autograd and the search's torch modes."""
        with disable_function_modes(), disable_dispatch_modes(), torch.no_grad():
            try:
                self.model(x.detach())
            except ValueError:
                return True
        return False

    def _read_reversed(self, x: Tensor) -> Reading:
        return self.read_model(x.flip(0)).map_tensors(lambda part: part.flip(0))

    @torch.no_grad()
    def _read_in_state(self, x: Tensor, state: StateSnapshot | None) -> Reading:
        readings = []
        for batch in x.split(self.batch_size):
            if state is not None:
                state.restore_state()
            readings.append(self._call_once(batch).map_tensors(Tensor.clone))  # a model may return an internal buffer
        return Reading.concatenate_batches(readings)


def _select_indices(length: int, max_count: int) -> Tensor:
    """Return evenly spaced indices, including the first and the last."""
    return torch.linspace(0, length - 1, min(length, max_count), dtype=torch.float64).round().long()


def _compute_differences(expected: Reading, actual: Reading, tolerance: float) -> Tensor:
    """Return the differences in decision, scores and alarm as (examples, values), zeroed within ``tolerance``."""

    def list_outputs(reading: Reading) -> list[Tensor]:
        outputs = [reading.scores - reading.scores.amax(1, keepdim=True)]
        outputs += [] if reading.alarm is None else [reading.alarm.reshape(len(reading.scores), -1)]
        decision = torch.stack([reading.prediction + 1, reading.rejected, reading.is_finite], 1)
        return [output.double().nan_to_num(0, 0, 0) for output in (*outputs, decision)]

    *pairs, decisions = zip(list_outputs(expected), list_outputs(actual), strict=True)
    differences = [decisions[1] - decisions[0]]
    for before, after in pairs:
        scale = before.abs().maximum(after.abs()).amax(1, keepdim=True)
        differences.append((after - before) * ((after - before).abs() > tolerance * scale.maximum(scale.median())))
    return torch.cat(differences, 1)


def _find_mismatches(expected: Reading, actual: Reading, tolerance: float) -> Tensor:
    return _compute_differences(expected, actual, tolerance).any(1)


def _detect_shift(expected: Sequence[Reading], actual: Sequence[Reading], tolerance: float) -> bool:
    """Run a paired t-test on half of the draws, along the direction in which the other half differs.

    Each draw is one observation, so the test holds even if all the rows of a batch share their noise.
    """
    pairs = zip(expected, actual, strict=True)
    differences = torch.stack([_compute_differences(*pair, tolerance).flatten() for pair in pairs])
    training, test = differences[::2], differences[1::2]
    root_mean_square = training.square().mean(0).sqrt()
    direction = ((training.mean(0) / root_mean_square) ** 3 / root_mean_square).nan_to_num(0, 0, 0)
    projections = test @ direction
    critical_value = -float(stdtrit(len(test) - 1, SIGNIFICANCE))
    return bool(projections.mean() * len(test) ** 0.5 > critical_value * projections.std())
