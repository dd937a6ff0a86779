"""What one trial is. These dataclasses are also the typed schema of the config."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from orchestrator.core.legality import why_illegal
from orchestrator.core.options import (
    ACTIVATION_AXES,
    ATTENTIONS,
    AUTO,
    BF16,
    CAPTURES,
    COMPILE_MODES,
    DDP,
    DEVICES,
    EAGER,
    FP32,
    LOW_PRECISIONS,
    MESH_AXES,
    PRECISIONS,
    REPLICA_AXES,
    SHARDINGS,
    CaptureMode,
    Precision,
    Sharding,
)
from orchestrator.core.rules import setting
from orchestrator.core.settings import digest

COLLECTIVES = "orchestrator.workloads.collectives.build"
SCRIPT = "orchestrator.core.script.TrainingScript"
_HUGGING_FACE = "orchestrator.workloads.hf.build"
# The keys of a `_target_` node that are no arguments.
OF_HYDRA = ("_target_", "_partial_", "_recursive_", "_convert_", "_args_")
_NOT_MODELS = {
    "orchestrator.core.program.Program": "command",
    COLLECTIVES: "collectives",
    SCRIPT: "script",
}


USUAL_PRECISION = 0.05
# The least time that a run is timed for. A GPU's clocks take longer to settle.
_USUAL_SECONDS, _USUAL_SECONDS_ON_A_GPU = 0.25, 1.0


@dataclass
class Measure:
    warmup: int = setting(5, at_least=0)
    steps: int = setting(20, at_least=1)
    repeats: int = setting(3, at_least=1)
    pace_seconds: float = setting(2.0, at_least=0)
    # Unless they are set, these three apply only if `steps` and `repeats` are left alone.
    min_seconds: float | None = setting(None, at_least=0)
    precision: float | None = setting(None, above=0, at_most=0.5)
    budget_seconds: float | None = setting(None, at_least=0)

    @property
    def asks_for_precision(self) -> bool:
        return bool(self.precision or self.budget_seconds) and self.budget_seconds != 0

    @property
    def is_adaptive(self) -> bool:
        """Whether the number of runs depends on what they show."""
        is_left_alone = self.repeats == Measure.repeats and self.budget_seconds is None
        return is_left_alone or self.asks_for_precision


@dataclass
class Placement:
    accelerator: str | None = None
    labels: dict[str, Any] = field(default_factory=dict)
    exclusive: bool = False
    optional: bool = False


@dataclass
class LoaderOptions:
    """None leaves a DataLoader as the user made it."""

    workers: int | None = setting(None, at_least=0)
    pin_memory: bool | None = None
    # To the device. This one is not the DataLoader's.
    prefetch: bool = False


@dataclass
class Kernels:
    channels_last: bool = False
    cudnn_benchmark: bool = False
    loss_chunk: int | None = setting(None, at_least=1)


@dataclass
class CaptureOptions:
    """The keys that the group `capture` may have."""

    name: str = setting(EAGER.name, choices=CAPTURES)
    mode: str = setting("default", choices=COMPILE_MODES)
    blocks: bool = setting(False)


@dataclass
class ParallelOptions:
    """The keys that the group `parallel` may have."""

    name: str = setting(DDP.name, choices=SHARDINGS)
    tensor: int = setting(1, kind=int, at_least=1)
    pipeline: int = setting(1, kind=int, at_least=1)
    context: int = setting(1, kind=int, at_least=1)
    shard: int | None = setting(None, kind=int, at_least=1)
    schedule: str = setting("1f1b", choices=("1f1b", "gpipe"))
    compress: str = setting("none", choices=("none", *LOW_PRECISIONS))
    bucket_mb: float | None = setting(None, above=0)
    rules: list[dict[str, Any]] | None = None
    sequence: bool = setting(False)
    vocab: bool = setting(False)
    find_unused: bool = setting(False)
    expert: int = setting(1, kind=int, at_least=1)
    reshard: bool = setting(True, kind=bool)
    gather: str = setting(AUTO, choices=(AUTO, FP32.name))
    reduce: str = setting(FP32.name, choices=(FP32.name, BF16.name))

    @property
    def wire(self) -> Precision | None:
        """The precision in which gradients travel, if they are compressed."""
        name = self.reduce if self.compress == "none" else self.compress
        return None if name == FP32.name else PRECISIONS[name]


@dataclass
class Spec:
    workload: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    mode: str = setting("train", choices=("train", "infer"))
    batch_size: int = setting(8, at_least=1)
    accumulation: int = setting(1, at_least=1)
    global_batch: int | None = setting(None, at_least=1)
    world_size: int = setting(1, at_least=1)
    nodes: int | None = setting(None, at_least=1)
    placement: Placement = field(default_factory=Placement)
    cpus_per_rank: int | None = setting(None, at_least=1)
    device: str = setting(AUTO, choices=(AUTO, *DEVICES))
    precision: str = setting(FP32.name, choices=PRECISIONS)
    master_weights: bool = False
    capture: dict[str, Any] = field(default_factory=dict)
    parallel: dict[str, Any] = field(default_factory=dict)
    # True, false, "selective", or the share of the blocks.
    checkpointing: Any = False
    optimizer: dict[str, Any] = field(default_factory=dict)
    schedule: dict[str, Any] = field(default_factory=dict)
    clip_grad_norm: float | None = setting(None, above=0)
    seed: int = setting(0, at_least=0)
    env: dict[str, Any] = field(default_factory=dict)
    measure: Measure = field(default_factory=Measure)
    verify: bool = True
    profile: bool = False
    peak_tflops: float | None = setting(None, above=0)
    price: float | None = setting(None, above=0)
    max_memory: Any = setting(None, takes_size=True, above=0)
    timeout: float = setting(900.0, above=0)
    labels: dict[str, Any] = field(default_factory=dict)
    transform: dict[str, Any] = field(default_factory=dict)
    loader: LoaderOptions = field(default_factory=LoaderOptions)
    # Of "optimizer" and "schedule", those that the config names. They replace a Workload's own.
    overrules: list[str] = field(default_factory=list)
    attention: str = setting(AUTO, choices=(AUTO, *ATTENTIONS))
    kernels: Kernels = field(default_factory=Kernels)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Spec":
        """A stored row's. Keys that its version did not have take their defaults."""
        nested = {
            "measure": Measure,
            "placement": Placement,
            "loader": LoaderOptions,
            "kernels": Kernels,
        }
        return cls(**config | {key: kind(**config.get(key, {})) for key, kind in nested.items()})

    @property
    def id(self) -> str:
        """Equal for specs that measure the same thing.

        The keys left out change no metric, or only how well it is known. Resuming looks at
        `overrules`.
        """
        least = self.measure.min_seconds or None
        effort = {"min_seconds": least, "precision": None, "budget_seconds": None}
        # Not `asdict`, whose deep copy would take most of the time of checking a grid.
        plain = vars(self) | {
            "timeout": 0.0,
            "profile": False,
            "measure": vars(self.measure) | effort,
            "placement": vars(self.placement) | {"optional": False},
            "loader": vars(self.loader),
            "kernels": vars(self.kernels),
        }
        settings = without_later_defaults(plain)
        settings |= {"overrules": self.overrules} if self.kind == "script" else {}
        del settings["measure"]["pace_seconds"]
        return digest(settings)

    @property
    def capture_options(self) -> CaptureOptions:
        return CaptureOptions(**self.capture)

    @property
    def parallel_options(self) -> ParallelOptions:
        return ParallelOptions(**self.parallel)

    @property
    def capture_mode(self) -> CaptureMode:
        return CAPTURES[self.capture_options.name]

    @property
    def number_format(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def sharding(self) -> Sharding:
        return SHARDINGS[self.parallel_options.name]

    @property
    def on_gpus(self) -> bool:
        """Its device has to be settled."""
        return DEVICES[self.device].is_gpu

    @property
    def min_timed_seconds(self) -> float:
        """Of one run. Its device has to be settled."""
        if self.measure.min_seconds is not None or self.measure.steps != Measure.steps:
            return self.measure.min_seconds or 0.0
        return _USUAL_SECONDS_ON_A_GPU if self.on_gpus else _USUAL_SECONDS

    def captured_as(self, mode: CaptureMode) -> "Spec":
        return replace(self, capture={"name": mode.name})

    def on_one_rank(self) -> "Spec":
        """One eager replica, with no layout."""
        return replace(self.captured_as(EAGER), world_size=1, parallel={"name": DDP.name})

    @property
    def kind(self) -> str:
        """What it measures: "model", "script", "command" or "collectives"."""
        return _NOT_MODELS.get(self.workload.get("_target_", ""), "model")

    @property
    def sees_the_model(self) -> bool:
        """Whether it can be captured, counted, profiled and verified."""
        return self.kind in ("model", "script")

    @property
    def loader_settings(self) -> dict[str, Any]:
        own = {"workers": self.loader.workers, "pin_memory": self.loader.pin_memory}
        return {key: value for key, value in own.items() if value is not None}

    @property
    def kernel_settings(self) -> list[str]:
        """Those that are not at their defaults, as one types them."""
        chosen = {f"kernels.{key}": value for key, value in asdict(self.kernels).items()}
        chosen |= {"attention": self.attention != AUTO and self.attention}
        chosen |= {"loader.prefetch": self.loader.prefetch}
        return [f"{key}={str(value).lower()}" for key, value in chosen.items() if value]

    @property
    def replicas(self) -> int:
        """Data-parallel copies of the model."""
        return max(1, self.world_size // self.ranks_per_replica)

    @property
    def ranks_per_replica(self) -> int:
        return math.prod(map(self.degree, REPLICA_AXES))

    @property
    def sharded(self) -> bool:
        """Whether it is laid out as anything but whole copies under DDP."""
        return self.sharding is not DDP or self.ranks_per_replica > 1

    @property
    def splits_activations(self) -> bool:
        return any(self.degree(axis) > 1 for axis in ACTIVATION_AXES)

    @property
    def broadcasts_buffers(self) -> bool:
        """As DDP does before each step, where it is what averages the gradients."""
        apart = self.sharding.shards_parameters or self.degree("pipeline") > 1
        return not (apart or self.capture_mode.replays_whole_step)

    def degree(self, axis: str) -> int:
        if not MESH_AXES[axis].splits_replica:
            return self.replicas
        return MESH_AXES[axis].size_in(self.parallel)

    @property
    def data_parallel_size(self) -> int:
        """The ranks that hold the same parameters and average their gradients."""
        return math.prod(self.degree(a.name) for a in MESH_AXES.values() if a.averages_gradients)

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.accumulation * self.replicas

    @property
    def compiles(self) -> bool:
        return self.capture_mode.compiles

    def illegal(self) -> str | None:
        """Why this corner of a grid cannot run, where that is known without the model."""
        return why_illegal(self)


@dataclass
class Point:
    """A spec, with the option of each config group that it was composed from."""

    spec: Spec
    choices: dict[str, str]
    # In the grid. The first is the baseline.
    position: int = 0


# The keys that trial ids were first made of, by their parent. Never add to it.
_FIRST_KEYS = {
    "": "workload data mode batch_size accumulation global_batch world_size nodes placement "
    "cpus_per_rank device precision master_weights capture parallel checkpointing optimizer "
    "schedule clip_grad_norm seed env measure verify profile peak_tflops price max_memory "
    "timeout labels",
    "measure": "warmup steps repeats pace_seconds",
    "placement": "accelerator labels exclusive",
    "loader": "",
    "kernels": "",
    "capture": "name mode blocks",
    "parallel": "name tensor pipeline context shard schedule compress bucket_mb rules sequence "
    "vocab find_unused",
}
_SCHEMAS = {
    "": Spec,
    "measure": Measure,
    "placement": Placement,
    "loader": LoaderOptions,
    "kernels": Kernels,
    "capture": CaptureOptions,
    "parallel": ParallelOptions,
}
_LATER_DEFAULTS = [
    (parent, key, default)
    for parent, schema in _SCHEMAS.items()
    for key, default in asdict(schema()).items()
    if key not in _FIRST_KEYS[parent].split()
]


def without_later_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """As it was before its later keys existed, so that adding a key changes no trial's id."""
    config = config | {key: dict(config[key]) for key in _SCHEMAS if key in config}
    config.pop("overrules", None)
    workload = config.get("workload", {})
    if workload.get("_target_") == _HUGGING_FACE and workload.get("meta") is False:
        config["workload"] = {key: value for key, value in workload.items() if key != "meta"}
    for parent, key, default in _LATER_DEFAULTS:
        node = config.get(parent, {}) if parent else config
        if key in node and node[key] == default:
            del node[key]
    return config
