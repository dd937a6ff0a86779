"""Makes both sides draw the same random numbers. These processes are thrown away afterwards."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.runtime.backend import seeds
from orchestrator.runtime.capture.recording.watch import Watch
from orchestrator.runtime.parallel.dropout import ATTENTION, ELEMENTWISE, attention_rate
from orchestrator.runtime.parallel.interception import intercept
from orchestrator.runtime.trainer import Trainer

_BY_CHANNEL = ("dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout")
_LOW = (torch.bfloat16, torch.float16)


def turn_dropout_off(*, only_in_attention: bool) -> None:
    def identity(
        input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        return input

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        if attention_rate(args, {}):
            return plain(*args[:4], 0.0, *args[5:], **kwargs)
        return plain(*args, **kwargs | ({"dropout_p": 0.0} if "dropout_p" in kwargs else {}))

    plain = getattr(F, ATTENTION)
    intercept(ATTENTION, attention)
    for name in () if only_in_attention else (*ELEMENTWISE, *_BY_CHANNEL):
        intercept(name, identity)


def draw_in_logical_order() -> None:
    """Noise for a channels-last tensor would get the same numbers in other places."""
    for name in ("rand_like", "randn_like"):
        setattr(torch, name, partial(getattr(torch, name), memory_format=torch.contiguous_format))


def turn_recurrent_dropout_off(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.RNNBase):
            module.dropout = 0.0


class DrawsInFp32:
    """A low precision draws other numbers from the same seed, so it gets fp32's, rounded."""

    def __init__(self, *, dropout_too: bool) -> None:
        """A CPU's dropout masks are the same in every precision."""
        self.was_needed = False
        for name in ("rand", "randn", "rand_like", "randn_like"):
            setattr(torch, name, self._factory(getattr(torch, name)))
        for name in ("normal_", "uniform_", "exponential_"):
            setattr(Tensor, name, self._fill(getattr(Tensor, name)))
        if dropout_too:
            Tensor.bernoulli_ = self._fill(Tensor.bernoulli_)  # type: ignore[method-assign]
            intercept("dropout", partial(self._dropout, F.dropout))

    def _factory(self, plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def draw(*args: Any, **kwargs: Any) -> Tensor:
            dtype = kwargs.get("dtype") or getattr(args[0] if args else None, "dtype", None)
            if not self._is_low(dtype):
                return plain(*args, **kwargs)
            return plain(*args, **kwargs | {"dtype": torch.float32}).to(dtype)

        return draw

    def _fill(self, plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def fill(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if not self._is_low(tensor.dtype):
                return plain(tensor, *args, **kwargs)
            wide = torch.empty_like(tensor, dtype=torch.float32)
            return tensor.copy_(plain(wide, *args, **kwargs))

        return fill

    def _dropout(
        self, plain: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_low(input.dtype):
            return plain(input, *args, **kwargs)
        return plain(input.float(), *args, **kwargs).to(input.dtype)

    def _is_low(self, dtype: Any) -> bool:
        if dtype in _LOW and not torch.compiler.is_dynamo_compiling():
            self.was_needed = True
        return dtype in _LOW


class OwnGenerators:
    """Those that the model or the loss holds are seeded for each micro-batch, like the others."""

    def __init__(self, trainer: Trainer) -> None:
        watch = Watch({"model": trainer.model, "loss": trainer.workload.loss})
        self._generators = [*watch.generators, *watch.held(torch.Generator)]
        self._trainer, self._states, self._drew = trainer, self._current_states(), False
        trainer.step.before_micro_batch = self._seed

    def have_drawn(self) -> bool:
        self._drew |= self._current_states() != self._states
        return self._drew

    def _seed(self, position: int) -> None:
        self.have_drawn()
        for generator in self._generators:
            seeds.reseed(generator, seeds.derive("own", self._trainer.seed_of(position)))
        self._trainer.seed_micro_batch(position)
        self._states = self._current_states()

    def _current_states(self) -> list[Any]:
        return list(map(seeds.state_of, self._generators))


def draw_as_stages(trainer: Trainer, stages: int) -> None:
    """A whole model's draws become those of a pipeline, whose stages each have a stream."""
    for cut in trainer.layout.cuts(stages)[1]:
        cut.block.register_forward_pre_hook(
            lambda *_: seeds.next_stream(trainer.device), prepend=True
        )
