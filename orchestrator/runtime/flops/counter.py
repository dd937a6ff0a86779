"""`count_flops`: watches the dispatcher and patches nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from orchestrator.runtime.backend.torch_private import (
    HigherOrderOperator,
    TorchDispatchMode,
    backward_keeps_graph,
    name_of,
    operands,
    running_backward_node,
    tensors_in,
)
from orchestrator.runtime.flops import attention, products, recurrent, registry  # noqa: F401
from orchestrator.runtime.flops.elementwise import elementwise_flops

_COUNTING = ContextVar("counting", default=False)
# The backward of a product with a vector is an outer product, which torch spells as `mul`.
_OUTER_PRODUCT_NODES = ("MvBackward0", "AddmvBackward0", "DotBackward0", "VdotBackward0")


@dataclass
class FlopCount:
    """Two FLOPs for each multiply-add in products, convolutions, attention and recurrent cells.

    Attributes:
        model: What the mathematics needs.
        executed: That, and what activation checkpointing computes again.
        per_rank: This rank's part of `executed`; less only for sharded tensors.
        elementwise: A rough count of all other arithmetic. No part of the three above.
        uncounted: Heavy operators that ran and have no formula. See `register_flops`.
    """

    model: int = 0
    executed: int = 0
    per_rank: int = 0
    elementwise: int = 0
    uncounted: list[str] = field(default_factory=list)


def count_flops(function: Callable[[], Any]) -> FlopCount:
    """Runs `function()` once and counts it, any backward pass in it included."""
    counter = Counter()
    with counter.watching():
        function()
    return counter.count


@contextmanager
def uncaptured() -> Iterator[None]:
    """Compiled and captured code runs operator by operator in here, and only in here."""
    token = _COUNTING.set(True)
    try:
        # Under a dispatch mode Dynamo would mark compiled code to be skipped for good.
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _COUNTING.reset(token)


def is_counting() -> bool:
    """Captured steps ask, and run uncaptured: a replay is invisible to the dispatcher."""
    return _COUNTING.get()


class Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.count = FlopCount()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with uncaptured(), _NoFastPaths(), self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, HigherOrderOperator):
            return self._higher_order(op, args, kwargs)
        if any(tensor.layout == torch.jagged for tensor in operands(args)):
            return NotImplemented  # the subclass runs it as plain operators, which come back here
        known = registry.has_formula(op)
        if not known and op.namespace != "prim":
            # Under inference_mode, composite operators such as `linear` arrive whole.
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        before = self.count.executed
        if known:
            self.add(registry.flops_of(op, args, kwargs, result), result)
        elif _is_outer_product(op, args):
            self.add(2 * result.numel(), result)
        elif registry.is_heavy(op):
            self._pass_over(name_of(op))
        else:
            self.count.elementwise += elementwise_flops(op, args, result)
        self.ran(op, args, result, self.count.executed - before)
        return result

    def ran(self, op: Any, args: Any, result: Any, flops: int) -> None:
        """For subclasses that keep more than totals."""

    def add(self, flops: int, result: Any) -> None:
        self.count.executed += flops
        self.count.per_rank += flops // _ranks_sharing(result)
        self.count.model += 0 if is_recomputing() else flops

    def _higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.name() == "cond":
            predicate, if_true, if_false, operands = args
            with self:
                return (if_true if predicate else if_false)(*operands)
        result = op(*args, **kwargs)
        formula = {
            "flex_attention": attention.forward,
            "flex_attention_backward": attention.backward,
        }
        if count := formula.get(op.name()):
            query, key, value = args[:3]
            self.add(count(attention.pairs_heads_first(query, key), query, value), result)
        else:
            self._pass_over(op.name())
        return result

    def _pass_over(self, name: str) -> None:
        if name not in self.count.uncounted:
            self.count.uncounted.append(name)


class _NoFastPaths(TorchFunctionMode):
    """Under any function mode `nn.Transformer` keeps its padding, as it does in training."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _is_outer_product(op: Any, args: Any) -> bool:
    if op is not torch.ops.aten.mul.Tensor or not isinstance(args[1], torch.Tensor):
        return False
    node = running_backward_node()
    return node is not None and node.name() in _OUTER_PRODUCT_NODES


def is_recomputing() -> bool:
    if (node := running_backward_node()) is None:
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_filename == torch.utils.checkpoint.__file__:
            return True
        frame = frame.f_back
    # Other libraries' checkpointing: a custom backward builds a graph, though none was asked for.
    # torch.func asks for one without keeping the first, and wraps custom functions in its own.
    is_custom = not node.name().endswith("GeneratedBackward")
    is_custom &= isinstance(node, BackwardCFunction)
    return is_custom and torch.is_grad_enabled() and not backward_keeps_graph()


def _ranks_sharing(result: Any) -> int:
    """A DTensor's operators arrive with global shapes."""
    ranks = 1
    for tensor in tensors_in(result)[:1]:
        for dim, placement in enumerate(getattr(tensor, "placements", ())):
            ranks *= 1 if placement.is_replicate() else tensor.device_mesh.size(dim)  # type: ignore[attr-defined]
    return ranks
