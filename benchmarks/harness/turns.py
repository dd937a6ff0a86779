"""A script under torchrun that takes turns with a trial's runs, so that drift reaches both alike.

Each run's `build` first has the script time one round, and waits for it.
"""

import os
import statistics
import subprocess
import time
from multiprocessing.connection import Client, Listener

import orchestrator

WARMUP, STEPS = 3, 8
_waited = []


def wait_for_the_script(address):
    if not _waited:  # counting a sharded model's FLOPs builds it again
        with Client(address.removeprefix("unix:") + os.environ["RANK"]) as script:
            _waited.append(script.recv())


def serve(address, rounds, prepare):
    """In the script. `prepare()` returns a step and its `WARMUP + STEPS` batches."""
    import torch
    import torch.distributed as dist

    with Listener(f"{address}{dist.get_rank()}") as listener:
        for _ in range(int(rounds)):
            with listener.accept() as trial:
                step, batches = prepare()
                for batch in batches[:WARMUP]:
                    step(batch)
                dist.barrier()
                start = time.perf_counter()
                for batch in batches[WARMUP:]:
                    step(batch)
                seconds = torch.tensor((time.perf_counter() - start) / STEPS)
                dist.all_reduce(seconds, dist.ReduceOp.MAX)
                if dist.get_rank() == 0:
                    print(seconds.item(), flush=True)
                trial.send("done")


def in_turns(name, command, overrides, rounds, folder):
    """The step times of the trial's two-rank runs, and those of the script's rounds."""
    address = f"{folder}/{name}"
    overrides = [*overrides, f"+workload.address=unix:{address}", f"output={folder}/out"]
    overrides += [f"measure={{warmup:{WARMUP},steps:{STEPS},repeats:{rounds},pace_seconds:0}}"]
    with subprocess.Popen(
        [*command, address, str(rounds)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as script:
        while script.poll() is None and not all(os.path.exists(address + r) for r in "01"):
            time.sleep(0.1)
        try:
            trial = orchestrator.run([*overrides, "verify=false"], quiet=True)
            assert trial.status == "ok", trial.error
            theirs = [float(script.stdout.readline()) for _ in range(rounds)]
        finally:
            script.terminate()
    script_ms, row_ms = statistics.median(theirs) * 1e3, trial.metrics["step_time_s"] * 1e3
    print(f"      {name}: torchrun {script_ms:.1f} ms, reported {row_ms:.1f} ms")
    return [run["step_time_s"] for run in trial.runs], theirs
