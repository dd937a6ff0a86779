"""Published dense peaks of GPUs. docs/metrics.md gives the sources."""

from dataclasses import dataclass

# The driver's and the context's.
CONTEXT_BYTES = 2**30


@dataclass(frozen=True)
class Gpu:
    # Exactly as the driver reports them. Variants and MIG slices have other peaks.
    device_names: tuple[str, ...]
    # As the driver reports it.
    memory_mib: int
    terabytes_per_s: float
    fp32: float
    tf32: float | None
    fp16: float
    bf16: float | None
    fp8: float | None = None

    def flops(self, precision: str) -> float | None:
        """None where none is published, so that it has to be measured."""
        teraflops = getattr(self, precision, None)
        return teraflops and teraflops * 1e12


GPUS = {
    "b200": Gpu(("NVIDIA B200",), 183359, 8.0, 80, 1125, 2250, 2250, 4500),
    "mi300x": Gpu(("AMD Instinct MI300X",), 196592, 5.3, 163.4, 653.7, 1307, 1307, 2615),
    "h200": Gpu(("NVIDIA H200",), 143771, 4.8, 67, 494.5, 989, 989, 1979),
    "h100": Gpu(("NVIDIA H100 80GB HBM3",), 81559, 3.35, 67, 494.5, 989, 989, 1979),
    "h100-nvl": Gpu(("NVIDIA H100 NVL",), 95830, 3.9, 60, 417.5, 835, 835, 1671),
    "h100-pcie": Gpu(("NVIDIA H100 PCIe",), 81559, 2.0, 51, 378, 756, 756, 1513),
    "a100-80gb": Gpu(
        ("NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"), 81920, 2.0, 19.5, 156, 312, 312
    ),
    "a100-40gb": Gpu(
        ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"), 40960, 1.6, 19.5, 156, 312, 312
    ),
    "l40s": Gpu(("NVIDIA L40S",), 46068, 0.86, 91.6, 183, 362, 362, 733),
    "v100-32gb": Gpu(("Tesla V100-SXM2-32GB",), 32768, 0.9, 15.7, None, 125, None),
    "v100-16gb": Gpu(("Tesla V100-SXM2-16GB",), 16384, 0.9, 15.7, None, 125, None),
}
GPUS |= {"a100": GPUS["a100-80gb"], "v100": GPUS["v100-32gb"]}


def by_device_name(name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS.values() if name in gpu.device_names), None)


def capacity_bytes(gpu: Gpu) -> int:
    """What is left for tensors."""
    return gpu.memory_mib * 2**20 - CONTEXT_BYTES
