"""Fused recurrent layers, counted as the products of their unfused form."""

from typing import Any

from torch import Tensor

from orchestrator.runtime.backend.torch_private import inputs_needing_gradients
from orchestrator.runtime.flops.registry import formula


def _tokens(sequence: Tensor) -> int:
    return sequence.numel() // sequence.shape[-1]


@formula("mkldnn_rnn_layer")
def _one_layer(a: Any) -> int:
    return 2 * _tokens(a.input) * (a.weight0.numel() + a.weight1.numel())


@formula("mkldnn_rnn_layer_backward")
def _one_layer_backward(a: Any) -> int:
    needs = inputs_needing_gradients(7)
    for_input, for_input_weight, for_hidden_weight, _, _, for_first_state = needs[:6]
    tokens, first_step = _tokens(a.input), _tokens(a.hx_)
    states = tokens if for_first_state else tokens - first_step
    from_input = a.weight1.numel() * tokens * (for_input + for_input_weight)
    return 2 * (from_input + a.weight2.numel() * (states + tokens * for_hidden_weight))


@formula("_cudnn_rnn", "miopen_rnn")
def _all_layers(a: Any) -> int:
    return 2 * _tokens(a.input) * sum(weight.numel() for weight in a.weight if weight.dim() == 2)


@formula("_cudnn_rnn_backward", "miopen_rnn_backward")
def _all_layers_backward(a: Any) -> int:
    """A layer's direction has `weight_stride0` tensors: the input's weight, then the state's."""
    for_input, for_first_state, _, for_weights = a.output_mask
    total = _all_layers(a) * (1 + for_weights)
    if not for_input:
        first_layer = a.weight[:: a.weight_stride0][: 1 + a.bidirectional]
        total -= 2 * _tokens(a.input) * sum(weight.numel() for weight in first_layer)
    if not for_first_state:
        total -= 2 * a.hx.shape[1] * sum(w.numel() for w in a.weight[1 :: a.weight_stride0])
    return total
