"""From overrides to each point's config. Groups are composed once, and values set on copies."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from orchestrator.config import values
from orchestrator.config.axes import SweepAxis, dimensions, read_axis
from orchestrator.config.composer import Composer
from orchestrator.config.measure import unmark_defaults
from orchestrator.config.values import Assignment
from orchestrator.core.errors import ConfigError
from orchestrator.core.options import MESH_AXES, REPLICA_AXES
from orchestrator.core.space import Settings, product
from orchestrator.host.redaction import learn

SWEEP_DIR = "runs/${now:%Y-%m-%d_%H-%M-%S_%f}"
_HYDRAS_RUN_DIR = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"


@dataclass
class Base:
    """One choice of groups, composed, before any value is overridden."""

    config: DictConfig
    hydra: DictConfig
    defaults: dict[str, Any]
    choices: dict[str, str]
    # Whether it has a `${hydra:...}`, which costs milliseconds for each point.
    asks_hydra: bool
    # Of `steps` and `repeats`, those that a file sets.
    measure_in_files: set[str]
    # The last point's config, and what was assigned to make it.
    last: tuple[DictConfig, list[Assignment]] | None = None


@dataclass
class Experiment:
    axes: dict[str, SweepAxis]
    dimensions: list[list[Settings]]


class Expansion:
    def __init__(
        self, composer: Composer, lines: Sequence[str], *, intervals: bool = False
    ) -> None:
        self._composer, self._intervals = composer, intervals
        self._bases: dict[tuple[str, ...], Base] = {}
        # One for the grid, so that ${now:} is the same everywhere.
        self._resolver_cache: Any = None
        self._folder: str | None = None
        composer.search_as(lines)
        given = self._read(lines)
        chosen = given.get("experiment")
        variants = (
            [{"experiment": replace(chosen, values=[v])} for v in chosen.values] if chosen else [{}]
        )
        self.experiments = [self._experiment(given | variant) for variant in variants]

    @property
    def bases(self) -> list[Base]:
        """One for each choice of groups in the grid."""
        return list(self._bases.values())

    def config(self, experiment: Experiment, settings: Settings) -> tuple[DictConfig, Base]:
        """With its interpolations left as written. The next call may change it."""
        overrides = self._overrides(experiment.axes, settings)
        base = self._base(overrides)
        config = self._assigned(base, [item for item in overrides if isinstance(item, Assignment)])
        if self._resolver_cache is not None:
            OmegaConf.set_cache(config, self._resolver_cache)
        if base.asks_hydra or any("${hydra" in str(item) for item in overrides):
            self._set_job(experiment, settings, config, base)
        if config.global_batch:
            _fit_the_global_batch(config, {*experiment.axes, *settings})
        return config, base

    def folder_of(self, base: Base) -> str:
        """Of the results, where `output` names none."""
        if self._folder is None:
            dirs = cast(Any, OmegaConf.to_container(base.hydra))
            is_named = dirs["run"]["dir"] != _HYDRAS_RUN_DIR and dirs["sweep"]["dir"] == SWEEP_DIR
            self._folder = str(base.hydra.run.dir if is_named else base.hydra.sweep.dir)
        return self._folder

    def resolve(self, config: DictConfig) -> dict[str, Any]:
        try:
            resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except MissingMandatoryValue as error:
            raise ConfigError(f"{error.full_key} needs a value: add {error.full_key}=...") from None
        except OmegaConfBaseException as error:
            raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
        self._resolver_cache = OmegaConf.get_cache(config)
        learn(resolved)
        return cast(dict[str, Any], resolved)

    def _set_job(
        self, experiment: Experiment, settings: Settings, config: DictConfig, base: Base
    ) -> None:
        number = 0
        for levels in experiment.dimensions:
            found = (i for i, level in enumerate(levels) if level.items() <= settings.items())
            number = number * len(levels) + next(found, 0)
        for earlier in takewhile(lambda other: other is not experiment, self.experiments):
            number += math.prod(map(len, earlier.dimensions))
        name = ",".join(f"{key}={value}" for key, value in sorted(settings.items()))
        self._composer.set_job(base.hydra, number, config.output or self.folder_of(base), name)

    def _read(self, lines: Sequence[str]) -> dict[str, SweepAxis]:
        learn(list(lines))
        axes = [read_axis(self._composer, line, intervals=self._intervals) for line in lines]
        learn([{axis.key: list(axis.values)} for axis in axes])
        return {axis.key: axis for axis in axes}

    def _experiment(self, given: dict[str, SweepAxis]) -> Experiment:
        first = self._base(self._overrides(given, {}))
        params = cast(Any, OmegaConf.to_container(first.hydra.sweeper)).get("params") or {}
        axes = self._read([f"{key}={value}" for key, value in params.items()])
        if given["shrink"].values[0] if "shrink" in given else first.defaults["shrink"]:
            if not first.defaults["shrunk"]:
                raise ConfigError("shrink=true needs an experiment with a `shrunk` list")
            axes |= self._read(first.defaults["shrunk"])
        axes |= given
        zipped = axes["zip"].values[0] if "zip" in axes else first.defaults["zip"]
        experiment = Experiment(axes, dimensions(axes, zipped))
        # A key is known if any option of a swept group has it.
        groups = [d for d in experiment.dimensions if any(axes[key].group for key in d[0])]
        for settings in product(groups):
            self._base(self._overrides(axes, settings))
        return experiment

    def _overrides(self, axes: dict[str, SweepAxis], settings: Settings) -> list[str | Assignment]:
        others = {
            key: SweepAxis(key, [value], group=key if self._composer.options(key) else None)
            for key, value in settings.items()
            if key not in axes
        }
        return [a.override(settings.get(key, a.values[0])) for key, a in (axes | others).items()]

    def _base(self, overrides: Sequence[str | Assignment]) -> Base:
        lines = tuple(item for item in overrides if isinstance(item, str))
        if lines not in self._bases:
            self._bases[lines] = _compose(self._composer, lines)
        return self._bases[lines]

    def _assigned(self, base: Base, items: list[Assignment]) -> DictConfig:
        """Copying takes most of the time, so the last copy is used again where that is safe."""
        config, before = base.last or (None, [])
        base.last = None
        if config is not None and _only_scalars_differ(before, items) and not config.global_batch:
            changed = [
                new for old, new in zip(before, items, strict=True) if repr(old) != repr(new)
            ]
        else:
            config, changed = copy.deepcopy(base.config), items
        for item in changed:
            self._assign(config, item, base)
        base.last = config, items
        return config

    def _assign(self, config: DictConfig, item: Assignment, base: Base) -> None:
        if item.key in base.defaults:
            if not item.key.startswith(("env.", "labels.", "workload.args.")):
                item = values.of_the_same_kind(item, base.defaults[item.key])
        elif not any(item.key in other.defaults for other in self._bases.values()):
            known = dict.fromkeys(key for other in self._bases.values() for key in other.defaults)
            values.check_new_key(item, list(known), self._composer.option_with)
        elif item.prefix != "+" or item.key.startswith(("capture.", "parallel.")):
            return  # it belongs to another option of a swept group
        values.apply(config, item)


def _only_scalars_differ(before: list[Assignment], now: list[Assignment]) -> bool:
    keys = [item.key for item in now]
    if keys != [item.key for item in before]:
        return False
    overlap = any(inner.startswith(f"{outer}.") for inner in keys for outer in keys)
    return not overlap and all(
        old == new or not any(isinstance(item.value, dict | list) for item in (old, new))
        for old, new in zip(before, now, strict=True)
    )


def _fit_the_global_batch(config: DictConfig, given: set[str]) -> None:
    """Before resolving, so that `${batch_size}` follows. What does not divide is left illegal."""
    free, other = "batch_size", "accumulation"
    if free in given:
        free, other = other, free
    degrees = (MESH_AXES[axis].size_in(config.parallel) for axis in REPLICA_AXES)
    replicas = max(1, config.world_size // max(1, math.prod(degrees)))
    share, rest = divmod(config.global_batch, replicas * max(1, config[other]))
    if free not in given and share > 0 and not rest:
        config[free] = share


def _compose(composer: Composer, lines: Sequence[str]) -> Base:
    composed = composer.compose(lines)
    hydra = composed.hydra
    for plugin in ("launcher", "sweeper"):
        if (choice := hydra.runtime.choices[f"hydra/{plugin}"]) != "basic":
            raise ConfigError(f"hydra/{plugin}={choice}: orchestrator launches trials itself")
    if hydra.callbacks:
        raise ConfigError("hydra.callbacks are not called: orchestrator launches trials itself")
    config = copy.deepcopy(composed)
    with open_dict(config):
        del config["hydra"]
        config.env.update(hydra.job.env_set)
    choices = {
        group: option
        for group, option in hydra.runtime.choices.items()
        if option is not None and not group.startswith("hydra/")
    }
    in_files = unmark_defaults(config)
    defaults = dict(values.all_keys(cast(Any, OmegaConf.to_container(config))))
    return Base(config, hydra, defaults, choices, "${hydra" in str(defaults), in_files)
