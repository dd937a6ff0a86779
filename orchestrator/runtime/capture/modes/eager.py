"""capture=eager: the loop that a PyTorch user writes."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.torch_private import when_gradients_are_computed
from orchestrator.runtime.capture.modes.ddp import Replicated, start_from_the_same_weights
from orchestrator.runtime.capture.step import Step, mean
from orchestrator.runtime.model.recipe import Recipe


class EagerStep(Step):
    name = "eager"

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
        self._optimizer = cast(torch.optim.Optimizer, recipe.optimizer)
        self._ddp = None
        if recipe.group is not None and recipe.optimizer is not None:
            self._model = self._ddp = Replicated(recipe, own_gradients)
        start_from_the_same_weights(recipe, model_too=False)
        self._scaler = (
            torch.amp.GradScaler(recipe.device.type) if recipe.precision.scales_loss else None
        )
        self._reevaluates = needs_closure(recipe.optimizer)
        if self._reevaluates and (recipe.precision.scales_loss or recipe.masters):
            raise InvalidTrial(
                f"{type(recipe.optimizer).__name__} re-evaluates the loss, which loss scaling "
                "and master_weights do not allow; use precision=fp32 or bf16"
            )

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.get_scale()

    def zero_grad(self) -> None:
        if self.recipe.optimizer is not None:
            self._optimizer.zero_grad()
        for parameter in self.recipe.masters:
            parameter.grad = None

    def notes(self) -> list[str]:
        return ["FLOPs are those of one evaluation of the loss"] * self._reevaluates

    def _infer(self, batch: Any) -> Any:
        return self.recipe.forward(self._model, batch, loss=self._loss)

    def _train(self, batches: Sequence[Any]) -> Tensor:
        if self._reevaluates:
            return cast(Tensor, self._optimizer.step(cast(Any, lambda: self._evaluate(batches))))
        loss = self._gradients(batches)
        self.update()
        return loss

    def update(self) -> None:
        """All that follows backward."""
        for parameter, master in self.recipe.masters.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()
        self._clip()
        if self._scaler is None:
            self._optimizer.step()
        else:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        if self.recipe.masters:
            self.recipe.publish_masters()

    def _evaluate(self, batches: Sequence[Any]) -> Tensor:
        """Every replica must see the same loss, or they would take different turns."""
        loss = self._gradients(batches)
        self._clip()
        if self.recipe.group is not None:
            dist.all_reduce(loss := loss / self.recipe.replicas, group=self.recipe.group)
        return loss

    def _gradients(self, batches: Sequence[Any]) -> Tensor:
        self._begin("optimizer")
        if self.recipe.master_weights:
            self.recipe.trained()  # gives newly trained parameters their masters
        self.zero_grad()
        return self._backward(batches)

    def _clip(self) -> None:
        if (limit := self.recipe.clip_grad_norm) is not None:
            if self._scaler is not None:
                self._scaler.unscale_(self._optimizer)
            weights = [w for group in self._optimizer.param_groups for w in group["params"]]
            if any(weight.grad is not None and weight.grad.is_sparse for weight in weights):
                raise InvalidTrial("torch cannot clip sparse gradients; leave out clip_grad_norm")
            self.grad_norm = nn.utils.clip_grad_norm_(weights, limit)

    def _backward(self, batches: Sequence[Any]) -> Tensor:
        if self._ddp is not None and self._ddp.is_outdated():
            self._model = self._ddp = self._ddp.renewed()
        count, losses = len(batches), []
        for position in range(count - 1):
            with nullcontext() if self._ddp is None else self._ddp.no_sync():
                losses.append(self._micro_batch(batches[position], position, count))
        losses.append(self._micro_batch(batches[-1], count - 1, count))
        self._begin("optimizer")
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
        self._scaled(loss if count == 1 else loss / count).backward()
        return loss.detach()

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self._scaler is None else self._scaler.scale(loss)


def needs_closure(optimizer: torch.optim.Optimizer | None) -> bool:
    if optimizer is None:
        return False
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
