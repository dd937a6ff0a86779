"""Walking autograd's graph."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge


def nodes_behind(results: Iterable[Tensor]) -> list[Any]:
    edges = (get_gradient_edge(result) for result in results if result.requires_grad)
    nodes = list(dict.fromkeys(edge.node for edge in edges))
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def leaves_in(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if node.name().endswith("AccumulateGrad")]
