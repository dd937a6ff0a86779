"""The two kinds of chart. Bars are plain HTML, so that their labels wrap and never shrink."""

import html
from dataclasses import dataclass, field
from typing import Any

MOST_BARS = 12
BEST, OTHER, GUIDE = "#12855f", "#5b84c4", "#8a919c"


@dataclass
class Bar:
    label: str
    figure: str
    # Stacked, in the order of the chart's `parts`.
    lengths: list[float]
    low: float | None = None
    high: float | None = None
    # "best", "failed" or nothing.
    kind: str = ""


@dataclass
class Bars:
    id: str
    title: str
    caption: str
    bars: list[Bar]
    parts: list[str] = field(default_factory=list)
    # Where a line is drawn across the bars.
    mark: float | None = None

    def percent(self, length: float) -> float:
        """Of the full width. A very wide interval runs off the end, to leave the bars room."""
        longest = max(self.mark or 0, *(sum(bar.lengths) for bar in self.bars))
        full = min(1.5 * longest, max(longest, *(bar.high or 0 for bar in self.bars)))
        return round(min(100, 100 * length / (full or 1)), 2)


@dataclass
class Plot:
    """Drawn by Plotly."""

    id: str
    title: str
    caption: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any]

    @property
    def figure(self) -> dict[str, Any]:
        return {"data": self.traces, "layout": self.layout}


Chart = Bars | Plot


def axes(
    across: str, up: str, *, x: Any = None, y: Any = None, legend: bool = False
) -> dict[str, Any]:
    return {
        "xaxis": {"title": {"text": across}, **(x or {})},
        "yaxis": {"title": {"text": up}, **(y or {})},
        "showlegend": legend,
    }


def escaped(label: str) -> str:
    """Plotly reads a subset of HTML in every label."""
    return html.escape(label, quote=False)


def first_of(shown: int, total: int) -> str:
    return f"The first {shown} of {total:,}. " if shown < total else ""


def speed_against_memory(points: list[tuple[str, str, float, float]], speed: str) -> list[Plot]:
    """Each point is a row's number, label, bytes and speed. The first is the best."""
    if len(points) < 2:
        return []
    # Backwards, so that the best is drawn on top.
    numbers, labels, sizes, speeds = zip(*points[:2000][::-1], strict=True)
    power = sum(max(sizes) > 2 * 1024**power for power in (2, 3))
    unit, size = ("KiB", "MiB", "GiB")[power], 1024 ** (power + 1)
    named = _far_apart(points[:MOST_BARS], max(sizes), max(speeds))
    trace = {
        "mode": "markers+text",
        "x": [one / size for one in sizes],
        "y": speeds,
        "text": [number if number in named else "" for number in numbers],
        "textposition": "middle right",
        "cliponaxis": False,
        "hovertext": list(map(escaped, labels)),
        "marker": {
            "color": [OTHER] * (len(numbers) - 1) + [BEST],
            "size": 10 if len(numbers) < 100 else 5,
        },
    }
    across, up = ({"range": [0, 1.15 * most]} for most in (max(sizes) / size, max(speeds)))
    layout = axes(f"peak memory of a rank, {unit}", speed, x=across, y=up)
    caption = "Up and left is better. Point at a dot for its name."
    return [Plot("memory", "Speed against memory", caption, [trace], layout)]


def _far_apart(
    points: list[tuple[str, str, float, float]], width: float, height: float
) -> set[str]:
    """The numbers that can be written beside their points without covering one another."""
    taken: dict[str, tuple[float, float]] = {}
    for number, _, x, y in points:
        if all(abs(x - u) > width / 7 or abs(y - v) > height / 16 for u, v in taken.values()):
            taken[number] = x, y
    return set(taken)
