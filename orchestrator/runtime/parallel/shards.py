"""The pieces of the weights that this rank updates, and finishing their gradients."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.torch_private import foreach_copy_, has_values, local
from orchestrator.runtime.capture import buckets
from orchestrator.runtime.capture.flat import Flat
from orchestrator.runtime.model.precision import dtype_of
from orchestrator.runtime.model.recipe import lowerable
from orchestrator.runtime.parallel.layout import Layout, Region


@dataclass
class Piece:
    name: str
    # What the optimizer holds: a plain tensor over the parameter's local memory, or its master.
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
        # FSDP's shards are fp32 masters already.
        has_masters = layout.spec.master_weights and not sharding.shards_parameters
        lowered = lowerable(layout.model) if has_masters else []
        exact = {parameter: parameter.detach() for parameter in lowered}
        for parameter in lowered:
            parameter.data = parameter.data.to(dtype_of(layout.spec.number_format))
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
            Piece(name, local(exact.get(p, p)).detach().requires_grad_(), layout.region(name, p))
            for name, p in self._trained.items()
            if p in own
        ]
        # What the optimizer holds in place of each parameter that this rank updates.
        self.stand_ins: dict[Tensor, Tensor] = {
            self._trained[p.name]: p.weight for p in self.pieces
        }
        self.copies = {piece.weight: self._copies_of(piece) for piece in self.pieces}
        # The fp32 copies of the low-precision parameters that this rank updates.
        self.masters = {p: weight for p, weight in self.stand_ins.items() if p in exact}
        self.lowered = [p for p in self._trained.values() if p in exact]
        # In a pipeline, the parameters that have had a gradient on this stage.
        self.reached: set[str] = set()
        self._between_stages: list[Tensor] | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return list(self._trained.values())

    @property
    def averaged_over(self) -> dist.ProcessGroup | None:
        return None if self._layout.fsdp else self.data_parallel

    @torch.no_grad()
    def reduce_gradients(self, *, averaged: bool = False) -> None:
        layout = self._layout
        if layout.routes and self.data_parallel is not None and not self.uses_ddp:
            self._agree_on_what_was_used(self.data_parallel)
        if layout.pipeline:
            self._sum_over_stages()
        found = {name: p.grad for name, p in self._trained.items() if p.grad is not None}
        if layout.pipeline:
            self.reached.update(found)
        if partial := [local(g) for name, g in found.items() if name in layout.partial_names]:
            buckets.all_reduce(partial, layout.dims.whole.get_group("tensor"))
        if self.data_parallel is None or self.uses_ddp or averaged:
            return
        options, rows = layout.spec.parallel_options, layout.fsdp.rows if layout.fsdp else {}
        whole = [g for name, g in found.items() if not (name in rows or isinstance(g, DTensor))]
        buckets.average(whole, self.data_parallel, options)
        if rows and (mesh := layout.dims.for_fsdp).ndim > 1:
            shards = [gradient for name, gradient in found.items() if name in rows]
            buckets.average(shards, mesh.get_group("replicate"), options)

    def gradients(self) -> dict[Tensor, Tensor]:
        return {
            weight: local(p.grad).to(weight.dtype) if self.masters else local(p.grad)
            for p, weight in self.stand_ins.items()
            if p.grad is not None
        }

    @torch.no_grad()
    def precise_weights(self) -> dict[Tensor, Tensor]:
        """The master of every lowered parameter. All ranks call it, since ZeRO has to send them."""
        found = dict(self.masters)
        for owner, part in enumerate(self._partitions if self.lowered else ()):
            for parameter in filter(set(self.lowered).__contains__, part):
                copy = found.setdefault(parameter, parameter.detach().float())
                dist.broadcast(copy, group=self.data_parallel, group_src=owner)
        return found

    @torch.no_grad()
    def broadcast_weights(self) -> None:
        """Under ZeRO, each rank hands out the weights that it has updated."""
        if self.masters:
            foreach_copy_(list(self.masters), list(self.masters.values()))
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

    def _copies_of(self, piece: Piece) -> int:
        dims, region = self._layout.dims, piece.region
        over_data = 1 if self._partitions else dims.data_parallel_size // region.fsdp_ranks
        is_own = region.tensor_dim is not None or piece.name in self._layout.unshared_names
        return over_data * (1 if is_own else dims.sizes["tensor"])

    def _agree_on_what_was_used(self, group: dist.ProcessGroup) -> None:
        """A parameter has a gradient on every rank if any used it, and else on none."""
        fsdp, device = self._layout.fsdp, self._layout.device
        sharded = fsdp.used if fsdp else set()
        own = [
            name in sharded if isinstance(p, DTensor) else p.grad is not None
            for name, p in self._trained.items()
        ]
        sharded.clear()
        dist.all_reduce(uses := torch.tensor(own, dtype=torch.int32, device=device), group=group)
        if not has_values(uses):
            return
        for parameter, count in zip(self._trained.values(), uses.tolist(), strict=True):
            if not count:
                parameter.grad = None
            elif parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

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
