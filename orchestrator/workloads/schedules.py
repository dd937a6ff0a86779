"""Schedules of the learning rate that torch has no single class for."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def warmup(
    optimizer: Optimizer, steps: int, total_steps: int | None = None, final_factor: float = 0.0
) -> LambdaLR:
    def factor(step: int) -> float:
        if step < steps or total_steps is None:
            return min(1.0, (step + 1) / max(1, steps))
        done = min(1.0, (step - steps) / max(1, total_steps - steps))
        return final_factor + (1 - final_factor) * (1 + math.cos(math.pi * done)) / 2

    return LambdaLR(optimizer, factor)
