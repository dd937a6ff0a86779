"""A trial's config as a file that runs it again, and reading such a file."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from orchestrator.config.composer import composer
from orchestrator.config.expansion import SWEEP_DIR, Expansion
from orchestrator.config.measure import as_given
from orchestrator.config.schema import RaySettings
from orchestrator.config.validate import spec_of, validated
from orchestrator.core.errors import ConfigError
from orchestrator.core.spec import Spec
from orchestrator.host.redaction import with_variables

_GROUPS = ("workload", "capture", "parallel", "optimizer", "schedule")


def standalone_yaml(config: dict[str, Any], ray: RaySettings, name: str = "best") -> str:
    """It names no option of a group, so it needs no other file and no later default changes it.

    `config` is the one that ran, not its row's. Its secrets become `${oc.env:NAME}`.
    """
    defaults = ["orchestrator_schema", "_self_", *({group: None} for group in _GROUPS)]
    config = config | {"measure": as_given(config["measure"]), "ray": asdict(ray)}
    whole = {"defaults": defaults, **_as_text(with_variables(config))}
    whole["hydra"] = {"sweep": {"dir": SWEEP_DIR}}
    return (
        f"# orchestrator --config-dir THIS_FOLDER --config-name {name}\n{OmegaConf.to_yaml(whole)}"
    )


def read_standalone(file: Path) -> Spec:
    """Its workload's own file is not looked for, since the caller has the workload."""
    if not file.is_file():
        raise ConfigError(f"{file} does not exist; `tune` writes best.yaml, and a sweep does not")
    with composer([file.parent], file.stem) as source:
        expansion = Expansion(source, [])
        experiment, *others = expansion.experiments
        if others or experiment.dimensions:
            raise ConfigError(f"{file} describes a sweep, not one configuration")
        config, _ = expansion.config(experiment, {})
        return spec_of(validated(expansion.resolve(config)))


def _as_text(value: Any) -> Any:
    """Resolved text must not be taken for an interpolation a second time."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    if not isinstance(value, str):
        return value
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return re.sub(r"(\\*)\0(.*?)\0", r"\1\1${oc.env:\2}", text)
