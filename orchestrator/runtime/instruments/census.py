"""What the timed steps' batches really held."""

import contextlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from orchestrator.core.workload import Workload
from orchestrator.runtime.backend.trees import Tree, shapes_of
from orchestrator.runtime.model.batches import samples_in, tokens_in
from orchestrator.runtime.model.feed import sample_batch
from orchestrator.runtime.trainer import Trainer


@dataclass
class Census:
    """Of one replica."""

    # One batch of each shape, and how many times that shape comes in a step.
    examples: list[Any]
    occurrences: list[float]
    # In a step.
    samples: float
    tokens: float | None
    notes: list[str]


def take_census(trainer: Trainer, timed: range) -> Census:
    examples: dict[Hashable, Any] = {}
    occurrences, spec = Counter[Hashable](), trainer.spec
    samples, named, guessed = [], [], []
    feed, own_batches = trainer.new_feed(timed.start), _why_own_batches(trainer)
    for step in timed:
        for batch, known in zip(feed.take(step), feed.samples, strict=True):
            examples.setdefault(shapes := shapes_of(batch), batch)
            occurrences[shapes] += 1
            told = known if trainer.data.loader or not own_batches else None
            samples.append(told or samples_in(batch) or spec.batch_size)
            named.append(tokens_in(batch, guess=False))
            guessed.append(tokens_in(batch, guess=True))
    stated = trainer.workload.tokens_per_sample
    # The stated number is that of the workload's own batches, and of one length.
    is_stale = stated and (len(examples) > 1 or spec.data.get("_target_"))
    counted = _total(guessed if is_stale else named)
    tokens = stated and stated * sum(samples) if counted is None else counted
    notes = list(trainer.data.loader.notes) if trainer.data.loader else []
    if set(samples) != {spec.batch_size}:
        notes.append(
            f"batch_size={spec.batch_size} was not applied, since {own_batches}; the samples that "
            "came are counted"
        )
    return Census(
        list(examples.values()),
        [count / len(timed) for count in occurrences.values()],
        sum(samples) / len(timed),
        None if tokens is None else tokens / len(timed),
        notes,
    )


def samples_and_tokens(workload: Workload, batch: Any, size: int) -> tuple[int, int | None]:
    """Of one batch that was asked to have `size` samples."""
    samples, stated = samples_in(batch) or size, workload.tokens_per_sample
    return samples, tokens_in(batch, guess=False) or (stated and stated * samples)


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _why_own_batches(trainer: Trainer) -> str | None:
    if trainer.data.loader:
        return trainer.data.loader.own_batches
    size = trainer.spec.batch_size
    batch = sample_batch(trainer.workload, size)
    if any(size in tensor.shape for tensor in Tree(batch).tensors) or not Tree(batch).tensors:
        return None
    with contextlib.suppress(Exception):  # if it refuses another size, it does look at it
        if shapes_of(sample_batch(trainer.workload, 2 * size)) == shapes_of(batch):
            return "`batch` ignores its size"
    return None
