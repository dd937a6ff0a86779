"""On real runs: are identical configurations a tie, and does `compare` see 10% more work?

Neighbours on a shared host slow the MLP by sharing its core, and the GPT by sharing its cache too.
The scan follows only the clock rate, but its page faults differ much from run to run.
"""

import sys
from itertools import pairwise
from pathlib import Path

import models
import torch
from common import check, finish, scratch

import orchestrator
from orchestrator.cluster.ray.connection import connected
from orchestrator.report.comparison import compare

TRIES = 20


def scan():
    return orchestrator.Workload(
        torch.nn.Identity(),
        lambda size, rng: torch.randn(size * 128, generator=rng),
        lambda model, batch: batch.expand(8, -1).cumsum(1)[0, -1],
    )


MODELS = {"mlp": lambda: models.deep_mlp(depth=4), "gpt": models.tiny_gpt, "scan": scan}
BATCH_SIZES = {"mlp": 256, "gpt": 1, "scan": 256}
FOR_CI = ["measure.repeats=10", "measure.steps=40"]


def build(model, passes):
    """The number of passes is in a file, as a change of code would be, so the config is equal."""
    workload, count = MODELS[model](), int(Path(passes).read_text())
    once = workload.loss
    workload.loss = lambda model, batch: sum(once(model, batch) for _ in range(count))
    return workload


def sweep(folder, model, name, passes, *overrides):
    (folder / "passes").write_text(str(passes))
    fixed = ["workload=custom", "workload._target_=noise.build", f"+workload.model={model}"]
    fixed += [f"+workload.passes={folder}/passes", f"batch_size={BATCH_SIZES[model]}"]
    fixed += ["mode=infer", "device=cpu"]
    return orchestrator.sweep([*fixed, f"output={folder}/{model}{name}", *overrides], quiet=True)


def ties(folder):
    tied = sum(len(sweep(folder, "mlp", n, 10, "labels.copy=a,b").ties) for n in range(TRIES))
    check(f"mlp: ties in {TRIES}", tied, at_least=18)


def slowdowns(folder, model):
    pairs = [
        [sweep(folder, model, f"{passes}-{n}", passes, *FOR_CI) for passes in (10, 11)]
        for n in range(TRIES)
    ]
    bases = [base for base, _ in pairs]
    times = [base.best.metrics["step_time_s"] * 1e3 for base in bases]
    print(f"      {model}, unchanged: {min(times):.2f} to {max(times):.2f} ms")
    for name, as_timed in (("as timed", True), ("at equal pace", False)):
        seen, alarms = (
            sum(compare(*pair, 0.05, as_timed=as_timed).regressed for pair in these)
            for these in (pairs, pairwise(bases))
        )
        print(f"      {model}, {name}: {seen} seen, and {alarms} false alarms in {TRIES - 1}")
    check(f"{model}: slowdowns seen in {TRIES}", seen, at_least=18)


if __name__ == "__main__":
    with scratch() as folder, connected(None, None, folder / "ray.log", print):
        for part in sys.argv[1:] or ["ties", *MODELS]:
            ties(folder) if part == "ties" else slowdowns(folder, part)
    finish()
