"""The FLOPs of one replica's step, however its model is laid out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from orchestrator.runtime.backend.failures import needs_values
from orchestrator.runtime.backend.torch_private import fake_tensors
from orchestrator.runtime.backend.trees import map_tensors
from orchestrator.runtime.builder import build
from orchestrator.runtime.flops.counter import FlopCount, count_flops
from orchestrator.runtime.instruments.census import Census
from orchestrator.runtime.model.feed import to_device
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.parallel.mesh import unsharded
from orchestrator.runtime.trainer import Trainer


def flops_of_replica(
    trainer: Trainer, census: Census, notes: list[str], *, only_fake: bool = False
) -> dict[str, int]:
    """The mean over the timed steps. A replica's first rank reports them, and the rest zeros."""
    kinds, examples = ("model", "executed", "elementwise"), census.examples
    if trainer.dims.asked_for:
        _ = trainer.dims.alone  # all ranks make it together
    if any(index for axis, index in trainer.dims.position.items() if axis != "data"):
        return dict.fromkeys(kinds, 0)
    if trainer.shards or only_fake:
        counts = _count_whole(trainer, examples, only_fake)
    else:
        counts = _count(trainer.recipe, examples)
    notes += uncounted_note([name for count in counts for name in count.uncounted])
    pairs = list(zip(counts, census.occurrences, strict=True))
    return {kind: round(sum(times * getattr(c, kind) for c, times in pairs)) for kind in kinds}


def count_micro_batch(recipe: Recipe, batch: Any) -> FlopCount:
    if recipe.optimizer is None:
        with torch.no_grad():
            return count_flops(lambda: recipe.forward(recipe.model, batch))
    return count_flops(lambda: recipe.forward(recipe.model, batch).backward())


def uncounted_note(names: list[str]) -> list[str]:
    listed = ", ".join(sorted(set(names)))
    return [f"FLOPs leave out {listed}: no formula is known"] if names else []


def _count(
    recipe: Recipe, batches: list[Any], convert: Callable[[Any], Any] | None = None
) -> list[FlopCount]:
    convert = convert or (lambda batch: to_device(batch, recipe.device))
    return [count_micro_batch(recipe, convert(batch)) for batch in batches]


def _count_whole(trainer: Trainer, batches: list[Any], only_fake: bool) -> list[FlopCount]:
    """On a second, unsharded model: fake, unless its code looks at values."""

    def whole() -> Recipe:
        return build(trainer.spec.on_one_rank(), trainer.dims, torch.device("cpu")).step.recipe

    with unsharded():
        try:
            with fake_tensors() as fake:
                return _count(whole(), batches, partial(map_tensors, fake.from_tensor))
        except Exception as error:
            if only_fake or not needs_values(error):
                raise
        return _count(whole(), batches)
