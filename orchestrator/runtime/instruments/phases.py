"""A step's time by phase, from marks that the step itself makes."""

from collections import defaultdict

import torch

from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.clock import clock_for
from orchestrator.runtime.trainer import Trainer

_STEPS = 5


def time_phases(trainer: Trainer) -> list[dict[str, float]]:
    """The seconds in each phase, for a few steps. On a GPU each phase is an NVTX range too."""
    return [dict(_one_step(trainer)) for _ in range(_STEPS)]


def _one_step(trainer: Trainer) -> dict[str, float]:
    clock, on_gpu = clock_for(trainer.device), trainer.device.type == "cuda"
    phases: list[str] = []
    open_range: list[int] = []

    def begin(phase: str) -> None:
        # Start and end, not push and pop: one mark comes from autograd's thread.
        if open_range:
            torch.cuda.nvtx.range_end(open_range.pop())
        if on_gpu and phase:
            open_range.append(torch.cuda.nvtx.range_start(phase))
        phases.append(phase)
        clock.mark()

    trainer.feed.prepare(range(trainer.steps_taken, trainer.steps_taken + 1))
    distributed.barrier(trainer.device)
    trainer.step.on_phase = begin
    try:
        begin("data")
        trainer.advance()
        begin("")
    finally:
        trainer.step.on_phase = None
    seconds: dict[str, float] = defaultdict(float)
    for phase, interval in zip(phases, clock.intervals(), strict=False):
        seconds[phase] += interval
    return seconds
