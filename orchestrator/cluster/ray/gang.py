"""One run: reserve a placement group, start its ranks through the agents, release it."""

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.node import blame
from orchestrator.cluster.node.supervise import GRACE_SECONDS
from orchestrator.cluster.node.workspace import Share
from orchestrator.cluster.ray.agent import gpus_of_this_bundle
from orchestrator.cluster.ray.fleet import ANSWER_SECONDS, Fleet
from orchestrator.cluster.ray.placement import Bundle, DoesNotFit
from orchestrator.cluster.ray.reservation import Reservation
from orchestrator.core.task import Failure, Outcome, Placed, Task, Waiting
from orchestrator.host import fingerprints

_POLL_SECONDS = 0.5
# Beyond a run's own timeout: a cold import of torch, and ending the ranks.
_SILENCE_SECONDS = 120.0
_ABORT_SECONDS = 5.0


@dataclass(frozen=True)
class _Member:
    node_id: str
    agent: Any


class Gang:
    def __init__(
        self,
        task: Task,
        fleet: Fleet,
        patience: float,
        notify: Callable[[Placed | Waiting], None],
        cancelled: threading.Event,
    ) -> None:
        self._task, self._fleet = task, fleet
        self._notify, self._cancelled = notify, cancelled
        self._name = f"orchestrator-{task.name}-{uuid.uuid4().hex[:8]}"
        self._reservation = Reservation(task.spec, fleet, patience, cancelled)

    def run(self) -> Outcome:
        ledger = self._fleet.ledger
        try:
            outcome = self._run()
        except DoesNotFit as reason:
            outcome = Outcome(failure=Failure("unschedulable", str(reason)))
        except RayError as error:
            outcome = Outcome(failure=_failure_of(error))
        finally:
            self._reservation.release()
            neighbours = ledger.release(self._name)
        return replace(outcome, neighbours=neighbours)

    def _run(self) -> Outcome:
        by_node = self._reservation.acquire(
            lambda reason: self._notify(Waiting(self._task, reason, may_grow=self._fleet.grows))
        )
        if by_node is None:
            return Outcome(failure=Failure("lost", "the sweep was stopped"))
        held = {node_id: bundle.resources for node_id, bundle in by_node.items()}
        self._fleet.ledger.hold(self._name, self._task.spec.id, held)
        self._notify(Placed(self._task))
        return self._gather(self._start(by_node))

    def _start(self, by_node: dict[str, Bundle]) -> dict[Any, _Member]:
        """Returns each node's pending outcome."""
        members = [_Member(node_id, self._fleet.agent(node_id)) for node_id in by_node]
        split = [bundle.ranks for bundle in by_node.values()]
        gpus = [self._gpus(index, ranks) for index, ranks in enumerate(split)]
        master = ray.get(members[0].agent.listen.remote(self._name), timeout=ANSWER_SECONDS)
        pending = {}
        for index, member in enumerate(members):
            ranks = range(sum(split[:index]), sum(split[: index + 1]))
            share = Share(self._task, index, ranks, gpus[index], master, len(members))
            pending[member.agent.run.remote(self._name, share)] = member
        return pending

    def _gpus(self, index: int, count: int) -> list[str]:
        if not self._task.spec.on_gpus or self._reservation.group is None:
            return []
        where = PlacementGroupSchedulingStrategy(self._reservation.group, index)
        return ray.get(
            _gpus_of_bundle.options(num_gpus=count, scheduling_strategy=where).remote(),
            timeout=_SILENCE_SECONDS,
        )

    def _gather(self, pending: dict[Any, _Member]) -> Outcome:
        parts: list[Outcome] = []
        deadline = time.monotonic() + self._task.spec.timeout + _SILENCE_SECONDS
        while pending and time.monotonic() < deadline and not self._cancelled.is_set():
            for ready in ray.wait(list(pending), timeout=_POLL_SECONDS)[0]:
                parts.append(self._part(ready, pending.pop(ready)))
                if failure := parts[-1].failure:
                    grace = GRACE_SECONDS if failure.secondary else 0
                    deadline = min(deadline, time.monotonic() + grace)
        if pending:
            parts += self._abort(pending)
        return Outcome(
            reports={rank: report for part in parts for rank, report in part.reports.items()},
            failure=blame.first_cause(part.failure for part in parts),
            logs={rank: log for part in parts for rank, log in part.logs.items()},
            machines=sorted((m for p in parts for m in p.machines), key=lambda m: m["ranks"]),
            shared_cores=any(part.shared_cores for part in parts),
            sources=fingerprints.merged(*(part.sources for part in parts)),
        )

    def _part(self, ready: Any, member: _Member) -> Outcome:
        try:
            return ray.get(ready)
        except RayError as error:
            self._fleet.suspect(member.node_id, silent=False)
            return Outcome(failure=_failure_of(error))

    def _abort(self, pending: dict[Any, _Member]) -> list[Outcome]:
        for member in pending.values():
            member.agent.abort.remote(self._name)
        ended, silent = ray.wait(list(pending), num_returns=len(pending), timeout=_ABORT_SECONDS)
        parts = [self._part(ready, pending[ready]) for ready in ended]
        for member in (pending[unanswered] for unanswered in silent):
            self._fleet.suspect(member.node_id, silent=True)
            lost = Failure("lost", f"node {member.node_id[:8]} stopped answering", retry=True)
            parts.append(Outcome(failure=lost))
        # Whatever came of the others, this run is not whole.
        return [*parts, Outcome(failure=Failure("lost", "the run was ended early", secondary=True))]


# max_calls=0 keeps the worker: Ray would start a new one for each task that holds a GPU.
_gpus_of_bundle = ray.remote(num_cpus=0, max_calls=0, max_retries=0)(gpus_of_this_bundle)


def _failure_of(error: RayError) -> Failure:
    if isinstance(error, OutOfMemoryError):
        # The agent is all that Ray sees, so every run on the node ends with it.
        message = "the node ran out of memory, and Ray ended its processes"
        return Failure("oom", message, retry=True)
    if isinstance(error, RayTaskError):
        return Failure("error", str(error.cause))
    cause = str(error).strip().splitlines()[0]
    return Failure("lost", f"a node or its agent died: {cause}", retry=True)
