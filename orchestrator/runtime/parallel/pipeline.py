"""GPipe and 1F1B over a step's micro-batches.

`torch.distributed.pipelining` wants a module for each stage, one shape for all micro-batches, and
for 1F1B as many of them as stages. A sweep over the user's own forward can promise none of these.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.runtime.backend.trees import fresh, shapes_of
from orchestrator.runtime.model.recipe import Recipe
from orchestrator.runtime.parallel.stage import Stage

TensorMeta = tuple[torch.Size, torch.dtype]


class StageChannel:
    """The messages between stages that are not tensors. A plan has to stand in for these."""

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
        # The shape and type of the arriving activation, for each shape of batch.
        self._metas: dict[Hashable, TensorMeta | None] = {}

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
        in_flight: list[tuple[Tensor | None, Tensor]] = []
        total = torch.zeros((), device=recipe.device)

        def forward(position: int, arrived: Tensor | None) -> Tensor | None:
            before_micro_batch(position)
            begin("forward")
            output = self._forward(recipe, batches[position], arrived)
            if self.stage.is_last:
                total.add_(output.detach() / count)
                output = scaled(output / count)
            in_flight.append((arrived, output))
            begin("communication")
            return output.detach()

        def backward(gradient: Tensor | None) -> Tensor | None:
            begin("backward")
            arrived, output = in_flight.pop(0)
            if output.requires_grad:
                output.backward(gradient)
            begin("communication")
            if arrived is None:
                return None
            return torch.zeros_like(arrived) if arrived.grad is None else arrived.grad

        def inbox(position: int) -> Tensor | None:
            return self._inbox(recipe, batches[position]) if position < count else None

        def outbox() -> Tensor:
            return torch.empty_like(in_flight[0][1], memory_format=torch.contiguous_format)

        begin("communication")
        ahead = count if self._schedule == "gpipe" else min(count, self._count - 1 - self._index)
        for position in range(ahead):
            self._exchange(+1, forward(position, self._exchange(-1, None, inbox(position))), None)
        arrived = self._exchange(-1, None, inbox(ahead))
        for position in range(ahead, count):
            gradient = self._exchange(+1, forward(position, arrived), outbox())
            arrived = self._exchange(-1, backward(gradient), inbox(position + 1))
        while in_flight:
            self._exchange(-1, backward(self._exchange(+1, None, outbox())), None)
        return self.from_last_stage(total)

    def infer(self, recipe: Recipe, batch: Any) -> Any:
        """None on every stage but the last."""
        self._learn_meta(recipe, batch)
        output = self._forward(recipe, batch, self._exchange(-1, None, self._inbox(recipe, batch)))
        self._exchange(+1, output, None)
        return output if self.stage.is_last else None

    def from_last_stage(self, loss: Tensor) -> Tensor:
        dist.broadcast(loss, group=self.channel.group, group_src=self._count - 1)
        return loss

    def _forward(self, recipe: Recipe, batch: Any, arrived: Tensor | None) -> Any:
        if arrived is not None and arrived.is_floating_point() and torch.is_grad_enabled():
            arrived.requires_grad_()
        return self.stage.forward(lambda: recipe.forward(recipe.model, batch), arrived)

    def _inbox(self, recipe: Recipe, batch: Any) -> Tensor | None:
        meta = self._metas[shapes_of(batch)]
        return meta and torch.empty(meta[0], dtype=meta[1], device=recipe.device)

    @torch.no_grad()
    def _learn_meta(self, recipe: Recipe, batch: Any) -> None:
        if (shapes := shapes_of(batch)) in self._metas:
            return
        self._metas[shapes] = None if self.stage.is_first else self.channel.receive_meta()
        if self.stage.is_last:
            return
        buffers = {buffer: buffer.clone() for buffer in recipe.model.buffers()}
        inbox = self._inbox(recipe, batch)
        output = self._forward(recipe, fresh(batch), None if inbox is None else inbox.zero_())
        for buffer, content in buffers.items():
            buffer.copy_(content)
        self.channel.send_meta((output.shape, output.dtype))

    def _exchange(
        self, direction: int, send: Tensor | None, receive: Tensor | None
    ) -> Tensor | None:
        """Both in one batch: NCCL would deadlock on two neighbours that each send first."""
        peer, group = self._index + direction, self.channel.group
        if not 0 <= peer < self._count:
            return None
        operations = [
            dist.P2POp(kind, tensor.contiguous(), group=group, group_peer=peer)
            for kind, tensor in ((dist.isend, send), (dist.irecv, receive))
            if tensor is not None
        ]
        for work in dist.batch_isend_irecv(operations) if operations else []:
            work.wait()
        return receive
