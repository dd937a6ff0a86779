"""Joins the layers for a validated grid. The API and the command line both come through here."""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.cluster.node import spare
from orchestrator.core.errors import ClusterError, ConfigError
from orchestrator.core.study import Study
from orchestrator.core.task import Cluster
from orchestrator.core.units import printable
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.doctor import Checkup, examine
from orchestrator.driver.search.grid import run_sweep
from orchestrator.driver.search.largest import Largest
from orchestrator.driver.store import results_folder
from orchestrator.driver.store.object_store import ObjectStore, is_uri
from orchestrator.host.machine import require_linux
from orchestrator.host.redaction import redact
from orchestrator.jobs import inside, wire
from orchestrator.report import sinks
from orchestrator.report.formats import as_html
from orchestrator.report.progress import showing_progress
from orchestrator.report.results import Results

if TYPE_CHECKING:  # reading results needs no Hydra
    from orchestrator.config.grid import Grid

# Where the launcher keeps its results, among the jobs' own folders.
IN_A_HYDRA_SWEEP = "orchestrator-results"


def load(folder: str | Path) -> Results:
    """The trials stored in a results folder or at a URI, also while a sweep is writing there."""
    if not is_uri(folder):
        path = Path(folder).expanduser().absolute()
        if (path / IN_A_HYDRA_SWEEP / results_folder.MANIFEST).exists():
            path /= IN_A_HYDRA_SWEEP
        trials = results_folder.flag_outdated(results_folder.read(path).values())
        return Results(trials, path, results_folder.read_study(path))
    with ObjectStore(str(folder)).local_copy() as path:
        if not (path / results_folder.MANIFEST).exists():
            raise ConfigError(
                f"{folder} is not a results folder: it has no {results_folder.MANIFEST}"
            )
        copy = load(path)
        return Results(copy, str(folder), copy.study)


def run_grid(grid: Grid, *, quiet: bool) -> Results:
    output = grid.output if is_uri(grid.output) else inside.lasting(grid.output)
    strategy, study = _strategy(grid), _study(grid)
    with inside.own_working_folder(), _writing(output) as writer:
        with (
            showing_progress(quiet=quiet) as progress,
            _cluster(grid, writer.folder / results_folder.LOGS / "ray.log") as cluster,
        ):
            if lacking := [one["address"] for one in cluster.machines if not one["torch"]]:
                raise ClusterError(f"torch is not installed on the node at {lacking[0]}")
            writer.save_study(study)
            strategy(campaign := Campaign(cluster, writer, progress, study))
        results = Results(campaign.trials.values(), output, study)
        if grid.is_search:
            writer.save_study(study)
        if grid.is_search and results.best:
            from orchestrator.config.export import standalone_yaml

            best = standalone_yaml(asdict(campaign.specs[results.best.id]), grid.config.ray)
            writer.save(results_folder.BEST, best.encode())
        if not inside.was_submitted():  # else the submitter writes it, from the rows
            everything = results_folder.flag_outdated((campaign.stored | campaign.trials).values())
            write_report(writer, Results(everything, output, study))
        origin = writer.origin()
    _track(results, asdict(grid.config.track), origin)
    return results


def _track(results: Results, targets: dict[str, str | None], origin: str) -> None:
    if not inside.was_submitted():
        sinks.send(results, sinks.anchored(targets, inside.lasting("")), warn, origin)
        return
    # The submitter writes the others, and any that fail here.
    servers = {name: to for name, to in targets.items() if to and not sinks.is_local(to)}
    written = sinks.send(results, servers, lambda m: warn(f"{m}; the submitter will try"), origin)
    wire.sender().end(written)


def write_report(writer: results_folder.Writer, results: Results) -> None:
    if warning := writer.save_report(as_html(results).encode(errors="replace")):
        warn(warning)


def warn(message: str) -> None:
    print(printable(redact(message)), file=sys.stderr, flush=True)


def _strategy(grid: Grid) -> Callable[[Campaign], None]:
    config = grid.config
    if grid.is_search:
        if config.largest.key:
            raise ConfigError("largest.key is a search of its own; run it without `tune`")
        from orchestrator.driver.search.tune.search import Search

        budget = config.tune.budget, config.tune.seconds, time.monotonic()
        return lambda campaign: Search(grid.spaces[0], campaign, *budget).run()
    if config.tune.budget or config.tune.seconds:
        raise ConfigError("a sweep runs its whole grid; tune.budget is for `orchestrator tune`")
    if config.largest.key:
        largest = Largest(config.largest.key, config.largest.step, config.largest.most)
        for point in grid.points:
            largest.start(point)
        return lambda campaign: largest.find(grid.spaces, campaign)
    return lambda campaign: run_sweep(grid.points, campaign)


def _study(grid: Grid) -> Study:
    no_samples = all(point.spec.kind == "collectives" for point in grid.points)
    objectives = grid.config.tune.objective or ["bandwidth" if no_samples else "throughput"]
    return Study(redact(grid.command), objectives, grid.config.tune.limits)


def examine_cluster(grid: Grid, *, measures: bool = False) -> Checkup:
    with (
        tempfile.TemporaryDirectory() as folder,
        _cluster(grid, Path(folder, "ray.log")) as cluster,
    ):
        return examine(cluster, grid.points[0].spec, measures=measures)


@contextmanager
def _cluster(grid: Grid, log: Path) -> Iterator[Cluster]:
    require_linux()
    specs = [point.spec for point in grid.points]
    ray = grid.config.ray
    with spare.started(is_wanted=not ray.address):
        # Imported here, so that a typo is answered before Ray loads.
        from orchestrator.cluster.ray.cluster import open_cluster

        with open_cluster(ray.address, ray.num_cpus, ray.patience, specs, log) as cluster:
            yield cluster


@contextmanager
def _writing(output: str | Path) -> Iterator[results_folder.Writer]:
    if isinstance(output, str):
        objects = ObjectStore(output)
        with objects.local_copy() as folder, results_folder.writing(folder) as writer:
            objects.file(results_folder.MANIFEST, (folder / results_folder.MANIFEST).read_bytes())
            writer.mirrors.append(objects)
            if inside.was_submitted():
                writer.mirrors.append(wire.sender())
            yield writer
    elif inside.was_submitted():
        with inside.seeded_folder() as folder, results_folder.writing(folder) as writer:
            writer.mirrors.append(wire.sender())
            yield writer
    else:
        with results_folder.writing(output) as writer:
            yield writer
