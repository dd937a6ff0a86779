"""A space for a model that was given none."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.core.options import BF16, CAPTURES, PRECISIONS, REPLICA_AXES, SHARDINGS
from orchestrator.core.space import Settings, Space
from orchestrator.core.spec import Spec
from orchestrator.driver.plan.search import Candidate, LayoutSearch, confirmed
from orchestrator.driver.search.tune.screen import Screen

_BATCH_FACTORS = (1, 2, 4, 8)
# Below this, sharding saves little memory and only adds communication.
_WORTH_SHARDING = 10**7
_DEGREES, _MOST_SPLITS = ("tensor", "pipeline", "expert"), 3


def best_splits(
    space: Space, base: Spec, shapes: list[tuple[float, float]], parameters: float, screen: Screen
) -> list[Settings]:
    """The splits of a replica that a plan ranks first on the most ranks, each with its batch."""
    world = _worlds(space, base, shapes)[-1]
    if world == 1 or parameters < _WORTH_SHARDING or base.mode != "train":
        return []
    hardware = screen.hardware(base)
    is_free = "precision" not in space.given and base.on_gpus and hardware.flops(BF16.name)
    largest = replace(
        base,
        world_size=world,
        global_batch=base.samples_per_step,
        precision=BF16.name if is_free else base.precision,
    )
    # As in the rest of the space, a named batch_size holds only the global batch.
    fixed = {
        *space.given - {"batch_size"},
        "precision",
        "capture",
        "master_weights",
        "parallel.context",
    }
    fixed |= {"parallel.sequence", "parallel.vocab"}
    found = LayoutSearch(screen.planner, largest, fixed, hardware).run().candidates
    splits = [each for each in found if each.spec.ranks_per_replica > 1]
    best = confirmed(partial(_best_of_each_kind, splits))
    return [_split_of(each.spec, base) | {"batch_size": each.spec.batch_size} for each in best]


def _best_of_each_kind(splits: list[Candidate]) -> list[Candidate]:
    best: dict[tuple[int, ...], Candidate] = {}
    for each in sorted(splits, key=lambda c: (c.memory_share > 1, c.rank, c.memory_share)):
        best.setdefault(tuple(each.spec.degree(axis) for axis in REPLICA_AXES), each)
    return list(best.values())[:_MOST_SPLITS]


def derive(
    space: Space,
    base: Spec,
    shapes: list[tuple[float, float]],
    parameters: float,
    splits: Sequence[Settings] = (),
) -> Space:
    """What the overrides name stays as it is. The first level of each dimension is the base's."""
    if base.kind == "script":
        return _of_a_script(space, base, shapes)
    on_gpus, worlds = base.on_gpus, _worlds(space, base, shapes)
    factors = (1,) if keeps_the_global_batch(space) else _BATCH_FACTORS
    sizes = {
        size
        for factor in factors
        for world in worlds
        for size, rest in [divmod(base.batch_size * base.world_size * factor, world)]
        if size and not rest
    } | {split["batch_size"] for split in splits}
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
    own = _split_of(base, base)
    varied = [key for key in own if any(split[key] != own[key] for split in splits)]
    distinct = dict.fromkeys(tuple(split[key] for key in varied) for split in (own, *splits))
    dimensions.append([dict(zip(varied, values, strict=True)) for values in distinct])
    return replace(space, dimensions=[levels for levels in dimensions if len(levels) > 1])


def _worlds(space: Space, base: Spec, shapes: list[tuple[float, float]]) -> list[int]:
    devices = int(sum(gpus if base.on_gpus else cpus for cpus, gpus in shapes))
    return [base.world_size] if "world_size" in space.given else _doublings(devices) or [1]


def _split_of(spec: Spec, base: Spec) -> Settings:
    """With a global batch, the accumulation follows from the rest."""
    degrees = {f"parallel.{key}": getattr(spec.parallel_options, key) for key in _DEGREES}
    return degrees | ({} if base.global_batch else {"accumulation": spec.accumulation})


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
    world = settings.get("world_size", base.world_size)
    degrees = {
        key: settings[f"parallel.{key}"] for key in _DEGREES if f"parallel.{key}" in settings
    }
    counts = {key: settings[key] for key in ("batch_size", "accumulation") if key in settings}
    spec = replace(base, world_size=world, parallel=base.parallel | degrees, **counts)
    if degrees and world % spec.ranks_per_replica:
        return False
    samples, is_alone = spec.samples_per_step, spec.data_parallel_size == 1
    more = 0 if base.global_batch else samples - base.samples_per_step
    fuses_anyway = CAPTURES[settings.get("capture", base.capture_mode.name)].captures_update
    return not (
        more < 0
        or (more and same_batch)
        or (fuses_anyway and settings.get("optimizer.fused") and not base.optimizer["fused"])
        or (is_alone and settings.get("parallel", base.sharding.name) != base.sharding.name)
    )


def _doublings(most: int) -> list[int]:
    return [2**power for power in range(most.bit_length())]
