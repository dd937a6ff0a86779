"""The Python API: from a list of overrides to results."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.config.composer import composer
from orchestrator.config.grid import Grid, build_grid
from orchestrator.core.errors import ConfigError
from orchestrator.core.trial import Trial
from orchestrator.report.results import Results
from orchestrator.session import plan_grid, run_grid


def sweep(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Results:
    """Runs every point of the grid that `overrides` describe, and ranks them.

    A trial that fails is a row of the results. A wrong config raises `ConfigError` before
    anything starts. Progress goes to standard error unless `quiet`.
    """
    return run_grid(_grid(overrides, config_dir, config_name), quiet=quiet)


def run(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Trial:
    """`sweep` for exactly one configuration, whose trial it returns."""
    grid = _grid(overrides, config_dir, config_name)
    if len(grid.points) != 1:
        raise ConfigError(f"run() takes one configuration, not {len(grid.points)}; use sweep()")
    return run_grid(grid, quiet=quiet)[0]


def tune(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Results:
    """Searches the space that `overrides` describe, or one derived from the model if none varies.

    Returns the configurations that it ran, ranked, and writes the winner as `best.yaml`.
    """
    return run_grid(_grid(overrides, config_dir, config_name, search=True), quiet=quiet)


def plan(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str | None = None,
    quiet: bool = False,
) -> Results:
    """Estimates each trial's FLOPs, parameters and memory. Starts no Ray and stores nothing."""
    return plan_grid(_grid(overrides, config_dir, config_name), quiet=quiet)


def _grid(
    overrides: Sequence[str], folder: str | Path | None, name: str | None, *, search: bool = False
) -> Grid:
    if isinstance(overrides, str) or not all(isinstance(line, str) for line in overrides):
        raise ConfigError('overrides are a list of strings, such as ["batch_size=8,16"]')
    with composer([folder] if folder else [], name) as source:
        return build_grid(source, overrides, search=search)
