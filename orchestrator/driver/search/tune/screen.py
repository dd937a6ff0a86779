"""What plans say of a configuration, and reasons not to run it at all."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from orchestrator.core import gpus
from orchestrator.core.errors import InvalidTrial
from orchestrator.core.hardware import Hardware, of_cpu, of_gpu
from orchestrator.core.options import CPU
from orchestrator.core.settings import flatten
from orchestrator.core.spec import Spec
from orchestrator.core.task import Task, Tracing
from orchestrator.driver.campaign import Campaign
from orchestrator.driver.plan.estimate import Target, step_of
from orchestrator.driver.plan.planner import Planner
from orchestrator.driver.plan.step import PlannedStep
from orchestrator.driver.plan.traces import Traces, Unplanned
from orchestrator.driver.scheduler import Script

# A plan's memory is good to about a tenth.
_PLAN_MARGIN = 1.15
# Keys with which memory can only grow, and keys that do not affect it.
_SIZES = ("batch_size", "width", "depth", "layers", "seq_len", "vocab", "classes", "image_size")
_NO_MATTER = ("seed", "optimizer.lr", "global_batch", "cpus_per_rank")
# Each costs a process, before anything is measured.
_MOST_TRACED_AHEAD = 12
# It orders the trials on a GPU of which nothing is known, and no trial is held to its memory.
_LIKE_ANY_GPU = "a100"


class Screen:
    def __init__(self, campaign: Campaign, base: Spec) -> None:
        self._cluster = cluster = campaign.cluster
        self._limit = campaign.study.limits.get("peak_memory_bytes")
        self._too_large: list[dict[str, Any]] = []
        cards = [gpus.by_device_name(each["gpu"]) for each in cluster.machines if each["gpu"]]
        self._knows_the_gpus = bool(cards) and all(cards)
        card = max(filter(None, cards), key=gpus.capacity_bytes, default=gpus.GPUS[_LIKE_ANY_GPU])
        cores, devices = (int(max(each)) for each in zip((1, 1), *cluster.shapes, strict=True))
        memory = max((each["memory_bytes"] for each in cluster.machines), default=math.inf)
        lacks_bf16 = any(each.get("cpu_lacks_bf16") for each in cluster.machines)
        self._gpu, self._cpu = (
            replace(of_gpu(card), devices_per_node=devices),
            of_cpu(memory, cores, lacks_bf16=lacks_bf16),
        )
        target = Target(self._gpu, self._cpu, has_gpus=base.on_gpus)
        self.planner = Planner(campaign.run, campaign.observer.say, target, Traces(_on_a_cpu))

    def hardware(self, spec: Spec) -> Hardware:
        return self._gpu if spec.on_gpus else self._cpu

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

    def plan(self, spec: Spec) -> Script[PlannedStep | None]:
        """None if it cannot be planned. Tracing a script would cost as much as running it."""
        if spec.kind != "model":
            return None
        for script in self.planner.traces.fetching([spec]):
            yield from script
        return self._step(spec)

    def plan_all(self, specs: Sequence[Spec]) -> list[PlannedStep | None]:
        """None of them, if they need too many traces."""
        scripts = list(self.planner.traces.fetching(specs, scale=True))
        if len(scripts) > _MOST_TRACED_AHEAD or any(spec.kind != "model" for spec in specs):
            return [None] * len(specs)
        list(self.planner.run(scripts))
        return list(map(self._step, specs))

    def will_not_fit(self, spec: Spec, step: PlannedStep | None) -> bool:
        is_known = self._knows_the_gpus or not spec.on_gpus
        limits = [spec.max_memory, self._limit, is_known and self.hardware(spec).memory]
        most = min(filter(None, limits), default=math.inf)
        return step is not None and step.memory["peak_memory_bytes"] > _PLAN_MARGIN * most

    def _step(self, spec: Spec) -> PlannedStep | None:
        try:
            return step_of(spec, self.planner.traces)
        except (Unplanned, InvalidTrial):  # its run will give the reason
            return None


def _on_a_cpu(subject: Spec, tracing: Tracing) -> Task:
    where = Spec(
        workload=subject.workload,
        data=subject.data,
        device=CPU.name,
        cpus_per_rank=1,
        env=subject.env,
        timeout=subject.timeout,
    )
    return Task("plan", where, subject=subject, tracing=tracing)


def _at_least(mine: dict[str, Any], other: dict[str, Any]) -> bool:
    def holds(key: str, value: Any) -> bool:
        if key == "accumulation":  # beyond the first micro-batch it adds next to nothing
            return min(value, 2) >= min(other[key], 2)
        is_size = key.removeprefix("workload.") in _SIZES and type(value) is type(other[key]) is int
        return value >= other[key] if is_size else key in _NO_MATTER or value == other[key]

    return mine.keys() == other.keys() and all(holds(*item) for item in mine.items())
