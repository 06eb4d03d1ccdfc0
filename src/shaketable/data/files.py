"""The data source ``files``: recordings in a manifest or in class directories, or one file of labelled examples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from shaketable.core.examples import Dataset
from shaketable.data import continuous
from shaketable.data.entry import Entry, read_entries
from shaketable.data.formats.quantities import is_same_rate
from shaketable.data.label_map import LabelMap
from shaketable.data.labelled import read_labelled
from shaketable.data.manifest import list_class_directories, read_manifest, split_channel_indices
from shaketable.data.options import load_dataset, to_names
from shaketable.data.ready_made import split_examples
from shaketable.data.recordings import Recording, find_overlaps
from shaketable.data.spectra import read_spectra
from shaketable.data.spelling import join_names, make_sort_key
from shaketable.data.splits import Split, describe_split, split_by_group, windowed
from shaketable.errors import InputError
from shaketable.limits import RECORDED, UPSAMPLING, WINDOW
from shaketable.records.formatting import format_count


def files(
    *,
    manifest: Path | None = None,
    path: Path | None = None,
    rate: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None,
    window: PositiveInt = 2048,
    split: Split = "time",
    healthy: list[str | int] | str | int | None = None,
    classes: list[str | int] | None = None,
    variable: list[str] | str | None = None,
    channels: list[NonNegativeInt | str] | NonNegativeInt | str | None = None,
    drive: NonNegativeInt | None = None,
    label: NonNegativeInt | str | None = None,
    label_map: dict[str, str | int] | None = None,
    target: str | None = None,
    group: str | None = None,
    unit: str | None = None,
    domain: Literal["time", "frequency"] = "time",
) -> Dataset:
    """Read a ``manifest``, or a ``path``: a directory of class directories, or one file of labelled examples.

    ``rate`` is the audit's sample rate, by default the lowest among the files. Files at another rate are resampled,
    and files that state none are assumed to have it. The manifest's columns take precedence over the options.
    ``drive`` is the index, among the selected channels, of the excitation. ``label`` names the variable or column
    that labels ready-made examples, or gives the column's index. ``label_map`` renames and merges labels. ``unit``
    is only shown in reports: nothing is converted. With ``domain="frequency"``, a file is one spectrum or FRF, and
    one example. ``target`` names the variable or column of a continuous value, in place of ``label``, and ``group``
    that of the groups of ready-made examples.
    """
    variables = to_names(variable)
    selectors: list[int | str] = []
    for channel in channels if isinstance(channels, list | tuple) else [] if channels is None else [channels]:
        selectors += split_channel_indices(channel) if isinstance(channel, str) else [channel]
    names = {"healthy": to_names(healthy), "classes": to_names(classes)}
    if target is not None:
        continuous.check_continuous_options(label=label, label_map=label_map, **names)

    def read_examples(source: Path | list[Entry], healthy: list[str], classes: list[str]) -> Dataset:
        """Read a source whose examples need no windowing."""
        if domain == "time" and isinstance(source, Path):
            options: dict[str, Any] = {"group": group, "is_continuous": target is not None}
            examples = read_labelled(source, variables, selectors, target or label, rate, **options)
            if target is not None:
                return continuous.split_continuous_examples(examples, split, target)
            return split_examples(examples, split, healthy, classes)
        if isinstance(source, Path) and (target or group):
            raise InputError('target and group do not apply to one file of spectra. Remove domain = "frequency".')
        return read_spectra(
            source, split=split, healthy=healthy, classes=classes, variables=variables, channels=selectors, label=label
        )

    if manifest and not path:
        entries = read_manifest(Path(manifest))
    elif manifest or not path:
        raise InputError("The data source 'files' needs either manifest or path, and not both.")
    elif Path(path).is_dir():
        entries = list_class_directories(Path(path))
    else:
        data = load_dataset(partial(read_examples, Path(path)), names, label_map=label_map)
        return _set_drive_and_unit(data, drive, unit)
    if label is not None:
        raise InputError(
            f"label = {label!r} selects a column or variable in one file of ready-made examples, but here the labels "
            f"come from {'the label column of the manifest' if manifest else 'the directory names'}. Remove label."
        )
    if group is not None:
        raise InputError("group names a column or variable in one file of examples. A manifest has a group column.")
    split_description = describe_split(split, [entry.split for entry in entries])
    if target is not None:
        entries = continuous.split_continuous_entries(entries, split, target)

    # Labels are mapped before the split, so that a split by group needs only each mapped class on both sides.
    mapping = LabelMap(label_map or {})
    class_names = mapping.map_labels(sorted((entry.label for entry in entries), key=make_sort_key))
    known_classes = mapping.build_classes(class_names, **names)
    entries = [
        replace(
            entry,
            label=known_classes[class_names[entry.label]],
            variables=entry.variables or tuple(variables),
            channels=entry.channels or selectors,
            default_rate=rate,
            domain=domain,
        )
        for entry in entries
    ]
    if domain == "frequency":
        data = read_examples(entries, list(known_classes.healthy), list(known_classes.names))
    else:
        WINDOW.check_amount(window)
        recordings, origin = _read_recordings(entries, rate)
        data = windowed(
            _assign_splits(recordings, split),
            window=window,
            validate_on_tails=target is None,
            classes=known_classes.names,
            healthy=known_classes.healthy,
            description=f"{origin} They are {split_description}.",
        )
    if target is not None:
        data = continuous.convert_classes_to_values(data, entries)
    return _set_drive_and_unit(data, drive, unit)


def _read_recordings(entries: Sequence[Entry], rate: float | None) -> tuple[list[Recording], str]:
    """Return the recordings, resampled to ``rate`` or else to their lowest rate, and a description of them."""
    entry_counts = Counter(entry.name for entry in entries)
    recordings, titles, unstated_count, sample_count = [], [], 0, 0
    for entry, channels in read_entries(entries):
        if not (file_rate := channels[0].rate or rate):
            raise InputError(f"{entry.path} does not state its sample rate. Give rate, in [data] or in the manifest.")
        unstated_count += not channels[0].rate
        titles.append(" + ".join(channel.title for channel in channels if channel.title))
        name = entry.name
        if entry_counts[name] > 1:
            name += f" ({titles[-1] or join_names(map(str, entry.channels))})"
        # The channels of one variable were recorded at the same time, so they go to the same side of a split.
        group = entry.group or f"{entry.path.resolve()} {channels[0].variable}".strip()
        RECORDED.check_amount(sample_count := sample_count + len(channels) * len(channels[0].values))
        signal = np.array([channel.values for channel in channels], dtype=np.float32)
        recordings.append(Recording(name, entry.label, signal, file_rate, group, entry.split))

    for outer, inner in find_overlaps([recording.signal for recording in recordings]):
        raise InputError(
            f"{recordings[inner].name} and {recordings[outer].name} hold the same signal, wholly or in part. One "
            "recording would be tested twice, or lie on both sides of the split. List it once."
        )
    rate = rate or min(recording.rate for recording in recordings)
    RECORDED.check_amount(sum(recording.signal.size * rate / recording.rate for recording in recordings))

    origin = f"{format_count(len(recordings), 'recording')} at {rate:g} Hz"
    origin += f" (signal: {names})." if (names := join_names(dict.fromkeys(filter(None, titles)), 3)) else "."
    other_rates = [recording.rate for recording in recordings if not is_same_rate(recording.rate, rate)]
    if other_rates:
        rate_list = join_names(f"{other:g}" for other in sorted(set(other_rates)))
        origin += f" {len(other_rates)} were resampled from {rate_list} Hz."
    if other_rates and min(other_rates) < rate:
        origin += f" Some hold nothing above {min(other_rates) / 2:g} Hz, by which a model could tell them apart."
    if unstated_count:
        origin += f" {unstated_count} state no rate, and were assumed to be at {rate:g} Hz."
    return [_resample_recording(recording, rate) for recording in recordings], origin


def _resample_recording(recording: Recording, rate: float) -> Recording:
    try:
        UPSAMPLING.check_amount(rate / recording.rate)
    except InputError as error:
        raise InputError(
            f"{recording.name} is at {recording.rate:g} Hz, too far below the audit's {rate:g} Hz: {error}"
        ) from None
    return replace(recording, rate=rate) if is_same_rate(recording.rate, rate) else recording.resample_to(rate)


def _assign_splits(recordings: list[Recording], split: Split) -> list[Recording]:
    """Apply ``split``, and check that no group has recordings in both the test part and another."""
    if split == "test":
        recordings = [replace(recording, split=recording.split or "test") for recording in recordings]
    elif split == "group":
        recordings = split_by_group(recordings)
    first_by_group: dict[str | None, Recording] = {}
    for recording in recordings:
        other = first_by_group.setdefault(recording.group, recording)
        if other.split != recording.split and "test" in (other.split, recording.split):
            raise InputError(
                f"{other.name} and {recording.name} are of one recording or group, but lie on both sides of the split. "
                "Put them in the same part or, if they are independent, in different groups."
            )
    return recordings


def _set_drive_and_unit(data: Dataset, drive: int | None, unit: str | None) -> Dataset:
    channel_count = data.test.x.shape[1] if data.rate else 0
    if drive is not None and channel_count <= max(1, drive):
        raise InputError(f"drive = {drive} must index one of two or more channels, from 0. There are {channel_count}.")
    return replace(data, drive=drive, unit=unit)
