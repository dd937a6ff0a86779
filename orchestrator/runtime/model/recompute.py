"""Activation checkpointing, in which a block's second run repeats its first and leaves no trace.

Torch sees to that only for its own generators. Batch norm would count each batch twice, and
spectral norm would give backward other weights than forward had.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import buffer_tables, write_count
from orchestrator.runtime.model.recompute_selectively import Keeping, Reusing, for_the_compiler

# Larger buffers are mostly constants, such as masks, and are copied only once seen to move.
_ALWAYS_COPIED = 2**16

_Saved = list[tuple[dict[str, Any], str, Tensor]]


def chosen(blocks: Sequence[nn.Module], checkpointing: bool | float | str) -> Sequence[nn.Module]:
    """Of a share, the first: their activations are the ones that would be held longest."""
    if isinstance(checkpointing, float):
        return blocks[: max(1, round(checkpointing * len(blocks)))]
    return blocks if checkpointing else []


def recompute(block: nn.Module, *, selective: bool = False) -> None:
    """In place, so that parameters keep their names and the user's code its attributes."""
    block.forward = recomputing_forward(block, selective=selective)


def recomputing_forward(block: nn.Module, *, selective: bool = False) -> Callable[..., Any]:
    return partial(_checkpointed, _Buffers(block), block.forward, selective)


def _checkpointed(
    buffers: "_Buffers", forward: Callable[..., Any], selective: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    args, kwargs = tuple(map(_unless_cache, args)), {k: _unless_cache(v) for k, v in kwargs.items()}
    if torch.compiler.is_dynamo_compiling():  # it takes writes out of what it recomputes
        policy: dict[str, Any] = {"context_fn": for_the_compiler} if selective else {}
        return checkpoint(forward, *args, use_reentrant=False, **policy, **kwargs)
    saved, draws, runs = buffers.save(), seeds.library_states(), 0
    keeping = Keeping() if selective else None

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal runs
        runs += 1
        kept = nullcontext() if keeping is None else keeping if runs == 1 else Reusing(keeping)
        with buffers.watched() if runs == 1 else _as_before(saved, draws), kept:
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, **kwargs)


def _unless_cache(argument: Any) -> Any:
    """A decoder of transformers would add its keys and values to a new cache twice."""
    is_cache = not isinstance(argument, Tensor) and hasattr(argument, "get_seq_length")
    return None if is_cache and argument.get_seq_length() == 0 else argument


class _Buffers:
    def __init__(self, block: nn.Module) -> None:
        self._tables = buffer_tables(block)
        self._moving: set[tuple[int, str]] = set()

    def save(self) -> _Saved:
        return [
            (table, key, buffer.clone())
            for table, key, buffer in self._all()
            if buffer.numel() <= _ALWAYS_COPIED or (id(table), key) in self._moving
        ]

    @contextmanager
    def watched(self) -> Iterator[None]:
        before = [(table, key, buffer, write_count(buffer)) for table, key, buffer in self._all()]
        yield
        for table, key, buffer, writes in before:
            if table[key] is not buffer or write_count(buffer) != writes:
                self._moving.add((id(table), key))

    def _all(self) -> _Saved:
        return [(t, key, b) for t in self._tables for key, b in t.items() if b is not None]


@contextmanager
def _as_before(saved: _Saved, draws: tuple[Any, Any]) -> Iterator[None]:
    now, later_draws = [(table, key, table[key]) for table, key, _ in saved], seeds.library_states()
    for table, key, buffer in saved:
        table[key] = buffer.clone()  # a second backward pass may need it again
    seeds.set_library_states(draws)
    try:
        yield
    finally:
        seeds.set_library_states(later_draws)
        for table, key, buffer in now:
            table[key] = buffer
