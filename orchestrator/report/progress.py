"""Live progress on standard error: a line per finished trial, and a status line on a terminal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from orchestrator.core import units
from orchestrator.core.spec import Point, settings_of
from orchestrator.core.task import Finished, Placed, Waiting
from orchestrator.core.trial import Trial
from orchestrator.host.redaction import redact
from orchestrator.report import labels

_ACTIVITIES = {
    "probe": "verifying",
    "reference": "the reference",
    "curve": "the reference's losses",
    "masks": "checking dropout",
    "plan": "planning",
}


class Progress:
    def __init__(self, console: Console, live: Live | None) -> None:
        self._console, self._live = console, live
        self._labels: dict[str, str] = {}
        self._active: dict[str, str] = {}
        self._keys: Sequence[str] = ()
        self._done = 0
        # Unknown in a search.
        self._of_total = ""

    def begin(self, points: Sequence[Point], resumed: int) -> None:
        self._keys = labels.varying([_settings(point) for point in points])
        for point in points:
            self.introduce(point)
        self._done, self._of_total = resumed, f"/{len(points)}"
        stored = f", {resumed} already stored" if resumed else ""
        self.say(f"{units.several(len(points), 'trial')}{stored}")

    def begin_search(self, keys: Sequence[str], resumed: int) -> None:
        self._keys, self._done = keys, resumed
        if resumed:
            self.say(f"{resumed} already stored")

    def introduce(self, point: Point) -> None:
        self._labels[point.spec.id] = labels.label(_settings(point), self._keys) or "trial"

    def task_event(self, event: Placed | Waiting | Finished) -> None:
        task = event.task
        label = self._labels.get(
            task.spec.id, "another configuration" if task.subject else "for comparison"
        )
        if isinstance(event, Finished):
            self._active.pop(task.name, None)
        elif isinstance(event, Placed):
            doing = _ACTIVITIES.get(task.kind, f"run {task.repeat + 1}")
            self._active[task.name] = f"{label}: {doing}"
        else:
            if not self._live:
                self.say(f"{label}: {event.reason}")
            self._active[task.name] = f"{label}: {event.reason}"
        if self._live:
            lines = [f"{self._done}{self._of_total} done", *self._active.values()]
            self._live.update(Text(units.printable("\n  ".join(lines)), "dim"), refresh=True)

    def trial_finished(self, trial: Trial) -> None:
        self._done += 1
        if trial.status != "ok":
            detail = trial.error
        elif speed := trial.metrics.get("samples_per_s"):
            detail = f"{units.rate(speed)} samples/s"
        else:
            detail = (
                f"{units.seconds(trial.metrics['step_time_s'])} a call" if trial.runs else "planned"
            )
        position = f"[{self._done}{self._of_total}]"
        self.say(f"{position} {self._labels[trial.id]}: {trial.status}, {detail}")

    def say(self, message: str) -> None:
        self._console.print(Text(units.printable(message)), soft_wrap=True)


def _settings(point: Point) -> dict[str, Any]:
    return settings_of(redact(asdict(point.spec)), point.choices)


@contextmanager
def showing_progress(*, quiet: bool) -> Iterator[Progress]:
    console = Console(stderr=True, quiet=quiet, force_jupyter=False)
    if quiet or not console.is_terminal:
        yield Progress(console, None)
        return
    # Redrawn on events only: a refresh thread would take time from the cores being measured.
    with Live(Text("starting", "dim"), console=console, auto_refresh=False, transient=True) as live:
        live.refresh()
        yield Progress(console, live)
