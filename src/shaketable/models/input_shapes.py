"""Fits examples shaped (channels, time) to the input shape that a model file declares."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

from shaketable.records.formatting import format_count

DeclaredShape = Sequence[int | None]
"""A shape in which None matches any size."""


def describe_mismatch(example_shape: tuple[int, ...], declared: DeclaredShape) -> str:
    """Return the error text that gives both shapes, and the window or channel count that would match."""
    expected = ", ".join(str(size or ("any" if axis else "examples")) for axis, size in enumerate(declared))
    actual = ", ".join(map(str, ("examples", *example_shape)))
    message = f"takes input shaped ({expected}), and the data is shaped ({actual})."
    sizes = sorted(size for size in declared[1:] if size)
    if not sizes or None in declared[1:]:
        return message
    channels, is_flat = math.prod(example_shape[:-1]), len(sizes) == 1
    window = sizes[0] // channels if is_flat and sizes[0] % channels == 0 else sizes[-1]
    if window != example_shape[-1]:
        message += f" If it reads waveforms, set window = {window}."
    if (expected_channels := math.prod(sizes) // window) != channels:
        message += f" It seems to read {format_count(expected_channels, 'channel')}, not {channels}."
    return message


def match_shapes(example_shape: tuple[int, ...], declared: DeclaredShape) -> Iterator[tuple[tuple[int, ...], bool]]:
    """Yield (shape, channels_last) for the matches that differ only by unit axes, channel order or flattening."""
    sizes = tuple(size for size in example_shape if size > 1)
    candidates = [(example_shape, False), *((shape, False) for shape in _insert_unit_axes(sizes, len(declared)))]
    if len(sizes) > 1 and example_shape[0] > 1:
        candidates += [(shape, True) for shape in _insert_unit_axes((*sizes[1:], sizes[0]), len(declared))]
    for shape, channels_last in [*candidates, ((math.prod(example_shape),), False)]:
        if len(shape) == len(declared) and all(fixed in (None, n) for fixed, n in zip(declared, shape, strict=True)):
            yield shape, channels_last


def _insert_unit_axes(sizes: tuple[int, ...], rank: int) -> Iterator[tuple[int, ...]]:
    for axes in combinations(range(rank), len(sizes)):
        yield tuple(sizes[axes.index(axis)] if axis in axes else 1 for axis in range(rank))
