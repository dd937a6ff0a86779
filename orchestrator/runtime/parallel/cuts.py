"""Where a pipeline cuts a model, and which tensors cross each cut."""

from dataclasses import dataclass

from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.partitioning import balanced
from orchestrator.runtime.parallel.survey.flow import Activation, Flow
from orchestrator.runtime.parallel.survey.places import Place


@dataclass
class Cut:
    """Just before a block's first call."""

    # That call's number.
    call: int
    block: nn.Module
    # For each tensor that crosses it, where the code keeps it.
    crossing: list[list[Place]]


def choose_cuts(flow: Flow, blocks: set[nn.Module], stages: int) -> list[Cut]:
    """The costliest stage is as cheap as can be. A cut comes before one of `blocks`."""
    key = f"parallel.pipeline={stages}"
    obstacles = obstacles_to_cuts(flow, blocks, stages, key)
    possible = [number for number, obstacle in obstacles.items() if obstacle is None]
    if len(possible) < stages - 1:
        raise InvalidTrial(f"{key} {next(filter(None, obstacles.values()))}")
    costs = [1 + call.flops for call in flow.calls]
    return [
        Cut(number, flow.calls[number].block, _places(flow, number))
        for number in balanced(costs, possible, stages)
    ]


def obstacles_to_cuts(
    flow: Flow, blocks: set[nn.Module], stages: int, key: str
) -> dict[int, str | None]:
    """By the first call of each block but the first: why no cut can come before it."""
    if flow.derivatives:
        raise InvalidTrial(f"{key} cannot cut a model whose loss takes a gradient itself")
    called: dict[nn.Module, int] = {}
    for number, call in enumerate(flow.calls):
        if call.block in blocks:
            called.setdefault(call.block, number)
    if len(called) < stages:
        raise InvalidTrial(f"{key}, but the model has {len(called)} blocks to divide")
    return {number: _obstacle(flow, number) for number in list(called.values())[1:]}


def _crossing(flow: Flow, call: int) -> list[Activation]:
    return [
        activation
        for activation in flow.activations
        if activation.carried_since is not None
        and activation.carried_since <= 2 * call < activation.last_read
        and activation.made <= 2 * call
    ]


def _places(flow: Flow, call: int) -> list[list[Place]]:
    found = []
    for activation in _crossing(flow, call):
        every = flow.calls[call].places[activation]
        arguments = [place for place in every if place.is_argument]
        # As a rule only the block reads it, and then no caller's variable has to be touched.
        found.append(arguments if arguments and activation.last_read == 2 * call + 1 else every)
    return found


def _obstacle(flow: Flow, call: int) -> str | None:
    def weights(calls: slice) -> set[Tensor]:
        blocks = {each.block for each in flow.calls[calls]}
        return {weight for block in blocks for weight in block.parameters()}

    if weights(slice(call)) & weights(slice(call, None)):
        return "would part blocks that share a weight, or the calls of one block"
    if not flow.calls[call].in_usual_mode:
        return "would cut where the model has turned gradients off"
    for activation in _crossing(flow, call):
        where = f", made at {activation.line}," if activation.line else ""
        if activation.is_hidden:
            return (
                f"cannot carry a tensor{where} that a block leaves behind for later code; have the "
                "block return it"
            )
        if activation not in flow.calls[call].places:
            return f"cannot carry a tensor{where} that later code reads; keep it in a variable"
    return None
