"""How long a sweep's trials will still take, going by the runs so far."""

import math
import time

from orchestrator.core.task import Task


class Forecast:
    def __init__(self) -> None:
        # Where the work has an end that is known.
        self.deadline = math.inf
        self._trials = self._finished = 0
        # The share that is done, of each trial that has begun.
        self._shares: dict[str, float] = {}
        # When the first run ended, and the trials' worth that was done by then. The wait for that
        # run includes loading torch, which does not recur.
        self._first: tuple[float, float] | None = None

    def expect(self, trials: int) -> None:
        self._trials = trials

    def task_finished(self, task: Task, *, is_a_trials: bool) -> None:
        if task.kind == "measure" and is_a_trials:
            # Verification counts as one run, between the first and the second.
            spec = task.spec
            parts = task.repeat + 1 + (spec.verify and task.repeat > 0)
            self._shares[spec.id] = min(1.0, parts / (spec.measure.repeats + spec.verify))
        self._first = self._first or (time.monotonic(), self._done)

    def trial_finished(self, id_: str) -> None:
        self._shares.pop(id_, None)
        self._finished += 1

    def seconds_left(self) -> float | None:
        """None until there is something to go by."""
        if self._first is None or self._finished >= self._trials:
            return None
        since, before = self._first
        done, left = self._done - before, self._trials - self._done
        return (time.monotonic() - since) * left / done if done > 0 and left > 0 else None

    @property
    def _done(self) -> float:
        return self._finished + sum(self._shares.values())
