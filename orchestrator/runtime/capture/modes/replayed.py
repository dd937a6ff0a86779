"""What all steps share that are recorded and replayed. By itself it is inference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.graphs.devices import graphs_for
from orchestrator.runtime.capture.graphs.replays import Replays
from orchestrator.runtime.capture.modes.advice import advice_for
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.capture.step import Step
from orchestrator.runtime.flops.counter import is_counting
from orchestrator.runtime.model.recipe import Recipe


class ReplayedStep(Step):
    steps_to_settle = 2
    records_each_shape = True

    def __init__(self, recipe: Recipe, *, compiled: bool) -> None:
        super().__init__(recipe)
        self.name = "fused" if compiled else "graph"
        if compiled:
            inductor.require_compiler(self.name)
        recipe.check_sized(self.name)
        self._graphs = graphs_for(recipe.device, self.name, compiled=compiled)
        # Weights that the optimizer trains outside the model.
        self._outside: list[Tensor] = []
        roots = {"model": recipe.model, "loss": recipe.loss, "weights": self._outside}
        self._replays = Replays(self._graphs, roots)

    @property
    def captures(self) -> int:
        return self._replays.captures

    def zero_grad(self) -> None:
        """The gradients' buffers are part of the graph."""

    def notes(self) -> list[str]:
        return list(self._graphs.notes)

    def pause_checks(self) -> None:
        self._replays.checks = False

    def resume_checks(self) -> None:
        self._replays.checks = True
        self._replays.doubt()

    def _forward(self, batch: Any) -> Any:
        # Autocast's cache would keep casts of old weights alive in the graph.
        return self.recipe.forward(self.recipe.model, batch, cache_casts=False)

    def _refusal(self, hazard: Hazard, batch: Any) -> InvalidTrial:
        return self._graphs.refuse(hazard, advice_for(self.recipe, batch))

    def _infer(self, batch: Any) -> Any:
        if is_counting():
            return self._forward(batch)
        self._replays.follow()
        try:
            form, tensors = self._replays.run(self._forward, Tree(batch))
        except Hazard as hazard:
            raise self._refusal(hazard, batch) from None
        return form.rebuilt([tensor.clone() for tensor in tensors])

    def _train(self, batches: Sequence[Any]) -> Tensor:
        raise TypeError("this step has no optimizer")

    def _gradients(self, loss: Tensor, leaves: list[Tensor]) -> dict[Tensor, Tensor]:
        try:
            gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
        except RuntimeError as error:
            if "use_reentrant" not in str(error):
                raise
            raise InvalidTrial(
                f"capture={self._graphs.mode} needs checkpoint(..., use_reentrant=False)"
            ) from None
        return {leaf: g for leaf, g in zip(leaves, gradients, strict=True) if g is not None}
