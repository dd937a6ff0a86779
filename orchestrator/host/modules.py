"""The modules that this process has loaded.

A fork server goes through its thousands once. A rank that did so would copy a page of memory for
each, which takes a sixth of a short run.
"""

import os
import sys
from collections.abc import Callable, Iterator
from itertools import takewhile

# The files of the modules that `remember` saw, by top-level package, and the user's among them.
_by_package: dict[str, list[str]] = {}
_users: list[str] = []
_last: list[str] = []


def remember(is_users: Callable[[str], bool]) -> None:
    names = _later()
    for package, file in _with_files(names):
        files = _by_package.setdefault(package, [])
        if file:
            files.append(file)
            if is_users(file):
                _users.append(file)
    _last[:] = names[:1] or _last


def packages() -> set[str]:
    return _by_package.keys() | {name.partition(".")[0] for name in _later()}


def files(is_users: Callable[[str], bool], package: str | None) -> list[str]:
    """The user's, and all of that package's."""
    later = (f for top, f in _with_files(_later()) if f and (top == package or is_users(f)))
    return [*_users, *_by_package.get(package or "", ()), *later]


def _later() -> list[str]:
    """The newest first."""
    while True:
        try:
            return list(takewhile(lambda name: name not in _last, reversed(sys.modules)))
        except RuntimeError:  # another thread is importing
            continue


def _with_files(names: list[str]) -> Iterator[tuple[str, str | None]]:
    for name in names:
        # Not getattr: lazy modules import on any attribute access.
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        yield (
            name.partition(".")[0],
            file if isinstance(file, str) and os.path.isabs(file) else None,
        )
