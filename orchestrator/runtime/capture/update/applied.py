"""Stops a loop from applying, with `optimizer.step()`, gradients that a step has applied already.

`.grad` stays after a step, for logging. A trainer that steps the optimizer itself would find it.
"""

from functools import cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from orchestrator.core.errors import OrchestratorError
from orchestrator.runtime.backend.torch_private import write_count

# Clipping writes once. Clearing in place and another backward pass write twice.
_MOST_WRITES = 1
# Of the latest step: a weight, its gradient, and that gradient's count of writes.
_witness: list[tuple[ref[Tensor], ref[Tensor], int]] = []


def before_step() -> None:
    """A step makes its own gradients, and may call the optimizer itself."""
    _install()
    _witness.clear()


def after_step(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        # At a rate of zero nothing was applied.
        for weight in group["params"] if _is_positive(group.get("lr", 1)) else ():
            if (gradient := weight.grad) is not None:
                _witness.append((ref(weight), ref(gradient), write_count(gradient)))
                return


def _is_applied(optimizer: Optimizer) -> bool:
    for weight, gradient, writes in _witness:
        held, applied = weight(), gradient()
        if held is not None and applied is not None and held.grad is applied:
            weights = (each for group in optimizer.param_groups for each in group["params"])
            return held in set(weights) and write_count(applied) - writes <= _MOST_WRITES
    return False


def _is_positive(rate: Any) -> bool:
    return not isinstance(rate, int | float) or rate > 0


@torch.compiler.disable
def refuse_second_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if _is_applied(optimizer):
        raise OrchestratorError(
            f"{type(optimizer).__name__}.step() would apply gradients that capture_step's step has "
            "applied already. That step includes the update: leave out the other one, or call "
            "model.zero_grad() after the step"
        )


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(refuse_second_update)
