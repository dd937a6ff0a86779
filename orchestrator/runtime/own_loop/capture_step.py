"""The step that a sweep measured, for the user's own training loop."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core.errors import ConfigError, suggest
from orchestrator.core.spec import CAPTURES, COMPILE_MODES, Spec
from orchestrator.runtime.capture.modes.table import build_step
from orchestrator.runtime.capture.step import Step
from orchestrator.runtime.model.blocks import find_blocks, recompute
from orchestrator.runtime.model.recipe import Recipe


def capture_step(
    model: torch.nn.Module,
    loss: Callable[[Any, Any], Any],
    optimizer: torch.optim.Optimizer | None = None,
    *,
    capture: str = "fused",
    precision: str = "fp32",
    clip_grad_norm: float | None = None,
    master_weights: bool = False,
    checkpointing: bool = False,
    compile_mode: str = "default",
    compile_blocks: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Step:
    """Returns `step(*micro_batches)`: forward, backward, clipping and the optimizer's update.

    The step returns the mean loss and follows the learning rate that a scheduler sets. Without
    an optimizer it runs `loss(model, batch)` under `no_grad` and returns its result. Pass the
    plain model, already on its device; `group` averages gradients over those ranks.
    """
    for name, value, choices in (
        ("capture", capture, CAPTURES),
        ("precision", precision, ("fp32", "bf16", "fp16")),
        ("compile_mode", compile_mode, COMPILE_MODES),
    ):
        if value not in choices:
            raise ConfigError(f"{name}={value!r} is not known; {suggest(str(value), choices)}")
    mode = "infer" if optimizer is None else "train"
    spec = Spec(
        mode=mode, precision=precision, master_weights=master_weights, capture={"name": capture}
    )
    if reason := spec.illegal():
        raise ConfigError(reason)
    if clip_grad_norm is not None and not clip_grad_norm > 0:
        raise ConfigError(f"clip_grad_norm={clip_grad_norm}: must be above 0")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise ConfigError("pass the plain model and group=..., not a DistributedDataParallel")
    if master_weights and optimizer is not None and optimizer.state:
        raise ConfigError("with master_weights, load the optimizer's state after capture_step")
    if checkpointing and optimizer is not None:
        recompute(find_blocks(model, None, "checkpointing=True"))
    options = {"mode": compile_mode, "blocks": compile_blocks}
    recipe = Recipe(
        model, loss, optimizer, precision, clip_grad_norm, master_weights, group, options=options
    )
    step = build_step(capture, recipe)
    step.refuses_second_update = True
    return step
