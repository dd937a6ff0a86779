"""Changes to other libraries and to the environment that last for a `with` block."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def updated(table: MutableMapping[Any, Any], changes: Mapping[Any, Any]) -> Iterator[None]:
    """What the block itself changes in the table is put back too."""
    before = dict(table)
    table.update(changes)
    try:
        yield
    finally:
        for key in table.keys() - before:
            del table[key]
        table.update(before)
