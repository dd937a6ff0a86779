"""A trial's speed, from its runs. docs/metrics.md defines each figure."""

import math
from statistics import fmean, median
from typing import Any

from orchestrator.core import stats
from orchestrator.core.spec import Spec
from orchestrator.core.task import Outcome
from orchestrator.core.trial import Trial

_NOISY_SPREAD = 1.1
_WARMING_FACTOR = 1.1
_FEWEST_STEPS_FOR_A_TREND = 9
_WARNINGS = {
    "shared": "timed on shared cores: more CPUs were in use than the machine has",
    "noisy": "noisy: its runs differ by over 10%; raise measure.steps or measure.repeats",
    "warming": "still warming up: its first timed steps are over 10% slower than its last; "
    "raise measure.warmup",
    "mfu": "MFU is over 100%: the peak is too low, or kernels skip work that is counted, such as "
    "masked attention; peak_tflops=... states a peak",
}


def add(trial: Trial, spec: Spec, outcomes: list[Outcome]) -> None:
    """In place of any earlier timing."""
    trial.runs = runs = [run_of(outcome) for outcome in outcomes]
    trial.environment["neighbours"] = sorted({id_ for one in outcomes for id_ in one.neighbours})
    steps_by_run = [
        list(map(max, *run["rank_step_times_s"], run["rank_step_times_s"][0])) for run in runs
    ]
    steps = [seconds for one in steps_by_run for seconds in one]
    step_time = stats.typical([run["step_time_s"] for run in runs])
    trial.metrics |= {
        "step_time_s": step_time.value,
        "step_time_low_s": step_time.low,
        "step_time_high_s": step_time.high,
        **{f"latency_p{n}_s": stats.percentile(steps, n / 100) for n in (50, 90, 99)},
    }
    if spec.kind == "collectives":
        for name in ("algorithm", "bus"):
            trial.metrics[f"{name}_bytes_per_s"] = trial.metrics[f"{name}_bytes"] / step_time.value
    else:
        trial.metrics |= _rates(spec, step_time.value, trial.metrics)
    if spec.kind == "model":
        trial.metrics["input_wait_s"] = median(run["input_wait_s"] for run in runs)
        trial.metrics |= _phases(spec, outcomes)
    times = sorted(run["step_time_s"] for run in runs)
    holds = {
        "shared": any(outcome.shared_cores for outcome in outcomes),
        "noisy": times[-1 - len(times) // 5] > _NOISY_SPREAD * times[len(times) // 5],
        "warming": sum(map(_is_warming, steps_by_run)) > len(runs) / 2,
        "mfu": (trial.metrics.get("mfu") or 0) > 1,
    }
    trial.notes = [note for note in trial.notes if note not in _WARNINGS.values()]
    trial.notes += [text for name, text in _WARNINGS.items() if holds[name]]


def forget(trial: Trial) -> None:
    """A trial that failed has no speed, whatever its first run took."""
    speeds = ("step_time", "latency", "mfu", "hfu", "cost", "payback", "input_wait")
    trial.metrics = {
        name: value
        for name, value in trial.metrics.items()
        if not (name.startswith(speeds) or name.endswith(("_per_s", "_per_device")))
    }
    trial.runs = []
    trial.notes = [note for note in trial.notes if note not in _WARNINGS.values()]


def add_payback(trial: Trial, eager_step_time: float) -> None:
    """The steps after which capturing has saved the time that it took; None for never."""
    saved = eager_step_time - trial.metrics["step_time_s"]
    steps = math.ceil(trial.metrics["capture_time_s"] / saved) if saved > 0 else None
    trial.metrics["payback_steps"] = steps


def run_of(outcome: Outcome) -> dict[str, Any]:
    reports = [report for report in outcome.by_rank if report["step_times_s"]]
    run = {
        "step_time_s": max(fmean(report["step_times_s"]) for report in reports),
        "rank_step_times_s": [report["step_times_s"] for report in reports],
    }
    if "capture" in reports[0]:
        run["input_wait_s"] = max(report["input_wait_s"] for report in reports)
        run["setup_time_s"] = max(report["setup_s"] for report in reports)
        run["capture_time_s"] = max(report["capture"]["seconds"] for report in reports)
    if paces := [report["pace"] for report in reports if report.get("pace")]:
        run["pace"] = _slowest(paces)
    return run


def _slowest(paces: list[dict[str, Any]]) -> dict[str, Any]:
    """Of the ranks, in each stretch of steps."""
    stretches = [
        {name: round(max(rank[name] for rank in ranks), 9) for name in ranks[0]}
        for ranks in zip(*(pace["stretches"] for pace in paces), strict=True)
    ]
    return {"busy": round(max(pace["busy"] for pace in paces), 3), "stretches": stretches}


def _rates(spec: Spec, step_time: float, metrics: dict[str, Any]) -> dict[str, Any]:
    rate, tokens = spec.samples_per_step / step_time, metrics.get("tokens_per_sample")
    rates = {
        "samples_per_s": rate,
        "samples_per_s_per_device": rate / spec.world_size,
        "tokens_per_s": tokens and tokens * rate,
    }
    if spec.price:
        rates["cost_per_million_samples"] = spec.price * spec.world_size / 3600 / rate * 1e6
    for name, kind in (("mfu", "model"), ("hfu", "executed")):
        flops = metrics.get(f"{kind}_flops_per_step")
        rates[name] = None if flops is None else flops / step_time / metrics["peak_flops"]
    return rates


def _phases(spec: Spec, outcomes: list[Outcome]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, phase in outcomes[0].reports[0]["phases"].items():
        seconds = median(max(r["phases"][name]["seconds"] for r in o.by_rank) for o in outcomes)
        tokens = phase["tokens"] * spec.batch_size * spec.replicas
        metrics |= {f"{name}_time_s": seconds, f"{name}_tokens_per_s": tokens / seconds}
    return metrics


def _is_warming(steps: list[float]) -> bool:
    if len(steps) < _FEWEST_STEPS_FOR_A_TREND:
        return False
    third = len(steps) // 3
    return median(steps[:third]) > _WARMING_FACTOR * median(steps[-third:])
