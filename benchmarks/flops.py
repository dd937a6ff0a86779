"""Our FLOP count, torch's and DeepSpeed's, beside the value derived by hand.

Needs DeepSpeed: `DS_BUILD_OPS=0 pip install deepspeed`. Its profiler sees the forward pass only
and takes backward to be twice that, as its own report does.
"""

import contextlib
import io

import torch
from common import check, finish
from deepspeed.profiling.flops_profiler import FlopsProfiler
from harness.flop_cases import CASES
from torch.utils.flop_counter import FlopCounterMode

import orchestrator


def ours(case):
    return orchestrator.count_flops(case.runner()).model


def torchs(case):
    run = case.runner()
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def deepspeeds(case):
    """Twice its multiply-adds, since its FLOPs include elementwise work."""
    module, *inputs = case.make()
    profiler = FlopsProfiler(module)
    with contextlib.redirect_stdout(io.StringIO()), torch.set_grad_enabled(case.backward):
        profiler.start_profile()
        try:
            module(*inputs)
            return int(2 * profiler.get_total_macs() * (3 if case.backward else 1))
        finally:
            profiler.end_profile()


def attempt(count, case):
    try:
        return count(case)
    except Exception as error:
        return type(error).__name__


if __name__ == "__main__":
    counters = {"orchestrator": ours, "torch": torchs, "DeepSpeed": deepspeeds}
    # One counter at a time: DeepSpeed's leaves torch patched.
    counts = {name: [attempt(count, c) for c in CASES.values()] for name, count in counters.items()}
    derived = [case.flops for case in CASES.values()]
    print(f"{'case':<34}", *(f"{name:>14}" for name in ("derived", *counters)))
    for name, right, *found in zip(CASES, derived, *counts.values(), strict=True):
        print(
            f"{name:<34}", f"{right:>14}", *(f"{n:>13}{' ' if n == right else '*'}" for n in found)
        )
    exact = {
        name: sum(a == b for a, b in zip(found, derived, strict=True))
        for name, found in counts.items()
    }
    print(f"{'exact, of ' + str(len(CASES)):<49}", *(f"{n:>13} " for n in exact.values()))
    check("cases that we get wrong", len(CASES) - exact["orchestrator"], at_most=0)
    finish()
