"""Notices, in microseconds, that Python state which a step may read has changed.

It looks at modules, at the variables that the user's functions refer to, and at the small objects
and containers that those hold. A change only says that the step has to be recorded again; the
recordings say whether it mattered.
"""

import dis
import logging
import random
import sys
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Mapping
from functools import cache, partial
from operator import attrgetter, getitem, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor, nn

from orchestrator.host.fingerprints import is_users
from orchestrator.runtime.backend.torch_private import (
    GRADIENT_HOOKS,
    MODULE_INTERNALS,
    dict_version,
    global_module_hooks,
    hooks_registered,
    tables_of,
)
from orchestrator.runtime.backend.trees import PLAIN
from orchestrator.runtime.capture.recording.hazards import lacks_fixed_memory

T = TypeVar("T")
_DEEPEST = 4
_LARGEST_CONTAINER = 256
_MISSING = object()
_HOST_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)
_NOT_STATE = (torch.optim.Optimizer, logging.Logger, torch.utils.data.DataLoader, Tensor)
_ADDRESS, _REQUIRES_GRAD = Tensor.data_ptr, attrgetter("requires_grad")


class Slot(NamedTuple):
    """`holder[key]`, or the length of `holder` if the key is None."""

    holder: Any
    key: Any
    name: str
    # Part of a model's make-up, such as a parameter, a hook or a mode.
    structural: bool
    # Keeps the holder's identity from being reused.
    owner: Any

    @property
    def identity(self) -> Hashable:
        return id(self.owner), self.key

    @property
    def is_mode(self) -> bool:
        return self.structural and self.key == "training"

    def read(self) -> Any:
        try:
            return len(self.holder) if self.key is None else self.holder[self.key]
        except (LookupError, ValueError):
            return _MISSING

    def can_take(self, value: Any) -> bool:
        """Whether `write` could put a value back that was read from it."""
        return self.key is not None and value is not _MISSING and self.read() is not _MISSING

    def write(self, value: Any) -> None:
        if isinstance(self.owner, type):
            setattr(self.owner, self.key, value)
        else:
            self.holder[self.key] = value


class _Cell:
    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, key: Any) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, key: Any, value: Any) -> None:
        self._cell.cell_contents = value


class Watch:
    """The state that can be reached from `roots`, as it is now."""

    def __init__(self, roots: Mapping[str, Any], ignored: Collection[Hashable] = ()) -> None:
        walk = _Walk(roots)
        self.generators, self.modules = walk.generators, walk.modules
        self._slots = [slot for slot in walk.slots if slot.identity not in ignored]
        self._values = [slot.read() for slot in self._slots]
        found = {id(value): value for value in self._values if _is_addressable(value)}
        self._tensor_ids, self._tensors = set(found), list(found.values())
        self._facts, self._gradient_hooks = self._tensor_facts(), self._current_gradient_hooks()
        # A dict that is watched whole counts its own writes, so one look stands for all its slots.
        whole = {id(s.holder): s.holder for s in self._slots if s.key is None}
        whole = {key: table for key, table in whole.items() if type(table) in (dict, OrderedDict)}
        for slot in walk.slots:
            if slot.identity in ignored:
                whole.pop(id(slot.holder), None)
        # A module's empty tables are most of them, and matter only if a hook is registered.
        unused = {id(s.holder) for s in self._slots if s.structural and not len(s.holder)}
        hooks = filter(None, map(GRADIENT_HOOKS, self._tensors))
        self._tables = [*(table for key, table in whole.items() if key not in unused), *hooks]
        rest = [
            (slot, value)
            for slot, value in zip(self._slots, self._values, strict=True)
            if id(slot.holder) not in whole and value is not _MISSING
        ]
        self._sized = [slot.holder for slot, _ in rest if slot.key is None]
        self._holders = [slot.holder for slot, _ in rest if slot.key is not None]
        self._keys = [slot.key for slot, _ in rest if slot.key is not None]
        self._held = [value for slot, value in rest if slot.key is not None]
        self._counts = self._current_counts()

    def unchanged(self) -> bool:
        if self._tensor_facts() != self._facts:
            return False
        try:
            same = all(map(is_, map(getitem, self._holders, self._keys), self._held))
        except (LookupError, ValueError):
            return False
        counts = self._current_counts()
        if same and counts == self._counts:
            return True
        self._counts = counts  # something was written, but perhaps the same again
        return not (self.changes() or self.tensors_changed())

    def changes(self) -> list[tuple[Slot, Any]]:
        """The slots that hold something else now, each with what it held."""
        pairs = zip(self._slots, self._values, strict=True)
        return [(slot, old) for slot, old in pairs if not _same(slot.read(), old)]

    def tensors_changed(self) -> bool:
        """Whether one has moved, has been frozen or thawed, or has other hooks."""
        hooks = self._current_gradient_hooks()
        return self._tensor_facts() != self._facts or hooks != self._gradient_hooks

    def held(self, kind: type[T]) -> list[T]:
        return list({id(v): v for v in self._values if isinstance(v, kind)}.values())

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensor_ids

    def _current_counts(self) -> tuple[int, list[int]]:
        """Versions only grow, so their sum shows any write."""
        writes = sum(map(dict_version, self._tables), hooks_registered())
        return writes, [*map(len, self._sized)]

    def _tensor_facts(self) -> tuple[list[int], bytes]:
        return [*map(_ADDRESS, self._tensors)], bytes(map(_REQUIRES_GRAD, self._tensors))

    def _current_gradient_hooks(self) -> list[dict[int, Any]]:
        return [dict(hooks or {}) for hooks in map(GRADIENT_HOOKS, self._tensors)]


