"""Working out which rank is at fault, and saying why."""

import re
import signal
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from orchestrator.core.task import Failure
from orchestrator.host.fingerprints import is_users

_FRAME = re.compile(r'File "(?P<file>.+)", line (?P<line>\d+) in (?P<function>.+)')
# A rank whose innermost frame is here is most likely waiting for another. NCCL returns at once, so
# on a GPU it waits where it next synchronises.
_WAITING = re.compile(
    r"torch/(distributed/|autograd/graph|nn/parallel/|cuda/|accelerator/)"
    r"|runtime/(backend/(distributed|device|cuda)|parallel/)"
)


def first_cause(failures: Iterable[Failure | None]) -> Failure | None:
    """The earliest failure that is not the echo of another."""
    return min(filter(None, failures), key=lambda failure: failure.secondary, default=None)


def oom_kills() -> int:
    """How many processes the kernel has killed for memory since it booted."""
    try:
        match = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(match[1]) if match else 0


def death(rank: int, code: int | None, stack: str, log: str, *, oom_killed: bool) -> Failure:
    """For a rank that ended without a report."""
    if code == -signal.SIGKILL and oom_killed:
        # The kernel takes ranks first, whoever used up the memory.
        return Failure(
            "oom", f"rank {rank} was killed by the kernel: out of memory", rank, retry=True
        )
    if code is None:
        how = "was killed along with its supervisor"
    elif code < 0:
        how = f"was killed by {signal.Signals(-code).name}"
    else:
        how = f"exited with status {code}"
    lines = [f"rank {rank} {how}", *_frames_to_show(stack)]
    lines += [f"  output: {line}" for line in log.strip().splitlines()[-3:]]
    # A node that is being shut down sends SIGTERM to all, and the agent may be the last to go.
    return Failure("lost", "\n".join(lines), rank, retry=code in (None, -signal.SIGTERM))


def hang(stacks: dict[int, str], seconds: float) -> Failure:
    """Names the ranks that are not merely waiting in a collective; all, if every one is.

    Ranks on GPUs also wait at any line that reads a value, so those with least company come first.
    """
    places = {rank: "".join(f[0] for f in _frames(stack)[:1]) for rank, stack in stacks.items()}
    company = Counter(places.values())
    busy = [rank for rank, place in places.items() if not _WAITING.search(place)]
    shown = sorted(busy or stacks, key=lambda rank: company[places[rank]])
    who = f"rank {shown[0]} did not finish" if busy or len(stacks) == 1 else "no rank finished"
    lines = [f"{who} within timeout={seconds:g} s"]
    for rank in shown[:4]:
        lines += [f"rank {rank} was at:", *(_frames_to_show(stacks[rank]) or ["  (no stack)"])]
    return Failure("timeout", "\n".join(lines), shown[0], secondary=not busy)


def _frames(stack: str) -> list[re.Match[str]]:
    """The main thread's frames, innermost first. faulthandler prints that thread last."""
    return list(_FRAME.finditer(stack.rpartition("(most recent call first)")[2]))


def _frames_to_show(stack: str) -> list[str]:
    frames = _frames(stack)
    chosen = frames[:1] + [frame for frame in frames[1:] if is_users(frame["file"])][:5]
    return [f"  {frame['file']}:{frame['line']} in {frame['function']}" for frame in chosen]
