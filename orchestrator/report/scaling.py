"""Throughput against world size, for trials that differ in nothing else."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.core import units
from orchestrator.core.metrics import METRICS
from orchestrator.core.trial import Trial
from orchestrator.report import labels
from orchestrator.report.variants import Variants

# What may change along with the world size, if the samples of a step keep pace or stay the same.
_FOLLOWING = ("world_size", "nodes", "batch_size", "accumulation", "global_batch")
_COLUMNS = {
    "samples/s": "samples_per_s",
    "tokens/s": "tokens_per_s",
    **{f"p{percent}": f"latency_p{percent}_s" for percent in (50, 90, 99)},
    "memory": "peak_memory_bytes",
}


@dataclass
class ScalingPoint:
    trial: Trial
    speedup: float
    efficiency: float


@dataclass
class Series:
    # "weak" keeps each rank's samples, and "strong" the global batch.
    kind: str
    label: str
    steps: list[ScalingPoint]


def scaling(trials: Sequence[Trial], variants: Variants | None = None) -> list[Series]:
    """`variants` are those of these trials, if they are at hand."""
    measured = [t for t in trials if t.metrics.get("samples_per_s") and "world_size" in t.config]
    if len({trial.config["world_size"] for trial in measured}) < 2:
        return []
    variants = variants or Variants.of(trials)
    rows = {trial.id: row for trial, row in zip(trials, variants.rows, strict=True)}
    keys = variants.keys
    if len(measured) < len(trials):
        keys = labels.varying([rows[trial.id] for trial in measured])
    keys = [key for key in keys if key not in _FOLLOWING]
    unsplit = [key for key in keys if not key.startswith(("parallel", "workload.chunks"))]
    groups: dict[tuple[str, str], dict[int, Trial]] = defaultdict(dict)
    alone: dict[tuple[str, float], Trial] = {}
    for trial in measured:
        row = rows[trial.id]
        world, samples = row["world_size"], trial.metrics["samples_per_step"]
        held = {
            "weak": f"{samples / world:g} samples a rank",
            "strong": f"{samples} samples a step",
        }
        label = labels.label(row, keys)
        for kind, amount in held.items():
            # Trials come best first, so each world size is shown at its best.
            name = ", ".join(filter(None, [label, amount]))
            groups[kind, name].setdefault(world, trial)
        if world == 1:
            alone.setdefault((labels.label(row, unsplit), samples), trial)
    # One rank has no layout, so it is the start of every layout's series.
    for (kind, _), by_world in groups.items():
        world, trial = next(iter(by_world.items()))
        samples = trial.metrics["samples_per_step"] / (world if kind == "weak" else 1)
        if start := alone.get((labels.label(rows[trial.id], unsplit), samples)):
            by_world.setdefault(1, start)
    return [
        Series(kind, label, _steps([by_world[world] for world in sorted(by_world)]))
        for (kind, label), by_world in sorted(groups.items(), key=lambda item: item[0][0] != "weak")
        if len(by_world) > 1
    ]


def scaling_rows(found: Sequence[Series]) -> list[list[str]]:
    """A header and its rows; nothing if the world size does not vary."""
    trials = [step.trial for series in found for step in series.steps]
    shown = {
        title: METRICS[name]
        for title, name in _COLUMNS.items()
        if any(trial.metrics.get(name) for trial in trials)
    }
    rows = [
        [
            "" if index else f"{series.kind}: {series.label}",
            str(step.trial.config["world_size"]),
            f"{step.speedup:.2f}",
            units.percent(step.efficiency),
            *(m.show(v) if (v := step.trial.metrics.get(m.name)) else "" for m in shown.values()),
        ]
        for series in found
        for index, step in enumerate(series.steps)
    ]
    header = ["scaling", "world_size", "speed-up", "efficiency", *shown]
    return [header, *rows] if rows else []


def _steps(trials: list[Trial]) -> list[ScalingPoint]:
    world, rate = trials[0].config["world_size"], trials[0].metrics["samples_per_s"]
    speedups = [trial.metrics["samples_per_s"] / rate for trial in trials]
    return [
        ScalingPoint(trial, speedup, speedup * world / trial.config["world_size"])
        for trial, speedup in zip(trials, speedups, strict=True)
    ]
