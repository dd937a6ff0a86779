"""Attention, counted as its two products whichever kernel runs it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from orchestrator.runtime.backend.torch_private import has_values, inputs_needing_gradients
from orchestrator.runtime.flops.registry import formula

# These take (batch, heads, length, width).
_HEADS_FIRST = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)


def forward(pairs: int, query: Tensor, value: Tensor) -> int:
    """`pairs` is the number of query-key pairs over all heads."""
    return 2 * pairs * (query.shape[-1] + value.shape[-1])


def backward(pairs: int, query: Tensor, value: Tensor) -> int:
    """Fused kernels also recompute the scores, and gradients that no one needs. Not counted."""
    for_query, for_key, for_value, *for_mask = inputs_needing_gradients(3)
    for_scores = for_query or for_key or any(for_mask)
    widths = (for_query + for_key) * query.shape[-1] + (for_scores + for_value) * value.shape[-1]
    return 2 * pairs * widths


def pairs_heads_first(query: Tensor, key: Tensor) -> int:
    if query.is_nested:
        return sum(map(pairs_heads_first, query.unbind(), key.unbind()))
    return query.numel() // query.shape[-1] * key.shape[-2]


def _pairs_length_first(a: Any) -> int:
    """(batch, length, heads, width), or sequences packed end to end with their offsets."""
    given = vars(a)
    starts_q = given.get("cum_seq_q", given.get("cu_seqlens_q"))
    starts_k = given.get("cum_seq_k", given.get("cu_seqlens_k"))
    if starts_q is None or not starts_q.numel():
        return a.query.numel() // a.query.shape[-1] * a.key.shape[-3]
    longest_q = given.get("max_q", given.get("max_seqlen_q"))
    longest_k = given.get("max_k", given.get("max_seqlen_k"))
    lengths = zip(_lengths(starts_q, longest_q), _lengths(starts_k, longest_k), strict=True)
    return a.query.shape[-2] * sum(queries * keys for queries, keys in lengths)


def _pairs_cudnn(a: Any) -> int:
    return _pairs_length_first(a) if a.query.dim() == 3 else pairs_heads_first(a.query, a.key)


def _lengths(starts: Tensor, longest: Any) -> Iterable[int]:
    return starts.diff().tolist() if has_values(starts) else [longest] * (len(starts) - 1)


def _register(forwards: Iterable[str], backwards: Iterable[str], pairs: Any) -> None:
    formula(*forwards)(lambda a: forward(pairs(a), a.query, a.value))
    formula(*backwards)(lambda a: backward(pairs(a), a.query, a.value))


_register(
    _HEADS_FIRST,
    [f"{name}_backward" for name in _HEADS_FIRST],
    lambda a: pairs_heads_first(a.query, a.key),
)
_register(
    [
        "_flash_attention_forward",
        "_flash_attention_forward_no_dropout_inplace",
        "_efficient_attention_forward",
    ],
    ["_flash_attention_backward", "_efficient_attention_backward"],
    _pairs_length_first,
)
_register(["_cudnn_attention_forward"], ["_cudnn_attention_backward"], _pairs_cudnn)


def _with_projections(query: Tensor, key: Tensor, width: int) -> int:
    sequences = zip(query.unbind(), key.unbind(), strict=True)
    lengths = [(len(queries), len(keys)) for queries, keys in sequences]
    return sum(4 * width * (width * (q + k) + q * k) for q, k in lengths)


@formula("_native_multi_head_attention", "_triton_multi_head_attention")
def _multi_head(a: Any) -> int:
    return _with_projections(a.query, a.key, a.embed_dim)


@formula("_transformer_encoder_layer_fwd")
def _encoder_layer(a: Any) -> int:
    tokens = a.src.numel() // a.embed_dim
    feed_forward = 2 * tokens * (a.ffn_weight_1.numel() + a.ffn_weight_2.numel())
    return _with_projections(a.src, a.src, a.embed_dim) + feed_forward
