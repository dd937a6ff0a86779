"""Gives each run cores of its own. Ray only counts CPUs; it does not keep processes apart.

Claims are file locks, so they hold between drivers and end when their holder dies.
"""

import fcntl
import os
import tempfile
from collections.abc import Sequence, Set
from pathlib import Path
from typing import IO


class CoreClaim:
    """`count` free cores; if too few are free, all cores, and everyone is told of the sharing.

    With `pin` false nothing is claimed: a container with a CPU quota sees the host's cores, and
    all such containers would choose the same ones.

    `near` has the cores that are close to each rank's GPU, of which that rank gets its own first.
    """

    def __init__(self, count: int, *, pin: bool, near: Sequence[Set[int]] = ()) -> None:
        self._folder = Path(tempfile.gettempdir(), f"orchestrator-cores-{os.getuid()}")
        self._folder.mkdir(exist_ok=True)
        self._crowd = self._folder / "crowd"
        self._locks: list[IO[bytes]] = []
        allowed = sorted(os.sched_getaffinity(0), key=_physical_first)
        self.cores: list[int] = []
        for number in range(count if pin else 0):
            close = near[number * len(near) // count] if near else ()
            free = (core for core in allowed if core not in self.cores)
            for core in sorted(free, key=lambda core: core not in close):
                if lock := _lock(self._folder / str(core)):
                    self._locks.append(lock)
                    self.cores.append(core)
                    break
        self._crowded = pin and len(self.cores) < count
        if self._crowded:
            self._locks.append(self._crowd.open("ab"))
            fcntl.flock(self._locks[-1], fcntl.LOCK_SH)
            self._crowd.touch()
        elif pin:
            self._crowded = self._crowd_is_there()
        self._ranks = len(near) if len(self.cores) == count else 0
        if len(self.cores) < count:
            self.cores = allowed
        self._last_crowd = self._crowd.stat().st_mtime_ns if pin else None

    def of_rank(self, local_rank: int) -> list[int]:
        """Ranks on CPUs share the claim."""
        if not self._ranks:
            return self.cores
        each = len(self.cores) // self._ranks
        return self.cores[local_rank * each : (local_rank + 1) * each]

    def release(self) -> bool:
        """Returns whether another run used these cores meanwhile."""
        for lock in self._locks:
            lock.close()
        if self._last_crowd is None:
            return False
        return self._crowded or self._crowd.stat().st_mtime_ns != self._last_crowd

    def _crowd_is_there(self) -> bool:
        with self._crowd.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False


def _lock(path: Path) -> IO[bytes] | None:
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def _physical_first(core: int) -> tuple[bool, int]:
    """Second hardware threads of a core go last."""
    try:
        text = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
    except OSError:
        return False, core
    return int(text.replace("-", ",").split(",")[0]) != core, core
