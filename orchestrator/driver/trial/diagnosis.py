"""From the ranks' profiles to what limits the step, and what to try."""

import re
from statistics import median, median_low
from typing import Any

from orchestrator.core import units
from orchestrator.core.options import DEVICES, FUSED
from orchestrator.core.reports import Profile
from orchestrator.core.spec import Spec

_WAITING_SHARE = 0.35
_BUSY_UTILISATION = 0.5
_STRAGGLER_FACTOR = 1.25
_PRODUCT = re.compile(r"mm|conv|attention|fmha|flash|rnn|cutlass|nvjet", re.IGNORECASE)
_MOST_OPERATORS = 15
_WAITS = ("data", "communication")


def summarise(spec: Spec, profiles: list[Profile], metrics: dict[str, Any]) -> dict[str, Any]:
    """`profiles` are by rank. Operators and modules are those of the rank that works longest."""
    phases = [_median_phases(profile["steps"]) for profile in profiles]
    working = list(map(_working, phases))
    longest = working.index(max(working))
    slowest = profiles[longest]
    ridge = metrics["peak_flops"] / metrics["peak_bandwidth"]
    operators = [_on_roofline(operator, metrics, spec) for operator in slowest["operators"]]
    shares = _shares(spec, operators, max(working), ridge)
    bound, evidence = _bound(spec, slowest, phases[longest], shares, metrics)
    # Late in every step, so that one hiccup does not count.
    stragglers = [
        rank
        for rank, profile in enumerate(profiles)
        if min(map(_working, profile["steps"])) > _STRAGGLER_FACTOR * median_low(working)
    ]
    late = f" Rank {', '.join(map(str, stragglers))} holds up the others." if stragglers else ""
    return {
        "bound": bound,
        "diagnosis": f"{bound}-bound: {evidence}. Try {_advice(bound, spec)}.{late}",
        "phases_s": phases[longest],
        "rank_phases_s": phases,
        "stragglers": stragglers,
        "batch_s": slowest["batch_s"],
        "launches_per_step": slowest["launches_per_step"],
        "operators": operators[:_MOST_OPERATORS],
        "modules": slowest["modules"],
        "traces": [profile["trace"] for profile in profiles],
    }


def _median_phases(steps: list[dict[str, float]]) -> dict[str, float]:
    return {name: median(step.get(name, 0.0) for step in steps) for name in steps[-1]}


def _working(phases: dict[str, float]) -> float:
    return sum(seconds for name, seconds in phases.items() if name not in _WAITS)


def _on_roofline(operator: dict[str, Any], metrics: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Adds FLOPs a byte, and the share of the roof above it that the operator reached."""
    if not operator["bytes"] or not operator["seconds"]:
        return operator | {"intensity": None, "of_roof": None}
    at_best = spec.world_size * max(
        operator["flops"] / metrics["peak_flops"], operator["bytes"] / metrics["peak_bandwidth"]
    )
    return operator | {
        "intensity": operator["flops"] / operator["bytes"],
        "of_roof": at_best / operator["seconds"],
    }


def _shares(
    spec: Spec, operators: list[dict[str, Any]], working: float, ridge: float
) -> dict[str, float]:
    """Time between operators counts as launching."""
    seconds = dict.fromkeys(("launch", "memory", "compute"), 0.0)
    for operator in operators:
        if re.search("c10d|nccl", operator["name"], re.IGNORECASE):
            continue
        if operator["seconds"] / operator["calls"] < DEVICES[spec.device].launch_seconds:
            kind = "launch"
        elif operator["intensity"] is None:
            kind = "compute" if _PRODUCT.search(operator["name"]) else "memory"
        else:
            kind = "compute" if operator["intensity"] >= ridge else "memory"
        seconds[kind] += operator["seconds"]
    seconds["launch"] += max(0.0, working - sum(seconds.values()))
    return {kind: spent / sum(seconds.values()) for kind, spent in seconds.items()}


def _bound(
    spec: Spec,
    profile: Profile,
    phases: dict[str, float],
    shares: dict[str, float],
    metrics: dict[str, Any],
) -> tuple[str, str]:
    step = sum(phases.values())
    # A loader's workers fill their queue between the passes, so the timed wait is the true one.
    waiting = max(phases["data"] / step, metrics["input_wait_s"] / metrics["step_time_s"])
    if spec.on_gpus:  # the host waits while the GPU is still at work, and only the rest costs time
        waiting = min(waiting, 1 - (step - phases["data"]) / metrics["step_time_s"])
    if waiting >= _WAITING_SHARE:
        return "input", f"{waiting:.0%} of a step is spent waiting for data"
    if profile["batch_s"] > metrics["step_time_s"]:
        making = units.seconds(profile["batch_s"])
        return "input", f"`batch` takes {making}, longer than the timed step, which leaves it out"
    if (share := phases.get("communication", 0.0) / step) >= _WAITING_SHARE:
        return "communication", f"{share:.0%} of a step is exposed communication"
    if (metrics["hfu"] or 0) >= _BUSY_UTILISATION:
        return "compute", f"it reaches {metrics['hfu']:.0%} of the peak rate"
    bound = max(shares, key=shares.__getitem__)
    cause = {
        "launch": f"launching {profile['launches_per_step']:,} operators",
        "memory": "operators that are limited by memory bandwidth",
        "compute": "large products",
    }
    return bound, f"{shares[bound]:.0%} of the work goes to {cause[bound]}"


def _advice(bound: str, spec: Spec) -> str:
    larger = f"batch_size={2 * spec.batch_size}"
    unfused = spec.capture_mode is not FUSED
    in_fp32 = not spec.number_format.is_low
    if spec.kind == "script":
        larger = "a larger batch, through the script's own argument"
        if bound in ("input", "communication"):
            return (
                f"loader.workers={2 * (spec.loader.workers or 1)}" if bound == "input" else larger
            )
    if bound == "input":
        return (
            f"a DataLoader with more num_workers, and cpus_per_rank={2 * (spec.cpus_per_rank or 1)}"
        )
    if bound == "communication":
        return f"accumulation={2 * spec.accumulation} or {larger}"
    if bound == "compute":
        if spec.checkpointing:
            return "checkpointing=false"
        return "precision=bf16" if in_fp32 else f"world_size={2 * spec.world_size}"
    if unfused:
        return "capture=fused"
    return "precision=bf16" if bound == "memory" and in_fp32 else larger
