"""Workloads whose losses, times, FLOPs or memory can be worked out by hand."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from orchestrator import Workload
from orchestrator.workloads import mlp

MIB = 2**20


def linear(name: str = "") -> Workload:
    """Writes down what it finds, then changes a global setting."""
    if name:
        seen = {
            "env": dict(os.environ),
            "threads": torch.get_num_threads(),
            "cores": len(os.sched_getaffinity(0)),
            "matmul": torch.get_float32_matmul_precision(),
            "world": dist.get_world_size(),
        }
        Path(f"{name}-{os.environ['RANK']}.json").write_text(json.dumps(seen))
        torch.set_float32_matmul_precision("medium")
    print("hello from the model")
    return Workload(
        nn.Linear(16, 16),
        lambda size, rng: torch.randn(size, 16, generator=rng),
        lambda model, batch: model(batch).square().mean(),
    )


def slope() -> Workload:
    """The loss is the weight: it starts at 0 and its gradient is 1."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return Workload(model, lambda size, rng: torch.ones(size, 1), lambda m, x: m(x).mean())


def sleepy() -> Workload:
    """Rank r sleeps (r + 1) * 30 ms a step, and much longer in set-up, warm-up and `batch`."""
    time.sleep(0.5)
    calls = []

    def batch(size, rng):
        time.sleep(0.1)
        return torch.ones(size, 1)

    def loss(model, x):
        time.sleep(0.03 * (dist.get_rank() + 1) if calls else 1.0)
        calls.append(1)
        return model(x).mean()

    return Workload(nn.Linear(1, 1), batch, loss)


def hungry() -> Workload:
    """Frees 400 MiB in set-up, keeps 32 MiB and 8 of weights, and borrows 64 in each forward."""
    torch.ones(100 * MIB).sum()
    kept = torch.ones(8 * MIB)

    def loss(model, x):
        return model(x).mean() + torch.ones(16 * MIB)[0] + kept[0]

    model = nn.Linear(1, 2 * MIB, bias=False)
    return Workload(model, lambda size, rng: torch.ones(size, 1), loss)


def counts_syncs() -> Workload:
    """Its loss is the number of gradient all-reduces so far."""
    syncs, hooked = [], []

    def hook(state, bucket):
        syncs.append(1)
        return allreduce_hook(state, bucket)

    def loss(model, x):
        if not hooked:
            hooked.append(model.register_comm_hook(None, hook))
        return model(x).mean() * 0 + len(syncs) + model.in_features - 1

    return Workload(nn.Linear(1, 1), lambda size, rng: torch.ones(size, 1), loss)


def loaded() -> Workload:
    rows = torch.arange(64.0)[:, None] / 64
    loader = DataLoader(TensorDataset(rows), batch_size=3, num_workers=2)
    return Workload(nn.Linear(1, 1), loss=lambda m, b: m(b[0]).square().mean(), data=loader)


def slow_in_python() -> Workload:
    """A replay runs no Python, so it is the faster one however busy the machine is."""
    workload = mlp.build(64, 2, 10)
    workload.model.register_forward_pre_hook(lambda *_: time.sleep(0.1))
    return workload


def ragged() -> Workload:
    """Batches of 1 to 9 rows."""

    def batch(size, rng):
        return torch.ones(int(torch.randint(1, 10, (), generator=rng)), 16)

    return Workload(nn.Linear(16, 16), batch, lambda m, x: m(x).mean() * len(x) * 0 + len(x))


def skips_forward() -> Workload:
    model = nn.Sequential(nn.Linear(1, 1))
    workload = slope()
    return Workload(model, workload.batch, lambda m, x: next(m.children())[0](x).mean())


def with_outputs() -> Workload:
    return Workload(nn.Linear(16, 16), linear().batch, infer=lambda m, x: {"y": m(x)})


def vectors(count=64):
    """A dataset for workload=mlp workload.width=16, with labels that only memory can learn."""
    rng = torch.Generator().manual_seed(0)
    features = torch.randn(count, 16, generator=rng)
    return torch.utils.data.TensorDataset(features, torch.randint(10, (count,), generator=rng))


def checkpointed() -> Workload:
    """It recomputes a layer whose kernels on a GPU are not those on a CPU."""
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(0.1), nn.Linear(8, 8))

    def loss(model, batch):
        return checkpoint(model, batch, use_reentrant=False).sum()

    return Workload(model, lambda count, rng: torch.randn(count, 8, generator=rng), loss)
