"""The ranked table of a sweep."""

from collections.abc import Iterable

from orchestrator.core import stats, units
from orchestrator.core.collectives import sent_bytes
from orchestrator.core.metrics import METRICS, described
from orchestrator.core.results import Ranked
from orchestrator.core.study import metric_of
from orchestrator.core.trial import Trial
from orchestrator.report.table import Column, Table
from orchestrator.report.variants import Variants

_RATES = ("samples_per_s", "bus_bytes_per_s")


def ranking(results: Ranked) -> Table:
    tied, front = ({trial.id for trial in trials} for trials in (results.ties, results.front))
    places = [
        f"{number}{'=' if trial.id in tied else ''}{'*' if trial.id in front else ''}"
        for number, trial in enumerate(results, 1)
    ]
    status = Column("status", list(map(_status, results)))
    best = results.best
    kinds = ["best" if t is best else "" if t.status == "ok" else "failed" for t in results]
    variants = Variants.of(results, results.baseline)
    return Table.of(places, variants, [status, *_figures(results)], kinds)


def _status(trial: Trial) -> str:
    if trial.verified:
        return f"{trial.status} ✓"
    # It ranks below slower rows, which would be a puzzle if it looked like them.
    return "ok (cut)" if trial.status == "ok" and trial.stage == "cut" else trial.status


def _figures(results: Ranked) -> Iterable[Column]:
    sought = [goal.metric for goal in results.study.goals]
    by_trial = [trial.metrics for trial in results]
    for name in (name for name in sought if not described(name).title):
        values = [metric_of(metrics, name) for metrics in by_trial]
        yield Column(name, ["" if v is None else described(name).show(v) for v in values], values)
    for metric in METRICS.values():
        if not metric.title or metric.name == "parameters":
            continue
        found = [metrics.get(metric.name) for metrics in by_trial]
        if any(value not in (None, {}) for value in found):
            yield Column(
                metric.title,
                ["" if value is None else metric.show(value) for value in found],
                [sent_bytes(value) if isinstance(value, dict) else value for value in found],
                "essential" if metric.name in (*_RATES, *sought) else "detail",
            )
        if metric.name in _RATES and any(found):
            margins = list(map(margin, results))
            yield Column("95%", ["" if m is None else plus_or_minus(m) for m in margins], margins)
        if metric.name == "samples_per_s" and sum(map(bool, found)) > 1:
            speedups = list(map(results.speedup, results))
            cells = ["" if one is None else times(one) for one in speedups]
            yield Column("speed-up", cells, [one and one.value for one in speedups])
    seconds = [metrics.get("capture_time_s") for metrics in by_trial]
    cells = [
        f"{units.seconds(time)} {metrics.get('capture_cache') or ''}".rstrip() if time else ""
        for time, metrics in zip(seconds, by_trial, strict=True)
    ]
    yield Column("ready in", cells, seconds, "detail")


def times(estimate: stats.Estimate) -> str:
    reach = "" if estimate.low is None else f" ({estimate.low:.2f}-{estimate.high:.2f})"
    return f"{estimate.value:.2f}x{reach}"


def plus_or_minus(share: float) -> str:
    return f"±{share:.1%}" if share < 1 else ">±100%"


def margin(trial: Trial) -> float | None:
    """Half the width of its step time's interval, as a share."""
    low, high = trial.metrics.get("step_time_low_s"), trial.metrics.get("step_time_high_s")
    return (high / low) ** 0.5 - 1 if low and high else None
