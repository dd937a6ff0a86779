"""A model's tensors by their unsharded names, and sketches of the whole ones in any layout."""

import math
import operator
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from orchestrator.core.reports import Sketches
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.torch_private import local
from orchestrator.runtime.tasks.verify.sketch import Part, sketch
from orchestrator.runtime.trainer import Trainer


class Tensors:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        named = self._renamed(trainer.model.named_parameters())
        # One that the optimizer leaves out is as good as frozen.
        held = set(trainer.recipe.held())
        names = {name for name, parameter in named.items() if parameter in held}
        if trainer.shards:
            own = [piece.name for piece in trainer.shards.pieces if piece.weight in held]
            names = set().union(*distributed.gathered(own))
        self.trained = {n: p for n, p in named.items() if p.requires_grad and n in names}
        self.frozen = {name: p for name, p in named.items() if name not in self.trained}

    def buffers(self) -> dict[str, Tensor]:
        """Looked up anew, since a module may put another in the place of one."""
        found = self._renamed(self._trainer.model.named_buffers())
        return {name: b for name, b in found.items() if b.layout == torch.strided}

    def weights(self) -> dict[str, Tensor]:
        """The most precise copy of each trained parameter."""
        masters, shards = self._trainer.recipe.all_masters, self._trainer.shards
        elsewhere = set(shards.lowered) - masters.keys() if shards else set()
        return {name: masters.get(p, p) for name, p in self.trained.items() if p not in elsewhere}

    def gradients(self) -> dict[str, Tensor]:
        for parameter in self.trained.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        return {name: p.grad for name, p in self.trained.items() if p.grad is not None}

    def part(self, name: str, tensor: Tensor) -> Part:
        if not self._trainer.shards:
            return Part.whole(tensor)
        region = self._trainer.layout.region(name, tensor)
        starts = tuple(each.start for each in region.slices)
        return Part(local(tensor), tuple(region.whole_shape), starts)

    def sketches(self, named: Mapping[str, Tensor], *, other_stages: bool = True) -> Sketches:
        """With the sums of squares. All ranks call it; each counts its own copy of a shard."""
        parts = {name: self.part(name, tensor) for name, tensor in named.items()}
        own = {(name, part.starts): sketch(part) for name, part in parts.items() if _has_any(part)}
        found: dict[tuple[str, tuple[int, ...]], list[float]] = {}
        if self._trainer.shards:
            replica = self._trainer.dims.position["data"]
            by_rank = distributed.gathered((replica, own))
            for _, theirs in sorted(by_rank, key=lambda pair: pair[0] == replica):
                found |= theirs
        sums: Sketches = {}
        for (name, _), values in (found | own).items():
            if other_stages or name in named:
                sums[name] = list(map(operator.add, sums[name], values)) if name in sums else values
        return sums

    def _renamed(self, named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        rename = self._trainer.layout.original_name
        return {rename(name): t for name, t in named if not nn.parameter.is_lazy(t)}


def changes(now: Sketches, before: Sketches) -> Sketches:
    return {
        name: list(map(operator.sub, values, before.get(name) or [0.0] * len(values)))[:-1]
        for name, values in now.items()
    }


def rounding_of(tensor: Tensor, sketched: list[float]) -> float:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return torch.finfo(tensor.dtype).eps * math.sqrt(sketched[-1]) if is_inexact else 0.0


def _has_any(part: Part) -> bool:
    return part.tensor.numel() > 0
