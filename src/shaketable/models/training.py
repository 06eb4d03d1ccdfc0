"""The training loop of the reference models, the defences and the learned attacks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from shaketable.core.examples import Examples
from shaketable.errors import NotApplicable
from shaketable.limits import compute_chunk_size
from shaketable.models.regression import compute_supervised_loss

Objective = Callable[[Examples, float], Tensor]
"""Maps a batch and the training progress, from 0 to 1, to a scalar loss."""

ADAM_OPTIONS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
    "fused": True,
}


@dataclass(frozen=True)
class Schedule:
    """Training is measured in steps, so that its cost does not grow with the data."""

    steps: int = 1000
    batch: int = 64
    learning_rate: float = 3e-3
    weight_decay: float = 0.01
    full_width: float = math.inf
    """A layer with a larger fan-in gets a lower learning rate, since each output sums the updates of all inputs."""

    def get_learning_rate(self, weight: Tensor) -> float:
        return self.learning_rate * math.sqrt(min(1, self.full_width / math.prod(weight.shape[1:])))


class AdamW:
    """``torch.optim.AdamW`` through its function: the class imports ``torch._dynamo``, which takes two seconds."""

    def __init__(self, weights: Sequence[Tensor], schedule: Schedule) -> None:
        self._weight_decay = schedule.weight_decay
        self._states: dict[float, list[tuple[Tensor, ...]]] = {}
        """By peak learning rate: each weight, its two moments and its step count."""
        for weight in weights:
            step_count = weight.new_zeros((), dtype=torch.float32)
            state = weight, torch.zeros_like(weight), torch.zeros_like(weight), step_count
            self._states.setdefault(schedule.get_learning_rate(weight), []).append(state)

    @torch.no_grad()
    def update_weights(self, rate_fraction: float) -> None:
        """Take one step at ``rate_fraction`` of the peak learning rates, and clear the gradients."""
        for peak_rate, states in self._states.items():
            weights, means, squares, step_counts = (
                [state[index] for state in states if state[0].grad is not None] for index in range(4)
            )
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            adamw(
                *(weights, gradients, means, squares, [], step_counts),
                lr=peak_rate * rate_fraction,
                weight_decay=self._weight_decay,
                **ADAM_OPTIONS,
            )
            for weight in weights:
                weight.grad = None


def fit(
    model: nn.Module,
    examples: Examples,
    schedule: Schedule,
    generator: torch.Generator,
    objective: Objective | None = None,
) -> None:
    """Train ``model`` in place with AdamW, and leave it in eval mode. The default ``objective`` is cross-entropy,
    or the RMSE for continuous targets.

    Every class is drawn equally often, since healthy and damaged recordings are seldom balanced. The learning
    rate rises linearly over the first tenth of the steps, then decays linearly to zero.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise NotApplicable("The model has no weights that can be trained.")
    if not len(examples):
        raise NotApplicable("There is no training data.")
    draw_indices = make_balanced_sampler(examples, generator)
    optimizer = AdamW(weights, schedule)
    model.train()
    with torch.enable_grad():
        for step in range(schedule.steps):
            progress = (step + 0.5) / schedule.steps
            batch = examples[draw_indices(schedule.batch)]
            loss = objective(batch, progress) if objective else compute_supervised_loss(model(batch.x), batch)
            loss.backward(inputs=weights)
            optimizer.update_weights(min(progress / 0.1, (1 - progress) / 0.9))
    model.eval()


def make_balanced_sampler(examples: Examples, generator: torch.Generator) -> Callable[[int], Tensor]:
    """Return a function that draws ``count`` example indices with replacement, every class with equal probability."""
    y = examples.y.cpu()
    order, counts = y.argsort(stable=True), y.unique(return_counts=True)[1]

    def draw_indices(count: int) -> Tensor:
        classes = torch.randint(len(counts), (count,), generator=generator)
        offsets = torch.randint(2**62, (count,), generator=generator) % counts[classes]
        return order[(counts.cumsum(0) - counts)[classes] + offsets]

    return draw_indices


@torch.no_grad()
def apply_in_batches(function: Callable[[Tensor], Tensor], x: Tensor, batch_size: int | None = None) -> Tensor:
    """Return ``function(x)``, computed in batches and without gradients."""
    batches = x.split(batch_size or min(256, compute_chunk_size(x.shape, 2**22)))
    return torch.cat([function(batch) for batch in batches])


def tabulate_function(
    function: Callable[[Tensor], Tensor], x: Tensor, schedule: Schedule
) -> Callable[[Tensor], Tensor]:
    """Return the map from ``indices`` to ``function(x[indices])``, without gradients, for training on ``schedule``.

    The outputs for all of ``x`` are computed in advance, unless ``schedule`` draws fewer examples than ``x`` has.
    """
    if schedule.steps * schedule.batch < len(x):
        return lambda indices: apply_in_batches(function, x[indices])
    return apply_in_batches(lambda batch: function(batch.clone()), x).__getitem__  # some models work in place
