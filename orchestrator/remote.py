"""A sweep that runs as a Ray job, followed from its local results folder."""

import json
import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from orchestrator import session
from orchestrator.core.errors import ClusterError, ConfigError
from orchestrator.driver.store import results_folder
from orchestrator.driver.store.object_store import ObjectStore
from orchestrator.host.redaction import learn, redact, redact_row, restored
from orchestrator.jobs import parcel, wire
from orchestrator.jobs.client import GatewayError, Jobs, State, UnknownJob, Unreachable
from orchestrator.jobs.inside import ADDRESS_VARIABLES
from orchestrator.report import sinks
from orchestrator.report.results import Results

_TICKET = "job.json"
_POLL_SECONDS = 1.0
# A gateway that answers at all is more likely to get its head back.
_OUTAGE_SECONDS, _GATEWAY_SECONDS = 20.0, 60.0
_MISSING_MODULE = re.compile(r"^ModuleNotFoundError: No module named '([^']+)'", re.MULTILINE)
_RAYS_CHATTER = re.compile(r"\d{4}-\d\d-\d\d .*\bINFO\b|Running entrypoint")


@dataclass
class Ticket:
    """What a folder remembers of its last job. It is stored without its secrets."""

    address: str
    id: str = field(default_factory=lambda: f"orchestrator-{uuid.uuid4().hex[:12]}")
    # Where the job keeps the results, if that is not the folder.
    uri: str | None = None
    track: dict[str, str] = field(default_factory=dict)


class Job:
    """The job that was last submitted with this folder as its `output`."""

    def __init__(self, folder: str | Path, _ticket: Ticket | None = None) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._ticket = _ticket or _read_ticket(self.folder)
        self.id, self.address = self._ticket.id, redact(self._ticket.address)
        self._jobs, self._log = Jobs(self._ticket.address), wire.LogReader()
        # How many records are stored with no gap, and those that came after a gap.
        self._stored = 0
        self._waiting: dict[int, wire.Record] = {}
        # The trackers that the job wrote itself. None until its last record has come.
        self._tracked: list[str] | None = None
        self._last_error = ""

    def status(self) -> str:
        """PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED, as Ray has it."""
        return self._jobs.state(self.id).status

    def fetch(self) -> Results:
        """Stores what the job has finished so far, and returns the folder's trials."""
        state = self._jobs.state(self.id)
        self._receive(state, thorough=True)
        return self._conclude() if state.ended else session.load(self.folder)

    def stop(self) -> Results:
        """Ends the job, and fetches."""
        self._jobs.stop(self.id)
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while not self._jobs.state(self.id).ended and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 4)
        return self.fetch()

    def wait(self, *, quiet: bool = False) -> Results:
        """Stores results as they come, until the job ends. A trial that fails is a row."""
        results, status = self.follow(quiet=quiet)
        if status and self._tracked is None:
            kind = ConfigError if status == 2 else ClusterError
            raise kind(f"the job failed: {self._last_error or 'see its log in Ray'}")
        return results

    def follow(self, *, quiet: bool = False) -> tuple[Results, int]:
        """As `wait`, but it also returns the job's exit status, and does not raise for that."""
        answered = time.monotonic()
        while True:
            asked = time.monotonic()
            try:
                state = self._jobs.state(self.id)
                self._show(self._receive(state, thorough=state.ended), quiet=quiet)
            except Unreachable as error:
                patience = _GATEWAY_SECONDS if isinstance(error, GatewayError) else _OUTAGE_SECONDS
                if time.monotonic() > answered + patience:
                    raise ClusterError(
                        f"{error}; what has arrived is in {self.folder}, and "
                        "`orchestrator job attach` follows the job again"
                    ) from None
                time.sleep(_POLL_SECONDS)
                continue
            answered = time.monotonic()
            if state.ended:
                return self._conclude(), _exit_status(state)
            # The whole log comes each time, so a long one is asked for less often.
            time.sleep(max(_POLL_SECONDS, 5 * (answered - asked)))

    def _show(self, lines: list[str], *, quiet: bool) -> None:
        if missing := _MISSING_MODULE.search("\n".join(lines)):
            raise ClusterError(
                f"the cluster lacks the module '{missing[1]}'; install it there, or in a "
                "--runtime-env file list its package under `pip`, or set `py_executable: uv run`"
            )
        for line in (line for line in lines if line.strip() and not _RAYS_CHATTER.match(line)):
            if line.startswith("error: "):
                self._last_error = redact(line.removeprefix("error: "))
            if not quiet:
                session.warn(line)

    def _receive(self, state: State, *, thorough: bool) -> list[str]:
        """Returns the log's new lines of text. `thorough` also looks for a lost end of the log."""
        log = self._jobs.log(self.id)
        records, lines = self._log.news(log) if log is not None else ([], [])
        self._store(records)
        if state.node and (self._waiting or (thorough and self._tracked is None)):
            journal = self._jobs.log_file(state.node, wire.journal_of(self.id))
            self._store(wire.LogReader().news(journal or "")[0])
            lacks_its_end = self._tracked is None and (log is None or state.status == "SUCCEEDED")
            if thorough and (self._waiting or (lacks_its_end and not journal)):
                self._write([self._waiting.pop(number) for number in sorted(self._waiting)])
                session.warn(
                    "warning: results may be missing. The job's log is not whole, and "
                    f"{self.address}/api/v0/logs serves no copy; submitting again resumes"
                )
        return lines

    def _store(self, records: list[wire.Record]) -> None:
        """In their order, since a later row of a trial replaces an earlier one."""
        self._waiting |= {r.number: r for r in records if r.number and r.number > self._stored}
        ready = [record for record in records if record.number is None]
        if ready:  # from the first release, which writes every tracker and sends no last record
            self._tracked = []
        while self._stored + 1 in self._waiting:
            self._stored += 1
            ready.append(self._waiting.pop(self._stored))
        self._write(ready)

    def _write(self, records: list[wire.Record]) -> None:
        if not records:
            return
        with results_folder.writing(self.folder) as writer:
            have = set((self.folder / results_folder.ROWS).read_bytes().splitlines(keepends=True))
            # This machine may know secrets that the cluster does not.
            for _, name, content in records:
                if name == wire.END:
                    self._tracked = json.loads(content)
                elif name == wire.ROW:
                    line = f"{json.dumps(redact_row(json.loads(content)))}\n".encode()
                    if line not in have:
                        writer.append_line(line)
                elif name.startswith(f"{results_folder.LOGS}/"):
                    writer.save(name, redact(content.decode(errors="replace")).encode())
                else:
                    writer.save(name, content)

    def _conclude(self) -> Results:
        """Writes the report, and the trackers that the job has left to this machine."""
        uri = _whole(self._ticket.uri, "report.html at the output's URI")
        if not (results := session.load(uri or self.folder)):
            return results
        with results_folder.writing(self.folder) as writer:
            writer.mirrors += [ObjectStore(uri)] if uri else []
            session.write_report(writer, results)
            origin = writer.origin()
        for name in self._ticket.track.keys() - set(self._tracked or ()):
            target = _whole(self._ticket.track[name], f"track.{name}")
            sinks.send(results, {name: target}, session.warn, origin)
        return results


