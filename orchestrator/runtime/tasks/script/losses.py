"""A script's losses: what it calls `backward` on, added up over each step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.backend.torch_private import running_backward_node


class Losses:
    def __init__(self, on_backward: Callable[[], None]) -> None:
        self._steps: list[list[Tensor | float]] = [[]]
        self._on_backward = on_backward
        self._unscaled: tuple[Any, Any] = None, None
        self.is_on = True

    def install(self) -> None:
        backward, scale = torch.autograd.backward, torch.amp.GradScaler.scale

        @functools.wraps(backward)
        def noted(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self.is_on and running_backward_node() is None:
                self._on_backward()
                (scaled, plain), self._unscaled = self._unscaled, (None, None)
                loss = plain if tensors is scaled else tensors
                if isinstance(loss, Tensor) and loss.numel() == 1:
                    # Kept tensors scatter a CPU's heap, which costs a small model 2% of its step.
                    self._steps[-1].append(loss.item() if loss.is_cpu else loss.detach())
            backward(tensors, *args, **kwargs)

        @functools.wraps(scale)
        def scaled(scaler: Any, outputs: Any) -> Any:
            result = scale(scaler, outputs)
            self._unscaled = (result, outputs) if self.is_on else (None, None)
            return result

        torch.autograd.backward = noted
        torch.amp.GradScaler.scale = scaled  # type: ignore[method-assign, assignment]

    def end_step(self) -> None:
        self._steps.append([])

    def values(self) -> list[float]:
        """Of the steps that have ended. None at all unless each has one."""
        ended = self._steps[:-1]
        return [sum(map(float, parts)) for parts in ended] if all(ended) else []
