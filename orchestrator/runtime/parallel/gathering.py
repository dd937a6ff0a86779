"""FSDP as plain operators, which a graph can hold.

Each parameter keeps this rank's rows. A module's forward gathers all of its own in one collective,
and backward reduces and scatters their gradients in one.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from orchestrator.runtime.backend.torch_private import packs_saved_tensors, slots_of
from orchestrator.runtime.parallel import collectives as c
from orchestrator.runtime.parallel.collectives import AxisGroup


class Gathering:
    """Takes the place of the module's forward."""

    def __init__(
        self,
        module: nn.Module,
        weights: Sequence[nn.Parameter],
        axis: AxisGroup,
        gathered_as: torch.dtype | None,
        reduced_as: torch.dtype,
        *,
        reshards: bool,
    ) -> None:
        self._groups = [
            _Group([w for w in weights if w.dtype == dtype], axis, gathered_as, reduced_as)
            for dtype in dict.fromkeys(weight.dtype for weight in weights)
        ]
        own = set(weights)
        self._slots = [(t, key, t[key]) for _, t, key in slots_of(module) if t[key] in own]
        self._reshards = reshards
        module.forward = partial(self._forward, module.forward)

    def _forward(self, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
        wholes: dict[Tensor, Tensor] = {}
        for group in self._groups:
            wholes |= zip(group.shards, _Gather.apply(group, *group.shards), strict=True)
        saving: Any = nullcontext()
        # Checkpointing saves nothing, and gathers again as it recomputes.
        if self._reshards and torch.is_grad_enabled() and not packs_saved_tensors():
            again = _Again(self._groups, list(wholes.values()))
            saving = torch.autograd.graph.saved_tensors_hooks(again.pack, _unpack)
        for table, key, shard in self._slots:
            table[key] = wholes[shard]
        try:
            with saving:
                return plain(*args, **kwargs)
        finally:
            for table, key, shard in self._slots:
                table[key] = shard


class _Group:
    """Weights of one type. A rank's rows are padded to the same size as all others'."""

    def __init__(
        self,
        weights: list[nn.Parameter],
        axis: AxisGroup,
        gathered_as: torch.dtype | None,
        reduced_as: torch.dtype,
    ) -> None:
        self.shards, self._axis, own = weights, axis, weights[0].dtype
        self._gathered_as = gathered_as if gathered_as and own.is_floating_point else own
        self._reduced_as = reduced_as if own == torch.float32 else own
        self._shapes = [weight.shape for weight in weights]
        rows = [-(-len(weight) // axis.size) for weight in weights]
        self._sizes = [n * math.prod(s[1:]) for n, s in zip(rows, self._shapes, strict=True)]
        for weight, count in zip(weights, rows, strict=True):
            weight.data = weight.detach()[axis.position * count :][:count].clone()

    def gather(self) -> list[Tensor]:
        pieces = map(_padded, (shard.detach() for shard in self.shards), self._sizes)
        own = torch.cat(list(pieces)).to(self._gathered_as)
        by_rank = c.all_gather(own, self._axis, 0).view(self._axis.size, -1)
        return list(map(_shaped, by_rank.split(self._sizes, 1), self._shapes))

    def scatter(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        ranks, like = self._axis.size, next(g for g in gradients if g is not None)
        pieces = [
            like.new_zeros(ranks, size) if g is None else _padded(g, ranks * size).view(ranks, -1)
            for g, size in zip(gradients, self._sizes, strict=True)
        ]
        whole = torch.cat(pieces, 1).to(self._reduced_as).view(-1) / ranks
        own = c.reduce_scatter(whole, self._axis, 0).to(self.shards[0].dtype).split(self._sizes)
        return [
            None if gradient is None else _shaped(part, shard.shape)
            for gradient, part, shard in zip(gradients, own, self.shards, strict=True)
        ]


def _padded(tensor: Tensor, size: int) -> Tensor:
    flat = tensor.reshape(-1)
    return flat if len(flat) == size else F.pad(flat, (0, size - len(flat)))


def _shaped(padded: Tensor, shape: torch.Size) -> Tensor:
    flat = padded.reshape(-1)
    return (flat if len(flat) == shape.numel() else flat[: shape.numel()]).view(shape)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: _Group, *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.group, wholes = group, group.gather()
        ctx.set_materialize_grads(False)
        frozen = (whole for whole, s in zip(wholes, shards, strict=True) if not s.requires_grad)
        ctx.mark_non_differentiable(*frozen)
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.group.scatter(gradients)


class _Again:
    """Backward keeps no gathered weight, only its place, and gathers when it first needs one."""

    def __init__(self, groups: list[_Group], wholes: list[Tensor]) -> None:
        self._groups = groups
        self._positions = {_memory(whole): position for position, whole in enumerate(wholes)}

    def pack(self, tensor: Tensor) -> Any:
        position = self._positions.get(_memory(tensor))
        if position is None:
            return tensor.detach()
        return self, position, tensor.shape, tensor.stride(), tensor.storage_offset()

    @cached_property
    def wholes(self) -> list[Tensor]:
        return [whole for group in self._groups for whole in group.gather()]


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    again, position, *geometry = packed
    return again.wholes[position].as_strided(*geometry)


def _memory(tensor: Tensor) -> StorageWeakRef | None:
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else None
