"""Unchanged scripts: how many get a verified captured row, and what `apply` and measuring do."""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import check, finish, ratio
from harness.scripts import COMMANDS, copy_scripts, in_turns, words_of

import orchestrator
from orchestrator.config.python_values import written

ROUNDS, SETTLING = 5, 20
BARE = ["verify=false", "measure.warmup=20", "measure.steps=150", "measure.repeats=1"]


def trials(command, *overrides):
    script = ["workload=script", f"workload.command={written(command)}"]
    return orchestrator.sweep([*script, "device=cpu", *overrides], quiet=True)


def race(name, winner, rounds):
    """The speed-up, and the largest difference between the losses."""
    commands = words_of(COMMANDS[name]), words_of(COMMANDS[name], Path(winner).absolute())
    runs = [in_turns(*commands) for _ in range(rounds)]
    plain, ours = ([t for _, turns in runs for t in turns[side][1:]] for side in (0, 1))
    expected, losses = runs[0][0]
    gap = max(abs(a - b) for a, b in zip(expected, losses, strict=True))
    times = f"{statistics.median(plain) * 1e3:.2f} ms, then {statistics.median(ours) * 1e3:.2f} ms"
    mode = orchestrator.load(winner).best.capture_used
    print(f"      {name}, {mode}: {times}; {len(losses)} losses differ by at most {gap:.1e}")
    return ratio(plain, ours), gap


def the_others(names, rounds):
    verified = 0
    for name in names:
        results = trials(COMMANDS[name], "capture=eager,graph", f"output=runs/{name}")
        rows = {trial.config["capture"]["name"]: trial for trial in results}
        check(f"{name}: measured", rows["eager"].status == "ok", at_least=1)
        verified += bool(rows["graph"].verified)
        if not rows["graph"].verified:
            print(f"      {name}: {rows['graph'].error or rows['graph'].notes}")
        check(f"{name}: apply / untouched", race(name, f"runs/{name}", rounds)[0], at_least=0.97)
    check(f"verified captured rows, of {len(names)}", verified, at_least=len(names) - 2)


def launch_bound(rounds):
    assert trials(COMMANDS["plain"], "capture=fused", "measure.repeats=1", "output=runs/fused")[
        0
    ].verified
    speedup, gap = race("plain", "runs/fused", rounds)
    check("plain: apply with fused / untouched", speedup, at_least=3)
    check("plain: the largest difference in 500 losses", gap, at_most=1e-4)


def overhead(rounds):
    """The trial and the untouched script share one core, so that its drift reaches both alike.

    A step's cost is its CPU time, since the scheduler need not share the core out evenly.
    """
    cores, ratios = os.sched_getaffinity(0), []
    os.sched_setaffinity(0, {min(cores)})
    endless = f"{COMMANDS['plain']} --steps 1000000 --eval-every 1000000"
    command = [sys.executable, "-u", *endless.split()[1:]]
    for number in range(rounds):
        with open("untouched.log", "w") as output:
            env = os.environ | {"OMP_NUM_THREADS": "1"}
            untouched = subprocess.Popen(command, stdout=output, env=env, start_new_session=True)
        try:
            trials(endless, *BARE, f"output=runs/bare-{number}")
        finally:
            untouched.kill()
        (log,) = Path(f"runs/bare-{number}").rglob("*-rank0.log")
        ours = clocks(log)[SETTLING:]
        theirs = [pair for pair in clocks(Path("untouched.log")) if ours[0] < pair < ours[-1]]
        mine, plain = ((s[-1][1] - s[0][1]) / (len(s) - 1) for s in (ours, theirs))
        ratios.append(mine / plain)
    os.sched_setaffinity(0, cores)
    print(f"      by round: {', '.join(f'{each:.3f}' for each in ratios)}")
    check("plain: measured / untouched", statistics.median(ratios), at_most=1.02)


def clocks(log):
    """The time and the CPU time at the end of each step."""
    found = re.findall(r"cpu (\S+) loss \S+ at (\S+)\n", log.read_text())
    return [(float(time), float(cpu)) for cpu, time in found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=("all", "fused", "others", "overhead"), default="all")
    parser.add_argument("--names", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(copy_scripts(folder)):
        if options.part in ("all", "fused"):
            launch_bound(options.rounds)
        if options.part in ("all", "overhead"):
            overhead(options.rounds)
        if options.part in ("all", "others"):
            the_others(options.names, options.rounds)
    finish()
