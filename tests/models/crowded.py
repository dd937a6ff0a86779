"""Workloads that do on a CPU what others do on a GPU."""

import torch
import torch.distributed as dist
from torch import nn

from orchestrator import Workload


def workload(loss):
    return Workload(nn.Linear(16, 4), lambda size, rng: torch.randn(size, 16, generator=rng), loss)


def no_room_for_an_eager_pass(rank: int = 0) -> Workload:
    """As beside a CUDA graph's pool, once the step has been replayed."""
    first_weights = []

    def loss(model, x):
        if type(x) is torch.Tensor and dist.get_rank() == rank:
            with (
                torch.utils._python_dispatch._disable_current_modes(),
                torch._C.DisableTorchFunction(),
            ):
                if not first_weights:
                    first_weights.append(model.weight.detach().clone())
                if not first_weights[0].equal(model.weight):
                    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return model(x).square().mean()

    return workload(loss)


def asks_for_tf32() -> Workload:
    """Its loss is 1 if products may use TF32."""
    torch.set_float32_matmul_precision("high")
    return workload(lambda model, x: 0 * model(x).sum() + torch.backends.cuda.matmul.allow_tf32)
