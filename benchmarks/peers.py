"""The peers, each at its standard settings. They expect images in [0, 1], so windows are converted.

pip install tqdm && pip install --no-deps pyautoattack adv-lib
"""

import logging
import math
import sys
from unittest.mock import MagicMock, patch

from torch import nn

FULL_SCALE = 100.0  # no z-scored window comes near it, so their clipping never acts


class OnImages(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, image):
        return self.model(from_image(image))


def to_image(x):
    return (0.5 + x / FULL_SCALE).unflatten(2, (32, -1))


def from_image(image):
    return FULL_SCALE * (image.flatten(2) - 0.5)


def import_adv_lib():
    """It imports two packages that it needs only for showing images."""
    with patch.dict(sys.modules, torchvision=MagicMock(), visdom=MagicMock()):
        from adv_lib import attacks
    return attacks


def run_autoattack(model, x, y, norm, eps):
    from pyautoattack import AutoAttack

    logging.getLogger("auto-attack").disabled = True
    suite = AutoAttack(OnImages(model), norm=norm, eps=eps / FULL_SCALE, seed=0, device=x.device)
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(9, model(x[:1]).shape[1] - 1)
    return from_image(suite.run_standard_evaluation(to_image(x), y, batch_size=len(x) if x.is_cuda else 256)[0])


def run_apgd_t(model, x, y, norm, eps):
    order = {"Linf": math.inf, "L2": 2}[norm]
    return from_image(import_adv_lib().apgd_targeted(OnImages(model), to_image(x), y, eps=eps / FULL_SCALE, norm=order))


def run_ddn(model, x, y):
    return from_image(import_adv_lib().ddn(OnImages(model), to_image(x), y, init_norm=3 / FULL_SCALE, levels=None))


def run_fmn(model, x, y):
    return from_image(import_adv_lib().fmn(OnImages(model), to_image(x), y, norm=2, steps=100, α_init=10 / FULL_SCALE))
