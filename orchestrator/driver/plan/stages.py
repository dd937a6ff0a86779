"""What one rank of each pipeline stage runs, holds and sends."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.partitioning import balanced, flat_length, largest_first
from orchestrator.core.trace import PLAIN, Call, Footprint, Requests, Trace, Unit, Weight, Work
from orchestrator.driver.plan.strategy import Strategy

_FLOAT = 4


class Transfer(NamedTuple):
    kind: str
    axis: str
    # Of all its calls together.
    bytes: float
    calls: int = 1


class Piece(NamedTuple):
    """A call, as the strategy runs it."""

    unit: Unit
    block: int | None
    keeps: str
    forward: Work
    backward: Work
    recomputed: Work
    memory: Footprint
    requests: Requests
    # Of the gradients that are complete once backward has passed it.
    gradient_bytes: float
    # Under FSDP, of its block: the whole weights, and their gradients as they travel.
    gathered: float
    scattered: float

    @property
    def is_block(self) -> bool:
        return self.block is not None


@dataclass
class Stage:
    pieces: list[Piece]
    # The bytes of each tensor that comes from the stage before, and that goes to the next.
    arriving: list[float]
    leaving: list[float]
    held: list[Weight]
    # Those that get a gradient here, and those that this rank updates.
    trained: list[Weight]
    updated: list[Weight] = field(default_factory=list)
    # Under FSDP, of the weights outside the blocks.
    gathered: float = 0
    scattered: float = 0
    # Once a step: what may overlap backward, and what cannot.
    averaging: list[Transfer] = field(default_factory=list)
    finishing: list[Transfer] = field(default_factory=list)


def stages_of(trace: Trace, strategy: Strategy) -> list[Stage]:
    calls, units = trace["calls"], trace["units"]
    edges = [0, *_cuts(trace, strategy.ranks("pipeline")), len(calls)]
    parts = [calls[start:stop] for start, stop in pairwise(edges)]
    crossing = [[], *(units[calls[edge].unit]["crossing"] for edge in edges[1:-1]), []]
    read = [{number for call in part for number in call.weights} for part in parts]
    readers = Counter(number for numbers in read for number in numbers)
    shared = [n for n, w in enumerate(trace["weights"]) if readers[n] > 1 and w.is_trained]
    return [
        _Builder(trace, strategy, part, numbers, shared).stage(*ends)
        for part, numbers, ends in zip(parts, read, pairwise(crossing), strict=True)
    ]


def local_elements(weight: Weight, strategy: Strategy) -> int:
    """What one rank holds of it. FSDP pads the rows."""
    if not is_sharded(weight, strategy):
        return weight.elements
    return -(-weight.rows // strategy.ranks("shard")) * (weight.elements // max(1, weight.rows))


def is_sharded(weight: Weight, strategy: Strategy) -> bool:
    """A stage has no outermost module, so FSDP leaves the weights outside its blocks whole."""
    is_reached = weight.block is not None or strategy.ranks("pipeline") == 1
    return strategy.shards_parameters and is_reached


def stored_size(weight: Weight, strategy: Strategy) -> int:
    return weight.built_size if strategy.shards_parameters else weight.size


def gradient_bytes(weight: Weight, strategy: Strategy) -> int:
    size = strategy.gradient_size or stored_size(weight, strategy)
    return local_elements(weight, strategy) * size


def _cuts(trace: Trace, stages: int) -> tuple[int, ...]:
    if stages == 1:
        return ()
    calls = trace["calls"]
    possible = tuple(number for number, call in enumerate(calls) if call.may_cut)
    if len(possible) < stages - 1:
        key = f"parallel.pipeline={stages}"
        obstacle = (trace["obstacle"] or "").replace("parallel.pipeline", key, 1)
        raise InvalidTrial(
            obstacle or f"{key}, but the model has {len(possible) + 1} blocks to divide"
        )
    # As a run counts: nothing before the first block, and something for each block.
    begun = accumulate((call.block is not None for call in calls), max)
    costs = (
        counts * trace["units"][call.unit]["forward_flops"] // trace["samples"]
        + (call.block is not None)
        for call, counts in zip(calls, begun, strict=True)
    )
    return _balanced(tuple(costs), possible, stages)


_balanced = cache(balanced)


class _Builder:
    def __init__(
        self, trace: Trace, strategy: Strategy, calls: list[Call], read: set[int], shared: list[int]
    ) -> None:
        self._trace, self._strategy, self._calls = trace, strategy, calls
        self._blocks = {
            b: n for n, b in enumerate(sorted({c.block for c in calls if c.block is not None}))
        }
        weights, is_whole = trace["weights"], strategy.ranks("pipeline") == 1
        self._held = [w for w in weights if is_whole or w.block is None or w.block in self._blocks]
        numbers = range(len(weights)) if is_whole else sorted({*read, *shared})
        self._trained = [weights[n] for n in numbers if weights[n].is_trained]
        self._shared = [weights[n] for n in shared]
        self._gathered, self._scattered = Counter[int | None](), Counter[int | None]()
        ranks = strategy.ranks("shard")
        for weight in (w for w in self._held if is_sharded(w, strategy)):
            padded = ranks * local_elements(weight, strategy)
            self._gathered[weight.block] += padded * weight.size
            self._scattered[weight.block] += (
                weight.is_trained * padded * (strategy.wire_size or _FLOAT)
            )

    def stage(self, arriving: list[float], leaving: list[float]) -> Stage:
        strategy = self._strategy
        stage = Stage(self._pieces(), arriving, leaving, self._held, self._trained, self._trained)
        stage.gathered, stage.scattered = self._gathered[None], self._scattered[None]
        if strategy.ranks("pipeline") > 1:
            stage.finishing.append(Transfer("broadcast", "pipeline", _FLOAT))
        if not strategy.trains:
            return stage
        if strategy.broadcasts_buffers and self._trace["buffer_bytes"]:
            stage.finishing.append(Transfer("broadcast", "data", self._trace["buffer_bytes"]))
        if strategy.reduces_norm:
            stage.finishing.append(Transfer("all_reduce", "world", _FLOAT))
        stage.finishing += self._summed("pipeline", self._shared)
        stage.finishing += self._summed("tensor", (w for w in self._trained if w.is_partial))
        whole = [weight for weight in self._trained if not is_sharded(weight, strategy)]
        stage.averaging = self._averaged(whole)
        if strategy.partitions_optimizer:
            self._partition(stage)
        return stage

    def _pieces(self) -> list[Piece]:
        strategy, weights, seen = self._strategy, self._trace["weights"], set[int]()
        pieces = []
        for call in self._calls:
            unit, is_block = self._trace["units"][call.unit], call.block is not None
            has_none = not self._trace["blocks"]
            fuses = strategy.compiles_blocks if is_block or has_none else strategy.compiles_the_rest
            passes = unit["fused"] if fuses else unit["eager"]
            keeps = PLAIN
            if call.block is not None:
                keeps = strategy.keeps(self._blocks[call.block], len(self._blocks))
            first = [weights[n] for n in call.weights if n not in seen and weights[n].is_trained]
            seen.update(call.weights)
            pieces.append(
                Piece(
                    unit,
                    call.block,
                    keeps,
                    passes["forward"],
                    passes["backward"],
                    passes["recomputed"][keeps],
                    passes["memory"][keeps],
                    passes["requests"][keeps],
                    sum(gradient_bytes(weight, strategy) for weight in first),
                    self._gathered[call.block] * is_block,
                    self._scattered[call.block] * is_block,
                )
            )
        return pieces

    def _summed(self, axis: str, weights: Iterable[Weight]) -> list[Transfer]:
        size = sum(gradient_bytes(weight, self._strategy) for weight in weights)
        return [Transfer("all_reduce", axis, size)] if size else []

    def _averaged(self, weights: Sequence[Weight]) -> list[Transfer]:
        strategy = self._strategy
        if not weights or strategy.ranks("data") == 1:
            return []
        sizes = [
            w.elements * strategy.wire_size if strategy.wire_size else gradient_bytes(w, strategy)
            for w in weights
        ]
        # A bucket takes whole tensors.
        buckets = sum(min(1.0, size / strategy.bucket_bytes) for size in sizes)
        return [Transfer("all_reduce", "data", sum(sizes), math.ceil(buckets))]

    def _partition(self, stage: Stage) -> None:
        ranks = self._strategy.ranks("data")
        every = [weight for weight in self._held if weight.is_trained]
        if len(every) < ranks:
            raise InvalidTrial(
                f"parallel=zero1 divides whole tensors: {len(every)} are too few for {ranks} "
                "ranks; use parallel=fsdp"
            )
        parts = [
            [every[n] for n in part] for part in largest_first([w.elements for w in every], ranks)
        ]
        used = set(map(id, self._trained))
        owned = [[weight for weight in part if id(weight) in used] for part in parts]
        stage.updated = max(owned, key=lambda part: sum(weight.elements for weight in part))
        buffers = [
            size * flat_length([weight.elements for weight in part if weight.size == size])
            for part in parts
            for size in {weight.size for weight in part}
        ]
        stage.finishing.append(Transfer("broadcast", "data", sum(buffers), len(buffers)))
