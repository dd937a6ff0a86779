"""A step's time by phase, from marks that the step itself makes."""

from collections import defaultdict
from collections.abc import Callable

from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.device import device_at
from orchestrator.runtime.trainer import Trainer

_STEPS = 5


def time_phases(trainer: Trainer) -> list[dict[str, float]]:
    """The seconds in each phase, for a few steps. On a GPU each phase is an NVTX range too."""
    return [dict(_one_step(trainer)) for _ in range(_STEPS)]


def _one_step(trainer: Trainer) -> dict[str, float]:
    device = device_at(trainer.device)
    clock = device.clock()
    phases: list[str] = []
    ends: list[Callable[[], None]] = []

    def begin(phase: str) -> None:
        if ends:
            ends.pop()()
        if phase:
            ends.append(device.open_range(phase))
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
