"""Novelty detectors: a score and a threshold, fitted to healthy data alone."""

import math
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from shaketable.core.examples import Dataset, Examples
from shaketable.errors import InputError, NotApplicable
from shaketable.models.array_models import DETECTOR_CLASSES
from shaketable.models.decision import compute_reconstruction_error
from shaketable.models.features import Standardize
from shaketable.models.loading import convert_to_module, get_remaining_options
from shaketable.models.outputs import NO_OPTIONS, OutputKind, OutputOptions, OutputSelection
from shaketable.models.pipeline import FeatureOption, Features, Pipeline, build_preprocessing
from shaketable.models.training import Schedule, apply_in_batches, fit

FalseAlarmRate = Annotated[float, Field(gt=0, lt=1)]


class Novelty(nn.Module):
    """A classifier that compares a score with a threshold: class 0 is healthy, and class 1 is an alarm.

    ``score`` is any model that ``evaluate`` takes, and ``output`` selects one of its outputs. That is one number per
    example, or with ``output_kind="reconstruction"`` a reconstruction, whose mean squared error is the score.
    """

    classes = DETECTOR_CLASSES
    is_reconstruction = False
    unloaded_file: tuple[str | PathLike[str], OutputOptions] | None = None
    """A model file is loaded by ``load_file``, since it is checked on examples."""
    unsaved = ("unloaded_file",)

    def __init__(
        self,
        score: Any,
        alarm_above: float | None = None,
        alarm_below: float | None = None,
        false_alarm_rate: float | None = None,
        *,
        output: str | int | None = None,
        output_kind: OutputKind | None = None,
    ) -> None:
        super().__init__()
        thresholds = [(sign, value) for sign, value in ((1, alarm_above), (-1, alarm_below)) if value is not None]
        if len(thresholds) != 1:
            raise InputError("A novelty detector needs exactly one of alarm_above and alarm_below.")
        self.sign, self.threshold = thresholds[0][0], float(thresholds[0][1])
        self.false_alarm_rate = false_alarm_rate
        """The fraction of healthy examples that the threshold was set to reject, if that is known."""
        options = create_output_options(output, output_kind, None, alarm_above, alarm_below)
        self.is_reconstruction = output_kind == "reconstruction"
        if isinstance(score, str | PathLike):
            self.unloaded_file = score, options
        else:
            self._set_score_model(score, options, torch.empty(0))

    def load_file(self, x: Tensor) -> None:
        """Load the score model with the examples ``x``, if it was given as a path."""
        if self.unloaded_file is not None:
            self._set_score_model(*self.unloaded_file, x)
            self.unloaded_file = None

    def _set_score_model(self, score: Any, options: OutputOptions, x: Tensor) -> None:
        model = convert_to_module(score, x, options=options)
        output = get_remaining_options(model, options).output
        self.score_model = model if output is None else nn.Sequential(model, OutputSelection(output))

    def forward(self, x: Tensor) -> Tensor:
        self.load_file(x)
        score = self.score_model(x.clone() if self.is_reconstruction else x)
        if not isinstance(score, Tensor):
            raise InputError("A novelty score is one tensor, and this model has several outputs. Give output.")
        if self.is_reconstruction:
            score = compute_reconstruction_error(score, x)
        if score.numel() != len(x):
            raise InputError(
                f"A novelty detector needs one score per example, got shape {tuple(score.shape)} for {len(x)} examples."
                + ' For the mean squared error of an autoencoder, give output_kind="reconstruction".'
                * (score.numel() == x.numel())
            )
        excess = self.sign * (score.reshape(-1, 1) - self.threshold)
        # The two logits sum to 0, so they cannot be mistaken for probabilities.
        return torch.cat([-excess, excess], 1) / 2


def create_output_options(
    output: str | int | None,
    output_kind: OutputKind | None,
    threshold: float | None,
    alarm_above: float | None,
    alarm_below: float | None,
    tolerance: float | None = None,
) -> OutputOptions:
    """Return the options with which to load a model. A novelty limit is a threshold: a score is read, not a label."""
    if alarm_above is None and alarm_below is None:
        return OutputOptions(output, output_kind, threshold, tolerance=tolerance)
    if threshold is not None or output_kind not in (None, "reconstruction"):
        raise InputError(
            'alarm_above and alarm_below do not go with threshold, or with an output_kind other than "reconstruction". '
            "Give one or the other."
        )
    return OutputOptions(output, output_kind, alarm_above or alarm_below or 0, is_novelty=True, tolerance=tolerance)


def apply_novelty_limit(
    model: nn.Module, x: Tensor, options: OutputOptions, alarm_above: float | None, alarm_below: float | None
) -> tuple[nn.Module, OutputOptions]:
    """Return a loaded model, as a ``Novelty`` if there is a limit, and the options that are left to the ``Adapter``."""
    if isinstance(model, Novelty):
        model.load_file(x)
    if not options.is_novelty:
        return model, get_remaining_options(model, options)
    return Novelty(model, alarm_above, alarm_below, output=options.output, output_kind=options.output_kind), NO_OPTIONS


