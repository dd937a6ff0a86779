"""The report's charts, as Plotly figures. A chart with no data is left out."""

import html
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.core.results import Ranked
from orchestrator.core.trial import Trial
from orchestrator.report.scaling import Series

_MOST_BARS, _MOST_LINES, _MOST_POINTS, _LONGEST_LABEL = 15, 8, 2000, 44
_BEST, _OTHER, _GUIDE = "#12855f", "#5b84c4", "#8a919c"
_BY_ROW = {"type": "category", "autorange": "reversed", "dtick": 1}
_FROM_ZERO = {"rangemode": "tozero"}


@dataclass
class Panel:
    id: str
    title: str
    caption: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any]

    @property
    def figure(self) -> dict[str, Any]:
        return {"data": self.traces, "layout": self.layout}


def panels(results: Ranked, labels: list[str], series: list[Series]) -> list[Panel]:
    # Plotly reads a subset of HTML in every label.
    named = [
        (trial, f"#{number}", _text(label))
        for number, (trial, label) in enumerate(zip(results, labels, strict=True), 1)
        if trial.runs
    ]
    makers = (_throughput, _memory, _roofline, _phases, _steps)
    found = [panel for make in makers for panel in (make(named) if named else ())]
    return found[:1] + list(_scaling(series)) + found[1:]


_Named = list[tuple[Trial, str, str]]


def _throughput(named: _Named) -> Iterator[Panel]:
    metric, title = "samples_per_s", "samples/s"
    if metric not in named[0][0].metrics:
        metric, title = "bus_bytes_per_s", "bus bytes/s"
    bars = [entry for entry in named if metric in entry[0].metrics][:_MOST_BARS]
    rates = [trial.metrics[metric] for trial, _, _ in bars]

    def reach(end: str) -> list[float]:
        times = [
            (t.metrics["step_time_s"], t.metrics.get(f"step_time_{end}_s")) for t, _, _ in bars
        ]
        return [abs(r * a / (b or a) - r) for r, (a, b) in zip(rates, times, strict=True)]

    trace = {
        "type": "bar",
        "orientation": "h",
        "x": rates,
        "y": [number for _, number, _ in bars],
        "hovertext": [label for _, _, label in bars],
        "text": [label for _, _, label in bars],
        "textposition": "inside",
        "insidetextanchor": "start",
        "textangle": 0,
        "textfont": {"color": "white"},
        "marker": {"color": _colours(bars)},
        "error_x": {"array": reach("low"), "arrayminus": reach("high"), "thickness": 1.2},
    }
    some = f"The first {len(bars)} of {len(named):,}. " if len(bars) < len(named) else ""
    layout = _axes(title, "", y=_BY_ROW)
    yield Panel("throughput", "Throughput", f"{some}Whiskers are 95% intervals.", [trace], layout)


def _scaling(found: list[Series]) -> Iterator[Panel]:
    traces: list[dict[str, Any]] = []
    for series in found[:_MOST_LINES]:
        first = series.steps[0].trial.config["world_size"]
        traces.append(
            {
                "x": [step.trial.config["world_size"] / first for step in series.steps],
                "y": [step.speedup for step in series.steps],
                "name": _text(f"{series.kind}: {series.label}"[:_LONGEST_LABEL]),
                "hovertext": _text(series.label),
                "mode": "lines+markers",
            }
        )
    if traces:
        ends = [1, max(trace["x"][-1] for trace in traces)]
        ideal = {"x": ends, "y": ends, "name": "ideal", "mode": "lines"}
        traces.append(ideal | {"line": {"dash": "dot", "color": _GUIDE}})
        some = (
            f"The first {_MOST_LINES} of {len(found)} series. " if len(found) > _MOST_LINES else ""
        )
        caption = f"{some}Against the smallest world size of each."
        layout = _axes("times as many ranks", "speed-up", legend=True)
        yield Panel("scaling", "Scaling", caption, traces, layout)


