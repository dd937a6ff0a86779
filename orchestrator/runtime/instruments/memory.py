"""The most tensor memory that one steady-state step holds, and what it is made of."""

from collections.abc import Iterable, Sequence

import torch

from orchestrator.runtime.backend.device import device_at
from orchestrator.runtime.backend.torch_private import local, tensors_in
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.trainer import Trainer


def measure_memory(trainer: Trainer) -> dict[str, int | None]:
    """Takes one more step."""
    device = device_at(trainer.device)
    held, reserved = trainer.drive(device.peak_memory(trainer.model, trainer.zero_grad), 1)
    parts = split(trainer.recipe, held)
    return {"peak_memory_bytes": held, "peak_reserved_bytes": reserved} | parts


def split(recipe: Recipe, peak: int) -> dict[str, int]:
    optimizers = [recipe.optimizer] if recipe.optimizer else []
    return parts_of(
        recipe.model, optimizers, peak, [*recipe.all_masters.values()], recipe.trained()
    )


def parts_of(
    model: torch.nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    peak: int,
    masters: Sequence[torch.Tensor] = (),
    aliases: Sequence[torch.Tensor] = (),
) -> dict[str, int]:
    """An optimizer may hold `aliases` of the model's shards, with the same gradients or copies."""
    holders = ([*model.parameters(), *masters], aliases)
    state = tensors_in([list(optimizer.state.values()) for optimizer in optimizers])
    parts = {
        "parameter_bytes": _bytes([*model.parameters(), *model.buffers()]),
        "gradient_bytes": max(_bytes(p.grad for p in ps if p.grad is not None) for ps in holders),
        "optimizer_bytes": _bytes([*masters, *state]),
    }
    return parts | {"activation_bytes": max(0, peak - sum(parts.values()))}


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(local(tensor).nbytes for tensor in tensors if not tensor.is_sparse)
