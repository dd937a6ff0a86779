"""From an exception in a rank to a status and a message that shows the user's own line."""

import re
import traceback
from collections.abc import Iterator

import torch
import torch.distributed as dist

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.task import Failure, Status
from orchestrator.host.fingerprints import is_users

_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|std::bad_alloc|CUDA error: out of memory|_STATUS_ALLOC_FAILED"
)
_PEER_LEFT = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|gloo/transport|remote process exit"
)
_MOST_CHARACTERS = 1500


class Explained(Exception):
    """A failure from another process."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def explain(error: BaseException, rank: int) -> Failure:
    if isinstance(error, Explained):
        return error.failure
    for cause in _chain(error):
        if isinstance(cause, InvalidTrial):
            return Failure("invalid", str(cause), rank)
    status: Status = "oom" if any(map(is_out_of_memory, _chain(error))) else "error"
    kind = "" if isinstance(error, OrchestratorError) else f"{type(error).__name__}: "
    lines = [f"rank {rank}: {kind}{str(error).strip()[:_MOST_CHARACTERS]}"]
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    lines += [f"  {f.filename}:{f.lineno} in {f.name}: {f.line}" for f in reversed(frames[-3:])]
    echo = isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and bool(_PEER_LEFT.search(str(error)))
    )
    return Failure(status, "\n".join(lines), rank, secondary=echo)


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return typed or bool(_OUT_OF_MEMORY.search(str(error)))


def needs_values(error: BaseException) -> bool:
    """Whether code failed only because its tensors were fake."""
    kinds = ("DataDependent", "DynamicOutputShape", "UnsupportedOperator", "UnsupportedFake")
    words = ("FakeTensor", "tensor subclasses", "meta tensor")
    return type(error).__name__.startswith(kinds) or any(word in str(error) for word in words)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
