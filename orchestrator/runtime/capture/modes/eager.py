"""capture=eager: the loop that a PyTorch user writes."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.capture.modes.autograd import AutogradStep
from orchestrator.runtime.capture.update.eager import EagerUpdate, needs_closure
from orchestrator.runtime.model.recipe import Recipe


class EagerStep(AutogradStep):
    name = "eager"
    update: EagerUpdate

    def __init__(self, recipe: Recipe, *, loss: Callable[[Any, Any], Any] | None = None) -> None:
        self._reevaluates = needs_closure(recipe.optimizer)
        optimizer = type(recipe.optimizer).__name__
        if self._reevaluates and (recipe.precision.scales_loss or recipe.masters):
            raise InvalidTrial(
                f"{optimizer} re-evaluates the loss, which loss scaling and master_weights do not "
                "allow; use precision=fp32 or bf16"
            )
        if self._reevaluates and recipe.shards:
            raise InvalidTrial(
                f"{optimizer} needs the whole model on each rank; use parallel=ddp alone"
            )
        super().__init__(recipe, loss=loss)
        if recipe.optimizer is not None:
            self.update = EagerUpdate(recipe)

    def notes(self) -> list[str]:
        return ["FLOPs are those of one evaluation of the loss"] if self._reevaluates else []

    def _train(self, batches: Sequence[Any]) -> Tensor:
        if self._reevaluates:
            return cast(Any, self.recipe.optimizer).step(lambda: self._evaluate(batches))
        loss = self._gradients(batches)
        self._begin_update()
        for weight, gradient in (
            self.recipe.shards.gradients().items() if self.recipe.shards else ()
        ):
            weight.grad = gradient
        self.update.step()
        self._broadcast_weights()
        return loss

    def _evaluate(self, batches: Sequence[Any]) -> Tensor:
        """Every replica must see the same loss, or they would take different turns."""
        loss = self._gradients(batches)
        self.update.clip()
        if self.recipe.group is not None:
            dist.all_reduce(loss := loss / self.recipe.replicas, group=self.recipe.group)
        return loss

    def _gradients(self, batches: Sequence[Any]) -> Tensor:
        self._begin("optimizer")
        self.recipe.add_masters()
        self.zero_grad()
        return self._backward(batches)
