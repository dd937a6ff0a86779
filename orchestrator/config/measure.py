"""A `measure.steps` or `measure.repeats` that the user gives is exact, even at its default."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from orchestrator.core.errors import ConfigError
from orchestrator.core.spec import Measure

# A composed config does not say where a value came from, so the schema's are written this way.
_MARKED = {key: f"${{oc.decode:'{getattr(Measure, key)}'}}" for key in ("steps", "repeats")}


def mark_defaults(schema: DictConfig) -> None:
    schema.measure.merge_with(_MARKED)


def unmark_defaults(config: DictConfig) -> set[str]:
    """Returns the keys that a file has set."""
    found = cast(dict[str, Any], OmegaConf.to_container(config.measure))
    left = {key for key, mark in _MARKED.items() if found[key] == mark}
    config.measure.merge_with({key: getattr(Measure, key) for key in left})
    return _MARKED.keys() - left


def as_given(measure: dict[str, Any]) -> dict[str, Any]:
    """For a file, where a count that was left alone would become exact."""
    holders = {"steps": "min_seconds", "repeats": "budget_seconds"}
    left_alone = [
        key
        for key, holder in holders.items()
        if measure[key] == getattr(Measure, key) and measure.get(holder) is None
    ]
    return {key: value for key, value in measure.items() if key not in left_alone}


def hold_what_is_given(
    measure: Measure, in_files: set[str], overrides: Mapping[str, Sequence[Any]]
) -> None:
    """`overrides` has the values of each key on the command line, or in an experiment's sweep."""
    given = in_files | {key for key in _MARKED if f"measure.{key}" in overrides}
    given.update(*overrides.get("measure", ()))
    if "steps" in given and measure.min_seconds is None:
        measure.min_seconds = 0.0
    if "repeats" in given and measure.precision is measure.budget_seconds is None:
        measure.budget_seconds = 0.0
    for key in ("measure.precision", "measure.budget_seconds"):
        if len(overrides.get(key, ())) > 1:
            raise ConfigError(f"'{key}' belongs to the whole sweep and cannot vary in it")
