"""The most that a stage's rank holds in a step, and what it is made of."""

from orchestrator.core.trace import PLAIN, Trace, Weight
from orchestrator.driver.plan.stages import (
    Stage,
    gradient_bytes,
    local_elements,
    stored_size,
)
from orchestrator.driver.plan.strategy import Strategy


def memory_of(trace: Trace, strategy: Strategy, stage: Stage, index: int) -> dict[str, int]:
    """By the names of the metrics."""
    weights = sum(weight_bytes(weight, strategy) for weight in stage.held)
    gradients = sum(gradient_bytes(weight, strategy) for weight in stage.trained)
    state = sum(state_bytes(weight, strategy) for weight in stage.updated)
    masters = sum(master_bytes(weight, strategy) for weight in stage.updated)
    parts = {
        "parameter_bytes": weights + trace["buffer_bytes"],
        "gradient_bytes": gradients,
        "optimizer_bytes": state + masters,
    }
    steady = sum(parts.values()) - gradients + strategy.micro_batches * trace["batch_bytes"]
    # Gradients of 16-bit weights are widened for their masters.
    widened = 0 if strategy.gradient_size else masters
    updating = gradients + widened + sum(temporary_bytes(trace, strategy, stage))
    peak = steady + max(_in_passes(strategy, stage, index, gradients), updating)
    parts |= {"activation_bytes": max(0, peak - sum(parts.values())), "peak_memory_bytes": peak}
    return {name: round(size) for name, size in parts.items()}


def _in_passes(strategy: Strategy, stage: Stage, index: int, gradients: float) -> float:
    """Activations, gradients and gathered weights."""
    are_there = strategy.micro_batches > 1 or has_lasting_gradients(strategy, stage)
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


def has_lasting_gradients(strategy: Strategy, stage: Stage) -> bool:
    """Whether they stay where they are from step to step."""
    is_bucketed = bool(stage.averaging) and strategy.ranks("pipeline") == 1
    return is_bucketed or strategy.captures_update or bool(strategy.gradient_size)


def weight_bytes(weight: Weight, strategy: Strategy) -> int:
    return local_elements(weight, strategy) * stored_size(weight, strategy)


def master_bytes(weight: Weight, strategy: Strategy) -> int:
    has_one = strategy.has_masters and weight.size < weight.built_size
    return has_one * weight.elements * weight.built_size


def state_bytes(weight: Weight, strategy: Strategy) -> float:
    return weight.state * local_elements(weight, strategy) / max(1, weight.elements)


def temporary_bytes(trace: Trace, strategy: Strategy, stage: Stage) -> list[float]:
    """The update's: for each weight if it takes them together, and else for the largest."""
    if not (update := trace["update"]) or strategy.captures_update or not stage.updated:
        return []
    own = [local_elements(weight, strategy) for weight in stage.updated]
    every = [weight.elements for weight in trace["weights"] if weight.is_trained]
    own, whole = (own, sum(every)) if update["is_grouped"] else ([max(own)], max(every))
    return [update["temporary_bytes"] * elements / whole for elements in own]
