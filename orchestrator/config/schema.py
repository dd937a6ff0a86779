"""The root of the config: a trial's spec, and the settings of the sweep around it."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore

from orchestrator.core.gpus import GPUS
from orchestrator.core.options import CAPTURES
from orchestrator.core.rules import setting
from orchestrator.core.spec import Spec
from orchestrator.host.fingerprints import PACKAGE

# A wheel carries conf/ inside the package; a checkout has it alongside.
BUILT_IN = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


@dataclass
class RaySettings:
    address: str | None = None
    num_cpus: int | None = setting(None, at_least=1)
    patience: float = setting(3600.0, above=0)


@dataclass
class PlanSettings:
    gpu: str | None = setting(None, choices=tuple(GPUS))
    tflops: float | None = setting(None, above=0)
    link_gb_per_s: float | None = setting(None, above=0)
    tokens: float | None = setting(None, above=0)
    # A YAML file, and a results folder.
    hardware: str | None = None
    calibration: str | None = None


@dataclass
class TuneSettings:
    budget: int | None = setting(None, at_least=1)
    seconds: float | None = setting(None, above=0)
    # One name, or a list of two.
    objective: Any = None
    limits: dict[str, Any] = field(default_factory=dict)


@dataclass
class LargestSettings:
    key: str | None = None
    step: int = setting(1, at_least=1)
    most: int = setting(2**31, at_least=1)


@dataclass
class TrackSettings:
    mlflow: str | None = None
    tensorboard: str | None = None


@dataclass
class Config(Spec):
    output: str | None = None
    ray: RaySettings = field(default_factory=RaySettings)
    plan: PlanSettings = field(default_factory=PlanSettings)
    tune: TuneSettings = field(default_factory=TuneSettings)
    largest: LargestSettings = field(default_factory=LargestSettings)
    track: TrackSettings = field(default_factory=TrackSettings)
    zip: list[Any] = field(default_factory=list)
    shrink: bool = False
    shrunk: list[str] = field(default_factory=list)


# Keys that belong to a whole sweep.
SHARED = ("output", "ray", "plan", "tune", "largest", "track", "profile")

for _name in CAPTURES:  # a mode needs a file only for keys of its own
    if not (BUILT_IN / "capture" / f"{_name}.yaml").exists():
        ConfigStore.instance().store(group="capture", name=_name, node={"name": _name})
