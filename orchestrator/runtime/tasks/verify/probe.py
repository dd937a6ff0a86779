"""The steps that verification compares. driver/trial/verify.py judges them."""

import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core.options import PRECISIONS
from orchestrator.core.reports import VerifyReport
from orchestrator.core.task import Task
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.backend.torch_private import tensors_in
from orchestrator.runtime.backend.trees import fresh
from orchestrator.runtime.tasks.verify.derandomize import DropoutOff
from orchestrator.runtime.tasks.verify.sketch import sketch
from orchestrator.runtime.trainer import Trainer

# A factor on the learning rate for each step, so that a baked rate shows under any schedule.
_RATES = (1.0, 0.5, 0.25, 1.0, 0.5)
# These steps start from the seeded weights, so that rounding cannot build up between them. The
# rest carry on, which shows a step that does not see its own updates.
_FROM_SEEDED_WEIGHTS = 4
_MOST_OVERFLOWS = 24


def probe(task: Task, device: torch.device) -> VerifyReport:
    dropout = DropoutOff() if task.derandomize else None
    if dropout and task.spec.compiles:
        inductor.draw_random_numbers_as_eager()
    trainer = Trainer(task.spec, device, always_seed=True)
    if dropout:
        dropout.inside_kernels(trainer.model)
    weights = _weights(trainer)
    if task.jitter:
        _jitter(list(weights.values()), PRECISIONS[task.jitter].rounding)
    seeded = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.items()}
    steps, random = [], False
    for index, rate in enumerate(_RATES):
        batches = trainer.feed.take(index)
        if trainer.optimizer is None:
            steps.append(_infer(trainer, batches))
        else:
            if index < _FROM_SEEDED_WEIGHTS:
                _load(trainer, seeded)
            with _scaled_rate(trainer.optimizer, rate):
                steps.append(_train(trainer, batches, seeded))
        random |= trainer.has_drawn()
        trainer.finish_step()
    return {"steps": steps, "dropout": bool(dropout and dropout.was_needed), "random": random}


def _infer(trainer: Trainer, batches: list[Any]) -> dict[str, Any]:
    result = trainer.compute(batches)
    if trainer.layout.returns_loss:
        return {"loss": float(result)}
    outputs = result if len(batches) > 1 else [result]
    return {
        "output": {
            f"micro-batch {index}, tensor {position}": sketch(tensor)
            for index, output in zip(trainer.own_micro_batches, outputs, strict=True)
            for position, tensor in enumerate(tensors_in(output))
        }
    }


def _train(trainer: Trainer, batches: list[Any], seeded: dict[str, torch.Tensor]) -> dict[str, Any]:
    weights = _weights(trainer)
    buffers = {n: b for n, b in trainer.model.named_buffers() if b.dtype != torch.bool}
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    for _ in range(_MOST_OVERFLOWS):
        loss = float(trainer.compute(fresh(batches)))
        gradients, size = _sketches(trainer, ((n, w.grad) for n, w in weights.items()))
        if math.isfinite(size) or not trainer.spec.number_format.scales_loss:
            break
        # The loss scaler skipped this step and lowered its scale; the reference did not.
        for name, buffer in buffers.items():
            buffer.copy_(before[name])
    # A stage's copy of a weight that only another stage uses is never updated, and no matter.
    updated = {n: w for n, w in weights.items() if w.grad is not None or not trainer.shards}
    changes = ((n, w.detach() - seeded[n].to(w.device)) for n, w in updated.items())
    updates, update_size = _sketches(trainer, changes)
    norm = trainer.step.grad_norm
    return {
        "loss": loss,
        # Clipping hides a gradient that is wrong by a factor.
        **({} if trainer.spec.clip_grad_norm is None else {"gradient norm": float(norm)}),
        "gradient": gradients,
        "update size": update_size,
        "update": updates,
        "buffer": {
            name: sketch(buffer.float().nan_to_num(posinf=0.0, neginf=0.0))
            for name, buffer in trainer.model.named_buffers()
            if name in buffers
        },
    }


def _weights(trainer: Trainer) -> dict[str, torch.Tensor]:
    """The most precise copy of all that this rank updates."""
    if trainer.shards:
        return {piece.name: piece.weight for piece in trainer.shards.pieces}
    masters, parameters = trainer.recipe.masters, trainer.model.named_parameters()
    return {name: masters.get(p, p) for name, p in parameters if p.requires_grad}


def _load(trainer: Trainer, values: dict[str, torch.Tensor]) -> None:
    for name, weight in _weights(trainer).items():
        weight.detach().copy_(values[name])
    trainer.recipe.publish_masters()
    if trainer.shards:
        trainer.shards.broadcast_weights()


def _sketches(
    trainer: Trainer, named: Iterable[tuple[str, torch.Tensor | None]]
) -> tuple[dict[str, list[float]], float]:
    """Of the whole tensors, with their joint norm. Sketches are linear, so shards' add up."""
    pieces = {piece.name: piece for piece in trainer.shards.pieces} if trainer.shards else {}
    own = []
    for name, tensor in named:
        if tensor is None:
            continue
        tensor = tensor.to_dense()
        square, copies = float(tensor.abs().float().square().sum()), 1
        if trainer.shards:
            piece = pieces[name]
            whole = tensor.new_zeros(piece.region.whole_shape)
            whole[piece.region.slices] = tensor
            tensor, copies = whole, trainer.shards.copies[piece.weight]
        own.append((name, [value / copies for value in sketch(tensor)], square / copies))
    by_rank: list[Any] = [own]
    if trainer.shards:
        by_rank *= dist.get_world_size()
        dist.all_gather_object(by_rank, own)
    sums: dict[str, list[float]] = {}
    for name, values, _ in chain.from_iterable(by_rank):
        sums[name] = list(map(operator.add, sums[name], values)) if name in sums else values
    return sums, math.sqrt(sum(square for _, _, square in chain.from_iterable(by_rank)))


@contextmanager
def _scaled_rate(optimizer: torch.optim.Optimizer, factor: float) -> Iterator[None]:
    rates = [(group, group["lr"]) for group in optimizer.param_groups if "lr" in group]
    for group, rate in rates:
        group["lr"] = rate * factor
    yield
    for group, rate in rates:
        group["lr"] = rate


def _jitter(weights: list[torch.Tensor], size: float) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        factor = 1 + size * (2 * torch.rand(weight.shape, generator=generator) - 1)
        weight.detach().mul_(factor.to(weight.device))
