"""The collectives that one rank issues in a step."""

import re
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core.collectives import Collectives, add_collective
from orchestrator.runtime.backend.torch_private import (
    TorchDispatchMode,
    arguments_by_name,
    group_of,
    name_of,
    tensors_in,
)
from orchestrator.runtime.flops.counter import uncaptured
from orchestrator.runtime.instruments.timing import Timing
from orchestrator.runtime.trainer import Trainer

_KINDS = {
    "all_reduce": r"all_?reduce",
    "all_gather": r"all_?gather",
    "reduce_scatter": r"reduce_scatter",
    "all_to_all": r"all_?to_?all",
    "broadcast": r"broadcast",
    "send": r"::send",
    "receive": r"::recv",
}


class Traffic(TorchDispatchMode):
    """`bytes` is the size of the whole buffer, as nccl-tests counts it. `sent_bytes` is what a
    ring makes this rank send for it.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.by_kind: dict[str, dict[str, int]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if "c10d" in op.namespace and (found := collective_of(op, args, kwargs or {}, result)):
            kind, size, group = found
            add_collective(self.by_kind, kind, size, group.size())
        return result


def collective_of(
    op: Any, args: Any, kwargs: dict[str, Any], result: Any
) -> tuple[str, int, dist.ProcessGroup] | None:
    """Its kind, bytes and group, if the operator has other ranks to talk to."""
    kind = next((k for k, pattern in _KINDS.items() if re.search(pattern, name_of(op))), "")
    arguments = arguments_by_name(op, args, kwargs)
    if not kind or (group := group_of(arguments)).size() == 1:
        return None
    return kind, max(sum(map(_bytes, tensors_in(v))) for v in [*arguments.values(), result]), group


def _bytes(tensor: torch.Tensor) -> int:
    if not tensor.is_sparse:
        return tensor.nbytes
    entries = tensor.coalesce()
    return entries.indices().nbytes + entries.values().nbytes


def collectives(trainer: Trainer, timing: Timing) -> Collectives:
    if trainer.spec.world_size == 1:
        return {}
    with uncaptured(), Traffic() as traffic:
        trainer.advance()
    return traffic.by_kind
