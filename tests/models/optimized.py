"""A workload with an optimizer and a schedule of its own, and one made of nested targets."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from orchestrator import Workload

X = torch.linspace(-1, 1, 32).view(8, 4).sin()


def by_name(model):
    named = list(model.named_parameters())
    biases, rest = ([p for n, p in named if ("bias" in n) == wanted] for wanted in (True, False))
    return torch.optim.SGD([{"params": biases, "lr": 0.3}, {"params": rest}], 0.05, momentum=0.5)


def as_lightning(model):
    optimizer = by_name(model)
    scheduler = {"scheduler": ExponentialLR(optimizer, 0.5), "interval": "step"}
    return {"optimizer": optimizer, "lr_scheduler": scheduler}


def build(lightning=False, net=None, activation=F.tanh):
    return Workload(
        net or nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)),
        batch=lambda size, rng: X[:size],
        loss=lambda model, x: (activation(model(x)) - 0.5).square().mean(),
        optimizer=as_lightning if lightning else by_name,
        schedule=None if lightning else lambda optimizer: ExponentialLR(optimizer, 0.5),
    )