def _memory(named: _Named) -> Iterator[Panel]:
    points = [e for e in named if e[0].metrics.get("peak_memory_bytes")][:_MOST_POINTS][::-1]
    if len(points) > 1:
        trace = {
            "mode": "markers+text" if len(points) <= _MOST_BARS else "markers",
            "x": [trial.metrics["peak_memory_bytes"] / 2**20 for trial, _, _ in points],
            "y": [trial.metrics["samples_per_s"] for trial, _, _ in points],
            "text": [number for _, number, _ in points],
            "textposition": "top center",
            "cliponaxis": False,
            "hovertext": [f"{number} {label}" for _, number, label in points],
            "marker": {"color": _colours(points), "size": 10 if len(points) < 100 else 5},
        }
        layout = _axes("peak memory of a rank, MiB", "samples/s", x=_FROM_ZERO, y=_FROM_ZERO)
        yield Panel("memory", "Speed against memory", "Up and left is better.", [trace], layout)


def _roofline(named: _Named) -> Iterator[Panel]:
    trial, number, _ = named[0]
    placed = [op for op in trial.profile.get("operators", []) if op["intensity"]]
    if placed:
        ranks = trial.config["world_size"]
        peak, bandwidth = (trial.metrics[k] / ranks for k in ("peak_flops", "peak_bandwidth"))
        intensities, ridge = [op["intensity"] for op in placed], peak / bandwidth
        corners = [min(*intensities, ridge) / 3, ridge, max(*intensities, ridge) * 3]
        roof = {"x": corners, "y": [min(peak, x * bandwidth) for x in corners], "mode": "lines"}
        operators = {
            "mode": "markers",
            "x": intensities,
            "y": [op["flops"] / op["seconds"] for op in placed],
            "hovertext": [_text(op["name"]) for op in placed],
            "marker": {"color": _OTHER, "size": 9},
        }
        log = {"type": "log", "dtick": "D2", "minorloglabels": "complete", "exponentformat": "SI"}
        layout = _axes("FLOP/byte", "FLOP/s", x=log, y=log)
        caption = f"The longest operators of {number}, under one rank's peak."
        traces = [roof | {"line": {"color": _GUIDE}, "hoverinfo": "skip"}, operators]
        yield Panel("roofline", "Roofline", caption, traces, layout)


def _phases(named: _Named) -> Iterator[Panel]:
    bars = [entry for entry in named if entry[0].profile][:_MOST_BARS]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "x": [trial.profile["phases_s"].get(phase, 0) * 1e3 for trial, _, _ in bars],
            "y": [number for _, number, _ in bars],
        }
        for phase in dict.fromkeys(name for t, _, _ in bars for name in t.profile["phases_s"])
    ]
    if traces:
        layout = _axes("ms", "", y=_BY_ROW, legend=True) | {"barmode": "stack"}
        yield Panel("phases", "Where the time goes", "From a pass of its own.", traces, layout)


def _steps(named: _Named) -> Iterator[Panel]:
    trial, number, _ = named[0]
    runs = [run.get("rank_step_times_s", []) for run in trial.runs]
    by_rank = [[time * 1e3 for run in rank for time in run] for rank in zip(*runs, strict=False)]
    slowest = sorted(range(len(by_rank)), key=lambda rank: -sum(by_rank[rank]))[:_MOST_LINES]
    traces = [
        {"y": by_rank[rank][:_MOST_POINTS], "name": f"rank {rank}", "line": {"width": 1.3}}
        for rank in sorted(slowest)
    ]
    if traces:
        some = f" The {_MOST_LINES} slowest ranks." if len(by_rank) > _MOST_LINES else ""
        layout = _axes("timed step", "ms", y=_FROM_ZERO, legend=len(traces) > 1)
        yield Panel(
            "steps", "Step times per rank", f"{number}, run after run.{some}", traces, layout
        )


def _axes(
    across: str, up: str, *, x: Any = None, y: Any = None, legend: bool = False
) -> dict[str, Any]:
    return {
        "xaxis": {"title": {"text": across}, **(x or {})},
        "yaxis": {"title": {"text": up}, **(y or {})},
        "showlegend": legend,
    }


def _colours(named: _Named) -> list[str]:
    return [_BEST if number == "#1" else _OTHER for _, number, _ in named]


def _text(label: str) -> str:
    return html.escape(label, quote=False)
