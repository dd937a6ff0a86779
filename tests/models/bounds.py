"""Workloads built to be limited by one thing each."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset

from orchestrator import Workload


def averaged(model, width, loss=lambda model, x: model(x).mean()):
    return Workload(model, lambda size, rng: torch.full((size, width), 0.5), loss)


def launch() -> Workload:
    return averaged(nn.Sequential(*(nn.Linear(4, 4) for _ in range(60))), 4)


def compute() -> Workload:
    return averaged(nn.Sequential(nn.Linear(768, 768), nn.Linear(768, 768)), 768)


def memory() -> Workload:
    large = torch.ones(2**23)
    return averaged(nn.Linear(4, 4), 4, lambda model, x: (large * model(x).mean() + large).mean())


def communication() -> Workload:
    """A table of which a step reads one row. With a larger one, page faults take as long."""
    ids = torch.zeros(1, dtype=torch.long)
    return averaged(nn.Embedding(1024, 2048), 1, lambda model, x: model(ids).mean())


def straggler() -> Workload:
    def loss(model, x):
        time.sleep(0.1 * dist.get_rank())
        return model(x).mean()

    return averaged(nn.Linear(4, 4), 4, loss)


class Slow(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.ones(4)


def slow_loader() -> Workload:
    return Workload(nn.Linear(4, 4), loss=lambda model, x: model(x).mean(), data=Slow())


def slow_batch() -> Workload:
    def batch(size, rng):
        time.sleep(0.05)
        return torch.ones(size, 4)

    return Workload(nn.Linear(4, 4), batch, lambda model, x: model(x).mean())


def synthetic() -> Workload:
    def batch(size, rng):
        return torch.randn(size, 2**19, generator=rng)[:, :4].clone()

    return Workload(nn.Linear(4, 4), batch, lambda model, x: model(x).mean())


def watched() -> Workload:
    """Its loss is 1 under a profiler or a dispatch mode, and otherwise 0."""

    def loss(model, x):
        watching = torch.autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack()
        time.sleep(0.2 if watching else 0.0)
        return model(x).mean() * 0 + bool(watching)

    return averaged(nn.Linear(4, 4), 4, loss)
