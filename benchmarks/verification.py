"""How many planted faults verification catches, and how many correct trials it doubts."""

import argparse
import contextlib
import inspect
import os
import runpy
import shutil
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import models
from architectures import ARCHITECTURES
from common import check, finish
from harness.cases import model, run_cases

from orchestrator.runtime.backend.cpu import resident_set_peak

CORRECT = {
    "ddp": {"world_size": 2, "parallel": {"find_unused": True}},
    "bf16": {"precision": "bf16"},
    "checkpointing": {"checkpointing": True},
    "graph": {"capture": "graph"},
}
# Each with the share that has to be verified: of all models, or of the transformers.
LAYOUTS = {
    "fsdp": ({"parallel": "fsdp"}, 0.95),
    "tensor": ({"parallel": {"tensor": 2}}, 0.8),
    "pipeline": ({"parallel": {"pipeline": 2}, "accumulation": 2}, 0.8),
}
NO_TRANSFORMERS = {"mamba", "resnet", "convnext", "mobilenet_v2", "unet", "unet_conditional", "gcn"}
# It never runs, but with it the sweep imports transformers once, and not in every run.
IDLE = {"idle": {"workload": ("hf", {"name": "none"}), "parallel": {"tensor": 2}}}
# The defaults, since the whole curve of losses is compared.
STEPS = {"measure": {"warmup": 5, "steps": 20}}


def architecture(case):
    return ARCHITECTURES[case]()


def line_of(trial):
    return " ".join((trial.error or trial.verification.get("reason") or "").split())[:400]


def catch_faults(names):
    from faults import FAULTS

    names = names or list(FAULTS)
    cases = {
        f"{name}_{precision}": FAULTS[name].settings
        | {"workload": model("faults.build", fault=name), "precision": precision}
        for name in names
        for precision in ("fp32", "bf16")
    }
    trials, caught = run_cases(cases, "ray.num_cpus=2"), Counter()
    for name in names:
        for precision in ("fp32", "bf16"):
            trial = trials[f"{name}_{precision}"]
            caught[precision] += trial.status == "mismatch"
            verdict = "caught" if trial.status == "mismatch" else f"MISSED ({trial.status})"
            print(f"      {FAULTS[name].kind}, {name}, {precision}: {verdict}. {line_of(trial)}")
    for precision, least in (("fp32", 1.0), ("bf16", 0.9)):
        what = f"{precision}: {caught[precision]} of {len(names)} faults caught"
        check(what, caught[precision] / len(names), at_least=least)


def pass_correct_trials(workloads, chosen):
    cases = {
        f"{name}_{setting}": {"workload": workload, **CORRECT[setting], **STEPS}
        for name, workload in workloads.items()
        for setting in chosen
    }
    trials, tally = run_cases(cases | IDLE, "ray.num_cpus=2"), Counter()
    for name, trial in ((name, trials[name]) for name in cases):
        verdict = {True: "verified", None: "unverified"}.get(trial.verified)
        verdict = verdict if trial.status == "ok" else trial.status
        tally[verdict] += 1
        tally["with the whole curve"] += trial.verification.get("curve_steps") == 25
        if verdict != "verified":
            print(f"      {name}: {verdict}. {line_of(trial)}")
    print(f"      {len(cases)} trials: " + ", ".join(f"{n} {kind}" for kind, n in tally.items()))
    ran = tally["verified"] + tally["unverified"] + tally["mismatch"]
    check("trials that ran", ran, at_least=1)
    check("false mismatches", tally["mismatch"], at_most=0)
    check(f"unverified, of the {ran} that ran", tally["unverified"] / (ran or 1), at_most=0.05)


def lay_out(workloads, layout):
    """With no rules given."""
    settings, least = LAYOUTS[layout]
    common = {"world_size": 2, "batch_size": 2, "timeout": 120, **settings}
    cases = {name: {"workload": workload, **common} for name, workload in workloads.items()}
    trials = run_cases(cases | IDLE, "ray.num_cpus=2")
    for name in (name for name in cases if not trials[name].verified):
        print(f"      {layout}, {name}: {trials[name].status}. {line_of(trials[name])}")
    counted = [name for name in cases if layout == "fsdp" or name not in NO_TRANSFORMERS]
    verified = sum(bool(trials[name].verified) for name in counted)
    check(
        f"{layout}: {verified} of {len(counted)} verified", verified / len(counted), at_least=least
    )
    failed = sum(trials[name].status not in ("ok", "invalid") for name in cases)
    check(f"{layout}: of all {len(cases)}, crashes, hangs and mismatches", failed, at_most=0)


def large(log):
    """300M parameters. Each of its runs keeps writing down the most memory that it has held."""

    def watch():
        while True:
            Path(log, str(os.getpid())).write_text(str(resident_set_peak(os.getpid())))
            time.sleep(0.2)

    threading.Thread(target=watch, daemon=True).start()
    return models.deep_mlp(width=4096, depth=18)


def weigh_verifying():
    for name, settings in (("bf16", {"precision": "bf16"}), ("ddp", {"world_size": 2})):
        Path(name).mkdir()
        case = {"workload": model("verification.large", log=name), **settings}
        trial = run_cases({name: case | {"measure": {"steps": 1}}}, "ray.num_cpus=2")[name]
        assert trial.verified, line_of(trial)
        bare = trial.metrics["peak_reserved_bytes"]
        # The timed run's ranks end first.
        logs = sorted(Path(name).iterdir(), key=os.path.getmtime)[trial.config["world_size"] :]
        peaks = [int(log.read_text() or 0) for log in logs]
        sizes = ", ".join(f"{peak / 1e9:.2f}" for peak in peaks)
        print(f"      {name}: a bare step holds {bare / 1e9:.2f} GB; verifying, {sizes}")
        check(f"{name}: memory of verifying / of the bare step", max(peaks) / bare, at_most=1.3)


def cases_in(file):
    """A module's `build(case)` makes each of its public functions that take no argument."""
    shutil.copy(file, "brought.py")
    functions = runpy.run_path(str(file), run_name="brought")
    return {
        name: model("brought.build", case=name)
        for name, function in functions.items()
        if inspect.isfunction(function) and function.__module__ == "brought" and name[0] != "_"
        if not inspect.signature(function).parameters
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--part", choices=("all", "faults", "correct", "layouts", "memory"), default="all"
    )
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument(
        "--only", type=lambda text: text.split(","), help="faults or models, as a,b"
    )
    parser.add_argument(
        "--cases", type=Path, help="a module of workloads, in the scoreboard's place"
    )
    parser.add_argument("--settings", nargs="+", choices=CORRECT, default=list(CORRECT))
    flags = parser.parse_args()
    workloads = {name: model("verification.architecture", case=name) for name in ARCHITECTURES}
    own = flags.cases and flags.cases.resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        workloads = cases_in(own) if own else workloads
        if flags.part in ("all", "faults"):
            catch_faults(flags.only)
        if flags.part in ("all", "correct"):
            named = {name: workloads[name] for name in flags.only or workloads}
            pass_correct_trials(named, flags.settings)
        for layout in flags.layouts if flags.part in ("all", "layouts") else ():
            lay_out({name: workloads[name] for name in flags.only or workloads}, layout)
        if flags.part in ("all", "memory"):
            weigh_verifying()
    finish()


if __name__ == "__main__":
    main()
