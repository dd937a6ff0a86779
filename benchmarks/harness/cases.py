"""One sweep of unrelated trials."""

import uuid
from pathlib import Path

import yaml

import orchestrator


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
