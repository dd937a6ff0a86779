"""Applying `key=value` overrides to a composed config.

Composing takes Hydra tens of milliseconds, so a grid is composed once per choice of groups and
its values are set here.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from orchestrator.core.errors import ConfigError, closest
from orchestrator.core.rules import KINDS, Rule

# Groups whose keys are the arguments of a callable, so that users may add to them.
OPEN_GROUPS = ("workload", "data", "optimizer", "schedule", "transform", "env", "labels")


@dataclass(frozen=True)
class Assignment:
    key: str
    value: Any
    prefix: str = ""  # "+" adds a key, "~" deletes one


def apply(config: DictConfig, assignment: Assignment) -> None:
    key, value = assignment.key, assignment.value
    try:
        if assignment.prefix == "~":
            parent, _, name = key.rpartition(".")
            if parent.partition(".")[0] not in OPEN_GROUPS:
                raise ConfigError(f"'{key}' cannot be deleted; set it to another value")
            with open_dict(node := OmegaConf.select(config, parent)):
                del node[name]
            return
        with open_dict(config):
            OmegaConf.update(config, key, value, merge=True, force_add=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{key}={value}: {str(error).splitlines()[0]}") from None


def of_the_same_kind(assignment: Assignment, default: Any) -> Assignment:
    """A group's YAML is its schema: a number or a flag there stays one."""
    has_own_rule = assignment.key == "checkpointing"  # a flag, a word or a share
    if type(default) not in KINDS or has_own_rule or "${" in str(assignment.value):
        return assignment
    return replace(assignment, value=Rule(type(default)).check(assignment.key, assignment.value))


def all_keys(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its value, inner nodes included."""
    for name, value in config.items():
        yield f"{prefix}{name}", value
        if isinstance(value, list):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from all_keys(value, f"{prefix}{name}.")


def check_new_key(
    assignment: Assignment, known: list[str], option_with: Callable[[str], str | None]
) -> None:
    """Refuses a key that the config lacks, unless adding it is meant and can have an effect."""
    key = assignment.key
    root = key.partition(".")[0]
    if key.startswith(
        ("placement.labels.", "tune.limits.", "workload.args.", "transform._target_")
    ):
        return
    if assignment.prefix == "+":
        if root in OPEN_GROUPS or (root not in known and not closest(key, known, cutoff=0.8)):
            return
    elif root in ("env", "labels"):
        return
    if root not in OPEN_GROUPS and (option := option_with(key)):
        raise ConfigError(f"'{key}' is a key of {root}={option}, which this run does not use")
    same_ending = [name for name in known if name.endswith(f".{key}")]
    match = same_ending[0] if same_ending else _closest_key(key, known)
    hints = [f"did you mean '{match}'?"] if match else []
    if root in OPEN_GROUPS and assignment.prefix != "~":
        hints.append(f"to pass a new argument, write +{key}=...")
    raise ConfigError(f"unknown key '{key}'; {' Or, '.join(hints) or 'see --help for the keys'}")


def _closest_key(key: str, known: list[str]) -> str | None:
    parent, _, name = key.rpartition(".")
    if parent not in known:
        return closest(key, known)
    # Compare last parts only: a long common prefix makes everything look close.
    match = closest(name, [k.removeprefix(f"{parent}.") for k in known if k.startswith(parent)])
    return match and f"{parent}.{match}"
