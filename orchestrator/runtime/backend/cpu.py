"""device=cpu."""

import gc
import os
import re
import time
from collections.abc import Callable
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Self

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import ProfilerActivity

from orchestrator.core.options import Precision
from orchestrator.host.machine import cpu_name
from orchestrator.runtime.backend.device import Device, Stepping
from orchestrator.runtime.backend.torch_private import allocations


class HostClock:
    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> int:
        self._marks.append(time.perf_counter())
        return len(self._marks) - 1

    def intervals(self) -> list[float]:
        return [end - start for start, end in pairwise(self._marks)]


class Cpu(Device):
    profiler_activities = (ProfilerActivity.CPU,)

    @classmethod
    def select(cls, local_rank: int, precision: Precision) -> Self:
        return cls(torch.device("cpu"))

    def name(self) -> str:
        return cpu_name()

    def clock(self) -> HostClock:
        return HostClock()

    def peak_memory(
        self, model: torch.nn.Module, zero_grad: Callable[[], None] | None
    ) -> Stepping[tuple[int, int | None]]:
        """The tensors alive between steps, plus the high-water mark of a step's own allocations."""

        def still_alive() -> int:
            return sum(size for storage, size in storages.items() if not storage.expired())

        gc.collect()
        storages = _live_storages(model)
        if zero_grad:
            zero_grad()  # gradients that outlive this are DDP's buckets, or static buffers
        resident, resident_set_is_fresh = still_alive(), _reset_resident_set_peak()
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            yield
        resident = resident if zero_grad else still_alive()
        held = resident + max(accumulate(allocations(profile), initial=0))
        return held, resident_set_peak(os.getpid()) if resident_set_is_fresh else None


def _live_storages(model: torch.nn.Module) -> dict[StorageWeakRef, int]:
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    storages = [
        item.untyped_storage()
        # Not one list of both: it would be among the objects, and so keep itself alive.
        for item in chain(gc.get_objects(), gradients)
        if type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided
    ]
    found, end = {}, 0
    on_cpu = (storage for storage in storages if storage.device.type == "cpu")
    for storage in sorted(on_cpu, key=lambda storage: (storage.data_ptr(), -storage.nbytes())):
        if storage.data_ptr() >= end:  # else it is a part of a flat buffer
            found[StorageWeakRef(storage)] = storage.nbytes()
            end = storage.data_ptr() + storage.nbytes()
    return found


def _reset_resident_set_peak() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def resident_set_peak(pid: int) -> int | None:
    match = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 if match else None
