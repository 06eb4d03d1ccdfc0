"""Shortens the start of a command. This module must not import torch."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

MALLOC_OPTIONS = {"MALLOC_ARENA_MAX": 1, "MALLOC_MMAP_THRESHOLD_": 2**25, "MALLOC_TRIM_THRESHOLD_": 2**28}
"""They make glibc reuse freed memory. By default it is returned at once, and every large tensor causes page faults."""
THREAD_OPTIONS = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), 1)
"""Dask's defaults for a worker process. They also keep the fork server free of threads."""


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Exempt the objects of torch's import from every collection, including that at exit. They are never garbage."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def start_fork_server() -> None:
    """On Linux, make this process's Dask workers forks of one server, which now imports torch in parallel with it.

    It changes process-wide settings, so only a command calls it, and only before torch is imported.
    """
    if sys.platform != "linux" or "torch" in sys.modules:
        return
    from multiprocessing import forkserver

    original_environment = os.environ.copy()
    os.environ.update({name: str(value) for name, value in (MALLOC_OPTIONS | THREAD_OPTIONS).items()})
    forkserver.set_forkserver_preload([f"{__package__}.worker_imports"])
    try:
        forkserver.ensure_running()
    finally:
        os.environ.clear()
        os.environ.update(original_environment, DASK_DISTRIBUTED__WORKER__MULTIPROCESSING_METHOD="forkserver")
