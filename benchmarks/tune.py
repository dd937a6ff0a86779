"""`tune` with no space given, from an empty compile cache; and whether it keeps `tune.seconds`."""

import argparse
import subprocess
import sys
import time

from common import check, empty_compile_cache, finish, scratch

import orchestrator
from orchestrator.report.formats import as_table

MODEL = ["workload=custom", "workload._target_=models.tiny_gpt", "device=cpu"]
USUAL = ["batch_size=2", "clip_grad_norm=1"]
SECONDS = 120


def gain(overrides):
    with scratch() as folder, empty_compile_cache():
        start = time.perf_counter()
        results = orchestrator.tune([*overrides, f"output={folder}"], quiet=True)
        minutes = (time.perf_counter() - start) / 60
    print(as_table(results))
    batch = results.baseline.metrics["samples_per_step"]
    best = next(t for t in results if t.verified and t.metrics["samples_per_step"] == batch)
    speedup = results.speedup(best).value
    check("best verified / default, at the same global batch", speedup, at_least=2.5)
    check("minutes", minutes, at_most=10)


def budget(overrides):
    """Of the whole command. A run that has begun is not cut short, so one run more is allowed."""
    with scratch() as folder, empty_compile_cache():
        words = [*overrides, f"tune.seconds={SECONDS}", f"output={folder}"]
        start = time.perf_counter()
        command = [sys.executable, "-m", "orchestrator", "tune", *words]
        subprocess.run(command, check=True, capture_output=True)
        seconds, results = time.perf_counter() - start, orchestrator.load(folder)
    runs = [run for trial in results for run in (*trial.runs, *trial.earlier_runs)]
    longest = max(run["setup_time_s"] + run["capture_time_s"] for run in runs)
    print(f"      {len(results)} trials; the longest run took {longest:.0f} s to get ready")
    check(f"seconds, of {SECONDS}", seconds, at_most=max(1.1 * SECONDS, SECONDS + longest))


if __name__ == "__main__":
    parts = {"gain": gain, "budget": budget}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts)
    parser.add_argument("overrides", nargs="*", default=USUAL)
    options = parser.parse_args()
    for name in [options.part] if options.part else parts:
        parts[name]([*MODEL, *options.overrides])
    finish()
