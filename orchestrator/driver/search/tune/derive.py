"""A space for a model that was given none."""

from dataclasses import replace
from typing import Any

from orchestrator.core.options import CAPTURES, PRECISIONS, SHARDINGS
from orchestrator.core.space import Settings, Space
from orchestrator.core.spec import Spec

_BATCH_FACTORS = (1, 2, 4, 8)
# Below this, sharding saves little memory and only adds communication.
_WORTH_SHARDING = 10**7


def derive(space: Space, base: Spec, shapes: list[tuple[float, float]], parameters: float) -> Space:
    """What the overrides name stays as it is. The first level of each dimension is the base's."""
    if base.kind == "script":
        return _of_a_script(space, base, shapes)
    on_gpus = base.on_gpus
    devices = int(sum(gpus if on_gpus else cpus for cpus, gpus in shapes))
    worlds = [base.world_size] if "world_size" in space.given else _doublings(devices)
    factors = (1,) if keeps_the_global_batch(space) else _BATCH_FACTORS
    sizes = {
        size
        for factor in factors
        for world in worlds
        for size, rest in [divmod(base.batch_size * base.world_size * factor, world)]
        if size and not rest
    }
    levels: dict[str, list[Any]] = {"world_size": [base.world_size, *worlds]}
    if not on_gpus:
        cores = int(max(cpus for cpus, _ in shapes))
        levels["cpus_per_rank"] = [base.cpus_per_rank, *_doublings(cores)]
    if base.kind == "model":
        levels["capture"] = [
            base.capture_mode.name,
            *(m.name for m in CAPTURES.values() if m.tuned),
        ]
        usual = (p.name for p in PRECISIONS.values() if p.tuned and p.runs_on(base.device))
        levels["precision"] = [base.precision, *usual]
    if base.kind == "model" and base.mode == "train":
        levels["checkpointing"] = [base.checkpointing, False, True]
        if "fused" in base.optimizer:
            levels["optimizer.fused"] = [base.optimizer["fused"], True]
        if max(worlds) > 1 and parameters >= _WORTH_SHARDING:
            levels["parallel"] = [base.sharding.name, *SHARDINGS]
    free = {key: values for key, values in levels.items() if key not in space.given}
    free = {"batch_size": [base.batch_size, *sorted(sizes)], **free}
    dimensions = [[{key: v} for v in dict.fromkeys(values)] for key, values in free.items()]
    return replace(space, dimensions=[levels for levels in dimensions if len(levels) > 1])


def _of_a_script(space: Space, base: Spec, shapes: list[tuple[float, float]]) -> Space:
    """Its batch and its ranks stay, since they decide what it learns."""
    cores = int(max(cpus for cpus, _ in shapes)) // (1 if base.on_gpus else base.world_size)
    precisions = (p.name for p in PRECISIONS.values() if p.tuned and p.runs_on(base.device))
    levels: dict[str, list[Any]] = {
        "capture": [base.capture_mode.name, *(m.name for m in CAPTURES.values() if m.tuned)],
        "precision": [base.precision, *precisions],
    }
    if base.on_gpus:
        levels["loader.workers"] = [base.loader.workers, base.cpus_per_rank]
        levels["loader.pin_memory"] = [base.loader.pin_memory, True]
    else:
        levels["cpus_per_rank"] = [base.cpus_per_rank, *_doublings(cores)]
    free = (pair for pair in levels.items() if pair[0] not in space.given)
    dimensions = [[{key: value} for value in dict.fromkeys(values)] for key, values in free]
    return replace(space, dimensions=[levels for levels in dimensions if len(levels) > 1])


def keeps_the_global_batch(space: Space) -> bool:
    return bool({"batch_size", "global_batch"} & space.given)


def is_worth_trying(settings: Settings, base: Spec, *, same_batch: bool) -> bool:
    """Not a smaller global batch, nor a corner that only repeats another."""
    world, size = settings.get("world_size", base.world_size), settings.get("batch_size")
    samples = replace(base, world_size=world, batch_size=size or base.batch_size).samples_per_step
    more = 0 if base.global_batch else samples - base.samples_per_step
    fuses_anyway = CAPTURES[settings.get("capture", base.capture_mode.name)].captures_update
    return not (
        more < 0
        or (more and same_batch)
        or (fuses_anyway and settings.get("optimizer.fused") and not base.optimizer["fused"])
        or (world == 1 and settings.get("parallel", base.sharding.name) != base.sharding.name)
    )


def _doublings(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]
