"""Sends what Python writes to a scratch folder, and shows the process its own changes.

It is a union file system made of patched functions, so it needs no privilege. It does not reach
native code that opens files itself, nor other programs.
"""

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import sqlite3
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_lstat, _stat, _mkdir, _open, _scandir = os.lstat, os.stat, os.mkdir, open, os.scandir
_remove, _rmtree, _replace = os.remove, shutil.rmtree, os.replace


class Overlay:
    def __init__(self, upper: str, direct: Iterable[str], protected: str) -> None:
        """Paths in the `direct` folders are left alone, unless `protected` lies between."""
        self._upper, self._protected = upper, os.path.join(protected, "")
        self._direct = tuple(os.path.join(folder, "") for folder in (upper, *direct))
        self._around = tuple(each for each in self._direct if self._protected.startswith(each))
        self._removed: set[str] = set()
        # The files from before that were opened for reading.
        self.read: set[str] = set()
        os.makedirs(upper, exist_ok=True)

    def install(self) -> None:
        """For the rest of the process, and its forks."""
        builtins.open = io.open = self._opening(_open)
        os.open = self._routing(os.open, self._for_descriptor)
        for name in ("stat", "lstat", "access", "readlink", "chdir", "listxattr", "getxattr"):
            setattr(os, name, self._routing(getattr(os, name), self._for_reading))
        for name in ("chmod", "chown", "utime", "truncate", "setxattr"):
            setattr(os, name, self._routing(getattr(os, name), self._for_changing))
        os.mkdir = self._routing(_mkdir, self._for_creating)
        os.remove = os.unlink = self._instead(_remove, self._remove_file)
        os.rmdir = self._instead(os.rmdir, self._remove_empty)
        os.rename = os.replace = self._instead(_replace, self._rename)
        os.symlink = self._instead(os.symlink, functools.partial(self._link, os.symlink), which=1)
        os.link = self._instead(os.link, functools.partial(self._link, shutil.copy), which=1)
        os.scandir = self._instead(_scandir, lambda path=".": _Listing(self._entries(path)))
        os.listdir = self._instead(
            os.listdir, lambda path=".": [e.name for e in self._entries(path)]
        )
        shutil.rmtree = self._instead(_rmtree, self._remove_tree)
        connect = self._routing(sqlite3.connect, self._for_database)
        sqlite3.connect = sqlite3.dbapi2.connect = connect

    def for_reading(self, path: Any) -> Any:
        """Where its content is now."""
        if (own := self._own(path)) is None:
            return path
        return self._upper + own if self._is_above(own) else path

    def for_writing(self, path: Any, *, keeps_content: bool = False) -> Any:
        if (own := self._own(path)) is None:
            return path
        upper = self._upper + own
        if _is_link(upper):  # one that this process made, perhaps to a file from before
            target = os.path.join(os.path.dirname(own), os.readlink(upper))
            return self.for_writing(target, keeps_content=keeps_content)
        if not self._is_above(own) and (kind := _kind(own)):
            if kind == stat.S_IFDIR:
                os.makedirs(upper, exist_ok=True)
                return upper
            if kind != stat.S_IFREG:  # a pipe, a socket or a device holds nothing
                return path
            if keeps_content:
                self._make_parent(own)
                with _open(own, "rb") as source, _open(upper, "wb") as copy:
                    shutil.copyfileobj(source, copy)
        self._make_parent(own)
        return upper

    def _own(self, path: Any) -> str | None:
        """Its absolute form, unless it is a descriptor or is left alone."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        if not (whole + "/").startswith(self._direct):
            return whole
        inside = (whole + "/").startswith(self._protected) and self._around
        deeper = tuple(each for each in self._direct if each not in self._around)
        return whole if inside and not (whole + "/").startswith(deeper) else None

    def _is_above(self, own: str) -> bool:
        """Whether only the scratch folder knows what is there. A folder that both have is below."""
        if self._removed and any((own + "/").startswith(gone + "/") for gone in self._removed):
            return True
        try:
            is_folder = stat.S_ISDIR(_lstat(self._upper + own).st_mode)
        except OSError:
            return False
        return not (is_folder and _kind(own) == stat.S_IFDIR)

    def _make_parent(self, own: str) -> None:
        if os.path.isdir(parent := os.path.dirname(own)):
            os.makedirs(self._upper + parent, exist_ok=True)

    def _for_reading(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self.for_reading(path)

    def _for_changing(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self.for_writing(path, keeps_content=True)

    def _for_creating(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self.for_reading(path) if os.path.lexists(path) else self.for_writing(path)

    def _for_database(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fspath(path)
        if name == ":memory:" or "mode=memory" in name or name.startswith("file::memory:"):
            return path
        if not kwargs.get("uri"):
            return self._for_changing(path)
        file, mark, options = name.removeprefix("file:").partition("?")
        return f"file:{self._for_changing(file)}{mark}{options}"

    def _for_descriptor(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return self._for_creating(path)
        if flags & _WRITING:
            return self.for_writing(path, keeps_content=not flags & os.O_TRUNC)
        return self.for_reading(path)

    def _opening(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def opened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("opener"):  # it goes through os.open
                path = file
            elif "x" in mode:
                path = self._for_creating(file)
            elif "r" not in mode or "+" in mode:
                path = self.for_writing(file, keeps_content="w" not in mode)
            elif (path := self.for_reading(file)) is file and isinstance(file, str | os.PathLike):
                self.read.add(os.path.abspath(file))
            return plain(path, mode, *args, **kwargs)

        return opened

    def _routing(self, plain: Callable[..., Any], route: Callable[..., Any]) -> Any:
        """`plain`, on the path that `route` gives."""

        def routed(path: Any, *args: Any, **kwargs: Any) -> Any:
            return plain(route(path, *args, **kwargs), *args, **kwargs)

        return self._instead(plain, routed)

    def _instead(self, plain: Callable[..., Any], own: Callable[..., Any], which: int = 0) -> Any:
        """`own`, unless argument number `which` is no path of ours."""

        @functools.wraps(plain)
        def call(*args: Any, **kwargs: Any) -> Any:
            for name in ("path", "database", "src", "dst"):
                args += (kwargs.pop(name),) if name in kwargs else ()
            by_descriptor = any(kwargs.get(key) is not None for key in kwargs if "dir_fd" in key)
            paths = args[:2] if plain is _replace else args[which : which + 1] or (".",)
            if by_descriptor or all(self._own(path) is None for path in paths):
                return plain(*args, **kwargs)
            return own(*args, **kwargs)

        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            supported.update([call] if plain in supported else [])
        return call

    def _entries(self, path: Any) -> list[Any]:
        own = str(self._own(path))
        upper, is_above = self._upper + own, self._is_above(own)
        with _scandir(upper if is_above else path) as first:
            found: dict[str, Any] = {os.fsdecode(entry.name): entry for entry in first}
        if is_above:
            return [_Entry(entry, path) for entry in found.values()]
        found = {n: e for n, e in found.items() if os.path.join(own, n) not in self._removed}
        with contextlib.suppress(OSError), _scandir(upper) as changed:
            found |= {entry.name: _Entry(entry, path) for entry in changed}
        return list(found.values())

    def _remove_file(self, path: Any, **kwargs: Any) -> None:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self._hide(path)

    def _remove_empty(self, path: Any, **kwargs: Any) -> None:
        if self._entries(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self._hide(path)

    def _remove_tree(self, path: Any, ignore_errors: bool = False, *_: Any, **kwargs: Any) -> None:
        if not ignore_errors:
            os.lstat(path)
        self._hide(path)

    def _hide(self, path: Any) -> None:
        if (own := self._own(path)) is None:
            _rmtree(path) if _kind(path) == stat.S_IFDIR else _remove(path)
            return
        if _kind(own) or _is_link(own):
            self._removed.add(own)
        upper = self._upper + own
        if _is_link(upper) or _kind(upper):
            self._hide(upper)

    def _rename(self, source: Any, target: Any, **kwargs: Any) -> None:
        os.lstat(source)
        own = self._own(source)
        if own is not None and own == self._own(target):
            return
        if self._own(target) is not None:
            self._hide(target)
        if own is None or self._is_above(own):
            shutil.move(self.for_reading(source), self.for_writing(target))
        elif os.path.isdir(source):
            shutil.copytree(source, target, symlinks=True)
        else:
            shutil.copy2(source, target)
        if own is not None:
            self._hide(source)

    def _link(self, make: Callable[..., Any], source: Any, target: Any, *_: Any, **kw: Any) -> None:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        if make is not shutil.copy:  # relative to a folder that may be only below
            source = self.for_reading(os.path.join(os.path.dirname(target), source))
        make(os.path.abspath(source), self.for_writing(target))


class _Entry:
    """An entry of the scratch folder, under the path that the script knows it by."""

    def __init__(self, entry: os.DirEntry[Any], folder: Any) -> None:
        self._entry, self.path = entry, os.path.join(os.fsdecode(folder), entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Listing(contextlib.AbstractContextManager["_Listing"], Iterator[Any]):
    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _kind(path: str) -> int:
    """Of what is really there, through links; 0 for nothing."""
    try:
        return stat.S_IFMT(_stat(path).st_mode)
    except OSError:
        return 0


def _is_link(path: str) -> bool:
    try:
        return stat.S_ISLNK(_lstat(path).st_mode)
    except OSError:
        return False
