"""Distillation into the ``lipschitz`` model, which is certified by construction.

The student learns only the teacher's predicted class, and no gradient or score, so the teacher can be any model.
"""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from shaketable.core.examples import Dataset
from shaketable.defenses.context import Context
from shaketable.errors import NotApplicable
from shaketable.models.adapter import adapt_model
from shaketable.models.features import WindowNorm
from shaketable.models.lipschitz.training import train_lipschitz
from shaketable.models.reference import Normalize
from shaketable.threats import L2, SNR, Linf, Threat


def lipschitz_distillation(
    model: nn.Module,
    context: Context,
    *,
    labels: Literal["model", "data"] = "model",
    normalize: Normalize | None = None,
    budget: PositiveFloat = 1,
    pieces: PositiveInt = 16,
    steps: PositiveInt = 400,
) -> nn.Module:
    """Return a ``lipschitz`` model that replaces ``model``, including its preprocessing and any detector.

    Args:
        labels: Whether the student learns the model's predictions, or the training labels.
        normalize: By default "window" if ``model`` z-scores its windows, so that the student ignores gain too.
        budget: The multiple of the threat's budget that training aims to certify.
    """
    train = context.train
    if not len(train):
        raise NotApplicable("There is no training data.")
    if normalize is None:
        normalize = "window" if any(isinstance(layer, WindowNorm) for layer in model.modules()) else "training"
    metadata = {key: getattr(context, key) for key in ("classes", "healthy", "rate", "drive")}
    data = Dataset(train=train, validation=train[:0], test=train[:0], recordings=(), description="", **metadata)
    adapter = adapt_model(model, train.x[:8], len(context.classes))
    teacher = (lambda x: adapter(x).prediction) if labels == "model" else None
    threat = context.threat if budget == 1 else _scale_threat(context.threat, budget)
    return train_lipschitz(
        data, context.generator, threat=threat, teacher=teacher, normalize=normalize, pieces=pieces, steps=steps
    )


def _scale_threat(threat: Threat, factor: float) -> Threat:
    if isinstance(threat, SNR):
        return replace(threat, db=threat.db - 20 * math.log10(factor))
    assert isinstance(threat, L2 | Linf)
    return replace(threat, eps=np.multiply(threat.eps, factor).tolist())
