"""The driver's `Cluster`, on Ray: a thread for each run."""

import queue
import threading
import time
from collections import Counter, defaultdict
from typing import Any

from orchestrator.cluster.ray.connection import THREADS, answers, head_address
from orchestrator.cluster.ray.fleet import Fleet
from orchestrator.cluster.ray.gang import Gang
from orchestrator.core.errors import ClusterError, HeadLost
from orchestrator.core.task import Finished, Placed, Task, Waiting

_STOP_SECONDS = 30.0
_QUIET_SECONDS = 3.0
_HEAD_ATTEMPTS = 3


class RayCluster:
    def __init__(self, fleet: Fleet, patience: float) -> None:
        self._fleet, self._patience = fleet, patience
        self._head, self.head_is_lost = head_address(), False
        self._events: queue.Queue[Placed | Waiting | Finished | Exception] = queue.Queue()
        self._cancelled = threading.Event()
        self._threads: list[threading.Thread] = []
        self.machines = fleet.machines()
        self.shapes = [(machine["cpus"], machine["gpus"]) for machine in self.machines]
        self.grows = fleet.grows
        self.oversubscribed = _is_oversubscribed(self.machines)

    def start(self, task: Task) -> None:
        name = f"{THREADS}-{task.name}"
        thread = threading.Thread(target=self._run, args=(task,), name=name, daemon=True)
        self._threads = [*(old for old in self._threads if old.is_alive()), thread]
        thread.start()

    def next_event(self) -> Placed | Waiting | Finished:
        event = None
        while event is None:
            try:
                event = self._events.get(timeout=_QUIET_SECONDS)
            except queue.Empty:
                self._check_head()
            self._fleet.retire_idle()
        if isinstance(event, Exception) or (isinstance(event, Finished) and event.outcome.failure):
            self._check_head()  # such a failure is not the trial's
        if isinstance(event, Exception):
            raise ClusterError(f"Ray failed: {type(event).__name__}: {event}") from event
        return event

    def stop(self) -> None:
        self._cancelled.set()
        if not self.head_is_lost and answers(self._head):
            deadline = time.monotonic() + _STOP_SECONDS
            for thread in self._threads:
                thread.join(max(0, deadline - time.monotonic()))
            self._fleet.close()

    def _check_head(self) -> None:
        """Left alone, Ray would block for a minute and then end this process without a word."""
        for _ in range(_HEAD_ATTEMPTS):
            if answers(self._head):
                return
            time.sleep(1)
        self.head_is_lost = True
        raise HeadLost(
            f"the Ray head at {self._head} stopped answering. Finished trials are stored, and "
            "the same command resumes"
        )

    def _run(self, task: Task) -> None:
        try:
            outcome = Gang(
                task, self._fleet, self._patience, self._events.put, self._cancelled
            ).run()
            self._events.put(Finished(task, outcome))
        except Exception as error:
            self._events.put(error)


def _is_oversubscribed(machines: list[dict[str, Any]]) -> bool:
    """Several nodes may share one host."""
    cpus, cores = Counter[str](), defaultdict[str, set[int]](set)
    for machine in machines:
        cpus[machine["host"]] += machine["cpus"]
        cores[machine["host"]].update(machine["allowed_cores"])
    return any(count > len(cores[host]) for host, count in cpus.items())
