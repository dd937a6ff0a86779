"""Measures a cluster's device and links for `doctor`, and describes them as `plan` needs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.core import gpus
from orchestrator.core.errors import OrchestratorError
from orchestrator.core.hardware import Constants, Hardware, of_cpu, of_gpu
from orchestrator.core.options import settled_device
from orchestrator.core.reports import RatesReport
from orchestrator.core.spec import COLLECTIVES, Spec
from orchestrator.core.task import Task
from orchestrator.core.trace import restored_work
from orchestrator.driver.plan.costs import Costs, collective_seconds
from orchestrator.driver.plan.fitting import fit
from orchestrator.driver.plan.strategy import Group, Strategy
from orchestrator.driver.scheduler import Request, Script

_OF_KERNELS = (
    "launch_s",
    "product_efficiency",
    "convolution_efficiency",
    "attention_efficiency",
    "memory_efficiency",
)
_WITHIN_A_NODE = ("link_efficiency", "collective_s", "link_hop_s")
_BETWEEN_NODES = ("network_efficiency", "network_hop_s")
# The factor by which a constant may be off before it is measured.
_DOUBT = 10.0
# Kernels timed alone say less of a step than a calibration's steps do.
_ERROR_OF_A_CPU = 0.3


def survey(machines: Sequence[dict[str, Any]], base: Spec) -> Script[tuple[Hardware, list[str]]]:
    """The hardware, and what of it is not measured. One gang runs at a time."""
    device = settled_device(base.device, has_gpus=any(machine["gpus"] for machine in machines))
    resource = "gpus" if device.is_gpu else "cpus"
    counts = sorted((int(m[resource]) for m in machines if m[resource]), reverse=True)
    if not counts:
        raise OrchestratorError(f"device={device.name}, and the cluster has none to measure")
    spec = replace(base.on_one_rank(), device=device.name, cpus_per_rank=1, nodes=1)
    spec = replace(spec, workload={"_target_": COLLECTIVES})
    report = yield from _rates(spec)
    hardware, gaps = _with_kernels(_described(report, device.is_gpu, counts[0]), report, spec), []
    # A node's GPUs use its network together. Two cores are enough to fill a CPU's.
    most = counts[0] if device.is_gpu else 2
    if (ranks := min(most, counts[0])) > 1:
        report = yield from _rates(replace(spec, world_size=ranks))
        hardware = _with_links(hardware, report, ranks, ranks, _WITHIN_A_NODE)
    else:
        gaps.append("link_gb_per_s is not measured, since no node has two devices")
    if len(counts) > 1:
        ranks = min(most, counts[1])
        report = yield from _rates(replace(spec, world_size=2 * ranks, nodes=2))
        hardware = _with_links(hardware, report, 2 * ranks, ranks, _BETWEEN_NODES)
    else:
        gaps.append("network_gb_per_s is not measured, since there is one node")
    return hardware, gaps


def _rates(spec: Spec) -> Script[RatesReport]:
    outcome = yield Request(Task("rates", spec))
    if outcome.failure:
        raise OrchestratorError(f"the hardware was not measured: {outcome.failure.message}")
    return outcome.reports[0]


def _described(report: RatesReport, is_gpu: bool, per_node: int) -> Hardware:
    if known := gpus.by_device_name(report["device"]):
        return replace(of_gpu(known), devices_per_node=per_node)
    start = Hardware(best_product=1.0) if is_gpu else of_cpu(0, per_node)
    return replace(
        start,
        name=report["device"],
        memory=report["memory"] - is_gpu * gpus.CONTEXT_BYTES,
        memory_gb_per_s=report["bandwidth"] / 1e9,
        tflops={name: flops / 1e12 for name, flops in report["flops"].items()},
        multiprocessors=report["multiprocessors"],
        devices_per_node=per_node,
        constants=start.constants if is_gpu else replace(start.constants, error=_ERROR_OF_A_CPU),
    )


def _with_kernels(hardware: Hardware, report: RatesReport, spec: Spec) -> Hardware:
    strategy = Strategy.of(replace(spec, precision=report["precision"]))
    timed = [(restored_work(each["work"]), each["seconds"]) for each in report["kernels"]]

    def ratios(trying: Hardware) -> list[float]:
        costs = Costs(trying, strategy)
        return [costs.of(work).total / seconds for work, seconds in timed]

    return _fitted(hardware, _OF_KERNELS, ratios)


def _with_links(
    hardware: Hardware, report: RatesReport, ranks: int, per_node: int, names: Sequence[str]
) -> Hardware:
    def ratios(trying: Hardware) -> list[float]:
        return [
            collective_seconds(trying, Group(ranks, 1), per_node, "all_reduce", size) / seconds
            for size, seconds in report["all_reduce"]
        ]

    # What was measured goes into the rates, where a reader looks for it.
    found, usual = _fitted(hardware, names, ratios), hardware.constants
    link, network = usual.link_efficiency, usual.network_efficiency
    return replace(
        found,
        link_gb_per_s=found.link_gb_per_s * found.constants.link_efficiency / link,
        network_gb_per_s=found.network_gb_per_s * found.constants.network_efficiency / network,
        constants=replace(found.constants, link_efficiency=link, network_efficiency=network),
    )


def _fitted(
    hardware: Hardware, names: Sequence[str], ratios: Callable[[Hardware], list[float]]
) -> Hardware:
    def of(constants: Constants) -> list[float]:
        return ratios(replace(hardware, constants=constants))

    return replace(hardware, constants=fit(hardware.constants, names, of, doubt=_DOUBT).constants)
