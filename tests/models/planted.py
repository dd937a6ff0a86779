"""Faults that the verification gate has to catch. Each appears only outside the reference."""

import os

import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import Workload
from orchestrator.runtime.capture.graphs import replays
from orchestrator.runtime.capture.update import static


def bake_the_rate():
    follow = static.StaticUpdate.before_step

    def once(self):
        follow(self)
        self.before_step = lambda: None

    static.StaticUpdate.before_step = once


def leave_the_input_stale():
    run, first = replays.Replays.run, []

    def stale(self, function, batch, *rest):
        first.append(batch)
        return run(self, function, first[0], *rest)

    replays.Replays.run = stale


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1.02 if os.environ["WORLD_SIZE"] != "1" else 1.0)


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.first, self.second = nn.Linear(16, 64), nn.Linear(64, 4)

    def forward(self, x):
        if self.fault.startswith("big_") and len(x) > 2 and os.environ["WORLD_SIZE"] == "1":
            torch.empty(2**50)
        is_wrong = self.fault in ("gradient", "big_and_wrong")
        bias = WrongSlope.apply(self.first.bias) if is_wrong else self.first.bias
        hidden = F.linear(x, self.first.weight, bias).tanh()
        if self.fault == "dropout":
            hidden = F.dropout(hidden, 0.5) + 0.1 * torch.randn_like(hidden)
        if self.fault == "sync":
            hidden = hidden / hidden.abs().max().item()
        return self.second(hidden)


def build(fault: str = "none") -> Workload:
    if fault == "rate":
        bake_the_rate()
    if fault == "stale":
        leave_the_input_stale()
    if fault == "too_big" and os.environ["WORLD_SIZE"] == "1":
        torch.empty(2**50)
    with open("builds.txt", "a") as builds:
        builds.write(f"{fault} {os.environ['WORLD_SIZE']}\n")

    def batch(size, rng):
        return torch.randn(size, 16, generator=rng), torch.randint(4, (size,), generator=rng)

    return Workload(Net(fault), batch, lambda model, b: F.cross_entropy(model(b[0]), b[1]))
