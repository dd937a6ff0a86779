"""How fast a rank's core is just now: the time that fixed pieces of work take on it.

Frozen: stored paces are compared across versions.
"""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from statistics import fmean

import psutil
import torch
from torch.nn import functional

from orchestrator.core.errors import OrchestratorError
from orchestrator.runtime.backend import heap

Pacer = Callable[[], dict[str, float]]


@contextlib.contextmanager
def pacer() -> Iterator[Pacer]:
    """Enter it before the user's code is loaded.

    The work is done in a fork and timed in processor seconds. Otherwise a global setting or a
    thread of the user's would slow it along with the step, and the slowdown would cancel out.
    """
    ours, theirs = multiprocessing.Pipe()
    if (child := os.fork()) == 0:
        try:
            ours.close()
            _serve(theirs)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    theirs.close()
    rank = psutil.Process()

    def ask() -> dict[str, float]:
        try:
            os.sched_setaffinity(child, {rank.cpu_num()})
            ours.send(None)
            times: dict[str, float] = ours.recv()
        except (EOFError, OSError):
            raise OrchestratorError(
                "the process that takes the pace died; measure.pace_seconds=0 does without"
            ) from None
        return times

    try:
        yield ask
    finally:
        with contextlib.suppress(ChildProcessError):  # the user's code may have reaped it
            if os.waitpid(child, os.WNOHANG)[0] == 0:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        ours.close()


def _serve(rank: Connection) -> None:
    rank.recv()  # idle until the timed steps are over
    torch.set_num_threads(1)
    heap.shuffle()
    work = _Work()
    for _ in range(5):
        work.times()
    while True:
        rank.send(work.times())
        rank.recv()


class _Work:
    """Stored times are compared across versions, so work that changes needs a new name."""

    def __init__(self) -> None:
        self._inputs, self._labels = torch.rand(2, 16, 32), torch.zeros(32, dtype=torch.long)
        self._weight = torch.rand(32, 32, requires_grad=True)
        self._terms, self._sums = torch.ones(2**15), torch.zeros(2**15)
        self._table, self._filler = torch.ones(2**21), torch.ones(2**19)
        self._places, self._found = torch.randint(2**21, (2**15,)), torch.zeros(2**15)

    def times(self) -> dict[str, float]:
        """All is first run untimed, so that what the step left in the caches does not count."""
        for _ in range(2):
            self.network()
        network = fmean(_seconds(self.network) for _ in range(2))
        self.lookups()
        self._filler.sum()  # moves both out of the core's own cache
        chain = _seconds(self.chain)  # meanwhile, other cores may push them out of the shared one
        evicted = _seconds(self.network) + _seconds(self.lookups)
        return {"network_s": network, "chain_s": chain, "evicted_s": evicted}

    def network(self) -> None:
        """Many small operators, which a busy second thread of the core slows."""
        normed = functional.layer_norm(self._inputs, (32,))
        hidden = functional.gelu(functional.linear(normed, self._weight))
        attended = self._inputs + (hidden @ hidden.mT).softmax(-1) @ hidden
        loss = functional.cross_entropy(attended.flatten(0, 1), self._labels)
        torch.autograd.grad(loss, self._weight)

    def chain(self) -> None:
        """Additions that each wait for the last, which only the clock rate changes."""
        for _ in range(48):
            torch.cumsum(self._terms, 0, out=self._sums)

    def lookups(self) -> None:
        torch.index_select(self._table, 0, self._places, out=self._found)


def _seconds(work: Callable[[], object]) -> float:
    started, used = time.perf_counter(), time.thread_time()
    work()
    used, passed = time.thread_time() - used, time.perf_counter() - started
    # Some sandboxes count processor time in ticks that are longer than the work.
    return min(used, passed) or passed
