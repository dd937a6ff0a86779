"""Data parallelism: torch's DDP where autograd runs in Python, one all-reduce where it does not."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.device import is_accelerator
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.model.precision import dtype_of
from orchestrator.runtime.model.recipe import Recipe


class Replicated(DistributedDataParallel):
    """DDP that lets `loss` reach the model's attributes, as it can on one rank."""

    called = False

    def __init__(self, recipe: Recipe, own_gradients: bool) -> None:
        super().__init__(
            recipe.model,
            device_ids=[recipe.device] if is_accelerator(recipe.device) else None,
            process_group=recipe.group,
            find_unused_parameters=recipe.parallel.find_unused,
            gradient_as_bucket_view=not own_gradients,
            bucket_cap_mb=recipe.parallel.bucket_mb,
        )
        if wire := recipe.parallel.wire:
            self.register_comm_hook((self.process_group, dtype_of(wire)), _compressed_all_reduce)
        self.renewed = partial(Replicated, recipe, own_gradients)
        self._trained = [(p, p.requires_grad) for p in recipe.model.parameters()]

    def is_outdated(self) -> bool:
        """DDP averages only the parameters that were being trained when it was made."""
        return any(parameter.requires_grad != was for parameter, was in self._trained)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self.called = True
        try:
            return super().forward(*inputs, **kwargs)
        except RuntimeError as error:
            if "Expected to have finished reduction" not in str(error):
                raise
            raise InvalidTrial(
                "some parameters got no gradient, so DDP could not average them; "
                "set parallel.find_unused=true"
            ) from None

    def check_called(self) -> None:
        if not self.called:
            raise InvalidTrial(
                "`loss` never called model(...), only its parts, so DDP would not average "
                "the gradients"
            )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)


def _compressed_all_reduce(
    state: Any, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Torch's own bf16 hook refuses every back end but NCCL."""
    group, wire = state
    gradients = bucket.buffer()
    work = dist.all_reduce((gradients / group.size()).to(wire), group=group, async_op=True)
    return work.get_future().then(lambda done: gradients.copy_(done.value()[0]))


def start_from_the_same_weights(recipe: Recipe, *, model_too: bool) -> None:
    """DDP does this for the model itself."""
    if recipe.group is None or recipe.optimizer is None:
        return
    own = [*recipe.model.parameters(), *recipe.model.buffers()] if model_too else []
    for tensor in [*own, *recipe.masters.values()]:
        dist.broadcast(tensor.detach(), group=recipe.group, group_src=0)


def check_same_parameters(group: dist.ProcessGroup | None, reached: Sequence[int]) -> None:
    """One all-reduce of a flat buffer is right only if all ranks lay it out alike."""
    if group is None:
        return
    by_rank: list[Any] = [None] * group.size()
    dist.all_gather_object(by_rank, reached, group=group)
    if any(theirs != reached for theirs in by_rank):
        raise Hazard("different parameters get a gradient on different ranks")
