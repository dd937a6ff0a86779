"""The step time of `build_step` under plain torchrun, against that of its row."""

import sys
from functools import partial
from pathlib import Path

from common import TORCHRUN, check, finish, ratio, scratch
from harness.turns import STEPS, WARMUP, in_turns, serve, wait_for_the_script

import orchestrator

# A process keeps its own speed, a percent or two from another's, so the script starts anew.
LAUNCHES, ROUNDS = 4, 25
LAYOUTS = {
    "ddp": "parallel=ddp",
    "zero1": "parallel=zero1",
    "fsdp": "parallel=fsdp",
    "tensor": "parallel.tensor=2",
    "pipeline": "parallel.pipeline=2",
    "context": "parallel.context=2",
}
TRIAL = ["workload=custom", "workload._target_=winner.build", "device=cpu", "world_size=2"]
TRIAL += ["batch_size=4", "accumulation=2", "clip_grad_norm=1"]


def build(address=None):
    from orchestrator.workloads import gpt

    if address:
        wait_for_the_script(address)
    return gpt.build("tiny", 2, 128, 4, 256, 32, 0.1, None, False)


def next_round(step):
    return lambda micro_batches: step(*micro_batches), list(step.batches(WARMUP + STEPS))


def compare(name, folder):
    overrides, winner = [*TRIAL, LAYOUTS[name]], f"{folder}/{name}-row"
    orchestrator.run(
        [*overrides, "verify=false", "measure.repeats=1", f"output={winner}"], quiet=True
    )
    command = [*TORCHRUN, Path(__file__).name, "--train", winner]
    row, own_loop = [], []
    for launch in range(LAUNCHES):
        (own_folder := folder / f"{name}-{launch}").mkdir()
        ours, theirs = in_turns(name, command, overrides, ROUNDS, own_folder)
        row += ours
        own_loop += theirs
    check(f"{name}: build_step / its row", ratio(own_loop, row), at_least=0.97, at_most=1.03)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        winner, address, rounds = sys.argv[2:]
        serve(address, rounds, partial(next_round, orchestrator.build_step(build(), winner)))
    else:
        from orchestrator.cluster.ray.connection import connected

        with scratch() as folder, connected(None, None, folder / "ray.log", print):
            for name in sys.argv[1:] or LAYOUTS:
                compare(name, folder)
        finish()
