"""Turns a recording into FX graphs: the replay, and the checks that can be made ahead of it."""

import operator
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from orchestrator.runtime.capture.flat import storage_around
from orchestrator.runtime.capture.recording.draws import fills, reads_no_tensor
from orchestrator.runtime.capture.recording.recording import (
    Call,
    Fixed,
    Literal,
    Made,
    Recording,
    leaves_of,
)

_ATEN = torch.ops.aten


class Draw:
    """A random operator that reads no tensor, to be run ahead of the graph."""

    def __init__(self, call: Call, device: torch.device) -> None:
        assert call.like is not None
        self._call = call
        is_mask = call.op is _ATEN.bernoulli_.float
        # A mask is the same in any type, and this one is the smallest.
        self.like = like = torch.empty_like(call.like, dtype=torch.bool if is_mask else None)
        self.blank = partial(
            torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        # For a mask, the chance of a one.
        self.keep: float | None = (*call.args, 0.5)[1] if is_mask else None

    def __call__(self) -> Tensor:
        first, *rest = self._call.args
        first = self.blank() if isinstance(first, Made | Fixed) else first
        return self._call.op(first, *rest, **self._call.kwargs)


@dataclass
class Traced:
    """The graph takes `inputs`, then what each of `draws` returns, and returns a tuple.

    Each node's `meta["like"]` has the shape and type of its value, if that is a lone tensor.
    """

    graph: fx.Graph
    inputs: list[Tensor]
    draws: list[Draw]


def trace(recording: Recording, device: torch.device, *, to_compile: bool) -> Traced:
    """It returns the recording's outputs, then the operands of the guards that are not early."""
    if hazard := recording.unseen_kernel or recording.host_copy:
        raise hazard
    operands = [made for guard in recording.guards if not guard.early for made in guard.operands]
    # Compiled code pays for each input, but a write to a part of one would copy the whole.
    together = to_compile and all(storage_around(v.storage) is v.storage for v in recording.written)
    calls = dict(enumerate(recording.calls))
    return _Tracer(calls, [*recording.outputs, *operands], together=together).trace(device)


def trace_early_guards(recording: Recording, device: torch.device) -> Traced:
    """It returns their operands, and changes nothing."""
    operands = [made for guard in recording.guards if guard.early for made in guard.operands]
    calls = enumerate(recording.calls[: operands[-1].call + 1])
    traced = _Tracer({number: call for number, call in calls if call.early}, operands).trace(device)
    traced.graph.eliminate_dead_code()
    return traced


class _Tracer:
    def __init__(
        self, calls: dict[int, Call], outputs: Sequence[Made | Fixed], *, together: bool = False
    ) -> None:
        """With `together`, the weights in one flat buffer are one input."""
        self._calls, self._outputs, self._together = calls, outputs, together
        self._graph = fx.Graph()
        self._nodes: dict[Any, fx.Node] = {}
        self._placeholders = 0
        self._inputs: list[Tensor] = []
        # The results of draws that were made ahead, or that are repeated.
        self._drawn: dict[int, list[fx.Node]] = {}

    def trace(self, device: torch.device) -> Traced:
        calls = self._calls.values()
        arguments = [leaf for c in calls for leaf in leaves_of((*c.args, *c.kwargs.values()))]
        views = self._add_inputs([*arguments, *self._outputs])
        draws = self._draw_ahead(device)
        for view, (base, geometry) in views.items():
            self._nodes[view] = self._graph.call_function(
                _ATEN.as_strided.default, (base, *geometry)
            )
        repeated = Counter(call.draw for call in calls if call.draw is not None)
        # Autograd detaches each tensor that it saves. A replay needs that only if a view is
        # reshaped in place.
        keep_detach = any(torch.Tag.inplace_view in call.op.tags for call in calls)
        for number, call in self._calls.items():
            if call.op is _ATEN.detach.default and not keep_detach:
                results = [self._lookup(call.args[0])]
            elif call.draw in self._drawn:
                results = self._reuse_draw(call)
            else:
                results = self._add_call(call)
                if call.draw is not None and repeated[call.draw] > 1:
                    self._drawn[call.draw] = list(map(self._clone, results))
            self._nodes |= {Made(number, position): node for position, node in enumerate(results)}
        self._graph.output(tuple(self._nodes[output] for output in self._outputs))
        return Traced(self._graph, self._inputs, draws)

    def _lookup(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return list(map(self._lookup, value))
        return self._nodes[value] if isinstance(value, Made | Fixed | Literal) else value

    def _add_call(self, call: Call) -> list[fx.Node]:
        kwargs = {name: self._lookup(value) for name, value in call.kwargs.items()}
        result = self._graph.call_function(call.op, tuple(self._lookup(call.args)), kwargs)
        result.meta["like"] = call.like
        leaves = []
        for path in call.paths:
            node = result
            for index in path:
                node = self._graph.call_function(operator.getitem, (node, index))
            leaves.append(node)
        return leaves

    def _clone(self, node: fx.Node) -> fx.Node:
        return self._graph.call_function(_ATEN.clone.default, (node,))

    def _reuse_draw(self, call: Call) -> list[fx.Node]:
        drawn = self._drawn[call.draw or 0]
        if not fills(call):
            return list(map(self._clone, drawn))
        return [
            self._graph.call_function(_ATEN.copy_.default, (self._lookup(call.args[0]), *drawn))
        ]

    def _draw_ahead(self, device: torch.device) -> list[Draw]:
        """A compiler may reorder draws or drop unused ones, and so part from eager's numbers."""
        first: dict[int, Call] = {}
        for call in self._calls.values():
            if call.draw is not None:
                first.setdefault(call.draw, call)
        if not all(reads_no_tensor(call.op, call.args) for call in first.values()):
            return []
        draws = {number: Draw(call, device) for number, call in first.items()}
        self._drawn = {number: [self._placeholder(draw.like)] for number, draw in draws.items()}
        return list(draws.values())

    def _placeholder(self, like: Tensor) -> fx.Node:
        self._placeholders += 1
        node = self._graph.placeholder(f"input_{self._placeholders}")
        node.meta["like"] = like
        return node

    def _input(self, tensor: Tensor) -> fx.Node:
        self._inputs.append(tensor)
        return self._placeholder(tensor)

    def _add_inputs(self, leaves: list[Any]) -> dict[Fixed, tuple[fx.Node, Any]]:
        """One for each piece of memory, so that a compiler knows which views overlap.

        Returns the views that have to be taken of them.
        """
        for literal in dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Literal)):
            self._nodes[literal] = self._input(literal.tensor)
        views = {}
        fixed = dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Fixed))
        for (first, *others), storage in _by_memory(fixed, self._together):
            if not others:
                self._nodes[first] = self._input(first.tensor())
                continue
            whole = torch.empty(0, dtype=first.dtype, device=storage.device).set_(storage)
            base = self._input(whole)
            for view in (first, *others):
                shape, strides, offset = view.geometry
                offset += (view.storage.data_ptr() - storage.data_ptr()) // whole.element_size()
                if (shape, strides, offset) == (whole.shape, (1,), 0):
                    self._nodes[view] = base
                else:
                    views[view] = base, (shape, strides, offset)
        return views


def _by_memory(
    views: Collection[Fixed], together: bool
) -> list[tuple[list[Fixed], torch.UntypedStorage]]:
    """The views of one type within each outermost storage. A flat buffer's parts have their own."""
    outermost: dict[Fixed, torch.UntypedStorage] = {}
    latest = None
    own = {view: storage_around(view.storage) if together else view.storage for view in views}
    for view, storage in sorted(own.items(), key=lambda v: (v[1].data_ptr(), -v[1].nbytes())):
        if latest is None or storage.data_ptr() >= latest.data_ptr() + latest.nbytes():
            latest = storage
        outermost[view] = latest
    groups: dict[Any, tuple[list[Fixed], torch.UntypedStorage]] = {}
    for view in views:  # in the order of use, since addresses differ from process to process
        storage = outermost[view]
        groups.setdefault((id(storage), view.dtype), ([], storage))[0].append(view)
    return list(groups.values())
