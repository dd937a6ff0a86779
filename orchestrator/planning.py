"""Joins the layers for `plan`, which starts no Ray."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from orchestrator.cluster.local import local_planner
from orchestrator.config.export import standalone_yaml
from orchestrator.config.grid import Grid
from orchestrator.config.hardware import read_hardware
from orchestrator.config.python_values import written
from orchestrator.config.schema import PlanSettings
from orchestrator.core import gpus, hardware
from orchestrator.core.errors import ConfigError
from orchestrator.core.settings import settings_of
from orchestrator.core.space import Settings
from orchestrator.core.spec import Point
from orchestrator.core.study import Study
from orchestrator.driver.plan.calibration import calibrated
from orchestrator.driver.plan.estimate import Target
from orchestrator.driver.plan.planner import Planner
from orchestrator.driver.plan.shortlist import shortlist
from orchestrator.driver.scheduler import Scheduler
from orchestrator.driver.store.object_store import ObjectStore, is_uri
from orchestrator.host.redaction import redact
from orchestrator.report.progress import showing_progress
from orchestrator.report.results import Results
from orchestrator.report.snippet import as_typed
from orchestrator.session import load

PLANNED = "planned.yaml"
_MEASURED = 3


def plan_grid(grid: Grid, *, quiet: bool, search: bool = False) -> Results:
    settings = grid.config.plan
    if search and settings.tflops:
        raise ConfigError("--search ranks by the cost model, so it cannot take plan.tflops")
    own = read_hardware(settings.hardware) if settings.hardware else None
    if own and settings.gpu:
        raise ConfigError("plan.gpu and plan.hardware both name the hardware; keep one")
    measured = _measured(settings.calibration)
    specs = [point.spec for point in grid.points]
    with showing_progress(quiet=quiet) as progress, local_planner(specs) as cluster:
        (machine,) = cluster.machines
        scheduler = Scheduler[None](cluster, lambda event: None)
        planner = Planner(scheduler.run, progress.say, _target(settings, own, machine))
        if settings.calibration:
            planner.target = calibrated(planner, measured, settings.calibration)
        if search:
            found = shortlist(planner, grid.spaces)
        trials = found.trials if search else planner.rows(grid.points)
    target = planner.target
    about: dict[str, Any] = {"hardware": target.gpu.name if target.gpu else None}
    if search:
        about |= {"considered": found.considered, "nearest": found.nearest}
    if search and found.fitting:
        about["config"] = _save(grid, found.fitting[0][1])
        about["measure"] = redact(_measuring(grid, found.fitting[:_MEASURED]))
    command = redact(["plan", *grid.command, *["--search"] * search])
    return Results(trials, None, Study(command, search={"plan": about}))


def _measured(folder: str | None) -> Results:
    try:
        return load(folder) if folder else Results([])
    except ConfigError as error:
        raise ConfigError(f"plan.calibration: {error}") from None


def _target(
    settings: PlanSettings, own: hardware.Hardware | None, machine: dict[str, Any]
) -> Target:
    """The named hardware, else this machine's GPU, else its CPU."""
    known = gpus.GPUS[settings.gpu] if settings.gpu else gpus.by_device_name(machine["gpu"] or "")
    target = Target(
        gpu=hardware.of_gpu(known) if known else None,
        cpu=hardware.of_cpu(
            machine["memory_bytes"], machine["cores"], lacks_bf16=machine["cpu_lacks_bf16"]
        ),
        has_gpus=bool(known or machine["gpu"]),
        tflops=settings.tflops,
        link_gb_per_s=settings.link_gb_per_s,
        tokens=settings.tokens,
    )
    if own and own.is_gpu:
        target = replace(target, gpu=own, has_gpus=True)
    elif own:
        target = replace(target, gpu=None, cpu=own, has_gpus=False, knows_the_cpu=True)
    return target


def _save(grid: Grid, point: Point) -> str:
    """Not as best.yaml, which is a measured winner."""
    text = standalone_yaml(asdict(point.spec), grid.config.ray, Path(PLANNED).stem)
    if is_uri(grid.output):
        ObjectStore(grid.output).file(PLANNED, text.encode())
        return f"{grid.output.rstrip('/')}/{PLANNED}"
    path = Path(grid.output).expanduser().absolute() / PLANNED
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"output={as_typed(path.parent)}: {error.strerror}") from None
    return str(path)


def _measuring(grid: Grid, top: list[tuple[Settings, Point]]) -> str:
    """The sweep of exactly these layouts."""
    whole = [settings_of(asdict(point.spec), point.choices) for _, point in top]
    keys = list(dict.fromkeys(key for settings, _ in top for key in settings))
    replaced = {*keys, "zip"}
    words = [
        word
        for word in grid.command
        if (key := word.partition("=")[0].lstrip("+")) not in replaced and key[:5] != "plan."
    ]
    zipped = []
    for key in keys:
        values = [own.get(key, every.get(key)) for (own, _), every in zip(top, whole, strict=True)]
        texts = [_typed(value) for value in values]
        varies = len(set(texts)) > 1
        # Some groups' options lack the key.
        adding = "++" if any(key not in every for every in whole) else ""
        words.append(f"{adding}{key}={','.join(texts) if varies else texts[0]}")
        zipped += [key] * varies
    return shlex.join(["orchestrator", *words, *[f"zip=[{','.join(zipped)}]"] * (len(zipped) > 1)])


def _typed(value: Any) -> str:
    return value if isinstance(value, str) and value.isidentifier() else written(value)
