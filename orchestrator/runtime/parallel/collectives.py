"""Differentiable collectives along one axis of a mesh.

Which collective belongs in backward depends on what the other ranks do with the result, so each
use names both directions.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.torch_private import (
    COLLECTIVES,
    group_named,
)


class AxisGroup(NamedTuple):
    name: str
    size: int
    position: int
    group: str

    @classmethod
    def of(cls, mesh: DeviceMesh, name: str) -> "AxisGroup":
        group = mesh.get_group(name)
        return cls(name, group.size(), mesh.get_local_rank(name), group.group_name)


def identity(x: Tensor, axis: AxisGroup, dim: int) -> Tensor:
    return x.view_as(x)


def all_reduce(x: Tensor, axis: AxisGroup, dim: int) -> Tensor:
    return COLLECTIVES.wait_tensor(COLLECTIVES.all_reduce(x.contiguous(), "sum", axis.group))


def all_gather(x: Tensor, axis: AxisGroup, dim: int) -> Tensor:
    stacked = COLLECTIVES.all_gather_into_tensor(x.contiguous(), axis.size, axis.group)
    stacked = COLLECTIVES.wait_tensor(stacked)
    return stacked if dim == 0 else torch.cat(stacked.chunk(axis.size), dim)


def reduce_scatter(x: Tensor, axis: AxisGroup, dim: int) -> Tensor:
    stacked = (
        x if dim == 0 and not len(x) % axis.size else torch.cat(parts(x, axis, dim))
    ).contiguous()
    return COLLECTIVES.wait_tensor(
        COLLECTIVES.reduce_scatter_tensor(stacked, "sum", axis.size, axis.group)
    )


def gather_objects(value: Any, axis: AxisGroup) -> list[Any]:
    by_rank = [None] * axis.size
    dist.all_gather_object(by_rank, value, group=group_named(axis.group))
    return by_rank


def split(x: Tensor, axis: AxisGroup, dim: int) -> Tensor:
    return parts(x, axis, dim)[axis.position].clone(memory_format=torch.contiguous_format)


def split_and_multiply(x: Tensor, axis: AxisGroup, dim: int) -> Tensor:
    return split(x, axis, dim) * axis.size


def divide(x: Tensor, axis: AxisGroup, dim: int) -> Tensor:
    return x / axis.size


def parts(x: Tensor, axis: AxisGroup, dim: int) -> tuple[Tensor, ...]:
    if x.shape[dim] % axis.size:
        raise InvalidTrial(
            f"the {axis.size} ranks of '{axis.name}' do not divide dimension {dim} of a tensor "
            f"of shape {tuple(x.shape)}"
        )
    return x.chunk(axis.size, dim)


def with_backward(x: Tensor, forward: Any, backward: Any, axis: AxisGroup, dim: int = 0) -> Tensor:
    """`forward` and `backward` are functions of this module."""
    return x if axis.size == 1 else _WithBackward.apply(x, forward, backward, axis, dim)


def all_to_all(x: Tensor, axis: AxisGroup, *, scatter: int, collect: int) -> Tensor:
    """An all-to-all: splits one dimension over the ranks and makes another whole."""
    return _AllToAll.apply(x, axis, scatter, collect)


def _all_to_all(x: Tensor, axis: AxisGroup, scatter: int, collect: int) -> Tensor:
    ones = [1] * axis.size
    outgoing = torch.stack(parts(x, axis, scatter)).contiguous()
    incoming = COLLECTIVES.wait_tensor(
        COLLECTIVES.all_to_all_single(outgoing, ones, ones, axis.group)
    )
    return torch.cat(incoming.unbind(), collect)


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Any, backward: Any, axis: AxisGroup, dim: int
    ) -> Tensor:
        ctx.collective, ctx.axis, ctx.dim = backward, axis, dim
        return forward(x, axis, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(gradient, ctx.axis, ctx.dim), None, None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: AxisGroup, scatter: int, collect: int) -> Tensor:
        ctx.axis, ctx.scatter, ctx.collect = axis, scatter, collect
        return _all_to_all(x, axis, scatter, collect)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(gradient, ctx.axis, ctx.collect, ctx.scatter), None, None, None
