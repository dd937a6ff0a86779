"""workload=command: runs a program as this rank, and reads its steps from its output."""

import math
import os
import re
import signal
import subprocess
from collections import deque

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.program import Program
from orchestrator.core.reports import CommandReport
from orchestrator.core.spec import Spec
from orchestrator.core.step_log import StepLog
from orchestrator.core.task import Failure, Status
from orchestrator.host.redaction import redact
from orchestrator.runtime.backend import failures
from orchestrator.runtime.backend.cpu import resident_set_peak

_LINES_SHOWN = 8
_LONGEST_LINE = 300


def run_command(spec: Spec, rendezvous: int | None) -> CommandReport:
    if rendezvous is not None:
        os.close(rendezvous)  # the program listens on that port itself
    program = Program.of(spec)
    arguments = program.arguments(spec, os.environ)
    log, tail, resident = StepLog(program), deque[str](maxlen=_LINES_SHOWN), 0
    try:
        process = subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise OrchestratorError(f"workload.command: {arguments[0]}: {error.strerror}") from None
    with process:
        for line in process.stdout or []:
            print(line, end="")
            tail.append(line)
            if log.read(line):
                resident = resident_set_peak(process.pid) or resident
    if process.returncode:
        raise failures.Explained(_failure(process.returncode, _shown(tail)))
    report = _report(spec, program, steps := log.steps())
    report["metrics"] |= {"peak_reserved_bytes": resident} if resident else {}
    if not any(re.search(rf"(?<!\d){n}(?!\d)", " ".join(arguments[1:])) for n in _batches(spec)):
        report["notes"].append(
            "batch_size is not among the program's arguments, yet samples_per_step relies on it"
        )
    if not report["step_times_s"]:
        wanted = (
            f"workload.pattern={program.pattern}"
            if program.pattern
            else f'JSON with "{program.field}"'
        )
        found = f"only {len(steps)} lines, which is all warm-up," if steps else "no line"
        report["silence"] = f"{found} of the output matched {wanted}{_shown(tail)}"
    return report


def _shown(lines: deque[str]) -> str:
    return "".join(f"\n  output: {redact(line).rstrip()[:_LONGEST_LINE]}" for line in lines)


def _report(spec: Spec, program: Program, steps: list[dict[str, float]]) -> CommandReport:
    timed = steps[spec.measure.warmup :][: spec.measure.steps]
    losses = [step["loss"] for step in steps if "loss" in step]
    for index, loss in enumerate(losses):
        if not math.isfinite(loss):
            raise OrchestratorError(f"the loss is {loss} at step {index}")
    reported = {k: v for k, v in (steps[-1] if steps else {}).items() if k != program.field}
    short = f"the program reported {len(timed)} timed steps, not measure.steps={spec.measure.steps}"
    return {
        "step_times_s": [program.seconds(s[program.field], spec.samples_per_step) for s in timed],
        "losses": losses[: spec.measure.warmup + spec.measure.steps],
        "metrics": {key: reported.pop(key) for key in reported.keys() & {"peak_memory_bytes"}},
        "reported": reported,
        "environment": {"device": spec.device},
        "notes": [short] if 0 < len(timed) < spec.measure.steps else [],
        "silence": None,
    }


def _batches(spec: Spec) -> set[int]:
    return {spec.batch_size, spec.samples_per_step}


def _failure(code: int, tail: str) -> Failure:
    rank, error = int(os.environ["RANK"]), RuntimeError(tail)
    if code == -signal.SIGKILL:  # whoever watches this rank can tell whether memory ran out
        os.kill(os.getpid(), signal.SIGKILL)
    how = (
        f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    )
    ran_out = failures.is_out_of_memory(error) or re.search(
        "out of memory|MemoryError|RESOURCE_EXHAUSTED", tail, re.IGNORECASE
    )
    status: Status = "oom" if ran_out else "lost" if code < 0 else "error"
    echo = failures.explain(error, rank).secondary
    return Failure(status, f"rank {rank}: the program {how}{tail}", rank, secondary=echo)
