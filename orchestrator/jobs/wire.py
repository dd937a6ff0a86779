"""Results on their way home from a job, as numbered records.

Each record is a line of the job's log, which is all that Ray's Jobs API gives back. Ray may rotate
that log, so the records also go to a journal in the node's log folder, which Ray's log API serves.
"""

import base64
import contextlib
import json
import os
import re
import sys
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from orchestrator.core.errors import ClusterError

_MARK = "@orchestrator-data "
# Jobs of the first release number none.
_RECORD = re.compile(rf"{_MARK}(?:(\d+) )?(\S+) ([A-Za-z0-9+/=]+)")
_REST_OF_A_RECORD = re.compile(r"(\S* ){,3}[A-Za-z0-9+/=]{16,}|[A-Za-z0-9+/=]*")
# The names under which a row travels, and the last record of a job that was not cut short.
ROW, END = "-", "+"
JOB_VARIABLE = "ORCHESTRATOR_JOB"


class Record(NamedTuple):
    number: int | None
    name: str
    content: bytes


def journal_of(job_id: str) -> str:
    return f"{job_id}.results"


class Sender:
    """A mirror of all that the store writes."""

    def __init__(self) -> None:
        self._sent = 0
        self._journal: Path | None = None

    def row(self, line: bytes) -> None:
        self.file(ROW, line)

    def file(self, name: str, content: bytes) -> None:
        from orchestrator.jobs.client import log_folder

        self._sent += 1
        packed = base64.b64encode(zlib.compress(content)).decode()
        data = f"{_MARK}{self._sent} {name} {packed}\n".encode()
        if self._journal is None and (folder := log_folder()):
            self._journal = folder / journal_of(os.environ[JOB_VARIABLE])
        if self._journal:
            # The submitter notices a record that reached neither place.
            with contextlib.suppress(OSError), self._journal.open("ab") as journal:
                journal.write(data)
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]

    def end(self, trackers: Sequence[str]) -> None:
        """`trackers` are those that the job has written itself."""
        self.file(END, json.dumps(trackers).encode())


@cache
def sender() -> Sender:
    return Sender()


def read(line: str) -> Record | None:
    """None if the line is ordinary text, or a record that was cut."""
    if not (match := _RECORD.search(line)):
        return None
    number, name, packed = match.groups()
    if name.startswith("/") or ".." in name.split("/") or re.search(r"[\\:]", name):
        raise ClusterError(f"the job sent a file that lies outside the results folder: {name}")
    try:
        content = zlib.decompress(base64.b64decode(packed))
    except (ValueError, zlib.error):
        return None
    return Record(int(number) if number else None, name, content)


class LogReader:
    """Ray gives the whole log each time, less any start that it has rotated away."""

    def __init__(self) -> None:
        self._read = ""

    def news(self, log: str) -> tuple[list[Record], list[str]]:
        """The records and the ordinary lines that it has not returned before."""
        log = log[: log.rfind("\n") + 1]
        last = self._read[self._read.rfind("\n", 0, -1) + 1 :]
        if log.startswith(self._read):
            start = len(self._read)
        else:
            start = found + len(last) if (found := log.find(last)) >= 0 and last.strip() else 0
        self._read, lines = log, log[start:].split("\n")[:-1]
        records = [record for record in map(read, lines) if record]
        if lines and start == 0 and _REST_OF_A_RECORD.fullmatch(lines[0]):
            del lines[0]
        return records, [line for line in lines if _MARK not in line]
