"""The reference's losses over the steps of a timed run."""

import math
import time

import torch

from orchestrator.core.reports import CurveReport
from orchestrator.core.task import Task
from orchestrator.runtime.tasks.verify.sides import Side

# One rank does every replica's work, so it may not get to the end. Its share of the timeout:
_MOST_TIME = 0.25


def curve(task: Task, device: torch.device) -> CurveReport:
    deadline = time.monotonic() + _MOST_TIME * task.spec.timeout
    side = Side(task, device)
    trainer, losses = side.trainer, list[float]()
    drawn: list[tuple[bool, bool]] = []
    if side.replicas:
        side.replicas.after_micro_batch = lambda: drawn.append(trainer.has_drawn())
    for _ in range(task.spec.measure.warmup + task.spec.measure.steps):
        loss = float(trainer.advance())
        drawn.append(trainer.has_drawn())
        is_seeded = task.check.stages > 1 or _is_seeded_when_timed(drawn, task.spec.accumulation)
        if side.has_redrawn() or not is_seeded or not math.isfinite(loss):
            break
        losses.append(loss)
        if time.monotonic() > deadline:
            break
    return {"losses": losses}


def _is_seeded_when_timed(drawn: list[tuple[bool, bool]], first_step: int) -> bool:
    """A timed run stops seeding the generators that its first step does not draw from."""
    from_torch, from_libraries = zip(*drawn, strict=True)
    if all(from_libraries[:first_step]):
        return True
    return not any(from_libraries) and (all(from_torch[:first_step]) or not any(from_torch))
