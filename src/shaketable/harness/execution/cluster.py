"""Runs tasks on Dask workers. Every input is sent with the task, so no shared file system is required.

Everything is sent as bytes, because the Dask scheduler unpickles what passes through it and has no user code.
"""

import logging
import pickle
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from warnings import catch_warnings

import torch

from shaketable.core.torch_settings import configure_torch
from shaketable.errors import InputError, import_extra, translate_write_errors
from shaketable.harness.config.user_code import compute_package_key, use_import_directory
from shaketable.harness.execution.dispatch import ReadyTasks
from shaketable.harness.execution.plan import Plan
from shaketable.harness.execution.scheduler import TaskQueue
from shaketable.harness.execution.startup import MALLOC_OPTIONS
from shaketable.harness.execution.tasks import Task, TaskOutput
from shaketable.harness.execution.worker import ModelCheckpoint, TaskWorker
from shaketable.harness.runner.inputs import resolve_device
from shaketable.harness.storage.task_cache import CacheKey
from shaketable.harness.storage.task_results import Failure
from shaketable.records.messages import Message

logger = logging.getLogger("shaketable")

WORKER_TIMEOUT_SECONDS = 600
"""How long to wait for the first worker, which may be in a batch queue."""


class WorkerPayload(NamedTuple):
    """What a worker loads before its first task."""

    run_id: str
    package_key: CacheKey
    base_directory: Path
    files: dict[str, bytes]
    """The user's code and the files that it reads, by their path relative to ``base_directory``."""
    pickled_plan: bytes
    device: str | None
    local_ranks: dict[str, int]
    """The index of each worker address among the workers of its machine."""
    thread_count: int | None


