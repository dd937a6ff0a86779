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
    """Each point is a row's number, name, bytes and speed. The first is the best."""
    if len(points) < 2:
        return []
    numbers, names, sizes, speeds = zip(*points[:2000][::-1], strict=True)
    unit, size = ("GiB", 2**30) if max(sizes) > 2**31 else ("MiB", 2**20)
    trace = {
        "mode": "markers+text",
        "x": [one / size for one in sizes],
        "y": speeds,
        "text": [""] * (len(numbers) - MOST_BARS // 2) + list(numbers[-MOST_BARS // 2 :]),
        "textposition": "middle right",
        "cliponaxis": False,
        "hovertext": [f"{n} {escaped(name)}" for n, name in zip(numbers, names, strict=True)],
        "marker": {
            "color": [OTHER] * (len(numbers) - 1) + [BEST],
            "size": 10 if len(numbers) < 100 else 5,
        },
    }
    across, up = ({"range": [0, 1.15 * most]} for most in (max(sizes) / size, max(speeds)))
    layout = axes(f"peak memory of a rank, {unit}", speed, x=across, y=up)
    return [Plot("memory", "Speed against memory", "Up and left is better.", [trace], layout)]
