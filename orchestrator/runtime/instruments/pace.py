"""The timed steps once more, taking turns with the pacer, so that `compare` can allow for drift."""

import math
import multiprocessing
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean

from orchestrator.core.options import CPU
from orchestrator.core.reports import Pace
from orchestrator.core.task import Task
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.instruments.pacer import Pacer
from orchestrator.runtime.trainer import Trainer

# The first step after the pacer's turn finds the caches cold, which a shorter turn would not hide.
_TURN_SECONDS = 0.01
_MOST_TURNS = 50
_MOST_STRETCHES = 5


def wants_pace(task: Task) -> bool:
    spec = task.spec
    timed_on_cpu = (task.kind, spec.kind, spec.device) == ("measure", "model", CPU.name)
    return timed_on_cpu and spec.measure.repeats > 1 and spec.measure.pace_seconds > 0


def measure_pace(
    trainer: Trainer,
    take: Callable[[int], list[float]],
    timed: range,
    seconds: float,
    pacer: Pacer,
) -> Pace | None:
    """`take` takes so many steps and returns their durations. The `timed` ones took `seconds`."""
    # A loader's workers would get ahead during the pacer's turns.
    fits = seconds <= trainer.spec.measure.pace_seconds and not multiprocessing.active_children()
    wanted = min(max(1, round(seconds / _TURN_SECONDS)), len(timed), _MOST_TURNS)
    if not (count := distributed.all_min(wanted if fits else 0, trainer.device)):
        return None
    turns: list[list[float]] = []
    busy = 0.0
    with trainer.rewound(timed.start):
        trainer.feed.prepare(timed)
        paces = [pacer()]
        for start, end in _parts(len(timed), count):
            before = time.process_time()
            turns.append(take(end - start))
            busy += time.process_time() - before
            paces.append(pacer())
    stretches = [
        _stretch(turns[start:end], paces[start : end + 1])
        for start, end in _parts(count, min(count, _MOST_STRETCHES))
    ]
    return {"busy": min(1.0, busy / sum(map(sum, turns))), "stretches": stretches}


def _parts(total: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise(math.ceil(total * part / count) for part in range(count + 1)))


def _stretch(turns: list[list[float]], paces: list[dict[str, float]]) -> dict[str, float]:
    steps = [seconds for turn in turns for seconds in turn]
    around_each_turn = [pace for pair in pairwise(paces) for pace in pair]
    means = {name: fmean(pace[name] for pace in around_each_turn) for name in paces[0]}
    return {"steps": len(steps), "step_time_s": fmean(steps), **means}
