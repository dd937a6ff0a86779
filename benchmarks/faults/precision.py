"""Rounding that is coarser than the row says."""

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .registry import TWO_RANKS, Net, classifier, fault, in_the_trial


def _rounded(tensor, dtype):
    return tensor.detach().to(dtype).to(tensor.dtype)


class _InFp8(nn.Module):
    def forward(self, x):
        return x + (_rounded(x, torch.float8_e5m2) - x.detach()) if in_the_trial() else x


@fault(**TWO_RANKS)
def activations_in_fp8():
    return classifier(Net(_InFp8))


def _with_gradients(change):
    model = Net()
    for parameter in model.parameters() if in_the_trial() else ():
        parameter.register_hook(change)
    return classifier(model)


@fault(**TWO_RANKS)
def small_gradients_underflow():
    return _with_gradients(lambda gradient: _rounded(gradient / 16, torch.float8_e4m3fn) * 16)


@fault(**TWO_RANKS)
def loss_scale_not_undone():
    return _with_gradients(lambda gradient: gradient * 1024)


def _rounded_after_each_step(tensors_of):
    def hook(optimizer, args, kwargs):
        for tensor in tensors_of(optimizer):
            tensor.detach().copy_(_rounded(tensor, torch.bfloat16))

    if in_the_trial():
        register_optimizer_step_post_hook(hook)
    return classifier()


@fault(**TWO_RANKS)
def weights_in_bf16():
    return _rounded_after_each_step(lambda optimizer: optimizer.state)


@fault(**TWO_RANKS)
def moments_in_bf16():
    names = ("exp_avg", "exp_avg_sq")
    return _rounded_after_each_step(lambda o: [s[n] for s in o.state.values() for n in names])
