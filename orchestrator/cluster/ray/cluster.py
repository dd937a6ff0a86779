"""Opens the cluster that a sweep runs on."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from orchestrator.cluster.node import spare
from orchestrator.cluster.node.workspace import Workspace
from orchestrator.cluster.ray import autoscaler
from orchestrator.cluster.ray.connection import connected
from orchestrator.cluster.ray.dispatcher import RayCluster
from orchestrator.cluster.ray.fleet import Fleet
from orchestrator.cluster.ray.scouting import scout
from orchestrator.core.spec import Spec
from orchestrator.core.task import Cluster


def _on_standard_error(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def open_cluster(
    address: str | None,
    num_cpus: int | None,
    patience: float,
    specs: Sequence[Spec],
    log: Path,
    say: Callable[[str], None] = _on_standard_error,
) -> Iterator[Cluster]:
    for_jobs = os.environ.get("RAY_ADDRESS", "")
    if for_jobs.startswith(("http://", "https://")) and address in (None, for_jobs):
        say("RAY_ADDRESS is a URL, which is for `orchestrator submit`. This runs on this machine.")
        address = None
    with connected(address, num_cpus, log, say) as private, spare.offered(private) as spare_at:
        workspace = Workspace.here(specs, {"NCCL_SOCKET_IFNAME": "lo"} if private else {})
        fleet = Fleet(workspace, spare_at, grows=autoscaler.is_there())
        try:
            if not private:
                scout(specs, fleet, patience, say)
            cluster = RayCluster(fleet, patience)
        except BaseException:
            fleet.close()
            raise
        try:
            yield cluster
        finally:
            cluster.stop()
