"""A captured step and a plain PyTorch loop, run side by side."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import capture_step


def net(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def points(number, size=6):
    x = torch.randn(size, 8, generator=torch.Generator().manual_seed(number))
    return x, x[:, :3].argmax(1)


@dataclass
class Loop:
    model: nn.Module
    optimizer: Any = None
    loss: Any = classify
    # Called after each step, with its number.
    between: Any = None
    batch: Any = points

    def __post_init__(self):
        self.optimizer = self.optimizer or torch.optim.AdamW(self.model.parameters(), 0.02)


def step_of(mode, model, loss, optimizer, clip=None):
    """With no mode, the step that a user writes."""
    if mode:
        return capture_step(model, loss, optimizer, capture=mode, clip_grad_norm=clip)

    def step(*batches):
        optimizer.zero_grad()
        losses = []
        for batch in batches:
            losses.append(loss(model, batch))
            (losses[-1] / len(batches)).backward()
        if clip:
            weights = [p for group in optimizer.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(weights, clip)
        optimizer.step()
        return torch.stack(losses).mean().detach()

    return step


def train(build, mode, steps=10, accumulation=1, clip=None):
    """The losses and the final state, and the step."""
    torch.manual_seed(0)
    loop = build()
    step, losses = step_of(mode, loop.model, loop.loss, loop.optimizer, clip), []
    for number in range(steps):
        first = number * accumulation
        losses.append(step(*map(loop.batch, range(first, first + accumulation))))
        if loop.between:
            loop.between(number)
    return {"losses": torch.stack(losses), **loop.model.state_dict()}, step


def assert_trains_as_plain(build, mode, **settings):
    ours, step = train(build, mode, **settings)
    torch.testing.assert_close(ours, train(build, None, **settings)[0], rtol=1e-4, atol=2e-5)
    return step
