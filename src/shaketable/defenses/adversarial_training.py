"""Adversarial training: Madry et al., "Towards deep learning models resistant to adversarial attacks" (2018).

Departures: it fine-tunes the trained model instead of training from scratch, and its attack is ``Adversary``, whose
budget and step count increase during training. The other retraining defences use its model copies and schedule.
"""

import sys
from copy import deepcopy

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from shaketable.core.examples import Examples
from shaketable.core.reading import Reading
from shaketable.defenses.context import Context
from shaketable.errors import NotApplicable
from shaketable.models.regression import compute_supervised_loss
from shaketable.models.state import use_eval_mode
from shaketable.models.training import Schedule, fit
from shaketable.threats.projected_gradient import maximize_loss

LEARNING_RATE = 1e-2


def adversarial_training(
    model: nn.Module,
    context: Context,
    *,
    steps: PositiveInt = 400,
    attack_steps: PositiveInt = 2,
    learning_rate: PositiveFloat = LEARNING_RATE,
    budget: PositiveFloat = 1,
) -> nn.Module:
    """``budget`` is the multiple of the threat's budget to train against."""
    hardened = copy_trainable(model, context)
    adversary = Adversary(hardened, context, attack_steps, budget)

    def compute_loss(batch: Examples, progress: float) -> Tensor:
        return compute_supervised_loss(hardened(adversary.perturb_batch(batch, progress)), batch)

    fit(hardened, context.train, make_fast_schedule(steps, learning_rate), context.generator, compute_loss)
    return hardened


def make_fast_schedule(steps: int, learning_rate: float = LEARNING_RATE) -> Schedule:
    """Return a schedule for a few hundred steps. Wide dense layers would diverge at its rate, and get a lower one."""
    return Schedule(steps, learning_rate=learning_rate, full_width=200)


def copy_trainable(model: nn.Module, context: Context) -> nn.Module:
    """Return a copy of ``model``, in which a trainable translation replaces each ONNX or TFLite graph."""
    copy = _copy_model(model, context)
    if "shaketable.models.onnx.model" in sys.modules:  # onnx is optional, and no graph exists without this module
        from shaketable.models.onnx.trainable import make_graphs_trainable

        make_graphs_trainable(copy)
    return copy


def _copy_model(model: nn.Module, context: Context) -> nn.Module:
    """Return a copy of ``model``. Raises ``NotApplicable`` without training data, or if ``model`` has a detector."""
    if not len(context.train):
        raise NotApplicable("There is no training data.")
    copy = deepcopy(model).eval()
    with torch.no_grad():
        if isinstance(copy(context.train.x[:2].clone()), Reading):
            raise NotApplicable(
                "The model has a detector, whose threshold was calibrated for the current weights. "
                "Retrain first, and add the detector afterwards."
            )
    return copy


def copy_reinitialized(model: nn.Module, context: Context) -> nn.Module:
    """Return a copy with the trainable layers reinitialised. Frozen layers and preprocessing are unchanged."""
    copy = _copy_model(model, context)
    for layer in copy.modules():
        if hasattr(layer, "reset_parameters") and all(weight.requires_grad for weight in layer.parameters()):
            layer.reset_parameters()  # type: ignore[operator]
    return copy


class Adversary:
    """PGD on the loss of a model in training, with a strength that increases with the training progress.

    The budget rises from zero over the first fifth of training, since a large one can collapse the model to a constant
    prediction. The step count rises from one to ``steps``, because a weak attack suffices for a weak model. The first
    step spans the whole budget and later ones only correct it, so that two steps match many short ones.
    """

    def __init__(self, model: nn.Module, context: Context, steps: int, budget: float = 1) -> None:
        self.model, self.threat, self.generator = model, context.threat, context.generator
        self.steps, self.budget = steps, budget

    def perturb_batch(self, batch: Examples, progress: float) -> Tensor:
        """Return the adversarial signals for ``batch``. ``progress`` is the fraction of training that is complete."""
        ball = self.threat.around(batch.x).scaled(self.budget * min(1, 5 * progress))
        step_sizes = (1.25 / (step + 1) for step in range(1 + int(progress * self.steps)))
        with use_eval_mode(self.model):
            delta = ball.start(self.generator) / 4
            return maximize_loss(lambda x: compute_supervised_loss(self.model(x), batch), ball, delta, step_sizes)
