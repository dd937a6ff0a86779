"""What a trial hands its reference, where the user's code does not make the same twice."""

import base64
import io
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.task import Task
from orchestrator.core.workload import Workload
from orchestrator.runtime.model import targets
from orchestrator.runtime.model.batches import digest_of

_MOST_BYTES = 2**28
_SAMPLED = 16


def packed(value: Any) -> str:
    torch.save(value, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def unpacked(text: str) -> Any:
    """Only ever what a rank of the same trial has packed."""
    return torch.load(io.BytesIO(base64.b64decode(text)), weights_only=False)


class FirstWeights:
    """As the user's code has built them, before any layout can have got them wrong."""

    def __init__(self, task: Task) -> None:
        self._node, self._check = task.spec.workload, task.check
        self._on_another_device = task.check.on_another_device
        self.digest = ""
        self.packed: str | None = None
        # Before the seeding, as in a timed run: importing may draw random numbers.
        targets.resolve_target("workload", self._node)

    def build(self) -> Workload:
        workload, check = targets.call_target("workload", self._node), self._check
        named = [*workload.model.named_parameters(), *workload.model.named_buffers()]
        tensors = {name: tensor.detach() for name, tensor in named if _is_plain(tensor)}
        if self._on_another_device and any(tensor.is_meta for _, tensor in named):
            raise OrchestratorError("a model on meta gets other first weights on a CPU")
        for name, given in unpacked(check.weights).items() if check.weights else ():
            tensors[name].copy_(given)
        self.digest = digest_of([tensor.flatten()[:_SAMPLED] for tensor in tensors.values()])
        if check.sends_weights and dist.get_rank() == 0:
            if sum(tensor.nbytes for tensor in tensors.values()) > _MOST_BYTES:
                raise OrchestratorError(
                    "its first weights are not the reference's, and are too many to hand over; "
                    "seed them in the workload"
                )
            self.packed = packed(tensors)
        return workload


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not tensor.is_meta
