"""Progress on standard error: a line for each finished trial, what is running, and the time left.

A terminal shows what is running in place. A log gets it as a line, now and then.
"""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from orchestrator.core import units
from orchestrator.core.settings import settings_of
from orchestrator.core.spec import Point
from orchestrator.core.task import Finished, Placed, Task, Waiting
from orchestrator.core.trial import Trial
from orchestrator.host.redaction import redact
from orchestrator.report import labels
from orchestrator.report.forecast import Forecast

_ACTIVITIES = {
    "probe": "verifying",
    "reference": "running the reference",
    "curve": "running the reference's losses",
    "masks": "checking dropout",
    "plan": "planning",
}
# Seldom, since drawing takes time from the cores that are being measured.
_REDRAW_SECONDS = 2.0
# A log that has been silent for so long gets a line.
_SILENT_SECONDS = 20.0
_MOST_SHOWN = 8


class Progress:
    def __init__(self, console: Console, live: Live | None) -> None:
        self._console, self._live = console, live
        self._labels: dict[str, str] = {}
        # What each task is doing, and since when.
        self._active: dict[str, tuple[str, float]] = {}
        self._keys: Sequence[str] = ()
        self._done = 0
        # Unknown in a search.
        self._of_total = ""
        self._forecast = Forecast()
        self._state: str | None = "starting"
        self._spoke = time.monotonic()
        self._lock = threading.RLock()

    def begin(self, points: Sequence[Point], resumed: int) -> None:
        self._keys = labels.varying([_settings(point) for point in points])
        for point in points:
            self.introduce(point)
        self._done, self._of_total, self._state = resumed, f"/{len(points)}", None
        self._forecast.expect(len(points) - resumed)
        stored = f", {resumed} already stored" if resumed else ""
        self.say(f"{units.several(len(points), 'trial')}{stored}")

    def begin_search(self, keys: Sequence[str], resumed: int) -> None:
        self._keys, self._done, self._state = keys, resumed, None
        if resumed:
            self.say(f"{resumed} already stored")

    def introduce(self, point: Point) -> None:
        self._labels[point.spec.id] = labels.label(_settings(point), self._keys) or "trial"

    def ends_by(self, deadline: float) -> None:
        """A time of `time.monotonic`."""
        self._forecast.deadline = deadline

    def measuring_on(self, state: str) -> None:
        self._state = state

    def task_event(self, event: Placed | Waiting | Finished) -> None:
        task = event.task
        with self._lock:
            if isinstance(event, Finished):
                self._active.pop(task.name, None)
                self._forecast.task_finished(task, is_a_trials=task.spec.id in self._labels)
            else:
                doing = event.reason if isinstance(event, Waiting) else _activity(task)
                text = f"{self._label_of(task)}: {doing}"
                self._active[task.name] = text, time.monotonic()
                if isinstance(event, Waiting) and not self._live:
                    self.say(text)
            self.refresh()

    def trial_finished(self, trial: Trial) -> None:
        if trial.status != "ok":
            detail = trial.error
        elif speed := trial.metrics.get("samples_per_s"):
            detail = f"{units.rate(speed)} samples/s"
        else:
            detail = (
                f"{units.seconds(trial.metrics['step_time_s'])} a call" if trial.runs else "planned"
            )
        with self._lock:
            self._done += 1
            self._forecast.trial_finished(trial.id)
            position, left = f"[{self._done}{self._of_total}]", self._time_left()
            line = f"{position} {self._labels[trial.id]}: {trial.status}, {detail}"
            self.say(f"{line} ({left})" if left and trial.status == "ok" else line)

    def say(self, message: str) -> None:
        with self._lock:
            self._console.print(Text(units.printable(message)), soft_wrap=True)
            self._spoke = time.monotonic()

    def refresh(self) -> None:
        with self._lock:
            if self._live:
                self._live.update(
                    Text(units.printable("\n  ".join(self._status())), "dim"), refresh=True
                )
            elif time.monotonic() >= self._spoke + _SILENT_SECONDS:
                self.say("... " + "; ".join(self._status()))

    def _label_of(self, task: Task) -> str:
        if task.kind in ("reference", "curve"):
            return self._labels.get(task.spec.id, "verification")
        unnamed = "another configuration" if task.subject else "for comparison"
        return self._labels.get(task.spec.id, unnamed)

    def _status(self) -> list[str]:
        summary = [self._state or f"{self._done}{self._of_total} done", self._time_left()]
        now, active = time.monotonic(), list(self._active.values())
        lines = [f"{text} ({_duration(now - since)})" for text, since in active[:_MOST_SHOWN]]
        if len(active) > _MOST_SHOWN:
            lines.append(f"and {len(active) - _MOST_SHOWN} more")
        return [", ".join(filter(None, summary)), *lines]

    def _time_left(self) -> str | None:
        if (deadline := self._forecast.deadline) < math.inf:
            left = deadline - time.monotonic()
            return f"up to {_duration(left)} left" if left >= 1 else "finishing"
        seconds = self._forecast.seconds_left()
        if seconds is None or seconds < 1:
            return None
        return f"about {_duration(seconds)} left at this pace"


def _activity(task: Task) -> str:
    if task.kind != "measure":
        return _ACTIVITIES[task.kind]
    if task.repeat == 0 and task.spec.compiles:
        return "compiling, then run 1"
    return f"run {task.repeat + 1}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _settings(point: Point) -> dict[str, Any]:
    return settings_of(redact(asdict(point.spec)), point.choices)


@contextmanager
def showing_progress(*, quiet: bool) -> Iterator[Progress]:
    console = Console(stderr=True, quiet=quiet, force_jupyter=False)
    if quiet:
        yield Progress(console, None)
        return
    live = (
        Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
    )
    progress, ended = Progress(console, live), threading.Event()

    def keep_refreshing() -> None:
        while not ended.wait(_REDRAW_SECONDS):
            progress.refresh()

    with live or nullcontext():
        progress.refresh()
        (thread := threading.Thread(target=keep_refreshing, daemon=True)).start()
        try:
            yield progress
        finally:
            ended.set()
            thread.join()
