"""What surrounds a sweep: uv, Slurm, an affinity mask, and the settings of someone else's Ray."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, custom

import orchestrator
from benchmarks.harness.processes import QUICK, Driver, wait_for
from benchmarks.harness.ray_nodes import BIN, Nodes, free_port

SMALL = ["device=cpu", "verify=false", "output=out", *QUICK]


def test_a_private_ray_is_private_counts_the_allowed_cores_and_ignores_a_jobs_url(
    folder, tmp_path_factory
):
    signals = tmp_path_factory.mktemp("signals")
    (signals / "hold-0").touch()
    driver = Driver(
        *custom("spread.build"),
        f"+workload.signals=at:{signals}",
        "world_size=1,2",
        *SMALL,
        env={"RAY_ADDRESS": "http://127.0.0.1:1"},
        prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))],
    )
    wait_for(lambda: list(signals.iterdir())[1:] or driver.process.poll() is not None)
    (raylet,) = [process for process in driver.processes() if process.name() == "raylet"]
    (given,) = [word for word in raylet.cmdline() if word.startswith("--temp_dir=")]
    own = Path(given.partition("=")[2]).parent
    mode = stat.S_IMODE(own.stat().st_mode)
    (signals / "hold-0").unlink()
    assert driver.finish() == 1, driver.stderr
    assert mode == 0o700
    assert not own.exists()
    assert "RAY_ADDRESS is a URL" in driver.stderr
    one, two = sorted(orchestrator.load("out"), key=lambda trial: trial.config["world_size"])
    assert (one.status, two.status) == ("ok", "unschedulable")
    assert "has 1 CPUs" in two.error


def test_a_sweep_runs_on_a_python_without_memfd_create_as_condas_is(folder):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)\n")
    driver = Driver(*SMALL, env={"PYTHONPATH": str(folder / "site")})
    assert driver.finish() == 0, driver.stderr
    assert [trial.status for trial in orchestrator.load("out")] == ["ok"]


LATE_CALL = """
import threading
from pathlib import Path

import ray

from orchestrator.cluster.ray.connection import THREADS, connected


def late():
    closed.wait()
    try:
        ray.get(ray.put(1))
    except Exception:
        print("refused")


closed = threading.Event()
thread = threading.Thread(target=late, name=f"{THREADS}-late")
with connected(None, 1, Path("ray.log"), print):
    thread.start()
closed.set()
thread.join()
print(ray.is_initialized())
"""


@pytest.mark.slow
def test_a_thread_that_outlives_the_sweep_starts_no_default_ray(folder):
    done = subprocess.run([sys.executable, "-c", LATE_CALL], capture_output=True, text=True)
    assert done.stdout.split() == ["refused", "False"], done.stderr


@pytest.fixture
def under_uv(folder, monkeypatch):
    """Runs a sweep from a subfolder of a project that holds a file too large for Ray."""
    uv = shutil.which("uv", path=f"{BIN}{os.pathsep}{os.environ['PATH']}")
    if not uv:
        pytest.skip("needs uv")
    Path("pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"\n')
    Path("sub").mkdir()
    monkeypatch.chdir("sub")
    with open("weights.bin", "wb") as large:
        large.truncate(2**30)

    def sweep(*arguments, env=None):
        env = {"UV_PROJECT_ENVIRONMENT": sys.prefix, "UV_OFFLINE": "1"} | (env or {})
        driver = Driver(*SMALL, *arguments, env=env, prefix=[uv, "run", "--no-sync"])
        assert driver.finish() == 0, driver.stderr
        assert [trial.status for trial in orchestrator.load("out")] == ["ok"]
        return driver

    return sweep


@pytest.mark.slow
def test_uv_run_with_a_private_ray(under_uv):
    assert "uv" not in under_uv().stderr.replace(os.getcwd(), "")


@pytest.mark.slow
def test_uv_run_on_a_cluster_says_which_python_the_nodes_use(under_uv):
    with Nodes("--num-cpus=1") as nodes:
        driver = under_uv(f"ray.address={nodes.address}", env=nodes.env)
    assert "The nodes use their own Python" in driver.stderr


@pytest.mark.slow
def test_a_cluster_without_authentication(folder):
    with Nodes("--num-cpus=1", dashboard=True, env={"RAY_AUTH_MODE": "disabled"}) as nodes:
        env = nodes.env | {"RAY_AUTH_TOKEN": ""}
        joined = Driver(f"ray.address={nodes.address}", *SMALL, env=env)
        assert joined.finish() == 0, joined.stderr
        job = Driver("submit", f"--address={nodes.url}", "--", *SMALL, "seed=1", env=env)
        assert job.finish() == 0, job.stderr
        with_token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "not-wanted-here"}
        mistaken = Driver(f"ray.address={nodes.address}", *SMALL, env=env | with_token)
        assert mistaken.finish() == 1
        assert "RAY_AUTH_MODE=disabled" in mistaken.stderr
    assert [trial.status for trial in orchestrator.load("out")] == ["ok", "ok"]


@pytest.mark.slow
def test_a_neighbour_of_a_trial_that_rays_memory_monitor_ends_is_run_again(
    folder, tmp_path_factory
):
    memory, gigabyte = psutil.virtual_memory(), 2**30
    if memory.available < 10 * gigabyte:
        pytest.skip("needs 10 GiB of free memory")
    limit = 1 - (memory.available - 4 * gigabyte) / memory.total
    with Nodes("--num-cpus=2", env={"RAY_memory_usage_threshold": f"{limit:.3f}"}) as nodes:
        driver = Driver(
            f"ray.address={nodes.address}",
            *custom("greedy.build"),
            "+workload.gigabytes=0,6",
            f"+workload.signals=at:{tmp_path_factory.mktemp('signals')}",
            *SMALL,
            env=nodes.env,
        )
        assert driver.finish() == 0, driver.stderr
    small, large = sorted(orchestrator.load("out"), key=lambda t: t.config["workload"]["gigabytes"])
    assert (small.status, large.status) == ("ok", "oom"), (small.error, large.error)
    assert any("retried 1x" in note for note in small.notes)
    assert "Ray ended its processes" in large.error


# On one node, the real ones do no more than this.
STAND_INS = {
    "scontrol": '[ "$1 $2" = "show hostnames" ] && echo "$3"',
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@" >/dev/null 2>&1',
}


@pytest.mark.slow
def test_the_slurm_example_runs_a_command_with_its_own_arguments(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # With this file Ray does not ask the cloud metadata services where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    for name, line in STAND_INS.items():
        (home / name).write_text(f"#!/bin/bash\n{line}\n")
        (home / name).chmod(0o755)
    env = {
        "HOME": str(home),
        "PATH": os.pathsep.join([str(home), str(BIN), os.environ["PATH"]]),
        "SLURM_JOB_NODELIST": "127.0.0.1",
        "RAY_PORT": str(port := free_port()),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    arguments = ["tune", "batch_size=4,8", "tune.budget=2", *SMALL, "--format=json"]
    driver = Driver(*arguments, env=env, command=["bash", ROOT / "jobs/slurm.sbatch"])
    try:
        assert driver.finish() == 0, driver.stderr
    finally:
        driver.kill_all()  # as Slurm does
    assert {row["status"] for row in json.loads(driver.stdout)} == {"ok"}
    assert f"127.0.0.1:{port}" in Path("out/best.yaml").read_text()
