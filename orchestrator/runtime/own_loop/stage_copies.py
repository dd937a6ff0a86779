"""Each stage of a pipeline has a copy of what lies outside the blocks, and few keep it current."""

import zlib
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.runtime.backend.torch_private import local
from orchestrator.runtime.parallel.shards import ShardedWeights
from orchestrator.runtime.trainer import Trainer


class StageCopies:
    def __init__(self, trainer: Trainer) -> None:
        self._layout, self._shards = trainer.layout, cast(ShardedWeights, trainer.shards)
        self._group = trainer.dims.whole.get_group("pipeline")
        self._on_all_stages = set.intersection(*self._from_all_stages(set(self._tensors())))
        # The optimizer's state for these is out of date here, or missing.
        self.trained_elsewhere: set[str] = set()
        self.forget_changes()

    def forget_changes(self) -> None:
        self._checksums = self._untrained_checksums()

    def synchronize(self, masters: dict[Tensor, Tensor]) -> None:
        """From the first stage that has changed each: later ones only run it for its shapes."""
        reached, now = self._shards.reached & self._on_all_stages, self._untrained_checksums()
        moved = {name for name, checksum in now.items() if checksum != self._checksums.get(name)}
        by_stage, tensors = self._from_all_stages(reached | moved), self._tensors()
        named = self._layout.model.named_parameters()
        precise = {self._layout.original_name(n): masters[p] for n, p in named if p in masters}
        for name in sorted(set.union(*by_stage)):
            source = next(stage for stage, changed in enumerate(by_stage) if name in changed)
            copy = precise.get(name, tensors[name]).contiguous()
            dist.broadcast(copy, group=self._group, group_src=source)
            tensors[name].copy_(copy)
            precise.get(name, copy).copy_(copy)
            if name not in reached:
                self.trained_elsewhere.add(name)
        self.trained_elsewhere -= reached
        self.forget_changes()

    def _tensors(self) -> dict[str, Tensor]:
        model = self._layout.model
        named = (*model.named_parameters(), *model.named_buffers())
        return {self._layout.original_name(name): local(tensor).detach() for name, tensor in named}

    def _untrained_checksums(self) -> dict[str, int]:
        """Batch norm leaves no other trace of writing to its statistics."""
        tensors = self._tensors()
        return {
            name: _checksum(tensors[name])
            for name in self._on_all_stages - set(self._layout.trained_names)
        }

    def _from_all_stages(self, names: set[str]) -> list[set[str]]:
        by_stage: list[Any] = [None] * self._group.size()
        dist.all_gather_object(by_stage, names, group=self._group)
        return by_stage


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
