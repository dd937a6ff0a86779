"""workload=command and workload=collectives."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, run_cases

from benchmarks.harness.processes import Driver
from orchestrator.cli import main

OPS = {"all_reduce": 4 / 3, "all_gather": 2 / 3, "reduce_scatter": 2 / 3, "all_to_all": 2 / 3}
OPS["send_recv"] = 1
TEXT = "a b; $(touch pwned) 'c'"


def program(behaviour, args=None, **settings):
    command = f"{{python}} program.py {behaviour} --batch-size {{batch_size}}"
    workload = {"command": command, "args": args or {}, **settings}
    return {"workload": ("command", workload), "world_size": 2}


@pytest.fixture(scope="module")
def trials(module_folder):
    passed = {"text": TEXT, "flag": True, "absent": None, "port": "{master_port}"}
    cases = {
        "json": program("json", passed) | {"measure": {"repeats": 2}},
        "text": program("text", pattern=r"([\d.]+) img/s", unit="samples_per_s"),
        **{name: program(name) for name in ("silent", "fail", "crash", "oom", "nan")},
        "hang": program("hang") | {"timeout": 2},
        "missing": program("json", command="./nowhere"),
        "captured": program("json") | {"capture": "fused"},
        "warm_up_only": program("json") | {"measure": {"warmup": 6}},
        **{
            op: {"workload": ("collectives", {"op": op, "bytes": 4000}), "world_size": 3}
            for op in OPS
        },
    }
    return run_cases(cases, "ray.num_cpus=3", "output=out")


def test_steps_are_read_after_the_warm_up_and_the_slowest_rank_counts(trials):
    trial = trials["json"]
    assert [run["step_time_s"] for run in trial.runs] == pytest.approx([0.4, 0.4])
    assert trial.metrics["samples_per_s"] == pytest.approx(16 / 0.4)
    assert (trial.metrics["latency_p50_s"], trial.metrics["latency_p99_s"]) == (0.2, 1.0)
    assert trial.losses == pytest.approx([1 / n for n in range(1, 6)])
    assert (trial.metrics["reported"]["top1"], trial.verified) == (5, None)
    assert "program.py" in trial.sources
    assert trials["text"].metrics["samples_per_s"] == pytest.approx(16 / 0.2)


def test_arguments_never_pass_through_a_shell(trials):
    log = Path(f"out/logs/{trials['json'].id}-measure-0-rank0.log").read_text()
    arguments = json.loads(log.splitlines()[0].removeprefix("arguments"))
    assert arguments[:4] + arguments[5:] == [
        "--batch-size",
        "8",
        "--flag",
        "--port",
        "--text",
        TEXT,
    ]
    assert not Path("pwned").exists()


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("silent", "error", 'matched JSON with "step_time_s"'),
        ("silent", "error", "output: nothing to see"),
        ("warm_up_only", "error", "all warm-up"),
        ("fail", "error", "rank 1: the program exited with status 1"),
        ("crash", "lost", "rank 1: the program was killed by SIGSEGV"),
        ("oom", "oom", "output: CUDA out of memory"),
        ("nan", "error", "the loss is nan"),
        ("hang", "timeout", "timeout=2"),
        ("missing", "error", "./nowhere: No such file"),
        ("captured", "invalid", "capture=fused has no effect"),
    ],
)
def test_faults(trials, name, status, words):
    assert trials[name].status == status
    assert words in trials[name].error


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["workload.command='x {rnak}'"], "did you mean 'rank'"),
        (["workload.command=x", "workload.pattern=abc"], "a group around the number"),
        (["workload.command=x", "workload.unit=h"], "workload.unit=h"),
        (["workload.command=x", "+workload.lr=1"], "workload.args.lr"),
        ([], "workload.command needs a value"),
    ],
)
def test_a_wrong_command_is_refused_before_anything_starts(folder, capsys, overrides, words):
    assert main(["workload=command", *overrides]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("op", OPS)
def test_bandwidths_are_those_of_nccl_tests(trials, op):
    metrics = trials[op].metrics
    size = 4000 if op in ("all_reduce", "send_recv") else 3 * 333 * 4
    assert metrics["algorithm_bytes_per_s"] == pytest.approx(size / metrics["step_time_s"])
    assert metrics["bus_bytes_per_s"] == pytest.approx(OPS[op] * size / metrics["step_time_s"])


@pytest.mark.slow
def test_the_example_ranks_three_frameworks_in_one_table(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/frameworks", tmp_path / "example"))
    driver = Driver(
        "--config-dir=conf", "experiment=frameworks", "measure.repeats=1", "--format=json"
    )
    assert driver.finish() == 0, driver.stderr
    rows = {row["choices"]["workload"]: row for row in json.loads(driver.stdout)}
    assert rows.keys() == {"torchrun", "init_method", "jax"}
    assert [len(row["runs"][0]["rank_step_times_s"][0]) for row in rows.values()] == [20] * 3
    assert all(
        rows[name].get("losses")[-1] < rows[name]["losses"][0] for name in rows.keys() - {"jax"}
    )
