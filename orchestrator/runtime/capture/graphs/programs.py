"""Compiled code, shared by all graphs that differ only in their addresses and numbers.

The first graph of a kind is compiled as it is. When a second differs from it in some sizes, those
become symbols, and one more compilation serves every later graph that the compiler's own
conditions admit. Each graph is still a real recording, so no size is ever guessed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from orchestrator.runtime.backend import inductor
from orchestrator.runtime.backend.torch_private import (
    TO_COPY,
    name_of,
)
from orchestrator.runtime.capture.graphs.in_place import write_gradients_in_place

MOST_COMPILATIONS = 16
_ATEN = torch.ops.aten
# Those whose second argument can be a tensor instead of a Python float.
_ARITHMETIC = {
    getattr(getattr(_ATEN, name), overload): getattr(_ATEN, name).Tensor
    for name in ("add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_")
    for overload in ("Tensor", "Scalar")
}

Numbers = tuple[int | float, ...]


@dataclass
class _Program:
    example: Numbers
    # For each symbol, the positions among the numbers that it stands for.
    symbols: list[list[int]]
    compiled: inductor.Compiled

    def arguments_for(self, numbers: Numbers) -> list[int | float] | None:
        """The symbols' values. None if this program is not right for these numbers."""
        expected, values = list(self.example), [numbers[first] for first, *_ in self.symbols]
        for positions, value in zip(self.symbols, values, strict=True):
            for position in positions:
                expected[position] = value
        sizes = [value for value in values if isinstance(value, int)]
        return values if tuple(expected) == numbers and self.compiled.admits(sizes) else None


@dataclass
class _Kind:
    examples: list[Numbers] = field(default_factory=list)
    programs: list[_Program] = field(default_factory=list)


class Programs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kinds: dict[Hashable, _Kind] = defaultdict(_Kind)
        self.compilations = 0

    def compiled(self, graph: fx.Graph) -> tuple[Callable[..., Any], list[Any]] | None:
        """A function, and the arguments that it takes ahead of the graph's own.

        None if that would be more than `MOST_COMPILATIONS`.
        """
        skeleton, numbers = _split(graph)
        kind = self._kinds[skeleton]
        for program in kind.programs:
            if (values := program.arguments_for(numbers)) is not None:
                break
        else:
            if self.compilations == MOST_COMPILATIONS:
                return None
            self.compilations += 1
            kind.examples.append(numbers)
            kind.programs.append(program := self._compile(graph, kind.examples))
            values = [numbers[first] for first, *_ in program.symbols]
        return program.compiled.run, list(map(self._as_argument, values))

    def _as_argument(self, value: int | float) -> int | Tensor:
        if isinstance(value, int):
            return value
        return torch.tensor(value, dtype=torch.float64, device=self._device)

    def _compile(self, graph: fx.Graph, examples: list[Numbers]) -> _Program:
        """`graph` has the last of the examples. Numbers that have always agreed share a symbol."""
        by_history = defaultdict(list)
        for position, history in enumerate(zip(*examples, strict=True)):
            if len(set(history)) > 1:
                by_history[repr(history)].append(position)
        numbers, symbols = examples[-1], list(by_history.values())
        shapes = inductor.Shapes(self._device)
        general, inputs = fx.Graph(), []
        nodes: list[Any] = list(numbers)
        sizes: list[Any] = list(numbers)
        for index, positions in enumerate(symbols):
            value = self._as_argument(numbers[positions[0]])
            inputs.append(shapes.symbol(value) if isinstance(value, int) else shapes.tensor(value))
            node = general.placeholder(f"number_{index}")
            for position in positions:
                nodes[position], sizes[position] = node, inputs[-1]
        inputs += _copy(graph, general, iter(zip(nodes, sizes, strict=True)), shapes)
        if self._device.type == "cpu":
            write_gradients_in_place(general)
        return _Program(numbers, symbols, inductor.compile_graph(general, inputs, shapes))


def _split(graph: fx.Graph) -> tuple[Hashable, Numbers]:
    """All that has to be the same for code to be shared, and the numbers that may differ."""
    numbers: list[int | float] = []
    index = {node: position for position, node in enumerate(graph.nodes)}

    def take(number: int | float) -> type:
        numbers.append(number)
        return type(number)

    lines: list[Any] = []
    for node in graph.nodes:
        if node.op != "placeholder":
            lines.append((str(node.target), _map_arguments(node, lambda n: [index[n]], take)))
            continue
        like = node.meta["like"]
        order = _dense_order(like)
        layout = (like.shape, like.stride()) if order is None else list(map(take, like.shape))
        lines.append((like.dtype, like.storage_offset(), order, layout))
    return repr(lines), tuple(numbers)


def _copy(
    graph: fx.Graph, into: fx.Graph, numbers: Iterator[tuple[Any, Any]], shapes: inductor.Shapes
) -> list[Tensor]:
    """`numbers` has each one as an argument and as a size. Returns the example inputs."""
    copies: dict[fx.Node, fx.Node] = {}
    inputs = []
    for node in graph.nodes:
        like: Any = node.meta.get("like")
        if node.op == "placeholder":
            order = _dense_order(like)
            sizes = None if order is None else [next(numbers)[1] for _ in like.shape]
            inputs.append(shapes.tensor(like, sizes, order))
            copies[node] = into.placeholder(node.name)
            copies[node].meta["like"] = like
            continue
        args, kwargs = _map_arguments(node, copies.__getitem__, lambda _: next(numbers)[0])
        lifted = _takes_a_float(node) and isinstance(args[1], fx.Node)
        target = _ARITHMETIC[node.target] if lifted else node.target
        copy = into.create_node(node.op, target, args, kwargs)
        if lifted and not name_of(target).endswith("_"):  # a double would widen a lone number
            copy = into.call_function(TO_COPY, (copy,), {"dtype": like.dtype})
        copy.meta["like"], copies[node] = like, copy
    return inputs


def _map_arguments(
    node: fx.Node, on_node: Callable[[fx.Node], Any], on_number: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def convert(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return on_node(value)
        if isinstance(value, list | tuple):
            return list(map(convert, value))
        return on_number(value) if type(value) is int else value

    args, kwargs = list(map(convert, node.args)), {k: convert(v) for k, v in node.kwargs.items()}
    if _takes_a_float(node):
        args[1] = on_number(args[1])
    return tuple(args), kwargs


def _takes_a_float(node: fx.Node) -> bool:
    value = node.args[1] if node.target in _ARITHMETIC else None
    return isinstance(value, float) and value == value  # NaN equals no other example


def _dense_order(like: Tensor) -> Sequence[int] | None:
    """The dimensions from outermost to innermost, if the tensor has neither gaps nor overlaps."""
    if like.storage_offset():
        return None
    if like.is_contiguous():
        return range(like.dim())
    order = sorted(range(like.dim()), key=like.stride, reverse=True)
    return order if like.permute(order).is_contiguous() else None
