"""Limits on input sizes, as listed in docs/large-audits.md, and the chunk size for large inputs."""

from collections.abc import Sequence
from decimal import Decimal
from math import prod
from typing import NamedTuple

from shaketable.errors import InputError


class Limit(NamedTuple):
    maximum: int
    unit: str
    advice: str

    def check_amount(self, amount: float) -> None:
        """Raise ``InputError`` if ``amount`` exceeds the limit. Call it before allocating anything of that size."""
        if amount > self.maximum:
            raise InputError(f"{Decimal(amount):,.0f} {self.unit} is over the limit of {self.maximum:,}. {self.advice}")


VALUES = Limit(2**32, "values in all", "Use less data, or audit it in parts.")
EXAMPLES = Limit(2**28, "examples", "Use fewer, or audit them in parts.")
WINDOW = Limit(2**29, "values in one example", "Use a shorter window.")
CLASSES = Limit(2**17, "classes", "Labels name classes, or count them from 0.")

FILES = Limit(100_000, "files", "Use fewer, longer recordings.")
RECORDED = Limit(2**30, "samples in the recordings", "List fewer of them, or lower the rate.")
FILE = Limit(2**31, "bytes in one file", "Split it.")
NESTED = Limit(2**34, "bytes in a file's structs and cells", "Split it.")
MANIFEST = Limit(2**26, "bytes in a manifest", "List fewer files.")
COLUMNS = Limit(20_000, "cells in a row", "Write one sample on each line.")
UPSAMPLING = Limit(50, "times a file's own rate", "If a time column is not in seconds, head it like 'time (ms)'.")
RESAMPLING = Limit(200_000, "times from one rate to the other", "Rates are in hertz.")

ENDLESS_ADVICE = "If it is endless, give a finite part of it. Otherwise give arrays, or a Dataset with a length."
STREAMED_EXAMPLES = Limit(2**20, "examples from an IterableDataset", ENDLESS_ADVICE)
STREAMED_VALUES = Limit(2**28, "values from an IterableDataset", ENDLESS_ADVICE)
REPEATED_INDICES = Limit(2**20, "more indices from a sampler than its dataset has", ENDLESS_ADVICE)

WEIGHTS = Limit(2**31, "weights in the attack's network", "Use a shorter window, or narrower layers.")


def check_examples(shape: Sequence[int]) -> None:
    EXAMPLES.check_amount(shape[0])
    WINDOW.check_amount(prod(shape[1:]))
    VALUES.check_amount(prod(shape))


MAX_LOOP_ITERATIONS = 4096
"""The iterations of a loop in a model file that are unrolled for its translation."""


def compute_chunk_size(shape: Sequence[int], max_elements: int = 2**18) -> int:
    """Return the number of examples per chunk: at least 1, and otherwise at most ``max_elements`` elements in all."""
    return max(1, max_elements // max(1, prod(shape[1:])))
