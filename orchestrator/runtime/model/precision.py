"""What a row of `PRECISIONS` means in torch."""

from contextlib import AbstractContextManager, nullcontext
from pkgutil import resolve_name
from typing import Any

import torch

from orchestrator.core.options import Precision

_COARSE = ("tf32", "bf16")


def dtype_of(precision: Precision) -> torch.dtype:
    return getattr(torch, precision.dtype)


def apply_precision(
    precision: Precision, model: torch.nn.Module, device: torch.device
) -> list[str]:
    """Once the user's code has run, which may have chosen TF32 for the process. Returns notes."""
    backends, notes = torch.backends, []
    products = (backends.cuda.matmul, backends.mkldnn.matmul)  # type: ignore[attr-defined]
    if not precision.allows_tf32 and any(each.fp32_precision in _COARSE for each in products):
        notes.append(
            f"the workload asks for TF32 or bf16 in fp32 products, and precision={precision.name} "
            "has turned that off; sweep precision=tf32"
        )
    backends.fp32_precision = "none"  # type: ignore[attr-defined]
    torch.set_float32_matmul_precision("high" if precision.allows_tf32 else "highest")
    backends.cudnn.allow_tf32 = precision.allows_tf32
    return notes + (resolve_name(precision.convert)(model, device) if precision.convert else [])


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
