"""A timed run of a script. The script cannot be wound back, so the warm-up steps are analysed."""

import math
import os
import time
from dataclasses import asdict, replace
from statistics import fmean, median
from typing import Any

import torch

from orchestrator.core import units
from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.reports import Analysis, Capture, Profile, ScriptReport
from orchestrator.core.script import TrainingScript
from orchestrator.core.task import Task
from orchestrator.runtime.backend import distributed, inductor
from orchestrator.runtime.backend.device import Stepping, device_at
from orchestrator.runtime.flops.counter import Counter
from orchestrator.runtime.instruments.memory import parts_of
from orchestrator.runtime.instruments.operators import PROFILED_STEPS, profiling
from orchestrator.runtime.instruments.peaks import peak_of
from orchestrator.runtime.instruments.step_flops import uncounted_note
from orchestrator.runtime.script.settings import Settings
from orchestrator.runtime.tasks.script import census
from orchestrator.runtime.tasks.script.losses import Losses
from orchestrator.runtime.tasks.script.timed_steps import Seen, TimedSteps
from orchestrator.runtime.tasks.script.timeline import Event, Timeline, Training

# The first, the counted one, the one that captures, the weighed one, and one to settle.
FEWEST_WARMUP_STEPS = 5
_COUNTED_STEP = 1
# Steps that capture or compile are not timed. So many times the timed steps are tried.
_MOST_TRIES = 4
_NOTABLE_GAP = 0.25
_KINDS = ("model", "executed", "elementwise")


