"""GPipe and 1F1B over a step's micro-batches.

`torch.distributed.pipelining` wants a module for each stage, one shape for all micro-batches, and
for 1F1B as many of them as stages. A sweep over the user's own forward can promise none of these.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.trees import fresh, shapes_of
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.parallel.stage import Stage


class Crossing(NamedTuple):
    """A tensor travels with its dimensions in the order of its memory, which decides its masks."""

    shape: torch.Size
    dtype: torch.dtype
    order: list[int]

    @classmethod
    def of(cls, tensor: Tensor) -> "Crossing":
        order = sorted(range(tensor.dim()), key=torch.empty_like(tensor).stride, reverse=True)
        return cls(tensor.shape, tensor.dtype, order)

    def inbox(self, device: torch.device) -> Tensor:
        return torch.empty([self.shape[dim] for dim in self.order], dtype=self.dtype, device=device)

    def restored(self, arrived: Tensor) -> Tensor:
        return arrived.permute([self.order.index(dim) for dim in range(len(self.order))])


class TensorMeta(NamedTuple):
    """What a stage needs to know of the earlier ones, for one shape of batch."""

    # Of each tensor that arrives.
    crossing: list[Crossing]
    # Of their blocks, with meta tensors in them.
    outputs: list[Any]


class StageChannel:
    """The messages between stages that are not tensors."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def send_meta(self, meta: TensorMeta) -> None:
        dist.send_object_list([meta], group=self.group, group_dst=self.group.rank() + 1)

    def receive_meta(self) -> TensorMeta:
        message: list[Any] = [None]
        dist.recv_object_list(message, group=self.group, group_src=self.group.rank() - 1)
        return message[0]

    def shared(self, used: set[str]) -> set[str]:
        """The parameters that more than one stage uses."""
        by_stage: list[Any] = [None] * self.group.size()
        dist.all_gather_object(by_stage, used, group=self.group)
        return {name for name in set().union(*by_stage) if sum(name in s for s in by_stage) > 1}


