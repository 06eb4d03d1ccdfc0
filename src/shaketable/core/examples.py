"""Labelled examples, and a data set with its three splits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Self

import torch
from torch import Tensor

ExampleSelector = Tensor | slice
"""Indices, a boolean mask or a slice along the example axis."""


@dataclass(frozen=True, eq=False)
class Examples:
    """Windows or spectra shaped (examples, channels, samples or bins), or features shaped (examples, values)."""

    x: Tensor
    y: Tensor
    groups: Tensor | None = None
    """The index of each example's recording. The examples of one recording are in time order."""
    values: Tensor | None = None
    """For regression, the true value of each example, in float64. Every label is then 0."""

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, selector: ExampleSelector) -> "Examples":
        return self._map_tensors(lambda tensor: tensor[selector])

    @cached_property
    def checksum(self) -> str:
        digest = sha256()
        for tensor in (self.x, self.y, self.groups, *([] if self.values is None else [self.values])):
            digest.update(repr(tensor if tensor is None else (tensor.dtype, tuple(tensor.shape))).encode())
            for batch in () if tensor is None else tensor.split(256):
                digest.update(batch.detach().cpu().contiguous().numpy())
        return digest.hexdigest()

    def to(self, device: torch.device) -> "Examples":
        return self._map_tensors(lambda tensor: tensor.to(device))

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "Examples":
        optional = (None if tensor is None else function(tensor) for tensor in (self.groups, self.values))
        return Examples(function(self.x), function(self.y), *optional)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    """Test windows overlap neither each other nor the other splits. Any split but ``test`` may be empty."""

    train: Examples
    validation: Examples
    test: Examples
    classes: tuple[str, ...]
    healthy: tuple[int, ...]
    """Indices into ``classes``."""
    recordings: tuple[str, ...]
    """The name of each index in ``Examples.groups``."""
    rate: float | None
    """In hertz, or None if the examples are not waveforms."""
    description: str
    """One or two sentences for the report: what the data is, whose it is, and how it was split."""
    simulated: bool = False
    unit: str | None = None
    """The unit of the recorded signal, such as "g"."""
    drive: int | None = None
    """The channel that records the excitation, if any. A threat excludes it unless ``channels`` names it."""
    frequencies: tuple[float, ...] | None = None
    """For spectra, the frequency of each bin in hertz, or empty if the files state none. None for other data."""
    discontinuous_recordings: tuple[str, ...] = ()
    """The recordings whose test examples are not consecutive, because examples of another split lie between them."""
    target_name: str | None = None
    """For regression, what ``Examples.values`` measure."""
    training_mean: float | None = None
    """For regression, the mean true value of the training part, which a model's error is compared with."""

    @property
    def is_regression(self) -> bool:
        return self.test.values is not None

    @property
    def checksum(self) -> str:
        checksums = "".join(split.checksum for split in (self.train, self.validation, self.test))
        axis = "" if self.frequencies is None else repr(self.frequencies)
        return sha256((checksums + axis).encode()).hexdigest()

    def map_splits(self, function: Callable[[Examples], Examples]) -> Self:
        return replace(self, train=function(self.train), validation=function(self.validation), test=function(self.test))
