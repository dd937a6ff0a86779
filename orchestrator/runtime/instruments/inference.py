"""The phases of inference, such as prefill and decode, each timed in the trial's own mode."""

from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch

from orchestrator.core.reports import Phase
from orchestrator.core.task import Failure
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.device import time_calls
from orchestrator.runtime.backend.failures import Explained
from orchestrator.runtime.backend.torch_private import tensors_in
from orchestrator.runtime.backend.trees import fresh
from orchestrator.runtime.capture.step import step_for
from orchestrator.runtime.model.feed import sample_batch, to_device
from orchestrator.runtime.trainer import Trainer


@torch.no_grad()
def time_inference(trainer: Trainer, notes: list[str]) -> dict[str, Phase]:
    spec, device, prepare = trainer.spec, trainer.device, trainer.workload.phases
    if spec.mode != "infer" or prepare is None:
        return {}
    if trainer.shards:
        notes.append("the phases of inference are timed apart only under plain DDP")
        return {}
    batch = to_device(sample_batch(trainer.workload, spec.batch_size), device)
    plain = replace(trainer.recipe, master_weights=False)  # the model has been lowered already
    timed: dict[str, Phase] = {}
    for name, (function, tokens) in (
        replace(plain, loss=prepare).forward(plain.model, fresh(batch)).items()
    ):
        recipe = replace(plain, loss=function)
        expected = recipe.forward(recipe.model, fresh(batch))
        step = step_for(recipe)
        step.pause_checks()
        call = partial(step, batch)
        time_calls(call, max(spec.measure.warmup, step.steps_to_settle), device)
        if spec.verify and not _agrees(call(), expected, spec.number_format.tolerances[1]):
            raise Explained(Failure("mismatch", f"the result of {name} differs from eager's"))
        distributed.barrier(device)
        timed[name] = {
            "seconds": fmean(time_calls(call, spec.measure.steps, device)),
            "tokens": tokens,
        }
    return timed


def _agrees(got: Any, expected: Any, tolerance: float) -> bool:
    pairs = zip(tensors_in(got), tensors_in(expected), strict=True)
    return all((a.float() - b.float()).norm() <= tolerance * b.float().norm() for a, b in pairs)
