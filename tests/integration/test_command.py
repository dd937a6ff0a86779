"""The command as a process: resuming, being stopped, and what it leaves or touches."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import helpers
import pytest
from helpers import custom

import orchestrator
from benchmarks.harness.processes import COMMAND, QUICK, Driver, wait_for
from orchestrator.driver.store import results_folder

GATED = """
import time
from pathlib import Path

import helper
from known import linear


def build(n, log, data):
    with open(log, "a") as started:
        started.write(f"{n}\\n")
    while n >= int(Path("gate.txt").read_text()):
        time.sleep(0.05)
    return linear()
"""


def started():
    path = Path("started.txt")
    return sorted(map(int, path.read_text().split())) if path.exists() else []


def stored():
    return len(orchestrator.load("out")) if Path("out/manifest.json").exists() else 0


def arguments(count):
    return [
        *custom("gated.build"),
        f"+workload.n=range({count})",
        "+workload.log=started.txt",
        "+workload.data=data.txt",
        "output=out",
        "device=cpu",
        *QUICK,
    ]


@pytest.fixture
def gated(folder):
    Path("gated.py").write_text(GATED)
    Path("helper.py").write_text("VERSION = 1\n")
    Path("data.txt").write_text("one")
    Path("gate.txt").write_text("3")


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (signal.SIGTERM, 143),
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, 129, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow),
    ],
)
def test_a_stopped_sweep_leaves_no_process_and_resumes(gated, stop, status):
    driver = Driver(*arguments(6), "ray.num_cpus=2")
    wait_for(lambda: stored() == 3 and len(started()) == 5)
    assert len(driver.processes()) > 5
    second = subprocess.run([*COMMAND, *arguments(6)], capture_output=True, text=True)
    assert (second.returncode, "in use by another sweep" in second.stderr) == (2, True)
    os.killpg(driver.process.pid, stop)
    assert driver.finish() == status
    assert stop == signal.SIGKILL or driver.stderr.endswith("resumes.\nStopped.\n"), driver.stderr
    assert "Traceback" not in driver.stderr
    wait_for(lambda: not driver.processes(), seconds=30)

    Path("started.txt").unlink()
    Path("gate.txt").write_text("99")
    again = Driver(*arguments(6), "--format", "json")
    assert again.finish() == 0
    assert started() == [3, 4, 5]
    assert [row["status"] for row in json.loads(again.stdout)] == ["ok"] * 6
    assert again.stderr.splitlines()[0] == "6 trials, 3 already stored"
    assert again.stderr.splitlines()[4].startswith("Results and report.html are in")


def test_only_new_points_and_changed_things_run_again(gated):
    def rerun(count, *more):
        Path("started.txt").unlink(missing_ok=True)
        results = orchestrator.sweep([*arguments(count), *more], quiet=True)
        assert [trial.status for trial in results] == ["ok"] * count
        return started()

    assert rerun(2) == [0, 1]
    Path("unrelated.py").write_text("")
    with results_folder.writing(Path("out")) as writer:
        trial = next(t for t in orchestrator.load("out") if t.config["workload"]["n"] == 1)
        machine = trial.environment["machines"][0] | {"cpu": "another kind"}
        writer.append(replace(trial, environment={"machines": [machine]}))
    assert rerun(3, "timeout=77") == [1, 2]
    Path("helper.py").write_text("VERSION = 2\n")
    assert rerun(1) == [0]
    assert orchestrator.load("out")[0].sources.keys() >= {"gated.py", "helper.py", "data.txt"}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_private_ray_listens_and_talks_on_loopback_only(folder):
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        calls,
        "-e",
        "signal=none",
        "-o",
        "calls",
    ]
    # Whatever quietens Ray outside the product is taken away.
    bare = ["env", "-u", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "-u", "RAY_USAGE_STATS_ENABLED"]
    bare += ["-u", "GLOO_SOCKET_IFNAME", f"HOME={folder}"]
    overrides = ["world_size=2", "ray.num_cpus=2", "device=cpu", "verify=false", *QUICK]
    driver = Driver(*overrides, prefix=[*bare, *strace])
    assert driver.finish() == 0, driver.stderr
    pattern = r'sin6?_port=htons\((\d+)\).*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"'
    ends = set(re.findall(pattern, Path("calls").read_text()))
    addresses = {ipaddress.ip_address(host.removeprefix("::ffff:")) for _, host in ends}
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    assert "53" not in {port for port, _ in ends}


OWN_APP = """
import asyncio
import sys

import hydra
import ray
from hydra.core.hydra_config import HydraConfig

import orchestrator


async def as_in_a_notebook():
    return orchestrator.run(["workload=mlp", "output=out", "measure.repeats=1"])


@hydra.main(version_base="1.3", config_path=None)
def main(config):
    ray.init(num_cpus=1, include_dashboard=False)
    trial = asyncio.run(as_in_a_notebook())
    assert trial.metrics["samples_per_s"] > 0
    assert HydraConfig.get().job.name == "own_app"
    assert ray.get(ray.remote(lambda: 42).remote()) == 42
    assert "torch" not in sys.modules
    print("all well")


main()
"""


@pytest.mark.slow
def test_the_api_works_inside_a_users_hydra_app_and_ray_driver(folder):
    Path("own_app.py").write_text(OWN_APP)
    done = subprocess.run([sys.executable, "own_app.py"], capture_output=True, text=True)
    assert "all well" in done.stdout, done.stderr


def test_an_unreachable_cluster_gets_one_line(folder):
    driver = Driver("ray.address=127.0.0.1:1")
    assert driver.finish() == 1
    assert driver.stderr.startswith("error: cannot join Ray at 127.0.0.1:1")
    assert len(driver.stderr.splitlines()) == 1


def test_a_row_from_before_a_correction_runs_again_and_says_why(folder):
    def sweep():
        results = orchestrator.sweep(["capture=eager,graph", "output=runs/a", *QUICK], quiet=True)
        return {trial.capture_used: trial for trial in results}

    old = sweep()
    for trial in old.values():
        del trial.environment["corrections"]
    helpers.stored(Path("runs/a"), old.values())
    new = sweep()
    assert not any("run again" in note for note in new["eager"].notes)
    assert any("checkpointed dropout" in note for note in new["graph"].notes)
    assert new["graph"].losses == old["graph"].losses
    assert "corrections" not in new["eager"].environment


WITH_LIBRARIES = """
import counted
import knows_its_rank
import os
from known import linear


def build():
    assert knows_its_rank.RANK == os.environ["RANK"]
    assert counted.calls == []
    counted.calls.append(1)
    return linear()
"""


def test_a_models_libraries_load_once_unless_they_ask_for_the_rank(folder, tmp_path_factory):
    installed = tmp_path_factory.mktemp("env") / "site-packages"
    installed.mkdir()
    log = installed / "imports.txt"
    (installed / "knows_its_rank.py").write_text("import os\nRANK = os.environ.get('RANK')")
    (installed / "counted.py").write_text(
        f"calls = []\nwith open({str(log)!r}, 'a') as log:\n    log.write('.')"
    )
    Path("mine.py").write_text(WITH_LIBRARIES)
    path = os.pathsep.join(filter(None, [str(installed), os.environ.get("PYTHONPATH")]))
    overrides = ["seed=0,1,2", "world_size=2", "ray.num_cpus=2", "device=cpu", "verify=false"]
    driver = Driver(*custom("mine.build"), *overrides, *QUICK, env={"PYTHONPATH": path})
    assert driver.finish() == 0, driver.stderr
    # In place of once for each of six ranks: in the server that gave up, and in the next.
    assert log.read_text() == ".."