def _is_addressable(value: Any) -> bool:
    return isinstance(value, Tensor) and not (
        nn.parameter.is_lazy(value) or lacks_fixed_memory(value)
    )


def _same(now: Any, old: Any) -> bool:
    return now is old or (type(now) is type(old) and isinstance(old, PLAIN) and now == old)


class _Walk:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.slots: list[Slot] = []
        self.modules: list[nn.Module] = []
        self.generators: list[Any] = []
        self._seen: dict[int, Any] = {}
        # Breadth first, so that each object is reached by its shortest path.
        self._queue = [(root, name, 0) for name, root in roots.items()]
        for table in global_module_hooks():
            self._container(table, "the global module hooks", 0, structural=True)
        for value, name, depth in self._queue:
            if not isinstance(value, PLAIN) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._open(value, name, depth)

    def _open(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, nn.Module):
            self._module(value, name)
        elif isinstance(value, _HOST_GENERATORS):
            self.generators += [] if isinstance(value, random.SystemRandom) else [value]
        elif depth > _DEEPEST or isinstance(value, _NOT_STATE):
            return
        elif isinstance(value, FunctionType):
            self._function(value, depth)
        elif isinstance(value, MethodType):
            self._queue += [(value.__self__, "self", depth), (value.__func__, name, depth)]
        elif isinstance(value, partial):
            self._queue += [
                (part, name, depth) for part in (value.func, value.args, value.keywords)
            ]
        elif isinstance(value, tuple):
            self._queue += [(part, name, depth + 1) for part in value[:_LARGEST_CONTAINER]]
        elif type(value) in (list, set) or isinstance(value, dict):
            self._container(value, name, depth)
        elif isinstance(value, type | ModuleType):
            self._namespace(value, depth)
        elif type(attributes := _attributes(value)) is dict:
            self._container(attributes, name, depth)
            self._queue.append((type(value), name, depth))

    def _module(self, module: nn.Module, name: str) -> None:
        self.modules.append(module)
        self._queue.append((type(module), name, 0))
        own = vars(module)
        self.slots.append(Slot(own, None, name, False, own))
        self._add(own, ["training"], name, 0, structural=True)
        self._add(own, own.keys() - MODULE_INTERNALS, name, 0)
        for table in tables_of(module):
            self._container(table, name, 0, structural=True)

    def _function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        self._queue.append((vars(function).get("__wrapped__"), "", depth))
        if not _is_own(code.co_filename):  # a library's wrapper may hold the user's function
            held = [Slot(_Cell(c), 0, "", False, c).read() for c in function.__closure__ or ()]
            self._queue += [(f, "", depth + 1) for f in held if isinstance(f, FunctionType)]
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.slots.append(slot := Slot(_Cell(cell), 0, name, False, cell))
            self._queue.append((slot.read(), name, depth + 1))
        self._queue.append((function.__defaults__, function.__name__, depth))
        self._add(function.__globals__, _globals_used(code), "", depth)

    def _namespace(self, value: type | ModuleType, depth: int) -> None:
        """A class or a Python module, if it is the user's own."""
        if isinstance(value, type):
            self._queue += [(base, "", depth) for base in value.__bases__]
        if _is_own(_file_of(value)):
            own = vars(value)
            keys = [key for key in own if not key.startswith("__") or key == "__call__"]
            # A method cannot change without a patch; what it refers to can.
            methods = [key for key in keys if isinstance(own[key], FunctionType | type)]
            self._queue += [
                (own[key], key, depth + isinstance(value, ModuleType)) for key in methods
            ]
            self._add(own, set(keys) - set(methods), value.__name__, depth, owner=value)

    def _container(self, holder: Any, name: str, depth: int, *, structural: bool = False) -> None:
        self.slots.append(Slot(holder, None, name, structural, holder))
        if not isinstance(holder, set) and (structural or len(holder) <= _LARGEST_CONTAINER):
            keys = range(len(holder)) if isinstance(holder, list) else list(holder)
            self._add(holder, keys, name, depth, structural=structural)

    def _add(
        self,
        holder: Any,
        keys: Iterable[Any],
        name: str,
        depth: int,
        *,
        structural: bool = False,
        owner: Any = None,
    ) -> None:
        for key in keys:
            if key is not None and (isinstance(holder, list) or key in holder):
                path = f"{name}.{key}".lstrip(".") if isinstance(key, str) else f"{name}[{key!r}]"
                self.slots.append(
                    Slot(holder, key, path, structural, holder if owner is None else owner)
                )
                self._queue.append((holder[key], path, depth + 1))


def _attributes(value: Any) -> Any:
    """Not `getattr`, which would run a proxy's code. The steps of this package are no state."""
    if type(value).__module__.startswith("orchestrator.runtime") or not type(value).__dictoffset__:
        return None
    return object.__getattribute__(value, "__dict__")


def _is_own(file: str) -> bool:
    """Code typed into a prompt has no file, and is the user's too."""
    return is_users(file) or (file.startswith("<") and not file.startswith(("<frozen", "<built")))


def _file_of(value: type | ModuleType) -> str:
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    own = vars(module) if module else {"__name__": "__main__"}
    return own.get("__file__") or ("<stdin>" if own["__name__"] == "__main__" else "<built-in>")


@cache
def _globals_used(code: CodeType) -> frozenset[str]:
    names = {i.argval for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL")}
    inner = (_globals_used(c) for c in code.co_consts if isinstance(c, CodeType))
    return frozenset(names).union(*inner)
