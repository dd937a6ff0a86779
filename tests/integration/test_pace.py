"""Further passes over the timed steps, for the pace and for a minimum time, on real Ray."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import model, run_cases

TWICE = {"measure": {"repeats": 2}}
ONE_CYCLE = {"_target_": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 0.1, "total_steps": 7}
PACED = {
    "on": {"workload": model("paced.logs_batches", name="on"), "schedule": ONE_CYCLE},
    "changes_torch": {"workload": model("paced.changes_torch")},
    "dataset": {"workload": model("paced.in_process_loader")},
    "graph": {"workload": "mlp", "capture": "graph"},
    "fsdp": {"workload": "mlp", "parallel": "fsdp", "world_size": 2},
    "pipeline": {"workload": "gpt", "parallel": {"pipeline": 2}, "world_size": 2},
    "sleepy": {"workload": model("known.sleepy")},
}
UNPACED = {
    "off": {
        "workload": model("paced.logs_batches", name="off"),
        "schedule": ONE_CYCLE,
        "measure": {"repeats": 2, "pace_seconds": 0},
    },
    "too_long": {"workload": "mlp", "measure": {"repeats": 2, "pace_seconds": 1e-6}},
    "quick_look": {"workload": "mlp", "measure": {"repeats": 1}},
    "workers": {"workload": model("known.loaded")},
}
RAGGED = {"workload": model("known.ragged"), "schedule": ONE_CYCLE, "world_size": 2}
MINIMUM = {
    "short": RAGGED | {"measure": {}},
    "long": RAGGED | {"measure": {"min_seconds": 0.5}},
    "diverges": {"workload": model("paced.diverges"), "measure": {"min_seconds": 60}},
}


@pytest.fixture(scope="module")
def trials(module_folder):
    cases = PACED | UNPACED | MINIMUM | {"killed": {"workload": model("paced.kills_children")}}
    cases = {name: TWICE | case for name, case in cases.items()}
    return run_cases(cases, "verify=false", "ray.num_cpus=2", "tune.objective=memory")


@pytest.mark.parametrize("name", PACED)
def test_every_run_has_a_pace_for_as_many_steps_as_were_timed(trials, name):
    assert (trials[name].error, len(trials[name].runs)) == (None, 2)
    for run in trials[name].runs:
        stretches = run["pace"]["stretches"]
        assert sum(one["steps"] for one in stretches) == 4
        assert all(one[work] > 0 for one in stretches for work in ("network_s", "chain_s"))


@pytest.mark.parametrize("name", UNPACED)
def test_some_runs_have_none(trials, name):
    assert trials[name].status == "ok"
    assert not any("pace" in run for run in trials[name].runs)


def test_a_minimum_time_adds_whole_passes_and_changes_no_finding(trials):
    (short,), (long,) = trials["short"].runs, trials["long"].runs
    assert short["steps"] == 4 < long["steps"]
    assert long["steps"] % 4 == 0
    assert trials["long"].losses == trials["short"].losses
    for name in ("samples_per_step", "model_flops_per_step"):
        assert trials["long"].metrics[name] == trials["short"].metrics[name]


def test_a_further_pass_that_goes_wrong_is_left_out_with_a_note(trials):
    trial = trials["diverges"]
    assert (trial.status, trial.runs[0]["steps"]) == ("ok", 8)
    assert any("since its loss does not stay finite" in note for note in trial.notes)


def test_the_timed_batches_are_taken_again_and_no_finding_changes(trials):
    on, off = (
        min((path.read_text().split() for path in Path().glob(f"{name}-*.sizes")), key=len)
        for name in ("on", "off")
    )
    assert on == off + off[1:]
    assert len(set(off)) > 1
    assert trials["on"].losses == trials["off"].losses
    for name in ("peak_memory_bytes", "model_flops_per_step"):
        assert trials["on"].metrics[name] == trials["off"].metrics[name]


def test_sleep_is_neither_busy_nor_mixed_with_making_batches(trials):
    for run in trials["sleepy"].runs:
        assert run["pace"]["busy"] < 0.5
        assert 0.03 <= min(one["step_time_s"] for one in run["pace"]["stretches"]) < 0.1


def test_a_dead_pacer_names_the_key(trials):
    assert trials["killed"].status == "error"
    assert "measure.pace_seconds=0" in trials["killed"].error


@pytest.mark.parametrize(("call", "layouts"), [("heap.shuffle()", range(4, 9)), ("", [1])])
def test_forks_share_a_heap_layout_unless_it_is_shuffled(call, layouts):
    program = f"""
import ctypes, os
from orchestrator.runtime.backend import heap
for _ in range(8):
    if os.fork() == 0:
        {call}
        print(ctypes.CDLL(None).malloc(3000), flush=True)
        os._exit(0)
    os.wait()
"""
    addresses = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert len(set(addresses)) in layouts


def test_a_processor_clock_that_stands_still_gives_way_to_the_wall_clock():
    program = """
import time
from orchestrator.runtime.instruments.pacer import pacer
time.thread_time = lambda: 0.0
with pacer() as ask:
    print(min(ask().values()))
"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) > 0
