"""What Ray's autoscaler is doing.

It tells nobody which nodes it could add. All that can be known is how it answers a placement
group that is pending: it starts nodes, fails to, or declines.
"""

import json
import re
import time
from dataclasses import dataclass
from typing import Any

from orchestrator.cluster.ray import ray_private
from orchestrator.core.units import several

WAITING = "waiting for the autoscaler"
_MADE_UP = re.compile(r"node_[0-9a-f]{56}")
# It reports every five seconds.
_FIRST_REPORT_SECONDS = 12.0


@dataclass(frozen=True)
class Report:
    # Differs from one report to the next.
    stamp: float
    starting: int
    # Why the provider gave no node, such as a quota. The autoscaler tries again.
    trouble: str | None
    declined: bool

    def __str__(self) -> str:
        if self.starting:
            return f"{WAITING}, which is starting {several(self.starting, 'node')}"
        return (
            f"{WAITING}, which could not start a node: {self.trouble}" if self.trouble else WAITING
        )


def is_there() -> bool:
    """Also true for a fixed KubeRay cluster, whose monitor then declines every request."""
    if ray_private.was_started_here():
        return False
    deadline = time.monotonic() + _FIRST_REPORT_SECONDS
    while not (status := _first_version()):
        state = ray_private.cluster_status()
        if any(node.instance_id for node in state.cluster_resource_state.node_states):
            return True
        if state.HasField("autoscaling_state") or time.monotonic() > deadline:
            return False
        time.sleep(0.2)  # the head has only just started
    # On a cluster that was started by hand, the monitor makes up a type for each node.
    return not all(_MADE_UP.fullmatch(name) for name in status["active_nodes"])


def report_on(group_id: str) -> Report:
    if status := _first_version():
        starting = len(status["node_type_mapping"]) - sum(status["active_nodes"].values())
        starting += sum(status["pending_launches"].values())
        troubles = [
            record["unavailable_node_information"]["description"]
            for record in status["node_availability_summary"]["node_availabilities"].values()
            if not record["is_available"]
        ]
        # This version never says no. It only does nothing.
        stamp, said_no = status["time"], True
    else:
        state = ray_private.cluster_status().autoscaling_state
        starting = len(state.pending_instances)
        starting += sum(request.count for request in state.pending_instance_requests)
        troubles = [request.reason for request in state.failed_instance_requests]
        stamp = state.last_seen_cluster_resource_state_version
        said_no = any(group_id in gang.details for gang in state.infeasible_gang_resource_requests)
    trouble = " ".join(troubles[-1].split()) if troubles else None
    return Report(stamp, starting, trouble, said_no and not starting and not troubles)


def _first_version() -> dict[str, Any] | None:
    status = json.loads(ray_private.autoscaler_v1_status() or "{}")
    report = status.get("autoscaler_report")
    return report and report | {"time": status["time"]}
