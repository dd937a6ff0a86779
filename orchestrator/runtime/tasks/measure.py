"""A timed run. Whatever could disturb the timing is done after it."""

import contextlib
import math
import time
from statistics import fmean

import torch

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.reports import Capture, MeasureReport
from orchestrator.core.task import Task
from orchestrator.runtime.backend import distributed, failures, inductor
from orchestrator.runtime.backend.device import device_at, synchronize
from orchestrator.runtime.backend.trees import shapes_of
from orchestrator.runtime.capture.graphs.replays import NEW_SHAPES
from orchestrator.runtime.instruments.inference import time_inference
from orchestrator.runtime.instruments.pace import measure_pace
from orchestrator.runtime.instruments.pacer import Pacer
from orchestrator.runtime.instruments.timing import Timing
from orchestrator.runtime.model.batches import digest_of
from orchestrator.runtime.tasks.analysis import analyse, analyse_lightly, read_instruments
from orchestrator.runtime.tasks.lengthen import lengthened
from orchestrator.runtime.trainer import Trainer

FEWEST_LOSSES = 5
_MOST_TIMING_ATTEMPTS = 4
_SHAPES_SAMPLED = 256
_NOTABLE_WAIT = 0.1


def measure(task: Task, device: torch.device, started: float, pacer: Pacer | None) -> MeasureReport:
    spec = task.spec
    trainer = Trainer(spec, device)
    trainer.feed  # noqa: B018  # starting a loader's workers is part of the set-up
    synchronize(device)
    setup_s = time.perf_counter() - started
    trainer.step.pause_checks()
    run = _Run(trainer)
    warmup = max(spec.measure.warmup, trainer.step.steps_to_settle)
    # Batches made after warm-up would take the step's memory, and make it fault in more.
    trainer.feed.prepare(range(warmup + spec.measure.steps))
    run.steps(warmup)
    captured = len(run.capturing)
    step_times, timed, waited = run.steps_without_capturing(spec.measure.steps)
    mostly_captured = len(run.capturing) - captured > len(timed) // 2
    if mostly_captured and task.repeat == 0 and trainer.step.records_each_shape:
        _check_shapes_recur(trainer)
    run.steps(FEWEST_LOSSES - trainer.steps_taken)
    losses, is_first, paced_seconds = run.losses(), task.repeat == 0, sum(step_times)
    # Before the further passes, whose number differs from run to run.
    reported = _reported(trainer) if is_first else {}
    passes = _Passes(trainer, timed, sum(step_times), waited)
    step_times = lengthened(step_times, spec.min_timed_seconds, passes.take, device)
    timing = Timing(timed, fmean(step_times), passes.notes)
    report = MeasureReport(
        setup_s=setup_s,
        step_times_s=step_times,
        input_wait_s=sum(passes.waits[: len(step_times) // len(timed)]) / len(step_times),
        losses=losses,
        capture=Capture(
            name=trainer.step.name,
            seconds=sum(max(0.0, spent - timing.step_time) for spent in run.capturing),
            cache=inductor.cache_state() if spec.compiles else None,
        ),
        environment=distributed.environment(device) | trainer.optimization.environment,
        reported=reported,
        notes=timing.notes,
        metrics={},
        pace=None,
        analysis=None,
        phases={},
    )
    if pacer:
        report["pace"] = measure_pace(trainer, _Run(trainer).steps, timed, paced_seconds, pacer)
    if is_first:
        _check_replays(trainer, timed.start)
        timing.notes += trainer.layout.notes + trainer.step.notes()
        if task.analysis_failed:
            report["analysis"] = analyse_lightly(trainer, timing, task.analysis_failed)
        else:
            with failures.analysing():
                report["metrics"] = read_instruments(trainer, timing)
                report["analysis"] = analyse(trainer, timing)
    # Last, so that a cache of keys and values is not in the step's memory.
    report["phases"] = time_inference(trainer, timing.notes)
    return report


def _check_shapes_recur(trainer: Trainer) -> None:
    """Timing the same batches again says nothing of a training in which no shape comes twice."""
    feed, steps = trainer.new_feed(), range(-(-_SHAPES_SAMPLED // trainer.spec.accumulation))
    shapes = [shapes_of(batch) for step in steps for batch in feed.take(step)]
    later = shapes[len(shapes) // 2 :]
    if len(set(later) - set(shapes[: len(shapes) // 2])) > len(later) // 2:
        raise InvalidTrial(
            f"capture={trainer.step.name} records each shape of batch, and the first "
            f"{len(shapes)} batches come in {len(set(shapes))}. {NEW_SHAPES}"
        )


def _check_replays(trainer: Trainer, step: int) -> None:
    """The check that a user's loop makes now and then, which the timed steps went without."""
    if trainer.step.records_each_shape:
        trainer.step.resume_checks()
        with trainer.rewound(step):
            trainer.advance()
        trainer.step.pause_checks()


def _reported(trainer: Trainer) -> dict[str, float]:
    if (metrics := trainer.workload.metrics) is None:
        return {}
    modes = {module: module.training for module in trainer.model.modules()}
    found = {str(name): float(value) for name, value in metrics(trainer.model).items()}
    for module, trains in modes.items():  # an evaluation may leave dropout off
        module.training = trains
    return found


class _Passes:
    """The timed batches again, with the schedule held.

    New batches would make the losses, the counts and the shapes depend on the machine's speed.
    """

    def __init__(self, trainer: Trainer, timed: range, seconds: float, waited: float) -> None:
        self._trainer, self._timed = trainer, timed
        self._waits_much = waited > _NOTABLE_WAIT * seconds
        # For the data, in each pass.
        self.waits = [waited]
        self.notes: list[str] = []

    def take(self) -> list[float] | None:
        trainer, timed = self._trainer, self._timed
        loader, run = trainer.data.loader, _Run(trainer)
        if loader and loader.is_stream and len(self.waits) == 1 and not self._starts_again():
            return self._refuse("its stream does not give the same batches again")
        # Making batches leaves the caches cold, and a loader's workers have to get ahead.
        start = 0 if loader else max(0, timed.start - 1)
        with trainer.rewound(start):
            trainer.feed.prepare(range(start, timed.stop))
            run.steps(timed.start - start)
            before = trainer.feed.waited
            durations = run.steps(len(timed))
            self.waits.append(trainer.feed.waited - before)
        if self._waits_much and self.waits[-1] < self.waits[0] / 2:
            return self._refuse("its data comes much faster the second time")
        if not run.is_finite():
            return self._refuse("its loss does not stay finite")
        return self._refuse("it captures or compiles again") if run.capturing else durations

    def _starts_again(self) -> bool:
        first, second = (digest_of(self._trainer.new_feed().take(0)) for _ in range(2))
        return all(distributed.gathered(first == second))

    def _refuse(self, reason: str) -> list[float] | None:
        self.notes.append(f"its runs are shorter than measure.min_seconds, since {reason}")
        return None


class _Run:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._losses: list[torch.Tensor] = []
        # The durations of the steps that captured or compiled something.
        self.capturing: list[float] = []

    def steps(self, count: int) -> list[float]:
        """Takes `count` steps and returns their durations."""
        trainer = self._trainer
        end = trainer.steps_taken + count
        durations = []
        while trainer.steps_taken < end:
            prepared = trainer.feed.prepare(range(trainer.steps_taken, end))
            durations += self._back_to_back(distributed.all_min(prepared, trainer.device))
        return durations

    def steps_without_capturing(self, count: int) -> tuple[list[float], range, float]:
        """Takes the same batches again if a new shape was captured or compiled among them.

        Also gives the steps, and the wait.
        """
        trainer = self._trainer
        timed = range(trainer.steps_taken, trainer.steps_taken + count)
        for attempt in range(_MOST_TIMING_ATTEMPTS):
            kept = len(self._losses)
            with trainer.rewound(timed.start) if attempt else contextlib.nullcontext():
                captured, waited = len(self.capturing), trainer.feed.waited
                durations = self.steps(count)
                waited = trainer.feed.waited - waited
            if attempt:
                del self._losses[kept:]  # they are no part of the curve that other trials have
            if distributed.all_min(len(self.capturing) == captured, trainer.device):
                return durations, timed, waited
        raise InvalidTrial(
            f"capture={trainer.step.name} was still capturing or compiling after "
            f"{_MOST_TIMING_ATTEMPTS} passes over the timed steps; capture=harvest does not depend "
            "on the model's shapes or Python values"
        )

    def is_finite(self) -> bool:
        return not self._losses or bool(torch.stack(self._losses).isfinite().all())

    def losses(self) -> list[float]:
        values = torch.stack(self._losses).tolist() if self._losses else []
        for step, value in enumerate(values):
            if not math.isfinite(value):
                raise OrchestratorError(f"the loss is {value} at step {step}")
        return values

    def _back_to_back(self, count: int) -> list[float]:
        trainer, clock = self._trainer, device_at(self._trainer.device).clock()
        keep = self._losses.append if trainer.layout.returns_loss else lambda output: None
        captures = [trainer.step.captures]
        clock.mark()
        for _ in range(count):
            keep(trainer.advance())
            captures.append(trainer.step.captures)
            clock.mark()
        durations = clock.intervals()
        self.capturing += [t for i, t in enumerate(durations) if captures[i + 1] != captures[i]]
        return durations
