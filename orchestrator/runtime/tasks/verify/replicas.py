"""The reference's step: plain eager fp32 on one rank, which plays each replica in turn.

Accumulating all micro-batches would be wrong wherever forward changes something. A moving average
would move once for every replica, and a loss that counts its calls would count too fast.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.core.task import Check
from orchestrator.runtime.backend.torch_private import ACCUMULATION_HOOKS
from orchestrator.runtime.capture.modes.eager import EagerStep
from orchestrator.runtime.capture.recording.watch import Slot, Watch
from orchestrator.runtime.capture.step import mean
from orchestrator.runtime.model.recipe import Recipe

# A larger tensor that is neither a parameter nor a buffer is taken for data.
_LARGEST_STATE = 2**16


@dataclass
class _Differences:
    """Where a replica's state is not that of the first, which is the one in the model."""

    slots: dict[Hashable, tuple[Slot, Any]] = field(default_factory=dict)
    tensors: dict[Tensor, Tensor] = field(default_factory=dict)


class ReplicasInTurn(EagerStep):
    def __init__(self, recipe: Recipe, check: Check) -> None:
        super().__init__(recipe)
        self._check = check
        self._others = [_Differences() for _ in range(check.replicas - 1)]
        # As the first replica's last backward pass left them.
        self._before_update: dict[Tensor, Tensor] = {}
        self._watch: Watch | None = None
        self.after_micro_batch: Callable[[], None] = lambda: None

    def each_replica(self) -> Iterator[int]:
        """The model has that replica's state meanwhile. The first comes last."""
        if not self._others:
            yield 0
            return
        self._pass_the_update_on()
        if self._watch is None or not self._watch.unchanged():
            self._watch = Watch({"model": self.recipe.model, "loss": self.recipe.loss})
        watch = self._watch
        first = {tensor: tensor.detach().clone() for tensor in self._tracked(watch)}
        for replica, own in enumerate(self._others, 1):
            with _in_place_of(first, watch, own):
                yield replica
        yield 0
        for own in self._others:
            own.slots = {s.identity: (s, old) for s, old in _writes(watch)} | own.slots
            own.tensors = {t: was.clone() for t, was in _moved(first).items()} | own.tensors
        self._before_update = {tensor: tensor.detach().clone() for tensor in first}

    def _accumulate(self, batches: Sequence[Any]) -> Tensor:
        replicas, losses = self._check.replicas, []
        count, trained = len(batches) // replicas, self.recipe.trained()
        # Such a hook has to see one replica's gradient alone.
        hooked = [parameter for parameter in trained if ACCUMULATION_HOOKS(parameter)]
        sums: dict[Tensor, Tensor] = {}
        shared = {}
        if self._others and not self._check.own_buffers:
            shared = {name: buffer.clone() for name, buffer in self.recipe.model.named_buffers()}
        for replica in self.each_replica():
            for name, buffer in self.recipe.model.named_buffers() if shared and replica else ():
                _load(buffer, shared.get(name, buffer))
            for position in range(replica * count, (replica + 1) * count):
                losses.append(self._micro_batch(batches[position], position, count))
                self.after_micro_batch()
            for parameter in hooked:
                if parameter.grad is not None:
                    sums[parameter] = parameter.grad + sums.get(parameter, 0)
                    parameter.grad = None
        for parameter in trained:
            parameter.grad = sums.get(parameter, parameter.grad)
            if parameter.grad is not None and self._others:
                parameter.grad.div_(replicas)
        return mean(losses)

    def _tracked(self, watch: Watch) -> list[Tensor]:
        model = self.recipe.model
        loose = [
            tensor
            for tensor in watch.held(Tensor)
            if not isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            if tensor.layout == torch.strided and tensor.numel() <= _LARGEST_STATE
        ]
        moving = map(model.get_parameter, self._check.moving)
        return [t for t in {*loose, *model.buffers(), *moving} if t.layout == torch.strided]

    def _pass_the_update_on(self) -> None:
        """What has happened since, as in the optimizer's step, happens on every replica."""
        for tensor, was in _moved(self._before_update).items():
            for own in self._others:
                if tensor in own.tensors and tensor.is_floating_point():
                    own.tensors[tensor] += tensor.detach() - was
        self._before_update = {}


@contextmanager
def _in_place_of(first: dict[Tensor, Tensor], watch: Watch, own: _Differences) -> Iterator[None]:
    for slot, value in own.slots.values():
        slot.write(value)
    for tensor in own.tensors.keys() & first.keys():
        _load(tensor, own.tensors[tensor])
    yield
    writes, moved = _writes(watch), _moved(first)
    own.slots = {slot.identity: (slot, slot.read()) for slot, _ in writes}
    own.tensors = {tensor: tensor.detach().clone() for tensor in moved}
    for slot, old in writes:
        slot.write(old)
    for tensor, was in moved.items():
        _load(tensor, was)


def _writes(watch: Watch) -> list[tuple[Slot, Any]]:
    return [(slot, old) for slot, old in watch.changes() if slot.can_take(old)]


def _moved(contents: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    return {tensor: was for tensor, was in contents.items() if not torch.equal(tensor, was)}


def _load(tensor: Tensor, content: Tensor) -> None:
    if tensor.shape != content.shape:
        tensor.data = content.clone()
    elif not torch.equal(tensor, content):
        tensor.detach().copy_(content)
