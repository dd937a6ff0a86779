"""What a GPU's allocator holds beyond a stage's tensors, given the order of its requests."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence

from orchestrator.core.trace import Trace, Weight
from orchestrator.driver.plan.allocator import SMALL, Allocator, Block
from orchestrator.driver.plan.memory import (
    has_lasting_gradients,
    master_bytes,
    state_bytes,
    temporary_bytes,
    weight_bytes,
)
from orchestrator.driver.plan.stages import Stage, gradient_bytes, is_sharded
from orchestrator.driver.plan.strategy import Strategy

# No stream can use another's free blocks. FSDP has two of its own, and a graph has its own pool.
_COMPUTE, _GATHER, _SCATTER, _GRAPH = "compute", "gather", "scatter", "graph"
# The optimizer's state is made after the first step's passes, in the blocks that they have left.
_STEPS = 2
# Further micro-batches in flight add tensors, and little between them.
_MOST_IN_FLIGHT = 16
# A micro-batch's tensors, by their size.
_Tensors = dict[float, list[Block]]


def reserve_of(trace: Trace, strategy: Strategy, stage: Stage, index: int, room: float) -> int:
    """`room` is what the GPU has left at the peak of the stage's tensors."""

    def after_training(capacity: float) -> Allocator:
        allocator = Allocator(capacity, is_expandable=strategy.expands_segments)
        _Training(trace, strategy, stage, index, allocator).run()
        return allocator

    found = after_training(math.inf)
    if found.most_reserved > (capacity := found.most_allocated + max(0, room)):
        found = after_training(capacity)
    return found.most_reserved - found.most_allocated


class _Training:
    def __init__(
        self, trace: Trace, strategy: Strategy, stage: Stage, index: int, allocator: Allocator
    ) -> None:
        self._trace, self._strategy, self._stage, self._index = trace, strategy, stage, index
        self._allocator = allocator
        self._stream = _GRAPH if strategy.replays else _COMPUTE
        self._gradients: list[Block] = []
        # Under FSDP: each block's whole weights, and what still travels.
        self._gathered: dict[int | None, list[Block]] = {}
        self._arriving: list[Block] = []
        self._leaving: list[Block] = []

    def run(self) -> None:
        strategy, stage = self._strategy, self._stage
        self._allocate(weight_bytes(weight, strategy) for weight in stage.held)
        self._allocate(master_bytes(weight, strategy) for weight in stage.updated)
        self._allocate([self._trace["buffer_bytes"]])
        if lasting := has_lasting_gradients(strategy, stage):
            self._allocate(gradient_bytes(weight, strategy) for weight in stage.trained)
        for step in range(_STEPS if strategy.trains else 1):
            self._passes(has_gradients=lasting)
            self._update(is_first=not step)
            self._free(self._gradients)

    def _passes(self, *, has_gradients: bool) -> None:
        """One further micro-batch stands for the rest, which find the blocks that it has left."""
        most = min(self._strategy.in_flight(self._index), _MOST_IN_FLIGHT)
        waiting = deque(self._forward() for _ in range(most))
        has_more = self._strategy.micro_batches > self._strategy.in_flight(self._index)
        while waiting and self._strategy.trains:
            self._backward(waiting.popleft(), is_first=not has_gradients)
            if has_more:
                waiting.append(self._forward())
            has_gradients, has_more = True, False

    def _forward(self) -> _Tensors:
        tensors: _Tensors = defaultdict(list)
        self._follow(self._stage.arriving, tensors)
        self._gather(None)
        for piece in self._stage.pieces:
            self._gather(piece.block)
            self._follow(piece.requests.forward, tensors)
            if self._strategy.reshards and piece.block is not None:
                self._free(self._gathered.pop(piece.block))
        self._free(self._arriving)
        return tensors

    def _backward(self, tensors: _Tensors, *, is_first: bool) -> None:
        self._follow(self._stage.leaving, tensors)
        outer: list[Block] = []
        for piece in reversed(self._stage.pieces):
            self._gather(piece.block)
            stays = is_first or bool(piece.scattered if piece.is_block else self._stage.scattered)
            requests = piece.requests
            made = self._follow(requests.backward, tensors, requests.gradients, keep=stays)
            if piece.scattered:
                self._scatter(piece.block, piece.scattered, made, is_first=is_first)
            else:
                outer += made
        if self._stage.scattered:
            self._scatter(None, self._stage.scattered, outer, is_first=is_first)
        self._gradients += outer
        for blocks in (*tensors.values(), self._arriving, self._leaving):
            self._free(blocks)

    def _follow(
        self,
        requests: Sequence[float],
        tensors: _Tensors,
        gradients: Collection[int] = (),
        *,
        keep: bool = False,
    ) -> list[Block]:
        """Returns the gradients that it has kept. Of tensors of one size, the latest goes first."""
        allocator, kept = self._allocator, []
        for place, size in enumerate(requests):
            if size > SMALL:
                block = allocator.allocate(size, self._stream)
                if place not in gradients:
                    tensors[size].append(block)
                elif keep:
                    kept.append(block)
                else:
                    allocator.free(block)
            elif size < 0 and (alike := tensors.get(-size)):
                allocator.free(alike.pop())
        return kept

    def _gather(self, block: int | None) -> None:
        """Into one buffer, which lives until the next has come, and from there into each weight."""
        if block not in self._gathered:
            sizes = [weight.elements * weight.size for weight in self._sharded(block)]
            arriving = self._allocate([sum(sizes)] * (self._strategy.ranks("shard") > 1), _GATHER)
            self._free(self._arriving)
            self._arriving, self._gathered[block] = arriving, self._allocate(sizes, self._stream)

    def _scatter(
        self, block: int | None, size: float, whole: list[Block], *, is_first: bool
    ) -> None:
        self._free(self._gathered.pop(block))
        self._free(self._leaving)
        self._leaving = self._allocate([size], self._stream)
        self._free(whole)
        own = sum(gradient_bytes(w, self._strategy) for w in self._sharded(block) if w.is_trained)
        self._gradients += self._allocate([own], _SCATTER) if is_first else []

    def _sharded(self, block: int | None) -> list[Weight]:
        return [w for w in self._stage.held if w.block == block and is_sharded(w, self._strategy)]

    def _update(self, *, is_first: bool) -> None:
        strategy, weights = self._strategy, self._stage.updated
        if not strategy.gradient_size:
            self._gradients += self._allocate(master_bytes(weight, strategy) for weight in weights)
        for weight in weights if is_first else ():
            self._allocate(_state_tensors(weight, strategy))
        self._free(self._allocate(temporary_bytes(self._trace, strategy, self._stage)))

    def _allocate(self, sizes: Iterable[float], stream: str = _COMPUTE) -> list[Block]:
        return [self._allocator.allocate(size, stream) for size in sizes if size > SMALL]

    def _free(self, blocks: list[Block]) -> None:
        while blocks:
            self._allocator.free(blocks.pop())


def _state_tensors(weight: Weight, strategy: Strategy) -> list[float]:
    """Most optimizers keep a few of the weight's own shape."""
    count = max(1, round(weight.state / max(1, weight.elements * weight.built_size)))
    return [state_bytes(weight, strategy) / count] * count
