"""A model's repeated blocks."""

from collections.abc import Sequence

from torch import nn

from orchestrator.core.errors import InvalidTrial


def find_blocks(model: nn.Module, named: Sequence[nn.Module] | None, key: str) -> list[nn.Module]:
    """`named` if given, else the members of the model's outermost lists and sequences.

    `key` is the setting that needs them.
    """
    blocks = list(named) if named is not None else members(model)
    if not blocks:
        raise InvalidTrial(
            f"{key} works on a model's blocks, and {type(model).__name__} has no nn.Sequential "
            "or nn.ModuleList; name them with Workload(blocks=...)"
        )
    return blocks


def members(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, nn.Sequential | nn.ModuleList):
        return [block for child in module.children() for block in members(child)]
    found = []
    for child in module.children():
        if isinstance(child, nn.ModuleList):  # it has no forward of its own
            found += members(child)
        elif next(child.parameters(), None) is not None:
            found.append(child)
    return found
