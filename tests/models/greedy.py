"""A trial that fills its node's memory, and a small one that runs beside it until then."""

import time
from pathlib import Path

import torch
from known import linear

from orchestrator import Workload


def build(gigabytes: int, signals: str) -> Workload:
    beside = Path(signals.removeprefix("at:"), "beside")
    if not gigabytes and not beside.exists():
        beside.touch()
        time.sleep(120)
    if gigabytes:
        while not beside.exists():
            time.sleep(0.05)
        kept = torch.ones(gigabytes * 2**28)
        time.sleep(120)
        del kept
    return linear()
