import statistics
import uuid
from pathlib import Path

import yaml

import orchestrator
from orchestrator.driver.store import results_folder

ROOT = Path(__file__).parents[1]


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
