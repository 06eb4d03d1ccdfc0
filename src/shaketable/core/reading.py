"""A model's output for a batch of examples."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shaketable.core.examples import ExampleSelector


class Reading(NamedTuple):
    """Class scores, and a detector's alarm if there is one. A model with a detector returns this type."""

    scores: Tensor
    """Shaped (examples, classes). The argmax is the prediction."""
    alarm: Tensor | None = None
    """Shaped (examples,), or (examples, classes) if it depends on the prediction. A positive value is a rejection."""

    @property
    def prediction(self) -> Tensor:
        return self.scores.argmax(1)

    @property
    def rejected(self) -> Tensor:
        if self.alarm is None:
            return self.scores.new_zeros(len(self.scores), dtype=torch.bool)
        return self.get_class_alarm(self.prediction) > 0

    @property
    def is_finite(self) -> Tensor:
        """Whether the top score is finite and the alarm is not NaN. Other scores may be log(0)."""
        finite = self.scores.amax(1).isfinite()
        return finite if self.alarm is None else finite & ~self.get_class_alarm(self.prediction).isnan()

    def get_class_alarm(self, class_indices: Tensor) -> Tensor:
        """Return each example's alarm value if it is predicted as ``class_indices``, shaped (examples,)."""
        assert self.alarm is not None
        return self.alarm.reshape(len(class_indices), -1).expand_as(self.scores).gather(1, class_indices[:, None])[:, 0]

    def is_close(self, other: "Reading") -> bool:
        """Return whether two readings are equal up to rounding error."""
        pairs = zip(self, other, strict=True)
        return all(
            actual is None or expected is None or are_outputs_close(actual, expected) for actual, expected in pairs
        )

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Reading":
        return Reading(function(self.scores), None if self.alarm is None else function(self.alarm))

    def select_examples(self, selector: ExampleSelector) -> "Reading":
        return self.map_tensors(lambda tensor: tensor[selector])

    @staticmethod
    def concatenate_batches(batches: Sequence["Reading"]) -> "Reading":
        if len(batches) == 1:
            return batches[0]
        alarms = [batch.alarm for batch in batches if batch.alarm is not None]
        return Reading(torch.cat([batch.scores for batch in batches]), torch.cat(alarms) if alarms else None)


def are_outputs_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 * float(expected.double().nan_to_num(0, 0, 0).abs().max())
    return actual.shape == expected.shape and actual.allclose(expected, 1e-3, tolerance, equal_nan=True)


ModelFunction = Callable[[Tensor], Reading]
"""A model with its preprocessing and its detector, which returns logits."""
