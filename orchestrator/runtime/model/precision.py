"""What a row of `PRECISIONS` means in torch."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from orchestrator.core.options import Precision


def dtype_of(precision: Precision) -> torch.dtype:
    return getattr(torch, precision.dtype)


def autocast(
    device: torch.device, dtype: torch.dtype, cache_casts: bool
) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, cache_enabled=cache_casts)
