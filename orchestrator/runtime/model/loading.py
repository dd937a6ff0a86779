"""The user's dataset or loader as an endless series of batches, each with a seed of its own."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.spec import LoaderOptions
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import loader_with

_HOST = torch.device("cpu")
# A sampler draws from generators that are seeded for it once in so many batches.
_READ_AHEAD = 64
# For each worker, as in torch.
_BARE = "is_around_a_bare_dataset"
_BATCHES_AHEAD = 2

# A batch's number in the series, and what the sampler gave for it.
Order = Iterator[tuple[int, Any]]


def bare_loader(dataset: Any, *, pinned: bool = False) -> DataLoader[Any]:
    """For a dataset that came without one."""
    loader = DataLoader(dataset, drop_last=True, pin_memory=pinned)
    setattr(loader, _BARE, True)
    return loader


def loader_changes(loader: DataLoader[Any], options: LoaderOptions) -> dict[str, Any]:
    """The attributes that give a loader these options."""
    changes: dict[str, Any] = {}
    if options.pin_memory is not None:
        if options.pin_memory and not torch.accelerator.is_available():
            raise InvalidTrial("loader.pin_memory=true has no effect without a GPU")
        changes["pin_memory"] = options.pin_memory
    if (workers := options.workers) is None or workers == loader.num_workers:
        return changes
    if isinstance(loader.dataset, IterableDataset):
        raise InvalidTrial(
            f"loader.workers={workers} could change what {type(loader.dataset).__name__} yields, "
            "since each worker reads its own copy of an IterableDataset"
        )
    if not workers:
        changes |= {"persistent_workers": False, "multiprocessing_context": None, "timeout": 0}
    ahead = (loader.prefetch_factor or _BATCHES_AHEAD) if workers else None
    return changes | {"num_workers": workers, "prefetch_factor": ahead}


class Loader:
    """All of the user's loader stays, but for its batch size where it has one."""

    def __init__(self, data: Any, size: int, seed: int) -> None:
        self._loader: Any = data if isinstance(data, DataLoader) else bare_loader(data)
        self._is_bare = hasattr(self._loader, _BARE)
        self._size, self._seed = size, seed
        self.has_workers = self._loader.num_workers > 0
        self.notes: dict[str, None] = {}
        # It has no sampler through which batches could be chosen.
        self.is_stream = isinstance(self._loader.dataset, IterableDataset)
        # Why `size` does not apply, if it does not.
        self.own_batches: str | None = None
        if self._loader.batch_sampler is None:
            self.own_batches = "the DataLoader has batch_size=None"
        elif type(self._loader.batch_sampler) is not BatchSampler:
            self.own_batches = "the DataLoader has a batch_sampler of its own"

    def check_subclass(self) -> None:
        """Finds out whether its `__iter__` goes by its sampler."""
        if self.is_stream or type(self._loader).__iter__ is DataLoader.__iter__:
            return
        sampler = _Sampler(self.order(), self._loader)
        next(iter(self._with_sampler(sampler)), None)
        if not sampler.was_read:
            self.is_stream = True
            self.own_batches = f"{type(self._loader).__name__} does not go by its sampler"

    def order(self) -> Order:
        return enumerate(itertools.chain.from_iterable(map(self._epoch, itertools.count())))

    def load(self, order: Order) -> Iterator[tuple[Any, int | None]]:
        """Each batch, with its samples if its indices tell them. Workers start at once."""
        ours, theirs = itertools.tee(order)
        if self.has_workers:
            theirs = ((n, _SeedsItsWorker(self._seed_of(n), indices)) for n, indices in theirs)
        loader = self._with_sampler(_Sampler(theirs, self._loader))
        batches = self._passes(loader, iter(loader))
        is_batched = self._loader.batch_sampler is not None

        def take(number: int, indices: Any) -> tuple[Any, int | None]:
            seeds.seed_host(self._seed_of(number))
            return next(batches), len(indices) if is_batched else None

        return itertools.starmap(take, ours)

    def stream(self) -> Iterator[tuple[Any, int | None]]:
        """As `load`, for a stream."""
        settings: dict[str, Any] = {"generator": torch.Generator().manual_seed(self._seed)}
        if not self.own_batches:
            batches_of = BatchSampler(self._loader.sampler, self._size, drop_last=True)
            settings |= {"batch_sampler": batches_of, "batch_size": self._size, "drop_last": True}
        batches = self._passes(loader_with(self._loader, **settings))
        for number in itertools.count():
            seeds.seed_host(self._seed_of(number))
            yield next(batches), None if self.own_batches else self._size

    def sample(self) -> Any:
        """Some batch. It starts no worker, and reads no sampler that it can do without."""
        own = self._loader
        plain = Loader(loader_with(own, num_workers=0, pin_memory=False), self._size, self._seed)
        if self.is_stream:
            return next(plain.stream())[0]
        if self.own_batches:
            return next(plain.load(plain.order()))[0]
        indices = [index % len(own.dataset) for index in range(self._size)]
        return next(plain.load(itertools.repeat((0, indices))))[0]

    def _seed_of(self, number: int) -> int:
        return seeds.derive("batch", self._seed, number)

    def _with_sampler(self, sampler: "_Sampler") -> DataLoader[Any]:
        settings: dict[str, Any] = {"generator": torch.Generator().manual_seed(self._seed)}
        settings["sampler" if self._loader.batch_sampler is None else "batch_sampler"] = sampler
        if not self.own_batches:
            settings["batch_size"] = self._size
        return loader_with(self._loader, **settings)

    def _passes(self, loader: DataLoader[Any], first: Iterable[Any] | None = None) -> Iterator[Any]:
        for epoch in itertools.count():
            _set_epoch(loader.dataset, epoch)
            is_empty = True
            for batch in loader if epoch or first is None else first:
                is_empty = False
                yield batch
            if is_empty:
                raise self._too_few()

    def _epoch(self, epoch: int) -> Iterator[Any]:
        indices, is_empty = self._indices(epoch), True
        for start in itertools.count():
            with seeds.preserved(_HOST, host_too=True):
                seeds.seed_host(seeds.derive("order", self._seed, epoch, start))
                ahead = list(itertools.islice(indices, _READ_AHEAD))
            if not ahead:
                break
            is_empty = False
            yield from ahead
        if is_empty:
            raise self._too_few()

    def _indices(self, epoch: int) -> Iterator[Any]:
        loader = self._loader
        if self.own_batches:
            own = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            yield from _for_epoch(own, epoch)
            return
        sampler = loader.batch_sampler.sampler
        if self._is_bare or _only_shuffles(sampler):
            generator = torch.Generator().manual_seed(seeds.derive(self._seed, epoch))
            count = len(loader.dataset if self._is_bare else sampler)
            sampler = map(int, torch.randperm(count, generator=generator).numpy())
        for indices in BatchSampler(_for_epoch(sampler, epoch), self._size, drop_last=False):
            if len(indices) == self._size:
                yield indices
            elif not loader.batch_sampler.drop_last:
                note = f"each epoch's last batch is left out: it has {len(indices)} samples"
                self.notes[f"{note}, not batch_size={self._size}"] = None

    def _too_few(self) -> InvalidTrial:
        if self.own_batches:
            return InvalidTrial("the DataLoader gives no batch")
        if self.is_stream or not isinstance(sampler := self._loader.batch_sampler.sampler, Sized):
            return InvalidTrial(f"the dataset has fewer than batch_size={self._size} samples")
        return InvalidTrial(f"batch_size={self._size}, but the dataset has {len(sampler)} samples")


