"""Models and batches of the kinds that people bring."""

import collections

import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import Workload


def points(size, rng):
    x = torch.randn(size, 8, generator=rng)
    return x, x[:, :3].argmax(1)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def padded() -> Workload:
    """Lengths vary, the mask is checked on the host, and the loss takes the labels out."""

    def batch(size, rng):
        length = int(torch.randint(3, 40, (), generator=rng))
        tokens = torch.randint(20, (size, length), generator=rng)
        names = [f"{token}.txt" for token in tokens[:, 0].tolist()]
        return collections.UserDict(tokens=tokens, mask=tokens > 0, labels=tokens, names=names)

    def loss(model, batch):
        labels, logits = batch.pop("labels"), model(batch["tokens"])
        if not batch["mask"].all():
            logits = logits * batch["mask"][..., None]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    return Workload(nn.Sequential(nn.Embedding(20, 8), nn.Dropout(), nn.Linear(8, 20)), batch, loss)


def lazy() -> Workload:
    return Workload(nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(3)), points, classify)


def fourier() -> Workload:
    model = nn.Linear(8, 3, dtype=torch.cfloat)
    return Workload(model, points, lambda m, b: F.cross_entropy(m(b[0].cfloat()).abs(), b[1]))


class Routed(nn.Module):
    """Most batches leave an expert idle."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 3) for _ in range(8))

    def forward(self, x):
        result, choices = x.new_zeros(len(x), 3), x.argmax(1)
        for choice in choices.unique().tolist():
            result[choices == choice] = self.experts[choice](x[choices == choice])
        return result


def routed() -> Workload:
    return Workload(Routed(), points, classify)


def ever_new_shapes() -> Workload:
    """As graphs have, whose nodes and edges both vary."""

    def batch(size, rng):
        nodes, edges = torch.randint(2, 200, (2,), generator=rng).tolist()
        return torch.randn(nodes, 8, generator=rng), torch.randint(nodes, (edges,), generator=rng)

    return Workload(nn.Linear(8, 1), batch, lambda model, b: model(b[0])[b[1]].square().mean())
