"""With the default `measure`: how well a sweep's winner is known, and what that costs.

`time` runs three sweeps as commands, in turn with those of release 06aca88, which it takes from
git. `coverage` runs 20 sweeps. On two idle cores, both together take about 13 minutes.
"""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from common import HERE, check, finish, ratio, scratch

import orchestrator
from orchestrator.cluster.ray.connection import connected

RELEASE = "06aca88"
SIX = ["workload=custom", "workload._target_=models.deep_mlp", "device=cpu"]
SIX += ["capture=eager,harvest,graph", "batch_size=8,16"]
PRECISION = 0.05


def checked_out(folder):
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parent)
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "orchestrator"], check=True)
    return folder


def timed_sweep(name, checkout, output):
    command = [sys.executable, "-m", "orchestrator", *SIX, f"output={output}"]
    start = time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    assert done.returncode == 0, done.stderr
    best = orchestrator.load(output).best
    print(f"      {name}: {seconds:.1f} s, ±{best.reach:.1%} from {len(best.runs)} runs")
    return seconds


def against_the_release(folder, pairs):
    checkouts = {"release": checked_out(folder / "release"), "now": HERE.parent}
    times = {name: [] for name in checkouts}
    for pair in range(pairs):
        for name in sorted(checkouts, reverse=pair % 2):
            times[name].append(timed_sweep(name, checkouts[name], folder / f"{name}-{pair}"))
    check("a sweep's time, now / release", ratio(times["now"], times["release"]), at_most=2)


def long_run_value(winner, others):
    """The median of its runs in all the other sweeps; of those in rounds, if it had any."""
    runs = [run for sweep in others for t in sweep if t.id == winner.id for run in t.runs]
    return median(run["step_time_s"] for run in [r for r in runs if "round" in r] or runs)


def coverage(folder, count):
    with connected(None, None, folder / "ray.log", print):
        sweeps = [
            orchestrator.sweep([*SIX, f"output={folder}/{n}"], quiet=True) for n in range(count)
        ]
    narrow = explained = covered = 0
    for sweep in sweeps:
        best = sweep.best
        value = long_run_value(best, [other for other in sweeps if other is not sweep])
        low, high = best.metrics["step_time_low_s"], best.metrics["step_time_high_s"]
        says = [note for note in best.notes if note.startswith("not within")]
        covered += low <= value <= high
        narrow += best.reach <= PRECISION
        explained += best.reach > PRECISION and bool(says)
        interval = f"{low * 1e3:.3f} to {high * 1e3:.3f} ms from {len(best.runs)} runs"
        print(f"      {interval}; {value * 1e3:.3f} in the long run", *says)
    reach = median(sweep.best.reach for sweep in sweeps)
    print(f"      {narrow} of {count} winners are within ±5%; the median is ±{reach:.1%}")
    check("winners that are within ±5% or say why not", narrow + explained, at_least=count)
    check(f"intervals that cover the long-run value, of {count}", covered, at_least=0.9 * count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["time", "coverage"])
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--sweeps", type=int, default=20)
    arguments = parser.parse_args()
    with scratch() as folder:
        if arguments.part != "coverage":
            against_the_release(folder, arguments.pairs)
        if arguments.part != "time":
            coverage(folder, arguments.sweeps)
    finish()
