"""DDP, torch's ZeRO and FSDP as hand-written torchrun scripts, for layouts.py."""

import sys
from functools import partial

import models
import torch
import torch.distributed as dist
from harness.turns import STEPS, WARMUP, serve
from peers import plain_step
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

BATCH_SIZE = 128
# With its buckets, it sends each rank's weights in one broadcast.
ZERO = partial(
    ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, parameters_as_bucket_view=True
)


def workload():
    return models.deep_mlp(width=512, depth=6)


def prepare(kind):
    work = workload()
    if kind == "fsdp":
        for module in (*work.model, work.model):
            fully_shard(module)
    else:
        work.model = torch.nn.parallel.DistributedDataParallel(work.model)
    step = plain_step(work, clip=None, optimizer=ZERO if kind == "zero1" else torch.optim.AdamW)
    return step, [work.batch(BATCH_SIZE, torch.Generator()) for _ in range(WARMUP + STEPS)]


if __name__ == "__main__":
    kind, address, rounds = sys.argv[1:]
    dist.init_process_group("gloo")
    serve(address, rounds, partial(prepare, kind))
