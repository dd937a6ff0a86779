"""What NVML knows about this rank's GPU: the energy of a step, and who else is on it."""

import math
from collections.abc import Callable
from typing import Any

import pynvml

from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.device import device_at, synchronize
from orchestrator.runtime.backend.trees import fresh
from orchestrator.runtime.instruments.timing import Timing
from orchestrator.runtime.trainer import Trainer

# NVML's energy counter moves only every tenth of a second or so.
WINDOW_SECONDS = 2.0


class Meter:
    """Each reading is None where the driver or the card does not offer it."""

    def __init__(self, uuid: str) -> None:
        self._handle = None
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError:
            pass

    def foreign_processes(self) -> int | None:
        """By number, not by id: in a container NVML reports the host's ids."""
        running = self._read(pynvml.nvmlDeviceGetComputeRunningProcesses)
        return None if running is None else max(0, len(running) - 1)

    def joules_per_step(self, run: Callable[[int], None], steps: int) -> float | None:
        """`run(steps)` is always called, since other ranks take the same steps."""
        before = self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        run(steps)
        after = self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        return None if before is None or after is None else (after - before) / 1000 / steps

    def _read(self, query: Callable[[Any], Any]) -> Any:
        try:
            return None if self._handle is None else query(self._handle)
        except pynvml.NVMLError:
            return None


def joules_per_sample(trainer: Trainer, timing: Timing) -> float | None:
    """This rank's share."""
    if (uuid := device_at(trainer.device).nvml_uuid()) is None:
        return None
    meter = Meter(uuid)
    if others := meter.foreign_processes():
        timing.notes.append(f"{others} other processes were using the GPU")
    batches = trainer.feed.take(trainer.steps_taken)

    def repeat_one_step(count: int) -> None:
        for _ in range(count):
            trainer.compute(fresh(batches))
        synchronize(trainer.device)

    steps = distributed.all_min(math.ceil(WINDOW_SECONDS / timing.step_time), trainer.device)
    joules = meter.joules_per_step(repeat_one_step, steps)
    return None if joules is None else joules / trainer.spec.samples_per_step
