"""A user's loader, as a series of batches."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.model.batches import digest_of, samples_in
from orchestrator.runtime.model.loading import Loader

ROWS = torch.arange(24)


def batches(source, count, size=4):
    loader = Loader(source, size, seed=0)
    loader.check_subclass()
    series = loader.stream() if loader.is_stream else loader.load(loader.order())
    return loader, [batch.tolist() for batch, _ in itertools.islice(series, count)]


@given(st.sets(st.integers(0, 23), min_size=4), st.integers(1, 4))
def test_a_sampler_decides_the_samples_and_each_epoch_has_each_once(chosen, size):
    source = data.DataLoader(ROWS, batch_size=7, sampler=data.SubsetRandomSampler(sorted(chosen)))
    count = len(chosen) // size
    loader, found = batches(source, 2 * count, size)
    for epoch in (found[:count], found[count:]):
        samples = list(itertools.chain(*epoch))
        assert len(set(samples)) == count * size and set(samples) <= chosen
    assert bool(loader.notes) == bool(len(chosen) % size)
    assert batches(source, 2 * count, size)[1] == found


def test_a_loader_that_does_not_shuffle_keeps_its_order():
    assert batches(data.DataLoader(ROWS), 7)[1] == [*ROWS.view(6, 4).tolist(), [0, 1, 2, 3]]


def test_a_samplers_own_generator_gives_its_order_again_and_again():
    def source():
        return data.DataLoader(ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(5))

    plain = data.RandomSampler(ROWS, generator=torch.Generator().manual_seed(5))
    found = batches(own := source(), 12)[1]
    assert list(itertools.chain(*found[:6])) == list(plain)
    assert found[:6] != found[6:] and batches(own, 12)[1] == found


def test_each_epoch_is_told_to_the_sampler():
    sampler = data.DistributedSampler(ROWS, num_replicas=1, rank=0)
    found = batches(data.DataLoader(ROWS, sampler=sampler), 12)[1]
    sampler.set_epoch(1)
    assert list(itertools.chain(*found[6:])) == list(sampler)


def test_a_subclass_keeps_its_own_iteration():
    class Doubling(data.DataLoader):
        def __init__(self, factor):
            super().__init__(ROWS)
            self.factor = factor

        def __iter__(self):
            return (self.factor * batch for batch in super().__iter__())

    loader, found = batches(Doubling(2), 2)
    assert (loader.own_batches, found) == (None, [[0, 2, 4, 6], [8, 10, 12, 14]])
    assert Loader(Doubling(3), 2, 0).sample().tolist() == [0, 3]


def test_a_subclass_that_ignores_its_sampler_is_a_stream():
    class Sliced(data.DataLoader):
        def __iter__(self):
            return iter(self.dataset.split(12))

    loader, found = batches(Sliced(ROWS), 3)
    assert "Sliced does not go by its sampler" in loader.own_batches
    assert [batch[0] for batch in found] == [0, 12, 0]


def test_too_few_samples_are_named():
    with pytest.raises(InvalidTrial, match="batch_size=4, but the dataset has 3 samples"):
        batches(data.DataLoader(ROWS, sampler=[0, 1, 2]), 1)


def test_a_digest_sees_values_and_not_their_container_or_layout():
    table = torch.arange(6.0).view(2, 3)
    assert digest_of({"x": table, "n": ["a"]}) == digest_of({"x": table.T.clone().T, "n": ["a"]})
    others = [{"x": table, "n": ["b"]}, {"x": table + 1, "n": ["a"]}, {"x": table, "n": ["a"]}]
    assert len(set(map(digest_of, others))) == 3


def test_samples_are_the_length_that_most_tensors_have():
    assert samples_in({"table": torch.ones(9), "x": torch.ones(5, 2), "y": torch.ones(5)}) == 5
