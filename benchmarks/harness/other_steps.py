"""Changes that make a trace, or the step planned from it, another runtime's."""

from dataclasses import replace

from orchestrator.core.trace import FULLY, PRODUCT, SELECTIVELY, Footprint
from orchestrator.driver.plan.stages import Transfer
from orchestrator.driver.plan.step import PlannedStep


def keeping_every_second_product(trace, row):
    """torchtitan's selective checkpointing makes the keys, attention's output and half of the
    MLP's first product again. Split by tensor, it keeps that output once it has been summed.
    The allocator's reserve stays that of our own selective checkpointing.
    """
    hidden, heads, kv_heads, ffn, tensor = (
        int(row[key]) for key in ("hidden", "heads", "kv_heads", "ffn", "tp")
    )
    keys, makes_output = hidden * kv_heads // heads, tensor == 1
    shares = keys / (hidden + 2 * keys), float(makes_output), 0.5
    dropped = 2 * trace["tokens"] * (keys + makes_output * hidden + ffn) / tensor

    def changed(passes):
        own, whole = passes["recomputed"][SELECTIVELY], passes["recomputed"][FULLY]
        products = [kernel for kernel in whole["kernels"] if kernel.kind == PRODUCT]
        again = [
            kernel._replace(flops=share * kernel.flops, bytes=share * kernel.bytes)
            for kernel, share in zip(products, shares, strict=False)
            if share
        ]
        kept, forward_peak, released, *peaks = passes["memory"][SELECTIVELY]
        less = (size - dropped for size in (kept, forward_peak, released))
        return passes | {
            "recomputed": passes["recomputed"]
            | {SELECTIVELY: own | {"kernels": own["kernels"] + again}},
            "memory": passes["memory"]
            | {SELECTIVELY: Footprint(*less, *(peak + dropped for peak in peaks))},
        }

    blocks = {call.unit for call in trace["calls"] if call.block is not None}
    units = [
        unit | {way: changed(unit[way]) for way in ("eager", "fused") if number in blocks}
        for number, unit in enumerate(trace["units"])
    ]
    return trace | {"units": units}


def step_of(trace, strategy):
    """Their ZeRO-1 gives each rank a slice of every tensor, where ours gives it whole ones."""
    step = PlannedStep(trace, replace(strategy, partitions_optimizer=False))
    ranks = strategy.ranks("data")
    for stage in step.stages if strategy.partitions_optimizer else ():
        size = sum(weight.elements * weight.size for weight in stage.trained)
        stage.finishing.append(Transfer("all_gather", "data", size))
        stage.updated = [
            w._replace(elements=w.elements / ranks, state=w.state / ranks) for w in stage.trained
        ]
    return step


def deepened(trace, layers, stages, *, is_even):
    """With the middle block repeated. Tracing each model at full depth would take an hour."""
    calls, weights = [], list(trace["weights"])
    for call in trace["calls"]:
        if call.block != 1:
            calls.append(call._replace(block=layers - 1) if call.block == 2 else call)
            continue
        calls.append(call)
        for block in range(2, layers - 1):
            numbers = list(range(len(weights), len(weights) + len(call.weights)))
            weights += [weights[number]._replace(block=block) for number in call.weights]
            calls.append(call._replace(block=block, weights=numbers))
    for number, weight in enumerate(trace["weights"]):
        weights[number] = weight._replace(block=layers - 1) if weight.block == 2 else weight
    # A stage holds only those of the outer weights that it reads.
    first, last = set(calls[0].weights), set(calls[-1].weights)
    for number in first ^ last if stages != 1 else ():
        weights[number] = weights[number]._replace(block=0 if number in first else layers - 1)
    cuts = {round(n * layers / stages) for n in range(1, stages)} if is_even else range(1, layers)
    calls = [call._replace(may_cut=call.block in cuts) for call in calls]
    deep = trace | {"calls": calls, "weights": weights, "blocks": layers}
    if not (update := trace["update"]):
        return deep
    growth = sum(w.elements for w in weights) / sum(w.elements for w in trace["weights"])
    kernels = [k._replace(bytes=growth * k.bytes) for k in update["work"]["kernels"]]
    return deep | {"update": update | {"work": update["work"] | {"kernels": kernels}}}
