"""Python, or a command, that trains with the winner."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator.core.spec import OF_HYDRA, SCRIPT
from orchestrator.core.trial import Trial
from orchestrator.core.units import several
from orchestrator.report.document import Command

_WIDTH = 68  # what half of the page holds
_ACTIVE_IN_DOUBLE_QUOTES = re.compile(r'["$`\\!]')


def commands(best: Trial, stored_in: Path | str | None) -> list[Command]:
    """Each runs as it stands, from the current folder. None for what has no step of ours."""
    workload = best.config.get("workload", {})
    if stored_in is None or not best.capture_used or "_target_" not in workload:
        return []
    winner = as_typed(stored_in)
    if workload["_target_"] == SCRIPT:
        words = ["orchestrator", "apply", winner, "--", *workload["command"]]
        return [Command("To train with it", shell_line(words))]
    return [Command("To use it in your own loop", _snippet(best.config, winner), "python")]


def shell_line(words: Iterable[str]) -> str:
    """As `shlex.join`, whose way of escaping a single quote is hard to read."""
    return " ".join(
        f'"{word}"'
        if "'" in word and not _ACTIVE_IN_DOUBLE_QUOTES.search(word)
        else shlex.quote(word)
        for word in words
    )


def as_typed(location: Path | str) -> str:
    """Relative, if it lies in the current folder."""
    if isinstance(location, Path) and location.is_relative_to(Path.cwd()):
        text = str(location.relative_to(Path.cwd()))
        return f"./{text}" if text.startswith(("-", "~")) else text
    return str(location)


def _snippet(config: dict[str, Any], winner: str) -> str:
    workload = config["workload"]
    function = workload["_target_"]
    module = function.rpartition(".")[0]
    arguments = [
        *map(repr, workload.get("_args_", ())),
        *(_keyword(key, value) for key, value in workload.items() if key not in OF_HYDRA),
    ]
    if workload.get("_recursive_"):
        module, function = "hydra.utils", "hydra.utils.instantiate"
        arguments = [repr(workload | {"_partial_": False}), "_convert_='all'"]
    lines = [
        f"# Set before starting: {f'{name}={value}'!r}" for name, value in config["env"].items()
    ]
    if config["world_size"] > 1:
        lines.append(f"# Start {config['world_size']} ranks with torchrun or Ray Train.")
    count, size = config["accumulation"], several(config["batch_size"], "sample")
    batches = "one batch" if count == 1 else f"{count} micro-batches"
    lines += [
        *(f"import {name}" for name in sorted({"orchestrator", module})),
        "",
        *_call(f"build = lambda: {function}", arguments),
        f"step = orchestrator.build_step(build, {winner!r})",
        f"# Or use your own data: a step takes {batches} of {size}.",
        "for micro_batches in step.batches(10):",
        "    result = step(*micro_batches)",
    ]
    return "\n".join(lines)


def _keyword(key: str, value: Any) -> str:
    return f"{key}={value!r}" if key.isidentifier() else f"**{ {key: value}!r}"


def _call(start: str, arguments: list[str]) -> list[str]:
    if len(line := f"{start}({', '.join(arguments)})") <= _WIDTH:
        return [line]
    lines = ["   "]
    for argument in arguments:
        if lines[-1].strip() and len(lines[-1]) + len(argument) > _WIDTH:
            lines.append("   ")
        lines[-1] += f" {argument},"
    return [f"{start}(", *lines, ")"]
