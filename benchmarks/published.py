"""The errors of `plan` on published runs: python benchmarks/published.py RUNS.csv

Each source is predicted with constants that were fitted without it. docs/planning.md has the
table's columns and the figures. The constants fitted to all sources are printed last, for
orchestrator/core/hardware.py.
"""

import argparse
import random
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from common import check, finish, scratch
from harness.published_runs import read_runs

from orchestrator.core.hardware import Constants
from orchestrator.core.units import aligned
from orchestrator.driver.plan.fitting import fit

# Round figures, so that no fit starts from what the others have found, and the factor by which
# each may be off.
CONSTANTS = {
    "launch_s": (20e-6, 2),
    "kernel_s": (3e-6, 2),
    "throttling_s": (0.1, 3),
    "product_efficiency": (0.9, 1.2),
    "convolution_efficiency": (0.7, 1.5),
    "attention_efficiency": (1.0, 1.2),
    "memory_efficiency": (0.8, 1.2),
    "link_efficiency": (0.75, 1.2),
    "network_efficiency": (0.75, 1.5),
    "collective_s": (20e-6, 2),
}
START = {name: value for name, (value, _) in CONSTANTS.items()}
# The rows taken from each origin. They err alike, so together they count as a few measurements.
SAMPLE, INDEPENDENT = 30, 5
TOP, NEAR_THE_BEST = 3, 1.05


def grouped(items, key):
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return found


def fitted(runs):
    chosen, weights = [], []
    for own in grouped((run for run in runs if run.seconds), lambda run: run.origin).values():
        some = random.Random(0).sample(own, min(SAMPLE, len(own)))
        chosen, weights = chosen + some, weights + [INDEPENDENT / len(some)] * len(some)

    def ratios(trying):
        return [run.predicted_seconds(trying) / run.seconds for run in chosen]

    doubts = [doubt for _, doubt in CONSTANTS.values()]
    return fit(Constants(**START), list(START), ratios, doubt=doubts, weights=weights).constants


def by_thumb(run):
    """Split the model as little as possible, by tensor before stages, with large micro-batches."""
    tensor, stages, batch = (int(run.row[key]) for key in ("tp", "pp", "micro_batch"))
    return tensor * stages, stages, -batch


def hits(runs, order):
    """For each group with more runs than are picked: whether a pick is near its best."""
    groups = grouped((run for run in runs if run.row["group"]), lambda run: run.row["group"])
    return [
        min(run.seconds for run in sorted(own, key=order)[:TOP])
        <= NEAR_THE_BEST * min(run.seconds for run in own)
        for own in groups.values()
        if len(own) > TOP
    ]


def judge(own, others, constants):
    """By column, the errors or hits of one source."""
    timed, weighed = [run for run in own if run.seconds], [run for run in own if run.bytes]
    predicted = {id(run): run.predicted_seconds(constants) for run in timed}
    by_origin = grouped((run for run in others if run.seconds), lambda run: run.origin).values()
    mfu = median(median(run.ideal_s / run.seconds for run in runs) for runs in by_origin)
    peers = [(run.row["peer_step_time_s"], run.seconds) for run in timed]
    return {
        "time": [predicted[id(run)] / run.seconds - 1 for run in timed],
        "constant MFU": [run.ideal_s / mfu / run.seconds - 1 for run in timed],
        "its own predictor": [float(peer) / seconds - 1 for peer, seconds in peers if peer],
        "memory": [run.predicted_bytes / run.bytes - 1 for run in weighed],
        "top three": hits(timed, lambda run: predicted[id(run)]),
        "rule of thumb": hits(timed, by_thumb),
    }


def error(values):
    return median(map(abs, values))


def cell(values):
    if not values:
        return "-"
    if isinstance(values[0], bool):
        return f"{sum(values)}/{len(values)}"
    return f"{error(values):.1%} ({median(values):+.0%})"


def report(runs):
    table, every = {}, defaultdict(list)
    for origin, own in sorted(grouped(runs, lambda run: run.origin).items()):
        others = [run for run in runs if run.origin != origin]
        constants = fitted(others)
        print(f"without {origin}:", written(constants), flush=True)
        for source, rows in grouped(own, lambda run: run.row["source"]).items():
            table[source] = judge(rows, others, constants)
            for name, values in table[source].items():
                every[name] += values
    lines = [
        [source, f"{len(row['time'])}", f"{len(row['memory'])}", *map(cell, row.values())]
        for source, row in (table | {"all rows": every}).items()
    ]
    print("Median errors, and in brackets the median with its sign")
    print(aligned([["source", "timed", "weighed", *every], *lines]))
    for name, most in (("time", 0.12), ("memory", 0.05)):
        check(f"{name}, median of all rows", error(every[name]), at_most=most)
        sources = [error(row[name]) for row in table.values() if row[name]]
        check(f"{name}, median of the sources", median(sources), at_most=most)
    check("top three", sum(every["top three"]) / len(every["top three"]), at_least=0.9)
    print("fitted to all:", written(fitted(runs)))


def written(constants):
    return " ".join(f"{name}={getattr(constants, name):.2g}" for name in START)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUNS.csv")
    path = Path(parser.parse_args().runs).absolute()
    with scratch():
        runs, left_out = read_runs(path)
    for (source, why), count in Counter((row["source"], why) for row, why in left_out).items():
        print(f"left out: {count} of {source}, since {why}")
    report(runs)
    finish()
