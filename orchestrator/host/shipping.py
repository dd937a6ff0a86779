"""The working folder, for nodes that do not share the driver's file system."""

import io
import os
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.core.errors import ConfigError
from orchestrator.core.units import size

MOST_BYTES = 200 * 2**20
IGNORE_FILE = ".rayignore"
# Where a notebook's functions are pickled for the ranks. It goes along whatever is ignored.
FUNCTIONS = "orchestrator-functions"
# A folder with one of these is a virtual environment, or results.
_NOT_CODE = {"pyvenv.cfg", "conda-meta", "results.jsonl"}


class _Ignored(NamedTuple):
    """One file's patterns. As in Ray, no file can take back what another leaves out."""

    under: Path
    patterns: list[Any]

    def covers(self, path: Path, *, is_folder: bool) -> bool:
        name = path.relative_to(self.under).as_posix()
        if self._leaves_out(name):
            return True
        # `data/` matches only what is inside, and Ray lets a later `!` take some of that back.
        takes_back = not all(pattern.include for pattern in self.patterns)
        return is_folder and not takes_back and self._leaves_out(f"{name}/")

    def _leaves_out(self, name: str) -> bool:
        """The last pattern that matches decides."""
        for pattern in reversed(self.patterns):
            if found := pattern.match_file(name):
                # `!conf` takes back that folder, and not a file in it that is ignored by name.
                text = pattern.pattern
                is_exact = text.endswith("/*") or not (pattern.include or text.endswith("/"))
                if not (is_exact and found.match.groupdict().get("ps_d")):
                    return bool(pattern.include)
        return False


def identity(folder: Path) -> list[tuple[int, int]] | None:
    """Equal on two machines only if they see the very same folder, not a copy."""
    try:
        stats = [path.stat() for path in (folder, *sorted(folder.glob("*.py")))]
    except OSError:
        return None
    return [(status.st_ino, status.st_ctime_ns) for status in stats]


def is_left_behind(name: str) -> bool:
    """Hidden files are where secrets are kept."""
    return name.startswith(".") or name in ("__pycache__", "venv")


def holds_no_input(names: Sequence[str]) -> bool:
    """Of a folder with these entries."""
    return not _NOT_CODE.isdisjoint(names)


def files_to_ship(folder: Path, excludes: Sequence[str] = ()) -> list[Path]:
    """Relative paths. `excludes` are further patterns, as in a runtime environment."""
    sizes: dict[Path, int] = {}
    total = 0
    for path in _walk(folder, [_Ignored(folder, _patterns(excludes, "excludes"))], []):
        sizes[path.relative_to(folder)] = length = path.stat().st_size
        total += max(length, tarfile.BLOCKSIZE * 8)
        if total > MOST_BYTES:
            raise too_large(folder, list(sizes), f"over {size(MOST_BYTES)}")
    return sorted({*sizes, *(p.relative_to(folder) for p in folder.glob(f"{FUNCTIONS}/*.pkl"))})


def too_large(folder: Path, files: Sequence[Path], why: str) -> ConfigError:
    length, largest = max(((folder / path).stat().st_size, path) for path in files)
    return ConfigError(
        f"{folder} is too large to ship: {why}, with {largest} at {size(length)}; list what the "
        f"cluster does not need in {IGNORE_FILE}"
    )


def pack(folder: Path) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path in files_to_ship(folder):
            tar.add(folder / path, str(path))
    return archive.getvalue()


def unpack(archive: bytes, folder: str) -> None:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4 on
        tar.extractall(folder)


def _walk(folder: Path, ignored: list[_Ignored], above: list[Path]) -> Iterator[Path]:
    try:
        names, real = sorted(os.listdir(folder)), folder.resolve()
    except OSError as error:
        raise ConfigError(
            f"{folder} cannot be shipped: {error.strerror}; list it in {IGNORE_FILE}"
        ) from None
    if real in above or (above and holds_no_input(names)):
        return
    ignored = [*ignored, *_ignore_files(folder)]
    for path in (folder / name for name in names if not is_left_behind(name)):
        is_folder = path.is_dir()
        if any(one.covers(path, is_folder=is_folder) for one in ignored):
            continue
        if is_folder:
            yield from _walk(path, ignored, [*above, real])
        elif path.is_file():
            yield path


def _ignore_files(folder: Path) -> Iterator[_Ignored]:
    only_rays = os.environ.get("RAY_RUNTIME_ENV_IGNORE_GITIGNORE") == "1"
    for name in [IGNORE_FILE] if only_rays else [".gitignore", IGNORE_FILE]:
        if (file := folder / name).is_file():
            text = file.read_text("utf-8-sig", errors="surrogateescape")
            if "\0" in text:  # no pattern would match, and all that it names would be shipped
                raise ConfigError(f"{file} is not UTF-8 text; save it as that")
            yield _Ignored(folder, _patterns(text.splitlines(), str(file)))


def _patterns(lines: Sequence[str], source: str) -> list[Any]:
    from pathspec import GitIgnoreSpec

    try:
        patterns = GitIgnoreSpec.from_lines(line.strip() for line in lines).patterns
        return [pattern for pattern in patterns if pattern.include is not None]
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None
