"""`build_step` and `apply`: the winner of a sweep, in the user's own training loop."""

from collections.abc import Callable
from pathlib import Path

from orchestrator.choosing import script_winner, spec_of_winner
from orchestrator.core.errors import ConfigError
from orchestrator.core.results import Ranked
from orchestrator.core.trial import Trial
from orchestrator.core.workload import Workload
from orchestrator.runtime.own_loop.apply import apply_in_script
from orchestrator.runtime.own_loop.winner_step import WinnerStep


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
    spec = spec_of_winner(winner)
    if spec.kind == "script":
        raise ConfigError("the winner is of workload=script; use `orchestrator apply`")
    if spec.kind != "model":
        raise ConfigError(f"the winner is of workload={spec.kind}, which has no step to build")
    if reason := spec.illegal():
        raise ConfigError(reason)
    return WinnerStep(workload, spec)


def apply(winner: str | Path | Trial | Ranked) -> None:
    """Gives the rest of this script the settings of a row, as `orchestrator apply` does.

    Call it before the script makes its optimizer. `winner` is as for `build_step`.
    """
    spec, threads = script_winner(winner)
    apply_in_script(spec, threads)
