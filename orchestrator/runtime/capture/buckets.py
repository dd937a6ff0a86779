"""Collectives over many tensors at once, where DDP and FSDP do not do them."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.core.partitioning import BUCKET_MB, largest_first
from orchestrator.core.spec import ParallelOptions
from orchestrator.runtime.model.precision import dtype_of

_MIB = 2**20


def size_of(options: ParallelOptions) -> float:
    return (options.bucket_mb or BUCKET_MB) * _MIB


def all_reduce(tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    for bucket in in_buckets(tensors, BUCKET_MB * _MIB):
        dist.all_reduce(flat := flatten(bucket), group=group)
        _unflatten(flat, bucket)


def average(tensors: Sequence[Tensor], group: dist.ProcessGroup, options: ParallelOptions) -> None:
    """In the buckets and the precision that DDP would use."""
    wire = dtype_of(options.wire) if options.wire else None
    for bucket in in_buckets(tensors, size_of(options)):
        flat = flatten(bucket).div_(group.size()).to(wire)
        dist.all_reduce(flat, group=group)
        _unflatten(flat, bucket)


def broadcast(tensors: Sequence[Tensor], group: dist.ProcessGroup, source: int) -> None:
    for bucket in in_buckets(tensors, 256 * _MIB):
        flat = flatten(bucket)
        dist.broadcast(flat, group=group, group_src=source)
        if group.rank() != source:
            _unflatten(flat, bucket)


def partition(tensors: Sequence[Tensor], ranks: int) -> list[list[Tensor]]:
    parts = largest_first([tensor.numel() for tensor in tensors], ranks)
    return [[tensors[index] for index in part] for part in parts]


def in_buckets(tensors: Sequence[Tensor], limit: float) -> Iterator[list[Tensor]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket, size = [], 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            bucket.append(tensor)
            if (size := size + tensor.nbytes) >= limit:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket


def flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def _unflatten(flat: Tensor, tensors: list[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.detach().copy_(part.view(tensor.shape))
