"""A model as fixed preprocessing followed by a network, so that a threat can act on the input of either part."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PlainValidator
from torch import Tensor, nn

from shaketable.core.examples import Dataset, Examples
from shaketable.errors import InputError, NotApplicable, import_reference
from shaketable.models.array_models import ArrayFeatureFunction, FeatureFunction
from shaketable.models.features import FRF, Spectrogram, Welch, WindowNorm
from shaketable.models.lipschitz.layers import MagnitudeSpectrum
from shaketable.models.state import use_eval_mode
from shaketable.models.training import apply_in_batches


class Pipeline(nn.Module):
    """Fixed preprocessing that normalises or extracts features, and the network that classifies its output."""

    def __init__(self, preprocessing: nn.Module, network: nn.Module, classes: tuple[str, ...] | None = None) -> None:
        super().__init__()
        self.preprocessing, self.network = preprocessing, network
        self.classes = classes
        """The name of each output. None if the outputs are the data's classes in the data's order."""

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.network(self.preprocessing(x))
        return scores


class Features(BaseModel):
    """The ``features`` option of a model in an audit file."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["frf", "welch", "spectrogram", "spectrum"]
    segment: Annotated[int, Field(ge=4)] = 256
    log: bool = True
    reference: NonNegativeInt | None = None
    """The channel that an FRF divides by: by default the drive, or else the first."""

    @classmethod
    def get_default(cls, data: Dataset) -> "Features | None":
        """Return FRFs if the excitation is recorded, Welch spectra for other waveforms, and None for features."""
        if data.rate is None:
            return None
        if data.drive is None:
            return cls(kind="welch", segment=min(256, data.test.x.shape[-1]))
        return cls(kind="frf", segment=data.test.x.shape[-1] // 5)


def _validate_features(value: Any) -> Features | str | None:
    if isinstance(value, str) and ":" not in value:
        raise ValueError(f'expected "module:function", or a table such as {{ kind = "welch" }}, not {value!r}.')
    return value if value is None or isinstance(value, str) else Features.model_validate(value)


FeatureOption = Annotated[Features | str | None, PlainValidator(_validate_features)]
"""Built-in features, or a ``module:function`` reference to the user's feature code."""


def build_preprocessing(normalize: Literal["none", "window"], features: FeatureOption, data: Dataset) -> nn.Module:
    """Return a module that normalises, and then extracts features."""
    layers = [WindowNorm()] * (normalize == "window")
    if isinstance(features, str):
        return nn.Sequential(*layers, convert_feature_code(features, nn.Sequential(*layers)(data.test.x[:2])))
    return nn.Sequential(*layers, *([] if features is None else [_build_feature_layer(features, data)]))


def convert_feature_code(features: str | Callable[[Any], Any], sample: Tensor) -> nn.Module:
    """Return a function, a module, a fitted transformer or a reference to one as a module that runs on ``sample``."""
    code = import_reference(features) if isinstance(features, str) else features
    code = code if callable(code) else getattr(code, "transform", code)
    if not callable(code) or isinstance(code, type):
        raise InputError(f"features must be a function, a torch module or a fitted transformer, not {code!r}.")
    module = code if isinstance(code, nn.Module) else FeatureFunction(code, sample.dtype)
    try:
        with use_eval_mode(module), torch.no_grad():
            output = module(sample)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"features fails on a batch shaped {tuple(sample.shape)}: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != len(sample):
        raise InputError(
            f"features must map a batch shaped {tuple(sample.shape)} to one shaped ({len(sample)}, features, ...), and "
            f"returns {tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__}."
        )
    return module


def get_feature_names(preprocessing: nn.Module) -> list[str] | None:
    """Return the column names of feature code that returns a DataFrame."""
    return next((layer.columns for layer in preprocessing.modules() if isinstance(layer, ArrayFeatureFunction)), None)


def preprocess_dataset(preprocessing: nn.Module, data: Dataset) -> Dataset:
    """Return ``data`` after ``preprocessing``. If the shape of an example changes, it is no longer a waveform.

    A spectrum retains its frequency axis if the preprocessing only drops a channel dimension of size 1.
    """

    def preprocess_split(split: Examples) -> Examples:
        x = split.x if len(split) else data.test.x[:1]  # an empty split still needs the output's shape
        return replace(split, x=apply_in_batches(preprocessing, x)[: len(split)])

    features = data.map_splits(preprocess_split)
    if features.test.x.shape == data.test.x.shape:
        return features
    has_same_bins = features.test.x.shape == data.test.x.squeeze(1).shape
    return replace(features, rate=None, drive=None, frequencies=data.frequencies if has_same_bins else None)


def _build_feature_layer(features: Features, data: Dataset) -> nn.Module:
    if data.rate is None:
        raise NotApplicable(f"{features.kind} features are made from waveforms, and this data holds features already.")
    _, channel_count, sample_count = data.test.x.shape
    if features.segment > sample_count:
        raise NotApplicable(f"segment={features.segment} is longer than these windows of {sample_count} samples.")
    if features.kind == "spectrum":
        return MagnitudeSpectrum(sample_count // features.segment)
    if features.kind == "spectrogram":
        return Spectrogram(features.segment, log=features.log)
    if features.kind == "welch":
        return Welch(features.segment, data.rate, features.log)
    reference = (data.drive or 0) if features.reference is None else features.reference
    if channel_count < 2 or reference >= channel_count:
        raise NotApplicable(
            f"An FRF needs the reference channel {reference} and a response; this data has {channel_count} channel(s)."
        )
    return FRF(reference, features.segment, features.log)
