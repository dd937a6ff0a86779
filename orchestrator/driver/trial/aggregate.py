"""From a trial's runs to its row. Every function here returns a new row and changes nothing."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, cast

from orchestrator.core.metrics import METRICS
from orchestrator.core.reports import Analysis, MeasureReport, TimedReport
from orchestrator.core.results import NOT_SURE
from orchestrator.core.spec import Point, Spec
from orchestrator.core.task import Failure, Outcome
from orchestrator.core.trial import Trial
from orchestrator.driver.trial import diagnosis, timing
from orchestrator.driver.verify.verdict import Verdict


@dataclass
class Evidence:
    """What has been found out about one trial."""

    # All its own runs, and those of them that were timed to their end.
    outcomes: list[Outcome] = field(default_factory=list)
    timed: list[Outcome] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    verdict: Verdict | None = None
    failure: Failure | None = None
    # It was ended after one run.
    cut: bool = False
    # The round of each timed run, if it was measured in rounds.
    rounds: list[str] = field(default_factory=list)


def aggregate(point: Point, evidence: Evidence) -> Trial:
    spec = point.spec
    trial = Trial(
        spec.id, "ok", config=asdict(spec), choices=point.choices, position=point.position
    )
    if evidence.timed:
        trial = _described(trial, spec, evidence.timed[0].by_rank)
    if verdict := evidence.verdict:
        verification = {"errors": verdict.errors, "reason": verdict.reason, **verdict.details}
        trial = replace(trial, verified=verdict.verified, verification=verification)
        trial = noted(trial, *verdict.notes)
        if verdict.verified is None:
            trial = noted(trial, f"unverified: {verdict.reason}")
    if evidence.cut:
        trial = noted(replace(trial, stage="cut"), "cut short after one run, and not verified")
    trial = _with_runs(trial, spec, evidence)
    for first in (one.reports[0] for one in evidence.timed if "returned" in one.reports[0]):
        trial = _with_metrics(trial, {"returned": first["returned"]})
    if trial.runs and spec.profile and spec.sees_the_model:
        reports: list[MeasureReport] = evidence.timed[0].by_rank
        if profiles := [found for report in reports if (found := _analysis(report)["profile"])]:
            trial = replace(trial, profile=diagnosis.summarise(spec, profiles, trial.metrics))
    return trial


def remeasured(trial: Trial, spec: Spec, evidence: Evidence) -> Trial:
    """The runs that chose a finalist do not count for it."""
    if evidence.failure is None:
        trial = replace(trial, earlier_runs=[*trial.earlier_runs, *trial.runs], stage="final")
    return _with_runs(without_doubt(trial), spec, evidence)


def without_doubt(trial: Trial) -> Trial:
    return replace(trial, notes=[note for note in trial.notes if not note.startswith(NOT_SURE)])


def with_payback(trial: Trial, eager_step_time: float) -> Trial:
    """The steps after which capturing has saved the time that it took; None for never."""
    saved = eager_step_time - trial.metrics["step_time_s"]
    steps = math.ceil(trial.metrics["capture_time_s"] / saved) if saved > 0 else None
    return _with_metrics(trial, {"payback_steps": steps})


def without_payback(trial: Trial, eager_status: str) -> Trial:
    note = f"no payback figure: the eager run ended as {eager_status}"
    return noted(_with_metrics(trial, {"payback_steps": None}), note)


def as_largest(trial: Trial, value: int, note: str) -> Trial:
    return noted(_with_metrics(trial, {"largest_that_fits": value}), note)


def noted(trial: Trial, *notes: str) -> Trial:
    return replace(trial, notes=[*trial.notes, *notes])


def _with_metrics(trial: Trial, metrics: dict[str, Any]) -> Trial:
    return replace(trial, metrics=trial.metrics | metrics)


def _with_runs(trial: Trial, spec: Spec, evidence: Evidence) -> Trial:
    """In place of any earlier timing. A trial that failed has none, whatever its runs took."""
    environment, notes = dict(trial.environment), timing.without_warnings(trial.notes)
    for outcome in evidence.outcomes:
        if outcome.machines:
            environment.setdefault("machines", outcome.machines)
        if outcome.retries:
            notes.append(f"a run was retried {outcome.retries}x after losing a node or its agent")
    if timed := evidence.timed:
        environment["neighbours"] = sorted({id_ for one in timed for id_ in one.neighbours})
    trial = replace(trial, environment=environment, notes=notes, sources=evidence.sources)
    if failure := evidence.failure:
        metrics = timing.untimed(trial.metrics)
        return replace(
            trial, status=failure.status, error=failure.message, metrics=metrics, runs=[]
        )
    runs = [timing.run_of(spec, outcome) for outcome in timed]
    for run, name in zip(runs, evidence.rounds, strict=False):
        run["round"] = name
    speeds = timing.speeds(spec, runs, timed, trial.metrics)
    trial = _with_metrics(replace(trial, runs=runs), speeds)
    return noted(trial, *timing.warnings(spec, runs, timed, trial.metrics))


def _described(trial: Trial, spec: Spec, reports: list[TimedReport]) -> Trial:
    """All that the first run tells, speed aside."""
    metrics: dict[str, Any] = {}
    if spec.kind != "collectives":
        metrics["samples_per_step"] = spec.samples_per_step
    if reported := _by_name([report["reported"] for report in reports]):
        metrics["reported"] = {name: fmean(values) for name, values in reported.items()}
    for name, values in _by_name([report["metrics"] for report in reports]).items():
        metrics[name] = METRICS[name].combine(values)
    losses = (report["losses"] for report in reports if report["losses"])
    trial = replace(
        trial,
        environment=dict(reports[0]["environment"]),
        notes=list(dict.fromkeys(note for report in reports for note in report["notes"])),
        losses=[fmean(step) for step in zip(*losses, strict=False)],
        metrics=metrics,
    )
    if not spec.sees_the_model:
        return trial
    return _of_a_model(trial, spec, cast(list[MeasureReport], reports))


def _of_a_model(trial: Trial, spec: Spec, reports: list[MeasureReport]) -> Trial:
    analyses, caches = list(map(_analysis, reports)), [r["capture"]["cache"] for r in reports]
    metrics: dict[str, Any] = {
        "setup_time_s": max(report["setup_s"] for report in reports),
        "capture_time_s": max(report["capture"]["seconds"] for report in reports),
        "capture_cache": "cold" if "cold" in caches else caches[0],
    }
    metrics |= _fed(spec, analyses)
    if joules := trial.metrics.get("joules_per_sample"):  # ranks reckon with batch_size
        metrics["joules_per_sample"] = joules * spec.samples_per_step / metrics["samples_per_step"]
    counts = [flops for analysis in analyses if (flops := analysis["flops"]) is not None]
    for kind in ("model", "executed", "elementwise"):
        total = sum(count[kind] for count in counts)
        metrics[f"{kind}_flops_per_step"] = total if len(counts) == len(analyses) else None
    metrics |= max((one["memory"] for one in analyses), key=lambda m: m["peak_memory_bytes"])
    metrics |= {
        "peak_flops": sum(analysis["peak"]["flops"] for analysis in analyses),
        "peak_bandwidth": sum(analysis["peak"]["bandwidth"] for analysis in analyses),
        "peak_source": analyses[0]["peak"]["source"],
    }
    return _with_metrics(replace(trial, capture_used=reports[0]["capture"]["name"]), metrics)


def _fed(spec: Spec, analyses: list[Analysis]) -> dict[str, Any]:
    """Whole numbers stay whole."""
    samples = fmean(analysis["samples"] for analysis in analyses)
    tokens = [count for analysis in analyses if (count := analysis["tokens"]) is not None]
    means = {
        "samples_per_step": samples * spec.replicas,
        "tokens_per_sample": fmean(tokens) / samples if tokens else None,
    }
    return {k: round(v) if v and math.isclose(v, round(v)) else v for k, v in means.items()}


def _analysis(first_run: MeasureReport) -> Analysis:
    return cast(Analysis, first_run["analysis"])


def _by_name(by_rank: list[dict[str, Any]]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for values in by_rank:
        for name, value in values.items():
            found[name].append(value)
    return found
