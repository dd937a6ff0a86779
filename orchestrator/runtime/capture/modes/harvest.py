"""capture=harvest: forward and backward as they are, then a replay of the short kernels after them.

capture=compile_harvest also compiles both, and the update.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from orchestrator.core.errors import InvalidTrial
from orchestrator.runtime.backend import inductor
from orchestrator.runtime.backend.torch_private import write_count
from orchestrator.runtime.capture.graphs.devices import graphs_for
from orchestrator.runtime.capture.modes.autograd import AutogradStep
from orchestrator.runtime.capture.modes.compile import compile_notes, compiled_loss
from orchestrator.runtime.capture.update.captured import CapturedUpdate
from orchestrator.runtime.capture.update.static import StaticUpdate
from orchestrator.runtime.model.recipe import Recipe, Shards


class HarvestedStep(AutogradStep):
    name = "harvest"
    update: CapturedUpdate
    steps_to_settle = 2
    _compiles = False

    def __init__(self, recipe: Recipe) -> None:
        mode = self.name
        recipe.check_sized(mode)
        self._graphs = graphs_for(recipe.device, mode, compiled=self._compiles)
        loss = compiled_loss(recipe, mode) if self._compiles else None
        super().__init__(recipe, loss=loss, own_gradients=not recipe.shards)
        self.update = CapturedUpdate(recipe, self._graphs)
        self._unused: list[Tensor] = []

    @property
    def captures(self) -> int:
        return self.update.captures + (inductor.graphs_compiled() if self._compiles else 0)

    def zero_grad(self) -> None:
        if self.recipe.shards:
            super().zero_grad()
        elif self.update.static is not None:
            self.update.static.zero()

    def notes(self) -> list[str]:
        return self._graphs.notes + (compile_notes() if self._compiles else [])

    def _train(self, batches: Sequence[Any]) -> Tensor:
        self._begin("optimizer")
        if self.recipe.shards:
            return self._train_shards(self.recipe.shards, batches)
        self.update.begin_step()
        if (static := self.update.static) is None:
            trained = self.recipe.trained()
            super().zero_grad()
            loss, unreached = self._backward(batches), []
            self._adopt_gradients(trained)
        else:
            static.attach()
            static.zero()
            writes = list(map(write_count, static.gradients))
            loss = self._backward(batches)
            unreached = self._follow_gradients(static, writes)
        self.update.finish_step(unreached, self.before_update)
        return loss

    def _train_shards(self, shards: Shards, batches: Sequence[Any]) -> Tensor:
        """FSDP and the reductions make the gradients anew, so they are copied to the buffers."""
        self.zero_grad()
        loss = self._backward(batches)
        self._begin_update()
        found = shards.gradients()
        self.recipe.model.zero_grad()
        self.update.step_on_shards(found)
        self._broadcast_weights()
        return loss

    def _adopt_gradients(self, candidates: list[Tensor]) -> None:
        """From here on, backward adds into the update's buffers."""
        found = {p: p.grad for p in candidates if p.grad is not None}
        if any(gradient.is_sparse for gradient in found.values()):
            raise InvalidTrial(
                f"capture={self._graphs.mode} cannot hold sparse gradients. Use capture=eager"
            )
        self._unused = [parameter for parameter in candidates if parameter not in found]
        self.update.hold(found).receive(found, add=False)

    def _follow_gradients(self, static: StaticUpdate, writes: list[int]) -> list[Tensor]:
        """Returns the parameters without one, which an optimizer skips and a replay decays."""
        unreached = static.take_back_gradients()
        now = zip(static.parameters, static.gradients, writes, strict=True)
        unreached += [parameter for parameter, grad, count in now if write_count(grad) == count]
        newcomers = [parameter for parameter in self._unused if parameter.grad is not None]
        if (odd := unreached + newcomers) and not self._compiles:
            names: dict[Tensor, str] = {p: name for name, p in self.recipe.model.named_parameters()}
            raise InvalidTrial(
                "capture=harvest needs the same parameters to get a gradient in every step, and "
                f"{names.get(odd[0], 'one')} gets one only in some. Use capture=compile_harvest"
            )
        if newcomers:
            self._adopt_gradients(self._unused)
        return unreached


class CompiledHarvestedStep(HarvestedStep):
    name = "compile_harvest"
    _compiles = True
