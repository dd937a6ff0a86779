"""Keeps the captured update in step with a loop that changes its optimizer."""

from collections.abc import Callable, Collection
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend.torch_private import has_step_hooks
from orchestrator.runtime.capture.graphs.devices import Function, Graphs, Part, in_sequence
from orchestrator.runtime.capture.recording.hazards import Hazard
from orchestrator.runtime.capture.update.applied import refuse_second_update
from orchestrator.runtime.capture.update.static import (
    ADVICE,
    LossScale,
    StaticUpdate,
    check_optimizer,
)
from orchestrator.runtime.flops.counter import is_counting
from orchestrator.runtime.model.recipe import Recipe

# Settings that have stayed the same for so many steps are captured anew.
_SETTLED_STEPS = 16


class CapturedUpdate:
    """Replays the update. What a replay cannot follow is left to the optimizer's own `step`."""

    def __init__(self, recipe: Recipe, graphs: Graphs, reduce: Function | None = None) -> None:
        check_optimizer(recipe, graphs.mode)
        self._recipe, self._graphs = recipe, graphs
        self.grad_norm = torch.full((), torch.nan, device=recipe.device)
        self.reduce_first(reduce)
        self._optimizer = cast(torch.optim.Optimizer, recipe.optimizer)
        self.scale = LossScale(recipe.device) if recipe.precision.scales_loss else None
        self.static: StaticUpdate | None = None
        self.captures = 0
        self._replay: Function | None = None
        self._squares = torch.zeros((), device=recipe.device)
        self._intermittent = False
        self._latest_settings: object = None
        self._steady_steps = 0

    @property
    def scale_state(self) -> tuple[float, int] | None:
        return (float(self.scale.value), int(self.scale.clean_steps)) if self.scale else None

    def load_scale_state(self, scale: float, clean_steps: int) -> None:
        if self.scale:
            self.scale.value.fill_(scale)
            self.scale.clean_steps.fill_(clean_steps)

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.scale.value if self.scale else loss

    def begin_step(self, *, weights_may_have_changed: bool = True, attach: bool = True) -> bool:
        """Returns whether `static` had to go, so that `hold` has to make another.

        With `attach`, its buffers are the parameters' `.grad`.
        """
        if self.static is None:
            return False
        settled = self._steady_steps >= _SETTLED_STEPS
        if settled or self.static.is_outdated(weights_may_have_changed):
            self.static.retire()
            self.static, self._steady_steps = None, 0
            return True
        self.static.before_step()
        if attach:
            self.static.attach_after_zero_grad()
        return False

    def hold(self, parameters: Collection[Tensor]) -> StaticUpdate:
        """A new `static`, for these and for those of the last, whose gradients so far it keeps."""
        old = self.static
        if old is not None:
            old.retire()
        held = dict.fromkeys([*parameters, *(old.parameters if old else ())])
        compiled = self._graphs.compiled
        static = StaticUpdate(
            self._recipe, list(held), self.scale, self.grad_norm, compiled=compiled
        )
        if old is not None:
            static.receive(dict(zip(old.parameters, old.gradients, strict=True)), add=False)
        static.before_step()
        self.static, self._replay = static, None
        return static

    @torch.no_grad()
    def finish_step(
        self, unreached: Collection[Tensor] = (), before_update: Callable[[], None] | None = None
    ) -> None:
        """`unreached` are its parameters that got no gradient in this step."""
        static = cast(StaticUpdate, self.static)
        if before_update is not None:
            self._show_gradients(static, unreached, before_update)
        self._intermittent |= bool(unreached)
        if reason := self._reason_not_to_replay(static):
            self._graphs.note(f"does not replay the optimizer's update, since {reason}")
        if reason or not static.ready or is_counting():
            static.attach()
            static.skip(unreached)
            in_sequence([part.function for part in self._parts(static, replayable=False)])()
            return
        if self._replay is None:
            static.attach()
            try:
                parts = self._parts(static, replayable=True)
                self._replay = self._graphs.capture_parts(parts, compiled=static.compiled)
            except Hazard as hazard:
                raise self._graphs.refuse(hazard, ADVICE) from None
            self.captures += 1
        self._replay()
        static.after_replay()

    def step_on_shards(self, gradients: dict[Tensor, Tensor]) -> None:
        """All of it, for gradients that have been reduced in other memory."""
        self.begin_step(weights_may_have_changed=False)
        static = self.static or self.hold(gradients)
        if gradients.keys() != set(static.parameters):
            raise InvalidTrial(
                f"capture={self._graphs.mode} needs the same parameters to get a gradient in every "
                f"step. {ADVICE}"
            )
        static.receive(gradients, add=False, in_a_graph=False)
        self.finish_step()

    def reduce_first(self, reduce: Function | None) -> None:
        """A collective that has to precede the update. It holds from the next `hold` on."""
        self._reduce = [] if reduce is None else [Part(reduce, collective=True)]

    def _show_gradients(
        self, static: StaticUpdate, unreached: Collection[Tensor], look: Callable[[], None]
    ) -> None:
        """Averaged, though the replay has yet to do that: it then adds zeros to one replica's."""
        static.attach()
        static.skip(unreached)
        if self._reduce:
            static.all_reduce()
        look()
        if self._reduce and dist.get_rank(self._recipe.group):
            static.zero()

    def _reason_not_to_replay(self, static: StaticUpdate) -> str | None:
        if changed := static.changed_setting():
            settings = static.settings()
            self._steady_steps = self._steady_steps + 1 if settings == self._latest_settings else 0
            self._latest_settings = settings
            return f"its {changed} changes"
        if self._intermittent:
            return "some parameters get a gradient only in some steps"
        if has_step_hooks(self._optimizer, besides=refuse_second_update):
            return "its step has hooks"
        return "another step has captured it" if static.shares_the_optimizer else None

    def _parts(self, static: StaticUpdate, *, replayable: bool) -> list[Part]:
        if not (self._recipe.copies and static.needs_norm):
            return [*self._reduce, Part(partial(static.run, replayable=replayable))]
        # The weights are shards, so the norm is a sum over ranks.
        return [
            Part(lambda: self._squares.copy_(static.squared_norm())),
            Part(lambda: dist.all_reduce(self._squares), collective=True),
            Part(partial(static.apply, self._squares, replayable=replayable)),
        ]
