"""The reference models. Each takes a data set, and returns a trained pipeline.

On continuous targets each predicts one value, and ``tolerance`` is the largest error that counts as correct.
"""

import math
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from shaketable.core.examples import Dataset
from shaketable.errors import NotApplicable
from shaketable.models.acceleration.kernels import ChannelsLast
from shaketable.models.features import Standardize, WindowNorm
from shaketable.models.outputs import Tolerance
from shaketable.models.pipeline import Features, Pipeline, build_preprocessing
from shaketable.models.regression import RegressionHead
from shaketable.models.training import Schedule, apply_in_batches, fit

Normalize = Literal["window", "training"]
"""Z-score each window by itself, or each channel by its statistics over the training data."""


def frf_mlp(
    data: Dataset,
    generator: torch.Generator,
    *,
    hidden: PositiveInt = 16,
    segment: Annotated[int, Field(ge=4)] = 819,
    log: bool = True,
    steps: PositiveInt = 1500,
    tolerance: Tolerance | None = None,
) -> Pipeline:
    """The classifier of Champneys et al. (2021): standardised FRFs into tanh units; 1640-16-17 on the frame.

    It starts from torch's default weights, since the paper's U(−1, 1) saturates every unit on 1,640 inputs.
    ``segment`` and ``log`` apply to waveforms. Spectra are standardised as they are.
    """
    if data.frequencies is None:
        channel_count, _ = _get_waveform_shape(data, "frf-mlp", min_length=segment)
        frf = build_preprocessing("none", Features(kind="frf", segment=segment, log=log), data).to(data.train.x)
        input_size = (channel_count - 1) * (segment // 2 + 1)
    else:
        frf, input_size = nn.Flatten(), math.prod(_get_waveform_shape(data, "frf-mlp", min_length=1))
    preprocessing = nn.Sequential(frf, Standardize.from_data(apply_in_batches(frf, data.train.x)))
    network = nn.Sequential(nn.Linear(input_size, hidden), nn.Tanh(), nn.Linear(hidden, _count_outputs(data)))
    return _train_pipeline(preprocessing, network, data, Schedule(steps, weight_decay=1.0), generator, tolerance)


def mlp(
    data: Dataset,
    generator: torch.Generator,
    *,
    normalize: Normalize = "window",
    steps: PositiveInt = 2000,
    tolerance: Tolerance | None = None,
) -> Pipeline:
    """Two dense layers of 256 and 128 units, on raw windows, spectra or features."""
    hidden_layers = *_make_dense_block(math.prod(data.test.x.shape[1:]), 256), *_make_dense_block(256, 128)
    network = nn.Sequential(nn.Flatten(), *hidden_layers, nn.Linear(128, _count_outputs(data)))
    schedule = Schedule(steps, weight_decay=0.3)
    return _train_pipeline(_build_normalizer(data, normalize), network, data, schedule, generator, tolerance)


def cnn(
    data: Dataset,
    generator: torch.Generator,
    *,
    normalize: Normalize = "window",
    steps: PositiveInt = 600,
    tolerance: Tolerance | None = None,
) -> Pipeline:
    """Four narrow convolutions, averaged over time."""
    channel_count, _ = _get_waveform_shape(data, "cnn", min_length=128)
    network = Convolutional(
        *_make_conv_block(channel_count, 16, kernel=16, stride=4, padding=6),
        *_make_conv_block(16, 16, kernel=7, padding=3),
        *_make_conv_block(16, 32, kernel=5, padding=2),
        *_make_conv_block(32, 32, kernel=3, padding=1),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        *_make_dense_block(32, 64),
        nn.Linear(64, _count_outputs(data)),
    )
    return _train_pipeline(_build_normalizer(data, normalize), network, data, Schedule(steps), generator, tolerance)


def wdcnn(
    data: Dataset,
    generator: torch.Generator,
    *,
    normalize: Normalize = "window",
    steps: PositiveInt = 600,
    tolerance: Tolerance | None = None,
) -> Pipeline:
    """The network of Zhang et al. (2017), with a wide first kernel. The dense layer's size depends on the window."""
    channel_count, sample_count = _get_waveform_shape(data, "wdcnn", min_length=1024)
    network = Convolutional(
        *_make_conv_block(channel_count, 16, kernel=64, stride=16, padding=24),
        *_make_conv_block(16, 32, kernel=3, padding=1),
        *_make_conv_block(32, 64, kernel=3, padding=1),
        *_make_conv_block(64, 64, kernel=3, padding=1),
        *_make_conv_block(64, 64, kernel=3, padding=0),
        nn.Flatten(),
        *_make_dense_block(64 * (sample_count // 512 - 1), 100),
        nn.Linear(100, _count_outputs(data)),
    )
    return _train_pipeline(_build_normalizer(data, normalize), network, data, Schedule(steps), generator, tolerance)


class Convolutional(nn.Sequential):
    """A sequence of layers that runs with the faster channels-last kernels."""

    def forward(self, input: Tensor) -> Tensor:
        with ChannelsLast():
            output: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return output


def _make_conv_block(inputs: int, outputs: int, kernel: int, padding: int, stride: int = 1) -> list[nn.Module]:
    """Pooling and ReLU commute, and this order halves the ReLU's work."""
    return [nn.Conv1d(inputs, outputs, kernel, stride, padding), nn.BatchNorm1d(outputs), nn.MaxPool1d(2), nn.ReLU()]


def _make_dense_block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]


def _get_waveform_shape(data: Dataset, model_name: str, min_length: int) -> tuple[int, int]:
    _, *shape = data.test.x.shape
    if (data.rate is None and data.frequencies is None) or len(shape) != 2:
        raise NotApplicable(f"{model_name} reads waveforms or spectra, and this data holds features.")
    if shape[1] < min_length:
        raise NotApplicable(f"{model_name} needs windows of at least {min_length} samples; these have {shape[1]}.")
    if not len(data.train):
        raise NotApplicable("There is no training data.")
    return shape[0], shape[1]


def _build_normalizer(data: Dataset, normalize: Normalize) -> nn.Module:
    if not len(data.train):
        raise NotApplicable("There is no training data.")
    if data.rate is not None and normalize == "window":
        return WindowNorm()
    return Standardize.from_data(data.train.x, waveform=data.rate is not None)


def _count_outputs(data: Dataset) -> int:
    return 1 if data.is_regression else len(data.classes)


def _train_pipeline(
    preprocessing: nn.Module,
    network: nn.Sequential,
    data: Dataset,
    schedule: Schedule,
    generator: torch.Generator,
    tolerance: float | None,
) -> Pipeline:
    if data.train.values is not None:
        network.append(RegressionHead(data.train.values, tolerance))
    pipeline = Pipeline(preprocessing, network).to(data.train.x)
    fit(network, replace(data.train, x=apply_in_batches(preprocessing, data.train.x)), schedule, generator)
    return pipeline.eval()