def mahalanobis(
    data: Dataset,
    generator: torch.Generator,
    *,
    features: FeatureOption = None,
    false_alarm_rate: FalseAlarmRate = 0.05,
) -> Pipeline:
    """The distance from the healthy mean (Worden et al., 2000), with the shrinkage of Ledoit and Wolf (2004)."""
    return _fit_detector(data, features, false_alarm_rate, lambda healthy: Mahalanobis(healthy.x))


def autoencoder(
    data: Dataset,
    generator: torch.Generator,
    *,
    features: FeatureOption = None,
    false_alarm_rate: FalseAlarmRate = 0.05,
    latent: PositiveInt = 8,
    steps: PositiveInt = 600,
) -> Pipeline:
    """The RMS error with which a small dense auto-encoder reconstructs the features."""

    def train_autoencoder(healthy: Examples) -> nn.Module:
        error = ReconstructionError(healthy.x.shape[1], latent).to(healthy.x)
        schedule = Schedule(steps, learning_rate=1e-3)
        fit(error, healthy, schedule, generator, lambda batch, _: error(batch.x).square().mean())
        return error.requires_grad_(False)  # a defence that retrained it on damage would undo the novelty detection

    return _fit_detector(data, features, false_alarm_rate, train_autoencoder)


class Mahalanobis(nn.Module):
    """The covariance is stored as its principal axes, so features may far outnumber examples."""

    mean: Tensor
    principal_axes: Tensor
    variances: Tensor

    def __init__(self, healthy: Tensor) -> None:
        super().__init__()
        example_count, feature_count = healthy.shape
        centered = healthy.double() - healthy.double().mean(0)
        _, singular_values, axes = torch.linalg.svd(centered, full_matrices=False)
        variances = singular_values.square() / example_count
        mean_variance, squared_norm = variances.sum() / feature_count, variances.square().sum()
        estimation_error = (centered.square().sum(1).square().mean() - squared_norm) / example_count
        dispersion = squared_norm - feature_count * mean_variance**2
        self.shrinkage = float((estimation_error / dispersion).nan_to_num(1).clamp(1e-6, 1))
        self.residual_variance = self.shrinkage * float(mean_variance)
        self.register_buffer("mean", healthy.mean(0))
        self.register_buffer("principal_axes", axes.to(healthy))
        self.register_buffer("variances", ((1 - self.shrinkage) * variances + self.residual_variance).to(healthy))

    def forward(self, x: Tensor) -> Tensor:
        projection = (x - self.mean) @ self.principal_axes.T
        residual = x - self.mean - projection @ self.principal_axes
        squared = (projection.square() / self.variances).sum(1) + residual.square().sum(1) / self.residual_variance
        return squared.sqrt()


class ReconstructionError(nn.Sequential):
    def __init__(self, size: int, latent: int, hidden: int = 64) -> None:
        encoder = nn.Linear(size, hidden), nn.Tanh(), nn.Linear(hidden, latent)
        super().__init__(*encoder, nn.Linear(latent, hidden), nn.Tanh(), nn.Linear(hidden, size))

    def forward(self, input: Tensor) -> Tensor:
        reconstruction: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return (reconstruction - input).square().mean(1).sqrt()


def compute_conformal_threshold(scores: Tensor, false_alarm_rate: float) -> float:
    """Return the value that a new score, exchangeable with these, exceeds with at most ``false_alarm_rate``."""
    rank = math.ceil((len(scores) + 1) * (1 - false_alarm_rate))
    if rank > len(scores):
        min_count = _compute_min_validation_count(false_alarm_rate)
        raise NotApplicable(
            f"Setting the threshold takes at least {min_count} validation examples, and there are {len(scores)}."
        )
    return float(scores.kthvalue(rank).values)


def _compute_min_validation_count(false_alarm_rate: float) -> int:
    return math.ceil(1 / false_alarm_rate) - 1


def _fit_detector(
    data: Dataset, features: FeatureOption, false_alarm_rate: float, fit_score: Callable[[Examples], nn.Module]
) -> Pipeline:
    train, validation = (
        split[torch.isin(split.y, split.y.new_tensor(data.healthy))] for split in (data.train, data.validation)
    )
    missing_count = _compute_min_validation_count(false_alarm_rate) - len(validation)
    if data.frequencies is not None and 0 < missing_count <= len(train) // 2:
        # Spectra are few and, unlike training windows, do not overlap, so any that are not fitted can be held out.
        train, tail = train[:-missing_count], train[-missing_count:]
        validation = Examples(torch.cat([tail.x, validation.x]), torch.cat([tail.y, validation.y]))
    if len(train) < 2 or not len(validation):
        raise NotApplicable("A novelty detector needs healthy examples to train on, and more to set its threshold.")
    feature_layers = build_preprocessing("none", features or Features.get_default(data), data)
    extractor = nn.Sequential(feature_layers, nn.Flatten()).to(train.x)
    train_features = apply_in_batches(extractor, train.x)
    standardize = Standardize.from_data(train_features)
    preprocessing = nn.Sequential(extractor, standardize)
    score_model = fit_score(replace(train, x=standardize(train_features)))
    scores = apply_in_batches(nn.Sequential(preprocessing, score_model), validation.x)
    threshold = compute_conformal_threshold(scores, false_alarm_rate)
    detector = Novelty(score_model, alarm_above=threshold, false_alarm_rate=false_alarm_rate)
    return Pipeline(preprocessing, detector, DETECTOR_CLASSES).eval()
