"""Finds the tensors in a batch or a result, whatever holds them, and puts others in their place.

Torch's pytree knows only registered containers. Batches also come as `BatchEncoding`s,
dataclasses and graph objects, so any other object is opened through its attributes.
"""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from orchestrator.runtime.backend.torch_private import is_pytree_node, pytree

PLAIN = (bool, int, float, str, bytes, type(None))
_NEVER_OPENED = (*PLAIN, type, FunctionType, MethodType, ModuleType, nn.Module)


class Tree:
    """`tensors` has each tensor once. `values` are the largest parts that hold no tensor."""

    def __init__(self, root: Any) -> None:
        self.tensors: list[Tensor] = []
        self.values: list[Any] = []
        self._root = root
        self._positions: dict[int, int] = {}
        # A tensor's position, None for a value, or a container's type, keys and parts.
        self.structure: Hashable = self._visit(root, ())

    def rebuilt(self, tensors: Sequence[Tensor], values: Sequence[Any] | None = None) -> Any:
        """The same in new containers, which may be changed without harm to the original."""
        return _rebuild(
            self._root, self.structure, tensors, iter(self.values if values is None else values)
        )

    def containers(self) -> list[Any]:
        """Those that hold a tensor, in an order that depends only on the structure."""
        return list(_containers(self._root, self.structure))

    def _visit(self, node: Any, parents: tuple[int, ...]) -> Any:
        if isinstance(node, Tensor):
            position = self._positions.setdefault(id(node), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(node)
            return position
        start = len(self.values)
        if not isinstance(node, _NEVER_OPENED) and id(node) not in parents:
            children, parents = children_of(node), (*parents, id(node))
            parts = [self._visit(child, parents) for child in children.values()]
            if parts.count(None) < len(parts):
                return type(node), tuple(children), tuple(parts)
        self.values[start:] = [node]
        return None


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    tree = Tree(value)
    return tree.rebuilt([function(tensor) for tensor in tree.tensors])


def fresh(batch: Any) -> Any:
    """The same tensors in new containers, for a batch that is used twice: a loss may pop."""
    return map_tensors(lambda tensor: tensor, batch)


def shapes_of(batch: Any) -> Hashable:
    return tuple(tensor.shape for tensor in Tree(batch).tensors)


def children_of(node: Any) -> dict[Any, Any]:
    # By its real type, since a stand-in for a value claims that value's class.
    if issubclass(type(node), dict):
        return node
    if issubclass(type(node), tuple | list):
        return dict(enumerate(node))
    if is_pytree_node(node):
        return dict(enumerate(_one_level(node)[0]))
    state: Any = object.__getstate__(node) if type(node).__module__ != "builtins" else None
    own, slots = state if isinstance(state, tuple) else (state, None)
    # A weak reference points back at the owner, whose `__copy__` renews it.
    attributes = (own or {}) | (slots or {})
    return {key: value for key, value in attributes.items() if type(value) is not weakref.ref}


def set_child(node: Any, key: Any, child: Any) -> None:
    if isinstance(node, dict | list):
        node[key] = child
    else:
        object.__setattr__(node, key, child)  # also in a frozen dataclass


def _containers(node: Any, structure: Any) -> Iterator[Any]:
    if isinstance(structure, tuple):
        yield node
        (_, keys, parts), children = structure, children_of(node)
        for key, part in zip(keys, parts, strict=True):
            yield from _containers(children[key], part)


def _one_level(node: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(node, is_leaf=lambda part: part is not node)


def _rebuild(node: Any, structure: Any, tensors: Sequence[Tensor], values: Iterator[Any]) -> Any:
    if structure is None:
        return next(values)
    if isinstance(structure, int):
        return tensors[structure]
    kind, keys, parts = structure
    registered = is_pytree_node(node) and not isinstance(node, dict | list)
    if not (registered or isinstance(node, tuple)):
        node = copy.copy(node)
    children = children_of(node)
    new = [
        _rebuild(children[key], part, tensors, values)
        for key, part in zip(keys, parts, strict=True)
    ]
    if kind is tuple:
        return tuple(new)
    if registered:
        return pytree.tree_unflatten(new, _one_level(node)[1])
    if isinstance(node, tuple):
        return tuple.__new__(kind, new)
    for key, child in zip(keys, new, strict=True):
        set_child(node, key, child)
    return node
