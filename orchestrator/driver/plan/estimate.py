"""A plan's row: what a step needs, whether it fits, and how long it is predicted to take."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from orchestrator.core import units
from orchestrator.core.collectives import sent_bytes
from orchestrator.core.errors import InvalidTrial
from orchestrator.core.hardware import Hardware
from orchestrator.core.spec import Point, Spec
from orchestrator.core.trace import Trace
from orchestrator.core.trial import Trial
from orchestrator.driver.plan.step import PlannedStep
from orchestrator.driver.plan.strategy import Strategy
from orchestrator.driver.plan.traces import Traces, Unplanned, unsplit

# Of the memory. The rest is a margin for the prediction's error.
SAFE_SHARE = 0.95
_DAY, _HOUR = 86400, 3600


@dataclass(frozen=True)
class Target:
    """What a plan is for."""

    # None for a GPU of which nothing is known.
    gpu: Hardware | None
    cpu: Hardware
    has_gpus: bool
    # Whether the CPU's figures are more than round guesses.
    knows_the_cpu: bool = False
    # One rank's sustained rate and that of its link. They take the cost model's place.
    tflops: float | None = None
    link_gb_per_s: float | None = None
    # Of the whole training.
    tokens: float | None = None
    notes: tuple[str, ...] = ()

    def hardware(self, spec: Spec) -> Hardware | None:
        found = self.gpu if spec.on_gpus else self.cpu
        if found is None or not (link := self.link_gb_per_s):
            return found
        # It is the rate that one rank gets, to any other.
        constants = replace(found.constants, link_efficiency=1.0, network_efficiency=1.0)
        network = link * found.devices_per_node
        return replace(found, link_gb_per_s=link, network_gb_per_s=network, constants=constants)


def obstacle(spec: Spec) -> str | None:
    if not spec.sees_the_model:
        return f"workload={spec.kind} has no model to plan"
    return spec.illegal()


def step_of(spec: Spec, traces: Traces) -> PlannedStep:
    """Raises `Unplanned` or `InvalidTrial`."""
    return PlannedStep(traces.of(spec), Strategy.of(spec))


def estimate(point: Point, traces: Traces, target: Target) -> Trial:
    spec = point.spec
    trial = Trial(spec.id, "ok", config=asdict(spec), choices=point.choices)
    if reason := obstacle(spec):
        return replace(trial, status="invalid", error=reason)
    try:
        step, whole = step_of(spec, traces), traces.of(unsplit(spec))
    except InvalidTrial as error:
        return replace(trial, status="invalid", error=str(error))
    except Unplanned as error:
        return replace(trial, status=error.status, error=str(error))
    notes = [*step.trace["notes"], *target.notes]
    metrics = _counts(spec, step, whole) | step.memory | {"collectives": step.collectives}
    if spec.on_gpus and target.gpu:
        metrics["predicted_reserved_bytes"] = step.reserved_bytes(target.gpu)
    metrics["fits"], shortage = _fits(spec, metrics, target, notes)
    if times := _times(spec, step, metrics, target, notes):
        as_run = replace(spec, precision=whole["own_precision"] or spec.precision)
        metrics |= times | _answers(as_run, metrics, times["predicted_step_time_s"], target, notes)
    status: Any = "oom" if shortage else "ok"
    return replace(trial, status=status, error=shortage, metrics=metrics, notes=notes)


def memory_share(spec: Spec, step: PlannedStep, hardware: Hardware, *, reserve: bool) -> float:
    """Of what a rank may hold, how much it needs."""
    tensors = step.memory["peak_memory_bytes"]
    needs = step.reserved_bytes(hardware) if reserve else tensors
    return max(tensors / (spec.max_memory or math.inf), needs / hardware.memory)


def _counts(spec: Spec, step: PlannedStep, whole: Trace) -> dict[str, Any]:
    micro_batches, units_ = spec.accumulation * spec.replicas, whole["units"]
    keeps = [p.keeps for stage in step.stages for p in stage.pieces if p.is_block]
    blocks = [call for call in whole["calls"] if call.block is not None]
    again = sum(units_[c.unit]["recomputed_flops"][k] for c, k in zip(blocks, keeps, strict=True))
    flops = whole["flops"] | {"executed": whole["flops"]["executed"] + again}
    return {
        "samples_per_step": round(micro_batches * whole["samples"]),
        "tokens_per_sample": whole["tokens"] and whole["tokens"] / whole["samples"],
        "parameters": sum(weight.elements for weight in whole["weights"]),
        **{f"{kind}_flops_per_step": round(micro_batches * n) for kind, n in flops.items()},
    }


def _fits(
    spec: Spec, metrics: dict[str, Any], target: Target, notes: list[str]
) -> tuple[bool | None, str | None]:
    """Whether it does, and the row's error."""
    needs = metrics["peak_memory_bytes"]
    if spec.max_memory and needs > spec.max_memory:
        limit = units.size(spec.max_memory)
        return False, f"a rank needs about {units.size(needs)}, over max_memory={limit}"
    if not spec.on_gpus:
        # Only a note: the plan may well be for another machine.
        if needs > (has := target.cpu.memory):
            notes.append(
                f"will not fit in this machine's {units.size(has)}; plan.gpu=... names a GPU"
            )
        return needs <= has, None
    if (gpu := target.gpu) is None:
        notes.append("not checked against a GPU's memory; plan.gpu=... names one")
        return None, None
    if (reserved := metrics["predicted_reserved_bytes"]) <= gpu.memory:
        if reserved > SAFE_SHARE * gpu.memory:
            notes.append("it fits by less than the error to expect of its memory")
        return True, None
    return False, (
        f"will not fit: a rank needs about {units.size(reserved)} with the allocator's reserve, "
        f"and {gpu.name} has {units.size(gpu.memory)} to give"
    )


