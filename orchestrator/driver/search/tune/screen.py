"""Reasons not to run a configuration at all."""

from dataclasses import asdict, replace
from typing import Any

from orchestrator.core import gpus
from orchestrator.core.options import CPU, EAGER
from orchestrator.core.spec import Measure, Spec, flatten
from orchestrator.core.task import Cluster, Task
from orchestrator.driver.scheduler import Request, Script

# A plan is that of the eager step, and good to about a tenth.
_PLAN_MARGIN = 1.15
# Keys with which memory can only grow, and keys that do not affect it.
_SIZES = ("batch_size", "width", "depth", "layers", "seq_len", "vocab", "classes", "image_size")
_NO_MATTER = ("seed", "optimizer.lr", "global_batch", "cpus_per_rank")


class Screen:
    def __init__(self, cluster: Cluster, memory_limit: float | None) -> None:
        self._cluster, self._limit = cluster, memory_limit
        self._too_large: list[dict[str, Any]] = []

    def ran_out_of_memory(self, spec: Spec) -> None:
        self._too_large.append(dict(flatten(asdict(spec))))

    def objection(self, spec: Spec) -> str | None:
        """What is known without starting anything."""
        if spec.global_batch not in (None, spec.samples_per_step):
            return f"cannot make global_batch={spec.global_batch}"
        if reason := spec.illegal():
            return reason
        cpus, devices = map(sum, zip(*self._cluster.shapes or [(0, 0)], strict=True))
        gpus_needed = spec.world_size if spec.on_gpus else 0
        if spec.world_size * (spec.cpus_per_rank or 1) > cpus or gpus_needed > devices:
            return "needs more CPUs or GPUs than the cluster has"
        mine = dict(flatten(asdict(spec))) if self._too_large else {}
        if any(_at_least(mine, other) for other in self._too_large):
            return "is larger than one that ran out of memory"
        return None

    def plan(self, spec: Spec) -> Script[dict[str, Any]]:
        """Its planned metrics; none if it cannot be planned."""
        if spec.kind != "model":
            return {}
        where = Spec(
            workload=spec.workload,
            data=spec.data,
            device=CPU.name,
            cpus_per_rank=1,
            env=spec.env,
            timeout=spec.timeout,
        )
        # Trials that differ only in these have one plan.
        subject = replace(spec.captured_as(EAGER), cpus_per_rank=1, measure=Measure())
        outcome = yield Request(Task("plan", where, subject=subject), keep=True)
        return {} if outcome.failure else outcome.reports[0]["metrics"]

    def will_not_fit(self, spec: Spec, planned: dict[str, Any]) -> bool:
        limits = [spec.max_memory, self._limit, self._capacity(spec)]
        most = min(filter(None, limits), default=None)
        return most is not None and planned.get("peak_memory_bytes", 0) > _PLAN_MARGIN * most

    def _capacity(self, spec: Spec) -> int | None:
        machines = self._cluster.machines
        if not spec.on_gpus:
            return max((machine["memory_bytes"] for machine in machines), default=None)
        cards = [gpus.by_device_name(machine["gpu"]) for machine in machines if machine["gpu"]]
        known = [gpus.capacity_bytes(card) for card in cards if card]
        return max(known) if known and len(known) == len(cards) else None


def _at_least(mine: dict[str, Any], other: dict[str, Any]) -> bool:
    def holds(key: str, value: Any) -> bool:
        if key == "accumulation":  # beyond the first micro-batch it adds next to nothing
            return min(value, 2) >= min(other[key], 2)
        is_size = key.removeprefix("workload.") in _SIZES and type(value) is type(other[key]) is int
        return value >= other[key] if is_size else key in _NO_MATTER or value == other[key]

    return mine.keys() == other.keys() and all(holds(*item) for item in mine.items())
