"""checkpointing=selective: a block keeps its costly results, and recomputes the cheap ones."""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from orchestrator.runtime.backend.torch_private import (
    OpOverload,
    TorchDispatchMode,
    arguments_by_name,
    name_of,
    pytree,
    tensors_in,
    written_by,
)

_ATEN = torch.ops.aten
_PRODUCTS = [getattr(_ATEN, name).default for name in ("mm", "addmm", "_scaled_mm", "convolution")]
_ATTENTION = "aten::_scaled_dot_product_"


def for_the_compiler() -> Any:
    """Torch's own. Outside a compiler it fails when a kept result is changed in place."""
    kernels = (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    )
    attention = [getattr(_ATEN, f"_scaled_dot_product_{name}").default for name in kernels]
    return create_selective_checkpoint_contexts([*_PRODUCTS, *attention])


def is_costly(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if op in _PRODUCTS:
        return True
    # One that draws has to run again, or the draws after it would be others.
    is_attention = isinstance(op, OpOverload) and name_of(op).startswith(_ATTENTION)
    return is_attention and not arguments_by_name(op, args, kwargs).get("dropout_p", 1)


def _aliases(result: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.detach, result)


def _memories(value: Any) -> set[StorageWeakRef]:
    dense = (tensor for tensor in tensors_in(value) if tensor.layout == torch.strided)
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in dense}


class Keeping(TorchDispatchMode):
    """Around the first run of a block."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # None where the result has been overwritten since.
        self.results: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, OpOverload) and (
            written := _memories(list(written_by(op, args, kwargs)))
        ):
            self.results = [None if written & _memories(kept) else kept for kept in self.results]
        result = op(*args, **kwargs)
        if is_costly(op, args, kwargs):
            self.results.append(_aliases(result))
        return result


class Reusing(TorchDispatchMode):
    """Around a later run."""

    supports_higher_order_operators = True

    def __init__(self, first: Keeping) -> None:
        super().__init__()
        self._results = iter(first.results)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kept = next(self._results) if is_costly(op, args, kwargs) else None
        return op(*args, **kwargs) if kept is None else _aliases(kept)
