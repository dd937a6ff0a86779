"""Puts a function of ours in the place of one of `torch.nn.functional`."""

import sys
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F


def intercept(name: str, replacement: Callable[..., Any]) -> None:
    """Also in the modules that have imported it by name."""
    plain = getattr(F, name)
    setattr(F, name, replacement)
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] != "torch":
            names = getattr(module, "__dict__", {})
            for key in [key for key, value in names.items() if value is plain]:
                setattr(module, key, replacement)
