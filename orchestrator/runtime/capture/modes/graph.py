"""capture=graph and capture=fused: the whole step, recorded and replayed.

A micro-batch's forward and backward are one graph and the update is another. Guards and hooks come
between them, and one update serves every shape of batch and any number of micro-batches.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from orchestrator.runtime.backend.autograd import leaves_in, nodes_behind
from orchestrator.runtime.backend.torch_private import (
    ACCUMULATION_HOOKS,
    foreach_div_,
    hooks_registered,
)
from orchestrator.runtime.backend.trees import Tree
from orchestrator.runtime.capture.graphs.replays import Writes
from orchestrator.runtime.capture.modes.ddp import (
    check_same_parameters,
    start_from_the_same_weights,
)
from orchestrator.runtime.capture.modes.overlap import Overlap, summing
from orchestrator.runtime.capture.modes.replayed import ReplayedStep
from orchestrator.runtime.capture.modes.sharded import ShardedGraphStep
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.capture.recording.recording import Recording
from orchestrator.runtime.capture.step import Step, mean
from orchestrator.runtime.capture.update.captured import CapturedUpdate
from orchestrator.runtime.capture.update.static import StaticUpdate
from orchestrator.runtime.flops.counter import is_counting
from orchestrator.runtime.model.recipe import Recipe


class _Reach(NamedTuple):
    """Where a backward pass arrives."""

    # Positions among the optimizer's trained parameters.
    trained: tuple[int, ...]
    # Positions among the other leaves, and among the batch's tensors. Their gradients are returned.
    others: tuple[int, ...]
    batch: tuple[int, ...]


class GraphStep(ReplayedStep):
    update: CapturedUpdate

    def __init__(self, recipe: Recipe, *, compiled: bool) -> None:
        super().__init__(recipe, compiled=compiled)
        start_from_the_same_weights(recipe, model_too=True)
        reduce = None if recipe.group is None else self._all_reduce
        self.update = CapturedUpdate(recipe, self._graphs, reduce)
        self._trained: list[Tensor] = []
        # Leaves that this optimizer does not train, such as a GAN's other network.
        self._others: dict[Tensor, int] = {}
        self._hooked, self._hooks_seen = False, 0
        self._agreed: list[Tensor] | None = None
        self._overlap: Overlap | None = None

    @property
    def captures(self) -> int:
        # The first update is made along with the first graph.
        return super().captures + max(0, self.update.captures - 1)

    def _train(self, batches: Sequence[Any]) -> Tensor:
        self._begin("replay")
        update, count = self.update, len(batches)
        if update.begin_step(weights_may_have_changed=self._replays.follow()):
            self._replays.clear()
        if update.static is None:
            self._trained, own = self.recipe.trained(), set(self.recipe.model.parameters())
            if set(self._agreed or ()) != set(self._trained):
                self._overlap = None  # its buckets are of other parameters
            self._outside[:] = [weight for weight in self.recipe.held() if weight not in own]
        if self._hooked or update.static is None or self._hooks_seen != hooks_registered():
            self._hooks_seen = hooks_registered()
            self._hooked = any(map(ACCUMULATION_HOOKS, self._trained))
        if self._hooked and update.static is not None:
            update.static.attach()
        losses, reached = [], set[int]()
        with torch.no_grad():
            if count > 1 and update.static is not None:
                update.static.zero()
            for position, batch in enumerate(batches):
                self._begin_micro_batch(position)
                loss, reach = self._micro_batch(batch, count)
                losses.append(loss)
                reached.update(reach.trained)
                if self._hooked:
                    reached -= self._run_hooks(reach)
            if self._hooked and self.recipe.replicas > 1:  # they were to see this rank's own
                foreach_div_(cast(StaticUpdate, update.static).gradients, self.recipe.replicas)
            if self._overlap and not self._overlaps(count > 1):
                self._all_reduce()
            update.finish_step(self._unreached(reached), self.before_update)
        return mean(losses)

    def _micro_batch(self, batch: Any, count: int) -> tuple[Tensor, _Reach]:
        tree = Tree(batch)
        shares = count * (1 if self._hooked else self.recipe.replicas)
        backward = partial(self._backward, shares, count > 1)
        if is_counting():
            loss, gradients, reach = backward(batch)
        else:
            try:
                writes = Writes(self._outboxes, self._adopt, adds=count > 1)
                form, (loss, *gradients) = self._replays.run(backward, tree, shares, writes)
            except Hazard as hazard:
                raise self._refusal(hazard, batch) from None
            reach = form.values[-1]
        if gradients:
            self._hand_over(reach, gradients, tree)
        return loss.clone(), reach

    def _backward(self, shares: int, add: bool, batch: Any) -> tuple[Tensor, list[Tensor], _Reach]:
        # Before the loss runs, since it may ask for a gradient of the batch for its own use.
        given = {t: location for location, t in enumerate(Tree(batch).tensors) if t.requires_grad}
        trained = {parameter: position for position, parameter in enumerate(self._trained)}
        with torch.enable_grad():
            loss = scaled = self._forward(batch)
            if shares > 1:
                scaled = scaled / shares
            scaled = self.update.scaled(scaled)
            leaves = leaves_in(nodes_behind([scaled]))
            others = [p for p in leaves if p not in trained and self._outlives_the_step(p)]
            overlap = self._overlaps(add)
            with summing(overlap) as sums:
                found = self._gradients(scaled, [*trained, *others, *given])
        found |= sums
        own = {parameter: found.pop(parameter) for parameter in trained if parameter in found}
        static = self.update.static
        fits = static is not None and own.keys() <= set(static.parameters)
        if not fits and is_counting():  # no recording will be adopted
            static, fits = self.update.hold(own), True
            self._replays.clear()
        if static is not None and fits:
            static.receive(own, add=add)
        reach = _Reach(
            tuple(trained[parameter] for parameter in own),
            tuple(self._others.setdefault(p, len(self._others)) for p in others if p in found),
            tuple(given[tensor] for tensor in given if tensor in found),
        )
        return loss.detach(), list(found.values()), reach

    def _overlaps(self, adds: bool) -> Overlap | None:
        """Not if gradients are accumulated first, or hooks have to see this rank's own."""
        return None if adds or self._hooked else self._overlap

    def _outlives_the_step(self, leaf: Tensor) -> bool:
        return isinstance(leaf, nn.Parameter) or self._replays.changes.watch.has(leaf)

    def _outboxes(self) -> list[Tensor]:
        return self.update.static.outboxes if self.update.static else []

    def _adopt(self, recording: Recording) -> bool:
        """Makes room in the update for the gradients that this recording computes."""
        reached = [self._trained[position] for position in recording.result.values[-1].trained]
        static = self.update.static
        if static is not None and set(reached) == set(static.parameters):
            return True
        if static is not None:
            self._check_may_vary(recording)
            if set(reached) <= set(static.parameters):
                return True
        elif self._agreed is None or set(self._agreed) != set(self._trained):
            group, options = self.recipe.group, self.recipe.parallel
            check_same_parameters(group, recording.result.values[-1].trained)
            self._overlap = Overlap.if_worthwhile(reached, recording, group, options)
            self.update.reduce_first(None if self._overlap or group is None else self._all_reduce)
            self._agreed = self._trained
        self.update.hold(reached)
        return False

    def _check_may_vary(self, recording: Recording) -> None:
        cause = "which parameters get a gradient"
        for guard in (guard for guard in recording.guards if guard.by_chance):
            raise Hazard(f"a random draw decides {cause}", guard.location)
        if self.recipe.group is not None:
            location = recording.guards[-1].location if recording.guards else ()
            raise Hazard(f"{cause} varies, so the ranks would not average the same ones", location)

    def _hand_over(self, reach: _Reach, gradients: Sequence[Tensor], batch: Tree) -> None:
        """As `backward` would, for another optimizer or for what computed the batch."""
        others = list(self._others)
        for position, gradient in zip(reach.others, gradients, strict=False):
            leaf = others[position]
            if leaf.grad is None:
                leaf.grad = torch.empty_like(leaf).copy_(gradient)
            else:
                leaf.grad.add_(gradient)
            for hook in (ACCUMULATION_HOOKS(leaf) or {}).values():
                hook(leaf)
        if reach.batch:
            inputs = [batch.tensors[position] for position in reach.batch]
            torch.autograd.backward(inputs, [g.clone() for g in gradients[len(reach.others) :]])

    def _run_hooks(self, reach: _Reach) -> set[int]:
        """Returns the positions of the parameters whose gradient a hook took away."""
        for position in reversed(reach.trained):
            parameter = self._trained[position]
            for hook in list((ACCUMULATION_HOOKS(parameter) or {}).values()):
                hook(parameter)
        cleared = set(cast(StaticUpdate, self.update.static).take_back_gradients())
        return {position for position in reach.trained if self._trained[position] in cleared}

    def _unreached(self, reached: set[int]) -> set[Tensor]:
        held = cast(StaticUpdate, self.update.static).parameters
        if len(reached) == len(held):
            return set()
        return set(held) - {self._trained[position] for position in reached}

    def _all_reduce(self) -> None:
        self._begin("communication")
        cast(StaticUpdate, self.update.static).all_reduce()
        self._begin("optimizer")


def graph_step(recipe: Recipe, *, compiled: bool = False) -> Step:
    if recipe.optimizer is None:
        return ReplayedStep(recipe, compiled=compiled)
    if recipe.shards:
        return ShardedGraphStep(recipe, recipe.shards, compiled=compiled)
    return GraphStep(recipe, compiled=compiled)


def fused_step(recipe: Recipe) -> Step:
    return graph_step(recipe, compiled=True)
