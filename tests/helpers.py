import copy
import os
import random
import signal
import statistics
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import yaml

import orchestrator
from orchestrator.driver.store import results_folder

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "orchestrator"]
QUICK = ["measure.warmup=1", "measure.steps=4", "measure.repeats=1"]


def custom(target):
    return ["workload=custom", f"workload._target_={target}"]


def run_cases(cases, *overrides, plan=False):
    """One sweep of unrelated trials, to start Ray once. `cases` maps names to config fragments."""
    group = Path("cases/experiment")
    group.mkdir(parents=True, exist_ok=True)
    for name, case in cases.items():
        config = {"workload": "custom", "device": "cpu", **case, "labels": {"case": name}}
        config["measure"] = {"warmup": 1, "steps": 4, "repeats": 1} | case.get("measure", {})
        defaults = []
        for key in ("workload", "capture", "parallel", "optimizer", "schedule"):
            value = config.get(key)
            if isinstance(value, str):
                value = (value, {})
            if isinstance(value, tuple):
                defaults.append({f"override /{key}": value[0]})
                config[key] = value[1]
        text = yaml.safe_dump({"defaults": defaults, **config})
        (group / f"{name}.yaml").write_text(f"# @package _global_\n{text}")
    output = f"output=runs/{uuid.uuid4().hex}"
    lines = [f"experiment={','.join(cases)}", output, *overrides]
    results = (orchestrator.plan if plan else orchestrator.sweep)(
        lines, config_dir="cases", quiet=True
    )
    return {trial.config["labels"]["case"]: trial for trial in results}


def model(target, **arguments):
    return "custom", {"_target_": target, **arguments}


def measured(id_, *step_times, samples=8, **config):
    """A row as if these were its runs."""
    step_time = statistics.median(step_times)
    metrics = {"samples_per_step": samples, "step_time_s": step_time}
    metrics["samples_per_s"] = samples / step_time
    runs = [{"step_time_s": time} for time in step_times]
    return orchestrator.Trial(id_, "ok", config={"seed": 0, **config}, metrics=metrics, runs=runs)


def many_trials(count):
    """The stored fixture's rows, many times over, with other seeds and step times."""
    originals, rng = orchestrator.load(ROOT / "tests/stored/format-1"), random.Random(0)
    trials = []
    for number in range(count):
        trial = copy.deepcopy(originals[number % len(originals)])
        trial.id, trial.config["seed"] = f"{number:012x}", number // len(originals)
        factor = rng.uniform(1, 2)
        for holder in (trial.metrics, *trial.runs):
            for key in (key for key in holder if key.startswith("step_time")):
                holder[key] *= factor
        if trial.runs:
            trial.metrics["samples_per_s"] /= factor
        trials.append(trial)
    return orchestrator.Results(trials, study=originals.study)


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


class Driver:
    """The command in a process of its own, with everything that it starts marked."""

    def __init__(self, *arguments, env=None, prefix=()):
        self.mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*prefix, *COMMAND, *arguments],
            env=os.environ | {"TEST_MARK": self.mark} | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell starts background jobs, such as a test run, with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self.seen = set()

    def processes(self):
        """Ray's workers overwrite their environment, so they are remembered as descendants."""
        for process in psutil.process_iter():
            try:
                if process.environ().get("TEST_MARK") == self.mark:
                    self.seen |= {process, *process.children(recursive=True)}
            except psutil.Error:
                continue
        return [process for process in self.seen if is_alive(process)]

    def finish(self):
        self.stdout, self.stderr = self.process.communicate(timeout=300)
        return self.process.returncode


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value
