"""Runs a script as this rank until a task has what it needs."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NoReturn

import torch

from orchestrator.core import units
from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.reports import Report
from orchestrator.core.script import RETURNED, TrainingScript, has_a_real_run
from orchestrator.core.task import Failure, Launch
from orchestrator.runtime.backend import distributed, failures, seeds
from orchestrator.runtime.backend.torch_private import run_exit_handlers
from orchestrator.runtime.script.loop import Loop, Observer
from orchestrator.runtime.script.running import run_as_main
from orchestrator.runtime.script.settings import Settings
from orchestrator.runtime.tasks.plan.gpu_kernels import GpuKernels
from orchestrator.runtime.tasks.plan.hollow import Hollow
from orchestrator.runtime.tasks.plan.script import ScriptTrace
from orchestrator.runtime.tasks.script.harmless import shield
from orchestrator.runtime.tasks.script.losses import Losses
from orchestrator.runtime.tasks.script.measure import Measurement
from orchestrator.runtime.tasks.script.probe import Curve, Probe
from orchestrator.runtime.tasks.script.ranks import Ranks
from orchestrator.runtime.tasks.script.timeline import Timeline

# More than any accumulation.
_MOST_PASSES_WITHOUT_A_STEP = 2048
_LINES_SHOWN, _LONGEST_LINE, _BYTES_READ = 8, 300, 2**14
_CONFIGS = (".py", ".yaml", ".yml", ".toml")
_NO_OPTIMIZER = "without stepping a torch.optim optimizer"

# It ends the process, with a report or an error, and the files of the user's that were read.
End = Callable[[Report | BaseException, list[str]], NoReturn]


class ScriptRun:
    """The process ends inside the script's own loop, so that no handler of the script runs."""

    def __init__(self, launch: Launch, end: End) -> None:
        task, self._launch, self._end = launch.task, launch, end
        self._spec = spec = task.subject or task.spec
        script, self._rank = TrainingScript.of(spec), int(launch.env["RANK"])
        self._invocation = script.invocation(spec, os.environ)
        is_last = (task.kind, task.repeat) == ("measure", spec.measure.repeats - 1)
        self._is_real = is_last and has_a_real_run(spec)
        self._read: set[str] = set()
        self._passes = 0
        self._settings = Settings(spec, self._refuse)
        self._losses = Losses(self._on_backward)
        self._ranks = Ranks(spec, self._invocation, self._refuse)
        self._timeline = Timeline(self._after_step)
        self._task: Measurement | Curve | ScriptTrace
        observer: Observer = self._timeline
        self._modes: list[AbstractContextManager[Any]] = []
        if task.kind == "plan":
            self._modes = [*[GpuKernels()] * spec.on_gpus, Hollow(has_real_group=True)]
            self._task = ScriptTrace(spec, self._settings, self._timeline)
        elif task.kind == "measure":
            self._task = Measurement(task, self._settings, self._losses, self._timeline)
        else:
            kind = Curve if task.kind == "curve" else Probe
            observer = self._task = kind(task, self._losses, self._after_step)
        self._loop = Loop(self._settings, observer)
        self._course = self._after_each_step()
        self._report: Any = None

    def run(self) -> NoReturn:
        scratch = str(self._launch.scratch)
        os.environ[RETURNED] = returned = f"{scratch}/returned-{self._rank}.json"
        if not self._is_real:
            self._read = shield(scratch).read
        self._loop.install()
        self._losses.install()
        try:
            with ExitStack() as stack:
                for mode in self._modes:
                    stack.enter_context(mode)
                self._run_script()
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                self._fail(error)
        if self._is_real:
            run_exit_handlers()
        if self._report is None and isinstance(self._task, Measurement):
            if self._is_real and not self._task.has_timed_steps:
                self._task.take_what_there_is()
            try:
                if self._task.has_timed_steps:
                    self._make_report()
            except Exception as error:
                self._fail(error)
        if self._report is None:
            self._fail(OrchestratorError(self._too_early()))
        if os.path.exists(returned):
            self._report["returned"] = json.loads(Path(returned).read_bytes())
        self._finish(self._report)

    def _run_script(self) -> None:
        # A script that seeds nothing then repeats, so that its trials can be compared.
        seeds.seed_libraries(self._spec.seed + self._rank)
        torch.manual_seed(self._spec.seed + self._rank)
        try:
            run_as_main(self._invocation)
        except KeyError as error:
            if self._settings.steps or not self._ranks.supplies(error):
                raise
            self._run_script()

    def _on_backward(self) -> None:
        self._timeline.before_backward()
        self._passes += 1
        if self._passes > _MOST_PASSES_WITHOUT_A_STEP:
            passes = f"{_MOST_PASSES_WITHOUT_A_STEP} backward passes"
            self._fail(OrchestratorError(f"the script made {passes} {_NO_OPTIMIZER}"))

    def _after_step(self) -> None:
        self._passes = 0
        self._losses.end_step()
        try:
            next(self._course, None)
        except Exception as error:  # the script might catch it, or take it for its own
            self._fail(error)

    def _after_each_step(self) -> Iterator[None]:
        self._ranks.check_joined()
        self._check_device()
        yield from self._task.steps()
        self._make_report()
        if not self._is_real:
            # No rank may leave while another needs it.
            distributed.barrier(self._settings.device)
            self._finish(self._report)
        self._loop.observer, self._losses.is_on = None, False

    def _make_report(self) -> None:
        self._report = self._task.report()
        if self._invocation.torchrun_flags and "notes" in self._report:
            self._report["notes"].append(
                f"torchrun's flags were left out, and world_size={self._spec.world_size} was used"
            )

    def _check_device(self) -> None:
        kind = self._settings.device.type
        if kind != self._spec.device and not isinstance(self._task, ScriptTrace):
            self._refuse(f"the script trains on {kind}, not {self._spec.device}; set device={kind}")

    def _too_early(self) -> str:
        steps, needed = self._settings.steps, self._task.steps_needed
        if not steps:
            return f"the script ended {_NO_OPTIMIZER}"
        return (
            f"the script ended after {units.several(steps, 'step')}, and a trial needs {needed} or "
            "more. Let it train for longer, or lower measure.steps"
        )

    def _refuse(self, reason: str) -> NoReturn:
        self._finish(InvalidTrial(reason))

    def _fail(self, error: BaseException) -> NoReturn:
        output = _last_lines()
        if isinstance(error, SystemExit):
            how = f"status {error.code}" if isinstance(error.code, int) else repr(error.code)
            error = OrchestratorError(f"the script exited with {how}")
        elif isinstance(error, EOFError) and "reading a line" in str(error):
            waits = OrchestratorError("the script waits for input, and a trial has none")
            error = waits.with_traceback(error.__traceback__)
        failure = failures.explain(error, self._rank)
        if failure.status != "invalid":
            message = failure.message + output
            failure = Failure(failure.status, message, failure.rank, failure.secondary)
        explained = failures.Explained(failure)
        explained.__cause__ = error
        self._finish(explained)

    def _finish(self, result: Report | BaseException) -> NoReturn:
        files = [file for file in list(self._read) if file.endswith(_CONFIGS)]
        self._end(result, files)


def _last_lines() -> str:
    """Of the rank's log, which is where its output goes."""
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream and not stream.closed:
            stream.flush()
    tail = os.pread(1, _BYTES_READ, max(0, os.fstat(1).st_size - _BYTES_READ))
    lines = [line for line in tail.decode(errors="replace").splitlines() if line.strip()]
    own = [line for line in lines if not line.startswith("USDT:")]
    return "".join(f"\n  output: {line[:_LONGEST_LINE]}" for line in own[-_LINES_SHOWN:])
