"""Cuts a model into pipeline stages, with its forward and the user's loss left as they are.

Every stage calls `loss(model, batch)`. Earlier stages' blocks pass their input through, the
stage's first block is handed the activation that arrived, and the next stage's first block ends
the call with its input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import is_view
from orchestrator.runtime.parallel.hidden import change_input, hidden_of


class _Cut(BaseException):
    """Not an Exception, so that the model's own handlers let it by."""

    def __init__(self, activation: Tensor) -> None:
        self.activation = activation


def stage_edges(units: int, stages: int) -> list[int]:
    """Where each stage begins among the units, and where the last one ends."""
    return [-(-units * edge // stages) for edge in range(stages + 1)]


class Stage:
    def __init__(
        self, model: nn.Module, units: Sequence[nn.Module], index: int, count: int
    ) -> None:
        if len(units) < count:
            raise InvalidTrial(
                f"parallel.pipeline={count}, but the model has {len(units)} blocks to divide"
            )
        self.is_first, self.is_last = index == 0, index == count - 1
        start, end = stage_edges(len(units), count)[index : index + 2]
        self._index = index
        self.own = list(units[start:end])
        self._arrived: Tensor | None = None
        self._training, self._running = True, False
        owners: dict[Tensor, int] = {}
        for number, unit in enumerate(units):
            stage = number * count // len(units)
            if any(owners.setdefault(p, stage) != stage for p in unit.parameters()):
                raise InvalidTrial(
                    f"parallel.pipeline={count} would part blocks that share a weight"
                )
        if not self.is_first:
            for sibling in _before(model, self.own[0]):
                if next(sibling.parameters(), None) is None:  # it might not fit what passes by
                    sibling.forward = _pass_through
        for unit in units[:start]:
            _hollow_out(unit, _pass_through)
        for unit in units[end:]:
            _hollow_out(unit, self._cut)

    def listen(self) -> None:
        """Last of all transforms, so that no other hook sees the placeholder."""
        if not self.is_first:
            change_input(self.own[0], self._take_arrival, first=True)

    def forward(self, call: Callable[[], Any], arrived: Tensor | None) -> Any:
        """The activation for the next stage; on the last one, what `call` returns."""
        self._arrived, self._training = arrived, torch.is_grad_enabled()
        self._running = True
        try:
            # What runs before the first block only provides shapes, masks and the like.
            with torch.set_grad_enabled(self._training and self.is_first):
                result = call()
        except _Cut as cut:
            return cut.activation
        finally:
            self._running = False
        if not self.is_last:
            raise InvalidTrial("parallel.pipeline needs a forward that calls every block in order")
        return result

    def _cut(self, *args: Any, **kwargs: Any) -> Tensor:
        self._check_running()
        raise _Cut(hidden_of(args, kwargs))

    def _check_running(self) -> None:
        if not self._running:
            raise OrchestratorError(
                "this model is one stage of a pipeline, so only its step can run it; to evaluate, "
                "load a checkpoint into a plain model"
            )

    def _take_arrival(self, placeholder: Tensor) -> Tensor:
        self._check_running()
        arrived, self._arrived = self._arrived, None
        if arrived is None:
            raise InvalidTrial("parallel.pipeline needs a forward that calls each block once")
        torch.set_grad_enabled(self._training)
        # The earlier stages' draws were not made here, so this stage would repeat their masks.
        for _ in range(self._index):
            seeds.next_stream(arrived.device)
        alike = (placeholder.shape, placeholder.dtype) == (arrived.shape, arrived.dtype)
        # In place where it can be, so that a residual connection around the block sees it too.
        return placeholder.copy_(arrived) if alike and not is_view(placeholder) else arrived.clone()


def _pass_through(*args: Any, **kwargs: Any) -> Tensor:
    return hidden_of(args, kwargs).clone()


def _hollow_out(unit: nn.Module, forward: Callable[..., Tensor]) -> None:
    own = [
        *unit.named_children(),
        *unit.named_parameters(recurse=False),
        *unit.named_buffers(recurse=False),
    ]
    for name, _ in own:
        delattr(unit, name)
    unit.forward = forward


def _before(model: nn.Module, unit: nn.Module) -> list[nn.Module]:
    """Those that come only earlier than `unit` in its `nn.Sequential`."""
    for module in model.modules():
        if isinstance(module, nn.Sequential) and unit in (members := list(module)):
            cut = members.index(unit)
            return [member for member in members[:cut] if member not in members[cut:]]
    return []
