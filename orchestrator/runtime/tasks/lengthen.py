"""Makes a run last its minimum time, by timing its steps again."""

import time
from collections.abc import Callable

import torch

from orchestrator.runtime.backend import distributed

# Where getting ready for a pass takes far longer than the pass, the run ends after so many times
# its minimum time.
_MOST_WAITING = 4


def lengthened(
    step_times: list[float],
    seconds: float,
    take_again: Callable[[], list[float] | None],
    device: torch.device,
) -> list[float]:
    """`take_again` gives the times of a further pass, or None if that was not like the first.

    All ranks take the same number of passes.
    """
    times, total = list(step_times), sum(step_times)
    deadline = time.monotonic() + _MOST_WAITING * seconds
    while seconds and distributed.all_min(total < seconds and time.monotonic() < deadline, device):
        further = take_again()
        if not distributed.all_min(further is not None, device):
            break
        times += further or ()
        total += sum(further or ())
    return times
