"""Times consecutive steps without making the host wait for the device between them."""

import time
from collections.abc import Callable
from itertools import pairwise

import torch


class HostClock:
    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> None:
        self._marks.append(time.perf_counter())

    def intervals(self) -> list[float]:
        return [end - start for start, end in pairwise(self._marks)]


class CudaClock:
    """An event is stamped when the GPU reaches it, so both slow kernels and a slow host count."""

    def __init__(self) -> None:
        self._marks: list[torch.cuda.Event] = []

    def mark(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True))
        self._marks[-1].record()

    def intervals(self) -> list[float]:
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]


def clock_for(device: torch.device) -> HostClock | CudaClock:
    return CudaClock() if device.type == "cuda" else HostClock()


def time_calls(function: Callable[[], object], count: int, device: torch.device) -> list[float]:
    clock = clock_for(device)
    clock.mark()
    for _ in range(count):
        function()
        clock.mark()
    return clock.intervals()
