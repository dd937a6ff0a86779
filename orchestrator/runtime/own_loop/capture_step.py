"""The step that a sweep measured, for the user's own training loop."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core.errors import ConfigError
from orchestrator.core.options import PRECISIONS, SELECTIVE
from orchestrator.core.rules import Rule, checked_checkpointing, rules_of
from orchestrator.core.spec import CaptureOptions, Spec
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.capture.modes.compile import compile_in_place
from orchestrator.runtime.capture.step import Step, step_for
from orchestrator.runtime.model.blocks import find_blocks
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.model.recompute import chosen, recompute

# TF32 is a switch of the whole process, which is the user's to set.
_PRECISION = Rule(
    choices=[p.name for p in PRECISIONS.values() if not (p.allows_tf32 or p.convert)],
    optional=False,
)


def capture_step(
    model: torch.nn.Module,
    loss: Callable[[Any, Any], Any],
    optimizer: torch.optim.Optimizer | None = None,
    *,
    capture: str = "fused",
    precision: str = "fp32",
    clip_grad_norm: float | None = None,
    master_weights: bool = False,
    checkpointing: bool | float | str = False,
    compile_mode: str = "default",
    compile_blocks: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Step:
    """Returns `step(*micro_batches)`: forward, backward, clipping and the optimizer's update.

    The step returns the mean loss and follows the learning rate that a scheduler sets. Without
    an optimizer it runs `loss(model, batch)` under `no_grad` and returns its result. Pass the
    plain model, already on its device; `group` averages gradients over those ranks.
    """
    rules, capture_rules = rules_of(Spec), rules_of(CaptureOptions)
    options = {
        "name": capture_rules["name"].check("capture", capture),
        "mode": capture_rules["mode"].check("compile_mode", compile_mode),
        "blocks": compile_blocks,
    }
    spec = Spec(
        mode="infer" if optimizer is None else "train",
        precision=_PRECISION.check("precision", precision),
        master_weights=master_weights,
        clip_grad_norm=clip_grad_norm,
        capture=options,
    )
    if clip_grad_norm != math.inf:  # which measures the norm without clipping
        rules["clip_grad_norm"].check("clip_grad_norm", clip_grad_norm and float(clip_grad_norm))
    if reason := spec.illegal():
        raise ConfigError(reason)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise ConfigError("pass the plain model and group=..., not a DistributedDataParallel")
    if master_weights and optimizer is not None and optimizer.state:
        raise ConfigError("with master_weights, load the optimizer's state after capture_step")
    if spec.compiles:
        inductor.use_the_sweeps_cache()
    if checkpointing and optimizer is not None:
        kind = checked_checkpointing(checkpointing)
        for block in chosen(find_blocks(model, None, f"checkpointing={kind!r}"), kind):
            recompute(block, selective=kind == SELECTIVE)
    by_blocks = compile_blocks and spec.compiles and not spec.capture_mode.replays_whole_step
    if by_blocks:
        for block in find_blocks(model, None, "compile_blocks=True"):
            compile_in_place(block, spec.capture_options.mode)
    elif compile_blocks:
        warnings.warn(f"compile_blocks=True has no effect on capture={capture!r}", stacklevel=2)
    recipe = Recipe(
        model,
        loss,
        optimizer,
        spec.number_format,
        clip_grad_norm,
        master_weights,
        group,
        capture=spec.capture_options,
        has_compiled_modules=by_blocks,
    )
    step = step_for(recipe)
    step.refuses_second_update = True
    return step
