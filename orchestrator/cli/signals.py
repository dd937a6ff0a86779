"""SIGTERM and SIGHUP stop a command as Ctrl-C does."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOPS = [stop for stop in signal.Signals if stop.name in ("SIGTERM", "SIGHUP")]


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.signal = number


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """One that is ignored, as under nohup, or that the caller handles stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    ours = [stop for stop in _STOPS if is_main and signal.getsignal(stop) == signal.SIG_DFL]

    def on_stop(number: int, _: object) -> None:
        for stop in ours:  # shells and `timeout` send it twice, which must not cut the clean-up
            signal.signal(stop, signal.SIG_IGN)
        _leave_a_closed_terminal()
        raise Stopped(number)

    for stop in ours:
        signal.signal(stop, on_stop)
    try:
        yield
    finally:
        for stop in ours:
            signal.signal(stop, signal.SIG_DFL)


def _leave_a_closed_terminal() -> None:
    for stream in (1, 2):
        try:
            os.write(stream, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
