"""A failing trial is a row that names the guilty rank, and the sweep goes on."""

from pathlib import Path

import psutil
import pytest
from helpers import line_of, model, run_cases

FAULTS = ("raise", "exit", "sys_exit", "segfault", "killed", "oom", "nan", "kill_agent")


def case(fault, **settings):
    return {"workload": model("faulty.build", fault=fault), "world_size": 2, **settings}


@pytest.fixture(scope="module")
def trials(module_folder):
    cases = {
        "before": case("none"),
        **{fault: case(fault, timeout=60) for fault in FAULTS},
        "hang": case("hang", timeout=3),
        "hang_with_children": case("hang_with_children", timeout=3, world_size=1),
        "too_large": case("none", world_size=4, cpus_per_rank=2),
        "too_many_nodes": case("none", nodes=2),
        "uneven_nodes": case("none", nodes=3),
        "no_gpu": case("none", device="cuda", world_size=512),
        "wrong_optimizer": case("none", optimizer={"_target_": "torch.optim.AdamWW"}),
        "after": case("none", seed=1),
    }
    return run_cases(cases, "verify=false", "ray.num_cpus=4")


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("raise", "error", ["rank 1: ValueError", line_of("models/faulty.py", "ValueError")]),
        ("exit", "lost", ["rank 1 exited with status 7"]),
        ("sys_exit", "error", ["rank 1: SystemExit"]),
        ("segfault", "lost", ["rank 1", "SIGSEGV", line_of("models/faulty.py", "string_at")]),
        ("killed", "lost", ["rank 1 was killed by SIGKILL"]),
        ("oom", "oom", ["rank 1", line_of("models/faulty.py", "2**50")]),
        ("nan", "error", ["the loss is nan at step 0"]),
        ("kill_agent", "lost", ["agent died"]),
        ("hang", "timeout", ["rank 1 did not finish", line_of("models/faulty.py", "sleep(600)")]),
        ("too_large", "unschedulable", ["needs 8 CPUs", "has 4 CPUs"]),
        ("too_many_nodes", "unschedulable", ["nodes=2", "on 1 node"]),
        ("uneven_nodes", "invalid", ["world_size=2", "nodes=3"]),
        ("no_gpu", "unschedulable", ["512 GPUs"]),
        ("wrong_optimizer", "error", ["did you mean 'AdamW'"]),
    ],
)
def test_each_fault_gets_its_status_and_cause(trials, name, status, words):
    assert trials[name].status == status, trials[name].error
    for word in words:
        assert word in trials[name].error
    assert "samples_per_s" not in trials[name].metrics


def test_the_waiting_rank_is_not_blamed(trials):
    assert "rank 0" not in trials["hang"].error


def test_a_lost_agent_is_retried_and_an_exception_is_not(trials):
    assert "retried 2x" in trials["kill_agent"].notes[0]
    assert trials["raise"].notes == []


def test_the_sweep_goes_on(trials):
    assert trials["after"].status == "ok"
    assert trials["before"].status == "ok"


def test_a_timeout_ends_loader_workers_and_detached_children(trials):
    assert trials["hang_with_children"].status == "timeout"
    family = [int(pid) for pid in Path("family.txt").read_text().split()]
    assert len(family) >= 4
    assert not any(map(psutil.pid_exists, family))
