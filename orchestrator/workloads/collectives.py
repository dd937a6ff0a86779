"""One collective on one size of message, with sizes and bandwidths as nccl-tests defines them."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.options import DEVICES


@dataclass
class Collective:
    op: str
    # The whole array, and one rank's share of it.
    whole: Tensor
    share: Tensor
    # For those that cannot work in place.
    result: Tensor

    @property
    def bus_factor(self) -> float:
        """Makes the bandwidth comparable with a link's, whatever the number of ranks."""
        others = (dist.get_world_size() - 1) / dist.get_world_size()
        return {"all_reduce": 2 * others, "send_recv": 1.0}.get(self.op, others)

    def __call__(self) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        if self.op == "all_reduce":
            dist.all_reduce(self.whole)
        elif self.op == "all_gather":
            dist.all_gather_into_tensor(self.whole, self.share)
        elif self.op == "reduce_scatter":
            dist.reduce_scatter_tensor(self.share, self.whole)
        elif self.op == "all_to_all":
            dist.all_to_all_single(self.result, self.whole)
        else:
            ring = [
                dist.P2POp(dist.isend, self.whole, (rank + 1) % ranks),
                dist.P2POp(dist.irecv, self.result, (rank - 1) % ranks),
            ]
            for work in dist.batch_isend_irecv(ring):
                work.wait()

    def check(self) -> None:
        """Once, on values that tell the ranks apart."""
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.whole.fill_(rank + 1)
        self.share.fill_(rank + 1)
        self()
        each = torch.arange(1, ranks + 1, device=self.whole.device)[:, None]
        got, expected = {
            "all_reduce": lambda: (self.whole, each.sum()),
            "all_gather": lambda: (self.whole.view(ranks, -1), each),
            "reduce_scatter": lambda: (self.share, each.sum()),
            "all_to_all": lambda: (self.result.view(ranks, -1), each),
            "send_recv": lambda: (self.result, each[rank - 1]),
        }[self.op]()
        if not bool((got == expected).all()):
            raise OrchestratorError(f"{self.op} gave wrong values")
        self.whole.zero_()  # sums of it stay finite


def build(
    op: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"],
    bytes: int,
) -> Collective:
    """Of fp32 numbers. `bytes` is rounded down to what the ranks can share evenly."""
    parts = 1 if op in ("all_reduce", "send_recv") else dist.get_world_size()
    each = bytes // 4 // parts
    if not each:
        raise InvalidTrial(f"workload.bytes={bytes}: {op} needs {4 * parts} or more here")
    device = next(kind.name for kind in DEVICES.values() if kind.collectives == dist.get_backend())
    sizes = (each * parts, each * (parts > 1), each * parts * (op in ("all_to_all", "send_recv")))
    return Collective(op, *(torch.zeros(size, device=device) for size in sizes))
