"""The runs of a verified trial, repeated in warm processes: no Ray, fork, judging or storing.

cost.py starts it under torchrun, with `trial` or `reference` and the trial's overrides.
"""

import gc
import sys
import time
from dataclasses import replace
from statistics import median

import torch
import torch.distributed as dist
from harness.replay import grid_of

from orchestrator.core.spec import Measure
from orchestrator.core.task import Check, Task
from orchestrator.driver.verify.reference import reference_of
from orchestrator.runtime.tasks.measure import measure
from orchestrator.runtime.tasks.verify.curve import curve
from orchestrator.runtime.tasks.verify.probe import probe

CPU = torch.device("cpu")


def trial(spec):
    measure(Task("measure", spec), CPU, time.perf_counter(), None)
    probe(Task("probe", spec), CPU)


def reference(spec):
    alone, check = reference_of(spec), Check(replicas=spec.replicas)
    probe(Task("reference", alone, check=check), CPU)
    timed = Measure(0, spec.measure.warmup + spec.measure.steps)
    curve(Task("curve", replace(alone, measure=timed), check=check), CPU)


def seconds(run, spec):
    start = time.perf_counter()
    run(spec)
    return time.perf_counter() - start


if __name__ == "__main__":
    run = {"trial": trial, "reference": reference}[sys.argv[1]]
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("gloo", **(alone if run is reference else {}))
    points = grid_of(*sys.argv[2:]).points
    gc.freeze()  # as in a rank, whose collections do not walk all of torch
    times = [seconds(run, point.spec) for point in points]
    # Each process makes references of its own, so two are made in that time.
    print(f"seconds {median(times[1:]) / (2 if run is reference else 1)}\n", end="", flush=True)
    dist.destroy_process_group()
