"""A defence that rounds small changes away. It only looks as if it works."""

from torch import nn


class Coarse(nn.Module):
    def forward(self, x):
        step = x.std(-1, keepdim=True).detach() / 16
        return (x / step).round() * step


def coarse(model, context):
    return nn.Sequential(Coarse(), model)
