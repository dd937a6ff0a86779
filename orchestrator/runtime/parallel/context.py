"""Splits the sequence over ranks inside the blocks, as DeepSpeed-Ulysses does.

Around attention, an all-to-all trades the split of the sequence for a split of the heads.
"""

import inspect
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.torch_private import pytree
from orchestrator.runtime.parallel import collectives as c
from orchestrator.runtime.parallel.collectives import AxisGroup, with_backward
from orchestrator.runtime.parallel.hidden import change_input, change_output, hidden_of
from orchestrator.runtime.parallel.interception import intercept
from orchestrator.runtime.parallel.tensor import SEQUENCE_DIM

_HEADS, _LENGTH = 1, 2
_ATTENTION = "scaled_dot_product_attention"
_uses: set[bool] = set()
# The split of the step or the block that is running. Other models' attention stays as it is.
_running: list["SplitAttention | None"] = [None]


@torch.compiler.assume_constant_result
def _note_use() -> None:
    """Called, not traced: Dynamo gives up on a side effect inside a checkpoint."""
    _uses.add(True)


@cache
def intercept_attention() -> None:
    plain = F.scaled_dot_product_attention

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        split = _running[0]
        return plain(*args, **kwargs) if split is None else split.attend(plain, *args, **kwargs)

    intercept(_ATTENTION, attention)


class RefuseUnsplitAttention(TorchFunctionMode):
    """For a model that was built before `intercept_attention`, and may hold torch's function."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) == _ATTENTION:
            callers = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
            if SplitAttention.attend.__code__ not in callers:
                raise InvalidTrial(
                    f"parallel.context cannot reach a call of {_ATTENTION}, since the model "
                    "keeps that function itself; call it through torch.nn.functional"
                )
        return func(*args, **(kwargs or {}))


class SplitAttention:
    def __init__(self, axis: AxisGroup) -> None:
        self._axis, self._in_step = axis, False
        _uses.clear()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """All of a step, since backward recomputes blocks without their hooks."""
        _running[0], self._in_step = self, True
        try:
            yield
        finally:
            _running[0], self._in_step = None, False
        if not _uses:
            raise InvalidTrial(
                "parallel.context needs blocks that mix tokens only through "
                f"{_ATTENTION}, and these never called it"
            )

    def attend(
        self, plain: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if query.dim() != 4 or key.shape[_HEADS] % self._axis.size:
            raise InvalidTrial(
                f"parallel.context={self._axis.size} must divide the heads, dimension 1 of "
                f"attention's keys {tuple(key.shape)}"
            )
        _note_use()
        whole = [
            c.all_to_all(x, self._axis, scatter=_HEADS, collect=_LENGTH)
            for x in (query, key, value)
        ]
        return c.all_to_all(
            plain(*whole, *args, **kwargs), self._axis, scatter=_LENGTH, collect=_HEADS
        )

    def split_between(self, blocks: Sequence[nn.Module]) -> None:
        """Gradients are later averaged over these ranks, so each part's is scaled up to count."""
        change_input(blocks[0], self._own_part)
        for block in blocks:
            block.register_forward_pre_hook(self._split_tables, with_kwargs=True)
            block.register_forward_pre_hook(self._enter_block)
            block.register_forward_hook(self._leave_block, always_call=True)
        gather = partial(
            with_backward, forward=c.all_gather, backward=c.split_and_multiply, axis=self._axis
        )
        change_output(blocks[-1], partial(gather, dim=SEQUENCE_DIM))

    def _enter_block(self, *_: Any) -> None:
        _running[0] = self

    def _leave_block(self, *_: Any) -> None:
        _running[0] = self if self._in_step else None

    def _own_part(self, x: Tensor) -> Tensor:
        if x.dim() < 3 or x.shape[SEQUENCE_DIM] % self._axis.size:
            raise InvalidTrial(
                f"parallel.context={self._axis.size} must divide the sequence, dimension 1 of "
                f"the blocks' input {tuple(x.shape)}"
            )
        return x.chunk(self._axis.size, SEQUENCE_DIM)[self._axis.position].contiguous()

    def _split_tables(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A block's other arguments with an entry a position, such as rotary angles."""
        length = hidden_of(args, kwargs).shape[SEQUENCE_DIM] * self._axis.size

        def cut(x: Tensor) -> Tensor:
            return self._own_part(x) if x.dim() == 3 and x.shape[SEQUENCE_DIM] >= length else x

        return pytree.tree_map_only(torch.Tensor, cut, (args, kwargs))
