"""The model under attack, restricted to the attacker's level of access and query budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from shaketable.core.examples import ExampleSelector
from shaketable.core.goal import Goal
from shaketable.core.reading import ModelFunction, Reading
from shaketable.errors import NotApplicable
from shaketable.records.terms import Access

Loss = Callable[[Reading, slice], Tensor | list[Tensor]]
"""Maps a batch's reading and its slice of the examples to losses shaped (examples,) or (examples, columns).

If it returns a list of columns, each column's backward pass covers only the part of the model that it depends on.
"""


class AccessDenied(RuntimeError):
    """An attack exceeded its declared access or its query budget."""


@dataclass(frozen=True, eq=False)
class QueryCounter:
    """Counts the model evaluations for each example, and enforces ``budget`` unless it is None."""

    query_counts: Tensor
    budget: int | None

    def count_queries(self, indices: Tensor) -> None:
        self.query_counts.index_add_(0, indices, torch.ones_like(indices))
        if self.budget is not None and len(indices) and self.query_counts[indices].max() > self.budget:
            raise AccessDenied(f"the attack exceeded its budget of {self.budget} queries an example")

    def distribute_queries(self, query_count: int) -> Tensor:
        """Return round-robin example indices for queries that serve all examples."""
        counts = self.query_counts
        return (torch.arange(query_count, device=counts.device) + counts.sum()) % len(counts)


@dataclass(frozen=True, eq=False)
class Target:
    """A model, a goal, and the labels ``y`` of some examples. Each ``x`` passed in has one row for each label."""

    _model: ModelFunction
    _source: ModelFunction
    """The model without any wrapper."""
    goal: Goal
    y: Tensor
    access: Access
    batch_size: int
    query_counter: QueryCounter
    example_indices: Tensor | None
    """The example that each row's queries count towards. None for the attacker's data, which counts towards all."""
    draw_count: int = 1
    """The number of queries that are averaged into one reading, for a random model."""
    values: Tensor | None = None
    """For a regression model, the true values. Every reading is compared with them, by ``Goal.compare_values``."""

    @classmethod
    def from_model(
        cls,
        model: ModelFunction,
        goal: Goal,
        y: Tensor,
        access: Access,
        batch_size: int,
        queries: int | None,
        values: Tensor | None = None,
    ) -> "Target":
        counter = QueryCounter(torch.zeros_like(y), queries)
        indices = torch.arange(len(y), device=y.device)
        return cls(model, model, goal, y, access, batch_size, counter, indices, values=values)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, selector: ExampleSelector) -> "Target":
        if isinstance(selector, slice) and selector.indices(len(self)) == (0, len(self), 1):
            return self
        indices = None if self.example_indices is None else self.example_indices[selector]
        values = None if self.values is None else self.values[selector]
        return replace(self, y=self.y[selector], example_indices=indices, values=values)

    def with_attacker_data(self, y: Tensor, values: Tensor | None = None) -> "Target":
        """Return a target for the attacker's examples, which have the labels ``y`` and any true ``values``."""
        if values is None and self.values is not None:
            raise NotApplicable("This attack queries signals that have no true value, so it needs a classifier.")
        return replace(self, y=y, example_indices=None, values=values)

    def with_surrogate(self, surrogate: ModelFunction) -> "Target":
        """Return a white-box target on the attacker's ``surrogate``, with no query budget."""
        return Target.from_model(surrogate, self.goal, self.y, "gradients", self.batch_size, None, self.values)

    @property
    def allowance(self) -> int | None:
        """The number of readings that remain for all of these examples, or None if there is no limit."""
        counts, budget = self.query_counter.query_counts, self.query_counter.budget
        if budget is None:
            return None
        counts = counts if self.example_indices is None else counts[self.example_indices]
        return (budget - int(counts.max())) // self.draw_count

    def query_model(self, x: Tensor) -> Reading:
        """Return the reading at ``x``. It is differentiable if ``x`` requires gradients and ``access`` allows them."""
        return Reading.concatenate_batches([self[batch]._query_batch(x[batch]) for batch in self._slice_batches()])

    def margin(self, x: Tensor) -> Tensor:
        return self.goal.margin(self.query_model(x), self.y)

    def gradients(self, x: Tensor, loss: Loss) -> tuple[Reading, list[Tensor]]:
        """Return the reading at ``x``, and each loss column's gradient, shaped like ``x`` and zero if there is none."""
        self._require_gradients()
        readings, batches = [], []
        for batch in self._slice_batches():
            with torch.enable_grad():
                signal = x[batch].detach().requires_grad_()
                reading = self[batch]._query_batch(signal)
                losses = loss(reading, batch)
                columns = losses if isinstance(losses, list) else losses.reshape(len(signal), -1).unbind(1)
                totals = [column.sum() for column in columns]
            batches.append([_compute_gradient(total, signal, is_last=total is totals[-1]) for total in totals])
            readings.append(reading.map_tensors(Tensor.detach))
        gradients = batches[0] if len(batches) == 1 else [torch.cat(column) for column in zip(*batches, strict=True)]
        return Reading.concatenate_batches(readings), gradients

    def wrap_model(self, *wrappers: Callable[[ModelFunction], ModelFunction]) -> "Target":
        """Return this target with ``wrappers`` applied to its model, innermost first. It needs white-box access."""
        self._require_gradients()
        return replace(self, _model=reduce(lambda model, wrap: wrap(model), wrappers, self._model))

    def optimize_model(self, optimize: Callable[[ModelFunction, object], ModelFunction]) -> "Target":
        """Return this target with the equivalent that ``optimize`` makes of its model and of the unwrapped model."""
        if self.access == "none":
            raise AccessDenied("an attack with no access requested the model")
        return replace(self, _model=optimize(self._model, self._source))

    def with_draw_count(self, draw_count: int) -> "Target":
        return replace(self, draw_count=draw_count)

    def without_detector(self) -> "Target":
        return replace(self, _model=lambda x: Reading(self._model(x).scores))

    def _require_gradients(self) -> None:
        if self.access != "gradients":
            raise AccessDenied(f"an attack with access={self.access!r} requested gradients")

    def _slice_batches(self) -> Iterator[slice]:
        return (slice(start, start + self.batch_size) for start in range(0, len(self), self.batch_size))

    def _query_batch(self, x: Tensor) -> Reading:
        if self.access == "none":
            raise AccessDenied("an attack with no access queried the model")
        draws = [self._query_once(x) for _ in range(self.draw_count)]
        if len(draws) == 1:
            return draws[0]
        return Reading.concatenate_batches(draws).map_tensors(lambda part: part.unflatten(0, (len(draws), -1)).mean(0))

    def _query_once(self, x: Tensor) -> Reading:
        counter, indices = self.query_counter, self.example_indices
        counter.count_queries(counter.distribute_queries(len(x)) if indices is None else indices)
        with torch.set_grad_enabled(self.access == "gradients" and x.requires_grad):
            reading = self._model(x if self.access == "gradients" else x.detach())
            reading = self.goal.compare_values(reading, self.values)
        return _reduce_to_labels(reading) if self.access == "labels" else reading


def _compute_gradient(loss: Tensor, signal: Tensor, is_last: bool) -> Tensor:
    if not loss.requires_grad:
        return torch.zeros_like(signal)
    return torch.autograd.grad(loss, signal, retain_graph=not is_last, materialize_grads=True)[0]


def _reduce_to_labels(reading: Reading) -> Reading:
    scores = one_hot(reading.prediction, reading.scores.shape[1]).to(reading.scores)
    alarm = None if reading.alarm is None else reading.rejected.to(scores) * 2 - 1
    return Reading(scores.where(reading.is_finite[:, None], torch.nan), alarm)
