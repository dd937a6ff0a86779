"""Takes the weights out of a module that another rank runs."""

import torch
from torch import Tensor, nn

from orchestrator.runtime.backend.torch_private import slots_of


def hollow_out(block: nn.Module, kept: set[Tensor], device: torch.device) -> None:
    """Its modules stay, and an empty tensor tells the type of each weight that has gone."""
    for module in block.modules():
        for _, table, key in slots_of(module, recurse=False):
            if table[key] not in kept:
                vars(module)[key] = torch.empty(0, dtype=table.pop(key).dtype, device=device)
