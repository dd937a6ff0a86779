"""One rank's model, data and step, put together from a spec."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.core.spec import Spec
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.device import is_accelerator
from orchestrator.runtime.capture.step import Step, mean, step_for
from orchestrator.runtime.model import assembly
from orchestrator.runtime.model.feed import Feed, feed_for, to_device
from orchestrator.runtime.parallel.layout import Layout
from orchestrator.runtime.parallel.mesh import ParallelDims, set_current_dims
from orchestrator.runtime.parallel.rules import split_dims
from orchestrator.runtime.parallel.step import ShardedStep
from orchestrator.runtime.parallel.weights import Weights


class Trainer:
    def __init__(self, spec: Spec, device: torch.device, *, always_seed: bool = False) -> None:
        self.spec, self.device, self.always_seed = spec, device, always_seed
        self.dims = ParallelDims(spec, device.type)
        set_current_dims(self.dims)
        # Both are None where each rank holds a whole model.
        self.layout: Layout | None = None
        self.shards: Weights | None = None
        self.step = self._laid_out() if spec.sharded else self._whole()
        self.recipe = self.step.recipe
        self.step.before_micro_batch = self._seed_micro_batch
        self.model, self.optimizer = self.recipe.model, self.recipe.optimizer
        self.schedule = assembly.build_schedule(spec, self.optimizer)
        first = self.dims.position["data"] * spec.accumulation
        self.own_micro_batches = range(first, first + spec.accumulation)
        self.feed = self.new_feed()
        self._generators = seeds.generators(device)
        self.steps_taken = 0

    @property
    def returns_loss(self) -> bool:
        return assembly.forward_of(self.workload, self.spec) is self.workload.loss

    def new_feed(self) -> Feed:
        """This replica's data, from step 0."""
        return feed_for(
            self.workload, self.spec, self.own_micro_batches, pin=is_accelerator(self.device)
        )

    @contextlib.contextmanager
    def rewound(self, step: int) -> Iterator[None]:
        """Feeds the batches from `step` again. The schedule waits, since it may have an end."""
        place = self.feed, self.steps_taken, self.schedule
        self.feed, self.steps_taken, self.schedule = self.new_feed(), step, None
        for earlier in range(step):
            self.feed.take(earlier)
        try:
            yield
        finally:
            self.feed, self.steps_taken, self.schedule = place

    def advance(self) -> Any:
        """The next step, all of it: data, model, optimizer and schedule."""
        result = self.compute(self.feed.take(self.steps_taken))
        self.finish_step()
        return result

    def compute(self, batches: list[Any]) -> Any:
        if self.device.type != "cpu":
            batches = [to_device(batch, self.device) for batch in batches]
        result = self.step(*batches)
        return mean(result) if isinstance(result, list) and self.returns_loss else result

    def finish_step(self) -> None:
        if self.schedule:
            self.schedule.step()
        if self.steps_taken == 0 and not self.always_seed and not self.has_drawn():
            self.step.before_micro_batch = None  # seeding would only add to the step time
        self.steps_taken += 1

    def zero_grad(self) -> None:
        self.step.zero_grad()

    def has_drawn(self) -> bool:
        """Whether the last micro-batch drew random numbers."""
        return any(map(seeds.has_drawn, self._generators))

    def _whole(self) -> Step:
        spec = self.spec
        self.workload = assembly.build_whole(spec)
        model = self.workload.model.to(self.device)
        if rules := spec.parallel.get("rules"):  # unused here, but a mistake in them is a mistake
            split_dims(model, rules, 1)
        group = dist.group.WORLD if spec.replicas > 1 else None
        recipe = assembly.build_recipe(spec, self.workload, model.parameters(), group)
        return step_for(recipe)

    def _laid_out(self) -> Step:
        self.layout = Layout(self.spec, self.dims, self.device)
        self.workload = self.layout.workload
        self.shards = Weights(self.layout, use_ddp=True)
        return ShardedStep(self.layout, self.shards)

    def _seed_micro_batch(self, position: int) -> None:
        """Dropout then does not depend on how micro-batches are divided among ranks."""
        seed = seeds.derive(
            "model", self.spec.seed, self.steps_taken, self.own_micro_batches[position]
        )
        for generator in self._generators:
            generator.manual_seed(seed)
