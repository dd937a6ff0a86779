"""What this sweep's own gangs hold.

Ray retries a pending placement group only once a second, which is longer than a short run. So a
gang waits here for the sweep's other gangs, and asks Ray only when it should fit.
"""

import threading
import time
from collections import Counter
from dataclasses import dataclass, field, replace

import ray

from orchestrator.cluster.ray import placement
from orchestrator.cluster.ray.placement import Bundle, Node
from orchestrator.core.spec import Spec

_REPORT_SECONDS = 0.5


@dataclass
class _Holding:
    trial: str
    by_node: dict[str, dict[str, float]]
    neighbours: set[str] = field(default_factory=set)


class Ledger:
    def __init__(self) -> None:
        self._held: dict[str, _Holding] = {}
        self._changed = threading.Condition()
        self._released_at = 0.0

    def has_room(self, spec: Spec, wanted: list[Bundle], nodes: list[Node]) -> bool:
        with self._changed:
            return not self._held or placement.fit(wanted, spec, [*map(self._left_of, nodes)])

    def wait_for_room(
        self,
        spec: Spec,
        wanted: list[Bundle],
        nodes: list[Node],
        cancelled: threading.Event,
        seconds: float,
    ) -> None:
        deadline = time.monotonic() + seconds
        with self._changed:
            while not self.has_room(spec, wanted, nodes):
                if cancelled.is_set() or time.monotonic() > deadline:
                    return
                self._changed.wait(0.5)
        # Ray's scheduler hears of a release only with the node's next report.
        needs = sum((Counter(bundle.resources) for bundle in wanted), Counter[str]())
        while time.monotonic() < self._released_at + _REPORT_SECONDS:
            if needs <= Counter(ray.available_resources()):
                break
            time.sleep(0.005)

    def hold(self, run: str, trial: str, by_node: dict[str, dict[str, float]]) -> None:
        with self._changed:
            holding = _Holding(trial, by_node)
            for other in self._held.values():
                if other.by_node.keys() & by_node.keys():
                    other.neighbours.add(trial)
                    holding.neighbours.add(other.trial)
            self._held[run] = holding

    def release(self, run: str) -> list[str]:
        """Returns the trials that shared a node with this run."""
        with self._changed:
            holding = self._held.pop(run, None)
            self._released_at = time.monotonic()
            self._changed.notify_all()
        return sorted(holding.neighbours) if holding else []

    def busy_nodes(self) -> set[str]:
        with self._changed:
            return {node for holding in self._held.values() for node in holding.by_node}

    def _left_of(self, node: Node) -> Node:
        here = [holding.by_node.get(node.id, {}) for holding in self._held.values()]
        return replace(
            node,
            cpus=node.cpus - sum(resources.get("CPU", 0) for resources in here),
            gpus=node.gpus - sum(resources.get("GPU", 0) for resources in here),
        )
