"""Fits the cost model to the rows of a results folder, so that they project to other layouts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from orchestrator.core import gpus, units
from orchestrator.core.errors import ConfigError, InvalidTrial
from orchestrator.core.hardware import Constants, Hardware, of_gpu
from orchestrator.core.spec import Spec
from orchestrator.core.trial import Trial
from orchestrator.driver.plan.estimate import Target, step_of
from orchestrator.driver.plan.fitting import fit
from orchestrator.driver.plan.planner import Planner
from orchestrator.driver.plan.step import PlannedStep
from orchestrator.driver.plan.traces import Unplanned

FITTED = (
    "launch_s",
    "replay_s",
    "product_efficiency",
    "convolution_efficiency",
    "attention_efficiency",
    "memory_efficiency",
    "link_efficiency",
    "network_efficiency",
    "collective_s",
)
_MOST_ROWS = 60
# With fewer, their errors say too little of the next row's.
_ROWS_FOR_AN_ERROR = 8
_LEAST_ERROR = 0.05
# The factor by which a constant may be off before it is fitted.
_DOUBT_OF_A_GPU, _DOUBT_OF_A_CPU = 1.5, 4.0


def fitted(hardware: Hardware, rows: Sequence[tuple[PlannedStep, float]]) -> Hardware:
    """To steps and their measured seconds."""

    def ratios(constants: Constants) -> list[float]:
        trying = replace(hardware, constants=constants)
        return [sum(step.time(trying)) / seconds for step, seconds in rows]

    doubt = _DOUBT_OF_A_GPU if hardware.is_gpu else _DOUBT_OF_A_CPU
    constants, errors = fit(hardware.constants, FITTED, ratios, doubt=doubt)
    least = _LEAST_ERROR if len(rows) >= _ROWS_FOR_AN_ERROR else Constants.error
    return replace(hardware, constants=replace(constants, error=max(least, median(errors))))


def calibrated(planner: Planner, trials: Sequence[Trial], folder: str) -> Target:
    key, target = f"plan.calibration={folder}", planner.target
    timed = [
        t
        for t in trials
        if t.status == "ok" and t.runs and Spec.from_config(t.config).sees_the_model
    ]
    if not timed:
        raise ConfigError(f"{key} has no measured row of a model")
    if len(devices := {trial.environment["device"] for trial in timed}) > 1:
        raise ConfigError(f"{key} has rows of several devices: {', '.join(sorted(devices))}")
    timed = timed[:: -(-len(timed) // _MOST_ROWS)]
    specs = [Spec.from_config(trial.config) for trial in timed]
    hardware = _measured_on(devices.pop(), specs, timed, target, key)
    planner.trace(specs)
    rows, causes = [], []
    for spec, trial in zip(specs, timed, strict=True):
        seconds = trial.metrics["step_time_s"] - (trial.metrics.get("input_wait_s") or 0.0)
        try:
            rows.append((step_of(spec, planner.traces), seconds))
        except (Unplanned, InvalidTrial) as error:
            causes.append(str(error).splitlines()[0])
    if not rows:
        raise ConfigError(f"{key}: none of its rows can be planned here: {causes[0]}")
    notes = [f"calibrated on {units.several(len(rows), 'row')} of {folder}"]
    if causes:
        notes.append(f"{len(causes)} more could not be planned here: {causes[0]}")
    if not any(
        spec.world_size > hardware.devices_per_node or (spec.nodes or 1) > 1 for spec in specs
    ):
        notes.append("none of those rows spans nodes, so the network's figures are not calibrated")
    hardware, target = (
        fitted(hardware, rows),
        replace(target, notes=(*target.notes, "; ".join(notes))),
    )
    if hardware.is_gpu:
        return replace(target, gpu=hardware, has_gpus=True)
    return replace(target, cpu=hardware, knows_the_cpu=True)


def _measured_on(
    device: str, specs: list[Spec], trials: list[Trial], target: Target, key: str
) -> Hardware:
    known = gpus.by_device_name(device)
    if specs[0].on_gpus and target.gpu is None:
        if not known:
            raise ConfigError(f"{key} was measured on {device}; describe it with plan.hardware")
        return of_gpu(known)
    hardware = target.gpu or target.cpu
    if hardware.is_gpu != specs[0].on_gpus or gpus.by_device_name(hardware.name) not in (
        known,
        None,
    ):
        raise ConfigError(f"{key} was measured on {device}, not on {hardware.name}")
    if hardware.is_gpu or target.knows_the_cpu:
        return hardware
    # Each row has measured its CPU's peak, which says whether it has units for 16 bits.
    peaks = defaultdict(list)
    for spec, trial in zip(specs, trials, strict=True):
        if trial.metrics.get("peak_source") == "measured":
            cores = spec.world_size * (spec.cpus_per_rank or 1)
            peaks[spec.precision].append(trial.metrics["peak_flops"] / cores / 1e12)
    return replace(
        hardware, tflops={name: median(each) for name, each in peaks.items()} or hardware.tflops
    )
