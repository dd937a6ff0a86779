"""The update that a PyTorch user writes: unscale, clip, and the optimizer's own step."""

import inspect
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.model.recipe import Recipe, Shards


class EagerUpdate:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._optimizer = cast(torch.optim.Optimizer, recipe.optimizer)
        self._scaler = torch.amp.GradScaler(
            recipe.device.type, enabled=recipe.precision.scales_loss
        )
        self.grad_norm = torch.full((), torch.nan, device=recipe.device)

    @property
    def scale_state(self) -> tuple[float, int] | None:
        state = self._scaler.state_dict()
        return (state["scale"], state["_growth_tracker"]) if state else None

    def load_scale_state(self, scale: float, clean_steps: int) -> None:
        state = {"scale": scale, "_growth_tracker": clean_steps}
        self._scaler.load_state_dict(self._scaler.state_dict() | state)

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def step(self) -> None:
        recipe = self._recipe
        for parameter, master in recipe.masters.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()
        if recipe.shards and recipe.precision.scales_loss:
            self._spread_overflow(recipe.shards)
        self.clip()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        if recipe.masters:
            recipe.publish_masters()

    def clip(self) -> None:
        if (limit := self._recipe.clip_grad_norm) is None:
            return
        self._scaler.unscale_(self._optimizer)
        weights = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        try:
            if self._recipe.shards:
                self.grad_norm = self._norm_over_ranks(self._recipe.shards)
                nn.utils.clip_grads_with_norm_(weights, limit, self.grad_norm)
            else:
                self.grad_norm = nn.utils.clip_grad_norm_(weights, limit)
        except RuntimeError:
            if not any(weight.grad is not None and weight.grad.is_sparse for weight in weights):
                raise
            raise InvalidTrial(
                "torch cannot clip sparse gradients; leave out clip_grad_norm"
            ) from None

    def _norm_over_ranks(self, shards: Shards) -> Tensor:
        """Each shard counts once, however many ranks hold it."""
        squares = torch.zeros((), device=self._recipe.device)
        for weight, copies in shards.copies.items():
            if weight.grad is not None:
                squares += weight.grad.float().square().sum() / copies
        dist.all_reduce(squares)
        return squares.sqrt()

    def _spread_overflow(self, shards: Shards) -> None:
        """The scaler sees this rank's shards alone, yet all ranks must skip the same steps."""
        # Only a pipeline's last stage has scaled a loss, which is what sets the scaler up.
        zero_or_nan = self.scaled(0 * self._norm_over_ranks(shards))
        gradients = [w.grad for w in shards.copies if w.grad is not None and w.numel()]
        if gradients:
            min(gradients, key=Tensor.numel).add_(zero_or_nan)


def needs_closure(optimizer: torch.optim.Optimizer | None) -> bool:
    if optimizer is None:
        return False
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
