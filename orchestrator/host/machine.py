"""What kind of machine this is, found without importing torch or touching CUDA."""

import os
import platform
import shutil
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from orchestrator.core.errors import ClusterError
from orchestrator.host import libraries

# The fields that make two machines interchangeable for a result.
_TYPE_FIELDS = ("cpu", "cores", "gpu", "torch")
# With one of these, torch gives products in bf16 to oneDNN. Without, it runs plain loops.
_BF16_FLAGS = {"avx512bw", "bf16"}


def describe() -> dict[str, Any]:
    gpu, driver = _gpu()
    return {
        "host": platform.node(),
        "cpu": cpu_name(),
        "cores": os.cpu_count(),
        "cpu_lacks_bf16": not _BF16_FLAGS & _cpu_flags(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": gpu,
        "gpu_driver": driver,
        "compiler": shutil.which(os.environ.get("CXX", "g++")),
        "python": platform.python_version(),
        "torch": version_of("torch"),
        "ray": version_of("ray"),
        "orchestrator": version_of("ray-torch-orchestrator"),
        "libraries": libraries.installed(),
    }


def require_linux() -> None:
    if sys.platform != "linux":
        raise ClusterError("trials run only on Linux; from here, use `orchestrator submit`")


def machine_type(machine: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(machine.get(name) for name in _TYPE_FIELDS)


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def cpu_name() -> str:
    info = _cpu_info()
    name = info.get("model name", platform.machine())
    # Virtual machines give several generations one name.
    numbers = [info[key] for key in ("cpu family", "model", "CPU part") if key in info]
    return f"{name} ({'/'.join(numbers)})" if numbers else name


def _cpu_flags() -> set[str]:
    info = _cpu_info()
    return set(info.get("flags", info.get("Features", "")).split())


@cache
def _cpu_info() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}


def cache_folder() -> Path:
    """Where compiled code and measured peaks are kept between sweeps."""
    if chosen := os.environ.get("ORCHESTRATOR_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orchestrator"


@cache
def cores_near(gpu: str) -> frozenset[int]:
    """Those of its NUMA node, by its index or its UUID. None where NVML does not say."""
    import pynvml

    try:
        pynvml.nvmlInit()
        if gpu.isdecimal():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
        cores = range(os.cpu_count() or 1)
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, len(cores) // 64 + 1)
    except pynvml.NVMLError:
        return frozenset()
    return frozenset(core for core in cores if words[core // 64] >> core % 64 & 1)


def _gpu() -> tuple[str | None, str | None]:
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
            return name, pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None, None
