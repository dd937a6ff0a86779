"""The most that a stage's rank holds in a step, and what it is made of."""

from orchestrator.core.trace import PLAIN, Trace
from orchestrator.driver.plan.stages import (
    Stage,
    gradient_bytes,
    local_elements,
    stored_size,
)
from orchestrator.driver.plan.strategy import Strategy


def memory_of(trace: Trace, strategy: Strategy, stage: Stage, index: int) -> dict[str, int]:
    """By the names of the metrics."""
    weights = sum(local_elements(w, strategy) * stored_size(w, strategy) for w in stage.held)
    gradients = sum(gradient_bytes(weight, strategy) for weight in stage.trained)
    state = sum(w.state * local_elements(w, strategy) / max(1, w.elements) for w in stage.updated)
    masters = sum(
        w.elements * w.built_size
        for w in stage.updated
        if strategy.has_masters and w.size < w.built_size
    )
    parts = {
        "parameter_bytes": weights + trace["buffer_bytes"],
        "gradient_bytes": gradients,
        "optimizer_bytes": state + masters,
    }
    steady = sum(parts.values()) - gradients + strategy.micro_batches * trace["batch_bytes"]
    # Gradients of 16-bit weights are widened for their masters.
    widened = 0 if strategy.gradient_size else masters
    updating = gradients + widened + _temporaries(trace, strategy, stage)
    peak = steady + max(_in_passes(strategy, stage, index, gradients), updating)
    parts |= {"activation_bytes": max(0, peak - sum(parts.values())), "peak_memory_bytes": peak}
    return {name: round(size) for name, size in parts.items()}


def _in_passes(strategy: Strategy, stage: Stage, index: int, gradients: float) -> float:
    """Activations, gradients and gathered weights."""
    is_bucketed = bool(stage.averaging) and strategy.ranks("pipeline") == 1
    are_there = strategy.micro_batches > 1 or is_bucketed or strategy.captures_update
    are_there |= bool(strategy.gradient_size)
    kept = sum(stage.arriving) + sum(piece.memory.kept for piece in stage.pieces)
    level = are_there * gradients + (strategy.in_flight(index) - 1) * kept
    level += sum(stage.arriving) + stage.gathered
    # Weights are gathered into one buffer and copied out, while the next block's arrive.
    peak, casts, gathers = level + stage.gathered, 0.0, strategy.ranks("shard") > 1
    for piece in stage.pieces:
        peak = max(peak, level + casts + piece.memory.forward_peak + (1 + gathers) * piece.gathered)
        level += piece.memory.kept + (not strategy.reshards) * piece.gathered
        casts += (piece.keeps != PLAIN) * piece.unit["casts"]
    if not strategy.trains:
        return peak
    scattering = 0.0
    for piece in reversed(stage.pieces):
        memory = piece.memory
        stays = not are_there or piece.scattered
        own = memory.first_backward_peak if stays else memory.backward_peak
        fetching = strategy.reshards * (1 + gathers) * piece.gathered
        peak = max(peak, level + own + fetching + scattering)
        level -= memory.released + (not strategy.reshards) * piece.gathered
        level += (not are_there) * piece.gradient_bytes
        if piece.scattered:
            scattering = piece.scattered
        elif stage.scattered:  # whole until backward ends, in the type of the gathered weights
            level += (
                piece.gradient_bytes * strategy.ranks("shard") * stage.gathered / stage.scattered
            )
    return max(peak, level + stage.scattered)


def _temporaries(trace: Trace, strategy: Strategy, stage: Stage) -> float:
    if not (update := trace["update"]) or strategy.captures_update or not stage.updated:
        return 0
    size = sum if update["is_grouped"] else max
    whole = size(weight.elements for weight in trace["weights"] if weight.is_trained)
    return (
        update["temporary_bytes"] * size(local_elements(w, strategy) for w in stage.updated) / whole
    )
