"""Checks on one resolved point of a grid, made before Ray starts."""

import os
import re
import shlex
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.core.errors import ConfigError, suggest
from orchestrator.core.program import Program
from orchestrator.core.rules import Rule, checked, checked_checkpointing, rules_of
from orchestrator.core.script import TrainingScript
from orchestrator.core.spec import CaptureOptions, ParallelOptions, Spec
from orchestrator.core.study import OBJECTIVES

_RATE, _LIMIT = Rule(at_least=0), Rule(takes_size=True, above=0)
GROUP_SCHEMAS = {"capture": CaptureOptions, "parallel": ParallelOptions}
_OF_A_SPEC = attrgetter(*rules_of(Spec))


def validated(resolved: dict[str, Any]) -> Config:
    return settled(typed(resolved))


def typed(resolved: dict[str, Any]) -> Config:
    """Checks each value alone. Keys that the user added at the top level become labels."""
    known = rules_of(Config)
    values = {key: value for key, value in resolved.items() if key in known}
    values["labels"] |= {key: value for key, value in resolved.items() if key not in known}
    for group, schema in GROUP_SCHEMAS.items():
        values[group] = checked(schema, values[group], f"{group}.")
    return Config(**checked(Config, values))


def settled(config: Config) -> Config:
    """Checks what no `Rule` can, such as keys that depend on each other. It works in place."""
    config.checkpointing = checked_checkpointing(config.checkpointing)
    config.env = _as_variables(config.env)
    if config.placement.labels:  # a grid's points may share their `placement`
        labels = _as_variables(config.placement.labels)
        config.placement = replace(config.placement, labels=labels)
    _check_partition_rules(config.parallel.get("rules"))
    _RATE.check("optimizer.lr", config.optimizer.get("lr"))
    if config.max_memory is not None:
        config.max_memory = int(config.max_memory)
    _check_objectives(config)
    _settle_threads(config)
    if config.transform.get("_target_") is None:
        config.transform = {}
    if config.kind == "command":
        _check_program(config)
    elif config.kind == "script":
        _check_script(config)
    return config


def spec_of(config: Config) -> Spec:
    return Spec(*_OF_A_SPEC(config))


def address_in_environment() -> str | None:
    """RAY_ADDRESS, if it names a cluster to join. A URL there is for submitting jobs."""
    address = os.environ.get("RAY_ADDRESS", "")
    is_to_join = address not in ("", "local") and not address.startswith(("http://", "https://"))
    return address if is_to_join else None


def _check_objectives(config: Config) -> None:
    tune = config.tune
    names = tune.objective if isinstance(tune.objective, list) else [tune.objective or "throughput"]
    if not 1 <= len(names) <= 2:
        raise ConfigError("tune.objective: expected one objective, or a list of two")
    for name in map(str, names):
        if name not in OBJECTIVES and not re.fullmatch(r"(max|min):.+", name):
            raise ConfigError(
                f"tune.objective={name} is neither built in, max:METRIC nor min:METRIC; "
                f"{suggest(name, OBJECTIVES)}"
            )
    if "cost" in names and not config.price:
        raise ConfigError("tune.objective=cost needs price=..., what one rank costs an hour")
    tune.objective = tune.objective and names
    tune.limits = {
        key: _LIMIT.check(f"tune.limits.{key}", most) for key, most in tune.limits.items()
    }


def _settle_threads(config: Config) -> None:
    """A rank's threads are its `cpus_per_rank`, which would overwrite the variable."""
    for name in config.env.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        given = config.env[name]
        if not given.isdecimal() or config.cpus_per_rank not in (None, int(given)):
            raise ConfigError(f"env.{name}={given}: set cpus_per_rank alone, which sets it")
        config.cpus_per_rank = Rule(at_least=1).check(f"env.{name}", int(given))


def _check_command(node: dict[str, Any], schema: type) -> None:
    rules = rules_of(schema)
    for key in node.keys() - {"_target_", *rules}:
        raise ConfigError(f"unknown key 'workload.{key}'; to pass it on, use workload.args.{key}")
    node |= {key: rules[key].check(f"workload.{key}", node[key]) for key in node.keys() & rules}
    try:
        words = (
            node["command"]
            if isinstance(node["command"], list)
            else shlex.split(str(node["command"] or ""))
        )
    except ValueError as error:
        raise ConfigError(f"workload.command: {error}") from None
    node["command"] = [_as_variable(word) for word in words]
    if not words or not isinstance(node["args"], dict):
        raise ConfigError("workload.command must name a program, and workload.args be a mapping")


def _check_script(config: Config) -> None:
    _check_command(config.workload, TrainingScript)
    invocation = TrainingScript.of(config).invocation(spec_of(config), {})
    file = Path(invocation.target)
    runs_here = not (config.ray.address or address_in_environment())
    if runs_here and not (invocation.is_module or file.exists()):
        others = suggest(file.name, [path.name for path in file.parent.glob("*.py")])
        raise ConfigError(f"workload.command: there is no {file}; {others}")


def _check_program(config: Config) -> None:
    node = config.workload
    _check_command(node, Program)
    try:
        if node["pattern"] is not None and not re.compile(node["pattern"]).groups:
            raise re.error("it needs a group around the number")
    except (re.error, TypeError) as error:
        raise ConfigError(f"workload.pattern={node['pattern']}: {error}") from None
    Program.of(config).arguments(spec_of(config), {})


def _check_partition_rules(rules: Any) -> None:
    for rule in rules if isinstance(rules, list) else [] if rules is None else [rules]:
        keys_fit = (
            isinstance(rules, list) and isinstance(rule, dict) and rule.keys() == {"match", "spec"}
        )
        if not (keys_fit and isinstance(rule["match"], str) and isinstance(rule["spec"], list)):
            raise ConfigError(
                f"parallel.rules: expected a list of {{match: GLOB, spec: [AXIS_OR_NULL, ...]}}, "
                f"not {rule}"
            )
        if not all(axis is None or isinstance(axis, str) for axis in rule["spec"]):
            raise ConfigError(
                f"parallel.rules: a spec holds axis names and nulls, not {rule['spec']}"
            )


def _as_variables(node: dict[str, Any]) -> dict[str, str]:
    """A null one is not set."""
    return {name: _as_variable(value) for name, value in node.items() if value is not None}


def _as_variable(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
