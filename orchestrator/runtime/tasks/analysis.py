"""What a trial's first run finds out once its timing is over."""

import time
from dataclasses import asdict
from typing import Any

from orchestrator.core.collectives import Collectives
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.device import device_at, synchronize
from orchestrator.runtime.backend.trees import fresh
from orchestrator.runtime.flops.counter import uncaptured
from orchestrator.runtime.instruments import energy
from orchestrator.runtime.instruments.memory import measure_memory
from orchestrator.runtime.instruments.modules import profile_model
from orchestrator.runtime.instruments.operators import profile_step
from orchestrator.runtime.instruments.peaks import peak_of
from orchestrator.runtime.instruments.phases import time_phases
from orchestrator.runtime.instruments.step_flops import flops_of_replica
from orchestrator.runtime.instruments.traffic import Traffic
from orchestrator.runtime.model.feed import to_device
from orchestrator.runtime.trainer import Trainer


def analyse(trainer: Trainer, timed: range, step_time: float) -> dict[str, Any]:
    notes, shapes = trainer.layout.notes + trainer.step.notes(), trainer.layout.shapes.values()
    report = {
        "parameters": sum(shape.numel() for shape in shapes),
        "collectives": _collectives(trainer),
        "tokens_per_sample": trainer.workload.tokens_per_sample,
        "memory": measure_memory(trainer),
        "joules_per_step": _energy(trainer, step_time, notes),
        "notes": notes,
    }
    if trainer.spec.profile:
        phases = time_phases(trainer)
        report["profile"] = profile_step(trainer) | {"steps": phases} | _of_the_model(trainer)
    report["flops"] = flops_of_replica(trainer, timed, notes)
    distributed.barrier(trainer.device)  # a peak is measured with the other ranks at rest
    return report | {"peak": peak_of(trainer.spec, trainer.device)}


def _collectives(trainer: Trainer) -> Collectives:
    if trainer.spec.world_size == 1:
        return {}
    with uncaptured(), Traffic() as traffic:
        trainer.advance()
    return traffic.by_kind


def _energy(trainer: Trainer, step_time: float, notes: list[str]) -> float | None:
    if (uuid := device_at(trainer.device).nvml_uuid()) is None:
        return None
    meter = energy.Meter(uuid)
    if others := meter.foreign_processes():
        notes.append(f"{others} other processes were using the GPU")
    batches = trainer.feed.take(trainer.steps_taken)

    def repeat_one_step(count: int) -> None:
        for _ in range(count):
            trainer.compute(fresh(batches))
        synchronize(trainer.device)

    steps = distributed.all_min(energy.steps_in_window(step_time), trainer.device)
    return meter.joules_per_step(repeat_one_step, steps)


def _of_the_model(trainer: Trainer) -> dict[str, Any]:
    start = time.perf_counter()
    batches = trainer.feed.take(trainer.steps_taken)
    batch_s = time.perf_counter() - start if trainer.workload.batch else 0.0
    if trainer.shards:  # its modules are spread over ranks
        return {"batch_s": batch_s, "modules": None}
    recipe, batch = trainer.recipe, to_device(batches[0], trainer.device)
    tree = profile_model(recipe.model, batch, loss=recipe.forward, backward=bool(recipe.optimizer))
    return {"batch_s": batch_s, "modules": asdict(tree)}
