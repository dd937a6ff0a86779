"""A `Cluster` for plans, which need one process each on this machine and no Ray."""

import os
import queue
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from orchestrator.cluster.node import spare
from orchestrator.cluster.node.preload import Preload
from orchestrator.cluster.node.processes import RankProcess
from orchestrator.cluster.node.supervise import supervise
from orchestrator.cluster.node.workspace import Share, Workspace
from orchestrator.core.options import EAGER
from orchestrator.core.spec import Spec
from orchestrator.core.task import Finished, Placed, Task
from orchestrator.host import machine

_MOST_AT_ONCE = 8


class LocalPlanner:
    grows = oversubscribed = False

    def __init__(self, workspace: Workspace) -> None:
        self.machines = [machine.describe()]
        self.shapes: list[tuple[float, float]] = []
        self._workspace, self._cores = workspace, sorted(os.sched_getaffinity(0))
        self._server = spare.claim()
        self._server.load(Preload(workspace.preload))
        self._pool = ThreadPoolExecutor(min(len(self._cores), _MOST_AT_ONCE))
        self._events: queue.Queue[Placed | Finished | Exception] = queue.Queue()
        self._stopped = threading.Event()

    def start(self, task: Task) -> None:
        self._server.wait_until_ready()
        self._pool.submit(self._run, task)

    def next_event(self) -> Placed | Finished:
        if isinstance(event := self._events.get(), Exception):
            raise event
        return event

    def stop(self) -> None:
        self._stopped.set()
        self._pool.shutdown(cancel_futures=True)
        self._server.close()

    def _run(self, task: Task) -> None:
        try:
            self._events.put(Placed(task))
            share = Share(task, 0, range(task.spec.world_size), [], ("127.0.0.1", 0))
            launch = self._workspace.launch(share, 0, self._cores, {})
            with tempfile.TemporaryDirectory(prefix="plan-", ignore_cleanup_errors=True) as scratch:
                rank = RankProcess(self._server, replace(launch, scratch=scratch), None)
                outcome = supervise([rank], task.spec.timeout, self._stopped)
            self._events.put(Finished(task, outcome))
        except Exception as error:
            self._events.put(error)


@contextmanager
def local_planner(specs: Sequence[Spec]) -> Iterator[LocalPlanner]:
    uncompiled = [spec.captured_as(EAGER) for spec in specs]
    planner = LocalPlanner(Workspace.here(uncompiled, {}))
    try:
        yield planner
    finally:
        planner.stop()
