"""Defensive distillation: Papernot et al., "Distillation as a defense to adversarial perturbations" (2016).

A teacher is trained with its logits divided by a temperature T, a new student learns the teacher's probabilities at
the same T, and the student is deployed at T = 1. Its softmax then saturates, which hides the gradient of the
cross-entropy and nothing else: the defence is included as a test of gradient masking.

Departure: both networks are written as T times a standard one. The objective is the same, but no steps are spent on
growing the weights a hundredfold, and ``model`` is already the teacher.
"""

from collections.abc import Callable

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.core.examples import Examples
from shaketable.defenses.adversarial_training import copy_reinitialized
from shaketable.defenses.context import Context
from shaketable.models.pipeline import Pipeline
from shaketable.models.training import Schedule, fit, tabulate_function


def distillation(
    model: nn.Module, context: Context, *, temperature: PositiveFloat = 100, steps: PositiveInt = 1000
) -> nn.Module:
    student, train, schedule = copy_reinitialized(model, context), context.train, Schedule(steps, weight_decay=0.3)
    get_soft_labels = tabulate_function(lambda x: model(x).softmax(1), train.x, schedule)
    network: nn.Module = student
    get_inputs: Callable[[Tensor], Tensor] = train.x.__getitem__
    if type(student) is Pipeline and _is_fixed(student.preprocessing):
        network, get_inputs = student.network, tabulate_function(student.preprocessing, train.x, schedule)

    def compute_loss(index_batch: Examples, progress: float) -> Tensor:
        return F.cross_entropy(network(get_inputs(index_batch.x)), get_soft_labels(index_batch.x))

    fit(network, Examples(torch.arange(len(train)).to(train.y), train.y), schedule, context.generator, compute_loss)
    return nn.Sequential(student, Gain(temperature))


def _is_fixed(module: nn.Module) -> bool:
    """Return whether training leaves ``module`` unchanged: it has no weights and no running statistics."""
    return not [*module.parameters()] and not any(hasattr(layer, "reset_parameters") for layer in module.modules())


class Gain(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self.factor
