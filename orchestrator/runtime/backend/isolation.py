"""Runs a function in a fork, so that process groups, caches and patches end with it."""

import multiprocessing
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from orchestrator.core.errors import OrchestratorError
from orchestrator.runtime.backend import failures

T = TypeVar("T")


def in_a_fork(function: Callable[[], T]) -> T:
    """Only for a process that has run no threaded operator."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)

    def answer() -> None:
        # Rebuilds the thread pool now. Autograd's threads would race to, and abort.
        torch.set_num_threads(torch.get_num_threads())
        try:
            theirs.send((function(), None))
        except Exception as error:
            theirs.send((None, failures.explain(error, 0)))

    child = context.Process(target=answer)
    child.start()
    theirs.close()
    result: Any
    try:
        result, failure = ours.recv()
    except EOFError:
        child.join()
        raise OrchestratorError(f"its process died with status {child.exitcode}") from None
    child.join()
    if failure is not None:
        raise failures.Explained(failure)
    return result