class Measurement:
    def __init__(self, task: Task, settings: Settings, losses: Losses, timeline: Timeline) -> None:
        self._spec, self._is_first = task.spec, task.repeat == 0
        self._settings, self._losses, self._timeline = settings, losses, timeline
        self._started, self._setup_s = time.perf_counter(), 0.0
        self._warmup = max(task.spec.measure.warmup, FEWEST_WARMUP_STEPS)
        self._curve_steps = self._warmup + task.spec.measure.steps
        self.steps_needed = self._curve_steps
        if self._is_first and task.spec.profile:
            self.steps_needed += PROFILED_STEPS
        self._choice = TimedSteps(task.spec.measure.steps)
        self._timed: list[int] = []
        self._capturing: list[int] = []
        self._captures = 0
        self._memory: dict[str, Any] = {}
        self._uncounted: list[str] = []
        self._operators: tuple[list[dict[str, Any]], int, str] | None = None

    @property
    def has_timed_steps(self) -> bool:
        return bool(self._timed)

    def steps(self) -> Stepping[None]:
        """It begins after the script's first step."""
        spec, settings = self._spec, self._settings
        self._setup_s = time.perf_counter() - self._started
        self._has_captured()
        yield from self._counting() if self._is_first else self._plain()
        yield from self._plain()
        yield from self._weighing() if self._is_first else self._plain()
        while settings.steps < self._warmup:
            yield from self._plain()
        settings.checks = False
        yield from self._timing()
        settings.checks = True
        if self._is_first and spec.profile:
            self._operators = yield from profiling(self._device)

    def take_what_there_is(self) -> None:
        """For a real job that has ended before it had enough timed steps."""
        steps = range(min(self._warmup, self._settings.steps - 1), self._settings.steps)
        self._timed = [step for step in steps if step and step not in self._capturing]

    def report(self) -> ScriptReport:
        spec, timeline, notes = self._spec, self._timeline, self._settings.notes()
        timed, times = [timeline.steps[number] for number in self._timed], timeline.times()
        if not any(event.trains for step in timed for event in step):
            raise OrchestratorError(
                "the script steps an optimizer, but no nn.Module is seen to be called and "
                "differentiated. A function under torch.compile hides its modules; turn that off"
            )
        training = Training(timed)

        def seconds(step: list[Event]) -> float:
            return sum(times[end] - times[start] for start, end in training.spans(step))

        step_times = list(map(seconds, timed))
        typical = fmean(step_times)
        between = median(
            max(0.0, times[step[-1].end] - times[timeline.steps[number - 1][-1].end] - own)
            for number, step, own in zip(self._timed, timed, step_times, strict=True)
        )
        if between > _NOTABLE_GAP * typical and os.environ.get("RANK", "0") == "0":
            notes.append(
                f"the script spends a further {units.seconds(between)} between steps, on work such "
                "as logging, which is not in the step time"
            )
        if len(timed) < spec.measure.steps:
            notes.append(f"the script ended after {units.several(len(timed), 'timed step')}")
        elif spec.profile and self._is_first and self._operators is None:
            notes.append("the script ended before it was profiled")
        notes += self._choice.notes()
        waits = [times[e.end] - times[e.start] for s in timed for e in s if training.is_input(e)]
        spent = (seconds(timeline.steps[number]) - typical for number in self._capturing if number)
        return ScriptReport(
            setup_s=self._setup_s,
            step_times_s=step_times,
            input_wait_s=sum(waits) / len(timed),
            between_steps_s=between,
            losses=self._finite_losses(),
            capture=Capture(
                name=spec.capture_mode.name,
                seconds=sum(max(0.0, extra) for extra in spent),
                cache=inductor.cache_state() if spec.compiles else None,
            ),
            environment=distributed.environment(self._device),
            reported={},
            notes=notes,
            metrics={"parameters": sum(weight.numel() for weight in self._model().parameters())},
            pace=None,
            analysis=self._analysis(timed, training, times, notes) if self._is_first else None,
            phases={},
        )

    @property
    def _device(self) -> torch.device:
        return self._timeline.device or torch.device("cpu")

    def _model(self) -> torch.nn.Module:
        return torch.nn.ModuleList(self._timeline.modules)

    def _timing(self) -> Stepping[None]:
        settings, choice = self._settings, self._choice
        limit = settings.steps + _MOST_TRIES * self._spec.measure.steps
        distributed.barrier(self._device)
        while count := min(choice.wanted, limit - settings.steps):
            if settings.steps + choice.missing > limit:
                break
            numbers, captured = range(settings.steps, settings.steps + count), []
            for _ in numbers:
                yield
                captured.append(self._has_captured())
            # Ranks agree only between rounds, since that would add to a step.
            sizes = [census.input_size(self._timeline.steps[number]) for number in numbers]
            by_rank = distributed.gathered(list(zip(sizes, captured, strict=True)))
            for number, *ranks in zip(numbers, *by_rank, strict=True):
                choice.seen.append(Seen(number, max(s for s, _ in ranks), any(c for _, c in ranks)))
            self._timed = [] if choice.missing else choice.numbers
            distributed.barrier(self._device)
        if choice.missing:
            raise InvalidTrial(
                f"capture={self._spec.capture_mode.name} was still capturing or compiling in "
                f"{len(self._capturing)} of the script's first {settings.steps} steps; pad the "
                "batches to fewer shapes, or use capture=harvest"
            )

    def _plain(self) -> Stepping[None]:
        yield
        self._has_captured()

    def _has_captured(self) -> bool:
        """In the step that has just ended."""
        before, self._captures = self._captures, self._settings.captures
        if before != self._captures:
            self._capturing.append(self._settings.steps - 1)
        return before != self._captures

    def _counting(self) -> Stepping[None]:
        counter = Counter()
        metering = self._timeline.metering(lambda: [asdict(counter.count)[k] for k in _KINDS])
        with metering, counter.watching():
            yield
        self._uncounted = counter.count.uncounted

    def _weighing(self) -> Stepping[None]:
        held, reserved = yield from device_at(self._device).peak_memory(self._model(), None)
        self._has_captured()
        parts = parts_of(self._model(), list(self._timeline.optimizers), held)
        self._memory = {"peak_memory_bytes": held, "peak_reserved_bytes": reserved} | parts

    def _finite_losses(self) -> list[float]:
        values = self._losses.values()[: self._curve_steps]
        for step, value in enumerate(values):
            if not math.isfinite(value):
                raise OrchestratorError(f"the loss is {value} at step {step}")
        return values

    def _analysis(
        self, timed: list[list[Event]], training: Training, times: list[float], notes: list[str]
    ) -> Analysis:
        batch_dim = TrainingScript.of(self._spec).batch_dim
        distributed.barrier(self._device)  # a peak is measured with the other ranks at rest
        return Analysis(
            samples=census.samples_per_step(
                timed, training, batch_dim, self._timeline.sequence_first
            ),
            tokens=census.tokens_per_step(timed),
            flops=self._flops(timed, training, notes),
            memory=self._memory or {"peak_memory_bytes": 0},
            peak=peak_of(replace(self._spec, precision=self._precision()), self._device),
            profile=self._profile(timed, training, times),
        )

    def _precision(self) -> str:
        return self._settings.own_precision or self._spec.precision

    def _flops(
        self, timed: list[list[Event]], training: Training, notes: list[str]
    ) -> dict[str, int] | None:
        step, readings = self._timeline.steps[_COUNTED_STEP], self._timeline.readings
        signed = [(1, *span) for span in training.spans(step)]
        signed += [(-1, event.start, event.end) for event in step if event.kind == "update"]
        sizes, counted = list(map(census.input_size, timed)), census.input_size(step)
        factor = fmean(sizes) / counted if counted else 1.0
        if set(sizes) != {counted} and os.environ.get("RANK", "0") == "0":
            notes.append("its inputs vary in size, so one step's FLOPs were scaled to their mean")
        notes += uncounted_note(self._uncounted)
        return {
            kind: round(factor * sum(s * (readings[b][i] - readings[a][i]) for s, a, b in signed))
            for i, kind in enumerate(_KINDS)
        }

    def _profile(
        self, timed: list[list[Event]], training: Training, times: list[float]
    ) -> Profile | None:
        if self._operators is None:
            return None
        phases = []
        for step in timed:
            spans = list(training.spans(step))
            seconds = dict.fromkeys(("data", "forward", "backward", "optimizer"), 0.0)
            for event in step:
                if any(start <= event.start and event.end <= end for start, end in spans):
                    phase = {"fetch": "data", "call": "forward", "update": "optimizer"}[event.kind]
                    seconds[phase] += times[event.end] - times[event.start]
            whole = sum(times[end] - times[start] for start, end in spans)
            phases.append(seconds | {"backward": whole - sum(seconds.values())})
        operators, launches, trace = self._operators
        return Profile(
            operators=operators,
            launches_per_step=launches,
            trace=trace,
            steps=phases,
            batch_s=0.0,
            modules=None,
        )
