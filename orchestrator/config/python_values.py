"""Overrides from what a Python caller has at hand: a mapping, or a workload's function."""

import hashlib
import inspect
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from orchestrator.config.composer import Composer
from orchestrator.config.values import OPEN_GROUPS, all_keys
from orchestrator.core.errors import ConfigError
from orchestrator.host.shipping import FUNCTIONS

Overrides = Sequence[str] | Mapping[str, Any]
_FUNCTIONS = Path(FUNCTIONS)
_SWEEP = re.compile(r"(choice|range|interval|tag|int|float)\(.*\)")
_SWEEPS = re.compile(rf"{_SWEEP.pattern}|[\w.-]+(,[\w.-]+)+")
_TAKE_LISTS = ("parallel.rules", "tune.objective", "workload.command", "zip", "shrunk")
# They differ from one process to the next: a class's id in cloudpickle, and a kernel's own.
_BY_CHANCE = re.compile(rb"[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}|ipykernel_\d+")


def lines_for(
    overrides: Overrides, composer: Composer, workload: Callable[..., Any] | None
) -> list[str]:
    lines = lines_of(overrides, composer, has_function=workload is not None)
    if workload is None:
        return lines
    if any(re.match(r"\+*workload(\._target_)?=", line) for line in lines):
        raise ConfigError("the overrides name a workload, and so does workload=; keep one")
    return [*naming(workload), *lines]


def lines_of(overrides: Overrides, composer: Composer, *, has_function: bool) -> list[str]:
    if isinstance(overrides, DictConfig):
        overrides = cast(Any, OmegaConf.to_container(overrides, resolve=True))
    if isinstance(overrides, Mapping):
        return _of_a_mapping(dict(_leaves(overrides)), composer, has_function)
    if isinstance(overrides, str) or not all(isinstance(line, str) for line in overrides):
        raise ConfigError('overrides are a list of strings, such as ["batch_size=8,16"], or a dict')
    return list(overrides)


def naming(function: Callable[..., Any]) -> list[str]:
    """The overrides that make it the workload."""
    if not callable(function) or hasattr(function, "forward"):
        raise ConfigError(
            f"workload= takes a function that returns a Workload, not {type(function).__name__}"
        )
    module, name = getattr(function, "__module__", ""), getattr(function, "__name__", "function")
    home = sys.modules.get(module) if module != "__main__" else None
    if inspect.isfunction(function) and getattr(home, name, None) is function:
        return ["workload=custom", f"workload._target_={module}.{name}"]
    import cloudpickle

    try:
        data = cloudpickle.dumps(function)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise ConfigError(f"workload={name} cannot be sent to the ranks: {error}") from None
    digest = hashlib.sha256(_BY_CHANCE.sub(b"", data)).hexdigest()[:12]
    file = _FUNCTIONS / f"{name if name.isidentifier() else 'function'}-{digest}.pkl"
    if not file.exists():
        _FUNCTIONS.mkdir(exist_ok=True)
        file.with_suffix(".part").write_bytes(data)
        file.with_suffix(".part").replace(file)
    target = "workload._target_=orchestrator.workloads.pickled.build"
    return ["workload=custom", target, f"+workload.function={written(str(file))}"]


def _leaves(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _of_a_mapping(values: dict[str, Any], composer: Composer, has_function: bool) -> list[str]:
    if "workload._target_" in values and not has_function:
        values = {"workload": "custom"} | values
    groups = {key: value for key, value in values.items() if composer.options(key) and value != {}}
    chosen = [f"{key}={value}" for key, value in groups.items() if value in composer.options(key)]
    own = ["workload=custom"] if has_function else []
    built_in = [
        line for line in chosen if line.startswith(("workload=", "optimizer=", "schedule="))
    ]
    defaults = dict(all_keys(cast(Any, OmegaConf.to_container(composer.compose(own + built_in)))))
    lines = []
    for key, value in values.items():
        root = key.lstrip("+~").partition(".")[0]
        # An argument of the user's own function may well be a list.
        is_argument = root in OPEN_GROUPS and defaults.get(key) is None and key not in groups
        is_scalar = not (is_argument or key in _TAKE_LISTS or isinstance(defaults.get(key), list))
        is_new = key not in defaults and key != "experiment" and not key.startswith(("+", "~"))
        prefix = "+" if is_new and (root in OPEN_GROUPS or root not in defaults) else ""
        if isinstance(value, list | tuple | range) and (is_scalar or isinstance(value, range)):
            text = ",".join(map(written, value))
        elif isinstance(value, str) and (_SWEEPS if is_scalar else _SWEEP).fullmatch(value):
            text = value
        else:
            text = written(value)
        lines.append(f"{prefix}{key}={text}")
    return lines


def written(value: Any) -> str:
    """In Hydra's grammar."""
    if isinstance(value, str | Path):
        return QuotedString(str(value), Quote.single).with_quotes()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{written(item)}' for key, item in value.items())}}}"
    if not isinstance(value, int | float | None):
        raise ConfigError(f"a config holds numbers, text and lists, not a {type(value).__name__}")
    return "null" if value is None else str(value).lower()
