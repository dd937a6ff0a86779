"""The agent's handles on a fork server and on the ranks that it forks."""

import contextlib
import ctypes
import json
import os
import pickle
import re
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, Any

from orchestrator.cluster.node.preload import Preload
from orchestrator.core.errors import ClusterError
from orchestrator.core.task import Launch
from orchestrator.host.fingerprints import PACKAGE

_MOST_LOG_BYTES = 2**20
_START_SECONDS = 300
_MFD_CLOEXEC = 1
# What torch's profiler prints whenever memory is measured.
_OWN_NOISE = re.compile(
    r"^(USDT:.* profiler_st|.*Memory block of unknown size|.*gpuGetDeviceCount failed).*\n",
    re.MULTILINE,
)


class ForkServer:
    def __init__(
        self, control: socket.socket, log: IO[bytes], process: subprocess.Popen[bytes] | None = None
    ) -> None:
        self._control, self._log, self._process = control, log, process
        self._ready = False

    @classmethod
    def start(cls, env: dict[str, str], *, in_own_session: bool = False) -> "ForkServer":
        """It imports torch, and then waits for `load`."""
        control, theirs = socket.socketpair()
        log = memory_file()
        inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        own = {
            "OMP_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            # Asking the CUDA runtime whether it is available would spoil every later fork.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        if not PACKAGE.parent.name.endswith("-packages"):
            paths = [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]
            own["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        command = [sys.executable, "-P", "-m", "orchestrator.cluster.node.forkserver"]
        with theirs:
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), "orchestrator.runtime.rank:run"],
                cwd="/",  # the agent's own folder is Ray's, which may replace it
                env=inherited | own | env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=in_own_session,
            )
        return cls(control, log, process)

    def hand_over(self, taker: socket.socket) -> None:
        """From now on it ends with the taker, or with `close`."""
        with self._control:
            socket.send_fds(taker, [b"s"], [self._control.fileno(), self._log.fileno()])

    @classmethod
    def take_over(cls, giver: socket.socket) -> "ForkServer":
        if not (descriptors := socket.recv_fds(giver, 1, 2)[1]):
            raise ConnectionError("no fork server was sent")
        return cls(socket.socket(fileno=descriptors[0]), os.fdopen(descriptors[1], "rb"))

    def load(self, preload: Preload) -> None:
        with contextlib.suppress(OSError):  # `wait_until_ready` says why it has ended
            self._control.sendall(json.dumps(vars(preload)).encode() + b"\n")

    @property
    def alive(self) -> bool:
        if self._control.fileno() < 0:
            return False
        hangups = select.poll()
        hangups.register(self._control, select.POLLHUP)
        return not hangups.poll(0)

    def wait_until_ready(self) -> None:
        if self._ready:
            return
        self._control.settimeout(_START_SECONDS)
        with contextlib.suppress(OSError):
            self._ready = bool(self._control.recv(16))
        if not self._ready:
            self.close()
            cause = "\n".join(_text(self._log).splitlines()[-3:]) or "it gave no reason"
            raise ClusterError(f"{socket.gethostname()} cannot start a rank: {cause}")

    def fork(self, descriptors: Sequence[int]) -> None:
        socket.send_fds(self._control, [b"f"], descriptors)

    def close(self) -> None:
        """Ranks that are running go on: their keepers answer to the agent."""
        self._control.close()
        if self._process:
            self._process.kill()
            self._process.wait()


class RankProcess:
    """One rank. It is readable, for `select`, once it and all its children have ended."""

    def __init__(
        self, server: ForkServer, launch: Launch, store: IO[bytes] | socket.socket | None
    ) -> None:
        self.rank = int(launch.env["RANK"])
        self._lifeline, theirs = socket.socketpair()
        self._report, self._stack = memory_file(), memory_file()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs, memory_file() as settings:
            pickle.dump(launch, settings)
            settings.seek(0)
            files: list[Any] = [theirs, settings, self._report, self._log, self._stack, store]
            server.fork([file.fileno() for file in files if file is not None])

    def fileno(self) -> int:
        return self._lifeline.fileno()

    def exit_code(self) -> int | None:
        """Negative for a signal; None if the keeper itself was killed. Read it once."""
        with contextlib.suppress(OSError, ValueError):
            return int(self._lifeline.recv(16))
        return None

    def report(self) -> dict[str, Any] | None:
        self._report.seek(0)
        with contextlib.suppress(ValueError):
            return json.load(self._report)
        return None

    def log(self) -> str:
        return _OWN_NOISE.sub("", _text(self._log))

    def ask_for_stack(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.send(b"s")

    def stack(self) -> str:
        return _text(self._stack)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        for file in (self._lifeline, self._report, self._stack, self._log):
            file.close()


def memory_file() -> IO[bytes]:
    """Through libc, since conda's Python is built without `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"orchestrator", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")


def _text(file: IO[bytes]) -> str:
    size = os.fstat(file.fileno()).st_size
    tail = os.pread(file.fileno(), _MOST_LOG_BYTES, max(0, size - _MOST_LOG_BYTES))
    return tail.decode(errors="replace")
