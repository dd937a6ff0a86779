"""Watching the ranks of one run on one node until they end, fail or run out of time."""

import select
import threading
import time
from dataclasses import asdict

from orchestrator.cluster.node import blame
from orchestrator.cluster.node.processes import RankProcess
from orchestrator.core.task import Failure, Outcome
from orchestrator.host import fingerprints, redaction

# How long a broken collective waits for the failure that caused it.
GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.2
_STACK_SECONDS = 0.3
_KILL_SECONDS = 20.0


def supervise(ranks: list[RankProcess], timeout: float, aborted: threading.Event) -> Outcome:
    outcome = Outcome()
    failures: list[Failure] = []
    running = list(ranks)
    oom_kills = blame.oom_kills()
    deadline = time.monotonic() + timeout
    try:
        while running and not aborted.is_set() and all(f.secondary for f in failures):
            if (left := deadline - time.monotonic()) <= 0:
                if not failures:
                    failures.append(blame.hang(_stacks(running), timeout))
                break
            for process in _ended(running, min(left, _POLL_SECONDS)):
                running.remove(process)
                if failure := _collect(process, outcome, oom_kills):
                    failures.append(failure)
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    finally:
        for process in running:
            process.kill()
        for process in ranks:
            if process in running:
                _ended([process], _KILL_SECONDS)
            if log := process.log():
                outcome.logs[process.rank] = redaction.redact(log)
            process.close()
    if failure := blame.first_cause(failures):
        outcome.failure = Failure(**redaction.redact(asdict(failure)))
    return outcome


def _ended(processes: list[RankProcess], seconds: float) -> list[RankProcess]:
    poll = select.poll()
    for process in processes:
        poll.register(process, select.POLLIN)
    ready = dict(poll.poll(seconds * 1000))
    return [process for process in processes if process.fileno() in ready]


def _collect(process: RankProcess, outcome: Outcome, oom_kills: int) -> Failure | None:
    code, sent = process.exit_code(), process.report()
    if sent is None:
        oom_killed = blame.oom_kills() > oom_kills
        return blame.death(
            process.rank, code, process.stack(), process.log(), oom_killed=oom_killed
        )
    redaction.adopt(sent["secrets"])
    outcome.sources = fingerprints.merged(outcome.sources, sent["sources"])
    if sent["failure"]:
        return Failure(**sent["failure"])
    outcome.reports[process.rank] = sent["report"]
    return None


def _stacks(running: list[RankProcess]) -> dict[int, str]:
    for process in running:
        process.ask_for_stack()
    time.sleep(_STACK_SECONDS)
    return {process.rank: process.stack() for process in running}
