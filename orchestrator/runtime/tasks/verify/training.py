"""A training step of a verification.

Its real gradients are sketched, and then replaced by prescribed ones, which are the same on both
sides. So the optimizer is judged apart from the gradients, and both sides begin each step with the
same weights: no rounding builds up, and no copy of them has to be kept.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from orchestrator.core.errors import OrchestratorError
from orchestrator.core.reports import CheckedStep, Sketches, State
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.trees import fresh
from orchestrator.runtime.capture.update.eager import needs_closure
from orchestrator.runtime.tasks.verify.sides import Side
from orchestrator.runtime.tasks.verify.sketch import prescribe
from orchestrator.runtime.tasks.verify.tensors import Tensors, changes, rounding_of

# A factor on the learning rate for each step, so that a baked rate shows under any schedule.
RATES = (1.0, 0.5, 0.25, 1.0, 0.5)
# The prescribed gradients' size in each step. It has to vary for an optimizer's averages to show.
SIZES = (2.0**-9, 2.0**-12, 2.0**-7, 2.0**-10, 2.0**-9)
# With clipping, this step's is raised until it is clipped, but by no more than this.
_CLIPPED_STEP, _MOST_RAISED = 2, 16
# Their root mean square, over their size.
_SPREAD = 2.8
_MOST_OVERFLOWS = 24


class Training:
    def __init__(self, side: Side) -> None:
        self._side, self._trainer = side, side.trainer
        self._tensors = tensors = Tensors(side.trainer)
        self.prescribes = not needs_closure(side.trainer.optimizer)
        # Such an optimizer follows its own gradients, so each step starts from the same weights.
        weights = {} if self.prescribes else tensors.weights()
        self._seeded = {weight: weight.detach().clone() for weight in weights.values()}
        self._updated = tensors.weights()
        self._weights = tensors.sketches(self._updated)
        self._at_first = self._state()
        self.moving: set[str] = set()
        self._gradients: Sketches | None = None
        self._before_update: Sketches = {}
        side.trainer.step.before_update = self._replace_gradients

    def step(self, batches: list[Any]) -> CheckedStep:
        trainer, tensors = self._trainer, self._tensors
        for weight, seeded in self._seeded.items():
            weight.detach().copy_(seeded)
        with scaled_rate(trainer.optimizer, RATES[trainer.steps_taken]):
            loss = self._compute(batches)
        if not self.prescribes:
            self._gradients, self._before_update = self._sketch_gradients(), self._weights
        if self._gradients is None:
            raise OrchestratorError(f"capture={trainer.step.name} never called `before_update`")
        before, after = self._before_update, tensors.sketches(self._updated)
        self.moving.update(n for n in before if before[n] != self._weights.get(n, before[n]))
        if self.prescribes:
            self._weights = after
        squares = [sum(each[name][-1] for name in after) for each in (before, after)]
        found = CheckedStep(
            loss=loss,
            gradient=self._gradients,
            update=changes(after, before),
            decay=(squares[0] - squares[1]) / (max(squares) or 1.0),
            stale=self._stale(),
            state=self._state_by_replica(),
        )
        if trainer.spec.clip_grad_norm is not None:
            found["norm"] = float(trainer.step.grad_norm)
        return found

    def roundings(self) -> dict[str, float]:
        tensors = self._tensors
        named = tensors.weights() | tensors.frozen | tensors.buffers()
        sketched = tensors.sketches(named, other_stages=False)
        found = {name: rounding_of(named[name], values) for name, values in sketched.items()}
        return {name: size for name, size in found.items() if math.isfinite(size)}

    def _compute(self, batches: list[Any]) -> float:
        scales_loss = self._trainer.spec.number_format.scales_loss
        buffers = {b: b.clone() for b in self._trainer.model.buffers()} if scales_loss else {}
        for _ in range(_MOST_OVERFLOWS):
            self._gradients = None
            loss = float(self._trainer.compute(fresh(batches)))
            if not scales_loss or _is_finite(self._gradients or {}):
                break
            # The loss scaler skipped this step and lowered its scale; the reference did not.
            for buffer, content in buffers.items():
                buffer.copy_(content)
        return loss

    def _replace_gradients(self) -> None:
        trainer, tensors = self._trainer, self._tensors
        self._gradients = self._sketch_gradients()
        gradients = tensors.gradients()
        # A stage's copy of a weight that only another stage uses is never updated, and no matter.
        if trainer.layout.pipeline:
            self._updated = {n: w for n, w in tensors.weights().items() if n in gradients}
        self._before_update = tensors.sketches(self._updated)
        if not _is_finite(self._gradients):
            return
        size = self._size() * trainer.step.loss_scale
        for name, gradient in gradients.items():
            prescribe(tensors.part(name, gradient), seeds.derive(name, trainer.steps_taken), size)
        for generator in seeds.generators(trainer.device):  # for an optimizer that draws
            generator.manual_seed(trainer.steps_taken)

    def _sketch_gradients(self) -> Sketches:
        scale, found = (
            self._trainer.step.loss_scale,
            self._tensors.sketches(self._tensors.gradients()),
        )
        return {name: [value / scale for value in values[:-1]] for name, values in found.items()}

    def _size(self) -> float:
        trainer = self._trainer
        size, limit = SIZES[trainer.steps_taken], trainer.spec.clip_grad_norm
        if limit is None or trainer.steps_taken != _CLIPPED_STEP:
            return size
        count = sum(trainer.layout.shapes[name].numel() for name in trainer.layout.trained_names)
        needed = 2 * limit / (_SPREAD * size * math.sqrt(count))
        return size * min(max(1, 2 ** math.ceil(math.log2(needed))), _MOST_RAISED)

    def _stale(self) -> list[str]:
        masters = self._trainer.recipe.all_masters
        return [
            name
            for name, parameter in self._tensors.trained.items()
            if parameter in masters
            and not torch.equal(parameter, masters[parameter].to(parameter.dtype))
        ]

    def _state_by_replica(self) -> dict[str, State]:
        turns, found = self._side.replicas, {}
        for replica in turns.each_replica() if turns else [self._trainer.dims.position["data"]]:
            moved = {
                kind: {n: c for n, c in changes(now, self._at_first[kind]).items() if any(c)}
                for kind, now in self._state().items()
            }
            self.moving.update(moved["frozen"])
            found[str(replica)] = cast(State, moved)
        return found

    def _state(self) -> dict[str, Sketches]:
        tensors = self._tensors
        # An observer's minimum starts at infinity, and a mask may hold it.
        buffers = {
            name: buffer.nan_to_num(0.0, 0.0, 0.0) if buffer.is_floating_point() else buffer
            for name, buffer in tensors.buffers().items()
        }
        return {
            "buffer": tensors.sketches(buffers, other_stages=False),
            "frozen": tensors.sketches(tensors.frozen, other_stages=False),
        }


def _is_finite(sketches: Sketches) -> bool:
    return all(math.isfinite(values[0]) for values in sketches.values())


@contextmanager
def scaled_rate(optimizer: Any, factor: float) -> Iterator[None]:
    rates = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr")]
    for group, rate in rates:
        group["lr"] = rate * factor
    yield
    for group, rate in rates:
        group["lr"] = rate
