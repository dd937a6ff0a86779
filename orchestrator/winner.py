"""`build_step`: the winner of a sweep, in the user's own training loop."""

from collections.abc import Callable
from pathlib import Path

from orchestrator.core.errors import ConfigError
from orchestrator.core.results import Ranked
from orchestrator.core.spec import Spec
from orchestrator.core.trial import Trial
from orchestrator.core.workload import Workload
from orchestrator.runtime.own_loop.winner_step import WinnerStep
from orchestrator.session import load


def build_step(
    workload: Workload | Callable[[], Workload], winner: str | Path | Trial | Ranked
) -> WinnerStep:
    """Returns `step(*micro_batches)`, with every setting of a row and the code that was measured.

    `winner` is a results folder, a `best.yaml`, a `Trial` or `Results`. The workload's model is
    changed in place. A function that makes the workload is called as a sweep calls it: seeded,
    and with `current_mesh()` ready. Every rank calls this; it joins torchrun's process group, or
    makes one for this process alone, if there is none yet.
    """
    if not (isinstance(workload, Workload) or callable(workload)) or hasattr(workload, "forward"):
        raise ConfigError(
            "build_step takes a Workload, or a function that returns one, "
            f"not {type(workload).__name__}"
        )
    spec = _spec_of(winner)
    if spec.kind != "model":
        raise ConfigError(f"the winner is of workload={spec.kind}, which has no step to build")
    if reason := spec.illegal():
        raise ConfigError(reason)
    return WinnerStep(workload, spec)


def _spec_of(winner: str | Path | Trial | Ranked) -> Spec:
    if isinstance(winner, str | Path):
        path = Path(winner).expanduser()
        if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir():
            from orchestrator.config.export import read_standalone  # results need no Hydra

            return read_standalone(path)
        winner = load(winner)
    if isinstance(winner, Ranked):
        if winner.best is None:
            raise ConfigError(f"{winner.output or 'these results'} has no trial that can win")
        winner = winner.best
    if not isinstance(winner, Trial):
        raise ConfigError(
            f"the winner is a results folder, a best.yaml or a Trial, not {type(winner).__name__}"
        )
    if winner.status != "ok":
        raise ConfigError(f"trial {winner.id} ended as {winner.status}: {winner.error}")
    return Spec.from_config(winner.config)
