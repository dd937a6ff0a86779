"""Fingerprints of the files behind a result, so that an edit is not served an old number."""

import hashlib
import os
import re
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from orchestrator.core.settings import digest, flatten
from orchestrator.core.spec import Spec
from orchestrator.host import modules
from orchestrator.host.shipping import holds_no_input, is_left_behind

PACKAGE = Path(__file__).resolve().parents[1]
# In place of a fingerprint: the run changed this path, so it is an output and not an input.
WRITTEN = "written"
_PACKAGE_MARK = "<orchestrator>/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Inductor names what it writes by a hash, in whichever folder its cache is.
_COMPILED = re.compile(r"/c[a-z2-7]{51}\.[^/]+$")
_READ_WHOLE_BELOW = 16 * 2**20
_MOST_FOLDER_ENTRIES = 1000
# After a folder's name: all that is in it at any depth, where that is more than its own files.
NESTED = "/**"
MOST_NESTED = 20_000
# Begins the fingerprint of a folder that has more entries than that.
PARTIAL = "partial-"
_MOST_NESTED_READ, _MOST_NESTED_BYTES = 2000, 32 * 2**20


@cache
def is_users(filename: str) -> bool:
    """Whether a source file is the user's own. Built-in workloads stand in for a user's."""
    if filename.startswith(str(PACKAGE) + os.sep):
        return filename.startswith(str(PACKAGE / "workloads"))
    installed = "site-packages" in filename or "dist-packages" in filename
    is_generated = filename.startswith("<") or _COMPILED.search(filename)
    return not (installed or is_generated or filename.startswith(_STANDARD_LIBRARY))


def named_by(spec: Spec, folder: Path, *, nested: bool = True) -> dict[str, str]:
    """The files and folders that the workload's arguments name."""
    values = [value for _, value in flatten({"workload": spec.workload, "data": spec.data})]
    names = [item for v in values for item in (v if isinstance(v, list) else [v])]
    if spec.kind == "script":  # as in --data=FILE; a job's own words name its outputs
        names = [str(name).rpartition("=")[2] for name in names if name not in _of_job(spec)]
    paths = [folder / n for n in names if isinstance(n, str) and n and os.path.exists(folder / n)]
    found = {_portable(path, folder): fingerprint(path) for path in paths}
    for path in filter(has_more, paths if nested else []):
        found[_portable(path, folder) + NESTED] = _of_all_in(path)
    return found


def used_by(
    spec: Spec,
    folder: Path,
    named_before: dict[str, str],
    read: Iterable[str] = (),
    *,
    nested: bool = True,
) -> dict[str, str]:
    """At the end of a run: the user's modules and `read` files, and the paths that it was given."""
    package = spec.workload["_target_"].partition(".")[0]
    found = {
        name: mark if named_before.get(name) == mark else WRITTEN
        for name, mark in named_by(spec, folder, nested=nested).items()
    }
    for path in (Path(file) for file in read if is_users(file) and os.path.isfile(file)):
        found[_portable(path, folder)] = fingerprint(path)
    for path in map(Path, modules.files(is_users, None if package == "orchestrator" else package)):
        found[_portable(path, folder)] = fingerprint(path)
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
    if f"/{path.name}" == NESTED:
        return _of_all_in(path.parent)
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


def has_more(path: Path) -> bool:
    """Whether it is a folder whose plain fingerprint leaves something out."""
    entries = list(islice(_entries(path), _MOST_FOLDER_ENTRIES + 1))
    return len(entries) > _MOST_FOLDER_ENTRIES or any(e.parent != path for e in entries)


def last_change(folder: Path) -> float:
    """At any depth. Deleting a file changes its folder."""
    entries = islice(_entries(folder, folders_too=True), MOST_NESTED)
    return max((path.stat().st_mtime for path in entries), default=0.0)


def _of_all_in(folder: Path) -> str:
    """Content for the first files, since a copy has other times; size and time for the rest."""
    files, marks, read = list(islice(_entries(folder), MOST_NESTED + 1)), [], 0
    try:
        for index, path in enumerate(files[:MOST_NESTED]):
            status = path.stat()
            mark: object = status.st_size, int(status.st_mtime)
            if index < _MOST_NESTED_READ and read + status.st_size <= _MOST_NESTED_BYTES:
                mark, read = fingerprint(path), read + status.st_size
            marks.append((str(path)[len(str(folder)) :], mark))
    except OSError:
        return "unreadable"
    return (PARTIAL if len(files) > MOST_NESTED else "") + digest(marks)


def _entries(top: Path, *, folders_too: bool = False) -> Iterator[Path]:
    """Its files, the shallow ones first. What is never shipped is no input either."""
    waiting, seen = deque([top]), set[tuple[int, int]]()
    while waiting and len(seen) < MOST_NESTED:
        folder = waiting.popleft()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            status = folder.stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            if folder != top and holds_no_input([entry.name for entry in entries]):
                continue
            if folders_too:
                yield folder
            for entry in (entry for entry in entries if not is_left_behind(entry.name)):
                if entry.is_dir():
                    waiting.append(folder / entry.name)
                elif entry.is_file():
                    yield folder / entry.name
        except OSError:  # no folder, or one that the trial cannot read either
            continue


def _of_job(spec: Spec) -> list[str]:
    return [word for word in spec.workload.get("job", {}).get("overrides", ()) if "hydra." in word]


def _portable(path: Path, folder: Path) -> str:
    if path.is_relative_to(PACKAGE):
        return _PACKAGE_MARK + str(path.relative_to(PACKAGE))
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)
