"""A sweep that runs as a Ray job, followed from its local results folder."""

import json
import re
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.core.errors import ClusterError, ConfigError
from orchestrator.core.units import printable
from orchestrator.driver.store import results_folder
from orchestrator.host.redaction import redact
from orchestrator.jobs import wire
from orchestrator.jobs.client import Jobs, State, UnknownJob, Unreachable

_TICKET = "job.json"
_POLL_SECONDS = 1.0
_OUTAGE_SECONDS = 20.0
_MISSING_MODULE = re.compile(r"^ModuleNotFoundError: No module named '([^']+)'", re.MULTILINE)


class RemoteSweep:
    def __init__(self, folder: Path) -> None:
        try:
            ticket = json.loads((folder / _TICKET).read_text())
            self.address, self.job_id = ticket["address"], ticket["id"]
        except (OSError, ValueError, KeyError):
            raise ConfigError(
                f"{folder} has no readable {_TICKET}: no job was submitted to it"
            ) from None
        self.folder, self._jobs = folder, Jobs(self.address)
        self._lines_read = 0

    @classmethod
    def submit(
        cls, address: str, arguments: Sequence[str], folder: Path, runtime_env: dict[str, Any]
    ) -> "RemoteSweep":
        """Resumes from all that an earlier job on this folder finished."""
        jobs = Jobs(address)
        if (folder / _TICKET).exists():
            with suppress(Unreachable, UnknownJob):  # that cluster is gone
                earlier = cls(folder)
                if not earlier.state().ended:
                    raise ConfigError(
                        f"{folder} has a job that is still running; "
                        f"`orchestrator job attach` follows it, and `orchestrator job stop` ends it"
                    )
                earlier.fetch()
        job_id = f"orchestrator-{uuid.uuid4().hex[:12]}"
        with results_folder.writing(folder) as writer:
            # First, so that a crash cannot leave a job that no folder knows of.
            writer.save(_TICKET, json.dumps({"address": address, "id": job_id}).encode())
            jobs.submit(
                job_id,
                arguments,
                [folder / results_folder.MANIFEST, folder / results_folder.ROWS],
                runtime_env,
            )
        return cls(folder)

    def state(self) -> State:
        return self._jobs.state(self.job_id)

    def stop(self) -> None:
        self._jobs.stop(self.job_id)
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while not self.state().ended and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 4)

    def fetch(self) -> list[str]:
        """Stores what the job has finished. Returns its new lines of ordinary text."""
        lines = self._jobs.log(self.job_id).split("\n")[:-1]
        new, self._lines_read = lines[self._lines_read :], len(lines)
        records = [(line, wire.read(line)) for line in new]
        if any(record for _, record in records):
            with results_folder.writing(self.folder) as writer:
                have = set(
                    (self.folder / results_folder.ROWS).read_bytes().splitlines(keepends=True)
                )
                for name, content in (record for _, record in records if record):
                    if name != wire.ROW:
                        writer.save(name, content)
                    elif content not in have:
                        writer.append_line(content)
        return [redact(line) for line, record in records if record is None]

    def follow(self) -> int:
        """Shows progress and stores results until the job ends. Returns its exit status."""
        answered, text = time.monotonic(), []
        while True:
            asked = time.monotonic()
            try:
                state = self.state()
                text += (lines := self.fetch())
            except Unreachable as error:
                if time.monotonic() > answered + _OUTAGE_SECONDS:
                    raise ClusterError(f"{error}; what has arrived is in {self.folder}") from None
                time.sleep(_POLL_SECONDS)
                continue
            answered = time.monotonic()
            if missing := _MISSING_MODULE.search("\n".join(lines)):
                raise ClusterError(
                    f"the cluster lacks the module '{missing[1]}'; install it there, "
                    "or list its package under `pip` in a --runtime-env file"
                )
            for line in filter(_worth_showing, lines):
                print(printable(line), file=sys.stderr, flush=True)
            if state.ended:
                break
            # The whole log comes each time, so a long one is asked for less often.
            time.sleep(max(_POLL_SECONDS, 5 * (answered - asked)))
        if state.status == "SUCCEEDED":
            return 0
        if state.exit_code not in (1, 2):
            cause = redact(state.message.strip().splitlines()[0]) if state.message.strip() else ""
            raise ClusterError(
                f"the job ended as {state.status}: {cause}; submitting again resumes"
            )
        return state.exit_code


def _worth_showing(line: str) -> bool:
    """Not Ray's own chatter about the job."""
    return not re.match(r"\d{4}-\d\d-\d\d .*\bINFO\b|Running entrypoint", line)
