"""Shared by the benchmarks. Each prints ratios to a peer in the same run, and exits 1 on a miss."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

HERE = Path(__file__).resolve().parent
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
]
_misses = []


def check(name, value, *, at_least=None, at_most=None):
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    bounds = [f"{word} {n:g}" for word, n in ((">=", at_least), ("<=", at_most)) if n is not None]
    print(
        f"{'met ' if met else 'MISS'}  {name}: {value:.3g} (target {', '.join(bounds)})", flush=True
    )
    if not met:
        _misses.append(name)


def finish():
    sys.exit(1 if _misses else 0)


@contextlib.contextmanager
def scratch():
    """A folder for results, with this one as the current folder so that `models` is found."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(HERE):
        yield Path(folder)


@contextlib.contextmanager
def empty_compile_cache():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ORCHESTRATOR_CACHE"] = folder
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
        yield


def seconds_a_trial(results):
    """From the end of the first to the end of the last."""
    assert {trial.status for trial in results} == {"ok"}
    ends = sorted(datetime.fromisoformat(trial.finished_at) for trial in results)
    return (ends[-1] - ends[0]).total_seconds() / (len(ends) - 1)


def race(steps, batches, rounds, synchronize=lambda: None):
    """Seconds a step, for each named step and round. Taking turns spreads noise over all."""
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step(batches[0])
            synchronize()
            start = time.perf_counter()
            for batch in batches:
                step(batch)
            synchronize()
            times[name].append((time.perf_counter() - start) / len(batches))
    for name, values in times.items():
        print(f"      {name:<22}{statistics.median(values) * 1e3:9.3f} ms")
    return times


def ratio(numerators, denominators):
    """The median over rounds."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))
