"""Lets large gradients be computed straight into their buffers.

Inductor computes each into new memory and copies it over. On a CPU the page faults of that memory
cost several times the copy.
"""

from typing import Any

import torch
from torch import Tensor, fx

from orchestrator.runtime.capture.flat import is_large

_ATEN = torch.ops.aten
_STORES = (_ATEN.copy_.default, _ATEN.add_.Tensor)


@torch.library.custom_op("orchestrator::product_into", mutates_args=["out"])
def _product_into(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:

    out.addmm_(left, right, beta=int(add))


@torch.library.custom_op("orchestrator::rows_into", mutates_args=["out"])
def _rows_into(out: Tensor, rows: Tensor, indices: Tensor, padding: int, add: bool) -> None:
    if not add:
        out.zero_()
    indices = indices.flatten()
    rows = rows.reshape(len(indices), -1).masked_fill((indices == padding)[:, None], 0)
    out.index_add_(0, indices, rows)


def write_gradients_in_place(graph: fx.Graph) -> None:
    """Rewrites each store, into an input that nothing else uses, of products and embeddings."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for store in [node for node in graph.nodes if node.target in _STORES]:
        out, value = store.args[:2]
        if out.op != "placeholder" or len(out.users) > 1 or store.users or store.kwargs:
            continue
        like = out.meta["like"]
        if like.dim() != 2 or not like.is_contiguous() or not is_large(like):
            continue
        if not (terms := _terms(value, like, transposed=False)):
            continue
        add = store.target is _ATEN.add_.Tensor
        # Each where it was, so that its operands are freed as early as before.
        for term, transposed in sorted(terms, key=lambda pair: order[pair[0]]):
            with graph.inserting_before(term):
                _write(graph, out, term, transposed, add)
            add = True
        graph.erase_node(store)
        _erase_unused(graph, value)


def _terms(node: Any, like: Tensor, transposed: bool) -> list[tuple[fx.Node, bool]] | None:
    """What `node` is the sum of, and whether each is transposed. None if some cannot be moved."""
    if not isinstance(node, fx.Node) or len(node.users) > 1 or node.kwargs:
        return None
    own = node.meta.get("like")
    if own is None or own.dtype != like.dtype or own.numel() != like.numel():
        return None
    if node.target is _ATEN.t.default:
        return _terms(node.args[0], like, not transposed)
    if node.target is _ATEN.add.Tensor:
        left, right = (_terms(part, like, transposed) for part in node.args)
        return left + right if left and right else None
    is_embedding = node.target is _ATEN.embedding_dense_backward.default
    if node.target is _ATEN.mm.default or (is_embedding and not transposed and not node.args[4]):
        return [(node, transposed)]
    return None


def _write(graph: fx.Graph, out: fx.Node, term: fx.Node, transposed: bool, add: bool) -> None:
    ours = torch.ops.orchestrator
    if term.target is not _ATEN.mm.default:
        rows, indices, _, padding, _ = term.args
        graph.call_function(ours.rows_into.default, (out, rows, indices, padding, add))
        return
    factors = term.args
    if transposed:
        factors = tuple(graph.call_function(_ATEN.t.default, (f,)) for f in reversed(factors))
    graph.call_function(ours.product_into.default, (out, *factors, add))


def _erase_unused(graph: fx.Graph, node: fx.Node) -> None:
    inputs = node.all_input_nodes
    is_term = node.target not in (_ATEN.t.default, _ATEN.add.Tensor)
    graph.erase_node(node)
    for part in [] if is_term else inputs:
        _erase_unused(graph, part)
