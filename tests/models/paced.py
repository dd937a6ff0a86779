"""Workloads that the second pass over the timed steps could upset, or be upset by."""

import itertools
import os
import signal
from pathlib import Path

import known
import psutil
import torch
from torch import nn

from orchestrator import Workload


def logs_batches(name: str) -> Workload:
    """Batches of 1 to 9 rows. Each step writes its batch's size down."""
    workload = known.ragged()
    once = workload.loss

    def loss(model, x):
        with Path(f"{name}-{os.getpid()}.sizes").open("a") as file:
            file.write(f"{len(x)} ")
        return once(model, x)

    workload.loss = loss
    return workload


def diverges() -> Workload:
    """Its loss is finite for twelve steps."""
    workload, calls = known.linear(), itertools.count()
    once = workload.loss
    workload.loss = lambda model, x: once(model, x) + (0 if next(calls) < 12 else torch.inf)
    return workload


def changes_torch() -> Workload:
    nn.functional.gelu = None
    torch.use_deterministic_algorithms(True)
    return known.linear()


def kills_children() -> Workload:
    for child in psutil.Process().children():
        os.kill(child.pid, signal.SIGKILL)
        child.wait()
    return known.linear()


def in_process_loader() -> Workload:
    workload = known.loaded()
    workload.data = workload.data.dataset
    return workload
