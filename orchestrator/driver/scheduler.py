"""Runs many trials' tasks side by side, in order, without starving a large gang."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from orchestrator.core.task import Cluster, Failure, Finished, Outcome, Placed, Task, Waiting

T = TypeVar("T")
MOST_RETRIES = 2
_MOST_KEPT = 128
MOST_WAITING = 8
# A script's cohort, the round of repeats that it has reached, and its place among the scripts.
_Turn = tuple[int, int, int]


@dataclass(frozen=True)
class Request:
    task: Task
    # Other trials may ask for the same task: run it once and keep the outcome.
    keep: bool = False


# A trial as straight-line code: it yields what to run and is sent the outcome.
Script = Generator[Request, Outcome, T]


class Scheduler(Generic[T]):
    """One task at a time waits for resources, so nothing can overtake it. Where an autoscaler may
    add nodes, the next few wait with it so that their nodes start together, and only they can.

    The scripts of a cohort take turns, repeat by repeat, so that a machine's drift reaches them
    all alike. Cohorts go in order, so that trials keep finishing throughout a long sweep.
    """

    def __init__(
        self,
        cluster: Cluster,
        observe: Callable[[Placed | Waiting | Finished], None],
        cohort: int = 1,
    ) -> None:
        self._cluster, self._observe, self._cohort = cluster, observe, cohort
        self._ready: list[tuple[_Turn, Task]] = []
        self._waiters: dict[str, list[tuple[_Turn, Script[T]]]] = defaultdict(list)
        self._to_keep: set[str] = set()
        self._kept: dict[str, Outcome] = {}
        self._started: dict[str, Task] = {}
        self._retries: dict[str, list[Failure]] = {}
        # The tasks that wait for resources, by their number among those started.
        self._placing: dict[str, int] = {}
        self._growing: set[str] = set()
        self._starts = 0

    def run(self, scripts: Iterable[Script[T]]) -> Iterator[T]:
        """Yields each script's result as it ends. Scripts are drawn only as room comes free."""
        unstarted, drawn = iter(scripts), 0
        while True:
            while self._may_start():
                turn = (drawn // self._cohort, 0, drawn)
                is_next = not self._ready or turn < self._ready[0][0]
                if is_next and (script := next(unstarted, None)):
                    drawn += 1
                    yield from self._advance(turn, script, None)
                elif not (self._ready and self._start_next()):
                    break
            if not self._started:
                return
            event = self._cluster.next_event()
            self._observe(event)
            name = event.task.name
            if not isinstance(event, Waiting):
                self._placing.pop(name, None)
                self._growing.discard(name)
            elif event.may_grow:
                self._growing.add(name)
            if isinstance(event, Finished):
                del self._started[name]
                if self._retry(event):
                    continue
                if name in self._to_keep:
                    self._keep(name, event.outcome)
                for turn, script in self._waiters.pop(name):
                    yield from self._advance(turn, script, event.outcome)

    def _may_start(self) -> bool:
        oldest = min(self._placing.values(), default=self._starts)
        return self._placing.keys() <= self._growing and self._starts < oldest + MOST_WAITING

    def _keep(self, name: str, outcome: Outcome) -> Outcome:
        """The most recently used stay, so that memory does not grow with the sweep."""
        self._to_keep.discard(name)
        self._kept[name] = self._kept.pop(name, outcome)
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return outcome

    def _retry(self, event: Finished) -> bool:
        name, failure = event.task.name, event.outcome.failure
        losses = self._retries.get(name, [])
        # A retry runs alone, so if it runs out of memory that is its own doing.
        most = 1 if failure and failure.status == "oom" else MOST_RETRIES
        if failure and failure.retry and len(losses) < most:
            self._retries[name] = [*losses, failure]
            heapq.heappush(self._ready, (self._waiters[name][0][0], event.task))
            return True
        if failure and failure.status == "unschedulable" and losses:
            cause = f"{losses[-1].message}; it cannot be retried: it {failure.message}"
            event.outcome.failure = Failure("lost", cause)
        event.outcome.retries = len(self._retries.pop(name, []))
        return False

    def _start_next(self) -> bool:
        task = self._ready[0][1]
        if self._started and any(map(self._needs_quiet, [task, *self._started.values()])):
            return False
        heapq.heappop(self._ready)
        self._started[task.name], self._placing[task.name] = task, self._starts
        self._starts += 1
        self._cluster.start(task)
        return True

    def _needs_quiet(self, task: Task) -> bool:
        """A run that killed its node must not take others along again. And without cores of its
        own, a compiler would slow whatever is being timed.
        """
        return task.name in self._retries or (self._cluster.oversubscribed and task.spec.compiles)

    def _advance(self, turn: _Turn, script: Script[T], outcome: Outcome | None) -> Iterator[T]:
        try:
            request = next(script) if outcome is None else script.send(outcome)
            while (name := request.task.name) in self._kept:
                request = script.send(self._keep(name, self._kept[name]))
        except StopIteration as end:
            yield end.value
            return
        turn = (turn[0], max(turn[1], request.task.repeat), turn[2])
        if request.keep:
            self._to_keep.add(name)
        if name not in self._waiters:
            heapq.heappush(self._ready, (turn, request.task))
        self._waiters[name].append((turn, script))
