"""Changes to a recorded graph that let Inductor compile it, or compile it well."""

import operator
from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx

from orchestrator.runtime.backend.torch_private import (
    GROUPED_MM,
    UNSAFE_VIEW,
    OpOverload,
    like_grouped_product,
    name_of,
    returns_an_alias,
    written_by,
)

_ATEN = torch.ops.aten
_VIEWS = (_ATEN.view.default, UNSAFE_VIEW)


@torch.library.custom_op("orchestrator::grouped_mm", mutates_args=[])
def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return GROUPED_MM(left, right, offsets).contiguous()


@_grouped_mm.register_fake
def _(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return like_grouped_product(left, right, offsets.shape[0])


def hide_grouped_products(graph: fx.Graph) -> None:
    """Mixtures of experts use them. Torch can run one in any type, but trace it only in bf16."""
    for node in (node for node in graph.nodes if node.target is GROUPED_MM):
        if len(node.args) == 3 and node.meta["like"].dtype != torch.bfloat16:
            node.target = torch.ops.orchestrator.grouped_mm.default


def free_the_layouts(graph: fx.Graph) -> bool:
    """Turns views into reshapes: a result may be laid out otherwise than in eager.

    A reshape may copy, so it will not do for memory that is written later. Returns whether nothing
    is left that relies on a result's layout.
    """
    base: dict[fx.Node, fx.Node] = {}
    views: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    free = True
    for node in graph.nodes:
        op, inputs = node.target, node.all_input_nodes
        is_operator = isinstance(op, OpOverload)
        aliases = op is operator.getitem or op in _VIEWS or (is_operator and returns_an_alias(op))
        base[node] = base[node.kwargs.get("out", inputs[0])] if aliases else node
        if op in _VIEWS:
            views[base[node]].append(node)
        elif is_operator:
            free &= "as_strided" not in name_of(op) or base[inputs[0]].op == "placeholder"
            for written in written_by(op, node.args, node.kwargs):
                # The result of a product is a matrix, laid out as ever.
                free &= not views.pop(base[written], None) or _dimensions(base[written]) != 4
    for node in chain.from_iterable(views.values()):
        node.target = _ATEN.reshape.default
    return free


def compute_small_values_once(graph: fx.Graph, store: Any) -> None:
    """Inductor would inline Adam's two `pow` calls into the loop over every weight, and a rotary
    embedding's sines into that over every head.

    It writes a value to memory only when asked for a layout, by `store(tensor, strides)`.
    """
    for node in list(graph.nodes):
        if _shares_its_memory(node):  # it may be written in place, and the barrier is a copy
            continue
        if _dimensions(node) == 0:
            with graph.inserting_before(node.next):  # a lone number has no layout
                pair = graph.call_function(_ATEN.expand.default, (node, [2]))
                written = graph.call_function(store, (pair, [1]))
                stored = graph.call_function(_ATEN.select.int, (written, 0, 0))
            node.replace_all_uses_with(stored, lambda user: bool(_dimensions(user)))
        elif _is_table(node):
            users = list(node.users)
            with graph.inserting_before(node.next):
                row = graph.call_function(_ATEN.reshape.default, (node, [-1]))
                written = graph.call_function(store, (row, [1]))
                stored = graph.call_function(_ATEN.view_as.default, (written, node))
            for user in users:
                user.replace_input_with(node, stored)


def _shares_its_memory(node: fx.Node) -> bool:
    """With an operand or with a user. An operand that a user only reads is not shared."""
    for other in (node, *node.users):
        op = other.target
        if isinstance(op, OpOverload) and returns_an_alias(op):
            shared = other, *other.args[:1], *written_by(op, other.args, other.kwargs)
            if node in shared:
                return True
    return False


def _is_table(node: fx.Node) -> bool:
    return node.target in (_ATEN.sin.default, _ATEN.cos.default) and bool(_dimensions(node))


def _dimensions(node: fx.Node) -> int | None:
    like = node.meta.get("like")
    return None if like is None or node.op != "call_function" else like.dim()
