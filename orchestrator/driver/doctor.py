"""Is this machine or cluster fit to run sweeps?"""

from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.core import units
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.hardware import Hardware
from orchestrator.core.options import DEVICES
from orchestrator.core.spec import COLLECTIVES, Measure, Spec
from orchestrator.core.task import Cluster, Task
from orchestrator.driver.plan.survey import survey
from orchestrator.driver.scheduler import Request, Scheduler, Script
from orchestrator.driver.trial.timing import run_of

_MUST_AGREE = ("python", "torch", "ray", "gpu_driver")
_SECONDS = 60.0
_ALL_REDUCE = {"_target_": COLLECTIVES, "op": "all_reduce", "bytes": 2**24}


@dataclass
class Checkup:
    machines: list[dict[str, Any]]
    findings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    hardware: Hardware | None = None


def examine(cluster: Cluster, spec: Spec, *, measures: bool = False) -> Checkup:
    machines = cluster.machines
    checkup = Checkup(machines)
    for name in _MUST_AGREE:
        if len(versions := {machine[name] for machine in machines} - {None}) > 1:
            checkup.problems.append(f"the nodes differ in {name}: {', '.join(sorted(versions))}")
    for machine in machines:
        if not machine["torch"]:
            checkup.problems.append(f"{machine['address']} has no torch")
        if not machine["compiler"]:
            checkup.findings.append(
                f"{machine['address']} has no C++ compiler, which compile and fused need"
            )
    scripts = []
    for device in DEVICES.values():
        resource = "gpus" if device.is_gpu else "cpus"
        counts = [int(machine[resource]) for machine in machines if machine[resource]]
        # One rank on each node; on a lone node, two if it has room.
        if counts:
            ranks = len(counts) if len(counts) > 1 else min(2, counts[0])
            gang = replace(
                spec,
                workload=_ALL_REDUCE,
                measure=Measure(warmup=1, steps=5),
                device=device.name,
                world_size=ranks,
                nodes=len(counts),
                cpus_per_rank=1,
                timeout=_SECONDS,
            )
            scripts.append(_all_reduce(gang))
    for passed, text in Scheduler[tuple[bool, str]](cluster, lambda event: None).run(scripts):
        (checkup.findings if passed else checkup.problems).append(text)
    if measures:
        scheduler = Scheduler[tuple[Hardware, list[str]]](cluster, lambda event: None)
        try:
            ((checkup.hardware, gaps),) = scheduler.run([survey(machines, spec)])
            checkup.findings += gaps
        except OrchestratorError as error:
            checkup.problems.append(str(error))
    return checkup


def _all_reduce(spec: Spec) -> Script[tuple[bool, str]]:
    outcome = yield Request(Task("measure", spec))
    what = f"all-reduce on {spec.device}, {spec.world_size} ranks on {spec.nodes} nodes"
    if outcome.failure:
        return False, f"{what}: {outcome.failure.status}: {outcome.failure.message}"
    lead = outcome.reports[0]
    rate = lead["metrics"]["bus_bytes"] / run_of(spec, outcome)["step_time_s"]
    speed = f" at {units.count(rate, 'B/s')} of bus bandwidth" if rate else ""
    return True, f"{what}: works over {lead['environment']['backend']}{speed}"


def checkup_text(checkup: Checkup) -> str:
    columns = ("host", "cpus", "gpus", "gpu", "python", "torch", "ray", "compiler")
    rows = [["node", *columns]]
    for machine in checkup.machines:
        values = (machine[name] for name in columns)
        rows.append(
            [machine["address"], *(f"{v:g}" if isinstance(v, float) else v or "-" for v in values)]
        )
    problems = [f"problem: {text}" for text in checkup.problems] or ["No problems found."]
    return "\n".join([units.aligned(rows), "", *checkup.findings, *problems]) + "\n"
