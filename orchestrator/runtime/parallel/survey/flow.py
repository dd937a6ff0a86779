"""What a survey finds out. Time is counted in the calls of blocks."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum

from torch import Tensor, nn

from orchestrator.runtime.parallel.survey.places import Place


class Scope(Enum):
    """Where code runs that is in no block."""

    MODEL = "the model's own forward"
    LOSS = "the loss"


@dataclass(eq=False)
class Activation:
    """A time of 2k + 1 is within call k, and 2k is before it."""

    made: int
    # The line that made it.
    line: str
    last_read: int = -1
    # From then on a later stage could not compute it by itself.
    carried_since: int | None = None
    # Made inside a block that does not return it.
    is_hidden: bool = False
    # Whether a weight or a random draw has reached it.
    is_unsteady: bool = False
    # The nearest linear layers, by path, and the other parameters that it is computed from.
    upstream: frozenset[str | Tensor] = frozenset()


@dataclass
class BlockCall:
    block: nn.Module
    # Where the calling code keeps each activation as the call begins.
    places: dict[Activation, list[Place]]
    # Whether gradients were on or off as they are for the step.
    in_usual_mode: bool
    # Up to the next call.
    flops: int = 0


@dataclass
class Flow:
    calls: list[BlockCall] = field(default_factory=list)
    activations: list[Activation] = field(default_factory=list)
    # Of each parameter and buffer.
    readers: dict[Tensor, set[nn.Module | Scope]] = field(default_factory=lambda: defaultdict(set))
    written: set[Tensor] = field(default_factory=set)
    # Blocks that may run on some ranks or in some steps only.
    conditional: set[nn.Module] = field(default_factory=set)
    # Whether the weights or chance decide which parameters are used, as a router does.
    routes: bool = False
    # What reaches each linear layer, in the order of their first calls.
    inputs: dict[str, set[str | Tensor]] = field(default_factory=lambda: defaultdict(set))
    # What reaches the loss by no further linear layer.
    into_loss: frozenset[str | Tensor] = frozenset()
    # Whether the model itself recomputes code that reads weights, other than a block's whole call.
    checkpoints: bool = False
    operators: set[str] = field(default_factory=set)
    # The loss takes a gradient itself, which ends the survey. 2 if it differentiates that again.
    derivatives: int = 0

    def borrowed(self, block: nn.Module) -> set[Tensor]:
        """Its tensors that code outside its own call reads."""
        own = (*block.parameters(), *block.buffers())
        return {tensor for tensor in own if self.readers.get(tensor, set()) - {block}}
