"""Lists the dropout masks of a trial's steps, each by the state of the generators that draw it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orchestrator.core.reports import Mask, MasksReport
from orchestrator.core.task import Task
from orchestrator.runtime.backend import inductor, seeds
from orchestrator.runtime.backend.torch_private import local
from orchestrator.runtime.capture.recording.hazards import current_location
from orchestrator.runtime.flops.counter import is_recomputing
from orchestrator.runtime.model.batches import digest_of
from orchestrator.runtime.parallel.dropout import around_dropout
from orchestrator.runtime.trainer import Trainer

_STEPS = 2


def list_masks(task: Task, device: torch.device) -> MasksReport:
    masks: list[Mask] = []

    @torch.compiler.disable
    def draw(plain: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Without gradients it is a pipeline's dry run, or what an earlier stage really does.
        if torch.is_grad_enabled() and running:
            mask = Mask(
                step=trainer.steps_taken,
                state=digest_of(list(map(seeds.state_of, seeds.generators(device)))),
                input=digest_of(local(input)),
                recomputed=is_recomputing(),
                line=", called from ".join(f"{file}:{line}" for file, line in current_location()),
            )
            masks.append(mask)
        return plain(input, *args, **kwargs)

    running = False
    if task.spec.compiles:
        inductor.list_torchs_functions()
    around_dropout(draw)  # before the layout's own, so that this sees what that has seeded
    trainer, running = Trainer(task.spec, device), True
    for _ in range(_STEPS):
        trainer.advance()
    return {"replica": trainer.dims.position["data"], "masks": masks}
