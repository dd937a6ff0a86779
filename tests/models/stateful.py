"""Correct models that draw at random, or whose forward changes something."""

import copy
import random
from dataclasses import replace

import numpy
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.faults.registry import WIDTH, Net, classifier, cross_entropy, points
from orchestrator import Workload


def host_draws():
    own = numpy.random.default_rng()

    def loss(model, batch):
        gain = numpy.random.uniform(0.5, 1.5) * random.uniform(0.5, 1.5) * own.uniform(0.5, 1.5)
        return cross_entropy(model, (batch[0] * gain, batch[1]))

    return classifier(loss=loss)


class Noisy(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.2) + torch.randn_like(x) * numpy.random.uniform(0.2, 0.4)


def noisy():
    return classifier(Net(Noisy))


def spectral():
    return classifier(Net(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))))


def normed():
    """Each linear layer's bias has a gradient of zero, which Adam magnifies."""
    model = Net(lambda: nn.BatchNorm1d(WIDTH), depth=2)
    counted = model.blocks[0][1].num_batches_tracked
    return Workload(model, points, cross_entropy, metrics=lambda _: {"batches": counted})


def evaluating():
    workload = normed()
    workload.model.eval()
    return workload


def remarked():
    return replace(normed(), notes=["its images are smaller than the real ones"])


class Centred(nn.Module):
    """Its buffer follows the data, and decides its output."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        self.centre.lerp_(x.detach().float().mean(0), 0.5)
        return x - self.centre


def centred():
    return classifier(Net(Centred))


def averaged():
    model = Net()
    model.average = copy.deepcopy(model.head).requires_grad_(False)

    def follow(head, inputs, logits):
        model.average.weight.lerp_(head.weight.detach(), 0.2)
        return logits + model.average(inputs[0].detach())

    model.head.register_forward_hook(follow)
    return classifier(model)


def renormed():
    def batch(size, rng):
        words = torch.randint(40, (size,), generator=rng)
        return words, words % 4

    return classifier(nn.Sequential(nn.Embedding(40, WIDTH, max_norm=1.0), Net()), batch)


def sparse():
    workload = renormed()
    workload.model[0] = nn.Embedding(40, WIDTH, sparse=True)
    return workload


def unseeded():
    torch.seed()
    return classifier()


def warming_up():
    calls = 0

    def loss(model, batch):
        nonlocal calls
        calls += 1
        return min(1.0, calls / 8) * cross_entropy(model, batch)

    return classifier(loss=loss)


def clamped():
    def clamp(parameter):
        parameter.grad.clamp_(-0.01, 0.01)

    model = Net()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(clamp)
    return classifier(model)


def criterion():
    temperature = nn.Parameter(torch.ones(()))
    return classifier(loss=lambda model, batch: cross_entropy(model, batch) / temperature)
