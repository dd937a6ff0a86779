"""What one trial is. These dataclasses are also the typed schema of the config."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
CAPTURES = ("eager", "compile", "harvest", "graph", "fused", "compile_harvest")
COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# The relative error that verification allows in losses, and in each other tensor.
TOLERANCES = {
    "fp32": (1e-4, 2e-3),
    "tf32": (5e-3, 3e-2),
    "fp16": (5e-3, 3e-2),
    "bf16": (2e-2, 1e-1),
}
COLLECTIVES = "orchestrator.workloads.collectives.build"
_NOT_MODELS = {"orchestrator.core.program.Program": "command", COLLECTIVES: "collectives"}


def setting(default: Any, **rules: Any) -> Any:
    """A field with rules for its value: `choices`, `at_least` or `above`."""
    return field(default=default, metadata=rules)


@dataclass
class Measure:
    warmup: int = setting(5, at_least=0)
    steps: int = setting(20, at_least=1)
    repeats: int = setting(3, at_least=1)
    pace_seconds: float = setting(2.0, at_least=0)


@dataclass
class Placement:
    accelerator: str | None = None
    labels: dict[str, Any] = field(default_factory=dict)
    exclusive: bool = False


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
    device: str = setting("auto", choices=("auto", "cpu", "cuda"))
    precision: str = setting("fp32", choices=PRECISIONS)
    master_weights: bool = False
    capture: dict[str, Any] = field(default_factory=dict)
    parallel: dict[str, Any] = field(default_factory=dict)
    checkpointing: bool = False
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
    # Bytes. Users may write "16GB".
    max_memory: Any = None
    timeout: float = setting(900.0, above=0)
    labels: dict[str, Any] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """Equal for specs that measure the same thing. The keys left out change no metric."""
        settings = asdict(replace(self, timeout=0.0, profile=False))
        del settings["measure"]["pace_seconds"]
        return digest(settings)

    @property
    def kind(self) -> str:
        """What it measures: "model", "command" or "collectives"."""
        return _NOT_MODELS.get(self.workload.get("_target_", ""), "model")

    @property
    def replicas(self) -> int:
        """Data-parallel copies of the model."""
        return max(1, self.world_size // self.ranks_per_replica)

    @property
    def ranks_per_replica(self) -> int:
        return self.degree("tensor") * self.degree("pipeline") * self.degree("context")

    @property
    def sharded(self) -> bool:
        """Whether it is laid out as anything but whole copies under DDP."""
        return self.parallel.get("name", "ddp") != "ddp" or self.ranks_per_replica > 1

    def degree(self, axis: str) -> int:
        return self.parallel.get(axis, 1)

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.accumulation * self.replicas

    @property
    def compiles(self) -> bool:
        return self.capture["name"] in ("compile", "compile_harvest", "fused")

    def illegal(self) -> str | None:
        """Why this corner of a grid cannot run, where that is known without the model."""
        if self.nodes and self.world_size % self.nodes:
            return f"world_size={self.world_size} does not divide evenly over nodes={self.nodes}"
        if self.global_batch not in (None, self.samples_per_step):
            return (
                f"global_batch={self.global_batch} is not batch_size={self.batch_size} x "
                f"accumulation={self.accumulation} x {self.replicas} replicas"
            )
        if self.kind != "model":
            return self._illegal_without_a_model()
        if self.precision == "tf32" and self.device == "cpu":
            return "precision=tf32 exists only on CUDA devices"
        if self.master_weights and self.precision not in ("bf16", "fp16"):
            return f"master_weights=true needs precision=bf16 or fp16, not {self.precision}"
        if self.mode == "infer" and (name := self.capture["name"]) in (
            "harvest",
            "compile_harvest",
        ):
            return f"capture={name} captures the optimizer's work, and mode=infer has none"
        return self._illegal_layout()

    def _illegal_without_a_model(self) -> str | None:
        """A row may not claim a setting that had no effect."""
        passed_on = self.kind == "command" and re.search(
            rf"{{precision}}|{self.precision}", str(self.workload)
        )
        needing_a_model = {
            f"capture={self.capture['name']}": self.capture["name"] != "eager",
            f"precision={self.precision}": self.precision != "fp32" and not passed_on,
            "a parallel layout": self.sharded,
            "checkpointing=true": self.checkpointing,
            "data": self.data.get("_target_"),
        }
        for what in (what for what, asked in needing_a_model.items() if asked):
            return f"{what} has no effect on workload={self.kind}"
        if self.kind == "collectives" and self.world_size < 2:
            return "workload=collectives needs world_size=2 or more"
        return None

    def _illegal_layout(self) -> str | None:
        degrees = {axis: self.degree(axis) for axis in ("tensor", "pipeline", "context")}
        split = " x ".join(f"parallel.{axis}={n}" for axis, n in degrees.items() if n > 1)
        layout = split or f"parallel={self.parallel.get('name')}"
        if self.world_size % self.ranks_per_replica:
            return f"{split} does not divide world_size={self.world_size}"
        if self.nodes and (per_node := self.world_size // self.nodes) % degrees["tensor"]:
            return (
                f"parallel.tensor={degrees['tensor']} must stay within a node, and "
                f"nodes={self.nodes} leaves {per_node} ranks on each"
            )
        sharers = self.replicas * degrees["context"]
        if sharers % (shard := self.parallel.get("shard") or 1):
            return f"parallel.shard={shard} does not divide the {sharers} data-parallel ranks"
        if self.parallel.get("compress", "none") != "none" and not self.sharded:
            layout = f"parallel.compress={self.parallel['compress']}"
        elif not self.sharded:
            return None
        if self.capture["name"] in ("graph", "fused", "compile_harvest"):
            return f"capture={self.capture['name']} cannot take {layout}; use compile or harvest"
        if self.sharded and self.master_weights:
            return f"master_weights=true cannot take {layout}"
        return None


@dataclass
class Point:
    """A spec, with the option of each config group that it was composed from."""

    spec: Spec
    choices: dict[str, str]
    # In the grid. The first is the baseline.
    position: int = 0


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def flatten(config: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """Dotted keys and their values. Lists are values."""
    pairs = []
    for key, value in config.items():
        if isinstance(value, dict):
            pairs += flatten(value, f"{prefix}{key}.")
        else:
            pairs.append((f"{prefix}{key}", value))
    return pairs


def settings_of(config: dict[str, Any], choices: dict[str, str]) -> dict[str, Any]:
    """A config by the keys that one types. A group's value is the name of its option."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if not isinstance(value, dict):
            flat[key] = value
            continue
        if key in choices:
            flat[key] = choices[key]
        flat.update(flatten(value, "" if key == "labels" else f"{key}."))
        if key in ("capture", "parallel") and "name" in value:
            flat[key] = flat.pop(f"{key}.name")
    return flat
