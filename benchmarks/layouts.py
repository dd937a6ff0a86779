"""Layouts against hand-written torchrun scripts, FSDP's memory, and planned traffic."""

import sys

import torchrun_layouts as peer
from common import TORCHRUN, check, finish, ratio, scratch
from harness.turns import in_turns, wait_for_the_script

import orchestrator

CASES = ("ddp", "zero1", "fsdp", "tensor", "fsdp-fused", "tensor-fused")
ROUNDS, FUSED_ROUNDS = 50, 15


def build(address, case):
    wait_for_the_script(address)
    return peer.workload(case)[0]


def step_time(case, folder):
    kind, _, fused = case.partition("-")
    overrides = ["workload=custom", "workload._target_=layouts.build", f"+workload.case={case}"]
    overrides += ["parallel.tensor=2" if kind == "tensor" else f"parallel={kind}", "device=cpu"]
    overrides += [
        "world_size=2",
        f"batch_size={peer.workload(case)[1]}",
        f"capture={fused or 'eager'}",
    ]
    command, rounds = [*TORCHRUN, "torchrun_layouts.py", case], FUSED_ROUNDS if fused else ROUNDS
    ours, theirs = in_turns(case, command, overrides, rounds, folder)
    if fused:
        check(f"{case}: hand-written / reported", ratio(theirs, ours), at_least=1.5)
        return
    # Our ZeRO and our tensor parallelism are other code than torch's, so they may be faster.
    least = None if kind in ("zero1", "tensor") else 0.95
    check(f"{case}: reported / hand-written", ratio(ours, theirs), at_least=least, at_most=1.05)


def memory_and_traffic(folder):
    overrides = ["workload=gpt", "world_size=4", "parallel=ddp,zero1,fsdp", "parallel.tensor=1,2"]
    overrides += ["parallel.pipeline=1,2", "accumulation=2", "device=cpu", "verify=false"]
    overrides += ["measure.steps=2", "measure.repeats=1", "ray.num_cpus=4"]
    planned = {trial.id: trial for trial in orchestrator.plan(overrides, quiet=True)}
    held, differing = {}, 0
    for trial in orchestrator.sweep([*overrides, f"output={folder}/four"], quiet=True):
        layout = tuple(trial.config["parallel"][key] for key in ("name", "tensor", "pipeline"))
        held[layout] = trial.metrics["parameter_bytes"] + trial.metrics["optimizer_bytes"]
        plan, run = (
            {kind: totals["bytes"] for kind, totals in t.metrics["collectives"].items()}
            for t in (planned[trial.id], trial)
        )
        differing += plan != run
    check(
        "4 ranks: FSDP / DDP, parameter and optimizer memory",
        held["fsdp", 1, 1] / held["ddp", 1, 1],
        at_most=0.3,
    )
    check(
        f"layouts, of {len(held)}, whose planned bytes are not the measured", differing, at_most=0
    )


if __name__ == "__main__":
    with scratch() as folder:
        for case in sys.argv[1:] or [*CASES, "traffic"]:
            memory_and_traffic(folder) if case == "traffic" else step_time(case, folder)
    finish()
