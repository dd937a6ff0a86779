"""Seeded random numbers in place of the values that a plan does not have, where code needs some."""

import zlib
from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.backend.torch_private import has_values, name_of, operands, pytree
from orchestrator.runtime.capture.recording.hazards import current_location

_GUESSED = "is_guessed"
_MOST_ELEMENTS = 2**22
# They choose among their inputs, as a router does.
_SORTS = {"aten::topk", "aten::sort"}
_ROUTES = _SORTS | {"aten::multinomial"}
_CHOOSES = _ROUTES | {f"aten::{name}" for name in ("argmax", "argmin", "max", "min")}
_COMPARES = {f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf")}
# A model's checks of its own values are taken to pass.
_CHECKS = {"aten::all": True, "aten::any": False}
_MOST_COMPARED = 2**16


class Guesses:
    def __init__(self) -> None:
        # Where guessed values first decided what the step does, as "file:line".
        self.decided_at: str | None = None
        self._sorted: dict[Any, tuple[Tensor, Tensor]] = {}

    def stands_in_for(self, op: Any, tensors: list[Tensor]) -> bool:
        """Whether a discrete result is worth having, since code may go on to read it."""
        name, elements = name_of(op), max((tensor.numel() for tensor in tensors), default=0)
        if name in _CHOOSES:
            return elements <= _MOST_ELEMENTS
        return name in _CHECKS or (name in _COMPARES and elements <= _MOST_COMPARED)

    def run(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor], *, decides: bool) -> Any:
        """With `decides`, the host or a shape depends on the result."""
        if all(map(has_values, tensors)) and not any(map(_is_guessed, tensors)):
            return op(*args, **kwargs)
        if decides or name_of(op) in _ROUTES:
            self._note()
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda t: _stand_in(t, _CHECKS.get(name_of(op))), (args, kwargs)
        )
        return _marked(self._computed(op, args, kwargs))

    def follow(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """What is computed from a guess is one too."""
        if any(map(_is_guessed, tensors)):
            return _marked(self._computed(op, args, kwargs))
        return op(*args, **kwargs)

    def _computed(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Like blocks sort the same guesses, which is slow."""
        if name_of(op) not in _SORTS or "values" in kwargs or not args[0].dim():
            return op(*args, **kwargs)
        values = args[0].detach().contiguous()
        checksum = zlib.crc32(values.view(torch.uint8).numpy().data)
        key = op, values.shape, values.dtype, checksum, repr((args[1:], kwargs))
        if key not in self._sorted:
            self._sorted[key] = op(*args, **kwargs)
        return tuple(each.clone() for each in self._sorted[key])

    def positions(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """Masks as indices, so that what they pick from can stay hollow."""
        found: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                found.append(index)
            else:
                nonzero = torch.ops.aten.nonzero.default
                found += self.run(nonzero, (index,), {}, [index], decides=True).unbind(1)
        return found

    def _note(self) -> None:
        if self.decided_at is None:
            places = [f"{file}:{line}" for file, line in current_location()]
            self.decided_at = places[0] if places else "the model"


def _stand_in(tensor: Tensor, mask: bool | None) -> Tensor:
    """Alike for tensors of one shape, so that `x == x` holds and like blocks do like work."""
    if has_values(tensor):
        return tensor
    if mask is not None:
        return torch.tensor(mask, dtype=tensor.dtype).expand(tensor.shape)
    draws = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
    return draws < 0.5 if tensor.dtype == torch.bool else draws.to(tensor.dtype)


def _is_guessed(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), _GUESSED)


def _marked(result: Any) -> Any:
    for tensor in operands([result]):
        if tensor.layout == torch.strided:
            setattr(tensor.untyped_storage(), _GUESSED, True)
    return result
