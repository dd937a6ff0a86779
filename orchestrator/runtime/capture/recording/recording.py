"""One run of a function, operator by operator, and how two such runs can differ.

Tensors from before the run are known by their memory, as in a CUDA graph: a replay reads and
writes the same addresses.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.recording.hazards import Hazard, Location


@dataclass(frozen=True, slots=True)
class Made:
    """Leaf `position` of the result of call number `call`."""

    call: int
    position: int


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass(frozen=True, slots=True)
class Fixed:
    """A view of memory that was there before the run."""

    memory: StorageWeakRef
    dtype: torch.dtype
    geometry: Geometry
    storage: torch.UntypedStorage = field(compare=False)

    def tensor(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.storage.device)
        shape, strides, offset = self.geometry
        return empty.set_(self.storage, offset, shape, strides)


@dataclass(frozen=True, slots=True)
class Literal:
    """A tensor made from Python values during the run."""

    values: str
    dtype: torch.dtype
    tensor: Tensor = field(compare=False)


@dataclass(slots=True)
class Call:
    op: Any
    args: Any
    kwargs: dict[str, Any]
    location: Location = field(compare=False)
    # The number of its random draw. A recomputed block repeats the numbers of its first run.
    draw: int | None = None
    # Where each leaf sits in the result: () for a lone tensor.
    paths: list[tuple[int, ...]] = field(default_factory=list, compare=False)
    # A lone result, without its memory.
    like: Tensor | None = field(default=None, compare=False)
    # Whether it needs only the batch and constants, and so can run ahead of the replay.
    early: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class Guard:
    """A value that the host read. The recording is right whenever the read gives it again."""

    read: Callable[..., Any] = field(compare=False)
    operands: tuple[Made, ...]
    value: Any
    location: Location = field(compare=False)
    early: bool = field(compare=False)
    # Whether a random draw alone decides it.
    by_chance: bool = field(compare=False)

    def holds(self, operands: Iterator[Tensor]) -> bool:
        return bool(self.read(*[next(operands) for _ in self.operands]) == self.value)


@dataclass
class Recording:
    calls: list[Call]
    guards: list[Guard]
    # The function's result with meta tensors in it, and what each of them stands for.
    result: Tree
    outputs: list[Made | Fixed]
    # The memory from before the run that it writes to.
    written: list[Fixed]
    # Set if a kernel ran behind the dispatcher's back, so that `calls` is not the whole story.
    unseen_kernel: Hazard | None
    # Set if it copies from the host to a GPU, which a capture cannot do.
    host_copy: Hazard | None = None

    @property
    def operators(self) -> Hashable:
        return hash(tuple(call.op for call in self.calls))


def difference(earlier: Recording, later: Recording, *, by_value: bool = False) -> Hazard | None:
    """With `by_value`, a tensor may move if it holds what it held, as a rebuilt cache does."""
    for before, after in zip(earlier.calls, later.calls, strict=False):
        if before != after and (cause := _cause(before, after, by_value)):
            return Hazard(cause, after.location or before.location)
    shorter, longer = sorted((earlier.calls, later.calls), key=len)
    if len(longer) > len(shorter):
        return Hazard(
            "it runs different operators from step to step", longer[len(shorter)].location
        )
    results = [(r.outputs, r.result.structure, r.result.values) for r in (earlier, later)]
    if results[0] != results[1]:
        return Hazard("it returns a Python value that changes from step to step")
    return None


def leaves_of(arguments: Any) -> list[Any]:
    """Of an operator's arguments, whose lists do not nest. Far quicker than a pytree."""
    found: list[Any] = []
    for argument in arguments:
        if isinstance(argument, list | tuple):
            found += argument
        else:
            found.append(argument)
    return found


def _cause(before: Call, after: Call, by_value: bool) -> str | None:
    old, new = (leaves_of((*call.args, *call.kwargs.values())) for call in (before, after))
    if before.op is not after.op or len(old) != len(new) or before.draw != after.draw:
        return "it runs different operators from step to step"
    for was, now in zip(old, new, strict=True):
        if was == now or (was != was and now != now):  # NaN
            continue
        if by_value and _hold_the_same(was, now):
            continue
        if isinstance(was, Fixed | Made) or isinstance(now, Fixed | Made):
            return "it reads a tensor whose address changes from step to step (update it in place)"
        was, now = (str(getattr(value, "values", value))[:40] for value in (was, now))
        return f"a Python value changes from step to step ({was}, then {now})"
    return None


def _hold_the_same(was: Any, now: Any) -> bool:
    comparable = isinstance(was, Fixed) and isinstance(now, Fixed) and was.dtype == now.dtype
    return comparable and torch.equal(was.tensor(), now.tensor())
