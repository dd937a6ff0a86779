"""The process groups whose collectives a graph may hold, by their names."""

from typing import Any

import torch
from torch import Tensor

from orchestrator.runtime.backend.torch_private import (
    TorchDispatchMode,
    arguments_by_name,
    group_named,
    name_of,
)

# Their ranks get the same batches, so they record together and can really communicate.
IN_STEP: set[str] = set()
# Their ranks get other batches, so one may record while the rest replay. It communicates only in a
# replay, and nothing that the host reads may depend on the result.
APART: set[str] = set()


def is_allowed(op: Any, leaves: list[Any]) -> bool:
    groups = {leaf for leaf in leaves if isinstance(leaf, str)}
    return name_of(op).endswith("::wait_tensor") or bool(groups & (IN_STEP | APART))


def is_apart(op: Any, args: Any) -> bool:
    is_collective = getattr(op, "namespace", None) == "_c10d_functional"
    return is_collective and any(isinstance(value, str) and value in APART for value in args)


class WithoutPeers(TorchDispatchMode):
    """Takes every rank that is apart to hold what this one does."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_apart(op, args):
            return op(*args, **kwargs)
        own: Tensor = args[0]
        given, name = arguments_by_name(op, args, kwargs), name_of(op)
        ranks = group_named(given["group_name"]).size()
        result = own
        if "all_gather" in name:
            result = torch.cat([own] * ranks)
        elif "reduce_scatter" in name:
            result = own.chunk(ranks)[0]
        if "out" in given:
            return given["out"].copy_(result)
        return own if name.endswith("_") else result.clone()
