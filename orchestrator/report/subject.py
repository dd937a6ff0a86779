"""The model and the hardware that a report is about, in a few words."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from orchestrator.core import units
from orchestrator.core.spec import COLLECTIVES
from orchestrator.core.trial import Trial

_BUILT_IN = re.compile(r"orchestrator\.workloads\.(\w+)\.build")
_TRADE_MARKS = re.compile(r"\((R|TM|[\dxa-f/]+)\)|\b(CPU|Processor|\d+-Core)\b|@ .*?Hz|^NVIDIA ")


def subject(trial: Trial, hardware: str | None = None) -> str:
    """Such as "gpt 124m (124 M parameters) on 8 x H100"."""
    model, size = model_of(trial), trial.metrics.get("parameters")
    model += f" ({units.count(size)} parameters)" if size else ""
    hardware = hardware or hardware_of(trial)
    return f"{model} on {hardware}" if hardware else model


def model_of(trial: Trial) -> str:
    workload: dict[str, Any] = trial.config.get("workload", {})
    target = workload.get("_target_") or "the workload"
    if target == COLLECTIVES:
        return f"{workload['op']} of {units.size(workload['bytes'])}"
    if target.startswith("orchestrator.core."):
        return _program(workload["command"])
    if not (built_in := _BUILT_IN.fullmatch(target)):
        return target
    if built_in[1] == "hf":
        name = str(workload["name"])
        return PurePath(name).name or name if name.startswith(("/", ".", "~")) else name
    if built_in[1] == "pickled":
        return PurePath(workload["function"]).name.rpartition("-")[0]
    return " ".join(filter(None, [built_in[1], workload.get("size")]))


def hardware_of(trial: Trial) -> str | None:
    if not (machines := trial.environment.get("machines")):
        return None
    gpus = sum(len(machine.get("gpu_ids", ())) for machine in machines)
    kinds = (plain_name(machine.get("gpu" if gpus else "cpu") or "") for machine in machines)
    kind = " and ".join(dict.fromkeys(kinds))
    if not kind:
        return None
    if gpus:
        return f"{gpus} x {kind}" + (f" in {len(machines)} nodes" if len(machines) > 1 else "")
    if len(machines) > 1:
        return f"{len(machines)} nodes with {kind} CPUs"
    return f"one {machines[0].get('cores', 1)}-core {kind} CPU"


def plain_name(processor: str) -> str:
    return " ".join(_TRADE_MARKS.sub("", processor).split())


def _program(command: str | Sequence[str]) -> str:
    words = command.split() if isinstance(command, str) else [str(word) for word in command]
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word.endswith(".py"):
            return PurePath(word).name
        if word == "-m" and following and not following.startswith("torch."):
            return following
    return PurePath(words[0]).name
