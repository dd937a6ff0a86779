"""Checks on one resolved point of a grid, made before Ray starts."""

import re
import shlex
from dataclasses import fields
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.core.errors import ConfigError, suggest
from orchestrator.core.program import Program
from orchestrator.core.rules import Rule, checked, rules_of
from orchestrator.core.spec import CaptureOptions, ParallelOptions, Spec
from orchestrator.core.study import OBJECTIVES

_RATE, _LIMIT = Rule(at_least=0), Rule(takes_size=True, above=0)


def validated(resolved: dict[str, Any]) -> Config:
    """Keys that the user added at the top level become labels."""
    known = {item.name for item in fields(Config)}
    values = {key: value for key, value in resolved.items() if key in known}
    values["labels"] |= {key: value for key, value in resolved.items() if key not in known}
    config = Config(**checked(Config, values))
    config.capture = checked(CaptureOptions, config.capture, "capture.")
    config.parallel = checked(ParallelOptions, config.parallel, "parallel.")
    for node in (config.placement.labels, config.env):
        node.update({name: _as_variable(value) for name, value in node.items()})
    _check_partition_rules(config.parallel.get("rules"))
    _RATE.check("optimizer.lr", config.optimizer.get("lr"))
    if config.max_memory is not None:
        config.max_memory = int(config.max_memory)
    _check_objectives(config)
    if config.kind == "command":
        _check_program(config)
    return config


def spec_of(config: Config) -> Spec:
    return Spec(**{item.name: getattr(config, item.name) for item in fields(Spec)})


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


def _check_program(config: Config) -> None:
    node = config.workload
    rules = rules_of(Program)
    for key in node.keys() - {"_target_", *rules}:
        raise ConfigError(f"unknown key 'workload.{key}'; to pass it on, use workload.args.{key}")
    node["unit"] = rules["unit"].check("workload.unit", node["unit"])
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


def _as_variable(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