class _Sampler:
    def __init__(self, order: Order, replaced: DataLoader[Any]) -> None:
        self._order, self._replaced, self.was_read = order, replaced, False

    def __iter__(self) -> Iterator[Any]:
        for _, indices in self._order:
            self.was_read = True
            yield indices

    def __len__(self) -> int:
        """For a subclass that counts its batches."""
        return len(self._replaced)


class _SeedsItsWorker(list[Any]):
    """Arrives in a worker as the plain indices, having seeded it: the dataset needs no wrapper."""

    def __init__(self, seed: int, indices: Any) -> None:
        super().__init__(indices if isinstance(indices, list) else ())
        self._arguments = seed, indices

    def __reduce__(self) -> Any:
        return _arrive, self._arguments


def _arrive(seed: int, indices: Any) -> Any:
    seeds.seed_host(seed)
    return indices


def _only_shuffles(sampler: Any) -> bool:
    if type(sampler) is not RandomSampler:
        return False
    return not (
        sampler.replacement or sampler.generator or len(sampler) != len(sampler.data_source)
    )


def _for_epoch(sampler: Any, epoch: int) -> Any:
    _set_epoch(sampler, epoch)
    _set_epoch(getattr(sampler, "sampler", None), epoch)
    if isinstance(own := getattr(sampler, "generator", None), torch.Generator):
        # The user's generator stays as it is, so that the same batches can be had again.
        sampler = copy.copy(sampler)
        sampler.generator = own.clone_state()
        if epoch:
            sampler.generator.manual_seed(seeds.derive(own.initial_seed(), epoch))
    return sampler


def _set_epoch(holder: Any, epoch: int) -> None:
    if hasattr(holder, "set_epoch"):
        holder.set_epoch(epoch)
