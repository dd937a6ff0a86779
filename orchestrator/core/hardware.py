"""What `plan` knows of hardware. docs/planning.md gives the sources, and how the fit is made."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.core import gpus
from orchestrator.core.options import PRECISIONS
from orchestrator.core.rules import setting


@dataclass(frozen=True)
class Constants:
    """The cost model's. benchmarks/published.py fits those that its runs can tell."""

    # The host's time to launch one operator, and to replay a captured one.
    launch_s: float = setting(33e-6, kind=float, above=0)
    replay_s: float = setting(0.1e-6, kind=float, above=0)
    # The least that a kernel takes on the device.
    kernel_s: float = setting(2.8e-6, kind=float, above=0)
    # Of the best that the device is known to reach with such kernels.
    product_efficiency: float = setting(1.0, kind=float, above=0)
    convolution_efficiency: float = setting(0.95, kind=float, above=0)
    attention_efficiency: float = setting(0.88, kind=float, above=0)
    # What each petaFLOP adds: under a lasting load, a chip's clock falls as its rate rises.
    throttling_s: float = setting(0.33, kind=float, at_least=0)
    # Of the stated bandwidths.
    memory_efficiency: float = setting(0.72, kind=float, above=0)
    link_efficiency: float = setting(0.83, kind=float, above=0)
    network_efficiency: float = setting(0.62, kind=float, above=0)
    # The least that a collective takes, and what each step of its ring adds.
    collective_s: float = setting(19e-6, kind=float, above=0)
    link_hop_s: float = setting(2e-6, kind=float, above=0)
    network_hop_s: float = setting(10e-6, kind=float, above=0)
    # The share of overlapped communication that still delays the kernels beside it.
    contention: float = setting(0.2, kind=float, at_least=0)
    # The median error of a predicted step, in the median source that a fit has left out.
    error: float = setting(0.12, kind=float, above=0)


@dataclass(frozen=True)
class Hardware:
    """One device, and the node that it is in. A CPU's figures are those of one core."""

    name: str = ""
    is_gpu: bool = setting(True, kind=bool)
    # What is left for tensors.
    memory: float = setting(0, kind=float, takes_size=True, above=0)
    memory_gb_per_s: float = setting(0, kind=float, above=0)
    # Dense peaks, by precision.
    tflops: dict[str, float] = field(default_factory=dict)
    # The share of its peak that the best product, and fused attention, are known to reach.
    best_product: float = setting(0.8, kind=float, above=0)
    best_attention: float = setting(0.5, kind=float, above=0)
    multiprocessors: int = setting(108, kind=int, at_least=0)
    devices_per_node: int = setting(8, kind=int, at_least=1)
    # In one direction: of a device within its node, and of a whole node to the others.
    link_gb_per_s: float = setting(32, kind=float, above=0)
    network_gb_per_s: float = setting(25, kind=float, above=0)
    constants: Constants = field(default_factory=Constants)

    def flops(self, precision: str) -> float | None:
        """None if it has no units for that. Without TF32 units, products stay in fp32."""
        usual = self.tflops.get("fp32") if PRECISIONS[precision].allows_tf32 else None
        teraflops = self.tflops.get(precision, usual)
        return teraflops and teraflops * 1e12


class _Usual(NamedTuple):
    best_product: float
    best_attention: float
    multiprocessors: int
    link_gb_per_s: float
    network_gb_per_s: float


# Each in its maker's node of eight.
_USUAL = {
    "b200": _Usual(0.78, 0.45, 148, 900, 400),
    "mi300x": _Usual(0.51, 0.25, 304, 448, 400),
    "h200": _Usual(0.80, 0.35, 132, 450, 400),
    "h100": _Usual(0.80, 0.35, 132, 450, 400),
    "h100-nvl": _Usual(0.65, 0.35, 132, 64, 50),
    "h100-pcie": _Usual(0.65, 0.35, 114, 64, 50),
    "a100-80gb": _Usual(0.87, 0.62, 108, 300, 200),
    "a100-40gb": _Usual(0.87, 0.62, 108, 300, 200),
    "l40s": _Usual(0.65, 0.40, 142, 32, 50),
    "v100-32gb": _Usual(0.80, 0.25, 80, 150, 50),
    "v100-16gb": _Usual(0.80, 0.25, 80, 150, 50),
}


def of_gpu(gpu: gpus.Gpu) -> Hardware:
    usual: dict[str, Any] = next(
        u._asdict() for name, u in _USUAL.items() if gpus.GPUS[name] is gpu
    )
    return Hardware(
        name=gpu.device_names[0],
        memory=gpus.capacity_bytes(gpu),
        memory_gb_per_s=gpu.terabytes_per_s * 1e3,
        tflops={name: flops / 1e12 for name in PRECISIONS if (flops := gpu.flops(name))},
        **usual,
    )


def of_cpu(memory: float, cores: int, *, lacks_bf16: bool = False) -> Hardware:
    """Round figures for a server's core, from which a calibration starts."""
    low = 0.003 if lacks_bf16 else 0.08
    return Hardware(
        name="CPU",
        is_gpu=False,
        memory=memory,
        memory_gb_per_s=20,
        tflops={n: low if p.is_low else 0.08 for n, p in PRECISIONS.items() if p.runs_on("cpu")},
        best_product=1.0,
        multiprocessors=0,
        devices_per_node=cores,
        link_gb_per_s=2,
        network_gb_per_s=1.25,
        constants=Constants(
            launch_s=8e-6,
            replay_s=3e-6,
            kernel_s=1e-6,
            throttling_s=0.0,
            product_efficiency=0.9,
            convolution_efficiency=0.7,
            attention_efficiency=1.0,
            memory_efficiency=0.8,
            collective_s=150e-6,
            link_hop_s=50e-6,
            network_hop_s=100e-6,
            contention=1.0,
            error=1.0,
        ),
    )
