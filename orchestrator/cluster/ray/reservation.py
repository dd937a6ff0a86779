"""A gang's placement group: asking for it, waiting for it, and giving it back."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

import ray
from ray.util.placement_group import PlacementGroup

from orchestrator.cluster.ray import autoscaler, placement
from orchestrator.cluster.ray.fleet import Fleet
from orchestrator.cluster.ray.placement import Bundle, DoesNotFit, Node
from orchestrator.core.spec import Spec

_POLL_SECONDS = 2
_GROWTH_SECONDS = 0.5
# One report may have been made while a node was coming or going.
_REFUSALS = 3


class OutOfPatience(DoesNotFit):
    pass


class Reservation:
    def __init__(
        self, spec: Spec, fleet: Fleet, patience: float, cancelled: threading.Event
    ) -> None:
        self._spec, self._fleet, self._patience, self._cancelled = spec, fleet, patience, cancelled
        self.group: PlacementGroup | None = None
        self._asked: tuple[list[Bundle], bool] | None = None
        self._refusals: set[float] = set()
        self._deadline, self._announced = math.inf, ""

    def acquire(self, announce: Callable[[str], None]) -> dict[str, Bundle] | None:
        """Each node's bundle; None if the sweep was stopped first. It announces why it waits."""
        bundles, nodes = self._choose()
        if nodes:
            # An autoscaler sees only what Ray has been asked for.
            most = _POLL_SECONDS if self._fleet.grows else math.inf
            self._fleet.ledger.wait_for_room(self._spec, bundles, nodes, self._cancelled, most)
        self._renew_patience()
        while not self._cancelled.is_set():
            group = self._ask_for(bundles, nodes)
            if not nodes:
                self._cancelled.wait(_GROWTH_SECONDS)
            elif group.wait(_POLL_SECONDS) and self._still_suits(bundles):
                by_bundle = ray.util.placement_group_table(group)["bundles_to_node_id"]
                return {by_bundle[index]: bundle for index, bundle in enumerate(bundles)}
            self._explain(self._reason(group, bundles, nodes), announce)
            bundles, nodes = self._choose()  # nodes come and go
        return None

    def wait_for_nodes(self, announce: Callable[[str], None]) -> None:
        """Until the cluster has nodes that could hold the gang, be they busy or not."""
        self._renew_patience()
        bundles, nodes = self._choose()
        while not (nodes or self._cancelled.is_set()):
            group = self._ask_for(bundles, nodes)
            self._explain(self._reason(group, bundles, nodes), announce)
            self._cancelled.wait(_GROWTH_SECONDS)
            bundles, nodes = self._choose()

    def release(self) -> None:
        group, self.group = self.group, None
        if group is not None:
            ray.util.remove_placement_group(group)

    def _choose(self) -> tuple[list[Bundle], list[Node]]:
        """The bundles and the nodes that they were cut for. With no nodes, they ask for some."""
        spec, (everyone, preferred, usable) = self._spec, self._fleet.candidates()
        others = everyone if self._fleet.grows else None
        with contextlib.suppress(DoesNotFit):
            return placement.bundles(spec, preferred, others), preferred
        try:
            return placement.bundles(spec, usable, others), usable
        except DoesNotFit as shortfall:
            if not self._fleet.grows:
                raise
            if len(self._refusals) >= _REFUSALS:
                raise DoesNotFit(f"{shortfall}, and no autoscaler offers more") from None
        return placement.demand(spec, [node for node in everyone if node not in usable]), []

    def _ask_for(self, bundles: list[Bundle], nodes: list[Node]) -> PlacementGroup:
        spread = bool(nodes or self._spec.nodes)
        if self.group is None or (bundles, spread) != self._asked:
            self.release()
            self._asked = bundles, spread
            self.group = ray.util.placement_group(
                [bundle.resources for bundle in bundles],
                "STRICT_SPREAD" if spread else "PACK",
                bundle_label_selector=[bundle.selector for bundle in bundles],
            )
        return self.group

    def _still_suits(self, bundles: list[Bundle]) -> bool:
        """A node that came meanwhile may be larger than what was to be held whole."""
        is_at_risk = self._spec.placement.exclusive and self._fleet.grows
        return not is_at_risk or self._choose()[0] == bundles

    def _renew_patience(self) -> None:
        self._deadline = time.monotonic() + self._patience

    def _explain(self, reason: str, announce: Callable[[str], None]) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfPatience(f"gave up after ray.patience={self._patience:g} s of {reason}")
        if reason != self._announced:
            self._announced = reason
            announce(reason)

    def _reason(self, group: PlacementGroup, bundles: list[Bundle], nodes: list[Node]) -> str:
        fits, in_the_way = bool(nodes), "waiting for other jobs to end"
        if fits and not self._fleet.ledger.has_room(self._spec, bundles, nodes):
            in_the_way = "waiting for other trials to end"
            self._renew_patience()  # they have timeouts of their own
        if not self._fleet.grows:
            return in_the_way
        report = autoscaler.report_on(group.id.hex())
        # It also declines while the nodes that it may have are busy, or one is dying.
        if report.declined and not fits and self._fleet.is_at_rest(self._spec):
            self._refusals.add(report.stamp)
        else:
            self._refusals.clear()
        return in_the_way if fits and not (report.starting or report.trouble) else str(report)
