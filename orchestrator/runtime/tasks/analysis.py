"""What a trial's first run finds out once its timing is over."""

import time
from dataclasses import asdict
from pkgutil import resolve_name
from typing import Any

from torch.overrides import TorchFunctionMode

from orchestrator.core.metrics import METRICS
from orchestrator.core.reports import Analysis, Profile
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.instruments.census import Census, take_census
from orchestrator.runtime.instruments.loss_notes import uneven_means, untrained_parameters
from orchestrator.runtime.instruments.memory import measure_memory
from orchestrator.runtime.instruments.modules import profile_model
from orchestrator.runtime.instruments.operators import PROFILED_STEPS, profiling
from orchestrator.runtime.instruments.peaks import peak_of
from orchestrator.runtime.instruments.phases import time_phases
from orchestrator.runtime.instruments.step_flops import flops_of_replica
from orchestrator.runtime.instruments.timing import Timing
from orchestrator.runtime.model.feed import to_device
from orchestrator.runtime.trainer import Trainer


def read_instruments(trainer: Trainer, timing: Timing) -> dict[str, Any]:
    return {
        metric.name: resolve_name(metric.instrument)(trainer, timing)
        for metric in METRICS.values()
        if metric.instrument
    }


def analyse(trainer: Trainer, timing: Timing) -> Analysis:
    memory = measure_memory(trainer)
    profile = _profile(trainer) if trainer.spec.profile else None
    census = take_census(trainer, timing.steps)
    timing.notes += census.notes + untrained_parameters(trainer)
    timing.notes += uneven_means(trainer, timing.steps, shapes_vary=len(census.examples) > 1)
    flops = flops_of_replica(trainer, census, timing.notes)
    return _analysis(trainer, census, flops, memory, profile)


def analyse_lightly(trainer: Trainer, timing: Timing, failure: str) -> Analysis:
    """With no eager pass, which beside a graph's pool needs the activations twice."""
    memory = measure_memory(trainer)
    census = take_census(trainer, timing.steps)
    lacks = "profile, traffic" if trainer.spec.profile else "traffic"
    timing.notes += census.notes
    timing.notes.append(f"it has no {lacks} or energy, since analysing its step failed ({failure})")
    try:
        flops = flops_of_replica(trainer, census, timing.notes, only_fake=True)
    except Exception as error:
        timing.notes.append(f"FLOPs were not counted: {type(error).__name__} on fake tensors")
        flops = None
    return _analysis(trainer, census, flops, memory, None)


def _analysis(
    trainer: Trainer,
    census: Census,
    flops: dict[str, int] | None,
    memory: dict[str, Any],
    profile: Profile | None,
) -> Analysis:
    distributed.barrier(trainer.device)  # a peak is measured with the other ranks at rest
    return Analysis(
        samples=census.samples,
        tokens=census.tokens,
        flops=flops,
        memory=memory,
        peak=peak_of(trainer.spec, trainer.device),
        profile=profile,
    )


def _profile(trainer: Trainer) -> Profile:
    steps = time_phases(trainer)
    operators, launches, trace = trainer.drive(profiling(trainer.device), PROFILED_STEPS)
    with _InTorch() as drawing:
        start = time.perf_counter()
        batches = trainer.feed.take(trainer.steps_taken)
        batch_s = time.perf_counter() - start - drawing.seconds
    return Profile(
        operators=operators,
        launches_per_step=launches,
        trace=trace,
        steps=steps,
        batch_s=batch_s if trainer.workload.batch else 0.0,
        modules=None if trainer.shards else _modules(trainer, batches[0]),
    )


class _InTorch(TorchFunctionMode):
    """The time in torch's functions. Drawing a synthetic batch is no part of real training."""

    seconds = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        self.seconds += time.perf_counter() - start
        return result


def _modules(trainer: Trainer, batch: Any) -> dict[str, Any]:
    recipe, batch = trainer.recipe, to_device(batch, trainer.device)
    tree = profile_model(recipe.model, batch, loss=recipe.forward, backward=bool(recipe.optimizer))
    return asdict(tree)
