"""A step's time: each stage's passes with what overlaps them, and the pipeline's schedule."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.core.trace import MEMORY, Kernel, Trace
from orchestrator.driver.plan.costs import Costs, Seconds
from orchestrator.driver.plan.stages import Stage, local_elements
from orchestrator.driver.plan.strategy import Strategy

# What each weight adds to the launch of an operator that takes many, in launches.
_EACH_OF_A_GROUP = 0.1


class Breakdown(NamedTuple):
    """Of the busiest stage."""

    compute: float
    communication: float
    bubble: float


def step_time(trace: Trace, strategy: Strategy, stages: list[Stage], costs: Costs) -> Breakdown:
    count = strategy.micro_batches
    forward = [_forward(strategy, stage, costs) for stage in stages]
    backward = [_backward(strategy, stage, costs) for stage in stages]
    ending = [
        _finishing(strategy, stage, costs, passing.compute) + _update(trace, strategy, stage, costs)
        for stage, passing in zip(stages, backward, strict=True)
    ]
    busy = [(f + b).times(count) + e for f, b, e in zip(forward, backward, ending, strict=True)]
    ends = pipeline_ends(
        [each.total for each in forward],
        [each.total for each in backward],
        count,
        keeps_all=strategy.keeps_all_in_flight or not strategy.trains,
    )
    step = max(end + last.total for end, last in zip(ends, ending, strict=True))
    busiest = max(busy, key=lambda seconds: seconds.total)
    return Breakdown(*busiest, max(0.0, step - busiest.total) if stages[1:] else 0.0)


def pipeline_ends(
    forward: Sequence[float], backward: Sequence[float], count: int, *, keeps_all: bool
) -> list[float]:
    """When each stage ends its last backward pass, under GPipe or else 1F1B."""
    stages = len(forward)
    # Once the pipeline is full, each further micro-batch takes what the slowest stage does.
    simulated = min(count, 3 * stages)
    slowest = max(forward) + max(backward)
    if not keeps_all:
        slowest = max(f + b for f, b in zip(forward, backward, strict=True))
    orders = []
    for stage in range(stages):
        ahead = simulated if keeps_all else min(simulated, stages - 1 - stage)
        orders.append(iter([False] * ahead + [False, True] * (simulated - ahead) + [True] * ahead))
    turns = [next(order, None) for order in orders]
    # By stage, when each of its forward passes ended, and each of its backward ones.
    ended: list[tuple[list[float], list[float]]] = [([], []) for _ in range(stages)]
    clocks = [0.0] * stages
    while any(turn is not None for turn in turns):
        for stage in range(stages):
            while (is_backward := turns[stage]) is not None:
                own, source = ended[stage][is_backward], stage + (1 if is_backward else -1)
                ready = (
                    ended[source][is_backward][len(own) : len(own) + 1]
                    if 0 <= source < stages
                    else [0.0]
                )
                if not ready:
                    break
                clocks[stage] = (
                    max(clocks[stage], *ready) + (backward if is_backward else forward)[stage]
                )
                own.append(clocks[stage])
                turns[stage] = next(orders[stage], None)
    return [clock + (count - simulated) * slowest for clock in clocks]


def _forward(strategy: Strategy, stage: Stage, costs: Costs) -> Seconds:
    total = Seconds(
        0, _sending(stage.leaving, costs) + costs.collective("all_gather", "shard", stage.gathered)
    )
    cover = 0.0
    for piece in stage.pieces:
        own = costs.of(piece.forward)
        if piece.gathered:
            gathering = costs.collective("all_gather", "shard", piece.gathered)
            total += Seconds(_copying(costs, piece.gathered), costs.exposed(gathering, cover))
            cover = 0.0
        total += own
        cover += 0.0 if strategy.replays else own.compute
    return total


def _backward(strategy: Strategy, stage: Stage, costs: Costs) -> Seconds:
    """Under FSDP, the next block's gathering and the last one's scattering run beside a block."""
    if not strategy.trains:
        return Seconds()
    total, pending, cover = Seconds(0, _sending(stage.arriving, costs)), 0.0, 0.0
    # After the first micro-batch, each gradient is added to the one that is there.
    added = 1 - 1 / strategy.micro_batches
    for piece in reversed(stage.pieces):
        if piece.gathered:
            gathered = strategy.reshards * piece.gathered
            pending += costs.collective("all_gather", "shard", gathered)
            total += Seconds(
                _copying(costs, gathered + piece.scattered), costs.exposed(pending, cover)
            )
            pending = cover = 0.0
        own = costs.of(piece.backward) + costs.of(piece.recomputed)
        total += own + Seconds(added * _copying(costs, 1.5 * piece.gradient_bytes))
        cover += 0.0 if strategy.replays else own.compute
        pending += _scattering(strategy, costs, piece.scattered)
    return total + Seconds(0, pending + _scattering(strategy, costs, stage.scattered))


def _finishing(strategy: Strategy, stage: Stage, costs: Costs, backward: float) -> Seconds:
    averaging = sum(costs.collective(*transfer) for transfer in stage.averaging)
    if averaging and strategy.overlaps_averaging:
        # The first layers' gradients come last, and so does the bucket that they are in.
        whole = sum(piece.gradient_bytes for piece in stage.pieces)
        last = min(1.0, max(stage.pieces[0].gradient_bytes, strategy.bucket_bytes) / max(1, whole))
        averaging = last * averaging + costs.exposed((1 - last) * averaging, backward)
    return Seconds(0, averaging + sum(costs.collective(*transfer) for transfer in stage.finishing))


def _update(trace: Trace, strategy: Strategy, stage: Stage, costs: Costs) -> Seconds:
    if not (update := trace["update"]) or not stage.updated:
        return Seconds()
    trained = [weight for weight in trace["weights"] if weight.is_trained]
    elements = sum(local_elements(weight, strategy) for weight in stage.updated)
    share = elements / sum(weight.elements for weight in trained)
    # To their masters go the gradients, and back come the weights.
    device = strategy.has_masters * _copying(costs, 6 * elements)
    kernels = update["work"]["kernels"]
    if strategy.captures_update:  # one pass over the weights, their state and their gradients
        traffic = share * sum(3 * w.elements * w.built_size + 2 * w.state for w in trained)
        products = [kernel for kernel in kernels if kernel.kind != MEMORY]
        device += _copying(costs, traffic / 2) + share * costs.running(products)
        return costs.beside(costs.launching(len(stage.updated), replayed=True), device)
    launches = len(kernels) * len(stage.updated) / len(trained)
    if update["is_grouped"]:
        launches = len(kernels) * (1 + _EACH_OF_A_GROUP * len(stage.updated))
    device += share * costs.running(kernels)
    return costs.beside(costs.launching(launches, replayed=False), device)


def _sending(sizes: list[float], costs: Costs) -> float:
    return costs.collective("send", "pipeline", sum(sizes))


def _scattering(strategy: Strategy, costs: Costs, size: float) -> float:
    between_copies = costs.collective("all_reduce", "replicate", size / strategy.ranks("shard"))
    return costs.collective("reduce_scatter", "shard", size) + between_copies


def _copying(costs: Costs, size: float) -> float:
    return costs.running([Kernel(MEMORY, "", 0, 2 * size)]) if size else 0.0
