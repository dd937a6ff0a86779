"""The most tensor memory that one steady-state step holds, and what it is made of."""

from collections.abc import Iterable

import torch

from orchestrator.runtime.backend.device import device_at
from orchestrator.runtime.backend.torch_private import local, tensors_in
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.trainer import Trainer


def measure_memory(trainer: Trainer) -> dict[str, int | None]:
    """Takes one more step."""
    trainer.feed.prepare(range(trainer.steps_taken, trainer.steps_taken + 1))
    held, reserved = device_at(trainer.device).peak_memory(trainer)
    return {"peak_memory_bytes": held, "peak_reserved_bytes": reserved} | split(
        trainer.recipe, held
    )


def split(recipe: Recipe, peak: int) -> dict[str, int]:
    model, optimizer, masters = recipe.model, recipe.optimizer, list(recipe.masters.values())
    # An optimizer may hold aliases of the model's shards, with the same gradients or with copies.
    holders = ([*model.parameters(), *masters], recipe.trained())
    state = tensors_in(list(optimizer.state.values())) if optimizer else []
    parts = {
        "parameter_bytes": _bytes([*model.parameters(), *model.buffers()]),
        "gradient_bytes": max(_bytes(p.grad for p in ps if p.grad is not None) for ps in holders),
        "optimizer_bytes": _bytes([*masters, *state]),
    }
    return parts | {"activation_bytes": max(0, peak - sum(parts.values()))}


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local(tensor).nbytes for tensor in tensors if not tensor.is_sparse)
