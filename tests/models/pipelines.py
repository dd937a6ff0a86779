"""Users' data pipelines. Each sample's first feature is its number."""

import os
import random
from collections import UserDict

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils import data

from orchestrator import Workload

ROWS = torch.cat([torch.arange(96.0)[:, None], torch.ones(96, 3)], 1)


def fed_by(loader):
    """Writes down the samples that each rank has trained on by the end of its timed steps."""
    seen = []

    def loss(model, batch):
        seen.extend(batch[..., 0].flatten().round().int().tolist())
        return model(batch / 96).square().mean()

    def metrics(model):
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, seen)
        every = [number for numbers in by_rank for number in numbers]
        return {"distinct": len(set(every)), "largest": max(every)}

    return Workload(nn.Linear(4, 4), data=loader, loss=loss, metrics=metrics)


class Jittered(data.Dataset):
    def __init__(self, own=None):
        self.own = own

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        noise = torch.rand(4) + numpy.random.rand() + random.random()
        return ROWS[index] + 0.1 * (noise + (self.own.random() if self.own else 0))


def jittered(workers=0):
    return fed_by(data.DataLoader(Jittered(), shuffle=True, num_workers=workers))


def unseeded():
    return fed_by(data.DataLoader(Jittered(numpy.random.default_rng()), shuffle=True))


def distributed_sampler():
    return fed_by(data.DataLoader(ROWS, sampler=data.DistributedSampler(ROWS)))


def own_rows():
    return ROWS[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]


def own_dataset():
    return fed_by(data.DataLoader(own_rows()))


class Stream(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def own_stream():
    return fed_by(data.DataLoader(Stream(own_rows()), batch_size=8))


def whole_batches():
    return fed_by(data.DataLoader(Stream(ROWS.split(4)), batch_size=None))


def buckets():
    """Batches of 2 long sequences or 6 short ones, in turn."""
    lengths = ([10] * 2 + [3] * 6) * 4
    rows = [UserDict(input_ids=torch.ones(n, dtype=torch.long)) for n in lengths]
    groups = [list(range(at + a, at + b)) for at in range(0, 32, 8) for a, b in ((0, 2), (2, 8))]

    def collate(some):
        words = torch.stack([row["input_ids"] for row in some])
        mask = torch.ones_like(words)
        mask[:, -1] = 0
        return UserDict(input_ids=words, attention_mask=mask)

    model = nn.Sequential(nn.Embedding(2, 4), nn.Linear(4, 4))
    loader = data.DataLoader(rows, batch_sampler=groups, collate_fn=collate)
    return Workload(model, data=loader, loss=lambda m, batch: m(batch["input_ids"]).mean())


def fixed_size():
    return Workload(nn.Linear(4, 4), lambda size, rng: ROWS[:5] / 96, lambda m, x: m(x).mean())


def token_mean(by_hand=False):
    def batch(size, rng):
        words = torch.randint(8, (size, 12), generator=rng)
        counted = torch.rand(size, 12, generator=rng) < 0.5
        return words, counted.index_fill(1, torch.tensor(0), True)

    def loss(model, batch):
        (words, counted), logits = batch, model(batch[0]).mT
        if by_hand:
            return (
                F.cross_entropy(logits, words, reduction="none") * counted
            ).sum() / counted.sum()
        return F.cross_entropy(logits, words.where(counted, 0), ignore_index=0)

    return Workload(nn.Embedding(8, 8), batch, loss)