class Cluster(ExitStack):
    """A lazy connection to a local cluster of ``worker_count`` processes, or to the scheduler at ``address``."""

    def __init__(self, plan: Plan, worker_count: int | None, address: str | None, device: str | None) -> None:
        super().__init__()
        self.plan, self.worker_count, self.address, self.device = plan, worker_count, address, device
        self._client: Any = None
        self._checkpoints: dict[ModelCheckpoint | None, Any] = {}
        self._addresses: list[str] = []
        self._ready_tasks = ReadyTasks(plan)

    def run_tasks(self, queue: TaskQueue) -> Iterator[tuple[Task, TaskOutput]]:
        """Submit a task only when a worker is idle, which is then where Dask runs it. Its queues ignore priorities.

        No task is restricted to that worker: Dask would never run it again if all workers died at once.
        """
        distributed = import_extra("distributed", "cluster")
        if self._client is None:
            self._connect_client(distributed)
        running: dict[Any, tuple[Task, Path, str]] = {}
        finished, ready = distributed.as_completed(loop=self._client.loop), self._ready_tasks
        while queue or ready or running:
            while queue:
                ready.add_task(*queue.popleft())
            try:
                idle_workers = self._list_idle_workers({address for *_, address in running.values()})
                while ready and idle_workers:
                    task, path = ready.pop_task(address := idle_workers.pop())
                    if isinstance(future := self._submit_task(task), Failure):
                        yield task, TaskOutput(future)
                    else:
                        running[future] = task, path, address
                        finished.add(future)
                if queue or not running:
                    continue
                task, path, _ = running.pop(future := next(finished))
                pickled_output, archive_bytes = future.result()
            except distributed.KilledWorker:
                yield task, TaskOutput(Failure("error", Message("worker-killed")))
                continue
            except (OSError, distributed.CancelledError) as error:
                raise InputError(f"The cluster disconnected ({error}). Run the same command to resume.") from error
            future.release()
            with translate_write_errors(path.parent):
                path.write_bytes(archive_bytes)
            yield task, pickle.loads(pickled_output)

    def _list_idle_workers(self, busy_workers: set[str]) -> list[str]:
        """Workers may join or restart during a run. While there is none, a task waits in Dask's scheduler."""
        self._addresses = sorted(self._client.nthreads()) or self._addresses
        return [address for address in self._addresses if address not in busy_workers]

    def _submit_task(self, task: Task) -> Any:
        """Return the future of ``task``, or a ``Failure`` if its model cannot be sent."""
        try:
            if task.checkpoint not in self._checkpoints:
                self._checkpoints[task.checkpoint] = self._upload_bytes(_pickle_object(task.checkpoint))
        except Exception as error:
            return Failure("error", Message("model-not-sent", error=str(error)))
        arguments = self._payload, self._checkpoints[task.checkpoint], _pickle_object(replace(task, checkpoint=None))
        return self._submit_call(_run_remote_task, *arguments)

    def _submit_call(self, function: Callable[..., object], *arguments: object, workers: str | None = None) -> Any:
        with catch_warnings(action="ignore", category=UserWarning):  # about the size of the arguments
            return self._client.submit(function, *arguments, pure=False, workers=workers)

    def _connect_client(self, distributed: Any) -> None:
        address, thread_count = self.address, None
        if self.worker_count:
            thread_count = max(1, torch.get_num_threads() // self.worker_count)
            allocator = {f"distributed.nanny.pre-spawn-environ.{name}": value for name, value in MALLOC_OPTIONS.items()}
            # The memory manager would drop an idle worker's copy of the payload, which its next task needs.
            memory_manager = {"distributed.scheduler.active-memory-manager.start": False}
            self.enter_context(import_extra("dask.config", "cluster").set(allocator | memory_manager))
            local_cluster = distributed.LocalCluster(
                n_workers=self.worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                memory_limit=0,
                silence_logs="ERROR",
            )
            address = self.enter_context(local_cluster)
        try:
            self._client = self.enter_context(distributed.Client(address, timeout=20, set_as_default=False))
            self._client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler with a worker responds at {address}: {error}") from error

        self._addresses, workers_by_host = sorted(self._client.nthreads()), defaultdict(list)
        for worker in self._addresses:
            workers_by_host[worker.rpartition(":")[0]].append(worker)
        ranks = {worker: rank for workers in workers_by_host.values() for rank, worker in enumerate(workers)}
        plan, directory = replace(self.plan, user_models={}), self.plan.base_directory
        local_paths = [path for path in plan.code.checksums if path.is_relative_to(directory)]
        files = {str(path.relative_to(directory)): path.read_bytes() for path in local_paths}
        identity = plan.run_key.digest, compute_package_key()
        payload = WorkerPayload(*identity, directory, files, _pickle_object(plan), self.device, ranks, thread_count)
        self._payload = self._upload_bytes(_pickle_object(payload))
        # Every worker imports torch and loads the data now, also if the first round has no task for it.
        self._warm_ups = [self._submit_call(_warm_up_worker, self._payload, workers=item) for item in self._addresses]
        self.callback(self._release_workers, payload.run_id)

    def _upload_bytes(self, contents: bytes) -> Any:
        """Return a future of ``contents``. Unlike scattered data, it survives the death of the worker that holds it."""
        return self._submit_call(bytes, contents)

    def _release_workers(self, run_id: str) -> None:
        try:
            self._client.run(_close_worker_context, run_id)
        except Exception as error:  # raising here would hide the error that ended the run
            logger.warning("The workers could not release this audit's data: %s: %s", type(error).__name__, error)


class _WorkerContext(ExitStack):
    """The state of one run in a Dask worker process."""

    def __init__(self, pickled_payload: bytes) -> None:
        super().__init__()
        self.pickled_payload, payload = pickled_payload, WorkerPayload(*pickle.loads(pickled_payload))
        if payload.package_key != compute_package_key():
            raise InputError("A worker has another version of shaketable. Install the same one everywhere.")
        dask_worker = import_extra("distributed", "cluster").get_worker()
        torch.set_num_threads(payload.thread_count or dask_worker.state.nthreads)
        device = resolve_device(payload.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", payload.local_ranks.get(dask_worker.address, 0) % torch.cuda.device_count())

        self.run_id, self.temporary_directory = payload.run_id, Path(self.enter_context(TemporaryDirectory()))
        directory, files = payload.base_directory, payload.files
        if not directory.is_dir() or not all(
            (directory / name).is_file() and (directory / name).read_bytes() == files[name] for name in files
        ):
            directory = self.temporary_directory / "code"
            for name, contents in files.items():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(contents)
        self.enter_context(use_import_directory(directory))
        try:
            plan: Plan = pickle.loads(payload.pickled_plan)
        except Exception as error:
            self.close()
            raise InputError(f"A worker cannot import the audit's code: {type(error).__name__}: {error}") from error
        self.worker = TaskWorker(plan, device)


_task_lock = threading.Lock()
"""Tasks seed the global generators, so a process runs one at a time, with all of its threads."""
_contexts: list[_WorkerContext] = []
"""The context of the current run, if there is one."""


def _load_context(payload: bytes) -> _WorkerContext:
    if _contexts and _contexts[0].pickled_payload != payload:
        _contexts.pop().close()
    if not _contexts:
        _contexts.append(_WorkerContext(payload))
    return _contexts[0]


def _warm_up_worker(payload: bytes) -> None:
    with _task_lock, configure_torch(), suppress(InputError):  # the first task raises it again
        _load_context(payload)


def _run_remote_task(payload: bytes, checkpoint: bytes, task: bytes) -> tuple[bytes, bytes]:
    """Return the pickled ``TaskOutput`` of the pickled ``task``, and the contents of its archive."""
    with _task_lock, configure_torch():
        context = _load_context(payload)
        worker, path = context.worker, context.temporary_directory / "task.npz"
        output = replace(pickle.loads(task), checkpoint=pickle.loads(checkpoint)).write_archive(worker, path)
        try:
            return _pickle_object(output), path.read_bytes()
        except Exception as error:
            return pickle.dumps(TaskOutput(Failure("error", Message("model-not-returned", error=str(error))))), b""


def _close_worker_context(run_id: str) -> None:
    if _task_lock.acquire(blocking=False):
        if _contexts and _contexts[0].run_id == run_id:
            _contexts.pop().close()
        _task_lock.release()


def _pickle_object(value: object) -> bytes:
    return bytes(import_extra("cloudpickle", "cluster").dumps(value))
