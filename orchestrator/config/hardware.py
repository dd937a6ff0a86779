"""A user's own hardware, as a YAML file."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from orchestrator.config.files import read_mapping
from orchestrator.core.errors import ConfigError
from orchestrator.core.gpus import GPUS
from orchestrator.core.hardware import Constants, Hardware, of_gpu
from orchestrator.core.options import FP32, PRECISIONS
from orchestrator.core.rules import Rule, checked

_LIKE, _PRECISION = Rule(choices=tuple(GPUS)), Rule(choices=PRECISIONS)
_RATE = Rule(kind=float, above=0, optional=False)
_NEEDED = ("memory", "memory_gb_per_s", "tflops", "link_gb_per_s", "network_gb_per_s")


def read_hardware(name: str) -> Hardware:
    path = Path(name).expanduser()
    content = read_mapping(path)
    try:
        return _hardware(content, path.stem)
    except ConfigError as error:
        raise ConfigError(f"plan.hardware={name}: {error}") from None


def write_hardware(hardware: Hardware, path: Path) -> None:
    try:
        path.write_text(yaml.safe_dump(_rounded(asdict(hardware)), sort_keys=False), "utf-8")
    except OSError as error:
        raise ConfigError(f"--out {path}: {error.strerror}") from None


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def _hardware(content: dict[Any, Any], stem: str) -> Hardware:
    values = {str(key): value for key, value in content.items()}
    like = _LIKE.check("like", values.pop("like", None))
    nested = {key: values.pop(key, {}) for key in ("tflops", "constants")}
    for key in (key for key, value in nested.items() if not isinstance(value, dict)):
        raise ConfigError(f"{key}: expected keys and values")
    start = of_gpu(GPUS[like]) if like else Hardware()
    tflops = {
        _PRECISION.check("tflops", key): _RATE.check(f"tflops.{key}", value)
        for key, value in nested["tflops"].items()
    }
    constants = checked(
        Constants, {str(k): v for k, v in nested["constants"].items()}, "constants."
    )
    values["name"] = str(values.get("name") or stem)
    found = replace(
        start,
        **checked(Hardware, values),
        tflops=start.tflops | tflops,
        constants=replace(start.constants, **constants),
    )
    if missing := [key for key in _NEEDED if not (like or content.get(key))]:
        raise ConfigError(f"{', '.join(missing)} must be given, or `like` name a known GPU")
    if FP32.name not in found.tflops:
        raise ConfigError("tflops.fp32 must be given, since some products of any step are in fp32")
    return found
