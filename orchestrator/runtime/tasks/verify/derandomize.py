"""Turns dropout off for verification, whose processes are thrown away afterwards.

Masks cannot be matched instead: they depend on the kernel, the precision and the layout.
"""

from typing import Any

import torch
import torch.nn.functional as F

_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)
_DROPOUT_POSITION = 4


class DropoutOff:
    """Create it before the user's module is imported, which may bind these functions by name."""

    def __init__(self) -> None:
        self.was_needed = False
        attention = F.scaled_dot_product_attention

        def identity(
            input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
        ) -> torch.Tensor:
            self._saw(p if training else 0.0)
            return input

        def plain_attention(*args: Any, dropout_p: float = 0.0, **kwargs: Any) -> torch.Tensor:
            if len(args) > _DROPOUT_POSITION:
                dropout_p = args[_DROPOUT_POSITION]
                args = (*args[:_DROPOUT_POSITION], 0.0, *args[_DROPOUT_POSITION + 1 :])
            self._saw(dropout_p)
            return attention(*args, **kwargs)

        for name in _DROPOUTS:
            setattr(F, name, identity)
        F.scaled_dot_product_attention = plain_attention

    def inside_kernels(self, model: torch.nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, torch.nn.RNNBase):
                self._saw(module.dropout)
                module.dropout = 0.0

    def _saw(self, probability: float) -> None:
        if not torch.compiler.is_compiling() and probability > 0:
            self.was_needed = True
