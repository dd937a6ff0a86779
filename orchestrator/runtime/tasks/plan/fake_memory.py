"""Memory on fake tensors: how much a real step would hold."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from orchestrator.runtime.backend.torch_private import TorchDispatchMode, local, tensors_in


class Allocations(TorchDispatchMode):
    """Follows the bytes of all storages that are alive."""

    def __init__(self) -> None:
        super().__init__()
        self._alive: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._now = self._peak = 0

    def restart(self) -> int:
        """Returns the peak since the last call."""
        self._measure_again()
        peak, self._peak = self._peak, self._now
        return peak

    def note(self, value: Any) -> None:
        for tensor in map(local, tensors_in(value)):
            if tensor.layout != torch.strided or tensor.device.type == "meta":
                continue
            if (key := id(storage := tensor.untyped_storage())) not in self._alive:
                self._alive[key] = weakref.ref(storage), storage.nbytes()
                self._now += storage.nbytes()
                weakref.finalize(storage, self._freed, key)
        self._peak = max(self._peak, self._now)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.namespace in ("fsdp", "profiler"):
            self._measure_again()
        if op.namespace != "prim":
            self.note(result)
        return result

    def _measure_again(self) -> None:
        """FSDP frees and refills storages by resizing them, which is no operator."""
        for key, (reference, size) in list(self._alive.items()):
            if (storage := reference()) is not None and storage.nbytes() != size:
                self._now += storage.nbytes() - size
                self._alive[key] = reference, storage.nbytes()

    def _freed(self, key: int) -> None:
        self._now -= self._alive.pop(key)[1]


class GpuKernels(TorchFunctionMode):
    """The two places where a CPU keeps much more for backward than a GPU does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.scaled_dot_product_attention:  # dropout would select the unfused kernel
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
        elif func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask is one byte each
        return func(*args, **kwargs)
