"""Selects the next task for an idle worker. The selection changes how long a run takes, and never its results."""

from bisect import insort
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from shaketable.attacks.scenario import Profile
from shaketable.harness.execution.plan import Plan
from shaketable.harness.execution.tasks import AttackTask, ProofTask, SearchTask, Task
from shaketable.harness.runner.searches import MINIMUM_SEARCH_NAME


class _ReadyTask(NamedTuple):
    task: Task
    path: Path
    affinity: Hashable


class ReadyTasks:
    """The tasks that wait for a worker.

    Those of an earlier round come first, since more tasks depend on them. Within a round the last comes first, since
    ``auto`` is listed last and takes longest. A worker takes a task whose auto-encoder or surrogate only other workers
    have trained if no other task is ready.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._entries: list[_ReadyTask] = []
        """In order of increasing priority."""
        self._workers_by_affinity = defaultdict[Hashable, set[str]](set)

    def __len__(self) -> int:
        return len(self._entries)

    def add_task(self, task: Task, path: Path) -> None:
        entry = _ReadyTask(task, path, _get_affinity(task, self._plan))
        insort(self._entries, entry, key=lambda entry: _rank_task(entry.task, entry.affinity))

    def pop_task(self, worker: str) -> tuple[Task, Path]:
        def is_preferred(index: int) -> bool:
            workers = self._workers_by_affinity[self._entries[index].affinity]
            return not workers or worker in workers

        task, path, affinity = self._entries.pop(next(filter(is_preferred, reversed(range(len(self)))), -1))
        if affinity is not None:
            self._workers_by_affinity[affinity].add(worker)
        return task, path


def _rank_task(task: Task, affinity: Hashable) -> int:
    """The last tasks of a run should be short and suit any worker. So those with an affinity precede the other
    searches, and so do proofs, which may be long, and the searches that proofs wait for."""
    if not isinstance(task, SearchTask):
        return 2 if isinstance(task, ProofTask) else 4
    if task.search.goal == "any" and task.search.attack in ("auto", MINIMUM_SEARCH_NAME):
        return 3  # the other goals reuse it
    return 2 if task.search.attack == "auto" else 0 if affinity is None else 1


def _get_affinity(task: Task, plan: Plan) -> Hashable:
    """Return a key that is equal for tasks which reuse an attacker's model in a worker's memory, or None."""
    if not isinstance(task, AttackTask) or task.search.attack not in plan.attacks:
        return None
    profile = Profile.from_attack(task.get_attack(plan))
    attack = "transfer" if profile.access == "none" else task.search.attack if profile.scope == "universal" else None
    return attack and (attack, task.setting.seed, task.setting.threat.at)
