"""What `build_step` returns: a sweep's own trainer, fed by the user."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core import units
from orchestrator.core.errors import ConfigError
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.flops.counter import uncaptured
from orchestrator.runtime.model.assembly import Source
from orchestrator.runtime.own_loop.checkpoint import Checkpoint
from orchestrator.runtime.own_loop.process import settle_in
from orchestrator.runtime.parallel.context import RefuseUnsplitAttention
from orchestrator.runtime.parallel.layout import is_laid_out
from orchestrator.runtime.parallel.mesh import current_dims
from orchestrator.runtime.trainer import Trainer


class WinnerStep:
    """Call it with this replica's micro-batches. It returns their mean loss.

    Attributes:
        model: This rank's part of the workload's model.
        optimizer: None for `mode=infer`.
        schedule: Of the learning rate, if the row has one. Each call steps it.
        replica: Which of the `replicas` this rank belongs to. All ranks of a replica must be
            given the same batches.
    """

    def __init__(self, source: Source, spec: Spec) -> None:
        spec, device = settle_in(spec)
        with seeds.preserved(device, host_too=True):
            as_on_rank_0 = partial(_as_on_rank_0, source, spec, device)
            self._trainer = trainer = Trainer(spec, device, as_on_rank_0)
        trainer.step.refuses_second_update = True
        self.model, self.optimizer = trainer.model, trainer.optimizer
        self.schedule = trainer.schedule
        self.replica, self.replicas = trainer.dims.position["data"], spec.replicas
        self._checkpoint = Checkpoint(trainer)
        self._checks_attention = trainer.layout.attention is not None

    def __call__(self, *micro_batches: Any) -> Any:
        trainer = self._trainer
        if len(micro_batches) != trainer.spec.accumulation:
            raise ConfigError(
                f"the winner has accumulation={trainer.spec.accumulation}, and the step was given "
                f"{units.several(len(micro_batches), 'argument')}; pass one for each micro-batch"
            )
        if trainer.step.before_micro_batch is None:
            return self._take(micro_batches)
        # The step seeds the generators from which the loop may be drawing its batches.
        with seeds.preserved(trainer.device, host_too=trainer.seeds_libraries):
            return self._take(micro_batches)

    @property
    def grad_norm(self) -> torch.Tensor:
        """Of the whole model before clipping, if the row clips."""
        return self._trainer.step.grad_norm

    def batches(self, steps: int) -> Iterator[list[Any]]:
        """The workload's own micro-batches for the next steps, as a sweep feeds them."""
        trainer, start = self._trainer, self._trainer.steps_taken
        with seeds.preserved(trainer.device, host_too=True):
            feed = trainer.new_feed(start)
        for step in range(start, start + steps):
            with seeds.preserved(trainer.device, host_too=True):
                micro_batches = feed.take(step)
            yield micro_batches

    def state_dict(self) -> dict[str, Any]:
        """For `torch.distributed.checkpoint`, by the unsharded model's names. All ranks call it."""
        return self._checkpoint.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes any of the parts of `state_dict()`. Whole tensors fit every layout."""
        self._checkpoint.load_state_dict(state_dict)

    def _take(self, micro_batches: tuple[Any, ...]) -> Any:
        if self._checks_attention:
            with uncaptured(), RefuseUnsplitAttention():
                result = self._trainer.compute(micro_batches)
            self._checks_attention = False
        else:
            result = self._trainer.compute(micro_batches)
        self._trainer.finish_step()
        return result


def _as_on_rank_0(source: Source, spec: Spec, device: torch.device) -> Workload:
    """Only DDP would make the ranks agree, and each may have built its model with another seed."""
    workload = source() if callable(source) else source
    model = getattr(workload, "model", None)
    if not isinstance(model, torch.nn.Module):
        return workload  # the builder says what is wrong with it
    if isinstance(model, torch.nn.parallel.DistributedDataParallel) or is_laid_out(model):
        raise ConfigError(
            "build_step needs a plain model, and this one has been laid out already; build the "
            "workload anew"
        )
    if spec.world_size == 1 or current_dims().asked_for:  # then it may have sharded itself
        return workload
    for tensor in [*model.parameters(), *model.buffers()]:
        if not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_sparse):
            copy = tensor.detach().to(device).contiguous()
            dist.broadcast(copy, src=0)
            tensor.detach().copy_(copy)
    return workload
