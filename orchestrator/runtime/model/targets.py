"""Calling a config's `_target_` nodes."""

import importlib
from typing import Any

from orchestrator.core.errors import OrchestratorError, suggest
from orchestrator.core.spec import OF_HYDRA


def call_target(group: str, node: dict[str, Any], *first: Any) -> Any:
    """`_partial_` changes nothing here, since we are the ones who complete the call."""
    arguments = {key: value for key, value in node.items() if key not in OF_HYDRA}
    positional = node.get("_args_", [])
    if node.get("_recursive_"):
        arguments, positional = instantiated(arguments), instantiated(positional)
    return resolve_target(group, node)(*first, *positional, **arguments)


def instantiated(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(instantiated, value))
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {key: instantiated(item) for key, item in value.items()}
    from hydra.utils import instantiate

    return instantiate({"_convert_": "all"} | value)


def resolve_target(group: str, node: dict[str, Any]) -> Any:
    """Not `pkgutil.resolve_name`: it takes a submodule in place of a function of the same name."""
    parts = node["_target_"].split(".")
    found: Any = importlib.import_module(parts[0])
    for depth, name in enumerate(parts[1:], 1):
        if not hasattr(found, name):
            path = ".".join(parts[: depth + 1])
            try:
                importlib.import_module(path)
            except ModuleNotFoundError as error:
                if error.name != path:
                    raise
                public = [item for item in dir(found) if not item.startswith("_")]
                raise OrchestratorError(
                    f"{group}._target_: there is no {path}; {suggest(name, public)}"
                ) from None
        found = getattr(found, name)
    return found
