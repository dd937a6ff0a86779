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
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Bundle:
    """One node's part of a gang."""

    ranks: int
    resources: dict[str, float]
    selector: dict[str, str]


class DoesNotFit(Exception):
    pass


def bundles(spec: Spec, nodes: list[Node], everyone: list[Node] | None = None) -> list[Bundle]:
    """Over exactly `spec.nodes` of these nodes, or else over as few as can hold the gang.

    Given `everyone` in the cluster, the bundles are also open to nodes that are yet to come.
    """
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
    return [_bundle(spec, ranks, node, eligible, everyone) for ranks, node in pairs]


def demand(spec: Spec, avoid: list[Node]) -> list[Bundle]:
    """What to ask an autoscaler for, whose nodes' sizes are unknown: the smallest parts."""
    ranks = spec.world_size // spec.nodes if spec.nodes else spec.degree("tensor")
    part = Bundle(ranks, _needs(spec, ranks), _labels(spec) | _none_of(avoid))
    return [part] * (spec.world_size // ranks)


def name_of_node(spec: Spec) -> str:
    return f"{'GPU' if spec.on_gpus else 'CPU'} node{_labelled(spec)}"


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


def _bundle(
    spec: Spec, ranks: int, node: Node, eligible: list[Node], everyone: list[Node] | None
) -> Bundle:
    resources, among = _needs(spec, ranks), eligible
    if spec.placement.exclusive:  # all of a node of this size, and of no larger one
        resources = {kind: n for kind, n in (("CPU", node.cpus), ("GPU", node.gpus)) if n}
        among = [other for other in eligible if (other.cpus, other.gpus) == (node.cpus, node.gpus)]
    if everyone is not None:
        avoid = [other for other in _eligible(spec, everyone) if other not in among]
        return Bundle(ranks, resources, _labels(spec) | _none_of(avoid))
    return Bundle(ranks, resources, {_NODE_ID: f"in({','.join(other.id for other in among)})"})


def _none_of(nodes: list[Node]) -> dict[str, str]:
    return {_NODE_ID: f"!in({','.join(sorted(node.id for node in nodes))})"} if nodes else {}


def _labelled(spec: Spec) -> str:
    return "".join(f" with {key}={value}" for key, value in _labels(spec).items())


def _labels(spec: Spec) -> dict[str, str]:
    accelerator = spec.placement.accelerator
    return spec.placement.labels | ({_ACCELERATOR: accelerator} if accelerator else {})


def _eligible(spec: Spec, nodes: list[Node]) -> list[Node]:
    wanted = _labels(spec).items()
    return [node for node in nodes if wanted <= node.labels.items()]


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
    return (
        f"needs {' and '.join(f'{count:g} {kind}s' for kind, count in needs.items())}{spread} "
        f"(world_size={spec.world_size}, cpus_per_rank={spec.cpus_per_rank}), but the cluster has "
        f"{' and '.join(f'{has[kind]:g} {kind}s' for kind in needs)} on "
        f"{several(len(nodes), 'node')}{_labelled(spec)}"
    )
