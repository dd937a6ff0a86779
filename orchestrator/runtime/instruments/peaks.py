"""One rank's peak rates: published for a known GPU, else measured once and remembered."""

import fcntl
import json
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from orchestrator.core import gpus
from orchestrator.core.options import Precision
from orchestrator.core.reports import Peak
from orchestrator.core.settings import digest
from orchestrator.core.spec import Spec
from orchestrator.host.machine import cache_folder
from orchestrator.runtime.backend.device import device_at, is_accelerator, synchronize
from orchestrator.runtime.model.precision import dtype_of

_LONG_ENOUGH_SECONDS = 0.01
_SECONDS_PER_KERNEL = 0.25
_LARGEST_SIDE = 8192
_COPIED_BYTES = 2**27


def peak_of(spec: Spec, device: torch.device) -> Peak:
    name = device_at(device).name()
    gpu = gpus.by_device_name(name)
    if gpu and (flops := gpu.flops(spec.precision)):
        peak = Peak(flops=flops, bandwidth=gpu.terabytes_per_s * 1e12, source="published")
    else:
        peak = _remembered(name, spec.number_format, device)
    if spec.peak_tflops is not None:
        peak |= {"flops": spec.peak_tflops * 1e12, "source": "stated"}
    return peak


def _remembered(name: str, precision: Precision, device: torch.device) -> Peak:
    threads = None if is_accelerator(device) else torch.get_num_threads()
    key = digest([name, precision.name, threads, torch.__version__])
    path = cache_folder() / "peaks" / f"{key}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # one rank measures, undisturbed by the others
        file.seek(0)
        try:
            return json.load(file)
        except ValueError:
            peak = _measure(dtype_of(precision), device)
            file.truncate(0)
            json.dump(peak, file)
            return peak


@torch.no_grad()
def _measure(dtype: torch.dtype, device: torch.device) -> Peak:
    def rand(*shape: int) -> torch.Tensor:
        return torch.rand(shape, device=device).to(dtype)

    def product(side: int) -> tuple[Callable[[], Any], int]:
        a, b = rand(side, side), rand(side, side)
        return lambda: a @ b, 2 * side**3

    # On a CPU, convolutions go to another library, which may be the faster one.
    def convolution(side: int) -> tuple[Callable[[], Any], int]:
        images = rand(max(1, side // 64) ** 2, 128, 14, 14).to(memory_format=torch.channels_last)
        weight = rand(128, 128, 3, 3).to(memory_format=torch.channels_last)
        return lambda: F.conv2d(images, weight, padding=1), 2 * images.numel() * 128 * 9

    rates = []
    for make in (product,) if is_accelerator(device) else (product, convolution):
        side = 64
        while _seconds(make(side)[0], device, 0) < _LONG_ENOUGH_SECONDS and side < _LARGEST_SIDE:
            side *= 2
        kernel, flops = make(side)
        rates.append(flops / _seconds(kernel, device, _SECONDS_PER_KERNEL))
    source, target = torch.ones(2, _COPIED_BYTES // 4, device=device)
    copying = _seconds(lambda: target.copy_(source), device, _SECONDS_PER_KERNEL)
    return {"flops": max(rates), "bandwidth": 2 * _COPIED_BYTES / copying, "source": "measured"}


def _seconds(kernel: Callable[[], Any], device: torch.device, budget: float) -> float:
    """The best of at least two calls."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        synchronize(device)
        start = time.perf_counter()
        kernel()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
