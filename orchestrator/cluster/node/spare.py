"""A fork server that the driver starts first, so that torch loads while Hydra and Ray do.

The agent of a private Ray is on the same machine, and takes it over. So does a plan.
"""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator

from orchestrator.cluster.node.processes import ForkServer

_SOCKET = "spare"
_started = threading.local()


@contextlib.contextmanager
def started(*, is_wanted: bool = True) -> Iterator[None]:
    """An inner block keeps the outer one's server, if that is still of use."""
    if not is_wanted or getattr(_started, "environment", None) != dict(os.environ):
        _discard()
    if is_wanted and sys.platform == "linux" and not vars(_started):
        # A signal to the process group is for the driver.
        _started.server = ForkServer.start({}, in_own_session=True)
        _started.environment = dict(os.environ)
    try:
        yield
    finally:
        _discard()


def _discard() -> None:
    if server := getattr(_started, "server", None):
        vars(_started).clear()
        server.close()


def claim() -> ForkServer:
    """For this process itself, which has to close it. A new one, if none is of use."""
    if getattr(_started, "environment", None) != dict(os.environ):
        _discard()
        return ForkServer.start({})
    server: ForkServer = _started.server
    vars(_started).clear()
    return server


@contextlib.contextmanager
def offered(folder: str | None) -> Iterator[str | None]:
    """Yields where one process can take it over. Only this user may enter `folder`."""
    server = getattr(_started, "server", None)
    if server is None or folder is None:
        _discard()
        yield None
        return

    def hand_over() -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as taker:
            os.unlink(path)
            server.hand_over(taker)

    path = os.path.join(folder, _SOCKET)
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        waiting = threading.Thread(target=hand_over, daemon=True)
        waiting.start()
        try:
            yield path
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            waiting.join()


def take(path: str | None) -> ForkServer:
    """A new one, if none is on offer or an earlier agent has had it."""
    if path:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as giver:
            giver.connect(path)
            return ForkServer.take_over(giver)
    return ForkServer.start({})
