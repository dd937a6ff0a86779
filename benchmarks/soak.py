"""200 trials on a real cluster, while ranks, agents, nodes and the driver are killed at random.

The driver gets SIGKILL, or SIGTERM to its process group. Afterwards every trial has to be
recorded once, with no process or placement group left.
"""

import contextlib
import json
import os
import random
import signal
import time
from collections import Counter

import psutil
from common import check, finish, scratch
from harness.processes import QUICK, Driver, is_alive
from harness.ray_nodes import Nodes, kill_tree

import orchestrator

TRIALS, KILLS, MOST_ROUNDS = 200, 20, 30
KINDS = ["rank", "agent", "node", "driver", "process group"]
WORKER = ("--num-cpus=2", "--num-gpus=0")


def named(workers, word):
    found = []
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(worker.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    found += [process] * (word in " ".join(process.cmdline()))
    return found


def strike(kind, rng, nodes, workers, driver, seen):
    """Returns whether there was such a thing to kill."""
    forks = named(workers, "forkserver")
    seen.update(forks, agents := named(workers, "ray::Agent"))
    if kind == "driver":
        driver.process.kill()
    elif kind == "process group":
        driver.processes()
        os.killpg(driver.process.pid, signal.SIGTERM)
    elif kind == "node":
        kill_tree(workers.pop(rng.randrange(len(workers))))
        workers.append(nodes.add(*WORKER))
    else:
        with contextlib.suppress(psutil.Error, IndexError):
            # A rank is a fork server's grandchild.
            ranks = [p for p in forks if set(p.parents()[:2]) <= set(forks)]
            rng.choice(ranks if kind == "rank" else agents).kill()
            return True
        return False
    return True


def rows_in(folder):
    path = folder / "results.jsonl"
    return path.read_text().split("\n")[:-1] if path.exists() else []


def main(folder, nodes):
    rng, seen = random.Random(0), set()
    workers = [nodes.add(*WORKER) for _ in range(2)]
    due = rng.sample(KINDS * (KILLS // len(KINDS)), KILLS)
    # Rows arrive in bursts and each kill waits for a new one, so the last needs room to be late.
    marks = sorted(rng.sample(range(1, TRIALS * 3 // 4), KILLS))
    overrides = [
        f"seed=range({TRIALS // 2})",
        "world_size=1,2",
        "verify=false",
        "device=cpu",
        *QUICK,
    ]
    unclean = 0
    for _ in range(MOST_ROUNDS):
        driver = Driver(
            *overrides, f"ray.address={nodes.address}", f"output={folder}", env=nodes.env
        )
        before, struck = len(rows_in(folder)), None
        while driver.process.poll() is None:
            time.sleep(0.1)
            stored = len(rows_in(folder))
            ripe = due and struck != "process group" and stored > max(before, marks[0])
            if ripe and strike(due[0], rng, nodes, workers, driver, seen):
                struck = due.pop(0)
                print(f"      killed a {struck} after {stored} rows", flush=True)
                before, marks = stored, marks[1:]
        status = driver.finish()
        seen.update(driver.processes())
        if struck == "process group":
            unclean += status != 143 or not driver.stderr.endswith("resumes.\nStopped.\n")
        if status == 0:
            break
    time.sleep(5)
    rows = [json.loads(line) for line in rows_in(folder)]
    successes = Counter(row["id"] for row in rows if row["status"] == "ok")
    results = orchestrator.load(folder)
    print(f"      {len(rows) - successes.total()} failed attempts were run again on resuming")
    check("kills left undone", len(due), at_most=0)
    check("SIGTERMs that did not end in a clean stop", unclean, at_most=0)
    check("Rays that a driver started", len(list(nodes.home.glob("ray/session_2*"))), at_most=0)
    check(
        "trials reported ok",
        sum(t.status == "ok" for t in results),
        at_least=TRIALS,
        at_most=TRIALS,
    )
    check("most times that one was recorded ok", max(successes.values()), at_most=1)
    seen.update(named(workers, "forkserver"), named(workers, "ray::Agent"))
    check("processes left", sum(map(is_alive, seen)), at_most=0)
    check("placement groups left", len(nodes.live_groups()), at_most=0)


if __name__ == "__main__":
    with scratch() as output, Nodes() as cluster:
        main(output / "out", cluster)
    finish()
