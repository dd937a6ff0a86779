"""A Workload's own optimizer and schedule, Hydra's target nodes, and a function from a notebook."""

import math
import runpy

import pytest
import torch
from helpers import custom, model, run_cases
from jupyter_client.manager import start_new_kernel

import orchestrator
from orchestrator.workloads.schedules import warmup

SCHEDULERS = "torch.optim.lr_scheduler"
OWN = {"workload": model("optimized.build")}
SCHEDULES = {
    "sequential": {
        "_target_": f"{SCHEDULERS}.SequentialLR",
        "_partial_": True,
        "milestones": [2],
        "schedulers": [
            {"_target_": f"{SCHEDULERS}.ConstantLR", "factor": 1.0, "_partial_": True},
            {"_target_": f"{SCHEDULERS}.ConstantLR", "factor": 1e-9, "total_iters": 99},
        ],
    },
    "plateau": {"_target_": f"{SCHEDULERS}.ReduceLROnPlateau"},
    "one_cycle": {"_target_": f"{SCHEDULERS}.OneCycleLR", "max_lr": 0.1, "total_steps": 5},
}
NESTED = {
    "_recursive_": True,
    "net": {"_target_": "torch.nn.Linear", "_args_": [4, 3]},
    "activation": {"_target_": "torch.nn.functional.elu", "_partial_": True, "alpha": 0.5},
}
CASES = {
    "own": OWN,
    "lightning": {"workload": model("optimized.build", lightning=True), "capture": "graph"},
    "zero1": OWN | {"world_size": 2, "parallel": "zero1"},
    "named": OWN | {"optimizer": ("sgd", {"_partial_": True, "lr": 0.0})},
    "nested": {"workload": model("optimized.build", **NESTED)},
    **{name: OWN | {"schedule": ("constant", node)} for name, node in SCHEDULES.items()},
}


@pytest.fixture(scope="module")
def rows(module_folder):
    return run_cases(CASES, "ray.num_cpus=2")


@pytest.mark.parametrize("name", ["own", "lightning", "zero1"])
def test_groups_by_name_and_a_schedule_train_as_in_a_plain_loop(rows, name):
    torch.manual_seed(0)
    workload, losses = runpy.run_path("optimized.py")["build"](), []
    optimizer = workload.optimizer(workload.model)
    schedule = workload.schedule(optimizer)
    for _ in range(5):
        optimizer.zero_grad()
        (loss := workload.loss(workload.model, workload.batch(8, None))).backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    assert rows[name].losses[:5] == pytest.approx(losses, rel=1e-5), rows[name].error
    assert rows[name].status == "ok"


def test_the_configs_optimizer_replaces_it_with_a_note(rows):
    assert len(set(rows["named"].losses)) == 1
    assert "the config's optimizer replaces the Workload's own" in rows["named"].notes


def test_nested_targets_are_made_on_request(rows):
    assert rows["nested"].metrics["parameters"] == 5 * 3, rows["nested"].error


def test_schedulers_of_other_shapes_run(rows):
    assert [rows[name].error for name in SCHEDULES] == [None] * 3
    losses = rows["sequential"].losses
    assert losses[0] > losses[1] > losses[2] == pytest.approx(losses[4])


def test_the_warm_up_rises_and_then_falls_along_a_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 2.0)
    schedule, rates = warmup(optimizer, steps=4, total_steps=8, final_factor=0.5), []
    for _ in range(10):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    root = math.sqrt(0.5) / 2
    assert rates == pytest.approx([0.5, 1, 1.5, 2, 2, 1.5 + root, 1.5, 1.5 - root, 1, 1])


@pytest.mark.slow
def test_a_row_of_the_own_optimizer_is_not_served_for_the_configs(folder):
    overrides = [*custom("optimized.build"), "output=out", "measure.repeats=1"]
    own, named = (orchestrator.run([*overrides, *more]) for more in ([], ["optimizer=adamw"]))
    assert own.losses != named.losses


CELLS = [
    """
import torch, orchestrator
SCALE = 3
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE
def build(width):
    batch = lambda size, rng: torch.randn(size, 4, generator=rng)
    return orchestrator.Workload(Net(4, width), batch, lambda model, x: model(x).square().mean())
""",
    """
config = {"workload": {"width": "choice(2,5)"}, "capture": "graph", "measure": {"repeats": 1}}
results = orchestrator.sweep(config, workload=build, quiet=True)
assert sorted((t.metrics["parameters"], t.verified) for t in results) == [(10, True), (25, True)]
""",
]


@pytest.mark.slow
def test_a_model_of_a_notebook_is_swept(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path))
    try:
        for cell in CELLS:
            reply = client.execute_interactive(cell, timeout=200)["content"]
            assert reply["status"] == "ok", reply.get("evalue")
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
