"""What a fork server loads besides torch, so that no rank has to.

A user's libraries are tried in a child. If a rank forked after them would be as one that imported
them itself, the child goes on as the server. If not, a new child stops short of that library.
"""

import contextlib
import ctypes
import os
import pkgutil
import re
import signal
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from orchestrator.host.patching import replaced

# A module, and the names that are taken from it.
Import = tuple[str, list[str]]
# Variables that are set only once a rank has been forked.
_OF_A_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+"
    r"|CUDA_VISIBLE_DEVICES"
)
# The allocator of pyarrow, which prepares for a fork itself.
_HARMLESS_THREAD = "jemalloc_bg_thd\n"
_MOST_SECONDS = 120
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Preload:
    # Modules to import and functions to call, which are known to be safe.
    trusted: list[str]
    imports: list[Import] = field(default_factory=list)
    # The working folder, and the other places of the user's modules.
    paths: list[str] = field(default_factory=list)

    def run(self) -> None:
        """It may return in a child, whose parent only waits for it."""
        for name in self.trusted:
            with contextlib.suppress(ImportError):  # the rank that needs it reports this itself
                if callable(loaded := pkgutil.resolve_name(name if ":" in name else f"{name}:")):
                    loaded()
        imports = self.imports
        while imports:
            progress, done = os.pipe()
            if (child := os.fork()) == 0:
                os.close(progress)
                _try(imports, self.paths, done)
                return
            os.close(done)
            os.waitpid(child, 0)
            with open(progress, "rb", buffering=0) as marks:
                os.set_blocking(progress, False)  # a library's own child may hold it open
                safe = len(marks.read() or b"")
            if safe == len(imports):
                os._exit(0)
            imports = imports[:safe]


def _try(imports: list[Import], paths: list[str], done: int) -> None:
    """Writes a byte for each that was safe, and exits at the first that is not."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.alarm(_MOST_SECONDS)
    guard, before = _NotTheUsers(paths), _held()
    try:
        with contextlib.chdir(paths[0]), replaced(os.environ, __class__=_NotOfARank):
            sys.meta_path.insert(0, guard)
            for module, names in imports:
                __import__(module, fromlist=names)
                if not _held() <= before:
                    _give_up()
                os.write(done, b".")
            sys.meta_path.remove(guard)
    except BaseException:  # the rank will meet it too, and report it
        _give_up()
    signal.alarm(0)
    os.close(done)


def _give_up() -> NoReturn:
    os._exit(1)  # the library might catch an exception


def _held() -> set[str]:
    """Threads are lost in a fork, and open files would be shared. CUDA has both."""
    found = set()
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text() != _HARMLESS_THREAD:
                found.add(thread.name)
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            found.add(os.readlink(descriptor))
    return found


class _NotOfARank(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> str:
        if _OF_A_RANK.fullmatch(name):
            _give_up()
        return super().__getitem__(name)


class _NotTheUsers:
    """In a rank, the user's own `datasets.py` would be found before the library of that name."""

    def __init__(self, paths: list[str]) -> None:
        self._names = {module.name for module in pkgutil.iter_modules(paths)}

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name in self._names:
            _give_up()
