"""Trains the ``lipschitz`` model: a non-expansive front end and a maxout layer, on the certified radius.

The distance from an example's features to the hyperplane where two affine pieces are equal is their gap divided by the
norm of the difference of their weights. The front end never increases a distance, so that is a radius at the sensor
too. The loss divides by this norm, so the weights need no constraint.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from shaketable.core.examples import Dataset, Examples
from shaketable.errors import NotApplicable
from shaketable.models.features import Standardize, WindowNorm
from shaketable.models.lipschitz.layers import MagnitudeSpectrum, Maxout
from shaketable.models.pipeline import Pipeline
from shaketable.models.reference import Normalize
from shaketable.models.training import Schedule, apply_in_batches, fit, make_balanced_sampler
from shaketable.threats.ball import LinfBall
from shaketable.threats.threat import SNR, Threat

Tolerance = Annotated[float, Field(ge=0, le=1)]

DEFAULT_THREAT = SNR(15)
SEPARATION_FRACTION = 0.35
"""The default budget for features, as a fraction of the median distance to the nearest example of another class."""
MAX_FEATURE_COUNT = 2048
"""Bins are merged into bands until the spectra of all channels have at most about this many values."""
MAX_BAND_COUNT = 512
"""For one channel, if the shaft speed varies: narrower bands would only memorise the training speed."""
TARGET_FACTOR, AUGMENTED_TARGET_FACTOR = 1.12, 0.75
"""The radius that the loss aims at, as a multiple of the budget, for recorded and for augmented examples."""
HINGE_WIDTH, MINIMUM_WIDTH = 0.22, 0.055
"""The temperatures of the soft hinge and of the soft minimum over pieces, as multiples of the budget."""
AUGMENTED_FRACTION = 0.75
ENVELOPE_WIDTH = 51
"""The width in bands of the moving average that separates resonances from harmonics."""
COLORING_DEVIATION, COLORING_KNOT_COUNT = 0.15, 17
"""Augmentation multiplies a spectrum by a smooth log-normal curve, since a change of load reweights the resonances."""
BATCH_SIZE, STEP_LENGTH = 192, 0.04
"""The second is the L2 norm of one piece's update at the peak learning rate."""
CLUSTERING_EXAMPLES_PER_PIECE, CLUSTERING_STEP_COUNT = 64, 6
MEDIAN_BUDGET = 0.18
"""In the units that training uses. At the default threat, they give the features a norm of about 1."""
LOGIT_GAP = 5.0
"""The typical logit gap of an example that is one budget from the decision boundary."""


def lipschitz(
    data: Dataset,
    generator: torch.Generator,
    *,
    normalize: Normalize = "training",
    pieces: PositiveInt = 16,
    speed_tolerance: Tolerance = 0.02,
    gain_tolerance: Tolerance = 0.3,
    steps: PositiveInt = 400,
) -> Pipeline:
    """Spectral magnitudes into a maxout layer, trained on the radius that a Lipschitz bound proves."""
    augmentation = Augmentation(speed_tolerance, gain_tolerance)
    return train_lipschitz(data, generator, normalize=normalize, pieces=pieces, augmentation=augmentation, steps=steps)


