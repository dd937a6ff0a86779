"""Each step's micro-batches. Micro-batch j of step k is the same whichever rank runs it."""

import itertools
import time
from collections.abc import Iterator, Sized
from typing import Any, Protocol, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.trees import Tree, map_tensors

_MOST_PREPARED_BYTES = 2**29
_LOADER_SETTINGS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
)


class Feed(Protocol):
    # Seconds that `take` has spent waiting for a loader.
    waited: float

    def prepare(self, steps: range) -> int:
        """Does untimed work ahead for the first of `steps`; returns for how many."""

    def skip(self, steps: int) -> None: ...

    def take(self, step: int) -> list[Any]:
        """This replica's micro-batches, on the host. Steps are taken in order."""


def feed_for(workload: Workload, spec: Spec, own: range, *, pin: bool) -> Feed:
    """`own` is this replica's share of a step's micro-batches."""
    return Generated(workload, spec, own, pin) if workload.batch else Loaded(workload, spec, own)


def sample_batch(workload: Workload, size: int) -> Any:
    """Some batch of that size, with no loader's workers started."""
    if workload.batch:
        return workload.batch(size, torch.Generator().manual_seed(0))
    data: Any = workload.data
    is_loader = isinstance(data, DataLoader)
    dataset, collate = (data.dataset, data.collate_fn) if is_loader else (data, default_collate)
    if isinstance(dataset, IterableDataset):
        return collate(list(itertools.islice(dataset, size)))
    return collate([dataset[index % len(dataset)] for index in range(size)])


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    tree = Tree(batch)
    return tree.rebuilt(
        [tensor.to(device, non_blocking=True) for tensor in tree.tensors],
        [value.to(device) if hasattr(value, "to") else value for value in tree.values],
    )


class Generated:
    """Synthetic data is made ahead of the clock: drawing it is no part of real training."""

    waited = 0.0

    def __init__(self, workload: Workload, spec: Spec, own: range, pin: bool) -> None:
        self._make, self._spec, self._own, self._pin = cast(Any, workload.batch), spec, own, pin
        self._prepared: dict[int, list[Any]] = {}

    def prepare(self, steps: range) -> int:
        held = 0
        for count, step in enumerate(steps, 1):
            self._prepared[step] = self.take(step)
            held += sum(tensor.nbytes for tensor in Tree(self._prepared[step]).tensors)
            if held >= _MOST_PREPARED_BYTES:
                return count
        return len(steps)

    def skip(self, steps: int) -> None:
        """Any step can be drawn at once."""

    def take(self, step: int) -> list[Any]:
        return self._prepared.pop(step, None) or [self._draw(step, index) for index in self._own]

    def _draw(self, step: int, index: int) -> Any:
        # For a function that ignores its generator.
        seeds.seed_host(seeds.derive("global", self._spec.seed, step, index))
        generator = torch.Generator().manual_seed(seeds.derive(self._spec.seed, step, index))
        batch = self._make(self._spec.batch_size, generator)
        return map_tensors(torch.Tensor.pin_memory, batch) if self._pin else batch


class Loaded:
    """The user's dataset, with their loader's workers and collation but our order and size."""

    def __init__(self, workload: Workload, spec: Spec, own: range) -> None:
        self.waited = 0.0
        self._spec, self._own = spec, own
        self._per_step = spec.accumulation * spec.replicas
        dataset: Any = workload.data
        settings = {"generator": torch.Generator().manual_seed(spec.seed)}
        if isinstance(dataset, DataLoader):
            if dataset.batch_sampler is None:
                raise InvalidTrial("the DataLoader has batch_size=None, so batch_size cannot apply")
            settings |= {name: getattr(dataset, name) for name in _LOADER_SETTINGS}
            dataset = dataset.dataset
        self._batches = self._load(dataset, settings)

    def prepare(self, steps: range) -> int:
        return len(steps)

    def skip(self, steps: int) -> None:
        for step in range(steps):
            self.take(step)

    def take(self, step: int) -> list[Any]:
        start = time.perf_counter()
        batches = [next(self._batches) for _ in self._own]
        self.waited += time.perf_counter() - start
        return batches

    def _load(self, dataset: Any, settings: dict[str, Any]) -> Iterator[Any]:
        if isinstance(dataset, IterableDataset):
            loader = DataLoader(dataset, self._spec.batch_size, drop_last=True, **settings)
            return self._share(self._epochs(loader))
        return iter(
            DataLoader(dataset, batch_sampler=self._share(self._order(dataset)), **settings)
        )

    def _share(self, every: Iterator[Any]) -> Iterator[Any]:
        return (item for n, item in enumerate(every) if n % self._per_step in self._own)

    def _order(self, dataset: Sized) -> Iterator[list[int]]:
        size = self._spec.batch_size
        if len(dataset) < size:
            raise InvalidTrial(f"batch_size={size}, but the dataset has {len(dataset)} samples")
        for epoch in itertools.count():
            generator = torch.Generator().manual_seed(seeds.derive(self._spec.seed, epoch))
            order = torch.randperm(len(dataset), generator=generator)
            for start in range(0, len(dataset) - size + 1, size):
                yield order[start : start + size].tolist()

    def _epochs(self, loader: DataLoader[Any]) -> Iterator[Any]:
        while True:
            empty = True
            for batch in loader:
                empty = False
                yield batch
            if empty:
                raise InvalidTrial(
                    f"the dataset has fewer than batch_size={loader.batch_size} samples"
                )
