"""Runs a function and writes down each operator, and each value that the host reads."""

from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from enum import IntFlag
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from orchestrator.runtime.backend.device import is_accelerator
from orchestrator.runtime.backend.torch_private import (
    TorchDispatchMode,
    name_of,
    pytree,
    real_tensors,
    returns_an_alias,
    tensors_in,
    written_by,
)
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.recording import hazards, peers
from orchestrator.runtime.capture.recording.draws import Draws, reads_no_tensor
from orchestrator.runtime.capture.recording.hazards import Hazard, current_location
from orchestrator.runtime.capture.recording.recording import (
    Call,
    Fixed,
    Geometry,
    Guard,
    Literal,
    Made,
    Recording,
    leaves_of,
)
from orchestrator.runtime.capture.recording.undo import Undo

_ATEN = torch.ops.aten
_LEAVES_THE_DEVICE = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_HOST_READ = "it reads a tensor's value on the host"


class _Source(IntFlag):
    """What has reached a piece of memory. Nothing has reached a constant, such as a causal mask."""

    CONSTANT = 0
    BATCH = 1
    CHANCE = 2
    STATE = 4


def record(
    function: Callable[[], Any],
    undo: Undo,
    device: torch.device,
    *,
    batch: Collection[Tensor] | None = None,
    outboxes: Collection[Tensor] = (),
) -> Recording:
    """Raises `Hazard` at the first thing that could not be replayed.

    `batch` are the tensors that are refilled before a replay; without it, no guard is allowed.
    Writes to `outboxes`, which the function must not read, are recorded but not made.
    """
    recorder = _Recorder(undo, device, batch, outboxes)
    with peers.WithoutPeers() if peers.APART else nullcontext(), _HostReads(recorder), recorder:
        result = _recorded(function)
    return recorder.finish(result)


def _recorded(function: Callable[[], Any]) -> Any:
    """`current_place` stops at this frame."""
    return function()


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _fixed(tensor: Tensor) -> Fixed:
    return Fixed(_memory(tensor), tensor.dtype, Geometry.of(tensor), tensor.untyped_storage())


