"""A trial's speed, from its runs. docs/metrics.md defines each figure."""

from statistics import fmean, median
from typing import Any

from orchestrator.core import stats
from orchestrator.core.metrics import METRICS
from orchestrator.core.reports import MeasureReport, Pace, TimedReport
from orchestrator.core.spec import Spec
from orchestrator.core.task import Outcome
from orchestrator.core.trial import Trial

_NOISY_SPREAD = 1.1
_WARMING_FACTOR = 1.1
_FEWEST_STEPS_FOR_A_TREND = 9
# Of a run that was lengthened, which may have thousands.
_STEPS_STORED = 100
_WARNINGS = {
    "shared": "timed on shared cores: more CPUs were in use than the machine has",
    "noisy": "noisy: its runs differ by over 10%; raise measure.steps or measure.repeats",
    "warming": "still warming up: its first timed steps are over 10% slower than its last; "
    "raise measure.warmup",
    "short": "measure.min_seconds has no effect on a script or a program; raise measure.steps",
    "mfu": "MFU is over 100%: the peak is too low, or kernels skip work that is counted, such as "
    "masked attention; peak_tflops=... states a peak",
}


Run = dict[str, Any]


def run_of(spec: Spec, outcome: Outcome) -> Run:
    """As a row stores it."""
    ranks, kept = _by_rank(outcome), max(spec.measure.steps, _STEPS_STORED)
    run: Run = {
        "step_time_s": max(map(fmean, ranks)),
        "steps": len(ranks[0]),
        "rank_step_times_s": [[round(seconds, 9) for seconds in rank[:kept]] for rank in ranks],
    }
    if not spec.sees_the_model:
        return run
    reports: list[MeasureReport] = outcome.by_rank
    run["input_wait_s"] = max(report["input_wait_s"] for report in reports)
    run["setup_time_s"] = max(report["setup_s"] for report in reports)
    run["capture_time_s"] = max(report["capture"]["seconds"] for report in reports)
    if paces := [pace for report in reports if (pace := report["pace"])]:
        run["pace"] = _slowest(paces)
    return run


def speeds(
    spec: Spec, runs: list[Run], outcomes: list[Outcome], known: dict[str, Any]
) -> dict[str, Any]:
    """The timed metrics. `known` are the trial's others."""
    steps = sorted(seconds for outcome in outcomes for seconds in _steps_of(outcome))
    estimate = stats.in_the_long_run if "round" in runs[0] else stats.typical
    step_time = estimate([run["step_time_s"] for run in runs])
    metrics = {
        "step_time_s": step_time.value,
        "step_time_low_s": step_time.low,
        "step_time_high_s": step_time.high,
        **{f"latency_p{n}_s": stats.percentile(steps, n / 100) for n in (50, 90, 99)},
    }
    if spec.kind == "collectives":
        for name in ("algorithm", "bus"):
            metrics[f"{name}_bytes_per_s"] = known[f"{name}_bytes"] / step_time.value
    else:
        metrics |= _rates(spec, step_time.value, known)
    if spec.kind == "script":
        gaps = (max(r["between_steps_s"] for r in outcome.by_rank) for outcome in outcomes)
        metrics["between_steps_s"] = median(gaps)
    if spec.sees_the_model:
        metrics["input_wait_s"] = median(run["input_wait_s"] for run in runs)
        metrics |= _phases(spec, outcomes)
    return metrics


def seconds_of_a_run(spec: Spec, trial: Trial) -> float:
    """About how long one more would take, going by its last."""
    run = trial.runs[-1]
    steps = spec.measure.warmup + run.get("steps", spec.measure.steps)
    ready = run.get("setup_time_s", 0.0) + run.get("capture_time_s", 0.0)
    return ready + steps * run["step_time_s"]


def untimed(metrics: dict[str, Any]) -> dict[str, Any]:
    """What is not in `METRICS` is a phase of inference that the workload named, and timed."""
    return {k: value for k, value in metrics.items() if k in METRICS and not METRICS[k].is_timed}


def warnings(
    spec: Spec, runs: list[Run], outcomes: list[Outcome], metrics: dict[str, Any]
) -> list[str]:
    times = sorted(run["step_time_s"] for run in runs)
    differ = times[-1 - len(times) // 5] > _NOISY_SPREAD * times[len(times) // 5]
    holds = {
        "shared": any(outcome.shared_cores for outcome in outcomes),
        # Rounds have made up for the noise already.
        "noisy": differ and "round" not in runs[0],
        "warming": sum(_is_warming(_steps_of(one)) for one in outcomes) > len(runs) / 2,
        "short": spec.kind in ("script", "command") and bool(spec.measure.min_seconds),
        "mfu": (metrics.get("mfu") or 0) > 1,
    }
    return [text for name, text in _WARNINGS.items() if holds[name]]


def without_warnings(notes: list[str]) -> list[str]:
    return [note for note in notes if note not in _WARNINGS.values()]


def _by_rank(outcome: Outcome) -> list[list[float]]:
    reports: list[TimedReport] = outcome.by_rank
    return [report["step_times_s"] for report in reports if report["step_times_s"]]


def _steps_of(outcome: Outcome) -> list[float]:
    """Each as long as its slowest rank took."""
    return [max(ranks) for ranks in zip(*_by_rank(outcome), strict=False)]


def _slowest(paces: list[Pace]) -> Pace:
    """Of the ranks, in each stretch of steps."""
    stretches = [
        {name: round(max(rank[name] for rank in ranks), 9) for name in ranks[0]}
        for ranks in zip(*(pace["stretches"] for pace in paces), strict=True)
    ]
    return {"busy": round(max(pace["busy"] for pace in paces), 3), "stretches": stretches}


def _rates(spec: Spec, step_time: float, metrics: dict[str, Any]) -> dict[str, Any]:
    rate, tokens = metrics["samples_per_step"] / step_time, metrics.get("tokens_per_sample")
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
