"""Turns the ranks' reports into a trial's numbers. docs/metrics.md defines each."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from orchestrator.core.collectives import busiest
from orchestrator.core.spec import Spec
from orchestrator.core.task import Outcome
from orchestrator.core.trial import Trial
from orchestrator.driver.trial import diagnosis


def describe(trial: Trial, spec: Spec, first: Outcome) -> None:
    """All that the first run tells, speed aside."""
    reports = first.by_rank
    trial.environment |= reports[0]["environment"]
    trial.notes += dict.fromkeys(note for report in reports for note in report["notes"])
    losses = (report["losses"] for report in reports if report.get("losses"))
    trial.losses = [fmean(step) for step in zip(*losses, strict=False)]
    if spec.kind != "collectives":
        trial.metrics["samples_per_step"] = spec.samples_per_step
    by_name = defaultdict(list)
    for report in reports:
        for name, value in report.get("reported", {}).items():
            by_name[name].append(value)
    if by_name:
        trial.metrics["reported"] = {name: fmean(values) for name, values in by_name.items()}
    if spec.kind == "model":
        _describe_the_model(trial, spec, reports)
    else:
        known = {name for report in reports for name in report["metrics"]}
        trial.metrics |= {n: max(r["metrics"].get(n, 0) for r in reports) for n in sorted(known)}


def _describe_the_model(trial: Trial, spec: Spec, reports: list[dict[str, Any]]) -> None:
    lead = reports[0]
    trial.capture_used = lead["capture"]["name"]
    trial.metrics |= {
        "tokens_per_sample": lead["tokens_per_sample"],
        "parameters": lead["parameters"],
        "setup_time_s": max(report["setup_s"] for report in reports),
        "capture_time_s": max(report["capture"]["seconds"] for report in reports),
        "capture_cache": _coldest([report["capture"]["cache"] for report in reports]),
    }
    for kind in ("model", "executed", "elementwise"):
        counts = [report["flops"] and report["flops"][kind] for report in reports]
        trial.metrics[f"{kind}_flops_per_step"] = None if None in counts else sum(counts)
    trial.metrics |= max((r["memory"] for r in reports), key=lambda m: m["peak_memory_bytes"])
    joules = [report["joules_per_step"] for report in reports]
    trial.metrics |= {
        "peak_flops": sum(report["peak"]["flops"] for report in reports),
        "peak_bandwidth": sum(report["peak"]["bandwidth"] for report in reports),
        "collectives": busiest([report["collectives"] for report in reports]),
        "peak_source": lead["peak"]["source"],
        "joules_per_sample": None if None in joules else sum(joules) / spec.samples_per_step,
    }


def add_profile(trial: Trial, spec: Spec, first: Outcome) -> None:
    profiles = [report["profile"] for report in first.by_rank]
    trial.profile = diagnosis.summarise(spec, profiles, trial.metrics)
    trial.profile["traces"] = [profile["trace"] for profile in profiles]


def _coldest(states: list[str | None]) -> str | None:
    return "cold" if "cold" in states else states[0]
