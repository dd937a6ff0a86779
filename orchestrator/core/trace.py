"""What a rank traces of a step for `plan`: its work and memory, on no particular hardware.

It travels as JSON, so each named tuple arrives as a list.
"""

from itertools import starmap
from typing import Any, NamedTuple, TypedDict

# The attribute that marks a storage whose values a plan does not have.
HOLLOW = "is_hollow"
# The kinds of kernel.
PRODUCT, CONVOLUTION, ATTENTION, MEMORY = "product", "convolution", "attention", "memory"
# What a block keeps for backward: all it needs, its costly results, or only its input.
PLAIN, SELECTIVELY, FULLY = "plain", "selective", "full"


class Kernel(NamedTuple):
    kind: str
    # The element type of its operands, as torch names it.
    dtype: str
    # Those that the kernel performs: a causal mask saves half of attention's.
    flops: float
    # Read and written.
    bytes: float
    # Of a product: so many results of rows by columns.
    batch: float = 1
    rows: float = 1
    columns: float = 1
    # Whether its operands' rows begin where tensor cores need them to.
    is_aligned: bool = True


class Message(NamedTuple):
    kind: str
    axis: str
    bytes: float


class Work(TypedDict):
    kernels: list[Kernel]
    messages: list[Message]
    # Operators that launch nothing, and cost only the host's time.
    views: float


class Footprint(NamedTuple):
    """Bytes of activations, each counted from the start of its own pass."""

    kept: float
    forward_peak: float
    released: float
    # If each gradient is added to an earlier one at once, and if it is the first and stays.
    backward_peak: float
    first_backward_peak: float


class Requests(NamedTuple):
    """The bytes of each tensor, in the order in which they are made and, if negative, freed."""

    forward: list[float]
    backward: list[float]
    # The places in `backward` of the weights' gradients, which it does not free.
    gradients: list[int]


class Passes(TypedDict):
    forward: Work
    backward: Work
    # These three by what the block keeps.
    recomputed: dict[str, Work]
    memory: dict[str, Footprint]
    requests: dict[str, Requests]


class Unit(TypedDict):
    """A block, or the code between blocks."""

    eager: Passes
    fused: Passes
    forward_flops: float
    recomputed_flops: dict[str, float]
    # The bytes of each tensor that a cut before it would carry.
    crossing: list[float]
    # Autocast's copies of weights, which it holds until forward ends.
    casts: float


class Call(NamedTuple):
    """One run of a unit. Blocks that are alike share a unit."""

    unit: int
    # Its number among the model's blocks, if it is one.
    block: int | None
    may_cut: bool
    # The numbers of the weights that it reads.
    weights: list[int]


class Weight(NamedTuple):
    elements: int
    rows: int
    # Bytes an element: as the step computes with it, and as the model was built.
    size: int
    built_size: int
    is_trained: bool
    # The optimizer's bytes for it.
    state: int
    block: int | None
    # Replicated over "tensor", with gradients that have to be summed there.
    is_partial: bool


class Update(TypedDict):
    """Clipping and the optimizer's step, for all trained weights."""

    work: Work
    temporary_bytes: float
    # Whether its operators take many weights at once.
    is_grouped: bool


class Trace(TypedDict):
    """One micro-batch on one rank of a replica that has no pipeline."""

    units: list[Unit]
    calls: list[Call]
    weights: list[Weight]
    blocks: int
    has_experts: bool
    buffer_bytes: float
    batch_bytes: float
    samples: float
    tokens: float | None
    update: Update | None
    # Model, executed and elementwise.
    flops: dict[str, float]
    # The order of the derivative that the loss takes itself.
    derivatives: int
    # Why no further cut is possible, if cuts were looked for.
    obstacle: str | None
    # That which a script has chosen itself.
    own_precision: str | None
    notes: list[str]


def restored_work(sent: Any) -> Work:
    kernels, messages = starmap(Kernel, sent["kernels"]), starmap(Message, sent["messages"])
    return Work(kernels=list(kernels), messages=list(messages), views=sent["views"])


def restored(sent: Any) -> Trace:
    """With its named tuples again."""
    work = restored_work

    def passes(each: Any) -> Passes:
        return Passes(
            forward=work(each["forward"]),
            backward=work(each["backward"]),
            recomputed={keeps: work(again) for keeps, again in each["recomputed"].items()},
            memory={keeps: Footprint(*sizes) for keeps, sizes in each["memory"].items()},
            requests={keeps: Requests(*lists) for keeps, lists in each["requests"].items()},
        )

    return sent | {
        "units": [u | {way: passes(u[way]) for way in ("eager", "fused")} for u in sent["units"]],
        "calls": list(starmap(Call, sent["calls"])),
        "weights": list(starmap(Weight, sent["weights"])),
        "update": sent["update"] and sent["update"] | {"work": work(sent["update"]["work"])},
    }
