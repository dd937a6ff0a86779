"""Ray's own autoscaler, in both its versions, with nodes that it starts on this machine."""

import psutil
import pytest
from helpers import custom

import orchestrator
from benchmarks.harness.processes import QUICK, Driver, wait_for
from benchmarks.harness.ray_nodes import Autoscaling

pytestmark = pytest.mark.slow
SPREAD = [*custom("spread.build"), "verify=false", "output=out", *QUICK]
SMALL = {"resources": {"CPU": 1}, "max_workers": 2}


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def version(request, folder):
    return request.param


def joined(nodes, *arguments):
    return Driver(f"ray.address={nodes.address}", *SPREAD, *arguments, env=nodes.env)


def ranks_in(signals):
    return [int(path.name.split("-")[-1]) for path in signals.glob("started-*")]


def test_it_grows_from_zero_for_two_nodes_loses_one_and_finishes(version, tmp_path_factory):
    signals = tmp_path_factory.mktemp("signals")
    (signals / "hold-3").touch()
    with Autoscaling({"small": SMALL | {"max_workers": 3}}, version=version) as nodes:
        assert nodes.workers() == []
        gang = ["device=cpu", "world_size=2", "nodes=2", "+workload.n=3"]
        driver = joined(nodes, *gang, f"+workload.signals=at:{signals}")
        wait_for(lambda: len(ranks_in(signals)) == 2 or driver.process.poll() is not None)
        assert driver.process.poll() is None, (driver.finish(), driver.stderr)
        (lost,) = set(nodes.workers()) & set(psutil.Process(ranks_in(signals)[0]).parents())
        for process in [lost, *lost.children(recursive=True)]:
            process.kill()
        (signals / "hold-3").unlink()
        assert driver.finish() == 0, driver.stderr
        assert nodes.live_groups() == []
    (trial,) = orchestrator.load("out")
    assert trial.losses[0] == 3 + 3
    assert [machine["ranks"] for machine in trial.environment["machines"]] == [[0], [1]]
    assert len(ranks_in(signals)) == 4
    assert any("retried 1x" in note for note in trial.notes)
    assert "waiting for the autoscaler" in driver.stderr


def test_several_trials_get_nodes_at_once_and_one_that_none_could_hold_is_refused(
    version, tmp_path_factory
):
    signals = tmp_path_factory.mktemp("signals")
    holds = [signals / f"hold-{n}" for n in (1, 2, 3)]
    for hold in holds:
        hold.touch()
    kinds = {"small": SMALL | {"max_workers": 3}}
    with Autoscaling(kinds, version=version, idle_seconds=15) as nodes:
        driver = joined(nodes, "+workload.n=1,2,3", f"+workload.signals=at:{signals}")
        wait_for(lambda: len(ranks_in(signals)) == 3)
        for hold in holds:
            hold.unlink()
        assert driver.finish() == 0, driver.stderr
        assert "device=auto means cpu" in driver.stderr
        assert joined(nodes, "device=cpu", "cpus_per_rank=2", "output=large").finish() == 1
        wait_for(lambda: not nodes.workers())
    (large,) = orchestrator.load("large")
    assert large.status == "unschedulable"
    assert "no autoscaler offers more" in large.error


def test_auto_waits_for_a_gpu_node_and_does_not_time_the_heads_cpu(version):
    kinds = {"gpu": {"resources": {"CPU": 2, "GPU": 1}, "max_workers": 1}}
    with Autoscaling(kinds, "--num-cpus=1", version=version) as nodes:
        hasty = joined(nodes, "ray.patience=0.01")
        assert hasty.finish() == 1
        assert "device=auto asked for a GPU node, and gave up after ray.patience" in hasty.stderr
        joined(nodes).finish()
    # The node only claims a GPU, so the trial itself may fail.
    (trial,) = orchestrator.load("out")
    assert (trial.config["device"], trial.config["cpus_per_rank"]) == ("cuda", 2)
    assert trial.environment["machines"][0]["gpu_ids"] == ["0"]
