"""device=cuda."""

import os
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Self

import torch
from torch.profiler import ProfilerActivity

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.options import Precision
from orchestrator.runtime.backend.device import Device, Stepping


class EventClock:
    """An event is stamped when the GPU reaches it, so both slow kernels and a slow host count."""

    def __init__(self) -> None:
        self._marks: list[torch.cuda.Event] = []

    def mark(self) -> int:
        self._marks.append(torch.cuda.Event(enable_timing=True))
        self._marks[-1].record()
        return len(self._marks) - 1

    def intervals(self) -> list[float]:
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._marks)]


class Cuda(Device):
    profiler_activities = (ProfilerActivity.CPU, ProfilerActivity.CUDA)

    @classmethod
    def select(cls, local_rank: int, precision: Precision) -> Self:
        if not torch.cuda.is_available():
            raise OrchestratorError(
                f"device=cuda, but torch {torch.__version__} finds no GPU with "
                f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '(not set)')}"
            )
        torch.cuda.set_device(local_rank)
        # Torch's default lets convolutions use TF32, which would make "fp32" untrue.
        torch.backends.cuda.matmul.allow_tf32 = precision.allows_tf32
        torch.backends.cudnn.allow_tf32 = precision.allows_tf32
        return cls(torch.device("cuda", local_rank))

    def name(self) -> str:
        return torch.cuda.get_device_name(self.where)

    def clock(self) -> EventClock:
        return EventClock()

    def peak_memory(
        self, model: torch.nn.Module, zero_grad: Callable[[], None] | None
    ) -> Stepping[tuple[int, int | None]]:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        yield
        torch.cuda.synchronize()
        # A replay allocates nothing: its activations are the idle part of the graph's private pool.
        idle_in_pools = sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if tuple(segment["segment_pool_id"]) != (0, 0)
        )
        return torch.cuda.max_memory_allocated() + idle_in_pools, torch.cuda.max_memory_reserved()

    def nvml_uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self.where).uuid)

    def open_range(self, name: str) -> Callable[[], None]:
        return partial(torch.cuda.nvtx.range_end, torch.cuda.nvtx.range_start(name))
