"""Two hosts in network namespaces of their own, joined by one link and with no route out."""

import contextlib
import subprocess
from datetime import datetime
from pathlib import Path

import pytest
from helpers import custom

import orchestrator
from benchmarks.harness.processes import QUICK, Driver, wait_for
from benchmarks.harness.ray_nodes import Nodes, kill_tree

# From the range that is set aside for benchmarks.
FIRST, SECOND = "198.18.0.1", "198.18.0.2"


@contextlib.contextmanager
def host():
    """Yields its process id, and the prefix that runs a command on it."""
    holder = subprocess.Popen(["unshare", "--net", "--mount", "sleep", "600"])
    try:
        wait_for(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        yield holder.pid, ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--wd=."]
    finally:
        kill_tree(holder)


def run(prefix, *command):
    subprocess.run([*prefix, *map(str, command)], check=True, cwd="/")


@pytest.mark.slow
def test_a_trial_crosses_hosts_and_a_cut_link_does_not_stop_the_sweep(folder, tmp_path_factory):
    if subprocess.run("unshare --net --mount ip link add type veth", shell=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    signals = tmp_path_factory.mktemp("signals")
    (signals / "hold-2").touch()
    with host() as (_, first), host() as (second_pid, second):
        run(
            first,
            "ip",
            "link",
            "add",
            "wire0",
            "type",
            "veth",
            "peer",
            "wire1",
            "netns",
            second_pid,
        )
        for prefix, link, address in ((first, "wire0", FIRST), (second, "wire1", SECOND)):
            run(prefix, "ip", "address", "add", f"{address}/30", "dev", link)
            run(prefix, "ip", "link", "set", link, "up")
            run(prefix, "ip", "link", "set", "lo", "up")
        run(second, "mount", "-t", "tmpfs", "none", folder)
        with Nodes("--num-cpus=1", host=FIRST, prefix=first) as nodes:
            nodes.add("--num-cpus=1", host=SECOND, prefix=second)
            arguments = [*custom("spread.build"), f"+workload.signals=at:{signals}", *QUICK]
            arguments += ["+workload.n=1,2,3", "nodes=2,2,1", "world_size=2,2,1"]
            arguments += ["zip=[workload.n,nodes,world_size]", "device=cpu", "verify=false"]
            arguments += [f"ray.address={nodes.address}", "timeout=10", "output=out"]
            driver = Driver(*arguments, env=nodes.env, prefix=first)
            wait_for(lambda: len(list(signals.glob("started-2-*"))) == 2)
            run(first, "ip", "link", "set", "wire0", "down")
            (signals / "hold-2").unlink()
            assert driver.finish() == 1, driver.stderr
    across, cut, after = sorted(orchestrator.load("out"), key=lambda t: t.config["workload"]["n"])
    assert (across.status, cut.status, after.status) == ("ok", "lost", "ok"), driver.stderr
    assert [machine["address"] for machine in across.environment["machines"]] in (
        [FIRST, SECOND],
        [SECOND, FIRST],
    )
    logs = "".join(path.read_text() for path in Path("out/logs").glob(f"{across.id}-*"))
    assert f"over wire0 in {folder}" in logs
    assert "over wire1 in" in logs
    assert f"over wire1 in {folder}" not in logs
    waited = datetime.fromisoformat(cut.finished_at) - datetime.fromisoformat(across.finished_at)
    assert waited.total_seconds() < 10 + 30
