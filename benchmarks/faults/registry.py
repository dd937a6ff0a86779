"""The table of faults, and the small models that carry them."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import Workload
from orchestrator.workloads import gpt

WIDTH, CLASSES = 32, 4
TWO_RANKS, GRAPH = {"world_size": 2}, {"capture": "graph"}


class Fault(NamedTuple):
    kind: str
    build: Callable[[], Workload]
    settings: dict


FAULTS: dict[str, Fault] = {}


def fault(**settings):
    def register(build):
        FAULTS[build.__name__] = Fault(build.__module__.rpartition(".")[2], build, settings)
        return build

    return register


def split(kind="ddp", **parallel):
    return {**TWO_RANKS, "parallel": (kind, parallel)}


def in_the_trial():
    """For faults of the user's code: the reference has one rank."""
    return os.environ["WORLD_SIZE"] != "1"


def wrap(owner, name, change):
    """`change(plain, *arguments)` takes the place of a function or a method."""
    plain = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: change(plain, *args, **kwargs))


class Net(nn.Module):
    def __init__(self, extra=nn.Identity, depth=4):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), extra(), nn.GELU()) for _ in range(depth))
        self.blocks = nn.ModuleList(blocks)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def points(size, rng):
    features = torch.randn(size, WIDTH, generator=rng)
    return features, features[:, :CLASSES].argmax(1)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def classifier(model=None, batch=points, loss=cross_entropy):
    return Workload(model or Net(), batch, loss)


def dropping():
    return classifier(Net(lambda: nn.Dropout(0.1)))


def language_model(dropout=0.0):
    return gpt.build("tiny", 2, 32, 4, 64, 16, dropout, None, False)
