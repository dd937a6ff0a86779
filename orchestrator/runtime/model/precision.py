"""What a row of `PRECISIONS` means in torch."""

from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any

import torch

from orchestrator.core.options import Precision


def dtype_of(precision: Precision) -> torch.dtype:
    return getattr(torch, precision.dtype)


def computing_in(
    precision: Precision, device: torch.device, *, cache_casts: bool
) -> AbstractContextManager[Any]:
    if precision.context is None:
        return nullcontext()
    return resolve_name(precision.context)(device, dtype_of(precision), cache_casts)


def autocast(
    device: torch.device, dtype: torch.dtype, cache_casts: bool
) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype, cache_enabled=cache_casts)
