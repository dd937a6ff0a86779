"""From overrides to the whole validated grid."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any

import yaml

from orchestrator.config.axes import MOST_POINTS
from orchestrator.config.composer import Composer
from orchestrator.config.expansion import Base, Expansion, Experiment
from orchestrator.config.measure import hold_what_is_given
from orchestrator.config.schema import BUILT_IN, SHARED, Config
from orchestrator.config.targets import check_target
from orchestrator.config.templates import Templates
from orchestrator.config.validate import address_in_environment, settled, spec_of, typed
from orchestrator.core.errors import ConfigError
from orchestrator.core.space import Settings, Space
from orchestrator.core.spec import Point

_MOST_LEVELS_CHECKED = 40
_SHARED = attrgetter(*SHARED)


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
    checks = _Checks(expansion)

    def point(experiment: Experiment, settings: Settings) -> Point:
        with composer.active():
            raw, base = expansion.config(experiment, settings)
            return checks.point(typed(expansion.resolve(raw)), base, experiment)

    spaces = [
        Space(one.dimensions, partial(point, one), frozenset(one.axes))
        for one in expansion.experiments
    ]
    if search and len(spaces) > 1:
        raise ConfigError("experiment: tune searches one experiment at a time")
    if not search:
        check_size(sum(space.size for space in spaces))
    found: dict[str, Point] = {}
    with composer.active(), _without_collections():
        for experiment, space in zip(expansion.experiments, spaces, strict=True):
            points: Iterator[Point]
            if search:
                points = map(space.point, _each_level_once(space))
            else:
                configs = map(Templates(expansion, experiment).config, space)
                points = (checks.point(config, base, experiment) for config, base in configs)
            for made in points:
                made.position = len(found)
                found.setdefault(made.spec.id, made)
    command = [*(["tune"] if search else []), *composer.flags, *overrides]
    return Grid(list(found.values()), spaces, *checks.first[0], command, search)


class _Checks:
    """Remembers what is the same for many points."""

    def __init__(self, expansion: Expansion) -> None:
        self._expansion, self._address = expansion, address_in_environment()
        # The first point's config and output.
        self.first: list[tuple[Config, str]] = []
        self._overruled: dict[tuple[int, int], list[str]] = {}
        # Each group's nodes as they were given, and in their usual form.
        self._nodes: dict[tuple[str, str], dict[str, Any]] = {}

    def point(self, config: Config, base: Base, experiment: Experiment) -> Point:
        settled(config)
        if (pair := (id(base), id(experiment))) not in self._overruled:
            self._overruled[pair] = _overruled(base, experiment)
        config.overrules = config.overrules or self._overruled[pair]
        overridden = {key: axis.values for key, axis in experiment.axes.items()}
        hold_what_is_given(config.measure, base.measure_in_files, overridden)
        config.ray.address = config.ray.address or self._address
        self.first = self.first or [(config, config.output or self._expansion.folder_of(base))]
        _check_shared(config, self.first[0][0])
        for group in ("workload", "data", "optimizer", "schedule", "transform"):
            node = getattr(config, group)
            if (given := (group, repr(node))) not in self._nodes:
                check_target(group, node, runs_here=not config.ray.address)
                self._nodes[given] = node
            setattr(config, group, self._nodes[given])
        return Point(spec_of(config), base.choices)


@contextmanager
def _without_collections() -> Iterator[None]:
    """They would walk all the points so far again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
    if _SHARED(config) == _SHARED(first):
        return
    for key in SHARED:
        if getattr(config, key) != getattr(first, key):
            raise ConfigError(f"'{key}' belongs to the whole sweep and cannot vary in it")
