"""DDP, ZeRO and FSDP against hand-written torchrun scripts, FSDP's memory, and planned traffic."""

import sys

import torchrun_layouts as peer
from common import TORCHRUN, check, finish, ratio, scratch
from harness.turns import in_turns, wait_for_the_script

import orchestrator

ROUNDS = 50


def build(address):
    wait_for_the_script(address)
    return peer.workload()


def step_time(kind, folder):
    overrides = ["workload=custom", "workload._target_=layouts.build", f"parallel={kind}"]
    overrides += ["world_size=2", f"batch_size={peer.BATCH_SIZE}", "device=cpu"]
    times = in_turns(kind, [*TORCHRUN, "torchrun_layouts.py", kind], overrides, ROUNDS, folder)
    # Our ZeRO is other code than torch's, so it may be faster.
    least = None if kind == "zero1" else 0.95
    check(f"{kind}: reported / hand-written", ratio(*times), at_least=least, at_most=1.05)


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
        for kind in sys.argv[1:] or ("ddp", "zero1", "fsdp"):
            step_time(kind, folder)
        if not sys.argv[1:]:
            memory_and_traffic(folder)
    finish()
