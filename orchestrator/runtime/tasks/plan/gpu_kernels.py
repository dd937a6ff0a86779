"""The places where a GPU runs other kernels than the CPU on which a plan is traced."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

# CUDA's autocast computes these in fp32, and the CPU's does not.
_IN_FP32 = {F.layer_norm, F.group_norm, F.softmax, F.log_softmax} | {
    getattr(owner, name) for owner in (torch, torch.Tensor) for name in ("softmax", "log_softmax")
}


class GpuKernels(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.backward:
            # A mode is off while it handles a call, and checkpointed blocks run again in this one.
            # Given an edge in place of the tensor, torch does not hand the call back.
            with self:
                edge = torch.autograd.graph.get_gradient_edge(args[0])
                return torch.autograd.backward(edge, kwargs.pop("gradient", None), **kwargs)
        if func is F.scaled_dot_product_attention:  # dropout would select the unfused kernel
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
            kwargs.pop("dropout_p", None)
        elif func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask is one byte each
        elif func in _IN_FP32 and torch.is_autocast_enabled("cpu") and not kwargs.get("dtype"):
            args = tuple(map(_widened, args))
            kwargs = {key: _widened(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
