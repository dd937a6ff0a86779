"""A rank's parent. It kills whatever the rank left behind, also when the agent has died."""

import contextlib
import ctypes
import faulthandler
import json
import os
import pickle
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import psutil

from orchestrator.core.task import Launch

# The lifeline, and the files of `_be_rank`.
MOST_DESCRIPTORS = 6
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl

# Its last argument sends its report and ends the process, from however deep in the stack.
Entry = Callable[[Launch, int | None, Callable[[Any], NoReturn]], None]


def exit_after(function: Callable[..., None], *arguments: Any) -> NoReturn:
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


def keep(entry: Entry, server: socket.socket) -> None:
    """One rank after another, until the server ends. A byte tells the server that it is free."""
    os.setsid()
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    while descriptors := _next_request(server):
        lifeline, *for_rank = descriptors
        if (rank := os.fork()) == 0:
            server.close()
            os.close(lifeline)
            exit_after(_be_rank, entry, *for_rank)
        for descriptor in for_rank:
            os.close(descriptor)
        status = _wait_for(rank, lifeline)
        _kill_descendants()
        # In this order, so that the agent's next request finds it free.
        with contextlib.suppress(OSError):
            server.send(b"f")
        with contextlib.suppress(OSError):
            os.write(lifeline, str(status).encode())
        os.close(lifeline)


def _next_request(server: socket.socket) -> list[int]:
    try:
        return socket.recv_fds(server, 1, MOST_DESCRIPTORS)[1]
    except ConnectionError:
        return []


def _wait_for(rank: int, lifeline: int) -> int:
    """Any byte on the lifeline asks for the rank's stack; its end kills the rank."""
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
    # The next rank must inherit none of this.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    os.close(child_ended)
    os.close(wake)
    return os.waitstatus_to_exitcode(ended[1])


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
    entry(settings, store, lambda sent: exit_after(_write, sent, report))


def _write(sent: Any, report: int) -> None:
    with open(report, "w") as file:
        json.dump(sent, file)
