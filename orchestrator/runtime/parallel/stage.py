"""One stage of a pipeline, with the model's forward and the user's loss left as they are.

Every stage calls `loss(model, batch)`. Earlier stages' blocks return placeholders. At the stage's
first block, the tensors that have arrived take the place of all that later code reads. The next
stage's first block ends the call, and what crosses that cut is sent on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.runtime.backend import seeds
from orchestrator.runtime.backend.torch_private import is_view, real_tensors, running_backward_node
from orchestrator.runtime.backend.trees import PLAIN, Tree, map_tensors
from orchestrator.runtime.parallel.cuts import Cut
from orchestrator.runtime.parallel.hollow import hollow_out
from orchestrator.runtime.parallel.survey import places
from orchestrator.runtime.parallel.survey.flow import Flow

_IN_ORDER = "parallel.pipeline needs a forward that calls the same blocks in the same order"


class _Stop(BaseException):
    """Not an Exception, so that the model's own handlers let it by."""

    def __init__(self, crossing: list[Tensor]) -> None:
        self.crossing = crossing


class Stage:
    def __init__(self, flow: Flow, cuts: Sequence[Cut], index: int, device: torch.device) -> None:
        self.is_first, self.is_last = index == 0, index == len(cuts)
        self._index, self.device = index, device
        self._entry = None if self.is_first else cuts[index - 1]
        self._exit = None if self.is_last else cuts[index]
        self._order = [call.block for call in flow.calls]
        start = self._entry.call if self._entry else 0
        self.own = list(dict.fromkeys(self._order[start : self._exit.call if self._exit else None]))
        self.foreign = set(self._order) - set(self.own)
        # Other code reads these, or they are tied to a weight outside the blocks.
        kept = {tensor for block in self.foreign for tensor in flow.borrowed(block)}
        for block in self.foreign:
            hollow_out(block, kept, device)
            block.forward = self._placeholder
        self._arrived: Sequence[Tensor] = ()
        # What each call of a block has returned for such a batch, as meta tensors.
        self._outputs: list[Any] | None = None
        self._calls, self._training = 0, True

    def listen(self) -> None:
        """Last of all transforms, so that no other hook sees a placeholder first."""
        for block in dict.fromkeys(self._order):
            block.register_forward_pre_hook(self._before_block, with_kwargs=True, prepend=True)
        for block in self.own if self._exit else ():
            block.register_forward_hook(self._after_block, prepend=True)

    def forward(
        self, call: Callable[[], Any], arrived: Sequence[Tensor], outputs: list[Any]
    ) -> Any:
        """The tensors for the next stage; on the last one, what `call` returns.

        `outputs` are those of the earlier stages' blocks. It adds its own where they are missing.
        """
        self._training = torch.is_grad_enabled()
        try:
            # What runs before the first block only provides shapes, masks and the like.
            with (
                self._running(arrived, outputs),
                torch.set_grad_enabled(self._training and self.is_first),
            ):
                result = call()
        except _Stop as stop:
            return stop.crossing
        if not self.is_last or self._calls != len(self._order):
            raise InvalidTrial(_IN_ORDER)
        return result

    @contextmanager
    def _running(self, arrived: Sequence[Tensor], outputs: list[Any]) -> Iterator[None]:
        self._arrived, self._outputs, self._calls = arrived, outputs, 0
        try:
            yield
        finally:
            self._arrived, self._outputs = (), None

    def _before_block(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._outputs is None:
            if running_backward_node() is not None:
                return None  # the model's own checkpointing runs it again
            raise OrchestratorError(
                "this model is one stage of a pipeline, so only its step can run it; to evaluate, "
                "load a checkpoint into a plain model"
            )
        number, self._calls = self._calls, self._calls + 1
        if number >= len(self._order) or self._order[number] is not block:
            raise InvalidTrial(_IN_ORDER)
        if self._exit and number == self._exit.call:
            raise _Stop([held[0] for held in self._find(self._exit, args, kwargs)])
        if self._entry and number == self._entry.call:
            return self._take_arrivals(self._entry, args, kwargs)
        return None

    def _after_block(self, block: nn.Module, args: Any, output: Any) -> None:
        if (outputs := self._outputs) is None:
            return
        if len(outputs) < self._calls:
            with real_tensors():
                outputs.append(map_tensors(_without_memory, output))
        elif _form(output) != _form(outputs[self._calls - 1]):
            raise InvalidTrial(
                f"parallel.pipeline needs {type(block).__name__} to return the same shapes and "
                "values for batches of one shape"
            )

    def _placeholder(self, *args: Any, **kwargs: Any) -> Any:
        """NaN, so that nothing computed from it can pass for a result."""

        def blank(like: Tensor) -> Tensor:
            value = torch.nan if like.is_floating_point() else 0
            return torch.full(like.shape, value, dtype=like.dtype, device=self.device)

        assert self._outputs is not None
        return map_tensors(blank, self._outputs[self._calls - 1])

    def _find(self, cut: Cut, args: Any, kwargs: dict[str, Any]) -> list[list[Tensor]]:
        """Each crossing tensor, from all of its places."""
        variables = places.arguments_of(args, kwargs)
        if any(place.caller for every in cut.crossing for place in every):
            variables |= places.callers_up_to(self.forward.__code__)
        found = []
        for every in cut.crossing:
            held = (places.tensor_at(place, variables) for place in every)
            found.append(list(dict.fromkeys(tensor for tensor in held if tensor is not None)))
            if not found[-1]:
                raise InvalidTrial(
                    f"parallel.pipeline has to carry `{every[0].path[0]}` over a cut, and in some "
                    "batches that is no tensor"
                )
        return found

    def _take_arrivals(self, cut: Cut, args: Any, kwargs: dict[str, Any]) -> Any:
        torch.set_grad_enabled(self._training)
        torch.clear_autocast_cache()  # its casts so far have no gradient
        # The earlier stages' draws were not made here, so this stage would repeat their masks.
        for _ in range(self._index):
            seeds.next_stream(self.device)
        new: dict[int, Tensor] = {}
        found = self._find(cut, args, kwargs)
        for every, held, arrived in zip(cut.crossing, found, self._arrived, strict=True):
            for placeholder in held:
                if all(place.is_argument for place in every):
                    new[id(placeholder)] = arrived.clone()
                else:
                    _overwrite(placeholder, arrived)
        args = tuple(new.get(id(value), value) for value in args)
        return args, {name: new.get(id(value), value) for name, value in kwargs.items()}


def _overwrite(placeholder: Tensor, arrived: Tensor) -> None:
    """It stays the same Python object, so every variable that holds it sees the change."""
    if is_view(placeholder):
        torch.utils.swap_tensors(placeholder, arrived.clone())
    else:
        placeholder.data = torch.empty_like(arrived)
        placeholder.copy_(arrived)


def _without_memory(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _form(output: Any) -> Any:
    tree = Tree(output)
    values = [value for value in tree.values if isinstance(value, PLAIN)]
    return tree.structure, [tensor.shape for tensor in tree.tensors], values
