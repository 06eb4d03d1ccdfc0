"""Surrogate models, which an attacker trains on the attacker's data and attacks instead of the target."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.core.examples import Dataset, Examples
from shaketable.models.adapter import ConfiguredModel
from shaketable.models.features import Standardize, WindowNorm, compute_power
from shaketable.models.outputs import OutputOptions
from shaketable.models.pipeline import Pipeline
from shaketable.models.reference import Convolutional, cnn, frf_mlp, mlp, wdcnn
from shaketable.models.training import Schedule, apply_in_batches, fit
from shaketable.threats.projected_gradient import maximize_loss
from shaketable.threats.threat import Linf

Builder = Callable[[Dataset, torch.Generator], nn.Module]


def _declare_logits(surrogate: nn.Module, examples: Examples) -> nn.Module:
    """Set the ``output_kind`` of a classifier, whose logits may all lie between 0 and 1 after little training."""
    if examples.values is not None:
        return surrogate.eval()
    return ConfiguredModel(surrogate.eval(), OutputOptions(output_kind="logits"))


def get_default_builder(data: Dataset) -> Builder:
    """Return the builder of the default surrogate."""
    return lambda data, generator: _declare_logits(_select_reference_model(data)(data, generator), data.train)


def _select_reference_model(data: Dataset) -> Builder:
    """Return the usual reference model for data of this kind."""
    sample_count = 0 if data.rate is None else data.test.x.shape[-1]
    if data.drive is not None and sample_count >= 1638:
        return frf_mlp
    return wdcnn if sample_count >= 1024 else cnn if sample_count >= 128 else mlp


def train_array_surrogates(
    examples: Examples, class_count: int, time_axis: int, generator: torch.Generator
) -> list[nn.Module]:
    """Return surrogates for bare arrays. A 2-D array may hold waveforms or features, so it gets one model for each."""

    def train_surrogate(layout: nn.Module, rate: float | None) -> nn.Module:
        train = replace(examples, x=layout(examples.x))
        names = tuple(map(str, range(class_count)))
        data = Dataset(
            train=train,
            validation=train[:0],
            test=train[:1],
            classes=names,
            healthy=(),
            recordings=(),
            rate=rate,
            description="",
        )
        return _declare_logits(nn.Sequential(layout, _select_reference_model(data)(data, generator)), examples)

    is_long = examples.x.shape[time_axis] >= 128
    as_waveform = [train_surrogate(WaveformLayout(time_axis), rate=1.0)] if is_long else []
    as_features = [train_surrogate(nn.Flatten(), rate=None)] if examples.x.ndim == 2 or not is_long else []
    return as_waveform + as_features


class WaveformLayout(nn.Module):
    """Reshapes examples to (examples, channels, samples)."""

    def __init__(self, time_axis: int) -> None:
        super().__init__()
        self.time_axis = time_axis

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(self.time_axis, -1).reshape(len(x), -1, x.shape[self.time_axis])


def train_robust_surrogate(
    examples: Examples, class_count: int, time_axis: int, generator: torch.Generator
) -> nn.Module:
    """Return a small network trained against FGSM. It relies on robust features, which other models tend to use too."""
    preprocessing = nn.Sequential(WaveformLayout(time_axis), WindowNorm())
    channel_count = preprocessing(examples.x[:1]).shape[1]
    network = Convolutional(
        *(nn.Conv1d(channel_count, 32, 64, 16, 24), nn.BatchNorm1d(32), nn.MaxPool1d(4), nn.ReLU()),
        *(nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, class_count)),
    ).to(examples.x)

    def compute_adversarial_loss(batch: Examples, progress: float) -> Tensor:
        ball = Linf(0.12).around(preprocessing(batch.x))
        x = maximize_loss(lambda x: F.cross_entropy(network(x), batch.y), ball, torch.zeros_like(ball.x), [1])
        return F.cross_entropy(network(x), batch.y)

    fit(network, examples, Schedule(steps=300, learning_rate=0.01), generator, compute_adversarial_loss)
    return _declare_logits(Pipeline(preprocessing, network), examples)


def train_spectral_surrogate(
    examples: Examples, class_count: int, time_axis: int, generator: torch.Generator
) -> nn.Module:
    """Return a linear classifier on the amplitude spectrum, which vibration models of any architecture rely on."""
    segment = min(256, examples.x.shape[time_axis] // 2)
    spectrum = nn.Sequential(WaveformLayout(time_axis), AmplitudeSpectrum(segment)).to(examples.x)
    amplitudes = apply_in_batches(spectrum, examples.x)
    # One scale for all of a channel's bins, so that the quiet ones are not amplified.
    deviation = amplitudes.std(0, correction=0).mean(-1, keepdim=True)
    scale = nn.Sequential(Standardize(amplitudes.mean(0), deviation.where(deviation > 0, 1)), nn.Flatten())
    network = nn.Linear(amplitudes[0].numel(), class_count).to(amplitudes)
    nn.init.zeros_(network.weight)
    fit(network, replace(examples, x=scale(amplitudes)), Schedule(steps=200, weight_decay=1.0), generator)
    return _declare_logits(Pipeline(nn.Sequential(spectrum, scale), network), examples)


class AmplitudeSpectrum(nn.Module):
    """The square root of each channel's mean power spectrum, over Hann segments that overlap by half."""

    taper: Tensor

    def __init__(self, segment: int) -> None:
        super().__init__()
        self.register_buffer("taper", torch.hann_window(segment), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        spectrum = compute_power(x - x.mean(-1, keepdim=True), self.taper, len(self.taper) // 2, averaged=True)
        return (spectrum + torch.finfo(x.dtype).tiny).sqrt()
