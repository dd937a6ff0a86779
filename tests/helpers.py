import statistics
from pathlib import Path

import pytest

import orchestrator
from benchmarks.harness.cases import model as model
from benchmarks.harness.cases import run_cases as run_cases
from orchestrator.driver.store import results_folder

ROOT = Path(__file__).parents[1]


def custom(target):
    return ["workload=custom", f"workload._target_={target}"]


def measured(id_, *step_times, samples=8, **config):
    """A row as if these were its runs."""
    step_time = statistics.median(step_times)
    metrics = {"samples_per_step": samples, "step_time_s": step_time}
    metrics["samples_per_s"] = samples / step_time
    runs = [{"step_time_s": time} for time in step_times]
    return orchestrator.Trial(id_, "ok", config={"seed": 0, **config}, metrics=metrics, runs=runs)


def stored(folder, trials):
    with results_folder.writing(folder) as writer:
        for trial in trials:
            writer.append(trial)
    return str(folder)


def line_of(file, text):
    """FILE:LINE of the one line of a test model that holds `text`."""
    lines = (ROOT / "tests" / file).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"{Path(file).name}:{number}"


def some_slow(names, slow):
    """Parameters, of which those that name a case in `slow` are marked so."""
    rows = [(name,) if isinstance(name, str) else name for name in names]
    return [pytest.param(*row, marks=[pytest.mark.slow] if slow & {*row} else []) for row in rows]


def wanted(request, cases, slow):
    """Less those in `slow`, unless a slow test of this module is to run."""
    own = (item for item in request.session.items if item.module is request.module)
    if any(item.get_closest_marker("slow") for item in own):
        return cases
    return {name: case for name, case in cases.items() if name not in slow}
