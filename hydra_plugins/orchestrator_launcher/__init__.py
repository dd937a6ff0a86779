"""hydra/launcher=orchestrator. Every Hydra app imports this file, so it loads nothing else."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class LauncherConfig:
    _target_: str = f"{__name__}.OrchestratorLauncher"
    world_size: int = 1
    # If true, a job is a harmless trial: it writes nothing, and returns its samples a second.
    stop_when_measured: bool = False
    # Any of orchestrator's own, such as capture=graph or ray.address=HOST:PORT.
    overrides: list[str] = field(default_factory=list)


ConfigStore.instance().store("orchestrator", LauncherConfig, "hydra/launcher", provider=__name__)


class OrchestratorLauncher(Launcher):
    def __init__(self, **settings: Any) -> None:
        self._settings = LauncherConfig(**settings)

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._config = hydra_context, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from hydra_plugins.orchestrator_launcher._jobs import launch

        return launch(self._settings, self._context, self._config, job_overrides, initial_job_idx)


class KeepResult(Callback):
    """In a rank: leaves the job's result where its run finds it, and `hydra.main` would drop it."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        from orchestrator.core.script import RETURNED

        if job_return.status is JobStatus.COMPLETED:
            text = json.dumps(job_return.return_value, default=_as_plain, skipkeys=True)
            Path(os.environ[RETURNED]).write_text(text)


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
