"""The entry point of a rank's process, freshly forked."""

import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch

from orchestrator.core.reports import Report
from orchestrator.core.task import Launch, Task
from orchestrator.host import cache, fingerprints, libraries, modules, redaction
from orchestrator.runtime.backend import distributed, failures, heap, inductor
from orchestrator.runtime.instruments.pace import wants_pace
from orchestrator.runtime.instruments.pacer import pacer
from orchestrator.runtime.tasks.collectives import measure_collective
from orchestrator.runtime.tasks.command import run_command
from orchestrator.runtime.tasks.measure import measure
from orchestrator.runtime.tasks.plan.plan import plan
from orchestrator.runtime.tasks.rates import rates
from orchestrator.runtime.tasks.script.run import ScriptRun
from orchestrator.runtime.tasks.verify.curve import curve
from orchestrator.runtime.tasks.verify.masks import list_masks
from orchestrator.runtime.tasks.verify.probe import probe

_CHECKS: dict[str, Callable[[Task, torch.device], Report]] = {
    "probe": probe,
    "reference": probe,
    "curve": curve,
    "masks": list_masks,
    "rates": rates,
}
# Once in the fork server, as it imports the libraries, and not in every rank.
libraries.providers()
modules.remember(fingerprints.is_users)


def run(launch: Launch, rendezvous: int | None, send: Callable[[Any], NoReturn]) -> NoReturn:
    """`send` ends the process."""
    started = time.perf_counter()
    task, folder = launch.task, Path(launch.folder)
    rank = int(launch.env["RANK"])
    named = fingerprints.named_by(task.spec, folder, nested=rank == 0)
    warnings: list[str] = []

    def end(result: Report | BaseException, read: Sequence[str] = ()) -> NoReturn:
        if isinstance(result, BaseException):
            traceback.print_exception(result)
            failure = redaction.redact(asdict(failures.explain(result, rank)))
            sent = {"report": None, "failure": failure}
        else:
            sent = {"report": _for_the_row(result, warnings), "failure": None}
        sources = fingerprints.used_by(task.spec, folder, named, read, nested=rank == 0)
        if task.kind != "plan" and task.spec.kind != "command":
            sources |= {libraries.MARK + name: v for name, v in libraries.imported().items()}
        # A node, or the user's code, may have secrets that the driver has never seen.
        send(sent | {"sources": sources, "secrets": redaction.known()})

    try:
        warnings += _settle_in(launch)
        if task.spec.kind == "script":
            if rendezvous is not None:
                os.close(rendezvous)  # the script listens on that port itself
            ScriptRun(launch, end).run()
        report = _perform(task, rendezvous, started)
    except BaseException as error:
        end(error)
    end(report)


def _for_the_row(report: Any, warnings: list[str]) -> Any:
    if "notes" in report:
        report["notes"] = [*report["notes"], *warnings]
    texts = {key: report[key] for key in ("notes", "returned") if report.get(key)}
    return report | redaction.redact(texts) if texts else report


def _perform(task: Task, rendezvous: int | None, started: float) -> Report:
    if task.kind == "plan":
        return plan(task.subject or task.spec, task.tracing)
    if task.spec.kind == "command":
        return run_command(task.spec, rendezvous)
    return _in_gang(task, rendezvous, started)


def _in_gang(task: Task, rendezvous: int | None, started: float) -> Report:
    report: Report
    with pacer() if wants_pace(task) else contextlib.nullcontext() as pace:
        device = distributed.join(task.spec, rendezvous)
        if task.kind != "measure":
            report = _CHECKS[task.kind](task, device)
        elif task.spec.kind == "collectives":
            report = measure_collective(task.spec, device)
        else:
            report = measure(task, device, started, pace)
    # No rank may leave while another needs it. The group is not destroyed: the process exits,
    # and tearing NCCL down under a live CUDA graph hangs.
    distributed.barrier(device)
    return report


def _settle_in(launch: Launch) -> list[str]:
    """Returns warnings for the row."""
    heap.shuffle()
    redaction.learn(vars(launch.task.subject or launch.task.spec))
    os.environ.update(launch.env)
    os.sched_setaffinity(0, launch.cores)
    os.chdir(launch.folder)
    if launch.task.spec.kind != "script":  # which has the paths that `python` would give it
        sys.path[:0] = [launch.folder, *(p for p in launch.import_paths if p not in sys.path)]
    # Bytecode is checked by size and whole seconds, so it can outlive a quick edit.
    sys.dont_write_bytecode = True
    threads = launch.task.spec.cpus_per_rank or 1
    torch.set_num_threads(threads)
    if launch.task.spec.compiles and launch.task.kind != "plan":
        return inductor.configure_rank(threads)
    return list(filter(None, [cache.make_ours_writable()]))
