"""From an exception in a rank to a status and a message that shows the user's own line."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.task import Failure, Status
from orchestrator.host.fingerprints import is_users
from orchestrator.host.redaction import redact

# The host's allocators; torch, CUDA's runtime and driver, Triton and NCCL; cuBLAS, cuDNN and cuFFT.
_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|std::bad_alloc"
    r"|(?i:cuda)[^\n]{0,30}out of memory|CUDA_ERROR_OUT_OF_MEMORY|Failed to CUDA\w* \w*alloc"
    r"|CU\w+_ALLOC(ATION)?_FAILED"
)
_PEER_LEFT = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|gloo/transport|remote process exit"
)
_MOST_CHARACTERS = 1500


class Explained(Exception):
    """A failure that has its status and message already."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@contextmanager
def analysing() -> Iterator[None]:
    """What fails in here is no failure of the trial, whose steps have run."""
    try:
        yield
    except Exception as error:
        traceback.print_exception(error)
        raise Explained(replace(explain(error, dist.get_rank()), in_analysis=True)) from None


def explain(error: BaseException, rank: int) -> Failure:
    if isinstance(error, Explained):
        return error.failure
    for cause in _chain(error):
        if isinstance(cause, InvalidTrial):
            return Failure("invalid", str(cause), rank)
    status: Status = "oom" if is_out_of_memory(error) else "error"
    kind = "" if isinstance(error, OrchestratorError) else f"{type(error).__name__}: "
    lines = [f"rank {rank}: {kind}{redact(str(error)).strip()[:_MOST_CHARACTERS]}"]
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    lines += [f"  {f.filename}:{f.lineno} in {f.name}: {f.line}" for f in reversed(frames[-3:])]
    echo = isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and bool(_PEER_LEFT.search(str(error)))
    )
    return Failure(status, "\n".join(lines), rank, secondary=echo and status != "oom")


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(cause))
        for cause in _chain(error)
    )


def needs_values(error: BaseException) -> bool:
    """Whether code failed only because its tensors were fake."""
    kinds = ("DataDependent", "DynamicOutputShape", "UnsupportedOperator", "UnsupportedFake")
    words = ("FakeTensor", "tensor subclasses", "meta tensor")
    return type(error).__name__.startswith(kinds) or any(word in str(error) for word in words)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # The compilers keep their cause in an attribute of their own.
        error = getattr(error, "inner_exception", None) or error.__cause__
