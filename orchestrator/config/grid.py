"""From overrides to the whole validated grid."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import yaml

from orchestrator.config.axes import MOST_POINTS
from orchestrator.config.composer import Composer
from orchestrator.config.expansion import Base, Expansion, Experiment
from orchestrator.config.measure import hold_what_is_given
from orchestrator.config.schema import BUILT_IN, SHARED, Config
from orchestrator.config.targets import check_target
from orchestrator.config.validate import spec_of, validated
from orchestrator.core.errors import ConfigError
from orchestrator.core.space import Settings, Space
from orchestrator.core.spec import Point

_MOST_LEVELS_CHECKED = 40


@dataclass
class Grid:
    # For a search, only enough of them to show a mistake in any one value.
    points: list[Point]
    # One for each experiment.
    spaces: list[Space]
    # The first point's, for the keys that belong to the whole sweep.
    config: Config
    # A folder or a URI, as the user wrote it.
    output: str
    # The arguments that run it again.
    command: list[str]
    is_search: bool


def build_grid(composer: Composer, overrides: Sequence[str], *, search: bool = False) -> Grid:
    expansion = Expansion(composer, overrides, intervals=search)
    first: list[tuple[Config, str]] = []

    def point(experiment: Experiment, settings: Settings) -> Point:
        with composer.active():
            raw, base = expansion.config(experiment, settings)
            config = validated(expansion.resolve(raw))
            config.overrules = config.overrules or _overruled(base, experiment)
            overridden = {key: axis.values for key, axis in experiment.axes.items()}
            hold_what_is_given(config.measure, base.measure_in_files, overridden)
            config.ray.address = config.ray.address or os.environ.get("RAY_ADDRESS") or None
            first[:] = first or [(config, config.output or expansion.folder_of(base))]
        _check_shared(config, first[0][0])
        spec = spec_of(config)
        for group in ("workload", "data", "optimizer", "schedule", "transform"):
            check_target(group, getattr(spec, group), runs_here=not config.ray.address)
        return Point(spec, base.choices)

    spaces = [
        Space(one.dimensions, partial(point, one), frozenset(one.axes))
        for one in expansion.experiments
    ]
    if search and len(spaces) > 1:
        raise ConfigError("experiment: tune searches one experiment at a time")
    if not search:
        check_size(sum(space.size for space in spaces))
    found: dict[str, Point] = {}
    for space in spaces:
        for made in map(space.point, _each_level_once(space) if search else space):
            found.setdefault(made.spec.id, replace(made, position=len(found)))
    command = [*(["tune"] if search else []), *composer.flags, *overrides]
    return Grid(list(found.values()), spaces, *first[0], command, search)


def _overruled(base: Base, experiment: Experiment) -> list[str]:
    """What the overrides or a file name. A standalone config has no groups, and says it."""
    roots = {key.partition(".")[0] for key in experiment.axes}
    return [
        group
        for group, usual in _usual_choices().items()
        if group in roots or (group in base.choices and base.defaults[group] != usual)
    ]


@cache
def _usual_choices() -> dict[str, Any]:
    files = {"optimizer": "optimizer/adamw.yaml", "schedule": "schedule/constant.yaml"}
    return {key: yaml.safe_load((BUILT_IN / name).read_bytes()) for key, name in files.items()}


def check_size(points: int) -> None:
    if points > MOST_POINTS:
        raise ConfigError(f"the grid has {points:,} points, and the limit is {MOST_POINTS:,}")


def _each_level_once(space: Space) -> Iterator[Settings]:
    yield {}
    for levels in space.dimensions:
        yield from levels[1:] if len(levels) <= _MOST_LEVELS_CHECKED else levels[-1:]


def _check_shared(config: Config, first: Config) -> None:
    if config.ray.address and config.ray.num_cpus:
        raise ConfigError(
            f"ray.num_cpus sizes a private instance, but this run joins {config.ray.address}"
        )
    for key in SHARED:
        if getattr(config, key) != getattr(first, key):
            raise ConfigError(f"'{key}' belongs to the whole sweep and cannot vary in it")
