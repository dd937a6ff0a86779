"""Keeps the captured tail in step with a loop that changes its optimizer."""

from collections.abc import Collection
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.runtime.backend.torch_private import has_step_hooks
from orchestrator.runtime.capture.graphs.devices import Function, Graphs, Part, in_sequence
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.capture.update.applied import refuse_second_update
from orchestrator.runtime.capture.update.static import ADVICE, LossScale, Tail, check_optimizer
from orchestrator.runtime.flops.counter import is_counting
from orchestrator.runtime.model.recipe import Recipe

# Settings that have stayed the same for so many steps are captured anew.
_SETTLED_STEPS = 16


class Update:
    """Replays the tail. What a replay cannot follow is left to the optimizer's own `step`."""

    def __init__(
        self, recipe: Recipe, graphs: Graphs, grad_norm: Tensor, reduce: Function | None = None
    ) -> None:
        """`reduce` is a collective that has to come first."""
        check_optimizer(recipe, graphs.mode)
        self._recipe, self._graphs, self._grad_norm = recipe, graphs, grad_norm
        self._reduce = [] if reduce is None else [Part(reduce, collective=True)]
        self._optimizer = cast(torch.optim.Optimizer, recipe.optimizer)
        self.scale = LossScale(recipe.device) if recipe.precision == "fp16" else None
        self.tail: Tail | None = None
        self.captures = 0
        self._replay: Function | None = None
        self._squares = torch.zeros((), device=recipe.device)
        self._intermittent = False
        self._latest_settings: object = None
        self._steady_steps = 0

    def begin_step(self, *, weights_may_have_changed: bool = True) -> bool:
        """Returns whether the tail had to go, so that `hold` has to make another."""
        if self.tail is None:
            return False
        settled = self._steady_steps >= _SETTLED_STEPS
        if settled or self.tail.is_outdated(weights_may_have_changed):
            self.tail.retire()
            self.tail, self._steady_steps = None, 0
            return True
        self.tail.before_step()
        return False

    def hold(self, parameters: Collection[Tensor]) -> Tail:
        """A new tail, for these and for those of the last, whose gradients so far it keeps."""
        old = self.tail
        if old is not None:
            old.retire()
        held = dict.fromkeys([*parameters, *(old.parameters if old else ())])
        compiled = self._graphs.compiled
        tail = Tail(self._recipe, list(held), self.scale, self._grad_norm, compiled=compiled)
        if old is not None:
            tail.receive(dict(zip(old.parameters, old.gradients, strict=True)), add=False)
        tail.before_step()
        self.tail, self._replay = tail, None
        return tail

    @torch.no_grad()
    def finish_step(self, unreached: Collection[Tensor] = ()) -> None:
        """`unreached` are the tail's parameters that got no gradient in this step."""
        tail = cast(Tail, self.tail)
        self._intermittent |= bool(unreached)
        if reason := self._reason_not_to_replay(tail):
            self._graphs.note(f"does not replay the optimizer's update, since {reason}")
        if reason or not tail.ready or is_counting():
            tail.attach()
            tail.skip(unreached)
            in_sequence([part.function for part in self._parts(tail, replayable=False)])()
            return
        if self._replay is None:
            try:
                parts = self._parts(tail, replayable=True)
                self._replay = self._graphs.capture_parts(parts, compiled=tail.compiled)
            except Hazard as hazard:
                raise self._graphs.refuse(hazard, ADVICE) from None
            self.captures += 1
        self._replay()
        tail.after_replay()

    def _reason_not_to_replay(self, tail: Tail) -> str | None:
        if changed := tail.changed_setting():
            settings = tail.settings()
            self._steady_steps = self._steady_steps + 1 if settings == self._latest_settings else 0
            self._latest_settings = settings
            return f"its {changed} changes"
        if self._intermittent:
            return "some parameters get a gradient only in some steps"
        if has_step_hooks(self._optimizer, besides=refuse_second_update):
            return "its step has hooks"
        return "another step has captured it" if tail.shares_the_optimizer else None

    def _parts(self, tail: Tail, *, replayable: bool) -> list[Part]:
        if not (self._recipe.copies and tail.needs_norm):
            return [*self._reduce, Part(partial(tail.run, replayable=replayable))]
        # The weights are shards, so the norm is a sum over ranks.
        return [
            Part(lambda: self._squares.copy_(tail.squared_norm())),
            Part(lambda: dist.all_reduce(self._squares), collective=True),
            Part(partial(tail.apply, self._squares, replayable=replayable)),
        ]
