"""Other samples than one rank would train on."""

import itertools

import torch
from torch.utils.data import DataLoader, TensorDataset

from orchestrator import Workload
from orchestrator.runtime.model.feed import Data, Generated

from .registry import TWO_RANKS, Net, classifier, cross_entropy, fault, in_the_trial, points, wrap


def _loaded():
    rows = TensorDataset(*points(256, torch.Generator().manual_seed(0)))
    return Workload(Net(), loss=cross_entropy, data=DataLoader(rows, shuffle=True))


@fault(**TWO_RANKS)
def replicas_load_the_same_batches():
    Data._share = lambda data, every: every
    return _loaded()


@fault(**TWO_RANKS)
def loader_skips_batches():
    if in_the_trial():
        wrap(Data, "_share", lambda plain, *args: itertools.islice(plain(*args), 0, None, 2))
    return _loaded()


@fault(**TWO_RANKS)
def own_generator_starts_alike():
    own = torch.Generator().manual_seed(0)
    return classifier(batch=lambda size, rng: points(size, own))


@fault(**TWO_RANKS)
def one_batch_for_every_step():
    if in_the_trial():
        wrap(Generated, "_draw", lambda plain, feed, step, index: plain(feed, 0, index))
    return classifier()


@fault(**TWO_RANKS)
def labels_out_of_step():
    def batch(size, rng):
        features, labels = points(size, rng)
        return features, labels.roll(1) if in_the_trial() else labels

    return classifier(batch=batch)
