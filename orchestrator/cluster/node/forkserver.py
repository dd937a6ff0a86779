"""The process that imports torch once and forks every rank of a node.

    agent -> fork server -> keeper -> rank -> the rank's own children

The server must never touch CUDA, run a threaded operator or import the user's code.
"""

import gc
import json
import os
import resource
import signal
import socket
import sys
from pkgutil import resolve_name

from orchestrator.cluster.node.keeper import MOST_DESCRIPTORS, exit_after, keep
from orchestrator.cluster.node.preload import Preload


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
    keepers: list[socket.socket] = []
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 1, MOST_DESCRIPTORS)
        if not message:
            os._exit(0)
        if not _give_to_a_free_one(keepers, descriptors):
            ours, theirs = socket.socketpair()
            if os.fork() == 0:
                for each in (control, ours, *keepers):
                    each.close()
                _close(descriptors)
                exit_after(keep, entry, theirs)
            socket.send_fds(ours, [b"r"], descriptors)
            theirs.close()
            keepers.append(ours)
        _close(descriptors)


def _give_to_a_free_one(keepers: list[socket.socket], descriptors: list[int]) -> bool:
    """Forking a process of this size, and ending it, is a tenth of a short run."""
    for keeper in list(keepers):
        try:
            keeper.recv(1, socket.MSG_DONTWAIT)
            socket.send_fds(keeper, [b"r"], descriptors)
            return True
        except BlockingIOError:
            continue
        except ConnectionError:  # it has been killed
            keepers.remove(keeper)
            keeper.close()
    return False


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _allow_many_files() -> None:
    """As Ray does for its workers. A loader's workers send each tensor as an open file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