def _hollow(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _tensors_by_path(result: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(result, Tensor):
        yield path, result
    elif isinstance(result, list | tuple):
        for index, part in enumerate(result):
            yield from _tensors_by_path(part, (*path, index))


class _Recorder(TorchDispatchMode):
    def __init__(
        self,
        undo: Undo,
        device: torch.device,
        batch: Collection[Tensor] | None,
        outboxes: Collection[Tensor],
    ) -> None:
        super().__init__()
        self.only_validating = False
        self._undo, self._device, self._may_guard = undo, device, batch is not None
        self._outboxes = set(map(_memory, outboxes))
        self._calls: list[Call] = []
        self._guards: list[Guard] = []
        self._written: dict[Fixed, None] = {}
        self._unseen_kernel: Hazard | None = None
        self._host_copy: Hazard | None = None
        self._draws = Draws(device)
        self._made = WeakIdKeyDictionary()
        self._fixed: set[StorageWeakRef] = set()
        self._maker_of: dict[StorageWeakRef, Made] = {}
        self._sources = dict.fromkeys(map(_memory, batch or ()), _Source.BATCH)
        # Memory that only early calls have made and written to.
        self._early = set(self._sources)
        self._unwritten: set[StorageWeakRef] = set()

    def finish(self, result: Any) -> Recording:
        self._draws.check_the_end()
        late = [guard for guard in self._guards if not guard.early]
        if late and any(peers.is_apart(call.op, call.args) for call in self._calls):
            cause = "it branches on its weights or on chance, and the ranks share its collectives"
            raise Hazard(cause, late[0].location)
        tree = Tree(result)
        outputs = list(map(self._reference, tree.tensors))
        hollow = Tree(tree.rebuilt(list(map(_hollow, tree.tensors))))
        written = list(self._written)
        return Recording(
            self._calls,
            self._guards,
            hollow,
            outputs,
            written,
            self._unseen_kernel,
            self._host_copy,
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("profiler", "prim"):
            return op(*args, **kwargs)
        leaves = leaves_of((*args, *kwargs.values()))
        if cause := hazards.unsupported(op, leaves):
            raise Hazard(cause, current_location())
        if op is _ATEN.lift_fresh.default:
            return self._constant(op(*args))
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if hazards.reads_on_host(op):
            value = op(*args, **kwargs)
            options = args[len(inputs) :]
            self.guard(lambda *tensors: op(*tensors, *options, **kwargs), inputs, value)
            return value
        return self._run(op, args, kwargs, inputs)

    def guard(self, read: Any, operands: list[Tensor], value: Any) -> None:
        """The host has found that `read(*operands)` is `value`."""
        source = self._source_of(list(map(_memory, operands)))
        if not source or self.only_validating:
            return
        # A fraction would hardly be the same in the next step.
        fractional = operands[0].is_floating_point() or operands[0].is_complex()
        if not self._may_guard or (fractional and not isinstance(value, bool)):
            raise Hazard(_HOST_READ, current_location())
        # Copies, since the step may go on to overwrite what it read.
        kept = [self._made[self._run(_ATEN.clone.default, (t,), {}, [t])] for t in operands]
        early = all(self._calls[made.call].early for made in kept)
        by_chance = source == _Source.CHANCE
        self._guards.append(Guard(read, tuple(kept), value, current_location(), early, by_chance))

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        memories = list(map(_memory, inputs))
        random = torch.Tag.nondeterministic_seeded in op.tags
        name = name_of(op)
        shape_only = name.endswith("_like") or name.startswith("aten::new_")
        read = [] if shape_only or (random and reads_no_tensor(op, args)) else memories
        source = self._source_of(read)
        # A capture can neither wait for a size nor copy from the host, so constants are made ahead.
        if hazards.shape_depends_on_values(op, args, kwargs):
            if source:
                raise Hazard(f"a shape depends on the data ({name})", current_location())
            if not returns_an_alias(op):
                return pytree.tree_map_only(Tensor, self._constant, op(*args, **kwargs))
        if is_accelerator(self._device) and hazards.copies_from_the_host(op, args, kwargs):
            if not self._source_of([_memory(tensor) for tensor in inputs if tensor.is_cpu]):
                args = pytree.tree_map_only(Tensor, self._on_the_device, args)
                return self._run(op, args, kwargs, tensors_in((args, kwargs)))
            # Not raised yet, since the first run may only be moving a table over for good.
            cause = "it copies a tensor from the host in every step; keep that on the device"
            self._host_copy = Hazard(cause, current_location())
        refer = self._refer
        call = Call(op, refer(args), {k: refer(v) for k, v in kwargs.items()}, current_location())
        written = list(written_by(op, args, kwargs))
        if read and self._unwritten and not op.is_view:
            self._check_written(call, inputs, written)
        fixed = [_fixed(tensor) for tensor in written if _memory(tensor) not in self._maker_of]
        self._written |= dict.fromkeys(fixed)
        if written and _memory(written[0]) in self._outboxes:
            return self._add(call, args[0] if isinstance(args[0], Tensor) else None, source)
        for view in fixed:
            self._undo.save(view.storage)
        start = self._draws.state() if random else b""
        result = op(*args, **kwargs)
        if random and (draw := self._draws.number(start, op, args)) is not None:
            call.draw, source = draw, source | _Source.CHANCE
        call.early = not (random or fixed) and self._early.issuperset(memories)
        for memory in map(_memory, written):
            self._unwritten.discard(memory)
            self._sources[memory] = self._source_of([memory]) | source
            if not call.early:
                self._early.discard(memory)
        if source and is_accelerator(self._device):
            self._check_stays_on_gpu(call, [*written, *(t for _, t in _tensors_by_path(result))])
        return self._add(call, result, source)

    def _constant(self, tensor: Tensor) -> Tensor:
        literal = Literal(repr(tensor.tolist()), tensor.dtype, tensor.clone())
        call = Call(_ATEN.clone.default, (literal,), {}, current_location(), early=True)
        return self._add(call, tensor, _Source.CONSTANT)

    def _on_the_device(self, tensor: Tensor) -> Tensor:
        return self._constant(tensor.to(self._device)) if tensor.is_cpu else tensor

    def _source_of(self, memories: list[StorageWeakRef]) -> _Source:
        found = 0
        for memory in memories:
            found |= int(self._sources.get(memory, _Source.STATE))
        return _Source(found)

    def _check_written(self, call: Call, inputs: list[Tensor], written: list[Tensor]) -> None:
        unwritten = self._unwritten - set(map(_memory, written))
        if any(tensor.numel() and _memory(tensor) in unwritten for tensor in inputs):
            cause = "it runs a kernel that is not registered as a torch operator"
            self._unseen_kernel = self._unseen_kernel or Hazard(cause, call.location)

    def _check_stays_on_gpu(self, call: Call, outputs: list[Tensor]) -> None:
        # Attention kernels return their random seeds on the host, beside the real results.
        if outputs and not call.op.is_view and all(tensor.is_cpu for tensor in outputs):
            raise Hazard(
                "it computes on the CPU, which a CUDA graph does not replay", call.location
            )

    def _add(self, call: Call, result: Any, source: _Source) -> Any:
        for path, leaf in _tensors_by_path(result):
            made = self._made[leaf] = Made(len(self._calls), len(call.paths))
            call.paths.append(path)
            if leaf.layout == torch.strided:
                self._note_memory(_memory(leaf), made, call, source)
        if isinstance(result, Tensor) and result.layout == torch.strided:
            call.like = _hollow(result)
        self._calls.append(call)
        return result

    def _note_memory(self, memory: StorageWeakRef, made: Made, call: Call, source: _Source) -> None:
        if memory in self._maker_of or memory in self._fixed:
            return
        self._maker_of[memory], self._sources[memory] = made, source
        if call.early:
            self._early.add(memory)
        if "empty" in name_of(call.op):
            self._unwritten.add(memory)

    def _refer(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._reference(value)
        return tuple(map(self._refer, value)) if isinstance(value, list | tuple) else value

    def _reference(self, tensor: Tensor) -> Made | Fixed:
        if (made := self._made.get(tensor)) is not None:
            return made
        if maker := self._maker_of.get(memory := _memory(tensor)):
            # An alias that was made without an operator.
            view = Call(_ATEN.as_strided.default, (maker, *Geometry.of(tensor)), {}, ())
            view.early = memory in self._early
            self._add(view, tensor, self._sources[memory])
            return self._made[tensor]
        self._fixed.add(memory)
        return _fixed(tensor)


class _HostReads(TorchFunctionMode):
    """Sees the reads that never reach the dispatcher."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LEAVES_THE_DEVICE:
            with real_tensors():
                self._recorder.guard(Tensor.tolist, [args[0]], args[0].tolist())
        elif func is Tensor.__format__ or func is Tensor.__repr__:
            # Libraries put tensors into messages that they show only if a check fails.
            with real_tensors():
                return func(*args, **kwargs)
        # On the CPU it reads the indices, but only to check their range.
        validates = func is F.one_hot and kwargs.get("num_classes", (*args, -1)[1]) >= 0
        self._recorder.only_validating = validates
        try:
            return func(*args, **kwargs)
        finally:
            self._recorder.only_validating = False
