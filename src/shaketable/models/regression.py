"""The last layer and the losses of a network that predicts one continuous value."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.core.examples import Examples


class RegressionHead(nn.Module):
    """Converts a network's standardised output to the target's unit, and marks the model as a regression model.

    ``tolerance`` is None for a surrogate, which is attacked with the tolerance of its target.
    """

    is_regression = True

    def __init__(self, values: Tensor, tolerance: float | None) -> None:
        super().__init__()
        self.mean, self.deviation = float(values.mean()), float(values.std(correction=0)) or 1.0
        self.tolerance = tolerance

    def forward(self, output: Tensor) -> Tensor:
        return output * self.deviation + self.mean


def compute_supervised_loss(output: Tensor, batch: Examples) -> Tensor:
    """Return the mean cross-entropy or, for continuous targets, the root mean squared error.

    The root makes the gradient's scale that of the output, which Adam ignores, and not its square.
    """
    if batch.values is None:
        return F.cross_entropy(output, batch.y)
    errors = output.reshape(len(batch)) - batch.values.to(output)
    norm: Tensor = torch.linalg.vector_norm(errors)
    return norm / math.sqrt(len(batch))
