"""The results folder: one writer, any number of readers. docs/results.md gives the format."""

import contextlib
import fcntl
import json
import math
import os
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

from orchestrator.core.errors import ConfigError, StoreError
from orchestrator.core.study import Study
from orchestrator.core.trial import Trial
from orchestrator.host import fingerprints
from orchestrator.host.redaction import redact

FORMAT = 1
MANIFEST, ROWS, LOGS, TRACES = "manifest.json", "results.jsonl", "logs", "traces"
STUDY, BEST, REPORT = "study.json", "best.yaml", "report.html"


def read(folder: Path) -> dict[str, Trial]:
    """The latest row of each trial, by id."""
    _check_format(folder)
    path = folder / ROWS
    # What follows the last newline is a row still being written, or one cut short by a crash.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    trials = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                trial = Trial(**json.loads(line))
                trials[trial.id] = trial
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f"{path}, line {number}, is damaged ({error}); delete that line to go on"
            ) from None
    return trials


def flag_outdated(trials: Collection[Trial]) -> Iterator[Trial]:
    """Notes the rows that a folder holds from before an edit of the user's files."""
    newest: dict[str, str] = {}
    for trial in sorted(trials, key=lambda trial: trial.finished_at or ""):
        newest |= trial.sources
    for trial in trials:
        notes = [
            f"measured with an earlier version of {name}"
            for name, mark in trial.sources.items()
            if mark != newest[name] and fingerprints.WRITTEN not in (mark, newest[name])
        ]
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

    def append(self, trial: Trial) -> Trial:
        """Returns the trial as stored, once it is on disk."""
        row = _finite(redact(trial.to_dict()))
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
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}")  # a reader never sees half of it
            draft.write_bytes(content)
            draft.replace(path)
        except OSError as error:
            raise _cannot_write(path, error) from None
        for mirror in self.mirrors:
            mirror.file(name, content)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    if (folder / MANIFEST).exists():
        _check_format(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / ROWS, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
    except OSError as error:
        raise ConfigError(f"output={folder}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"output={folder} is in use by another sweep") from None
        _prepare(folder, descriptor)
        yield Writer(folder, descriptor)
    finally:
        os.close(descriptor)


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
            directory = os.open(folder, os.O_RDONLY)
            os.fsync(directory)
            os.close(directory)
        except OSError as error:
            raise _cannot_write(folder / MANIFEST, error) from None
    os.ftruncate(descriptor, rows.rfind(b"\n") + 1)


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
    return StoreError(
        f"cannot write {path}: {error.strerror}. The trials stored so far are intact; "
        "run the same command again to resume"
    )


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
