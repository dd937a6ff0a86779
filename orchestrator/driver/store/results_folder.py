"""The results folder: one writer, any number of readers. docs/results.md gives the format."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

from orchestrator.core import json_rows
from orchestrator.core.errors import ConfigError, StoreError
from orchestrator.core.settings import digest
from orchestrator.core.study import Study
from orchestrator.core.trial import Trial
from orchestrator.host import fingerprints
from orchestrator.host.redaction import redact, redact_row

FORMAT = 1
MANIFEST, ROWS, LOGS, TRACES = "manifest.json", "results.jsonl", "logs", "traces"
STUDY, BEST, REPORT = "study.json", "best.yaml", "report.html"
_LOCK = ".lock"
_INTACT = ". The trials stored so far are intact; run the same command again to resume"


def read(folder: Path) -> dict[str, Trial]:
    """The latest row of each trial, by id."""
    _check_format(folder)
    path = folder / ROWS
    lines = _whole_rows(path.read_bytes()).split(b"\n") if path.exists() else []
    trials = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                trial = Trial(**json_rows.loads(line))
                trials[trial.id] = trial
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f"{path}, line {number}, is damaged ({error}); delete that line to go on"
            ) from None
    return trials


def _whole_rows(data: bytes) -> bytes:
    """Less a last row that is still being written, or that a crash has cut short."""
    start = data.rfind(b"\n") + 1
    try:
        json.loads(data[start:])
    except ValueError:
        return data[:start]
    return data + b"\n"  # an editor has taken its newline away


def flag_outdated(trials: Collection[Trial]) -> Iterator[Trial]:
    """Notes the rows that a folder holds from before an edit of the user's files, or an upgrade."""
    newest: dict[str, str] = {}
    libraries: dict[str, str] = {}
    for trial in sorted(trials, key=lambda trial: trial.finished_at or ""):
        newest |= trial.sources
        libraries |= trial.environment.get("libraries", {})
    for trial in trials:
        notes = [
            f"measured with an earlier version of {name}"
            for name, mark in trial.sources.items()
            if mark != newest[name] and fingerprints.WRITTEN not in (mark, newest[name])
        ]
        if not (own := trial.environment.get("libraries", {})).items() <= libraries.items():
            name = next(name for name in own if own[name] != libraries[name])
            notes.append(f"measured with {name} {own[name]}, and later rows with {libraries[name]}")
        yield replace(trial, notes=trial.notes + notes[:1]) if notes else trial


def read_study(folder: Path) -> Study:
    path = folder / STUDY
    try:
        return Study(**json.loads(path.read_bytes())) if path.exists() else Study()
    except (ValueError, TypeError):
        raise ConfigError(f"{path} is damaged; delete it, and rows rank by throughput") from None


class Mirror(Protocol):
    """Somewhere else that gets a copy of all that is written."""

    def row(self, line: bytes) -> None: ...
    def file(self, name: str, content: bytes) -> None: ...


class Writer:
    def __init__(self, folder: Path, descriptor: int) -> None:
        self.folder = folder
        self.mirrors: list[Mirror] = []
        self._descriptor = descriptor

    def origin(self) -> str:
        """Tells this folder from others of its name, wherever it is moved: its first row."""
        with (self.folder / ROWS).open("rb") as rows:
            return digest(rows.readline().strip().decode(errors="replace"))

    def append(self, trial: Trial) -> Trial:
        """Returns the trial as stored, once it is on disk."""
        row = _as_stored(redact_row(trial.to_dict()))
        self.append_line((json.dumps(row, allow_nan=False) + "\n").encode())
        return Trial(**row)

    def append_line(self, line: bytes) -> None:
        size, data = os.fstat(self._descriptor).st_size, line
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
            os.fsync(self._descriptor)
        except OSError as error:
            os.ftruncate(self._descriptor, size)
            raise _cannot_write(self.folder / ROWS, error) from None
        for mirror in self.mirrors:
            mirror.row(line)

    def save_study(self, study: Study) -> None:
        self.save(STUDY, json.dumps(redact(asdict(study)), indent=1).encode())

    def save(self, name: str, content: bytes) -> None:
        path = self.folder / name
        draft = path.with_name(f".{path.name}")  # a reader never sees half of it
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            draft.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise _cannot_write(path, error) from None
        for mirror in self.mirrors:
            mirror.file(name, content)

    def save_report(self, page: bytes) -> str | None:
        """Returns a warning if it fails, since the rows can make it again."""
        try:
            self.save(REPORT, page)
        except StoreError as error:
            with contextlib.suppress(OSError):
                (self.folder / REPORT).unlink()  # it would show an earlier sweep
            cause = str(error).partition(_INTACT)[0]
            return f"warning: {cause}; `orchestrator report --format html` makes it from the rows"
        return None


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    import filelock  # reading needs none

    if (folder / MANIFEST).exists():
        _check_format(folder)
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(folder / _LOCK, blocking=False))
            rows = held.enter_context((folder / ROWS).open("ab", buffering=0))
        except filelock.Timeout:
            raise ConfigError(f"output={folder} is in use by another sweep") from None
        except OSError as error:
            raise ConfigError(f"output={folder}: {error.strerror}") from None
        _prepare(folder, rows.fileno())
        yield Writer(folder, rows.fileno())


def _prepare(folder: Path, descriptor: int) -> None:
    rows = (folder / ROWS).read_bytes()
    if not (folder / MANIFEST).exists():
        if rows:
            raise ConfigError(f"output={folder} has a {ROWS} but no {MANIFEST}; choose another")
        try:
            with (folder / ".manifest").open("w") as draft:
                draft.write(json.dumps({"orchestrator_results": FORMAT}) + "\n")
                draft.flush()
                os.fsync(draft.fileno())
            os.replace(draft.name, folder / MANIFEST)
            if os.name == "posix":  # Windows cannot open a folder
                directory = os.open(folder, os.O_RDONLY)
                os.fsync(directory)
                os.close(directory)
        except OSError as error:
            raise _cannot_write(folder / MANIFEST, error) from None
    if (whole := len(_whole_rows(rows))) > len(rows):
        Writer(folder, descriptor).append_line(b"\n")
    else:
        os.ftruncate(descriptor, whole)


def _check_format(folder: Path) -> None:
    path = folder / MANIFEST
    try:
        version = int(json.loads(path.read_bytes())["orchestrator_results"])
    except OSError as error:
        raise ConfigError(f"{folder} is not a results folder: {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise ConfigError(f"{path} is not the manifest of a results folder") from None
    if version > FORMAT:
        raise ConfigError(f"{folder} has format {version}; upgrade orchestrator to open it")


def _cannot_write(path: Path, error: OSError) -> StoreError:
    return StoreError(f"cannot write {path}: {error.strerror}{_INTACT}")


def _as_stored(value: Any) -> Any:
    """JSON has no NaN. Rows share their texts, which are mostly the same in all."""
    if isinstance(value, dict):
        return {_as_stored(key): _as_stored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_stored(item) for item in value]
    if type(value) is str:
        return sys.intern(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value
