"""The samples and tokens of a script's steps."""

import math
from collections import defaultdict
from collections.abc import Set
from statistics import fmean
from typing import Any

from orchestrator.runtime.model.batches import tokens_in
from orchestrator.runtime.tasks.script.timeline import Event, Training

# A loop that reads ahead fetches a batch more or less than it trains on.
_READ_AHEAD = 1


def samples_per_step(
    timed: list[list[Event]], training: Training, batch_dim: int | None, sequence_first: Set[Any]
) -> float:
    """By the training data's loaders, or else by the model's first input."""
    by_loader = defaultdict(list)
    for event in (event for step in timed for event in step):
        if training.is_input(event) and event.samples:
            by_loader[event.subject.dataset].append(event.samples)
    regular = [sizes for sizes in by_loader.values() if len(sizes) + _READ_AHEAD >= len(timed)]
    if regular and batch_dim is None:
        return sum(fmean(sizes) * _batches_per_step(len(sizes), len(timed)) for sizes in regular)
    return fmean(_given_to_the_model(step, batch_dim, sequence_first) for step in timed)


def tokens_per_step(timed: list[list[Event]]) -> float | None:
    calls = [event for step in timed for event in step if event.trains and event.tokens]
    counts = [count for call in calls if (count := tokens_in(call.tokens, guess=False))]
    return sum(counts) / len(timed) if counts else None


def input_size(step: list[Event]) -> int:
    return sum(math.prod(shape) for event in step if event.trains for shape in event.shapes)


def _batches_per_step(batches: int, steps: int) -> float:
    whole = round(batches / steps)
    return whole if abs(batches - whole * steps) <= _READ_AHEAD else batches / steps


def _given_to_the_model(step: list[Event], batch_dim: int | None, sequence_first: Set[Any]) -> int:
    """A GAN's discriminator sees each batch several times, so the least that any module sees."""
    by_module: dict[Any, int] = defaultdict(int)
    for event in (event for event in step if event.trains):
        dim = int(event.subject in sequence_first) if batch_dim is None else batch_dim
        by_module[event.subject] += next((s[dim] for s in event.shapes if len(s) > dim), 1)
    return min(by_module.values(), default=0)
