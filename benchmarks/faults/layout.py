"""Work that is divided wrongly among ranks."""

import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import Workload
from orchestrator.runtime.capture import buckets
from orchestrator.runtime.capture.update.eager import EagerUpdate
from orchestrator.runtime.capture.update.static import StaticUpdate
from orchestrator.runtime.parallel import collectives, cuts, stage, tensor
from orchestrator.runtime.parallel.fsdp import Fsdp
from orchestrator.runtime.parallel.shards import ShardedWeights

from .registry import (
    GRAPH,
    TWO_RANKS,
    WIDTH,
    Net,
    classifier,
    cross_entropy,
    fault,
    in_the_trial,
    language_model,
    split,
    wrap,
)


@fault(**TWO_RANKS, **GRAPH)
def gradients_summed():
    def all_reduce(plain, static):
        plain(static)
        for gradient in static.gradients:
            gradient.mul_(2)

    wrap(StaticUpdate, "all_reduce", all_reduce)
    return classifier()


@fault(**TWO_RANKS, **GRAPH)
def gradients_not_averaged():
    StaticUpdate.all_reduce = lambda static: None
    return classifier()


@fault(**TWO_RANKS)
def one_gradient_a_third_too_large():
    model = Net()
    if in_the_trial():
        model.blocks[1][0].weight.register_hook(lambda gradient: gradient * 4 / 3)
    return classifier(model)


@fault(**split("zero1"))
def updates_not_handed_out():
    ShardedWeights.broadcast_weights = lambda shards: None
    return classifier()


class _Skipping(Net):
    def forward(self, x):
        x = early = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = block(x)
        return self.head(self.norm(x + early))


@fault(**split(pipeline=2))
def skip_connection_cut():
    """Only the block's argument crosses, and the skip connection gets zeros."""
    stage._overwrite = lambda placeholder, arrived: placeholder.zero_()
    return classifier(_Skipping(lambda: nn.Dropout(0.1)))


@fault(**split(pipeline=2))
def auxiliary_loss_cut():
    wrap(cuts, "_crossing", lambda plain, *given: [a for a in plain(*given) if not a.is_hidden])
    model, sizes = Net(), {}
    for number, block in enumerate(model.blocks):
        block[0].register_forward_hook(lambda _, __, y, n=number: sizes.update({n: y.square()}))

    def loss(model, batch):
        return cross_entropy(model, batch) + sum(size.mean() for size in sizes.values())

    return classifier(model, loss=loss)


@fault(**split(pipeline=2))
def tied_weights_not_summed():
    buckets.all_reduce = lambda tensors, group: None
    return language_model()


@fault(**split(tensor=2))
def input_gradient_not_summed():
    def forgetting(plain, x, forward, backward, *rest):
        return x if forward is collectives.identity else plain(x, forward, backward, *rest)

    wrap(tensor, "with_backward", forgetting)
    return language_model()


@fault(**split(tensor=2, sequence=True))
def norms_see_half_the_sequence():
    buckets.all_reduce = lambda tensors, group: None
    return language_model()


class _Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        heads = self.mix(x.mT).mT.unflatten(2, (2, -1)).transpose(1, 2)
        return x + F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


@fault(**split(context=2))
def convolution_over_a_split_sequence():
    return Workload(
        nn.Sequential(_Convolving(), _Convolving()),
        lambda size, rng: torch.randn(2, size, 8, WIDTH, generator=rng).unbind(),
        lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
    )


@fault(**split("fsdp"), clip_grad_norm=1.0)
def clipped_by_a_shards_norm():
    def own_norm(update, shards):
        return nn.utils.get_total_norm([weight.grad for weight in shards.copies])

    EagerUpdate._norm_over_ranks = own_norm
    return classifier()


class _Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def forward(self, x):
        self.centre.lerp_(x.detach().float().mean(0), 0.001)
        return x - self.centre


@fault(**split("fsdp", gather="fp32"))
def frozen_weight_stands_still():
    Fsdp._names_left_whole = lambda fsdp, blocks, flow: set()
    return classifier(Net(_Centred))
