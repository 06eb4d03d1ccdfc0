"""``shaketable inspect``: what is read from a recording, a directory, a manifest or an audit file."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shaketable.data.entry import Entry, infer_domain
from shaketable.data.formats.channel import Channel
from shaketable.data.formats.reading import SUFFIXES, read_channels
from shaketable.data.labelled import is_labelled, read_labelled
from shaketable.data.manifest import find_recordings, is_manifest, read_manifest
from shaketable.data.spelling import join_names
from shaketable.errors import InputError

Source = tuple[Sequence[str], Callable[[], list[Channel]]]
"""The cells that name a file, and how to read it."""

STATISTIC_HEADINGS = ("rate (Hz)", "samples", "seconds", "RMS", "frequencies (Hz)")


def inspect_path(path: Path, console: Console) -> bool:
    """Print what is read from ``path`` and any problems, and return whether everything could be read."""
    try:
        if path.is_dir():
            return _inspect_directory(path, console)
        if path.suffix.lower() == ".toml":
            return _inspect_audit_file(path, console)
        if is_manifest(path):
            sources = [([entry.name, entry.label], partial(_read_entry, entry)) for entry in read_manifest(path)]
            return _print_channels(["file", "label"], sources, console)
        if is_labelled(path):
            return _inspect_labelled_file(path, console)
        return _print_channels(["file"], [([path.name], partial(read_channels, path))], console)
    except InputError as error:
        _print_problem(str(error), console)
        return False


def _inspect_directory(directory: Path, console: Console) -> bool:
    files = [file for file in find_recordings(directory) if not is_manifest(file)]
    if not files:
        raise InputError(f"{directory} holds no recordings. The kinds are: {', '.join(SUFFIXES)}.")
    sources = [([file.relative_to(directory).as_posix()], partial(read_channels, file)) for file in files]
    return _print_channels(["file"], sources, console)


def _read_entry(entry: Entry) -> list[Channel]:
    """Where a row chooses nothing, the audit file may, so all that the file holds is shown."""
    return (
        infer_domain(entry).read_selected_channels() if entry.variables or entry.channels else entry.read_all_channels()
    )


def _inspect_labelled_file(path: Path, console: Console) -> bool:
    examples = read_labelled(path)
    rate = f"at {examples.rate:g} Hz" if examples.rate else "with no sample rate"
    console.print(Text(f"{path.name}: {len(examples.x):,} ready-made examples shaped {examples.x.shape[1:]}, {rate}."))
    counts = Counter(examples.labels)
    console.print(_build_table(["label", "examples"], ([label, f"{count:,}"] for label, count in counts.items())))
    return True


def _inspect_audit_file(path: Path, console: Console) -> bool:
    """Print the data set that the audit would use. Only this function imports torch."""
    from shaketable.harness.config.alarm_rules import load_audit_data
    from shaketable.harness.config.audit_file import AuditFile
    from shaketable.harness.config.user_code import use_import_directory

    file = AuditFile.from_path(path)
    with use_import_directory(path.parent):
        data = load_audit_data(file, file.data.bind_options(path.parent, seed=file.all_seeds[0]))
    parts = {"train": data.train, "validation": data.validation, "test": data.test}
    if not data.is_regression:
        headings = ["class", "healthy"]
        rows = [
            [name, "yes" * (index in data.healthy), *(f"{int((part.y == index).sum()):,}" for part in parts.values())]
            for index, name in enumerate(data.classes)
        ]
    else:
        headings, rows = [""], [["examples", *(f"{len(part):,}" for part in parts.values())]]
    console.print(Text(data.description))
    console.print(Text(f"Recordings: {join_names(data.recordings) or 'not named'}."))
    console.print(Text(f"An example is shaped {tuple(data.test.x.shape[1:])}."))
    console.print(_build_table([*headings, *parts], rows))
    return True


def _print_channels(headings: Sequence[str], sources: Iterable[Source], console: Console) -> bool:
    rows, problems = [], []
    for cells, read in sources:
        try:
            channels = read()
        except InputError as error:
            problems.append(str(error))
            continue
        channel_counts: Counter[str] = Counter()
        for channel in channels:
            name = f"{channel_counts[channel.variable]} {channel.name}".strip()
            channel_counts[channel.variable] += 1
            rows.append([*cells, channel.variable, name, *_format_statistics(channel)])
            if problem := channel.validation_error:
                problems.append(f"{cells[0]}: {channel.variable or 'channel'} {name} cannot be used: {problem}.")
    if rows:
        console.print(_build_table([*headings, "variable", "channel", *STATISTIC_HEADINGS], rows))
    for problem in problems:
        _print_problem(problem, console)
    return not problems


def _format_statistics(channel: Channel) -> list[str]:
    """Return the cells under ``STATISTIC_HEADINGS``. The RMS is about the mean, as in a budget."""
    samples, rate = len(channel.values), channel.rate
    rms = "" if channel.validation_error else f"{channel.values.std():.4g}"
    if (axis := channel.frequencies) is not None and len(axis):
        return ["", str(samples), "", rms, f"{axis[0]:g} to {axis[-1]:g}"]
    return [f"{rate:g}" if rate else "not stated", str(samples), f"{samples / rate:.4g}" if rate else "", rms, ""]


def _build_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Cells are ``Text``, so that a name such as ``accel [g]`` is not taken for markup. Empty columns are left out."""
    columns = [column for column in zip(headings, *rows, strict=True) if any(column[1:])]
    table = Table(
        *(Column(name, overflow="fold", no_wrap=name in STATISTIC_HEADINGS) for name, *_ in columns),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in zip(*(cells for _, *cells in columns), strict=True):
        table.add_row(*map(Text, row))
    return table


def _print_problem(message: str, console: Console) -> None:
    console.print(Text.assemble(("problem: ", "bold red"), message), soft_wrap=True)
