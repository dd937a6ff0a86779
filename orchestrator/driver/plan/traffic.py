"""The collectives that a stage's rank issues in a step, as a measured row lists them."""

from collections.abc import Iterator

from orchestrator.core.collectives import Collectives, add_collective
from orchestrator.driver.plan.stages import Stage, Transfer
from orchestrator.driver.plan.strategy import Strategy


def collectives_of(strategy: Strategy, stage: Stage) -> Collectives:
    found: Collectives = {}
    each = [(strategy.micro_batches, one) for one in _of_a_micro_batch(strategy, stage)]
    once = [(1, one) for one in (*stage.averaging, *stage.finishing)]
    for times, (kind, axis, size, calls) in each + once:
        if size and (ranks := strategy.ranks(axis)) > 1:
            add_collective(found, kind, times * size, ranks, times * calls)
    return found


def _of_a_micro_batch(strategy: Strategy, stage: Stage) -> Iterator[Transfer]:
    trains = strategy.trains
    for piece in stage.pieces:
        for work in (piece.forward, piece.recomputed, piece.backward):
            yield from (Transfer(*message) for message in work["messages"])
        gathers = 1 + (trains and strategy.reshards)
        yield Transfer("all_gather", "shard", gathers * piece.gathered, gathers)
    yield Transfer("all_gather", "shard", stage.gathered)
    for size in (stage.scattered, *(piece.scattered for piece in stage.pieces)):
        yield Transfer("reduce_scatter", "shard", size)
        yield Transfer("all_reduce", "replicate", size / strategy.ranks("shard"))
    for size in stage.leaving + trains * stage.arriving:
        yield Transfer("send", "pipeline", size)
    for size in stage.arriving + trains * stage.leaving:
        yield Transfer("receive", "pipeline", size)
