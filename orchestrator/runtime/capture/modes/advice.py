"""Which modes to suggest for a step that cannot be replayed, from a run of that very step."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.backend.torch_private import (
    TorchDispatchMode,
    running_backward_node,
    written_by,
)
from orchestrator.runtime.backend.trees import map_tensors
from orchestrator.runtime.capture.recording.hazards import lacks_fixed_memory
from orchestrator.runtime.capture.recording.undo import Undo, leaving_no_trace
from orchestrator.runtime.model.recipe import Recipe


def advice_for(recipe: Recipe, batch: Any) -> str:
    if recipe.optimizer is None:
        return "Use capture=compile, or change that code"
    batch = map_tensors(lambda tensor: tensor.detach().to(recipe.device, copy=True), batch)
    with leaving_no_trace(recipe.device) as undo, torch.enable_grad(), _Observer(undo) as observer:
        loss = recipe.forward(recipe.model, batch)
        differentiates_twice = observer.saw_backward
        gradients = torch.autograd.grad(loss, recipe.trained(), allow_unused=True)
    reached = [gradient for gradient in gradients if gradient is not None]
    if any(gradient.is_sparse for gradient in reached):
        return "Use capture=eager, or change that code"
    reaches_all = len(reached) == len(gradients)
    if differentiates_twice:  # torch.compile cannot
        mode = "capture=harvest" if reaches_all else "capture=eager"
    else:
        mode = "capture=compile_harvest"
        if reaches_all:
            mode += " (or capture=harvest, if every parameter gets a gradient in every step)"
    if recipe.group is not None and not reaches_all:
        mode += " with parallel.find_unused=true"
    return f"Use {mode}, or change that code"


class _Observer(TorchDispatchMode):
    def __init__(self, undo: Undo) -> None:
        super().__init__()
        self._undo, self.saw_backward = undo, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.saw_backward |= running_backward_node() is not None
        for tensor in written_by(op, args, kwargs):
            # Weights and buffers. Saving each activation too would double the step's memory.
            if _is_plain(tensor) and tensor.grad_fn is None and not running_backward_node():
                self._undo.save(tensor.untyped_storage())
        return op(*args, **kwargs)


def _is_plain(tensor: Tensor) -> bool:
    return lacks_fixed_memory(tensor) is None
