"""The FLOPs of one replica's step, however its model is laid out."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from orchestrator.runtime.backend.failures import is_out_of_memory, needs_values
from orchestrator.runtime.backend.torch_private import fake_tensors
from orchestrator.runtime.backend.trees import map_tensors, shapes_of
from orchestrator.runtime.builder import build
from orchestrator.runtime.flops.counter import FlopCount, count_flops
from orchestrator.runtime.model.feed import to_device
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.parallel.mesh import unsharded
from orchestrator.runtime.trainer import Trainer


def flops_of_replica(trainer: Trainer, timed: range, notes: list[str]) -> dict[str, int] | None:
    """The mean over the timed steps. A replica's first rank reports them, and the rest zeros."""
    totals = Counter(model=0, executed=0, elementwise=0)
    if trainer.dims.asked_for:
        _ = trainer.dims.alone  # all ranks make it together
    if any(index for axis, index in trainer.dims.position.items() if axis != "data"):
        return totals
    examples, occurrences = _shapes_seen(trainer, timed)
    try:
        counts = (
            _count_whole(trainer, examples) if trainer.shards else _count(trainer.recipe, examples)
        )
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        notes.append("FLOPs were not counted: the eager pass ran out of memory")
        return None
    for count, times in zip(counts, occurrences, strict=True):
        totals.update({kind: times * getattr(count, kind) for kind in totals})
    notes += uncounted_note([name for count in counts for name in count.uncounted])
    return {kind: round(total / len(timed)) for kind, total in totals.items()}


def count_micro_batch(recipe: Recipe, batch: Any) -> FlopCount:
    if recipe.optimizer is None:
        with torch.no_grad():
            return count_flops(lambda: recipe.forward(recipe.model, batch))
    return count_flops(lambda: recipe.forward(recipe.model, batch).backward())


def uncounted_note(names: list[str]) -> list[str]:
    listed = ", ".join(sorted(set(names)))
    return [f"FLOPs leave out {listed}: no formula is known"] if names else []


def _shapes_seen(trainer: Trainer, timed: range) -> tuple[list[Any], list[int]]:
    """One batch of each shape among the timed steps, and how often each shape came."""
    examples: dict[Hashable, Any] = {}
    occurrences = Counter[Hashable]()
    feed = trainer.new_feed()
    for step in range(timed.stop):
        for batch in feed.take(step):
            if step in timed:
                examples.setdefault(shapes := shapes_of(batch), batch)
                occurrences[shapes] += 1
    return list(examples.values()), list(occurrences.values())


def _count(
    recipe: Recipe, batches: list[Any], convert: Callable[[Any], Any] | None = None
) -> list[FlopCount]:
    convert = convert or (lambda batch: to_device(batch, recipe.device))
    return [count_micro_batch(recipe, convert(batch)) for batch in batches]


def _count_whole(trainer: Trainer, batches: list[Any]) -> list[FlopCount]:
    """On a second, unsharded model: fake, unless its code looks at values."""

    def whole() -> Recipe:
        return build(trainer.spec.on_one_rank(), trainer.dims, torch.device("cpu")).step.recipe

    with unsharded():
        try:
            with fake_tensors() as fake:
                return _count(whole(), batches, partial(map_tensors, fake.from_tensor))
        except Exception as error:
            if not needs_values(error):
                raise
        return _count(whole(), batches)
