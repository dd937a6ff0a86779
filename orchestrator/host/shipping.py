"""The working folder, for nodes that do not share the driver's file system."""

import io
import os
import tarfile
from fnmatch import fnmatch
from pathlib import Path

from orchestrator.core.errors import ConfigError
from orchestrator.core.units import size

MOST_BYTES = 200 * 2**20
IGNORE_FILE = ".rayignore"
# A folder with one of these is a virtual environment, or results.
_NOT_CODE = {"pyvenv.cfg", "conda-meta", "results.jsonl"}


def identity(folder: Path) -> list[tuple[int, int]] | None:
    """Equal on two machines only if they see the very same folder, not a copy."""
    try:
        stats = [path.stat() for path in (folder, *sorted(folder.glob("*.py")))]
    except OSError:
        return None
    return [(status.st_ino, status.st_ctime_ns) for status in stats]


def files_to_ship(folder: Path) -> list[Path]:
    """Relative paths. Hidden files stay behind: that is where secrets are kept."""
    ignore = folder / IGNORE_FILE
    lines = ignore.read_text(encoding="utf-8-sig").splitlines() if ignore.is_file() else []
    patterns = [".*", "__pycache__", *(line.strip().strip("/") for line in lines)]
    sizes: dict[Path, int] = {}
    total = 0
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).relative_to(folder)
        if here.parts and _NOT_CODE & {*files, *folders}:
            folders.clear()
            continue
        for names in (folders, files):
            names[:] = sorted(
                name
                for name in names
                if not any(fnmatch(name, p) or fnmatch(str(here / name), p) for p in patterns)
            )
        for path in (here / name for name in files if (folder / here / name).is_file()):
            sizes[path] = (folder / path).stat().st_size
            total += max(sizes[path], tarfile.BLOCKSIZE * 8)
        if total > MOST_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            raise ConfigError(
                f"{folder} is too large to ship: over {size(MOST_BYTES)}, with {largest} at "
                f"{size(sizes[largest])}; list what the cluster does not need in {IGNORE_FILE}"
            )
    return list(sizes)


def pack(folder: Path) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path in files_to_ship(folder):
            tar.add(folder / path, str(path))
    return archive.getvalue()


def unpack(archive: bytes, folder: str) -> None:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
