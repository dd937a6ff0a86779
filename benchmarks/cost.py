"""What a two-rank trial (a 64-wide MLP, 25 steps) costs here, under torchrun and under Ray Train.

Needs Ray Train: `pip install 'ray[train]'`.
`cost.py cold` only compares a cold start with Python's.
"""

import re
import subprocess
import sys
import time
from statistics import median

from common import TORCHRUN, check, finish, scratch, seconds_a_trial

import orchestrator

TRIALS = 21
TRIAL = ["world_size=2", "ray.num_cpus=2", "device=cpu", "measure={warmup:5,steps:20,repeats:1}"]
OURS = [sys.executable, "-m", "orchestrator"]
RAY_TRAIN = [sys.executable, "ray_train_trial.py"]


def wall(*command, status=0):
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return time.perf_counter() - start


def one_more_of_ours(folder, verify, key="seed"):
    """With another seed, a trial needs a reference of its own. Most sweeps' trials share one."""
    overrides = [*TRIAL, f"{key}=range({TRIALS})", f"verify={verify}"]
    overrides.append(f"output={folder}/{key}-{verify}")
    return seconds_a_trial(orchestrator.sweep(overrides, quiet=True))


def printed_seconds(*command):
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return list(map(float, re.findall(r"^seconds (\S+)", output, re.MULTILINE)))


def one_more_of_ray_trains():
    return median(printed_seconds(*RAY_TRAIN, "4")[1:])


def bare_runs():
    """What no way of launching a verified trial could save."""
    overrides = [*TRIAL, f"seed=range({TRIALS})"]
    return sum(
        median(printed_seconds(*TORCHRUN, "bare_runs.py", side, *overrides))
        for side in ("trial", "reference")
    )


def cold_start(folder):
    """One rank, from the shell to the report, in turns with a plain script."""
    lone = [*OURS, *TRIAL[2:]]
    pairs = [
        (wall(*lone, f"output={folder}/lone{n}"), wall(sys.executable, "bare_trial.py"))
        for n in range(7)
    ]
    ours, bare = map(median, zip(*pairs, strict=True))
    print(f"      one rank from a cold start: {ours:.2f} s; bare Python {bare:.2f} s")
    check("cold start, ours / bare Python", median(a / b for a, b in pairs), at_most=1.5)


if __name__ == "__main__":
    with scratch() as folder:
        cold_start(folder)
        if sys.argv[1:] == ["cold"]:
            finish()
        ours, verified = (one_more_of_ours(folder, verify) for verify in (False, True))
        sharing = one_more_of_ours(folder, True, "labels.copy")
        bare = bare_runs()
        peers = {
            "torchrun": median(wall(*TORCHRUN, "torchrun_trial.py") for _ in range(3)),
            "Ray Train": one_more_of_ray_trains(),
        }
        pairs = [
            (wall(*OURS, *TRIAL, f"output={folder}/{n}"), wall(*RAY_TRAIN, "1")) for n in range(3)
        ]
    print(f"      one more trial: {ours:.3f} s, or {verified:.3f} s verified")
    print(f"      verified against a reference that the trials share: {sharing:.3f} s")
    print(f"      its runs alone: {bare:.3f} s, or 1/{peers['torchrun'] / bare:.0f} of torchrun's")
    for name, seconds in peers.items():
        print(f"      {name}: {seconds:.2f} s, or {seconds / verified:.3g} times ours verified")
        check(f"{name} / ours", seconds / ours, at_least=20)
    check("torchrun / ours verified", peers["torchrun"] / verified, at_least=30)
    cold, theirs = map(median, zip(*pairs, strict=True))
    print(f"      a lone trial from a cold start: {cold:.1f} s verified; Ray Train {theirs:.1f} s")
    check("cold start, ours / Ray Train", cold / theirs, at_most=1)
    check("--help, seconds", median(wall(*OURS, "--help") for _ in range(5)), at_most=1)
    typos = (wall(*OURS, "batchsize=8", status=2) for _ in range(5))
    check("a typo, seconds", median(typos), at_most=1)
    finish()
