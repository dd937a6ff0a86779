"""The versions of installed libraries, so that an upgrade is not served an old number.

Read from the names of their metadata folders: `importlib.metadata` takes a second for this.
"""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from orchestrator.host import modules

# Among a run's sources, what begins the name of a library.
MARK = "<library>"
_METADATA = re.compile(r"([^-]+)-([^-]+)(-.*)?\.(dist|egg)-info")
_TOP_LEVEL = re.compile(rb"\n([A-Za-z]\w*)[./\n]")
# Changes of its own method are listed in driver/trial/corrections.py.
_OURS = "ray-torch-orchestrator"


def installed() -> dict[str, str]:
    return {name: version for name, version, _ in _distributions(tuple(sys.path))}


def imported() -> dict[str, str]:
    """Those that this process has loaded a module of."""
    loaded = modules.packages()
    return {name: version for name, version, provided in providers() if provided & loaded}


@cache
def providers() -> list[tuple[str, str, set[str]]]:
    """Each library's name, version and top-level modules, as of the first call."""
    return [
        (name, version, _modules(folder) | {name.replace("-", "_")})
        for name, version, folder in _distributions(tuple(sys.path))
        if name != _OURS
    ]


def _distributions(paths: tuple[str, ...]) -> Iterator[tuple[str, str, Path]]:
    seen = set()
    for path in filter(os.path.isdir, paths):
        # Ray and setuptools put their own copies of libraries on the path as they load.
        if any(part.endswith("-packages") for part in Path(path).parts[:-1]):
            continue
        for match in filter(None, map(_METADATA.fullmatch, sorted(os.listdir(path)))):
            if (name := re.sub(r"[_.]+", "-", match[1]).lower()) not in seen:
                seen.add(name)
                yield name, match[2], Path(path, match[0])


def _modules(metadata: Path) -> set[str]:
    for listing in (metadata / "top_level.txt", metadata / "RECORD"):
        if listing.is_file():
            lines = b"\n%b\n" % listing.read_bytes().replace(b"\n", b"\n\n")
            return {name.decode() for name in set(_TOP_LEVEL.findall(lines))}
    return set()
