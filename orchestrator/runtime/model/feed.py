"""Each step's micro-batches. Micro-batch j of step k is the same whichever rank runs it."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar, cast

import torch

from orchestrator.core.errors import InvalidTrial
from orchestrator.core.spec import Spec
from orchestrator.core.workload import Workload
from orchestrator.runtime.backend import distributed, seeds
from orchestrator.runtime.backend.torch_private import real_tensors
from orchestrator.runtime.backend.trees import Tree, map_tensors
from orchestrator.runtime.model.batches import digest_of
from orchestrator.runtime.model.loading import Loader

_MOST_PREPARED_BYTES = 2**29
T = TypeVar("T")


class Feed(Protocol):
    # Seconds that `take` has spent waiting for a loader.
    waited: float
    # In each of the micro-batches last taken; None where only the batch itself can tell.
    samples: list[int | None]

    def prepare(self, steps: range) -> int:
        """Does untimed work ahead for the first of `steps`; returns for how many."""

    def skip(self, steps: int) -> None: ...

    def take(self, step: int) -> list[Any]:
        """This replica's micro-batches, on the host. Steps are taken in order."""


class Data:
    """Makes one replica's feeds. All ranks make their first together."""

    def __init__(self, workload: Workload, spec: Spec, own: range) -> None:
        """`own` is this replica's share of a step's micro-batches."""
        self._workload, self._spec, self._own = workload, spec, own
        self.loader = None if workload.batch else Loader(workload.data, spec.batch_size, spec.seed)
        # Whether each replica gets other batches from the user's code, so that it needs them all.
        self.divides_itself = False
        self._is_examined = False

    def feed(self) -> Feed:
        if (loader := self.loader) is None:
            return Generated(self._workload, self._spec, self._own)
        is_first, self._is_examined = not self._is_examined, True
        if is_first:
            loader.check_subclass()
        series: Iterator[Any] = loader.stream() if loader.is_stream else loader.order()
        if is_first and self._spec.world_size > 1:
            first = next(series)
            series = itertools.chain([first], series)
            self.divides_itself = self._examine(loader, first)
        series = series if self.divides_itself else self._share(series)
        return Loaded(series if loader.is_stream else loader.load(series), len(self._own))

    def _share(self, every: Iterator[T]) -> Iterator[T]:
        per_step = self._spec.accumulation * self._spec.replicas
        return (item for n, item in enumerate(every) if n % per_step in self._own)

    def _examine(self, loader: Loader, first: Any) -> bool:
        """Whether the data depends on the rank, by what each gets first."""
        again: Callable[[], Any]
        if loader.is_stream:
            batch, again = first[0], lambda: next(loader.stream())[0]
        elif self._differs(digest_of(first)):
            return True
        else:
            again = lambda: next(loader.load(itertools.repeat(first)))[0]  # noqa: E731
            batch = again()
        if not self._differs(digest := digest_of(batch)):
            return False
        if all(distributed.gathered(digest_of(again()) == digest)):
            return True
        if loader.is_stream:
            note = (
                "the stream differs each time, so it is unknown whether it divides itself by rank"
            )
            loader.notes[f"{note}; each replica keeps only its share of what it reads"] = None
        return False

    def _differs(self, digest: str) -> bool:
        found = set(distributed.gathered((self._own.start, digest)))
        if len(found) > self._spec.replicas:
            raise InvalidTrial(
                "the ranks of one replica need the same batches, and the data gives them different "
                'ones; divide it by current_mesh()["data"] in place of the rank, and seed any '
                "generator of its own"
            )
        return len({digest for _, digest in found}) > 1


def sample_batch(workload: Workload, size: int) -> Any:
    """Some batch of that size, with no loader's workers started."""
    if workload.batch:
        return workload.batch(size, torch.Generator().manual_seed(0))
    # A loader reads its seed from a tensor, which cannot be a plan's fake one.
    with real_tensors(), seeds.preserved(torch.device("cpu"), host_too=True):
        return Loader(workload.data, size, 0).sample()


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

    def __init__(self, workload: Workload, spec: Spec, own: range) -> None:
        self._make, self._spec, self._own = cast(Any, workload.batch), spec, own
        self.samples: list[int | None] = [spec.batch_size] * len(own)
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
        return map_tensors(torch.Tensor.pin_memory, batch) if self._spec.on_gpus else batch


class Loaded:
    """Waiting for the user's loader is part of a step."""

    def __init__(self, batches: Iterator[tuple[Any, int | None]], per_step: int) -> None:
        self.waited = 0.0
        self.samples: list[int | None] = []
        self._batches, self._per_step = batches, per_step

    def prepare(self, steps: range) -> int:
        return len(steps)

    def skip(self, steps: int) -> None:
        for step in range(steps):
            self.take(step)

    def take(self, step: int) -> list[Any]:
        start = time.perf_counter()
        taken = list(itertools.islice(self._batches, self._per_step))
        self.waited += time.perf_counter() - start
        self.samples = [samples for _, samples in taken]
        return [batch for batch, _ in taken]
