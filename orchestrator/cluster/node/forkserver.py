"""The process that imports torch once and forks every rank of a node.

    agent -> fork server -> keeper -> rank -> the rank's own children

The server must never touch CUDA, run a threaded operator or import the user's code. A keeper
outlives its rank: it kills whatever the rank left behind, also when the agent has died.
"""

import contextlib
import ctypes
import faulthandler
import gc
import json
import os
import pickle
import resource
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

import psutil

from orchestrator.cluster.node.preload import Preload
from orchestrator.core.task import Launch

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl

# Its last argument sends its report and ends the process, from however deep in the stack.
Entry = Callable[[Launch, int | None, Callable[[Any], NoReturn]], None]


def serve(control: socket.socket, entry_name: str) -> None:
    gc.disable()  # imports make little garbage, and looking for it is a tenth of their time
    _allow_many_files()
    entry = resolve_name(entry_name)
    with control.makefile("rb") as requests:
        if not (request := requests.readline()):
            os._exit(0)
    Preload(**json.loads(request)).run()
    gc.freeze()  # children's collections would otherwise walk, and copy, all of torch
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control.sendall(b"ready")
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 1, 6)
        if not message:
            os._exit(0)
        if os.fork() == 0:
            control.close()
            _exit_after(_keep, entry, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _allow_many_files() -> None:
    """As Ray does for its workers. A loader's workers send each tensor as an open file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def _exit_after(function: Callable[..., None], *arguments: Any) -> NoReturn:
    status = 1
    try:
        function(*arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(status)


def _keep(entry: Entry, lifeline: int, *for_rank: int) -> None:
    """Any byte on the lifeline asks for the rank's stack; its end kills the rank."""
    os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    rank = os.fork()
    if rank == 0:
        os.close(lifeline)
        _exit_after(_be_rank, entry, *for_rank)
    for descriptor in for_rank:
        os.close(descriptor)
    child_ended, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while (ended := os.waitpid(rank, os.WNOHANG))[0] == 0:
        if child_ended in select.select([lifeline, child_ended], [], [])[0]:
            os.read(child_ended, 4096)
        elif _read_or_nothing(lifeline):
            os.kill(rank, signal.SIGUSR1)
        else:
            os.kill(rank, signal.SIGKILL)
            ended = os.waitpid(rank, 0)
            break
    _kill_descendants()
    with contextlib.suppress(OSError):
        os.write(lifeline, str(os.waitstatus_to_exitcode(ended[1])).encode())


def _read_or_nothing(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1)
    except OSError:
        return b""


def _kill_descendants() -> None:
    with contextlib.suppress(ChildProcessError):  # raised once there is no child left
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                os.waitpid(-1, 0)


def _be_rank(
    entry: Entry, launch: int, report: int, log: int, stack: int, store: int | None = None
) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):  # when memory runs out, the rank goes before Ray does
        Path("/proc/self/oom_score_adj").write_text("1000")
    for standard in (1, 2):
        os.dup2(log, standard)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack, all_threads=True)
    with open(launch, "rb") as file:
        settings = pickle.load(file)
    entry(settings, store, lambda sent: _exit_after(_write, sent, report))


def _write(sent: Any, report: int) -> None:
    with open(report, "w") as file:
        json.dump(sent, file)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
