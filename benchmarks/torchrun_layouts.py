"""Torch's DDP, ZeRO, FSDP and tensor parallelism as hand-written scripts, for layouts.py."""

import sys
from functools import cache, partial

import models
import torch
import torch.distributed as dist
from harness.turns import STEPS, WARMUP, serve
from peers import plain_step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

# With its buckets, it sends each rank's weights in one broadcast.
ZERO = partial(
    ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, parameters_as_bucket_view=True
)


def workload(case):
    """The workload and its batch size. A case that ends in "fused" is launch-bound."""
    if case.endswith("fused"):
        return models.mlp_blocks(width=64, depth=12), 8
    if case == "tensor":
        return models.mlp_blocks(width=256, depth=4), 128
    return models.deep_mlp(width=512, depth=6), 128


def prepare(case):
    (work, size), kind = workload(case), case.partition("-")[0]
    if kind == "fsdp":
        for module in (*work.model, work.model):
            fully_shard(module)
    elif kind == "tensor":
        plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
        parallelize_module(work.model, mesh(), plan)
    else:
        work.model = torch.nn.parallel.DistributedDataParallel(work.model)
    step = plain_step(work, clip=None, optimizer=ZERO if kind == "zero1" else torch.optim.AdamW)
    return step, [work.batch(size, torch.Generator()) for _ in range(WARMUP + STEPS)]


@cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


if __name__ == "__main__":
    kind, address, rounds = sys.argv[1:]
    dist.init_process_group("gloo")
    serve(address, rounds, partial(prepare, kind))
