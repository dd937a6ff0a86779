"""Sums gradients over the replicas inside the graph, a bucket at a time, while backward goes on."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.core.spec import ParallelOptions
from orchestrator.runtime.backend.torch_private import COLLECTIVES
from orchestrator.runtime.capture import buckets
from orchestrator.runtime.capture.recording import peers
from orchestrator.runtime.capture.recording.recording import Recording
from orchestrator.runtime.model.precision import dtype_of


class Overlap:
    def __init__(
        self, parts: list[list[Tensor]], group: dist.ProcessGroup, options: ParallelOptions
    ) -> None:
        # A group of its own, so that a collective of the model's is never taken for one of these.
        ranks = dist.get_process_group_ranks(group)
        own: Any = dist.new_group(ranks, use_local_synchronization=True)
        dist.all_reduce(parts[0][0].new_zeros(()), group=own)  # NCCL cannot set up in a capture
        peers.APART.add(own.group_name)
        self._group, self._buckets = own.group_name, parts
        self._wire = dtype_of(options.wire) if options.wire else None
        self.parameters = {parameter for bucket in parts for parameter in bucket}

    @classmethod
    def if_worthwhile(
        cls,
        reached: Sequence[Tensor],
        recording: Recording,
        group: dist.ProcessGroup | None,
        options: ParallelOptions,
    ) -> "Overlap | None":
        """All ranks call it, with their first recording."""
        parts = list(buckets.in_buckets(reached[::-1], buckets.size_of(options)))
        if group is None or len(parts) <= len({parameter.dtype for parameter in reached}):
            return None
        # A replay that a guard finds wrong is run again, on that rank alone.
        by_rank: list[Any] = [None] * group.size()
        dist.all_gather_object(by_rank, any(not g.early for g in recording.guards), group=group)
        return None if any(by_rank) else cls(parts, group, options)

    @contextmanager
    def summing(self) -> Iterator[dict[Tensor, Tensor]]:
        """Around backward. Afterwards the dict has each parameter's sum."""
        ready: dict[Tensor, Tensor] = {}
        sent: list[Tensor] = []

        def arrive(parameter: Tensor, gradient: Tensor) -> None:
            ready[parameter] = gradient
            # In one order on all ranks, whichever graph each of them replays.
            for bucket in self._buckets[len(sent) :]:
                if not all(member in ready for member in bucket):
                    return
                flat = buckets.flatten([ready.pop(member) for member in bucket]).to(self._wire)
                sent.append(COLLECTIVES.all_reduce(flat, "sum", self._group))

        sums: dict[Tensor, Tensor] = {}
        with ExitStack() as hooks:
            for bucket in self._buckets:
                for parameter in bucket:
                    hooks.enter_context(parameter.register_hook(partial(arrive, parameter)))
            yield sums
        with torch.no_grad():
            for bucket, flat in zip(self._buckets, sent, strict=False):
                parts = COLLECTIVES.wait_tensor(flat).split([member.numel() for member in bucket])
                for member, part in zip(bucket, parts, strict=True):
                    sums[member] = part.view(member.shape).to(member.dtype)


def summing(overlap: Overlap | None) -> AbstractContextManager[dict[Tensor, Tensor]]:
    return overlap.summing() if overlap else nullcontext({})
