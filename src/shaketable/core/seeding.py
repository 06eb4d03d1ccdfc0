"""Reproducible randomness that restores the caller's random state."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shaketable.core.reading import Reading

type SeedPart = str | int | float | tuple[SeedPart, ...]
"""Literals only, so that renaming a class or a function changes no seed."""


def derive_seed(*parts: SeedPart) -> int:
    """Return a 32-bit seed that depends only on ``parts``, and so not on the order of computations."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


@contextmanager
def seed_generators(seed: int) -> Iterator[torch.Generator]:
    """Yield a seeded generator. Also seed the global ones, which users' models use, and restore them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus):
        random.seed(seed)
        np.random.seed(derive_seed(seed))  # noqa: NPY002
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        try:
            yield torch.Generator().manual_seed(derive_seed(seed, "own"))
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def is_random(read: Callable[[], Reading]) -> bool:
    """Return whether repeated calls of ``read`` give different outputs, or draw from a global generator.

    Other threads, such as a Dask worker's, draw from Python's generator occasionally. A model does so on every call.
    """

    def call_and_check_draw() -> tuple[Reading, bool]:
        state = random.getstate()
        return read(), random.getstate() != state

    initial_states = _get_array_generator_states()
    (first, drew), (second, drew_again) = call_and_check_draw(), call_and_check_draw()
    is_repeatable = all(
        left is None or right is None or left.allclose(right, 1e-6, 0, equal_nan=True)
        for left, right in zip(first, second, strict=True)
    )
    return (
        not is_repeatable
        or _get_array_generator_states() != initial_states
        or (drew and drew_again and all(call_and_check_draw()[1] for _ in range(16)))
    )


def _get_array_generator_states() -> object:
    _, key, position, *_ = np.random.get_state()  # noqa: NPY002
    states = torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())
    return np.asarray(key).tobytes(), position, [state.numpy().tobytes() for state in states]
