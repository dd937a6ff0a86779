"""`build_step` in a process by itself: what it takes as a winner, and what it refuses."""

import copy
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import measured, stored
from models.own_loop import stem, train

import orchestrator
from benchmarks.harness.replay import grid_of
from orchestrator import ConfigError, OrchestratorError, build_step
from orchestrator.config.export import standalone_yaml
from orchestrator.config.schema import RaySettings


@pytest.fixture(autouse=True)
def leave_the_process_as_it_was(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    if dist.is_initialized():
        dist.destroy_process_group()


def row(*overrides, seconds=1.0):
    spec = grid_of("device=cpu", "cpus_per_rank=1", *overrides).points[0].spec
    return measured(spec.id, seconds, **asdict(spec))


def test_a_folder_a_file_a_trial_and_results_name_the_same_winner(tmp_path):
    best = row("optimizer=sgd", "optimizer.lr=0.25", "clip_grad_norm=0.01", seconds=0.5)
    folder = stored(tmp_path, [row(), best])
    (tmp_path / "best.yaml").write_text(standalone_yaml(best.config, RaySettings()))
    for winner in (folder, tmp_path, tmp_path / "best.yaml", best, orchestrator.load(folder)):
        workload = stem()
        before = torch.nn.utils.parameters_to_vector(workload.model.parameters()).detach()
        train(step := build_step(workload, winner), 1)
        moved = torch.nn.utils.parameters_to_vector(step.model.parameters()).detach() - before
        assert float(moved.norm()) == pytest.approx(0.25 * 0.01, rel=1e-3)
        assert (step.replica, step.replicas, step.grad_norm > 0.01) == (0, 1, True)


@pytest.mark.parametrize(
    ("winner", "words"),
    [
        (lambda: "nowhere", "nowhere is not a results folder"),
        (lambda: "nowhere/best.yaml", "best.yaml does not exist"),
        (lambda: stored(Path("none"), []), "has no trial that can win"),
        (lambda: 3, "not int"),
        (lambda: replace(row(), status="mismatch", error="off"), "ended as mismatch: off"),
        (lambda: row("world_size=2"), "world_size=2, and this job has 1"),
        (lambda: row("workload=collectives"), "has no step to build"),
        (lambda: row("master_weights=true"), "master_weights=true needs"),
    ],
)
def test_a_winner_that_cannot_be_built_says_why(folder, winner, words):
    with pytest.raises(ConfigError, match=words):
        build_step(stem(), winner())


def test_misuse_is_refused_and_changes_nothing():
    with pytest.raises(ConfigError, match=r"takes a Workload.* not Stem"):
        build_step(stem().model, row())
    step = build_step(workload := stem(), row("accumulation=2", "checkpointing=true"))
    with pytest.raises(ConfigError, match="laid out already"):
        build_step(workload, row())
    with pytest.raises(ConfigError, match="accumulation=2, and the step was given 1 argument"):
        step(torch.ones(2, 4, 7))
    before = copy.deepcopy(step.model.state_dict())
    other = stem().model.state_dict()
    for state, words in [
        (other, "has no part"),
        ({"model": other | {"head.bias": torch.ones(1)}}, r"head.bias has the shape \(1,\)"),
        ({"model": other | {"more": torch.ones(1)}}, "has 'more'"),
        ({"model": {}}, "lacks 'unused'"),
        ({"model": other, "optimizer": {"state": {}, "param_groups": []}}, "0 parameter groups"),
    ]:
        with pytest.raises(ConfigError, match=words):
            step.load_state_dict(state)
    torch.testing.assert_close(step.model.state_dict(), before, atol=0, rtol=0)
    train(step, 1)
    with pytest.raises(OrchestratorError, match="applied already"):
        step.optimizer.step()


def test_a_variable_that_was_not_set_in_time_is_set_with_a_warning(monkeypatch):
    monkeypatch.setenv("LATE", "0")
    with pytest.warns(UserWarning, match="env.LATE set before torch was loaded") as caught:
        build_step(stem(), row("env.LATE=1"))
    assert (os.environ["LATE"], caught[0].filename) == ("1", __file__)


def test_the_loops_own_random_numbers_are_left_alone():
    workload = stem()
    workload.model.head = torch.nn.Sequential(torch.nn.Dropout(), workload.model.head)
    expected = torch.rand(3, generator=torch.manual_seed(5))
    torch.manual_seed(5)
    train(build_step(workload, row()), 3)
    assert torch.equal(torch.rand(3), expected)


ADAGRAD = ["optimizer=sgd", "optimizer._target_=torch.optim.Adagrad", "~optimizer.momentum"]
SETTINGS = [
    ["capture=graph", "schedule=cosine", "schedule.T_max=9"],
    ["capture=harvest", "precision=bf16", "master_weights=true"],
    ["precision=fp16", "master_weights=true"],
    ["precision=fp16", "capture=graph"],
    ["optimizer=sgd", "optimizer.momentum=0.9", "+optimizer.dampening=0.5"],
    ["optimizer._target_=torch.optim.NAdam", "~optimizer.fused"],
    [*ADAGRAD, "+optimizer.initial_accumulator_value=0.1"],
    ["parallel=fsdp"],
]


@pytest.mark.parametrize("saved_after", [0, 3])
@pytest.mark.parametrize("overrides", SETTINGS, ids=" ".join)
def test_a_checkpoint_resumes_with_the_same_losses(tmp_path, overrides, saved_after):
    winner = row(*overrides, "optimizer.lr=0.05")
    expected = train(build_step(stem, winner), saved_after + 4)[saved_after:]
    train(first := build_step(stem, winner), saved_after)
    dcp.save({"step": first}, checkpoint_id=tmp_path)
    train(second := build_step(stem(), winner), 2)
    dcp.load({"step": second}, checkpoint_id=tmp_path)
    assert train(second, 4) == pytest.approx(expected, rel=1e-6)
    assert train(first, 4) == expected


def test_inference_returns_the_models_result():
    step = build_step(workload := stem(), row("mode=infer", "capture=graph"))
    ((batch,),) = step.batches(1)
    assert step(batch) == workload.loss(workload.model.eval(), batch)
    assert (step.optimizer, set(step.state_dict())) == (None, {"model", "steps"})


@pytest.mark.slow
def test_what_a_sweep_has_compiled_is_not_compiled_again(folder, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(folder / "cache"))
    sweep = ["capture=fused,compile", "device=cpu", "verify=false", "measure.repeats=1"]
    results = orchestrator.sweep([*sweep, "output=out"], quiet=True)
    assert [trial.metrics["capture_cache"] for trial in results] == ["cold", "cold"]
    program = """
import torch, orchestrator
from orchestrator.runtime.backend.inductor import cache_state
from orchestrator.workloads import mlp

build = lambda: mlp.build(64, 2, 10)
for trial in orchestrator.load("out"):
    step = orchestrator.build_step(build, trial)
    for batches in step.batches(3):
        step(*batches)
    print(cache_state())
    work = build()
    optimizer = torch.optim.AdamW(work.model.parameters())
    step = orchestrator.capture_step(work.model, work.loss, optimizer, capture=trial.capture_used)
    step(*batches), step(*batches)
    print(cache_state())
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["warm"] * 4
    )
