"""What every capture mode provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any, Protocol

import torch
from torch import Tensor

from orchestrator.core.options import CAPTURES
from orchestrator.runtime.capture.update import applied
from orchestrator.runtime.model.recipe import Recipe


class Update(Protocol):
    """All that follows backward: an `EagerUpdate` or a `CapturedUpdate`."""

    grad_norm: Tensor

    @property
    def scale_state(self) -> tuple[float, int] | None:
        """If the loss is scaled: by what, and the steps since that last changed."""

    def load_scale_state(self, scale: float, clean_steps: int) -> None: ...

    def scaled(self, loss: Tensor) -> Tensor: ...


class Step(ABC):
    """Call it with one optimizer step's micro-batches; it returns their mean loss.

    Afterwards each parameter's `.grad` is the gradient that was applied. Inference returns the
    model's output, or a list of them for several micro-batches.
    """

    # Of its row in `CAPTURES`. This is what a result reports as `capture_used`.
    name: str
    # Only in training.
    update: Update
    # Calls before the step runs at its final speed.
    steps_to_settle = 0
    records_each_shape = False

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.before_micro_batch: Callable[[int], None] | None = None
        # Called when each parameter's `.grad` is averaged and still scaled. It may overwrite them.
        self.before_update: Callable[[], None] | None = None
        # A profiler's listener, told the name of each phase as it begins.
        self.on_phase: Callable[[str], None] | None = None
        # Set for a user's loop, which might go on to step the optimizer itself.
        self.refuses_second_update = False

    def __call__(self, *batches: Any) -> Any:
        if not batches:
            raise TypeError("a step takes at least one micro-batch")
        if self.recipe.optimizer is not None:
            if not self.refuses_second_update:
                return self._train(batches)
            applied.before_step()
            loss = self._train(batches)
            applied.after_step(self.recipe.optimizer)
            return loss
        outputs = []
        with torch.no_grad():
            for position, batch in enumerate(batches):
                self._begin_micro_batch(position)
                self._begin("forward")
                outputs.append(self._infer(batch))
        return outputs[0] if len(outputs) == 1 else outputs

    @property
    def captures(self) -> int:
        """Grows whenever a call captures or compiles something."""
        return 0

    @property
    def grad_norm(self) -> Tensor:
        """The last gradient norm before clipping, if there is clipping."""
        return torch.tensor(torch.nan) if self.recipe.optimizer is None else self.update.grad_norm

    @property
    def loss_scale(self) -> float:
        """The current fp16 loss scale; 1 in other precisions."""
        state = None if self.recipe.optimizer is None else self.update.scale_state
        return state[0] if state else 1.0

    @abstractmethod
    def zero_grad(self) -> None:
        """Lets go of the last gradients. Each step does this itself."""

    def notes(self) -> list[str]:
        return []

    def pause_checks(self) -> None:  # noqa: B027
        """Stops the occasional new recording of a replayed step, which would spoil a timing."""

    def resume_checks(self) -> None:  # noqa: B027
        """The next replay of each graph is checked first."""

    def _begin_micro_batch(self, position: int) -> None:
        if self.before_micro_batch is not None:
            self.before_micro_batch(position)

    def _begin_update(self) -> None:
        if self.before_update is not None:
            self.before_update()

    def _begin(self, phase: str) -> None:
        if self.on_phase is not None:
            self.on_phase(phase)

    @abstractmethod
    def _train(self, batches: Sequence[Any]) -> Tensor: ...

    @abstractmethod
    def _infer(self, batch: Any) -> Any: ...


def step_for(recipe: Recipe) -> Step:
    return resolve_name(CAPTURES[recipe.capture.name].step)(recipe)


def mean(losses: Sequence[Tensor]) -> Tensor:
    return losses[0] if len(losses) == 1 else torch.stack(list(losses)).float().mean()
