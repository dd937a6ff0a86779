"""The pieces of the weights that this rank updates, and finishing their gradients."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.torch_private import local
from orchestrator.runtime.capture.flat import Flat
from orchestrator.runtime.parallel import buckets
from orchestrator.runtime.parallel.layout import Layout, Region


@dataclass
class Piece:
    name: str
    # A plain tensor over the parameter's local memory. This is what the optimizer holds.
    weight: Tensor
    region: Region


class ShardedWeights:
    """The `Shards` of a layout."""

    def __init__(self, layout: Layout, *, use_ddp: bool) -> None:
        """Without `use_ddp`, gradients that DDP would average are averaged after backward."""
        self._layout, self.pipeline = layout, layout.pipeline
        dims, sharding = layout.dims, layout.spec.sharding
        self._trained = {
            layout.original_name(name): parameter
            for name, parameter in layout.model.named_parameters()
            if parameter.requires_grad
        }
        self.data_parallel = dims.data_parallel.get_group() if dims.data_parallel_size > 1 else None
        self.suits_ddp = not sharding.shards_parameters and layout.pipeline is None
        self.uses_ddp = use_ddp and self.suits_ddp
        own = set[Tensor](self._trained.values())
        self._partitions: list[list[Tensor]] = []
        if sharding.partitions_optimizer and self.data_parallel is not None:
            self._partitions = self._partition(self.data_parallel.size())
            own = set(self._partitions[self.data_parallel.rank()])
        # Each owner's weights lie in one buffer, so that handing them out copies nothing.
        self._wholes = [
            (owner, Flat.adopting([p for p in part if p.dtype == dtype]).whole)
            for owner, part in enumerate(self._partitions)
            for dtype in dict.fromkeys(parameter.dtype for parameter in part)
        ]
        self.pieces = [
            Piece(name, local(parameter).detach().requires_grad_(), layout.region(name, parameter))
            for name, parameter in self._trained.items()
            if parameter in own
        ]
        # What the optimizer holds in place of each parameter that this rank updates.
        self.stand_ins: dict[Tensor, Tensor] = {
            self._trained[p.name]: p.weight for p in self.pieces
        }
        self.copies = {piece.weight: self._copies_of(piece.region) for piece in self.pieces}
        # In a pipeline, the parameters that have had a gradient on this stage.
        self.reached: set[str] = set()
        self._between_stages: list[Tensor] | None = None

    @torch.no_grad()
    def reduce_gradients(self) -> None:
        layout = self._layout
        if layout.pipeline:
            self._sum_over_stages()
        found = {name: p.grad for name, p in self._trained.items() if p.grad is not None}
        if layout.pipeline:
            self.reached.update(found)
        if partial := [local(g) for name, g in found.items() if name in layout.partial_names]:
            buckets.all_reduce(partial, layout.dims.whole.get_group("tensor"))
        if self.data_parallel is not None and not self.uses_ddp:
            unsharded = [grad for grad in found.values() if not isinstance(grad, DTensor)]
            buckets.average(unsharded, self.data_parallel, layout.spec.parallel_options)
        for piece in self.pieces:
            piece.weight.grad = local(found[piece.name]) if piece.name in found else None

    def broadcast_weights(self) -> None:
        """Under ZeRO, each rank hands out the weights that it has updated."""
        group = self.data_parallel
        sent = [
            dist.broadcast(whole, group=group, group_src=owner, async_op=True)
            for owner, whole in self._wholes
        ]
        for work in filter(None, sent):
            work.wait()

    def _partition(self, ranks: int) -> list[list[Tensor]]:
        parts = buckets.partition(list(self._trained.values()), ranks)
        if not all(parts):
            raise InvalidTrial(
                f"parallel=zero1 divides whole tensors: {len(self._trained)} are too few for "
                f"{ranks} ranks; use parallel=fsdp"
            )
        return parts

    def _copies_of(self, region: Region) -> int:
        dims = self._layout.dims
        over_data = 1 if self._partitions else dims.data_parallel_size // region.fsdp_ranks
        return over_data * (dims.sizes["tensor"] if region.tensor_dim is None else 1)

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
                self.copies[piece.weight] *= channel.group.size() if piece.name in shared else 1
        gradients = []
        for parameter in self._between_stages:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        buckets.all_reduce(gradients, channel.group)
