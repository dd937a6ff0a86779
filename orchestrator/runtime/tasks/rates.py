"""Times kernels and collectives of several sizes, to which `doctor` fits the cost model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean, median

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.core.options import BF16, FP32, PRECISIONS
from orchestrator.core.reports import RatesReport, TimedWork
from orchestrator.core.task import Task
from orchestrator.runtime.backend import distributed
from orchestrator.runtime.backend.device import (
    device_at,
    is_accelerator,
    select_device,
    time_calls,
)
from orchestrator.runtime.instruments.peaks import peak_of
from orchestrator.runtime.model.precision import dtype_of
from orchestrator.runtime.tasks.plan.summary import work_of
from orchestrator.runtime.tasks.plan.tracer import Tracer

_ROUNDS, _CALLS = 5, 4
_MESSAGE_BYTES = (2**10, 2**14, 2**18, 2**22, 2**24)
# How much larger a GPU's sides and messages are than a core's.
_OF_A_GPU = 8


def rates(task: Task, device: torch.device) -> RatesReport:
    """Of the device if the rank is alone, and else of the links between the ranks."""
    if task.spec.world_size > 1:
        return {"all_reduce": list(_all_reduces(device))}
    report: RatesReport = {"device": device_at(device).name(), "flops": {}}
    if is_accelerator(device):
        about = torch.get_device_module(device).get_device_properties(device)
        report |= {"memory": about.total_memory, "multiprocessors": about.multi_processor_count}
    else:
        report |= {"memory": psutil.virtual_memory().total, "multiprocessors": 0}
    for precision in (p for p in PRECISIONS.values() if p.runs_on(device.type) and not p.convert):
        select_device(device.type, device.index or 0, precision)
        peak = peak_of(replace(task.spec, precision=precision.name, peak_tflops=None), device)
        report["flops"][precision.name], report["bandwidth"] = peak["flops"], peak["bandwidth"]
    # What is trained in: 16 bits where they are the faster.
    is_low = is_accelerator(device)
    names = [name for name in report["flops"] if PRECISIONS[name].is_low] if is_low else [FP32.name]
    precision = PRECISIONS[max(names, key=lambda name: (report["flops"][name], name == BF16.name))]
    select_device(device.type, device.index or 0, precision)
    probes = _probes(device, dtype_of(precision))
    return report | {"precision": precision.name, "kernels": [_timed(p, device) for p in probes]}


def _probes(device: torch.device, dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    """Forward and backward passes, each ruled by another of the model's constants."""
    scale = _OF_A_GPU if is_accelerator(device) else 1

    def rand(*shape: int) -> Tensor:
        return torch.rand(shape, device=device, dtype=dtype, requires_grad=True)

    def passes(function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], object]:
        weights = list(function.parameters()) if isinstance(function, nn.Module) else []
        seed = torch.ones_like(function(*inputs))
        return lambda: torch.autograd.grad(function(*inputs), [*inputs, *weights], seed)

    for depth in (4, 16):
        layers = (layer for _ in range(depth) for layer in (nn.Linear(16, 16), nn.ReLU()))
        yield passes(nn.Sequential(*layers).to(device, dtype), rand(16, 16))
    for rows, width in ((128, 256), (512, 512), (256, 1024)):
        yield passes(F.linear, rand(scale * rows, scale * width), rand(*[scale * width] * 2))
    for rows in (256, 2048):
        yield passes(F.silu, rand(scale * rows, scale * 1024))
        yield passes(torch.mul, *(rand(scale * rows, scale * 1024) for _ in range(2)))
    for channels, side in ((64, 28), (256, 14)):
        images, weight = rand(4 * scale**2, channels, side, side), rand(channels, channels, 3, 3)
        yield passes(partial(F.conv2d, padding=1), images, weight)
    for length in (128, 512):
        attend = partial(F.scaled_dot_product_attention, is_causal=True)
        yield passes(attend, *(rand(2, 4 * scale, scale * length, 64) for _ in range(3)))


def _timed(probe: Callable[[], object], device: torch.device) -> TimedWork:
    seconds, tracer = _seconds(probe, device), Tracer({})
    with tracer.watching():
        probe()
    return TimedWork(work=work_of(tracer.ops), seconds=seconds)


def _all_reduces(device: torch.device) -> Iterator[tuple[int, float]]:
    for size in _MESSAGE_BYTES:
        buffer = torch.zeros(
            size * (_OF_A_GPU if is_accelerator(device) else 1) // 4, device=device
        )
        distributed.barrier(device)
        yield buffer.nbytes, _seconds(partial(dist.all_reduce, buffer), device)


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """Of calls that follow one another, so that the host runs ahead as it does in a step."""
    call()
    return median(fmean(time_calls(call, _CALLS, device)) for _ in range(_ROUNDS))