class Pipeline:
    def __init__(self, stage: Stage, channel: StageChannel, schedule: str) -> None:
        self.stage, self.channel, self._schedule = stage, channel, schedule
        self._index, self._count = channel.group.rank(), channel.group.size()
        # What arrives and what is sent on, for each shape of batch.
        self._metas: dict[Hashable, TensorMeta] = {}
        self._sent: dict[Hashable, list[Crossing]] = {}

    def train(
        self,
        recipe: Recipe,
        batches: Sequence[Any],
        scaled: Callable[[Tensor], Tensor],
        before_micro_batch: Callable[[int], None],
        begin: Callable[[str], None],
    ) -> Tensor:
        count = len(batches)
        for batch in batches:
            self._learn_meta(recipe, batch)
        in_flight: list[tuple[list[Tensor], list[Tensor]]] = []
        total = torch.zeros((), device=recipe.device)

        def forward(position: int, arrived: list[Tensor]) -> list[Tensor]:
            before_micro_batch(position)
            begin("forward")
            outputs = self._forward(recipe, batches[position], arrived)
            if self.stage.is_last:
                total.add_(outputs.detach() / count)
                outputs = [scaled(outputs / count)]
            in_flight.append((_inexact(arrived), _inexact(outputs)))
            begin("communication")
            return [output.detach() for output in outputs]

        def backward(gradients: list[Tensor]) -> list[Tensor]:
            begin("backward")
            arrived, outputs = in_flight.pop(0)
            seeds: list[Any] = [None] if self.stage.is_last else gradients
            if pairs := [(t, g) for t, g in zip(outputs, seeds, strict=True) if t.requires_grad]:
                torch.autograd.backward(*zip(*pairs, strict=True))
            begin("communication")
            return [torch.zeros_like(t) if t.grad is None else t.grad for t in arrived]

        def inbox(position: int) -> list[Tensor]:
            return self._inbox(recipe, batches[position]) if position < count else []

        def outbox() -> list[Tensor]:
            return [] if self.stage.is_last else [t.new_empty(t.shape) for t in in_flight[0][1]]

        begin("communication")
        ahead = count if self._schedule == "gpipe" else min(count, self._count - 1 - self._index)
        for position in range(ahead):
            self._exchange(+1, forward(position, self._exchange(-1, [], inbox(position))), [])
        arrived = self._exchange(-1, [], inbox(ahead))
        for position in range(ahead, count):
            gradient = self._exchange(+1, forward(position, arrived), outbox())
            arrived = self._exchange(-1, backward(gradient), inbox(position + 1))
        while in_flight:
            self._exchange(-1, backward(self._exchange(+1, [], outbox())), [])
        return self.from_last_stage(total)

    def infer(self, recipe: Recipe, batch: Any) -> Any:
        """None on every stage but the last."""
        self._learn_meta(recipe, batch)
        output = self._forward(recipe, batch, self._exchange(-1, [], self._inbox(recipe, batch)))
        self._exchange(+1, [] if self.stage.is_last else output, [])
        return output if self.stage.is_last else None

    def from_last_stage(self, loss: Tensor) -> Tensor:
        dist.broadcast(loss, group=self.channel.group, group_src=self._count - 1)
        return loss

    def _forward(self, recipe: Recipe, batch: Any, arrived: list[Tensor]) -> Any:
        for tensor in _inexact(arrived) if torch.is_grad_enabled() else ():
            tensor.requires_grad_()
        shapes = shapes_of(batch)
        call = partial(recipe.forward, recipe.model, batch)
        meta = self._metas[shapes]
        restored = list(map(Crossing.restored, meta.crossing, arrived))
        result = self.stage.forward(call, restored, meta.outputs)
        if self.stage.is_last:
            return result
        if shapes not in self._sent:
            self._sent[shapes] = list(map(Crossing.of, result))
        sent = self._sent[shapes]
        if [(t.shape, t.dtype) for t in result] != [(c.shape, c.dtype) for c in sent]:
            raise InvalidTrial(
                "parallel.pipeline needs batches of one shape to give one shape at a cut"
            )
        return [t.permute(crossing.order) for t, crossing in zip(result, sent, strict=True)]

    def _inbox(self, recipe: Recipe, batch: Any) -> list[Tensor]:
        return [each.inbox(recipe.device) for each in self._metas[shapes_of(batch)].crossing]

    @torch.no_grad()
    def _learn_meta(self, recipe: Recipe, batch: Any) -> None:
        if (shapes := shapes_of(batch)) in self._metas:
            return
        meta = TensorMeta([], []) if self.stage.is_first else self.channel.receive_meta()
        self._metas[shapes] = meta
        if self.stage.is_last:
            return
        buffers = {buffer: buffer.clone() for buffer in recipe.model.buffers()}
        self._forward(recipe, fresh(batch), [t.zero_() for t in self._inbox(recipe, batch)])
        for buffer, content in buffers.items():
            buffer.copy_(content)
        self.channel.send_meta(TensorMeta(self._sent[shapes], meta.outputs))

    def _exchange(self, direction: int, send: list[Tensor], receive: list[Tensor]) -> list[Tensor]:
        """Both in one batch: NCCL would deadlock on two neighbours that each send first."""
        peer, group = self._index + direction, self.channel.group
        if not 0 <= peer < self._count:
            return []
        operations = [
            dist.P2POp(
                kind, tensor.to(self.stage.device).contiguous(), group=group, group_peer=peer
            )
            for kind, tensors in ((dist.isend, send), (dist.irecv, receive))
            for tensor in tensors
        ]
        for work in dist.batch_isend_irecv(operations) if operations else []:
            work.wait()
        return receive


def _inexact(tensors: list[Tensor]) -> list[Tensor]:
    """Those that can have a gradient."""
    return [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
