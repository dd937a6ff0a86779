"""One rank's model, data and step, put together from a spec."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from orchestrator.core.spec import Spec
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.device import Stepping, T
from orchestrator.runtime.builder import build
from orchestrator.runtime.model import assembly
from orchestrator.runtime.model.feed import Data, Feed, to_device
from orchestrator.runtime.model.prefetch import Prefetched
from orchestrator.runtime.parallel.mesh import ParallelDims, set_current_dims


class Trainer:
    def __init__(
        self,
        spec: Spec,
        device: torch.device,
        source: assembly.Source | None = None,
        *,
        always_seed: bool = False,
    ) -> None:
        self.spec, self.device = spec, device
        self.dims = ParallelDims(spec, device.type)
        set_current_dims(self.dims)
        built = build(spec, self.dims, device, source)
        self.step, self.layout, self.shards = built.step, built.layout, built.shards
        self.workload = built.layout.workload
        self.recipe = self.step.recipe
        self.step.before_micro_batch = self.seed_micro_batch
        self.model, self.optimizer = self.recipe.model, self.recipe.optimizer
        self.schedule = built.optimization.schedule()
        self.optimization = built.optimization
        first = self.dims.position["data"] * spec.accumulation
        self.own_micro_batches = range(first, first + spec.accumulation)
        self._generators = seeds.generators(device)
        self.data = Data(self.workload, spec, self.own_micro_batches)
        # The ranks of a replica must draw alike, also if the model begins to draw later.
        self._may_stop_seeding = not always_seed and spec.ranks_per_replica == 1
        self.seeds_libraries = True
        # Of the latest micro-batch: its place in the global batch, and its seed.
        self.micro_batch = self.seed = 0
        self.steps_taken = 0

    @cached_property
    def feed(self) -> Feed:
        return self._ahead(self.new_feed())

    def _ahead(self, feed: Feed) -> Feed:
        return Prefetched(feed, self.device) if self.spec.loader.prefetch else feed

    def new_feed(self, start: int = 0) -> Feed:
        """This replica's data, from that step on."""
        feed = self.data.feed()
        feed.skip(start)
        return feed

    @contextlib.contextmanager
    def rewound(self, step: int) -> Iterator[None]:
        """Feeds the batches from `step` again. The schedule waits, since it may have an end."""
        place = self.feed, self.steps_taken, self.schedule
        self.feed, self.steps_taken, self.schedule = self._ahead(self.new_feed(step)), step, None
        try:
            yield
        finally:
            self.feed, self.steps_taken, self.schedule = place

    def advance(self) -> Any:
        """The next step, all of it: data, model, optimizer and schedule."""
        result = self.compute(self.feed.take(self.steps_taken))
        self.finish_step()
        return result

    def drive(self, instrument: Stepping[T], steps: int) -> T:
        """Takes the `steps` that it asks for, on batches that are made ahead."""
        self.feed.prepare(range(self.steps_taken, self.steps_taken + steps))
        try:
            while True:
                next(instrument)
                self.advance()
        except StopIteration as end:
            return end.value
        finally:
            instrument.close()

    def compute(self, batches: Sequence[Any]) -> Any:
        return self.layout.run(self.step, [to_device(batch, self.device) for batch in batches])

    def finish_step(self) -> None:
        if self.schedule:
            self.optimization.step_schedule(self.schedule)
        if self._may_stop_seeding:  # seeding what never draws would only add to the step time
            from_torch, self.seeds_libraries = self.has_drawn()
            if not (from_torch or self.seeds_libraries):
                self.step.before_micro_batch = None
        self._may_stop_seeding = False
        self.steps_taken += 1

    def zero_grad(self) -> None:
        self.step.zero_grad()

    def has_drawn(self) -> tuple[bool, bool]:
        """Whether the last micro-batch drew from torch, and whether from Python or NumPy."""
        return any(map(seeds.has_drawn, self._generators)), seeds.libraries_have_drawn(self.seed)

    def seed_of(self, position: int) -> int:
        place = self.steps_taken, self.own_micro_batches[position]
        return seeds.derive("model", self.spec.seed, *place)

    def seed_micro_batch(self, position: int) -> None:
        """Dropout then does not depend on how micro-batches are divided among ranks."""
        self.micro_batch, self.seed = self.own_micro_batches[position], self.seed_of(position)
        for generator in self._generators:
            generator.manual_seed(self.seed)
        if self.seeds_libraries:
            seeds.seed_libraries(self.seed)
