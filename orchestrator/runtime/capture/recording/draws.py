"""Follows the random generators through a recording.

Activation checkpointing winds a generator back before it recomputes a block. No operator shows
that, so each draw is known by the state that it starts from.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import name_of
from orchestrator.runtime.capture.recording.hazards import Hazard, current_location
from orchestrator.runtime.capture.recording.recording import Call, leaves_of
from orchestrator.runtime.flops.counter import is_recomputing

_FILLS = ("bernoulli_", "normal_", "uniform_", "random_", "exponential_")
_FACTORIES = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like")
_SETS_THE_STATE = "it sets the state of torch's random generator, which a replay would not do"


def reads_no_tensor(op: Any, args: Any) -> bool:
    """Whether a random operator takes from its tensors no more than a shape."""
    known = name_of(op).removeprefix("aten::") in (*_FILLS, *_FACTORIES)
    return known and all(isinstance(leaf, int | float | None) for leaf in leaves_of(args[1:]))


def fills(call: Call) -> bool:
    return name_of(call.op).endswith("_")


class Draws:
    def __init__(self, device: torch.device) -> None:
        self._generators = seeds.generators(device)
        self._latest = self.state()
        self._by_start: dict[bytes, tuple[int, Any]] = {}

    def state(self) -> bytes:
        return b"".join(each.get_state().numpy().tobytes() for each in self._generators)

    def number(self, start: bytes, op: Any, args: Any) -> int | None:
        """Of the draw that `op` has just made from `start`. None if it drew nothing."""
        if (end := self.state()) == start:
            return None
        kind = op, [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves_of(args)]
        if start == self._latest:
            number = len(self._by_start)
            self._latest, self._by_start[start] = end, (number, kind)
            return number
        number, first = self._by_start.get(start, (0, None))
        # A repeat is given the first result, which is right only for the same inputs.
        if first != kind or not (reads_no_tensor(op, args) or is_recomputing()):
            raise Hazard(_SETS_THE_STATE, current_location())
        return number

    def check_the_end(self) -> None:
        if self.state() != self._latest:
            raise Hazard(_SETS_THE_STATE)


@contextmanager
def refusing_host_draws(own: Sequence[Any]) -> Iterator[None]:
    """`own` are generators of Python or NumPy besides their global ones."""
    generators = [random, numpy.random, *own]
    before = list(map(seeds.state_of, generators))
    yield
    for generator, state in zip(generators, before, strict=True):
        if seeds.state_of(generator) != state:
            name = "Python's `random`" if hasattr(generator, "getstate") else "NumPy's generator"
            raise Hazard(f"it draws from {name}, and a replay would repeat one draw")
