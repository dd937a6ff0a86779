"""`plan`: each trial's estimate, and whether it will fit."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from orchestrator.core import gpus, units
from orchestrator.core.collectives import sent_bytes
from orchestrator.core.options import EAGER, GRAPH, settled_device
from orchestrator.core.reports import PlanReport
from orchestrator.core.spec import Point, Spec
from orchestrator.core.task import Cluster, Task
from orchestrator.core.trial import Trial
from orchestrator.driver.campaign import Observer
from orchestrator.driver.scheduler import Request, Scheduler, Script
from orchestrator.host.redaction import redact


@dataclass
class Target:
    """The hardware to plan for: a GPU, one rank's sustained rate, and that of its link."""

    gpu: str | None
    tflops: float | None
    link_gb_per_s: float | None


def plan_sweep(
    points: Sequence[Point], target: Target, planner: Cluster, observer: Observer
) -> list[Trial]:
    """In the grid's order. Plans for the named GPU, else this machine's, else its CPU."""
    (machine,) = planner.machines
    gpu = gpus.GPUS[target.gpu] if target.gpu else gpus.by_device_name(machine["gpu"] or "")
    by_id = {}
    for point in points:
        device = settled_device(point.spec.device, has_gpus=bool(gpu or machine["gpu"])).name
        spec = replace(point.spec, device=device, cpus_per_rank=point.spec.cpus_per_rank or 1)
        by_id[spec.id] = replace(point, spec=spec)
    observer.begin(list(by_id.values()), 0)
    trials = {}
    scheduler: Scheduler[Trial] = Scheduler(planner, observer.task_event)
    for trial in scheduler.run(_estimate(one, target, gpu, machine) for one in by_id.values()):
        trials[trial.id] = Trial(**redact(trial.to_dict()))
        observer.trial_finished(trials[trial.id])
    return [trials[id_] for id_ in by_id]


def _estimate(
    point: Point, target: Target, gpu: gpus.Gpu | None, machine: dict[str, Any]
) -> Script[Trial]:
    spec = point.spec
    trial = Trial(spec.id, "ok", config=asdict(spec), choices=point.choices)
    if reason := spec.illegal():
        return replace(trial, status="invalid", error=reason)
    if spec.kind != "model":
        return replace(trial, status="invalid", error=f"workload={spec.kind} has no model to plan")
    # A plan is that of the eager step; only a replayed graph's communication differs.
    alike = spec.captured_as(GRAPH if spec.capture_mode.replays_whole_step else EAGER)
    outcome = yield Request(Task("plan", alike), keep=True)
    if failure := outcome.failure:
        return replace(trial, status=failure.status, error=failure.message)
    report: PlanReport = outcome.reports[0]
    notes = list(report["notes"])
    if spec.capture_mode is not EAGER:
        notes.append("memory is that of the eager step; a captured one may differ")
    fits, error = _fits(spec, report["metrics"]["peak_memory_bytes"], gpu, machine, notes)
    metrics = report["metrics"] | {"fits": fits} | _predicted(spec, report, target, notes)
    return replace(
        trial, status="oom" if error else "ok", error=error, metrics=metrics, notes=notes
    )


def _fits(
    spec: Spec, needs: int, gpu: gpus.Gpu | None, machine: dict[str, Any], notes: list[str]
) -> tuple[bool | None, str | None]:
    """Whether it does, and the row's error."""
    if spec.max_memory and needs > spec.max_memory:
        limit = units.size(spec.max_memory)
        return False, f"a rank needs about {units.size(needs)}, over max_memory={limit}"
    if not spec.on_gpus:
        # Only a note: the plan may well be for another machine.
        if needs > (has := machine["memory_bytes"]):
            notes.append(
                f"will not fit in this machine's {units.size(has)}; plan.gpu=... names a GPU"
            )
        return needs <= has, None
    if gpu is None:
        notes.append("not checked against a GPU's memory; plan.gpu=... names one")
        return None, None
    if needs <= (has := gpus.capacity_bytes(gpu)):
        return True, None
    return False, (
        f"will not fit: a rank needs about {units.size(needs)}, and "
        f"{gpu.device_names[0]} has {units.size(has)} to give"
    )


def _predicted(
    spec: Spec, report: PlanReport, target: Target, notes: list[str]
) -> dict[str, float]:
    if not target.tflops:
        return {}
    metrics, link = report["metrics"], target.link_gb_per_s
    sent = sent_bytes(metrics["collectives"])
    if sent and not link:
        notes.append("no prediction: its ranks communicate, and plan.link_gb_per_s is not set")
        return {}
    computing = metrics["executed_flops_per_step"] / spec.world_size / (target.tflops * 1e12)
    with_bubble = (spec.accumulation + spec.degree("pipeline") - 1) / spec.accumulation
    sending = sent / (link * 1e9) if link else 0.0
    notes.append("the step time is a prediction from stated rates, with no overlap assumed")
    return {"predicted_step_time_s": computing * with_bubble + sending}
