"""The script's `optimizer.step()`, replayed. Its gradients stay the script's own tensors."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.torch_private import foreach_copy_
from orchestrator.runtime.capture.graphs.devices import Graphs
from orchestrator.runtime.capture.update.captured import CapturedUpdate
from orchestrator.runtime.model.recipe import Recipe

_GRAD = attrgetter("grad")


class Tail:
    def __init__(self, optimizer: torch.optim.Optimizer, graphs: Graphs) -> None:
        self._optimizer, self._graphs = optimizer, graphs
        # The update needs no more of a model than where its weights are.
        weights = nn.ParameterList(self._weights()[:1])
        self.update = CapturedUpdate(Recipe(weights, lambda *_: None, optimizer), graphs)

    def step(self, plain: Callable[[], object]) -> None:
        weights = self._weights()
        own = list(map(_GRAD, weights))
        reached = [position for position, gradient in enumerate(own) if gradient is not None]
        # A GradScaler has handed a fused optimizer the unscaling, which only its own step does.
        if not reached or "found_inf" in vars(self._optimizer):
            plain()
            return
        try:
            self._replay(weights, own, len(reached))
        finally:
            if weights[reached[0]].grad is not own[reached[0]]:
                for weight, gradient in zip(weights, own, strict=True):
                    weight.grad = gradient

    @torch.no_grad()
    def _replay(self, weights: list[Tensor], own: list[Any], reached: int) -> None:
        update = self.update
        update.begin_step(attach=False)
        static = update.static
        # The usual step hashes no tensor, which is a call of Python for each.
        gradients = [g for g in map(_GRAD, static.parameters) if g is not None] if static else []
        unreached: list[Tensor] = []
        if static is None or not reached == len(gradients) == len(static.parameters):
            found = {w: g for w, g in zip(weights, own, strict=True) if g is not None}
            if any(gradient.is_sparse for gradient in found.values()):
                raise InvalidTrial(
                    f"capture={self._graphs.mode} cannot hold sparse gradients. Use capture=eager"
                )
            if static is None or found.keys() - set(static.parameters):
                static = update.hold(found)
            unreached = [weight for weight in static.parameters if weight not in found]
            pairs = zip(static.parameters, static.gradients, strict=True)
            gradients = [found.get(weight, buffer) for weight, buffer in pairs]
        foreach_copy_(static.gradients, gradients)
        update.finish_step(unreached)

    def _weights(self) -> list[Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]
