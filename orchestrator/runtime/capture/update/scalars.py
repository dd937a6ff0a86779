"""Keeps an optimizer's scalars on the device, so that they stay inputs of a graph."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SUBTRACT = (Tensor.sub, Tensor.sub_, torch.sub)
_AS_ADDCMUL: dict[Any, Any] = {
    **dict.fromkeys((Tensor.add, Tensor.sub, torch.add, torch.sub), torch.addcmul),
    **dict.fromkeys((Tensor.add_, Tensor.sub_), Tensor.addcmul_),
}
_WITH_VALUE = (
    Tensor.addcdiv,
    Tensor.addcdiv_,
    Tensor.addcmul,
    Tensor.addcmul_,
    torch.addcdiv,
    torch.addcmul,
)


class ScalarsAsTensors(TorchFunctionMode):
    """`step.item()` stays a tensor, with a Python float's precision, and may be a coefficient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.item:
            return args[0].double()
        coefficient = "alpha" if func in _AS_ADDCMUL else "value" if func in _WITH_VALUE else ""
        if isinstance(kwargs.get(coefficient), Tensor):
            factor = kwargs.pop(coefficient)
            if func in _AS_ADDCMUL:  # which rounds once, as `add` does
                sign = -1 if func in _SUBTRACT else 1
                return _AS_ADDCMUL[func](*args, factor.to(args[0].dtype), value=sign, **kwargs)
            args = (args[0], args[1] * factor, *args[2:])
        return func(*args, **kwargs)
