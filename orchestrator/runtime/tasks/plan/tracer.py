"""Lists a step's operators, with the memory that each reads and writes and how long that lives."""

import re
import weakref
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from orchestrator.core.trace import ATTENTION, CONVOLUTION, MEMORY, PRODUCT, Kernel, Message
from orchestrator.runtime.backend.torch_private import (
    TO_COPY,
    OpOverload,
    arguments_by_name,
    is_faking,
    name_of,
    next_node_number,
    node_number,
    operands,
    running_backward_node,
    without_function_modes,
    written_by,
)
from orchestrator.runtime.flops.counter import Counter
from orchestrator.runtime.instruments.traffic import collective_of
from orchestrator.runtime.model.recompute_selectively import is_costly

# The mode itself makes torch issue the first two.
_UNSEEN = re.compile(r"aten::(detach|alias|lift_fresh)$|prim::|profiler::|.*wait_tensor")
_ALLOCATES = re.compile(r"aten::(new_)?empty")
_READS_NO_VALUES = re.compile(r"aten::(new_|\w+_like$|(zero|fill|bernoulli|uniform|normal)_$)")
# They touch no more of a table than they take from it, or put into it.
_GATHERS = re.compile(r"aten::(_?embedding(_bag)?|index(_select)?|gather|nll_loss\w*_forward)$")
_SCATTERS = re.compile(r"aten::(index_(add|put|copy)|scatter(_add|_reduce)?)_$")
_ALIGNED_BYTES = 16
# A fused kernel computes the scores again: five products for the four that are counted.
_ATTENTION_BACKWARD = 1.25


@dataclass(eq=False)
class Buffer:
    size: int
    # The operator that made it, and the first that ran without it. None if outside the trace.
    born: int | None
    died: int | None = None
    weight: int | None = None
    is_cast_weight: bool = False
    is_gradient: bool = False


@dataclass
class Op:
    call: int
    is_backward: bool
    # The bytes that it touches of each.
    reads: dict[Buffer, int] = field(default_factory=dict)
    writes: dict[Buffer, int] = field(default_factory=dict)
    # A view or an allocation has neither.
    kernel: Kernel | None = None
    message: Message | None = None
    flops: int = 0
    # Whether selective checkpointing keeps its result.
    is_costly: bool = False
    draws: bool = False
    sums_gradients: bool = False
    # Whether it lies outside what a compiler is given.
    is_opaque: bool = False

    @property
    def can_fuse(self) -> bool:
        is_light = self.kernel is None or self.kernel.kind == MEMORY
        return is_light and self.message is None and not self.is_opaque


