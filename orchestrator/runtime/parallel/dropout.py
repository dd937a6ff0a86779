"""Dropout masks of a rank's own, wherever the ranks of a replica hold different activations.

These ranks share their seed, since an activation that all of them hold needs one mask on all. Which
kind a call has is found out the first time, by comparing its input among them.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import has_values, local, real_tensors
from orchestrator.runtime.capture.recording.hazards import Hazard, current_location
from orchestrator.runtime.parallel.interception import intercept

ATTENTION = "scaled_dot_product_attention"
# Those that draw for each element. A mask over channels is the same all along a sequence.
ELEMENTWISE = ("dropout", "alpha_dropout")
_RATE_POSITION = 4
_running: list["SplitMasks | None"] = [None]


def attention_rate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    """Of dropout, from all of attention's arguments."""
    return args[_RATE_POSITION] if len(args) > _RATE_POSITION else kwargs.get("dropout_p", 0.0)


def around_dropout(call: Callable[..., Tensor]) -> None:
    """Each call that draws a mask becomes `call(plain, input, *args, **kwargs)`."""

    def elementwise(plain: Callable[..., Tensor], trains: bool) -> Callable[..., Tensor]:
        def dropout(
            input: Tensor, p: float = 0.5, training: bool = trains, inplace: bool = False
        ) -> Tensor:
            if training and p > 0:
                return call(plain, input, p, training, inplace)
            return plain(input, p, training, inplace)

        return dropout

    def attention(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if attention_rate((query, *args), kwargs) > 0:
            return call(plain_attention, query, *args, **kwargs)
        return plain_attention(query, *args, **kwargs)

    plain_attention = getattr(F, ATTENTION)
    intercept(ATTENTION, attention)
    for name, trains in zip(ELEMENTWISE, (True, False), strict=True):
        intercept(name, elementwise(getattr(F, name), trains))


@cache
def intercept_dropout() -> None:
    around_dropout(_drop)


@torch.compiler.disable
def _drop(plain: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if (masks := _running[0]) is None or not has_values(local(input)):
        return plain(input, *args, **kwargs)
    _running[0] = None  # torch's function calls itself by its name under a mode
    try:
        with real_tensors():  # out of a recording's sight
            places = masks.places_where_split(local(input).detach())
        if not places:
            return plain(input, *args, **kwargs)
        if masks.replayed:
            cause = "a dropout of split activations needs a seed for each rank in every step"
            raise InvalidTrial(
                f"this step cannot be replayed: {Hazard(cause, current_location())}. "
                "Use capture=compile or capture=harvest"
            )
        # Drawn from the shared stream, which checkpointing winds back.
        seed = seeds.derive(int(torch.randint(2**62, (), device="cpu")), *places)
        with seeds.preserved(input.device):
            for generator in seeds.generators(input.device):
                generator.manual_seed(seed)
            return plain(input, *args, **kwargs)
    finally:
        _running[0] = masks


@contextmanager
def on_this_rank_alone() -> Iterator[None]:
    """For code that the other ranks do not run, and that has its own seed."""
    masks, _running[0] = _running[0], None
    try:
        yield
    finally:
        _running[0] = masks


class SplitMasks:
    def __init__(self, groups: list[dist.ProcessGroup], *, replayed: bool) -> None:
        """`groups` are those of the axes that split activations."""
        self._groups, self.replayed = groups, replayed
        self._known: dict[Hashable, list[int]] = {}

    @contextmanager
    def in_step(self) -> Iterator[None]:
        _running[0] = self
        try:
            yield
        finally:
            _running[0] = None

    def places_where_split(self, input: Tensor) -> list[int]:
        """This rank's position on each axis along which the input differs."""
        # A pipeline's dry runs, which have no gradients, say nothing of its real ones.
        key = _call_site(), input.shape, torch.is_grad_enabled()
        if (places := self._known.get(key)) is None:
            sums = torch.stack([input.sum(dtype=torch.float64), input.norm().double()])
            by_axis = [[torch.empty_like(sums) for _ in range(g.size())] for g in self._groups]
            places = []
            for group, by_rank in zip(self._groups, by_axis, strict=True):
                dist.all_gather(by_rank, sums.nan_to_num_(), group)
                if not all(torch.equal(theirs, sums) for theirs in by_rank):
                    places.append(group.rank())
            if places or sums.any():  # zeros are alike by chance
                self._known[key] = places
        return places


def _call_site() -> Hashable:
    """The line that asked for dropout, and the module that it belongs to."""
    frame: FrameType | None = sys._getframe()
    ours, module = ("orchestrator.runtime", "torch."), "torch.nn.modules"
    while frame is not None:
        is_mode = frame.f_code.co_name == "__torch_function__"
        name = frame.f_globals.get("__name__", "")
        if name.startswith(module) or not (is_mode or name.startswith(ours)):
            return frame.f_code.co_filename, frame.f_lineno, id(frame.f_locals.get("self"))
        frame = frame.f_back
    return None
