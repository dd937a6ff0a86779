"""Checks a sweep on this machine, and submits it as a Ray job."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from orchestrator import session
from orchestrator.config.composer import composer
from orchestrator.config.files import read_mapping
from orchestrator.config.grid import Grid, build_grid
from orchestrator.config.python_values import Overrides, lines_for, written
from orchestrator.core.errors import ConfigError
from orchestrator.core.settings import digest, flatten
from orchestrator.core.workload import Workload
from orchestrator.driver.store import results_folder
from orchestrator.driver.store.object_store import is_uri
from orchestrator.host import shipping
from orchestrator.host.patching import updated
from orchestrator.host.redaction import learn, redact
from orchestrator.host.secrets import is_secret
from orchestrator.jobs.inside import ADDRESS_VARIABLES
from orchestrator.report import sinks
from orchestrator.report.results import Results

if TYPE_CHECKING:
    from orchestrator.remote import Job

RuntimeEnv = Mapping[str, Any] | str | Path | None
_NO_VARIABLE = re.compile(r"Environment variable '(\w+)' not found")
_IN_PLACE_OF_A_SECRET = "known-to-the-cluster"
_KINDS = {"env_vars": dict, "py_modules": list, "excludes": list, "py_executable": str}


@overload
def submit(overrides: Overrides = (), *, wait: Literal[True] = True, **options: Any) -> Results: ...
@overload
def submit(overrides: Overrides = (), *, wait: Literal[False], **options: Any) -> Job: ...
def submit(  # type: ignore[misc]
    overrides: Overrides = (),
    *,
    address: str | None = None,
    runtime_env: RuntimeEnv = None,
    tune: bool = False,
    wait: bool = True,
    workload: Callable[..., Workload] | None = None,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Results | Job:
    """Runs `sweep`, or `tune`, as a Ray job, and stores the results in the local `output`.

    `address` is the URL of Ray's dashboard, by default RAY_ADDRESS. `runtime_env` is a dict or a
    YAML file. With `wait=False` it returns a `Job` as soon as the cluster has accepted it.
    """
    folders = [config_dir] if config_dir else []
    with composer(folders, config_name) as source:
        lines = lines_for(overrides, source, workload)
    job = start(address, lines, folders, config_name, runtime_env, search=tune)
    return job.wait(quiet=quiet) if wait else job


def start(
    address: str | None,
    overrides: Sequence[str],
    config_dirs: Sequence[str | Path],
    config_name: str | None,
    runtime_env: RuntimeEnv,
    *,
    search: bool,
) -> Job:
    address, settings = _address(address), _read_runtime_env(runtime_env)
    folders = [_within_this_folder(Path(folder)) for folder in config_dirs]
    lines = [*overrides, "ray.address=auto"]
    grid = _checked(lines, folders, config_name, settings.get("env_vars", {}), search=search)
    files = shipping.files_to_ship(Path.cwd(), settings.get("excludes", []))
    # A results folder stays behind, but its winner may be what is to run.
    files += [best for folder in folders if (best := Path(folder, results_folder.BEST)).is_file()]
    for path in _left_behind(grid, folders, files):
        session.warn(
            f"warning: {path} is not shipped, being hidden, ignored or outside this folder"
        )

    from orchestrator import remote  # it loads Ray, which a typo need not wait for

    track = sinks.anchored(asdict(grid.config.track), Path.cwd())
    ticket = remote.Ticket(address, uri=grid.output if is_uri(grid.output) else None, track=track)
    # Results at a URI get a local copy too, which remembers the job.
    folder = Path("runs", digest(grid.output)) if ticket.uri else Path(grid.output)
    *command, last = grid.command
    if f"output={grid.output}" not in command and "<" not in grid.output:
        command.append(f"output={written(grid.output)}")  # ${now:} would be later there
    return remote.start(ticket, folder, [*command, last], files, settings)


def _address(given: str | None) -> str:
    found = [("--address ", given), *((f"{n}=", os.environ.get(n)) for n in ADDRESS_VARIABLES)]
    for source, address in found:
        if address:
            learn(address)
            if address.startswith(("http://", "https://")):
                return address
            raise ConfigError(f"{source}{redact(address)}: expected a URL such as http://HEAD:8265")
    raise ConfigError("name the cluster with --address http://HEAD:8265, or in RAY_ADDRESS")


def _within_this_folder(folder: Path) -> str:
    path = Path(os.path.abspath(folder))
    if not path.is_relative_to(Path.cwd()):
        raise ConfigError(f"{folder} would not be shipped; use a relative path in this folder")
    return path.relative_to(Path.cwd()).as_posix()


def _read_runtime_env(given: RuntimeEnv) -> dict[str, Any]:
    where, settings = "runtime_env", given or {}
    if isinstance(given, str | Path):
        where, settings = str(given), read_mapping(Path(given))
    if not isinstance(settings, Mapping) or "working_dir" in settings:
        raise ConfigError(f"{where}: expected a mapping with no working_dir")
    settings = {key: value for key, value in settings.items() if value is not None}
    learn(settings)
    for key, kind in _KINDS.items():
        if not isinstance(settings.get(key, kind()), kind):
            raise ConfigError(f"{where}: {key} must be a {kind.__name__}")
    for name, value in settings.get("env_vars", {}).items():
        if not isinstance(value, str):
            raise ConfigError(f"{where}: put the value of env_vars.{name} in quotes")
    return settings


def _checked(
    lines: list[str],
    folders: list[str],
    name: str | None,
    variables: dict[str, str],
    *,
    search: bool,
) -> Grid:
    """With the job's variables. A secret may be set on the cluster alone."""
    try:
        expanded = {key: os.path.expandvars(value) for key, value in variables.items()}
        with updated(os.environ, expanded), composer(folders, name) as source:
            return build_grid(source, lines, search=search)
    except ConfigError as error:
        missing = _NO_VARIABLE.search(str(error))
        if not (missing and is_secret(missing[1], _IN_PLACE_OF_A_SECRET)):
            raise
    stand_in = {missing[1]: f"<{missing[1]}>"}
    return _checked(lines, folders, name, variables | stand_in, search=search)


def _left_behind(grid: Grid, folders: list[str], files: list[Path]) -> list[str]:
    """Of the paths in this folder that the config names."""
    names = set(folders)
    for node in {id(n): n for p in grid.points for n in (p.spec.workload, p.spec.data)}.values():
        names.add(str(node.get("_target_")).rpartition(".")[0].replace(".", "/") + ".py")
        for _, value in flatten(node):
            names.update(map(str, value if isinstance(value, list) else [value]))
    shipped = {path for file in files for path in (file, *file.parents)}
    here = (name for name in names if os.path.exists(name) and not os.path.isabs(name))
    return sorted(name for name in here if Path(name) not in shipped)
