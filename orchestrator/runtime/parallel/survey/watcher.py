"""Follows each tensor of a forward pass from the operator that makes it to those that read it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from orchestrator.runtime.backend.torch_private import (
    OpOverload,
    TorchDispatchMode,
    base_of,
    has_values,
    local,
    name_of,
    packer_of_saved_tensors,
    real_tensors,
    returns_an_alias,
    tensors_in,
    written_by,
)
from orchestrator.runtime.capture.recording import hazards
from orchestrator.runtime.parallel.survey.flow import Activation, Flow, Scope

_ATEN = torch.ops.aten
_LITERAL = _ATEN.lift_fresh.default
_READ_ON_HOST = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, model: nn.Module, device: torch.device, types: Mapping[Tensor, torch.dtype]
    ) -> None:
        super().__init__()
        self.flow, self._device, self._types = Flow(), device, types
        self.scope: nn.Module | Scope = Scope.LOSS
        self.time = 0
        # The hook for saved tensors under which the scope began.
        self.packer: Any = None
        # Whether code outside the blocks has branched since this was last cleared.
        self.has_branched = self._has_ever_branched = False
        self._activations = WeakIdKeyDictionary()
        # The model's own tensors, by themselves and by their copies on the device.
        self._own = WeakIdKeyDictionary()
        self._own.update((t, t) for t in (*model.parameters(), *model.buffers()))
        self._new_memory: set[StorageWeakRef | None] = set()
        # What each tensor from before held until the pass wrote to it.
        self._contents: dict[Tensor, Tensor] = {}

    def on_device(self, own: Tensor) -> Tensor:
        """A model that has no values yet is run with zeros."""
        shape, dtype, device = own.shape, self._types.get(own, own.dtype), self._device
        if (own.device, own.dtype) == (device, dtype):
            return own
        if not has_values(torch.empty(0)):  # in a plan
            copy = torch.empty(shape, dtype=dtype)
        else:
            with torch.no_grad(), real_tensors():
                blank = torch.zeros(shape, dtype=dtype, device=device)
                copy = blank if own.is_meta else blank.copy_(own)
        self._own[copy] = own
        return copy

    def activation(self, tensor: Tensor) -> Activation | None:
        return self._activations.get(tensor)

    def base_activation(self, tensor: Tensor) -> Activation | None:
        base = base_of(tensor)
        return None if base is None else self._activations.get(base)

    def read(self, tensors: Iterable[Tensor]) -> Activation:
        """What an operator's result would be, which reads these."""
        result = Activation(self.time, "", is_hidden=isinstance(self.scope, nn.Module))
        for tensor in tensors:
            if (own := self._own.get(tensor)) is not None:
                self._read_own(own, result)
            elif (given := self._activations.get(tensor)) is not None:
                given.last_read = self.time
                if base := self.base_activation(tensor):  # it may have been written to since
                    _absorb(given, base, base.carried_since)
                _absorb(result, given, None if given.carried_since is None else self.time)
        return result

    def branch(self, tensors: Iterable[Tensor]) -> None:
        if self.read(tensors).is_unsteady:
            self._has_ever_branched = True
            self.has_branched |= isinstance(self.scope, Scope)

    def note(self, tensor: Tensor, like: Activation) -> Activation:
        if (known := self._activations.get(tensor)) is None:
            where = hazards.current_location()[-1:] if like.carried_since is not None else ()
            line = "".join(f"{file}:{number}" for file, number in where)
            known = self._activations[tensor] = Activation(self.time, line)
            known.is_hidden = like.is_hidden
            self.flow.activations.append(known)
        _absorb(known, like, like.carried_since)
        return known

    @torch.no_grad()
    def undo_writes(self) -> None:
        for tensor, content in reversed(self._contents.items()):
            tensor.copy_(content)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs, written = tensors_in((args, kwargs)), []
        if getattr(op, "namespace", None) in ("prim", "profiler"):
            return op(*args, **kwargs)
        like = self.read(inputs)
        if isinstance(op, OpOverload):
            self._classify(op, args, kwargs, like)
            written = list(written_by(op, args, kwargs))
        for tensor in written:
            self._before_write(tensor, like)
        # A block's weight that is read from outside it has not been brought over.
        result = op(*[self._brought(value) for value in args], **kwargs)
        for tensor in tensors_in(result):
            if tensor not in self._own:
                self.note(tensor, like)
        if not (isinstance(op, OpOverload) and returns_an_alias(op)) or op is _LITERAL:
            self._new_memory.update(map(_memory, tensors_in(result)))
        return result

    def _brought(self, value: Any) -> Any:
        return self.on_device(value) if isinstance(value, Tensor) and value in self._own else value

    def _classify(self, op: Any, args: Any, kwargs: dict[str, Any], like: Activation) -> None:
        self.flow.operators.add(name_of(op))
        if torch.Tag.nondeterministic_seeded in op.tags:
            like.is_unsteady = True
            # Every stage makes the draws before the first block alike.
            like.carried_since = self.time or like.carried_since
        if op is _ATEN.lt.Scalar and args[1] == 0:  # a layer-drop rate of 0 skips nothing
            like.is_unsteady = False
        if hazards.reads_on_host(op) or hazards.shape_depends_on_values(op, args, kwargs):
            self.branch(tensors_in(args[1] if op is _ATEN.index.Tensor else args))

    def _read_own(self, own: Tensor, result: Activation) -> None:
        self.flow.readers[own].add(self.scope)
        if isinstance(own, nn.Parameter):
            self.flow.routes |= self._has_ever_branched
            self.flow.checkpoints |= packer_of_saved_tensors() is not self.packer
            result.is_unsteady = True
            result.upstream |= {own}
            if own.requires_grad:
                result.carried_since = self.time

    def _before_write(self, tensor: Tensor, like: Activation) -> None:
        base = base_of(tensor)
        whole = tensor if base is None else base
        if whole in self._activations:
            self.note(whole, like)
        # By memory, since `.data` and `.detach()` hide whose it is.
        if (memory := _memory(whole)) not in self._new_memory and whole not in self._contents:
            self._contents[whole] = whole.detach().clone()
            self.flow.written |= {own for t, own in self._own.items() if _memory(t) == memory}


def _memory(tensor: Tensor) -> StorageWeakRef | None:
    own = local(tensor)
    return StorageWeakRef(own.untyped_storage()) if own.layout == torch.strided else None


def _absorb(into: Activation, source: Activation, carried_since: int | None) -> None:
    into.is_unsteady |= source.is_unsteady
    into.upstream |= source.upstream
    if into.carried_since is None:
        into.carried_since = carried_since


class HostReads(TorchFunctionMode):
    """Those that never reach the dispatcher."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_ON_HOST:
            self._watcher.branch(args[:1])
        return func(*args, **(kwargs or {}))
