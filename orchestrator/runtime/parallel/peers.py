"""The `Peers` that a model gets, if it divides its own work over the tensor-parallel ranks."""

from dataclasses import dataclass

from torch import Tensor

from orchestrator.runtime.parallel import collectives as c
from orchestrator.runtime.parallel.collectives import AxisGroup, with_backward


@dataclass(frozen=True)
class AxisPeers:
    axis: AxisGroup

    @property
    def size(self) -> int:
        return self.axis.size

    @property
    def position(self) -> int:
        return self.axis.position

    def own_rows(self, whole: Tensor) -> Tensor:
        return with_backward(whole, c.split, c.all_gather, self.axis)

    def all_rows(self, own: Tensor) -> Tensor:
        return with_backward(own, c.all_gather, c.split, self.axis)

    def shared(self, whole: Tensor) -> Tensor:
        return with_backward(whole, c.identity, c.all_reduce, self.axis)
