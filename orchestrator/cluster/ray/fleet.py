"""The cluster's nodes, and the agent on each."""

import contextlib
import os
import threading
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.node.workspace import Workspace
from orchestrator.cluster.ray.agent import Agent
from orchestrator.cluster.ray.ledger import Ledger
from orchestrator.cluster.ray.placement import Node
from orchestrator.core.errors import ClusterError
from orchestrator.core.spec import Spec
from orchestrator.host import shipping

_START_SECONDS = 120.0
ANSWER_SECONDS = 10.0
# After this long unused an agent is ended, so that an autoscaler can take its node away.
IDLE_SECONDS = 60.0
_SUSPECT_SECONDS = 120.0
_RemoteAgent: Any = ray.remote(Agent)


class Fleet:
    def __init__(self, workspace: Workspace, spare_at: str | None, *, grows: bool) -> None:
        # Whether an autoscaler may add nodes.
        self.grows = grows
        self.ledger = Ledger()
        self._workspace, self._spare_at = workspace, spare_at
        self._agents: dict[str, Any] = {}
        self._machines: dict[str, dict[str, Any]] = {}
        self._last_used: dict[str, float] = {}
        # Nodes that lost a run: when, and whether they had gone silent.
        self._suspects: dict[str, tuple[float, bool]] = {}
        self._lock = threading.RLock()

    def nodes(self) -> list[Node]:
        """Living nodes that can run a rank. By id: several may share one address."""
        return [
            Node(
                node["NodeID"],
                node["NodeManagerAddress"],
                has["CPU"],
                has.get("GPU", 0.0),
                node["Labels"],
            )
            for node in ray.nodes()
            if node["Alive"] and (has := node["Resources"]).get("CPU")
        ]

    def candidates(self) -> tuple[list[Node], list[Node], list[Node]]:
        """All nodes; those that have lost no run lately; and those that still answer."""
        nodes, silent = self.nodes(), self._recent_suspects()
        answering = [node for node in nodes if not silent.get(node.id)]
        return nodes, [node for node in nodes if node.id not in silent], answering

    def is_at_rest(self, spec: Spec) -> bool:
        """Whether nobody uses what this trial needs, and no node was lost lately."""
        kind = "GPU" if spec.on_gpus else "CPU"
        used = ray.cluster_resources().get(kind, 0) - ray.available_resources().get(kind, 0)
        return not (used > 0 or self.ledger.busy_nodes() or self._recent_suspects())

    def suspect(self, node_id: str, *, silent: bool) -> None:
        self._suspects[node_id] = time.monotonic(), silent

    def _recent_suspects(self) -> dict[str, bool]:
        since = time.monotonic() - _SUSPECT_SECONDS
        return {id_: silent for id_, (at, silent) in dict(self._suspects).items() if at > since}

    def machines(self) -> list[dict[str, Any]]:
        """Describes every node that it has ever found, and starts the agents of the new ones."""
        with self._lock:
            new = [node for node in self.nodes() if node.id not in self._machines]
            for node, agent in [(node, self._create(node)) for node in new]:
                try:
                    machine = self._send_folder(agent)
                    self._machines[node.id] = machine | {"cpus": node.cpus, "gpus": node.gpus}
                except RayError as error:
                    # Ray lists a node that has died until it has missed some heartbeats.
                    if any(living.id == node.id for living in self.nodes()):
                        raise ClusterError(
                            f"the node at {node.address} cannot run orchestrator: {_cause(error)}"
                        ) from error
            return list(self._machines.values())

    def agent(self, node_id: str) -> Any:
        """That node's agent; a new one if it has none or its last one died."""
        with self._lock:
            self._last_used[node_id] = time.monotonic()
            agent = self._agents.get(node_id)
        try:
            with contextlib.suppress(RayActorError, OutOfMemoryError):
                if agent is not None:
                    self._send_folder(agent, ANSWER_SECONDS)
                    return agent
            with self._lock:
                if self._agents.get(node_id) is agent:  # no other gang has replaced it
                    self._create(self._living(node_id))
                agent = self._agents[node_id]
                self._send_folder(agent)
            return agent
        except RayError as error:
            self.suspect(node_id, silent=isinstance(error, GetTimeoutError))
            raise

    def retire_idle(self) -> None:
        if not self.grows or not self._lock.acquire(blocking=False):
            return
        try:
            now = time.monotonic()
            self._last_used |= dict.fromkeys(self.ledger.busy_nodes(), now)
            self._end([id_ for id_ in self._agents if now > self._last_used[id_] + IDLE_SECONDS])
        finally:
            self._lock.release()

    def close(self) -> None:
        self._end(list(self._agents))

    def _end(self, node_ids: list[str]) -> None:
        if agents := [self._agents.pop(node_id) for node_id in node_ids]:
            ray.wait([agent.close.remote() for agent in agents], num_returns=len(agents), timeout=5)
        for agent in agents:
            ray.kill(agent)

    def _living(self, node_id: str) -> Node:
        for node in self.nodes():
            if node.id == node_id:
                return node
        raise RayError(f"node {node_id[:8]} has left the cluster")

    def _create(self, node: Node) -> Any:
        self._last_used[node.id] = time.monotonic()
        self._agents[node.id] = _RemoteAgent.options(
            num_cpus=0,
            # A thread for each run that fits, and as many again to abort them.
            max_concurrency=2 * int(node.cpus) + 4,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        ).remote(self._workspace, node, self._spare_at)
        return self._agents[node.id]

    def _send_folder(self, agent: Any, seconds: float = _START_SECONDS) -> dict[str, Any]:
        """Sends the working folder if the node does not see the driver's."""
        machine, has_folder = ray.get(agent.describe.remote(), timeout=seconds)
        if not has_folder:
            # A file that appears between the two looks makes the same folder seem another.
            marks = (shipping.identity(Path(self._workspace.folder)) for _ in range(5))
            if not any(ray.get(agent.use_folder_if_same.remote(m), timeout=seconds) for m in marks):
                ray.get(agent.unpack_folder.remote(self._archive), timeout=_START_SECONDS)
        return machine

    @cached_property
    def _archive(self) -> Any:
        return ray.put(shipping.pack(Path(self._workspace.folder)))


def _cause(error: RayError) -> str:
    cause = str(error).strip().splitlines()[-1]
    # Ray 2.55 lets a driver with a needless token join, and then its workers cannot call it.
    if "never ran" in cause and os.environ.get("RAY_AUTH_MODE") == "token":
        return f"{cause} If the cluster has no token, set RAY_AUTH_MODE=disabled"
    return cause
