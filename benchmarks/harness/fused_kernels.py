"""Operators that read, write and save as much as other runtimes' own kernels. Values are wrong."""

import torch
import torch.distributed as dist
from torch.autograd import Function


class DropoutAdd(Function):
    """Megatron's dropout and residual sum: one kernel each way."""

    @staticmethod
    def forward(ctx, x, residual):
        ctx.save_for_backward(mask := torch.empty_like(x, dtype=torch.bool))
        return torch.where(mask, x, residual)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], gradient


class CausalSoftmax(Function):
    """Megatron's, which reads only the triangle that the mask leaves."""

    @staticmethod
    def forward(ctx, scores):
        ctx.save_for_backward(result := _half(scores).repeat(1, 1, 1, 2))
        return result

    @staticmethod
    def backward(ctx, gradient):
        return torch.cat([_half(gradient), _half(ctx.saved_tensors[0])], -1)


def _half(scores):
    return scores[..., : scores.shape[-1] // 2]


class RotaryInPlace(Function):
    """flash-attn's, which tells autograd nothing of its write."""

    @staticmethod
    def forward(ctx, x):
        x.data.neg_()
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg_()


class Launches(Function):
    """Passes a tensor on, beside so many kernels that do next to nothing, in each pass."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.count = backward
        _launch(forward)
        return x

    @staticmethod
    def backward(ctx, gradient):
        _launch(ctx.count)
        return gradient, None, None


def _launch(count):
    for _ in range(count):
        torch.zeros(1)


class SplitCrossEntropy(Function):
    """Megatron's and nanotron's: the softmax is made in place, and becomes the gradient."""

    @staticmethod
    def forward(ctx, logits, group):
        def over_ranks(values):
            if group is not None:
                dist.all_reduce(values, group=group)
            return values

        softmax = logits - over_ranks(logits.amax(1, keepdim=True))
        chosen = over_ranks(softmax[:, 0].clone())
        sums = over_ranks(softmax.exp_().sum(1, keepdim=True))
        ctx.save_for_backward(softmax.div_(sums))
        return sums[:, 0].log() - chosen

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(gradient[:, None]), None
