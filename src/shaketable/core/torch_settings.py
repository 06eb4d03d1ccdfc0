"""The process-wide torch settings that every entry point runs under, whatever the caller's are."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

import torch

POLL_SECONDS = 0.1
MAX_WAIT_FRACTION = 0.2
"""Of the elapsed time. Threads that wait longer than this for a core, in total, indicate contention."""
MAX_HEAP_BLOCK_BYTES = 2**25 - 2**16
"""Just under the largest block that raises the thresholds of glibc."""
PARALLEL_ELEMENT_COUNT = 2**17
"""Above torch's grain size, so that an operation on a tensor of this size starts a thread pool."""


@contextmanager
def configure_torch() -> Iterator[None]:
    """Enables autograd and full float32 arithmetic, and restores the caller's settings on exit."""
    _retain_freed_memory()
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        _use_full_float32(),
        set_cudnn_flags(deterministic=True, benchmark=False),  # no algorithm is selected by timing
        limit_busy_waiting(),
    ):
        yield


def _retain_freed_memory() -> None:
    """Makes glibc reuse the memory of one step's tensors in the next. Page faults otherwise double a step's time.

    glibc returns freed memory to the system above a threshold, which rises to twice the size of the largest block
    freed so far (``M_MMAP_THRESHOLD`` in mallopt(3)). This block is never written, so it occupies no memory.
    """
    torch.empty(MAX_HEAP_BLOCK_BYTES, dtype=torch.uint8, device="cpu")


@contextmanager
def set_cudnn_flags(**flags: bool) -> Iterator[None]:
    """Unlike ``torch.backends.cudnn.flags``, it leaves the other flags and the precision as they are."""
    original_flags = {name: getattr(torch.backends.cudnn, name) for name in flags}
    try:
        for name, value in flags.items():
            setattr(torch.backends.cudnn, name, value)
        yield
    finally:
        for name, value in original_flags.items():
            setattr(torch.backends.cudnn, name, value)


@contextmanager
def _use_full_float32() -> Iterator[None]:
    """TF32, the default for CUDA convolutions, moves scores by more than the rounding error that the proofs allow for.

    torch has a legacy and a per-operator interface to these settings, and raises if it reads them when they disagree.
    So both are set, and only the per-operator one is read.
    """
    backends: Any = torch.backends
    operators = (
        *(backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul),
        *(backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul),
    )

    def set_precisions(precisions: list[str]) -> None:
        cudnn_conv, _, cuda_matmul, _, _, cpu_matmul = precisions
        backends.cudnn.allow_tf32 = cudnn_conv == "tf32"
        torch.set_float32_matmul_precision(
            "medium" if cpu_matmul == "bf16" else "high" if cuda_matmul == "tf32" else "highest"
        )
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision

    original_precisions = [operator.fp32_precision for operator in operators]
    set_precisions(["ieee"] * len(operators))
    try:
        yield
    finally:
        set_precisions(original_precisions)


@contextmanager
def limit_busy_waiting() -> Iterator[None]:
    """Makes torch's threads sleep between operations, from the first contention until the context exits.

    GNU OpenMP, which torch uses on Linux, spins at the end of each parallel operation until every thread arrives. If
    one of them is descheduled, each operation costs a whole time slice. Lowering the thread count would change the
    rounding of sums, and so make results depend on the load. ``OMP_WAIT_POLICY`` is read only when torch is imported.

    The runtime does sleep instead of spinning once it manages more threads than there are CPUs (see ``GOMP_SPINCOUNT``
    in the libgomp manual). So idle thread pools are added when there is contention. They would slow an idle machine.
    """
    thread_count, finished = torch.get_num_threads(), Event()
    if thread_count > 1 and Path("/proc/self/schedstat").exists():
        Thread(target=_monitor_contention, args=(thread_count, finished), daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _monitor_contention(thread_count: int, finished: Event) -> None:
    previous_time, previous_wait = time.monotonic(), _read_wait_seconds()
    while not finished.wait(POLL_SECONDS):
        current_time, current_wait = time.monotonic(), _read_wait_seconds()
        if current_wait - previous_wait > MAX_WAIT_FRACTION * (current_time - previous_time):
            # Each pool adds thread_count - 1 managed threads, and torch already has one pool.
            for _ in range(max(1, (len(os.sched_getaffinity(0)) - 1) // (thread_count - 1))):
                Thread(target=_hold_idle_pool, args=(finished,), daemon=True).start()
            return
        previous_time, previous_wait = current_time, current_wait


def _hold_idle_pool(finished: Event) -> None:
    torch.ones(PARALLEL_ELEMENT_COUNT).neg_()
    finished.wait()


def _read_wait_seconds() -> float:
    """Return the total time that this process's threads have been runnable without a core."""
    nanoseconds = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has exited
            nanoseconds += int((task / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9
