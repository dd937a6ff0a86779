"""Python, or a command, that trains with a search's winner."""

import shlex

from orchestrator.core.spec import Spec
from orchestrator.core.trial import Trial


def snippet(trial: Trial, winner: str) -> str | None:
    """It runs as it stands. `winner` is where the trial is stored. None for what is not a model."""
    spec = Spec.from_config(trial.config)
    if spec.kind != "model":
        return None
    target = spec.workload["_target_"]
    arguments = ", ".join(
        f"{key}={value!r}" if key.isidentifier() else f"**{ {key: value}!r}"
        for key, value in spec.workload.items()
        if key != "_target_"
    )
    lines = [f"# Set before starting: {f'{name}={value}'!r}" for name, value in spec.env.items()]
    if spec.world_size > 1:
        lines.append(f"# Start {spec.world_size} ranks with torchrun or Ray Train.")
    lines += [
        *(f"import {name}" for name in sorted({"orchestrator", target.rpartition(".")[0]})),
        "",
        f"step = orchestrator.build_step(lambda: {target}({arguments}), {winner!r})",
        "for micro_batches in step.batches(10):  # or your own, "
        f"{spec.accumulation} of batch_size={spec.batch_size} for each step",
        "    result = step(*micro_batches)",
    ]
    return "\n".join(lines) + "\n"


def apply_command(trial: Trial, winner: str) -> str | None:
    """None for what is not a script."""
    spec = Spec.from_config(trial.config)
    if spec.kind != "script":
        return None
    return shlex.join(["orchestrator", "apply", winner, "--", *spec.workload["command"]])
