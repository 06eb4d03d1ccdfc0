"""The interface of a defence."""

from collections.abc import Callable

import torch
from torch import nn

from shaketable.core.examples import Dataset
from shaketable.threats import Threat


class Context:
    """The inputs of a defence other than the model. The test data is excluded."""

    drive: int | None = None
    """The channel that records the excitation, if any."""

    def __init__(self, data: Dataset, threat: Threat, generator: torch.Generator) -> None:
        self.train, self.validation = data.train, data.validation
        self.classes, self.healthy = data.classes, data.healthy
        self.drive = data.drive
        self.rate = data.rate
        """The sample rate in hertz, or None if the examples are features."""
        self.generator = generator
        self.threat_was_read = False
        self._threat = threat

    @property
    def threat(self) -> Threat:
        """A defence that reads this is built once per threat. Any other is built once for all threats."""
        self.threat_was_read = True
        return self._threat


Defense = Callable[[nn.Module, Context], nn.Module]
