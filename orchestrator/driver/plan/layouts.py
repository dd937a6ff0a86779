"""The ways to lay a model out over some ranks, in the keys that the user left open."""

import math
from collections.abc import Iterator, Set
from dataclasses import fields, replace
from itertools import product
from typing import Any

from orchestrator.core.options import DDP, SHARDINGS
from orchestrator.core.space import Settings
from orchestrator.core.spec import ParallelOptions, Spec

_USUAL = Spec(capture={"name": "eager"}, parallel={"name": DDP.name})
_OF_EVERY_SHARDING = (
    "tensor",
    "pipeline",
    "context",
    "expert",
    "rules",
    "sequence",
    "vocab",
    "schedule",
)
_LARGEST_BATCH = 4096


def named_keys(base: Spec, given: Set[str]) -> set[str]:
    """Those that the overrides name, and those that a file has moved from their defaults."""
    usual = ParallelOptions()
    moved = {f"parallel.{k}" for k, value in base.parallel.items() if value != getattr(usual, k)}
    moved |= {"parallel"} if "parallel.name" in moved else set()
    moved |= {"capture"} if base.capture_options != _USUAL.capture_options else set()
    plain = (item.name for item in fields(Spec) if item.name not in ("parallel", "capture"))
    moved |= {key for key in plain if getattr(base, key) != getattr(_USUAL, key)}
    if base.global_batch:  # one of these two was fitted to it
        moved.discard("accumulation" if "batch_size" in given else "batch_size")
    return {*given, *moved}


def with_settings(spec: Spec, settings: Settings) -> Spec:
    """As composing the config would give it, but quick enough for thousands."""
    own: dict[str, Any] = {key: value for key, value in settings.items() if "." not in key}
    parallel = dict(spec.parallel)
    if (name := own.pop("parallel", parallel["name"])) != parallel["name"]:
        parallel = {k: v for k, v in parallel.items() if k in _OF_EVERY_SHARDING} | {"name": name}
    parallel |= {key.partition(".")[2]: value for key, value in settings.items() if "." in key}
    if "capture" in own:
        own["capture"] = {"name": own["capture"]}
    return replace(spec, parallel=parallel, **own)


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if not number % each]


def splits(base: Spec, named: Set[str], per_node: int, *, has_experts: bool) -> Iterator[Settings]:
    """Of one replica's layers, within a node. A mixture's experts go to the same ranks."""
    if {"parallel.tensor", "parallel.expert"} & named:
        yield {}
        return
    keys = ["parallel.tensor", *["parallel.expert"] * has_experts]
    for degree in divisors(math.gcd(base.world_size, per_node)):
        yield dict.fromkeys(keys, degree)


def refinements(named: Set[str]) -> list[Settings]:
    """Of a tensor-parallel split, the best first. Not every model takes each."""
    keys = [key for key in ("parallel.sequence", "parallel.vocab") if key not in named]
    return [dict(zip(keys, each, strict=True)) for each in product((True, False), repeat=len(keys))]


def shardings(spec: Spec, named: Set[str], per_node: int) -> Iterator[Settings]:
    ranks, node = spec.data_parallel_size, per_node // spec.degree("tensor")
    is_fixed = any(
        key == "parallel" or (key.startswith("parallel.") and key[9:] not in _OF_EVERY_SHARDING)
        for key in named
    )
    for sharding in [spec.sharding] if is_fixed or ranks == 1 else SHARDINGS.values():
        own: Settings = {} if is_fixed else {"parallel": sharding.name}
        if "master_weights" not in named:  # FSDP's shards are master weights already
            own["master_weights"] = spec.number_format.is_low and not sharding.shards_parameters
        yield own
        is_open = sharding.shards_parameters and "parallel.shard" not in named
        if is_open and 1 < node < ranks and not ranks % node:
            yield own | {"parallel.shard": node}


def batches(spec: Spec, named: Set[str], samples: int) -> Iterator[Settings]:
    """Micro-batches and their number, for so many samples in a step."""
    share, rest = divmod(samples, spec.replicas)
    if {"batch_size", "accumulation"} <= named:
        yield {}
    elif share and not rest:
        doublings = [size for size in divisors(share) if size.bit_count() == 1 or size == share]
        for size in divisors(share) if {"batch_size", "accumulation"} & named else doublings:
            own = {"batch_size": size, "accumulation": share // size}
            if size <= _LARGEST_BATCH and all(
                own[key] == getattr(spec, key) for key in own.keys() & named
            ):
                yield own
