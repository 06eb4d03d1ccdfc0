"""Projected gradient descent: Madry et al., "Towards deep learning models resistant to adversarial attacks" (2018).

Departure: it returns the best iterate per example instead of the last, and stops on an example once it succeeds,
or once its gradient is zero.
"""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from shaketable.attacks.scenario import Profile, Scenario
from shaketable.attacks.white_box.model_variants import accelerate_target
from shaketable.core.reading import Reading
from shaketable.core.target import Target
from shaketable.threats.projected_gradient import BestPerturbations, Iterate, run_projected_gradient


@Profile()
def pgd(
    scenario: Scenario,
    *,
    steps: PositiveInt = 40,
    step_size: PositiveFloat = 0.2,
    restarts: PositiveInt = 1,
    random_start: bool = True,
    targeted: bool | None = None,
) -> Tensor:
    """``step_size`` is a fraction of the budget. Every restart after the first has a random start."""
    best = BestPerturbations(scenario.ball)
    loss = CrossEntropy.from_target(scenario.target, scenario.ball.x, targeted)
    target = accelerate_target(scenario.target, scenario.ball.x) if steps > 1 else scenario.target

    def compute_gradient(iterate: Iterate) -> Tensor:
        active_loss = CrossEntropy(loss.classes[indices := iterate.indices], loss.targeted)
        reading, (gradient,) = target[indices].gradients(iterate.signal, active_loss)
        if iterate.step:
            best.update_best(indices, iterate.delta, target.goal.margin(reading, target.y[indices]))
        return gradient.nan_to_num(0)

    step_sizes = [step_size] * (steps + 1)  # the additional gradient call evaluates the last iterate
    for restart in range(restarts):
        ball = scenario.ball[best.robust_indices]
        delta = ball.start(scenario.generator) if random_start or restart else torch.zeros_like(ball.x)
        run_projected_gradient(ball, delta, step_sizes, compute_gradient, best, stops_at_zero=not scenario.is_random)
    return best.delta


@dataclass(frozen=True)
class CrossEntropy:
    """The cross-entropy with ``classes`` per example, negated if ``targeted``. It ignores any detector."""

    classes: Tensor
    targeted: bool

    @classmethod
    def from_target(cls, target: Target, x: Tensor, targeted: bool | None) -> "CrossEntropy":
        """A targeted loss uses the target class with the highest score. By default, only ``any`` is untargeted."""
        if targeted or (targeted is None and target.goal.name != "any"):
            return cls(target.goal.find_nearest_target(target.query_model(x), target.y), targeted=True)
        return cls(target.y, targeted=False)

    def __call__(self, reading: Reading, batch: slice) -> Tensor:
        loss = F.cross_entropy(reading.scores, self.classes[batch], reduction="none")
        return -loss if self.targeted else loss
