"""Runs a batch of a Hydra app's jobs as trials of workload=script."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from hydra_plugins.orchestrator_launcher import KeepResult, LauncherConfig
from orchestrator import session
from orchestrator.config.composer import composer, hydra_arguments
from orchestrator.config.grid import Grid, build_grid
from orchestrator.config.python_values import written
from orchestrator.core.errors import ConfigError, OrchestratorError
from orchestrator.core.spec import Point
from orchestrator.core.trial import Trial
from orchestrator.driver.verify.reference import is_reference
from orchestrator.host.redaction import learn
from orchestrator.report.formats import as_table

# A real job is not cut off, unless `timeout` is among the overrides.
_NO_TIMEOUT = 365 * 86400
_OF_THE_SWEEP = ("hydra/launcher", "hydra/sweeper", "hydra.launcher", "hydra.sweep", "hydra.mode")


def launch(
    settings: LauncherConfig,
    context: HydraContext,
    config: DictConfig,
    jobs: Sequence[Sequence[str]],
    first: int,
) -> list[JobReturn]:
    setup_globals()
    grid = _grid(settings, os.path.join(config.hydra.sweep.dir, session.IN_A_HYDRA_SWEEP))
    results, points = [], []
    for number, overrides in enumerate(jobs, first):
        job = context.config_loader.load_sweep_config(config, list(overrides))
        learn([list(overrides), OmegaConf.to_container(job)])
        folder = _folder_of(job, number)
        points.append(_point(grid.points[0], settings, overrides, folder, number))
        task = [line for line in overrides if not line.startswith("hydra")]
        results.append(JobReturn(task, job, job, folder, job.hydra.job.name))
    trials = session.run_grid(replace(grid, points=points), quiet=False)
    print(as_table(trials), end="")
    print(f"Results and report.html are in {trials.output}", file=sys.stderr)
    by_job = {trial.config["workload"]["job"]["number"]: trial for trial in trials}
    for number, result in enumerate(results, first):
        _fill_in(result, by_job[number], settings)
    return results


def _grid(settings: LauncherConfig, output: str) -> Grid:
    own = ["workload=script", f"workload.command={written(_command())}", "workload.style=hydra"]
    own += [f"world_size={settings.world_size}", f"output={written(output)}"]
    if not settings.stop_when_measured:
        own += ["measure.repeats=1", f"timeout={_NO_TIMEOUT}"]
    with composer() as source:
        grid = build_grid(source, [*own, *settings.overrides])
    if len(grid.points) > 1:
        raise ConfigError(
            "hydra.launcher.overrides describe a sweep, but each job runs once; sweep these "
            "settings with `orchestrator workload=script`"
        )
    return grid


def _command() -> list[str]:
    """That starts this app again, with its flags and none of its overrides."""
    main, (flags, _) = sys.modules["__main__"], hydra_arguments().parse_known_intermixed_args()
    module = getattr(main.__spec__, "name", None)
    words = ["python", *(["-m", module.removesuffix(".__main__")] if module else sys.argv[:1])]
    for flag in ("config_path", "config_dir", "config_name"):
        if value := getattr(flags, flag):
            words.append(f"--{flag.replace('_', '-')}={value}")
    return words


def _folder_of(job: DictConfig, number: int) -> str:
    with open_dict(job):
        job.hydra.job.id = job.hydra.job.num = number
    callers = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(job)
    try:
        return os.path.abspath(os.path.join(job.hydra.sweep.dir, str(job.hydra.sweep.subdir)))
    finally:
        HydraConfig.instance().cfg = callers


def _point(
    base: Point, settings: LauncherConfig, overrides: Sequence[str], folder: str, number: int
) -> Point:
    kept = [line for line in overrides if not line.lstrip("+").startswith(_OF_THE_SWEEP)]
    args: dict[str, Any] = {
        each.get_key_element(): each.value()
        for each in OverridesParser.create().parse_overrides(kept)
        if not each.is_hydra_override()
    }
    kept += ["hydra.mode=RUN", f"hydra.run.dir={written(folder)}"]
    kept += [f"hydra.job.num={number}", f"hydra.job.id={number}"]
    kept.append(f"+hydra.callbacks.orchestrator._target_={KeepResult.__module__}.KeepResult")
    job = {"overrides": kept, "number": number, "to_end": not settings.stop_when_measured}
    spec = replace(base.spec, workload=base.spec.workload | {"args": args, "job": job})
    if job["to_end"] and not is_reference(spec):
        # The real run is the last, so that the ones that it is compared with find no checkpoint.
        spec = replace(spec, measure=replace(spec.measure, repeats=max(2, spec.measure.repeats)))
    return replace(base, spec=spec, position=number)


def _fill_in(result: JobReturn, trial: Trial, settings: LauncherConfig) -> None:
    if trial.status != "ok":
        result.status = JobStatus.FAILED
        result.return_value = OrchestratorError(f"the job ended as {trial.status}: {trial.error}")
        return
    result.status = JobStatus.COMPLETED
    name = "samples_per_s" if settings.stop_when_measured else "returned"
    result.return_value = trial.metrics.get(name)
