"""capture=graph and capture=fused for a model that is laid out over ranks.

The graph of a micro-batch holds the collectives of FSDP and of tensor parallelism. It leaves the
model's gradients in buffers, and the layout finishes them for the captured update.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.backend.torch_private import (
    ACCUMULATION_HOOKS,
    foreach_add_,
    foreach_copy_,
)
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.flat import Flat, is_large
from orchestrator.runtime.capture.graphs.replays import Writes
from orchestrator.runtime.capture.modes.ddp import check_same_parameters
from orchestrator.runtime.capture.modes.overlap import Overlap, summing
from orchestrator.runtime.capture.modes.replayed import ReplayedStep
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.capture.recording.recording import Recording
from orchestrator.runtime.capture.step import mean
from orchestrator.runtime.capture.update.captured import CapturedUpdate
from orchestrator.runtime.flops.counter import is_counting
from orchestrator.runtime.model.recipe import Recipe, Shards


class ShardedGraphStep(ReplayedStep):
    update: CapturedUpdate

    def __init__(self, recipe: Recipe, shards: Shards, *, compiled: bool) -> None:
        super().__init__(recipe, compiled=compiled)
        self._shards, self._trained = shards, shards.parameters
        self.update = CapturedUpdate(recipe, self._graphs)
        # The positions of the parameters that get a gradient, as the ranks have agreed.
        self._reached: tuple[int, ...] | None = None
        self._buffers: list[tuple[list[Tensor], Flat]] = []
        self._views: dict[Tensor, Tensor] = {}
        self._overlap: Overlap | None = None

    @property
    def captures(self) -> int:
        return super().captures + self.update.captures

    def _train(self, batches: Sequence[Any]) -> Tensor:
        self._begin("replay")
        self._replays.follow()
        losses = []
        with torch.no_grad():
            for position, batch in enumerate(batches):
                self._begin_micro_batch(position)
                losses.append(self._micro_batch(batch, len(batches), adds=position > 0))
            for parameter, view in self._views.items():
                if parameter.grad is not view:
                    parameter.grad = view
            self._begin("communication")
            self._shards.reduce_gradients(averaged=bool(self._overlap) and len(batches) == 1)
            self._begin("optimizer")
            self._begin_update()
            self.update.step_on_shards(self._shards.gradients())
            self._begin("communication")
            self._shards.broadcast_weights()
        return mean(losses)

    def _micro_batch(self, batch: Any, count: int, *, adds: bool) -> Tensor:
        backward = partial(self._backward, count, adds)
        if is_counting():
            return backward(batch)[0]
        try:
            writes = Writes(self._outboxes, self._adopt, adds=adds)
            return self._replays.run(backward, Tree(batch), count, writes)[1][0].clone()
        except Hazard as hazard:
            raise self._refusal(hazard, batch) from None

    def _backward(self, count: int, adds: bool, batch: Any) -> tuple[Tensor, tuple[int, ...]]:
        overlap, group = self._overlap if count == 1 else None, self._shards.averaged_over
        shares = group.size() if overlap and group else count
        with torch.enable_grad(), summing(overlap) as sums:
            loss = self._forward(batch)
            scaled = self.update.scaled(loss if shares == 1 else loss / shares)
            found = self._gradients(scaled, self._trained)
        found |= sums
        reached = tuple(n for n, parameter in enumerate(self._trained) if parameter in found)
        if self._reached is None and is_counting():
            self._hold(reached)
        if reached == self._reached:
            self._receive(found, adds)
        return loss.detach(), reached

    def _receive(self, gradients: dict[Tensor, Tensor], adds: bool) -> None:
        for members, flat in self._buffers:
            values = [gradients[parameter] for parameter in members]
            if not self._graphs.compiled:
                (foreach_add_ if adds else foreach_copy_)(flat.views, values)
                continue
            if small := flat.small_count:  # compiled code pays for each input
                flat.fill_small(values[:small], add=adds)
            for view, value in zip(flat.views[small:], values[small:], strict=True):
                (view.add_ if adds else view.copy_)(value)

    def _outboxes(self) -> list[Tensor]:
        return [*self._views.values(), *(flat.small for _, flat in self._buffers)]

    def _adopt(self, recording: Recording) -> bool:
        reached = recording.result.values[-1]
        if any(map(ACCUMULATION_HOOKS, self._trained)):
            raise Hazard("a parameter has a hook that runs when its gradient is accumulated")
        if self._reached is None:
            self._hold(reached)
            group, options = self._shards.averaged_over, self.recipe.parallel
            parameters = [self._trained[position] for position in reached]
            self._overlap = Overlap.if_worthwhile(parameters, recording, group, options)
            return False
        if reached != self._reached:
            raise Hazard(
                "which parameters get a gradient varies, and the ranks have to agree on it"
            )
        return True

    def _hold(self, reached: tuple[int, ...]) -> None:
        check_same_parameters(self._shards.data_parallel, reached)
        self._reached, used = reached, [self._trained[position] for position in reached]
        for dtype in dict.fromkeys(parameter.dtype for parameter in used):
            members = sorted((p for p in used if p.dtype == dtype), key=is_large)
            self._buffers.append((members, flat := Flat(members)))
            self._views |= zip(members, flat.views, strict=True)
        self._views = {parameter: self._views[parameter] for parameter in used}
