"""What a module writes into the containers that it is given, so that a replay can write it too.

Sentence-transformers' models add their embeddings to the dict of features, for example.
"""

from typing import Any, NamedTuple

from orchestrator.runtime.backend.torch_private import is_pytree_node
from orchestrator.runtime.backend.trees import Tree, children_of, set_child
from orchestrator.runtime.capture.recording.hazards import Hazard


class Write(NamedTuple):
    # Among the `Tree.containers` of the call.
    position: int
    # All the items of a list; or else the new and changed ones, by key.
    items: Any
    removed: tuple[Any, ...] = ()


class InputWrites:
    """Make it before the call."""

    def __init__(self, call: Tree) -> None:
        self._values = call.values
        self._before = [(each, dict(children_of(each))) for each in call.containers()]

    def found(self) -> list[Write]:
        # Those are the caller's own, since only containers of tensors are copied for a recording.
        if Tree(self._values).tensors:
            raise Hazard("it puts a tensor into a container that it was given without any")
        writes = []
        for position, (container, before) in enumerate(self._before):
            now = children_of(container)
            changed = {k: v for k, v in now.items() if k not in before or v is not before[k]}
            removed = tuple(key for key in before if key not in now)
            if not (changed or removed):
                continue
            if isinstance(container, list):
                writes.append(Write(position, list(container)))
            elif isinstance(container, dict) or not is_pytree_node(container):
                writes.append(Write(position, changed, removed))
            else:
                raise Hazard(f"it changes the {type(container).__name__} that it is given")
        return writes


def repeat_writes(writes: list[Write], call: Tree) -> None:
    containers = call.containers()
    for position, items, removed in writes:
        container = containers[position]
        if isinstance(container, list):
            container[:] = items
            continue
        for key in removed:
            if isinstance(container, dict):
                del container[key]
            else:
                object.__delattr__(container, key)
        for key, value in items.items():
            set_child(container, key, value)
