"""The seconds that kernels and collectives take on some hardware."""

import math
from typing import NamedTuple

from orchestrator.core.collectives import sent_share
from orchestrator.core.hardware import Hardware
from orchestrator.core.options import BF16, FP32, PRECISIONS
from orchestrator.core.trace import ATTENTION, CONVOLUTION, MEMORY, Kernel, Work
from orchestrator.driver.plan.strategy import Group, Strategy

# The side of the tile of a product that one multiprocessor takes, and its depth before it is split.
_TILE, _DEPTH = 128, 4096
# Of their rate, what tensor cores keep on operands that are not aligned.
_UNALIGNED = 0.45
# The host's time for a view and for a collective, in launches.
_VIEW, _COLLECTIVE = 0.25, 2
# Short and long kernels alternate, so host and GPU wait for each other a little even when one of
# them is ahead on the whole. The larger this is, the nearer their time is to the slower one's.
_SHARPNESS = 4
# A CPU gives a thread no less than this to work on.
_GRAIN_BYTES = 2**18


class Seconds(NamedTuple):
    compute: float = 0
    # Of communication, the part that nothing hides.
    communication: float = 0

    def __add__(self, other: "Seconds") -> "Seconds":  # type: ignore[override]
        return Seconds(self.compute + other.compute, self.communication + other.communication)

    def times(self, factor: float) -> "Seconds":
        return Seconds(factor * self.compute, factor * self.communication)

    @property
    def total(self) -> float:
        return self.compute + self.communication


class Kernels:
    def __init__(self, hardware: Hardware, precision: str, threads: int) -> None:
        self._hardware, self._constants = hardware, hardware.constants
        self._threads = 1 if hardware.is_gpu else threads
        self._bandwidth = hardware.memory_gb_per_s * 1e9 * hardware.constants.memory_efficiency
        kind = PRECISIONS[precision]
        # A trace has bf16 for either 16-bit type.
        low = BF16.name if kind.convert or not kind.is_low else precision
        self._exact = hardware.flops(precision if kind.allows_tf32 else FP32.name) or math.nan
        self._peaks = {
            "bfloat16": hardware.flops(low) or self._exact,
            "float16": hardware.flops("fp16") or self._exact,
            **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), hardware.flops("fp8") or self._exact),
        }

    def seconds(self, kernel: Kernel) -> float:
        threads = min(self._threads, max(1.0, kernel.bytes / _GRAIN_BYTES))
        moving = kernel.bytes / self._bandwidth
        computing = 0.0
        if kernel.kind != MEMORY:
            computing = self._computing(kernel) + self._constants.throttling_s * kernel.flops / 1e15
        # Near the roofline's ridge, neither hides the other in full.
        return self._constants.kernel_s + math.hypot(moving, computing) / threads

    def _computing(self, kernel: Kernel) -> float:
        hardware, constants = self._hardware, self._constants
        peak = self._peaks.get(kernel.dtype, self._exact)
        if kernel.kind == ATTENTION:
            share = hardware.best_attention * constants.attention_efficiency
            return kernel.flops / (peak * share)
        is_convolution = kernel.kind == CONVOLUTION
        share = constants.convolution_efficiency if is_convolution else constants.product_efficiency
        if hardware.is_gpu and not kernel.is_aligned and kernel.dtype in self._peaks:
            share *= _UNALIGNED
        # On average, half of the multiprocessors idle in the last wave of tiles.
        depth = kernel.flops / max(1, 2 * kernel.batch * kernel.rows * kernel.columns)
        idle = hardware.multiprocessors * _TILE**2 * min(depth, _DEPTH)
        return (kernel.flops + idle) / (peak * hardware.best_product * share)


def collective_seconds(
    hardware: Hardware, group: Group, per_node: int, kind: str, size: float, calls: int = 1
) -> float:
    """`size` is that of all the `calls` together."""
    constants, ranks = hardware.constants, group.ranks
    if ranks == 1 or not size or kind == "receive":
        return 0.0
    near = max(1, min(ranks, per_node // group.stride))
    nodes = -(-ranks // near)
    link = hardware.link_gb_per_s * 1e9 * constants.link_efficiency
    # The node's other groups use its network at the same time.
    network = hardware.network_gb_per_s * 1e9 * constants.network_efficiency / per_node
    if kind == "send":
        is_far = nodes > 1 and near == 1
        waiting = constants.network_hop_s if is_far else constants.link_hop_s
        moving = size / (network if is_far else link)
    elif kind == "all_reduce":  # within each node, and over a tree between the nodes
        waiting = 2 * (
            (near - 1) * constants.link_hop_s + math.log2(nodes) * constants.network_hop_s
        )
        moving = size * max(
            sent_share(kind, near) / link, sent_share(kind, nodes) / (near * network)
        )
    else:
        waiting = (ranks - nodes) * constants.link_hop_s + (nodes - 1) * constants.network_hop_s
        rates = [link] * (near > 1) + [near * network] * (nodes > 1)
        moving = size * sent_share(kind, ranks) / min(rates)
    return calls * (constants.collective_s + waiting) + moving


class Costs:
    """Of one strategy's work."""

    def __init__(self, hardware: Hardware, strategy: Strategy) -> None:
        self._hardware, self._strategy, self._constants = hardware, strategy, hardware.constants
        self._kernels = Kernels(hardware, strategy.precision, strategy.threads)
        most = max(1, hardware.devices_per_node // (1 if hardware.is_gpu else strategy.threads))
        self._per_node = strategy.ranks_per_node or min(most, strategy.ranks("world"))
        # Blocks that are alike share their work.
        self._known: dict[int, Seconds] = {}

    def of(self, work: Work) -> Seconds:
        if id(work) not in self._known:
            launches = len(work["kernels"]) + _COLLECTIVE * len(work["messages"])
            host = self.launching(launches + _VIEW * work["views"], replayed=self._strategy.replays)
            talking = sum(self.collective(*message) for message in work["messages"])
            self._known[id(work)] = self.beside(host, self.running(work["kernels"]), talking)
        return self._known[id(work)]

    def running(self, kernels: list[Kernel]) -> float:
        return sum(map(self._kernels.seconds, kernels))

    def launching(self, launches: float, *, replayed: bool) -> float:
        return launches * (self._constants.replay_s if replayed else self._constants.launch_s)

    def beside(self, host: float, device: float, talking: float = 0.0) -> Seconds:
        """A host runs ahead of its GPU, and a CPU does both jobs."""
        if not self._hardware.is_gpu:
            return Seconds(host + device, talking)
        alone, with_talk = (
            (host**_SHARPNESS + busy**_SHARPNESS) ** (1 / _SHARPNESS)
            for busy in (device, device + talking)
        )
        return Seconds(alone, with_talk - alone)

    def collective(self, kind: str, axis: str, size: float, calls: int = 1) -> float:
        group = self._strategy.groups[axis]
        return collective_seconds(self._hardware, group, self._per_node, kind, size, calls)

    def exposed(self, talking: float, computing: float) -> float:
        """What is left of communication that runs beside that much computing."""
        hidden = min(talking, computing)
        return talking - hidden + self._constants.contention * hidden
