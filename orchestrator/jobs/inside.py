"""What differs when the driver is a Ray job, whose working folder is temporary and shared."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Set by `orchestrator submit`: the shipped folder that holds the results so far.
SEED_VARIABLE = "ORCHESTRATOR_SUBMITTED"
# Where Ray's own `ray job` looks for the cluster, in that order.
ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
_KEPT_UNDER = "orchestrator-runs"


def was_submitted() -> bool:
    return SEED_VARIABLE in os.environ


def lasting(output: str) -> Path:
    """Where a results folder goes. In a plain Ray job, a relative one is under the home folder."""
    return (Path.home() / _KEPT_UNDER if _in_a_job() else Path.cwd()) / Path(output).expanduser()


@contextmanager
def own_working_folder() -> Iterator[None]:
    """Ray unpacks a job's folder again for each node, deleting it first if they share a disk."""
    shared = os.getcwd()
    if not (_in_a_job() and "working_dir_files" in Path(shared).parts):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as own:
        # `uv run` makes its environment there.
        shutil.copytree(shared, own, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".venv"))
        os.chdir(own)
        try:
            yield
        finally:
            os.chdir(shared if os.path.isdir(shared) else Path.home())


def _in_a_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def seeded_folder() -> Iterator[Path]:
    """A submitted job's results are sent home, so its folder need not last."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as folder:
        if (seed := Path(os.environ[SEED_VARIABLE])).is_dir():
            shutil.copytree(seed, folder, dirs_exist_ok=True)
        yield Path(folder)
