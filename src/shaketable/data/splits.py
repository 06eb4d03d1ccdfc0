"""Makes a data set from recordings. They are split before they are windowed, so that no sample is in two splits."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from math import ceil
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shaketable.core.examples import Dataset, Examples
from shaketable.data.recordings import Part, Recording, Signal
from shaketable.errors import InputError, suggest_choice
from shaketable.limits import WINDOW, check_examples

Split = Literal["time", "group", "test"]

TRAIN, VALIDATION, TEST = 0.5, 0.1, 0.4
BY_TIME = f"split by time ({TRAIN:.0%} training, {VALIDATION:.0%} validation, {TEST:.0%} test)"

MAX_WINDOW_COUNT, MAX_ELEMENT_COUNT = 16_000, 2**25
"""The maximum number of overlapping windows in a split, and of values in them."""


class Member(NamedTuple):
    """The attributes of a recording that a split by group uses."""

    group: str
    label: str
    split: Part | None


class SignalSegment(NamedTuple):
    """The samples of one recording that belong to one split."""

    recording: int
    label: int
    signal: Signal


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowedDataset(Dataset):
    """A data set that was cut from whole recordings, with the statistics that its windows no longer determine."""

    recording_moments: NDArray[np.float64]
    """The mean and the standard deviation of each channel, shaped (recordings, 2, channels)."""
    training_moments: NDArray[np.float64]
    """The same over the training and validation samples only."""


def windowed(
    recordings: Sequence[Recording],
    *,
    window: int,
    classes: Sequence[str],
    healthy: Sequence[str],
    description: str,
    overlap: bool = True,
    validate_on_tails: bool = True,
    simulated: bool = False,
    unit: str | None = None,
    drive: int | None = None,
) -> Dataset:
    """Put each recording in the part that its ``split`` names, or cut it by time if it names none.

    Unless some recording is set aside for validation, ``validate_on_tails`` uses the tail of each training one. With
    ``overlap``, training windows overlap one another, and so do validation windows. Test windows never do.
    """
    WINDOW.check_amount(window)
    class_indices = {name: index for index, name in enumerate(classes)}
    _check_recordings(recordings, class_indices, healthy)
    validate_on_tails &= all(recording.split != "validation" for recording in recordings)
    parts: dict[Part, list[SignalSegment]] = {part: [] for part in get_args(Part)}
    recording_moments, training_moments = [], []
    for index, recording in enumerate(recordings):
        segments = dict(_split_recording(recording, validate_on_tails, window))
        for part, signal in segments.items():
            parts[part].append(SignalSegment(index, class_indices[recording.label], signal))
        recording_moments.append(moments := _compute_moments(recording.signal))
        if recording.split is None:
            moments = _compute_moments(np.hstack([segments["train"], segments["validation"]]))
        training_moments.append(moments)
    if not parts["test"]:
        raise InputError("No recording is left to test on: every one is marked for training or validation.")

    shape = (recordings[0].channels, window)
    hop = _choose_hop(parts["train"], *shape) if overlap else window
    return WindowedDataset(
        train=_cut_windows(parts["train"], *shape, hop),
        validation=_cut_windows(parts["validation"], *shape, max(hop, _choose_hop(parts["validation"], *shape))),
        test=_cut_windows(parts["test"], *shape, hop=window),
        classes=tuple(classes),
        healthy=tuple(class_indices[name] for name in healthy),
        recordings=tuple(recording.name for recording in recordings),
        rate=float(recordings[0].rate),
        description=description,
        simulated=simulated,
        unit=unit,
        drive=drive,
        recording_moments=np.array(recording_moments),
        training_moments=np.array(training_moments),
    )


def split_by_group(recordings: Sequence[Recording]) -> list[Recording]:
    """Return the recordings with a split for each group. A recording without a group forms one by itself."""
    members = [Member(recording.group or recording.name, recording.label, recording.split) for recording in recordings]
    splits = assign_group_splits(members)
    pairs = zip(recordings, members, strict=True)
    return [replace(recording, split=member.split or splits[member.group]) for recording, member in pairs]


def assign_group_splits(members: Sequence[Member]) -> dict[str, Part | None]:
    """Hold out whole groups, the last first, until each class has about 40% of its members in the test part.

    A ``split`` that is already set wins, and its group follows it.
    """
    groups: dict[str, list[Member]] = defaultdict(list)
    for member in members:
        groups[member.group].append(member)
    splits = {name: next((member.split for member in group if member.split), None) for name, group in groups.items()}

    total = Counter(member.label for member in members)
    test_counts = Counter(member.label for member in members if splits[member.group] == "test")
    undecided = [name for name in reversed(groups) if splits[name] is None]
    for name in undecided:
        labels = Counter(member.label for member in groups[name])
        needs_test_data = any(test_counts[label] < max(1, round(TEST * total[label])) for label in labels)
        leaves_training_data = all(test_counts[label] + count < total[label] for label, count in labels.items())
        splits[name] = "test" if needs_test_data and leaves_training_data else "train"
        if splits[name] == "test":
            test_counts += labels

    if undecided and (untested := [label for label in total if not test_counts[label]]):
        raise InputError(
            f"A split by group cannot put {untested[0]!r} in both the training and the test part. "
            "Add recordings of it from another group, or split by time."
        )
    return splits


def describe_split(split: Split, stated_splits: Sequence[Part | None]) -> str:
    """Return a description of the split. ``stated_splits`` are those that the user named."""
    if set(stated_splits) == {"test"}:
        split = "test"
    elif all(stated_splits):
        return "split as the user marked them"
    description = {"time": BY_TIME, "group": "split by whole groups", "test": "all used for testing"}[split]
    is_partly_stated = any(stated_splits) and not all(stated_splits)
    return f"{description}, except where the user marked them" if is_partly_stated else description


def _check_recordings(recordings: Sequence[Recording], classes: Collection[str], healthy: Sequence[str]) -> None:
    if not recordings:
        raise InputError("There are no recordings.")
    for label in (*healthy, *(recording.label for recording in recordings)):
        if label not in classes:
            raise InputError(f"There is no class {label!r}. {suggest_choice(label, classes)}")

    first = recordings[0]
    seen: dict[bytes, Recording] = {}
    for recording in recordings:
        if (recording.channels, recording.rate) != (first.channels, first.rate):
            raise InputError(
                f"{recording.name} has {recording.channels} channel(s) at {recording.rate:g} Hz, "
                f"but {first.name} has {first.channels} at {first.rate:g} Hz."
            )
        digest = sha256(np.ascontiguousarray(recording.signal, np.float32).data).digest()
        if digest in seen:
            raise InputError(
                f"{seen[digest].name} and {recording.name} hold the same signal, "
                "which would be tested twice, or both trained and tested on."
            )
        seen[digest] = recording


def _split_recording(recording: Recording, validate_on_tails: bool, window: int) -> Iterator[tuple[Part, Signal]]:
    """Yield each split's samples. A gap before each boundary keeps an impact's response out of the next split."""
    fractions: dict[Part, float] = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
    if recording.split == "train" and validate_on_tails:
        fractions = {"train": TRAIN / (TRAIN + VALIDATION), "validation": VALIDATION / (TRAIN + VALIDATION)}
    elif recording.split:
        fractions = {recording.split: 1.0}
    gap = max(window // 8, 32) if len(fractions) > 1 else 0
    min_samples = ceil((window + gap) / min(fractions.values()))
    if recording.samples < min_samples:
        raise InputError(
            f"{recording.name} is too short: it has {recording.samples:,} samples at {recording.rate:g} Hz, and a "
            f"window of {window:,} for {' and '.join(fractions)} takes {min_samples:,}. Use a shorter window."
        )
    start, cumulative_fraction = 0, 0.0
    for part, fraction in fractions.items():
        cumulative_fraction += fraction
        end = round(cumulative_fraction * recording.samples)
        yield part, recording.signal[:, start : end if end == recording.samples else end - gap]
        start = end


def _compute_moments(signal: Signal) -> NDArray[np.float64]:
    return np.array([(channel.mean(dtype=np.float64), channel.std(dtype=np.float64)) for channel in signal]).T


def _choose_hop(segments: Sequence[SignalSegment], channels: int, window: int) -> int:
    """Return a hop that fills a split with windows. It is odd, to vary their phase against a convolution's stride."""
    max_count = min(MAX_WINDOW_COUNT, MAX_ELEMENT_COUNT // (channels * window)) - len(segments)
    total_span = sum(segment.signal.shape[1] - window for segment in segments)
    return min(window, ceil(total_span / max_count) | 1) if max_count > 0 else window


def _cut_windows(segments: Sequence[SignalSegment], channels: int, window: int, hop: int) -> Examples:
    crops = [sliding_window_view(segment.signal, window, axis=1)[:, ::hop].swapaxes(0, 1) for segment in segments]
    counts = torch.tensor([len(crop) for crop in crops], dtype=torch.int64)
    check_examples(shape := (int(counts.sum()), channels, window))
    x = torch.empty(shape, dtype=torch.float32)
    if crops:
        np.concatenate(crops, out=x.numpy())
    labels = torch.tensor([segment.label for segment in segments], dtype=torch.int64)
    groups = torch.tensor([segment.recording for segment in segments], dtype=torch.int64)
    return Examples(x, labels.repeat_interleave(counts), groups.repeat_interleave(counts))
