"""The warm actor on each node. It holds no resources; a run's placement group does."""

import os
import socket
import tempfile
import threading
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray

from orchestrator.cluster.node import spare
from orchestrator.cluster.node.cores import CoreClaim
from orchestrator.cluster.node.processes import ForkServer, RankProcess, memory_file
from orchestrator.cluster.node.supervise import supervise
from orchestrator.cluster.node.workspace import Share, Workspace
from orchestrator.cluster.ray.placement import Node
from orchestrator.core.settings import digest
from orchestrator.core.spec import Spec
from orchestrator.core.task import Launch, Outcome
from orchestrator.host import machine, shipping

# As many as there are trials that take turns, each of which may have its own `env`.
_MOST_SERVERS = 8


class Agent:
    def __init__(self, workspace: Workspace, node: Node, spare_at: str | None) -> None:
        self._workspace = workspace
        self._has_folder = False
        self._unpacked: tempfile.TemporaryDirectory[str] | None = None
        self._address = node.address
        self._pin = node.cpus >= len(os.sched_getaffinity(0))
        self._lock = threading.Lock()
        self._servers: dict[str, ForkServer] = {}
        self._stores: dict[str, socket.socket] = {}
        self._aborted: dict[str, threading.Event] = {}
        # It imports torch while the driver prepares.
        self._spare: ForkServer | None = spare.take(spare_at)
        self._machine = machine.describe() | {"node": node.id[:8], "address": node.address}

    def describe(self) -> tuple[dict[str, Any], bool]:
        """The machine, and whether it has the working folder yet."""
        return self._machine | {"allowed_cores": sorted(os.sched_getaffinity(0))}, self._has_folder

    def use_folder_if_same(self, identity: Any) -> bool:
        is_same = shipping.identity(Path(self._workspace.folder)) == identity
        with self._lock:
            if is_same and not self._has_folder:
                self._settle_in()
        return self._has_folder

    def unpack_folder(self, archive: bytes) -> None:
        with self._lock:
            if not self._has_folder:
                self._unpacked = tempfile.TemporaryDirectory(prefix="orchestrator-")
                shipping.unpack(archive, self._unpacked.name)
                self._workspace = self._workspace.moved_to(self._unpacked.name)
                self._settle_in()

    def _settle_in(self) -> None:
        self._has_folder = True
        if self._workspace.first:
            self._server(self._workspace.first)

    def listen(self, run: str) -> tuple[str, int]:
        """Opens the rendezvous socket now, so that nothing takes its port before rank 0 runs."""
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        store = socket.create_server((self._address, 0), family=family, backlog=1024)
        self._stores[run] = store
        return self._address, store.getsockname()[1]

    def run(self, run: str, share: Share) -> Outcome:
        if share.task.spec.kind != "script":
            return self._run(run, share, None)
        with tempfile.TemporaryDirectory(prefix="trial-", ignore_cleanup_errors=True) as scratch:
            return self._run(run, share, scratch)

    def _run(self, run: str, share: Share, scratch: str | None) -> Outcome:
        spec = share.task.spec
        aborted = self._aborted.setdefault(run, threading.Event())
        listening = self._stores.pop(run, None)
        # On one node ranks meet in a file: torch's TCP store asks DNS for each client's name.
        one_node = len(share.ranks) == spec.world_size
        with self._lock, listening or nullcontext(), memory_file() as file:
            server = self._server(spec)
            server.wait_until_ready()
            near = [machine.cores_near(gpu) for gpu in share.gpus]
            count = len(share.ranks) * (spec.cpus_per_rank or 1)
            claim = CoreClaim(count, pin=self._pin, near=near)
            processes = [
                RankProcess(
                    server,
                    replace(self._launch(share, rank, claim), scratch=scratch),
                    file if one_node else None if rank else listening,
                )
                for rank in share.ranks
            ]
        try:
            outcome = supervise(processes, spec.timeout, aborted)
        finally:
            shared = claim.release()
            del self._aborted[run]
        outcome.shared_cores = shared
        outcome.machines = [self._machine | {"ranks": list(share.ranks), "gpu_ids": share.gpus}]
        return outcome

    def abort(self, run: str) -> None:
        self._aborted.setdefault(run, threading.Event()).set()

    def close(self) -> None:
        for server in filter(None, [self._spare, *self._servers.values()]):
            server.close()
        if self._unpacked:
            self._unpacked.cleanup()

    def _server(self, spec: Spec) -> ForkServer:
        """One for each set of libraries and of variables, many of which they read as they load."""
        preload = self._workspace.preload_for(spec)
        server = self._servers.pop(key := digest([spec.env, vars(preload)]), None)
        if server is None or not server.alive:
            if self._spare and self._spare.alive and not spec.env:
                server, self._spare = self._spare, None
            else:
                server = ForkServer.start(spec.env)
            server.load(preload)
        self._servers[key] = server
        if len(self._servers) > _MOST_SERVERS:
            self._servers.pop(next(iter(self._servers))).close()
        return server

    def _launch(self, share: Share, rank: int, claim: CoreClaim) -> Launch:
        defaults = self._workspace.env | {"GLOO_SOCKET_IFNAME": _interface_of(self._address)}
        env = {name: value for name, value in defaults.items() if value and name not in os.environ}
        # A server that the driver started knows nothing of this Ray.
        env |= {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        return self._workspace.launch(share, rank, claim.of_rank(rank - share.ranks.start), env)


def _interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return ""


def gpus_of_this_bundle() -> list[str]:
    """In device order, so that local rank i is the i-th of them on every run."""
    return sorted(map(str, ray.get_gpu_ids()), key=lambda name: (len(name), name))
