"""Settings that choose kernels: the attention back end, the memory format, and fp8."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from orchestrator.core.errors import InvalidTrial, OrchestratorError
from orchestrator.core.options import ATTENTIONS, AUTO
from orchestrator.core.spec import Spec
from orchestrator.runtime.backend.device import is_accelerator

_NO_KERNEL = re.compile("No available kernel|No viable backend")
_FP8_MULTIPLE = 16
_FIRST_FP8_GPU = (8, 9)
EMULATED = "fp8 is emulated on a CPU, so only its numbers count"


@contextmanager
def running(spec: Spec) -> Iterator[None]:
    """Around a step. Torch's choice of attention is the process's, so backward follows it too."""
    name = spec.attention
    try:
        with nullcontext() if name == AUTO else sdpa_kernel(getattr(SDPBackend, ATTENTIONS[name])):
            yield
    except RuntimeError as error:
        if name != AUTO and _NO_KERNEL.search(str(error)):
            raise InvalidTrial(
                f"attention={name} has no kernel for this device, type, mask or dropout; the "
                "rank's log has torch's reasons"
            ) from None
        if spec.kernels.channels_last and "view size is not compatible" in str(error):
            raise InvalidTrial(
                "kernels.channels_last=true needs `reshape` where the model calls `view` on a "
                "convolution's output"
            ) from None
        raise


def is_attention(operator: str) -> bool:
    """The unfused back end shows only by its softmax."""
    return operator.startswith(("aten::_scaled_dot_product_", "aten::_safe_softmax"))


def convolutions_in(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]


def to_channels_last(modules: Iterable[nn.Module]) -> None:
    """A convolution's output takes the format of its weight, and later layers keep it."""
    for convolution in convolutions_in(modules):
        for weight in convolution.parameters():
            if weight.dim() == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)


def to_fp8(model: nn.Module, device: torch.device) -> list[str]:
    """In place. Returns notes."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise OrchestratorError("precision=fp8 needs torchao: install the extra `fp8`") from None
    linears = [module for module in model.modules() if type(module) is nn.Linear]
    # The output layer stays in bf16, as is usual, since the loss is most sensitive to it.
    chosen = {
        layer for layer in linears[:-1] if not any(n % _FP8_MULTIPLE for n in layer.weight.shape)
    }
    if not chosen:
        raise InvalidTrial(
            f"precision=fp8 has no effect: it takes each nn.Linear but the last whose sizes are "
            f"multiples of {_FP8_MULTIPLE}"
        )
    if is_accelerator(device) and torch.cuda.get_device_capability(device) < _FIRST_FP8_GPU:
        raise InvalidTrial("precision=fp8 needs a GPU of compute capability 8.9 or later")
    config = Float8LinearConfig(emulate=not is_accelerator(device))
    for layer in chosen:
        # The same object, so that hooks, named blocks and the user's references stay valid.
        converted = convert_to_float8_training(layer, config=config)
        layer.__class__ = type(converted)
        vars(layer).update({k: v for k, v in vars(converted).items() if k not in vars(layer)})
    notes = [f"{len(chosen)} of its {len(linears)} linear layers are in fp8, and the rest in bf16"]
    return notes + [EMULATED] * config.emulate


def stop_emulating_fp8(model: nn.Module) -> None:
    """For a plan, which traces on a CPU the operators that a GPU would run."""
    for layer in model.modules():
        if (products := getattr(layer, "linear_mm_config", None)) is not None:
            real = (product._replace(emulate=False) for product in products)
            layer.linear_mm_config = type(products)(*real)
