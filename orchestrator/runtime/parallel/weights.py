"""The pieces of the weights that this rank updates, and finishing their gradients."""

import re
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.torch_private import local
from orchestrator.runtime.parallel import buckets
from orchestrator.runtime.parallel.layout import Layout

_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original$")


@dataclass
class Piece:
    name: str
    parameter: Tensor
    # A plain tensor over the parameter's local memory. This is what the optimizer holds.
    weight: Tensor
    # Where it lies in the unsharded parameter.
    offsets: list[int]
    # How many ranks update this same piece.
    copies: int


class Weights:
    def __init__(self, layout: Layout, *, use_ddp: bool) -> None:
        """Without `use_ddp`, gradients that DDP would average are averaged after backward."""
        self._layout, dims = layout, layout.dims
        self._trained = {
            name if name in layout.shapes else _PARAMETRIZED.sub(r"\1", name): parameter
            for name, parameter in layout.model.named_parameters()
            if parameter.requires_grad
        }
        self.data_parallel = dims.data_parallel.get_group() if dims.data_parallel_size > 1 else None
        kind = layout.spec.parallel["name"]
        self.suits_ddp = kind != "fsdp" and layout.pipeline is None
        self.uses_ddp = use_ddp and self.suits_ddp
        self._partitions: list[list[Tensor]] = []
        if kind == "zero1" and self.data_parallel is not None:
            self._partitions = buckets.partition(
                list(self._trained.values()), self.data_parallel.size()
            )
            if not all(self._partitions):
                raise InvalidTrial(
                    f"parallel=zero1 divides whole tensors: {len(self._trained)} are too few for "
                    f"{self.data_parallel.size()} ranks; use parallel=fsdp"
                )
        own = set(
            self._partitions[self.data_parallel.rank()]
            if self._partitions and self.data_parallel
            else self._trained.values()
        )
        self.pieces = [self._piece(name, p) for name, p in self._trained.items() if p in own]
        self._between_stages: list[Tensor] | None = None

    def finish_gradients(self) -> list[Piece]:
        """The sums that backward left undone. Returns the pieces that have a gradient."""
        layout = self._layout
        if layout.pipeline:
            self._sum_over_stages()
        found = {name: p.grad for name, p in self._trained.items() if p.grad is not None}
        if partial := [local(g) for name, g in found.items() if name in layout.partial_names]:
            buckets.all_reduce(partial, layout.dims.whole.get_group("tensor"))
        if self.data_parallel is not None and not self.uses_ddp:
            unsharded = [grad for grad in found.values() if not isinstance(grad, DTensor)]
            buckets.average(unsharded, self.data_parallel, layout.spec.parallel_options)
        for piece in self.pieces:
            piece.weight.grad = local(found[piece.name]) if piece.name in found else None
        return [piece for piece in self.pieces if piece.name in found]

    def share(self) -> None:
        """Under ZeRO, each rank hands out the weights that it has updated."""
        for owner, part in enumerate(self._partitions):
            assert self.data_parallel is not None
            buckets.broadcast(part, self.data_parallel, owner)

    def _sum_over_stages(self) -> None:
        """For a weight that several stages use, such as an embedding tied to the output."""
        assert self._layout.pipeline is not None
        channel = self._layout.pipeline.channel
        if self._between_stages is None:
            shared = channel.shared(
                {name for name, p in self._trained.items() if p.grad is not None}
            )
            self._between_stages = [p for name, p in self._trained.items() if name in shared]
            for piece in self.pieces:
                piece.copies *= channel.group.size() if piece.name in shared else 1
        gradients = []
        for parameter in self._between_stages:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        buckets.all_reduce(gradients, channel.group)

    def _piece(self, name: str, parameter: Tensor) -> Piece:
        layout = self._layout
        offsets = [0] * parameter.dim()
        copies = layout.dims.sizes["tensor"] * (
            1 if self._partitions else layout.dims.data_parallel_size
        )
        if layout.tensor and (dim := layout.tensor.dims.get(name)) is not None:
            offsets[dim] = layout.tensor.axis.position * parameter.shape[dim]
            copies //= layout.tensor.axis.size
        if isinstance(parameter, DTensor):
            group: dist.ProcessGroup = parameter.device_mesh.get_group(
                parameter.device_mesh.ndim - 1
            )
            rows = -(-len(parameter) // group.size())
            offsets[0] += min(group.rank() * rows, len(parameter))
            copies //= group.size()
        return Piece(name, parameter, local(parameter).detach().requires_grad_(), offsets, copies)
