"""Fingerprints of the files behind a result, so that an edit is not served an old number."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from orchestrator.core.spec import Spec, digest, flatten

PACKAGE = Path(__file__).resolve().parents[1]
# In place of a fingerprint: the run changed this path, so it is an output and not an input.
WRITTEN = "written"
_PACKAGE_MARK = "<orchestrator>/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_READ_WHOLE_BELOW = 16 * 2**20
_MOST_FOLDER_ENTRIES = 1000


@cache
def is_users(filename: str) -> bool:
    """Whether a source file is the user's own. Built-in workloads stand in for a user's."""
    if filename.startswith(str(PACKAGE) + os.sep):
        return filename.startswith(str(PACKAGE / "workloads"))
    installed = "site-packages" in filename or "dist-packages" in filename
    return not (installed or filename.startswith(("<", _STANDARD_LIBRARY)))


def named_by(spec: Spec, folder: Path) -> dict[str, str]:
    """The files and folders that the workload's arguments name."""
    values = [value for _, value in flatten({"workload": spec.workload, "data": spec.data})]
    names = [item for v in values for item in (v if isinstance(v, list) else [v])]
    if spec.kind == "script":  # as in --data=FILE; a job's own words name its outputs
        names = [str(name).rpartition("=")[2] for name in names if name not in _of_job(spec)]
    paths = [folder / n for n in names if isinstance(n, str) and n and os.path.exists(folder / n)]
    return {_portable(path, folder): fingerprint(path) for path in paths}


def used_by(
    spec: Spec, folder: Path, named_before: dict[str, str], read: Iterable[str] = ()
) -> dict[str, str]:
    """At the end of a run: the user's modules and `read` files, and the paths that it was given."""
    package = spec.workload["_target_"].partition(".")[0]
    found = {
        name: mark if named_before.get(name) == mark else WRITTEN
        for name, mark in named_by(spec, folder).items()
    }
    for path in (Path(file) for file in read if is_users(file) and os.path.isfile(file)):
        found[_portable(path, folder)] = fingerprint(path)
    for name, module in list(sys.modules.items()):
        # Not getattr: lazy modules import on any attribute access.
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not os.path.isabs(file):
            continue
        if is_users(file) or name.partition(".")[0] == package != "orchestrator":
            found[_portable(Path(file), folder)] = fingerprint(Path(file))
    return found


def merged(*several: dict[str, str]) -> dict[str, str]:
    """The first fingerprint of each path, unless any run wrote to it."""
    found: dict[str, str] = {}
    for marks in several:
        found |= {name: m for name, m in marks.items() if name not in found or m == WRITTEN}
    return found


def locate(name: str, folder: Path) -> Path:
    if name.startswith(_PACKAGE_MARK):
        return PACKAGE / name.removeprefix(_PACKAGE_MARK)
    return folder / name


def fingerprint(path: Path) -> str:
    """Content for small files; size and time for large ones; a folder's own files."""
    try:
        if path.is_dir():
            entries = sorted(path.iterdir())[:_MOST_FOLDER_ENTRIES]
            return digest([(e.name, e.is_file() and fingerprint(e)) for e in entries])
        status = path.stat()
        if status.st_size >= _READ_WHOLE_BELOW or not path.is_file():
            return digest([status.st_size, int(status.st_mtime)])
        return hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    except OSError:
        return "unreadable"


def _of_job(spec: Spec) -> list[str]:
    return [word for word in spec.workload.get("job", {}).get("overrides", ()) if "hydra." in word]


def _portable(path: Path, folder: Path) -> str:
    if path.is_relative_to(PACKAGE):
        return _PACKAGE_MARK + str(path.relative_to(PACKAGE))
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)
