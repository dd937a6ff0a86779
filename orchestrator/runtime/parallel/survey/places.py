"""Where running code keeps its tensors: in a call's arguments, and in its callers' variables."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from orchestrator.host.fingerprints import PACKAGE
from orchestrator.runtime.backend.torch_private import MODULE_INTERNALS

_DEEPEST, _WIDEST = 4, 512
_NO_CALLERS = (inspect.getfile(nn.Module), str(PACKAGE / "runtime"))

# A function, and how many of its frames lie further in. None for the call's own arguments.
Caller = tuple[CodeType, int] | None


class Place(NamedTuple):
    caller: Caller
    # The variable or the argument, and the keys that lead from it to the tensor.
    path: tuple[Any, ...]

    @property
    def is_argument(self) -> bool:
        return self.caller is None and len(self.path) == 1


def arguments_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Caller, Mapping[Any, Any]]:
    return {None: {**dict(enumerate(args)), **kwargs}}


def callers_up_to(outermost: CodeType) -> dict[Caller, Mapping[Any, Any]]:
    """The variables of each, from the innermost."""
    found: dict[Caller, Mapping[Any, Any]] = {}
    frame, seen = inspect.currentframe(), Counter[CodeType]()
    while frame is not None and (code := frame.f_code) is not outermost:
        if not code.co_filename.startswith(_NO_CALLERS):
            found[code, seen[code]] = frame.f_locals
            seen[code] += 1
        frame = frame.f_back
    return found


def all_tensors(variables: Mapping[Caller, Mapping[Any, Any]]) -> Iterator[tuple[Place, Tensor]]:
    def visit(value: Any, caller: Caller, path: tuple[Any, ...]) -> Iterator[tuple[Place, Tensor]]:
        if isinstance(value, Tensor):
            yield Place(caller, path), value
        elif len(path) < _DEEPEST and len(parts := _parts(value)) <= _WIDEST:
            for key, part in parts.items():
                yield from visit(part, caller, (*path, key))

    for caller, names in variables.items():
        for name, value in names.items():
            yield from visit(value, caller, (name,))


def tensor_at(place: Place, variables: Mapping[Caller, Mapping[Any, Any]]) -> Tensor | None:
    value: Any = variables.get(place.caller, {}).get(place.path[0])
    for key in place.path[1:]:
        value = _parts(value).get(key)
    return value if isinstance(value, Tensor) else None


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value[: _WIDEST + 1]))
    if isinstance(value, type | FunctionType | MethodType | ModuleType):
        return {}
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        return {key: part for key, part in attributes.items() if key not in MODULE_INTERNALS}
    return attributes
