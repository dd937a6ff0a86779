"""Matrix products and convolutions."""

import math
from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.backend.torch_private import has_values
from orchestrator.runtime.flops.registry import formula


def _product(left: Tensor, right: Tensor) -> int:
    """Each stored element of the left meets each column of the right."""
    if left.layout not in (torch.strided, torch.jagged):
        return 2 * _stored(left) * (right.shape[-1] if right.dim() > 1 else 1)
    if right.layout not in (torch.strided, torch.jagged):
        return 2 * _stored(right) * left.shape[-2]
    return 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)


def _stored(sparse: Tensor) -> int:
    return (sparse.coalesce() if sparse.is_sparse else sparse).values().numel()


formula("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2")(lambda a: _product(a.first, a.mat2))
formula("addmm", "_addmm_activation", "_sparse_addmm")(lambda a: _product(a.mat1, a.mat2))
formula("baddbmm", "addbmm")(lambda a: _product(a.batch1, a.batch2))
formula("addmv")(lambda a: _product(a.mat, a.vec))
formula("mv")(lambda a: _product(a.first, a.vec))
formula("dot", "vdot")(lambda a: 2 * a.first.numel())
formula("addr")(lambda a: 2 * a.vec1.numel() * a.vec2.numel())
formula("_foreach_mm")(lambda a: sum(map(_product, a.first, a.mat2)))


@formula(
    "mkldnn_linear",
    "_weight_int8pack_mm",
    "_weight_int4pack_mm",
    "_weight_int4pack_mm_for_cpu",
    "_weight_int4pack_mm_with_scales_and_zeros",
    "_dyn_quant_matmul_4bit",
    "_mixed_dtypes_linear",
)
def _packed_weight(a: Any) -> int:
    return 2 * a.first.numel() * a.result.shape[-1]


@formula("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
def _grouped(a: Any) -> int:
    """The offsets cut one dimension into groups, and may stop short of its end."""
    left, right = a.first, a.mat2
    sizes = [left.shape[-2], left.shape[-1], right.shape[-1]]
    if left.dim() == right.dim() == 3:
        return 2 * left.shape[0] * math.prod(sizes)
    if a.offs is not None and has_values(a.offs):
        sizes[{(2, 3): 0, (2, 2): 1, (3, 2): 2}[left.dim(), right.dim()]] = int(a.offs[-1])
    return 2 * math.prod(sizes)


@formula("_trilinear")
def _bilinear(a: Any) -> int:
    """`nn.Bilinear` is (x1 W) x2, over (batch, out, in1, in2). Backward makes three such calls."""
    sizes: dict[int, int] = {}
    for tensor, expanded in ((a.i1, a.expand1), (a.i2, a.expand2), (a.i3, a.expand3)):
        dims = [dim for dim in range(tensor.dim() + len(expanded)) if dim not in expanded]
        sizes |= dict(zip(dims, tensor.shape, strict=True))
    large = math.prod(sizes.values())
    small = large // max(1, sizes.get(2, 1))
    return 2 * {(1, 3): large, (1, 2): small}.get(tuple(a.sumdim), large + small)


def _convolution(positions: Tensor, weight: Tensor) -> int:
    """`positions` is the output, or the input of a transposed convolution."""
    return 2 * positions.numel() * math.prod(weight.shape[1:])


@formula("convolution", "_convolution", "convolution_overrideable")
def _any_convolution(a: Any) -> int:
    return _convolution(a.first if a.transposed else a.result, a.weight)


@formula("convolution_backward", "convolution_backward_overrideable")
def _convolution_backward(a: Any) -> int:
    forward = _convolution(a.input if a.transposed else a.grad_output, a.weight)
    return forward * sum(a.output_mask[:2])


formula(
    "cudnn_convolution",
    "cudnn_convolution_relu",
    "cudnn_convolution_add_relu",
    "miopen_convolution",
    "miopen_convolution_relu",
    "miopen_convolution_add_relu",
    "miopen_depthwise_convolution",
    "mkldnn_convolution",
    "_conv_depthwise2d",
    "conv_depthwise3d",
    "_nnpack_spatial_convolution",
    "_slow_conv2d_forward",
    "slow_conv3d_forward",
    "slow_conv_dilated2d",
    "slow_conv_dilated3d",
)(lambda a: _convolution(a.result, a.weight))
formula(
    "cudnn_convolution_transpose",
    "miopen_convolution_transpose",
    "slow_conv_transpose2d",
    "slow_conv_transpose3d",
)(lambda a: _convolution(a.first, a.weight))
formula("_slow_conv2d_backward")(
    lambda a: _convolution(a.grad_output, a.weight) * sum(a.output_mask[:2])
)
formula("conv_tbc")(lambda a: 2 * a.result.numel() * math.prod(a.weight.shape[:2]))
