"""A step and its operators under one rank's peak rates."""

from collections.abc import Iterator
from typing import Any

from orchestrator.core.trial import Trial
from orchestrator.report import charts

_LOG = {"type": "log", "dtick": 1, "exponentformat": "SI", "minor": {"showgrid": False}}


def roofline(best: Trial, number: str, baseline: Trial | None) -> Iterator[charts.Plot]:
    """A captured step hides its operators, so the step as a whole is always drawn."""
    if not (own := _whole_step(best)):
        return
    ranks = best.config["world_size"]
    peak, bandwidth = (best.metrics[name] / ranks for name in ("peak_flops", "peak_bandwidth"))
    traces = [_points([own], f"the step of {number}", charts.BEST, "diamond", 14)]
    if baseline and baseline is not best and (theirs := _whole_step(baseline)):
        traces.append(_points([theirs], "the baseline's step", charts.GUIDE, "diamond", 12))
    placed = [op for op in best.profile.get("operators", []) if op["intensity"]]
    if placed:
        names = [charts.escaped(op["name"].removeprefix("aten::")[:30]) for op in placed]
        points = [(op["intensity"], op["flops"] / op["seconds"]) for op in placed]
        traces.append(
            _points(points, f"operators of {number}", charts.OTHER, "circle", 8)
            | {"hovertext": names, "text": names[:1], "mode": "markers+text"}
        )
    across, ridge = [x for trace in traces for x in trace["x"]], peak / bandwidth
    corners = [min(*across, ridge) / 4, ridge, max(*across, ridge) * 4]
    roof = {
        "x": corners,
        "y": [min(peak, x * bandwidth) for x in corners],
        "mode": "lines",
        "name": f"{best.metrics['peak_source']} peak",
        "line": {"color": charts.GUIDE},
    }
    caption = (
        "For one rank. Left of the bend, memory bandwidth is the limit. A step's bytes are an "
        "estimate: each tensor that it holds, read once and written once."
    )
    caption += "" if best.profile else " profile=true adds the operators."
    layout = charts.axes("FLOP/byte", "FLOP/s", x=_LOG, y=_LOG, legend=True)
    yield charts.Plot("roofline", "Roofline", caption, [roof, *traces], layout)


def _whole_step(trial: Trial) -> tuple[float, float] | None:
    """One rank's FLOPs for each byte, and for each second."""
    metrics = trial.metrics
    flops, held = metrics.get("executed_flops_per_step"), metrics.get("peak_memory_bytes")
    if not (flops and held and metrics.get("peak_flops") and metrics.get("peak_bandwidth")):
        return None
    flops /= trial.config["world_size"]
    # The peak holds one micro-batch's activations.
    moved = 2 * (held + metrics["activation_bytes"] * (trial.config["accumulation"] - 1))
    return flops / moved, flops / metrics["step_time_s"]


def _points(
    points: list[tuple[float, float]], name: str, colour: str, symbol: str, size: int
) -> dict[str, Any]:
    return {
        "x": [x for x, _ in points],
        "y": [y for _, y in points],
        "name": name,
        "mode": "markers",
        "textposition": "middle right",
        "marker": {"color": colour, "symbol": symbol, "size": size},
    }
