"""The script's `optimizer.step()`, replayed. Its gradients stay the script's own tensors."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.torch_private import foreach_copy_
from orchestrator.runtime.capture.graphs.devices import Graphs
from orchestrator.runtime.capture.update.captured import CapturedUpdate
from orchestrator.runtime.model.recipe import Recipe


class Tail:
    def __init__(self, optimizer: torch.optim.Optimizer, graphs: Graphs) -> None:
        self._optimizer, self._graphs = optimizer, graphs
        # The update needs no more of a model than where its weights are.
        weights = nn.ParameterList(self._weights()[:1])
        self.update = CapturedUpdate(Recipe(weights, lambda *_: None, optimizer), graphs)

    def step(self, plain: Callable[[], object]) -> None:
        weights = self._weights()
        found = {weight: g for weight in weights if (g := weight.grad) is not None}
        # A GradScaler has handed a fused optimizer the unscaling, which only its own step does.
        if not found or "found_inf" in vars(self._optimizer):
            plain()
            return
        try:
            self._replay(found)
        finally:
            first = next(iter(found))
            if first.grad is not found[first]:
                for weight in weights:
                    weight.grad = found.get(weight)

    @torch.no_grad()
    def _replay(self, found: dict[Tensor, Tensor]) -> None:
        update = self.update
        update.begin_step(attach=False)
        static = update.static
        gradients = [*map(found.get, static.parameters)] if static else []
        unreached: list[Tensor] = []
        if static is None or len(found) != len(gradients) or any(g is None for g in gradients):
            if any(gradient.is_sparse for gradient in found.values()):
                raise InvalidTrial(
                    f"capture={self._graphs.mode} cannot hold sparse gradients. Use capture=eager"
                )
            if static is None or found.keys() - set(static.parameters):
                static = update.hold(found)
            unreached = [weight for weight in static.parameters if weight not in found]
            pairs = zip(static.parameters, static.gradients, strict=True)
            gradients = [found.get(weight, own) for weight, own in pairs]
        foreach_copy_(static.gradients, gradients)  # type: ignore[arg-type]
        update.finish_step(unreached)

    def _weights(self) -> list[Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]
