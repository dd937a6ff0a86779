"""What NVML knows about this rank's GPU: the energy of a step, and who else is on it."""

import math
from collections.abc import Callable
from typing import Any

import pynvml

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


def steps_in_window(step_time: float) -> int:
    return math.ceil(WINDOW_SECONDS / step_time)
