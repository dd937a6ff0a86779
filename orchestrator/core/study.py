"""What a results folder was last asked: the command, and what counts as best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.metrics import described

OBJECTIVES = {
    "throughput": "max:samples_per_s",
    "throughput_per_device": "max:samples_per_s_per_device",
    "latency": "min:step_time_s",
    "memory": "min:peak_memory_bytes",
    "energy": "min:joules_per_sample",
    "cost": "min:cost_per_million_samples",
    "bandwidth": "max:bus_bytes_per_s",
}


@dataclass(frozen=True)
class Objective:
    metric: str
    # 1 if more is better, -1 if less is.
    sign: int

    @classmethod
    def named(cls, name: str) -> "Objective":
        direction, _, metric = OBJECTIVES.get(name, name).partition(":")
        return cls(metric, 1 if direction == "max" else -1)

    @property
    def follows_step_time(self) -> bool:
        """Whether each run gives a value of its own, better in proportion as it is faster."""
        return described(self.metric).speed_power == self.sign

    def score(self, metrics: Mapping[str, Any]) -> float | None:
        """More is better. None if the metric is missing or not a number."""
        value = metric_of(metrics, self.metric)
        return None if value is None else self.sign * value


@dataclass
class Study:
    command: list[str] = field(default_factory=list)
    objectives: list[str] = field(default_factory=lambda: ["throughput"])
    # The most that each of these metrics may be.
    limits: dict[str, float] = field(default_factory=dict)
    # What `tune` found out, beyond its rows. docs/results.md describes it.
    search: dict[str, Any] = field(default_factory=dict)

    @property
    def goals(self) -> list[Objective]:
        return [Objective.named(name) for name in self.objectives]

    def scores(self, metrics: Mapping[str, Any]) -> list[float]:
        """One for each objective; none for a row that cannot win."""
        if self.obstacle(metrics):
            return []
        return [goal.score(metrics) or 0.0 for goal in self.goals]

    def obstacle(self, metrics: Mapping[str, Any]) -> str | None:
        """Why a row that ran cannot win."""
        for name in [goal.metric for goal in self.goals] + list(self.limits):
            if (value := metric_of(metrics, name)) is None:
                return f"it has no value for {name}"
            if value > self.limits.get(name, math.inf):
                return f"its {name} is over the limit of {self.limits[name]:g}"
        return None


def metric_of(metrics: Mapping[str, Any], name: str) -> float | None:
    """One of ours, or else one that the workload reported."""
    value = metrics.get(name)
    value = metrics.get("reported", {}).get(name) if value is None else value
    return value if isinstance(value, int | float) and math.isfinite(value) else None
