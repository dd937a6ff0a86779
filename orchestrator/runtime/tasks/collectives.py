"""A timed run of workload=collectives. `doctor` makes one too."""

from functools import partial

import torch

from orchestrator.core.reports import TimedReport
from orchestrator.core.spec import Spec
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.device import time_calls
from orchestrator.runtime.model import targets
from orchestrator.runtime.tasks.lengthen import lengthened


def measure_collective(spec: Spec, device: torch.device) -> TimedReport:
    collective = targets.call_target("workload", spec.workload)
    collective.check()
    time_calls(collective, spec.measure.warmup, device)
    distributed.barrier(device)
    timed = partial(time_calls, collective, spec.measure.steps, device)
    size = collective.whole.nbytes
    return {
        "step_times_s": lengthened(timed(), spec.min_timed_seconds, timed, device),
        "metrics": {"algorithm_bytes": size, "bus_bytes": size * collective.bus_factor},
        "environment": distributed.environment(device),
        "losses": [],
        "reported": {},
        "notes": [],
    }