@dataclass(frozen=True)
class Augmentation:
    """Random changes of shaft speed and of level, each by a factor of up to exp(±tolerance)."""

    speed_tolerance: float = 0.02
    gain_tolerance: float = 0.3

    def augment_spectra(self, spectra: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return changed magnitude spectra (examples, channels, bands), and the gain of each example.

        A change of speed moves the harmonics and leaves the resonances, so the spectral envelope is not stretched.
        """
        exponents = 2 * torch.rand(2, len(spectra), 1, 1, generator=generator).to(spectra) - 1
        speed, gain = (self.speed_tolerance * exponents[0]).exp(), (self.gain_tolerance * exponents[1]).exp()
        last_index, tiny = spectra.shape[2] - 1, torch.finfo(spectra.dtype).tiny
        positions = torch.arange(1, last_index + 2, device=spectra.device) / speed - 1
        indices = (last_index - (last_index - positions).abs()).clamp(min=0).round().long().expand(spectra.shape)
        envelope = _compute_moving_average(_compute_moving_average(spectra.square())).sqrt().clamp(min=tiny**0.5)
        knots = COLORING_DEVIATION * torch.randn(*spectra.shape[:2], COLORING_KNOT_COUNT, generator=generator)
        coloring = F.interpolate(knots.to(spectra), last_index + 1, mode="linear", align_corners=True).exp()
        stretched = (spectra / envelope).gather(2, indices) * envelope * coloring
        norm_ratio = spectra.norm(dim=2, keepdim=True) / stretched.norm(dim=2, keepdim=True).clamp(min=tiny**0.5)
        return stretched * (gain * norm_ratio), gain.flatten()


def _compute_moving_average(values: Tensor) -> Tensor:
    padded = F.pad(values, (ENVELOPE_WIDTH // 2 + 1, ENVELOPE_WIDTH // 2), "replicate")
    sums = padded.double().cumsum(2)
    return ((sums[..., ENVELOPE_WIDTH:] - sums[..., :-ENVELOPE_WIDTH]) / ENVELOPE_WIDTH).to(values)


class _Batch(NamedTuple):
    features: Tensor
    budgets: Tensor
    is_augmented: Tensor


def train_lipschitz(
    data: Dataset,
    generator: torch.Generator,
    *,
    threat: Threat | None = None,
    teacher: Callable[[Tensor], Tensor] | None = None,
    normalize: Normalize = "training",
    pieces: int = 16,
    augmentation: Augmentation = Augmentation(),
    steps: int = 400,
) -> Pipeline:
    """Return a trained ``lipschitz`` model. Only ``data.train`` is read.

    Args:
        threat: The budget at the sensor that training aims to certify. By default ``DEFAULT_THREAT`` for waveforms, and
            for spectra and features a fraction of the distance between the classes.
        teacher: Maps a batch of signals to class indices, which replace the training labels.
        normalize: For waveforms, "window" z-scores each window, which discards its level.
        pieces: The number of affine functions of each class.
        augmentation: For waveforms without a drive channel. Under a shaker, a shifted peak is damage and not speed.
    """
    if not len(data.train):
        raise NotApplicable("There is no training data.")
    x, y = data.train.x, data.train.y if teacher is None else apply_in_batches(teacher, data.train.x)
    if len(y.unique()) < 2:
        raise NotApplicable("lipschitz needs training examples of at least two classes.")
    augmented_fraction = AUGMENTED_FRACTION if data.rate is not None and data.drive is None else 0
    normalizer, extractor = _build_front_end(data, normalize, augmented_fraction * augmentation.speed_tolerance > 0)
    features = apply_in_batches(nn.Sequential(normalizer, extractor), x)
    if threat is None and data.rate is None:
        budgets = SEPARATION_FRACTION * _compute_class_separation(features.flatten(1), y, generator).expand(len(y))
    else:
        budgets = _compute_budgets(threat or DEFAULT_THREAT.exclude_channel(data.drive, x.shape[1]), normalizer, x)
    if not (budgets > 0).any():
        raise NotApplicable("lipschitz cannot be trained: the budget, or the distance between the classes, is zero.")

    # Training runs on centred features in fixed units of the budget, so one learning rate suits all data.
    center, unit = features.mean(0).flatten(), float(budgets[budgets > 0].median()) / MEDIAN_BUDGET
    budgets = (budgets / unit).clamp(min=1e-3)
    if normalize == "window":
        augmentation = Augmentation(augmentation.speed_tolerance, 0)

    def make_batch(indices: Tensor) -> _Batch:
        batch_features, batch_budgets, count = (
            features[indices],
            budgets[indices],
            int(augmented_fraction * len(indices)),
        )
        if count:
            batch_features[:count], gain = augmentation.augment_spectra(batch_features[:count], generator)
            batch_budgets[:count] *= gain
        is_augmented = torch.arange(len(indices), device=x.device) < count
        return _Batch((batch_features.flatten(1) - center) / unit, batch_budgets, is_augmented)

    head = Maxout(len(center), len(data.classes), pieces).to(x)
    _initialize_pieces(head, make_batch, y, generator)
    schedule = Schedule(steps, BATCH_SIZE, STEP_LENGTH / len(center) ** 0.5, weight_decay=0)
    examples = Examples(torch.arange(len(y), device=x.device), y)
    fit(head, examples, schedule, generator, lambda batch, _: _compute_loss(head, make_batch(batch.x), batch.y))

    with torch.no_grad():
        logit_scale = LOGIT_GAP / MEDIAN_BUDGET / _compute_piece_distances(head).median()
        head.linear.weight *= logit_scale / unit
        head.linear.bias.mul_(logit_scale).sub_(head.linear.weight @ center)
    return Pipeline(nn.Sequential(normalizer, extractor, nn.Flatten()), head).eval()


def _build_front_end(data: Dataset, normalize: Normalize, has_varying_speed: bool) -> tuple[nn.Module, nn.Module]:
    """Return the normaliser and the feature extractor. Spectra and features keep their units, which a budget is in."""
    x = data.train.x
    if data.rate is None:
        return Standardize(x.mean(0, keepdim=True), x.new_ones(())), nn.Identity()
    if (bin_count := (x.shape[-1] - 1) // 2) < 1:
        raise NotApplicable(f"lipschitz needs windows of at least 3 samples; these have {x.shape[-1]}.")
    band_width = min(bin_count, -(-x.shape[1] * bin_count // MAX_FEATURE_COUNT))
    if has_varying_speed:
        band_width = max(band_width, -(-bin_count // MAX_BAND_COUNT))
    normalizer = WindowNorm() if normalize == "window" else Standardize.from_data(x, waveform=True)
    return normalizer, MagnitudeSpectrum(band_width)


def _compute_budgets(threat: Threat, normalizer: nn.Module, x: Tensor) -> Tensor:
    """Return the L2 distance by which ``threat`` can move each normalised example, to first order."""
    ball = threat.around(x)
    deviation = normalizer.deviation if isinstance(normalizer, Standardize) else x.std(-1, keepdim=True)
    radii = (ball.radius * (1 if ball.channels is None else ball.channels) / deviation).nan_to_num(0, 0, 0)
    if isinstance(ball, LinfBall):
        radii = radii * (x.numel() / radii.numel()) ** 0.5
    elif shared_axes := [axis for axis in range(1, x.ndim) if ball.radius.shape[axis] == 1]:
        radii = radii.amax(shared_axes)  # values that share an L2 budget cannot all use the whole of it
    return radii.reshape(len(x), -1).square().sum(1).sqrt()


def _compute_class_separation(features: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
    """Return the median distance from an example to the nearest one of another class, in a sample."""
    indices = make_balanced_sampler(Examples(features, y), generator)(512)
    distances = torch.cdist(features[indices], features[indices])
    return distances.masked_fill(y[indices, None] == y[indices], torch.inf).amin(1).median()


@torch.no_grad()
def _initialize_pieces(
    head: Maxout, make_batch: Callable[[Tensor], _Batch], y: Tensor, generator: torch.Generator
) -> None:
    """Make ``head`` a nearest-centroid classifier, with k-means centroids for each class."""
    weights = head.linear.weight.zero_().split(head.piece_count)
    for label in y.unique().tolist():
        members = (y == label).nonzero()[:, 0]
        draws = torch.randint(len(members), (CLUSTERING_EXAMPLES_PER_PIECE * head.piece_count,), generator=generator)
        points = make_batch(members[draws]).features
        centroids = points[::CLUSTERING_EXAMPLES_PER_PIECE]
        for _ in range(CLUSTERING_STEP_COUNT):
            nearest = (points @ centroids.T - centroids.square().sum(1) / 2).argmax(1)
            membership = F.one_hot(nearest, head.piece_count).to(points)
            centroids = (membership.T @ points + points.mean(0)) / (membership.sum(0)[:, None] + 1)
        weights[label].copy_(centroids)
    head.linear.bias.copy_(-head.linear.weight.square().sum(1) / 2)


def _compute_piece_distances(head: Maxout) -> Tensor:
    """Return the norm of the difference between the weights of every two pieces."""
    gram = head.linear.weight @ head.linear.weight.T
    return (gram.diagonal()[:, None] + gram.diagonal() - 2 * gram).clamp(min=1e-8).sqrt()


def _compute_loss(head: Maxout, batch: _Batch, y: Tensor) -> Tensor:
    """Return a soft hinge on the distance from the true class's largest piece to the nearest piece of another class."""
    values = head.linear(batch.features)
    is_own = torch.arange(values.shape[1], device=y.device) // head.piece_count == y[:, None]
    top_value, top_index = values.masked_fill(~is_own, -torch.inf).max(1)
    radii = (top_value[:, None] - values) / _compute_piece_distances(head)[top_index] / batch.budgets[:, None]
    exponents = (-radii / MINIMUM_WIDTH).masked_fill(is_own, -torch.inf)
    # The lower limits keep denormal numbers, which are slow, out of the backward pass.
    radius = -MINIMUM_WIDTH * exponents.maximum(exponents.detach().amax(1, keepdim=True) - 20).logsumexp(1)
    target = torch.where(batch.is_augmented, AUGMENTED_TARGET_FACTOR, TARGET_FACTOR)
    return F.softplus(((target - radius) / HINGE_WIDTH).clamp(min=-20)).mean()
