"""Cuts the trace of a forward and a backward pass into two graphs, so that other code can run
between them.

The trace returns its outputs, a tangent for each differentiable one, the gradients, and the guards'
operands. Backward begins at the first tangent.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from orchestrator.runtime.backend.torch_private import OpOverload, returns_an_alias, written_by
from orchestrator.runtime.capture.graphs.tracing import Traced

_ATEN = torch.ops.aten
# Copying so many elements takes about as long as handing a tensor to Python and back.
_MOST_STACKED = 2**13


class Halves:
    def __init__(
        self, traced: Traced, outputs: int, tangents: int, gradients: int, *, stacks: bool
    ) -> None:
        """With `stacks`, small saved tensors of one shape go from graph to graph as one."""
        *nodes, end = traced.graph.nodes
        results: Any = list(end.args[0])
        self._tangents = results[outputs:][:tangents]
        self._gradients = results[outputs + tangents :][:gradients]
        cut = nodes.index(self._tangents[0]) if tangents else len(nodes)
        self._later = nodes[cut:]
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self._fixed = dict(zip(placeholders, traced.inputs, strict=False))  # draws come after them
        # What backward reads of forward. A view is taken again, and its base is saved.
        self._views: set[fx.Node] = set()
        self._read: dict[fx.Node, None] = {}
        own = set(self._later)
        for node in [*(n for n in self._later if n not in self._tangents), None]:
            for used in self._gradients if node is None else node.all_input_nodes:
                if used not in own:
                    self._keep(used)
        self._earlier_views = [node for node in nodes[:cut] if node in self._views]
        saved = [node for node in self._read if node not in self._fixed]
        # Such a view would be taken from the start of the whole stack.
        stacks &= not any(map(_is_strided_view, nodes))
        self._saved = _alike(saved) if stacks else [[node] for node in saved]
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in nodes[:cut]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        operands = results[outputs + tangents + gradients :]
        groups = [[node] for node in results[:outputs]] + self._saved + [[n] for n in operands]
        graph.output(tuple(_stack(graph, [copies[node] for node in group]) for group in groups))
        # It returns the outputs, what is saved for backward, and the guards' operands.
        self.forward = Traced(graph, traced.inputs, traced.draws)

    @property
    def tangents(self) -> list[Tensor]:
        """Without their memory."""
        return [node.meta["like"] for node in self._tangents]

    def backward(self, saved: Sequence[Tensor], given: Sequence[bool]) -> tuple[Traced, list[int]]:
        """For when only the `given` tangents come. It takes what was saved, and then those.

        Also returns the positions of the gradients that it computes. Autograd gives none to what
        only an unused output depends on.
        """
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        fixed = [node for node in self._read if node in self._fixed]
        present = [node for node, is_given in zip(self._tangents, given, strict=True) if is_given]
        firsts = [group[0] for group in self._saved]
        likes = dict(zip(firsts, map(_hollow, saved), strict=True))
        for number, node in enumerate([*fixed, *firsts, *present]):
            copies[node] = graph.placeholder(f"input_{number}")
            copies[node].meta["like"] = likes[node] if node in likes else node.meta["like"]
        for group in (group for group in self._saved if len(group) > 1):
            stack = copies[group[0]]
            for index, node in enumerate(group):
                copies[node] = graph.call_function(_ATEN.select.int, (stack, 0, index))
                copies[node].meta["like"] = node.meta["like"]
        device = next(iter([*saved, *self._fixed.values()])).device
        flow = _Flow(self._tangents, present)
        for node in [*self._earlier_views, *self._later]:
            if node in present:
                continue
            if node in self._tangents:
                copies[node] = _zeros(graph, node.meta["like"], device)
            elif only := flow.only_live_term(node):
                zeros = _zeros(graph, node.meta["like"], device)
                copies[node] = graph.call_function(_ATEN.copy_.default, (zeros, copies[only]))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            flow.follow(node)
        live = [i for i, node in enumerate(self._gradients) if not flow.is_idle(node)]
        graph.output(tuple(copies[self._gradients[position]] for position in live))
        graph.eliminate_dead_code()
        return Traced(graph, [self._fixed[node] for node in fixed], []), live

    def _keep(self, node: fx.Node) -> None:
        if not _is_view(node):
            self._read[node] = None
        elif node not in self._views:
            self._views.add(node)
            for base in node.all_input_nodes:
                self._keep(base)


class _Flow:
    """Which tangents have reached each piece of memory."""

    def __init__(self, tangents: list[fx.Node], present: list[fx.Node]) -> None:
        self._reached = {tangent: {tangent} for tangent in tangents}
        self._present = set(present)

    def follow(self, node: fx.Node) -> None:
        if node in self._reached:
            return
        inputs = node.all_input_nodes
        found = set().union(*(self._reached.get(each, ()) for each in inputs))
        op: Any = node.target
        is_operator = isinstance(op, OpOverload)
        for written in written_by(op, node.args, node.kwargs) if is_operator else ():
            self._reached.setdefault(written, set()).update(found)
        # An alias shares its base's set, so that a later write shows in both.
        aliases = _is_view(node) or (is_operator and returns_an_alias(op))
        self._reached[node] = self._reached.setdefault(inputs[0], found) if aliases else found

    def is_idle(self, node: Any) -> bool:
        reached = self._reached.get(node)
        return bool(reached) and self._present.isdisjoint(reached or ())

    def only_live_term(self, node: fx.Node) -> fx.Node | None:
        """Of a sum of two gradients. The idle one could be a NaN that autograd never computes."""
        terms = node.all_input_nodes
        if node.target is not _ATEN.add.Tensor or node.kwargs or len(terms) != 2:
            return None
        live = [term for term in terms if not self.is_idle(term)]
        return live[0] if len(live) == 1 and self._reached.get(live[0]) else None


def _alike(saved: list[fx.Node]) -> list[list[fx.Node]]:
    groups: dict[Any, list[fx.Node]] = {}
    for node in saved:
        like: Any = node.meta.get("like")
        # A lone number may be on the host, beside others on a GPU.
        fits = like is not None and like.is_contiguous() and 1 < like.numel() <= _MOST_STACKED
        groups.setdefault((like.shape, like.dtype) if fits else node, []).append(node)
    return list(groups.values())


def _stack(graph: fx.Graph, nodes: list[fx.Node]) -> fx.Node:
    return graph.call_function(_ATEN.stack.default, (nodes,)) if len(nodes) > 1 else nodes[0]


def _is_strided_view(node: fx.Node) -> bool:
    return "as_strided" in str(node.target) and node.all_input_nodes[0].op != "placeholder"


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and node.target.is_view


def _hollow(tensor: Tensor) -> Tensor:
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    whole = torch.empty(elements, dtype=tensor.dtype, device="meta")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _zeros(graph: fx.Graph, like: Tensor, device: torch.device) -> fx.Node:
    """Laid out as `like`, which is dense."""
    order = sorted(range(like.dim()), key=like.stride, reverse=True)
    options: Any = {"dtype": like.dtype, "device": device}
    zeros = graph.call_function(_ATEN.zeros.default, ([like.shape[d] for d in order],), options)
    back = [order.index(dim) for dim in range(like.dim())]
    return graph.call_function(_ATEN.permute.default, (zeros, back))
