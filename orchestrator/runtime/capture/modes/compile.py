"""capture=compile: `torch.compile` of model and loss, or of each block, in the eager loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.options import COMPILE_MODES
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.backend.device import is_accelerator
from orchestrator.runtime.backend.torch_private import pytree
from orchestrator.runtime.capture.modes.eager import EagerStep
from orchestrator.runtime.model.recipe import Recipe


class CompiledStep(EagerStep):
    name = "compile"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe, loss=compiled_loss(recipe, self.name))
        self._replays = COMPILE_MODES[recipe.capture.mode] and is_accelerator(recipe.device)
        # Those modes warm up, then record a CUDA graph, then replay it.
        self.steps_to_settle = 3 if self._replays else 1

    @property
    def captures(self) -> int:
        return inductor.graphs_compiled()

    def notes(self) -> list[str]:
        return super().notes() + compile_notes()

    def _train(self, batches: Sequence[Any]) -> Tensor:
        if not self._replays:
            return super()._train(batches)
        torch.compiler.cudagraph_mark_step_begin()
        return super()._train(batches).clone()

    def _infer(self, batch: Any) -> Any:
        if not self._replays:
            return super()._infer(batch)
        torch.compiler.cudagraph_mark_step_begin()
        return pytree.tree_map_only(Tensor, Tensor.clone, super()._infer(batch))


def compiled_loss(recipe: Recipe, capture: str) -> Callable[[Any, Any], Any]:
    """The loss together with the model that it calls."""
    if recipe.has_compiled_modules:
        return recipe.loss
    inductor.require_compiler(capture)
    mode = recipe.capture.mode
    return inductor.true_to_eager(torch.compile(recipe.loss, mode=mode))


def compile_in_place(module: nn.Module, mode: str) -> None:
    """Only `forward`, so that the hooks of FSDP and the pipeline stay outside the graph."""
    inductor.require_compiler("compile")
    module.forward = torch.compile(module.forward, mode=mode)


def compile_notes() -> list[str]:
    if not inductor.graphs_compiled():
        raise InvalidTrial(
            "torch.compile compiled nothing: Dynamo is disabled or gave up on this code; use "
            "capture=eager or capture=fused"
        )
    breaks = inductor.graph_breaks()
    note = f"torch.compile met {breaks} graph breaks; env.TORCH_LOGS=graph_breaks logs them"
    return [note] if breaks else []
