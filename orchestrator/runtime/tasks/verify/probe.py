"""The steps that verification compares, on either side. driver/verify/ judges them."""

from contextlib import nullcontext
from typing import Any

import torch

from orchestrator.core.reports import CheckedStep, VerifyReport
from orchestrator.core.task import Task
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.model.batches import digest_of
from orchestrator.runtime.model.feed import Generated
from orchestrator.runtime.tasks.verify.handover import packed, unpacked
from orchestrator.runtime.tasks.verify.sides import Side
from orchestrator.runtime.tasks.verify.sketch import Part, sketch
from orchestrator.runtime.tasks.verify.trace import Entry, tracing
from orchestrator.runtime.tasks.verify.training import Training
from orchestrator.runtime.trainer import Trainer

_STEPS = 5


def probe(task: Task, device: torch.device) -> VerifyReport:
    side, check = Side(task, device), task.check
    trainer = side.trainer
    training = None if trainer.optimizer is None else Training(side)
    drawn: list[bool] = []
    if side.replicas:
        side.replicas.after_micro_batch = lambda: drawn.extend(trainer.has_drawn())
    given, sent = [text.split() for text in check.batches], list[str]()
    steps, trace = list[CheckedStep](), list[Entry]()
    for index in range(_STEPS if check.traced_step is None else check.traced_step + 1):
        batches = trainer.feed.take(index)
        # Of its own, even if it is given others.
        digests = dict(
            zip(map(str, trainer.own_micro_batches), map(digest_of, batches), strict=True)
        )
        if given:
            batches = [batch for replica in given for batch in unpacked(replica[index])]
        if check.sends_batches:
            sent.append(packed(batches))
        with tracing(trainer, trace) if index == check.traced_step else nullcontext():
            step = training.step(batches) if training else _infer(trainer, batches)
        steps.append(step | {"batches": digests})
        if not training:
            drawn += trainer.has_drawn()
        trainer.finish_step()
    return VerifyReport(
        steps=steps,
        replica=trainer.dims.position["data"],
        stage=trainer.dims.position["pipeline"],
        roundings=training.roundings() if training else {},
        prescribed=not training or training.prescribes,
        random=any(drawn) or side.has_redrawn(),
        redrawn=side.has_redrawn(),
        moving=sorted(training.moving) if training else [],
        partial=sorted(trainer.layout.partial_names),
        has_plain_data=not check.sends_batches or _has_plain_data(trainer, steps[0]),
        batches=" ".join(sent),
        first_weights=side.first_weights.digest,
        weights=side.first_weights.packed,
        trace=trace,
    )


def _infer(trainer: Trainer, batches: list[Any]) -> CheckedStep:
    result = trainer.compute(batches)
    if trainer.layout.returns_loss:
        return {"loss": float(result)}
    outputs = result if len(batches) > 1 else [result]
    return {
        "output": {
            f"micro-batch {index}, tensor {position}": sketch(Part.whole(tensor.to_dense()))[:-1]
            for index, output in zip(trainer.own_micro_batches, outputs, strict=True)
            for position, tensor in enumerate(Tree(output).tensors)
        }
    }


def _has_plain_data(trainer: Trainer, first: CheckedStep) -> bool:
    """Whether a batch depends only on its place: not on the rank, nor on what came before."""
    again = list(map(digest_of, trainer.new_feed().take(0)))
    if loader := trainer.data.loader:  # a worker's state is out of sight
        is_shared = not (trainer.data.divides_itself or loader.has_workers)
    else:
        alike = Generated(trainer.workload, trainer.spec, range(1)).take(0)
        is_shared = len(set(distributed.gathered(digest_of(alike)))) == 1
    return is_shared and again == list(first["batches"].values())
