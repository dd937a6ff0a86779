"""`tune` and `largest` on real Ray, and what they leave behind."""

import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from helpers import custom

import orchestrator
from benchmarks.harness.processes import QUICK, Driver
from benchmarks.harness.replay import grid_of
from orchestrator.config.composer import composer
from orchestrator.config.export import standalone_yaml
from orchestrator.config.grid import build_grid
from orchestrator.config.schema import RaySettings

MODEL = """
import time
import torch
from orchestrator import Workload


def build(delay, note):
    def loss(model, batch):
        time.sleep(delay)
        return model(batch).square().mean() * (float("nan") if delay == 0 else 1)

    return Workload(
        torch.nn.Sequential(torch.nn.Linear(4, 4)),
        lambda size, rng: torch.randn(size, 4, generator=rng),
        loss,
        metrics=lambda model: {"delay": delay},
    )
"""


@pytest.fixture(scope="module")
def tuned(module_folder):
    Path("slow.py").write_text(MODEL)
    driver = Driver(
        "tune",
        *custom("slow.build"),
        "+workload.delay=0.04,0.0,0.005,0.08",
        r"+workload.note='a \${b} c'",
        "capture=harvest",
        "schedule=exponential",
        "clip_grad_norm=0.5",
        "measure={warmup:1,steps:4,repeats:2}",
        "track.tensorboard=board",
        "device=cpu",
        "output=out",
    )
    assert driver.finish() == 1, driver.stderr  # one trial has a NaN
    return driver


def test_the_winner_is_verified_and_a_nan_does_not_win(tuned):
    results = orchestrator.load("out")
    assert (results.best.metrics["reported"], results.best.verified) == ({"delay": 0.005}, True)
    assert (results[-1].status, results[-1].config["workload"]["delay"]) == ("error", 0)
    assert re.search(
        r"workload.delay=0.005 gives [\d.]+x against workload.delay=0.04", tuned.stdout
    )
    assert "set workload.delay=0.005: it is" in Path("out/report.html").read_text()
    assert len(list(Path("board").iterdir())) == 4
    assert "\x1b" not in tuned.stdout + tuned.stderr


def test_best_yaml_runs_the_winner_again(tuned):
    best = orchestrator.load("out").best
    again = orchestrator.run(config_dir="out", config_name="best", quiet=True)
    assert (again.id, again.config, again.losses) == (best.id, best.config, best.losses)
    assert again.config["workload"]["note"] == "a ${b} c"


def test_the_printed_snippet_gives_the_winners_losses(tuned):
    (code,) = re.findall(r"```python\n(.*?)```", tuned.stdout, re.DOTALL)
    checks = "assert abs(step.schedule.get_last_lr()[0] / (1e-3 * 0.99**5) - 1) < 1e-5\n"
    program = code.replace("batches(10)", "batches(5)") + "    print(float(result))\n" + checks
    losses = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert list(map(float, losses)) == orchestrator.load("out").best.losses[:5]


@pytest.mark.parametrize("workload", ["gpt", "arcface", "collectives"])
def test_best_yaml_keeps_every_key_and_takes_overrides(tmp_path, workload):
    extras = ["env.A=1e-3", "+note=yes", "parallel=zero1", "max_memory=1GiB", "global_batch=16"]
    (point,) = grid_of(f"workload={workload}", *extras).points
    (tmp_path / "best.yaml").write_text(standalone_yaml(asdict(point.spec), RaySettings()))
    with composer([tmp_path], "best") as source:
        assert build_grid(source, []).points[0].spec == point.spec
        assert build_grid(source, ["capture=graph"]).points[0].spec.capture == {"name": "graph"}


@pytest.mark.slow
def test_the_largest_batch_under_a_memory_limit(folder):
    overrides = ["workload.width=1024", "workload.depth=1", "mode=infer", "device=cpu", *QUICK]
    search = ["largest.key=batch_size", "largest.step=16", "max_memory=1MB"]
    results = orchestrator.sweep([*overrides, *search], quiet=True)
    (found,) = (trial for trial in results if "largest_that_fits" in trial.metrics)
    # 41 kB of weights, and for each sample 4 kB of features and about 0.1 kB more.
    assert found.config["batch_size"] == 224
    assert "batch_size=224 is the largest that fits; 240 does not" in found.notes
    assert {t.status for t in results if t.config["batch_size"] > 224} == {"oom"}
    assert results.exit_status == 0
