"""The charts of a sweep. A chart with no data is left out."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from orchestrator.core import units
from orchestrator.core.metrics import METRICS
from orchestrator.core.results import Ranked
from orchestrator.core.trial import Trial
from orchestrator.report import charts
from orchestrator.report.charts import MOST_BARS, Bar, Bars, Chart, Plot, axes, escaped, first_of
from orchestrator.report.roofline import roofline
from orchestrator.report.scaling import Series
from orchestrator.report.table import Table

_MOST_LINES, _MOST_POINTS, _LONGEST_LEGEND = 8, 2000, 44


class _Row(NamedTuple):
    trial: Trial
    number: str
    label: str
    kind: str


def panels(results: Ranked, table: Table, series: list[Series]) -> list[Chart]:
    measured = ((index, trial) for index, trial in enumerate(results) if trial.runs)
    rows = [
        _Row(trial, f"#{index + 1}", table.label(index), table.kinds[index])
        for index, trial in islice(measured, _MOST_POINTS)
    ]
    if not rows:
        return []
    points = [
        (row.number, row.label, size, row.trial.metrics["samples_per_s"])
        for row in rows
        if (size := row.trial.metrics.get("peak_memory_bytes"))
    ]
    return [
        *_throughput(rows, sum(bool(trial.runs) for trial in results)),
        *_phases(rows),
        *roofline(rows[0].trial, rows[0].number, results.baseline),
        *_scaling(series),
        *charts.speed_against_memory(points, "samples/s"),
        *_steps(rows[0]),
    ]


def _throughput(rows: list[_Row], total: int) -> Iterator[Bars]:
    has_samples = "samples_per_s" in rows[0].trial.metrics
    metric = METRICS["samples_per_s" if has_samples else "bus_bytes_per_s"]
    bars = []
    for row in [row for row in rows if row.trial.metrics.get(metric.name)][:MOST_BARS]:
        metrics, rate = row.trial.metrics, row.trial.metrics[metric.name]
        times = (metrics.get(f"step_time_{end}_s") for end in ("high", "low"))
        low, high = (time and rate * metrics["step_time_s"] / time for time in times)
        bars.append(Bar(row.label, metric.show(rate), [rate], low, high, row.kind))
    if bars:
        caption = f"{first_of(len(bars), total)}Whiskers are 95% intervals."
        yield Bars("throughput", f"Throughput, {metric.title}", caption, bars)


def _phases(rows: list[_Row]) -> Iterator[Bars]:
    rows = [row for row in rows if row.trial.profile]
    phases = [row.trial.profile["phases_s"] for row in rows[:MOST_BARS]]
    parts = list(dict.fromkeys(name for one in phases for name in one))
    bars = [
        Bar(row.label, units.seconds(sum(one.values())), [one.get(part, 0) for part in parts])
        for row, one in zip(rows, phases, strict=False)
    ]
    if bars:
        caption = f"{first_of(len(bars), len(rows))}Profiled apart from the timed steps."
        yield Bars("phases", "Where a step's time goes", caption, bars, parts)


def _scaling(found: list[Series]) -> Iterator[Plot]:
    traces: list[dict[str, Any]] = []
    for series in found[:_MOST_LINES]:
        first, name = series.steps[0].trial.config["world_size"], f"{series.kind}: {series.label}"
        name = name if len(name) <= _LONGEST_LEGEND else f"{name[: _LONGEST_LEGEND - 1]}…"
        traces.append(
            {
                "x": [step.trial.config["world_size"] / first for step in series.steps],
                "y": [step.speedup for step in series.steps],
                "name": escaped(name),
                "hovertext": escaped(series.label),
                "mode": "lines+markers",
            }
        )
    if traces:
        factors = sorted({x for trace in traces for x in trace["x"]})
        ideal = {"x": factors, "y": factors, "name": "ideal", "mode": "lines"}
        caption = f"{first_of(len(traces), len(found))}Against the smallest world size of each."
        traces.append(ideal | {"line": {"dash": "dot", "color": charts.GUIDE}})
        layout = axes("times as many ranks", "speed-up", x={"tickvals": factors}, legend=True)
        yield Plot("scaling", "Scaling", caption, traces, layout)


def _steps(row: _Row) -> Iterator[Plot]:
    runs = [run.get("rank_step_times_s", []) for run in row.trial.runs]
    by_rank = [[time * 1e3 for run in rank for time in run] for rank in zip(*runs, strict=False)]
    slowest = sorted(range(len(by_rank)), key=lambda rank: -sum(by_rank[rank]))[:_MOST_LINES]
    traces = [
        {"y": by_rank[rank][:_MOST_POINTS], "name": f"rank {rank}", "line": {"width": 1.3}}
        for rank in sorted(slowest)
    ]
    if traces:
        caption = f"{first_of(_MOST_POINTS, len(by_rank[0]))}Its runs follow one another."
        caption += f" The {_MOST_LINES} slowest ranks." if len(by_rank) > _MOST_LINES else ""
        layout = axes("timed step", "ms", y={"rangemode": "tozero"}, legend=len(traces) > 1)
        yield Plot("steps", f"Step times of {row.number}", caption, traces, layout)
