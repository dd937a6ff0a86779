"""Brings up a first node of each kind that a sweep needs, before anything is decided.

`device=auto`, the CPUs of a rank and whether stored rows still hold all depend on the machines,
and an autoscaling cluster at rest has only its head.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from orchestrator.cluster.ray import placement
from orchestrator.cluster.ray.connection import THREADS
from orchestrator.cluster.ray.fleet import Fleet
from orchestrator.cluster.ray.placement import DoesNotFit
from orchestrator.cluster.ray.reservation import OutOfPatience, Reservation
from orchestrator.core.errors import ClusterError
from orchestrator.core.options import AUTO, settled_device
from orchestrator.core.spec import Spec


def scout(specs: Sequence[Spec], fleet: Fleet, patience: float, say: Callable[[str], None]) -> None:
    failures = _bring_up(_kinds(specs, has_gpus=True), fleet, patience, say)
    undecided = [spec for spec in specs if spec.device == AUTO]
    if not undecided or any(machine["gpus"] for machine in fleet.machines()):
        return
    for kind, failure in failures:
        if kind.on_gpus and isinstance(failure, OutOfPatience):
            raise ClusterError(
                f"device=auto asked for a GPU node, and {failure}. To run on CPUs, set device=cpu"
            )
    say("The cluster has no GPU node and no autoscaler offers one, so device=auto means cpu.")
    _bring_up(_kinds(undecided, has_gpus=False), fleet, patience, say)


def _kinds(specs: Iterable[Spec], *, has_gpus: bool) -> list[Spec]:
    """The smallest trial for each device and choice of nodes."""
    kinds = {(spec.device, repr(spec.placement)): spec for spec in specs}
    smallest = (
        Spec(
            device=settled_device(spec.device, has_gpus=has_gpus).name,
            cpus_per_rank=1,
            placement=replace(spec.placement, exclusive=False),
        )
        for spec in kinds.values()
    )
    return list({repr(spec): spec for spec in smallest}.values())


def _bring_up(
    kinds: list[Spec], fleet: Fleet, patience: float, say: Callable[[str], None]
) -> list[tuple[Spec, DoesNotFit]]:
    """Asks for all of them at once, and returns those that did not come."""
    cancelled, failures = threading.Event(), []

    def ask(kind: Spec) -> None:
        reservation = Reservation(kind, fleet, patience, cancelled)
        name = f"a first {placement.name_of_node(kind)}"
        try:
            reservation.wait_for_nodes(lambda reason: say(f"{name}: {reason}"))
            if not cancelled.is_set():
                fleet.machines()  # now: it may be gone again before the slowest has come
        except DoesNotFit as failure:
            failures.append((kind, failure))
        finally:
            reservation.release()

    with ThreadPoolExecutor(len(kinds) or 1, THREADS) as pool:
        try:
            list(pool.map(ask, kinds))
        finally:
            cancelled.set()
    return failures