def _times(
    spec: Spec, step: PlannedStep, metrics: dict[str, Any], target: Target, notes: list[str]
) -> dict[str, float]:
    if target.tflops:
        return _from_stated_rates(spec, metrics, target.tflops, target.link_gb_per_s, notes)
    hardware = target.hardware(spec)
    if hardware is None or not (hardware.is_gpu or target.knows_the_cpu):
        return {}
    if not hardware.flops(spec.precision):
        notes.append(f"no prediction: {hardware.name} has no rate for precision={spec.precision}")
        return {}
    parts = step.time(hardware)
    return {
        "predicted_step_time_s": sum(parts),
        "predicted_error": hardware.constants.error,
        **{f"predicted_{name}_s": seconds for name, seconds in parts._asdict().items()},
    }


def _from_stated_rates(
    spec: Spec, metrics: dict[str, Any], tflops: float, link: float | None, notes: list[str]
) -> dict[str, float]:
    sent = sent_bytes(metrics["collectives"])
    if sent and not link:
        notes.append("no prediction: its ranks communicate, and plan.link_gb_per_s is not set")
        return {}
    computing = metrics["executed_flops_per_step"] / spec.world_size / (tflops * 1e12)
    parts = {
        "predicted_compute_s": computing,
        "predicted_communication_s": sent / (link * 1e9) if link else 0.0,
        "predicted_bubble_s": computing * (spec.degree("pipeline") - 1) / spec.accumulation,
    }
    notes.append("the step time is a prediction from stated rates, with no overlap assumed")
    return parts | {"predicted_step_time_s": sum(parts.values())}


def _answers(
    spec: Spec, metrics: dict[str, Any], seconds: float, target: Target, notes: list[str]
) -> dict[str, float]:
    if not seconds:
        return {}
    rate, hardware = metrics["samples_per_step"] / seconds, target.hardware(spec)
    answers = {"predicted_samples_per_s": rate}
    peak = hardware and hardware.flops(spec.precision)
    if peak and not spec.on_gpus:
        peak *= (spec.cpus_per_rank or 1) * target.knows_the_cpu
    if peak := spec.peak_tflops * 1e12 if spec.peak_tflops else peak:
        answers["predicted_mfu"] = (
            metrics["model_flops_per_step"] / seconds / spec.world_size / peak
        )
    if tokens := metrics["tokens_per_sample"]:
        answers["predicted_tokens_per_s"] = tokens * rate
    if target.tokens:
        if not tokens:
            notes.append("this model has no tokens, so plan.tokens is taken to count samples")
        whole = target.tokens / (rate * (tokens or 1))
        answers["predicted_days"] = whole / _DAY
        if spec.price:
            answers["predicted_cost"] = whole / _HOUR * spec.world_size * spec.price
    if spec.price:
        answers["predicted_cost_per_million_samples"] = (
            spec.price * spec.world_size / _HOUR / rate * 1e6
        )
    return answers
