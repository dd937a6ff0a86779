"""From what a user names as the winner to its settings."""

from dataclasses import replace
from pathlib import Path

from orchestrator.core.errors import ConfigError
from orchestrator.core.results import Ranked
from orchestrator.core.spec import Spec
from orchestrator.core.trial import Trial
from orchestrator.host.redaction import restored
from orchestrator.session import load


def script_winner(winner: str | Path | Trial | Ranked) -> tuple[Spec, int | None]:
    """Also the threads to set. None leaves the script its own, where no other count was tried."""
    if isinstance(winner, str | Path) and not _is_config(winner):
        winner = load(winner)
    spec = spec_of_winner(winner)
    if spec.kind != "script":
        raise ConfigError("the winner is not of workload=script; use orchestrator.build_step")
    tried = {t.config.get("cpus_per_rank") for t in winner} if isinstance(winner, Ranked) else set()
    is_chosen = len(tried) > 1 or spec.cpus_per_rank != 1 or spec.world_size > 1
    return spec, spec.cpus_per_rank if is_chosen else None


def spec_of_winner(winner: str | Path | Trial | Ranked) -> Spec:
    if isinstance(winner, str | Path):
        if _is_config(winner):
            from orchestrator.config.export import read_standalone  # results need no Hydra

            return read_standalone(Path(winner).expanduser())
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
    spec, who = Spec.from_config(winner.config), f"trial {winner.id}"
    # The caller brings the workload or the command, so only these need their secrets again.
    env, transform = (restored(node, needed_by=who) for node in (spec.env, spec.transform))
    workload = spec.workload
    if spec.kind == "script":
        workload = workload | {"args": restored(workload["args"], needed_by=who)}
    return replace(spec, env=env, transform=transform, workload=workload)


def _is_config(name: str | Path) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()
