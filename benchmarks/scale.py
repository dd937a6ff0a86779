"""Checking 100,000 points, a sweep of 1,000 trials against one of 100, and reporting 10,000."""

import json
import subprocess
import sys
import time

import psutil
from common import check, finish, scratch, seconds_a_trial
from harness.processes import COMMAND
from harness.rows import many_trials

import orchestrator
from orchestrator.config.composer import composer
from orchestrator.config.grid import build_grid
from orchestrator.driver.store import results_folder
from orchestrator.report.formats import FORMATS


def sweep(folder, count):
    """Seconds a trial, and the most memory that the driver held."""
    overrides = [
        f"seed=range({count})",
        "measure={steps:20,repeats:1}",
        "device=cpu",
        f"output={folder}",
    ]
    driver = psutil.Popen(
        [*COMMAND, *overrides], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    peak = 0
    while driver.poll() is None:
        peak = max(peak, driver.memory_info().rss)
        time.sleep(0.05)
    seconds = seconds_a_trial(orchestrator.load(folder))
    print(f"      {count} trials: {seconds:.3f} s each, {peak / 2**20:.0f} MiB in the driver")
    return seconds, peak


def check_grids():
    grids = {
        "one key": ["seed=range(100000)"],
        "two groups and four keys": [
            "workload=gpt",
            "capture=eager,fused",
            "parallel=ddp,fsdp",
            "precision=fp32,bf16",
            "batch_size=range(1,126)",
            "workload.layers=range(1,11)",
            "optimizer.lr=range(0.001,0.0105,0.001)",
        ],
    }
    for name, overrides in grids.items():
        start = time.perf_counter()
        with composer() as source:
            grid = build_grid(source, overrides)
        seconds = time.perf_counter() - start
        assert len(grid.points) == 100_000
        check(f"checking 100,000 points over {name}, seconds", seconds, at_most=20)


def report(folder):
    few = ["world_size=1,2", "capture=eager,graph", "device=cpu", f"output={folder}-few"]
    trials = many_trials(orchestrator.sweep(few, quiet=True), 10_000)
    with results_folder.writing(folder) as writer:
        rows = (json.dumps(trial.to_dict()) + "\n" for trial in trials)
        writer.append_line("".join(rows).encode())
    for form in FORMATS:
        start = time.perf_counter()
        subprocess.run(
            [*COMMAND, "report", folder, f"--format={form}", f"--out={folder}/out"], check=True
        )
        check(f"10,000 results as {form}, seconds", time.perf_counter() - start, at_most=5)


if __name__ == "__main__":
    if "--report-only" not in sys.argv:
        check_grids()
    if "--grids-only" in sys.argv:
        finish()
    with scratch() as scratch_folder:
        report(scratch_folder / "stored")
        if "--report-only" not in sys.argv:
            few, many = (sweep(scratch_folder / str(count), count) for count in (100, 1000))
            check("time a trial, 1,000 / 100", many[0] / few[0], at_most=1.2)
            check("driver's memory, 1,000 / 100", many[1] / few[1], at_most=1.2)
    finish()
