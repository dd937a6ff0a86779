"""Every capture mode, precision, device, sharding and mesh axis, a row each.

Other code asks a row what it needs to know, and compares no names. A row names the code that
implements it as "module:name", since this file is read without torch. See docs/extending.md.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from orchestrator.core.errors import ConfigError, suggest


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Row = TypeVar("Row", bound=_Named)


class Table(dict[str, Row]):
    """Rows by name. `key` is what the user calls them."""

    def __init__(self, key: str, *rows: Row) -> None:
        super().__init__((row.name, row) for row in rows)
        self._key = key

    def __missing__(self, name: str) -> Row:
        raise ConfigError(f"{self._key}={name} is not known; {suggest(str(name), self)}")


@dataclass(frozen=True)
class CaptureMode:
    name: str
    # Makes a `Step` from a `Recipe`.
    step: str
    compiles: bool = False
    captures_update: bool = False
    # Forward and backward too. It then averages gradients itself, without DDP.
    replays_whole_step: bool = False
    takes_sharding: bool = False
    # Whether `tune` tries it unasked.
    tuned: bool = True

    @property
    def trains_only(self) -> bool:
        return self.captures_update and not self.replays_whole_step


_MODES = "orchestrator.runtime.capture.modes"
CAPTURES = Table(
    "capture",
    EAGER := CaptureMode("eager", f"{_MODES}.eager:EagerStep", takes_sharding=True),
    COMPILE := CaptureMode(
        "compile", f"{_MODES}.compile:CompiledStep", compiles=True, takes_sharding=True
    ),
    CaptureMode(
        "harvest", f"{_MODES}.harvest:HarvestedStep", captures_update=True, takes_sharding=True
    ),
    GRAPH := CaptureMode(
        "graph",
        f"{_MODES}.graph:graph_step",
        captures_update=True,
        replays_whole_step=True,
        takes_sharding=True,
    ),
    FUSED := CaptureMode(
        "fused",
        f"{_MODES}.graph:fused_step",
        compiles=True,
        captures_update=True,
        replays_whole_step=True,
        takes_sharding=True,
    ),
    # It costs a third compilation, and helps only where `fused` is refused.
    CaptureMode(
        "compile_harvest",
        f"{_MODES}.harvest:CompiledHarvestedStep",
        compiles=True,
        captures_update=True,
        tuned=False,
    ),
)
# Torch's modes of compiling, and whether each replays CUDA graphs.
COMPILE_MODES = {
    "default": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}


@dataclass(frozen=True)
class Precision:
    name: str
    # The torch type that products are computed in.
    dtype: str
    # The relative error that verification allows in losses, and in each other tensor.
    tolerances: tuple[float, float]
    # The relative size of one rounding error.
    rounding: float
    # From `(device, dtype, cache_casts)` to a context in which the loss is computed.
    context: str | None = None
    scales_loss: bool = False
    allows_tf32: bool = False
    # None for all.
    devices: tuple[str, ...] | None = None
    tuned: bool = True
    # From `(model, device)` to notes. It changes layers in place, so no weight has this format.
    convert: str | None = None

    @property
    def is_low(self) -> bool:
        return self.dtype != "float32"

    def runs_on(self, device: str) -> bool:
        return self.devices is None or device in self.devices


_AUTOCAST = "orchestrator.runtime.model.precision:autocast"
PRECISIONS = Table(
    "precision",
    # More than one unit in the last place: sums in another order err by that much.
    FP32 := Precision("fp32", "float32", (1e-4, 2e-3), 2.0**-20),
    Precision("tf32", "float32", (5e-3, 3e-2), 2.0**-11, allows_tf32=True, devices=("cuda",)),
    BF16 := Precision("bf16", "bfloat16", (2e-2, 1e-1), 2.0**-8, _AUTOCAST),
    Precision("fp16", "float16", (5e-3, 3e-2), 2.0**-11, _AUTOCAST, scales_loss=True, tuned=False),
    # Its gradients have two bits of mantissa.
    Precision(
        "fp8",
        "bfloat16",
        (5e-2, 3e-1),
        2.0**-4,
        _AUTOCAST,
        tuned=False,
        convert="orchestrator.runtime.model.kernels:to_fp8",
    ),
)
LOW_PRECISIONS = [
    precision.name
    for precision in PRECISIONS.values()
    if precision.is_low and not precision.convert
]
# The members of torch's `SDPBackend`, also by their own names.
ATTENTIONS = {"math": "MATH"} | {
    name: f"{kind.upper()}_ATTENTION"
    for kind in ("flash", "efficient", "cudnn")
    for name in (kind, f"{kind}_attention")
}
SELECTIVE = "selective"


@dataclass(frozen=True)
class DeviceKind:
    # Also torch's type of device.
    name: str
    is_gpu: bool
    # The process group's back end.
    collectives: str
    # An operator quicker than this costs more to launch than to run.
    launch_seconds: float
    # Its `Device`, and its `Graphs`.
    device: str
    graphs: str


_BACKEND, _GRAPHS = "orchestrator.runtime.backend", "orchestrator.runtime.capture.graphs.devices"
DEVICES = Table(
    "device",
    CPU := DeviceKind("cpu", False, "gloo", 30e-6, f"{_BACKEND}.cpu:Cpu", f"{_GRAPHS}:Graphs"),
    CUDA := DeviceKind(
        "cuda", True, "nccl", 5e-6, f"{_BACKEND}.cuda:Cuda", f"{_GRAPHS}:CudaGraphs"
    ),
)
AUTO = "auto"


def settled_device(name: str, *, has_gpus: bool) -> DeviceKind:
    if name != AUTO:
        return DEVICES[name]
    return CUDA if has_gpus else CPU


@dataclass(frozen=True)
class Sharding:
    """What the data-parallel ranks divide among them."""

    name: str
    partitions_optimizer: bool = False
    shards_parameters: bool = False


SHARDINGS = Table(
    "parallel",
    DDP := Sharding("ddp"),
    Sharding("zero1", partitions_optimizer=True),
    Sharding("fsdp", shards_parameters=True),
)


@dataclass(frozen=True)
class MeshAxis:
    name: str
    # If so, `parallel.NAME` is its size. The replicas take the ranks that are left.
    splits_replica: bool = True
    # Its ranks hold the same parameters.
    averages_gradients: bool = False
    # Its ranks hold different parts of one activation.
    splits_activations: bool = False
    # Other keys of `parallel` that its ranks serve.
    also: tuple[str, ...] = ()
    # Whether a step that is replayed whole can be split along it.
    is_replayable: bool = True

    def size_in(self, parallel: Mapping[str, Any]) -> int:
        return max(parallel.get(key) or 1 for key in (self.name, *self.also))


# Outermost first, so that tensor-parallel ranks are neighbours and share a node.
MESH_AXES = Table(
    "mesh axis",
    MeshAxis("pipeline", is_replayable=False),
    MeshAxis("data", splits_replica=False, averages_gradients=True),
    MeshAxis("context", averages_gradients=True, splits_activations=True, is_replayable=False),
    MeshAxis("tensor", splits_activations=True, also=("expert",)),
)
REPLICA_AXES = [axis.name for axis in MESH_AXES.values() if axis.splits_replica]
ACTIVATION_AXES = [axis.name for axis in MESH_AXES.values() if axis.splits_activations]
