"""Keeps the cache of compiled code usable: writable, whole, and within its size."""

import contextlib
import os
import struct
import tempfile
import time
from pathlib import Path

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.rules import Rule
from orchestrator.host.machine import cache_folder

_SIZE_VARIABLE, _USUAL_SIZE = "ORCHESTRATOR_CACHE_SIZE", "10GB"
# Another process may be about to load what is newer than this.
_IN_USE_SECONDS = 600


def make_writable(variable: str, folder: Path, *inner: str) -> str | None:
    """If `folder` cannot be written, points `variable` at another, and returns a warning."""
    try:
        for path in (folder, *(folder / name for name in inner)):
            path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=path, buffering=0) as probe:
                probe.write(b"room")
    except OSError as error:
        os.environ[variable] = str(spare := _spare_folder() / variable.lower())
        return (
            f"the cache {folder} cannot be written ({error.strerror}), so {spare} was used; "
            f"{variable} chooses another"
        )
    return None


def make_ours_writable() -> str | None:
    return make_writable("ORCHESTRATOR_CACHE", cache_folder(), "peaks", "isa")


def most_bytes() -> float:
    given = os.environ.get(_SIZE_VARIABLE) or _USUAL_SIZE
    size = int(given) if given.isdecimal() else given
    return Rule(takes_size=True, above=0).check(_SIZE_VARIABLE, size)


def trim(folder: Path, limit: float) -> None:
    """Deletes the files that were used longest ago. Inductor makes again what it misses."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "locks"]
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):  # another process is trimming too
                status = os.lstat(path)
                files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    excess = sum(size for _, size, _ in files) - limit
    for used, size, path in sorted(files):
        if excess <= 0 or used > time.time() - _IN_USE_SECONDS:
            return
        with contextlib.suppress(OSError):
            os.unlink(path)
            excess -= size


def is_damaged_binary(path: str) -> bool:
    """Loading a library that was cut short can kill the process, so its length is checked."""
    try:
        with open(path, "rb") as file:
            header, size = file.read(64), os.fstat(file.fileno()).st_size
    except OSError:
        return False
    if path.endswith((".gch", ".pch")):  # a precompiled header, which does not state its length
        return len(header) < 64
    if len(header) < 64 or not header.startswith(b"\x7fELF"):
        return True
    # The table of sections ends an ELF file.
    start, entry_size, entries = struct.unpack_from("=Q10xHH", header, 40)
    return size < start + entry_size * entries


def _spare_folder() -> Path:
    """Code is loaded from it, so nobody else may write there."""
    folder = Path(tempfile.gettempdir(), f"orchestrator-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise OrchestratorError(
            f"the cache cannot be written, and {folder} is not yours alone; set ORCHESTRATOR_CACHE"
        )
    return folder