def start(
    ticket: Ticket,
    folder: Path,
    arguments: Sequence[str],
    files: Sequence[Path],
    runtime_env: Mapping[str, Any],
) -> Job:
    """The job resumes from all that an earlier one on this folder finished."""
    job = Job(folder, ticket)
    if (job.folder / _TICKET).exists():
        _collect_the_earlier_job(job.folder, ticket.address)
    seed = [job.folder / results_folder.MANIFEST, job.folder / results_folder.ROWS]
    with (
        results_folder.writing(job.folder) as writer,
        parcel.packed(ticket.id, arguments, files, seed, runtime_env) as packed,
    ):
        # First, so that a crash cannot leave a job that no folder knows of.
        writer.save(_TICKET, json.dumps(redact(asdict(ticket))).encode())
        Jobs(ticket.address).submit(ticket.id, *packed)
    return job


def _collect_the_earlier_job(folder: Path, address: str) -> None:
    ticket = _read_ticket(folder, address)
    try:
        earlier = Job(folder, ticket)
        if earlier.status() in ("PENDING", "RUNNING"):
            raise ConfigError(
                f"{folder} has a job that is still running; "
                "`orchestrator job attach` follows it, and `orchestrator job stop` ends it"
            )
        earlier.fetch()
    except ClusterError as error:
        # Another cluster may be gone. On this one, the job may still run.
        if ticket.address == address and not isinstance(error, UnknownJob):
            raise


def _read_ticket(folder: Path, address: str = "") -> Ticket:
    try:
        ticket = Ticket(**json.loads((folder / _TICKET).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise ConfigError(
            f"{folder} has no readable {_TICKET}: no job was submitted to it"
        ) from None
    known = [address, *(os.environ.get(name, "") for name in ADDRESS_VARIABLES)]
    learn(known)
    ticket.address = next((one for one in known if redact(one) == ticket.address), ticket.address)
    if "<" in ticket.address and not address:
        raise ConfigError(
            f"{ticket.address} has a secret, which is not stored: set RAY_ADDRESS to the whole URL"
        )
    return ticket


def _whole(uri: str | None, what: str) -> str | None:
    """With its secrets from the environment. None, and a warning, if one is not there."""
    if uri and "<" in (uri := restored(uri)):
        session.warn(f"warning: {what} was not written: the secret in {uri} is not stored")
        return None
    return uri


def _exit_status(state: State) -> int:
    if state.status == "SUCCEEDED":
        return 0
    if state.exit_code in (1, 2):
        return state.exit_code
    cause = redact(state.message.strip().partition("\n")[0])
    raise ClusterError(f"the job ended as {state.status}: {cause}; submitting again resumes")
