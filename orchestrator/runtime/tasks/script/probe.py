"""The steps of a script that verification compares, with its settings or without.

As for a model, the real gradients are sketched and then replaced by prescribed ones.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from orchestrator.core.reports import CheckedStep, Sketches, State, VerifyReport
from orchestrator.core.task import Task
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import local
from orchestrator.runtime.capture.update.eager import needs_closure
from orchestrator.runtime.model.batches import digest_of
from orchestrator.runtime.script.loop import Observer
from orchestrator.runtime.tasks.script.losses import Losses
from orchestrator.runtime.tasks.script.measure import FEWEST_WARMUP_STEPS
from orchestrator.runtime.tasks.verify import draws
from orchestrator.runtime.tasks.verify.sides import jitter
from orchestrator.runtime.tasks.verify.sketch import Part, prescribe, sketch
from orchestrator.runtime.tasks.verify.tensors import changes, rounding_of
from orchestrator.runtime.tasks.verify.training import RATES, SIZES, scaled_rate

_MOST_STEPS = 8


class Curve(Observer):
    """Takes the timed steps, from jittered weights if it is asked to."""

    def __init__(self, task: Task, losses: Losses, after_step: Callable[[], None]) -> None:
        self._check, self._losses, self._after_step = task.check, losses, after_step
        measure = task.spec.measure
        self.steps_needed = max(measure.warmup, FEWEST_WARMUP_STEPS) + measure.steps
        self._modules: dict[nn.Module, None] = {}

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if module not in self._modules:
            self._meet(module)
            self._modules[module] = None
        return run(*args, **kwargs)

    def after_step(self) -> None:
        self._after_step()

    def steps(self) -> Iterator[None]:
        yield from [None] * (self.steps_needed - 1)

    def report(self) -> Any:
        return {"losses": self._losses.values()}

    def _meet(self, module: nn.Module) -> None:
        if self._check.jitter:
            jitter(module, *self._check.jitter)


class Probe(Curve):
    def __init__(self, task: Task, losses: Losses, after_step: Callable[[], None]) -> None:
        super().__init__(task, losses, after_step)
        self.steps_needed, spec = min(self.steps_needed, _MOST_STEPS), task.spec
        self._in_fp32 = None
        if spec.number_format.is_low:
            self._in_fp32 = draws.DrawsInFp32(dropout_too=spec.on_gpus)
        if task.check.dropout != "all":
            draws.turn_dropout_off(only_in_attention=True)
        self._names: dict[Tensor, str] = {}
        self._prefixes: dict[nn.Module, str] = {}
        self._at_first: Sketches = {}
        self._first_weights: list[str] = []
        self._steps: list[CheckedStep] = []
        self._step = _blank_step()
        self._squares = [0.0, 0.0]
        self._updated: dict[Tensor, None] = {}
        self._before: dict[Tensor, list[float]] = {}
        self._rate = ExitStack()
        self._prescribes = True

    def call(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._step["batches"] and torch.is_grad_enabled():
            self._step["batches"]["0"] = digest_of((args, kwargs))
        return super().call(module, run, args, kwargs)

    def before_update(self, optimizer: Optimizer) -> None:
        weights = [w for group in optimizer.param_groups for w in group["params"]]
        found = {weight: weight.grad for weight in weights if weight.grad is not None}
        if self._before:  # an optimizer that evaluates the loss again
            return
        self._before = {weight: _sketch(weight) for weight in found}
        self._updated |= dict.fromkeys(found)
        number, sketches = len(self._steps), self._step["gradient"]
        for weight, gradient in found.items():
            if gradient.is_sparse:
                weight.grad = found[weight] = gradient.coalesce()
            sketches[self._key(weight, sketches)] = _sketch(found[weight])[:-1]
        self._prescribes &= not needs_closure(optimizer)
        if not self._prescribes or not all(math.isfinite(v[0]) for v in sketches.values()):
            return
        for weight, gradient in found.items():
            seed = seeds.derive(self._name_of(weight), number)
            prescribe(Part.whole(local(gradient)), seed, SIZES[number % len(SIZES)])
        self._rate.enter_context(scaled_rate(optimizer, RATES[number % len(RATES)]))

    def after_update(self, optimizer: Optimizer) -> None:
        self._rate.close()
        updates = self._step["update"]
        for weight, before in self._before.items():
            after, key = _sketch(weight), self._key(weight, updates)
            updates |= changes({key: after}, {key: before})
            self._squares = [self._squares[0] + before[-1], self._squares[1] + after[-1]]
        self._before = {}

    def after_step(self) -> None:
        moved = {
            kind: {n: c for n, c in changes(_sketches(named), self._at_first).items() if any(c)}
            for kind, named in self._state().items()
        }
        before, after = self._squares
        self._step["decay"] = (before - after) / (max(before, after) or 1.0)
        self._step["state"] = {"0": State(buffer=moved["buffer"], frozen=moved["frozen"])}
        self._steps.append(self._step)
        self._step, self._squares = _blank_step(), [0.0, 0.0]
        super().after_step()

    def report(self) -> VerifyReport:
        for step, loss in zip(self._steps, self._losses.values(), strict=False):
            step["loss"] = loss
        state = self._state()
        named = {self._name_of(w): w for w in self._updated} | state["buffer"] | state["frozen"]
        sizes = {name: rounding_of(named[name], v) for name, v in _sketches(named).items()}
        return VerifyReport(
            steps=self._steps,
            replica=0,
            stage=0,
            roundings={name: size for name, size in sizes.items() if math.isfinite(size)},
            prescribed=self._prescribes,
            random=False,
            redrawn=bool(self._in_fp32 and self._in_fp32.was_needed),
            moving=[],
            partial=[],
            has_plain_data=True,
            batches="",
            first_weights=digest_of(self._first_weights),
            weights=None,
            trace=[],
        )

    def _meet(self, module: nn.Module) -> None:
        self._first_weights.append(digest_of([_sketch(w) for w in _sized(module.parameters())]))
        super()._meet(module)
        if self._check.dropout != "all":
            draws.turn_recurrent_dropout_off(module)
        count = len(self._prefixes)
        prefix = self._prefixes[module] = f"{type(module).__name__}#{count + 1}." if count else ""
        for name, weight in module.named_parameters():
            self._names.setdefault(weight, prefix + name)
        for named in self._state().values():
            self._at_first = _sketches(named) | self._at_first

    def _state(self) -> dict[str, dict[str, Tensor]]:
        buffers = {
            prefix + name: buffer.nan_to_num(0.0, 0.0, 0.0)
            if buffer.is_floating_point()
            else buffer
            for module, prefix in self._prefixes.items()
            for name, buffer in module.named_buffers()
            if _sized([buffer]) and buffer.layout == torch.strided
        }
        frozen = (w for w in _sized(self._names) if not (w.requires_grad or w in self._updated))
        return {"buffer": buffers, "frozen": {self._names[weight]: weight for weight in frozen}}

    def _name_of(self, weight: Tensor) -> str:
        return self._names.setdefault(weight, f"weight #{len(self._names) + 1}")

    def _key(self, weight: Tensor, taken: Sketches) -> str:
        """An optimizer may make several updates in a step."""
        key = self._name_of(weight)
        while key in taken:
            key += "'"
        return key


def _blank_step() -> CheckedStep:
    return CheckedStep(batches={}, loss=0.0, gradient={}, update={}, stale=[])


def _sized(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]


def _sketch(tensor: Tensor) -> list[float]:
    return sketch(Part.whole(local(tensor)))


def _sketches(named: dict[str, Tensor]) -> Sketches:
    return {name: _sketch(tensor) for name, tensor in named.items()}
