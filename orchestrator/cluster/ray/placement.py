"""How a gang is cut into per-node bundles, and whether the cluster can ever hold it."""

from dataclasses import dataclass, field

from orchestrator.core.spec import Spec
from orchestrator.core.units import several

_ACCELERATOR, _NODE_ID = "ray.io/accelerator-type", "ray.io/node-id"


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: float
    gpus: float
    # None for a node that an autoscaler could add, whose labels are not known yet.
    labels: dict[str, str] | None = field(default_factory=dict)


@dataclass(frozen=True)
class Bundle:
    """One node's part of a gang."""

    ranks: int
    resources: dict[str, float]
    selector: dict[str, str]


class DoesNotFit(Exception):
    pass


def bundles(spec: Spec, nodes: list[Node]) -> list[Bundle]:
    """Over exactly `spec.nodes` nodes, or else over as few as can hold the gang."""
    eligible = sorted(_eligible(spec, nodes), key=lambda node: -_capacity(spec, node))
    if spec.nodes:
        split = [spec.world_size // spec.nodes] * spec.nodes
    else:
        split = []
        for capacity in filter(None, (_capacity(spec, node) for node in eligible)):
            if left := spec.world_size - sum(split):
                split.append(min(capacity, left))
    pairs = list(zip(split, eligible, strict=False))
    if sum(ranks for ranks, node in pairs if ranks <= _capacity(spec, node)) < spec.world_size:
        raise DoesNotFit(_shortfall(spec, eligible))
    return [_bundle(spec, ranks, node, eligible) for ranks, node in pairs]


def fit(wanted: list[Bundle], spec: Spec, nodes: list[Node]) -> bool:
    """Whether each bundle finds a node of its own among these."""
    free = sorted(_eligible(spec, nodes), key=lambda node: node.cpus)
    for bundle in wanted:
        cpus, gpus = bundle.resources["CPU"], bundle.resources.get("GPU", 0)
        node = next((node for node in free if node.cpus >= cpus and node.gpus >= gpus), None)
        if node is None:
            return False
        free.remove(node)
    return True


def _bundle(spec: Spec, ranks: int, node: Node, eligible: list[Node]) -> Bundle:
    resources, among = _needs(spec, ranks), eligible
    if spec.placement.exclusive:  # all of a node of this size, and of no larger one
        resources = {kind: n for kind, n in (("CPU", node.cpus), ("GPU", node.gpus)) if n}
        among = [other for other in eligible if (other.cpus, other.gpus) == (node.cpus, node.gpus)]
    if any(other.labels is None for other in among):
        return Bundle(ranks, resources, _labels(spec))
    return Bundle(ranks, resources, {_NODE_ID: f"in({','.join(other.id for other in among)})"})


def _labels(spec: Spec) -> dict[str, str]:
    accelerator = spec.placement.accelerator
    return spec.placement.labels | ({_ACCELERATOR: accelerator} if accelerator else {})


def _eligible(spec: Spec, nodes: list[Node]) -> list[Node]:
    wanted = _labels(spec).items()
    return [node for node in nodes if node.labels is None or wanted <= node.labels.items()]


def _needs(spec: Spec, ranks: int) -> dict[str, float]:
    gpus = {"GPU": float(ranks)} if spec.on_gpus else {}
    return {"CPU": float(ranks * (spec.cpus_per_rank or 1)), **gpus}


def _capacity(spec: Spec, node: Node) -> int:
    by_cpus = int(node.cpus // (spec.cpus_per_rank or 1))
    ranks = min(by_cpus, int(node.gpus)) if spec.on_gpus else by_cpus
    return ranks - ranks % spec.degree("tensor")  # a tensor-parallel group stays on one node


def _shortfall(spec: Spec, nodes: list[Node]) -> str:
    needs = _needs(spec, spec.world_size)
    has = {"CPU": sum(node.cpus for node in nodes), "GPU": sum(node.gpus for node in nodes)}
    spread = f" on nodes={spec.nodes}" if spec.nodes else ""
    if spec.degree("tensor") > 1:
        spread += f" with each {spec.degree('tensor')} tensor-parallel ranks on one node"
    labelled = "".join(f" with {key}={value}" for key, value in _labels(spec).items())
    return (
        f"needs {' and '.join(f'{count:g} {kind}s' for kind, count in needs.items())}{spread} "
        f"(world_size={spec.world_size}, cpus_per_rank={spec.cpus_per_rank}), but the cluster has "
        f"{' and '.join(f'{has[kind]:g} {kind}s' for kind in needs)} on "
        f"{several(len(nodes), 'node')}{labelled}"
    )