class Tracer(Counter):
    def __init__(self, axes: dict[str, str]) -> None:
        """`axes` gives the mesh axis of each process group, by its name."""
        super().__init__()
        self.ops: list[Op] = []
        self.derivatives = 0
        self.is_backward = self.is_grouped = False
        self._axes, self._kwargs = axes, dict[str, Any]()
        self._buffers: dict[int, tuple[Buffer, Any]] = {}
        # The first autograd node of each call.
        self._first_nodes, self._call = [next_node_number()], 0

    @property
    def call(self) -> int:
        return self._call

    def begin_call(self) -> None:
        self._first_nodes.append(next_node_number())
        self._call += 1

    def buffer(self, tensor: Tensor, born: int | None = None) -> Buffer:
        storage = (tensor if tensor.layout == torch.strided else _values(tensor)).untyped_storage()
        if (key := id(storage)) not in self._buffers:
            watch = weakref.ref(storage, lambda _: self._free(key))
            self._buffers[key] = Buffer(0 if tensor.is_meta else storage.nbytes(), born), watch
        return self._buffers[key][0]

    def hold(self, tensors: list[Tensor]) -> None:
        """Counts tensors that were made before the trace began."""
        self._touching([], tensors)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_faking():
            return op(*args, **(kwargs or {}))
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # what a GPU runs is the plain operators inside
        self._kwargs = kwargs or {}
        if isinstance(op, OpOverload):
            with without_function_modes():  # in backward they would see our every look at a tensor
                return super().__torch_dispatch__(op, types, args, kwargs)
        before = self.count.executed
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if "attention" in op.name():
            flops, tensors = self.count.executed - before, operands(args)
            found = self._touching(tensors, operands([result]))
            found.kernel = Kernel(ATTENTION, _type_of(tensors[0]), flops, _traffic(found))
            found.flops = flops
        return result

    def ran(self, op: Any, args: Any, result: Any, flops: int) -> None:
        name, kwargs = name_of(op), self._kwargs
        if _UNSEEN.match(name):
            return
        inputs, outputs = operands(args, kwargs), operands([result])
        changed = list(written_by(op, args, kwargs))
        known = {self.buffer(tensor) for tensor in inputs}
        made = [t for t in outputs if self.buffer(t, len(self.ops)) not in known]
        if not (made or changed or "c10d" in op.namespace):
            self._touching([], [])
            return
        found = self._touching([] if _READS_NO_VALUES.match(name) else inputs, made + changed)
        self.is_grouped |= "_foreach_" in name or "_fused_" in name
        if "c10d" in op.namespace:
            if collective := collective_of(op, args, kwargs, result):
                kind, size, group = collective
                found.message = Message(kind, self._axes.get(group.group_name, "data"), size)
        elif not _ALLOCATES.match(name):
            _narrow(name, found)
            found.kernel = _kernel(op, args, kwargs, inputs, made + changed, flops, _traffic(found))
            found.flops, found.is_costly = flops, is_costly(op, args, kwargs)
            found.sums_gradients = self.is_backward and name == "aten::add"
            found.draws = torch.Tag.nondeterministic_seeded in op.tags
        if op is TO_COPY and self.buffer(args[0]).weight is not None and made:
            is_autocasts = args[0].dtype == torch.float32 and made[0].element_size() == 2
            self.buffer(made[0]).is_cast_weight = is_autocasts and torch.is_autocast_cache_enabled()

    def _touching(self, read: list[Tensor], written: list[Tensor]) -> Op:
        self.follow_backward()
        op = Op(self._call, self.is_backward)
        for touched, tensors in ((op.reads, read), (op.writes, written)):
            for tensor in tensors:
                buffer = self.buffer(tensor, len(self.ops) if tensors is written else None)
                touched[buffer] = min(buffer.size, touched.get(buffer, 0) + _bytes(tensor))
        self.ops.append(op)
        return op

    def follow_backward(self) -> None:
        """Autograd runs later nodes first, so backward passes through the calls in reverse."""
        if (node := running_backward_node()) is None:
            return
        if not self.is_backward:
            self.derivatives = max(self.derivatives, 2 if torch.is_grad_enabled() else 1)
            return
        while self._call and node_number(node) < self._first_nodes[self._call]:
            self._call -= 1

    def _free(self, key: int) -> None:
        self._buffers.pop(key)[0].died = len(self.ops)


def _values(sparse: Tensor) -> Tensor:
    return sparse.coalesce().values() if sparse.is_sparse else sparse.values()


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _traffic(op: Op) -> int:
    return sum(op.reads.values()) + sum(op.writes.values())


def _type_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _narrow(name: str, op: Op) -> None:
    if _GATHERS.match(name):
        most = sum(op.writes.values())
    elif _SCATTERS.match(name):
        most = max(
            (size for buffer, size in op.reads.items() if buffer not in op.writes), default=0
        )
    else:
        return
    for touched in (op.reads, op.writes):
        touched.update({buffer: min(size, most) for buffer, size in touched.items()})


@cache
def _kind_of(op: OpOverload) -> str:
    name = name_of(op)
    return ATTENTION if "attention" in name else CONVOLUTION if "conv" in name else PRODUCT


def _kernel(
    op: OpOverload,
    args: Any,
    kwargs: dict[str, Any],
    inputs: list[Tensor],
    outputs: list[Tensor],
    flops: float,
    traffic: int,
) -> Kernel:
    matrices = [t for t in inputs if t.dim() > 1 and t.is_floating_point()]
    if not (flops and matrices and outputs):
        return Kernel(MEMORY, "", 0, traffic)
    kind, dtype = _kind_of(op), _type_of(min(matrices, key=Tensor.element_size))
    if kind == ATTENTION:
        flops *= 0.5 if arguments_by_name(op, args, kwargs).get("is_causal") else 1
        flops *= _ATTENTION_BACKWARD if "backward" in name_of(op) else 1
        return Kernel(kind, dtype, flops, traffic)
    shape, elements = (1, 1, *outputs[0].shape), outputs[0].numel()
    if kind == CONVOLUTION:
        return Kernel(kind, dtype, flops, traffic, 1, elements // shape[3], shape[3])
    is_aligned = all(
        max(t.stride()[-2:]) * t.element_size() % _ALIGNED_BYTES == 0
        for t in (*matrices, outputs[0])
        if t.dim() > 1 and t.layout == torch.strided
    )
    *_, rows, columns = shape
    batch = elements // max(1, rows * columns)
    return Kernel(kind, dtype, flops, traffic, batch, rows, columns, is_aligned)
