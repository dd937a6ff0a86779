"""What the modes share whose forward and backward run in Python, in any layout."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from orchestrator.runtime.backend.torch_private import when_gradients_are_computed
from orchestrator.runtime.capture.modes.ddp import Replicated, start_from_the_same_weights
from orchestrator.runtime.capture.step import Step, mean
from orchestrator.runtime.model.recipe import Recipe


class AutogradStep(Step):
    def __init__(
        self,
        recipe: Recipe,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        own_gradients: bool = False,
    ) -> None:
        """`loss` wraps the recipe's. With `own_gradients`, DDP leaves `.grad` where it is."""
        super().__init__(recipe)
        self._model, self._loss = recipe.model, loss
        self._pipeline = recipe.shards.pipeline if recipe.shards else None
        self._ddp = None
        if recipe.group is not None and recipe.optimizer is not None:
            self._model = self._ddp = Replicated(recipe, own_gradients)
        start_from_the_same_weights(recipe, model_too=False)
        if recipe.shards:  # FSDP and pipelines set themselves up in their first step
            self.steps_to_settle = max(self.steps_to_settle, 1)

    def zero_grad(self) -> None:
        recipe = self.recipe
        if recipe.optimizer is not None:
            recipe.optimizer.zero_grad()
        if recipe.shards:  # the optimizer holds aliases of some of the parameters
            recipe.model.zero_grad()
        for parameter in recipe.masters:
            parameter.grad = None

    def _infer(self, batch: Any) -> Any:
        if self._pipeline:
            return self._pipeline.infer(self.recipe, batch)
        return self.recipe.forward(self._model, batch, loss=self._loss)

    def _backward(self, batches: Sequence[Any]) -> Tensor:
        """Leaves the optimizer's weights with their gradients, averaged over the replicas."""
        if self._pipeline:
            loss = self._pipeline.train(
                self.recipe, batches, self.update.scaled, self._begin_micro_batch, self._begin
            )
        else:
            loss = self._accumulate(batches)
        if self.recipe.shards:
            self._begin("communication")
            self.recipe.shards.reduce_gradients()
        self._begin("optimizer")
        return loss

    def _broadcast_weights(self) -> None:
        if self.recipe.shards:
            self._begin("communication")
            self.recipe.shards.broadcast_weights()

    def _accumulate(self, batches: Sequence[Any]) -> Tensor:
        if self._ddp is not None and self._ddp.is_outdated():
            self._model = self._ddp = self._ddp.renewed()
        count, losses = len(batches), []
        for position in range(count - 1):
            with nullcontext() if self._ddp is None else self._ddp.no_sync():
                losses.append(self._micro_batch(batches[position], position, count))
        losses.append(self._micro_batch(batches[-1], count - 1, count))
        if self._ddp is not None:
            self._ddp.check_called()
        return mean(losses)

    def _micro_batch(self, batch: Any, position: int, count: int) -> Tensor:
        self._begin_micro_batch(position)
        self._begin("forward")
        loss = self.recipe.forward(self._model, batch, loss=self._loss)
        self._begin("backward")
        if self.on_phase and self.recipe.group is not None:
            when_gradients_are_computed(loss, lambda: self._begin("communication"))
        self.update.scaled(loss if count == 1 else loss / count).backward()
        return loss.detach()
