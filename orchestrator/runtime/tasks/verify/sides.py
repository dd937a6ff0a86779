"""Sets up either side of a verification: the trial, or its reference."""

import torch
from torch.nn.parameter import is_lazy

from orchestrator.core.options import PRECISIONS
from orchestrator.core.task import Task
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.parallel.layout import intercept_functions
from orchestrator.runtime.tasks.verify import draws
from orchestrator.runtime.tasks.verify.handover import FirstWeights
from orchestrator.runtime.tasks.verify.replicas import ReplicasInTurn
from orchestrator.runtime.trainer import Trainer


class Side:
    def __init__(self, task: Task, device: torch.device) -> None:
        spec, check = task.spec, task.check
        intercept_functions(spec)  # first, so that dropout that is off does not reach them
        self._in_fp32 = None
        if check.draws_as_reference and spec.number_format.is_low:
            self._in_fp32 = draws.DrawsInFp32(dropout_too=spec.on_gpus)
        if check.draws_as_reference and spec.compiles:
            inductor.draw_random_numbers_as_eager()
        if check.dropout == "none":
            draws.draw_in_logical_order()
        if check.dropout != "all":
            draws.turn_dropout_off(only_in_attention=check.dropout != "none")
        self.first_weights = FirstWeights(task)
        self.trainer = trainer = Trainer(spec, device, self.first_weights.build, always_seed=True)
        if check.dropout != "all":
            draws.turn_recurrent_dropout_off(trainer.model)
        self.replicas = None
        if task.kind != "probe" and trainer.optimizer is not None:
            trainer.step = self.replicas = ReplicasInTurn(trainer.recipe, check)
        if check.stages > 1:
            draws.draw_as_stages(trainer, check.stages)
        if check.jitter:
            jitter(trainer.model, *check.jitter)
        self._own_generators = draws.OwnGenerators(trainer)

    def has_redrawn(self) -> bool:
        """Whether any random number so far is not the one that a timed run draws."""
        return self._own_generators.have_drawn() or bool(self._in_fp32 and self._in_fp32.was_needed)


def jitter(model: torch.nn.Module, precision: str, seed: int) -> None:
    generator, size = torch.Generator().manual_seed(seed), PRECISIONS[precision].rounding
    for weight in model.parameters():
        if not is_lazy(weight) and (weight.is_floating_point() or weight.is_complex()):
            factor = torch.empty(weight.shape).uniform_(1 - size, 1 + size, generator=generator)
            weight.detach().mul_(factor.to(weight.device))
