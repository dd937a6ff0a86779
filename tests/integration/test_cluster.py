"""A real head and two workers: gangs across nodes, jobs, and losing a node or the head."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from helpers import ROOT, custom

import orchestrator
from benchmarks.harness.processes import QUICK, Driver, wait_for
from benchmarks.harness.ray_nodes import BIN, Nodes, kill_tree

SPREAD = [*custom("spread.build"), "device=cpu", "verify=false", *QUICK]


@pytest.fixture(scope="module")
def nodes():
    with Nodes(dashboard=True) as cluster:
        labels = "--labels=ray.io/accelerator-type=A100,rack=a"
        cluster.add("--num-cpus=2", "--num-gpus=2", labels, env={"CUDA_VISIBLE_DEVICES": "10,2"})
        cluster.add("--num-cpus=2", "--num-gpus=0", "--labels=rack=b")
        yield cluster


@pytest.fixture
def signals(folder, tmp_path_factory):
    return tmp_path_factory.mktemp("signals")


def joined(nodes, *arguments):
    return Driver(f"ray.address={nodes.address}", "output=out", *arguments, env=nodes.env)


def command(nodes, *arguments, env=None):
    driver = Driver(*arguments, env=nodes.env | (env or {}))
    driver.finish()
    return driver


def submit(nodes, *arguments, flags=(), env=None):
    return command(nodes, "submit", f"--address={nodes.url}", *flags, "--", *arguments, env=env)


def started(signals, pattern="*"):
    return [path.name.split("-")[1:] for path in signals.glob(f"started-{pattern}")]


def everything_in(folder):
    return "".join(p.read_text(errors="ignore") for p in Path(folder).rglob("*") if p.is_file())


PLACEMENTS = {
    "packed": {"world_size": 2},
    "spread": {"world_size": 2, "nodes": 2, "verify": True},
    "all": {"world_size": 4},
    "gpus": {"world_size": 2, "device": "cuda"},
    "by_label": {"placement": {"labels": {"rack": "b"}}},
    "by_accelerator": {"placement": {"accelerator": "A100"}},
    "no_such_accelerator": {"placement": {"accelerator": "H100"}},
    "too_large": {"world_size": 8},
    "exclusive": {"placement": {"exclusive": True}},
    **{f"pair{n}": {"world_size": 2, "nodes": 2, "workload": {"n": n}} for n in range(1, 9)},
}


@pytest.fixture(scope="module")
def placed(nodes, module_folder):
    Path("conf/experiment").mkdir(parents=True)
    for name, case in PLACEMENTS.items():
        config = {"device": "cpu", "verify": False, "labels": {"case": name}, **case}
        Path(f"conf/experiment/{name}.yaml").write_text(
            f"# @package _global_\n{yaml.safe_dump(config)}"
        )
    experiments = f"experiment={','.join(PLACEMENTS)}"
    driver = joined(nodes, "--config-dir=conf", experiments, *custom("spread.build"), *QUICK)
    assert driver.finish() == 1, driver.stderr
    return {trial.config["labels"]["case"]: trial for trial in orchestrator.load("out")}


def ranks(trial):
    return [machine["ranks"] for machine in trial.environment["machines"]]


def test_gangs_are_packed_or_spread_and_numbered_by_node(placed):
    assert ranks(placed["packed"]) == [[0, 1]]
    assert ranks(placed["spread"]) == [[0], [1]]
    assert ranks(placed["all"]) == [[0, 1], [2, 3]]
    assert (placed["spread"].status, placed["spread"].verified) == ("ok", True)


def test_ranks_on_a_node_see_the_union_of_their_gpus(placed):
    assert placed["gpus"].environment["machines"][0]["gpu_ids"] == ["2", "10"]
    assert "CUDA_VISIBLE_DEVICES=2,10" in placed["gpus"].error


def test_labels_and_accelerators_choose_the_node(placed):
    node = {
        name: trial.environment["machines"][0]["node"]
        for name, trial in placed.items()
        if trial.environment
    }
    assert node["by_accelerator"] == node["gpus"] != node["by_label"]
    assert placed["no_such_accelerator"].status == placed["too_large"].status == "unschedulable"
    assert "accelerator-type=H100" in placed["no_such_accelerator"].error
    assert "needs 8 CPUs" in placed["too_large"].error
    assert "has 4 CPUs" in placed["too_large"].error


def test_concurrent_gangs_reduce_their_own_values_and_know_their_neighbours(placed):
    assert [placed[f"pair{n}"].losses[0] for n in range(1, 9)] == [2 * n for n in range(1, 9)]
    assert placed["pair4"].environment["neighbours"]
    assert placed["exclusive"].environment["neighbours"] == []


def test_nothing_is_left_and_no_token_is_stored(placed, nodes, module_folder):
    assert nodes.live_groups() == []
    assert "<RAY_AUTH_TOKEN>" in everything_in(module_folder / "out")
    assert nodes.env["RAY_AUTH_TOKEN"] not in everything_in(module_folder / "out")


@pytest.mark.slow
def test_doctor(nodes, folder):
    doctor = command(nodes, "doctor", f"ray.address={nodes.address}")
    assert "all-reduce on cpu, 2 ranks on 2 nodes: works over gloo at" in doctor.stdout
    # The cluster claims GPUs that it does not have.
    assert "problem: all-reduce on cuda" in doctor.stdout
    assert doctor.process.returncode == 1


def test_a_job_gets_its_overrides_verbatim_and_its_results_come_back(nodes, signals):
    awkward = [
        "+workload.n=range(1,3)",
        "+workload.y=[1,2]",
        "+a=7",
        "+workload.z='${a}'",
        "+workload.s='a b;$(x)'",
    ]
    arguments = [*SPREAD, *awkward, f"+workload.signals=at:{signals}", "output=out", "profile=true"]
    flags = ["--format=json", f"--runtime-env={ROOT / 'jobs/runtime_env.yaml'}"]
    done = submit(nodes, *arguments, flags=flags)
    assert done.process.returncode == 0, done.stderr
    rows = json.loads(done.stdout)
    assert sorted(row["losses"][0] for row in rows) == [1, 2]
    assert [rows[0]["config"]["workload"][key] for key in "yzs"] == [[1, 2], 7, "a b;$(x)"]
    assert "[2/2]" in done.stderr
    assert Path("out", rows[0]["profile"]["traces"][0]).stat().st_size > 0
    assert "hello from the model" in everything_in("out/logs")
    assert nodes.env["RAY_AUTH_TOKEN"] not in everything_in("out") + done.stderr


@pytest.mark.slow
def test_detach_stop_resubmit_and_reattach(nodes, signals):
    (signals / "hold-2").touch()
    arguments = [*SPREAD, "+workload.n=1,2", f"+workload.signals=at:{signals}", "output=out"]
    assert submit(nodes, *arguments, flags=["--no-wait"]).process.returncode == 0
    wait_for(lambda: "RUNNING; 1 trials" in command(nodes, "job", "fetch", "out").stdout)
    assert "still running" in submit(nodes, *arguments).stderr
    assert "STOPPED; 1 trials" in command(nodes, "job", "stop", "out").stdout
    (signals / "hold-2").unlink()
    assert submit(nodes, *arguments, "world_size=1,8", flags=["--no-wait"]).process.returncode == 0
    attached = command(nodes, "job", "attach", "out")
    assert attached.process.returncode == 1
    assert "Fastest" in attached.stdout
    assert sorted(n for n, _, _ in started(signals)) == ["1", "2", "2"]
    assert len(Path("out/results.jsonl").read_text().splitlines()) == 4
    assert "FAILED; 4 trials" in command(nodes, "job", "status", "out").stdout


@pytest.mark.slow
def test_a_plain_ray_job_keeps_its_results(nodes, folder):
    script = [sys.executable, ROOT / "jobs/submit.py", nodes.url, *SPREAD, "output=runs/kept"]
    done = subprocess.run(script, env=os.environ | nodes.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert orchestrator.load(nodes.home / "orchestrator-runs/runs/kept").best.status == "ok"


def test_bad_submissions_get_one_line(nodes, folder):
    def refusal(driver, status=1):
        assert driver.process.returncode == status
        return [line for line in driver.stderr.splitlines() if not line.startswith("Submitted")]

    (line,) = refusal(submit(nodes, env={"RAY_AUTH_TOKEN": "wrong-token"}))
    assert line.startswith(f"error: {nodes.url} refused the token")
    (line,) = refusal(
        command(nodes, f"ray.address={nodes.address}", env={"RAY_AUTH_TOKEN": "wrong-token"})
    )
    assert "refused the token" in line
    assert refusal(command(nodes, "submit", "--address=http://127.0.0.1:1")) == [
        "error: cannot reach Ray's Jobs API at http://127.0.0.1:1"
    ]
    assert "did you mean 'batch_size'" in refusal(submit(nodes, "batchsize=2"), 2)[0]
    Path("rich.py").write_text("raise ModuleNotFoundError(\"No module named 'rich'\")")
    (line,) = refusal(submit(nodes, env={"PYTHONSAFEPATH": "1"}))
    assert "the cluster lacks the module 'rich'" in line
    with open("weights.bin", "wb") as large:
        large.truncate(2**30)
    (line,) = refusal(submit(nodes, env={"PYTHONSAFEPATH": "1"}), 2)
    assert "too large to ship" in line
    assert "weights.bin" in line


@pytest.mark.slow
def test_a_lost_node_is_survived_and_a_lost_head_is_named(signals):
    with Nodes() as nodes:
        workers = [nodes.add("--num-cpus=1", "--num-gpus=0") for _ in range(2)]
        for n in (1, 2):
            (signals / f"hold-{n}").touch()
        arguments = [*SPREAD, "+workload.n=1,2", f"+workload.signals=at:{signals}"]
        driver = joined(nodes, *arguments)
        wait_for(lambda: len(started(signals)) == 2)
        ((_, _, pid),) = started(signals, "1-*")
        ancestors = {process.pid for process in psutil.Process(int(pid)).parents()}
        (signals / "hold-2").unlink()
        wait_for(lambda: len(orchestrator.load("out")) == 1)
        kill_tree(next(worker for worker in workers if worker.pid in ancestors))
        (signals / "hold-1").unlink()
        assert driver.finish() == 0, driver.stderr
        retried, other = sorted(orchestrator.load("out"), key=lambda trial: trial.losses)
        assert any("retried" in note for note in retried.notes)
        assert (
            retried.environment["machines"][0]["node"] == other.environment["machines"][0]["node"]
        )

        (signals / "hold-3").touch()
        driver = joined(nodes, *arguments, "+workload.n=1,2,3")
        wait_for(lambda: started(signals, "3-*"))
        kill_tree(nodes.head)
        assert driver.finish() == 1
        assert f"error: the Ray head at {nodes.address} stopped answering" in driver.stderr
        assert "Traceback" not in driver.stderr
        assert [trial.status for trial in orchestrator.load("out")] == ["ok", "ok"]


def test_the_kuberay_and_slurm_examples_are_well_formed(folder):
    manifest = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())
    name, *overrides = manifest["spec"]["entrypoint"].split()
    assert (manifest["kind"], name) == ("RayJob", "orchestrator")
    assert manifest["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert Driver(*overrides, "--cfg=job").finish() == 0
    subprocess.run([BIN / "shellcheck", "--shell=bash", ROOT / "jobs/slurm.sbatch"], check=True)
