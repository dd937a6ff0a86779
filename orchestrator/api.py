"""The Python API: from a list of overrides to results."""

from collections.abc import Callable
from pathlib import Path

from orchestrator.config.composer import composer
from orchestrator.config.grid import Grid, build_grid
from orchestrator.config.python_values import Overrides, lines_for
from orchestrator.core.errors import ConfigError
from orchestrator.core.trial import Trial
from orchestrator.core.workload import Workload
from orchestrator.report.results import Results
from orchestrator.session import run_grid


def sweep(
    overrides: Overrides = (),
    *,
    workload: Callable[..., Workload] | None = None,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Results:
    """Runs every point of the grid that `overrides` describe, and ranks them.

    They are Hydra's strings, or a dict or `DictConfig`. `workload` is a function that returns a
    `Workload`; it may be a notebook's. A trial that fails is a row of the results. A wrong config
    raises `ConfigError` before anything starts. Progress goes to standard error unless `quiet`.
    """
    return run_grid(_grid(overrides, workload, config_dir, config_name), quiet=quiet)


def run(
    overrides: Overrides = (),
    *,
    workload: Callable[..., Workload] | None = None,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Trial:
    """`sweep` for exactly one configuration, whose trial it returns."""
    grid = _grid(overrides, workload, config_dir, config_name)
    if len(grid.points) != 1:
        raise ConfigError(f"run() takes one configuration, not {len(grid.points)}; use sweep()")
    return run_grid(grid, quiet=quiet)[0]


def tune(
    overrides: Overrides = (),
    *,
    workload: Callable[..., Workload] | None = None,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Results:
    """Searches the space that `overrides` describe, or one derived from the model if none varies.

    Returns the configurations that it ran, ranked, and writes the winner as `best.yaml`.
    """
    return run_grid(_grid(overrides, workload, config_dir, config_name, search=True), quiet=quiet)


def plan(
    overrides: Overrides = (),
    *,
    workload: Callable[..., Workload] | None = None,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
    search: bool = False,
) -> Results:
    """Predicts each trial's memory, speed and cost. It starts no Ray and needs no GPU.

    With `search`, it also chooses the keys of the layout that `overrides` leave open, returns the
    fastest layouts that fit, and writes the first as `planned.yaml`.
    """
    from orchestrator.planning import plan_grid

    grid = _grid(overrides, workload, config_dir, config_name)
    return plan_grid(grid, quiet=quiet, search=search)


def _grid(
    overrides: Overrides,
    workload: Callable[..., Workload] | None,
    folder: str | Path | None,
    name: str | None,
    *,
    search: bool = False,
) -> Grid:
    with composer([folder] if folder else [], name) as source:
        return build_grid(source, lines_for(overrides, source, workload), search=search)
